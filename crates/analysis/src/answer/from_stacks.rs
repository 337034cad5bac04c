//! The findings that only stacks tell: memory that grows, and much memory from one place.

use super::{Profile, touched};
use crate::coverage::Coverage;
use crate::growth::{Growth, Search};
use crate::moment::Moment;
use crate::stacks::{Blamed, Held, Ranking, Reader, blame};
use crate::workers;
use anyhow::Result;
use ptally_allocators::Host;
use ptally_ledger::{Entry, Explanation, Finding, FindingKind, SiteId, findings, path};
use ptally_store::{Metric, Process};
use rustc_hash::{FxHashMap, FxHashSet};

/// Memory in use is a finding from this size, and from this share of RSS.
const LEAST_HELD: u64 = 32 << 20;
const LEAST_PERCENT: u64 = 10;
/// Beside a place that has that much, another is worth naming from this size.
const LEAST_HELD_BESIDE: u64 = 16 << 20;

/// Every finding of `processes`, in order. `subject` is the one whose ledger is shown, and `large`
/// has what its stacks hold and what they have of its large row.
pub(super) fn all(
    reader: &mut Reader,
    coverage: &Coverage,
    processes: &[Process],
    subject: Option<(&Moment, &mut Explanation)>,
    (held, memory): (Option<&Held>, Option<&Profile>),
) -> Result<Vec<Finding>> {
    let shutdown = subject.as_ref().and_then(|(moment, _)| {
        let teardown = moment.teardown.filter(|its| its.is_of_interpreter)?;
        Some((moment.process.upid, teardown.ts))
    });
    let until = subject.as_ref().and_then(|(moment, _)| moment.asked_time());
    // Snapshots go on while a process waits for its last walk.
    let time_of = |moment: &Moment| match moment.is_at_end() {
        true => u64::MAX,
        false => moment.info.ts,
    };
    let search = Search {
        processes,
        coverage,
        times: 0..=until.unwrap_or(u64::MAX),
        shutdown,
        held: (subject.as_ref().zip(held))
            .map(|((moment, _), held)| (moment.process.upid, time_of(moment), held)),
    };
    let growth = search.run(reader)?;
    let Some((moment, ledger)) = subject else {
        return Ok(growth.into_iter().map(|one| one.finding).collect());
    };
    discount_gathered(ledger, processes, &growth);
    let (mut own, others): (Vec<_>, Vec<_>) =
        (growth.into_iter()).partition(|one| one.upid == moment.process.upid);
    let share = ledger.rss / 100 * LEAST_PERCENT;
    own.retain(|one| match one.metric {
        // A runtime maps its own heap as that grows, and reserves what it may need.
        Metric::Mapped => {
            ledger.resident_under("runtime") < one.finding.bytes / 2
                || resident_in(ledger, Metric::Mapped) >= one.finding.bytes / 2
        }
        // Any job grows as it works.
        _ => shutdown.is_none() || one.finding.bytes >= share,
    });
    let growing = own.iter().flat_map(|one| &one.finding.sites);
    let growing: FxHashSet<_> = growing.map(|&(site, _)| site).collect();
    let in_rows = |one: Growth| within(ledger, moment, one.metric, one.finding);
    let leaks: Vec<_> = own.into_iter().map(in_rows).collect();

    // Reserved addresses are no memory, and the stacks do not tell which were touched.
    let is_resident = |mapped: &&Ranking| {
        let bytes = mapped.total.value.unsigned_abs();
        mapped.metric == Metric::Mapped && resident_in(ledger, Metric::Mapped) >= bytes / 4 * 3
    };
    let held = held.filter(|_| !coverage.missed_frees_of(moment.process.upid));
    let held = held.filter(|held| held.total() >= LEAST_HELD);
    let held = held.map(|held| held.ranking(reader)).transpose()?;
    let mut more = leaks.clone();
    let of_large_row = memory.map(|memory| &*memory.ranking);
    if let Some(memory) = memory.filter(|memory| memory.is_from_faults) {
        let causes = blame(&memory.ranking, LEAST_HELD.max(share));
        more.extend(causes.iter().map(|cause| first_touched(ledger, cause)));
    }
    let rankings = held
        .map(|held| &**held)
        .into_iter()
        .chain(of_large_row.filter(is_resident));
    for ranking in rankings.filter(|ranking| ranking.total.value.unsigned_abs() >= LEAST_HELD) {
        let mut rows = ranking.rows.clone();
        rows.retain(|row| !row.sites.iter().any(|(site, _)| growing.contains(site)));
        let ranking = Ranking::of_rows(ranking.metric, rows);
        let mut causes = blame(&ranking, LEAST_HELD.max(share));
        if !causes.is_empty() {
            causes = blame(&ranking, LEAST_HELD_BESIDE.max(share));
        }
        for cause in &causes {
            let found = within(ledger, moment, ranking.metric, holding(cause));
            more.push(fitted(found, cause, &moment.process));
        }
    }
    if more
        .iter()
        .map(|found| found.bytes)
        .fold(0, u64::saturating_add)
        >= share
    {
        (ledger.findings).retain(|found| found.kind != FindingKind::Live);
    }
    findings::merge(ledger, more);
    let mut all = std::mem::take(&mut ledger.findings);
    // A leak is worth knowing of while it is small, and while its pages are untouched.
    for leak in leaks {
        if !all.iter().any(|kept| kept.text == leak.text) {
            let is_small = leak.bytes < findings::least(ledger.rss);
            let saves = leak.saves.filter(|_| is_small).or(Some(0));
            all.push(Finding { saves, ..leak });
        }
    }
    all.extend(others.into_iter().map(|one| one.finding));
    findings::order(&mut all);
    Ok(all)
}

/// What forked workers gather as they serve, their parent could not have loaded.
fn discount_gathered(ledger: &mut Explanation, processes: &[Process], growth: &[Growth]) {
    let parent_of = |one: &Growth| {
        processes
            .iter()
            .find(|its| its.upid == one.upid)?
            .parent_upid
    };
    let Some(parent) = growth.iter().find_map(parent_of) else {
        return;
    };
    let in_workers = growth.iter().filter(|one| parent_of(one) == Some(parent));
    let gathered = (in_workers.map(|one| one.finding.bytes)).fold(0, u64::saturating_add);
    let children = processes
        .iter()
        .filter(|one| one.parent_upid == Some(parent));
    workers::discount_growth(ledger, gathered, children.count() as u64);
}

/// `found` in other words, if `cause` is no data that the user's code could keep less of.
fn fitted(found: Finding, cause: &Blamed, process: &Process) -> Finding {
    if cause.stacks.rows.iter().all(|row| row.stack.is_import()) {
        return Finding {
            text: format!("is held by the modules that are imported {cause}"),
            remedy: "import a large package only where it is needed".to_owned(),
            saves: None,
            ..found
        };
    }
    let server = Host::of_server(&process.name).filter(|_| cause.stacks.metric != Metric::Mapped);
    match server.and_then(|host| host.on_live_blocks(process.pid)) {
        Some(remedy) => Finding { remedy, ..found },
        None => found,
    }
}

/// The rows in which the bytes of `metric` may lie.
fn rows_of(metric: Metric) -> &'static [&'static str] {
    match metric {
        Metric::Mapped => &["mmap", "shared"],
        _ => &[path::LIVE, path::UNSPLIT, "runtime"],
    }
}

fn resident_in(ledger: &Explanation, metric: Metric) -> u64 {
    (rows_of(metric).iter().map(|row| ledger.resident_under(row))).sum()
}

/// `finding` with its rows. Freeing a block saves only what is resident of it.
fn within(ledger: &Explanation, moment: &Moment, metric: Metric, finding: Finding) -> Finding {
    let rows = rows_of(metric)
        .iter()
        .filter(|row| ledger.resident_under(row) > 0);
    let measured = ledger.stacks.iter().map(|one| (one.stack, one.resident));
    let measured: FxHashMap<_, _> = measured.filter(|_| moment.is_at_end()).collect();
    let resident =
        |&(site, bytes): &(SiteId, u64)| measured.get(&site).map_or(bytes, |&its| bytes.min(its));
    let saves = finding.sites.iter().map(resident);
    Finding {
        rows: rows.map(|&row| row.to_owned()).collect(),
        saves: Some(saves.fold(0, u64::saturating_add)),
        ..finding
    }
}

fn first_touched(ledger: &Explanation, cause: &Blamed) -> Finding {
    let rows = touched::ROWS.into_iter();
    let rows = rows.filter(|row| ledger.resident_under(row) > 0);
    let is_large_bss = |row: &&Entry| path::is_bss(&row.path) && row.resident >= ledger.rss / 100;
    let bss = ledger.entries.iter().filter(is_large_bss);
    let rows = rows
        .map(str::to_owned)
        .chain(bss.map(|row| row.path.clone()));
    let finding = holding(cause);
    Finding {
        text: format!("was first touched {cause}, by an estimate from page faults"),
        rows: rows.collect(),
        saves: Some(finding.bytes),
        ..finding
    }
}

fn holding(cause: &Blamed) -> Finding {
    let (text, remedy) = match (cause.stacks.metric, cause.line.language) {
        (Metric::Mapped, _) => ("is mapped", "map less at a time, or unmap it sooner"),
        (_, Some(_)) => (
            "is in use, and was made",
            "keep less of it at a time: work in batches, bound the cache, or let go of it sooner",
        ),
        _ => (
            "is in use, and was allocated",
            "keep less of it at a time: work in batches, bound the cache, or free it sooner",
        ),
    };
    Finding {
        kind: FindingKind::LiveStacks,
        bytes: cause.stacks.total.value.unsigned_abs(),
        text: format!("{text} {cause}"),
        remedy: remedy.to_owned(),
        sites: cause.sites(),
        ..Finding::default()
    }
}
