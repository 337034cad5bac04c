//! Tells the time for which a cgroup's quota held threads back from other waits for a CPU.
//!
//! To a thread they look alike. The cgroup counts how long it was throttled on each CPU, and so
//! much of each of its threads' waits for a CPU is put down to that.

use super::Report;
use super::account::{Cause, Times};
use super::sampler::MILLISECOND;
use ptally_os::cgroup::CpuQuotas;
use ptally_os::linux::waits;
use ptally_process::Pid;
use ptally_store::WaitReason;
use rustc_hash::FxHashMap;

/// A thread that queued for less in one report's time was not throttled.
const LEAST_WAIT: u64 = MILLISECOND;

struct Group {
    quotas: CpuQuotas,
    throttled: u64,
    /// What the last report could not place: the kernel counts it before the threads run again.
    spare: u64,
}

pub(super) struct Throttling {
    /// By the text of `/proc/PID/cgroup`.
    groups: FxHashMap<String, Group>,
    /// That of the first process stands in for those that have ended.
    root: Pid,
    usual: String,
    cpus: u64,
}

fn queued(times: &Times) -> u64 {
    let waits = times.waits.iter();
    let waits = waits.filter(|(cause, _)| cause.reason == WaitReason::Cpu);
    waits.map(|(_, nanos)| nanos).sum()
}

impl Throttling {
    pub fn new(root: Pid) -> Self {
        let mut throttling = Self {
            groups: FxHashMap::default(),
            root,
            usual: String::new(),
            cpus: waits::cpu_count(),
        };
        throttling.group_of(root);
        throttling
    }

    fn group_of(&mut self, pid: Pid) -> String {
        let Ok(membership) = std::fs::read_to_string(format!("/proc/{pid}/cgroup")) else {
            return self.usual.clone();
        };
        self.groups.entry(membership.clone()).or_insert_with(|| {
            let quotas = CpuQuotas::of(&membership);
            Group {
                throttled: quotas.throttled(),
                quotas,
                spare: 0,
            }
        });
        if pid == self.root {
            self.usual.clone_from(&membership);
        }
        membership
    }

    /// Changes the reason of that part of the waits in `reports`, which are all since the last call.
    pub fn split(&mut self, reports: &mut [Report]) {
        let mut members = FxHashMap::<String, Vec<&mut Times>>::default();
        let mut known = FxHashMap::<Pid, String>::default();
        for report in reports {
            if let Report::Times(pid, _, _, times) = report
                && queued(times) >= LEAST_WAIT
            {
                let group = known.entry(*pid).or_insert_with(|| self.group_of(*pid));
                members.entry(group.clone()).or_default().push(times);
            }
        }
        for (name, group) in &mut self.groups {
            let before = std::mem::replace(&mut group.throttled, group.quotas.throttled());
            let new = group.throttled.saturating_sub(before);
            let mut threads = members.remove(name).unwrap_or_default();
            group.spare = new.min(share_out(new + group.spare, self.cpus, &mut threads));
        }
    }
}

/// Takes `throttled`, a sum over CPUs, out of the threads' waits for one. Returns what is left.
fn share_out(throttled: u64, cpus: u64, threads: &mut [&mut Times]) -> u64 {
    let waits = threads.iter().map(|times| queued(times));
    let (longest, all) = (waits.clone().max().unwrap_or(0), waits.sum::<u64>());
    if throttled == 0 || longest == 0 {
        return throttled;
    }
    let cpus_wanted = (all as f64 / longest as f64).min(cpus as f64);
    let on_each = (throttled as f64 / cpus_wanted).min(longest as f64);
    for times in threads {
        let share = (on_each / queued(times) as f64).min(1.0);
        for (cause, nanos) in std::mem::take(&mut times.waits) {
            let is_queued = cause.reason == WaitReason::Cpu;
            let part = if is_queued {
                nanos.min((nanos as f64 * share).round() as u64)
            } else {
                0
            };
            let reason = WaitReason::Throttled;
            times.add(Cause { reason, ..cause }, part);
            times.add(cause, nanos - part);
        }
    }
    throttled.saturating_sub((on_each * cpus_wanted) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_also_compete_keep_that_part() {
        // Four threads on two CPUs, which were both throttled for 750 of the 875 that each waited.
        let mut threads = <[Times; 4]>::default();
        (threads.iter_mut()).for_each(|times| times.add(Cause::UNKNOWN.queued(), 875));
        assert_eq!(share_out(1500, 2, &mut threads.each_mut()), 0);
        for times in threads {
            let waits: Vec<_> = times
                .waits
                .iter()
                .map(|(cause, n)| (cause.reason, *n))
                .collect();
            assert_eq!(
                waits,
                [(WaitReason::Throttled, 750), (WaitReason::Cpu, 125)]
            );
        }
    }
}
