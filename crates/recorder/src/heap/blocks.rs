//! The live blocks of one image, by address.
//!
//! In exact mode this is where the recorder spends its time. Small blocks, which are most, sit in
//! arrays indexed by address, so the recorder's memory accesses are as local as the program's
//! own. A hash table would miss the cache on nearly every event of a large heap.
//!
//! An array has a cell for each grain of its stretch of addresses. Grains start about as large as
//! the first block, and are halved whenever two blocks start in one. So a block takes a cell or
//! two, and no search.

use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;

/// Allocators align all but their tiniest blocks to this.
const ALIGNMENT: u64 = 16;
/// How many places there are in a stretch at which a block can start.
const SPOTS: usize = 1 << SPOT_BITS;
const SPOT_BITS: u32 = 10;
const STRETCH: u64 = ALIGNMENT * SPOTS as u64;
/// A grain starts with this many spots, as powers of two. Few allocators' blocks are only one apart.
const FIRST_GRAINS: RangeInclusive<u32> = 1..=6;
const SIZE_BITS: u32 = 12;
const ADDED_BITS: u32 = u32::BITS - SPOT_BITS - SIZE_BITS;
/// No block is larger than the address space. A larger claim would overflow the recording's sums.
pub(super) const LARGEST_BLOCK: u64 = 1 << 47;
const HINTS: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Block {
    pub size: u64,
    /// The site's index in the image's tally.
    pub site: u32,
    /// The bytes that the allocator added, plus one; 0 if unknown.
    pub added: u32,
}

/// A small block. All zeroes is no block.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct Packed {
    site: u32,
    /// From the low bits up: its spot, its size plus one, and [`Block::added`].
    shape: u32,
}

impl Packed {
    #[inline(always)]
    fn of(address: u64, block: Block) -> Option<Self> {
        let fits = block.size < (1 << SIZE_BITS) - 1 && block.added < 1 << ADDED_BITS;
        (fits && address.is_multiple_of(ALIGNMENT)).then(|| Self {
            site: block.site,
            shape: (block.added << SIZE_BITS | (block.size as u32 + 1)) << SPOT_BITS
                | spot(address) as u32,
        })
    }

    #[inline(always)]
    fn is_empty(self) -> bool {
        self.shape == 0
    }

    #[inline(always)]
    fn spot(self) -> usize {
        self.shape as usize % SPOTS
    }

    #[inline(always)]
    fn block(self) -> Option<Block> {
        let size = (self.shape >> SPOT_BITS) % (1 << SIZE_BITS);
        Some(Block {
            size: size.checked_sub(1)?.into(),
            site: self.site,
            added: self.shape >> (SPOT_BITS + SIZE_BITS),
        })
    }

    /// The block, if it is the one at `address` of its stretch.
    #[inline(always)]
    fn at(self, address: u64) -> Option<Block> {
        (self.block()).filter(|_| self.spot() as u64 * ALIGNMENT == address % STRETCH)
    }
}

struct Stretch {
    /// Its first address divided by [`STRETCH`].
    number: u64,
    count: u32,
    /// The spots in a grain, as a power of two.
    grain: u32,
    cells: Box<[Packed]>,
}

fn empty_cells(grain: u32) -> Box<[Packed]> {
    vec![Packed::default(); SPOTS >> grain].into()
}

impl Stretch {
    #[inline(always)]
    fn cell(&self, address: u64) -> usize {
        spot(address) >> self.grain
    }

    /// Adds a block whose cell is taken. Returns the one that was at its very address.
    #[cold]
    fn crowd_in(&mut self, new: Packed) -> Option<Block> {
        let rival = &mut self.cells[new.spot() >> self.grain];
        let Some(grain) = (rival.spot() ^ new.spot()).checked_ilog2() else {
            return std::mem::replace(rival, new).block();
        };
        let old = std::mem::replace(&mut self.cells, empty_cells(grain));
        for packed in old.into_iter().filter(|old| !old.is_empty()).chain([new]) {
            self.cells[packed.spot() >> grain] = packed;
        }
        (self.grain, self.count) = (grain, self.count + 1);
        None
    }

    fn blocks(&self) -> impl Iterator<Item = (u64, Block)> {
        let address = |packed: &Packed| self.number * STRETCH + packed.spot() as u64 * ALIGNMENT;
        (self.cells.iter()).filter_map(move |packed| Some((address(packed), packed.block()?)))
    }
}

#[derive(Default)]
pub(super) struct LiveBlocks {
    /// Samples lie too far apart for arrays.
    dense: bool,
    small: Vec<Stretch>,
    /// The index in `small`, by number.
    places: FxHashMap<u64, u32>,
    /// The same by the number's low bits. It spares the hashing, and may be out of date.
    hints: Vec<u32>,
    others: FxHashMap<u64, Block>,
}

#[inline(always)]
fn spot(address: u64) -> usize {
    (address / ALIGNMENT) as usize % SPOTS
}

impl LiveBlocks {
    /// For when every block is recorded.
    pub fn dense() -> Self {
        Self {
            dense: true,
            hints: vec![0; HINTS],
            ..Self::default()
        }
    }

    /// Returns the block of like size that was at `address`, if its free went unseen.
    #[inline(always)]
    pub fn insert(&mut self, address: u64, block: Block) -> Option<Block> {
        let Some(packed) = Packed::of(address, block).filter(|_| self.dense) else {
            return self.others.insert(address, block);
        };
        let place = self
            .place(address)
            .unwrap_or_else(|| self.add_stretch(address, block.size));
        let stretch = &mut self.small[place];
        let cell = &mut stretch.cells[stretch.cell(address)];
        if !cell.is_empty() {
            return stretch.crowd_in(packed);
        }
        *cell = packed;
        stretch.count += 1;
        None
    }

    #[inline(always)]
    fn hinted(&self, address: u64) -> Option<usize> {
        let place = *self.hints.get((address / STRETCH) as usize % HINTS)? as usize;
        (self.small.get(place)?.number == address / STRETCH).then_some(place)
    }

    #[inline(always)]
    fn place(&mut self, address: u64) -> Option<usize> {
        self.hinted(address).or_else(|| {
            let place = *self.places.get(&(address / STRETCH))?;
            self.hints[(address / STRETCH) as usize % HINTS] = place;
            Some(place as usize)
        })
    }

    #[cold]
    fn add_stretch(&mut self, address: u64, size: u64) -> usize {
        let (number, place) = (address / STRETCH, self.small.len());
        let grain = size.div_ceil(ALIGNMENT).max(1).ilog2();
        let grain = grain.clamp(*FIRST_GRAINS.start(), *FIRST_GRAINS.end());
        self.small.push(Stretch {
            number,
            count: 0,
            grain,
            cells: empty_cells(grain),
        });
        self.places.insert(number, place as u32);
        place
    }

    #[inline(always)]
    pub fn remove(&mut self, &address: &u64) -> Option<Block> {
        if let Some(stretch) = self.place(address).map(|place| &mut self.small[place])
            && let cell = &mut stretch.cells[stretch.cell(address)]
            && let Some(block) = cell.at(address)
        {
            *cell = Packed::default();
            stretch.count -= 1;
            return Some(block);
        }
        self.others.remove(&address)
    }

    pub fn get(&self, address: u64) -> Option<Block> {
        (self.places.get(&(address / STRETCH)))
            .map(|&place| &self.small[place as usize])
            .and_then(|stretch| stretch.cells[stretch.cell(address)].at(address))
            .or_else(|| self.others.get(&address).copied())
    }

    /// Starts bringing the place for `address` into the cache.
    #[inline(always)]
    pub fn prefetch(&self, address: u64) {
        if let Some(stretch) = self.hinted(address).map(|place| &self.small[place]) {
            ptally_os::prefetch(&stretch.cells[stretch.cell(address)]);
        }
    }

    /// Frees the arrays that hold no block. Doing so at once would free and make one over and over.
    pub fn shrink(&mut self) {
        let before = self.small.len();
        self.small.retain(|stretch| stretch.count > 0);
        if self.small.len() < before {
            self.places = self
                .small
                .iter()
                .map(|stretch| stretch.number)
                .zip(0..)
                .collect();
        }
    }

    /// All of them, in order of address.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Block)> {
        let mut stretches: Vec<_> = self
            .small
            .iter()
            .filter(|stretch| stretch.count > 0)
            .collect();
        stretches.sort_unstable_by_key(|stretch| stretch.number);
        let mut small = stretches.into_iter().flat_map(Stretch::blocks).peekable();
        let mut others: Vec<_> = self.others.iter().map(|(&at, &one)| (at, one)).collect();
        others.sort_unstable_by_key(|&(address, _)| std::cmp::Reverse(address));
        std::iter::from_fn(move || {
            let is_first = |one: &(u64, Block)| others.last().is_none_or(|other| one.0 < other.0);
            small.next_if(is_first).or_else(|| others.pop())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_of_any_size_and_alignment_come_back_as_they_went_in() {
        let block = |size, added| Block {
            size,
            site: 7,
            added,
        };
        let all = [
            (16, block(0, 1)),
            (STRETCH, block(4094, 1023)),
            (24, block(8, 1)),
            (48, block(4095, 0)),
            (64, block(1, 1 << 20)),
        ];
        let mut live = LiveBlocks::dense();
        all.iter()
            .for_each(|&(address, block)| assert_eq!(live.insert(address, block), None));
        live.shrink();
        assert!(live.iter().count() == all.len() && live.iter().all(|found| all.contains(&found)));
        for (address, block) in all.into_iter().rev() {
            assert_eq!(
                [live.remove(&address), live.remove(&address)],
                [Some(block), None]
            );
        }
        live.shrink();
        assert!(live.small.is_empty());
    }

    #[test]
    fn any_mixture_is_kept_as_a_plain_map_would() {
        let (mut live, mut plain) = (LiveBlocks::dense(), std::collections::BTreeMap::new());
        let mut noise = 1_u64;
        for site in 0..30_000 {
            noise = noise
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            let address =
                ((noise >> 32) % (9 * STRETCH)).next_multiple_of(8 << ((noise >> 24) % 8));
            let size = (noise >> 16) % 4000;
            let block = Block {
                size,
                site,
                added: 1,
            };
            assert_eq!(live.get(address), plain.get(&address).copied());
            match noise >> 63 {
                0 => assert_eq!(live.insert(address, block), plain.insert(address, block)),
                _ => assert_eq!(live.remove(&address), plain.remove(&address)),
            }
        }
        assert!(live.iter().eq(plain));
    }

    #[test]
    fn a_full_heap_takes_at_most_two_cells_a_block() {
        for size in [24, 40, 100, 248, 1000] {
            let (mut live, step) = (LiveBlocks::dense(), (size + 8_u64).next_multiple_of(16));
            let (site, added) = (0, 1);
            (0..10_000).for_each(|nth| _ = live.insert(nth * step, Block { size, site, added }));
            let cells: usize = live.small.iter().map(|stretch| stretch.cells.len()).sum();
            assert!(cells <= 20_000, "{cells} for {size}");
        }
    }
}
