//! The agent's thread-local storage: one block, with an area for each module that needs one.

use crate::arch;

/// Where each area starts. It ends where the next one does.
pub const THREAD: usize = 0;
pub const STACKS: usize = 168;
pub const SIGNAL_STACKS: usize = 200;
pub const SPINNING: usize = 248;
pub const END: usize = 256;

// Initial-exec TLS, which Rust offers only through assembly. Other models may call malloc.
core::arch::global_asm!(
    ".pushsection .tbss,\"awT\",%nobits",
    ".balign 8",
    ".globl ptally_thread_local",
    ".hidden ptally_thread_local",
    ".type ptally_thread_local,%object",
    "ptally_thread_local: .zero {size}",
    ".popsection",
    size = const END,
);

/// The calling thread's area at `START`.
///
/// # Safety
/// An area must always be given the same `T`, for which all zeroes is valid and which is not `Sync`.
#[inline(always)]
pub unsafe fn area<T, const START: usize>() -> &'static T {
    const {
        let end = match START {
            THREAD => STACKS,
            STACKS => SIGNAL_STACKS,
            SIGNAL_STACKS => SPINNING,
            _ => END,
        };
        assert!(START + size_of::<T>() <= end && align_of::<T>() <= 8);
    }
    let block = match cfg!(placed) {
        true => crate::placed::areas::get(),
        false => arch::thread_local(),
    };
    // SAFETY: the block is zeroed for each thread, and `T` fits its area.
    unsafe { &*((block + START) as *const T) }
}
