//! The grammar of types.

use super::parser::Parser;
use super::tree::Part::Text;
use super::tree::{NOTHING, Node, Part, Run, Signature};

const BUILT_IN: [(&str, &str); 32] = [
    ("v", "void"),
    ("i", "int"),
    ("c", "char"),
    ("b", "bool"),
    ("m", "unsigned long"),
    ("j", "unsigned int"),
    ("l", "long"),
    ("w", "wchar_t"),
    ("a", "signed char"),
    ("h", "unsigned char"),
    ("s", "short"),
    ("t", "unsigned short"),
    ("x", "long long"),
    ("y", "unsigned long long"),
    ("n", "__int128"),
    ("o", "unsigned __int128"),
    ("f", "float"),
    ("d", "double"),
    ("e", "long double"),
    ("g", "__float128"),
    ("z", "..."),
    ("Dn", "decltype(nullptr)"),
    ("Da", "auto"),
    ("Dc", "decltype(auto)"),
    ("Du", "char8_t"),
    ("Ds", "char16_t"),
    ("Di", "char32_t"),
    ("Dh", "half"),
    ("Df", "decimal32"),
    ("Dd", "decimal64"),
    ("De", "decimal128"),
    ("DF16b", "std::bfloat16_t"),
];
const QUALIFIERS: [(&str, &str); 3] = [("r", " restrict"), ("V", " volatile"), ("K", " const")];

impl<'a> Parser<'a> {
    pub fn type_name(&mut self) -> Option<Part<'a>> {
        if let Some(name) = self.eat_any(&BUILT_IN) {
            return Some(Text(name));
        }
        if self.eat("DF") {
            let (bits, extended) = (
                Text(self.take_while(u8::is_ascii_digit)?),
                self.eat_any(&[("_", ""), ("x", "x")])?,
            );
            return Some(self.tree.join(&[Text("_Float"), bits, Text(extended)]));
        }
        let compound = match (self.peek(), self.peek_at(1)) {
            (b'S', second) if second != b't' => match self.substitution()? {
                name if self.peek() == b'I' => self.nested(|parser| parser.maybe_template(name))?,
                earlier => return Some(earlier),
            },
            _ => self.nested(Self::compound_type)?,
        };
        Some(self.remember(compound))
    }

    fn compound_type(&mut self) -> Option<Part<'a>> {
        if let Some(symbol) = self.eat_any(&[("P", "*"), ("R", "&"), ("O", "&&")]) {
            let target = self.type_name()?;
            return Some(self.tree.add(Node::Pointer(target, symbol)));
        }
        let node = match (self.peek(), self.peek_at(1)) {
            (b'r' | b'V' | b'K' | b'F', _) | (b'D', b'o' | b'O' | b'w' | b'x') => {
                return self.qualified_type();
            }
            (b'T', _) => return self.parameter_type(),
            (b'N' | b'Z' | b'S' | b'L' | b'0'..=b'9', _) => return Some(self.name()?.part),
            _ if self.eat("A") => {
                let length = self.length()?;
                Node::Array(self.type_name()?, length)
            }
            _ if self.eat("M") => Node::MemberPointer(self.type_name()?, self.type_name()?),
            _ if self.eat("Dp") => Node::Expansion(self.type_name()?),
            _ if self.eat("C") => Node::Qualified(self.type_name()?, " _Complex"),
            _ if self.eat("G") => Node::Qualified(self.type_name()?, " _Imaginary"),
            _ => return self.rare_type(),
        };
        Some(self.tree.add(node))
    }

    fn rare_type(&mut self) -> Option<Part<'a>> {
        let parts: &[_] = if self.eat("Dt") || self.eat("DT") {
            &[
                Text("decltype ("),
                self.expression().filter(|_| self.eat("E"))?,
                Text(")"),
            ]
        } else if self.eat("Dv") {
            self.eat("_");
            let length = self.length()?;
            &[self.type_name()?, Text(" __vector("), length, Text(")")]
        } else {
            let is_qualifier = self.eat_any(&[("U", true), ("u", false)])?;
            let name = Text(self.identifier()?);
            let name = self.maybe_template(name)?;
            if is_qualifier {
                &[self.type_name()?, Text(" "), name]
            } else {
                &[name]
            }
        };
        Some(self.tree.join(parts))
    }

    fn length(&mut self) -> Option<Part<'a>> {
        let length = match self.peek() {
            b'_' | b'0'..=b'9' => Text(self.take_while(u8::is_ascii_digit)?),
            _ => self.expression()?,
        };
        self.eat("_").then_some(length)
    }

    fn parameter_type(&mut self) -> Option<Part<'a>> {
        let parameter = self.template_parameter()?;
        if self.peek() != b'I' || self.in_conversion {
            return Some(parameter);
        }
        self.remember(parameter);
        self.maybe_template(parameter)
    }

    /// Qualifiers, in the order in which they are printed.
    pub fn qualifiers(&mut self) -> Vec<Part<'a>> {
        self.qualifier_words().into_iter().map(Text).collect()
    }

    fn qualifier_words(&mut self) -> Vec<&'static str> {
        let mut words: Vec<_> = std::iter::from_fn(|| self.eat_any(&QUALIFIERS)).collect();
        words.reverse();
        words
    }

    pub fn reference_qualifier(&mut self) -> Option<Part<'a>> {
        self.eat_any(&[("R", " &"), ("O", " &&")]).map(Text)
    }

    fn qualified_type(&mut self) -> Option<Part<'a>> {
        let words = self.qualifier_words();
        let exceptions = self.exception_specification()?;
        self.eat("Dx");
        if !self.eat("F") {
            let inner = self.type_name()?;
            return Some(words.into_iter().fold(inner, |inner, word| {
                self.tree.add(Node::Qualified(inner, word))
            }));
        }
        self.eat("Y");
        let (returns, parameters) = (Some(self.type_name()?), self.parameters()?);
        let words = words.into_iter().map(Text);
        let qualifiers: Vec<_> = [exceptions]
            .into_iter()
            .chain(words)
            .chain(self.reference_qualifier())
            .collect();
        self.expect("E")?;
        let qualifiers = self.tree.join(&qualifiers);
        Some(self.tree.add(Node::Signature(Signature {
            returns,
            parameters,
            qualifiers,
        })))
    }

    fn exception_specification(&mut self) -> Option<Part<'a>> {
        let parts = if self.eat("DO") {
            [
                Text(" noexcept("),
                self.expression().filter(|_| self.eat("E"))?,
                Text(")"),
            ]
        } else if self.eat("Dw") {
            let types = self.until("E", Self::type_name)?;
            [Text(" throw("), self.tree.add(Node::List(types)), Text(")")]
        } else {
            return Some(if self.eat("Do") {
                Text(" noexcept")
            } else {
                NOTHING
            });
        };
        Some(self.tree.join(&parts))
    }

    pub fn parameters(&mut self) -> Option<Run> {
        let mut types = Vec::new();
        while !matches!(
            (self.peek(), self.peek_at(1)),
            (0 | b'E' | b'.', _) | (b'R' | b'O', b'E')
        ) {
            types.push(self.type_name()?);
        }
        match types[..] {
            [] => None,
            [Text("void")] => Some(self.tree.add_run(&[])),
            _ => Some(self.tree.add_run(&types)),
        }
    }
}
