//! Keeps the agent from making a system call that the program's seccomp filter forbids.
//!
//! Every call goes through [`attempt`], and each has a fallback that needs none. What is forbidden
//! is known before the filter applies, in one of four ways:
//!
//! - the hooks see a filter on its way through libc, and evaluate it ([`filter`]);
//! - code that could install one without libc is found as it is loaded ([`scan`]), and then all
//!   calls count as forbidden;
//! - the image that execs passes on what it knows;
//! - the recorder tries each call under the filter that it inherited itself.
//!
//! A filter is one thread's, but what is known of it holds for the whole process.

mod calls;
pub(crate) mod confine;
pub mod filter;
pub(crate) mod scan;

pub use calls::{Syscall, Syscalls};

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

static FORBIDDEN: AtomicU64 = AtomicU64::new(0);
static HAS_OWN_FILTER: AtomicBool = AtomicBool::new(false);
/// How many threads have been allowed a call that they may not have made yet.
static IN_FLIGHT: AtomicU32 = AtomicU32::new(0);

/// The calls that this process may not make, as far as is known.
pub fn forbidden() -> Syscalls {
    Syscalls(FORBIDDEN.load(SeqCst))
}

/// Keeps this process's agent code from making `calls`.
pub fn forbid(calls: Syscalls) {
    FORBIDDEN.fetch_or(calls.0, SeqCst);
}

pub(crate) fn allows(calls: &[Syscall]) -> bool {
    !forbidden().has_any(calls)
}

/// Whether the program has installed a filter of its own, or one forbids a call of the agent's.
pub(crate) fn is_confined() -> bool {
    HAS_OWN_FILTER.load(Relaxed) || forbidden() != Syscalls::default()
}

/// Runs `action` if `call` is allowed. A filter for all threads waits until it is over.
#[inline(always)]
pub(crate) fn attempt<T>(call: Syscall, action: impl FnOnce() -> T) -> Option<T> {
    IN_FLIGHT.fetch_add(1, SeqCst);
    let result = allows(&[call]).then(action);
    let _ = IN_FLIGHT.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    result
}

/// The threads that were in flight are not in a forked child.
pub(crate) fn restart_in_child() {
    IN_FLIGHT.store(0, Relaxed);
}
