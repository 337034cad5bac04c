//! Finds how many bytes the allocator added to a request.

use crate::next;
use crate::thread::Local;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const UNKNOWN: usize = 0;
const GLIBC: usize = 1;
const UNMEASURED: usize = crate::placed::layout::UNMEASURED as usize;
/// The allocator's `malloc_usable_size`, or one of the first two above.
static USABLE_SIZE: AtomicUsize = AtomicUsize::new(UNKNOWN);

pub fn measure_with(usable_size: Option<usize>) {
    USABLE_SIZE.store(usable_size.unwrap_or(UNKNOWN), Relaxed);
}

/// glibc's own function also looks at the next chunk, which is often a miss in the cache.
pub fn measure_as_glibc() {
    USABLE_SIZE.store(GLIBC, Relaxed);
}

/// The bytes added to `size` in `block`, plus one; 0 if the allocator does not tell.
///
/// # Safety
/// The allocator must just have returned `block`.
#[inline(always)]
pub unsafe fn added(local: &Local, block: usize, size: usize) -> u32 {
    const FLAGS: usize = 7;
    const IS_MMAPPED: usize = 2;
    let measure = match local.measure.get() {
        0 => USABLE_SIZE.load(Relaxed),
        built_in => built_in,
    };
    let usable = match measure {
        // With memory tagging, the header has another tag than the block.
        GLIBC if block >> 56 == 0 => {
            // SAFETY: the word before a block is its chunk's size.
            let header = unsafe { *(block as *const usize).sub(1) };
            // A chunk in the heap may use the first word of the next one; a mapped chunk has none.
            (header & !FLAGS).wrapping_sub(8 + (header & IS_MMAPPED) * 4)
        }
        UNKNOWN | GLIBC | UNMEASURED => return 0,
        // tcmalloc allocates in its first call of this, which must not be recorded in turn.
        // SAFETY: as the caller promises.
        usable_size => local.call_allocator(|| unsafe { next::call(usable_size, [block]) }),
    };
    u32::try_from(usable.wrapping_sub(size).wrapping_add(1)).unwrap_or(0)
}
