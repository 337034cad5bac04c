//! Moves the agent's deeper work off the program's stack, which may be a coroutine's few kilobytes.

use crate::stacks::Stacks;
use crate::{arch, shared, sys};
use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, compiler_fence};

/// The agent needs a third of this at most. The rest is for a signal handler that interrupts it.
pub const BYTES: usize = 64 << 10;

static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
static HAS_NESTED_STACKS: AtomicBool = AtomicBool::new(false);

#[repr(align(16))]
struct Spare(UnsafeCell<[u8; BYTES]>);
// SAFETY: only the thread that has set `SPARE_IS_TAKEN` uses it.
unsafe impl Sync for Spare {}
#[unsafe(link_section = ".bss.large")]
static SPARE: Spare = Spare(UnsafeCell::new([0; BYTES]));
static SPARE_IS_TAKEN: AtomicBool = AtomicBool::new(false);
/// A thread has waited for it in vain, so others need not.
static SPARE_IS_KEPT: AtomicBool = AtomicBool::new(false);

impl Stacks {
    /// A program's handler runs on whatever stack it finds, and a garbage collector's handler then
    /// scans from there to the thread's first frame. So once a program has handlers, the agent
    /// stays on a thread's native stack wherever that has ample room.
    #[inline(always)]
    fn should_stay(&self) -> bool {
        let here = arch::stack_pointer();
        HAS_HANDLERS.load(Relaxed)
            && !HAS_NESTED_STACKS.load(Relaxed)
            && self.is_native(here)
            && here - self.low.get() >= 2 * BYTES
    }

    /// Runs `work` on the stack that ends at `top`, which must be this thread's to use.
    #[inline(always)]
    pub fn run_on<T, F: FnOnce() -> T>(&self, top: Option<usize>, work: F) -> T {
        extern "C" fn call<T, F: FnOnce() -> T>(job: &mut (Option<F>, Option<T>)) {
            job.1 = job.0.take().map(|work| work());
        }
        let mut job = (Some(work), None);
        let top = top.filter(|_| !self.switched.get() && !self.should_stay());
        let outer = self.switched.replace(self.switched.get() | top.is_some());
        compiler_fence(SeqCst);
        let function = call::<T, F> as *const () as usize;
        // SAFETY: `call` takes that argument and fills in the result. `switched` keeps this
        // thread's signal handlers from taking the stack a second time.
        let result = unsafe {
            arch::call_on_stack(&raw mut job as usize, function, top.unwrap_or(0));
            job.1.unwrap_unchecked()
        };
        compiler_fence(SeqCst);
        self.switched.set(outer);
        result
    }
}

/// Runs `work` on the thread's own stack, or on the spare one if it has none yet.
/// It must not call the program's code.
#[inline(always)]
pub fn run<T>(work: impl FnOnce() -> T) -> T {
    let stacks = Stacks::get();
    let own = Some(stacks.own_top.get()).filter(|&top| top != 0);
    let takes_spare = own.is_none() && !stacks.is_switched() && take_spare();
    let spare = takes_spare.then(|| SPARE.0.get() as usize + BYTES);
    let result = stacks.run_on(own.or(spare), work);
    if takes_spare {
        SPARE_IS_KEPT.store(false, Relaxed);
        SPARE_IS_TAKEN.store(false, SeqCst);
    }
    result
}

/// Returns false if another thread keeps the spare stack for long, or kept it through a fork.
#[cold]
#[inline(never)]
fn take_spare() -> bool {
    const NAPS: usize = if cfg!(placed) { 2 } else { 10 };
    // These come too often to sleep for it, and have the shared state's stack for deep work.
    if Stacks::get().is_guest.get() {
        return !SPARE_IS_TAKEN.swap(true, SeqCst);
    }
    for _ in 0..NAPS {
        if !SPARE_IS_TAKEN.swap(true, SeqCst) {
            return true;
        }
        match shared::header().filter(|_| !SPARE_IS_KEPT.load(Relaxed)) {
            Some(header) => sys::nap(header),
            None => return false,
        }
    }
    SPARE_IS_KEPT.store(true, Relaxed);
    false
}

pub fn note_handler() {
    HAS_HANDLERS.store(true, Relaxed);
}

/// Notes that the program uses the memory at `address` as a stack. If that lies within a thread's
/// stack, the thread's bounds no longer tell how much room there is.
pub fn note_stack(address: usize) {
    if Stacks::get().is_native(address) {
        HAS_NESTED_STACKS.store(true, Relaxed);
    }
}
