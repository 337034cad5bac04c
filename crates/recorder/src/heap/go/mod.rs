//! Go's heap, which no hook sees: polls the profile that its runtime keeps, from outside.

mod program;
mod source;

pub use source::GoHeap;

use super::peak::Peak;
use crate::model::Model;
use program::Program;
use ptally_store::{Upid, Value, key};
use rustc_hash::FxHashMap;

/// The Go programs of a recording.
#[derive(Default)]
pub(super) struct Profiles {
    /// Every image below this has been looked at.
    examined: Upid,
    /// Those of them that had not yet left ptally's own code.
    undecided: Vec<Upid>,
    programs: Vec<Program>,
    /// The most that each has had live, also after it has ended.
    peaks: FxHashMap<Upid, u64>,
    /// The coarsest sampling that the recording has declared.
    interval: u64,
}

impl Profiles {
    /// Looks for Go in the new images that are `wanted`, and reads the profiles that are due.
    pub fn tick(
        &mut self,
        wanted: impl Fn(Upid, &Model) -> bool,
        tree: &mut Peak,
        model: &mut Model,
        now: u64,
    ) {
        let new = model.processes.running().range(self.examined..);
        self.undecided
            .extend(new.inspect(|upid| self.examined = Upid(upid.0 + 1)));
        for upid in std::mem::take(&mut self.undecided) {
            if model.processes.running().contains(&upid) && wanted(upid, model) {
                match Program::find(upid, model, now) {
                    program::Found::Go(program) => self.programs.push(*program),
                    program::Found::NotYet => self.undecided.push(upid),
                    program::Found::Other => {}
                }
            }
        }
        for program in &mut self.programs {
            program.tick(tree, model, now);
        }
    }

    /// Whether a profile is being followed.
    pub fn has_programs(&self) -> bool {
        !self.programs.is_empty()
    }

    /// Whether every profile was unchanged when it was last read.
    pub fn is_calm(&self) -> bool {
        self.programs.iter().all(|program| program.is_calm)
    }

    /// The peak of an image's Go heap, or 0.
    pub fn peak_of(&self, upid: Upid) -> u64 {
        self.peaks.get(&upid).copied().unwrap_or(0)
    }

    /// Writes the changes to the snapshots that were just opened. `hooks_interval` is 0 unless
    /// the hooks have samples too.
    pub fn flush(
        &mut self,
        tree: &Peak,
        [peak_ts, ts]: [u64; 2],
        hooks_interval: u64,
        model: &mut Model,
    ) {
        for program in &mut self.programs {
            if model.processes.get(program.upid).row.heap_unseen.as_deref() != program.unseen {
                model.processes.row_mut(program.upid).heap_unseen = program.unseen.map(From::from);
            }
            program.tally.flush(tree, peak_ts, ts, &mut model.batch);
            let peak = &program.tally.peak;
            self.peaks.insert(program.upid, peak.size as u64);
            if peak.size as u64 > model.processes.get(program.upid).row.heap_peak {
                let row = model.processes.row_mut(program.upid);
                (row.heap_peak, row.heap_peak_ts) = (peak.size as u64, Some(peak.ts));
            }
            let interval = program.rate.max(hooks_interval);
            if program.rate > 0 && interval > self.interval {
                self.interval = interval;
                (model.batch.metadata).push((key::INTERVAL, Value::Number(interval)));
            }
        }
        for program in self.programs.extract_if(.., |program| program.is_closed) {
            (model.batch.process_peaks).extend(program.tally.at_own_peak());
        }
    }

    /// Reads each profile a last time.
    pub fn close(&mut self, tree: &mut Peak, model: &mut Model) {
        let now = ptally_os::now();
        for program in &mut self.programs {
            program.close(tree, model, now);
        }
    }
}
