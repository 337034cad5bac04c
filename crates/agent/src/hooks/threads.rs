//! Starting threads. A new one first notes where its stack is, and starts its CPU timer.

use crate::arch::{Call, Outcome, spilling_entry};
use crate::next::{self, Next};
use crate::stacks::Stacks;
use crate::{cpu_timer, lifecycle, sys};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A thread's function (0 if the entry is free), its argument and its stack's size, on their way to the thread.
type Handover = [AtomicUsize; 3];

#[unsafe(link_section = ".bss.large")]
static HANDOVERS: [Handover; 256] = [const { [const { AtomicUsize::new(0) }; 3] }; 256];

/// The size of the stack that `attributes` ask for, or the default if they are null; 0 if unknown.
///
/// # Safety
/// `attributes` must be null or a `pthread_attr_t`.
unsafe fn stack_bytes(attributes: usize) -> usize {
    static STACK_SIZE: Next = Next::new(c"pthread_attr_getstacksize");
    /// glibc's attributes ask for the default size while that field is zero.
    static UNSET: [usize; 8] = [0; 8];
    let attributes = if attributes == 0 {
        UNSET.as_ptr() as usize
    } else {
        attributes
    };
    let mut bytes = 0;
    if STACK_SIZE.address() != 0 {
        // SAFETY: the function reads the attributes and writes one size.
        unsafe { STACK_SIZE.call([attributes, &raw mut bytes as usize]) };
    }
    bytes
}

/// `at` is the position of the thread's function.
///
/// # Safety
/// `call` must hold the arguments of `next`, with the function's argument after the function,
/// and `attributes` must be the thread's or null.
unsafe fn create_thread(call: &Call, next: &Next, at: usize, attributes: usize) -> Outcome {
    let mut arguments = call.arguments;
    let claim = |entry: &&Handover| {
        entry[0]
            .compare_exchange(0, arguments[at], Acquire, Relaxed)
            .is_ok()
    };
    let recording = lifecycle::current().is_some();
    let Some(handover) = recording.then(|| HANDOVERS.iter().find(claim)).flatten() else {
        return Outcome::jump(next.address());
    };
    handover[1].store(arguments[at + 1], Relaxed);
    // SAFETY: as the caller promises.
    handover[2].store(unsafe { stack_bytes(attributes) }, Relaxed);
    arguments[at] = run_thread as *const () as usize;
    arguments[at + 1] = &raw const *handover as usize;
    // SAFETY: the program's own arguments, with a thread function that leads to its own.
    let error = unsafe { next.call(arguments) };
    if error as i32 != 0 {
        handover[0].store(0, Release);
    }
    Outcome::value(error)
}

extern "C" fn run_thread(handover: &Handover) -> usize {
    let argument = handover[1].load(Relaxed);
    // glibc keeps a thread's descriptor at the top of its stack, within a page or so.
    let bytes = handover[2].load(Relaxed).saturating_sub(4096);
    Stacks::get().set_native(sys::pthread_self(), bytes);
    let function = handover[0].swap(0, Release);
    if let Some(session) = lifecycle::current().filter(|_| cpu_timer::is_in_use()) {
        cpu_timer::start_thread(session);
    }
    // SAFETY: the program gave this function and argument for its thread.
    unsafe { next::call(function, [argument]) }
}

unsafe extern "C" fn pthread_create(call: &Call) -> Outcome {
    static NEXT: Next = Next::new(c"pthread_create");
    const EAGAIN: usize = 11;
    match NEXT.address() {
        // Before glibc 2.34, a program without libpthread that looked for the function.
        0 => Outcome::value(EAGAIN),
        // SAFETY: the program's own arguments.
        _ => unsafe { create_thread(call, &NEXT, 2, call.arguments[1]) },
    }
}
spilling_entry!("pthread_create", pthread_create);

unsafe extern "C" fn thrd_create(call: &Call) -> Outcome {
    static NEXT: Next = Next::new(c"thrd_create");
    const THRD_ERROR: usize = 2;
    match NEXT.address() {
        0 => Outcome::value(THRD_ERROR),
        // SAFETY: the program's own arguments.
        _ => unsafe { create_thread(call, &NEXT, 1, 0) },
    }
}
spilling_entry!("thrd_create", thrd_create);
