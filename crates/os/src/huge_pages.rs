//! Huge pages for ptally's own large arrays, in the commands that ask for them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// From this size on, the last huge page wastes little.
const LEAST_BYTES: usize = 16 << 20;

static IS_WANTED: AtomicBool = AtomicBool::new(false);

/// The system's allocator, which heeds [`use_huge_pages`].
pub struct Allocator;

/// Makes large arrays quicker to fill, and far quicker to read at random.
pub fn use_huge_pages() {
    IS_WANTED.store(true, Relaxed);
}

#[inline]
fn advised(block: *mut u8, bytes: usize) -> *mut u8 {
    if bytes >= LEAST_BYTES && IS_WANTED.load(Relaxed) && !block.is_null() {
        #[cfg(target_os = "linux")]
        {
            // From the start of its mapping, which must stay in one piece for `realloc` to move it.
            let before = block.addr() % crate::linux::vitals::page_size() as usize;
            let start = block.wrapping_sub(before).cast();
            // SAFETY: this advice changes no byte, and a kernel without huge pages refuses it.
            unsafe { libc::madvise(start, before + bytes, libc::MADV_HUGEPAGE) };
        }
    }
    block
}

// SAFETY: every block is the system allocator's own, and is given back to it.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        advised(unsafe { System.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        advised(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        advised(unsafe { System.realloc(block, layout, bytes) }, bytes)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
