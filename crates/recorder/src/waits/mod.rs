//! `record -e wall`: each thread's time on the CPU, and its waits by stack and reason.
//!
//! A thread of ours ([`sampler`]) learns how long each wait is, from the kernel's [`switches`] or
//! else by [`polling`], and reads the [`stacks`] of those that it finds under way. No thread of the
//! program is stopped or woken for that.

mod account;
mod pace;
mod polling;
mod reason;
mod sampler;
mod sockets;
mod stacks;
mod switches;
mod throttling;
mod titles;

use crate::family::Family;
use crate::model::{Model, Place};
use crate::modules::{ModuleFile, ModuleId};
use crate::processes::{ImageStart, SeenBy};
use crate::resolver::StackResolver;
use crate::source::Source;
use crate::stacks::Frame;
use account::Times;
use polling::Polling;
use ptally_base::Diagnostic;
use ptally_os::linux::waits::{Blocked, Counters};
use ptally_os::linux::{perf, tasks};
use ptally_process::{Pid, Tid};
use ptally_store::{CallsiteId, Metric, Upid, Utid, Value, WaitReason, key};
use rustc_hash::FxHashMap;
use sampler::{Engine, Sampler};
use switches::Switches;
use titles::Titles;

/// A pool's threads are counted one by one, up to this many.
const THREADS_TOLD_APART: usize = 4096;

/// What the sampler tells. Modules and stacks have its own ids, and come before their use.
enum Report {
    Module(ModuleFile),
    /// Root first.
    Stack(CallsiteId, Vec<Frame>),
    Started(ImageStart, String),
    Ended(Pid, u64),
    Note(Option<Pid>, String),
    /// Of a thread with this name, since its last.
    Times(Pid, Tid, String, Times),
}

/// The source of waits.
pub struct Waits {
    sampler: Sampler,
    /// The recording's ids for the sampler's.
    modules: Vec<ModuleId>,
    stacks: FxHashMap<CallsiteId, CallsiteId>,
    upids: FxHashMap<Pid, Upid>,
    /// The last CPU sample of each thread.
    ran_at: FxHashMap<Utid, CallsiteId>,
    titles: Titles,
    inferred: u64,
}

impl Waits {
    /// Follows `pid` and its descendants. It is `running` already or else held before its exec.
    /// `expects_stops` says that another source may use ptrace on them.
    pub fn start(
        pid: Pid,
        running: bool,
        expects_stops: bool,
        model: &mut Model,
    ) -> Result<Self, Diagnostic> {
        if running {
            Blocked::of(pid.main_thread()).map_err(|error| tasks::why_untraceable(pid, &error))?;
            if let Some(upid) = model.processes.latest(pid) {
                model.processes.mark_seen(upid, SeenBy::Waits);
            }
        }
        let switches = match running {
            true => Switches::attach(pid),
            false => Switches::at_exec(pid).map(|engine| (engine, Family::default())),
        };
        let (name, engine, family): (_, Box<dyn Engine>, _) = match switches {
            Ok((engine, family)) => ("switches", Box::new(engine), family),
            Err(error) => {
                let why = perf::why_unavailable(&error).context("perf events are not available");
                if Counters::of(pid.main_thread()).is_none() {
                    return Err(why.context("this kernel has no /proc/PID/schedstat"));
                }
                let text = format!(
                    "waits were sampled, and short processes missed, as {}",
                    why.one_line()
                );
                model.note(ptally_os::now(), None, text);
                let (engine, family) = match running {
                    true => Polling::attach(pid).map_err(|error| Diagnostic::from(&error))?,
                    false => (Polling::at_exec(pid), Family::default()),
                };
                ("procfs", Box::new(engine), family)
            }
        };
        family.introduce("waits", model);
        let name = Value::Text(name.to_owned());
        model.batch.metadata.push((key::WAIT_ENGINE, name));
        Ok(Self {
            sampler: Sampler::start(pid, engine, expects_stops)
                .map_err(|error| Diagnostic::from(&error))?,
            modules: Vec::new(),
            stacks: FxHashMap::default(),
            upids: FxHashMap::default(),
            ran_at: FxHashMap::default(),
            titles: Titles::default(),
            inferred: 0,
        })
    }

    fn upid(&self, pid: Pid, model: &Model) -> Option<Upid> {
        (self.upids.get(&pid).copied()).or_else(|| model.processes.latest(pid))
    }

    fn take_in(&mut self, report: Report, model: &mut Model) -> Option<()> {
        match report {
            Report::Module(file) => self.modules.push(model.modules.adopt(file)),
            Report::Stack(id, frames) => {
                let adopted = frames.into_iter().map(|frame| match frame {
                    Frame::Native { module, address } => {
                        let module = self.modules[module.0 as usize];
                        Frame::Native { module, address }
                    }
                    other => other,
                });
                let mut resolver = StackResolver {
                    modules: &model.modules,
                    name_generated: |_| None,
                };
                let frames = resolver.stack(adopted);
                self.stacks.insert(id, model.stacks.intern(frames));
            }
            Report::Started(start, name) => {
                let upid = model.processes.begin_named(start, &name);
                self.upids.insert(start.pid, upid);
                self.titles.forget(start.pid);
            }
            Report::Ended(pid, ts) => {
                let upid = self.upid(pid, model)?;
                self.upids.remove(&pid);
                self.titles.forget(pid);
                model.processes.end(upid, ts);
            }
            Report::Note(pid, text) => {
                let upid = pid.and_then(|pid| self.upid(pid, model));
                model.note(ptally_os::now(), upid, text);
            }
            Report::Times(pid, tid, name, times) => {
                let (upid, now) = (self.upid(pid, model)?, ptally_os::now());
                let utid =
                    (model.processes).thread_among(THREADS_TOLD_APART, upid, tid, &name, now);
                self.count(upid, utid, &times, model);
                if tid == pid.main_thread() {
                    self.titles.update(upid, &name, &times, model);
                }
            }
        }
        Some(())
    }

    fn count(&mut self, upid: Upid, utid: Utid, times: &Times, model: &mut Model) {
        let mut count = |caller, leaf: &str, metric, nanos: u64| {
            let leaf = model.stacks.frame(Frame::Kernel(leaf.into()));
            let callsite = model.stacks.callsite(caller, leaf);
            let place = Place {
                upid,
                utid,
                callsite,
            };
            model.count(place, metric, nanos.cast_signed());
        };
        if times.running > 0 {
            count(None, "[running]", Metric::Running, times.running);
        }
        for &(cause, nanos) in &times.waits {
            let stack = match (cause.stack, cause.reason) {
                (Some(stack), _) => self.stacks.get(&stack),
                // A thread that is preempted shows no stack, but that happens wherever it runs.
                (None, WaitReason::Cpu | WaitReason::Throttled) => self.ran_at.get(&utid),
                (None, _) => None,
            };
            count(stack.copied(), cause.reason.frame(), Metric::Wait, nanos);
        }
        self.inferred += times.inferred;
    }
}

impl Source for Waits {
    fn poll(&mut self, model: &mut Model) {
        while let Some(reports) = self.sampler.take() {
            self.before_snapshot(model);
            for report in reports {
                self.take_in(report, model);
            }
        }
    }

    fn can_wait(&self) -> bool {
        true
    }

    fn before_snapshot(&mut self, model: &mut Model) {
        const LATEST: usize = 256;
        let samples = &model.batch.perf_samples;
        let latest = &samples[samples.len().saturating_sub(LATEST)..];
        (self.ran_at).extend(latest.iter().map(|sample| (sample.utid, sample.callsite)));
    }

    fn wind_down(&mut self, _: &mut Model, _: bool) {
        self.sampler.stop();
    }

    fn finish(&mut self, model: &mut Model) {
        self.poll(model);
        let inferred = Value::Number(self.inferred);
        model.batch.metadata.push((key::WAIT_INFERRED, inferred));
    }
}
