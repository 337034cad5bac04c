//! Follows system calls through the kernel's tracepoints, which stop no thread.
//!
//! Nothing may be lost, yet the kernel drops what a full buffer has no room for. So each CPU has
//! readers of real-time priority, and the program cannot run there while one is at work.

mod follower;
mod pace;
mod readers;
mod thread;
mod walks;

use super::tracers::Tracers;
use crate::family::{Family, for_every_thread};
use follower::Follower;
use ptally_base::Diagnostic;
use ptally_os::linux::perf::calls::{CallBuffer, CallEvents, run_ahead_on};
use ptally_os::linux::seccomp::{self, Call};
use ptally_os::linux::{perf, tasks};
use ptally_process::Pid;
use readers::Readers;
use std::io;
use std::sync::Arc;

/// How many calls were seen, and how many of them less than whole.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Doubts {
    pub calls: u64,
    /// Those whose outer frames are from another call with the same inner ones.
    pub completed: u64,
    /// Those whose outer frames, or all of them, were not copied.
    pub cut: u64,
    /// The records for which there was no room. A call has two or more.
    pub lost: u64,
}

/// The tracepoints of one process tree, and the threads that read them.
pub(super) struct Tracepoints(Readers);

impl Tracepoints {
    /// Follows `pid`, which is `running` already or else held before its exec, and its descendants.
    /// Processes that need ptrace go to `tracers`.
    pub fn start(pid: Pid, running: bool, tracers: &Arc<Tracers>) -> io::Result<(Self, Family)> {
        check_ptrace()?;
        let (mut events, buffers) = open_for_every_thread(pid)?;
        let mut follower = Follower::new(Arc::clone(tracers));
        if running && follower.has_runtime(pid) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let family = Family::of(pid, |child| {
            events.check_room_for(tasks::threads(child).len())?;
            Ok(!for_every_thread(child, |tid| events.add(tid))?.is_empty())
        })?;
        let readers = Readers::start(events, buffers, follower, |follower| match running {
            true => follower.join([pid].into_iter().chain(family.members())),
            false => follower.begin_before_exec(pid),
        })?;
        Ok((Self(readers), family))
    }

    /// Tries all that [`Self::start`] needs, and turns nothing on.
    pub fn try_out() -> Result<(), Diagnostic> {
        let trial = || {
            check_ptrace()?;
            let (events, _) = CallEvents::open(Pid::own().main_thread())?;
            let cpu = events.cpus().first().copied().unwrap_or_default();
            match std::thread::Builder::new()
                .spawn(move || run_ahead_on(cpu))?
                .join()
            {
                Ok(true) => Ok(()),
                _ => Err(no_priority()),
            }
        };
        trial().map_err(|error: io::Error| perf::why_unavailable(&error))
    }

    /// Whether no thread is left that ptrace does not follow.
    pub fn is_idle(&self) -> bool {
        self.0.is_idle()
    }

    /// Reports the rest.
    pub fn stop(self) -> Doubts {
        self.0.stop()
    }
}

/// Any process may turn out to need ptrace.
fn check_ptrace() -> io::Result<()> {
    seccomp::check(Call::Ptrace).and(seccomp::check(Call::TimerCreate))
}

fn no_priority() -> io::Error {
    let why = Diagnostic::new("ptally may not take a real-time priority, and would lose calls");
    io::Error::other(why.help("give it CAP_SYS_NICE, and a cgroup with real-time runtime"))
}

fn open_for_every_thread(pid: Pid) -> io::Result<(CallEvents, Vec<CallBuffer>)> {
    let mut opened = None::<(CallEvents, _)>;
    for_every_thread(pid, |tid| match &mut opened {
        Some((events, _)) => events.add(tid),
        None => CallEvents::open(tid).map(|first| opened = Some(first)),
    })?;
    opened.ok_or(io::Error::from_raw_os_error(libc::ESRCH))
}
