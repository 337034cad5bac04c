//! One source per allocator. Each looks for its allocator and, if it is there, describes it to
//! the [`Heap`]. A source that declares no span has found nothing.

mod glibc;
mod jemalloc;
mod mimalloc;
mod musl;
mod page_map;
mod scan;
mod scudo;
mod slab;
mod tcmalloc;

use crate::{Heap, Process};

/// Every allocator source, in the order they run. A process may use several.
pub(crate) const ALL: &[fn(&Process, &mut Heap)] = &[
    jemalloc::walk,
    mimalloc::walk,
    scudo::walk,
    tcmalloc::walk,
    glibc::walk,
    musl::walk,
];
