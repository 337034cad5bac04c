//! Takes ledgers on a thread of their own: by a walk, or else by carrying an earlier one forward.

use crate::Waker;
use crate::heap::{Holdings, LiveHeap, Ticket};
use ptally_ledger::carry::{self, Moment, Touched, Walk};
use ptally_ledger::touched::Touches;
use ptally_ledger::{Explanation, Recorded, path};
use ptally_os::OpenError;
use ptally_process::Pid;
use ptally_store::{Ledger, Reason, Upid};

use ptally_os::linux::vitals::{self, Sizes, Vitals};

use rustc_hash::{FxHashMap, FxHashSet};

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

/// Whether a ledger of `walked` bytes of RSS can stand for a moment at which there were `rss`.
pub(super) fn is_close(walked: u64, rss: u64) -> bool {
    /// The kernel counts RSS in batches for each processor.
    const SLACK: u64 = 512 << 10;
    walked.abs_diff(rss) <= (rss / 33).max(SLACK)
}

pub(super) struct Request {
    pub upid: Upid,
    pub pid: Pid,
    pub name: String,
    pub reason: Reason,
    /// When it was made.
    pub ts: u64,
    pub holdings: Holdings,
    pub touched: Option<Touched>,
    /// How to walk the process, if at all.
    pub walk: Option<WalkRequest>,
    /// With no walk, or one that comes too late, an earlier one is carried forward to these sizes.
    pub sizes: Option<Sizes>,
}

pub(super) struct WalkRequest {
    pub live_heap: Option<LiveHeap>,
    pub touches: Option<Touches>,
    /// The process waits until this is answered.
    pub ticket: Option<Ticket>,
    /// It is let go at this time, to exit or exec. What is read after that is worthless.
    pub deadline: Option<u64>,
}

enum Job {
    Take(Box<Request>),
    Forget(Upid),
}

/// What came of a request.
pub(super) struct Taken {
    pub upid: Upid,
    pub reason: Reason,
    /// The walk, if one was asked for.
    pub walked: Option<Result<Ledger, OpenError>>,
    pub carried: Vec<Ledger>,
    /// The CPU time that it took.
    pub cost: u64,
}

pub(super) struct Ledgers {
    jobs: Sender<Job>,
    results: Receiver<Taken>,
    outstanding: usize,
    /// The images of which the thread keeps something.
    asked: FxHashSet<Upid>,
}

impl Ledgers {
    pub fn start(waker: Waker) -> std::io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let (done, results) = mpsc::channel();
        let work = move || {
            let mut pasts = FxHashMap::<Upid, Past>::default();
            for job in queue {
                match job {
                    Job::Forget(upid) => drop(pasts.remove(&upid)),
                    Job::Take(request) => {
                        let past = pasts.entry(request.upid).or_default();
                        let ticket = request.walk.as_ref().and_then(|walk| walk.ticket);
                        let _ = done.send(past.take(*request));
                        if let Some(ticket) = ticket {
                            ticket.answer();
                        }
                        waker.wake();
                    }
                }
            }
        };
        let thread = thread::Builder::new().name("ptally-ledger".to_owned());
        thread.spawn(work)?;
        Ok(Self {
            jobs,
            results,
            outstanding: 0,
            asked: FxHashSet::default(),
        })
    }

    /// Whether a ledger is being taken.
    pub fn is_busy(&self) -> bool {
        self.outstanding > 0
    }

    pub fn request(&mut self, request: Request) {
        self.asked.insert(request.upid);
        self.outstanding += usize::from(self.jobs.send(Job::Take(Box::new(request))).is_ok());
    }

    /// Frees what is kept of an image that has ended.
    pub fn forget(&mut self, upid: Upid) {
        if self.asked.remove(&upid) {
            let _ = self.jobs.send(Job::Forget(upid));
        }
    }

    /// The next finished ledger. With `wait`, there is one as long as any was requested.
    pub fn next_taken(&mut self, wait: bool) -> Option<Taken> {
        let taken = if wait && self.outstanding > 0 {
            self.results.recv().ok()
        } else {
            self.results.try_recv().ok()
        }?;
        self.outstanding -= 1;
        Some(taken)
    }
}

/// What is kept of one image's ledgers.
#[derive(Default)]
struct Past {
    last: Walk,
    /// The walk that is nearest to a peak: the highest, or a later one close to it.
    highest: Walk,
    /// The highest RSS of a walk, or of an end that was carried forward.
    highest_rss: u64,
    /// A peak that a later walk may come nearer to, and its time.
    peak: Option<(Moment, u64)>,
    /// The time of the last walk.
    last_ts: u64,
    /// It has a ledger of its death, which a later word on that must replace.
    has_death: bool,
}

impl Past {
    fn take(&mut self, request: Request) -> Taken {
        let Request {
            upid, pid, reason, ..
        } = request;
        let (now, cpu_before) = (ptally_os::now(), vitals::thread_cpu_time());
        let ledger = |ts, reason, explanation| Ledger {
            upid,
            ts,
            reason,
            explanation,
        };
        let named = |carried| Explanation {
            pid,
            name: request.name.clone(),
            ..carried
        };
        // A process that waits is as it was when it began to, and that wait is no part of its life.
        let is_waiting = (request.walk.as_ref()).is_some_and(|walk| walk.ticket.is_some());
        let walked_at = if is_waiting {
            request.ts.max(self.last_ts + 1)
        } else {
            now
        };
        if request.walk.is_some() {
            self.last_ts = walked_at;
        }
        let mut walked = request.walk.map(|asked| walk(pid, asked));
        let ts = request.holdings.ts.unwrap_or(now);
        let holdings = carry::Holdings {
            touched: request.touched,
            ..request.holdings.named()
        };
        let mut carried = Vec::new();
        if let Some(Ok(walked)) = &mut walked {
            walked.mapped.clone_from(&holdings.mapped);
            self.last = Walk::new(walked, holdings, &self.last);
            let is_nearer = walked.rss > self.highest_rss;
            if is_nearer || is_close(walked.rss, self.highest_rss) {
                self.highest = self.last.clone();
            }
            self.highest_rss = self.highest_rss.max(walked.rss);
            if let Some((moment, ts)) = self.peak.as_ref().filter(|_| is_nearer)
                && self.misses(Reason::Peak, moment.rss)
                && let Some(better) = self.highest.carry_to(moment)
            {
                carried.push(ledger(*ts, Reason::Peak, named(better)));
            }
        } else if let Some(sizes) = request.sizes.filter(|sizes| self.misses(reason, sizes.rss)) {
            let moment = Moment {
                rss: sizes.rss,
                file_rss: sizes.files.saturating_sub(sizes.shared),
                shared_rss: sizes.shared,
                stack_size: sizes.stack,
                holdings,
            };
            let nearest = match reason {
                Reason::Peak => &self.highest,
                _ => &self.last,
            };
            if let Some(explanation) = nearest.carry_to(&moment) {
                if reason == Reason::Peak {
                    self.peak = Some((moment, ts));
                } else {
                    self.has_death |= reason == Reason::Death;
                    self.highest_rss = self.highest_rss.max(sizes.rss);
                }
                carried.push(ledger(ts, reason, named(explanation)));
            }
        }
        Taken {
            upid,
            reason,
            walked: walked.map(|walked| walked.map(|walked| ledger(walked_at, reason, walked))),
            carried,
            cost: vitals::thread_cpu_time() - cpu_before,
        }
    }

    /// Whether no ledger so far can stand for a moment with `rss`.
    fn misses(&self, reason: Reason, rss: u64) -> bool {
        match reason {
            Reason::Peak => rss > self.highest_rss && !is_close(self.highest_rss, rss),
            _ => self.has_death || !is_close(self.last.rss(), rss),
        }
    }
}

/// Whether memory was given back under a walk, which has it in its RSS and could not read it.
/// `rss_after` is asked only if much was not placed, or changed. A process that is dying has none.
fn is_torn(walked: &Explanation, rss_after: impl FnOnce() -> Option<u64>) -> bool {
    let in_heap = walked.hooks.map_or(0, |hooks| {
        // A heap that the hooks do not cover may be unsplit at any time.
        let unsplit = (walked.resident_under(path::UNSPLIT)).saturating_sub(hooks.unseen);
        unsplit.max(hooks.unsettled)
    });
    walked.unexplained().saturating_add(in_heap) > walked.rss / 20
        && rss_after().is_none_or(|now| now < walked.rss && !is_close(walked.rss, now))
}

fn walk(pid: Pid, request: WalkRequest) -> Result<Explanation, OpenError> {
    let is_late = || request.deadline.is_some_and(|end| ptally_os::now() >= end);
    if is_late() {
        return Err(OpenError::Gone(pid));
    }
    let target = ptally_os::open(pid)?;
    let mut recorded =
        (request.live_heap.as_ref()).map_or_else(Recorded::default, LiveHeap::recorded);
    recorded.touches = request.touches.as_ref();
    recorded.is_waiting = request.ticket.is_some();
    let explanation = ptally_ledger::explain(&target, &recorded);
    let is_torn = is_torn(&explanation, || Vitals::of(pid).resident());
    if target.has_ended() || is_late() || (is_torn && request.ticket.is_none()) {
        return Err(OpenError::Gone(pid));
    }
    Ok(explanation)
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_ledger::{Entry, HookCoverage};

    const MIB: u64 = 1 << 20;

    /// A walk of 100 MiB, of which 40 are under `row`.
    fn walk_with(row: &str, unseen: u64, unsettled: u64) -> Explanation {
        let entry = |path: &str, mib| Entry {
            path: path.to_owned(),
            resident: mib * MIB,
            ..Entry::default()
        };
        Explanation {
            rss: 100 * MIB,
            entries: vec![entry("stacks", 60), entry(row, 40)],
            hooks: Some(HookCoverage {
                unseen: unseen * MIB,
                unsettled: unsettled * MIB,
                ..HookCoverage::default()
            }),
            ..Explanation::default()
        }
    }

    #[test]
    fn a_walk_is_torn_if_it_missed_much_and_the_process_shrank() {
        for (walked, has_missed) in [
            (walk_with(path::LIVE, 0, 0), false),
            (walk_with(path::LIVE, 0, 30), true),
            (walk_with(path::UNSPLIT, 0, 0), true),
            (walk_with(path::UNSPLIT, 40, 0), false),
            (walk_with(path::UNEXPLAINED, 0, 0), true),
        ] {
            let after = |mib| is_torn(&walked, || Some(mib * MIB));
            assert_eq!([60, 99, 140].map(after), [has_missed, false, false]);
            assert_eq!(is_torn(&walked, || None), has_missed);
        }
    }
}
