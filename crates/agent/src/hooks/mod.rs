//! The functions that the agent exports. Each forwards to the next definition of its name with
//! the same arguments, and returns what that returned.

mod allocators;
mod blocks;
mod cxx;
mod effects;
mod filters;
mod limits;
mod loader;
mod locking;
mod malloc;
mod mapping;
pub(crate) mod offers;
mod owners;
mod patched;
mod process;
pub(crate) mod pymalloc;
mod rebinding;
mod reporters;
mod rounding;
mod shortcut;
mod signals;
mod threads;

use crate::elf;
use crate::extents::{AGENT, ALLOCATOR, LOADER};
use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// The allocator's C functions are known not to call one another by their exported names.
static CALLS_NO_HOOK: AtomicBool = AtomicBool::new(false);

/// The definition of `name` that the program's own calls reach, unless it is the agent's.
fn overriding(name: &CStr) -> Option<usize> {
    elf::links()
        .take_while(|link| !link.is_agent())
        .find_map(|link| link.symbol(name))
}

/// Finds out which modules the hooks stand between.
pub(crate) fn prepare() {
    AGENT.set(prepare as *const () as usize);
    if let Some(in_loader) = elf::links()
        .filter_map(|link| link.symbol(c"__tls_get_addr"))
        .last()
    {
        LOADER.set(in_loader);
    }
    if cfg!(placed) {
        return patched::prepare();
    }
    if let Some((allocator, address)) = malloc::MALLOC.find() {
        let is_glibc = allocator.is_glibc();
        CALLS_NO_HOOK.store(is_glibc || allocator.symbol(c"mallctl").is_some(), Relaxed);
        if is_glibc {
            rounding::measure_as_glibc();
        } else {
            ALLOCATOR.set(address);
            rounding::measure_with(allocator.symbol(c"malloc_usable_size"));
        }
    }
    allocators::prepare();
}

/// Whether the executable defines `malloc` itself, so that its calls never reach the agent.
pub(crate) fn has_built_in_allocator() -> bool {
    !cfg!(placed) && overriding(c"malloc").is_some()
}

/// The executable's own `realloc`, if it has one.
fn built_in_realloc() -> Option<usize> {
    const UNKNOWN: usize = 1;
    static ADDRESS: AtomicUsize = AtomicUsize::new(UNKNOWN);
    if ADDRESS.load(Relaxed) == UNKNOWN {
        ADDRESS.store(overriding(c"realloc").unwrap_or(0), Relaxed);
    }
    Some(ADDRESS.load(Relaxed)).filter(|&address| address != 0)
}
