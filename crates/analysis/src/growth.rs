//! Finds the stacks whose memory grows all the time, as a leak's does.
//!
//! A process's time is cut into equal spans. A stack grows steadily if it gains in nearly every
//! span, the last included, and no single span holds most of the gain. Start-up, a cache that
//! fills and levels off, and one large step all fail that test. Only what the stack never gives
//! back counts, so a table that is built up and then freed is no finding.

use crate::coverage::Coverage;
use crate::stacks;
use anyhow::Result;
use ptally_base::units::{duration, size};
use ptally_ledger::{Finding, FindingKind, SiteId};
use ptally_store::{CallsiteId, Filter, Metric, Process, Recording, Site, Upid, key};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::ops::RangeInclusive;
use std::time::Duration;

/// The first of these spans may be start-up and the last clean-up, so both are left out.
const SPANS: u64 = 10;
/// With fewer spans that hold a snapshot, nothing can be called steady.
const FEWEST_SPANS: usize = 4;
const LEAST_BYTES: i64 = 256 << 10;
const MOST_FINDINGS: usize = 5;

/// A upid, a call site and a metric.
type Grower = (Upid, CallsiteId, Metric);

/// The stacks of `processes` that grow steadily within `times`, the largest first.
pub fn findings(
    recording: &Recording,
    processes: &[Process],
    coverage: &Coverage,
    times: RangeInclusive<u64>,
) -> Result<Vec<Finding>> {
    let (snapshots, sites) = (recording.snapshots()?, recording.sites()?);
    let (start, end) = (recording.start()?, recording.number(key::END)?.unwrap_or(0));
    let marks_of = |process: &Process| {
        let from = process.start_ts.max(*times.start());
        let to = process.end_ts.unwrap_or(end).min(*times.end());
        Some((process.upid, marks(&snapshots, from, to)?))
    };
    let trusted = (processes.iter()).filter(|process| !coverage.missed_frees_of(process.upid));
    let marks: FxHashMap<Upid, Vec<u64>> = trusted.filter_map(marks_of).collect();
    if marks.is_empty() {
        return Ok(Vec::new());
    }
    let first = marks.values().map(|marks| marks[0]).min().unwrap_or(0);
    let last = marks.values().flatten().copied().max().unwrap_or(0);
    let mut gains = FxHashMap::<Grower, [i64; SPANS as usize]>::default();
    for metric in [Metric::Live, Metric::Mapped] {
        let holders = large_holders(recording, metric)?;
        recording.each_change(metric, first..=last, Some(&holders), |change| {
            if let Some(site) = sites.get(change.site)
                && let Some(marks) = marks.get(&site.upid)
                && let next_mark = marks.partition_point(|&mark| mark < change.ts)
                && (1..marks.len()).contains(&next_mark)
            {
                let spans = gains.entry((site.upid, site.callsite, metric)).or_default();
                spans[next_mark - 1] = spans[next_mark - 1].saturating_add(change.value);
            }
        })?;
    }
    let steady = |(key, gains): (&Grower, &[i64; _])| {
        let spans = marks[&key.0].len() - 1;
        Some((*key, steady_gain(&gains[..spans])?))
    };
    let steady: FxHashMap<_, _> = gains.iter().filter_map(steady).collect();
    let kept = kept_since(recording, &steady, |upid| marks[&upid][0])?;
    let lasting = |(key, gain): (&Grower, &u64)| {
        let kept = kept.get(key).filter(|&&kept| kept >= LEAST_BYTES)?;
        Some((Reverse(kept.unsigned_abs().min(*gain)), *key))
    };
    let mut growing: Vec<_> = steady.iter().filter_map(lasting).collect();
    growing.sort_unstable();

    let is_sampled = recording.number(key::INTERVAL)?.unwrap_or(0) > 0;
    let since_start = |ts: u64| duration(Duration::from_nanos(ts.saturating_sub(start)));
    let describe =
        |(Reverse(bytes), (upid, callsite, metric)): (Reverse<u64>, (Upid, CallsiteId, _))| {
            let (first, last) = (marks[&upid][0], marks[&upid][marks[&upid].len() - 1]);
            let gain = steady[&(upid, callsite, metric)];
            let rate =
                size((gain as f64 / Duration::from_nanos(last - first).as_secs_f64()) as u64);
            let (what, undo) = match metric {
                Metric::Mapped => ("direct mappings", "unmap"),
                _ if is_sampled => ("live blocks (estimated)", "free"),
                _ => ("live blocks", "free"),
            };
            let whose = match processes.iter().find(|process| process.upid == upid) {
                Some(owner) if processes.len() > 1 => {
                    format!(" in {} (pid {})", owner.name, owner.pid)
                }
                _ => String::new(),
            };
            let stack = stacks::one_line(&stacks::lines(&recording.stack(callsite)?));
            Ok(Finding {
                kind: FindingKind::Growth,
                bytes,
                text: format!(
                    "of steady growth in one stack's {what}{whose}: {rate}/s from {} to {}",
                    since_start(first),
                    since_start(last)
                ),
                remedy: format!("{undo} them, or bound what holds them: {stack}"),
                ..Finding::default()
            })
        };
    growing
        .into_iter()
        .take(MOST_FINDINGS)
        .map(describe)
        .collect()
}

/// The sites of the stacks that end with enough to be a finding. Most changes are of others.
fn large_holders(recording: &Recording, metric: Metric) -> Result<Vec<SiteId>> {
    let at_end = match recording.profile(metric, &Filter::default()) {
        Err(ptally_store::Error::Absent(_)) => return Ok(Vec::new()),
        at_end => at_end?,
    };
    let mut held = FxHashMap::<(Upid, CallsiteId), i64>::default();
    for sample in at_end {
        let sum = held
            .entry((sample.site.upid, sample.site.callsite))
            .or_default();
        *sum = sum.saturating_add(sample.amount.value);
    }
    held.retain(|_, bytes| *bytes >= LEAST_BYTES);
    let sites = recording.sites()?.all().iter();
    let holders = sites.filter(|site| held.contains_key(&(site.upid, site.callsite)));
    Ok(holders.map(|site| site.id).collect())
}

/// What each of `growers` still held when its process ended, beyond what it held at `start_of`
/// that process.
fn kept_since(
    recording: &Recording,
    growers: &FxHashMap<Grower, u64>,
    start_of: impl Fn(Upid) -> u64,
) -> Result<FxHashMap<Grower, i64>> {
    let (sites, mut kept) = (recording.sites()?, FxHashMap::<Grower, i64>::default());
    for metric in [Metric::Live, Metric::Mapped] {
        let own = growers.keys().filter(|grower| grower.2 == metric);
        let Some(latest) = own.map(|grower| start_of(grower.0)).max() else {
            continue;
        };
        let mut add = |site: SiteId, bytes: i64, ts: u64| {
            if let Some(site) = sites.get(site)
                && let grower = (site.upid, site.callsite, metric)
                && growers.contains_key(&grower)
                && ts <= start_of(site.upid)
            {
                let sum = kept.entry(grower).or_default();
                *sum = sum.saturating_add(bytes);
            }
        };
        for at_end in recording.profile(metric, &Filter::default())? {
            add(at_end.site.id, at_end.amount.value, 0);
        }
        let grows = |site: &&Site| growers.contains_key(&(site.upid, site.callsite, metric));
        let growing: Vec<_> = sites
            .all()
            .iter()
            .filter(grows)
            .map(|site| site.id)
            .collect();
        recording.each_change(metric, 0..=latest, Some(&growing), |change| {
            add(change.site, change.value.saturating_neg(), change.ts);
        })?;
    }
    Ok(kept)
}

/// The snapshots that cut `from..=to` into spans, if there are enough.
fn marks(snapshots: &[u64], from: u64, to: u64) -> Option<Vec<u64>> {
    let span = to.checked_sub(from)? / SPANS;
    let last_before = |time: u64| snapshots[..snapshots.partition_point(|&ts| ts <= time)].last();
    let cuts = (1..SPANS).filter_map(|index| last_before(from + index * span).copied());
    let mut marks: Vec<_> = cuts.filter(|&ts| ts >= from).collect();
    marks.dedup();
    (marks.len() > FEWEST_SPANS).then_some(marks)
}

/// The sum of `gains`, if it is large and they are steady.
fn steady_gain(gains: &[i64]) -> Option<u64> {
    let total = gains.iter().copied().fold(0, i64::saturating_add);
    // Against the mean, so that a growth that dies away does not count for its last few bytes.
    let is_gain = |gain: &&i64| **gain > total / gains.len() as i64 / 8;
    let is_steady = total >= LEAST_BYTES
        && gains.iter().filter(is_gain).count() * 4 >= gains.len() * 3
        && gains.last().is_some_and(|last| is_gain(&last))
        && gains.iter().all(|gain| gain.saturating_abs() <= total / 2);
    is_steady.then_some(total.unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::steady_gain;

    #[test]
    fn only_a_rise_that_goes_on_is_steady() {
        for (mib, is_steady) in [
            ([1, 1, 1, 1, 1, 1, 1, 1], true),
            ([2, 0, 3, 1, -1, 2, 2, 1], true),
            ([4, 4, 4, 4, 4, 4, 0, 0], false),
            ([1, 1, 1, 40, 1, 1, 1, 1], false),
            ([9, -9, 9, -9, 9, -9, 9, 1], false),
            ([0; 8], false),
        ] {
            let gains = mib.map(|gain: i64| gain << 20);
            assert_eq!(steady_gain(&gains).is_some(), is_steady, "{mib:?}");
        }
    }
}
