//! Claims on address ranges, and the rule that settles them: the innermost proven claim wins.

use crate::{Finding, FindingKind, Overlap};
use ptally_process::{Address, AddressRange, Census, How, Remedy};
use ptally_runtimes::{Overhead, Owner};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

/// How strong a claim is. A stronger one wins whatever its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Rank {
    /// Read from the owner's own structures.
    Proven,
    /// Says where memory came from (bss, a recorded `mmap`), not what it is used for.
    Origin,
    Guessed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OwnerInfo {
    pub path: String,
    pub label: String,
    pub how: How,
    pub rank: Rank,
    /// Set for an allocator's span, whose bytes are split by what was found on its pages.
    pub heap: Option<u8>,
}

/// Addresses with the claim that won them.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub range: Range<Address>,
    pub owner: Owner,
    /// The size of the whole winning claim.
    pub claim_size: u64,
}

/// Resident bytes that leave an owner's row for another.
pub(crate) struct Carving {
    pub from: Owner,
    pub path: String,
    pub bytes: u64,
    pub how: How,
}

/// What the sources have to say. Claims may be made in any order and may nest.
#[derive(Default)]
pub(crate) struct Claims {
    owners: Vec<OwnerInfo>,
    known: FxHashMap<OwnerInfo, Owner>,
    claims: Vec<(Range<Address>, Owner)>,
    pub(crate) carvings: Vec<Carving>,
    pub(crate) arenas: Vec<ptally_runtimes::Arena>,
    /// Each with the row whose bytes it counts.
    pub(crate) censuses: Vec<(&'static str, Census)>,
    pub(crate) findings: Vec<Finding>,
    pub(crate) notes: Vec<String>,
    pub(crate) notes_if_unexplained: Vec<String>,
}

impl Claims {
    /// The owner whose bytes go to the row `path`, and whose addresses the map calls `label`.
    pub fn owner(&mut self, path: &str, label: &str, how: How) -> Owner {
        let rank = if how == How::Guessed {
            Rank::Guessed
        } else {
            Rank::Proven
        };
        self.intern(OwnerInfo {
            path: path.into(),
            label: label.into(),
            how,
            rank,
            heap: None,
        })
    }

    /// Gives `range` to `owner`. Only its resident bytes count, so it may be a whole reservation.
    pub fn claim(&mut self, range: Range<Address>, owner: Owner) {
        if !range.is_empty() {
            self.claims.push((range, owner));
        }
    }

    /// Claims one range that is known from its owner's own structures.
    pub fn counted(&mut self, range: Range<Address>, path: &str, label: &str) {
        let owner = self.owner(path, label, How::Counted);
        self.claim(range, owner);
    }

    /// Says what limits the ledger, such as a version that is not known.
    pub fn note(&mut self, text: impl Into<String>) {
        let text = text.into();
        if !self.notes.contains(&text) {
            self.notes.push(text);
        }
    }

    /// The owner of the dynamic loader's own memory.
    pub(crate) fn loader(&mut self) -> Owner {
        self.origin("mmap/dynamic-loader".into(), "dynamic loader".into())
    }

    /// An owner that yields to every proven claim.
    pub(crate) fn origin(&mut self, path: String, label: String) -> Owner {
        self.intern(OwnerInfo {
            path,
            label,
            how: How::Counted,
            rank: Rank::Origin,
            heap: None,
        })
    }

    pub(crate) fn intern(&mut self, info: OwnerInfo) -> Owner {
        *self.known.entry(info).or_insert_with_key(|info| {
            self.owners.push(info.clone());
            Owner(self.owners.len() as u32 - 1)
        })
    }

    pub(crate) fn info(&self, owner: Owner) -> &OwnerInfo {
        &self.owners[owner.0 as usize]
    }

    /// Cuts the claimed addresses into ascending, disjoint segments. Each goes to the strongest
    /// claim, then the smallest, then the earliest.
    pub(crate) fn settle(&self) -> Vec<Segment> {
        let mut waiting: Vec<usize> = (0..self.claims.len()).collect();
        waiting.sort_unstable_by_key(|&index| Reverse(self.claims[index].0.start));
        let mut open = BinaryHeap::new();
        let mut segments = Vec::new();
        let mut at = Address::NULL;
        loop {
            while let Some(index) = waiting.pop_if(|index| self.claims[*index].0.start <= at) {
                let (range, owner) = &self.claims[index];
                open.push(Reverse((self.info(*owner).rank, range.size(), index)));
            }
            while open
                .peek()
                .is_some_and(|Reverse((.., index))| self.claims[*index].0.end <= at)
            {
                open.pop();
            }
            let next_start = waiting.last().map(|&index| self.claims[index].0.start);
            at = match (open.peek(), next_start) {
                (None, None) => return segments,
                (None, Some(start)) => start,
                (Some(&Reverse((_, claim_size, index))), _) => {
                    let (range, owner) = &self.claims[index];
                    let end = range.end.min(next_start.unwrap_or(Address::MAX));
                    segments.push(Segment {
                        range: at..end,
                        owner: *owner,
                        claim_size,
                    });
                    end
                }
            };
        }
    }

    /// Proven claims of different owners that cross, neither lying inside the other.
    pub(crate) fn overlaps(&self) -> Vec<Overlap> {
        const MOST_LISTED: usize = 32;
        let is_proven = |claim: &&(_, Owner)| self.info(claim.1).rank == Rank::Proven;
        let mut proven: Vec<_> = self.claims.iter().filter(is_proven).collect();
        proven.sort_by_key(|(range, _)| (range.start, Reverse(range.end)));
        let mut enclosing: Vec<&(Range<Address>, Owner)> = Vec::new();
        let mut overlaps = Vec::new();
        for claim @ (range, owner) in proven {
            while enclosing
                .pop_if(|(outer, _)| outer.end <= range.start)
                .is_some()
            {}
            if let Some((outer, other)) = enclosing.last()
                && outer.end < range.end
                && other != owner
                && overlaps.len() < MOST_LISTED
            {
                let labels = [other, owner].map(|owner| self.info(*owner).label.clone());
                overlaps.push(Overlap {
                    start: range.start,
                    end: outer.end,
                    labels,
                });
            }
            enclosing.push(claim);
        }
        overlaps
    }
}

impl ptally_runtimes::Sink for Claims {
    fn owner(&mut self, path: &str, label: &str, how: How) -> Owner {
        self.owner(path, label, how)
    }

    fn loader(&mut self) -> Owner {
        self.loader()
    }

    fn claim(&mut self, range: Range<Address>, owner: Owner) {
        self.claim(range, owner);
    }

    fn carve(&mut self, from: Owner, path: &str, bytes: u64, how: How) {
        self.carvings.push(Carving {
            from,
            path: path.to_owned(),
            bytes,
            how,
        });
    }

    fn arena(&mut self, arena: ptally_runtimes::Arena) {
        self.arenas.push(arena);
    }

    fn census(&mut self, row: &'static str, census: Census) {
        self.censuses.push((row, census));
    }

    fn finding(&mut self, kind: Overhead, bytes: u64, rows: &[&str], text: &str, remedy: Remedy) {
        /// Every collector keeps some room at hand.
        const USUAL_ROOM: u64 = 8 << 20;
        if bytes <= USUAL_ROOM {
            return;
        }
        let kind = FindingKind::Runtime(kind);
        self.findings
            .push(Finding::new(kind, bytes, rows, text, remedy));
    }

    fn note(&mut self, text: &str) {
        self.note(text);
    }

    fn note_if_unexplained(&mut self, text: &str) {
        self.notes_if_unexplained.push(text.to_owned());
    }
}
