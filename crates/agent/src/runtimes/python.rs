//! CPython's frames. A thread reads only its own, which stand still meanwhile, GIL or not.

use super::found::Found;
use super::memory::Guarded;
use super::merger::Natives;
use crate::session::Session;
use crate::{elf, hooks, next};
use core::cell::UnsafeCell;
use core::ffi::CStr;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicIsize, AtomicU32, AtomicUsize};
use ptally_frames::mix;
use ptally_frames::python::{Call, Python, Steps, Unsupported};
use ptally_wire::{Language, Limitation, MAX_FRAMES, Source, pair};

struct Shared(UnsafeCell<Option<Python>>);
// SAFETY: it is written only while `THIS_THREAD` is 0, and read only while that is not.
unsafe impl Sync for Shared {}

static PYTHON: Shared = Shared(UnsafeCell::new(None));
/// `PyGILState_GetThisThreadState`, which only reads a thread-specific value. 0 without a Python.
static THIS_THREAD: AtomicUsize = AtomicUsize::new(0);
/// The address of the evaluator that was last looked at, understood or not.
static EVALUATOR: AtomicUsize = AtomicUsize::new(0);
/// It came by `dlopen`.
static IS_PLUG_IN: AtomicBool = AtomicBool::new(false);
static SUSPENDED: AtomicIsize = AtomicIsize::new(0);
/// By a hash of the address: how many code objects have been destroyed there. Python frees code
/// all the time and puts other code in its place, which must not get the old names.
#[unsafe(link_section = ".bss.large")]
static DEATHS: [AtomicU32; 2048] = [const { AtomicU32::new(0) }; _];
static DESTROY_CODE: AtomicUsize = AtomicUsize::new(0);

pub fn is_present() -> bool {
    THIS_THREAD.load(Acquire) != 0
}

pub fn may_be_unloaded() -> bool {
    is_present() && IS_PLUG_IN.load(Relaxed)
}

/// No frames are read while the sum of `change` is not 0.
pub fn suspend(change: isize) {
    SUSPENDED.fetch_add(change, SeqCst);
}

/// Follows the loader's list. Returns false if a Python is there that is not ready to be read.
pub fn look(session: Session) -> bool {
    let found = elf::links().find_map(|link| Some((link, link.symbol(Python::MARK)?)));
    let evaluator = found.map_or(0, |(_, evaluator)| evaluator);
    if EVALUATOR.swap(evaluator, Relaxed) == evaluator {
        // A placed agent looks once in each recording.
        if cfg!(placed) && is_present() {
            hooks::pymalloc::resume();
        } else if cfg!(placed) && evaluator != 0 {
            session.send_limitation(Limitation::UnknownPython);
        }
        return true;
    }
    THIS_THREAD.store(0, SeqCst);
    let Some((link, _)) = found else {
        return true;
    };
    IS_PLUG_IN.store(
        !elf::first_links().any(|first| core::ptr::eq(first, link)),
        Relaxed,
    );
    // An executable that embeds Python may hold the copies of its variables that count.
    let symbol = |name: &CStr| {
        (elf::links().take(1).chain([link])).find_map(|link| link.symbol_extent(name))
    };
    let is_settled = start(session, &symbol);
    if !is_settled {
        EVALUATOR.store(0, Relaxed);
    }
    is_settled
}

/// Starts to read the Python whose exports `symbol` finds. Returns false if it is too early.
fn start(session: Session, symbol: &dyn Fn(&CStr) -> Option<Range<usize>>) -> bool {
    let extent = |name: &CStr| symbol(name).map(|range| range.start as u64..range.end as u64);
    let address = |name: &CStr| symbol(name).map_or(0, |range| range.start);
    let python = match Python::of(&Guarded::default(), extent) {
        Ok(python) => python,
        Err(Unsupported::NotLoaded) => return false,
        Err(Unsupported::Layout) => {
            session.send_limitation(Limitation::UnknownPython);
            return true;
        }
    };
    // SAFETY: this is a field of a static type, which Python itself writes to.
    let destroy = unsafe { AtomicUsize::from_ptr(python.code_deallocator() as *mut usize) };
    let ours = destroy_code as *const () as usize;
    if destroy.load(Relaxed) != ours {
        DESTROY_CODE.store(destroy.load(Relaxed), Relaxed);
        destroy.store(ours, Release);
    }
    // SAFETY: `THIS_THREAD` is 0, and only one thread at a time looks.
    unsafe { *PYTHON.0.get() = Some(python) };
    THIS_THREAD.store(address(c"PyGILState_GetThisThreadState"), Release);
    hooks::pymalloc::prepare(&address, symbol(c"_PyRuntime").unwrap_or_default());
    true
}

#[inline(always)]
fn deaths_at(code: u64) -> &'static AtomicU32 {
    &DEATHS[(code >> 4 ^ code >> 15) as usize % DEATHS.len()]
}

unsafe extern "C" fn destroy_code(code: usize) {
    deaths_at(code as u64).fetch_add(1, Relaxed);
    hooks::pymalloc::notice_restart();
    // SAFETY: Python's own argument goes to the function that it meant to call.
    unsafe { next::call(DESTROY_CODE.load(Relaxed), [code]) };
}

/// Goes on from `hash` with all that tells `call` from another.
#[inline(always)]
fn key(hash: u64, call: Call) -> u64 {
    let deaths = deaths_at(call.code).load(Relaxed);
    mix(mix(hash, call.code), pair(call.offset as u32, deaths))
}

#[inline(always)]
fn own_steps(memory: &Guarded) -> Option<(&'static Python, Steps<'_, Guarded>)> {
    let this_thread = THIS_THREAD.load(Acquire);
    if this_thread == 0 || SUSPENDED.load(Relaxed) != 0 {
        return None;
    }
    // SAFETY: `THIS_THREAD` is set, and that function has no arguments and may be called any time.
    let (python, thread) = unsafe {
        let python = (*PYTHON.0.get()).as_ref()?;
        (python, next::call(this_thread, []) as u64)
    };
    (thread != 0 && python.keeps_state(memory, thread)).then_some(())?;
    Some((python, python.steps(memory, thread)?))
}

/// A hash of this thread's frames.
#[inline(always)]
pub fn digest(memory: &Guarded) -> u64 {
    own_steps(memory).map_or(0, |(_, mut steps)| {
        let calls = core::iter::from_fn(|| steps.next_call());
        calls.take(MAX_FRAMES + 1).fold(0, key)
    })
}

/// Adds this thread's frames to `found`.
pub fn frames(natives: Natives, memory: &Guarded, found: &mut Found) {
    let Some((python, steps)) = own_steps(memory) else {
        return;
    };
    let from_root = |index: usize| natives.count().checked_sub(index + 1);
    let stack = ptally_frames::NativeStack {
        frame: |index| natives.get(from_root(index).unwrap_or(0)),
        count: natives.count(),
        is_truncated: natives.is_truncated(),
    };
    let placed = python.place(steps, MAX_FRAMES, stack, |call, native| {
        found.add(from_root(native), key(0, call), |names| {
            Some(Source {
                language: Language::Python,
                line: python.describe(memory, call, names)?,
                is_built_in: false,
                is_compiled: false,
            })
        });
    });
    if !placed.is_whole {
        found.cut();
    }
}
