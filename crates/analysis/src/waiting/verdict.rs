//! The wait that matters most, in one sentence.

use super::idle::{self, Bearing, Split};
use super::{DEPTH, Times, sum, time};
use crate::stacks::{Ranking, Stack, StackRow};
use ptally_base::units::count;
use ptally_ledger::SiteId;
use ptally_store::WaitReason::{self, *};
use rustc_hash::FxHashMap;

type Bearings = FxHashMap<SiteId, Bearing>;

/// A shorter wait is not worth the first line.
const LEAST: u64 = 1_000_000;

/// The answer about a recording's waits. It holds the target's text as it is.
pub struct Verdict {
    /// Who waited, for how long, for what and where.
    pub text: String,
    /// What may shorten that wait.
    pub remedy: Option<&'static str>,
    /// Whether the busy threads ran for longer than that.
    pub is_mostly_running: bool,
    /// The site that has the most of that wait.
    pub(crate) site: Option<SiteId>,
}

/// How much a wait of `nanos` at `stack` is likely to matter. A server waits far longer for its
/// next request than for any lock, and a parent's wait says only what its child's does.
pub(super) fn weight(stack: &Stack, nanos: u64) -> u64 {
    /// Those grow with the recording, and must not bury a hold-up of a second.
    const MOST_OF_ROUTINE: u64 = 500_000_000;
    let routine = |parts: u64| (nanos / parts).min(MOST_OF_ROUTINE + nanos / parts / 1024);
    match stack.reason() {
        Lock | Disk | Throttled => nanos,
        Condition if stack.is_checkout() => nanos,
        // What the consumer waits for tells more.
        Condition if stack.is_put() => nanos / 8,
        Listening => routine(128),
        _ if idle::is_for_work(stack) => routine(32),
        Child => routine(16),
        Unknown => nanos / 16,
        Sleep | Cpu => nanos / 4,
        _ => nanos / 2,
    }
}

/// The shortage of CPUs that tells more than a wait of `nanos` at `stack`. On a busy machine every
/// thread queues a little, whatever else holds it up.
fn outweighing_shortage(stack: &Stack, nanos: u64) -> u64 {
    match stack.reason() {
        Lock | Disk | Throttled => nanos.saturating_mul(2),
        Listening => nanos / 10,
        Child | Unknown => nanos / 3,
        _ if idle::is_for_work(stack) => nanos / 2,
        _ => nanos,
    }
}

fn nanos_of(row: &StackRow) -> u64 {
    row.amount.value.unsigned_abs()
}

/// The nanoseconds of `row` that have that `bearing`.
fn share(row: &StackRow, bearings: &Bearings, bearing: Bearing) -> u64 {
    let has_it = |site| *bearings.get(site).unwrap_or(&Bearing::Counts) == bearing;
    sum((row.sites.iter().filter(|site| has_it(&site.0))).map(|site| site.1))
}

/// The likeliest trouble has the highest. Waits for work have the lowest.
pub(super) fn rank(row: &StackRow, bearings: &Bearings) -> [u64; 2] {
    [Bearing::Counts, Bearing::Aside].map(|it| weight(&row.stack, share(row, bearings, it)))
}

/// The one of `rows` that matters most. They have at most one of waits for a CPU.
fn lead<'a>(
    rows: &'a [StackRow],
    bearings: &Bearings,
    shortage: u64,
    length: u64,
) -> Option<&'a StackRow> {
    let is_queued = |row: &&StackRow| row.stack.reason() == Cpu;
    let others = rows.iter().filter(|row| !is_queued(row));
    let is_less = |row: &StackRow| {
        let nanos = nanos_of(row).saturating_sub(share(row, bearings, Bearing::Aside));
        shortage > outweighing_shortage(&row.stack, nanos.min(length))
    };
    let counts = |row: &&StackRow| share(row, bearings, Bearing::Counts) >= LEAST;
    (rows.iter().find(is_queued))
        .filter(|row| shortage > 0 && counts(row) && others.clone().all(is_less))
        .or_else(|| (others.filter(counts)).max_by_key(|row| rank(row, bearings)))
}

/// What to say if no wait held the threads up. The busy ones `rested` for so long.
fn without_lead(split: &Split, running: u64, rested: u64, length: u64) -> String {
    let starting = sum(split.idle.iter().map(|times| times.running));
    let ran = time(running);
    match (&split.busy[..], &split.idle[..]) {
        _ if !split.doubts.is_empty() && running < length / 50 => {
            "No thread was clearly held up.".to_owned()
        }
        ([], [_, ..]) if starting > length / 50 => {
            format!(
                "All threads were idle. They ran for {} in all.",
                time(starting)
            )
        }
        ([], [_, ..]) => "All threads were idle.".to_owned(),
        (_, [_, ..]) if running < length / 50 => "The threads were nearly all idle.".to_owned(),
        _ if rested > running && running < length / 2 => {
            format!("The program was mostly idle: it ran for {ran}, and otherwise awaited work.")
        }
        _ if rested > running / 10 => {
            format!("The program ran for {ran}, and otherwise awaited work.")
        }
        _ => format!("The program ran for {ran}, and hardly waited."),
    }
}

/// A further sentence on the rests that may be slow work, or nothing.
fn doubts(split: &Split) -> String {
    const MOST: usize = 3;
    let words = |(stack, threads): &(Stack, u64)| {
        let who = match threads {
            1 => "1 thread".to_owned(),
            _ => format!("{} threads", count(*threads)),
        };
        let (what, place) = (phrase(stack.reason()), stack.without_reason().head());
        format!("{who} waited all along{what}, in {place}")
    };
    let mut all: Vec<_> = split.doubts.iter().take(MOST).map(words).collect();
    if split.doubts.len() > MOST {
        all.push("and others".to_owned());
    }
    match all.is_empty() {
        true => String::new(),
        false => format!(" This may be a rest or slow work: {}.", all.join("; ")),
    }
}

/// The site that has the most of `row`.
fn longest(row: &StackRow) -> Option<(SiteId, u64)> {
    row.sites.iter().copied().max_by_key(|site| site.1)
}

/// Who waited at `row`, for how long, for what and where.
fn clause<'a>(row: &StackRow, thread_of: impl Fn(SiteId) -> Option<&'a Times>) -> String {
    let (reason, nanos) = (row.stack.reason(), nanos_of(row));
    let sites = (row.sites.iter()).filter(|site| site.1 >= nanos / 20 / row.sites.len() as u64);
    let mut threads: Vec<_> = sites.filter_map(|&(site, _)| thread_of(site)).collect();
    threads.sort_by_key(|times| times.threads[0]);
    threads.dedup_by_key(|times| times.threads[0]);
    let who = match threads[..] {
        [only] => only.label.clone(),
        _ => {
            let threads = count(sum(threads.iter().map(|times| times.count)));
            format!("{threads} threads together")
        }
    };
    let place = match reason {
        Cpu | Throttled | Unknown => String::new(),
        _ => format!(", in {}", row.stack.without_reason()),
    };
    let what = phrase(if row.stack.is_for_process() {
        Child
    } else {
        reason
    });
    format!("{who} waited {}{what}{place}", time(nanos))
}

fn phrase(reason: WaitReason) -> &'static str {
    match reason {
        Lock => " for a lock",
        Condition => " on a condition or a queue",
        Socket => " on a socket",
        Listening => " for requests",
        Pipe => " on a pipe",
        Disk => " for the disk",
        Sleep => " in a sleep",
        Child => " for a child to end",
        Cpu => " for a CPU",
        Throttled => ", throttled by the cgroup's CPU quota",
        Other | Traced => "",
        Unknown => " unseen",
    }
}

fn remedy(stack: &Stack) -> Option<&'static str> {
    Some(match stack.reason() {
        Condition if stack.is_checkout() => {
            "enlarge that pool, or hold its connections for less time"
        }
        Condition if stack.is_put() => {
            "that queue is full: see what its consumers wait for, or whether they have stopped"
        }
        Pipe | Socket if stack.is_output() => "see why the other end reads slowly, or not at all",
        Lock => {
            "hold that lock for less time; what its holder ran or waited for meanwhile is the cause"
        }
        Disk => "read and sync less often, or let the page cache keep the data",
        Cpu => "run fewer threads at once, or give them more CPUs",
        Throttled => {
            "raise the quota (cpu.max, or the container's CPU limit), or run fewer threads at once"
        }
        _ => return None,
    })
}

impl Verdict {
    /// `ranking` has the waits of the busy threads, and `thread_of` gives that of a site.
    /// They were short of CPUs for `shortage`, in a recording of `length`.
    pub(super) fn of<'a>(
        ranking: &Ranking,
        split: &Split,
        shortage: u64,
        length: u64,
        thread_of: impl Fn(SiteId) -> Option<&'a Times>,
    ) -> Self {
        // Where a thread was when it lost its CPU says nothing of why.
        let (queued, mut rows): (Vec<_>, Vec<_>) = (ranking.stacks(DEPTH).into_iter())
            .partition(|row| matches!(row.stack.reason(), Cpu | Throttled));
        for row in queued {
            match rows
                .iter_mut()
                .find(|it| it.stack.reason() == row.stack.reason())
            {
                Some(same) => {
                    same.amount += row.amount;
                    same.sites.extend(row.sites);
                }
                None => rows.push(row),
            }
        }
        let (busy, bearings) = (&split.busy, &split.bearings);
        let running = sum(busy.iter().map(|times| times.running));
        let rested = sum(rows.iter().map(|row| share(row, bearings, Bearing::Rest)));
        let is_brief = sum(busy.iter().map(Times::total)).saturating_sub(rested) < length / 50
            && (rested > 0 || !split.idle.is_empty());
        // Every thread that wakes queues for a moment.
        let shortage = if is_brief { 0 } else { shortage };
        let Some(lead) = lead(&rows, bearings, shortage, length) else {
            return Self {
                text: without_lead(split, running, rested, length) + &doubts(split),
                remedy: None,
                is_mostly_running: running > rested / 10,
                site: None,
            };
        };
        let nanos = nanos_of(lead);
        // The user's line that ran a command tells more than the command's own stack.
        let caller = longest(lead).and_then(|(site, waited)| {
            let caller = *split.callers.get(&thread_of(site)?.threads[0])?;
            let row = (rows.iter()).find(|row| row.sites.iter().any(|it| it.0 == caller))?;
            let is_blocked = !matches!(lead.stack.reason(), Cpu | Throttled);
            (is_blocked && !lead.stack.is_own() && nanos_of(row) >= waited / 2).then_some(row)
        });
        let mut told = clause(lead, &thread_of);
        if let Some(caller) = caller {
            told = format!("{}; in its commands, {told}", clause(caller, &thread_of));
        }
        let is_mostly_running = running > nanos;
        let ran = match is_mostly_running {
            _ if is_brief && nanos < idle::HOLD_UP && split.doubts.is_empty() => {
                "The threads were nearly all idle; ".to_owned()
            }
            true => format!("The busy threads ran for {}; ", time(running)),
            false => String::new(),
        };
        let stop = if told.ends_with('…') { "" } else { "." };
        let doubts = match nanos < idle::HOLD_UP {
            true => doubts(split),
            false => String::new(),
        };
        Self {
            text: format!("{ran}{told}{stop}{doubts}"),
            remedy: remedy(&lead.stack).filter(|_| nanos > running / 10),
            is_mostly_running,
            site: longest(caller.unwrap_or(lead)).map(|site| site.0),
        }
    }
}
