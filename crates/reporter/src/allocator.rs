//! Allocators that ptally's hooks on `malloc` cannot see.

use crate::Owner;
use crate::agent::{self, address_of};
use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// An allocator that cuts its blocks from mappings or larger blocks: an arena, a slab.
#[derive(Clone, Copy, Debug)]
pub struct Pool(usize);

impl Pool {
    /// The pool whose blocks a recording lists under the heap name `name`.
    pub fn named(name: &str) -> Self {
        // SAFETY: the text is given with its length.
        Self(unsafe { agent::heap(address_of(name), name.len(), 1) })
    }

    /// Call it once the block is taken. It gets the caller's stack and the thread's owner.
    #[inline(always)]
    pub fn allocated(self, block: *const u8, size: usize) {
        // SAFETY: the block is never read.
        unsafe { agent::allocated(self.0, block.addr(), size) };
        // A tail call would take the caller off the stack.
        std::hint::black_box(());
    }

    /// Call it before the block can be handed out again.
    #[inline]
    pub fn freed(self, block: *const u8) {
        // SAFETY: the block is never read.
        unsafe { agent::freed(self.0, block.addr()) };
    }

    /// Frees all of the pool's blocks in a range at once.
    pub fn cleared(self, start: *const u8, size: usize) {
        // SAFETY: the range is never read.
        unsafe { agent::cleared(self.0, start.addr(), size) };
    }
}

/// Shows ptally the blocks of a global allocator that is built in, such as jemalloc or mimalloc.
/// Around one that calls `malloc` it does no harm: each block still counts once.
///
/// ```
/// use ptally_reporter::Profiled;
/// # use std::alloc::System as MiMalloc;
///
/// #[global_allocator]
/// static ALLOCATOR: Profiled<MiMalloc> = Profiled::new(MiMalloc);
/// ```
#[derive(Debug, Default)]
pub struct Profiled<A> {
    inner: A,
    /// The agent's id for this heap; 0 until the first block.
    heap: AtomicUsize,
}

impl<A> Profiled<A> {
    /// Wraps `inner`.
    pub const fn new(inner: A) -> Self {
        Self {
            inner,
            heap: AtomicUsize::new(0),
        }
    }

    #[inline(always)]
    fn heap(&self) -> usize {
        const NAME: &str = "rust.global";
        if self.heap.load(Relaxed) == 0 {
            // SAFETY: the text is given with its length.
            self.heap.store(
                unsafe { agent::heap(address_of(NAME), NAME.len(), 0) },
                Relaxed,
            );
        }
        self.heap.load(Relaxed)
    }

    /// Calls `allocate`, which returns a block of `size` bytes or null.
    #[inline(always)]
    fn record(&self, size: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        if !agent::is_present() {
            return allocate();
        }
        let block = Owner::ALLOCATOR_ITSELF.scope(allocate);
        // SAFETY: the block is never read.
        unsafe { agent::allocated(self.heap(), block.addr(), size) };
        block
    }

    /// Comes before the real free, after which another thread may be given the address.
    #[inline(always)]
    fn forget(&self, block: *mut u8) {
        // SAFETY: the block is never read.
        unsafe { agent::freed(self.heap.load(Relaxed), block.addr()) };
    }
}

// SAFETY: every call goes to the inner allocator unchanged, and its result is returned.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Profiled<A> {
    #[inline(always)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        self.record(layout.size(), || unsafe { self.inner.alloc(layout) })
    }

    #[inline(always)]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        self.record(layout.size(), || unsafe { self.inner.alloc_zeroed(layout) })
    }

    #[inline(always)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.forget(block);
        // SAFETY: as the caller promises.
        unsafe { self.inner.dealloc(block, layout) }
    }

    #[inline(always)]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        self.forget(block);
        // SAFETY: as the caller promises.
        let moved = self.record(size, || unsafe { self.inner.realloc(block, layout, size) });
        if moved.is_null() {
            self.record(layout.size(), || block);
        }
        moved
    }
}
