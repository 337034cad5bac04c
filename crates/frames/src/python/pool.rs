//! The pools in which pymalloc keeps small objects.

/// Larger requests, and those for no bytes, go on to `malloc`.
pub const LARGEST_SMALL_OBJECT: u64 = 512;
/// The size of `struct pool_header`.
pub const POOL_HEADER: u64 = 48;
/// 16 KiB since 3.10. A pool is aligned to its size.
pub const POOL_SIZES: [u64; 2] = [16 << 10, 4 << 10];

/// What a pool says of itself.
#[derive(Clone, Copy, Debug)]
pub struct PoolHeader {
    /// Its arena's place in the table of arenas.
    pub arena: u64,
    /// The size of each block.
    pub block_size: u64,
    /// The number of live blocks.
    pub in_use: u64,
    /// The address of the first free block.
    pub first_free: u64,
    /// The offset of the first block that was never handed out.
    pub virgin: u64,
}

impl PoolHeader {
    /// The header that consists of `words`, if it is sound for a pool of `pool_size`.
    pub fn parse(words: [u64; 6], pool_size: u64) -> Option<Self> {
        let [count, first_free, _, _, indices, offsets] = words;
        let low = |word: u64| word & u64::from(u32::MAX);
        let (block_size, classes) = (pool_size.checked_sub(offsets >> 32)?, (indices >> 32) + 1);
        let is_sound = (block_size == classes * 16 || block_size == classes * 8)
            && block_size <= LARGEST_SMALL_OBJECT
            && low(count) * block_size < pool_size;
        is_sound.then_some(Self {
            arena: low(indices),
            block_size,
            in_use: low(count),
            first_free,
            virgin: low(offsets).min(pool_size),
        })
    }

    /// Whether a live block can start `offset` bytes into the pool.
    pub fn has_block_at(&self, offset: u64) -> bool {
        let offset_in_blocks = offset.checked_sub(POOL_HEADER);
        self.in_use > 0
            && offset < self.virgin
            && offset_in_blocks.is_some_and(|offset| offset.is_multiple_of(self.block_size))
    }
}
