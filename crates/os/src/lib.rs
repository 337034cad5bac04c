//! What the operating system tells about a process, behind safe functions.
//!
//! Each system's folder offers the same names: [`open`] gives a process as a
//! [`ptally_process::Target`], and [`processes`] lists those that run.

mod backoff;
mod cache;
pub mod cgroup;
mod clock;
mod code_mapping;
mod huge_pages;
pub mod in_use;
pub mod limits;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub mod linux;
#[cfg(any(target_os = "macos", test))]
pub mod macos;
mod registers;
#[cfg(not(target_os = "android"))]
pub mod sampling;
pub mod secrets;
mod sparse;
pub mod title;

pub use backoff::Backoff;
pub use cache::prefetch;
pub use clock::now;
pub use code_mapping::CodeMapping;
pub use huge_pages::{Allocator, use_huge_pages};
pub use registers::Registers;
pub use sparse::data_extents;

#[cfg(target_os = "linux")]
pub use linux::seccomp::pipe;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub use linux::{LiveProcess, open, processes};
#[cfg(target_os = "macos")]
pub use macos::{LiveProcess, open, processes};
#[cfg(not(target_os = "linux"))]
pub use std::io::pipe;

use ptally_base::Diagnostic;
use ptally_process::Pid;

/// Why a process could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// It never existed, or has ended.
    #[error("there is no process with pid {0}")]
    Gone(Pid),
    /// It exists but has no address space.
    #[error("pid {pid} has no memory: it is {what}")]
    NoMemory {
        /// The process.
        pid: Pid,
        /// What it is instead: a zombie or a kernel thread.
        what: &'static str,
    },
    /// The system refused.
    #[error("cannot read the map of pid {pid}: {cause}")]
    Denied {
        /// The process.
        pid: Pid,
        /// The setting or circumstance at fault.
        cause: String,
        /// The way forward.
        remedy: String,
    },
    /// Anything else.
    #[error("cannot read the map of pid {pid}")]
    Io {
        /// The process.
        pid: Pid,
        /// The system's error.
        source: std::io::Error,
    },
}

impl OpenError {
    /// Its message, with the way forward.
    pub fn diagnostic(&self) -> Diagnostic {
        let fact = Diagnostic::new(self.to_string());
        match self {
            Self::Gone(_) => fact.help("it may have ended; `ps -e` lists those that run"),
            Self::Denied { remedy, .. } => fact.help(remedy),
            Self::NoMemory { .. } | Self::Io { .. } => fact,
        }
    }
}

/// A running process, as a list of them shows it.
#[derive(Clone, Debug)]
pub struct ProcessEntry {
    /// Its id.
    pub pid: Pid,
    /// Its parent's id.
    pub parent: Pid,
    /// Its short name, which the system may have cut.
    pub name: String,
    /// The file name of its executable, which is not cut; empty if it may not be read.
    pub program: String,
    /// Roughly its RSS in bytes; 0 for a zombie or a kernel thread.
    pub resident: u64,
}
