//! `record -e syscalls`: counts, time and errors for each stack.

use super::Reaper;
use super::reports::Report;
use super::tracepoints::{Doubts, Tracepoints};
use super::tracers::Tracers;
use crate::model::{Model, Place};
use crate::modules::ModuleId;
use crate::resolver::StackResolver;
use crate::source::Source;
use crate::stacks::Frame;
use ptally_base::Diagnostic;
use ptally_base::units::count;
use ptally_os::linux::tasks;
use ptally_process::{Pid, Tid};
use ptally_store::{CallsiteId, Metric, Upid, Value, key};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

/// The source of system calls.
pub struct Syscalls {
    reports: Receiver<(usize, Report)>,
    tracers: Arc<Tracers>,
    tracepoints: Option<Tracepoints>,
    /// What the recording has yet to be told that the calls are seen with.
    engine: Option<&'static str>,
    /// By feed.
    ids: FxHashMap<usize, Ids>,
    /// By pid.
    upids: FxHashMap<Pid, Upid>,
    /// By tid.
    names: FxHashMap<Tid, String>,
}

/// The recording's ids for those of a feed.
#[derive(Default)]
struct Ids {
    modules: Vec<ModuleId>,
    /// A stack has none if the agent made its call.
    stacks: FxHashMap<CallsiteId, Option<CallsiteId>>,
}

impl Syscalls {
    /// Follows `pid`, which is `running` already or else held before its exec, and its descendants.
    /// That is done with the kernel's tracepoints where they are allowed and suit it, unless
    /// `only_ptrace` is set.
    pub fn start(
        pid: Pid,
        running: bool,
        only_ptrace: bool,
        reaper: Reaper,
        model: &mut Model,
    ) -> Result<Self, Diagnostic> {
        reaper.expect(pid);
        let (sender, reports) = mpsc::channel();
        let tracers = Tracers::new(sender, reaper);
        let tracepoints = match only_ptrace {
            true => None,
            false => Tracepoints::start(pid, running, &tracers).ok(),
        };
        let why =
            |error| tasks::why_untraceable(pid, &error).context(format!("cannot trace pid {pid}"));
        let (tracepoints, family) = match tracepoints {
            Some((tracepoints, family)) => (Some(tracepoints), family),
            None => (None, tracers.trace(pid, running).map_err(why)?),
        };
        family.introduce("system calls", model);
        Ok(Self {
            reports,
            tracers,
            engine: Some(if tracepoints.is_some() {
                "tracepoints"
            } else {
                "ptrace"
            }),
            tracepoints,
            ids: FxHashMap::default(),
            upids: FxHashMap::default(),
            names: FxHashMap::default(),
        })
    }

    /// Whether tracepoints would be used, or else why not.
    pub fn try_tracepoints() -> Result<(), Diagnostic> {
        Tracepoints::try_out()
    }

    fn stop_tracepoints(&mut self, model: &mut Model) {
        if let Some(tracepoints) = self.tracepoints.take() {
            declare(tracepoints.stop(), model);
        }
    }

    fn take_in(&mut self, feed: usize, report: Report, model: &mut Model) -> Option<()> {
        let ids = self.ids.entry(feed).or_default();
        match report {
            Report::Module(file) => ids.modules.push(model.modules.adopt(file)),
            Report::Stack(id, mut frames) => {
                for frame in &mut frames {
                    if let Frame::Native { module, .. } = frame {
                        *module = ids.modules[module.0 as usize];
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
                ids.stacks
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
            Report::Calls(thread, stack, name, tally) => {
                let caller = (*ids.stacks.get(&stack)?)?;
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
                model.count(place, Metric::Syscalls, tally.calls as i64);
                model.count(place, Metric::SyscallTime, tally.nanos as i64);
                model.count(place, Metric::SyscallErrors, tally.errors as i64);
            }
            Report::TakenOver => self.engine = Some("tracepoints and ptrace"),
            Report::Closed => _ = self.ids.remove(&feed),
        }
        Some(())
    }
}

/// Records what the tracepoints could not be sure of.
fn declare(doubts: Doubts, model: &mut Model) {
    const REMEDY: &str = "--syscall-engine ptrace holds each call until its stack is read";
    let Doubts {
        calls,
        completed,
        cut,
        lost,
    } = doubts;
    model.batch.metadata.extend([
        (key::SYSCALLS_COMPLETED, Value::Number(completed)),
        (key::SYSCALLS_CUT, Value::Number(cut)),
        (key::SYSCALLS_LOST, Value::Number(lost)),
    ]);
    let mut note = |text| model.note(ptally_os::now(), None, text);
    if lost > 0 {
        let lost = count(lost);
        note(format!(
            "{lost} records of system calls were lost, since ptally fell behind; {REMEDY}"
        ));
    }
    for (some, what) in [
        (
            completed,
            "have their outer frames from another call with the same inner ones",
        ),
        (cut, "lack their outer frames"),
    ] {
        if some > calls / 100 {
            let (some, calls) = (count(some), count(calls));
            note(format!("{some} of {calls} system calls {what}; {REMEDY}"));
        }
    }
}

impl Source for Syscalls {
    fn poll(&mut self, model: &mut Model) {
        if self.tracepoints.as_ref().is_some_and(Tracepoints::is_idle) {
            self.stop_tracepoints(model);
        }
        while let Ok((feed, report)) = self.reports.try_recv() {
            self.take_in(feed, report, model);
        }
        let engine = self.engine.take().map(|name| Value::Text(name.to_owned()));
        (model.batch.metadata).extend(engine.map(|name| (key::SYSCALL_ENGINE, name)));
    }

    fn finish(&mut self, model: &mut Model) {
        self.stop_tracepoints(model);
        self.tracers.stop();
        self.poll(model);
    }
}
