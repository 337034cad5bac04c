//! The page of every fault, and the stack of some, which tell who first touched a page.

use super::EarlyReaders;
use super::pump::Pump;
use super::samples::{Samples, Touch};
use super::start::{attach, open_for_every_thread};
use crate::model::Model;
use crate::processes::SeenBy;
use ptally_os::linux::perf::{Sampler, Tap, Trigger};
use ptally_os::sampling::{Engine, Record, Totals};
use ptally_process::Pid;
use ptally_store::Upid;
use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// One in so many faults has a stack. A prime keeps step with no program's block size.
pub(crate) const TOUCH_PERIOD: u32 = 31;

/// They have buffers of their own, so that a burst which loses stacks keeps its pages.
struct Samplers {
    addresses: Sampler,
    stacks: Sampler,
}

impl Engine for Samplers {
    /// Each stack would end a wait, for the sake of prompt readers. The addresses come at the same
    /// pace, and end one only after several.
    fn wait(&mut self, stop: BorrowedFd) {
        self.addresses.wait(stop);
    }

    fn drain(&mut self, each: &mut dyn FnMut(Record)) {
        self.addresses.drain(each);
        self.stacks.drain(each);
    }

    fn totals(&self) -> Totals {
        self.stacks.totals()
    }

    fn prompt_readers(&mut self) -> Vec<Box<dyn Engine>> {
        self.stacks.prompt_readers()
    }
}

/// Samples a running process, and all that it starts.
pub(crate) struct TouchSampler {
    pump: Pump,
    /// They give the records up to the moment.
    taps: [Tap; 2],
    backlog: VecDeque<Record>,
    samples: Samples,
}

impl TouchSampler {
    pub fn start(upid: Upid, model: &mut Model) -> io::Result<Self> {
        let pid = model.processes.get(upid).row.pid;
        let (addresses, _) = open_for_every_thread(pid, Trigger::FaultAddresses)?;

        let (stacks, present) = attach(pid, Trigger::Touches(TOUCH_PERIOD))?;
        let early = Arc::<EarlyReaders>::default();
        present.iter().for_each(|record| early.follow(record));
        let taps = [addresses.tap(), stacks.tap()];
        let pump = Pump::start_as(
            "ptally-touches",
            Samplers { addresses, stacks },
            Some((Arc::clone(&early), true)),
        )?;
        let mut samples = Samples::of_touches(early);
        model.processes.mark_seen(upid, SeenBy::Touches);
        samples.add(present, model);
        Ok(Self {
            pump,
            taps,
            backlog: VecDeque::new(),
            samples,
        })
    }

    /// The processes that it samples.
    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.samples.pids()
    }

    /// Whether records wait that [`Self::take`] had no time for.
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The next faults, in order of time: all so far, or as many as can be unwound `until` then.
    pub fn take(&mut self, until: Option<u64>, model: &mut Model) -> Vec<Touch> {
        const RECORDS_AT_ONCE: usize = 256;
        // Meanwhile records wait in the pump, which bounds them.
        if !self.has_backlog() || until.is_none() {
            (self.pump).catch_up(|each| self.taps.iter().for_each(|tap| tap.drain(each)));
            self.backlog.extend(self.pump.take());
        }
        while self.has_backlog() {
            let count = self.backlog.len().min(RECORDS_AT_ONCE);
            self.samples
                .add(self.backlog.drain(..count).collect(), model);
            if until.is_some_and(|until| ptally_os::now() >= until) {
                break;
            }
        }
        self.samples.touches.replace(Vec::new()).unwrap_or_default()
    }
}
