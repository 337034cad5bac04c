//! The grammar of expressions, which appear in template arguments and in `decltype`.

use super::parser::Parser;
use super::tree::Part::{Number, Text};
use super::tree::{NOTHING, Node, Part};

/// An operator's spelling, and how many operands it takes.
pub(super) fn operator(code: &str) -> Option<(&'static str, u8)> {
    const UNARY: [(&str, &str); 17] = [
        ("ps", "+"),
        ("ng", "-"),
        ("ad", "&"),
        ("de", "*"),
        ("co", "~"),
        ("nt", "!"),
        ("pp", "++"),
        ("mm", "--"),
        ("nw", "new"),
        ("na", "new[]"),
        ("dl", "delete "),
        ("da", "delete[] "),
        ("aw", "co_await "),
        ("sz", "sizeof "),
        ("az", "alignof "),
        ("tw", "throw "),
        ("gs", "::"),
    ];
    const BINARY: [(&str, &str); 36] = [
        ("cl", "()"),
        ("ix", "[]"),
        ("aS", "="),
        ("eq", "=="),
        ("ne", "!="),
        ("lt", "<"),
        ("gt", ">"),
        ("le", "<="),
        ("ge", ">="),
        ("ss", "<=>"),
        ("pl", "+"),
        ("mi", "-"),
        ("ml", "*"),
        ("dv", "/"),
        ("rm", "%"),
        ("an", "&"),
        ("or", "|"),
        ("eo", "^"),
        ("ls", "<<"),
        ("rs", ">>"),
        ("pL", "+="),
        ("mI", "-="),
        ("mL", "*="),
        ("dV", "/="),
        ("rM", "%="),
        ("aN", "&="),
        ("oR", "|="),
        ("eO", "^="),
        ("lS", "<<="),
        ("rS", ">>="),
        ("aa", "&&"),
        ("oo", "||"),
        ("cm", ","),
        ("pm", "->*"),
        ("pt", "->"),
        ("ds", ".*"),
    ];
    let find = |table: &[(&str, &'static str)], operands| {
        Some((table.iter().find(|(known, _)| *known == code)?.1, operands))
    };
    find(&BINARY, 2).or_else(|| find(&UNARY, 1))
}

const CASTS: [(&str, &str); 4] = [
    ("sc", "static_cast<"),
    ("dc", "dynamic_cast<"),
    ("cc", "const_cast<"),
    ("rc", "reinterpret_cast<"),
];
const INTEGER_SUFFIXES: [(&str, &str); 6] = [
    ("i", ""),
    ("j", "u"),
    ("l", "l"),
    ("m", "ul"),
    ("x", "ll"),
    ("y", "ull"),
];

impl<'a> Parser<'a> {
    pub fn expression(&mut self) -> Option<Part<'a>> {
        self.nested(|parser| match (parser.peek(), parser.peek_at(1)) {
            (b'L', _) => parser.literal(),
            (b'T', _) => parser.template_parameter(),
            (b'0'..=b'9', _) | (b'o', b'n') => parser.member(None),
            _ => parser.operation(),
        })
    }

    fn operand(&mut self) -> Option<Part<'a>> {
        let inner = self.expression()?;
        Some(self.tree.add(Node::Operand(inner)))
    }

    fn expressions(&mut self, end: &str) -> Option<Part<'a>> {
        let items = self.until(end, Self::expression)?;
        Some(self.tree.add(Node::List(items)))
    }

    fn member(&mut self, scope: Option<Part<'a>>) -> Option<Part<'a>> {
        let name = self.scoped_name(scope)?;
        self.maybe_template(name)
    }

    fn simple(&mut self, parts: &[Part<'a>]) -> Option<Part<'a>> {
        let joined = self.tree.join(parts);
        Some(self.tree.add(Node::Simple(joined)))
    }

    fn operation(&mut self) -> Option<Part<'a>> {
        let parts: &[_] = match self.take(2)? {
            "sr" => {
                let is_path = self.peek().is_ascii_digit() && !self.old_scopes;
                let scope = if is_path {
                    self.path(false)?.part
                } else {
                    self.type_name()?
                };
                return self.member(Some(scope));
            }
            "fp" if self.eat("T") => return Some(Text("this")),
            "fp" => {
                self.qualifiers();
                let number = Number(self.index(10)? + 1);
                return self.simple(&[Text("{parm#"), number, Text("}")]);
            }
            code @ ("il" | "tl") => {
                let kind = if code == "tl" {
                    self.type_name()?
                } else {
                    NOTHING
                };
                let items = self.expressions("E")?;
                return self.simple(&[kind, Text("{"), items, Text("}")]);
            }
            code @ ("sp" | "sZ") => {
                let pattern = self.expression()?;
                return Some(self.tree.add(if code == "sp" {
                    Node::Expansion(pattern)
                } else {
                    Node::PackSize(pattern)
                }));
            }
            "cl" => &[self.callee()?, Text("("), self.expressions("E")?, Text(")")],
            "cv" => match (self.type_name()?, self.eat("_")) {
                (target, true) => &[
                    Text("("),
                    target,
                    Text(")("),
                    self.expressions("E")?,
                    Text(")"),
                ],
                (target, false) => &[Text("("), target, Text(")"), self.operand()?],
            },
            "ad" => &[Text("&"), self.addressed()?],
            "st" => &[Text("sizeof ("), self.type_name()?, Text(")")],
            "at" => &[Text("alignof ("), self.type_name()?, Text(")")],
            "nx" => &[Text("noexcept("), self.expression()?, Text(")")],
            "tr" => &[Text("throw")],
            "gs" => &[Text("::"), self.expression()?],
            "dt" => &[self.operand()?, Text("."), self.operand()?],
            "ix" => &[self.operand()?, Text("["), self.expression()?, Text("]")],
            "gt" => &[
                Text("("),
                self.operand()?,
                Text(">"),
                self.operand()?,
                Text(")"),
            ],
            "qu" => &[
                self.operand()?,
                Text("?"),
                self.operand()?,
                Text(" : "),
                self.operand()?,
            ],
            "nw" | "na" => return self.allocation(),
            code @ ("fl" | "fr" | "fL" | "fR") => return self.fold(code),
            code @ ("pp" | "mm") if !self.eat("_") => &[self.operand()?, Text(operator(code)?.0)],
            code => match (
                CASTS.iter().find(|(known, _)| *known == code),
                operator(code),
            ) {
                (Some(&(_, cast)), _) => &[
                    Text(cast),
                    self.type_name()?,
                    Text(">("),
                    self.expression()?,
                    Text(")"),
                ],
                (_, Some((symbol, 1))) => &[Text(symbol), self.operand()?],
                (_, known) => &[self.operand()?, Text(known?.0), self.operand()?],
            },
        };
        Some(self.tree.join(parts))
    }

    /// A called function is shown without its parameters' types.
    fn callee(&mut self) -> Option<Part<'a>> {
        let callee = self.expression()?;
        let name = if let Some(Node::Function(function)) = self.tree.node(callee) {
            function.name
        } else {
            callee
        };
        Some(self.tree.add(Node::Operand(name)))
    }

    /// So is a member whose address is taken, unless it has qualifiers.
    fn addressed(&mut self) -> Option<Part<'a>> {
        let mut subject = self.expression()?;
        if let Some(Node::Function(function)) = self.tree.node(subject)
            && let Some(Node::Scoped(..)) = self.tree.node(function.name)
            && !matches!(self.tree.node(function.signature.qualifiers), Some(Node::Joined(run)) if !self.tree.parts(run).is_empty())
        {
            subject = function.name;
        }
        Some(self.tree.add(Node::Operand(subject)))
    }

    fn allocation(&mut self) -> Option<Part<'a>> {
        let mut parts = vec![Text("new ")];
        if !self.eat("_") {
            parts.extend([Text("("), self.expressions("_")?, Text(") ")]);
        }
        parts.push(self.type_name()?);
        if self.eat("pi") {
            parts.extend([Text("("), self.expressions("E")?, Text(")")]);
        } else if !self.eat("E") {
            parts.push(self.expression()?);
        }
        Some(self.tree.join(&parts))
    }

    fn fold(&mut self, kind: &str) -> Option<Part<'a>> {
        let symbol = Text(operator(self.take(2)?)?.0);
        let parts: &[_] = match kind {
            "fl" => &[Text("(..."), symbol, self.operand()?, Text(")")],
            "fr" => &[Text("("), self.operand()?, symbol, Text("...)")],
            _ => &[
                Text("("),
                self.operand()?,
                symbol,
                Text("..."),
                symbol,
                self.operand()?,
                Text(")"),
            ],
        };
        Some(self.tree.join(parts))
    }

    fn literal(&mut self) -> Option<Part<'a>> {
        self.expect("L")?;
        if self.eat("_Z") || self.eat("Z") {
            return self.encoding(true).filter(|_| self.eat("E"));
        }
        if let Some(word) = self.eat_any(&[
            ("b0E", "false"),
            ("b1E", "true"),
            ("DnE", "decltype(nullptr)"),
        ]) {
            return Some(self.tree.join(&[Text(word)]));
        }
        let is_float = matches!(self.peek(), b'f' | b'd' | b'e' | b'g');
        let suffix = self.eat_any(&INTEGER_SUFFIXES);
        let kind = if suffix.is_none() {
            self.type_name()?
        } else {
            NOTHING
        };
        let sign = Text(if self.eat("n") { "-" } else { "" });
        let digits = Text(self.take_while(|&byte| byte != b'E')?);
        self.expect("E")?;
        Some(match suffix {
            Some(suffix) => self.tree.join(&[sign, digits, Text(suffix)]),
            None if is_float => self.tree.join(&[
                Text("("),
                kind,
                Text(")"),
                sign,
                Text("["),
                digits,
                Text("]"),
            ]),
            None => self.tree.join(&[Text("("), kind, Text(")"), sign, digits]),
        })
    }
}
