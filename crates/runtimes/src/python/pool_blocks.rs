//! The blocks of a pool that are in use: those that were handed out and are not on its free list.

use super::types::word_at;
use ptally_frames::python::{POOL_HEADER, PoolHeader};
use ptally_process::{Address, Process};

/// Buffers that are kept from one pool to the next.
#[derive(Default)]
pub(super) struct PoolBlocks {
    bytes: Vec<u8>,
    is_free: Vec<bool>,
}

impl PoolBlocks {
    /// Gives `take` each one's address and bytes. Returns whether the pool could be read.
    pub fn each_live(
        &mut self,
        process: &Process,
        start: Address,
        pool: &PoolHeader,
        mut take: impl FnMut(Address, &[u8]),
    ) -> bool {
        let (first, size) = (start + POOL_HEADER, pool.block_size);
        (self.bytes).resize(pool.virgin.saturating_sub(POOL_HEADER) as usize, 0);
        if process.read(first, &mut self.bytes).is_none() {
            return false;
        }
        self.is_free.clear();
        self.is_free.resize(self.bytes.len() / size as usize, false);
        let mut next = Address(pool.first_free);
        while let Some(offset) = next.offset_from(first)
            && let Some(is_free @ false) = self.is_free.get_mut((offset / size) as usize)
        {
            *is_free = true;
            next = Address(word_at(&self.bytes, offset).unwrap_or(0));
        }
        for (index, block) in self.bytes.chunks_exact(size as usize).enumerate() {
            if !self.is_free[index] {
                take(first + index as u64 * size, block);
            }
        }
        true
    }
}
