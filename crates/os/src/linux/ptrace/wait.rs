//! Waiting for traced threads, and what their wait statuses mean.

use super::Tracee;
use crate::linux::procfs::Stat;
use ptally_process::{Pid, Tid};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

/// Why a traced thread reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// A system call begins or ends.
    Call,
    /// A seccomp filter, ours or the program's, selected the call that is about to run.
    Selected,
    /// It made a thread or a process.
    Spawned,
    /// It runs a new program, under its process's id.
    Executed,
    /// This signal is about to be delivered, and is lost unless passed on when resuming.
    Signal(i32),
    /// Job control stopped its process with this signal.
    JobControl(i32),
    /// It was interrupted, is new, or was continued after job control.
    Paused,
    /// It is gone.
    Ended(ExitStatus),
}

/// Waits for any thread that the calling thread traces or started; with `block` false, only looks.
///
/// Fails with `Interrupted` when a signal handler ran, and with ECHILD when none is left.
pub fn wait_for_any(block: bool) -> io::Result<Option<(Tracee, Stop)>> {
    wait(-1, block)
}

/// Like [`wait_for_any`], for one thread.
pub fn wait_for(tracee: Tracee, block: bool) -> io::Result<Option<Stop>> {
    Ok(wait(tracee.0.0 as libc::pid_t, block)?.map(|(_, stop)| stop))
}

/// Collects our child `pid` if it has ended. No thread of ours may be tracing it.
pub fn collect(pid: Pid) -> Option<ExitStatus> {
    let mut status = 0;
    // SAFETY: the kernel writes one integer to `status`.
    let found = unsafe { libc::waitpid(pid.0 as libc::pid_t, &mut status, libc::WNOHANG) };
    (found > 0).then(|| ExitStatus::from_raw(status))
}

fn wait(which: libc::pid_t, block: bool) -> io::Result<Option<(Tracee, Stop)>> {
    let flags = libc::__WALL | libc::__WNOTHREAD | if block { 0 } else { libc::WNOHANG };
    let mut status = 0;
    // SAFETY: the kernel writes one integer to `status`.
    match unsafe { libc::waitpid(which, &mut status, flags) } {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(None),
        tid => Ok(Some((Tracee(Tid(tid as u32)), interpret(status)))),
    }
}

/// Looks at one thread without waiting. An ended child of ours is left for its launcher to collect.
pub(super) fn peek(tracee: Tracee) -> io::Result<Option<Stop>> {
    let ask = |more| {
        let flags = libc::WEXITED | libc::__WALL | libc::WNOHANG | more;
        // SAFETY: all zeros is a valid `siginfo_t`, which the call fills in for a child.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            match libc::waitid(libc::P_PID, tracee.0.0, &mut info, flags) {
                0 => Ok((info.si_pid() != 0).then(|| (info.si_code, info.si_status()))),
                _ => Err(io::Error::last_os_error()),
            }
        }
    };
    match ask(libc::WNOWAIT)? {
        None => Ok(None),
        Some((libc::CLD_TRAPPED | libc::CLD_STOPPED, code)) => {
            Ok(Some(interpret(libc::W_STOPCODE(code))))
        }
        Some(_) => {
            let parent = Stat::read(tracee.0)
                .ok()
                .and_then(|stat| stat.number(Stat::PARENT));
            if parent != Some(std::process::id().into()) || !tracee.belongs_to(tracee.0.as_pid()) {
                ask(0)?;
            }
            Err(io::Error::from_raw_os_error(libc::ECHILD))
        }
    }
}

fn interpret(status: i32) -> Stop {
    /// How PTRACE_O_TRACESYSGOOD tells system calls from a real SIGTRAP.
    const CALL_TRAP: i32 = libc::SIGTRAP | 0x80;
    if !libc::WIFSTOPPED(status) {
        return Stop::Ended(ExitStatus::from_raw(status));
    }
    match (status >> 16, libc::WSTOPSIG(status)) {
        (0, CALL_TRAP) => Stop::Call,
        (0, signal) => Stop::Signal(signal),
        (libc::PTRACE_EVENT_SECCOMP, _) => Stop::Selected,
        (libc::PTRACE_EVENT_EXEC, _) => Stop::Executed,
        (libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE, _) => {
            Stop::Spawned
        }
        (_, libc::SIGTRAP) => Stop::Paused,
        (_, signal) => Stop::JobControl(signal),
    }
}
