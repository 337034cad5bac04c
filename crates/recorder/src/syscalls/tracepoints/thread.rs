//! One thread's calls: pairs their beginnings with their ends, and settles their stacks.

use super::Doubts;
use super::pace::Pace;
use super::walks::{Found, Layout, Walker};
use crate::syscalls::reports::{Feed, Report, Tally};
use crate::syscalls::{Call, Outcome, Thread};
use crate::unwind::Start;
use ptally_os::linux::perf::calls::{Entry, FewRegisters, record_time};
use ptally_os::linux::tasks::{self, Standing};
use ptally_store::CallsiteId;
use rustc_hash::FxHashMap;

const MOST_CONTINUATIONS: usize = 4096;
/// A call that is still at work at the first look may have gone to sleep by a later one.
const MOST_LOOKS: u8 = 3;

/// What the threads share.
pub(super) struct Common {
    pub walker: Walker,
    pub feed: Feed,
    pub pace: Pace,
    pub doubts: Doubts,
}

/// A cut stack, and its stack pointer.
type Inner = (CallsiteId, u64);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stack {
    Settled(CallsiteId),
    /// A later call may yet show how it goes on.
    Cut(Inner),
}

/// The thread's latest call.
struct Latest {
    call: Call,
    began: u64,
    registers: Option<FewRegisters>,
    short: Option<Found>,
    /// From a long copy, or from the stack itself.
    long: Option<Found>,
    /// How often the stack itself was looked at.
    looks: u8,
    end: Option<(Outcome, u64)>,
}

impl Latest {
    fn new(number: u64, compat: bool, began: u64, registers: Option<FewRegisters>) -> Self {
        Self {
            call: Call::new(number, [0; _], compat),
            began,
            registers,
            short: None,
            long: None,
            looks: 0,
            end: None,
        }
    }

    fn best(&self) -> Option<Found> {
        (self.short.filter(|short| !short.is_cut))
            .or(self.long)
            .or(self.short)
    }

    /// Whether a signal ended it. That may have been one that ends the thread, or a tracer's.
    fn is_interrupted(&self) -> bool {
        matches!(self.end, Some((Outcome::Error(errno), _))
            if errno.is_restart() || errno.0 == libc::EINTR)
    }
}

pub(super) struct ThreadCalls {
    pub id: Thread,
    pub name: String,
    /// From when its calls count, if it ran before the recording.
    pub joined: u64,
    /// From when its calls are a tracer's.
    pub taken: Option<u64>,
    /// Whether it has yet to exec the command, and so runs ptally's code.
    pub is_ours: bool,
    has_called: bool,
    is_named: bool,
    latest: Option<Latest>,
    /// The CPU on which its latest call woke a reader.
    rang_on: Option<i32>,
    /// By CPU, the event whose exits count. A thread that starts while we attach can both inherit
    /// events and be given some.
    exit_events: FxHashMap<i32, u64>,
    /// The whole stack that last began with each cut one.
    continuations: FxHashMap<Inner, CallsiteId>,
    /// By stack, number and interface; with whether they have waited through a report.
    tallies: FxHashMap<(Stack, u64, bool), (Tally, bool)>,
}

impl ThreadCalls {
    pub fn new(id: Thread, name: String) -> Self {
        Self {
            id,
            name,
            joined: 0,
            taken: None,
            is_ours: false,
            has_called: false,
            is_named: false,
            latest: None,
            rang_on: None,
            exit_events: FxHashMap::default(),
            continuations: FxHashMap::default(),
            tallies: FxHashMap::default(),
        }
    }

    pub fn is_taken(&self, time: u64) -> bool {
        self.taken.is_some_and(|taken| taken <= time)
    }

    pub fn is_in_exec(&self) -> bool {
        (self.latest.as_ref()).is_some_and(|latest| latest.end.is_none() && latest.call.is_exec())
    }

    pub fn has_figures(&self) -> bool {
        !self.tallies.is_empty()
    }

    pub fn rename(&mut self, name: String, common: &mut Common) {
        self.report(common, false);
        (self.name, self.is_named) = (name, false);
    }

    pub fn ring(&mut self, time: u64, cpu: i32, common: &mut Common) {
        if self.latest.as_ref().is_some_and(|it| it.end.is_some()) {
            self.count_latest(time, common);
        }
        self.rang_on = Some(cpu);
    }

    pub fn enter(
        &mut self,
        time: u64,
        entry: Entry,
        copy: &[u8],
        layout: &mut Layout,
        common: &mut Common,
    ) {
        let is_another =
            |latest: &Latest| latest.end.is_some() || latest.call.number != entry.number;
        if self.latest.as_ref().is_some_and(is_another) {
            self.count_latest(time, common);
        }
        self.has_called = true;
        let new = || Latest::new(entry.number, entry.compat, time, entry.registers);
        let latest = self.latest.get_or_insert_with(new);
        latest.began = time;
        let Some(registers) = entry.registers.filter(|_| !self.is_ours) else {
            return;
        };
        if !entry.is_long {
            latest.short = Some(common.walker.walk(layout, &registers, copy));
        } else if latest.long.is_none() && latest.short.is_none_or(|short| short.is_cut) {
            latest.long = Some(common.walker.walk(layout, &registers, copy));
        }
    }

    /// Counts the thread's calls from now on, and takes up the one that it is in, if any.
    pub fn join(&mut self, layout: &Layout, walker: &mut Walker) {
        let (tid, time) = (self.id.tid, record_time());
        self.joined = time;
        if let Some(standing @ Standing::InCall { number, sp, pc }) = tasks::standing(tid) {
            let start = Start::Blocked { in_call: true };
            let found = walker.walk_in_place(layout, tid, &FewRegisters::at(sp, pc), start);
            let mut latest = Latest::new(number, false, time, None);
            latest.long = (tasks::standing(tid) == Some(standing)).then_some(found);
            (self.latest, self.has_called) = (Some(latest), true);
        }
    }

    pub fn leave(
        &mut self,
        time: u64,
        [number, value]: [i64; 2],
        (cpu, event): (i32, u64),
        common: &mut Common,
    ) {
        const LARGEST_ERRNO: i64 = 4095;
        if *self.exit_events.entry(cpu).or_insert(event) != event {
            return;
        }
        let has_failed = (-LARGEST_ERRNO..0).contains(&value);
        let end = Some((Outcome::new(value, has_failed), time));
        match &mut self.latest {
            Some(open)
                if open.end.is_none() && (number < 0 || open.call.number == number as u64) =>
            {
                open.end = end
            }
            // It returns from the clone or the exec that made it.
            _ if !self.has_called && !has_failed => {}
            // A seccomp filter refused the call before it began, or its beginning was lost.
            _ => {
                self.count_latest(time, common);
                let unseen = Latest::new(number as u64, false, time, None);
                self.latest = Some(Latest { end, ..unseen });
                common.doubts.cut += 1;
            }
        }
        self.has_called = true;
    }

    /// Completes the latest call's stack from the stack itself, if the thread has not run since.
    /// `is_held` tells whether a reader still has the CPU on which the call woke it.
    pub fn look_in_place(
        &mut self,
        layout: &Layout,
        walker: &mut Walker,
        is_held: impl Fn(i32) -> bool,
    ) -> Option<()> {
        let (tid, latest) = (self.id.tid, self.latest.as_mut()?);
        let (cut, registers) = (latest.best().filter(|best| best.is_cut)?, latest.registers?);
        let (rang_on, is_open) = (
            self.rang_on.filter(|&cpu| is_held(cpu)),
            latest.end.is_none(),
        );
        (latest.looks < MOST_LOOKS && (rang_on.is_some() || is_open)).then_some(())?;
        latest.looks += 1;
        let whole = walker.walk_in_place(layout, tid, &registers, Start::InCall);
        let has_stood = match tasks::standing(tid)? {
            Standing::InCall { number, sp, pc } => {
                is_open && (number, sp, pc) == (latest.call.number, registers.sp(), registers.pc())
            }
            Standing::Runnable { cpu } => rang_on == Some(cpu) && is_held(cpu),
        };
        (has_stood && !whole.is_cut && walker.continues(whole.stack, cut.stack))
            .then(|| latest.long = Some(whole))
    }

    pub fn awaits_look(&self) -> bool {
        let is_cut = |latest: &Latest| latest.best().is_some_and(|best| best.is_cut);
        (self.latest.as_ref()).is_some_and(|it| {
            it.end.is_none() && it.registers.is_some() && it.looks < MOST_LOOKS && is_cut(it)
        })
    }

    /// Counts the latest call if all is known of it.
    pub fn settle(&mut self, time: u64, common: &mut Common) {
        if (self.latest.as_ref()).is_some_and(|it| it.end.is_some() && !it.is_interrupted()) {
            self.count_latest(time, common);
        }
    }

    /// Reports all, as the thread ends at `time` or is no longer followed here.
    pub fn close(&mut self, time: u64, common: &mut Common) {
        let is_taken = self.is_taken(time);
        // The tracer's arrival interrupted it, and the tracer counts it when it is made again.
        self.latest.take_if(|it| is_taken && it.is_interrupted());
        if let Some(latest) = self.latest.as_mut().filter(|it| it.is_interrupted()) {
            latest.end = latest.end.map(|(_, at)| (Outcome::NeverReturned, at));
        }
        self.count_latest(time, common);
        self.report(common, true);
    }

    fn count_latest(&mut self, time: u64, common: &mut Common) {
        self.rang_on = None;
        let Some(latest) = self.latest.take().filter(|_| !self.is_ours) else {
            return;
        };
        let (stack, needs_long_copy) = self.stack_of(&latest, common);
        let Call { number, compat, .. } = latest.call;
        let (outcome, end) = latest.end.unwrap_or((Outcome::NeverReturned, time));
        let (tally, _) = self.tallies.entry((stack, number, compat)).or_default();
        tally.add(outcome, end.saturating_sub(latest.began));
        common.doubts.calls += 1;
        common.pace.count(number, needs_long_copy);
    }

    /// Also tells whether the short copy alone would have led to a worse stack.
    fn stack_of(&mut self, latest: &Latest, common: &mut Common) -> (Stack, bool) {
        let (Some(best), sp) = (latest.best(), latest.registers.map_or(0, |it| it.sp())) else {
            return (Stack::Settled(common.walker.stacks.intern([])), false);
        };
        let short = latest.short.filter(|short| short.is_cut);
        if !best.is_cut {
            if self.continuations.len() >= MOST_CONTINUATIONS {
                self.continuations.clear();
            }
            let is_news = short.is_some_and(|short| {
                self.continuations.insert((short.stack, sp), best.stack) != Some(best.stack)
            });
            return (Stack::Settled(best.stack), is_news);
        }
        let known = short.and_then(|short| self.continuations.get(&(short.stack, sp)));
        let fits = |&&whole: &&CallsiteId| {
            short == Some(best) || common.walker.continues(whole, best.stack)
        };
        match known.filter(fits) {
            Some(&whole) => {
                common.doubts.completed += 1;
                (Stack::Settled(whole), false)
            }
            None => (Stack::Cut((best.stack, sp)), true),
        }
    }

    /// Sends the figures. Unless this `is_last`, those of cut stacks are kept until the next time.
    pub fn report(&mut self, common: &mut Common, is_last: bool) {
        let Common {
            walker,
            feed,
            doubts,
            ..
        } = common;
        self.tallies
            .retain(|&(stack, number, compat), (tally, has_waited)| {
                let leaf = match stack {
                    Stack::Settled(leaf) => leaf,
                    Stack::Cut(inner) => match self.continuations.get(&inner) {
                        Some(&whole) => {
                            doubts.completed += tally.calls;
                            whole
                        }
                        None if !is_last && !std::mem::replace(has_waited, true) => return true,
                        None => {
                            doubts.cut += tally.calls;
                            inner.0
                        }
                    },
                };
                if !std::mem::replace(&mut self.is_named, true) {
                    feed.send(Report::Named(self.id, self.name.clone()));
                }
                feed.introduce(leaf, &walker.stacks, &walker.modules);
                let name = Call::new(number, [0; _], compat).name();
                feed.send(Report::Calls(self.id, leaf, name, *tally));
                false
            });
    }
}
