//! Waits timed by the kernel's context-switch records, which an ordinary user may have.
//!
//! They tell when a thread left the CPU, whether it was preempted, and when it came back. They do
//! not tell when it was woken; the scheduler's count of its time in the queue does, as a sum.

use super::Report;
use super::account::{Account, Cause};
use super::sampler::{Engine, MILLISECOND, Round, Turn, started};
use super::stacks::{BlockedStacks, Look, Sighting};
use crate::cpu::open_for_every_thread;
use crate::family::{Family, for_every_thread};
use ptally_os::linux::perf::{Begin, Sampler, SwitchBell, Trigger};
use ptally_os::linux::tasks;
use ptally_os::linux::waits::Counters;
use ptally_os::sampling::{Engine as _, Kind, Record, Switch};
use ptally_process::{Pid, Tid};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::io;

/// A round takes no new look after this time.
const LONGEST_ROUND: u64 = MILLISECOND;
/// The records and the scheduler's count are read at different moments, and may disagree so much.
const MOST_DISAGREEMENT: u64 = 100 * MILLISECOND;
/// A wait for a CPU is reported when it ends, as the kernel's counts are, or once it is this long.
const LONG_PREEMPTION: u64 = 1000 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    Preempted,
    Blocked,
    /// No record has come since we attached, or since some were lost.
    Unknown,
}

struct Thread {
    pid: Pid,
    name: String,
    state: State,
    since: u64,
    /// Its time is in the account up to here.
    counted: u64,
    /// Looks run ahead of the records, so this may be of a wait that is yet to be told.
    sighting: Option<Sighting>,
    /// When a look found that its present wait was over, but for the CPU.
    awake_at: Option<u64>,
    /// When a look found it gone.
    gone_at: Option<u64>,
    is_listed: bool,
    /// Whether it has switched since the last report.
    has_switched: bool,
    /// How much of the scheduler's count of its time in the queue is accounted for.
    queued: Option<u64>,
    account: Account,
}

impl Thread {
    fn new(pid: Pid, name: String, state: State, time: u64, queued: Option<u64>) -> Self {
        Self {
            pid,
            name,
            state,
            since: time,
            counted: time,
            sighting: None,
            awake_at: None,
            gone_at: None,
            is_listed: false,
            has_switched: false,
            queued,
            account: Account::default(),
        }
    }

    /// One that has run before.
    fn found(pid: Pid, tid: Tid, state: State, time: u64) -> Self {
        let queued = Counters::of(tid).map(|counters| counters.queued);
        Self::new(
            pid,
            tasks::name(tid).unwrap_or_default(),
            state,
            time,
            queued,
        )
    }

    fn advance(&mut self, time: u64) -> u64 {
        let before = self.counted;
        self.counted = before.max(time);
        self.counted - before
    }

    /// The cause of the present wait, if it was read wholly before `time`, when that still lasted.
    fn cause_by(&self, time: u64) -> Option<Cause> {
        let sighting = self.sighting.filter(|sighting| sighting.until <= time)?;
        Some(sighting.cause)
    }

    fn wants_look(&self) -> bool {
        matches!(self.state, State::Blocked | State::Unknown)
            && self.sighting.is_none()
            && self.awake_at.is_none()
    }

    /// Returns whether that ended a wait which was not seen.
    fn switch(&mut self, switch: Switch, time: u64) -> bool {
        let (nanos, mut is_missed) = (self.advance(time), false);
        match (self.state, switch) {
            (State::Running, _) | (State::Unknown, Switch::Blocked | Switch::Preempted) => {
                self.account.times.running += nanos;
            }
            (State::Preempted, _) => {
                self.account.times.add(Cause::UNKNOWN.queued(), nanos);
                self.queued = (self.queued).map(|known| known + time.saturating_sub(self.since));
            }
            (State::Blocked | State::Unknown, _) => {
                let cause = self.cause_by(time);
                let end = self.awake_at.map_or(time, |awake| awake.min(time));
                let age = self
                    .sighting
                    .map_or(0, |it| it.from.saturating_sub(self.since));
                let seen = cause.map(|cause| (cause, age));
                self.account
                    .add_wait(seen, end.saturating_sub(self.since), nanos);
                is_missed = cause.is_none();
            }
        }
        self.state = match switch {
            Switch::In => State::Running,
            Switch::Blocked => State::Blocked,
            Switch::Preempted => State::Preempted,
        };
        self.sighting.take_if(|sighting| sighting.from < time);
        (self.since, self.awake_at, self.has_switched) = (time, None, true);
        is_missed
    }

    /// Counts its present state up to `time`, if it is known what that is or there is no later chance.
    fn count_open(&mut self, time: u64, is_last: bool) {
        let is_due = is_last || time.saturating_sub(self.counted) > LONG_PREEMPTION;
        let cause = match (self.state, self.cause_by(time)) {
            (State::Running, _) => None,
            (State::Preempted, _) if is_due => Some(Cause::UNKNOWN.queued()),
            (State::Preempted, _) => return,
            (_, Some(cause)) => Some(cause),
            (State::Unknown, None) if self.awake_at.is_some_and(|awake| awake <= time) => None,
            _ if is_last => Some(Cause::UNKNOWN),
            _ => return,
        };
        let nanos = self.advance(time);
        match cause {
            Some(cause) => self.account.times.add(cause, nanos),
            None => self.account.times.running += nanos,
        }
    }

    fn report(&mut self, tid: Tid, time: u64, is_last: bool, reports: &mut Vec<Report>) {
        self.count_open(time, is_last);
        if std::mem::take(&mut self.has_switched)
            && let Some(known) = self.queued
            && let Some(Counters { queued, .. }) = Counters::of(tid)
        {
            let known = known + self.account.take_out_queueing(queued.saturating_sub(known));
            let least = queued.saturating_sub(MOST_DISAGREEMENT);
            self.queued = Some(known.clamp(least, queued + MOST_DISAGREEMENT / 10));
        }
        let times = self.account.take(is_last);
        if !times.is_empty() {
            reports.push(Report::Times(self.pid, tid, self.name.clone(), times));
        }
    }
}

pub(super) struct Switches {
    events: Sampler,
    /// Without it, waits are only found by looking often.
    bell: Option<SwitchBell>,
    threads: FxHashMap<Tid, Thread>,
    /// How many threads each process has.
    processes: FxHashMap<Pid, usize>,
    /// The threads that may want a look, the first to block first.
    listed: VecDeque<Tid>,
    /// All records up to this time have been followed.
    settled: u64,
    /// Those after it.
    early: Vec<Record>,
    lost: u64,
}

impl Switches {
    /// Follows `pid`, which is held before its exec.
    pub fn at_exec(pid: Pid) -> io::Result<Self> {
        let events = Sampler::open(pid.main_thread(), Trigger::Switches, Begin::AtExec)?;
        Ok(Self::new(events, [pid.main_thread()]))
    }

    /// Follows the running process `root` and its descendants.
    pub fn attach(root: Pid) -> io::Result<(Self, Family)> {
        let (mut events, own) = open_for_every_thread(root, Trigger::Switches)?;
        let mut threads: Vec<_> = own.into_iter().map(|tid| (root, tid)).collect();
        let (mut early, mut heirs) = (Vec::new(), FxHashSet::default());
        let family = Family::of(root, |pid| {
            // One that was forked just now has inherited its parent's events.
            events.drain(&mut |record| {
                if matches!(record.kind, Kind::Started { parent_pid, .. } if parent_pid != record.pid) {
                    heirs.insert(record.pid);
                }
                early.push(record);
            });
            if heirs.contains(&pid) {
                return Ok(false);
            }
            let own = for_every_thread(pid, |tid| events.add(tid))?;
            threads.extend(own.iter().map(|&tid| (pid, tid)));
            Ok(!own.is_empty())
        })?;
        let mut engine = Self::new(events, threads.iter().map(|&(_, tid)| tid));
        engine.early = early;
        for (pid, tid) in threads {
            engine.add(tid, Thread::found(pid, tid, State::Unknown, engine.settled));
        }
        Ok((engine, family))
    }

    fn new(events: Sampler, threads: impl IntoIterator<Item = Tid>) -> Self {
        Self {
            events,
            bell: SwitchBell::open(threads).ok(),
            threads: FxHashMap::default(),
            processes: FxHashMap::default(),
            listed: VecDeque::new(),
            settled: ptally_os::now(),
            early: Vec::new(),
            lost: 0,
        }
    }

    fn add(&mut self, tid: Tid, thread: Thread) {
        let pid = thread.pid;
        if self.threads.insert(tid, thread).is_none() {
            *self.processes.entry(pid).or_default() += 1;
        }
        self.list(tid);
    }

    fn list(&mut self, tid: Tid) {
        if let Some(thread) = self.threads.get_mut(&tid)
            && thread.wants_look()
            && !std::mem::replace(&mut thread.is_listed, true)
        {
            self.listed.push_back(tid);
        }
    }

    /// Reports the rest of a thread, and returns it if it was its process's last.
    fn remove(&mut self, tid: Tid, time: u64, reports: &mut Vec<Report>) -> Option<Thread> {
        let mut thread = self.threads.remove(&tid)?;
        thread.report(tid, time, true, reports);
        let left = self.processes.get_mut(&thread.pid)?;
        *left -= 1;
        (*left == 0).then(|| self.processes.remove(&thread.pid))?;
        Some(thread)
    }

    fn end(&mut self, tid: Tid, time: u64, stacks: &mut BlockedStacks, reports: &mut Vec<Report>) {
        if let Some(Thread { pid, .. }) = self.remove(tid, time, reports) {
            stacks.forget(pid);
            reports.push(Report::Ended(pid, time));
        }
    }

    fn follow(
        &mut self,
        record: Record,
        stacks: &mut BlockedStacks,
        reports: &mut Vec<Report>,
    ) -> Round {
        let Record {
            time,
            pid,
            tid,
            kind,
        } = record;
        match kind {
            Kind::Switched(switch) => {
                // Its start may have been among records that were lost.
                if switch == Switch::Blocked && !self.threads.contains_key(&tid) {
                    if !self.processes.contains_key(&pid) {
                        reports.push(started(pid, None, time, ""));
                    }
                    self.add(tid, Thread::found(pid, tid, State::Running, time));
                }
                let thread = self.threads.get_mut(&tid);
                let is_missed = thread.is_some_and(|thread| thread.switch(switch, time));
                if switch == Switch::Blocked {
                    self.list(tid);
                }
                return if is_missed {
                    Round::Missed
                } else {
                    Round::Active
                };
            }
            Kind::Started {
                parent_pid,
                parent_tid,
            } if !self.threads.contains_key(&tid) => {
                let parent = self.threads.get(&parent_tid);
                let name = parent.map(|it| it.name.clone()).unwrap_or_default();
                if pid != parent_pid {
                    reports.push(started(pid, Some(parent_pid), time, &name));
                }
                self.add(tid, Thread::new(pid, name, State::Preempted, time, Some(0)));
                return Round::Missed;
            }
            Kind::Executed(name) => {
                // Another thread than the first takes on the first's id.
                let own = (self.threads.iter()).filter(|(_, thread)| thread.pid == pid);
                for old in own.map(|(&tid, _)| tid).collect::<Vec<_>>() {
                    self.remove(old, time, reports);
                }
                stacks.forget(pid);
                reports.push(started(pid, None, time, &name));
                let queued = Counters::of(tid).map(|counters| counters.queued);
                self.add(tid, Thread::new(pid, name, State::Running, time, queued));
                return Round::Missed;
            }
            Kind::Named(name) => {
                if let Some(thread) = self.threads.get_mut(&tid) {
                    thread.name = name;
                }
            }
            Kind::Mapped(mapping) if mapping.inode != 0 => stacks.note_new_code(pid),
            Kind::Ended => self.end(tid, time, stacks, reports),
            Kind::Lost(count) => self.lose(count, time),
            _ => {}
        }
        Round::Active
    }

    /// Since the last round, any thread may have done anything.
    fn lose(&mut self, count: u64, time: u64) {
        self.lost += count;
        for (&tid, thread) in &mut self.threads {
            thread.count_open(self.settled, true);
            let unseen = thread.advance(time);
            thread.account.times.add(Cause::UNKNOWN, unseen);
            (thread.state, thread.since) = (State::Unknown, time);
            (thread.sighting, thread.awake_at) = (None, None);
            if !std::mem::replace(&mut thread.is_listed, true) {
                self.listed.push_back(tid);
            }
        }
    }

    fn look(&mut self, tid: Tid, stacks: &mut BlockedStacks, reports: &mut Vec<Report>) {
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        thread.is_listed = false;
        if thread.wants_look() {
            match stacks.look(thread.pid, tid, reports) {
                Look::Blocked(sighting) => thread.sighting = Some(sighting),
                Look::Awake => thread.awake_at = Some(ptally_os::now()),
                Look::Gone => thread.gone_at = Some(ptally_os::now()),
            }
        }
    }
}

impl Engine for Switches {
    fn round(&mut self, stacks: &mut BlockedStacks, reports: &mut Vec<Report>) -> Round {
        let (now, mut records) = (ptally_os::now(), std::mem::take(&mut self.early));
        self.events.drain(&mut |record| records.push(record));
        records.sort_by_key(|record| record.time);
        self.early = records.split_off(records.partition_point(|record| record.time <= now));
        let followed = (records.into_iter()).map(|record| self.follow(record, stacks, reports));
        let mut round = followed.max().unwrap_or(Round::Idle);
        self.settled = now;
        let deadline = ptally_os::now() + LONGEST_ROUND;
        while let Some(tid) = self.listed.pop_front() {
            self.look(tid, stacks, reports);
            round = round.max(Round::Active);
            if ptally_os::now() > deadline {
                return Round::Behind;
            }
        }
        round
    }

    fn report(&mut self, turn: Turn, reports: &mut Vec<Report>) {
        let (count, mut gone) = (self.threads.len(), Vec::new());
        for (&tid, thread) in &mut self.threads {
            let is_asleep = thread.state == State::Blocked || thread.sighting.is_some();
            let has_news = thread.has_switched || thread.account.has_missed_waits();
            if thread.gone_at.is_some_and(|at| at < self.settled) {
                // The record of its end was lost.
                gone.push((tid, thread.counted));
            } else if has_news || !is_asleep || turn.includes(tid, count) {
                // No record will confirm the looks of the last round.
                let seen = thread
                    .sighting
                    .filter(|_| turn.is_last)
                    .map_or(0, |it| it.until);
                thread.report(tid, self.settled.max(seen), turn.is_last, reports);
            }
        }
        for (tid, time) in gone {
            let last = self.remove(tid, time, reports);
            reports.extend(last.map(|thread| Report::Ended(thread.pid, time)));
        }
        if turn.is_last && self.lost > 0 {
            let text = format!(
                "{} context switches were lost, since ptally fell behind; that time counts as unknown",
                self.lost
            );
            reports.push(Report::Note(None, text));
        }
    }

    fn bell(&mut self) -> Option<&mut SwitchBell> {
        self.bell.as_mut()
    }

    fn longest_pause(&self) -> u64 {
        20 * MILLISECOND
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_store::{CallsiteId, WaitReason};

    const LOCK: Cause = Cause {
        stack: Some(CallsiteId(1)),
        reason: WaitReason::Lock,
    };

    /// The thread is blocked from 10 to 20 and from 30 to 9030, and a look takes `from` to `until`.
    fn waits(from: u64, until: u64) -> Vec<(Cause, u64)> {
        let mut thread = Thread::new(Pid(1), String::new(), State::Running, 0, None);
        thread.switch(Switch::Blocked, 10);
        thread.sighting = Some(Sighting {
            cause: LOCK,
            from,
            until,
        });
        for (switch, time) in [(Switch::In, 20), (Switch::Blocked, 30), (Switch::In, 9030)] {
            thread.switch(switch, time);
        }
        let times = thread.account.take(true);
        assert_eq!(times.running, 20);
        times.waits
    }

    #[test]
    fn a_stack_counts_only_for_the_wait_within_which_it_was_read() {
        assert_eq!(waits(12, 18), [(LOCK, 10), (Cause::UNKNOWN, 9000)]);
        assert_eq!(waits(32, 38), [(LOCK, 9000), (Cause::UNKNOWN, 10)]);
        for (from, until) in [(12, 22), (18, 32), (28, 38)] {
            assert_eq!(waits(from, until), [(Cause::UNKNOWN, 9010)]);
        }
    }
}
