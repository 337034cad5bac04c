//! A Rust program with known sizes, whose allocator is out of the hooks' sight unless it is built
//! with `--cfg system`.

use ptally_reporter::{Kind, Owner, Pool, Profiled, Reporter};
use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::Arc;

/// glibc's allocator under the names that no preload replaces, as a built-in one would be.
struct BuiltIn;

unsafe extern "C" {
    fn __libc_memalign(alignment: usize, size: usize) -> *mut u8;
    fn __libc_free(block: *mut u8);
}

// SAFETY: glibc's allocator keeps the contract.
unsafe impl GlobalAlloc for BuiltIn {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if cfg!(system) {
            // SAFETY: as the caller promises.
            return unsafe { System.alloc(layout) };
        }
        // SAFETY: an alignment is a power of two.
        unsafe { __libc_memalign(layout.align(), layout.size()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the block is glibc's either way.
        unsafe { __libc_free(block) }
    }
}

#[global_allocator]
static ALLOCATOR: Profiled<BuiltIn> = Profiled::new(BuiltIn);

#[inline(never)]
fn load_dictionary() -> Vec<u8> {
    let mut words = black_box(Vec::with_capacity(1000));
    words.reserve_exact(300_000);
    black_box(words)
}

fn main() {
    let dictionary = Owner::named("plugins/spelling").scope(load_dictionary);
    let arena = Owner::named("arena/spare").scope(|| black_box(vec![0_u8; 8000]));
    let pool = Pool::named("arena");
    Owner::named("arena/used").scope(|| {
        for block in arena.chunks(100).take(10) {
            pool.allocated(block.as_ptr(), block.len());
        }
    });
    pool.freed(arena.as_ptr());
    pool.cleared(arena[800..].as_ptr(), 200);
    Owner::named("arena/code").name_range(arena[4000..].as_ptr(), 1000, "stub");
    ptally_reporter::forget_range(arena[4500..].as_ptr(), 250);

    let index = Arc::new(black_box(vec![1_u8; 12_345]));
    let _index = Reporter::add("index", move |sink| {
        let bytes = sink.claim(index.as_ptr(), index.capacity());
        sink.report("index", Kind::Heap, bytes, "The search index.");
    });
    let _faulty = Reporter::add("faulty", |_| std::panic::resume_unwind(Box::new(())));
    ptally_reporter::report_now();
    black_box(dictionary);
    println!("done");
}
