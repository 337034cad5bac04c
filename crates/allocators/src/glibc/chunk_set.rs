//! A set of chunks that stays small however many there are.

use super::chunks::ALIGNMENT;
use ptally_process::Address;
use rustc_hash::FxHashMap;
use std::cell::Cell;

/// The members of a [`ChunkSet`] within 4 KiB.
#[derive(Clone, Copy, Default)]
pub(super) struct PageOfChunks(pub [u64; 4]);

impl PageOfChunks {
    #[inline]
    pub fn contains(&self, chunk: Address) -> bool {
        let bit = chunk / ALIGNMENT;
        self.0[(bit / 64) as usize % self.0.len()] >> (bit % 64) & 1 != 0
    }
}

/// A set of chunks at one bit for every 16 bytes of the heap that has any.
#[derive(Default)]
pub(super) struct ChunkSet {
    blocks: Vec<[u64; Self::WORDS]>,
    index: FxHashMap<u64, usize>,
    /// The last lookup in `index`, since neighbours are asked for in turn.
    last: Cell<Option<(u64, Option<usize>)>>,
}

impl ChunkSet {
    const WORDS: usize = 512;
    const BLOCK_SPAN: u64 = Self::WORDS as u64 * 64 * ALIGNMENT;

    #[inline]
    fn locate(&self, chunk: Address) -> (Option<usize>, usize, u64) {
        let key = chunk / Self::BLOCK_SPAN;
        let block = match self.last.get() {
            Some((last_key, block)) if last_key == key => block,
            _ => {
                let block = self.index.get(&key).copied();
                self.last.set(Some((key, block)));
                block
            }
        };
        let bit = chunk % Self::BLOCK_SPAN / ALIGNMENT;
        (block, (bit / 64) as usize, 1 << (bit % 64))
    }

    #[inline]
    pub fn contains(&self, chunk: Address) -> bool {
        let (block, word, bit) = self.locate(chunk);
        block.is_some_and(|block| self.blocks[block][word] & bit != 0)
    }

    /// The members on the same 4 KiB as `address`.
    #[inline]
    pub fn page(&self, address: Address) -> PageOfChunks {
        let (block, word, _) = self.locate(address);
        block.map_or_else(PageOfChunks::default, |block| {
            PageOfChunks(self.blocks[block].as_chunks().0[word / 4])
        })
    }

    /// Returns whether `chunk` is new to the set.
    #[inline]
    pub fn insert(&mut self, chunk: Address) -> bool {
        let (block, word, bit) = self.locate(chunk);
        let block = block.unwrap_or_else(|| self.add_block(chunk / Self::BLOCK_SPAN));
        let is_new = self.blocks[block][word] & bit == 0;
        self.blocks[block][word] |= bit;
        is_new
    }

    /// Adds the members that `bits` has for the 4 KiB from `page` on, and for those that follow.
    pub fn insert_pages(&mut self, page: Address, bits: &[u64]) {
        for (index, bits) in bits.as_chunks::<4>().0.iter().enumerate() {
            if *bits != [0; 4] {
                let page = page + index as u64 * 4096;
                let (block, word, _) = self.locate(page);
                let block = block.unwrap_or_else(|| self.add_block(page / Self::BLOCK_SPAN));
                let own = self.blocks[block][word..].iter_mut();
                own.zip(bits).for_each(|(own, bits)| *own |= bits);
            }
        }
    }

    #[inline]
    fn block_for(&mut self, key: u64) -> usize {
        self.index
            .get(&key)
            .copied()
            .unwrap_or_else(|| self.add_block(key))
    }

    #[cold]
    fn add_block(&mut self, key: u64) -> usize {
        self.index.insert(key, self.blocks.len());
        self.last.set(None);
        self.blocks.push([0; _]);
        self.blocks.len() - 1
    }

    /// Adds the members of `from` whose bits are in the [`Self::word`] that `filter` gives.
    pub fn add_filtered(&mut self, from: &Self, filter: impl Fn(Address) -> u64) {
        for (key, &block) in &from.index {
            let mut kept = from.blocks[block];
            for (word, bits) in (0..).zip(&mut kept) {
                *bits &= filter(Address(key * Self::BLOCK_SPAN + word * 64 * ALIGNMENT));
            }
            if kept != [0; _] {
                let own = self.block_for(*key);
                let own = self.blocks[own].iter_mut();
                own.zip(kept).for_each(|(own, bits)| *own |= bits);
            }
        }
    }

    /// The bits of the kilobyte that holds `address`.
    #[inline]
    pub fn word(&self, address: Address) -> u64 {
        let (block, word, _) = self.locate(address);
        block.map_or(0, |block| self.blocks[block][word])
    }

    /// The members, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = Address> {
        self.index.iter().flat_map(|(key, &block)| {
            let bits = (0..)
                .zip(self.blocks[block])
                .flat_map(|(word, bits): (u64, u64)| {
                    let rests =
                        std::iter::successors(Some(bits), |rest| Some(rest & rest.wrapping_sub(1)));
                    rests
                        .take_while(|&rest| rest != 0)
                        .map(move |rest| word * 64 + u64::from(rest.trailing_zeros()))
                });
            bits.map(move |bit| Address(key * Self::BLOCK_SPAN + bit * ALIGNMENT))
        })
    }

    pub fn remove(&mut self, chunk: Address) {
        if let (Some(block), word, bit) = self.locate(chunk) {
            self.blocks[block][word] &= !bit;
        }
    }
}
