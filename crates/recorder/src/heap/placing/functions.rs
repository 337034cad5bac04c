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

/// Where a program is the likeliest to come by.
pub const BUSIEST: [&str; 8] = [
    "malloc",
    "calloc",
    "realloc",
    "mmap",
    "mi_malloc",
    "mi_malloc_aligned",
    "tc_malloc",
    "__rust_alloc",
];

/// In the module that defines `malloc`, and jemalloc's under any prefix.
pub const OF_ALLOCATOR: &[Known] = &[
    allocates("malloc", 1, 0),
    multiplies("calloc", 2, 0),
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

const fn multiplies(name: &'static str, arguments: u8, count: u8) -> Known {
    known(name, Effect::Allocate, arguments, [NONE, count + 1, count])
}

const fn news(name: &'static str, arguments: u8) -> Known {
    known(name, Effect::New, arguments, [NONE, 0, NONE])
}

/// Where jemalloc's quick ways end, which link-time optimisation inlines into their callers.
pub const SLOW_WAYS: &[Known] = &[
    known("malloc_default", Effect::AllocateLarge, 2, [NONE, 0, NONE]),
    known(
        "je_malloc_default",
        Effect::AllocateLarge,
        2,
        [NONE, 0, NONE],
    ),
    releases("free_default"),
    releases("je_free_default"),
    releases("sdallocx_default"),
    releases("je_sdallocx_default"),
];

/// mimalloc's own. Its rarer ones call these.
pub const OF_MIMALLOC: &[Known] = &[
    allocates("mi_malloc", 1, 0),
    allocates("mi_malloc_aligned", 2, 0),
    allocates("mi_malloc_aligned_at", 3, 0),
    allocates("mi_malloc_small", 1, 0),
    allocates("mi_zalloc", 1, 0),
    allocates("mi_zalloc_aligned", 2, 0),
    allocates("mi_zalloc_small", 1, 0),
    multiplies("mi_calloc", 2, 0),
    multiplies("mi_calloc_aligned", 3, 0),
    multiplies("mi_mallocn", 2, 0),
    allocates("mi_memalign", 2, 1),
    allocates("mi_aligned_alloc", 2, 1),
    known("mi_posix_memalign", Effect::AllocateInto, 3, [0, 2, NONE]),
    other("mi_strdup", Effect::Duplicate),
    other("mi_strndup", Effect::Duplicate),
    news("mi_new", 1),
    news("mi_new_aligned", 2),
    allocates("mi_new_nothrow", 2, 0),
    allocates("mi_new_aligned_nothrow", 3, 0),
    allocates("mi_heap_malloc", 2, 1),
    allocates("mi_heap_malloc_aligned", 3, 1),
    allocates("mi_heap_zalloc", 2, 1),
    multiplies("mi_heap_calloc", 3, 1),
    reallocates("mi_realloc", 2),
    reallocates("mi_realloc_aligned", 3),
    reallocates("mi_rezalloc", 2),
    reallocates("mi_rezalloc_aligned", 3),
    known("mi_reallocn", Effect::Reallocate, 3, [0, 2, 1]),
    known("mi_heap_realloc", Effect::Reallocate, 3, [1, 2, NONE]),
    releases("mi_free"),
    releases("mi_free_size"),
    releases("mi_free_aligned"),
    releases("mi_free_size_aligned"),
    releases("mi_free_small"),
];

/// gperftools' own.
pub const OF_TCMALLOC: &[Known] = &[
    allocates("tc_malloc", 1, 0),
    multiplies("tc_calloc", 2, 0),
    allocates("tc_memalign", 2, 1),
    known("tc_posix_memalign", Effect::AllocateInto, 3, [0, 2, NONE]),
    allocates("tc_valloc", 1, 0),
    news("tc_new", 1),
    news("tc_newarray", 1),
    allocates("tc_new_nothrow", 2, 0),
    allocates("tc_newarray_nothrow", 2, 0),
    reallocates("tc_realloc", 2),
    releases("tc_free"),
    releases("tc_free_sized"),
    releases("tc_cfree"),
    releases("tc_delete"),
    releases("tc_delete_sized"),
    releases("tc_deletearray"),
    releases("tc_deletearray_sized"),
];

/// What Rust's code calls to reach its global allocator.
pub const OF_RUST: &[Known] = &[
    allocates("__rust_alloc", 2, 0),
    allocates("__rust_alloc_zeroed", 2, 0),
    known("__rust_realloc", Effect::Reallocate, 4, [0, 3, NONE]),
    releases("__rust_dealloc"),
];

/// What the name of an [`Effect::New`]'s twin adds to its own.
pub const NOTHROW: &str = "RKSt9nothrow_t";

/// C++'s operators, if they are the allocator's. The C++ library's own call those above.
pub const OPERATORS: &[Known] = &[
    news("_Znwm", 1),
    news("_Znam", 1),
    allocates("_ZnwmRKSt9nothrow_t", 2, 0),
    allocates("_ZnamRKSt9nothrow_t", 2, 0),
    news("_ZnwmSt11align_val_t", 2),
    news("_ZnamSt11align_val_t", 2),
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
        Effect::Allocate
        | Effect::AllocateLarge
        | Effect::New
        | Effect::AllocateInto
        | Effect::Duplicate
        | Effect::Map => 2,
        Effect::Reallocate | Effect::Remap => 1,
        _ => 0,
    }
}
