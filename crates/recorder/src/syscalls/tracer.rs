//! Follows every thread of a process tree through its system calls.
//!
//! The tracer pairs each call's beginning with its end and keeps signals, job control and exit
//! statuses as they would be untraced. What to make of the calls is up to an [`Observer`].

use super::call::{Call, Outcome};
use crate::family::Family;
use ptally_os::linux::ptrace::{self, CallStop, Follow, Resume, SignalInfo, Stop, Ticker, Tracee};
use ptally_os::linux::tasks;
use ptally_process::{Pid, Tid};
use rustc_hash::FxHashMap;
use std::io;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// The longest that [`Tracer::step`] waits.
pub const TICK: Duration = Duration::from_millis(50);

/// A traced thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Thread {
    /// Its process.
    pub pid: Pid,
    /// Its own id.
    pub tid: Tid,
}

impl Thread {
    /// The handle through which the thread is read while it is stopped.
    pub fn tracee(self) -> Tracee {
        Tracee(self.tid)
    }
}

/// What happens to a thread besides its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// It started a thread or a process, which has not run yet.
    Spawned {
        /// The new thread.
        child: Thread,
        /// The call that started it, if that was traced.
        by: Option<Call>,
    },
    /// It runs a new program, and is now its process's only thread.
    Executed,
    /// A signal is delivered to it.
    Signal(SignalInfo),
    /// This signal stopped its process.
    Stopped(i32),
    /// It is gone.
    Ended(ExitStatus),
}

/// Is told what traced threads do. A thread is stopped, or gone, while it is told of.
pub trait Observer {
    /// What the observer remembers of a call until it ends.
    type Pending;

    /// A call begins.
    fn entered(&mut self, thread: Thread, call: &Call) -> Self::Pending;

    /// A call has ended, or never will as far as we can see. Comes once for each `entered`.
    fn left(&mut self, thread: Thread, call: Finished<Self::Pending>);

    /// Something else happened.
    fn happened(&mut self, thread: Thread, event: Event);
}

/// A call at its end.
#[derive(Debug)]
pub struct Finished<P> {
    /// The call.
    pub call: Call,
    /// What [`Observer::entered`] returned for it.
    pub pending: P,
    /// How it ended.
    pub outcome: Outcome,
    /// The wall time from letting it run to seeing its end, which includes the cost of a stop.
    pub duration: Duration,
}

/// What a [`Tracer::step`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Threads reported, and run again.
    Busy,
    /// A tick or a signal ended the wait.
    Idle,
    /// No traced thread is left.
    Done,
}

struct OpenCall<P> {
    call: Call,
    pending: P,
    began: Instant,
}

impl<P> OpenCall<P> {
    fn finish(self, outcome: Outcome) -> Finished<P> {
        Finished {
            call: self.call,
            pending: self.pending,
            outcome,
            duration: self.began.elapsed(),
        }
    }
}

struct ThreadState<P> {
    pid: Pid,
    open: Option<OpenCall<P>>,
}

/// Traces threads on behalf of the thread that made it.
///
/// There is no detaching one by one, which would interrupt calls in progress. Instead the kernel
/// lets every tracee go, undisturbed, when that thread ends.
pub struct Tracer<O: Observer> {
    /// Is told of everything.
    pub observer: O,
    threads: FxHashMap<Tid, ThreadState<O::Pending>>,
    /// New threads that reported before their parents told of them, kept stopped meanwhile.
    unclaimed: FxHashMap<Tid, (Stop, Instant)>,
    follow: Follow,
    /// A launched child runs our own code up to its exec, and those calls are not the program's.
    before_exec: bool,
    _ticker: Ticker,
}

impl<O: Observer> Tracer<O> {
    /// Traces our own child `pid`, which is held before its exec, from that exec on.
    pub fn launch(pid: Pid, follow: Follow, observer: O) -> io::Result<Self> {
        let mut tracer = Self::new(follow, true, observer)?;
        tracer.seize(pid, pid.main_thread())?;
        Ok(tracer)
    }

    /// Traces every thread of the running process `pid`.
    pub fn attach(pid: Pid, observer: O) -> io::Result<Self> {
        let mut tracer = Self::new(Follow::Descendants, false, observer)?;
        tracer.add(pid)?;
        Ok(tracer)
    }

    /// Traces the descendants that `root` had before it was attached to.
    pub(crate) fn add_family(&mut self, root: Pid) -> io::Result<Family> {
        Family::of(root, |child| {
            match tasks::is_our_tracee(child.main_thread()) {
                // It was forked just now, and its parent will tell of it.
                true => Ok(false),
                false => self.add(child).map(|()| true),
            }
        })
    }

    fn add(&mut self, pid: Pid) -> io::Result<()> {
        let (mut refusal, others) = (
            io::Error::from_raw_os_error(libc::ESRCH),
            self.threads.len(),
        );
        // Threads started by a seized one are traced already, so this soon finds no new ones.
        loop {
            let known = self.threads.len();
            for tid in tasks::threads(pid) {
                if !self.threads.contains_key(&tid)
                    && let Err(error) = self.seize(pid, tid)
                {
                    refusal = error;
                }
            }
            match self.threads.len() {
                now if now == others => return Err(refusal),
                now if now == known => return Ok(()),
                _ => {}
            }
        }
    }

    fn new(follow: Follow, before_exec: bool, observer: O) -> io::Result<Self> {
        ptrace::mute_stops();
        Ok(Self {
            observer,
            threads: FxHashMap::default(),
            unclaimed: FxHashMap::default(),
            follow,
            before_exec,
            _ticker: Ticker::start(TICK)?,
        })
    }

    fn seize(&mut self, pid: Pid, tid: Tid) -> io::Result<()> {
        Tracee::seize(tid, self.follow)?.interrupt()?;
        self.threads.insert(tid, ThreadState { pid, open: None });
        Ok(())
    }

    /// Waits up to a [`TICK`] for threads to stop, tells the observer, and lets them run on.
    pub fn step(&mut self) -> io::Result<Progress> {
        self.release_orphans()?;
        let first = match ptrace::wait_for_any(true) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(Progress::Idle),
            Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(Progress::Done),
            first => first?,
        };
        // The kernel always offers the same thread first: take every stop, or the rest starve.
        let mut others = Vec::new();
        while self.threads.len() > 1
            && let Ok(Some(report)) = ptrace::wait_for_any(false)
        {
            others.push(report);
        }
        for (tracee, stop) in first.into_iter().chain(others) {
            self.handle(tracee, stop)?;
        }
        Ok(Progress::Busy)
    }

    /// Shows each call in progress to `visit`, with how long it has taken so far.
    pub fn each_open_call(
        &mut self,
        mut visit: impl FnMut(&mut O, Thread, &Call, &mut O::Pending, Duration),
    ) {
        for (&tid, state) in &mut self.threads {
            if let Some(open) = &mut state.open {
                let thread = Thread {
                    pid: state.pid,
                    tid,
                };
                let taken = open.began.elapsed();
                visit(
                    &mut self.observer,
                    thread,
                    &open.call,
                    &mut open.pending,
                    taken,
                );
            }
        }
    }

    /// Ends the calls in progress as [`Outcome::Detached`]. The calling thread should end next.
    pub fn finish(mut self) -> O {
        let outside_calls = self
            .threads
            .iter()
            .filter(|(_, state)| state.open.is_none());
        ptrace::stop_between_calls(outside_calls.map(|(&tid, _)| Tracee(tid)).collect());
        for (tid, ThreadState { pid, open }) in self.threads.drain() {
            if let Some(open) = open {
                self.observer
                    .left(Thread { pid, tid }, open.finish(Outcome::Detached));
            }
        }
        self.observer
    }

    fn handle(&mut self, tracee: Tracee, stop: Stop) -> io::Result<()> {
        let Some(state) = self.threads.get(&tracee.0) else {
            if stop == Stop::Executed {
                // The process's first thread had ended before we attached.
                return self.adopt(tracee.0.as_pid(), tracee, Some(stop));
            }
            self.unclaimed.insert(tracee.0, (stop, Instant::now()));
            return Ok(());
        };
        let thread = Thread {
            pid: state.pid,
            tid: tracee.0,
        };
        match self.react(thread, stop) {
            // It was killed while stopped, and will report that next.
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            result => result,
        }
    }

    fn react(&mut self, thread: Thread, stop: Stop) -> io::Result<()> {
        let tracee = thread.tracee();
        let mut deliver = 0;
        match stop {
            Stop::Call | Stop::Selected => self.on_call(thread)?,
            Stop::Spawned => self.on_spawn(thread)?,
            Stop::Executed => self.on_exec(thread)?,
            Stop::Paused => tracee.restart_interrupted_wait(false),
            Stop::Signal(signal) => {
                // A traced thread is woken even by signals that it ignores.
                tracee.restart_interrupted_wait(false);
                self.observer
                    .happened(thread, Event::Signal(tracee.signal()?));
                deliver = signal;
            }
            Stop::JobControl(signal) => {
                self.observer.happened(thread, Event::Stopped(signal));
                return tracee.resume(Resume::Listening, 0);
            }
            Stop::Ended(status) => {
                self.close_call(thread, Outcome::NeverReturned);
                self.threads.remove(&thread.tid);
                self.observer.happened(thread, Event::Ended(status));
                return Ok(());
            }
        }
        let in_call = || {
            self.threads
                .get(&thread.tid)
                .is_some_and(|state| state.open.is_some())
        };
        if self.follow == Follow::Filtered && !in_call() {
            tracee.resume(Resume::Freely, deliver)
        } else {
            tracee.resume(Resume::ToCall, deliver)
        }
    }

    fn on_call(&mut self, thread: Thread) -> io::Result<()> {
        match thread.tracee().call()? {
            CallStop::Entry {
                number,
                args,
                compat,
            } => {
                let call = Call::new(number, args, compat);
                self.before_exec &= call.known_name() != Some("execve");
                if !self.before_exec {
                    self.close_call(thread, Outcome::NeverReturned);
                    let pending = self.observer.entered(thread, &call);
                    let began = Instant::now();
                    let open = Some(OpenCall {
                        call,
                        pending,
                        began,
                    });
                    self.threads.insert(
                        thread.tid,
                        ThreadState {
                            pid: thread.pid,
                            open,
                        },
                    );
                }
            }
            CallStop::Exit { value, failed } => {
                self.close_call(thread, Outcome::new(value, failed))
            }
        }
        Ok(())
    }

    fn close_call(&mut self, thread: Thread, outcome: Outcome) {
        if let Some(open) = self
            .threads
            .get_mut(&thread.tid)
            .and_then(|state| state.open.take())
        {
            self.observer.left(thread, open.finish(outcome));
        }
    }

    fn on_spawn(&mut self, parent: Thread) -> io::Result<()> {
        let tid = parent.tracee().other_thread()?;
        let is_thread = Tracee(tid).belongs_to(parent.pid);
        let pid = if is_thread { parent.pid } else { tid.as_pid() };
        let open = self
            .threads
            .get(&parent.tid)
            .and_then(|state| state.open.as_ref());
        let (child, by) = (Thread { pid, tid }, open.map(|open| open.call));
        self.observer.happened(parent, Event::Spawned { child, by });
        let early_stop = self.unclaimed.remove(&tid).map(|(stop, _)| stop);
        self.adopt(pid, Tracee(tid), early_stop)
    }

    fn adopt(&mut self, pid: Pid, tracee: Tracee, stop: Option<Stop>) -> io::Result<()> {
        self.threads
            .entry(tracee.0)
            .or_insert(ThreadState { pid, open: None });
        stop.map_or(Ok(()), |stop| self.handle(tracee, stop))
    }

    /// Whichever thread calls exec takes over the process's id, and the first thread vanishes.
    fn on_exec(&mut self, thread: Thread) -> io::Result<()> {
        let former = thread.tracee().other_thread()?;
        if former != thread.tid {
            self.close_call(thread, Outcome::NeverReturned);
            if let Some(state) = self.threads.remove(&former) {
                self.threads.insert(thread.tid, state);
            }
        }
        self.observer.happened(thread, Event::Executed);
        Ok(())
    }

    /// A parent that is killed inside fork never tells of its child, which must not wait for ever.
    fn release_orphans(&mut self) -> io::Result<()> {
        let overdue = |_: &Tid, (_, since): &mut (Stop, Instant)| since.elapsed() > 10 * TICK;
        for (tid, (stop, _)) in self.unclaimed.extract_if(overdue).collect::<Vec<_>>() {
            let pid = tasks::process_of(tid).unwrap_or(tid.as_pid());
            self.adopt(pid, Tracee(tid), Some(stop))?;
        }
        Ok(())
    }
}
