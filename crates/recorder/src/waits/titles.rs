//! Keeps up with the titles that servers give their processes, which tell one worker from another.

use super::account::Times;
use super::sampler::MILLISECOND;
use crate::model::Model;
use ptally_os::title;
use ptally_process::Pid;
use ptally_store::{Upid, WaitReason};
use rustc_hash::FxHashMap;

/// A title is read after this time, and each time that doubles.
const FIRST_AFTER: u64 = 50 * MILLISECOND;

#[derive(Default)]
struct Schedule {
    age: u64,
    read_at: u64,
    /// It was read while the process waited for a lock. postgres's then says so, and later `idle`.
    is_final: bool,
}

#[derive(Default)]
pub(super) struct Titles(FxHashMap<Pid, Schedule>);

impl Titles {
    /// The image of `pid` has ended.
    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }

    /// Takes in the latest `times` of the main thread of `upid`, which is called `short`.
    pub fn update(&mut self, upid: Upid, short: &str, times: &Times, model: &mut Model) {
        let pid = model.processes.get(upid).row.pid;
        let schedule = self.0.entry(pid).or_default();
        let (mut all, mut locked) = (times.running, 0);
        for (cause, nanos) in &times.waits {
            all += nanos;
            locked += nanos * u64::from(cause.reason == WaitReason::Lock);
        }
        schedule.age += all;
        let is_held = locked >= FIRST_AFTER;
        let is_due = is_held || schedule.age >= FIRST_AFTER.max(2 * schedule.read_at);
        if is_due && !schedule.is_final && !short.is_empty() {
            (schedule.read_at, schedule.is_final) = (schedule.age, is_held);
            if let Some(name) = title::whole_name(pid, short, &mut model.processes.masker)
                && name != model.processes.get(upid).row.name
            {
                model.processes.row_mut(upid).name = name;
            }
        }
    }
}
