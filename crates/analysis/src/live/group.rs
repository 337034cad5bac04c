//! Totals over several processes. They use PSS, since RSS counts a shared page once for each.

use super::segments::{self, Segment, Segments};
use super::{Depth, Selection, is_gone, ledger_of};
use crate::workers::{self, Totals};
use anyhow::Context;
use ptally_base::Mirror;
use ptally_formats::json;
use ptally_ledger::{Entry, Explanation, Finding, findings, forks, path};
use ptally_os::secrets::Masker;
use ptally_process::{How, Pid, Process, Target};
use serde::{Serialize, Serializer};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The heap of a process is walked for its findings if it has this many private bytes.
const LEAST_WALKED: u64 = 4 << 20;
/// After so many walks, only that of a process with more private bytes than any before is.
const MOST_WALKS: usize = 32;

/// Several processes at one moment. Its fields are keys of `explain --json`.
#[derive(Default, Serialize)]
pub struct Group {
    /// Their PSS, and the rest of their segments.
    pub total: u64,
    /// The PSS of them all.
    pub pss: u64,
    /// The same by top-level row.
    pub pss_by_kind: BTreeMap<String, u64>,
    /// The shared memory that they map, the largest first.
    pub segments: Vec<Segment>,
    /// The findings of them all, summed by cause.
    #[serde(serialize_with = "as_public")]
    pub findings: Vec<Finding>,
    /// The one with the most private bytes first.
    pub processes: Vec<Member>,
    /// Processes that we may not read, and which the totals lack.
    pub unreadable: Vec<Pid>,
    /// How many have a heap that is worth a walk, but were too many. The findings lack theirs.
    pub unwalked: usize,
}

/// One process of a [`Group`].
#[derive(Serialize)]
pub struct Member {
    /// Its id.
    pub pid: Pid,
    /// Its short name.
    pub name: String,
    /// Its arguments, or the title that it wrote over them, without secrets.
    pub title: String,
    /// Its RSS.
    pub rss: u64,
    /// Its PSS.
    pub pss: u64,
    /// What it alone maps outside the segments, if the system tells.
    pub private: Option<u64>,
    /// Its bytes in swap.
    pub swapped: u64,
}

impl Member {
    fn rank(&self) -> u64 {
        self.private.unwrap_or(self.rss)
    }
}

fn as_public<S: Serializer>(findings: &Vec<Finding>, out: S) -> Result<S::Ok, S::Error> {
    Vec::<json::Finding>::of(findings).serialize(out)
}

/// A [`Group`], and ledgers of its processes.
pub struct Survey {
    /// The totals.
    pub group: Group,
    /// The walk of the process that was asked for, or of the one with the most private bytes.
    pub detailed: Explanation,
    /// Those of the rest, if they were asked for.
    pub others: Vec<Explanation>,
}

impl Group {
    /// Reads each selected process once, and details `wanted` if that is given. With `keeps_all`, each
    /// gets a whole ledger.
    pub fn survey(
        selection: &Selection,
        wanted: Option<Pid>,
        keeps_all: bool,
    ) -> anyhow::Result<Survey> {
        let pids = &selection.pids;
        let mut group = Self::default();
        let (mut segments, mut totals) = (Segments::default(), Totals::default());
        let (mut detailed, mut others) = (None::<(u64, Explanation, Depth)>, Vec::new());
        let (mut masker, mut walks, mut failure) = (Masker::default(), 0, None);
        for &pid in pids {
            let target = match ptally_os::open(pid).map_err(anyhow::Error::from) {
                Ok(target) => target,
                Err(error) if wanted == Some(pid) => return Err(error),
                Err(error) => {
                    group.unreadable.extend((!is_gone(&error)).then_some(pid));
                    failure = failure.or(Some(error));
                    continue;
                }
            };
            let regions = target.snapshot().regions.iter();
            let own: u64 = regions
                .filter_map(|r| r.private.min(Some(r.anonymous)))
                .sum();
            let most = detailed.as_ref().map_or(0, |(rank, ..)| *rank);
            let is_large = own >= LEAST_WALKED;
            let is_walked = keeps_all
                || pids.len() == 1
                || wanted == Some(pid)
                || (is_large && (walks < MOST_WALKS || own > most));
            walks += usize::from(is_walked);
            let depth = if is_walked { Depth::Blocks } else { Depth::Map };
            let mut ledger = ledger_of(&target, depth);
            if is_large && !is_walked {
                group.unwalked += 1;
                let of_fork = forks::findings(&Process::new(&target, false), &ledger.entries);
                findings::merge(&mut ledger, of_fork);
            }
            segments.add(&ledger);
            for found in (ledger.findings.iter()).filter(|f| !workers::is_in_shared_memory(f)) {
                totals.add(&ledger, found);
            }
            let rank = group.add(&ledger, &mut masker);
            let rank = if wanted == Some(pid) { u64::MAX } else { rank };
            let other = match detailed.is_none() || rank > most {
                true => detailed.replace((rank, ledger, depth)).map(|old| old.1),
                false => Some(ledger),
            };
            others.extend(other.filter(|_| keeps_all));
        }
        let (_, mut detailed, depth) = match (detailed, failure) {
            (None, Some(error)) => return Err(error),
            (found, _) => found.context("none of these processes runs any longer")?,
        };
        if depth == Depth::Map {
            // If it has ended since, its map is all there is.
            detailed = super::snapshot(detailed.pid, Depth::Blocks).unwrap_or(detailed);
        }
        let segments = segments.finish(selection.shared_memory_charge());
        group.conclude(segments, totals.finish(), &detailed.name);
        Ok(Survey {
            group,
            detailed,
            others,
        })
    }

    /// Returns the new member's rank.
    fn add(&mut self, ledger: &Explanation, masker: &mut Masker) -> u64 {
        let title = ptally_os::title::of(ledger.pid, masker);
        let in_segments = (ledger.entries.iter()).filter(|row| path::is_under(&row.path, "shared"));
        let in_segments = in_segments.filter_map(|row| row.private).sum();
        self.pss += ledger.pss;
        for (kind, bytes) in &ledger.pss_by_kind {
            *self.pss_by_kind.entry(kind.clone()).or_default() += bytes;
        }
        let member = Member {
            pid: ledger.pid,
            name: ledger.name.clone(),
            title: title.unwrap_or_else(|| ledger.name.clone()),
            rss: ledger.rss,
            pss: ledger.pss,
            private: ledger.private.map(|all| all.saturating_sub(in_segments)),
            swapped: ledger.swapped,
        };
        let rank = member.rank();
        self.processes.push(member);
        rank
    }

    fn conclude(&mut self, segments: Vec<Segment>, mut found: Vec<Finding>, program: &str) {
        self.total = self.pss + segments.iter().map(|s| s.resident - s.pss).sum::<u64>();
        found.extend(segments::finding(&segments, self.total, program));
        found.retain(|found| found.bytes >= findings::least(self.total));
        let titles = || self.processes.iter().map(|member| &*member.title);
        found.retain(|found| !workers::is_in_force(found, titles()));
        findings::order(&mut found);
        (self.segments, self.findings) = (segments, found);
        (self.processes).sort_by_key(|member| (Reverse(member.rank()), member.pid));
    }

    /// How much more the segments may hold, of which the kernel did not tell.
    pub fn untold(&self) -> u64 {
        let segments = self.segments.iter().filter(|segment| !segment.is_whole);
        segments.map(|one| one.size.saturating_sub(one.pss)).sum()
    }

    /// Whether it says more than the ledger of one process does.
    pub fn is_more_than_one(&self) -> bool {
        self.processes.len() + self.unreadable.len() > 1
            || self.total - self.pss >= findings::least(self.total)
    }

    /// Shares with the `detailed` ledger what was found of the processes together, and takes what
    /// that has found of their cgroup.
    pub fn exchange_findings(&mut self, detailed: &mut Explanation) {
        let of_cgroup = |found: &&Finding| found.kind == ptally_ledger::FindingKind::NearLimit;
        (self.findings).splice(..0, detailed.findings.iter().filter(of_cgroup).cloned());
        let titles = || self.processes.iter().map(|member| &*member.title);
        (detailed.findings).retain(|found| !workers::is_in_force(found, titles()));
        workers::adopt(detailed, &self.findings);
    }

    /// Rows that sum to `total`. A segment of which the kernel does not tell is estimated.
    pub fn entries(&self) -> Vec<Entry> {
        let mut kinds = self.pss_by_kind.clone();
        let mut entries = Vec::new();
        let mut shared = kinds.remove("shared").unwrap_or(0);
        for segment in &self.segments {
            let own = segment.pss_as_shared.min(shared);
            shared -= own;
            entries.push(Entry {
                path: segment.path.clone(),
                resident: own + segment.resident - segment.pss,
                swapped: segment.swapped,
                how: [How::Estimated, How::Counted][usize::from(segment.is_whole)],
                private: None,
            });
        }
        kinds.insert("shared/other".to_owned(), shared);
        entries.extend(kinds.into_iter().map(|(path, resident)| Entry {
            path,
            resident,
            ..Entry::default()
        }));
        entries.retain(|entry| entry.resident + entry.swapped > 0);
        entries
    }
}
