//! Where pointers into the heap start.

mod globals;
mod mappings;
mod threads;

use crate::binaries::Binaries;
use crate::graph::{Graph, Hold, Via};
use crate::scan::{Pointer, Scanner, pointers};
use ptally_binary::Storage;
use ptally_ledger::path;
use ptally_process::Address;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// No container's own pointers lie further apart than this.
const CONTAINER_SIZE: u64 = 80;

/// A variable's name as its source has it. GCC adds a tag to one whose type has a `std::string`.
fn variable_name(symbol: &str) -> String {
    ptally_binary::demangle::short(symbol).replace("[abi:cxx11]", "")
}

/// A block that roots of several ranks hold belongs to the first of them. Without that, one stale
/// word on a stack would make a whole global tree `shared`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Rank {
    /// The globals of Python's modules.
    Modules,
    /// The locals of Python's functions. The interpreter's own variables lead to them too.
    Frames,
    /// Globals and thread-local variables.
    Variables,
    Stacks,
    /// The books of Go's runtime and of CPython, and what the C library keeps of ended threads.
    Runtime,
    /// Memory of which nothing is known.
    Mappings,
    /// What stands in for registers that were not read.
    Doubtful,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Name {
    Path(String),
    /// A word that no symbol covers, by its module's index and its address in that file.
    Word(u32, u64),
}

/// A variable whose type debug information may tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variable {
    pub module: u32,
    pub storage: Storage,
    /// Set if the root is not the variable, but what its word at this offset points to.
    pub through: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Root {
    pub rank: Rank,
    pub name: Name,
    pub variable: Option<Variable>,
}

impl Root {
    /// A root whose path has these `names`, of which the first is ours.
    pub fn named(rank: Rank, names: &[&str]) -> Self {
        let names: Vec<_> = names.iter().map(|name| path::escape(name)).collect();
        Self {
            rank,
            name: Name::Path(names.join("/")),
            variable: None,
        }
    }

    /// How far it lies after `other`, if both are words without a symbol in one module.
    pub fn distance_from(&self, other: &Self) -> Option<u64> {
        match (&self.name, &other.name) {
            (Name::Word(module, at), Name::Word(other_module, other_at))
                if module == other_module =>
            {
                at.checked_sub(*other_at)
            }
            _ => None,
        }
    }

    /// Whether it is taken for a part of the same variable as `other`, given that both hold a block.
    pub fn continues(&self, other: &Self) -> bool {
        (self.distance_from(other)).is_some_and(|distance| distance < CONTAINER_SIZE)
    }
}

#[derive(Default)]
pub(crate) struct Roots {
    pub all: Vec<Root>,
    known: FxHashMap<Root, u32>,
    /// By the root's index.
    edges: Vec<(u32, u32, Hold, Via)>,
}

impl Roots {
    /// The index of `root`. Equal ones, such as the stacks of threads of one name, are one root.
    pub fn index(&mut self, root: Root) -> u32 {
        *self.known.entry(root).or_insert_with_key(|root| {
            self.all.push(root.clone());
            self.all.len() as u32 - 1
        })
    }

    pub fn add(&mut self, root: u32, block: u32, hold: Hold, via: Via) {
        if (self.edges.last()).is_none_or(|last| (last.0, last.1, last.2) != (root, block, hold)) {
            self.edges.push((root, block, hold, via));
        }
    }

    /// Adds a node for each root, with no edge to a block that `has_other_holders` alone.
    pub fn add_to(&self, graph: &mut Graph, has_other_holders: impl Fn(u32) -> bool) {
        let mut edges = self
            .edges
            .iter()
            .filter(|edge| !has_other_holders(edge.1))
            .peekable();
        for root in 0..self.all.len() as u32 {
            while let Some(&(_, block, hold, via)) = edges.next_if(|edge| edge.0 == root) {
                graph.add(block, hold, via);
            }
            graph.end_node();
        }
    }

    pub fn finish(mut self) -> Self {
        self.edges.sort_by_key(|edge| edge.0);
        self.known = FxHashMap::default();
        self
    }
}

struct Finder<'f, 'a, 'p> {
    scanner: &'f mut Scanner<'a, 'p>,
    binaries: &'f Binaries<'p>,
    roots: Roots,
    /// What has been searched, or is known to hold nothing.
    covered: Vec<Range<Address>>,
}

pub(crate) fn find<'p>(
    scanner: &mut Scanner<'_, 'p>,
    binaries: &Binaries<'p>,
    steps: &mut crate::steps::Steps,
) -> Roots {
    let mut finder = Finder {
        covered: scanner.heaps.areas.iter().collect(),
        scanner,
        binaries,
        roots: Roots::default(),
    };
    if let Some(python) = &mut finder.scanner.python {
        python.add_globals(finder.scanner.blocks, &mut finder.roots);
    }
    finder.python_frames(steps);
    finder.threads();
    finder.goroutines();
    finder.globals();
    finder.mappings();
    finder.roots.finish()
}

impl Finder<'_, '_, '_> {
    /// Gives `take` each pointer in `range` that may hold its block, and how surely it does.
    fn search(&mut self, range: Range<Address>, mut take: impl FnMut(&mut Roots, Pointer, Hold)) {
        let Scanner {
            blocks,
            reader,
            python,
            ..
        } = &mut *self.scanner;
        let bounds = blocks.bounds();
        self.covered.push(range.clone());
        reader.pieces(range, |start, words| {
            pointers(blocks, &bounds, start, words, |pointer| {
                let most = (python.as_ref())
                    .map_or(Some(Hold::Strong), |python| python.hold_on(pointer.hit));
                if let Some(most) = most {
                    take(&mut self.roots, pointer, pointer.hold().min(most));
                }
            });
        });
    }

    /// Gives all the pointers in `range` to `root`.
    fn search_for(&mut self, root: Root, range: Range<Address>) {
        let root = self.roots.index(root);
        self.search(range, |roots, pointer, hold| {
            // These are malloc's own, left over from a call.
            if pointer.shape != crate::scan::Shape::ChunkLink {
                roots.add(root, pointer.hit.block, hold, Via::UNKNOWN);
            }
        });
    }
}
