//! For how long a program was short of CPUs. Threads that queue at once lose that time only once.

use super::Times;
use ptally_ledger::SiteId;
use ptally_store::{Error, Metric, Recording, WaitReason};

/// Nanoseconds by the clock, for the `busy` threads. `is_busy` tells their sites, and `is_queued`
/// those of waits for a CPU.
pub(super) fn of(
    recording: &Recording,
    busy: &[Times],
    is_busy: impl Fn(SiteId) -> bool,
    is_queued: impl Fn(SiteId) -> bool,
) -> Result<u64, Error> {
    let snapshots = recording.snapshots()?;
    // For each snapshot, the time in the queue and that on a CPU since the one before.
    let mut steps = vec![[0.0; 2]; snapshots.len()];
    for (column, metric) in [Metric::Wait, Metric::Running].into_iter().enumerate() {
        recording.each_change(metric, 0..=u64::MAX, None, |change| {
            if (metric == Metric::Running || is_queued(change.site))
                && is_busy(change.site)
                && let Some(step) = steps.get_mut(snapshots.partition_point(|&ts| ts < change.ts))
            {
                step[column] += change.value as f64;
            }
        })?;
    }
    let starts = [recording.start()?].into_iter().chain(snapshots.clone());
    let lengths = (starts.zip(&snapshots)).map(|(from, to)| to.saturating_sub(from) as f64);
    let lost = |(length, [queued, ran]): (f64, [f64; 2])| {
        queued * (length / (queued + ran).max(1.0)).min(1.0)
    };
    let together: f64 = lengths.zip(steps).map(lost).sum();
    // A long wait is recorded late, in a step that is too short for it.
    let each = (busy.iter()).map(|times| times.of(&[WaitReason::Cpu]) / times.count.max(1));
    Ok(each.fold(together as u64, u64::max))
}
