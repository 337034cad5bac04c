//! Which module lies where in one process image, now and in the recent past.
//!
//! Heap, CPU and system-call stacks all resolve through this model. It is versioned by time, so
//! a sample that is read late still meets the library that was loaded when it was taken.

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

impl Ranged for Mapping {
    fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    fn over(&self, range: Range<u64>) -> Self {
        Self { range, ..*self }
    }
}

/// The modules of one process image. A forked child starts with a clone.
#[derive(Clone, Default)]
pub struct AddressSpace {
    current: BTreeMap<u64, Mapping>,
    /// What was unmapped and when, oldest first.
    past: VecDeque<(Mapping, u64)>,
}

impl AddressSpace {
    /// Notes that `mapping` replaced whatever lay in its range at `time`.
    pub fn map(&mut self, mapping: Mapping, time: u64) {
        if !mapping.range.is_empty() && self.current.get(&mapping.range.start) != Some(&mapping) {
            self.unmap(mapping.range.clone(), time);
            self.current.insert(mapping.range.start, mapping);
        }
    }

    /// Notes that `range` ceased to hold modules at `time`.
    pub fn unmap(&mut self, range: Range<u64>, time: u64) {
        cut_out(&mut self.current, range, |piece| {
            if self.past.len() == REMEMBERED_UNMAPPINGS {
                self.past.pop_front();
            }
            self.past.push_back((piece, time));
        });
    }

    /// What held `address` at `time`.
    pub fn find(&self, address: u64, time: u64) -> Option<&Mapping> {
        let unmapped_since = self
            .past
            .iter()
            .rev()
            .take_while(|(_, until)| time < *until);
        let then = unmapped_since
            .map(|(mapping, _)| mapping)
            .filter(|mapping| mapping.range.contains(&address))
            .last();
        then.or_else(|| {
            let (_, mapping) = self.current.range(..=address).next_back()?;
            mapping.range.contains(&address).then_some(mapping)
        })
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

    /// The present mappings, in order of address.
    pub fn mappings(&self) -> impl Iterator<Item = &Mapping> {
        self.current.values()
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
