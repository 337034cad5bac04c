//! Page faults by stack. They are sampled like CPU time, by a count instead of a clock.

use super::pump::Pump;
use super::samples::Samples;
use crate::model::Model;
use crate::source::Source;
use ptally_os::linux::perf::{Begin, Sampler, Trigger};
use ptally_process::Pid;
use ptally_store::{Value, key};
use std::io;

/// The source of page faults.
pub struct Faults {
    /// How many faults a sample stands for.
    every: u32,
    pump: Pump,
    samples: Samples,
}

impl Faults {
    /// Samples one in `every` faults of `pid`, which is either running or yet to exec, and of its
    /// descendants.
    pub fn start(pid: Pid, running: bool, every: u32, model: &mut Model) -> io::Result<Self> {
        let trigger = Trigger::Faults(every);
        let (sampler, present) = match running {
            true => {
                let (sampler, present, family) = super::start::attach_to_family(pid, trigger)?;
                family.introduce("page faults", model);
                (sampler, present)
            }
            false => (
                Sampler::open(pid.main_thread(), trigger, Begin::AtExec)?,
                Vec::new(),
            ),
        };
        let mut pump = Pump::start(sampler, None)?;
        pump.insert(present.into_iter());
        Ok(Self {
            every,
            pump,
            samples: Samples::of_faults(every),
        })
    }
}

impl Source for Faults {
    fn poll(&mut self, model: &mut Model) {
        self.samples.add(self.pump.take(), model);
    }

    fn finish(&mut self, model: &mut Model) {
        let totals = self.pump.stop().unwrap_or_default();
        self.poll(model);
        model
            .batch
            .metadata
            .push((key::FAULT_PERIOD, Value::Number(self.every.into())));
        let lost =
            (self.samples.lost.max(totals.lost) + self.pump.dropped()) * u64::from(self.every);
        if lost > 0 {
            model.note(ptally_os::now(), None, format!("{lost} page faults have no stack, since they came faster than ptally could read them"));
        }
    }
}
