//! Finds the pointers in blocks.

use crate::blocks::{Blocks, Hit};
use crate::classes::{Class, Classes};
use crate::fields::{Fields, Kind};
use crate::graph::{Graph, Hold, MOST, Via};
use crate::heaps::Heaps;
use crate::python::Python;
use crate::reader::{Reader, Word};
use crate::roots::Roots;
use crate::steps::Steps;
use crate::{Host, Stage};
use ptally_base::Diagnostic;
use ptally_ledger::Vtables;
use ptally_process::{Address, Process, WORD};

const BLOCKS_BETWEEN_REPORTS: u32 = 1 << 16;

/// A word that points into a block.
#[derive(Clone, Copy)]
pub(crate) struct Pointer {
    /// Where the word lies.
    pub at: Address,
    pub value: u64,
    pub hit: Hit,
    pub shape: Shape,
    /// The word before it, or 0.
    pub previous: u64,
}

/// What else than a pointer to that block a word may be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    Plain,
    /// glibc's link to the next chunk, whose header begins in this block's last word.
    ChunkLink,
    /// The end of the block before, in a vector's or a deque's three pointers.
    PastTheEnd,
}

impl Shape {
    #[inline]
    fn of(blocks: &Blocks, hit: Hit, words: &[Word], index: usize) -> Self {
        let word = |index: usize| words.get(index).map_or(0, |word| u64::from_le_bytes(*word));
        let own = word(index);
        if hit.offset > 0 {
            let end = blocks.range(hit.block).end;
            let has_header =
                || hit.block + 1 == blocks.len() || blocks.range(hit.block + 1).start > end;
            return match own + WORD == end.0 && own.is_multiple_of(2 * WORD) && has_header() {
                true => Self::ChunkLink,
                false => Self::Plain,
            };
        }
        let Some(before) = hit.block.checked_sub(1).map(|block| blocks.range(block)) else {
            return Self::Plain;
        };
        let [first, second] = [2, 1].map(|back| word(index.wrapping_sub(back)));
        let is_end = before.end.0 == own
            && (first.min(second) == before.start.0 && first.max(second) <= own
                || second == before.start.0 && word(index + 1) == own);
        if is_end {
            Self::PastTheEnd
        } else {
            Self::Plain
        }
    }
}

impl Pointer {
    pub fn hold(&self) -> Hold {
        match self.shape {
            Shape::Plain => Hold::Strong,
            Shape::ChunkLink | Shape::PastTheEnd => Hold::Weak,
        }
    }
}

/// Gives `take` each of `words`, which lie from `start` on, that points into a block.
#[inline]
pub(crate) fn pointers(
    blocks: &Blocks,
    bounds: &std::ops::Range<u64>,
    start: Address,
    words: &[Word],
    mut take: impl FnMut(Pointer),
) {
    let extent = bounds.end - bounds.start;
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        if word.wrapping_sub(bounds.start) < extent
            && let Some(hit) = blocks.find(word)
        {
            take(Pointer {
                at: start + index as u64 * WORD,
                value: word,
                hit,
                shape: Shape::of(blocks, hit, words, index),
                previous: (words.get(index.wrapping_sub(1)))
                    .map_or(0, |word| u64::from_le_bytes(*word)),
            });
        }
    }
}

pub(crate) struct Scanner<'a, 'p> {
    pub process: &'p Process<'p>,
    pub blocks: &'a Blocks,
    pub heaps: &'a Heaps<'p>,
    pub reader: Reader<'p>,
    pub python: Option<Python<'p>>,
}

impl Scanner<'_, '_> {
    /// The edges of all blocks and of `roots`, and the class of each block.
    pub fn scan(
        &mut self,
        roots: &Roots,
        fields: &mut Fields,
        steps: &mut Steps,
        host: &dyn Host,
    ) -> Result<(Graph, Classes), Diagnostic> {
        let Self {
            process,
            blocks,
            heaps,
            reader,
            python,
        } = self;
        let mut graph = Graph::with_nodes(blocks.len() as usize + roots.all.len());
        let mut classes = Classes::new(blocks.len());
        let (bounds, vtables) = (blocks.bounds(), Vtables::locate(process));
        let may_be_vtable = |word| vtables.as_ref().is_some_and(|all| all.may_hold(word));
        for block in 0..blocks.len() {
            if block.is_multiple_of(BLOCKS_BETWEEN_REPORTS) {
                host.progress(Stage::Scanning {
                    done: block.into(),
                    blocks: blocks.len().into(),
                });
            }
            let range = blocks.range(block);
            let mut most = Hold::Strong;
            if let Some(go) = &heaps.go {
                if go.pointer_free.run_at(range.start).is_some() {
                    graph.end_node();
                    continue;
                } else if go.scheduler_records.contains(&range.start) {
                    most = Hold::Weak;
                }
            }
            let mut class = Class::UNKNOWN;
            let mut wanted = range.clone();
            if let Some(python) = python {
                wanted = python.references_in(block, range.clone());
                if let Some(label) = python.label(block, steps) {
                    class = Class {
                        label,
                        kind: Kind::PYTHON,
                    };
                }
            }
            reader.pieces(wanted, |start, words| {
                let mut first =
                    (start == range.start).then(|| Address(u64::from_le_bytes(words[0])));
                pointers(blocks, &bounds, start, words, |pointer| {
                    let offset = pointer.at - range.start;
                    first = first.filter(|_| offset != 0);
                    let mut hold = Some(pointer.hold().min(most));
                    let mut via = Via::between(offset, pointer.hit.offset);
                    if let Some(python) = python {
                        hold = hold.min(python.hold(block, offset, pointer.hit));
                        let name = hold
                            .and_then(|_| python.attribute(block, offset, pointer.previous, steps));
                        via = name.map_or(via, Via::named);
                    }
                    if let Some(hold) = hold.filter(|_| pointer.hit.block != block) {
                        let edge = graph.add(pointer.hit.block, hold, via);
                        if let Some(python) = python {
                            python.count(block, offset, pointer.hit, edge);
                        }
                    }
                });
                if let Some(first) =
                    first.filter(|&first| class == Class::UNKNOWN && may_be_vtable(first))
                {
                    class = classes.by_first_word(process, first, fields, steps);
                }
            });
            classes.set(block, class);
            graph.end_node();
        }
        if let Some(python) = python {
            python.cut_stale_edges(&mut graph);
        }
        roots.add_to(&mut graph, |block| {
            python
                .as_ref()
                .is_some_and(|python| python.is_accounted_for(block))
        });
        match graph.is_full() {
            true => Err(Diagnostic::new(format!(
                "the heap has more than {MOST} pointers"
            ))),
            false => Ok((graph, classes)),
        }
    }

    /// Why a pointer may lie in what was not read.
    pub fn doubts(&self) -> Vec<String> {
        let incomplete = self.heaps.incomplete.iter();
        let mut doubts: Vec<_> = incomplete
            .map(|name| format!("a part of the heap of {name} could not be split into blocks"))
            .collect();
        if self.reader.met_swap && self.process.snapshot().is_core {
            doubts.push("the core has lost some pages".to_owned());
        } else if self.reader.met_swap {
            doubts
                .push("some pages are in swap, and reading them would bring them back".to_owned());
        }
        if self.reader.met_failure {
            doubts.push("some pages could not be read".to_owned());
        }
        doubts
    }
}
