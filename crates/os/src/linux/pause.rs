//! Holds a process still with ptrace. Unlike SIGSTOP, the stop ends by itself if we die.

use super::procfs::{status_field, text};
use super::ptrace::{Follow, Resume, Stop, Tracee, wait_for};
use super::{LiveProcess, tasks};
use crate::OpenError;
use ptally_base::Diagnostic;
use ptally_process::{Address, Pid, Thread, Tid};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// A thread that sleeps uninterruptibly may never stop. It is not changing memory either.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(100);

/// Runs `work` while every thread of `pid` is stopped. A process that is gone needs no stopping.
///
/// The process can notice: a call such as `epoll_wait` may return `EINTR`.
pub fn while_paused<T: Send>(pid: Pid, work: impl FnOnce() -> T + Send) -> Result<T, Diagnostic> {
    while_stopped(pid, |_| work())
}

/// The same for `work` on a snapshot of the stopped process, whose threads have their registers.
pub fn with_paused<T: Send>(
    pid: Pid,
    work: impl FnOnce(Result<LiveProcess, OpenError>) -> T + Send,
) -> Result<T, Diagnostic> {
    while_stopped(pid, |stopped| {
        work(super::open(pid).map(|mut process| {
            stopped.add_registers(process.threads_mut());
            process
        }))
    })
}

fn while_stopped<T: Send>(
    pid: Pid,
    work: impl FnOnce(&Stopped) -> T + Send,
) -> Result<T, Diagnostic> {
    // The tracer is a thread of its own, whose end also frees any thread that stopped too late.
    let tracer = || {
        let mut stopped = Stopped::default();
        stopped.stop_all(pid)?;
        Ok(work(&stopped))
    };
    let outcome = std::thread::scope(|scope| scope.spawn(tracer).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Stopped threads, each with the signal that it was about to take. They go on when dropped.
#[derive(Default)]
struct Stopped(Vec<(Tracee, i32)>);

impl Stopped {
    /// A snapshot has the ids of the process's own namespace, so threads are told by their stacks.
    fn add_registers(&self, threads: &mut [Thread]) {
        let read = |&(tracee, _): &(Tracee, i32)| {
            let registers = tracee.registers().ok()?;
            Some((Address(registers.sp()), (tracee, registers)))
        };
        let by_stack: BTreeMap<_, _> = self.0.iter().filter_map(read).collect();
        for thread in threads {
            if let Some((tracee, general)) = thread.stack_pointer.and_then(|at| by_stack.get(&at)) {
                // Across a system call, what the vector registers hold is stale.
                if thread.registers.is_empty() {
                    thread.registers = tracee.vector_words().unwrap_or_default();
                }
                thread.registers.extend(general.0);
                thread.has_all_registers = true;
            }
        }
    }

    fn stop_all(&mut self, pid: Pid) -> Result<(), Diagnostic> {
        let deadline = Instant::now() + LONGEST_WAIT;
        let mut known = BTreeSet::new();
        // A thread that still runs may start another.
        while Instant::now() < deadline {
            let mut fresh = tasks::threads(pid);
            fresh.retain(|&thread| known.insert(thread));
            if fresh.is_empty() {
                break;
            }
            let mut seized = Vec::new();
            let seizing = fresh.into_iter().try_for_each(|thread| {
                match Tracee::seize(thread, Follow::Thread) {
                    Ok(tracee) => seized.extend(tracee.interrupt().map(|()| tracee)),
                    Err(_) if has_ended(thread) => {}
                    Err(error) => return Err(tasks::why_untraceable(thread.as_pid(), &error)),
                }
                Ok(())
            });
            self.0.extend(
                seized
                    .into_iter()
                    .filter_map(|tracee| Some((tracee, wait_for_stop(tracee, deadline)?))),
            );
            seizing.map_err(|cause| cause.context(format!("cannot pause pid {pid}")))?;
        }
        Ok(())
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        for &(tracee, signal) in &self.0 {
            // This fails only for a thread that was killed meanwhile.
            let _ = tracee.resume(Resume::Detached, signal);
        }
    }
}

fn has_ended(thread: Tid) -> bool {
    !text(format!("/proc/{thread}/status"))
        .is_ok_and(|status| status_field(&status, "VmRSS").is_some())
}

/// Returns the signal to hand back to the thread, or 0, once it has stopped.
fn wait_for_stop(tracee: Tracee, deadline: Instant) -> Option<i32> {
    loop {
        match wait_for(tracee, false).ok()? {
            None if Instant::now() < deadline => std::thread::sleep(POLL),
            None | Some(Stop::Ended(_)) => return None,
            Some(Stop::Signal(signal)) => return Some(signal),
            Some(Stop::Paused) => {
                tracee.restart_interrupted_wait(false);
                return Some(0);
            }
            Some(_) => return Some(0),
        }
    }
}
