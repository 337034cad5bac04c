//! Which process leads the answer, where the user named a pid and its descendants were recorded too.

use crate::coverage::ProcessName;
use ptally_base::units::size;
use ptally_store::{Error, LedgerInfo, Process, Recording, Upid, key};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};

/// Growth is marked from this size, and from this share of the first RSS.
const LEAST_GROWTH: u64 = 8 << 20;
const LEAST_GROWTH_PERCENT: u64 = 5;
/// A parent under this size only starts the programs that matter.
const LAUNCHER: u64 = 16 << 20;

/// Whether an RSS of `high` is well above one of `low`.
pub(crate) fn is_marked(low: u64, high: u64) -> bool {
    high.saturating_sub(low) >= LEAST_GROWTH.max(low / 100 * LEAST_GROWTH_PERCENT)
}

/// Why a process leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Why {
    /// Its RSS rose the most.
    Grew { from: u64, to: u64 },
    /// The user named it.
    Named,
    /// The named one is only its master.
    Largest,
    /// It took the most time.
    Busiest,
}

/// The process that leads. As text, it tells what that is to the named one and how to see another.
#[derive(Clone, Debug)]
pub(crate) struct Lead {
    pub process: Process,
    pub why: Why,
    named: Process,
    /// The first of the others, with its RSS if they are ranked by that.
    other: Option<(Process, Option<u64>)>,
}

/// A process with its RSS when it was found or else at its first ledger, and that of its largest.
struct Candidate<'a> {
    process: &'a Process,
    first: u64,
    most: u64,
}

/// The first image of the process that `record -p` was given.
fn named(recording: &Recording) -> Result<Option<Process>, Error> {
    let Some(pid) = recording.number(key::NAMED_PID)? else {
        return Ok(None);
    };
    let mut all = recording.processes()?.into_iter();
    Ok(all.find(|one| u64::from(one.pid.0) == pid))
}

/// Whether `child` is a fork of `parent`, by its arguments or a title such as `nginx: worker`.
fn is_worker_of(child: &Process, parent: &Process) -> bool {
    let program = parent.name.split(':').next();
    child.cmdline == parent.cmdline
        || (child.name.split_once(':')).is_some_and(|(its, _)| Some(its) == program)
}

impl Lead {
    /// By memory. `None` unless a pid was named, and another process has a ledger.
    pub fn by_memory(recording: &Recording) -> Result<Option<Self>, Error> {
        let Some(named) = named(recording)? else {
            return Ok(None);
        };
        let mut ledgers = recording.ledgers()?;
        ledgers.sort_by_key(|ledger| ledger.ts);
        Ok(Self::among(named, &recording.processes()?, &ledgers))
    }

    /// Selects its process.
    pub fn selector(&self) -> String {
        format!("upid:{}", self.process.upid)
    }

    /// `ledgers` has the oldest first.
    fn among(named: Process, processes: &[Process], ledgers: &[LedgerInfo]) -> Option<Self> {
        let mut sizes = FxHashMap::<Upid, (u64, u64)>::default();
        for ledger in ledgers {
            let (_, most) = sizes.entry(ledger.upid).or_insert((ledger.rss, 0));
            *most = ledger.rss.max(*most);
        }
        let all = processes.iter().filter_map(|process| {
            let &(first, most) = sizes.get(&process.upid)?;
            Some(Candidate {
                process,
                first: process.found.map_or(first, |found| found.rss.min(most)),
                most,
            })
        });
        let mut all: Vec<_> = all.collect();
        all.sort_by_key(|one| Reverse(one.most));
        let largest_other = all.iter().find(|one| one.process.pid != named.pid)?;
        let growth = |one: &&Candidate| one.most - one.first;
        let has_grown = |one: &&Candidate| is_marked(one.first, one.most);
        let is_master = |own: &Candidate| {
            let larger = || all.iter().filter(|one| one.most > own.most);
            let is_pool = larger().filter(|one| one.process.name == largest_other.process.name);
            largest_other.most > own.most
                && (own.most < LAUNCHER
                    || is_pool.count() > 1
                    || larger().any(|one| is_worker_of(one.process, own.process)))
        };
        let own = all.iter().find(|one| one.process.pid == named.pid);
        let (lead, why) = match (all.iter().filter(has_grown).max_by_key(growth), own) {
            (Some(one), _) => {
                let (from, to) = (one.first, one.most);
                (one, Why::Grew { from, to })
            }
            (None, Some(own)) if !is_master(own) => (own, Why::Named),
            _ => (largest_other, Why::Largest),
        };
        let other = all.iter().find(|one| one.process.pid != lead.process.pid);
        Some(Self {
            process: lead.process.clone(),
            why,
            named,
            other: other.map(|one| (one.process.clone(), Some(one.most))),
        })
    }

    /// By time. `busy` has the busiest first. `None` unless a pid was named, and another is busy.
    pub fn by_time(recording: &Recording, busy: &[(Process, u64)]) -> Result<Option<Self>, Error> {
        let (Some(named), Some((process, _))) = (named(recording)?, busy.first()) else {
            return Ok(None);
        };
        let other = busy.iter().find(|(one, _)| one.pid != process.pid);
        Ok((other.is_some() || process.pid != named.pid).then(|| Self {
            process: process.clone(),
            why: Why::Busiest,
            named,
            other: other.map(|(one, _)| (one.clone(), None)),
        }))
    }
}

impl Display for Lead {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (pid, named) = (self.process.pid, ProcessName::from(&self.named));
        let kin = |one: &Process| match one.parent_upid == Some(named.upid) {
            true => "child",
            false => "descendant",
        };
        match pid == named.pid {
            true => write!(f, "Pid {pid} is the process that was named")?,
            false => write!(f, "Pid {pid} is a {} of {named}", kin(&self.process))?,
        }
        f.write_str(match self.why {
            Why::Grew { .. } => ", and grew the most. ",
            Why::Largest => ", and the largest. ",
            Why::Named | Why::Busiest => ". ",
        })?;
        let Some((other, rss)) = &self.other else {
            return write!(f, "`report --process {pid}` shows it alone.");
        };
        write!(f, "`report --process {}` shows ", other.pid)?;
        match (other.pid == named.pid, pid == named.pid) {
            (true, _) => f.write_str("the named one")?,
            (_, true) => write!(f, "its {} {}", kin(other), other.name)?,
            _ => write!(f, "another, {}", other.name)?,
        }
        match rss {
            Some(rss) => write!(f, ", which has {}.", size(*rss)),
            None => f.write_str("."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_process::Pid;
    use ptally_store::{FoundSizes, LedgerId, Reason};

    const MIB: u64 = 1 << 20;

    #[test]
    fn growth_before_a_workers_first_ledger_counts() {
        let process = |id| Process {
            upid: Upid(id),
            pid: Pid(id + 1),
            found: Some(FoundSizes {
                rss: 60 * MIB,
                peak: 60 * MIB,
            }),
            ..Process::default()
        };
        let ledger = |(id, mib): (u32, u64)| LedgerInfo {
            id: LedgerId(0),
            upid: Upid(id),
            ts: 0,
            reason: Reason::Growth,
            rss: mib * MIB,
            pss: 0,
        };
        let ledgers = [(0, 60), (1, 60), (1, 75), (2, 180)].map(ledger);
        let lead = Lead::among(process(0), &[0, 1, 2].map(process), &ledgers).unwrap();
        let (from, to) = (60 * MIB, 180 * MIB);
        assert_eq!(
            (lead.process.upid, lead.why),
            (Upid(2), Why::Grew { from, to })
        );
    }
}
