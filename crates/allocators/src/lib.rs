//! Walks the heaps of allocators, a module for each, and gives their blocks to a [`Sink`].
//!
//! Each walker looks for its allocator by the shape of its structures, so none needs symbols.
//! Everything that is read is untrusted. The walk is generic over the sink, so that no block
//! costs a dynamic call.
#![forbid(unsafe_code)]

mod glibc;
mod heap;
mod host;
mod jemalloc;
mod mimalloc;
mod mozjemalloc;
mod musl;
mod page_map;
mod partition_alloc;
mod report;
mod scan;
mod scudo;
mod sink;
mod slab;
mod tcmalloc;
#[cfg(test)]
mod tests;
mod zend;

pub use host::Host;
pub use report::{EntryPoint, Finding, Overhead, Report};
pub use sink::{BlockState, PackedBlock, Sink, Totals};

use heap::Heap;
use ptally_process::Process;

/// Gives `sink` the heap of every allocator in `process`, which may use several.
pub fn walk<S: Sink>(process: &Process, sink: S) -> S {
    let mut heap = Heap::new(process, sink);
    heap.run(zend::walk);
    heap.run(jemalloc::walk);
    heap.run(mimalloc::walk);
    heap.run(scudo::walk);
    heap.run(tcmalloc::walk);
    heap.run(partition_alloc::walk);
    heap.run(mozjemalloc::walk);
    heap.run(glibc::walk);
    heap.run(musl::walk);
    heap.into_sink()
}
