//! Which small blocks are free. Each class has one list of them, through all the chunks.
//!
//! Following a list from block to block would jump all over the heap, and end at the first page in
//! swap. So the blocks are read in order, and the lists followed in a copy of their links.

use super::chunk::{BINS, CHUNK_SIZE, Chunk};
use ptally_process::{Address, Process};

pub(super) struct Links<'c> {
    chunks: &'c [Chunk],
    /// For each class, in ascending order: the blocks that begin with the address of another.
    bins: [Vec<(Address, Address)>; BINS.len()],
    /// The bytes of all small blocks, and of those among them that could not be read.
    pub bytes: u64,
    pub unread: u64,
}

/// For each class, the free blocks in ascending order.
pub(super) struct FreeSlots(pub [Vec<Address>; BINS.len()]);

impl<'c> Links<'c> {
    /// `chunks` are in ascending order.
    pub fn read(process: &Process, chunks: &'c [Chunk]) -> Self {
        let mut links = Self {
            chunks,
            bins: Default::default(),
            bytes: 0,
            unread: 0,
        };
        let runs = chunks.iter().flat_map(|chunk| chunk.runs.iter().flatten());
        for (bin, slots) in runs.filter_map(|run| run.slots()) {
            for slot in slots {
                links.bytes += BINS[bin].0;
                match process.address(slot) {
                    Some(next) if links.is_slot(next, bin) => links.bins[bin].push((slot, next)),
                    Some(_) => {}
                    None => links.unread += BINS[bin].0,
                }
            }
        }
        links
    }

    fn is_slot(&self, address: Address, bin: usize) -> bool {
        let start = address.align_down(CHUNK_SIZE);
        let found = (self.chunks).binary_search_by_key(&start, |chunk| chunk.start);
        found.is_ok_and(|index| self.chunks[index].has_slot(address, bin))
    }

    /// The blocks that are reached from the lists' `heads`.
    pub fn listed(&self, heads: &[Address; BINS.len()]) -> FreeSlots {
        FreeSlots::of(|bin| {
            let links = &self.bins[bin];
            let next = |slot: &Address| {
                let found = links.binary_search_by_key(slot, |link| link.0);
                found.ok().map(|index| links[index].1)
            };
            let head = Some(heads[bin]).filter(|&head| self.is_slot(head, bin));
            let list = std::iter::successors(head, next);
            list.take(links.len() + 1).collect()
        })
    }

    /// The blocks at either end of a link, for when the lists are cut. PHP's strings, arrays and
    /// objects begin with a count, so next to no block in use is among them.
    pub fn linked(&self) -> FreeSlots {
        FreeSlots::of(|bin| self.bins[bin].iter().flat_map(|&(a, b)| [a, b]).collect())
    }
}

impl FreeSlots {
    fn of(slots_in: impl Fn(usize) -> Vec<Address>) -> Self {
        Self(std::array::from_fn(|bin| {
            let mut slots = slots_in(bin);
            slots.sort_unstable();
            slots.dedup();
            slots
        }))
    }

    pub fn bytes(&self) -> u64 {
        let bins = self.0.iter().zip(BINS);
        bins.map(|(slots, (size, _))| slots.len() as u64 * size)
            .sum()
    }
}
