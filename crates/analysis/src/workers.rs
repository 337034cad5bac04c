//! The findings of several processes as one list, in which no page counts twice.

use ptally_ledger::{Explanation, Finding, FindingKind, findings, path};
use ptally_store::{LedgerInfo, Reason, Recording, Upid};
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
                found.text += &format!(" (summed over {} processes)", total.processes);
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
    for info in last.iter().take(MOST_PROCESSES) {
        if ends[&info.upid].is_some_and(|end| end <= latest_start) {
            continue;
        }
        let worker = recording.ledger_figures(info.id)?;
        for found in worker.findings.iter().filter(|found| is_about_forks(found)) {
            totals.add(&worker, found);
            let process = processes.iter().find(|one| one.upid == info.upid);
            latest_start = latest_start.max(process.map_or(0, |one| one.start_ts));
        }
    }
    adopt(ledger, &totals.finish());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_ledger::Entry;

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
