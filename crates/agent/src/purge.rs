//! Asks the allocator to give its free pages back, with a ledger before and after.

use crate::session::Session;
use crate::thread::Local;
use crate::{elf, next};
use core::ffi::CStr;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use ptally_wire::PauseReason;

static REQUESTS_SERVED: AtomicU32 = AtomicU32::new(0);

/// Whether the user has asked for a purge that is yet to be made.
#[inline(always)]
pub fn is_requested(session: Session) -> bool {
    session.ring.header.purge_requests.load(Relaxed) != REQUESTS_SERVED.load(Relaxed)
}

/// Purges if the user has asked since the last time. The thread must hold no allocator lock.
#[inline(always)]
pub fn serve_requests(session: Session) {
    let requests = session.ring.header.purge_requests.load(Relaxed);
    if requests != REQUESTS_SERVED.load(Relaxed)
        && REQUESTS_SERVED.swap(requests, Relaxed) != requests
    {
        session.pause(PauseReason::BeforePurge);
        purge(session);
    }
}

/// Lets a new image pass over the requests that were made before it started.
pub fn skip_requests(session: Session) {
    REQUESTS_SERVED.store(session.ring.header.purge_requests.load(Relaxed), Relaxed);
}

/// Purges every allocator that the process has, and waits for the ledger that shows the result.
#[cold]
pub fn purge(session: Session) {
    const SCUDO_PURGE: usize = -101_isize as usize;
    if cfg!(placed) {
        return;
    }
    let jemalloc_purge = c"arena.4096.purge".as_ptr() as usize;
    // A symbol that marks the allocator, the function to call, and its first argument.
    let purges: [(&CStr, &CStr, usize); 5] = [
        (c"mallctl", c"mallctl", jemalloc_purge),
        (c"mi_collect", c"mi_collect", 1),
        (c"tc_malloc", c"MallocExtension_ReleaseFreeMemory", 0),
        (c"__scudo_print_stats", c"mallopt", SCUDO_PURGE),
        (c"gnu_get_libc_version", c"malloc_trim", 0),
    ];
    // SAFETY: libc gives each thread a valid errno.
    let errno = unsafe { *__errno_location() };
    for (mark, function, argument) in purges {
        let mut modules =
            elf::links().filter(|link| !link.is_agent() && link.symbol(mark).is_some());
        if let Some(address) = modules.find_map(|link| link.symbol(function)) {
            // SAFETY: these are the documented calls; all further arguments are zero.
            Local::get().call_allocator(|| unsafe { next::call(address, [argument]) });
        }
    }
    // SAFETY: as above.
    unsafe { *__errno_location() = errno };
    session.pause(PauseReason::AfterPurge);
}

unsafe extern "C" {
    safe fn __errno_location() -> *mut i32;
}
