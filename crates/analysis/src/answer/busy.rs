//! Which processes took the time, in a recording that is only about time.

use super::if_present;
use crate::Source;
use anyhow::Result;
use ptally_store::{At, EventKind, Filter, Metric, Process, Upid, key};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// Those of `selected` that have CPU samples, or else system calls, each with that figure
/// and the busiest first. It is `None` if memory was asked for too, or only waits have a word to say.
pub(super) fn processes(
    source: &Source,
    selected: &[Process],
) -> Result<Option<Vec<(Process, u64)>>> {
    let recording = source.require_recording()?;
    if recording.number(key::TIME_ONLY)?.is_none() {
        return Ok(None);
    }
    let filter = Filter {
        process: source.process.clone(),
        at: At::End,
    };
    let mut sums = FxHashMap::<Upid, u64>::default();
    for metric in [Metric::Cpu, Metric::Syscalls] {
        let figures = if_present(recording.figures(metric, &filter))?.into_iter();
        for (site, amount) in figures.flatten().filter(|(_, amount)| amount.value > 0) {
            let sum = sums.entry(site.upid).or_default();
            *sum = sum.saturating_add_signed(amount.value);
        }
        if !sums.is_empty() {
            break;
        }
    }
    let with_sum = |one: &Process| sums.get(&one.upid).map(|&sum| (one.clone(), sum));
    let mut busy: Vec<_> = selected.iter().filter_map(with_sum).collect();
    busy.sort_by_key(|&(_, sum)| Reverse(sum));
    let only_waited = busy.is_empty() && recording.has_event(EventKind::Wall)?;
    Ok((!only_waited).then_some(busy))
}
