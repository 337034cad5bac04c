//! The functions to hook, by name.

use ptally_agent::placed::layout::{Effect, Hook};

/// A function that is hooked wherever it is defined.
#[derive(Clone, Copy)]
pub struct Known {
    pub name: &'static str,
    pub hook: Hook,
}

const NONE: u8 = Hook::NONE;

/// `[block, size, count]` are positions among the `arguments`.
const fn known(
    name: &'static str,
    effect: Effect,
    arguments: u8,
    [block, size, count]: [u8; 3],
) -> Known {
    let hook = Hook {
        effect,
        arguments,
        block,
        size,
        count,
    };
    Known { name, hook }
}

const fn allocates(name: &'static str, arguments: u8, size: u8) -> Known {
    known(name, Effect::Allocate, arguments, [NONE, size, NONE])
}

const fn reallocates(name: &'static str, arguments: u8) -> Known {
    known(name, Effect::Reallocate, arguments, [0, 1, NONE])
}

const fn releases(name: &'static str) -> Known {
    known(name, Effect::Release, 3, [0, NONE, NONE])
}

const fn other(name: &'static str, effect: Effect) -> Known {
    known(name, effect, 6, [NONE; 3])
}

/// Without these no figure would be right.
pub const ESSENTIAL: [&str; 3] = ["malloc", "free", "realloc"];

/// In the module that defines `malloc`. The likeliest to be called come first.
pub const OF_ALLOCATOR: &[Known] = &[
    allocates("malloc", 1, 0),
    known("calloc", Effect::Allocate, 2, [NONE, 1, 0]),
    reallocates("realloc", 2),
    releases("free"),
    known("posix_memalign", Effect::AllocateInto, 3, [0, 2, NONE]),
    allocates("aligned_alloc", 2, 1),
    allocates("memalign", 2, 1),
    allocates("valloc", 1, 0),
    allocates("pvalloc", 1, 0),
    releases("free_sized"),
    releases("free_aligned_sized"),
    allocates("mallocx", 2, 0),
    reallocates("rallocx", 3),
    releases("dallocx"),
    releases("sdallocx"),
];

/// What the name of an [`Effect::New`]'s twin adds to its own.
pub const NOTHROW: &str = "RKSt9nothrow_t";

/// C++'s operators, if they are the allocator's. The C++ library's own call those above.
pub const OPERATORS: &[Known] = &[
    known("_Znwm", Effect::New, 1, [NONE, 0, NONE]),
    known("_Znam", Effect::New, 1, [NONE, 0, NONE]),
    allocates("_ZnwmRKSt9nothrow_t", 2, 0),
    allocates("_ZnamRKSt9nothrow_t", 2, 0),
    known("_ZnwmSt11align_val_t", Effect::New, 2, [NONE, 0, NONE]),
    known("_ZnamSt11align_val_t", Effect::New, 2, [NONE, 0, NONE]),
    allocates("_ZnwmSt11align_val_tRKSt9nothrow_t", 3, 0),
    allocates("_ZnamSt11align_val_tRKSt9nothrow_t", 3, 0),
    releases("_ZdlPv"),
    releases("_ZdaPv"),
    releases("_ZdlPvm"),
    releases("_ZdaPvm"),
    releases("_ZdlPvRKSt9nothrow_t"),
    releases("_ZdaPvRKSt9nothrow_t"),
    releases("_ZdlPvSt11align_val_t"),
    releases("_ZdaPvSt11align_val_t"),
    releases("_ZdlPvmSt11align_val_t"),
    releases("_ZdaPvmSt11align_val_t"),
    releases("_ZdlPvSt11align_val_tRKSt9nothrow_t"),
    releases("_ZdaPvSt11align_val_tRKSt9nothrow_t"),
];

/// In the C library.
pub const OF_LIBC: &[Known] = &[
    other("_exit", Effect::Exit),
    other("_Exit", Effect::Exit),
    other("prctl", Effect::Prctl),
    other("syscall", Effect::Syscall),
];

/// In musl, which has no unwind tables to get from `malloc` to their callers.
pub const OF_MUSL: &[Known] = &[
    other("strdup", Effect::Duplicate),
    other("strndup", Effect::Duplicate),
];

/// In a C library that is a shared one. Otherwise the program's calls cannot be told from its own.
pub const OF_SHARED_LIBC: &[Known] = &[
    other("munmap", Effect::Unmap),
    other("mremap", Effect::Remap),
    other("mmap", Effect::Map),
    other("dlclose", Effect::Unload),
];

/// Hooks go in by this rank, so that no block is recorded whose end could be missed.
pub fn rank(hook: Hook) -> u8 {
    match hook.effect {
        Effect::Allocate | Effect::New | Effect::AllocateInto | Effect::Duplicate | Effect::Map => {
            2
        }
        Effect::Reallocate | Effect::Remap => 1,
        _ => 0,
    }
}
