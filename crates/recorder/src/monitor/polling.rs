//! Polls the recorded processes' sizes, and asks for and collects their ledgers.

use super::Monitor;
use super::ledgers::{Request, WalkRequest};
use super::rss_peak::RssPeak;
use super::schedule::History;
use crate::heap::{Ticket, When};
use crate::model::Model;
use crate::processes::Origin;
use ptally_base::units::size;
use ptally_os::linux::tasks;
use ptally_os::linux::vitals::{Sizes, Vitals};
use ptally_os::{OpenError, title};
use ptally_process::Pid;
use ptally_store::{FoundSizes, Reason, Upid};

/// So many processes are polled in one tick, in turn.
const POLLS_PER_TICK: usize = 16;
/// Those that turn out to have ended cost little, and count only toward this.
const MOST_TRIED: usize = 256;
/// A child smaller than this is not worth a ledger, and may be gone in a moment.
pub(super) const SMALL_BYTES: u64 = 16 << 20;
/// Late events of an image may still come for this many nanoseconds after its end.
const LATE_EVENT_WINDOW: u64 = 1_000_000_000;
/// A forked child younger than this is likely to exec, and a walk would hold that up.
const YOUNG: u64 = 250_000_000;
/// Most of a script's children end before this age, and are never polled.
const FIRST_POLL: u64 = 10_000_000;

pub(super) struct Watched {
    vitals: Vitals,
    pub history: History,
    pub peak: RssPeak,
    /// When it was last polled, and its sizes then.
    pub last_poll: Option<(u64, Sizes)>,
    /// A walk of it has been asked for.
    pub has_walk: bool,
    /// Its ledgers fail, and the user has been told.
    pub refused: bool,
}

/// Whether `upid` is an image of the process that the recording began with.
pub(super) fn is_first(model: &Model, upid: Upid) -> bool {
    let pid = |upid| model.processes.get(upid).row.pid;
    pid(upid) == pid(Upid(0))
}

/// Notes that `upid` has had `rss` bytes resident.
fn raise_peak_rss(model: &mut Model, upid: Upid, rss: u64) {
    if rss > model.processes.get(upid).row.peak_rss {
        model.processes.row_mut(upid).peak_rss = rss;
    }
}

/// Whether `upid` ran before the recording. An exec starts a new image, with a new high-water mark.
fn is_older(model: &Model, upid: Upid) -> bool {
    let (image, start) = (
        model.processes.get(upid),
        model.processes.get(Upid(0)).row.start_ts,
    );
    upid == Upid(0)
        || (image.origin == Origin::Fork
            && tasks::start_time(image.row.pid).is_some_and(|born| born + YOUNG < start))
}

/// Keeps the `sizes` at which `upid` was found running, and tells of an earlier peak well above them.
fn note_found(model: &mut Model, upid: Upid, Sizes { rss, peak, .. }: Sizes) {
    model.processes.row_mut(upid).found = Some(FoundSizes { rss, peak });
    if peak > rss + SMALL_BYTES.max(rss / 4) {
        let text = format!(
            "it had reached {} before the recording, which is left out; a lower peak between two polls is missed",
            size(peak)
        );
        model.note(ptally_os::now(), Some(upid), text);
    }
}

/// Gives a forked worker the title that it has taken since. The kernel calls it `short`.
fn retitle(model: &mut Model, upid: Upid, short: &str) {
    let image = model.processes.get(upid);
    if image.origin == Origin::Fork
        && !image.row.name.contains(": ")
        && let Some(name) = title::whole_name(image.row.pid, short, &mut model.processes.masker)
        && name.contains(": ")
    {
        model.processes.row_mut(upid).name = name;
    }
}

impl Monitor {
    /// Notices ended processes, and asks for the ledgers that are due.
    pub(super) fn poll_processes(&mut self, model: &mut Model, now: u64) {
        if let Some(first) = model.processes.rows().next() {
            self.pressure.poll(first.pid, now);
        }
        let running = model.processes.running();
        let in_turn = running
            .range(Upid(self.last_polled.0 + 1)..)
            .chain(running.range(..=self.last_polled));
        let (was_busy, mut walked) = (self.ledgers.is_busy(), None);
        let polls_all = running.len() <= POLLS_PER_TICK;
        let mut polls = 0;
        for upid in in_turn.take(MOST_TRIED).copied().collect::<Vec<_>>() {
            if polls == POLLS_PER_TICK {
                break;
            }
            self.last_polled = upid;
            let age = now.saturating_sub(model.processes.get(upid).row.start_ts);
            if age < FIRST_POLL && !is_first(model, upid) {
                continue;
            }
            if let Some(sizes) = self.poll_process(model, upid, now) {
                self.first_touch.consider(upid, sizes, &self.heap, model);
                self.schedule_ledgers(model, upid, sizes, now);
            }
            polls += usize::from(model.processes.running().contains(&upid));
            walked = walked.or((!was_busy && self.ledgers.is_busy()).then_some(upid));
        }
        self.schedule.end_round(now);
        // Otherwise the same process would be first each time, and take the whole budget.
        self.last_polled = walked.filter(|_| polls_all).unwrap_or(self.last_polled);
        let mut unpolled = model.processes.take_ended();
        self.has_seen_end |= !unpolled.is_empty();
        unpolled.retain(|upid| !self.watched.contains_key(upid));
        (self.ended).extend(unpolled.into_iter().map(|upid| (upid, now)));
        let running = model.processes.running();
        let mut ended: Vec<_> = self.watched.keys().copied().collect();
        ended.retain(|upid| !running.contains(upid));
        if !ended.is_empty() || running.len() > POLLS_PER_TICK {
            self.time_to_change = 0;
        }
        if !ended.is_empty() {
            // Their last events may be newer than those read so far.
            self.heap.catch_up(model);
        }
        for upid in ended {
            self.report_peak(model, upid);
            self.report_death(model, upid);
            self.watched.remove(&upid);
            self.ended.push_back((upid, now));
        }
        while let Some((upid, _)) = self
            .ended
            .pop_front_if(|&mut (_, ended)| now - ended > LATE_EVENT_WINDOW)
        {
            model.release(upid);
            if (self.largest_death.as_ref()).is_none_or(|death| death.upid != upid) {
                self.ledgers.forget(upid);
            }
            self.first_touch.forget(upid);
        }
    }

    fn schedule_ledgers(&mut self, model: &mut Model, upid: Upid, sizes: Sizes, now: u64) {
        let row = &model.processes.get(upid).row;
        let is_worth_it = (sizes.rss >= SMALL_BYTES || is_first(model, upid))
            && (now.saturating_sub(row.start_ts) > YOUNG
                || !self.heap.is_mostly_inherited(upid, sizes))
            && !self.heap.is_leaving(upid)
            && !self.ledgers.is_busy();
        let near_limit = (self.pressure.near_limit()).is_some_and(|limit| sizes.rss >= limit / 4);
        let Some(watched) = self.watched.get_mut(&upid) else {
            return;
        };
        let time = watched.history.time_to_resize(sizes.rss, now);
        self.time_to_change = self.time_to_change.min(if near_limit { 0 } else { time });
        if is_worth_it
            && !watched.refused
            && let Some(reason) =
                (self.schedule).due(&mut watched.history, row.pid, sizes, near_limit, now)
        {
            self.first_touch.catch_up(&self.heap, model);
            self.request_walk(model, upid, reason, None, None, None);
        }
    }

    /// The sizes of a running image. Its peak is of the time since the recording began.
    pub(super) fn sizes_of(&mut self, model: &mut Model, upid: Upid) -> Option<Sizes> {
        let pid = Some(model.processes.get(upid).row.pid).filter(|&pid| pid != Pid::default())?;
        let new = || Watched {
            vitals: Vitals::of(pid),
            history: History::default(),
            peak: RssPeak::default(),
            last_poll: None,
            has_walk: false,
            refused: false,
        };
        let is_new = !self.watched.contains_key(&upid);
        let watched = self.watched.entry(upid).or_insert_with(new);
        let mut sizes = watched.vitals.sizes()?;
        if is_new && self.options.is_attached && is_older(model, upid) {
            note_found(model, upid, sizes);
            watched.history.is_found = true;
            watched.peak.start_from(sizes.rss);
        }
        let row = &model.processes.get(upid).row;
        if row.is_earlier_peak(sizes.peak) {
            sizes.peak = row.peak_rss.max(sizes.rss);
        }
        Some(sizes)
    }

    /// Polls a running image.
    pub(super) fn poll_process(
        &mut self,
        model: &mut Model,
        upid: Upid,
        now: u64,
    ) -> Option<Sizes> {
        // In another pid namespace, only its agent can tell of it.
        if model.processes.get(upid).row.pid == Pid::default() {
            return None;
        }
        let sizes = self.sizes_of(model, upid);
        match sizes {
            Some(sizes) => {
                (self.watched.entry(upid)).and_modify(|one| one.last_poll = Some((now, sizes)));
                raise_peak_rss(model, upid, sizes.peak);
                self.follow_peak(model, upid, sizes, now);
            }
            None => model.processes.end(upid, now),
        }
        sizes
    }

    /// Asks for a walk. If it is not over by `deadline`, an earlier one is carried to `sizes`.
    pub(super) fn request_walk(
        &mut self,
        model: &Model,
        upid: Upid,
        reason: Reason,
        ticket: Option<Ticket>,
        deadline: Option<u64>,
        sizes: Option<Sizes>,
    ) {
        if self.options.ledgers && model.processes.get(upid).row.pid != Pid::default() {
            let walk = WalkRequest {
                live_heap: self.heap.live_heap(upid, reason, model),
                touches: self.first_touch.touches(upid),
                ticket,
                deadline,
            };
            (self.watched.entry(upid)).and_modify(|watched| watched.has_walk = true);
            self.request_ledger(model, upid, reason, Some(walk), sizes);
        } else if let Some(ticket) = ticket {
            ticket.answer();
        }
    }

    pub(super) fn request_ledger(
        &mut self,
        model: &Model,
        upid: Upid,
        reason: Reason,
        walk: Option<WalkRequest>,
        sizes: Option<Sizes>,
    ) {
        let row = &model.processes.get(upid).row;
        self.ledgers.request(Request {
            upid,
            pid: row.pid,
            name: row.name.clone(),
            reason,
            ts: ptally_os::now(),
            holdings: self.heap.holdings(upid, When::Now, model),
            touched: self.first_touch.totals(upid),
            walk,
            sizes,
        });
    }

    pub(super) fn collect_ledgers(&mut self, model: &mut Model, wait: bool) {
        while let Some(taken) = self.ledgers.next_taken(wait) {
            // Unless the process waited, it may have exec'd under the walk.
            let paused = !matches!(taken.reason, Reason::Growth | Reason::Periodic);
            if !paused {
                self.schedule.charge(taken.cost, ptally_os::now());
            }
            let watched = self.watched.get_mut(&taken.upid);
            match taken.walked {
                Some(Ok(ledger)) if paused || model.processes.running().contains(&taken.upid) => {
                    let (rss, peak) = (ledger.explanation.rss, ledger.explanation.peak_rss);
                    if let Some(watched) = watched {
                        watched.history.walked(rss, taken.cost);
                    }
                    let row = &model.processes.get(taken.upid).row;
                    let peak = peak.filter(|&mark| !row.is_earlier_peak(mark));
                    raise_peak_rss(model, taken.upid, peak.unwrap_or(0).max(rss));
                    retitle(model, taken.upid, &ledger.explanation.name);
                    self.first_touch.walked(taken.upid, &ledger.explanation);
                    model.batch.ledgers.push(ledger);
                }
                None | Some(Ok(_) | Err(OpenError::Gone(_) | OpenError::NoMemory { .. })) => {}
                Some(Err(error)) => {
                    if let Some(watched) = watched {
                        watched.refused = true;
                    }
                    let text = error.diagnostic().one_line();
                    model.note(
                        ptally_os::now(),
                        Some(taken.upid),
                        format!("no ledger was taken: {text}"),
                    );
                    continue;
                }
            }
            model.batch.ledgers.extend(taken.carried);
        }
    }
}
