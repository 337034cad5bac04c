//! The commands that a program runs, and the lines of its own that wait for them.

use super::{Candidate, Wait, sum};
use ptally_ledger::SiteId;
use ptally_store::WaitReason::Pipe;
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
    /// Each process's most telling wait for another, with its rank.
    waits: FxHashMap<Upid, ((bool, bool, u64), SiteId)>,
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
        }
        commands.lives = lives;
        for one in all {
            // A shell's own stack tells nothing, and a server's tells which of its functions waits.
            let (upid, is_service) = (one.thread.upid, is_service(one));
            for wait in &one.waits {
                let (is_own, is_certain) = (wait.stack.is_own(), wait.stack.is_for_process());
                if (is_own && is_certain)
                    || ((is_own || is_service) && commands.are_awaited(one, wait))
                {
                    let found = ((is_own, is_certain, wait.nanos), wait.sites[0]);
                    let best = commands.waits.entry(upid).or_insert(found);
                    *best = found.max(*best);
                }
            }
        }
        commands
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

    /// Whether `one` runs commands in that `wait`, and does not merely watch over a service. After
    /// `popen`, it waits for them by reading their output.
    pub fn are_awaited(&self, one: &Candidate, wait: &Wait) -> bool {
        let life = self.lives.get(&one.thread.upid);
        let reads = wait.stack.reason() == Pipe && wait.stack.call() == Some("read");
        (wait.stack.is_for_process() || reads) && life.is_some_and(|&life| life >= wait.nanos / 2)
    }

    /// Where the user's code, or else a server's, waits for the command that `one` is a thread of.
    pub fn caller_of(&self, one: &Candidate) -> Option<SiteId> {
        let mut callers = self.callers(one.thread.upid);
        callers.find_map(|upid| Some(self.waits.get(&upid)?.1))
    }
}
