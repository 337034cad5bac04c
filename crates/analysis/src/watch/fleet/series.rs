//! A fleet as Prometheus's series. A figure that is not known has none.

use super::member::{Member, Summary, Visit};
use super::names::Name;
use super::{Fleet, cpu_time};
use ptally_formats::prometheus::{Page, labels};
use ptally_os::cgroup::Usage;
use std::collections::BTreeMap;

/// No runtime allows this name.
const OTHER: &str = "(other)";

/// A workload, or all those that are folded.
struct Shown<'a> {
    labels: String,
    usage: Option<Usage>,
    /// Processes of workloads that wait for a visit.
    unvisited: usize,
    visit: Option<&'a Visit>,
}

impl Shown<'_> {
    fn followed(&self) -> Option<&Summary> {
        self.visit?.followed.as_ref()
    }
}

/// A series's name, its help and its figure.
type Figure = (&'static str, &'static str, fn(&Shown) -> Option<u64>);

const FIGURES: [Figure; 12] = [
    ("charge_bytes", "What its cgroup is charged.", |one| {
        Some(one.usage?.charge)
    }),
    (
        "working_set_bytes",
        "The charge without the inactive page cache.",
        |one| Some(one.usage?.working_set),
    ),
    ("limit_bytes", "Its cgroup's own hard limit.", |one| {
        one.usage?.limit
    }),
    (
        "oom_kills_total",
        "Its processes that the OOM killer has ended.",
        |one| one.usage?.oom_kills,
    ),
    ("processes", "Its readable processes.", |one| {
        Some(one.visit?.totals.processes as u64)
    }),
    (
        "unreadable_processes",
        "Its other processes, which its PSS lacks.",
        |one| Some(one.visit?.totals.unreadable as u64),
    ),
    (
        "unvisited_processes",
        "Its processes, while it waits for a visit.",
        |one| Some(one.unvisited as u64),
    ),
    ("pid", "The process that its ledger is of.", |one| {
        Some(one.followed()?.pid.into())
    }),
    ("rss_bytes", "That process's RSS.", |one| {
        Some(one.followed()?.rss)
    }),
    ("swapped_bytes", "That process's bytes in swap.", |one| {
        Some(one.followed()?.swapped)
    }),
    (
        "unproven_bytes",
        "That process's unexplained row and every guess.",
        |one| Some(one.followed()?.unproven),
    ),
    (
        "purgeable_bytes",
        "What a purge of that process's allocator would take off RSS.",
        |one| one.followed()?.purgeable,
    ),
];

fn labels_of(name: &Name, unique: &str) -> String {
    labels([
        ("name", unique),
        ("kind", name.kind),
        ("namespace", &name.namespace),
        ("pod", &name.pod),
        ("container", &name.container),
    ])
}

fn unvisited(member: &Member) -> usize {
    match member.visit {
        Some(_) => 0,
        None => member.workload.pids.len(),
    }
}

/// The visits to `folded` as one, which is as old as the oldest.
fn sum_of_visits(folded: &[&Member]) -> Option<Visit> {
    let mut sum = None::<Visit>;
    for visit in folded.iter().filter_map(|member| member.visit.as_ref()) {
        let sum = sum.get_or_insert_with(|| Visit {
            unix_time: visit.unix_time,
            ..Visit::default()
        });
        sum.totals += &visit.totals;
        sum.unix_time = sum.unix_time.min(visit.unix_time);
        sum.duration += visit.duration;
    }
    sum
}

fn sum_of_usage(folded: &[&Member]) -> Option<Usage> {
    let known = || folded.iter().filter_map(|member| member.usage);
    Some(Usage {
        charge: known()
            .map(|usage| usage.charge)
            .reduce(u64::saturating_add)?,
        working_set: known()
            .map(|usage| usage.working_set)
            .fold(0, u64::saturating_add),
        limit: None,
        oom_kills: None,
    })
}

pub fn page(fleet: &Fleet) -> String {
    let members: Vec<_> = fleet
        .members
        .iter()
        .filter(|member| !member.is_empty())
        .collect();
    let (served, folded): (Vec<&Member>, Vec<&Member>) =
        members.iter().partition(|member| member.is_served);
    // Of two with one name, as while a container is replaced, the older keeps it.
    let mut uses = BTreeMap::from([(OTHER.to_owned(), 1)]);
    let mut shown = Vec::new();
    for member in served {
        let mut unique = member.name.name.clone();
        while let Some(count) = uses.get_mut(&unique) {
            *count += 1;
            unique = format!("{unique}#{count}");
        }
        shown.push(Shown {
            labels: labels_of(&member.name, &unique),
            usage: member.usage,
            unvisited: unvisited(member),
            visit: member.visit.as_ref(),
        });
        uses.insert(unique, 1);
    }
    let others = sum_of_visits(&folded);
    shown.extend((!folded.is_empty()).then(|| Shown {
        labels: labels_of(&Name::of("other", OTHER), OTHER),
        usage: sum_of_usage(&folded),
        unvisited: folded.iter().copied().map(unvisited).sum(),
        visit: others.as_ref(),
    }));

    let mut page = Page::default();
    let count = |is_so: fn(&Member) -> bool| members.iter().filter(|member| is_so(member)).count();
    for (name, help, value) in [
        (
            "workloads",
            "Containers, services and other cgroups that have processes.",
            members.len(),
        ),
        (
            "workloads_folded",
            "Those that are summed as (other).",
            folded.len(),
        ),
        (
            "workloads_unvisited",
            "Those that wait for a visit.",
            count(|member| member.visit.is_none()),
        ),
        (
            "workloads_unnamed",
            "Containers that go by their ids.",
            count(|member| member.name.is_stand_in),
        ),
        (
            "unlisted_cgroups",
            "Cgroups that are too many, too deep or not readable.",
            fleet.unlisted,
        ),
    ] {
        page.single(name, help, Some(value));
    }
    for (name, help, value) in [
        (
            "scan_timestamp_seconds",
            "When the workloads and their charges were read.",
            fleet.scanned,
        ),
        (
            "cpu_seconds_total",
            "ptally's own CPU time.",
            cpu_time().as_secs_f64(),
        ),
        (
            "cpu_budget_ratio",
            "The share of one core that it may use.",
            fleet.settings.share,
        ),
    ] {
        page.single(name, help, Some(value));
    }
    workloads(&mut page, &shown);
    page.into_text()
}

fn workloads(page: &mut Page, shown: &[Shown]) {
    for (name, help, figure) in FIGURES {
        let values = shown
            .iter()
            .filter_map(|one| Some((&one.labels, figure(one)?)));
        page.labelled(&format!("workload_{name}"), help, values);
    }
    let with_row = |labels: &str, row: &str| format!("{labels},row=\"{row}\"");
    let visits = || {
        shown
            .iter()
            .filter_map(|one| Some((&one.labels, one.visit?)))
    };
    let read = visits().filter(|(_, visit)| visit.totals.processes > 0);
    page.labelled(
        "workload_pss_bytes",
        "PSS of its readable processes by top-level row.",
        read.flat_map(|(labels, visit)| {
            (visit.totals.by_row()).map(move |(row, bytes)| (with_row(labels, row), bytes))
        }),
    );
    let followed = shown
        .iter()
        .filter_map(|one| Some((&one.labels, one.followed()?)));
    page.labelled(
        "workload_resident_bytes",
        "Resident bytes of the process that is followed, by ledger row. They add up to its RSS.",
        followed.flat_map(|(labels, process)| {
            (process.rows.iter()).map(move |(row, bytes)| (with_row(labels, row), bytes.resident))
        }),
    );
    page.labelled(
        "workload_look_timestamp_seconds",
        "When its processes were read.",
        visits().map(|(labels, visit)| (labels, visit.unix_time)),
    );
    page.labelled(
        "workload_look_duration_seconds",
        "How long that took.",
        visits().map(|(labels, visit)| (labels, visit.duration.as_secs_f64())),
    );
}
