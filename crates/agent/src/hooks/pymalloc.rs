//! CPython's objects of up to 512 bytes, which its own allocator takes from arenas.
//!
//! The hooks go into Python's table of allocators with the context that was there, so each is a
//! count and a jump, and every object lies where it would have. Larger objects go on to `malloc`
//! and count there. The arenas are then the allocator's mappings, and not the program's.

use super::blocks;
use crate::arch::{Registers, pass_caller};
use crate::elf::find::module_at;
use crate::next::Next;
use crate::placed::areas;
use crate::session::{self, Mode};
use crate::thread::Local;
use crate::{next, own_stack, runtimes, sampled, sys};
use core::ffi::CStr;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use ptally_frames::python::{LARGEST_SMALL_OBJECT, POOL_SIZES, PoolHeader};
use ptally_wire::{ARENA, Event, Limitation, Span};

/// One of Python's functions.
struct Function(AtomicUsize);

impl Function {
    const fn unknown() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// # Safety
    /// It must be known, and take these arguments.
    #[inline(always)]
    unsafe fn call<const N: usize>(&self, arguments: [usize; N]) -> usize {
        // SAFETY: as the caller promises.
        unsafe { next::call(self.0.load(Relaxed), arguments) }
    }

    /// The same for one that a hook stands before. It sets no further registers.
    ///
    /// # Safety
    /// As for [`Self::call`].
    #[inline(always)]
    unsafe fn forward(&self, context: usize, a: usize, b: usize) -> usize {
        // SAFETY: as the caller promises.
        unsafe { core::mem::transmute::<usize, Hook>(self.0.load(Relaxed))(context, a, b) }
    }
}

static GET_ALLOCATOR: Function = Function::unknown();
static SET_ALLOCATOR: Function = Function::unknown();
static ALLOCATOR_NAME: Function = Function::unknown();
static IS_INITIALIZED: Function = Function::unknown();
static GET_ARENA_ALLOCATOR: Function = Function::unknown();
static SET_ARENA_ALLOCATOR: Function = Function::unknown();
/// The functions that the hooks stand before.
static MAP_ARENA: Function = Function::unknown();
static MALLOC: Function = Function::unknown();
static CALLOC: Function = Function::unknown();
static REALLOC: Function = Function::unknown();
static FREE: Function = Function::unknown();
static PRINT_STATISTICS: Function = Function::unknown();

static HAS_HOOKED: AtomicBool = AtomicBool::new(false);
/// The hooks are to go in at the next arena. From 3.12, Python's functions for that take a lock
/// that can let go of the GIL, so they are called only as it starts.
static IS_DUE: AtomicBool = AtomicBool::new(false);
/// Where `_PyRuntime` holds the hook for arenas, as it does from 3.12; or else 0.
static ARENA_HOOK_PLACE: AtomicUsize = AtomicUsize::new(0);

/// `PYMEM_DOMAIN_MEM` and `PYMEM_DOMAIN_OBJ`.
const DOMAINS: [usize; 2] = [1, 2];
/// `PyMemAllocatorEx`: a context, then malloc, calloc, realloc and free.
type Allocator = [usize; 5];

/// Takes up a Python whose exports `address` finds.
///
/// Until it has read its settings it may yet choose another allocator. So the hooks wait for its
/// first arena, which shows that it has chosen this one.
pub fn prepare(address: &dyn Fn(&CStr) -> usize, runtime: Range<usize>) {
    let functions = [
        (&GET_ALLOCATOR, c"PyMem_GetAllocator"),
        (&SET_ALLOCATOR, c"PyMem_SetAllocator"),
        (&ALLOCATOR_NAME, c"_PyMem_GetCurrentAllocatorName"),
        (&GET_ARENA_ALLOCATOR, c"PyObject_GetArenaAllocator"),
        (&SET_ARENA_ALLOCATOR, c"PyObject_SetArenaAllocator"),
        (&IS_INITIALIZED, c"Py_IsInitialized"),
    ];
    MAP_ARENA.0.store(0, Relaxed);
    ARENA_HOOK_PLACE.store(0, Relaxed);
    PRINT_STATISTICS.0.store(0, Relaxed);
    HAS_HOOKED.store(false, Relaxed);
    let records_blocks = session::interval() != u64::MAX;
    if !records_blocks || functions.iter().any(|&(_, name)| address(name) == 0) {
        return;
    }
    for (function, name) in functions {
        function.0.store(address(name), Relaxed);
    }
    MAP_ARENA.0.store(arena_allocator()[1], Relaxed);
    hook_arenas();
    let mut words = runtime.step_by(8).take(512);
    ARENA_HOOK_PLACE.store(
        words
            .find(|&at| word_at(at) == map_arena as *const () as usize)
            .unwrap_or(0),
        Relaxed,
    );
    resume();
}

/// Puts the hooks into a Python that runs already, as at the start of each attached recording.
pub fn resume() {
    // SAFETY: it has no arguments, and reads one flag.
    if MAP_ARENA.0.load(Relaxed) != 0 && unsafe { IS_INITIALIZED.call([]) } as u32 != 0 {
        hook_objects();
    }
}

/// Gives Python its own functions back, unless other hooks have come to stand before ours.
/// Returns what was there.
fn unhook_objects() -> Option<Allocator> {
    let hooked = HAS_HOOKED.load(Relaxed).then(|| allocator_of(DOMAINS[0]))?;
    let is_on_top = hooked[1] == malloc as *const () as usize && hooked == allocator_of(DOMAINS[1]);
    is_on_top.then(|| {
        let real = [&MALLOC, &CALLOC, &REALLOC, &FREE].map(|function| function.0.load(Relaxed));
        set_allocator([hooked[0], real[0], real[1], real[2], real[3]]);
        hooked
    })
}

/// Makes objects cost nothing more, once an attached recording is over.
pub fn leave() {
    if unhook_objects().is_some() {
        HAS_HOOKED.store(false, Relaxed);
    }
}

/// `PyObjectArenaAllocator`: a context, then the functions that map and unmap.
fn arena_allocator() -> [usize; 3] {
    let mut allocator = [0; 3];
    // SAFETY: the function fills in that structure.
    unsafe { GET_ARENA_ALLOCATOR.call([&raw mut allocator as usize]) };
    allocator
}

fn hook_arenas() {
    let [context, map, unmap] = arena_allocator();
    if map == MAP_ARENA.0.load(Relaxed) {
        let hooked = [context, map_arena as *const () as usize, unmap];
        // SAFETY: the function copies that structure.
        unsafe { SET_ARENA_ALLOCATOR.call([hooked.as_ptr() as usize]) };
        HAS_HOOKED.store(false, Relaxed);
        IS_DUE.store(true, Relaxed);
    }
}

fn word_at(place: usize) -> usize {
    // SAFETY: it is a word of `_PyRuntime`, whose module is loaded.
    unsafe { (place as *const usize).read_volatile() }
}

/// From 3.12, a Python that is started anew has forgotten its hooks.
pub fn notice_restart() {
    let place = ARENA_HOOK_PLACE.load(Relaxed);
    if place != 0 && word_at(place) == MAP_ARENA.0.load(Relaxed) {
        hook_arenas();
    }
}

/// Whether the thread can record. A placed agent may have no room for its state.
#[inline(always)]
fn can_record() -> bool {
    !cfg!(placed) || areas::is_available()
}

unsafe extern "C" fn map_arena(context: usize, bytes: usize) -> usize {
    /// Before 3.10, and since. Threads get their stacks of frames from the same function.
    const ARENA_SIZES: [usize; 2] = [256 << 10, 1 << 20];
    // SAFETY: Python's own arguments go to the function that it meant to call.
    let real = || unsafe { MAP_ARENA.call([context, bytes]) };
    let is_arena = ARENA_SIZES.contains(&bytes) && can_record();
    if is_arena && IS_DUE.load(Relaxed) {
        hook_objects();
    }
    if !is_arena || !HAS_HOOKED.load(Relaxed) {
        return real();
    }
    let arena = Local::get().call_allocator(real);
    if let Some(session) = session::running().filter(|_| arena != 0) {
        own_stack::run(|| {
            Some(session.send(Event::Map {
                thread: Local::get().identify(session, None)?.0,
                stack: ARENA,
                span: Span::new(arena, bytes),
                is_anonymous: true,
            }))
        });
    }
    arena
}

fn allocator_of(domain: usize) -> Allocator {
    let mut allocator: Allocator = [0; _];
    // SAFETY: the function fills in that structure.
    unsafe { GET_ALLOCATOR.call([domain, &raw mut allocator as usize]) };
    allocator
}

fn set_allocator(allocator: Allocator) {
    for domain in DOMAINS {
        // SAFETY: the function copies that structure. The context stays as it is, so a thread
        // that allocates meanwhile may take either function.
        unsafe { SET_ALLOCATOR.call([domain, allocator.as_ptr() as usize]) };
    }
}

/// Puts the hooks in, if pymalloc stands alone.
#[cold]
fn hook_objects() {
    static GET_VARIABLE: Next = Next::new(c"getenv");
    let Some(session) = session::running() else {
        return;
    };
    IS_DUE.store(false, Relaxed);
    // SAFETY: the function gives null or a static string.
    let name = unsafe { (ALLOCATOR_NAME.call([]) as *const core::ffi::c_char).as_ref() };
    // SAFETY: as above.
    let is_plain = name.is_some_and(|name| unsafe { CStr::from_ptr(name) } == c"pymalloc");
    // Python prints these statistics only while it finds its own functions in the table.
    let prints = GET_VARIABLE.address() != 0
        // SAFETY: the function reads a name, and gives null or a string.
        && unsafe { (GET_VARIABLE.call([c"PYTHONMALLOCSTATS".as_ptr() as usize]) as *const u8).as_ref() }
            .is_some_and(|&first| first != 0);
    if is_plain && !prints {
        let [context, real @ ..] = allocator_of(DOMAINS[0]);
        for (function, address) in [&MALLOC, &CALLOC, &REALLOC, &FREE].into_iter().zip(real) {
            function.0.store(address, Relaxed);
        }
        // A placed agent's next recording may be of the other kind, with these hooks still in.
        let free = match session::mode() {
            Mode::Sampled if !cfg!(placed) => free,
            _ => free_recorded,
        };
        let hooks = [malloc, calloc, realloc, free].map(|hook: Hook| hook as usize);
        set_allocator([context, hooks[0], hooks[1], hooks[2], hooks[3]]);
        hook_statistics();
        HAS_HOOKED.store(true, Relaxed);
    } else if !HAS_HOOKED.load(Relaxed) {
        session.send_limitation(Limitation::SmallObjectsUnseen);
    }
}

/// Finds the `PyMethodDef` of `sys._debugmallocstats`, which no symbol names, and hooks it.
fn hook_statistics() {
    const NO_ARGUMENTS: usize = 4;
    let is_due = PRINT_STATISTICS.0.load(Relaxed) == 0;
    let Some(module) = is_due.then(|| module_at(MALLOC.0.load(Relaxed))).flatten() else {
        return;
    };
    let code = module.code();
    let is_it = |method: &&[AtomicUsize]| {
        let word = |index: usize| method[index].load(Relaxed);
        word(2) == NO_ARGUMENTS
            && code.contains(&word(1))
            && (module.bytes_from(word(0)))
                .is_some_and(|name| name.starts_with(b"_debugmallocstats\0"))
    };
    if let Some(method) = module.data().flat_map(|data| data.windows(3)).find(is_it) {
        PRINT_STATISTICS.0.store(method[1].load(Relaxed), Relaxed);
        method[1].store(print_statistics as *const () as usize, Relaxed);
    }
}

/// Takes the hooks out meanwhile, or the arenas would be left out. No object is made in that time.
unsafe extern "C" fn print_statistics(module: usize, argument: usize) -> usize {
    let hooked = unhook_objects();
    // SAFETY: Python's own arguments go to the function that it meant to call.
    let result = unsafe { PRINT_STATISTICS.call([module, argument]) };
    if let Some(hooked) = hooked {
        set_allocator(hooked);
    }
    result
}

/// Each takes the context, and up to two more arguments.
type Hook = unsafe extern "C" fn(usize, usize, usize) -> usize;

#[inline(always)]
fn is_small(size: usize) -> bool {
    size.wrapping_sub(1) < LARGEST_SMALL_OBJECT as usize
}

/// Counts an object of `size` bytes, unless it holds the next sample. Returns whether it passes.
#[inline(always)]
fn passes(size: usize) -> bool {
    if !is_small(size) {
        return true;
    }
    let gap = &Local::get().gap;
    let passes = size < gap.get();
    if passes {
        gap.set(gap.get() - size);
    }
    passes
}

/// Defines a hook that jumps to `$real` if `$passes`, and else evaluates `$full_way`.
macro_rules! hook {
    ($name:ident($a:ident, $b:ident) $real:ident if $passes:expr, else |$caller:ident, $call:ident| $full_way:expr) => {
        unsafe extern "C" fn $name(context: usize, $a: usize, $b: usize) -> usize {
            #[unsafe(naked)]
            unsafe extern "C" fn with_caller(context: usize, a: usize, b: usize) -> usize {
                pass_caller!(full_way)
            }

            unsafe extern "C" fn full_way(
                context: usize,
                $a: usize,
                $b: usize,
                pc: usize,
                sp: usize,
                fp: usize,
            ) -> usize {
                let $caller = Registers { pc, sp, fp };
                // SAFETY: Python's own arguments go to the function that it meant to call.
                let $call = move || unsafe { $real.call([context, $a, $b]) };
                if can_record() { $full_way } else { $call() }
            }

            // SAFETY: as above.
            unsafe {
                match $passes {
                    true => $real.forward(context, $a, $b),
                    false => with_caller(context, $a, $b),
                }
            }
        }
    };
}

hook!(malloc(size, unused) MALLOC if passes(size),
    else |caller, real| blocks::allocate_small_object(size, caller, real));
hook!(calloc(count, size) CALLOC if passes(count.wrapping_mul(size)),
    else |caller, real| blocks::allocate_small_object(count.wrapping_mul(size), caller, real));
hook!(realloc(old, size) REALLOC if !blocks::may_be_recorded(old) && passes(size),
    else |caller, real| reallocate(old, size, caller, real));

unsafe extern "C" fn free(context: usize, block: usize, unused: usize) -> usize {
    // SAFETY: Python's own arguments go to the function that it meant to call.
    unsafe {
        match sampled::may_contain(block) {
            true => free_recorded(context, block, unused),
            false => FREE.forward(context, block, unused),
        }
    }
}

/// A larger object is freed once more by `free`, which the recorder passes over.
#[inline(never)]
unsafe extern "C" fn free_recorded(context: usize, block: usize, _: usize) -> usize {
    // SAFETY: Python's own arguments go to the function that it meant to call.
    let real = move || unsafe { FREE.call([context, block]) };
    match can_record() {
        true => blocks::release(block, real),
        false => real(),
    }
}

/// An object that came from `malloc` stays there however it shrinks, and those hooks follow it.
#[inline(always)]
fn reallocate(old: usize, size: usize, caller: Registers, real: impl FnOnce() -> usize) -> usize {
    let is_pooled = old == 0 || is_in_pool(old);
    let real = || match real() {
        // With the GIL held, no other object can have got the old address yet.
        new if new != 0 && is_pooled => blocks::release(old, || new),
        new => new,
    };
    match (is_pooled, is_small(size)) {
        (true, true) => blocks::allocate_small_object(size, caller, real),
        (false, true) => {
            // These bytes may be here for holding the next sample. `realloc` must draw afresh.
            Local::get().gap.set(0);
            real()
        }
        (_, false) => real(),
    }
}

/// Whether `block`, which is live, lies in one of pymalloc's pools.
fn is_in_pool(block: usize) -> bool {
    const PAGE: usize = 4096;
    /// Pages that were found to be a pool's, each offset by a hash of the unmappings until then.
    #[unsafe(link_section = ".bss.large")]
    static KNOWN: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; _];
    let page = block / PAGE;
    let stamped = page.wrapping_add(runtimes::unmappings().wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let known = &KNOWN[page % KNOWN.len()];
    let is_pool = |size: u64| {
        let start = block & !(size as usize - 1);
        (start / PAGE == page || sys::is_readable(start))
            // SAFETY: the header lies on the block's own page, or on one that the kernel has read.
            && PoolHeader::parse(unsafe { (start as *const [u64; 6]).read_volatile() }, size)
                .is_some_and(|pool| pool.has_block_at((block - start) as u64))
    };
    let found = known.load(Relaxed) == stamped || POOL_SIZES.into_iter().any(is_pool);
    if found {
        known.store(stamped, Relaxed);
    }
    found
}
