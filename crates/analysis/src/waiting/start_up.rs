//! What a server that ptally launched did before it first listened.

use ptally_ledger::SiteId;
use ptally_store::WaitReason::{self, Condition, Cpu, Disk, Listening, Lock};
use ptally_store::{Error, Metric, Recording, key};
use rustc_hash::FxHashMap;

/// The nanoseconds that each site ran until then, or waited for the disk, a CPU or another thread.
/// A process that never listens has started when the first one does. `reasons` has that of each wait.
pub(super) fn of(
    recording: &Recording,
    reasons: &FxHashMap<SiteId, WaitReason>,
) -> Result<FxHashMap<SiteId, u64>, Error> {
    let mut spent = FxHashMap::<_, u64>::default();
    let listening = reasons.iter().filter(|it| *it.1 == Listening);
    let listening: Vec<_> = listening.map(|(&site, _)| site).collect();
    // Only a command that ptally ran has an outcome.
    if listening.is_empty() || recording.text(key::OUTCOME)?.is_none() {
        return Ok(spent);
    }
    let (sites, mut ready) = (recording.sites()?, FxHashMap::default());
    recording.each_change(Metric::Wait, 0..=u64::MAX, Some(&listening), |change| {
        if let Some(site) = sites.get(change.site) {
            let ts = ready.entry(site.upid).or_insert(change.ts);
            *ts = change.ts.min(*ts);
        }
    })?;
    let (Some(&first), Some(&last)) = (ready.values().min(), ready.values().max()) else {
        return Ok(spent);
    };
    for metric in [Metric::Wait, Metric::Running] {
        recording.each_change(metric, 0..=last, None, |change| {
            if (reasons.get(&change.site))
                .is_none_or(|it| matches!(it, Disk | Cpu | Lock | Condition))
                && let Some(site) = sites.get(change.site)
                && change.ts <= *ready.get(&site.upid).unwrap_or(&first)
            {
                let nanos = spent.entry(change.site).or_default();
                *nanos = nanos.saturating_add_signed(change.value);
            }
        })?;
    }
    Ok(spent)
}
