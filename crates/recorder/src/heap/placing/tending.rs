//! The thread that tends the placements. A thread of the program may be waiting for it, so it does
//! nothing else. Agents take ptally for dead once it has ended.

use super::placement::{Placement, Progress, Refusal};
use super::remains;
use crate::Waker;
use crate::heap::{Link, Options};
use ptally_os::linux::injection::{self, Injectee};
use ptally_os::linux::{channel, tasks};
use ptally_process::Pid;
use ptally_wire::state;
use rustc_hash::FxHashSet;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How often a bootstrap that is armed is looked at.
const POLL: Duration = Duration::from_micros(500);
/// How often new workers are looked for.
const SEARCH: Duration = Duration::from_millis(250);
/// A younger child, in nanoseconds, may be that of a vfork, and borrow its parent's memory.
const YOUNG: u64 = 100_000_000;
/// How long agents get to give their memory back. An idle one has taken little.
const LEAVING: Duration = Duration::from_millis(20);

pub enum Report {
    /// A worker, and its parent.
    Found(Pid, Pid),
    Progress(Pid, Progress),
}

/// Dropping it also takes the hooks out.
pub struct Tender {
    reports: Receiver<Report>,
    /// The thread ends when the sender is dropped.
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

struct Tending {
    root: Pid,
    placements: Vec<Placement>,
    /// The workers that have been looked at.
    seen: FxHashSet<Pid>,
    options: Options,
    reports: Sender<Report>,
    waker: Waker,
}

impl Tender {
    pub fn start(
        first: Placement,
        with_workers: bool,
        options: Options,
        waker: Waker,
    ) -> io::Result<Self> {
        let ((tell, reports), (stop, stopped)) = (mpsc::channel(), mpsc::channel());
        let tending = Tending {
            root: first.injectee.pid,
            placements: vec![first],
            seen: FxHashSet::default(),
            options,
            reports: tell,
            waker,
        };
        let work = move || tending.run(&stopped, with_workers);
        let thread = thread::Builder::new()
            .name("ptally-placer".to_owned())
            .spawn(work)?;
        Ok(Self {
            reports,
            running: Some((stop, thread)),
        })
    }

    pub fn next_report(&self) -> Option<Report> {
        self.reports.try_recv().ok()
    }

    /// Takes the hooks out, and returns the last reports.
    pub fn stop(mut self) -> Vec<Report> {
        self.join();
        self.reports.try_iter().collect()
    }

    fn join(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Drop for Tender {
    fn drop(&mut self) {
        self.join();
    }
}

impl Tending {
    fn run(mut self, stopped: &Receiver<()>, with_workers: bool) {
        let (mut next_search, mut found) = (Instant::now(), Vec::new());
        loop {
            let start = Instant::now();
            self.advance();
            let mut pause = match self.placements.iter().any(Placement::is_pending) {
                true => POLL.max(4 * start.elapsed()).min(4 * POLL),
                false => SEARCH,
            };
            // One at a time, so that those which are armed are not kept waiting.
            if let Some(worker) = found.pop() {
                self.attach(worker);
                pause = Duration::ZERO;
            } else if with_workers && start >= next_search {
                found = self.new_workers();
                (next_search, pause) = (start + SEARCH.max(100 * start.elapsed()), Duration::ZERO);
            }
            if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }

    fn report(&self, report: Report) {
        let _ = self.reports.send(report);
        self.waker.wake();
    }

    fn advance(&mut self) {
        for index in 0..self.placements.len() {
            let placement = &mut self.placements[index];
            let pid = placement.injectee.pid;
            if let Some(progress) = (placement.is_pending())
                .then(|| placement.advance(&self.options))
                .flatten()
            {
                if let Progress::Hooked { link, .. } = &progress {
                    pass_wakes_on(link.clone(), self.waker.clone());
                }
                self.report(Report::Progress(pid, progress));
            }
        }
    }

    /// The youngest first.
    fn new_workers(&mut self) -> Vec<Pid> {
        let mut workers = injection::workers(self.root);
        let present: FxHashSet<_> = workers.iter().copied().collect();
        self.seen.retain(|worker| present.contains(worker));
        let now = ptally_os::now();
        let is_grown =
            |&worker: &Pid| tasks::start_time(worker).is_some_and(|start| start + YOUNG < now);
        workers.retain(|worker| is_grown(worker) && self.seen.insert(*worker));
        workers.reverse();
        workers
    }

    fn attach(&mut self, worker: Pid) {
        let found = Report::Found(worker, tasks::parent(worker).unwrap_or(self.root));
        match Placement::attach(worker) {
            Ok(placement) => {
                self.report(found);
                self.placements.push(placement);
            }
            // It was forked with the hooks in place, and announces itself.
            Err(Refusal::Recorded) => {}
            Err(Refusal::Other(_)) if tasks::process_of(worker.main_thread()).is_none() => {}
            Err(Refusal::Other(why)) => {
                self.report(found);
                self.report(Report::Progress(worker, Progress::Failed(why)));
            }
        }
    }
}

impl Drop for Tending {
    fn drop(&mut self) {
        self.placements.iter_mut().for_each(Placement::close);
        let deadline = Instant::now() + LEAVING;
        while self.placements.iter().any(Placement::is_leaving) && Instant::now() < deadline {
            thread::sleep(POLL);
        }
        self.placements.iter().for_each(Placement::undo);
        // Children have copies of the patches. Any that is missed here undoes them itself.
        let mut patches: Vec<_> = self
            .placements
            .iter()
            .flat_map(Placement::patches)
            .collect();
        patches.sort_by_key(|patch| (patch.address, patch.new));
        patches.dedup();
        for worker in injection::workers(self.root) {
            if let Some(injectee) = Injectee::open(worker).ok().filter(Injectee::reserve) {
                remains::undo(&injectee, patches.iter());
            }
        }
    }
}

/// The session sleeps on one futex, and each ring has its own.
fn pass_wakes_on(link: Link, waker: Waker) {
    let header = link.header();
    let work = move || {
        while header.state.load(SeqCst) == state::RECORDING {
            header.asleep.0.store(1, SeqCst);
            waker.wake();
            channel::futex_wait(&header.asleep.0, 1, Duration::from_secs(10));
        }
    };
    // Without it the ring is still read at every tick.
    let _ = thread::Builder::new()
        .name("ptally-ring".to_owned())
        .stack_size(64 << 10)
        .spawn(work);
}
