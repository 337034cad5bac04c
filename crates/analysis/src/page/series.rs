//! A metric's figures by site, as changes from one step in time to the next.

use super::part::{Column, Part};
use ptally_base::units::Unit;
use ptally_store::{Amount, EventKind, Metric};
use serde_json::{Value, json};

/// Variances are rounded to this many parts of the largest, which is ample for an error bar.
const VARIANCE_STEPS: f64 = 65536.0;

/// By how much a site's figure changed.
pub struct Change {
    pub ts: u64,
    /// The page's number for the site.
    pub site: u32,
    pub amount: Amount,
}

/// Packs `changes`, which are in order of time. Each goes to the first of `steps` not before it.
pub fn part(name: &str, changes: &[Change], steps: &[u64]) -> Part {
    let variances = || changes.iter().map(|change| change.amount.variance.abs());
    let (largest, sum) = (variances().fold(0.0, f64::max), variances().sum::<f64>());
    let typical = sum / changes.len().max(1) as f64;
    let unit = (largest / VARIANCE_STEPS).min(typical / 64.0).max(1.0);

    let [mut lengths, mut sites, mut values, mut counts, mut errors] = <[Column; 5]>::default();
    let mut rest = changes;
    for (index, &step) in steps.iter().enumerate() {
        let is_last = index + 1 == steps.len();
        let (own, later) = rest.split_at(rest.partition_point(|c| is_last || c.ts <= step));
        rest = later;
        let mut own: Vec<_> = own.iter().collect();
        own.sort_by_key(|change| change.site);
        let (mut length, mut previous) = (0, 0);
        for group in own.chunk_by(|a, b| a.site == b.site) {
            let amount: Amount = group.iter().map(|change| change.amount).sum();
            if amount.value != 0 || amount.count != 0 {
                sites.push(group[0].site - previous);
                values.push(amount.value);
                counts.push(amount.count);
                errors.push((amount.variance / unit).round() as i64);
                (length, previous) = (length + 1, group[0].site);
            }
        }
        lengths.push(length);
    }
    let columns = [&lengths, &sites, &values, &counts, &errors];
    Part::new(name, json!({ "varianceUnit": unit }), &columns)
}

/// Packs figures that belong to one moment.
pub fn part_of_moment(name: &str, amounts: impl Iterator<Item = (u32, Amount)>) -> Part {
    let change = |(site, amount)| Change {
        ts: 0,
        site,
        amount,
    };
    part(name, &amounts.map(change).collect::<Vec<_>>(), &[0])
}

/// How the page shows `metric`. `web/figures.js` explains the kinds.
pub fn describe(metric: Metric) -> Value {
    let (title, kind) = match metric {
        Metric::Live => ("Live", "level"),
        Metric::Peak => ("Heap peak", "peak"),
        Metric::Allocated => ("Allocated", "flow"),
        Metric::Resident => ("Resident", "held"),
        Metric::Pinned => ("Pinned", "held"),
        Metric::Mapped => ("Mapped", "level"),
        Metric::Cpu => ("CPU", "flow"),
        Metric::Wait => ("Waiting", "flow"),
        Metric::Running => ("Running", "flow"),
        Metric::Syscalls => ("System calls", "flow"),
        Metric::SyscallTime => ("Time in calls", "flow"),
        Metric::SyscallErrors => ("Failed calls", "flow"),
        Metric::Faults => ("Page faults", "flow"),
    };
    let unit = match (metric.unit(), metric.event()) {
        (Unit::Bytes, _) => "bytes",
        (Unit::Nanoseconds, _) => "nanoseconds",
        (Unit::Count, EventKind::Syscalls) => "calls",
        (Unit::Count, EventKind::Faults) => "faults",
        (Unit::Count, EventKind::Cpu | EventKind::Heap | EventKind::Wall) => "samples",
    };
    let meaning = match metric {
        Metric::Live => "Requested bytes not yet freed",
        Metric::Peak => "Requested bytes live when the heap was largest",
        Metric::Allocated => "All requested bytes, freed or not",
        Metric::Resident => "The resident part of live blocks",
        Metric::Pinned => "Free bytes kept resident because a live block shares their page",
        Metric::Mapped => "Bytes of direct mmap still mapped",
        Metric::Cpu => "CPU samples",
        Metric::Wait => "Time off the CPU, with its reason as the last frame",
        Metric::Running => "Time on the CPU",
        Metric::Syscalls => "System calls",
        Metric::SyscallTime => "Time spent in system calls",
        Metric::SyscallErrors => "System calls that failed",
        Metric::Faults => "Page faults",
    };
    json!({ "name": metric.name(), "title": title, "kind": kind, "unit": unit, "meaning": meaning })
}
