//! Holds known bytes in statics. It prints each root's usable bytes as JSON.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

unsafe extern "C" {
    fn malloc_usable_size(block: *mut u8) -> usize;
}

struct Counting;

static HELD: AtomicUsize = AtomicUsize::new(0);

// SAFETY: the system's allocator does the work, and it is malloc.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe {
            let block = System.alloc(layout);
            HELD.fetch_add(malloc_usable_size(block), Relaxed);
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe {
            HELD.fetch_sub(malloc_usable_size(block), Relaxed);
            System.dealloc(block, layout);
        }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub struct Page {
    pub title: String,
    pub body: Vec<u8>,
}

fn page(size: usize) -> Page {
    Page {
        title: "swordfish".to_owned(),
        body: vec![1; size],
    }
}

static CACHE: LazyLock<Mutex<HashMap<u64, Page>>> = LazyLock::new(Mutex::default);
static QUEUE: Mutex<Vec<Arc<Page>>> = Mutex::new(Vec::new());

fn report(root: &str) {
    print!("\"{root}\": {}, ", HELD.swap(0, Relaxed));
}

fn main() {
    print!("{{");
    HELD.store(0, Relaxed);
    CACHE.lock().unwrap().extend((0..4000).map(|key| (key, page(700))));
    report("globals/known::CACHE");
    QUEUE.lock().unwrap().extend((0..2000).map(|_| Arc::new(page(400))));
    report("globals/known::QUEUE");
    (0..1000).for_each(|_| std::mem::forget(std::hint::black_box(vec![1_u8; 900])));
    report("unreachable");
    println!("\"leaked\": []}}");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}
