//! The hooks that patched code leads to. Each is handed the original function, which is the
//! instructions that the patch replaced and a jump to the rest.

use super::{blocks, filters, mapping, rounding};
use crate::arch::{self, Call, Outcome, Registers};
use crate::extents::{ALLOCATOR, LIBC};
use crate::placed::layout::{Effect, Hook};
use crate::placed::{self, areas};
use crate::thread::Local;
use crate::{generation, lifecycle, next, own_stack, shared, sys};

/// Finds out which modules the hooks stand between.
pub(super) fn prepare() {
    let orders = placed::orders();
    ALLOCATOR.set(orders.allocator as usize);
    LIBC.set(orders.libc as usize);
    match orders.has_glibc_chunks {
        0 => rounding::measure_with(Some(orders.usable_size as usize)),
        _ => rounding::measure_as_glibc(),
    }
    // They may have been installed before.
    own_stack::note_handler();
}

/// Four of jemalloc's pages, as it is built for the largest that the processor has.
const LEAST_LARGE: usize = if cfg!(target_arch = "x86_64") {
    16 << 10
} else {
    256 << 10
};

type Function = unsafe extern "C" fn(usize, usize, usize) -> usize;

/// Whether the thread's calls can be recorded. Those that cannot are counted.
#[inline(always)]
fn can_record() -> bool {
    !cfg!(placed) || areas::is_available() || {
        count_dropped();
        false
    }
}

#[cold]
fn count_dropped() {
    if let Some(header) = shared::header() {
        (header.dropped).fetch_add(1, core::sync::atomic::Ordering::Relaxed);
    }
}

#[repr(C)]
struct Described {
    original: usize,
    twin: usize,
    measure: usize,
    hook: Hook,
}

impl Described {
    /// Runs `action` with the thread marked as within this function's allocator.
    #[inline(always)]
    fn within<T>(&self, action: impl FnOnce() -> T) -> T {
        let measure = &Local::get().measure;
        let outer = measure.replace(self.measure);
        let result = action();
        measure.set(outer);
        result
    }
}

/// Defines a hook that takes two of the program's arguments and the function's description.
macro_rules! two_argument_hooks {
    ($($name:ident($a:ident, $b:ident, $caller:ident, $real:ident) => $action:expr;)*) => {$(
        #[unsafe(naked)]
        unsafe extern "C" fn $name(a: usize, b: usize, described: &Described) -> usize {
            unsafe extern "C" fn full_way($a: usize, $b: usize, described: &Described, pc: usize, sp: usize, fp: usize) -> usize {
                let original = described.original;
                // SAFETY: the program's own arguments go to the function it meant to call.
                let $real = move || unsafe { core::mem::transmute::<usize, Function>(original)($a, $b, 0) };
                let $caller = Registers { pc, sp, fp };
                match (can_record(), described.measure) {
                    (false, _) => $real(),
                    (true, 0) => $action,
                    (true, _) => described.within(|| $action),
                }
            }
            arch::pass_caller!(full_way)
        }
    )*};
}

two_argument_hooks! {
    malloc(size, other, caller, real) => blocks::allocate(size, caller, real);
    calloc(count, size, caller, real) => blocks::allocate(count.saturating_mul(size), caller, real);
    realloc(block, size, caller, real) => blocks::reallocate(block, size, caller, real);
}

/// As [`malloc`], with no frame for a call that is not sampled. Both ways are tail calls.
unsafe extern "C" fn leaf(size: usize, other: usize, described: &Described) -> usize {
    // SAFETY: the program's own arguments go to the function it meant to call.
    unsafe {
        match Local::at_hand().filter(|local| size < local.gap.get()) {
            Some(local) => {
                local.gap.set(local.gap.get() - size);
                core::mem::transmute::<usize, Function>(described.original)(size, other, 0)
            }
            None => malloc(size, other, described),
        }
    }
}

unsafe extern "C" fn free(block: usize, b: usize, c: usize, original: usize) -> usize {
    #[inline(never)]
    unsafe extern "C" fn full_way(block: usize, b: usize, c: usize, original: usize) -> usize {
        // SAFETY: the program's own arguments go to the function it meant to call.
        let real =
            move || unsafe { core::mem::transmute::<usize, Function>(original)(block, b, c) };
        if can_record() {
            blocks::release(block, real)
        } else {
            real()
        }
    }
    // SAFETY: as above.
    unsafe {
        match blocks::may_be_recorded(block) {
            true => full_way(block, b, c, original),
            false => core::mem::transmute::<usize, Function>(original)(block, b, c),
        }
    }
}

unsafe extern "C" fn perform(call: &Call, described: &Described) -> Outcome {
    let &Described { original, hook, .. } = described;
    match hook.effect {
        // The child of a vfork borrows a thread's memory, and must leave it alone.
        Effect::Exit if sys::tid() != areas::libc_tid() => return Outcome::jump(original),
        Effect::Syscall if !filters::may_confine(call) => return Outcome::jump(original),
        Effect::Prctl if !filters::confines(call.arguments[0]) => return Outcome::jump(original),
        _ if !can_record() => return Outcome::jump(original),
        _ => {}
    }
    match described.measure {
        0 => record(call, described),
        _ => described.within(|| record(call, described)),
    }
}

#[inline(never)]
fn record(call: &Call, described: &Described) -> Outcome {
    let &Described {
        original,
        twin,
        hook,
        ..
    } = described;
    let argument = |index: u8| call.arguments.get(usize::from(index)).copied();
    let block = argument(hook.block).unwrap_or(0);
    let size = (argument(hook.size).unwrap_or(0)).saturating_mul(argument(hook.count).unwrap_or(1));
    // SAFETY: the program's own arguments go to the function it meant to call.
    let real = || unsafe { next::call::<6>(original, core::array::from_fn(|i| call.arguments[i])) };
    match hook.effect {
        Effect::AllocateLarge if size < LEAST_LARGE => {
            return Outcome::value(Local::get().call_allocator(real));
        }
        Effect::Allocate | Effect::AllocateLarge => {
            return Outcome::value(blocks::allocate(size, call.caller(), real));
        }
        // The twin may be made of this very function.
        Effect::New if Local::get().in_allocator.get() => {}
        Effect::New => {
            let [size, alignment, ..] = call.arguments;
            // SAFETY: the twin takes the same arguments and a tag, which it does not look at.
            match blocks::allocate(size, call.caller(), || unsafe {
                next::call(twin, [size, alignment])
            }) {
                0 => {}
                block => return Outcome::value(block),
            }
        }
        Effect::AllocateInto => {
            let mut error = 0;
            blocks::allocate(size, call.caller(), || {
                error = real() as u32;
                if error == 0 {
                    // SAFETY: on success the allocator has stored the block's address there.
                    unsafe { *(block as *const usize) }
                } else {
                    0
                }
            });
            return Outcome::value(error as usize);
        }
        Effect::Duplicate => {
            // SAFETY: such a function returns a string.
            return Outcome::value(unsafe { blocks::duplicate(call.caller(), real) });
        }
        Effect::Reallocate => {
            return Outcome::value(blocks::reallocate(block, size, call.caller(), real));
        }
        Effect::Map => return mapping::map(call, original),
        Effect::Unmap => return mapping::unmap(call, original),
        Effect::Remap => return mapping::remap(call, original),
        Effect::Unload => {
            let result = real();
            generation::advance();
            return Outcome::value(result);
        }
        Effect::Release => _ = blocks::release(block, || 0),
        Effect::Exit => lifecycle::end(false),
        // SAFETY: the program's own arguments.
        Effect::Prctl => unsafe { filters::before_prctl_call(call) },
        // SAFETY: as above.
        Effect::Syscall => unsafe { filters::before_syscall(call) },
    }
    Outcome::jump(original)
}

#[unsafe(naked)]
extern "C" fn general() {
    arch::spill_and_call!(perform)
}

#[repr(transparent)]
struct Listed(*const ());
// SAFETY: the addresses are only read, by ptally.
unsafe impl Sync for Listed {}

/// Keeps out of the preloaded image what it never needs.
const fn if_placed(address: *const ()) -> Listed {
    Listed(if cfg!(placed) {
        address
    } else {
        core::ptr::null()
    })
}

/// The address of the list of entries.
pub(super) fn entries() -> usize {
    ENTRIES.as_ptr().expose_provenance()
}

/// In the order of [`placed::layout::Entry`].
#[cfg_attr(placed, unsafe(export_name = "ptally_entries"))]
static ENTRIES: [Listed; 8] = [
    if_placed(placed::start as *const ()),
    if_placed((&raw const placed::JOURNAL).cast()),
    if_placed(leaf as *const ()),
    Listed(malloc as *const ()),
    Listed(calloc as *const ()),
    Listed(realloc as *const ()),
    Listed(free as *const ()),
    Listed(general as *const ()),
];
