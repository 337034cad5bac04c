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
    /// The search ends when the sender is dropped, and then the thread.
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

#[derive(Clone)]
struct Reporter {
    reports: Sender<Report>,
    waker: Waker,
}

impl Reporter {
    fn send(&self, report: Report) {
        let _ = self.reports.send(report);
        self.waker.wake();
    }
}

struct Tending {
    root: Pid,
    placements: Vec<Placement>,
    options: Options,
    reporter: Reporter,
}

/// Finds workers and arms them, which takes too long for the thread that tends.
struct Search {
    root: Pid,
    /// The workers that have been looked at.
    seen: FxHashSet<Pid>,
    armed: Sender<Placement>,
    reporter: Reporter,
}

impl Tender {
    pub fn start(
        first: Placement,
        with_workers: bool,
        options: Options,
        waker: Waker,
    ) -> io::Result<Self> {
        let ((tell, reports), (stop, stopped)) = (mpsc::channel(), mpsc::channel());
        let (root, (armed, arrivals)) = (first.injectee.pid, mpsc::channel());
        let reporter = Reporter {
            reports: tell,
            waker,
        };
        let search = Search {
            root,
            seen: FxHashSet::default(),
            armed,
            reporter: reporter.clone(),
        };
        let tending = Tending {
            root,
            placements: vec![first],
            options,
            reporter,
        };
        let look = move || match with_workers {
            true => search.run(&stopped),
            false => drop((stopped.recv(), search)),
        };
        thread::Builder::new()
            .name("ptally-workers".to_owned())
            .spawn(look)?;
        let work = move || tending.run(&arrivals);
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
    /// Goes on until the search has ended.
    fn run(mut self, arrivals: &Receiver<Placement>) {
        loop {
            let start = Instant::now();
            self.advance();
            let pause = match self.placements.iter().any(Placement::is_pending) {
                true => POLL.max(4 * start.elapsed()).min(4 * POLL),
                false => Duration::MAX,
            };
            match arrivals.recv_timeout(pause) {
                Ok(placement) => self.placements.push(placement),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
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
                    pass_wakes_on(link.clone(), self.reporter.waker.clone());
                }
                self.reporter.send(Report::Progress(pid, progress));
            }
        }
    }
}

impl Search {
    fn run(mut self, stopped: &Receiver<()>) {
        let goes_on = |pause| stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
        loop {
            let start = Instant::now();
            let workers = self.new_workers();
            let pause = SEARCH.max(100 * start.elapsed());
            for worker in workers {
                if !goes_on(Duration::ZERO) {
                    return;
                }
                self.attach(worker);
            }
            if !goes_on(pause) {
                return;
            }
        }
    }

    /// The youngest first, since a server's helpers start before the workers that are busy.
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

    fn attach(&self, worker: Pid) {
        let found = Report::Found(worker, tasks::parent(worker).unwrap_or(self.root));
        match Placement::attach(worker) {
            Ok(placement) => {
                self.reporter.send(found);
                let _ = self.armed.send(placement);
            }
            // It was forked with the hooks in place, and announces itself.
            Err(Refusal::Recorded) => {}
            Err(Refusal::Other(_)) if tasks::process_of(worker.main_thread()).is_none() => {}
            Err(Refusal::Other(why)) => {
                self.reporter.send(found);
                self.reporter
                    .send(Report::Progress(worker, Progress::Failed(why)));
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
