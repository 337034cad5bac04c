//! One workload of a fleet, and what was last seen of it.

use super::budget::cpu_time;
use super::names::Name;
use crate::live::{self, Depth};
use crate::rollup::{BoundedRows, Rows};
use crate::watch::{Followed, Totals, unix_time};
use ptally_ledger::Explanation;
use ptally_os::cgroup::{Usage, Workload};
use ptally_process::Pid;
use std::cmp::Reverse;
use std::time::{Duration, Instant};

/// A visit is taken to cost this until one is made, and never less.
const LEAST_COST: Duration = Duration::from_millis(1);

pub struct Member {
    pub workload: Workload,
    pub name: Name,
    pub named: Instant,
    /// `None` unless its folder has a charge that is its alone.
    pub usage: Option<Usage>,
    /// When it was first seen.
    pub since: Instant,
    /// Whether it has series of its own, or is folded.
    pub is_served: bool,
    /// `None` until it has been visited, and again when the process that was followed has left.
    pub visit: Option<Visit>,
    visited: Option<Instant>,
    /// The CPU time of that visit.
    cost: Duration,
    rows: BoundedRows,
}

#[derive(Default)]
pub struct Visit {
    pub totals: Totals,
    /// The ledger of one process, unless none could be read or the workload is folded.
    pub followed: Option<Summary>,
    pub unix_time: f64,
    pub duration: Duration,
}

pub struct Summary {
    pub pid: Pid,
    pub rows: Rows,
    pub rss: u64,
    pub swapped: u64,
    pub unproven: u64,
    pub purgeable: Option<u64>,
}

fn resident(pid: Pid) -> u64 {
    Followed::new(pid).resident().unwrap_or(0)
}

impl Member {
    pub fn new(workload: Workload, name: Name, now: Instant) -> Self {
        Self {
            workload,
            name,
            named: now,
            usage: None,
            since: now,
            is_served: false,
            visit: None,
            visited: None,
            cost: LEAST_COST,
            rows: BoundedRows::default(),
        }
    }

    fn followed(&self) -> Option<Pid> {
        Some(self.visit.as_ref()?.followed.as_ref()?.pid)
    }

    /// Reads its charge, and forgets figures of processes that have left.
    pub fn refresh(&mut self) {
        self.usage = self.workload.usage();
        let pids = &self.workload.pids;
        if self.followed().is_some_and(|pid| !pids.contains(&pid)) {
            self.visit = None;
        }
    }

    /// What it is charged, or else its PSS if that is known.
    pub fn size(&self) -> u64 {
        let pss = self.visit.as_ref().map(|visit| visit.totals.pss);
        self.usage.map(|usage| usage.charge).or(pss).unwrap_or(0)
    }

    /// Visiting the most urgent first gives the least mean age for the CPU time: a workload that
    /// costs a hundred times more is visited a tenth as often, and none is left out.
    pub fn urgency(&self, now: Instant) -> f64 {
        let age = now - self.visited.unwrap_or(self.since);
        age.as_secs_f64() / self.cost.as_secs_f64().sqrt()
    }

    pub fn is_never_visited(&self) -> bool {
        self.visited.is_none()
    }

    /// Whether its last visit found no process to read.
    pub fn is_unread(&self) -> bool {
        (self.visit.as_ref()).is_some_and(|visit| visit.totals.processes == 0)
    }

    /// Whether its last visit found only kernel threads and processes that have ended.
    pub fn is_empty(&self) -> bool {
        (self.visit.as_ref())
            .is_some_and(|visit| visit.totals.processes + visit.totals.unreadable == 0)
    }

    /// The RSS of its largest process, and that process.
    pub fn largest(&self) -> Option<(u64, Pid)> {
        self.workload
            .pids
            .iter()
            .map(|&pid| (resident(pid), pid))
            .max()
    }

    /// Reads its processes. One is walked and its ledger returned: `wanted`, or in a workload that
    /// is served the same as before, or else the largest that can be read.
    pub fn visit(&mut self, wanted: Option<Pid>) -> Option<Explanation> {
        let (started, cpu) = (Instant::now(), cpu_time());
        let pids = &self.workload.pids;
        let read = |pid| {
            let process = Followed::new(pid);
            let ledger = live::snapshot(pid, Depth::Blocks).ok();
            // Of a process that ended meanwhile, only a part was seen.
            ledger.filter(|_| !process.has_ended())
        };
        let largest = || {
            let mut by_size = pids.clone();
            by_size.sort_by_cached_key(|&pid| Reverse(resident(pid)));
            by_size.into_iter().find_map(read)
        };
        let ledger = (self.is_served || wanted.is_some())
            .then(|| wanted.or(self.followed()).and_then(read).or_else(largest))
            .flatten();
        self.visit = Some(Visit {
            totals: Totals::of(ledger.as_ref(), pids),
            followed: ledger.as_ref().map(|ledger| Summary {
                pid: ledger.pid,
                rows: self.rows.of(&ledger.entries),
                rss: ledger.rss,
                swapped: ledger.swapped,
                unproven: ledger.unexplained(),
                purgeable: crate::watch::purgeable(ledger),
            }),
            unix_time: unix_time(),
            duration: started.elapsed(),
        });
        self.visited = Some(Instant::now());
        self.cost = cpu_time().saturating_sub(cpu).max(LEAST_COST);
        ledger
    }
}
