//! The live blocks of one image, by address.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub size: u64,
    /// The site's index in the image's tally.
    pub site: u32,
    /// The bytes that the allocator added, plus one; 0 if unknown.
    pub added: u32,
}

pub(super) type LiveBlocks = HashMap<u64, Block, BuildHasherDefault<NearbyHasher>>;

/// Keeps the blocks of one page close together in the table. Programs allocate and free
/// neighbours in runs, so most look-ups then hit a cache line that the last one loaded.
#[derive(Default)]
pub(super) struct NearbyHasher(u64);

impl Hasher for NearbyHasher {
    #[inline(always)]
    fn write_u64(&mut self, address: u64) {
        const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
        // The standard table takes a position from the low bits and a tag from the top seven.
        const TAG: u64 = 0x7f << 57;
        let position = ((address >> 10).wrapping_mul(MIXER) >> 28) + (address >> 4 & 63);
        self.0 = position | address.wrapping_mul(MIXER) & TAG;
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes
            .iter()
            .for_each(|&byte| self.write_u64(self.0.rotate_left(8) ^ u64::from(byte)));
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0
    }
}
