//! The cheap questions that a recorder asks about a process many times a second.

use super::procfs;
use crate::clock;
use ptally_process::Pid;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

pub use procfs::page_size;

/// Whether the kernel keeps time by the time-stamp counter, and so has found that all processors
/// agree on it.
pub fn trusts_time_stamp_counter() -> bool {
    const SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    cfg!(target_arch = "x86_64") && fs::read(SOURCE).is_ok_and(|name| name == b"tsc\n")
}

/// The CPU time of the calling thread, in nanoseconds.
pub fn thread_cpu_time() -> u64 {
    clock::read(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// The CPU time of all threads of `pid`, in nanoseconds; 0 if it is gone.
pub fn process_cpu_time(pid: Pid) -> u64 {
    /// The kernel's code for the scheduler's clock, in the id that it gives a process's clocks.
    const SCHEDULER: i32 = 2;
    clock::read(!(pid.0 as i32) << 3 | SCHEDULER)
}

/// The arguments of `pid`, each ended by a NUL.
pub fn command_line(pid: Pid) -> Vec<u8> {
    let of = |thread| {
        fs::read(format!("/proc/{thread}/cmdline"))
            .ok()
            .filter(|text| !text.is_empty())
    };
    of(pid.0)
        .or_else(|| of(procfs::thread_with_memory(pid.0).ok()??.0))
        .unwrap_or_default()
}

/// The highest RSS of any child that has been waited for, or of one that it waited for.
pub fn peak_of_children() -> u64 {
    // SAFETY: the structure holds only numbers, and the call writes no more than it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    usage.ru_maxrss.unsigned_abs() * 1024
}

/// A process's resident bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    /// Its RSS.
    pub rss: u64,
    /// The kernel's high-water mark of that.
    pub peak: u64,
    /// The part of RSS in files and shared memory.
    pub files: u64,
    /// The part of that in shared memory.
    pub shared: u64,
    /// The size of its main thread's stack, which grows as it is used and never shrinks.
    pub stack: u64,
    /// Its main thread runs, or waits only for a CPU.
    pub is_runnable: bool,
}

impl Sizes {
    fn in_status(status: &str) -> Option<Self> {
        let is_runnable = status.contains("\nState:\tR");
        // The lines before are many, and a name is among them.
        let status = &status[status.find("\nVmHWM:")?..];
        let size = |key| procfs::status_size(status, key);
        let rss = size("VmRSS")?;
        Some(Self {
            rss,
            peak: size("VmHWM")?,
            files: rss.saturating_sub(size("RssAnon").unwrap_or(rss)),
            shared: size("RssShmem").unwrap_or(0),
            stack: size("VmStk").unwrap_or(0),
            is_runnable,
        })
    }
}

/// Watches one process. It holds the process's own file, so a reused pid cannot mislead it.
#[derive(Debug)]
pub struct Vitals {
    pid: Pid,
    status: Option<File>,
}

impl Vitals {
    /// Starts watching `pid`.
    pub fn of(pid: Pid) -> Self {
        Self {
            pid,
            status: File::open(format!("/proc/{pid}/status")).ok(),
        }
    }

    /// The process's RSS in bytes, or `None` once it has ended.
    pub fn resident(&self) -> Option<u64> {
        self.sizes().map(|sizes| sizes.rss)
    }

    /// The process's sizes, or `None` once it has ended.
    pub fn sizes(&self) -> Option<Sizes> {
        let Some(status) = &self.status else {
            // We may merely be out of descriptors, or the process hidden from us.
            // SAFETY: signal 0 is not delivered.
            let signalled = unsafe { libc::kill(self.pid.0 as libc::pid_t, 0) } == 0;
            return (signalled
                || std::io::Error::last_os_error().raw_os_error() == Some(libc::EPERM))
            .then(Sizes::default);
        };
        let mut buffer = [0; 2048];
        let length = status.read_at(&mut buffer, 0).ok()?;
        // The main thread may have ended while others run on, or a list of groups be very long.
        Sizes::in_status(&String::from_utf8_lossy(&buffer[..length]))
            .or_else(|| Sizes::in_status(&procfs::thread_with_memory(self.pid.0).ok()??.1))
    }
}
