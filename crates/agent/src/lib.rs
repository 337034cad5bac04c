//! The library that ptally preloads into a program.
//!
//! This code runs inside other people's `malloc`. It therefore allocates nothing, takes no lock,
//! never changes `errno`, keeps no file descriptor and uses little stack.
//!
//! Each page that it touches costs every process a fault. So large tables lie together in
//! `.bss.large`, where they do not come between the small variables.
//!
//! The crate is built three times. With `--cfg image` it is the shared object, and exports its
//! hooks under libc's names. With `--cfg placed` it is the one that is [`placed`]. Otherwise it is an ordinary library for the recorder, which gets
//! the image and the [`launch`] checks.
#![cfg_attr(not(test), no_std)]

pub mod machine_code;

#[cfg(target_os = "linux")]
mod address_limit;
#[cfg(target_os = "linux")]
mod arch;
#[cfg(target_os = "linux")]
mod cpu_timer;
#[cfg(target_os = "linux")]
mod elf;
#[cfg(target_os = "linux")]
mod extents;
#[cfg(target_os = "linux")]
pub mod facts;
#[cfg(target_os = "linux")]
mod generation;
#[cfg(target_os = "linux")]
pub mod hooks;
#[cfg(target_os = "linux")]
mod lane;
#[cfg(target_os = "linux")]
pub mod launch;
#[cfg(target_os = "linux")]
mod lifecycle;
#[cfg(target_os = "linux")]
mod loader_list;
#[cfg(target_os = "linux")]
mod modules;
#[cfg(target_os = "linux")]
mod next;
#[cfg(target_os = "linux")]
mod own_stack;
#[cfg(target_os = "linux")]
mod pause;
#[cfg(target_os = "linux")]
pub mod placed;
#[cfg(target_os = "linux")]
mod purge;
#[cfg(target_os = "linux")]
mod ring;
#[cfg(target_os = "linux")]
mod runtimes;
#[cfg(target_os = "linux")]
mod sampled;
#[cfg(target_os = "linux")]
pub mod seccomp;
#[cfg(target_os = "linux")]
mod session;
#[cfg(target_os = "linux")]
mod shared;
#[cfg(target_os = "linux")]
mod signal_stack;
#[cfg(target_os = "linux")]
mod stacks;
#[cfg(target_os = "linux")]
mod status;
#[cfg(target_os = "linux")]
mod sys;
#[cfg(target_os = "linux")]
mod thread;
#[cfg(target_os = "linux")]
mod timer_signal;
#[cfg(target_os = "linux")]
mod tls;
#[cfg(target_os = "linux")]
mod unwind;

#[cfg(target_os = "linux")]
pub use sys::spin;

/// Which allocator's own entry points, such as `mallocx`, an image exports beside the standard ones.
///
/// No image can export them all: programs test whether `mallocx` exists to learn whether
/// jemalloc is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    /// None.
    Plain,
    /// jemalloc's.
    Jemalloc,
    /// mimalloc's.
    Mimalloc,
    /// gperftools'.
    Tcmalloc,
}

/// The shared objects to preload, by [`Flavour`]. Each is a start of its own and a common rest.
#[cfg(all(target_os = "linux", not(any(image, placed))))]
pub fn images() -> [[&'static [u8]; 2]; 4] {
    static IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/image.so"));
    let heads: [&[u8]; 4] = [
        include_bytes!(concat!(env!("OUT_DIR"), "/plain")),
        include_bytes!(concat!(env!("OUT_DIR"), "/jemalloc")),
        include_bytes!(concat!(env!("OUT_DIR"), "/mimalloc")),
        include_bytes!(concat!(env!("OUT_DIR"), "/tcmalloc")),
    ];
    heads.map(|head| [head, &IMAGE[head.len()..]])
}

#[cfg(image)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    #[link(name = "c")]
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}

#[cfg(placed)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: the instruction traps.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::asm!("ud2", options(noreturn));
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!("udf 0", options(noreturn));
    }
}

// The precompiled `core` names this routine in its unwind tables. Nothing here has a landing
// pad, so it is never called.
#[cfg(any(image, placed))]
core::arch::global_asm!(
    ".globl rust_eh_personality",
    ".hidden rust_eh_personality",
    "rust_eh_personality:",
    "ret"
);
