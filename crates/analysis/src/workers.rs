//! The findings of several processes as one list, in which no page counts twice.

use ptally_base::units::size;
use ptally_ledger::{Explanation, Finding, FindingKind, findings, path};
use ptally_store::{LedgerInfo, Process, Reason, Recording, Upid};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Of a recording, only so many processes are asked, the latest first.
const MOST_PROCESSES: usize = 256;

/// Sums findings that have the same cause and remedy.
#[derive(Default)]
pub(crate) struct Totals(Vec<Total>);

struct Total {
    /// That of the process which has the most.
    largest: Finding,
    private: u64,
    /// Workers share the same pages, so the most that any one shares stands for all.
    shared: u64,
    saves: Option<u64>,
    processes: u64,
    /// The bytes of each so far, if it is about descriptors.
    sizes: BTreeSet<u64>,
}

impl Totals {
    /// Adds `found`, a finding of `ledger`.
    pub fn add(&mut self, ledger: &Explanation, found: &Finding) {
        let private = private_part(ledger, found);
        let is_alike = |total: &Total| {
            let other = &total.largest;
            (other.kind, &other.environment) == (found.kind, &found.environment)
                && (is_about_forks(found) || top_row(other) == top_row(found))
        };
        let Some(total) = self.0.iter_mut().find(|total| is_alike(total)) else {
            return self.0.push(Total {
                largest: found.clone(),
                private,
                shared: found.bytes - private,
                saves: found.saves,
                processes: 1,
                sizes: [found.bytes].into(),
            });
        };
        // A descriptor that was inherited holds the same bytes for each worker.
        let is_of_descriptors = matches!(
            found.kind,
            FindingKind::OpenFiles | FindingKind::SocketBuffers
        );
        if is_of_descriptors && !total.sizes.insert(found.bytes) {
            return;
        }
        total.private = total.private.saturating_add(private);
        total.shared = total.shared.max(found.bytes - private);
        if let Some(more) = found.saves {
            total.saves = Some(more.saturating_add(total.saves.unwrap_or(0)));
        }
        total.processes += 1;
        if found.bytes > total.largest.bytes {
            total.largest = found.clone();
        }
    }

    /// The sums, in order.
    pub fn finish(self) -> Vec<Finding> {
        let sum = |total: Total| {
            let bytes = total.private.saturating_add(total.shared);
            let mut found = total.largest;
            if total.processes > 1 {
                let summed = format!("(summed over {} processes)", total.processes);
                found.text = match found.text.split_once("; ") {
                    Some((what, detail)) => format!("{what} {summed}; in one of them, {detail}"),
                    None => format!("{} {summed}", found.text),
                };
                found.sites.clear();
            }
            // If the largest has no prediction, that of the others would mislead.
            found.saves = found.saves.and(total.saves).map(|saves| saves.min(bytes));
            Finding { bytes, ..found }
        };
        let mut all: Vec<_> = self.0.into_iter().map(sum).collect();
        findings::order(&mut all);
        all
    }
}

/// The bytes of `found` that no other process can have too.
fn private_part(ledger: &Explanation, found: &Finding) -> u64 {
    // What a fork says of live memory is about its private part already.
    if is_about_forks(found) || found.kind == FindingKind::Live || found.rows.is_empty() {
        return found.bytes;
    }
    let is_its = |leaf: &str| found.rows.iter().any(|row| path::is_under(leaf, row));
    let rows = ledger.entries.iter().filter(|entry| is_its(&entry.path));
    let shared = rows.map(|entry| entry.resident - entry.private.unwrap_or(entry.resident));
    found.bytes.saturating_sub(shared.sum())
}

fn top_row(found: &Finding) -> Option<&str> {
    found.rows.first()?.split('/').next()
}

fn is_about_forks(found: &Finding) -> bool {
    matches!(
        found.kind,
        FindingKind::CopyOnWrite | FindingKind::LoadedAfterFork
    )
}

/// Gives `ledger` those of `totals` that are about the processes together, in place of its own part.
pub(crate) fn adopt(ledger: &mut Explanation, totals: &[Finding]) {
    let is_joint =
        |found: &&Finding| is_about_forks(found) || found.kind == FindingKind::SharedMemory;
    for total in totals.iter().filter(is_joint) {
        ledger.findings.retain(|own| match total.kind {
            FindingKind::SharedMemory => !is_in_shared_memory(own),
            kind => own.kind != kind || own.rows.is_empty(),
        });
        ledger.findings.push(Finding {
            rows: Vec::new(),
            ..total.clone()
        });
    }
    findings::order(&mut ledger.findings);
}

/// Whether `found` advises loading before the fork, though one of the `commands` asks for that.
pub(crate) fn is_in_force<'a>(
    found: &Finding,
    mut commands: impl Iterator<Item = &'a str>,
) -> bool {
    found.kind == FindingKind::LoadedAfterFork
        && commands.any(|command| command.split(' ').any(|word| word == "--preload"))
}

/// Takes out of `loaded-after-fork` what each of so many `workers` has `gathered` as it served.
pub(crate) fn discount_growth(ledger: &mut Explanation, gathered: u64, workers: u64) {
    // The finding leaves out the one copy that would stay.
    let gathered = gathered.saturating_mul(workers.saturating_sub(1));
    let least = findings::least(ledger.rss);
    ledger.findings.retain_mut(|found| {
        if found.kind != FindingKind::LoadedAfterFork || gathered == 0 {
            return true;
        }
        found.bytes = found.bytes.saturating_sub(gathered);
        found.saves = found.saves.map(|saves| saves.min(found.bytes));
        found.bytes >= least
    });
}

/// Whether all the bytes of `found` are in segments.
pub(crate) fn is_in_shared_memory(found: &Finding) -> bool {
    !found.rows.is_empty() && found.rows.iter().all(|row| path::is_under(row, "shared"))
}

/// Adds to `ledger`, one of `recording`, what its forked workers fail to share.
///
/// Each worker's last walk while it ran tells. Only workers that ran at one time are added up,
/// since a server may replace them.
pub fn add_forks(recording: &Recording, ledger: &mut Explanation) -> anyhow::Result<()> {
    let processes = recording.select(None)?;
    let children = processes.iter().filter(|one| one.parent_upid.is_some());
    let ends: BTreeMap<Upid, _> = children.map(|one| (one.upid, one.end_ts)).collect();
    let is_wanted = |info: &LedgerInfo| {
        matches!(info.reason, Reason::Growth | Reason::Periodic) && ends.contains_key(&info.upid)
    };
    let walks = recording.ledgers()?.into_iter().filter(is_wanted);
    let last: BTreeMap<Upid, LedgerInfo> = walks.map(|info| (info.upid, info)).collect();
    let mut last: Vec<_> = last.into_values().collect();
    last.sort_by_key(|info| Reverse(info.ts));
    let (mut totals, mut latest_start) = (Totals::default(), 0);
    let (mut private, mut first) = (BTreeMap::new(), None);
    for info in last.iter().take(MOST_PROCESSES) {
        if ends[&info.upid].is_some_and(|end| end <= latest_start) {
            continue;
        }
        let worker = recording.ledger_figures(info.id)?;
        let entries = recording.ledger_entries(info.id)?;
        let own = entries.iter().filter_map(|entry| entry.private);
        private.insert(info.upid, own.fold(0, u64::saturating_add));
        for found in worker.findings.iter().filter(|found| is_about_forks(found)) {
            totals.add(&worker, found);
            let process = processes.iter().find(|one| one.upid == info.upid);
            latest_start = latest_start.max(process.map_or(0, |one| one.start_ts));
            first = first.or(process.map(|process| (process, info.ts)));
        }
    }
    let mut totals = totals.finish();
    if let Some((worker, ts)) = first {
        let remark = on_workers(&processes, worker, ts, &private);
        totals.iter_mut().for_each(|found| found.text += &remark);
        let is_advised = |found: &Finding| !is_in_force(found, [&*worker.cmdline].into_iter());
        ledger.findings.retain(is_advised);
        totals.retain(is_advised);
    }
    adopt(ledger, &totals);
    Ok(())
}

/// Says what a sum is a part of, and who is missing from it: of `worker` and its siblings at `ts`,
/// those that were walked have their `private` bytes.
fn on_workers(all: &[Process], worker: &Process, ts: u64, private: &BTreeMap<Upid, u64>) -> String {
    let siblings = all.iter().filter(|one| {
        let is_running = one.start_ts <= ts && one.end_ts.is_none_or(|end| end >= ts);
        (one.parent_upid, &one.cmdline) == (worker.parent_upid, &worker.cmdline)
            && (is_running || private.contains_key(&one.upid))
    });
    let walked = siblings.clone().filter_map(|one| private.get(&one.upid));
    let held = size(walked.clone().copied().fold(0, u64::saturating_add));
    match (walked.count(), siblings.count()) {
        (_, ..=1) => String::new(),
        (walked, all) if walked == all => {
            format!("; the {all} workers have {held} of private memory")
        }
        (walked, all) => format!(
            "; only {walked} of {all} workers could be walked as they ran, with {held} of private \
             memory, and the rest are not counted"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_ledger::Entry;

    #[test]
    fn workers_that_were_not_walked_are_counted() {
        let all = [1, 2, 3, 4].map(|upid| Process {
            upid: Upid(upid),
            parent_upid: Some(Upid(0)),
            end_ts: (upid == 4).then_some(5),
            ..Process::default()
        });
        let mut private = BTreeMap::from([(Upid(1), 1 << 20), (Upid(2), 2 << 20)]);
        let remark = on_workers(&all, &all[0], 9, &private);
        assert!(remark.contains("only 2 of 3 workers"), "{remark}");
        private.insert(Upid(3), 1 << 20);
        let remark = on_workers(&all, &all[0], 9, &private);
        assert_eq!(remark, "; the 3 workers have 4.0 MiB of private memory");
    }

    #[test]
    fn what_grew_or_is_preloaded_is_not_for_the_parent_to_load() {
        let found = Finding {
            kind: FindingKind::LoadedAfterFork,
            bytes: 100 << 20,
            saves: Some(100 << 20),
            ..Finding::default()
        };
        assert!(is_in_force(&found, ["gunicorn --preload a:b"].into_iter()));
        assert!(!is_in_force(&found, ["gunicorn a:b"].into_iter()));
        let mut ledger = Explanation {
            findings: vec![found],
            ..Explanation::default()
        };
        discount_growth(&mut ledger, 20 << 20, 3);
        assert_eq!(ledger.findings[0].saves, Some(60 << 20));
        discount_growth(&mut ledger, 30 << 20, 3);
        assert_eq!(ledger.findings, []);
    }

    #[test]
    fn what_workers_have_in_common_counts_once() {
        let worker = Explanation {
            entries: vec![Entry {
                path: path::FRAGMENTED.to_owned(),
                resident: 100,
                private: Some(10),
                ..Entry::default()
            }],
            ..Explanation::default()
        };
        let sum = |kind, rows: &[&str], each: [u64; 3]| {
            let mut totals = Totals::default();
            for bytes in each {
                let rows = rows.iter().map(|&row| row.to_owned()).collect();
                totals.add(
                    &worker,
                    &Finding {
                        kind,
                        bytes,
                        rows,
                        ..Finding::default()
                    },
                );
            }
            totals.finish()[0].bytes
        };
        assert_eq!(
            sum(FindingKind::Fragmentation, &[path::FRAGMENTED], [100; 3]),
            120
        );
        assert_eq!(sum(FindingKind::PageTables, &[], [100; 3]), 300);
        assert_eq!(sum(FindingKind::OpenFiles, &[], [100, 7, 100]), 107);
    }
}
