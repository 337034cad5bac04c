//! Prints a parsed name.
//!
//! C++ wraps a type around what it declares, as in `void (*name)(int)`, so each type is printed
//! as a left side and a right side.

use super::Detail;
use super::tree::{Function, Node, Part, Run, Signature, Tree};
use crate::demangle::MAX_LENGTH;

/// Back-references let a short name loop, or expand without bound.
const MAX_DEPTH: u32 = 400;
const MAX_STEPS: usize = 2 * MAX_LENGTH;

/// The template arguments in force: an index into [`Printer::scopes`].
type Scope = Option<usize>;

struct Printer<'t, 'a> {
    tree: &'t Tree<'a>,
    detail: Detail,
    text: String,
    /// Each function's template arguments, and the scope that those are themselves in.
    scopes: Vec<(Run, Scope)>,
    /// Which argument of a pack is being printed.
    pack_index: Option<usize>,
    in_lambda: bool,
    /// Where an empty pack last left out a comma. GNU writes `>>` and not `> >` after that.
    elided_at: Option<usize>,
    depth: u32,
    steps: usize,
}

pub(super) fn print(tree: &Tree, root: Part, detail: Detail) -> Option<String> {
    let mut printer = Printer {
        tree,
        detail,
        text: String::with_capacity(128),
        scopes: Vec::new(),
        pack_index: None,
        in_lambda: false,
        elided_at: None,
        depth: 0,
        steps: 0,
    };
    printer.whole(root, None)?;
    Some(printer.text)
}

impl<'a> Printer<'_, 'a> {
    fn push(&mut self, text: &str) -> Option<()> {
        self.text.push_str(text);
        (self.text.len() < MAX_LENGTH).then_some(())
    }

    fn nested<T>(&mut self, print: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        self.steps += 1;
        let printed = if self.depth < MAX_DEPTH && self.steps < MAX_STEPS {
            print(self)
        } else {
            None
        };
        self.depth -= 1;
        printed
    }

    fn argument(&self, index: u64, scope: Scope) -> Option<(Part<'a>, Scope)> {
        let (arguments, outer) = self.scopes[scope?];
        Some((*self.tree.parts(arguments).get(index as usize)?, outer))
    }

    /// What `part` stands for, if it is a template parameter.
    fn resolve(&self, mut part: Part<'a>, mut scope: Scope) -> Option<(Part<'a>, Scope)> {
        while let Some(Node::Parameter(index)) = self.tree.node(part).filter(|_| !self.in_lambda) {
            (part, scope) = self.argument(index, scope)?;
            if let (Some(Node::Pack(items)), Some(index)) = (self.tree.node(part), self.pack_index)
            {
                part = *self.tree.parts(items).get(index)?;
            }
        }
        Some((part, scope))
    }

    fn whole(&mut self, part: Part<'a>, scope: Scope) -> Option<()> {
        self.left(part, scope)?;
        self.right(part, scope)
    }

    fn left(&mut self, part: Part<'a>, scope: Scope) -> Option<()> {
        match self.resolve(part, scope)? {
            (Part::Text(text), _) => self.push(text),
            (Part::Number(number), _) => self.push(&number.to_string()),
            (part, scope) => {
                self.nested(|printer| printer.left_of(printer.tree.node(part)?, scope))
            }
        }
    }

    fn left_of(&mut self, node: Node<'a>, scope: Scope) -> Option<()> {
        match node {
            Node::Joined(parts) => self
                .tree
                .parts(parts)
                .iter()
                .try_for_each(|&part| self.whole(part, scope)),
            Node::Scoped(outer, name) => {
                self.whole(outer, scope)?;
                self.push("::")?;
                self.whole(name, scope)
            }
            Node::List(items) | Node::Pack(items) => self.list(items, scope),
            Node::Expansion(pattern) => self.expansion(pattern, scope),
            Node::PackSize(pattern) => {
                let size = self.pack_size(pattern, scope).unwrap_or(0);
                self.push(&size.to_string())
            }
            Node::Template(name, arguments) => self.template(name, arguments, scope),
            Node::Parameter(index) => self.push(&format!("auto:{}", index + 1)),
            Node::Operand(inner) => self.operand(inner, scope),
            Node::Simple(inner) => self.whole(inner, scope),
            Node::LambdaParameters(_) if self.detail == Detail::NameOnly => Some(()),
            Node::LambdaParameters(parameters) => {
                let outer = std::mem::replace(&mut self.in_lambda, true);
                self.parameters(parameters, scope)?;
                self.in_lambda = outer;
                Some(())
            }
            Node::Function(function) => self.function(function, scope),
            Node::Signature(signature) => self.return_type(signature, scope),
            Node::Pointer(target, symbol) => {
                let (target, scope, symbol) = self.collapse(target, scope, symbol)?;
                self.open(target, scope, "")?;
                self.push(symbol)
            }
            Node::MemberPointer(class, member) => {
                self.open(member, scope, " ")?;
                self.whole(class, scope)?;
                self.push("::*")
            }
            Node::Qualified(inner, word) => {
                self.left(inner, scope)?;
                if self.text.ends_with(word) {
                    Some(())
                } else {
                    self.push(word)
                }
            }
            Node::Array(element, _) => self.left(element, scope),
        }
    }

    fn right(&mut self, part: Part<'a>, scope: Scope) -> Option<()> {
        let (part, scope) = self.resolve(part, scope)?;
        let Some(node) = self.tree.node(part) else {
            return Some(());
        };
        self.nested(|printer| match node {
            Node::Signature(signature) => printer.after_name(signature, scope),
            Node::Pointer(target, symbol) => {
                let (target, scope, _) = printer.collapse(target, scope, symbol)?;
                printer.close(target, scope)
            }
            Node::MemberPointer(_, member) => printer.close(member, scope),
            Node::Qualified(inner, _) => printer.right(inner, scope),
            Node::Array(element, length) => {
                printer.push(if printer.text.ends_with(']') {
                    "["
                } else {
                    " ["
                })?;
                printer.whole(length, scope)?;
                printer.push("]")?;
                printer.right(element, scope)
            }
            _ => Some(()),
        })
    }

    /// A reference to a reference is one reference, and `&&` only if both are.
    fn collapse(
        &self,
        target: Part<'a>,
        scope: Scope,
        symbol: &'static str,
    ) -> Option<(Part<'a>, Scope, &'static str)> {
        let (inner, inner_scope) = self.resolve(target, scope)?;
        Some(match self.tree.node(inner) {
            Some(Node::Pointer(target, other)) if symbol != "*" && other != "*" => {
                (target, inner_scope, symbol.min(other))
            }
            _ => (target, scope, symbol),
        })
    }

    /// The type under any qualifiers, and if asked, under any pointers too.
    fn core(
        &self,
        mut part: Part<'a>,
        mut scope: Scope,
        through_pointers: bool,
    ) -> Option<Node<'a>> {
        for _ in 0..MAX_DEPTH {
            (part, scope) = self.resolve(part, scope)?;
            part = match self.tree.node(part)? {
                Node::Qualified(inner, _) => inner,
                Node::Pointer(inner, _) | Node::MemberPointer(_, inner) if through_pointers => {
                    inner
                }
                node => return Some(node),
            };
        }
        None
    }

    /// The left side of a pointer's target, and `plain` unless the pointer needs parentheses.
    fn open(&mut self, target: Part<'a>, scope: Scope, plain: &str) -> Option<()> {
        self.left(target, scope)?;
        self.push(match self.core(target, scope, false) {
            Some(Node::Signature(_)) => "(",
            Some(Node::Array(..)) => " (",
            _ => plain,
        })
    }

    fn close(&mut self, target: Part<'a>, scope: Scope) -> Option<()> {
        if let Some(Node::Signature(_) | Node::Array(..)) = self.core(target, scope, false) {
            self.push(")")?;
        }
        self.right(target, scope)
    }

    fn return_type(&mut self, signature: Signature<'a>, scope: Scope) -> Option<()> {
        let Some(returns) = signature.returns else {
            return Some(());
        };
        self.left(returns, scope)?;
        let wraps = matches!(
            self.core(returns, scope, true),
            Some(Node::Signature(_) | Node::Array(..))
        );
        self.push(if wraps { "" } else { " " })
    }

    fn after_name(&mut self, signature: Signature<'a>, scope: Scope) -> Option<()> {
        self.parameters(signature.parameters, scope)?;
        self.whole(signature.qualifiers, scope)?;
        signature
            .returns
            .map_or(Some(()), |returns| self.right(returns, scope))
    }

    fn function(&mut self, function: Function<'a>, outer: Scope) -> Option<()> {
        let inner = function.arguments.map_or(outer, |arguments| {
            self.scopes.push((arguments, outer));
            Some(self.scopes.len() - 1)
        });
        let name_scope = if function.is_conversion { inner } else { outer };
        if self.detail == Detail::NameOnly {
            return self.whole(function.name, name_scope);
        }
        let state = (std::mem::take(&mut self.in_lambda), self.pack_index.take());
        self.return_type(function.signature, inner)?;
        self.whole(function.name, name_scope)?;
        self.after_name(function.signature, inner)?;
        (self.in_lambda, self.pack_index) = state;
        Some(())
    }

    fn parameters(&mut self, parameters: Run, scope: Scope) -> Option<()> {
        self.push("(")?;
        self.list(parameters, scope)?;
        self.push(")")
    }

    fn template(&mut self, name: Part<'a>, arguments: Run, scope: Scope) -> Option<()> {
        self.whole(name, scope)?;
        self.push(if self.text.ends_with('<') { " <" } else { "<" })?;
        self.list(arguments, scope)?;
        let needs_space = self.text.ends_with('>') && self.elided_at != Some(self.text.len());
        self.push(if needs_space { " >" } else { ">" })
    }

    fn list(&mut self, items: Run, scope: Scope) -> Option<()> {
        let start = self.text.len();
        for &item in self.tree.parts(items) {
            let before = self.text.len();
            self.push(if before > start { ", " } else { "" })?;
            let after_comma = self.text.len();
            self.whole(item, scope)?;
            if self.text.len() == after_comma && before > start {
                self.text.truncate(before);
                self.elided_at = Some(before);
            }
        }
        Some(())
    }

    fn operand(&mut self, inner: Part<'a>, scope: Scope) -> Option<()> {
        let is_simple = matches!(
            self.tree.node(inner),
            None | Some(Node::Scoped(..) | Node::Simple(_))
        );
        self.push(if is_simple { "" } else { "(" })?;
        self.whole(inner, scope)?;
        self.push(if is_simple { "" } else { ")" })
    }

    fn expansion(&mut self, pattern: Part<'a>, scope: Scope) -> Option<()> {
        let Some(size) = self.pack_size(pattern, scope) else {
            self.operand(pattern, scope)?;
            return self.push("...");
        };
        let outer = self.pack_index;
        for index in 0..size {
            self.push(if index > 0 { ", " } else { "" })?;
            self.pack_index = Some(index);
            self.whole(pattern, scope)?;
        }
        self.pack_index = outer;
        Some(())
    }

    /// The size of the first pack that `pattern` mentions.
    fn pack_size(&mut self, pattern: Part<'a>, scope: Scope) -> Option<usize> {
        let tree = self.tree;
        let (first, others): (&[Part], &[Part]) = match tree.node(pattern)? {
            Node::Parameter(index) if !self.in_lambda => {
                let Node::Pack(items) = tree.node(self.argument(index, scope)?.0)? else {
                    return None;
                };
                return Some(tree.parts(items).len());
            }
            Node::Joined(parts) | Node::List(parts) | Node::Pack(parts) => (&[], tree.parts(parts)),
            Node::Template(name, arguments) => (&[name], tree.parts(arguments)),
            Node::Signature(signature) => (&[signature.returns?], tree.parts(signature.parameters)),
            Node::Scoped(a, b) | Node::MemberPointer(a, b) | Node::Array(a, b) => (&[a, b], &[]),
            Node::Operand(inner)
            | Node::Simple(inner)
            | Node::Pointer(inner, _)
            | Node::Qualified(inner, _) => (&[inner], &[]),
            _ => return None,
        };
        self.nested(|printer| {
            first
                .iter()
                .chain(others)
                .find_map(|&part| printer.pack_size(part, scope))
        })
    }
}
