//! A target whose writable memory was copied at one moment.

use crate::{Address, AddressRange, Held, Module, Region, Relative, Runs, Snapshot, Target};
use std::ops::Range;

/// A failed read loses no more than this.
const PIECE: u64 = 1 << 20;

/// A copy of what a target can change. The rest is still read from the target.
pub struct Frozen<T> {
    target: T,
    wanted: Runs,
    /// The addresses of `bytes`, in the same order.
    copied: Runs,
    bytes: Vec<u8>,
}

/// The pages of `snapshot` that a copy has.
pub fn pages_to_copy(snapshot: &Snapshot) -> Runs {
    let sets = snapshot
        .pages
        .iter()
        .flat_map(|pages| [&pages.resident, &pages.uncharged]);
    let regions = || {
        snapshot
            .regions
            .iter()
            .filter(|region| region.may_hold_pointers())
    };
    sets.flat_map(|set| regions().flat_map(|region| set.within(region.range())))
        .collect()
}

impl<T: Target> Frozen<T> {
    /// Copies the memory of `target`, which should be stopped.
    pub fn of(target: T) -> Self {
        let snapshot = target.snapshot();
        let wanted = pages_to_copy(snapshot);
        let (mut copied, mut bytes) = (Runs::default(), vec![0; wanted.bytes() as usize]);
        let mut copy = |range: Range<Address>| {
            let room = &mut bytes[copied.bytes() as usize..][..range.size() as usize];
            let is_read = target.read_memory(range.start, room);
            copied.extend(is_read.then_some(range).into_iter());
            is_read
        };
        for run in snapshot
            .regions
            .iter()
            .flat_map(|region| wanted.within(region.range()))
        {
            for piece in run
                .every(PIECE)
                .map(|start| start..run.end.min(start + PIECE))
            {
                if !copy(piece.clone()) {
                    let pages = piece.every(snapshot.page_size);
                    pages.for_each(|page| _ = copy(page..piece.end.min(page + snapshot.page_size)));
                }
            }
        }
        Self {
            target,
            wanted,
            copied,
            bytes,
        }
    }

    /// The target as it is now.
    pub fn original(&self) -> &T {
        &self.target
    }
}

impl<T: Target> Target for Frozen<T> {
    fn snapshot(&self) -> &Snapshot {
        self.target.snapshot()
    }

    fn read_memory(&self, address: Address, buffer: &mut [u8]) -> bool {
        let range = address..address.saturating_add(buffer.len() as u64);
        let offsets =
            |part: &Range<Address>| (part.start - address) as usize..(part.end - address) as usize;
        for part in self.copied.within(range.clone()) {
            let start = self.copied.bytes_below(part.start) as usize;
            buffer[offsets(&part)].copy_from_slice(&self.bytes[start..][..part.size() as usize]);
        }
        self.copied.gaps(range).all(|part| {
            self.wanted.bytes_in(part.clone()) == 0
                && self
                    .target
                    .read_memory(part.start, &mut buffer[offsets(&part)])
        })
    }

    fn read_file(&self, region: &Region, offset: u64, buffer: &mut [u8]) -> bool {
        self.target.read_file(region, offset, buffer)
    }

    fn initial_environment(&self) -> Vec<u8> {
        self.target.initial_environment()
    }

    fn held_by_descriptors(&self) -> Held {
        self.target.held_by_descriptors()
    }

    fn has_huge_pages_by_default(&self) -> bool {
        self.target.has_huge_pages_by_default()
    }

    fn relative(&self, which: Relative) -> Option<Box<dyn Target>> {
        self.target.relative(which)
    }

    fn modules(&self) -> Option<Vec<Module>> {
        self.target.modules()
    }
}
