//! Where threads spent their time: which were busy, which idle, and the wait that matters most.

mod commands;
mod idle;
mod shortage;
mod start_up;
mod verdict;

pub use verdict::Verdict;

use crate::stacks::{Ranking, Reader, Stack, StackRow};
use idle::{Bearing, Split};
use ptally_base::units::{Unit, count};
use ptally_ledger::SiteId;
use ptally_store::{Amount, At, Error, EventKind, Filter, Metric, Thread, Utid, WaitReason, key};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// The lines of a stack that tell one wait from another. Programs wait through several layers.
pub const DEPTH: usize = 8;

/// The bytes of a thread's name that the kernel keeps.
const KERNEL_NAME: usize = 15;

/// The time of one thread, or of several together, in nanoseconds.
#[derive(Clone, Debug, Default)]
pub struct Times {
    /// Whose it is, in the target's own text.
    pub label: String,
    /// The threads.
    pub threads: Vec<Utid>,
    /// How many they are. One row of the recording may stand for many.
    pub count: u64,
    /// On a CPU.
    pub running: u64,
    /// Off it, by [`WaitReason::ALL`].
    pub waits: [u64; WaitReason::ALL.len()],
}

fn sum(nanos: impl IntoIterator<Item = u64>) -> u64 {
    nanos.into_iter().fold(0, u64::saturating_add)
}

fn time(nanos: u64) -> String {
    Unit::Nanoseconds.format(nanos)
}

impl Times {
    /// Those of `all` together.
    pub fn together<'a>(label: String, all: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut total = Self {
            label,
            ..Self::default()
        };
        for one in all {
            total.threads.extend(&one.threads);
            total.count = total.count.saturating_add(one.count);
            total.running = total.running.saturating_add(one.running);
            total.waits = std::array::from_fn(|at| total.waits[at].saturating_add(one.waits[at]));
        }
        total
    }

    /// All of its waits.
    pub fn waiting(&self) -> u64 {
        sum(self.waits)
    }

    /// Running and waiting.
    pub fn total(&self) -> u64 {
        self.waiting().saturating_add(self.running)
    }

    fn of(&self, reasons: &[WaitReason]) -> u64 {
        sum(reasons.iter().map(|&reason| self.waits[reason as usize]))
    }

    /// Such as `lock 4.00 s, socket 2.01 s`: those with a hundredth of its waits, the longest first.
    pub fn reasons(&self) -> String {
        let mut reasons: Vec<_> = WaitReason::ALL.into_iter().zip(self.waits).collect();
        reasons.retain(|&(_, nanos)| nanos >= (self.waiting() / 100).max(1_000_000));
        reasons.sort_by_key(|&(_, nanos)| Reverse(nanos));
        let words =
            |&(reason, nanos): &(WaitReason, u64)| format!("{} {}", reason.name(), time(nanos));
        reasons.iter().map(words).collect::<Vec<_>>().join(", ")
    }
}

/// The time for which one thread was blocked at one stack.
struct Wait<'a> {
    stack: &'a Stack,
    /// The same for all threads' waits at that stack.
    place: usize,
    sites: Vec<SiteId>,
    nanos: u64,
    /// The part of them that belongs to a server's start-up.
    starting: u64,
}

/// A thread, while it is being judged.
struct Candidate<'a> {
    thread: &'a Thread,
    times: Times,
    /// Those other than for a CPU or a tracer.
    waits: Vec<Wait<'a>>,
    /// The part of its running that belongs to a server's start-up.
    starting: u64,
    /// How much there is to learn from it, besides its `waits`.
    weight: u64,
}

/// What a recording of `-e wall` shows.
pub struct Waiting {
    /// The threads that are not idle, those that tell the most first.
    pub busy: Vec<Times>,
    /// The others, by the stack at which they wait, which is their label. Those that listen are first,
    /// and then the most.
    pub idle: Vec<Times>,
    /// The waits of the busy threads, but for those that a tracer caused.
    pub ranking: Ranking,
    /// The one that matters most.
    pub verdict: Verdict,
    /// What limits the figures.
    pub notes: Vec<String>,
    /// The reason of each site.
    pub(crate) reasons: FxHashMap<SiteId, WaitReason>,
    bearings: FxHashMap<SiteId, Bearing>,
}

impl Waiting {
    /// Of the processes that `process` selects. `None` if waits were not recorded.
    pub fn of(reader: &mut Reader, process: Option<&str>) -> Result<Option<Self>, Error> {
        let recording = reader.recording;
        if !recording.has_event(EventKind::Wall)? {
            return Ok(None);
        }
        let filter = Filter {
            process: process.map(str::to_owned),
            at: At::End,
        };
        let all = Ranking::of(reader, Metric::Wait, &filter)?;
        let (sites, threads) = (recording.sites()?, recording.threads()?);
        let candidate = |thread| Candidate {
            thread,
            times: Times::default(),
            waits: Vec::new(),
            starting: 0,
            weight: 0,
        };
        let mut candidates: FxHashMap<_, _> =
            threads.iter().map(|it| (it.utid, candidate(it))).collect();
        let reasons: FxHashMap<_, _> = (all.rows.iter())
            .flat_map(|row| row.sites.iter().map(|site| (site.0, row.stack.reason())))
            .collect();
        let start_up = start_up::of(recording, &reasons)?;
        let starting = |site| start_up.get(&site).copied().unwrap_or(0);
        for sample in recording.profile(Metric::Running, &filter)? {
            if let Some(one) = candidates.get_mut(&sample.site.utid) {
                one.times.running = sample.amount.value.max(0).unsigned_abs();
                (one.starting, one.weight) = (starting(sample.site.id), one.times.running / 2);
            }
        }
        let places = all.stacks(DEPTH);
        for (place, row) in places.iter().enumerate() {
            for &(site, nanos) in &row.sites {
                if let Some(one) = (sites.get(site)).and_then(|it| candidates.get_mut(&it.utid)) {
                    one.add(Wait {
                        stack: &row.stack,
                        place,
                        sites: vec![site],
                        nanos,
                        starting: starting(site),
                    });
                }
            }
        }
        let length = (recording.number(key::END)?.unwrap_or(0)).saturating_sub(recording.start()?);
        let processes = recording.select(process)?;
        let names: FxHashMap<_, _> = processes.iter().map(|it| (it.upid, &*it.name)).collect();
        let mut candidates: Vec<_> = candidates
            .into_values()
            .filter(|it| it.times.total() > 0)
            .collect();
        candidates.sort_by_key(|one| one.thread.utid);
        for one in &mut candidates {
            one.introduce(names.get(&one.thread.upid).unwrap_or(&""), length);
        }
        let split = idle::split(&candidates, &processes, length);
        let busy = &split.busy;

        let by_utid: FxHashMap<_, _> = busy.iter().map(|times| (times.threads[0], times)).collect();
        let thread_of = |site| by_utid.get(&sites.get(site)?.utid).copied();
        let mut rows = all.rows.clone();
        rows.retain_mut(|row| {
            row.sites.retain(|&(site, _)| thread_of(site).is_some());
            let value = sum(row.sites.iter().map(|site| site.1)).cast_signed();
            row.amount = Amount {
                value,
                ..row.amount
            };
            value > 0 && row.stack.reason() != WaitReason::Traced
        });
        let ranking = Ranking::of_rows(Metric::Wait, rows);
        let is_queued = |site| reasons.get(&site) == Some(&WaitReason::Cpu);
        let is_busy = |site| thread_of(site).is_some();
        let shortage = shortage::of(recording, busy, is_busy, is_queued)?;
        let early = start_up
            .iter()
            .filter(|it| is_queued(*it.0) && is_busy(*it.0));
        let shortage = shortage.saturating_sub(sum(early.map(|it| *it.1)));
        let inferred = recording
            .number(key::WAIT_INFERRED)?
            .filter(|_| process.is_none());
        let verdict = Verdict::of(&ranking, &split, shortage, length, thread_of);
        let Split {
            busy,
            idle,
            bearings,
            ..
        } = split;
        Ok(Some(Self {
            verdict,
            notes: notes(&all, &ranking, inferred.unwrap_or(0)),
            busy,
            idle,
            ranking,
            reasons,
            bearings,
        }))
    }

    /// The first `most` busy threads, and the others together.
    pub fn rows(&self, most: usize) -> Vec<Times> {
        let shown = if self.busy.len() > most.saturating_add(1) {
            most
        } else {
            self.busy.len()
        };
        let (shown, rest) = self.busy.split_at(shown);
        let label = format!(
            "({} more)",
            count(sum(rest.iter().map(|times| times.count)))
        );
        let rest = (!rest.is_empty()).then(|| Times::together(label, rest));
        shown.iter().cloned().chain(rest).collect()
    }

    /// Such as `1,000 idle threads`.
    pub fn idle_threads(&self) -> String {
        match sum(self.idle.iter().map(|times| times.count)) {
            1 => "1 idle thread".to_owned(),
            threads => format!("{} idle threads", count(threads)),
        }
    }

    /// The first `most` stacks of the busy threads that have a hundredth of the verdict's, which leads.
    pub fn stacks(&self, most: usize, depth: usize) -> Vec<StackRow> {
        let mut rows = self.ranking.stacks(depth);
        rows.sort_by_cached_key(|row| Reverse(verdict::rank(row, &self.bearings)));
        let is_lead = |site: &(SiteId, u64)| Some(site.0) == self.verdict.site;
        let lead = rows.iter().position(|row| row.sites.iter().any(is_lead));
        if let Some(lead) = lead {
            rows[..=lead].rotate_right(1);
        }
        let least = rows.first().map_or(0, |row| row.amount.value / 100);
        rows.retain(|row| row.amount.value >= least.max(1_000_000));
        rows.truncate(most);
        rows
    }
}

impl<'a> Candidate<'a> {
    /// The waits of one place must be added one after the other.
    fn add(&mut self, wait: Wait<'a>) {
        let reason = wait.stack.reason();
        self.times.waits[reason as usize] = sum([self.times.waits[reason as usize], wait.nanos]);
        match self.waits.last_mut() {
            _ if reason == WaitReason::Traced => {}
            _ if matches!(reason, WaitReason::Cpu | WaitReason::Throttled) => {
                self.weight = sum([self.weight, verdict::weight(wait.stack, wait.nanos)]);
            }
            Some(same) if same.place == wait.place => {
                same.sites.extend(wait.sites);
                same.nanos = sum([same.nanos, wait.nanos]);
                same.starting = sum([same.starting, wait.starting]);
            }
            _ => self.waits.push(wait),
        }
    }

    fn settled_running(&self) -> u64 {
        self.times.running.saturating_sub(self.starting)
    }

    /// Names and counts it. `length` is that of the recording.
    fn introduce(&mut self, process: &str, length: u64) {
        let Thread {
            utid,
            tid,
            name,
            is_main_thread,
            ..
        } = self.thread;
        (self.times.threads, self.times.count) = (vec![*utid], 1);
        // The kernel keeps only the start of a name, and knows no titles.
        let is_part = ptally_os::title::fits(process, name);
        self.times.label = match tid.0 {
            0 => {
                self.times.count = self.times.total().div_ceil(length.max(1));
                format!("{name} (later threads of {process})")
            }
            _ if *is_main_thread && is_part => {
                format!("{process} (pid {tid})")
            }
            _ if *is_main_thread => format!("{name} (pid {tid})"),
            _ if is_part && name.len() == KERNEL_NAME => format!("{process} (tid {tid})"),
            _ => format!("{name} (tid {tid})"),
        };
    }
}

fn notes(all: &Ranking, busy: &Ranking, inferred: u64) -> Vec<String> {
    let is_much = inferred > (busy.total.value.unsigned_abs() / 20).max(10_000_000);
    let inferred = is_much.then(|| {
        let inferred = time(inferred);
        format!("waits of {inferred} in all were timed but ended unseen, and got the stacks of equally long ones")
    });
    let is_go = |stack: &Stack| {
        (stack.lines.iter()).any(|line| line.language == Some(ptally_base::Language::Go))
    };
    let go = all.rows.iter().any(|row| is_go(&row.stack)).then(|| {
        "a goroutine that waits for a channel, a mutex, a timer or the network has no thread, and is not shown".to_owned()
    });
    let stops = (all.rows.iter()).filter(|row| row.stack.reason() == WaitReason::Traced);
    let stops = sum(stops.map(|row| row.amount.value.unsigned_abs()));
    let stops = (stops >= idle::HOLD_UP).then(|| {
        format!(
            "a tracer held threads for {} in all, which lengthens other waits too; `-e wall` alone stops none",
            time(stops)
        )
    });
    [stops, inferred, go].into_iter().flatten().collect()
}
