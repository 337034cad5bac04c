//! Linux: procfs and the system calls that read another process.
//!
//! Android gets only what `explain` and `map` need.

mod access;
mod blocked;
#[cfg(target_os = "linux")]
pub mod channel;
mod descriptors;
#[cfg(target_os = "linux")]
pub mod injection;
#[cfg(target_os = "linux")]
pub mod job;
#[cfg(target_os = "linux")]
pub mod listeners;
mod live_process;
mod pagemap;
#[cfg(target_os = "linux")]
mod pause;
#[cfg(target_os = "linux")]
pub mod perf;
mod procfs;
#[cfg(target_os = "linux")]
pub mod ptrace;
mod remote;
#[cfg(target_os = "linux")]
mod rest;
#[cfg(target_os = "linux")]
pub mod seccomp;
pub mod shared_memory;
mod socket_queues;
#[cfg(target_os = "linux")]
mod spare_memory;
#[cfg(target_os = "linux")]
pub mod tasks;
#[cfg(target_os = "linux")]
pub mod vitals;
#[cfg(target_os = "linux")]
pub mod waits;
#[cfg(target_os = "linux")]
pub mod wrapper;

pub use access::yama_scope;
pub use live_process::{LiveProcess, open, open_unmeasured};
#[cfg(target_os = "linux")]
pub use pause::{while_paused, with_paused};
pub use procfs::processes;
#[cfg(target_os = "linux")]
pub use rest::Rest;
#[cfg(target_os = "linux")]
pub use spare_memory::spare_memory;
