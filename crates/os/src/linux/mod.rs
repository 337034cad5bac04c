//! Linux: procfs and the system calls that read another process.

mod access;
mod live_process;
mod pagemap;
pub mod perf;
mod procfs;
pub mod ptrace;
pub mod seccomp;
pub mod tasks;

pub use live_process::{LiveProcess, open};
pub use procfs::processes;
