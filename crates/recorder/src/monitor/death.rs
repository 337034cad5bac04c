//! Gives a last ledger to a process that ended without a word, as a killed one does.
//!
//! Its events are all there, but its RSS is known only from the last poll. If it died at its peak,
//! the kernel tells that to its parent, and the ledger is of its very end.

use super::Monitor;
use super::ledgers::{Request, is_close};
use super::polling::{SMALL_BYTES, is_first};
use crate::heap::{Holdings, When};
use crate::model::Model;
use ptally_ledger::carry::Touched;
use ptally_os::linux::vitals::Sizes;
use ptally_store::{Reason, Upid};

/// What is known of the end of an image.
pub(super) struct Death {
    pub upid: Upid,
    /// The time of its last poll, and its sizes then.
    last_poll: (u64, Sizes),
    /// The most that it held since.
    holdings: Holdings,
    /// How much less it held at its end than that, or than at its peak.
    fall: u64,
    touched: Option<Touched>,
    /// Whether its memory is its own, and not what it was forked with.
    is_own: bool,
}

impl Death {
    /// Its sizes at its end, if it died at its final `peak`.
    fn at_peak(&self, peak: u64) -> Option<Sizes> {
        let last = self.last_poll.1;
        let has_risen = peak > last.peak && !is_close(last.peak, peak);
        let was_there = has_risen || is_close(last.rss, peak);
        (was_there && is_close(peak + self.fall, peak)).then_some(Sizes { rss: peak, ..last })
    }
}

impl Monitor {
    /// Asks for the last ledger of `upid`, which has ended, unless it did so itself.
    pub(super) fn report_death(&mut self, model: &Model, upid: Upid) {
        let row = &model.processes.get(upid).row;
        let Some(watched) = self.watched.get(&upid).filter(|one| !one.refused) else {
            return;
        };
        // Without events, the last walk says more than one that is carried forward.
        let has_events = row.heap_unseen.is_none() && self.heap.follows(upid);
        let is_wanted = self.options.ledgers && has_events && !row.peak_rss_final;
        let Some(last_poll) = watched.last_poll.filter(|_| is_wanted) else {
            return;
        };
        let holdings = self.heap.holdings(upid, When::WindowHigh, model);
        // A free is told before its pages go, so the last poll may have come between the two.
        let before_poll = watched.peak.held().saturating_sub(holdings.total());
        let death = Death {
            upid,
            last_poll,
            holdings,
            fall: self.heap.fall(upid).saturating_add(before_poll),
            touched: self.first_touch.totals(upid),
            is_own: watched.has_walk || !self.heap.is_mostly_inherited(upid, last_poll.1),
        };
        self.request_last(model, &death, last_poll);
        // The kernel's peak can be told to be a process's only if no other has died.
        self.first_death.get_or_insert(death);
    }

    /// Moves a last ledger to the very end, once the kernel has told the peak.
    pub(super) fn settle_death(&mut self, model: &Model) {
        let Some(death) = self.first_death.take() else {
            return;
        };
        let row = &model.processes.get(death.upid).row;
        let sizes = death.at_peak(row.peak_rss).filter(|_| row.peak_rss_final);
        if let Some(end) = row.end_ts.zip(sizes) {
            self.request_last(model, &death, end);
        }
    }

    fn request_last(&mut self, model: &Model, death: &Death, (ts, sizes): (u64, Sizes)) {
        let (upid, row) = (death.upid, &model.processes.get(death.upid).row);
        if death.is_own && sizes.rss > 0 && (sizes.rss >= SMALL_BYTES || is_first(model, upid)) {
            let mut holdings = death.holdings.clone();
            holdings.ts = Some(ts);
            self.ledgers.request(Request {
                upid,
                pid: row.pid,
                name: row.name.clone(),
                reason: Reason::Death,
                ts,
                holdings,
                touched: death.touched.clone(),
                walk: None,
                sizes: Some(sizes),
            });
        }
    }
}
