//! Event sources in, a recording out, through one model of each process's address space.

pub mod modules;
pub mod space;
pub mod stacks;
#[cfg(target_os = "linux")]
pub mod syscalls;
pub mod unwind;
