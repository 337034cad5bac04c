//! Takes ledgers on a thread of their own, and decides when one is worth its cost.

use crate::Waker;
use crate::heap::Knowledge;
use ptally_agent::wire::Header;
use ptally_ledger::Recorded;
use ptally_os::linux::{channel, vitals};
use ptally_store::{Ledger, Reason};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

const MILLISECOND: u64 = 1_000_000;
/// Unasked ledgers may take one part in this many of a core.
const GROWTH_SHARE: u64 = 50;
/// Those of a process that is not growing take less.
const PERIODIC_SHARE: u64 = 200;
/// Less growth than this does not call for a ledger, however small the process.
const LEAST_GROWTH: u64 = 4 << 20;
const SHORTEST_PERIOD: u64 = 1000 * MILLISECOND;
/// Quiet time saves up for at most this much work, which a burst of growth may then spend.
const MOST_CREDIT: u64 = 2000 * MILLISECOND;

pub(crate) struct Request {
    pub upid: u32,
    pub pid: u32,
    pub reason: Reason,
    pub knowledge: Option<Knowledge>,
    /// The process waits until this is answered.
    pub ticket: Option<u32>,
}

/// A ledger, or why there is none.
pub(crate) struct Taken {
    pub upid: u32,
    pub reason: Reason,
    pub ledger: Result<Ledger, ptally_os::OpenError>,
    cost: u64,
}

pub(crate) struct Ledgers {
    requests: Sender<Request>,
    results: Receiver<Taken>,
    outstanding: usize,
    /// The time up to which earlier ledgers have spent their share.
    paid_until: u64,
    /// The same for the share of periodic ones.
    periodic_from: u64,
}

/// One process's last ledgers.
#[derive(Default)]
pub(crate) struct History {
    last_ts: u64,
    highest_rss: u64,
}

impl Ledgers {
    pub fn start(header: &'static Header, waker: Waker, now: u64) -> std::io::Result<Self> {
        let (requests, queue) = mpsc::channel::<Request>();
        let (done, results) = mpsc::channel();
        thread::Builder::new()
            .name("ptally-ledger".to_owned())
            .spawn(move || {
                for request in queue {
                    let ticket = request.ticket;
                    let _ = done.send(take(request));
                    if let Some(ticket) = ticket {
                        answer(header, ticket);
                    }
                    waker.wake();
                }
            })?;
        Ok(Self {
            requests,
            results,
            outstanding: 0,
            paid_until: now + 100 * MILLISECOND,
            periodic_from: now,
        })
    }

    /// Why a process with this `history` should have a ledger now, if it should. `period` is the
    /// user's wish, and `near_limit` says that it may be killed soon.
    pub fn due(
        &self,
        history: &mut History,
        rss: u64,
        near_limit: bool,
        period: Option<u64>,
        now: u64,
    ) -> Option<Reason> {
        if self.outstanding > 0 || now < self.paid_until {
            return None;
        }
        let growth_that_counts = match history.highest_rss {
            0 => 0,
            highest if near_limit => highest / 200,
            highest => (highest / 20).max(LEAST_GROWTH),
        };
        let reason = if rss > history.highest_rss + growth_that_counts {
            Reason::Growth
        } else if now - history.last_ts >= period.unwrap_or(SHORTEST_PERIOD)
            && (period.is_some() || now >= self.periodic_from)
        {
            Reason::Periodic
        } else {
            return None;
        };
        *history = History {
            last_ts: now,
            highest_rss: rss.max(history.highest_rss),
        };
        Some(reason)
    }

    pub fn request(&mut self, request: Request) {
        self.outstanding += usize::from(self.requests.send(request).is_ok());
    }

    /// The next finished ledger. With `wait`, there is one as long as any was requested.
    pub fn next_taken(&mut self, wait: bool, now: u64) -> Option<Taken> {
        let taken = if wait && self.outstanding > 0 {
            self.results.recv().ok()
        } else {
            self.results.try_recv().ok()
        }?;
        self.outstanding -= 1;
        if matches!(taken.reason, Reason::Growth | Reason::Periodic) {
            self.paid_until = self
                .paid_until
                .max(now.saturating_sub(MOST_CREDIT * GROWTH_SHARE))
                + taken.cost * GROWTH_SHARE;
            self.periodic_from = now + taken.cost * PERIODIC_SHARE;
        }
        Some(taken)
    }
}

/// Releases the process that waits with `ticket`.
pub(crate) fn answer(header: &Header, ticket: u32) {
    header.answer(ticket).store(ticket, SeqCst);
    channel::futex_wake(header.answer(ticket));
}

fn take(request: Request) -> Taken {
    let Request {
        upid,
        pid,
        reason,
        mut knowledge,
        ..
    } = request;
    let (ts, cpu_before) = (vitals::now(), vitals::thread_cpu_time());
    let ledger = ptally_os::open(pid).and_then(|target| {
        let recorded = knowledge
            .as_mut()
            .map_or_else(Recorded::default, Knowledge::recorded);
        let explanation = ptally_ledger::explain(&target, &recorded);
        if target.has_ended() {
            return Err(ptally_os::OpenError::Gone(pid));
        }
        Ok(Ledger {
            upid,
            ts,
            reason,
            explanation,
        })
    });
    Taken {
        upid,
        reason,
        ledger,
        cost: vitals::thread_cpu_time() - cpu_before,
    }
}
