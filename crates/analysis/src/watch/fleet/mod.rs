//! Every container and service below a cgroup, within one budget of CPU time.
//!
//! Each poll scans the folders, which is cheap and tells who is there and what each is charged.
//! What is left of the budget goes to visits, which read a workload's processes.

mod budget;
mod member;
mod names;
mod series;

use super::{Poll, Totals, unix_time};
use budget::{Budget, cpu_time};
use member::Member;
use names::Directory;
use ptally_ledger::Explanation;
use ptally_os::cgroup::Cgroup;
use ptally_process::Pid;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Scans and pages get a third of the budget, so that a costly visit does not hold them up.
const BUDGET_PER_SCAN: f64 = 3.0;
/// The budget of this long can be saved up, or of one period if that is longer.
const SAVED: Duration = Duration::from_secs(10);
/// A container can be renamed.
const NAME_LASTS: Duration = Duration::from_secs(60);
/// A folded workload takes the place of one that is served when it is this many times as large.
const TENURE: u64 = 2;

/// How a fleet is watched.
pub struct Settings {
    /// The least time between polls.
    pub period: Duration,
    /// The share of one core that ptally may use.
    pub share: f64,
    /// So many workloads have series of their own.
    pub most_served: usize,
    /// Where the host's files are.
    pub host_root: PathBuf,
}

/// The workloads below a cgroup.
pub struct Fleet {
    /// As the user named it. Its folder may be made anew.
    parent_name: String,
    parent: Cgroup,
    settings: Settings,
    budget: Budget,
    /// The oldest first.
    members: Vec<Member>,
    unlisted: usize,
    /// Seconds since 1970.
    scanned: f64,
    first_scan: Option<Instant>,
    /// The process that the gauges without a workload's labels are of.
    leader: Option<Pid>,
    /// The CPU time of the last poll, without its visits.
    overhead: Duration,
    page: String,
}

impl Fleet {
    /// `None` unless `name` is a cgroup that holds others.
    pub fn below(name: &str, settings: Settings) -> Option<Self> {
        let parent = Cgroup::find(name).filter(|cgroup| cgroup.workloads().is_parent)?;
        Some(Self {
            parent_name: name.to_owned(),
            parent,
            budget: Budget::new(settings.share, settings.period.max(SAVED)),
            settings,
            members: Vec::new(),
            unlisted: 0,
            scanned: 0.0,
            first_scan: None,
            leader: None,
            overhead: Duration::ZERO,
            page: String::new(),
        })
    }

    /// The series of the last poll.
    pub fn page(&self) -> &str {
        &self.page
    }

    /// The time from the last poll to the next.
    pub fn period(&self) -> Duration {
        let affordable = self.overhead.mul_f64(BUDGET_PER_SCAN / self.settings.share);
        self.settings.period.max(affordable)
    }

    /// Scans, and makes the visits that the budget allows. `whole` is kept up as the poll of the
    /// parent cgroup: the ledger of its largest process, and totals over all.
    pub fn poll(&mut self, whole: &mut Option<Poll>) {
        let (is_first, started) = (self.first_scan.is_none(), cpu_time());
        self.scan();
        let (scanned, now) = (cpu_time(), Instant::now());
        if self.leader.is_none() && (is_first || self.budget.allows()) {
            self.elect(whole);
        }
        let mut order: Vec<_> = (0..self.members.len()).collect();
        order.sort_by_key(|&index| Reverse(self.members[index].size()));
        let urgency = |index: &usize| self.members[*index].urgency(now);
        order.sort_by(|one, other| urgency(other).total_cmp(&urgency(one)));
        // One that has just been visited comes last, and is not due.
        order.retain(|index| urgency(index) > 0.0);
        for index in order {
            if !self.budget.allows() {
                break;
            }
            let pids = &self.members[index].workload.pids;
            let leader = self.leader.filter(|pid| pids.contains(pid));
            let ledger = self.members[index].visit(leader);
            if leader.is_some() {
                self.leader = None;
                if let Some(ledger) = ledger.filter(|ledger| Some(ledger.pid) == leader) {
                    self.lead(index, ledger, whole);
                }
            }
        }
        let visited = cpu_time();
        if self.members.iter().all(Member::is_unread) {
            *whole = None;
        }
        if let Some(whole) = whole {
            whole.group = self.totals();
        }
        self.page = series::page(self);
        self.overhead = (scanned - started) + (cpu_time() - visited);
    }

    fn scan(&mut self) {
        if !self.parent.folder().exists()
            && let Some(again) = Cgroup::find(&self.parent_name)
        {
            self.parent = again;
        }
        let (workloads, now) = (self.parent.workloads(), Instant::now());
        (self.unlisted, self.scanned) = (workloads.unlisted, unix_time());
        self.first_scan.get_or_insert(now);
        let by_folder = |member: Member| (member.workload.cgroup.folder().to_owned(), member);
        let mut known: BTreeMap<_, _> = self.members.drain(..).map(by_folder).collect();
        let (mut directory, own) = (Directory::new(&self.settings.host_root), Pid::own());
        for mut workload in workloads.found {
            workload.pids.retain(|&pid| pid != own);
            if workload.pids.is_empty() {
                continue;
            }
            let mut member = match known.remove(workload.cgroup.folder()) {
                Some(mut member) => {
                    if member.name.is_stand_in || now - member.named > NAME_LASTS {
                        let name = directory.name(&workload);
                        if member.name.is_stand_in || !name.is_stand_in {
                            member.name = name;
                        }
                        member.named = now;
                    }
                    member.workload = workload;
                    member
                }
                None => {
                    let name = directory.name(&workload);
                    Member::new(workload, name, now)
                }
            };
            member.refresh();
            self.members.push(member);
        }
        let members = &mut self.members;
        members.sort_by_cached_key(|member| {
            (member.since, member.workload.cgroup.folder().to_owned())
        });
        let is_there = |pid: &Pid| {
            members
                .iter()
                .any(|member| member.workload.pids.contains(pid))
        };
        self.leader = self.leader.filter(is_there);

        let mut ranked: Vec<_> = members.iter_mut().collect();
        ranked.sort_by_key(|member| {
            let tenure = if member.is_served { TENURE } else { 1 };
            (
                member.is_empty(),
                Reverse(member.size().saturating_mul(tenure)),
            )
        });
        for (place, member) in ranked.into_iter().enumerate() {
            member.is_served = place < self.settings.most_served;
        }
    }

    /// Makes the largest process that can be read the leader.
    fn elect(&mut self, whole: &mut Option<Poll>) {
        let members = self.members.iter().enumerate();
        let mut candidates: Vec<_> = (members.filter(|(_, member)| !member.is_unread()))
            .filter_map(|(index, member)| Some((member.largest()?, index)))
            .collect();
        candidates.sort_unstable();
        for ((_, pid), index) in candidates.into_iter().rev() {
            if let Some(ledger) = self.members[index].visit(Some(pid)) {
                return self.lead(index, ledger, whole);
            }
        }
    }

    /// Takes the process of `ledger`, from a visit to the member at `index`, for the leader.
    fn lead(&mut self, index: usize, mut ledger: Explanation, whole: &mut Option<Poll>) {
        crate::live::relate_to(Some(&self.parent), &mut ledger);
        self.leader = Some(ledger.pid);
        *whole = self.members[index].visit.as_ref().map(|visit| Poll {
            ledger,
            group: None,
            unix_time: visit.unix_time,
            cost: visit.duration,
        });
    }

    /// `None` until all that were there at the start have been visited, lest that look like growth.
    fn totals(&self) -> Option<Totals> {
        let mut totals = Totals::default();
        for member in &self.members {
            match &member.visit {
                Some(visit) => totals += &visit.totals,
                None if member.is_never_visited() && Some(member.since) == self.first_scan => {
                    return None;
                }
                None => {}
            }
        }
        Some(totals)
    }
}
