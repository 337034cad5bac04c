//! Linux: procfs and the system calls that read another process.

mod access;
pub mod channel;
mod live_process;
mod pagemap;
mod pause;
pub mod perf;
mod procfs;
pub mod ptrace;
pub mod seccomp;
pub mod tasks;
pub mod vitals;
pub mod wrapper;

pub use live_process::{LiveProcess, open};
pub use pause::{PauseError, while_paused};
pub use procfs::processes;
