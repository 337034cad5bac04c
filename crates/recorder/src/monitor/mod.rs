//! The [`Monitor`] source: polls each process's RSS and its cgroup's limit, and takes ledgers.

mod death;
mod first_touch;
mod last_ledger;
mod ledgers;
mod polling;
mod pressure;
mod rss_peak;
mod schedule;

use crate::Waker;
use crate::heap::HeapView;
use crate::model::Model;
use crate::session::nanos;
use crate::source::Source;
use death::Death;
use first_touch::FirstTouch;
use last_ledger::Waiting;
use ledgers::Ledgers;
use polling::{SMALL_BYTES, Watched};
use pressure::Pressure;
use ptally_os::Backoff;
use ptally_os::linux::vitals;
use ptally_process::Pid;
use ptally_store::{Reason, Upid, Value, key};
use rustc_hash::FxHashMap;
use schedule::Schedule;
use std::collections::VecDeque;
use std::io;
use std::time::Duration;

/// What the recorded process is to ptally.
#[derive(Clone, Copy, Debug)]
pub enum Relation {
    /// Our child, which is about to start. The kernel will tell us its peak.
    Child,
    /// Another process, with this pid. If it outlives the recording, it gets a ledger at the end.
    Other(Pid),
}

/// How to monitor.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether to take ledgers.
    pub ledgers: bool,
    /// The time between ledgers, if not the usual.
    pub every: Option<Duration>,
    /// Whether detail matters more than cost.
    pub exact: bool,
    /// Whether page faults were asked for, so that they are sampled also where there are no hooks.
    pub faults: bool,
    /// Whether the process ran before the recording.
    pub is_attached: bool,
    /// What the recorded process is to ptally.
    pub relation: Relation,
}

/// Follows the memory of every process that the other sources report, and notices when it ends.
pub struct Monitor {
    options: Options,
    heap: HeapView,
    ledgers: Ledgers,
    first_touch: FirstTouch,
    schedule: Schedule,
    watched: FxHashMap<Upid, Watched>,
    waiting: Waiting,
    pressure: Pressure,
    /// If the command is our child: the peak of those that this process waited for before it.
    earlier_children: Option<u64>,
    /// The largest image to end without a word.
    largest_death: Option<Death>,
    /// All that did so and were worth a ledger.
    deaths: Vec<Upid>,
    last_polled: Upid,
    /// Ended images and when they ended.
    ended: VecDeque<(Upid, u64)>,
    /// The nanoseconds until a process that was polled at the last tick may have changed much.
    time_to_change: u64,
    /// A process has ended since the last snapshot.
    has_seen_end: bool,
    command_has_ended: bool,
}

impl Monitor {
    /// Starts the thread that takes ledgers, which uses `waker` as each is ready.
    pub fn start(options: Options, heap: HeapView, waker: Waker) -> io::Result<Self> {
        Ok(Self {
            options,
            heap,
            ledgers: Ledgers::start(waker)?,
            first_touch: FirstTouch::new(options.faults, options.is_attached),
            schedule: Schedule::new(options.every.map(nanos), ptally_os::now()),
            watched: FxHashMap::default(),
            waiting: Waiting::default(),
            pressure: Pressure::default(),
            earlier_children: matches!(options.relation, Relation::Child)
                .then(vitals::peak_of_children),
            largest_death: None,
            deaths: Vec::new(),
            last_polled: Upid(0),
            ended: VecDeque::new(),
            time_to_change: 0,
            has_seen_end: false,
            command_has_ended: false,
        })
    }

    /// Notes that the user named `upid`, which runs already, and asks for its first ledger.
    pub fn begin_with(&mut self, model: &mut Model, upid: Upid) {
        let pid = Value::Number(model.processes.get(upid).row.pid.0.into());
        model.batch.metadata.push((key::NAMED_PID, pid));
        self.take_ledger(model, upid);
    }

    /// Asks for a ledger of `upid` whatever it costs.
    pub fn take_ledger(&mut self, model: &mut Model, upid: Upid) {
        self.sizes_of(model, upid);
        self.request_walk(model, upid, Reason::Periodic, None, None, None);
    }

    /// The same for the largest other processes, which run on too.
    fn take_ledgers_of_workers(&mut self, model: &mut Model, master: Upid) {
        const MOST: usize = 3;
        let running = model.processes.running().iter().copied();
        let is_worth_it = |upid| {
            self.heap.is_attached(upid) || model.processes.get(upid).row.peak_rss >= SMALL_BYTES
        };
        let mut workers: Vec<_> = running
            .filter(|&upid| upid != master && is_worth_it(upid))
            .collect();
        workers.sort_by_key(|&upid| std::cmp::Reverse(model.processes.get(upid).row.peak_rss));
        for upid in workers.into_iter().take(MOST) {
            self.take_ledger(model, upid);
        }
    }
}

impl Source for Monitor {
    fn poll(&mut self, model: &mut Model) {
        self.first_touch.poll(&self.heap, model);
        self.handle_pauses(model);
        self.collect_ledgers(model, false);
        self.waiting.release_overdue(ptally_os::now());
    }

    fn tick(&mut self, model: &mut Model, now: u64) {
        self.time_to_change = u64::MAX;
        self.poll_processes(model, now);
        self.handle_pauses(model);
    }

    fn can_wait(&self) -> bool {
        self.time_to_change > nanos(Backoff::SHORTEST)
    }

    fn longest_tick(&self) -> Duration {
        let to_change = self.time_to_change.max(nanos(Backoff::SHORTEST));
        Duration::from_nanos(self.pressure.longest_wait().min(to_change))
    }

    fn longest_sleep(&mut self, now: u64) -> Duration {
        if self.first_touch.has_backlog() {
            return Duration::ZERO;
        }
        Duration::from_nanos(self.waiting.next_turn(now).saturating_sub(now))
    }

    fn wants_snapshot(&self) -> bool {
        self.pressure.wants_snapshot()
    }

    fn is_urgent(&self) -> bool {
        self.pressure.near_limit().is_some()
    }

    fn before_snapshot(&mut self, model: &mut Model) {
        if self.pressure.wants_snapshot() {
            for upid in model.processes.running().clone() {
                self.report_peak(model, upid);
            }
        }
    }

    fn snapshot(&mut self, model: &mut Model, _: u64) {
        let has_seen_end = std::mem::take(&mut self.has_seen_end);
        (model.batch.metadata).extend(self.pressure.save(has_seen_end));
    }

    fn wind_down(&mut self, model: &mut Model, command_has_ended: bool) {
        self.command_has_ended = command_has_ended;
        self.first_touch.catch_up(&self.heap, model);
        if let Relation::Other(pid) = self.options.relation
            && !command_has_ended
            && let Some(upid) = model.processes.latest(pid)
        {
            self.take_ledger(model, upid);
            self.take_ledgers_of_workers(model, upid);
        }
        self.waiting.see_out();
        self.collect_ledgers(model, true);
    }

    fn finish(&mut self, model: &mut Model) {
        self.first_touch.catch_up(&self.heap, model);
        self.first_touch.stop();
        self.has_seen_end = true;
        let now = ptally_os::now();
        for upid in model.processes.running().clone() {
            self.poll_process(model, upid, now);
        }
        let watched: Vec<_> = self.watched.keys().copied().collect();
        self.heap.catch_up(model);
        for &upid in &watched {
            if !model.processes.running().contains(&upid) {
                self.report_death(model, upid);
            }
        }
        self.note_deaths(model);
        if self.command_has_ended {
            self.settle_peaks(model);
        }
        for upid in watched {
            self.report_peak(model, upid);
        }
        self.settle_death(model);
        self.collect_ledgers(model, true);
    }
}
