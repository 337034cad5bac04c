//! The grammar of names.

use super::expressions::operator;
use super::parser::Parser;
use super::tree::Part::{Number, Text};
use super::tree::{Function, NOTHING, Node, Part, Run, Signature};

/// What follows the description of something that the compiler made.
#[derive(Clone, Copy)]
enum Subject {
    Type,
    Name,
    Encoding,
    /// An encoding after this many adjustments of a pointer.
    Thunk(u8),
}

const SPECIAL_NAMES: [(&str, (&str, Subject)); 13] = [
    ("TV", ("vtable for ", Subject::Type)),
    ("TT", ("VTT for ", Subject::Type)),
    ("TI", ("typeinfo for ", Subject::Type)),
    ("TS", ("typeinfo name for ", Subject::Type)),
    ("TH", ("TLS init function for ", Subject::Name)),
    ("TW", ("TLS wrapper function for ", Subject::Name)),
    ("GV", ("guard variable for ", Subject::Name)),
    ("GA", ("hidden alias for ", Subject::Encoding)),
    ("GTt", ("transaction clone for ", Subject::Encoding)),
    ("GTn", ("non-transaction clone for ", Subject::Encoding)),
    ("Th", ("non-virtual thunk to ", Subject::Thunk(1))),
    ("Tv", ("virtual thunk to ", Subject::Thunk(2))),
    ("Tc", ("covariant return thunk to ", Subject::Thunk(0))),
];

/// Each abbreviation's usual spelling, its spelling before a constructor, and that constructor.
const ABBREVIATIONS: [(&str, [&str; 3]); 7] = [
    ("St", ["std", "std", ""]),
    ("Sa", ["std::allocator", "std::allocator", "allocator"]),
    (
        "Sb",
        ["std::basic_string", "std::basic_string", "basic_string"],
    ),
    (
        "Ss",
        [
            "std::string",
            "std::basic_string<char, std::char_traits<char>, std::allocator<char> >",
            "basic_string",
        ],
    ),
    (
        "Si",
        [
            "std::istream",
            "std::basic_istream<char, std::char_traits<char> >",
            "basic_istream",
        ],
    ),
    (
        "So",
        [
            "std::ostream",
            "std::basic_ostream<char, std::char_traits<char> >",
            "basic_ostream",
        ],
    ),
    (
        "Sd",
        [
            "std::iostream",
            "std::basic_iostream<char, std::char_traits<char> >",
            "basic_iostream",
        ],
    ),
];

/// A name, and what a function of that name needs to know about its last component.
#[derive(Clone, Copy)]
pub(super) struct Name<'a> {
    pub part: Part<'a>,
    arguments: Option<Run>,
    kind: Kind,
    qualifiers: Part<'a>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Ordinary,
    /// A constructor or destructor.
    Structor,
    Conversion,
}

impl<'a> Name<'a> {
    fn new(part: Part<'a>) -> Self {
        Self {
            part,
            arguments: None,
            kind: Kind::Ordinary,
            qualifiers: NOTHING,
        }
    }
}

impl<'a> Parser<'a> {
    /// A function, a variable, or something that the compiler made for one.
    pub fn encoding(&mut self, with_return_type: bool) -> Option<Part<'a>> {
        if matches!(self.peek(), b'T' | b'G') {
            return self.nested(Self::special_name);
        }
        let Name {
            part,
            arguments,
            kind,
            qualifiers,
        } = self.name()?;
        if matches!(self.peek(), 0 | b'E' | b'.') {
            return Some(part);
        }
        let returns = if arguments.is_some() && kind == Kind::Ordinary {
            Some(self.type_name()?)
        } else {
            None
        };
        let signature = Signature {
            returns: returns.filter(|_| with_return_type),
            parameters: self.parameters()?,
            qualifiers,
        };
        Some(self.tree.add(Node::Function(Function {
            name: part,
            arguments,
            is_conversion: kind == Kind::Conversion,
            signature,
        })))
    }

    fn special_name(&mut self) -> Option<Part<'a>> {
        let parts: &[_] = if self.eat("TC") {
            let derived = self.type_name()?;
            self.skip_offsets(1)?;
            &[
                Text("construction vtable for "),
                self.type_name()?,
                Text("-in-"),
                derived,
            ]
        } else if self.eat("GR") {
            let name = self.name()?.part;
            &[
                Text("reference temporary #"),
                Number(self.index(36).unwrap_or(0)),
                Text(" for "),
                name,
            ]
        } else if self.eat("TA") {
            &[
                Text("template parameter object for "),
                self.template_argument()?,
            ]
        } else {
            let (description, subject) = self.eat_any(&SPECIAL_NAMES)?;
            &[Text(description), self.subject(subject)?]
        };
        Some(self.tree.join(parts))
    }

    fn subject(&mut self, subject: Subject) -> Option<Part<'a>> {
        match subject {
            Subject::Type => return self.type_name(),
            Subject::Name => return Some(self.name()?.part),
            Subject::Encoding => {}
            // A covariant thunk adjusts two pointers, and says how for each.
            Subject::Thunk(0) => {
                for _ in 0..2 {
                    let count = self.eat_any(&[("h", 1), ("v", 2)])?;
                    self.skip_offsets(count)?;
                }
            }
            Subject::Thunk(count) => self.skip_offsets(count)?,
        }
        self.encoding(true)
    }

    fn skip_offsets(&mut self, count: u8) -> Option<()> {
        (0..count).try_for_each(|_| {
            self.eat("n");
            self.index(10).map(drop)
        })
    }

    pub fn name(&mut self) -> Option<Name<'a>> {
        if self.eat("N") {
            let mut qualifiers = self.qualifiers();
            qualifiers.extend(self.reference_qualifier());
            let name = self.nested(|parser| parser.path(true))?;
            return Some(Name {
                qualifiers: self.tree.join(&qualifiers),
                ..name
            });
        }
        if self.eat("Z") {
            return self.nested(Self::local_name);
        }
        let is_new = self.peek() != b'S' || self.peek_at(1) == b't';
        let name = match is_new {
            true => {
                let scope = self.eat("St").then_some(Text("std"));
                self.component(scope)?
            }
            false => Name::new(self.substitution()?),
        };
        if self.peek() != b'I' {
            return Some(name);
        }
        if is_new {
            self.remember(name.part);
        }
        self.with_arguments(name)
    }

    /// The components of `a::b<c>::d`, up to an `E`.
    pub fn path(&mut self, remember_scopes: bool) -> Option<Name<'a>> {
        let mut path: Option<Name> = None;
        while !self.eat("E") {
            // An `M` only says that what follows is in a member's initializer.
            if self.eat("M") {
                continue;
            }
            let first = self.peek();
            let name = match (first, self.peek_at(1), path) {
                (b'I', _, Some(name)) => self.with_arguments(name)?,
                (b'S', _, None) => Name::new(self.substitution()?),
                (b'T', _, None) => Name::new(self.template_parameter()?),
                (b'D', b't' | b'T', None) => Name::new(self.type_name()?),
                _ => self.component(path.map(|scope| scope.part))?,
            };
            if remember_scopes && first != b'S' && self.peek() != b'E' {
                self.remember(name.part);
            }
            path = Some(name);
        }
        path
    }

    fn local_name(&mut self) -> Option<Name<'a>> {
        let mut scope = self.encoding(false)?;
        self.expect("E")?;
        if self.eat("d") {
            let number = Number(self.index(10)? + 1);
            scope = self
                .tree
                .join(&[scope, Text("::{default arg#"), number, Text("}")]);
        }
        let name = if self.eat("s") {
            Name::new(Text("string literal"))
        } else {
            self.name()?
        };
        self.skip_discriminator();
        Some(Name {
            part: self.tree.join(&[scope, Text("::"), name.part]),
            ..name
        })
    }

    /// Skips what tells two local things of one name apart.
    fn skip_discriminator(&mut self) {
        if self.peek() == b'_' && self.peek_at(1).is_ascii_digit() {
            self.take(2);
        } else if self.peek_at(2).is_ascii_digit() && self.eat("__") {
            self.index(10);
        }
    }

    /// One name, within `scope` if there is one.
    fn component(&mut self, scope: Option<Part<'a>>) -> Option<Name<'a>> {
        let kind = match (self.peek(), self.peek_at(1)) {
            (b'D', b'C') => Kind::Ordinary,
            (b'C' | b'D', _) => Kind::Structor,
            (b'c', b'v') => Kind::Conversion,
            _ => Kind::Ordinary,
        };
        Some(Name {
            kind,
            ..Name::new(self.scoped_name(scope)?)
        })
    }

    pub fn scoped_name(&mut self, scope: Option<Part<'a>>) -> Option<Part<'a>> {
        let mut name = self.nested(Self::unqualified_name)?;
        while self.eat("B") {
            let tag = Text(self.identifier()?);
            name = self.tree.join(&[name, Text("[abi:"), tag, Text("]")]);
        }
        Some(scope.map_or(name, |scope| self.tree.add(Node::Scoped(scope, name))))
    }

    fn unqualified_name(&mut self) -> Option<Part<'a>> {
        let is_internal = self.eat("L");
        if self.peek().is_ascii_digit() {
            let name = self.identifier()?;
            self.last_name = if name.starts_with("_GLOBAL__N") {
                "(anonymous namespace)"
            } else {
                name
            };
            if is_internal {
                self.skip_discriminator();
            }
            return Some(Text(self.last_name));
        }
        self.eat("on");
        let parts: &[_] = match self.take(2)? {
            "C1" | "C2" | "C3" | "C4" | "C5" => return Some(Text(self.last_name)),
            "CI" => {
                self.take(1).and_then(|_| self.type_name())?;
                return Some(Text(self.last_name));
            }
            "D0" | "D1" | "D2" | "D4" | "D5" => &[Text("~"), Text(self.last_name)],
            "DC" => {
                let names = self.until("E", |parser| parser.identifier().map(Text))?;
                &[Text("["), self.tree.add(Node::List(names)), Text("]")]
            }
            "Ut" => &[
                Text("{unnamed type#"),
                Number(self.index(10)? + 1),
                Text("}"),
            ],
            "Ul" => {
                while self.eat("Ty") {}
                let parameters = Node::LambdaParameters(self.parameters()?);
                self.expect("E")?;
                &[
                    Text("{lambda"),
                    self.tree.add(parameters),
                    Text("#"),
                    Number(self.index(10)? + 1),
                    Text("}"),
                ]
            }
            "cv" => {
                let outer = std::mem::replace(&mut self.in_conversion, true);
                let target = self.type_name()?;
                self.in_conversion = outer;
                &[Text("operator "), target]
            }
            "li" => &[Text("operator\"\" "), Text(self.identifier()?)],
            code => {
                let (symbol, _) = operator(code)?;
                let is_word = symbol.starts_with(|c: char| c.is_ascii_lowercase());
                &[
                    Text(if is_word { "operator " } else { "operator" }),
                    Text(symbol.trim_end()),
                ]
            }
        };
        Some(self.tree.join(parts))
    }

    pub fn substitution(&mut self) -> Option<Part<'a>> {
        if let Some([usual, full, constructor]) = self.eat_any(&ABBREVIATIONS) {
            self.last_name = constructor;
            let before_structor =
                matches!(self.peek(), b'C' | b'D') && self.peek_at(1).is_ascii_digit();
            return Some(Text(if before_structor { full } else { usual }));
        }
        self.expect("S")?;
        let index = self.index(36)?;
        self.substitutions.get(index as usize).copied()
    }

    fn with_arguments(&mut self, name: Name<'a>) -> Option<Name<'a>> {
        let arguments = self.template_arguments()?;
        Some(Name {
            part: self.tree.add(Node::Template(name.part, arguments)),
            arguments: Some(arguments),
            ..name
        })
    }

    /// `name`, with the template arguments that follow if any do.
    pub fn maybe_template(&mut self, name: Part<'a>) -> Option<Part<'a>> {
        Some(if self.peek() == b'I' {
            self.with_arguments(Name::new(name))?.part
        } else {
            name
        })
    }

    fn template_arguments(&mut self) -> Option<Run> {
        let outer = (self.last_name, std::mem::take(&mut self.in_conversion));
        self.expect("I")?;
        let arguments = self.until("E", Self::template_argument);
        (self.last_name, self.in_conversion) = outer;
        arguments
    }

    pub fn template_argument(&mut self) -> Option<Part<'a>> {
        if self.eat("J") || self.eat("I") {
            let arguments = self.nested(|parser| parser.until("E", Self::template_argument))?;
            return Some(self.tree.add(Node::Pack(arguments)));
        }
        // Clang declares a parameter before its argument when the two differ in kind.
        if self.eat("Tn") {
            self.type_name()?;
            return self.nested(Self::template_argument);
        }
        match self.eat("X") {
            true => self.expression().filter(|_| self.eat("E")),
            false if self.peek() == b'L' => self.expression(),
            false => self.type_name(),
        }
    }

    pub fn template_parameter(&mut self) -> Option<Part<'a>> {
        self.expect("T")?;
        let index = self.index(10)?;
        Some(self.tree.add(Node::Parameter(index)))
    }
}
