//! Linux: procfs and the system calls that read another process.

mod access;
mod live_process;
mod pagemap;
mod procfs;

pub use live_process::{LiveProcess, open};
pub use procfs::processes;
