//! Keeps one block from a global allocator that never calls malloc, and frees another.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

struct Bump;

static mut ARENA: [u128; 1 << 16] = [0; 1 << 16];
static USED: AtomicUsize = AtomicUsize::new(0);
static FREED: AtomicUsize = AtomicUsize::new(0);

unsafe impl GlobalAlloc for Bump {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let start = USED.fetch_add(layout.size().div_ceil(16), Relaxed);
        (&raw mut ARENA).cast::<u128>().wrapping_add(start).cast()
    }

    unsafe fn dealloc(&self, _: *mut u8, layout: Layout) {
        FREED.fetch_add(layout.size(), Relaxed);
    }
}

#[global_allocator]
static ALLOCATOR: Bump = Bump;

#[inline(never)]
fn keeps() {
    drop(black_box(vec![0_u8; 5000]));
    let mut kept = black_box(Vec::<u8>::with_capacity(100));
    kept.reserve_exact(7000);
    black_box(kept).leak();
}

fn main() {
    keeps();
}
