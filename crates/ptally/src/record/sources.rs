//! Starts the sources that watch from outside, and picks the way to sample CPU time.

use super::plan::Plan;
use super::{CpuEngine, Event};
use anyhow::{Context, Result};
use ptally_base::Diagnostic;
use ptally_os::linux::perf::{self, Begin, Sampler};
use ptally_os::linux::seccomp::{self, Call};
use ptally_os::linux::tasks;
use ptally_process::Pid;
use ptally_recorder::Session;
use ptally_recorder::cpu::{Cpu, Faults};
use ptally_recorder::syscalls::{Reaper, Syscalls};
use ptally_recorder::waits::Waits;

use std::time::Duration;

const FAULTS_PER_SAMPLE: u32 = 16;
const USE_PTRACE: &str = "--cpu-engine ptrace samples by stopping each busy thread for a moment";

/// The process to record.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    /// It is running already.
    Running,
    /// It is about to exec a command that cannot have the agent, or does not need it.
    WithoutAgent,
    /// It is about to exec a command that loads the agent.
    WithAgent,
}

impl Plan<'_> {
    pub fn records(&self, event: Event) -> bool {
        self.options.events.contains(&event.kind())
    }

    /// Whether a source may hold the program's threads with ptrace.
    pub fn may_trace(&self) -> bool {
        self.records(Event::Syscalls) || self.args.cpu_engine == Some(CpuEngine::Ptrace)
    }

    /// Whether CPU sampling will need the agent in the command.
    pub fn needs_timers(&self) -> bool {
        self.records(Event::Cpu)
            && self.args.pid.is_none()
            && match self.args.cpu_engine {
                None => !perf::seems_allowed() && self.why_no_timers(Subject::WithAgent).is_none(),
                Some(engine) => engine == CpuEngine::Timers,
            }
    }

    /// Adds to `session` the sources that watch `pid`.
    pub fn add_sources(&self, session: &mut Session, pid: Pid, subject: Subject) -> Result<()> {
        // Its buffers are small, so they get locked memory first.
        if self.records(Event::Wall) {
            let (running, stops) = (subject == Subject::Running, self.may_trace());
            let waits = Waits::start(pid, running, stops, session.model());
            let why = |why: Diagnostic| why.context(format!("cannot see the waits of pid {pid}"));
            session.add_source(Box::new(waits.map_err(why)?));
        }
        if self.records(Event::Cpu) {
            match self
                .sample_cpu(session, pid, subject)
                .context("cannot sample CPU time")
            {
                Err(error) if self.args.events.is_empty() && self.args.cpu_engine.is_none() => {
                    self.do_without_cpu(session, &error);
                }
                started => started?,
            }
        }
        if self.records(Event::Faults) {
            let every = if self.args.exact {
                1
            } else {
                FAULTS_PER_SAMPLE
            };
            let why = |error| perf::why_unavailable(&error).context("cannot sample page faults");
            let faults = Faults::start(pid, subject == Subject::Running, every, session.model());
            session.add_source(Box::new(faults.map_err(why)?));
        }
        if self.records(Event::Syscalls) {
            let (running, reaper) = (subject == Subject::Running, Reaper::clone(&self.reaper));
            // Placing the agent takes ptrace, which a tracer must not come between.
            let ptrace =
                self.args.syscall_engine.is_some() || (running && self.records(Event::Heap));
            let calls = Syscalls::start(pid, running, ptrace, reaper, session.model())?;
            session.add_source(Box::new(calls));
        }
        Ok(())
    }

    fn sample_cpu(&self, session: &mut Session, pid: Pid, subject: Subject) -> Result<()> {
        // Unasked, sampling must cost next to nothing.
        let usual = if self.args.events.is_empty() { 99 } else { 999 };
        let period = Duration::from_secs(1) / self.args.hz.unwrap_or(usual);
        let no_timers = self.why_no_timers(subject);
        let started = match self.args.cpu_engine {
            Some(CpuEngine::Timers) => match no_timers {
                None => {
                    self.use_timers(session, period);
                    return Ok(());
                }
                Some(why) => Err(Diagnostic::new(why).help(USE_PTRACE)),
            },
            Some(CpuEngine::Ptrace) => {
                Cpu::with_ptrace(pid, subject == Subject::Running, period, session.model())
                    .map_err(|error| tasks::why_untraceable(pid, &error))
            }
            engine => match (start_perf(session, pid, period, subject), engine, no_timers) {
                (Ok(cpu), ..) => Ok(cpu),
                (Err(why), Some(_), _) => Err(why.context("perf events are not available")),
                (Err(why), None, None) => {
                    let why = why.one_line();
                    let text = format!(
                        "CPU time was sampled with timers, as perf events are not available: {why}"
                    );
                    session.model().note(ptally_os::now(), None, text);
                    self.use_timers(session, period);
                    return Ok(());
                }
                (Err(why), None, Some(no_timers)) => Err(why
                    .context(format!("{no_timers}, and perf events are not available"))
                    .help(format!("or else {USE_PTRACE}"))),
            },
        };
        session.add_source(Box::new(started?));
        Ok(())
    }

    fn use_timers(&self, session: &mut Session, period: Duration) {
        let link = self
            .link
            .get()
            .expect("timers are chosen only for a command with the agent");
        link.use_cpu_timers(period, session.model());
    }

    fn why_no_timers(&self, subject: Subject) -> Option<&'static str> {
        Some(match subject {
            Subject::Running => "timers cannot be set in a process that is running already",
            _ if !seccomp::allows(Call::TimerCreate) => "a seccomp filter forbids timer_create",
            _ if self.args.cpu_engine.is_none() && !tasks::cpu_timers_spare_calls() => {
                "timers could interrupt system calls on this kernel, so they need --cpu-engine timers"
            }
            Subject::WithoutAgent => {
                "timers need a dynamically linked glibc program that is not setuid"
            }
            Subject::WithAgent => return None,
        })
    }

    /// CPU samples were only a default, so the recording goes on and says why it has none.
    fn do_without_cpu(&self, session: &mut Session, error: &anyhow::Error) {
        let mut events = self.options.events.clone();
        events.retain(|&event| event != Event::Cpu.kind());
        let model = session.model();
        model.declare_events(&events);
        model.note(
            ptally_os::now(),
            None,
            crate::failure::diagnostic(error).one_line(),
        );
    }
}

fn start_perf(
    session: &mut Session,
    pid: Pid,
    period: Duration,
    subject: Subject,
) -> Result<Cpu, Diagnostic> {
    let started = match subject {
        Subject::Running => Cpu::attach_with_perf(pid, period, session.model()),
        _ => Sampler::open(pid.main_thread(), period, Begin::AtExec)
            .and_then(|sampler| Cpu::with_perf(sampler, period)),
    };
    started.map_err(|error| perf::why_unavailable(&error))
}
