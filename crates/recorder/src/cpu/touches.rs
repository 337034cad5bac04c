//! The page of every fault, and the stack of some, which tell who first touched a page.

use super::EarlyReaders;
use super::pump::Pump;
use super::samples::{Samples, Touch};
use super::start::{attach, open_for_every_thread};
use crate::model::Model;
use crate::processes::SeenBy;
use ptally_os::linux::perf::{Sampler, Tap, Trigger};
use ptally_os::sampling::Record;
use ptally_process::Pid;
use ptally_store::Upid;
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

/// One in so many faults has a stack. A prime keeps step with no program's block size.
pub(crate) const TOUCH_PERIOD: u32 = 31;

/// A sampler whose records can be had up to the moment.
struct Feed {
    pump: Pump,
    tap: Tap,
}

impl Feed {
    fn start(sampler: Sampler, early: Option<Arc<EarlyReaders>>) -> io::Result<Self> {
        Ok(Self {
            tap: sampler.tap(),
            pump: Pump::start(sampler, early.map(|early| (early, true)))?,
        })
    }

    fn take(&mut self) -> Vec<Record> {
        self.pump.catch_up(|each| self.tap.drain(each));
        self.pump.take()
    }
}

/// Samples a running process, and all that it starts.
pub(crate) struct TouchSampler {
    /// They have buffers of their own, so that a burst which loses stacks keeps its pages.
    addresses: Feed,
    stacks: Feed,
    backlog: VecDeque<Record>,
    samples: Samples,
}

impl TouchSampler {
    pub fn start(upid: Upid, model: &mut Model) -> io::Result<Self> {
        let pid = model.processes.get(upid).row.pid;
        let (addresses, _) = open_for_every_thread(pid, Trigger::FaultAddresses)?;
        let addresses = Feed::start(addresses, None)?;
        let (stacks, present) = attach(pid, Trigger::Touches(TOUCH_PERIOD))?;
        let early = Arc::<EarlyReaders>::default();
        present.iter().for_each(|record| early.follow(record));
        let stacks = Feed::start(stacks, Some(Arc::clone(&early)))?;
        let mut samples = Samples::of_touches(early);
        model.processes.mark_seen(upid, SeenBy::Touches);
        samples.add(present, model);
        Ok(Self {
            addresses,
            stacks,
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
        // Meanwhile records wait in the pumps, which bound them.
        if !self.has_backlog() || until.is_none() {
            let mut records = self.addresses.take();
            records.append(&mut self.stacks.take());
            records.sort_by_key(|record| record.time);
            self.backlog.extend(records);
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
