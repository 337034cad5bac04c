//! macOS. The system calls are thin and live in `libproc`; what is made of their answers is in
//! `regions`, which is tested on every system.

#[cfg(target_os = "macos")]
pub mod job;
#[cfg(target_os = "macos")]
mod libproc;
#[cfg(target_os = "macos")]
mod live_process;
mod regions;
#[cfg(target_os = "macos")]
mod suspend;
mod tags;

#[cfg(target_os = "macos")]
pub use live_process::{LiveProcess, is_running, open, processes};
#[cfg(target_os = "macos")]
pub use suspend::Suspender;
