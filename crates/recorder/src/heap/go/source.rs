//! Go's profiles as a source of their own, for a recording that has no agent.

use super::Profiles;
use crate::heap::open_peak_snapshot;
use crate::heap::peak::Peak;
use crate::model::Model;
use crate::source::Source;
use ptally_store::{EventKind, Upid};

/// Gives a recording of a running process its heap, if it is a Go program. It injects nothing.
#[derive(Default)]
pub struct GoHeap {
    profiles: Profiles,
    tree: Peak,
    peaks_written: u64,
    peak_ts: Option<u64>,
}

impl Source for GoHeap {
    fn poll(&mut self, _: &mut Model) {}

    fn tick(&mut self, model: &mut Model, now: u64) {
        const ATTACHED: Upid = Upid(0);
        (self.profiles).tick(|upid, _| upid == ATTACHED, &mut self.tree, model, now);
        let has_reason = model.processes.get(ATTACHED).row.heap_unseen.is_some();
        if self.profiles.has_programs() || has_reason {
            model.add_event(EventKind::Heap);
        }
    }

    fn can_wait(&self) -> bool {
        self.profiles.is_calm()
    }

    fn before_snapshot(&mut self, model: &mut Model) {
        self.peak_ts = open_peak_snapshot(&self.tree, &mut self.peaks_written, model);
    }

    fn snapshot(&mut self, model: &mut Model, ts: u64) {
        let peak_ts = self.peak_ts.take().unwrap_or(ts);
        self.profiles.flush(&self.tree, [peak_ts, ts], 0, model);
    }

    fn finish(&mut self, model: &mut Model) {
        self.tick(model, ptally_os::now());
        self.profiles.close(&mut self.tree, model);
    }
}
