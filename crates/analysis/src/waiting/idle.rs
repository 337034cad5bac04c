//! Tells the waits in which a thread has nothing to do from those that hold it up.
//!
//! Idleness belongs to a wait: a thread *rests* where it awaits work. Its other waits count,
//! however small a share of its time they are. A thread is idle if it did nothing but rest.

use super::commands::Commands;
use super::{Candidate, DEPTH, Times, Wait, sum};
use crate::stacks::Stack;
use ptally_ledger::SiteId;
use ptally_store::WaitReason::{
    Child, Condition, Disk, Listening, Lock, Other, Pipe, Sleep, Socket, Unknown,
};
use ptally_store::{Process, Upid, Utid};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;

const MILLISECOND: u64 = 1_000_000;
/// An idle thread runs for less than this part of its time.
const QUIET_PARTS: u64 = 50;
/// The waits at one stack are slight below this, in all threads together.
const SLIGHT: u64 = 20 * MILLISECOND;
/// Outside the user's code that grows with the recording, since servers keep house, up to this.
const MOST_SLIGHT: u64 = 1000 * MILLISECOND;
/// A hold-up of this length tells more than the waits of those who only stand by.
pub(super) const HOLD_UP: u64 = 100 * MILLISECOND;
/// So many threads at one stack are a pool. It takes more where they may just as well be at work.
const POOL: u64 = 2;
const DOUBTFUL_POOL: u64 = 8;
/// The source frames that start a plain thread, and a task of an executor. A framework that calls
/// the user's code through more of them is handling a request.
const THREAD_FRAMES: usize = 3;
const TASK_FRAMES: usize = 6;

/// What a wait is to the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bearing {
    /// The thread awaits work.
    Rest,
    /// It is slight, or the thread only stands by while another is held up.
    Aside,
    /// It may be the trouble.
    Counts,
}

/// Whether that is how threads usually wait for work to come.
pub(super) fn is_for_work(stack: &Stack) -> bool {
    let is_for_any = |call: &str| {
        ["accept", "epoll", "select"]
            .iter()
            .any(|it| call.contains(it))
    };
    match stack.reason() {
        _ if stack.is_output() || stack.is_for_process() => false,
        Condition => !stack.is_checkout(),
        Listening | Other => true,
        Socket => stack.call().is_some_and(is_for_any),
        _ => false,
    }
}

/// Whether a rest there may just as well be slow work: a timer's sleep looks like that of a
/// consumer that never finds its queue empty.
fn is_doubtful(stack: &Stack) -> bool {
    stack.is_own() && (matches!(stack.reason(), Sleep | Pipe) || stack.is_for_process())
}

/// The waits of all threads at one stack.
#[derive(Clone, Copy, Default)]
struct Place {
    threads: u64,
    nanos: u64,
    /// Without those of a server's start-up.
    settled: u64,
}

/// Whether `one` is there for most of a recording of that `length`.
fn lasts(one: &Candidate, length: u64) -> bool {
    one.times.total() >= length / 4 * 3
}

/// What one thread is judged against.
struct Scene {
    places: FxHashMap<usize, Place>,
    /// How many threads of a process are at a place.
    peers: FxHashMap<(Upid, usize), u64>,
    /// The processes in which a full queue holds a thread up.
    backlogs: FxHashSet<Upid>,
    commands: Commands,
    length: u64,
    first: Option<Upid>,
    is_server: bool,
    /// Whether a lone process may rest outside a server.
    counts_daemons: bool,
}

impl Scene {
    fn of(all: &[Candidate], processes: &[Process], length: u64) -> Self {
        let mut places = FxHashMap::<_, Place>::default();
        let (mut peers, mut backlogs) = (FxHashMap::<_, u64>::default(), FxHashSet::default());
        for one in all {
            for wait in &one.waits {
                let place = places.entry(wait.place).or_default();
                place.threads = sum([place.threads, one.times.count]);
                place.nanos = sum([place.nanos, wait.nanos]);
                place.settled = sum([place.settled, wait.nanos.saturating_sub(wait.starting)]);
                let peers = peers.entry((one.thread.upid, wait.place)).or_default();
                *peers = sum([*peers, one.times.count]);
                if wait.stack.is_put() && wait.nanos >= HOLD_UP {
                    backlogs.insert(one.thread.upid);
                }
            }
        }
        let is_server = all.iter().any(|one| one.times.of(&[Listening]) > 0);
        let mut scene = Self {
            places,
            peers,
            backlogs,
            commands: Commands::of(all, processes, |one| is_server && lasts(one, length)),
            length,
            first: all.iter().map(|one| one.thread.upid).min(),
            is_server,
            counts_daemons: true,
        };
        // A shell that only waits for such a process would be left to say so alone.
        let told = |one: &Candidate| {
            let waits = one.waits.iter().zip(scene.bearings(one));
            let waits = waits.filter(|it| it.1 == Bearing::Counts && it.0.stack.reason() != Child);
            sum(waits.map(|it| it.0.nanos).chain([one.times.running]))
        };
        scene.counts_daemons = sum(all.iter().map(told)) > length / 10;
        scene
    }

    fn lasts(&self, one: &Candidate) -> bool {
        lasts(one, self.length)
    }

    /// Whether no other thread of its process shares that `wait`. Each worker of a server has its
    /// own background threads.
    fn is_alone(&self, one: &Candidate, wait: &Wait) -> bool {
        self.peers[&(one.thread.upid, wait.place)] == 1
    }

    /// Whether `wait` is likely a step of the consumer that a full queue waits for. A timer sleeps
    /// in its thread's outermost function.
    fn is_consuming(&self, one: &Candidate, wait: &Wait) -> bool {
        let stack = wait.stack;
        self.backlogs.contains(&one.thread.upid) && is_doubtful(stack) && stack.lines.len() > 1
    }

    fn is_slight(&self, one: &Candidate, wait: &Wait) -> bool {
        let place = self.places[&wait.place];
        let callee = wait.stack.via.as_ref().map_or("", |via| &via.name);
        let least = match wait.stack.reason() {
            Unknown => return wait.nanos < one.times.total() / 10,
            // A runtime takes its time to stop its threads.
            _ if callee.rsplit('.').next() == Some("exit") => MOST_SLIGHT,
            _ if wait.stack.is_own() => SLIGHT,
            _ => (self.length / QUIET_PARTS).clamp(2 * SLIGHT, MOST_SLIGHT),
        };
        // A thread that passed through a stack is not one of those who waited there.
        wait.nanos < place.nanos / place.threads.max(1) / 100
            || (place.settled < least && place.nanos < MOST_SLIGHT)
    }

    /// Whether `one` rests in a `wait` that has none of the user's code. It `serves` if it takes
    /// its work from a socket or a queue.
    fn rests_in_library(&self, one: &Candidate, wait: &Wait, serves: bool) -> bool {
        let (stack, threads) = (wait.stack, self.places[&wait.place].threads);
        let (is_for_work, lasts) = (is_for_work(stack), self.lasts(one));
        // Whoever has work to do sleeps, or waits for a child, in the course of it.
        let is_pause = match stack.reason() {
            Sleep | Pipe => !serves || (stack.is_runtime() && one.times.of(&[Listening]) == 0),
            Child => !serves && self.is_server,
            _ => false,
        };
        let is_pooled = threads >= if is_for_work { POOL } else { DOUBTFUL_POOL };
        match one.thread.is_main_thread {
            _ if !is_for_work && !is_pause => false,
            _ if self.is_server && lasts => true,
            _ if stack.reason() == Child => false,
            true => self.is_daemon(one) && (is_pooled || self.counts_daemons),
            // Runtimes and libraries have single threads that wait for a rare event.
            false => is_pooled || is_for_work || lasts,
        }
    }

    /// A process that lasts the whole time, and is not the one that was asked about.
    fn is_daemon(&self, one: &Candidate) -> bool {
        Some(one.thread.upid) != self.first && self.lasts(one)
    }

    /// Whether `one` rests in a `wait` of the user's code, in which it spends nearly all its time.
    fn rests_in_own(&self, one: &Candidate, wait: &Wait) -> bool {
        let (stack, threads) = (wait.stack, self.places[&wait.place].threads);
        let is_outermost = stack.framing() <= THREAD_FRAMES && stack.lines.len() <= 2;
        let is_in_background = self.is_server && self.lasts(one);
        // Such as a main thread that only keeps its server alive.
        let stands_by = is_in_background && is_outermost && self.is_alone(one, wait);
        let may_pool = !one.thread.is_main_thread || self.is_daemon(one);
        let is_pooled = |least, frames| may_pool && threads >= least && stack.framing() <= frames;
        match stack.reason() {
            Other if is_in_background => true,
            Socket => is_for_work(stack) && is_pooled(POOL, TASK_FRAMES),
            _ if is_for_work(stack) => stands_by || is_pooled(POOL, TASK_FRAMES),
            Child => is_in_background && stack.framing() <= THREAD_FRAMES,
            Sleep | Pipe if stands_by => true,
            Sleep | Pipe => self.lasts(one) && is_pooled(DOUBTFUL_POOL, THREAD_FRAMES),
            _ => false,
        }
    }

    /// That of each wait of `one`, whatever holds the others up.
    fn bearings(&self, one: &Candidate) -> Vec<Bearing> {
        let listens = one.times.of(&[Listening]) > 0;
        let takes_work = |wait: &Wait| {
            let stack = wait.stack;
            let is_taking = is_for_work(stack) && stack.reason() != Other && !stack.is_own();
            is_taking && !self.is_slight(one, wait)
        };
        let serves = listens || one.waits.iter().any(takes_work);
        let rests = |wait: &Wait| match wait.stack.reason() {
            Listening => true,
            _ if wait.stack.is_output() || self.is_consuming(one, wait) => false,
            _ if self.commands.are_awaited(one, wait) && (wait.stack.is_own() || listens) => false,
            _ if !wait.stack.is_own() => self.rests_in_library(one, wait, serves),
            _ => !serves && self.is_all_of(one, wait) && self.rests_in_own(one, wait),
        };
        let rests: Vec<_> = one.waits.iter().map(rests).collect();
        let has_rest = rests.contains(&true);
        let bearing = |(wait, rests)| match rests {
            true => Bearing::Rest,
            false if has_rest && self.is_slight(one, wait) => Bearing::Aside,
            false => Bearing::Counts,
        };
        one.waits.iter().zip(rests).map(bearing).collect()
    }

    /// Whether `wait` is nearly all that `one` does. In the user's code nothing else tells a queue of
    /// jobs from one of connections.
    fn is_all_of(&self, one: &Candidate, wait: &Wait) -> bool {
        let blocked = sum(one.waits.iter().map(|it| it.nanos));
        let little = one.times.total() / QUIET_PARTS;
        let is_all = || {
            let others = (one.waits.iter()).filter(|it| it.place != wait.place);
            let others = others.filter(|it| !self.is_slight(one, it));
            sum(others.map(|it| it.nanos).chain([one.settled_running()])) < little
        };
        wait.nanos > blocked / 2 && is_all()
    }

    /// Whether `wait`, which counts, holds the work of `one` up.
    fn holds_up(&self, one: &Candidate, wait: &Wait, stands_by: bool) -> bool {
        let is_held = match wait.stack.reason() {
            Lock | Disk | Pipe => true,
            Socket | Condition => !is_for_work(wait.stack),
            Sleep => !stands_by,
            _ => false,
        };
        is_held && self.places[&wait.place].nanos >= HOLD_UP && !self.is_slight(one, wait)
    }

    /// Whether `one` does nothing but sleep and wait for other threads, all along.
    fn stands_by(&self, one: &Candidate) -> bool {
        let is_passive = |wait: &Wait| match wait.stack.reason() {
            _ if self.is_consuming(one, wait) => false,
            Sleep | Child => wait.stack.framing() <= THREAD_FRAMES,
            Condition => is_for_work(wait.stack) && wait.stack.framing() <= THREAD_FRAMES,
            _ => false,
        };
        let waits = || one.waits.iter().filter(|wait| !self.is_slight(one, wait));
        let passive = sum(waits().filter(|it| is_passive(it)).map(|it| it.nanos));
        let blocked = sum(waits().map(|it| it.nanos));
        self.lasts(one)
            && one.times.of(&[Listening]) == 0
            && passive > sum([blocked, one.settled_running()]) / 10 * 9
    }

    /// Whether `wait`, which counts, holds `one` up in the midst of a request or a job.
    fn delays_work(&self, one: &Candidate, wait: &Wait) -> bool {
        let takes_work = |it: &Wait| {
            is_for_work(it.stack) && it.stack.reason() != Other && !self.is_slight(one, it)
        };
        (self.holds_up(one, wait, false)
            || (wait.stack.is_for_process() && self.places[&wait.place].nanos >= HOLD_UP))
            && (wait.stack.framing() > TASK_FRAMES || one.waits.iter().any(takes_work))
    }

    /// Whether `wait` is all that a background thread does, as in a long poll.
    fn is_background(&self, one: &Candidate, wait: &Wait) -> bool {
        matches!(wait.stack.reason(), Socket | Pipe | Sleep)
            && !wait.stack.is_output()
            && !one.thread.is_main_thread
            && wait.stack.framing() <= THREAD_FRAMES
            && self.is_all_of(one, wait)
    }

    /// Whether `wait`, which counts, takes much of a job's main thread. One that only keeps its
    /// process alive does so in its outermost function, in a plain sleep, or by reading its input.
    fn delays_job(&self, one: &Candidate, wait: &Wait) -> bool {
        let stack = wait.stack;
        let only_sleeps = stack
            .via
            .as_ref()
            .is_none_or(|via| via.name.contains("sleep"));
        let awaits_input = stack.reason() == Pipe && stack.call() == Some("read");
        one.thread.is_main_thread
            && (!awaits_input || self.commands.are_awaited(one, wait))
            && stack.is_own()
            && stack.lines.len() > 1
            && wait.nanos >= self.length / 4
            && (self.holds_up(one, wait, only_sleeps) || stack.is_for_process())
    }

    /// Puts aside the waits of background threads, if a request or a job is held up.
    fn defer_to_work(&self, all: &[Candidate], bearings: &mut [Vec<Bearing>]) {
        let (mut delays, mut jobs) = (FxHashSet::default(), FxHashSet::default());
        for (one, bearings) in all.iter().zip(&*bearings) {
            let waits = one.waits.iter().zip(bearings);
            for (wait, _) in waits.filter(|it| *it.1 == Bearing::Counts) {
                delays.extend(self.delays_work(one, wait).then_some(wait.place));
                jobs.extend(self.delays_job(one, wait).then_some(one.thread.upid));
            }
        }
        for (one, bearings) in all.iter().zip(bearings) {
            let has_job = jobs.contains(&one.thread.upid);
            let defers = has_job || !delays.is_empty();
            // Otherwise a pool, or a thread that came and went, may be doing the work.
            let may_be_any = has_job && !self.backlogs.contains(&one.thread.upid);
            for (wait, bearing) in one.waits.iter().zip(bearings).filter(|_| defers) {
                if *bearing == Bearing::Counts
                    && !delays.contains(&wait.place)
                    && !self.is_consuming(one, wait)
                    && (may_be_any || (self.lasts(one) && self.is_alone(one, wait)))
                    && self.is_background(one, wait)
                {
                    *bearing = Bearing::Aside;
                }
            }
        }
    }

    /// Puts aside the waits of those who stand by, and of pools for their jobs, if others are held up.
    fn defer_to_hold_ups(&self, all: &[Candidate], bearings: &mut [Vec<Bearing>]) {
        let (mut by_process, mut anywhere) = (FxHashMap::<_, u64>::default(), 0);
        let mut own = Vec::with_capacity(all.len());
        for (one, bearings) in all.iter().zip(&*bearings) {
            let stands_by = self.stands_by(one);
            let waits = (one.waits.iter().zip(bearings)).filter(|&(wait, &bearing)| {
                bearing == Bearing::Counts && self.holds_up(one, wait, stands_by)
            });
            let held = sum(waits.map(|it| it.0.nanos));
            let in_process = by_process.entry(one.thread.upid).or_default();
            (*in_process, anywhere) = (sum([*in_process, held]), sum([anywhere, held]));
            own.push((stands_by, held));
        }
        for ((one, bearings), (stands_by, own)) in all.iter().zip(bearings).zip(own) {
            // The commands of a script may just as well follow each other.
            let held = match Some(one.thread.upid) == self.first {
                true => anywhere,
                false => by_process[&one.thread.upid],
            };
            let others = held.saturating_sub(own);
            for (wait, bearing) in one.waits.iter().zip(bearings) {
                let defers = match wait.stack.reason() {
                    // What it has waited out was not at the time of its sleep. It may have begun to
                    // wait a little after the other.
                    Sleep => {
                        stands_by && others > sum([one.times.of(&[Child, Condition]), HOLD_UP / 2])
                    }
                    Child => stands_by && others > 0,
                    Condition if is_for_work(wait.stack) => {
                        let is_pooled = self.places[&wait.place].threads >= POOL
                            && wait.stack.framing() <= TASK_FRAMES;
                        (stands_by && others > 0) || (is_pooled && held > 0)
                    }
                    _ => false,
                };
                if defers && *bearing == Bearing::Counts {
                    *bearing = Bearing::Aside;
                }
            }
        }
    }
}

/// The threads and their waits, sorted out.
#[derive(Default)]
pub(super) struct Split {
    /// Those that tell the most first.
    pub busy: Vec<Times>,
    /// By the stack at which they rest.
    pub idle: Vec<Times>,
    /// That of each site of the busy threads at which they were blocked.
    pub bearings: FxHashMap<SiteId, Bearing>,
    /// The rests that may be slow work, each with its number of threads. The most are first.
    pub doubts: Vec<(Stack, u64)>,
    /// For the busy threads of commands, where the user's code waits for them.
    pub callers: FxHashMap<Utid, SiteId>,
}

/// The stack at which `one` rested for longest, if it is idle.
fn idle_at<'a>(one: &Candidate<'a>, own: &[Bearing], scene: &Scene) -> Option<&'a Stack> {
    let waits = || one.waits.iter().zip(own);
    let rests = || waits().filter(|it| *it.1 == Bearing::Rest).map(|it| it.0);
    let others = || waits().filter(|it| *it.1 != Bearing::Rest).map(|it| it.0);
    let rested = sum(rests().map(|wait| wait.nanos));
    let is_idle = others().all(|wait| scene.is_slight(one, wait))
        && one.settled_running() < one.times.total() / QUIET_PARTS
        && sum(others().map(|wait| wait.nanos).chain([one.times.running])) < rested;
    let longest = rests().max_by_key(|wait| wait.nanos).filter(|_| is_idle)?;
    Some(longest.stack)
}

fn doubts(all: &[Candidate], bearings: &[Vec<Bearing>]) -> Vec<(Stack, u64)> {
    let mut doubts = BTreeMap::new();
    for (one, bearings) in all.iter().zip(bearings) {
        for (wait, &bearing) in one.waits.iter().zip(bearings) {
            if bearing == Bearing::Rest && is_doubtful(wait.stack) {
                let doubt = (doubts.entry(wait.place)).or_insert_with(|| (wait.stack.clone(), 0));
                doubt.1 = sum([doubt.1, one.times.count]);
            }
        }
    }
    let mut doubts: Vec<_> = doubts.into_values().collect();
    doubts.sort_by_key(|it| Reverse(it.1));
    doubts
}

/// `length` is that of the recording.
pub(super) fn split(all: &[Candidate], processes: &[Process], length: u64) -> Split {
    let scene = Scene::of(all, processes, length);
    let mut bearings: Vec<_> = all.iter().map(|one| scene.bearings(one)).collect();
    scene.defer_to_work(all, &mut bearings);
    scene.defer_to_hold_ups(all, &mut bearings);

    let (mut split, mut busy) = (Split::default(), Vec::new());
    split.doubts = doubts(all, &bearings);
    let mut idle = FxHashMap::<String, Vec<&Times>>::default();
    for (one, own) in all.iter().zip(bearings) {
        if let Some(stack) = idle_at(one, &own, &scene) {
            let place = stack.cut(DEPTH / 2).to_string();
            idle.entry(place).or_default().push(&one.times);
            continue;
        }
        let caller = scene.commands.caller_of(one);
        (split.callers).extend(caller.map(|site| (one.thread.utid, site)));
        let mut weight = one.weight;
        for (wait, bearing) in one.waits.iter().zip(own) {
            (split.bearings).extend(wait.sites.iter().map(|&site| (site, bearing)));
            if bearing == Bearing::Counts {
                weight = sum([weight, super::verdict::weight(wait.stack, wait.nanos)]);
            }
        }
        busy.push((Reverse(weight), &one.times));
    }
    busy.sort_by_key(|it| it.0);
    split.busy = busy.into_iter().map(|it| it.1.clone()).collect();
    split.idle = (idle.into_iter())
        .map(|(place, all)| Times::together(place, all))
        .collect();
    split.idle.sort_by_key(|times| {
        (
            times.of(&[Listening]) == 0,
            Reverse(times.count),
            times.threads[0],
        )
    });
    split
}
