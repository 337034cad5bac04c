//! Where the agent, the loader and the allocator lie.

use crate::{elf, sys};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The addresses of one module. It is empty until set.
pub struct Extent([AtomicUsize; 2]);

pub static AGENT: Extent = Extent::new();

pub static LOADER: Extent = Extent::new();

/// Empty for libc: its allocator calls no hook, and its other functions' calls count.
pub static ALLOCATOR: Extent = Extent::new();

/// Set only where libc's code is patched, so that its own calls reach the hooks too.
pub static LIBC: Extent = Extent::new();

impl Extent {
    pub const fn new() -> Self {
        Self([const { AtomicUsize::new(0) }; 2])
    }

    /// Becomes the module that holds `address`.
    pub fn set(&self, address: usize) {
        elf::each_loaded(|module| {
            let extent = module.code();
            if extent.contains(&address) {
                self.0[0].store(extent.start, Relaxed);
                self.0[1].store(extent.end, Relaxed);
            }
            true
        });
    }

    pub fn start(&self) -> usize {
        self.0[0].load(Relaxed)
    }

    #[inline(always)]
    pub fn contains(&self, address: usize) -> bool {
        (self.0[0].load(Relaxed)..self.0[1].load(Relaxed))
            .contains(&crate::arch::plain_address(address))
    }
}

/// The pages that the loader has mapped for the agent.
pub fn own_module() -> core::ops::Range<usize> {
    let page = sys::page_size();
    let mut pages = 0..0;
    elf::each_loaded(|module| {
        if module.code().contains(&(own_module as *const () as usize)) {
            let extent = module.extent(0);
            pages = extent.start / page * page..extent.end.next_multiple_of(page);
        }
        pages.is_empty()
    });
    pages
}
