//! Bounds the time for which a process that exits or execs waits for its last ledger.

use super::Monitor;
use crate::heap::{Pause, Ticket};
use crate::model::Model;
use crate::session::nanos;
use ptally_os::linux::vitals::Sizes;
use ptally_store::{Reason, Upid};

const MILLISECOND: u64 = 1_000_000;
/// A process waits this long or a twentieth of its life. Being woken takes a little more.
const USUAL_WAIT: u64 = 220 * MILLISECOND;
/// The wait with `--exact` or `--purge`, and the longest after a long life.
const LONGEST_WAIT: u64 = 10_000 * MILLISECOND;
/// A waiting process must see a heartbeat well within its timeout.
const BEAT: u64 = 10 * MILLISECOND;

/// The processes that wait for a ledger.
#[derive(Default)]
pub(super) struct Waiting {
    /// Each one's ticket, and when it is let go.
    tickets: Vec<(Ticket, u64)>,
}

impl Waiting {
    /// Lets go of the processes whose time is up.
    pub fn release_overdue(&mut self, now: u64) {
        self.tickets.retain(|&(ticket, deadline)| {
            if now >= deadline {
                ticket.answer();
            }
            !ticket.is_answered()
        });
    }

    /// Returns once none waits. They need a heartbeat meanwhile, and to be let go in time.
    pub fn see_out(&mut self) {
        while let Some(&(ticket, _)) = self.tickets.first() {
            std::thread::sleep(std::time::Duration::from_millis(1));
            ticket.beat();
            self.release_overdue(ptally_os::now());
        }
    }

    /// When the session must next turn for their sake.
    pub fn next_turn(&self, now: u64) -> u64 {
        let deadlines = self.tickets.iter().map(|&(_, end)| end.min(now + BEAT));
        deadlines.min().unwrap_or(u64::MAX)
    }
}

impl Monitor {
    pub(super) fn handle_pauses(&mut self, model: &mut Model) {
        while let Some(pause) = self.heap.next_pause() {
            self.handle_pause(model, pause);
        }
    }

    fn handle_pause(&mut self, model: &mut Model, pause: Pause) {
        let Pause {
            upid,
            reason,
            ticket,
        } = pause;
        self.first_touch.catch_up(&self.heap, model);
        let now = ptally_os::now();
        let is_end = reason == Reason::End;
        let sizes = is_end
            .then(|| self.poll_process(model, upid, now))
            .flatten();
        let wait = sizes.map_or(Some(LONGEST_WAIT), |sizes| {
            self.wait_for(model, upid, sizes, now)
        });
        if sizes.is_some() {
            let row = model.processes.row_mut(upid);
            row.peak_rss_final = !row.is_earlier_peak(row.peak_rss);
        }
        match (wait, ticket) {
            (Some(wait), _) => {
                let deadline = now.saturating_add(wait);
                (self.waiting.tickets).extend(ticket.map(|ticket| (ticket, deadline)));
                self.request_walk(
                    model,
                    upid,
                    reason,
                    ticket,
                    is_end.then_some(deadline),
                    sizes,
                );
            }
            (None, Some(ticket)) => {
                ticket.answer();
                if self.watched.get(&upid).is_some_and(|w| w.has_walk) {
                    self.request_ledger(model, upid, reason, None, sizes);
                }
            }
            (None, None) => {}
        }
        if is_end {
            self.report_peak(model, upid);
        }
    }

    /// How long `upid`, which is ending with `sizes`, may wait for a walk, if at all.
    fn wait_for(&self, model: &Model, upid: Upid, sizes: Sizes, now: u64) -> Option<u64> {
        let options = self.heap.options()?;
        if let Some(wait) = options.max_wait {
            return Some(nanos(wait));
        }
        let life = now.saturating_sub(model.processes.get(upid).row.start_ts);
        let wait = match self.options.exact || options.purge {
            true => LONGEST_WAIT,
            false => (life / 21).clamp(USUAL_WAIT, LONGEST_WAIT),
        };
        let is_hopeless = (self.watched.get(&upid))
            .is_some_and(|watched| watched.history.expected_cost(sizes.rss) > 2 * wait);
        let is_inherited = !options.purge && self.heap.is_mostly_inherited(upid, sizes);
        (!is_hopeless && !is_inherited).then_some(wait)
    }
}
