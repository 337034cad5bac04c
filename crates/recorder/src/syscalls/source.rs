//! `record -e syscalls`: counts, time and errors for each stack.
//!
//! Tracing has a thread of its own, since every call of the program waits for it, and since the
//! end of that thread is what lets the program go. It reports to the session through a channel.

use super::{
    Call, CallStacks, Event, Finished, Observer, Outcome, Progress, Reaper, Thread, Tracer,
};
use crate::model::{Model, Place};
use crate::modules::{ModuleFile, ModuleId};
use crate::processes::{ImageStart, Origin, SeenBy};
use crate::resolver::StackResolver;
use crate::source::Source;
use crate::stacks::Frame;
use ptally_os::linux::ptrace::Follow;
use ptally_os::linux::tasks;
use ptally_process::{Pid, Tid};
use ptally_store::{CallsiteId, Metric, Upid};
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

/// What the tracing thread tells. Modules and stacks have its own ids, and come before their use.
enum Report {
    Module(ModuleFile),
    /// Root first.
    Stack(CallsiteId, Vec<Frame>),
    Started(ImageStart, String),
    Named(Thread, String),
    Note(String),
    Call(Thread, CallsiteId, Cow<'static, str>, Outcome, Duration),
    Ended(Thread, u64),
}

struct Reporter {
    stacks: CallStacks,
    reports: Sender<Report>,
    modules_sent: usize,
    stacks_sent: FxHashSet<CallsiteId>,
    named: FxHashSet<Tid>,
    /// By pid, the last exec that began.
    execs: FxHashMap<Pid, (Thread, CallsiteId, Call)>,
    root: Pid,
    /// Whether the program's exec is over. That call's stack is ptally's own.
    started: bool,
    reaper: Reaper,
}

impl Reporter {
    fn send(&self, report: Report) {
        // The session stops listening only after it has stopped this thread.
        let _ = self.reports.send(report);
    }

    fn started(&self, pid: Pid, parent_pid: Pid, origin: Origin) {
        let start = ImageStart {
            pid,
            parent_pid,
            origin,
            seen_by: SeenBy::Tracer,
            ts: ptally_os::now(),
        };
        self.send(Report::Started(
            start,
            tasks::name(pid.main_thread()).unwrap_or_default(),
        ));
    }

    fn count(
        &self,
        thread: Thread,
        stack: CallsiteId,
        call: &Call,
        outcome: Outcome,
        time: Duration,
    ) {
        self.send(Report::Call(thread, stack, call.name(), outcome, time));
    }
}

fn is_exec(call: &Call) -> bool {
    matches!(call.known_name(), Some("execve" | "execveat"))
}

impl Observer for Reporter {
    type Pending = Option<CallsiteId>;

    fn entered(&mut self, thread: Thread, call: &Call) -> Option<CallsiteId> {
        let leaf = self.started.then(|| self.stacks.take(thread));
        self.stacks.entered(thread, call);
        let leaf = leaf?;
        for note in std::mem::take(&mut self.stacks.notes) {
            self.send(Report::Note(note));
        }
        if self.stacks_sent.insert(leaf) {
            let modules = self.stacks.modules.all();
            for module in &modules[std::mem::replace(&mut self.modules_sent, modules.len())..] {
                self.send(Report::Module(module.clone()));
            }
            let mut frames: Vec<_> = self.stacks.stacks.leaf_first(leaf).cloned().collect();
            frames.reverse();
            self.send(Report::Stack(leaf, frames));
        }
        if self.named.insert(thread.tid) {
            self.send(Report::Named(
                thread,
                tasks::name(thread.tid).unwrap_or_default(),
            ));
        }
        if is_exec(call) {
            self.execs.insert(thread.pid, (thread, leaf, *call));
        }
        Some(leaf)
    }

    fn left(&mut self, thread: Thread, finished: Finished<Option<CallsiteId>>) {
        self.stacks.left(thread, &finished.call, finished.outcome);
        if finished.call.known_name() == Some("prctl") {
            self.named.remove(&thread.tid);
        }
        let is_counted = is_exec(&finished.call) && matches!(finished.outcome, Outcome::Value(_));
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
                // The call ends in the new image, but belongs to the old one.
                if let Some((caller, stack, call)) = self.execs.remove(&thread.pid) {
                    self.count(caller, stack, &call, Outcome::Value(0), Duration::ZERO);
                }
                self.started = true;
                self.named.remove(&thread.tid);
                self.started(thread.pid, Pid::default(), Origin::Exec);
            }
            Event::Ended(status) => {
                self.named.remove(&thread.tid);
                self.execs.remove(&thread.tid.as_pid());
                self.send(Report::Ended(thread, ptally_os::now()));
                if thread.tid == self.root.main_thread() {
                    self.reaper
                        .change(|state| state.collected = Some((self.root, status)));
                }
            }
            _ => {}
        }
    }
}

/// The source of system calls.
pub struct Syscalls {
    reports: Receiver<Report>,
    stop: Arc<AtomicBool>,
    reaper: Reaper,
    thread: Option<JoinHandle<io::Result<()>>>,
    /// The recording's ids for the tracing thread's. A stack has none if the agent made its call.
    modules: Vec<ModuleId>,
    stacks: FxHashMap<CallsiteId, Option<CallsiteId>>,
    /// By pid.
    upids: FxHashMap<Pid, Upid>,
    /// By tid.
    names: FxHashMap<Tid, String>,
}

impl Syscalls {
    /// Traces `pid`, which is `running` already or else held before its exec.
    pub fn start(pid: Pid, running: bool, reaper: Reaper) -> io::Result<Self> {
        reaper.change(|state| state.tracing = true);
        let ((sender, reports), (seized, outcome)) = (mpsc::channel(), mpsc::channel());
        let stop = Arc::<AtomicBool>::default();
        let (stopping, shared) = (Arc::clone(&stop), reaper.clone());
        let trace = move || {
            let reporter = Reporter {
                stacks: CallStacks::default(),
                reports: sender,
                modules_sent: 0,
                stacks_sent: FxHashSet::default(),
                named: FxHashSet::default(),
                execs: FxHashMap::default(),
                root: pid,
                started: running,
                reaper: shared.clone(),
            };
            let mut tracer = match running {
                true => Tracer::attach(pid, reporter)?,
                false => Tracer::launch(pid, Follow::Descendants, reporter)?,
            };
            let _ = seized.send(());
            while !stopping.load(Relaxed) {
                if tracer.step()? == Progress::Done {
                    shared.change(|state| state.tracing = false);
                    break;
                }
            }
            tracer.finish();
            Ok(())
        };
        let mut source = Self {
            reports,
            stop,
            reaper,
            thread: Some(
                std::thread::Builder::new()
                    .name("ptally-trace".to_owned())
                    .spawn(trace)?,
            ),
            modules: Vec::new(),
            stacks: FxHashMap::default(),
            upids: FxHashMap::default(),
            names: FxHashMap::default(),
        };
        if outcome.recv().is_err() {
            source.join()?;
        }
        Ok(source)
    }

    fn join(&mut self) -> io::Result<()> {
        self.stop.store(true, Relaxed);
        let ended = self.thread.take().map_or(Ok(Ok(())), JoinHandle::join);
        self.reaper.change(|state| state.tracing = false);
        ended.unwrap_or_else(|_| Err(io::Error::other("the tracing thread panicked")))
    }

    fn take_in(&mut self, report: Report, model: &mut Model) -> Option<()> {
        match report {
            Report::Module(file) => self.modules.push(model.modules.adopt(file)),
            Report::Stack(id, mut frames) => {
                for frame in &mut frames {
                    if let Frame::Native { module, .. } = frame {
                        *module = self.modules[module.0 as usize];
                    }
                }
                let is_agents = frames
                    .last()
                    .is_some_and(|leaf| leaf.is_agents(&model.modules));
                let frames = StackResolver {
                    modules: &model.modules,
                    name_generated: |_| None,
                }
                .stack(frames);
                self.stacks
                    .insert(id, (!is_agents).then(|| model.stacks.intern(frames)));
            }
            Report::Started(start, name) => {
                _ = self
                    .upids
                    .insert(start.pid, model.processes.begin_named(start, &name))
            }
            Report::Named(thread, name) => _ = self.names.insert(thread.tid, name),
            Report::Note(text) => model.note(ptally_os::now(), None, text),
            Report::Ended(thread, ts) => {
                self.names.remove(&thread.tid);
                model
                    .processes
                    .end(self.upids.remove(&thread.tid.as_pid())?, ts);
            }
            Report::Call(thread, stack, name, outcome, time) => {
                let caller = (*self.stacks.get(&stack)?)?;
                let upid = self
                    .upids
                    .get(&thread.pid)
                    .copied()
                    .or(model.processes.latest(thread.pid))?;
                let thread_name = self.names.get(&thread.tid).map_or("", String::as_str);
                let call = model.stacks.frame(Frame::Kernel(name.into()));
                let place = Place {
                    upid,
                    utid: model
                        .processes
                        .thread(upid, thread.tid, thread_name, ptally_os::now()),
                    callsite: model.stacks.callsite(Some(caller), call),
                };
                model.count(place, Metric::Syscalls, 1);
                model.count(place, Metric::SyscallTime, time.as_nanos() as i64);
                model.count(
                    place,
                    Metric::SyscallErrors,
                    matches!(outcome, Outcome::Error(_)).into(),
                );
            }
        }
        Some(())
    }
}

impl Source for Syscalls {
    fn poll(&mut self, model: &mut Model) {
        if self.thread.as_ref().is_some_and(JoinHandle::is_finished) {
            return self.finish(model);
        }
        while let Ok(report) = self.reports.try_recv() {
            self.take_in(report, model);
        }
    }

    fn finish(&mut self, model: &mut Model) {
        if let Err(error) = self.join() {
            model.note(
                ptally_os::now(),
                None,
                format!("tracing system calls ended early: {error}"),
            );
        }
        self.poll(model);
    }
}
