//! A parsed name.

/// A piece of a name. Copying one is how a name refers back.
#[derive(Clone, Copy)]
pub(super) enum Part<'a> {
    Text(&'a str),
    Number(u64),
    Node(u32),
}

pub(super) const NOTHING: Part = Part::Text("");

/// A run of [`Tree::parts`].
#[derive(Clone, Copy)]
pub(super) struct Run {
    start: u32,
    end: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Node<'a> {
    /// Parts, printed one after another.
    Joined(Run),
    /// `scope::name`.
    Scoped(Part<'a>, Part<'a>),
    /// Parts, printed with commas between them.
    List(Run),
    /// The arguments that one variadic parameter stands for.
    Pack(Run),
    /// A pattern, printed once for each argument of the pack that it mentions.
    Expansion(Part<'a>),
    /// `sizeof...`.
    PackSize(Part<'a>),
    Template(Part<'a>, Run),
    /// The enclosing function's template argument of this number.
    Parameter(u64),
    /// Part of an expression, in parentheses unless it is a name.
    Operand(Part<'a>),
    /// Something that needs no parentheses as an operand.
    Simple(Part<'a>),
    /// A lambda's parameter list.
    LambdaParameters(Run),
    Function(Function<'a>),
    Signature(Signature<'a>),
    /// A type and `*`, `&` or `&&`.
    Pointer(Part<'a>, &'static str),
    /// A class, and the type of its member.
    MemberPointer(Part<'a>, Part<'a>),
    /// A type and ` const` or the like.
    Qualified(Part<'a>, &'static str),
    /// An element type and a length.
    Array(Part<'a>, Part<'a>),
}

#[derive(Clone, Copy)]
pub(super) struct Signature<'a> {
    pub returns: Option<Part<'a>>,
    pub parameters: Run,
    /// Such as ` const &`.
    pub qualifiers: Part<'a>,
}

#[derive(Clone, Copy)]
pub(super) struct Function<'a> {
    pub name: Part<'a>,
    /// What [`Node::Parameter`] means within the signature.
    pub arguments: Option<Run>,
    /// Whether the name itself mentions those arguments, as `operator T` does.
    pub is_conversion: bool,
    pub signature: Signature<'a>,
}

pub(super) struct Tree<'a> {
    nodes: Vec<Node<'a>>,
    parts: Vec<Part<'a>>,
}

impl<'a> Tree<'a> {
    pub fn with_capacity(capacity: usize) -> Self {
        Self {
            nodes: Vec::with_capacity(capacity),
            parts: Vec::with_capacity(capacity),
        }
    }

    pub fn add(&mut self, node: Node<'a>) -> Part<'a> {
        self.nodes.push(node);
        Part::Node(self.nodes.len() as u32 - 1)
    }

    pub fn add_run(&mut self, parts: &[Part<'a>]) -> Run {
        let start = self.parts.len() as u32;
        self.parts.extend_from_slice(parts);
        Run {
            start,
            end: self.parts.len() as u32,
        }
    }

    pub fn join(&mut self, parts: &[Part<'a>]) -> Part<'a> {
        let run = self.add_run(parts);
        self.add(Node::Joined(run))
    }

    pub fn node(&self, part: Part) -> Option<Node<'a>> {
        match part {
            Part::Node(index) => Some(self.nodes[index as usize]),
            _ => None,
        }
    }

    pub fn parts(&self, run: Run) -> &[Part<'a>] {
        &self.parts[run.start as usize..run.end as usize]
    }
}
