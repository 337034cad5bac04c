//! Waits timed without perf events, by the scheduler's counts in procfs.
//!
//! What is neither running nor queueing is blocked, and goes to the stacks at which the thread is
//! found. While a process's CPU clock stands still, none of its threads needs a visit.

use super::Report;
use super::account::{Cause, Times};
use super::sampler::{Engine, MILLISECOND, Round, Turn, started};
use super::stacks::{BlockedStacks, Look};
use crate::family::Family;
use ptally_os::linux::tasks;
use ptally_os::linux::waits::{self, Counters, Status};
use ptally_process::{Pid, Tid};
use rustc_hash::{FxHashMap, FxHashSet};
use std::io;

/// A thread that has run this lately is visited in every round.
const LATELY: u64 = 1000 * MILLISECOND;
/// The others are visited together, and so seldom that it takes half a percent of a core.
const SWEEP_PAUSE_PER_THREAD: u64 = 2 * MILLISECOND;
/// The counts of a thread that runs lag by up to a tick of the kernel.
const LONGEST_LAG: i64 = 10_000_000;

#[derive(Default)]
struct Thread {
    name: String,
    counters: Counters,
    visited: u64,
    ran_at: u64,
    /// Its wait at the last visit.
    cause: Option<Cause>,
    /// The last wait that it was seen in, if that is over, and about how much longer it lasted.
    tail: Option<(Cause, u64)>,
    /// Time blocked that has no cause yet. Lagging counts make it too high, and then too low.
    blocked: i64,
    /// Time in the queue that is not yet counted, and that on a CPU which came with it.
    queued: u64,
    ran: u64,
    /// How often it got a CPU meanwhile.
    turns: u64,
    times: Times,
}

impl Thread {
    /// Counts its wait up to `time`, before which it has not run.
    fn extend(&mut self, time: u64) {
        if let Some(cause) = self.cause.filter(|_| time > self.visited) {
            self.blocked += (time - std::mem::replace(&mut self.visited, time)).cast_signed();
            self.settle(cause);
        }
    }

    /// Shares the time blocked between the wait before and that at `cause`.
    fn settle(&mut self, cause: Cause) {
        let blocked = self.blocked.max(0).cast_unsigned();
        self.blocked = self.blocked.min(0);
        let (before, rest) = self.tail.take().unwrap_or((cause, 0));
        let rest = rest.min(blocked / 2);
        self.times.add(before, rest);
        self.times.add(cause, blocked - rest);
        // After more turns than one, it may have queued anywhere.
        let place = match std::mem::take(&mut self.turns) {
            ..=1 => before,
            _ => Cause::UNKNOWN,
        };
        self.ran = 0;
        self.times
            .add(place.queued(), std::mem::take(&mut self.queued));
    }

    /// Takes in the `counters` of `now`. Returns whether it may have left its wait.
    fn advance(&mut self, counters: Counters, now: u64) -> bool {
        let before = std::mem::replace(&mut self.counters, counters);
        if counters.turns == before.turns && self.cause.is_some() {
            self.extend(now);
            return false;
        }
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.visited, now));
        let ran = counters.running.saturating_sub(before.running);
        let queued = counters.queued.saturating_sub(before.queued);
        self.blocked += elapsed.cast_signed() - (ran + queued).cast_signed();
        (self.ran, self.queued) = (self.ran + ran, self.queued + queued);
        self.turns += counters.turns.saturating_sub(before.turns);
        self.times.running += ran;
        if let Some(cause) = self.cause.take() {
            (self.tail, self.ran_at) = (Some((cause, elapsed / 2)), now);
        }
        true
    }

    /// It ended between its last visit and `now`.
    fn end(&mut self, now: u64) {
        let last_part = now.saturating_sub(self.visited) / 2;
        self.times
            .add(self.cause.take().unwrap_or(Cause::UNKNOWN), last_part);
    }

    fn report(&mut self, pid: Pid, tid: Tid, is_last: bool, reports: &mut Vec<Report>) {
        if is_last && self.blocked > LONGEST_LAG {
            self.settle(Cause::UNKNOWN);
        }
        if is_last || self.ran.cast_signed() > self.blocked {
            self.times
                .add(Cause::UNKNOWN.queued(), std::mem::take(&mut self.queued));
        }
        if !self.times.is_empty() {
            let times = std::mem::take(&mut self.times);
            reports.push(Report::Times(pid, tid, self.name.clone(), times));
        }
    }
}

#[derive(Default)]
struct Process {
    image: Option<[u64; 2]>,
    threads: FxHashMap<Tid, Thread>,
    /// When its threads were last listed, and its CPU clock just before. Both are 0 at first.
    swept: u64,
    clock: u64,
    /// None of its threads ran between the sweep and this time.
    quiet_until: u64,
    /// Whether it ran before the recording did.
    is_old: bool,
}

/// What a round works with.
struct Visit<'a> {
    stacks: &'a mut BlockedStacks,
    reports: &'a mut Vec<Report>,
    /// The children of the threads that have run, each with its parent and that one's image.
    children: Vec<(Pid, Pid, Option<[u64; 2]>)>,
}

impl Process {
    fn round(&mut self, pid: Pid, visit: &mut Visit) -> Round {
        let (now, clock) = (ptally_os::now(), waits::cpu_time(pid));
        if clock == self.clock && clock != 0 {
            self.quiet_until = now;
            return Round::Idle;
        }
        let pause = SWEEP_PAUSE_PER_THREAD * self.threads.len() as u64;
        let is_sweep = now >= self.swept + pause || clock == 0;
        if is_sweep {
            self.find_threads(pid, now);
            (self.swept, self.clock) = (now, clock);
        }
        let is_due = |it: &Thread| is_sweep || it.cause.is_none() || now < it.ran_at + LATELY;
        let due = self.threads.iter().filter(|(_, thread)| is_due(thread));
        let due: Vec<_> = due.map(|(&tid, _)| tid).collect();
        let rounds = due.into_iter().map(|tid| {
            self.visit(pid, tid, visit).unwrap_or_else(|| {
                if let Some(mut thread) = self.threads.remove(&tid) {
                    thread.end(now);
                    thread.report(pid, tid, true, visit.reports);
                }
                Round::Active
            })
        });
        rounds.max().unwrap_or(Round::Active)
    }

    fn find_threads(&mut self, pid: Pid, now: u64) {
        let is_old = std::mem::take(&mut self.is_old);
        for tid in tasks::threads(pid) {
            if !self.threads.contains_key(&tid)
                && let Some(status) = Status::of(tid).filter(|status| status.state != 'Z')
            {
                let counters = is_old.then(|| Counters::of(tid)).flatten();
                let thread = Thread {
                    name: status.name,
                    visited: if is_old {
                        now
                    } else {
                        status.start.clamp(self.swept, now)
                    },
                    counters: counters.unwrap_or_default(),
                    ..Thread::default()
                };
                self.threads.insert(tid, thread);
            }
        }
    }

    /// `None` if the thread has ended.
    fn visit(&mut self, pid: Pid, tid: Tid, visit: &mut Visit) -> Option<Round> {
        let thread = self.threads.get_mut(&tid)?;
        thread.extend(self.quiet_until);
        let (counters, turns_before) = (Counters::of(tid)?, thread.counters.turns);
        if !thread.advance(counters, ptally_os::now()) {
            return Some(Round::Active);
        }
        let status = Status::of(tid)?;
        if status.state == 'Z' {
            if let Some((cause, _)) = thread.tail {
                thread.settle(cause);
            }
            return None;
        }
        if status.image.is_some() && status.image != self.image {
            thread.report(pid, tid, false, visit.reports);
            visit.stacks.forget(pid);
            (visit.reports).push(started(pid, None, thread.visited, &status.name));
            self.image = status.image;
        }
        thread.name = status.name;
        let children = waits::children(tid).into_iter();
        (visit.children).extend(children.map(|child| (child, pid, self.image)));
        if status.state != 'R'
            && let Look::Blocked(sighting) = visit.stacks.look_anew(pid, tid, visit.reports)
            && Counters::of(tid).is_some_and(|after| after.turns == counters.turns)
        {
            thread.settle(sighting.cause);
            thread.cause = Some(sighting.cause);
        }
        Some(match counters.turns == turns_before {
            true => Round::Active,
            false => Round::Missed,
        })
    }
}

fn image_of(pid: Pid) -> Option<[u64; 2]> {
    (tasks::threads(pid).into_iter()).find_map(|tid| Status::of(tid)?.image)
}

#[derive(Default)]
pub(super) struct Polling {
    processes: FxHashMap<Pid, Process>,
    /// The command's process and its image, while that is still a copy of ours.
    held: Option<(Pid, Option<[u64; 2]>)>,
    /// Children that the family leaves out, and those that have ended and are not yet collected.
    ignored: FxHashSet<Pid>,
}

impl Polling {
    /// Follows `pid`, which is held before its exec.
    pub fn at_exec(pid: Pid) -> Self {
        Self {
            held: Some((pid, image_of(pid))),
            ..Self::default()
        }
    }

    /// Follows the running process `root` and its descendants.
    pub fn attach(root: Pid) -> io::Result<(Self, Family)> {
        let mut engine = Self::default();
        engine.add(root, image_of(root), true);
        let family = Family::of(root, |pid| {
            engine.add(pid, image_of(pid), true);
            Ok(true)
        })?;
        engine.ignored = family.left_out().collect();
        Ok((engine, family))
    }

    fn add(&mut self, pid: Pid, image: Option<[u64; 2]>, is_old: bool) {
        let process = Process {
            image,
            is_old,
            ..Process::default()
        };
        self.processes.insert(pid, process);
    }
}

impl Engine for Polling {
    fn round(&mut self, stacks: &mut BlockedStacks, reports: &mut Vec<Report>) -> Round {
        if let Some((pid, ours)) = self.held {
            let image = Status::of(pid.main_thread()).and_then(|status| status.image);
            if image.is_none() || image == ours {
                return Round::Missed;
            }
            self.held = None;
            self.add(pid, ours, true);
        }
        let mut visit = Visit {
            stacks,
            reports,
            children: Vec::new(),
        };
        let mut round = Round::Idle;
        self.processes.retain(|&pid, process| {
            round = round.max(process.round(pid, &mut visit));
            // After an exec by another thread than the first, it has one that is not listed yet.
            let has_ended = process.threads.is_empty()
                && Status::of(pid.main_thread()).is_none_or(|status| status.state == 'Z');
            if has_ended {
                visit.stacks.forget(pid);
                visit.reports.push(Report::Ended(pid, ptally_os::now()));
                self.ignored.insert(pid);
            }
            !has_ended
        });
        for (child, parent, image) in visit.children {
            if !self.processes.contains_key(&child) && !self.ignored.contains(&child) {
                visit
                    .reports
                    .push(started(child, Some(parent), ptally_os::now(), ""));
                self.add(child, image, false);
                round = Round::Missed;
            }
        }
        round
    }

    fn report(&mut self, turn: Turn, reports: &mut Vec<Report>) {
        // Otherwise a later process with the same id would be ignored too.
        if turn.number.is_multiple_of(10) {
            self.ignored
                .retain(|&pid| Counters::of(pid.main_thread()).is_some());
        }
        let count = self.processes.values().map(|it| it.threads.len()).sum();
        let now = ptally_os::now();
        for (&pid, process) in &mut self.processes {
            for (&tid, thread) in &mut process.threads {
                if thread.cause.is_none()
                    || now < thread.ran_at + LATELY
                    || turn.includes(tid, count)
                {
                    thread.extend(process.quiet_until);
                    if turn.is_last
                        && let Some(counters) = Counters::of(tid)
                    {
                        thread.advance(counters, ptally_os::now());
                    }
                    thread.report(pid, tid, turn.is_last, reports);
                }
            }
        }
    }

    fn longest_pause(&self) -> u64 {
        5 * MILLISECOND
    }
}
