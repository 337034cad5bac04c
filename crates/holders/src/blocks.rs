//! The live blocks in order of address, and the way from a pointer to its block.

use ptally_process::{Address, AddressRange};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A gap or a block of this size ends a [`Zone`], so that each zone is evenly filled.
const FAR: u64 = 4 << 20;
/// Stands for a size that is kept on the side.
const HUGE: u32 = u32::MAX;

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Block {
    start: u64,
    size: u32,
}

/// Blocks in any order.
#[derive(Default)]
pub(crate) struct Unsorted {
    blocks: Vec<Block>,
    /// Sizes by start.
    huge: FxHashMap<u64, u64>,
}

impl Unsorted {
    #[inline]
    pub fn add(&mut self, block: Range<Address>) {
        if block.is_empty() || !block.end.is_plausible() {
            return;
        }
        let (start, size) = (block.start.0, u32::try_from(block.size()).unwrap_or(HUGE));
        if size == HUGE {
            self.huge.insert(start, block.size());
        }
        self.blocks.push(Block { start, size });
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn sorted(self) -> Blocks {
        let Self { mut blocks, huge } = self;
        // This sort merges the runs that the walkers give.
        blocks.sort_by_key(|block| block.start);
        blocks.dedup_by_key(|block| block.start);
        let mut sorted = Blocks {
            blocks,
            huge,
            zones: Vec::new(),
            buckets: Vec::new(),
        };
        let mut first = 0;
        for index in 0..sorted.len() {
            let range = sorted.range(index);
            let next = (index + 1 < sorted.len()).then(|| sorted.range(index + 1));
            // One allocator may have taken its pages from another, and a torn heap may say anything.
            if let Some(next) = next.as_ref().filter(|next| next.start < range.end) {
                sorted.shorten(index, next.start - range.start);
            }
            if next.is_none_or(|next| next.end - range.start >= FAR) {
                sorted.add_zone(first..index + 1);
                first = index + 1;
            }
        }
        sorted
    }
}

/// Neighbouring blocks, whose addresses are cut into about as many equal buckets.
struct Zone {
    range: Range<u64>,
    shift: u32,
    first_bucket: usize,
}

/// Disjoint blocks, numbered by address.
pub(crate) struct Blocks {
    blocks: Vec<Block>,
    huge: FxHashMap<u64, u64>,
    zones: Vec<Zone>,
    /// For each bucket, the last block that starts no later than it.
    buckets: Vec<u32>,
}

/// Where a pointer leads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Hit {
    pub block: u32,
    pub offset: u64,
}

impl Blocks {
    pub fn len(&self) -> u32 {
        self.blocks.len() as u32
    }

    #[inline]
    pub fn range(&self, index: u32) -> Range<Address> {
        let Block { start, size } = self.blocks[index as usize];
        let size = match size {
            HUGE => self.huge[&start],
            _ => size.into(),
        };
        Range::of(start..start + size)
    }

    /// From the first block's start to the last one's end.
    pub fn bounds(&self) -> Range<u64> {
        let ends = self.zones.first().zip(self.zones.last());
        ends.map_or(0..0, |(first, last)| first.range.start..last.range.end)
    }

    /// The block that holds `address`.
    #[inline(always)]
    pub fn find(&self, address: u64) -> Option<Hit> {
        let zone = self.zones.partition_point(|zone| zone.range.end <= address);
        let zone = self.zones.get(zone)?;
        let bucket = address.checked_sub(zone.range.start)? >> zone.shift;
        let bucket = zone.first_bucket + bucket as usize;
        let (first, last) = (self.buckets[bucket], self.buckets[bucket + 1]);
        let later = &self.blocks[first as usize + 1..last as usize + 1];
        let is_before = |block: &Block| block.start <= address;
        // Counting has no step that waits for the one before, and most buckets have few blocks.
        let passed = match later.len() {
            ..=8 => later.iter().filter(|block| is_before(block)).count(),
            _ => later.partition_point(is_before),
        };
        let block = first + passed as u32;
        let range = self.range(block);
        (address < range.end.0).then(|| Hit {
            block,
            offset: address - range.start.0,
        })
    }

    /// Forgets the addresses.
    pub fn into_sizes(self) -> Sizes {
        let numbered = (0..).zip(&self.blocks);
        let huge = numbered.filter(|(_, block)| block.size == HUGE);
        Sizes {
            huge: huge
                .map(|(index, _)| (index, self.range(index).size()))
                .collect(),
            sizes: self.blocks.iter().map(|block| block.size).collect(),
        }
    }

    fn shorten(&mut self, index: u32, size: u64) {
        let block = &mut self.blocks[index as usize];
        block.size = u32::try_from(size).unwrap_or(HUGE);
        if block.size == HUGE {
            self.huge.insert(block.start, size);
        }
    }

    fn add_zone(&mut self, members: Range<u32>) {
        let range = self.range(members.start).start.0..self.range(members.end - 1).end.0;
        let usual = (range.end - range.start) / members.len() as u64;
        let shift = usual.next_power_of_two().ilog2() + 1;
        let first_bucket = self.buckets.len();
        let mut last = members.start;
        for bucket in 0..((range.end - range.start) >> shift) + 2 {
            let start = range.start + (bucket << shift);
            while last + 1 < members.end && self.blocks[last as usize + 1].start <= start {
                last += 1;
            }
            self.buckets.push(last);
        }
        self.zones.push(Zone {
            range,
            shift,
            first_bucket,
        });
    }
}

/// The size of each block.
pub(crate) struct Sizes {
    sizes: Vec<u32>,
    huge: FxHashMap<u32, u64>,
}

impl Sizes {
    /// `None` past the last block.
    #[inline]
    pub fn get(&self, block: u32) -> Option<u64> {
        Some(match *self.sizes.get(block as usize)? {
            HUGE => self.huge[&block],
            size => size.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_every_address_finds_the_block_that_a_plain_search_does() {
        ptally_fuzz::run(200, |random| {
            let mut unsorted = Unsorted::default();
            for _ in 0..random.below(60) {
                let bits = [
                    *random.pick(&[8, 12, 24, 40]),
                    *random.pick(&[3, 5, 7, 23, 34]),
                ];
                let [start, size] = bits.map(|bits| 1 + random.below(1 << bits));
                unsorted.add(Range::of(start..start + size));
            }
            let blocks = unsorted.sorted();
            let ranges: Vec<_> = (0..blocks.len()).map(|at| blocks.range(at)).collect();
            assert!(ranges.windows(2).all(|two| two[0].end <= two[1].start));
            for edge in ranges.iter().flat_map(|range| [range.start, range.end]) {
                for address in [edge - 1, edge, edge + 1] {
                    let holder = ranges.iter().position(|range| range.contains(&address));
                    let found = blocks.find(address.0).map(|hit| hit.block as usize);
                    assert_eq!(found, holder, "{address:?} in {ranges:?}");
                }
            }
            let total = ranges.iter().map(Range::size).sum::<u64>();
            let sizes = blocks.into_sizes();
            assert_eq!(
                (0..).map_while(|block| sizes.get(block)).sum::<u64>(),
                total
            );
        });
    }
}
