//! Tells threads that have nothing to do from those that are held up.
//!
//! Both hardly run. A thread that waits for a lock, a disk or the answer on one socket is never
//! idle, however long it waits and however many others do.

use super::{Candidate, DEPTH, Times, sum};
use crate::stacks::{Stack, StackRow};
use ptally_store::WaitReason::{
    self, Child, Condition, Disk, Listening, Lock, Other, Pipe, Sleep, Socket,
};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// An idle thread runs, or is held up, for less than this part of its time.
const QUIET_PARTS: u64 = 50;
/// Nor is it held up for so many nanoseconds, however long the recording.
const LONG_HOLD_UP: u64 = 1_000_000_000;
/// So many threads at one stack are a pool. It takes more where they may just as well be at work.
const POOL: u64 = 2;
const DOUBTFUL_POOL: u64 = 8;

/// Whether that is how threads usually wait for work to come.
pub(super) fn is_for_work(stack: &Stack) -> bool {
    let is_for_any = |call: &str| {
        ["accept", "epoll", "select"]
            .iter()
            .any(|it| call.contains(it))
    };
    match stack.reason() {
        Condition | Listening | Other => true,
        Socket => stack.call().is_some_and(is_for_any),
        _ => false,
    }
}

/// The longest wait of a thread that hardly runs, and is hardly held up.
fn quiet_place<'a>(one: &Candidate<'a>) -> Option<&'a StackRow> {
    let held_up = one.times.of(&[Lock, Disk]);
    let is_quiet = sum([one.times.running, held_up]) < one.times.total() / QUIET_PARTS;
    let (row, _) = one.longest.filter(|_| is_quiet && held_up < LONG_HOLD_UP)?;
    Some(row)
}

/// The stack at which a thread may be idle.
fn resting_place<'a>(one: &Candidate<'a>) -> Option<&'a StackRow> {
    let row = quiet_place(one)?;
    (is_for_work(&row.stack) || matches!(row.stack.reason(), Sleep | Pipe)).then_some(row)
}

/// The stack at which a thread of a server waits for requests, or leaves them to others.
fn serving_place<'a>(one: &Candidate<'a>, lasts: bool) -> Option<&'a StackRow> {
    let row = quiet_place(one)?;
    let is_in_background = match row.stack.reason() {
        Listening => return Some(row),
        Child | Other => true,
        _ => resting_place(one).is_some() && !row.stack.is_own(),
    };
    (is_in_background && lasts).then_some(row)
}

/// The busy threads, and the idle ones by stack. `length` is that of the recording.
pub(super) fn split(all: Vec<Candidate>, length: u64) -> (Vec<Times>, Vec<Times>) {
    let mut crowds = FxHashMap::<_, u64>::default();
    for one in &all {
        if let Some(row) = resting_place(one) {
            let crowd = crowds.entry(std::ptr::from_ref(row)).or_default();
            *crowd = crowd.saturating_add(one.times.count);
        }
    }
    let first = all.iter().map(|one| one.thread.upid).min();
    let lasts = |one: &Candidate| one.times.total() >= length / 4 * 3;
    // A process that lasts the whole time, and is not the one that was asked about.
    let is_daemon = |one: &Candidate| Some(one.thread.upid) != first && lasts(one);
    let is_server = all.iter().any(|one| one.times.of(&[Listening]) > 0);
    let place = |row: &StackRow| row.stack.cut(DEPTH / 2).to_string();
    let idle_at = |one: &Candidate, counts_daemons: bool| {
        if is_server && let Some(row) = serving_place(one, lasts(one)) {
            return Some(place(row));
        }
        let row = resting_place(one)?;
        let pool = if is_for_work(&row.stack) {
            POOL
        } else {
            DOUBTFUL_POOL
        };
        let is_pooled = crowds[&std::ptr::from_ref(row)] >= pool;
        let is_idle = match one.thread.is_main_thread {
            true => is_daemon(one) && (is_pooled || (counts_daemons && !row.stack.is_own())),
            // Runtimes and libraries have single threads that wait for a rare event.
            false => is_pooled || (!row.stack.is_own() && (pool == POOL || lasts(one))),
        };
        is_idle.then(|| place(row))
    };
    // A shell that only waits for such a process would be left to say so alone.
    let told = |one: &Candidate| {
        one.times.total()
            - one
                .times
                .of(&[Child, WaitReason::Cpu])
                .min(one.times.total())
    };
    let others = all.iter().filter(|one| idle_at(one, true).is_none());
    let counts_daemons = sum(others.map(told)) > length / 10;

    let (mut busy, mut idle) = (Vec::new(), FxHashMap::<String, Vec<&Times>>::default());
    for one in &all {
        match idle_at(one, counts_daemons) {
            Some(place) => idle.entry(place).or_default().push(&one.times),
            None => busy.push(one.times.clone()),
        }
    }
    let mut idle: Vec<_> = (idle.into_iter())
        .map(|(place, all)| Times::together(place, all))
        .collect();
    idle.sort_by_key(|times| {
        (
            times.of(&[Listening]) == 0,
            Reverse(times.count),
            times.threads[0],
        )
    });
    (busy, idle)
}
