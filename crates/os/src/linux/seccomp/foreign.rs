//! Learns which seccomp filters another process runs under.
//!
//! The kernel shows a filter only to the tracer of a stopped thread, and a stop makes some calls
//! fail with EINTR. So only a thread is asked that sleeps in a call which the kernel makes anew by
//! itself, also if we die at any moment.

use crate::linux::blocked::Blocked;
use crate::linux::procfs::{Stat, status_field, text};
use crate::linux::ptrace::{Follow, Resume, Stop, Tracee, wait_for};
use crate::linux::tasks;
use ptally_process::{Pid, Tid};
use std::time::Duration;

/// A process's filters.
#[derive(Debug, PartialEq, Eq)]
pub enum Filters {
    /// These programs, none if it is not confined.
    Known(Vec<Vec<[u8; 8]>>),
    /// As many as ptally has, in the same container, so both have inherited them.
    Ours,
    /// Strict mode.
    Strict,
    /// ptally lacks CAP_SYS_ADMIN or is confined itself, so it may not read them.
    Closed,
    /// No thread could be asked without a risk.
    Busy,
}

/// A thread's seccomp mode, and the number of its filters if the kernel tells.
fn confinement(thread: impl std::fmt::Display) -> (u32, Option<u32>) {
    let status = text(format!("/proc/{thread}/status")).unwrap_or_default();
    let number = |key| status_field(&status, key)?.parse().ok();
    (number("Seccomp").unwrap_or(0), number("Seccomp_filters"))
}

/// The filters of the most confined threads of `pid`.
pub fn filters_of(pid: Pid) -> Filters {
    let threads = tasks::threads(pid).into_iter().map(confinement);
    let all: Vec<_> = threads.filter(|&(mode, _)| mode != 0).collect();
    let Some(&most) = all.iter().max() else {
        return Filters::Known(Vec::new());
    };
    let root = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    let (own, is_counted) = (confinement("thread-self"), most.1.is_some());
    if all.iter().any(|&(mode, _)| mode == 1) {
        return Filters::Strict;
    } else if own == most && is_counted && root("self") == root(&pid.to_string()) {
        return Filters::Ours;
    } else if own.0 != 0 || !is_administrator() {
        return Filters::Closed;
    }
    // An ancestor with as many filters has passed on these very ones.
    let parent = |&pid: &Pid| {
        let parent = Pid(Stat::read(pid).ok()?.number(Stat::PARENT)? as u32);
        (is_counted && confinement(parent) == most).then_some(parent)
    };
    let threads = std::iter::successors(Some(pid), parent).flat_map(tasks::threads);
    let mut threads = threads.filter(|&thread| confinement(thread) == most);
    // The tracer is a thread of its own, whose end also frees one that stopped too late.
    let ask = |thread| std::thread::scope(|scope| scope.spawn(|| read(thread)).join().ok()?);
    (threads.find_map(|thread| harmless_sleep(thread).and_then(|_| ask(thread))))
        .map_or(Filters::Busy, Filters::Known)
}

fn is_administrator() -> bool {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let status = text("/proc/self/status").unwrap_or_default();
    let held = status_field(&status, "CapEff").and_then(|set| u64::from_str_radix(set, 16).ok());
    held.is_some_and(|held| held & CAP_SYS_ADMIN != 0)
}

/// How often `thread` has gone to sleep, if it now sleeps in a call that a stop does not disturb.
/// One with a timeout would be resumed by `restart_syscall`, which the filter may forbid.
fn harmless_sleep(thread: Tid) -> Option<u64> {
    let (number, args) = Blocked::of(thread).ok()??.call?;
    let is_harmless = match number.cast_signed() {
        libc::SYS_futex => [0, 9].contains(&(args[1] & 0x7f)) && args[3] == 0,
        libc::SYS_wait4 | libc::SYS_waitid | libc::SYS_rt_sigsuspend => true,
        libc::SYS_pselect6 | libc::SYS_ppoll => true,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_pause | libc::SYS_select => true,
        libc::SYS_read => std::fs::read_link(format!("/proc/{thread}/fd/{}", args[0]))
            .is_ok_and(|file| file.to_string_lossy().starts_with("pipe:")),
        _ => false,
    };
    let status = text(format!("/proc/{thread}/status")).ok()?;
    let sleeps = status_field(&status, "voluntary_ctxt_switches")?
        .parse()
        .ok();
    sleeps.filter(|_| is_harmless)
}

fn read(thread: Tid) -> Option<Vec<Vec<[u8; 8]>>> {
    /// A thread that has slept for this long is unlikely to wake in the next microseconds.
    const CALM: Duration = Duration::from_millis(20);
    let sleeps = harmless_sleep(thread)?;
    std::thread::sleep(CALM);
    harmless_sleep(thread).filter(|&now| now == sleeps)?;
    let tracee = Tracee::seize(thread, Follow::Thread).ok()?;
    tracee.interrupt().ok()?;
    let signal = match wait_for(tracee, true).ok()?? {
        Stop::Signal(signal) => signal,
        _ => 0,
    };
    tracee.restart_interrupted_wait(true);
    let filters = tracee.seccomp_filters();
    let _ = tracee.resume(Resume::Detached, signal);
    filters.ok().filter(|filters| !filters.is_empty())
}
