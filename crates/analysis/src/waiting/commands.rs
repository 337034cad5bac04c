//! The commands that a program runs, and the lines of its own that wait for them.

use super::{Candidate, Wait, sum};
use ptally_ledger::SiteId;
use ptally_store::{Process, Upid};
use rustc_hash::{FxHashMap, FxHashSet};
use std::iter::successors;

/// A shell and its command are four images. A damaged recording may have a cycle.
const GENERATIONS: usize = 16;

/// Which process runs which.
pub(super) struct Commands {
    parents: FxHashMap<Upid, Upid>,
    /// The processes that are part of a server. The others are commands.
    services: FxHashSet<Upid>,
    /// For how long the commands of each process lived, together.
    lives: FxHashMap<Upid, u64>,
    /// The site and length of each process's longest wait for another in the user's code.
    waits: FxHashMap<Upid, (u64, SiteId)>,
}

impl Commands {
    /// `is_service` tells the threads that a server has all along.
    pub fn of(
        all: &[Candidate],
        processes: &[Process],
        is_service: impl Fn(&Candidate) -> bool,
    ) -> Self {
        let parent = |it: &Process| Some((it.upid, it.parent_upid?));
        let services = all.iter().filter(|one| is_service(one));
        let mut commands = Self {
            parents: processes.iter().filter_map(parent).collect(),
            services: services.map(|one| one.thread.upid).collect(),
            lives: FxHashMap::default(),
            waits: FxHashMap::default(),
        };
        let mut lives = FxHashMap::<_, u64>::default();
        for one in all {
            let upid = one.thread.upid;
            for caller in commands.callers(upid).filter(|_| one.thread.is_main_thread) {
                let life = lives.entry(caller).or_default();
                *life = sum([*life, one.times.total()]);
            }
            for wait in
                (one.waits.iter()).filter(|it| it.stack.is_own() && it.stack.is_for_process())
            {
                let longest = commands.waits.entry(upid).or_insert((0, wait.sites[0]));
                if wait.nanos > longest.0 {
                    *longest = (wait.nanos, wait.sites[0]);
                }
            }
        }
        Self { lives, ..commands }
    }

    /// The processes of which `upid` is a command, the nearest first.
    fn callers(&self, upid: Upid) -> impl Iterator<Item = Upid> {
        let caller = |it: &Upid| {
            self.parents
                .get(it)
                .copied()
                .filter(|_| !self.services.contains(it))
        };
        successors(Some(upid), caller).skip(1).take(GENERATIONS)
    }

    /// Whether `one` runs commands in that `wait`, and does not merely watch over a service.
    pub fn are_awaited(&self, one: &Candidate, wait: &Wait) -> bool {
        let life = self.lives.get(&one.thread.upid);
        wait.stack.is_for_process() && life.is_some_and(|&life| life >= wait.nanos / 2)
    }

    /// Where the user's code waits for the command that `one` is a thread of.
    pub fn caller_of(&self, one: &Candidate) -> Option<SiteId> {
        let mut callers = self.callers(one.thread.upid);
        callers.find_map(|upid| Some(self.waits.get(&upid)?.1))
    }
}
