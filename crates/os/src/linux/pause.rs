//! Holds a process still with ptrace. Unlike SIGSTOP, the stop ends by itself if we die.

use super::access::{Refusal, refusal};
use super::procfs::{numbered, status_field, text};
use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

/// A thread that sleeps uninterruptibly may never stop. It is not changing memory either.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(100);

/// Why a process could not be paused.
#[derive(Debug, thiserror::Error)]
#[error("cannot pause pid {pid}: {cause}\nhelp: {remedy}")]
pub struct PauseError {
    pid: u32,
    cause: String,
    remedy: String,
}

/// Runs `work` while every thread of `pid` is stopped. A process that is gone needs no stopping.
///
/// The process can notice: a call such as `epoll_wait` may return `EINTR`.
pub fn while_paused<T: Send>(pid: u32, work: impl FnOnce() -> T + Send) -> Result<T, PauseError> {
    // The tracer is a thread of its own, whose end also frees any thread that stopped too late.
    let tracer = || {
        let mut stopped = Stopped::default();
        stopped.stop_all(pid)?;
        Ok(work())
    };
    let outcome = std::thread::scope(|scope| scope.spawn(tracer).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Stopped threads, each with the signal that it was about to take. They go on when dropped.
#[derive(Default)]
struct Stopped(Vec<(u32, i32)>);

impl Stopped {
    fn stop_all(&mut self, pid: u32) -> Result<(), PauseError> {
        let deadline = Instant::now() + LONGEST_WAIT;
        let mut known = BTreeSet::new();
        // A thread that still runs may start another.
        while Instant::now() < deadline {
            let mut fresh = numbered(format!("/proc/{pid}/task")).unwrap_or_default();
            fresh.retain(|&thread| known.insert(thread));
            if fresh.is_empty() {
                break;
            }
            let mut seized = Vec::new();
            let seizing = fresh.into_iter().try_for_each(|thread| {
                match request(libc::PTRACE_SEIZE as _, thread, 0)
                    .and_then(|()| request(libc::PTRACE_INTERRUPT as _, thread, 0))
                {
                    Ok(()) => seized.push(thread),
                    Err(_) => return why_not(pid, thread).map_or(Ok(()), Err),
                }
                Ok(())
            });
            self.0.extend(
                seized
                    .into_iter()
                    .filter_map(|thread| Some((thread, wait_for_stop(thread, deadline)?))),
            );
            seizing?;
        }
        Ok(())
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        for &(thread, signal) in &self.0 {
            // This fails only for a thread that was killed meanwhile.
            let _ = request(libc::PTRACE_DETACH as _, thread, signal);
        }
    }
}

/// Why `thread` could not be seized; nothing if it has ended.
fn why_not(pid: u32, thread: u32) -> Option<PauseError> {
    let status = text(format!("/proc/{pid}/task/{thread}/status")).ok()?;
    status_field(&status, "VmRSS")?;
    let Refusal { cause, remedy } = match status_field(&status, "TracerPid")? {
        "0" => refusal(pid),
        tracer => Refusal {
            cause: format!("pid {tracer} is already tracing it"),
            remedy: "leave out --pause, or detach the debugger".to_owned(),
        },
    };
    Some(PauseError { pid, cause, remedy })
}

fn request(kind: i64, thread: u32, data: i32) -> io::Result<()> {
    // SAFETY: the three requests made here take no pointers.
    match unsafe { libc::ptrace(kind as _, thread, 0_usize, data as usize) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Returns the signal to hand back to the thread, or 0, once it has stopped.
fn wait_for_stop(thread: u32, deadline: Instant) -> Option<i32> {
    loop {
        let mut status = 0;
        // SAFETY: the kernel writes one int to `status`.
        match unsafe {
            libc::waitpid(
                thread.cast_signed(),
                &mut status,
                libc::WNOHANG | libc::__WALL,
            )
        } {
            0 if Instant::now() < deadline => std::thread::sleep(POLL),
            1.. if libc::WIFSTOPPED(status) => {
                let is_our_stop = status >> 16 == libc::PTRACE_EVENT_STOP;
                return Some(if is_our_stop {
                    0
                } else {
                    libc::WSTOPSIG(status)
                });
            }
            _ => return None,
        }
    }
}
