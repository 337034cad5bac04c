//! CPU samples, from whichever engine this machine allows.
//!
//! Engines that watch from outside all report the same records, which one [`Cpu`] source unwinds
//! and counts. The agent's timers instead send finished stacks along with the heap's events.

mod early;
#[cfg(target_os = "linux")]
mod faults;
mod late_names;
mod perf_map;
mod pump;
mod samples;
#[cfg(target_os = "linux")]
mod start;
#[cfg(target_os = "linux")]
mod touches;

#[cfg(target_os = "linux")]
pub use faults::Faults;
pub(crate) use late_names::name_jit_frames;
#[cfg(target_os = "linux")]
pub(crate) use start::open_for_every_thread;
#[cfg(target_os = "linux")]
pub(crate) use {
    samples::Touch,
    touches::{TOUCH_PERIOD, TouchSampler},
};

use crate::model::{Model, Place};
use crate::source::Source;
use early::EarlyReaders;
use ptally_os::sampling;
use ptally_store::{Metric, PerfSample, Upid, Value, key};
use pump::Pump;
use samples::Samples;
use std::io;
use std::sync::Arc;
use std::time::Duration;

/// A way to take samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// The kernel's perf events.
    Perf,
    /// A timer on each thread's CPU clock, set by the agent.
    Timers,
    /// Stopping each busy thread for a moment with ptrace.
    Ptrace,
    /// The same with Mach's thread suspension.
    Mach,
}

impl Engine {
    /// Its name in a recording.
    pub fn name(self) -> &'static str {
        match self {
            Self::Perf => "perf",
            Self::Timers => "timers",
            Self::Ptrace => "ptrace",
            Self::Mach => "mach",
        }
    }

    /// Records that this engine ran, with one sample for each `period` of CPU time.
    pub fn declare(self, period: Duration, model: &mut Model) {
        model.batch.metadata.extend([
            (key::CPU_ENGINE, Value::Text(self.name().to_owned())),
            (key::CPU_PERIOD, Value::Number(period.as_nanos() as u64)),
        ]);
    }
}

/// Stores a sample that stands for `periods` of CPU time as that many rows, so that counting
/// rows is right whichever engine ran.
pub(crate) fn store_sample(model: &mut Model, upid: Upid, sample: PerfSample, periods: u32) {
    /// A second or so. More can only come from a damaged message.
    const MOST_ROWS: u32 = 1 << 16;
    let place = Place {
        upid,
        utid: sample.utid,
        callsite: sample.callsite,
    };
    let periods = periods.min(MOST_ROWS);
    model.count(place, Metric::Cpu, periods.into());
    model
        .batch
        .perf_samples
        .extend(std::iter::repeat_n(sample, periods as usize));
}

/// Records how many samples were taken and could not be kept.
pub(crate) fn declare_lost(model: &mut Model, lost: u64) {
    model
        .batch
        .metadata
        .push((key::CPU_LOST, Value::Number(lost)));
    if lost > 0 {
        let text =
            format!("{lost} CPU samples were lost, since ptally fell behind; try a lower --hz");
        model.note(ptally_os::now(), None, text);
    }
}

/// The source of samples that are taken from outside a process.
pub struct Cpu {
    engine: Engine,
    period: Duration,
    /// Whether the engine is kept from sampling threads while they are in the kernel.
    user_only: bool,
    pump: Pump,
    samples: Samples,
    declared: bool,
}

impl Cpu {
    pub(crate) fn new(
        engine: Engine,
        period: Duration,
        sampler: impl sampling::Engine + 'static,
        early: Arc<EarlyReaders>,
    ) -> io::Result<Self> {
        let is_read_late = engine == Engine::Perf;
        Ok(Self {
            engine,
            period,
            user_only: false,
            pump: Pump::start(sampler, Some((Arc::clone(&early), is_read_late)))?,
            samples: Samples::with_early(early),
            declared: false,
        })
    }

    /// Samples the process `pid` by suspending its busy threads.
    #[cfg(target_os = "macos")]
    pub fn with_mach(pid: ptally_process::Pid, period: Duration) -> io::Result<Self> {
        let suspender = ptally_os::macos::Suspender::new(pid)?;
        Self::new(
            Engine::Mach,
            period,
            sampling::Polling::new(suspender, period),
            Arc::default(),
        )
    }
}

impl Source for Cpu {
    fn poll(&mut self, model: &mut Model) {
        if !std::mem::replace(&mut self.declared, true) {
            self.engine.declare(self.period, model);
        }
        self.samples.add(self.pump.take(), model);
    }

    fn can_wait(&self) -> bool {
        self.period >= sampling::SLOW_PERIOD
    }

    fn finish(&mut self, model: &mut Model) {
        let totals = self.pump.stop().unwrap_or_default();
        let used = totals.cpu_time.as_nanos() as u64;
        self.poll(model);
        let lost = self.samples.lost.max(totals.lost) + self.pump.dropped();
        declare_lost(model, lost);
        self.samples.note_missed_frames(model);
        model
            .batch
            .metadata
            .push((key::CPU_TIME, Value::Number(used)));
        if self.user_only {
            let accounted = (self.samples.taken + lost) * self.period.as_nanos() as u64;
            let in_kernel = Value::Number(used.saturating_sub(accounted));
            model
                .batch
                .metadata
                .push((key::CPU_KERNEL_UNSAMPLED, in_kernel));
        }
    }
}
