//! The threads that follow process trees with ptrace for a recording.
//!
//! Each tree has a thread of its own, since every call of the program waits for it, and since the
//! end of that thread is what lets the program go.

use super::reports::{Feed, Report, Tally};
use super::{
    Call, CallStacks, Event, Finished, Observer, Outcome, Progress, Reaper, Thread, Tracer,
};
use crate::family::Family;
use crate::processes::Origin;
use ptally_os::linux::perf::calls::{record_time, run_as_usual};
use ptally_os::linux::ptrace::Follow;
use ptally_os::linux::tasks;
use ptally_process::{Pid, Tid};
use ptally_store::CallsiteId;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How a process passes from the tracepoints to ptrace.
pub(super) struct Takeover {
    /// Is told from when each thread's calls are the tracer's, before the first of them runs.
    pub taken: Sender<(Tid, u64)>,
    /// Whether it has made an exec that no one has reported.
    pub is_new_image: bool,
}

/// Starts tracing threads, and stops them all.
pub(super) struct Tracers {
    reports: Sender<(usize, Report)>,
    reaper: Reaper,
    stop: AtomicBool,
    has_failed: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Tracers {
    pub fn new(reports: Sender<(usize, Report)>, reaper: Reaper) -> Arc<Self> {
        Arc::new(Self {
            reports,
            reaper,
            stop: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            threads: Mutex::default(),
        })
    }

    pub fn feed(&self) -> Feed {
        Feed::new(self.reports.clone())
    }

    /// Traces `pid`, which is `running` already or else held before its exec, and its descendants.
    pub fn trace(self: &Arc<Self>, pid: Pid, running: bool) -> io::Result<Family> {
        let (seized, outcome) = mpsc::channel();
        self.spawn(pid, running, None, move |result| _ = seized.send(result))?;
        (outcome.recv()).unwrap_or_else(|_| Err(io::Error::other("the tracing thread panicked")))
    }

    /// Traces `pid` without waiting. The new thread has the caller's priority until it has seized
    /// the process, which therefore hardly runs in between.
    pub fn take_over(self: &Arc<Self>, pid: Pid, takeover: Takeover) {
        let own = Arc::clone(self);
        let seized = move |result: io::Result<Family>| {
            run_as_usual();
            match result {
                Ok(_) => own.feed().send(Report::TakenOver),
                Err(error) => own.complain(pid, &error),
            }
        };
        if let Err(error) = self.spawn(pid, true, Some(takeover), seized) {
            self.complain(pid, &error);
        }
    }

    fn complain(&self, pid: Pid, error: &io::Error) {
        let is_alive = tasks::code_mappings(pid.main_thread()).is_ok_and(|all| !all.is_empty());
        if !is_alive {
            let tid = pid.main_thread();
            self.feed()
                .send(Report::Ended(Thread { pid, tid }, ptally_os::now()));
        } else if !self.has_failed.swap(true, Relaxed) {
            let why = tasks::why_untraceable(pid, error).one_line();
            self.feed().send(Report::Note(format!(
                "system calls or their source frames are missing, as pid {pid} needs ptrace: {why}"
            )));
        }
    }

    fn spawn(
        self: &Arc<Self>,
        pid: Pid,
        running: bool,
        takeover: Option<Takeover>,
        seized: impl FnOnce(io::Result<Family>) + Send + 'static,
    ) -> io::Result<()> {
        let (own, turn) = (Arc::clone(self), self.reaper.give_way_for(pid));
        // The tracepoints follow the older children of a process that is taken over.
        let with_family = running && takeover.is_none();
        let trace = move || {
            let reporter = Reporter {
                stacks: CallStacks::default(),
                feed: own.feed(),
                named: FxHashSet::default(),
                execs: FxHashMap::default(),
                root: pid,
                started: running,
                takeover,
                reaper: own.reaper.clone(),
            };
            let tracer = match running {
                true => Tracer::attach(pid, reporter),
                false => Tracer::launch(pid, Follow::Descendants, reporter),
            };
            let add_family = |mut tracer: Tracer<Reporter>| match with_family {
                true => Ok((tracer.add_family(pid)?, tracer)),
                false => Ok((Family::default(), tracer)),
            };
            match tracer.and_then(add_family) {
                Ok((family, tracer)) => {
                    seized(Ok(family));
                    own.run(tracer);
                }
                Err(error) => seized(Err(error)),
            }
            drop(turn);
        };
        let builder = std::thread::Builder::new().name("ptally-trace".to_owned());
        let mut threads = self.threads.lock().unwrap_or_else(PoisonError::into_inner);
        threads.retain(|thread| !thread.is_finished());
        threads.push(builder.spawn(trace)?);
        Ok(())
    }

    fn run(&self, mut tracer: Tracer<Reporter>) {
        while !self.stop.load(Relaxed) {
            match tracer.step() {
                Ok(Progress::Done) => break,
                Ok(_) => {}
                Err(error) => {
                    let text = format!("tracing system calls ended early: {error}");
                    return tracer.observer.feed.send(Report::Note(text));
                }
            }
        }
        tracer.finish();
    }

    /// Lets every process go.
    pub fn stop(&self) {
        self.stop.store(true, Relaxed);
        let mut threads = self.threads.lock().unwrap_or_else(PoisonError::into_inner);
        if threads.drain(..).filter_map(|one| one.join().err()).count() > 0 {
            let text = "tracing system calls ended early: the tracing thread panicked";
            self.feed().send(Report::Note(text.to_owned()));
        }
    }
}

struct Reporter {
    stacks: CallStacks,
    feed: Feed,
    named: FxHashSet<Tid>,
    /// By pid, the last exec that began.
    execs: FxHashMap<Pid, (Thread, CallsiteId, Call, Instant)>,
    root: Pid,
    /// Whether the program's exec is over. That call's stack is ptally's own.
    started: bool,
    takeover: Option<Takeover>,
    reaper: Reaper,
}

impl Reporter {
    fn started(&self, pid: Pid, parent_pid: Pid, origin: Origin) {
        let name = tasks::name(pid.main_thread()).unwrap_or_default();
        (self.feed).started(pid, parent_pid, origin, ptally_os::now(), name);
    }

    fn count(
        &self,
        thread: Thread,
        stack: CallsiteId,
        call: &Call,
        outcome: Outcome,
        time: Duration,
    ) {
        let mut tally = Tally::default();
        tally.add(outcome, time.as_nanos() as u64);
        (self.feed).send(Report::Calls(thread, stack, call.name(), tally));
    }

    fn first_call(&mut self, thread: Thread) {
        if let Some(takeover) = &mut self.takeover {
            let _ = takeover.taken.send((thread.tid, record_time()));
            if std::mem::take(&mut takeover.is_new_image) {
                self.started(self.root, Pid::default(), Origin::Exec);
            }
        }
        let name = tasks::name(thread.tid).unwrap_or_default();
        self.feed.send(Report::Named(thread, name));
    }
}

impl Observer for Reporter {
    type Pending = Option<CallsiteId>;

    fn entered(&mut self, thread: Thread, call: &Call) -> Option<CallsiteId> {
        let leaf = self.started.then(|| self.stacks.take(thread));
        self.stacks.entered(thread, call);
        let leaf = leaf?;
        for note in std::mem::take(&mut self.stacks.notes) {
            self.feed.send(Report::Note(note));
        }
        (self.feed).introduce(leaf, &self.stacks.stacks, &self.stacks.modules);
        if self.named.insert(thread.tid) {
            self.first_call(thread);
        }
        if call.is_exec() {
            (self.execs).insert(thread.pid, (thread, leaf, *call, Instant::now()));
        }
        Some(leaf)
    }

    fn left(&mut self, thread: Thread, finished: Finished<Option<CallsiteId>>) {
        self.stacks.left(thread, &finished.call, finished.outcome);
        if finished.call.known_name() == Some("prctl") {
            self.named.remove(&thread.tid);
        }
        let is_counted = finished.call.is_exec() && matches!(finished.outcome, Outcome::Value(_));
        if let Some(stack) = finished.pending.filter(|_| !is_counted) {
            self.count(
                thread,
                stack,
                &finished.call,
                finished.outcome,
                finished.duration,
            );
        }
    }

    fn happened(&mut self, thread: Thread, event: Event) {
        self.stacks.happened(thread, event);
        match event {
            Event::Spawned { child, .. } if child.pid != thread.pid => {
                self.started(child.pid, thread.pid, Origin::Fork)
            }
            Event::Executed => {
                match self.execs.remove(&thread.pid) {
                    // The call ends in the new image, but belongs to the old one.
                    Some((caller, stack, call, began)) => {
                        self.count(caller, stack, &call, Outcome::Value(0), began.elapsed())
                    }
                    // The tracepoints saw it begin.
                    None if self.takeover.is_some() => return,
                    None => {}
                }
                self.started = true;
                self.named.remove(&thread.tid);
                self.started(thread.pid, Pid::default(), Origin::Exec);
            }
            Event::Ended(status) => {
                self.named.remove(&thread.tid);
                self.execs.remove(&thread.tid.as_pid());
                self.feed.send(Report::Ended(thread, ptally_os::now()));
                if thread.tid == self.root.main_thread() {
                    self.reaper.pass_on(self.root, status);
                }
            }
            _ => {}
        }
    }
}
