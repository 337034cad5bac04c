//! Holds a thread while the recorder takes a ledger.

use crate::ring::DROPPED;
use crate::session::{self, Session};
use crate::{own_stack, placed, sampled, status, sys};
use core::sync::atomic::Ordering::Relaxed;
use ptally_wire::{Event, PauseReason};

/// Children that were never this large end without waiting for a ledger.
const LEDGER_THRESHOLD_BYTES: u64 = 16 << 20;

impl Session {
    /// Holds this thread while the recorder takes a ledger.
    pub fn pause(self, reason: PauseReason) {
        own_stack::run(|| {
            sampled::catch_up();
            let ticket = self.new_id();
            let image = self.image;
            if self.send(Event::Pause {
                image,
                ticket,
                reason,
            }) != DROPPED
            {
                self.ring.wait_for_answer(ticket);
            }
        });
    }

    /// As [`Self::pause_at_end`]. Most execs are a shell's small children, whose exact peak would
    /// cost much and decide nothing.
    pub fn pause_before_exec(self) {
        let small = sys::rough_peak_bytes().filter(|&bytes| bytes < LEDGER_THRESHOLD_BYTES / 2);
        self.pause_at_end(small.or_else(status::peak_resident_bytes));
    }

    /// Lets the recorder take the last ledger, if a process with that `peak` is worth the wait.
    pub fn pause_at_end(self, peak: Option<u64>) -> bool {
        sampled::catch_up();
        let is_first = self.ring.header.first_pid.load(Relaxed) == session::pid();
        // A program that ptally has attached to is never held up for a ledger.
        let may_wait = !cfg!(placed) || placed::orders().is_new != 0;
        let worth_it =
            may_wait && (is_first || peak.is_none_or(|bytes| bytes >= LEDGER_THRESHOLD_BYTES));
        if worth_it {
            self.pause(PauseReason::End);
        }
        worth_it
    }
}
