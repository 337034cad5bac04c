//! The thread that looks at waits, and how often it does.
//!
//! Where it can, it has a thread that leaves its CPU wake it, and so finds each wait as that begins.
//! Looks by the clock would favour long waits, and on a busy machine length does not tell which.

use super::Report;
use super::pace::{Budget, Pace};
use super::stacks::BlockedStacks;
use super::throttling::Throttling;
use crate::processes::{ImageStart, Origin, SeenBy};
use ptally_os::linux::perf::{self, SwitchBell};
use ptally_os::linux::waits;
use ptally_process::{Pid, Tid};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Times here are nanoseconds.
pub(super) const MILLISECOND: u64 = 1_000_000;
const REPORT_EVERY: u64 = 100 * MILLISECOND;
/// Waits that go on are reported in turns, about this many at a time, since each is a row to write.
const OPEN_WAITS_PER_REPORT: usize = 32;

/// What a round found, from the least urgent to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Round {
    Idle,
    Active,
    /// Waits came and went unseen, or are about to.
    Missed,
    /// There are more to look at.
    Behind,
}

/// A way to learn when threads wait.
pub(super) trait Engine: Send {
    /// Catches up with the threads, and looks at those that have begun to wait.
    fn round(&mut self, stacks: &mut BlockedStacks, reports: &mut Vec<Report>) -> Round;

    /// Reports the threads' times.
    fn report(&mut self, turn: Turn, reports: &mut Vec<Report>);

    /// What tells that a round is due, if anything does.
    fn bell(&mut self) -> Option<&mut SwitchBell> {
        None
    }

    /// The longest time between rounds.
    fn longest_pause(&self) -> u64;
}

/// One of the reports.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub number: u32,
    pub is_last: bool,
}

impl Turn {
    /// Whether it has the wait of `tid`, which has gone on since the one before.
    pub fn includes(self, tid: Tid, threads: usize) -> bool {
        let turns = threads.div_ceil(OPEN_WAITS_PER_REPORT).max(1) as u32;
        // Threads often have evenly spaced ids.
        let own = tid.0.wrapping_mul(0x9e37_79b9) >> 16;
        self.is_last || own % turns == self.number % turns
    }
}

/// The report of a new image.
pub(super) fn started(pid: Pid, parent: Option<Pid>, ts: u64, name: &str) -> Report {
    let start = ImageStart {
        pid,
        parent_pid: parent.unwrap_or_default(),
        origin: parent.map_or(Origin::Exec, |_| Origin::Fork),
        seen_by: SeenBy::Waits,
        ts,
    };
    Report::Started(start, name.to_owned())
}

/// Runs an [`Engine`] until stopped or dropped.
pub(super) struct Sampler {
    reports: Receiver<Vec<Report>>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Sampler {
    pub fn start(root: Pid, engine: Box<dyn Engine>, expects_stops: bool) -> io::Result<Self> {
        let ((sender, reports), stop) = (mpsc::channel(), Arc::<AtomicBool>::default());
        let (stopping, throttling) = (Arc::clone(&stop), Throttling::new(root));
        let builder = thread::Builder::new().name("ptally-waits".to_owned());
        let work = move || {
            let stacks = BlockedStacks::new(expects_stops);
            run(engine, stacks, throttling, &sender, &stopping);
        };
        let thread = Some(builder.spawn(work)?);
        Ok(Self {
            reports,
            stop,
            thread,
        })
    }

    /// The next reports, if there are any.
    pub fn take(&self) -> Option<Vec<Report>> {
        self.reports.try_recv().ok()
    }

    /// Has all time up to now reported.
    pub fn stop(&mut self) {
        self.stop.store(true, SeqCst);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run(
    mut engine: Box<dyn Engine>,
    mut stacks: BlockedStacks,
    mut throttling: Throttling,
    sender: &Sender<Vec<Report>>,
    stop: &AtomicBool,
) {
    perf::wake_promptly();
    let mut reports = Vec::new();
    let (mut pace, mut budget) = (
        Pace::new(engine.longest_pause()),
        Budget::new(ptally_os::now()),
    );
    let (longest, mut used) = (Duration::from_nanos(engine.longest_pause()), 0);
    let (mut number, mut next_report) = (0_u32, ptally_os::now() + REPORT_EVERY);
    loop {
        let is_last = stop.load(SeqCst);
        engine.bell().into_iter().for_each(SwitchBell::arm);
        let round = engine.round(&mut stacks, &mut reports);
        if is_last || ptally_os::now() >= next_report {
            engine.report(Turn { number, is_last }, &mut reports);
            throttling.split(&mut reports);
            if sender.send(std::mem::take(&mut reports)).is_err() || is_last {
                return;
            }
            (number, next_report) = (number.wrapping_add(1), ptally_os::now() + REPORT_EVERY);
        }
        let before = std::mem::replace(&mut used, waits::own_cpu_time());
        let work = used.saturating_sub(before);
        let pause = Duration::from_nanos(pace.pause(round, work));
        match engine.bell() {
            None => thread::park_timeout(pause),
            Some(_) if !budget.allows(work, ptally_os::now()) => thread::park_timeout(longest),
            Some(_) if round == Round::Behind => {}
            Some(bell) => bell.wait(pause),
        }
    }
}
