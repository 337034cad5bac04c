//! Watches the recorded processes' sizes, and asks for and collects their ledgers.

use super::Session;
use crate::ledgers::{self, Request};
use crate::pace::History;
use ptally_os::linux::vitals::Vitals;
use ptally_os::{Lull, OpenError};
use ptally_store::Reason;

/// So many processes are looked at in one tick, in turn.
const LOOKS_PER_TICK: usize = 16;
/// A child smaller than this is not worth a ledger, and may be gone in a moment.
const SMALL_BYTES: u64 = 16 << 20;
/// Late events of an image may still come for this many nanoseconds after its end.
const AFTERLIFE: u64 = 1_000_000_000;

pub(super) struct Watched {
    vitals: Vitals,
    history: History,
    /// Its ledgers fail, and the user has been told.
    refused: bool,
}

impl Session {
    /// Notices ended processes, and asks for the ledgers that are due.
    pub(super) fn look_at_processes(&mut self, now: u64) {
        let running = self.model.processes.running();
        let in_turn = running
            .range(self.last_looked_at + 1..)
            .chain(running.range(..=self.last_looked_at));
        for upid in in_turn.take(LOOKS_PER_TICK).copied().collect::<Vec<_>>() {
            self.last_looked_at = upid;
            let Some(rss) = self.look_at(upid, now) else {
                continue;
            };
            let Some(watched) = self
                .watched
                .get_mut(&upid)
                .filter(|watched| !watched.refused)
            else {
                continue;
            };
            if watched.history.stirs(rss) {
                self.lull = Lull::since(now);
            }
            let row = &self.model.processes.get(upid).row;
            if (rss >= SMALL_BYTES || row.pid == self.model.processes.get(0).row.pid)
                && !self.heap.is_leaving(upid)
                && !self.ledgers.is_busy()
                && let Some(reason) = self.pace.due(&mut watched.history, row.pid, rss, now)
            {
                self.request_ledger(upid, reason, None);
            }
        }
        let running = self.model.processes.running();
        self.departed.extend(
            self.watched
                .extract_if(|upid, _| !running.contains(upid))
                .map(|(upid, _)| (upid, now)),
        );
        if !self.departed.is_empty() || running.len() > LOOKS_PER_TICK {
            self.lull = Lull::since(now);
        }
        while let Some((upid, _)) = self
            .departed
            .pop_front_if(|&mut (_, ended)| now - ended > AFTERLIFE)
        {
            self.model.release(upid);
        }
        self.heap.tick(&mut self.model, now);
    }

    /// The RSS of a running image.
    pub(super) fn look_at(&mut self, upid: u32, now: u64) -> Option<u64> {
        let pid = Some(self.model.processes.get(upid).row.pid).filter(|&pid| pid != 0)?;
        let new = || Watched {
            vitals: Vitals::of(pid),
            history: History::default(),
            refused: false,
        };
        let rss = self
            .watched
            .entry(upid)
            .or_insert_with(new)
            .vitals
            .resident();
        match rss {
            Some(rss) => self.raise_peak_rss(upid, rss),
            None => self.model.processes.end(upid, now),
        }
        rss
    }

    /// Notes that `upid` has had `rss` bytes resident.
    fn raise_peak_rss(&mut self, upid: u32, rss: u64) {
        if rss > self.model.processes.get(upid).row.peak_rss {
            self.model.processes.row_mut(upid).peak_rss = rss;
        }
    }

    pub(super) fn request_ledger(&mut self, upid: u32, reason: Reason, ticket: Option<u32>) {
        let pid = Some(self.model.processes.get(upid).row.pid)
            .filter(|&pid| pid != 0 && self.options.ledgers);
        match (pid, ticket) {
            (None, Some(ticket)) => ledgers::answer(self.heap.header(), ticket),
            (None, None) => {}
            (Some(pid), _) => self.ledgers.request(Request {
                upid,
                pid,
                reason,
                knowledge: self.heap.knowledge(upid, reason, &self.model),
                ticket,
            }),
        }
    }

    pub(super) fn collect_ledgers(&mut self, wait: bool) {
        while let Some(taken) = self.ledgers.next_taken(wait) {
            // Unless the process waited, it may have exec'd under the walk.
            let paused = !matches!(taken.reason, Reason::Growth | Reason::Periodic);
            if !paused {
                self.pace.charge(taken.cost, ptally_os::now());
            }
            match taken.ledger {
                Ok(ledger) if paused || self.model.processes.running().contains(&taken.upid) => {
                    self.raise_peak_rss(
                        taken.upid,
                        ledger
                            .explanation
                            .peak_rss
                            .unwrap_or(0)
                            .max(ledger.explanation.rss),
                    );
                    self.model.batch.ledgers.push(ledger);
                }
                Ok(_) | Err(OpenError::Gone(_) | OpenError::NoMemory { .. }) => {}
                Err(error) => {
                    self.watched
                        .entry(taken.upid)
                        .and_modify(|watched| watched.refused = true);
                    let text = error.to_string().replace("\nhelp: ", "; ");
                    self.model.note(
                        ptally_os::now(),
                        Some(taken.upid),
                        format!("no ledger was taken: {text}"),
                    );
                }
            }
        }
    }
}
