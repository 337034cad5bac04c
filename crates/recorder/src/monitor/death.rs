//! Gives a last ledger to a process that ended without a word, as a killed one does.
//!
//! Its events are all there, but its RSS is known only from the last poll. If it died at its peak,
//! the kernel tells that to its parent, and the ledger is of its very end.

use super::ledgers::{Request, is_close};
use super::polling::{SMALL_BYTES, is_first};
use super::{Monitor, Relation};
use crate::heap::{Holdings, When};
use crate::model::Model;
use ptally_ledger::carry::Touched;
use ptally_os::linux::vitals::Sizes;
use ptally_store::{Reason, Upid};
use rustc_hash::FxHashSet;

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
    /// The bytes that its events say it held last.
    pub fn held(&self) -> u64 {
        self.holdings.total()
    }

    fn size(&self) -> u64 {
        self.last_poll.1.peak.max(self.held())
    }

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
        if death.size() >= SMALL_BYTES {
            self.deaths.push(upid);
        }
        // The kernel tells only the highest peak.
        if (self.largest_death.as_ref()).is_none_or(|other| other.size() < death.size())
            && let Some(Death { upid: other, .. }) = self.largest_death.replace(death)
            && !self.watched.contains_key(&other)
            && !self.ended.iter().any(|&(ended, _)| ended == other)
        {
            self.ledgers.forget(other);
        }
    }

    /// Notes each process that ended without a word. The command's own status says more.
    pub(super) fn note_deaths(&mut self, model: &mut Model) {
        const TEXT: &str = "it ended with no call of exit seen, as a killed process does; only its parent learns its status";
        if self.deaths.is_empty() {
            return;
        }
        let before_exec = model.processes.rows().filter_map(|row| {
            (row.parent_upid).filter(|&parent| model.processes.get(parent).row.pid == row.pid)
        });
        let before_exec: FxHashSet<_> = before_exec.collect();
        let has_status = matches!(self.options.relation, Relation::Child);
        for upid in std::mem::take(&mut self.deaths) {
            let row = &model.processes.get(upid).row;
            let is_told = row.peak_rss_final
                || before_exec.contains(&upid)
                || (has_status && is_first(model, upid));
            if let Some(ts) = row.end_ts.filter(|_| !is_told) {
                model.note(ts, Some(upid), TEXT.to_owned());
            }
        }
    }

    /// Moves a last ledger to the very end, once the kernel has told the peak.
    pub(super) fn settle_death(&mut self, model: &Model) {
        let Some(death) = self.largest_death.take() else {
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
