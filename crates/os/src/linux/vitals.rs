//! The cheap questions that a recorder asks about a process many times a second.

use super::{procfs, tasks};
use crate::clock;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

pub use procfs::page_size;

/// The CPU time of the calling thread, in nanoseconds.
pub fn thread_cpu_time() -> u64 {
    clock::read(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// The CPU time of all threads of `pid`, in nanoseconds; 0 if it is gone.
pub fn process_cpu_time(pid: u32) -> u64 {
    /// The kernel's code for the scheduler's clock, in the id that it gives a process's clocks.
    const SCHEDULER: i32 = 2;
    clock::read(!(pid as i32) << 3 | SCHEDULER)
}

/// The arguments of `pid`, each ended by a NUL.
pub fn command_line(pid: u32) -> Vec<u8> {
    let of = |thread| {
        fs::read(format!("/proc/{thread}/cmdline"))
            .ok()
            .filter(|text| !text.is_empty())
    };
    of(pid)
        .or_else(|| of(procfs::thread_with_memory(pid).ok()??.0))
        .unwrap_or_default()
}

/// Watches one process. It holds the process's own file, so a reused pid cannot mislead it.
#[derive(Debug)]
pub struct Vitals {
    pid: u32,
    sizes: Option<File>,
}

impl Vitals {
    /// Starts watching `pid`.
    pub fn of(pid: u32) -> Self {
        Self {
            pid,
            sizes: File::open(format!("/proc/{pid}/statm")).ok(),
        }
    }

    /// The process's RSS in bytes, or `None` once it has ended.
    pub fn resident(&self) -> Option<u64> {
        let pages = |sizes: &[u8]| {
            str::from_utf8(sizes)
                .ok()?
                .split(' ')
                .nth(1)?
                .parse::<u64>()
                .ok()
        };
        let Some(sizes) = &self.sizes else {
            // We may merely be out of descriptors, or the process hidden from us.
            // SAFETY: signal 0 is not delivered.
            let signalled = unsafe { libc::kill(self.pid as libc::pid_t, 0) } == 0;
            return (signalled
                || std::io::Error::last_os_error().raw_os_error() == Some(libc::EPERM))
            .then_some(0);
        };
        let mut buffer = [0; 128];
        let length = sizes.read_at(&mut buffer, 0).ok()?;
        let pages = match &buffer[..length] {
            // The main thread has ended, but others may run on.
            [b'0', b' ', ..] => tasks::threads(self.pid).into_iter().find_map(|tid| {
                let sizes = fs::read(format!("/proc/{}/task/{tid}/statm", self.pid)).ok()?;
                pages(&sizes).filter(|_| !sizes.starts_with(b"0 "))
            }),
            sizes => pages(sizes),
        };
        Some(pages? * page_size())
    }
}
