//! A poll as Prometheus's gauges. No label holds a pid, a thread's name or a path.

use super::Poll;
use crate::rollup::Rows;
use ptally_formats::prometheus::Page;

/// The page for `poll`, or for there being no process.
pub fn page(poll: Option<&Poll>, rows: &Rows) -> String {
    let mut page = Page::default();
    page.single(
        "up",
        "1 while there is a process to read.",
        Some(u8::from(poll.is_some())),
    );
    let Some(poll @ Poll { ledger, .. }) = poll else {
        return page.into_text();
    };
    page.by_row(
        "resident_bytes",
        "Resident bytes by ledger row. The rows add up to RSS.",
        rows.iter().map(|(row, bytes)| (&**row, bytes.resident)),
    );
    page.by_row(
        "swapped_bytes",
        "Bytes in swap by ledger row.",
        rows.iter().map(|(row, bytes)| (&**row, bytes.swapped)),
    );
    let cgroup = ledger.cgroup.as_ref();
    let ancestor = cgroup.and_then(|cgroup| cgroup.ancestor.as_ref());
    for (name, help, value) in [
        (
            "rss_bytes",
            "The kernel's resident set size.",
            Some(ledger.rss),
        ),
        (
            "pss_bytes",
            "RSS with each shared page divided among its users.",
            Some(ledger.pss),
        ),
        ("peak_rss_bytes", "The peak RSS so far.", ledger.peak_rss),
        (
            "unproven_bytes",
            "The unexplained row and every guess.",
            Some(ledger.unexplained()),
        ),
        (
            "purgeable_bytes",
            "What a purge of the allocator would take off RSS.",
            super::purgeable(ledger),
        ),
        (
            "cgroup_charge_bytes",
            "What the cgroup is charged.",
            cgroup.map(|cgroup| cgroup.charge),
        ),
        (
            "cgroup_limit_bytes",
            "The cgroup's own hard limit.",
            cgroup.and_then(|cgroup| cgroup.limit),
        ),
        (
            "cgroup_ancestor_charge_bytes",
            "What the enclosing cgroup whose limit is nearest is charged.",
            ancestor.filter(|a| !a.is_out_of_view).map(|a| a.usage),
        ),
        (
            "cgroup_ancestor_limit_bytes",
            "That cgroup's hard limit.",
            ancestor.map(|ancestor| ancestor.bytes),
        ),
        (
            "pid",
            "The process that the ledger is of.",
            Some(ledger.pid.into()),
        ),
    ] {
        page.single(name, help, value);
    }
    if let Some(group) = &poll.group {
        page.single(
            "group_processes",
            "Readable processes of the name or the cgroup.",
            Some(group.processes),
        );
        page.single(
            "group_unreadable_processes",
            "Its other processes, which the totals lack.",
            Some(group.unreadable),
        );
        page.by_row(
            "group_pss_bytes",
            "PSS of all those processes by top-level row.",
            group.by_row(),
        );
    }
    page.single(
        "look_timestamp_seconds",
        "When the ledger was taken.",
        Some(poll.unix_time),
    );
    page.single(
        "look_duration_seconds",
        "How long that took.",
        Some(poll.cost.as_secs_f64()),
    );
    page.into_text()
}
