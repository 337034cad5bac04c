//! Runs of equal blocks, which every size-class allocator is made of.

use crate::{Heap, Sink};
use ptally_process::{Address, AddressRange, Process};
use std::ops::Range;

/// What a block is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Use {
    Live,
    Cached,
    Free,
    /// The allocator took it for a table of its own.
    Table,
    /// What would tell is in swap.
    Unknown,
}

/// Addresses in blocks that look live to their slab, but that a cache holds.
#[derive(Default)]
pub(super) struct Marks(Vec<(Address, Use)>);

impl Marks {
    /// Far more than any allocator caches, so a corrupt cache cannot exhaust our memory.
    const MOST: usize = 1 << 23;

    pub fn add(&mut self, address: Address, what: Use) {
        if self.0.len() < Self::MOST {
            self.0.push((address, what));
        }
    }

    /// Marks as cached up to `most` blocks that are linked through their first words.
    pub fn add_list(&mut self, process: &Process, head: Address, most: u64) {
        let room = (Self::MOST - self.0.len()).min(most as usize);
        let links = std::iter::successors(Some(head), |&block| process.address(block));
        let blocks = links.take_while(|block| !block.is_null()).take(room);
        self.0.extend(blocks.map(|block| (block, Use::Cached)));
    }

    /// Ends the adding; lookups need it.
    pub fn sorted(mut self) -> Self {
        self.0.sort_unstable();
        self
    }

    pub fn within(&self, range: Range<Address>) -> impl Iterator<Item = (Address, Use)> + use<'_> {
        let first = self.0.partition_point(|mark| mark.0 < range.start);
        let from = self.0[first..].iter().copied();
        from.take_while(move |mark| mark.0 < range.end)
    }
}

/// One run of equal blocks. It is reused from run to run, to keep its buffer.
#[derive(Default)]
pub(super) struct Slab {
    start: Address,
    block_size: u64,
    blocks: Vec<Use>,
    /// The bytes reported as [`Use::Table`] so far.
    pub table_bytes: u64,
    /// Whether a list may lead to an aligned address inside a block.
    pub has_inner_links: bool,
}

impl Slab {
    /// Starts over with `count` live blocks. The caller has checked that they are mapped.
    pub fn begin(&mut self, start: Address, block_size: u64, count: u64) {
        (self.start, self.block_size) = (start, block_size);
        self.blocks.clear();
        self.blocks.resize(count as usize, Use::Live);
    }

    pub fn end(&self) -> Address {
        self.start + self.block_size * self.blocks.len() as u64
    }

    pub fn set(&mut self, index: u64, what: Use) {
        if let Some(block) = self.blocks.get_mut(index as usize) {
            *block = what;
        }
    }

    pub fn has_live_blocks(&self) -> bool {
        self.blocks.contains(&Use::Live) || self.blocks.contains(&Use::Unknown)
    }

    /// Marks the blocks of a list that is linked through their first words, and counts them.
    /// A link that leaves the slab, misses a block's start or comes round again gives `None`.
    pub fn mark_list(&mut self, process: &Process, head: Address, what: Use) -> Option<u64> {
        let (mut link, mut count) = (head, 0);
        while !link.is_null() {
            let offset = link.offset_from(self.start)?;
            let index = offset.checked_div(self.block_size)?;
            let block = self.blocks.get_mut(index as usize)?;
            let is_inner = self.has_inner_links && link.is_aligned(32);
            if *block != Use::Live || index * self.block_size != offset && !is_inner {
                return None;
            }
            *block = what;
            count += 1;
            link = process.address(link)?;
        }
        Some(count)
    }

    /// Marks the rest of the lists that swap has cut, which hold `free` blocks in all. A member is
    /// known by its link to another block. If more have one than are free, none can be told.
    pub fn mark_by_links(&mut self, process: &Process, free: u64) -> Option<()> {
        /// The last member of each list has no link.
        const MOST_LISTS: u64 = 3;
        let (range, size) = (self.start..self.end(), self.block_size);
        (process.has_swap() && process.meets_swap(range.clone())).then_some(())?;
        let (mut linked, mut hidden) = (Vec::new(), 0);
        for (index, start) in range.every(size).enumerate() {
            match process.address(start) {
                _ if self.blocks[index] != Use::Live => {}
                None => (self.blocks[index], hidden) = (Use::Unknown, hidden + 1),
                Some(link) if range.contains(&link) && (link - self.start).is_multiple_of(size) => {
                    linked.push(index);
                    let is_last = process.address(link) == Some(Address::NULL);
                    linked.extend(is_last.then_some(((link - self.start) / size) as usize));
                }
                Some(_) => {}
            }
        }
        linked.retain(|&index| self.blocks[index] == Use::Live);
        let marked = self.blocks.iter().filter(|&&block| block == Use::Free);
        let found = (marked.count() + linked.len()) as u64;
        let what = if found <= free {
            Use::Free
        } else {
            Use::Unknown
        };
        linked.iter().for_each(|&index| self.blocks[index] = what);
        (found + hidden + MOST_LISTS >= free).then_some(())
    }

    /// Makes unknown the live blocks at the addresses for which `is_doubtful` holds.
    pub fn doubt(&mut self, is_doubtful: impl Fn(Address) -> bool) {
        let starts = (self.start..self.end()).every(self.block_size);
        for (block, start) in self.blocks.iter_mut().zip(starts) {
            if *block == Use::Live && is_doubtful(start) {
                *block = Use::Unknown;
            }
        }
    }

    /// Gives the live blocks that hold a mark that mark's use.
    pub fn apply(&mut self, marks: &Marks) {
        for (address, what) in marks.within(self.start..self.end()) {
            let block = &mut self.blocks[((address - self.start) / self.block_size) as usize];
            if *block == Use::Live {
                *block = what;
            }
        }
    }

    pub fn report(&mut self, heap: &mut Heap<impl Sink>) {
        let mut at = self.start;
        for run in self.blocks.chunk_by(|a, b| a == b) {
            let range = at..at + self.block_size * run.len() as u64;
            at = range.end;
            match run[0] {
                Use::Live => range
                    .every(self.block_size)
                    .for_each(|block| heap.live(block..block + self.block_size)),
                Use::Cached => heap.cached(range),
                Use::Free => heap.free(range),
                Use::Unknown => heap.unknown(range),
                Use::Table => {
                    self.table_bytes += range.size();
                    heap.metadata(range);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_process::fake::FakeTarget;

    #[test]
    fn a_free_list_is_counted_unless_it_is_corrupt() {
        const START: u64 = 0x10000;
        let count_with_last_link = |link: u64| {
            let mut target = FakeTarget::default();
            target.map(START..START + 4096, "");
            target.write_words(START, &[START + 64]);
            target.write_words(START + 64, &[link]);
            let mut slab = Slab::default();
            slab.begin(Address(START), 32, 4);
            slab.mark_list(&Process::new(&target, true), Address(START), Use::Free)
        };
        assert_eq!(count_with_last_link(0), Some(2));
        for corrupt in [START, START + 40, START + 128, 8, u64::MAX] {
            assert_eq!(count_with_last_link(corrupt), None, "{corrupt:#x}");
        }
    }
}
