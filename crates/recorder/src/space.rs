//! Which module lies where in one process image, now and in the recent past.
//!
//! An image has one, which the agent feeds from the loader's list and samplers from the kernel's
//! records. It is versioned by time, so their reports may come in any order, and a stack that is
//! read late still meets the library that was loaded when it was taken.

use crate::modules::ModuleId;
use crate::ranges::{Ranged, cut_out};
use crate::stacks::Frame;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

/// A time that stands for the present.
pub const NOW: u64 = u64::MAX;

/// Events are read within milliseconds, so older unmappings cannot matter.
const REMEMBERED_UNMAPPINGS: usize = 256;

/// A part of a module in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// Its addresses in the process.
    pub range: Range<u64>,
    /// Whose part it is.
    pub module: ModuleId,
    /// An address in the process minus the same address in the file.
    pub bias: u64,
}

/// A mapping, and the time from which it is known to have been there.
#[derive(Clone)]
struct Version {
    mapping: Mapping,
    since: u64,
    is_from_loader: bool,
}

impl Ranged for Version {
    fn range(&self) -> Range<u64> {
        self.mapping.range.clone()
    }

    fn over(&self, range: Range<u64>) -> Self {
        Self {
            mapping: Mapping {
                range,
                ..self.mapping
            },
            ..*self
        }
    }
}

/// The modules of one process image.
#[derive(Clone, Default)]
pub struct AddressSpace {
    current: BTreeMap<u64, Version>,
    /// What was replaced or unmapped, and when.
    past: VecDeque<(Version, u64)>,
    last_change: u64,
    revision: u64,
}

impl AddressSpace {
    /// Notes that `mapping` replaced whatever lay in its range at `time`.
    pub fn map(&mut self, mapping: Mapping, time: u64) {
        let is_known = |known: &Version| known.mapping == mapping && known.since <= time;
        if !self.current.get(&mapping.range.start).is_some_and(is_known) {
            self.insert(Version {
                mapping,
                since: time,
                is_from_loader: false,
            });
        }
    }

    /// Notes that the loader's list had `mapping` at `time`. Returns false if the list has said so
    /// before, and nothing has come in between.
    pub fn map_listed(&mut self, mapping: Mapping, time: u64) -> bool {
        let is_known = |known: &Version| known.mapping == mapping && known.is_from_loader;
        let is_news = !self.current.get(&mapping.range.start).is_some_and(is_known);
        if is_news {
            self.insert(Version {
                mapping,
                since: time,
                is_from_loader: true,
            });
        }
        is_news
    }

    fn insert(&mut self, new: Version) {
        if new.range().is_empty() {
            return;
        }
        self.revision += 1;
        let later = self.take_out(new.range(), new.since);
        self.current.insert(new.range().start, new.clone());
        for piece in later {
            cut_out(&mut self.current, piece.range(), drop);
            self.remember(new.over(piece.range()), piece.since);
            self.current.insert(piece.range().start, piece);
        }
    }

    /// Notes that `range` ceased to hold modules at `time`.
    pub fn unmap(&mut self, range: Range<u64>, time: u64) {
        for piece in self.take_out(range, time) {
            self.current.insert(piece.range().start, piece);
        }
    }

    /// Empties `range`. What lay there at `time` becomes the past, and what came later is returned.
    fn take_out(&mut self, range: Range<u64>, time: u64) -> Vec<Version> {
        self.last_change = self.last_change.max(time);
        let mut pieces = Vec::new();
        cut_out(&mut self.current, range, |piece| pieces.push(piece));
        for piece in pieces.extract_if(.., |piece| piece.since <= time) {
            self.remember(piece, time);
        }
        pieces
    }

    fn remember(&mut self, version: Version, until: u64) {
        if self.past.len() == REMEMBERED_UNMAPPINGS {
            self.past.pop_front();
        }
        self.past.push_back((version, until));
    }

    /// Adds what `parent` had when it forked this image at `time`.
    pub fn inherit(&mut self, parent: &Self, time: u64) {
        let past = parent.past.iter().filter(|(_, until)| time < *until);
        let versions = past
            .map(|(version, _)| version)
            .chain(parent.current.values());
        for version in versions.filter(|version| version.since <= time) {
            self.map(version.mapping.clone(), version.since);
        }
    }

    /// A number that changes whenever a module is mapped.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The modules that are mapped now, each at least once.
    pub fn modules(&self) -> impl Iterator<Item = ModuleId> {
        self.current.values().map(|version| version.mapping.module)
    }

    /// What held `address` at `time`, or else the first thing that is known to have held it since.
    pub fn find(&self, address: u64, time: u64) -> Option<&Mapping> {
        let holds = |version: &&Version| version.mapping.range.contains(&address);
        let below = self.current.range(..=address).next_back();
        let current = below.map(|(_, version)| version).filter(holds);
        let found = if time >= self.last_change || current.is_some_and(|it| it.since <= time) {
            current
        } else {
            let past = self.past.iter().filter(|(_, until)| time < *until);
            let candidates = past
                .map(|(version, _)| version)
                .filter(holds)
                .chain(current);
            candidates.min_by_key(|it| (it.since > time, it.since.abs_diff(time)))
        };
        found.map(|version| &version.mapping)
    }

    /// The frame for the instruction at `address`. For a return address, pass the one before it.
    pub fn frame(&self, address: u64, time: u64) -> Frame {
        match self.find(address, time) {
            Some(mapping) => Frame::Native {
                module: mapping.module,
                address: address.wrapping_sub(mapping.bias),
            },
            None => Frame::Jit { address },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapping(range: Range<u64>, module: u32) -> Mapping {
        Mapping {
            bias: range.start,
            range,
            module: ModuleId(module),
        }
    }

    #[test]
    fn reports_of_the_loader_and_the_kernel_may_come_in_any_order() {
        // Two libraries follow each other at one place. The loader's list is read a little later.
        let reports = [(1, 10, false), (1, 12, true), (2, 20, false), (2, 22, true)];
        for order in [
            [0, 1, 2, 3],
            [1, 3, 0, 2],
            [0, 2, 1, 3],
            [1, 0, 3, 2],
            [0, 1, 3, 2],
        ] {
            let mut space = AddressSpace::default();
            for (module, time, is_listed) in order.map(|index| reports[index]) {
                match is_listed {
                    true => assert!(space.map_listed(mapping(100..190, module), time)),
                    false => space.map(mapping(100..200, module), time),
                }
            }
            let module = |time| space.find(150, time).unwrap().module.0;
            assert_eq!(
                [11, 12, 19, 21, 22, NOW].map(module),
                [1, 1, 1, 2, 2, 2],
                "{order:?}"
            );
            assert!(!space.map_listed(mapping(100..190, 2), 30));
        }
    }

    #[test]
    fn a_child_has_its_parents_modules_as_of_the_fork_and_keeps_its_own() {
        let [mut parent, mut child] = <[AddressSpace; 2]>::default();
        parent.map(mapping(100..200, 1), 10);
        parent.map(mapping(300..400, 2), 10);
        parent.map_listed(mapping(100..200, 3), 30);
        child.map_listed(mapping(300..400, 4), 25);
        child.inherit(&parent, 20);
        let module = |(address, time)| child.find(address, time).unwrap().module.0;
        assert_eq!([(150, NOW), (350, 21), (350, NOW)].map(module), [1, 2, 4]);
    }

    #[test]
    fn an_address_resolves_against_its_own_moment() {
        let mut space = AddressSpace::default();
        space.map(mapping(100..200, 1), 10);
        space.map(mapping(140..160, 2), 20);
        space.unmap(150..170, 30);
        let module = |address, time| space.find(address, time).map(|found| found.module.0);
        assert_eq!(
            [15, 25, 35].map(|time| module(155, time)),
            [Some(1), Some(2), None]
        );
        assert_eq!(
            [99, 100, 145, 165, 170, 200].map(|at| module(at, NOW)),
            [None, Some(1), Some(2), None, Some(1), None]
        );
        assert_eq!(
            space.frame(180, NOW),
            Frame::Native {
                module: ModuleId(1),
                address: 80
            }
        );
    }
}
