//! The PSS of several processes, since RSS counts a shared page once for each.

use crate::live::{self, Depth};
use ptally_ledger::Explanation;
use ptally_process::Pid;
use std::collections::BTreeMap;

/// The top-level rows that have a series of their own.
const KINDS: [&str; 9] = [
    "heap",
    "stacks",
    "runtime",
    "mmap",
    "files",
    "shared",
    "kernel",
    "profiler",
    "unexplained",
];

/// Sums over several processes.
#[derive(Default)]
pub struct Totals {
    /// How many were read.
    pub processes: usize,
    /// How many others we may not read, which the sums lack.
    pub unreadable: usize,
    /// The PSS of them all.
    pub pss: u64,
    /// The same by top-level row.
    pub pss_by_kind: BTreeMap<String, u64>,
}

impl Totals {
    /// Over `pids`, of which `walked` has been read already. No other heap is walked.
    pub(super) fn of(walked: Option<&Explanation>, pids: &[Pid]) -> Self {
        let mut totals = Self::default();
        if let Some(ledger) = walked {
            totals.count(1, ledger.pss, &ledger.pss_by_kind);
        }
        for &pid in (pids.iter()).filter(|&&pid| walked.is_none_or(|ledger| ledger.pid != pid)) {
            match live::snapshot(pid, Depth::Map) {
                Ok(ledger) => totals.count(1, ledger.pss, &ledger.pss_by_kind),
                // A cgroup lists the processes of pid namespaces that we cannot see as 0.
                Err(error) => {
                    totals.unreadable += usize::from(pid.0 == 0 || !live::is_gone(&error))
                }
            }
        }
        totals
    }

    fn count(&mut self, processes: usize, pss: u64, by_kind: &BTreeMap<String, u64>) {
        self.processes += processes;
        self.pss += pss;
        for (kind, bytes) in by_kind {
            *self.pss_by_kind.entry(kind.clone()).or_default() += bytes;
        }
    }

    /// The PSS in a fixed set of rows.
    pub(super) fn by_row(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let own = KINDS.map(|kind| (kind, self.pss_by_kind.get(kind).copied().unwrap_or(0)));
        let others = (self.pss_by_kind.iter()).filter(|(kind, _)| !KINDS.contains(&kind.as_str()));
        own.into_iter()
            .chain([("other", others.map(|(_, bytes)| bytes).sum())])
    }
}

impl std::ops::AddAssign<&Self> for Totals {
    fn add_assign(&mut self, other: &Self) {
        self.count(other.processes, other.pss, &other.pss_by_kind);
        self.unreadable += other.unreadable;
    }
}
