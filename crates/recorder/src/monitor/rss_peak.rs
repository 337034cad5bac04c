//! Gives the kernel's peak of RSS a ledger, though it may pass between two polls.
//!
//! A poll that finds the high-water mark raised dates the peak to the span since the poll before,
//! and the hooks know what the process held at its high in that span.

use super::Monitor;
use super::death::Death;
use super::ledgers::{Request, is_close};
use super::polling::{SMALL_BYTES, is_first};
use crate::heap::{Holdings, When};
use crate::model::Model;
use ptally_os::linux::vitals::{self, Sizes};
use ptally_store::{Process, Reason, Upid, Value, key};

/// One image's peak of RSS.
#[derive(Default)]
pub(super) struct RssPeak {
    /// The high-water mark, and the file pages at the poll that found it.
    sizes: Sizes,
    /// The heap's window holds the moment of the peak.
    in_window: bool,
    /// What the image held at a peak near this one, and that peak.
    captured: Option<(Holdings, u64)>,
    /// The highest that has a ledger or needs none.
    reported: u64,
}

impl RssPeak {
    /// Passes over what came before the recording.
    pub fn start_from(&mut self, peak: u64) {
        self.reported = peak;
    }

    /// The bytes that the image held at a peak near this one, if they are known.
    pub fn held(&self) -> u64 {
        (self.captured.as_ref()).map_or(0, |(holdings, _)| holdings.total())
    }
}

impl Monitor {
    /// Follows the peak of `upid`, which has `sizes` now.
    pub(super) fn follow_peak(&mut self, model: &mut Model, upid: Upid, sizes: Sizes, now: u64) {
        let Some(peak) = self.watched.get_mut(&upid).map(|w| &mut w.peak) else {
            return;
        };
        let rose = sizes.peak > peak.sizes.rss;
        if rose {
            peak.sizes = Sizes {
                rss: sizes.peak,
                ..sizes
            };
            peak.in_window = true;
        }
        // While the process stays there, a walk may yet do better.
        let has_passed = !is_close(sizes.rss, peak.sizes.rss);
        if has_passed && peak.sizes.rss > peak.reported {
            self.first_touch.catch_up(&self.heap, model);
        }
        if rose {
            // The allocations behind the rise may be newer than the events read so far.
            self.heap.catch_up(model);
        }
        if has_passed {
            self.report_peak(model, upid);
        } else if !rose || !is_close(sizes.rss + self.heap.fall(upid), sizes.rss) {
            self.capture_peak(model, upid);
        }
        self.heap.start_window(upid, now);
    }

    fn capture_peak(&mut self, model: &Model, upid: Upid) {
        let least = if is_first(model, upid) {
            0
        } else {
            SMALL_BYTES
        };
        let Some(peak) = self.watched.get_mut(&upid).map(|w| &mut w.peak) else {
            return;
        };
        let (rss, last) = (peak.sizes.rss, peak.captured.as_ref().map_or(0, |c| c.1));
        // Each capture reads every stack, so a creeping peak gets only some.
        if std::mem::take(&mut peak.in_window) && rss >= least && rss > last + last / 100 {
            let holdings = self.heap.holdings(upid, When::WindowHigh, model);
            peak.captured = Some((holdings, rss));
        }
    }

    /// Asks for a ledger of the peak so far, which is made unless a walk came close.
    pub(super) fn report_peak(&mut self, model: &Model, upid: Upid) {
        // Its agent or its parent may have told of a last rise that no poll saw.
        let told = model.processes.get(upid).row.peak_rss;
        if let Some(peak) = self.watched.get_mut(&upid).map(|w| &mut w.peak)
            && told > peak.sizes.rss
        {
            (peak.sizes.rss, peak.in_window) = (told, true);
        }
        self.capture_peak(model, upid);
        let row = &model.processes.get(upid).row;
        let Some(watched) = self.watched.get_mut(&upid) else {
            return;
        };
        let peak = &mut watched.peak;
        // A child's peak may be no more than what it was forked with.
        let is_own = watched.has_walk || !self.heap.is_mostly_inherited(upid, peak.sizes);
        if let Some((holdings, _)) = &peak.captured
            && peak.sizes.rss > peak.reported
            && self.options.ledgers
            && is_own
            && !watched.refused
        {
            peak.reported = peak.sizes.rss;
            self.ledgers.request(Request {
                upid,
                pid: row.pid,
                name: row.name.clone(),
                reason: Reason::Peak,
                ts: ptally_os::now(),
                holdings: holdings.clone(),
                touched: self.first_touch.totals(upid),
                walk: None,
                sizes: Some(peak.sizes),
            });
        }
    }

    /// Takes what the kernel tells a parent: the peak of the command and of all that it waited for.
    /// That is the only word on a process that was killed.
    pub(super) fn settle_peaks(&self, model: &mut Model) {
        let highest = vitals::peak_of_children();
        if self
            .earlier_children
            .is_none_or(|earlier| highest <= earlier)
        {
            return;
        }
        let rows = || model.processes.rows();
        let known = rows().map(|row| row.peak_rss).max().unwrap_or(0);
        let is_open = |row: &&Process| !row.peak_rss_final && row.end_ts.is_some();
        let others = rows().filter(|row| !is_open(row)).map(|row| row.peak_rss);
        let others = others.max().unwrap_or(0);
        let is_above = |peak| highest > peak && !is_close(peak, highest);
        // It is lower than a poll's if nobody waited for that process.
        let is_of_open = is_above(others) && (highest >= known || is_close(known, highest));
        let held = |upid| {
            let death = self.largest_death.as_ref().filter(|its| its.upid == upid);
            death.map_or(0, Death::held)
        };
        let open = rows().filter(is_open);
        let open: Vec<_> = (open.map(|row| (row.upid, [row.peak_rss, held(row.upid)]))).collect();
        let owner = owner_of(highest, &open).filter(|_| is_of_open || rows().count() == 1);
        let highest = match owner.is_some() || is_above(known) {
            true => highest.max(known),
            false => known,
        };
        if let Some(upid) = owner {
            let row = model.processes.row_mut(upid);
            (row.peak_rss, row.peak_rss_final) = (highest, true);
        }
        let metadata = &mut model.batch.metadata;
        metadata.push((key::PEAK_RSS, Value::Number(highest)));
    }
}

/// Which of the images whose own peaks were not read had the `peak`: the only one, or the only one
/// that came within a quarter of it. Each has its highest RSS at a poll, and the bytes that it held.
fn owner_of(peak: u64, open: &[(Upid, [u64; 2])]) -> Option<Upid> {
    let is_near = |size: &u64| size.abs_diff(peak) <= peak / 4;
    let mut near = (open.iter()).filter(|(_, sizes)| open.len() == 1 || sizes.iter().any(is_near));
    let &(upid, _) = near.next()?;
    near.next().is_none().then_some(upid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peak_has_an_owner_only_if_no_other_came_near() {
        for (sizes, owner) in [
            (&[[0, 0]][..], Some(0)),
            (&[[0, 0], [96, 70], [1, 0]], Some(1)),
            (&[[0, 0], [20, 95]], Some(1)),
            (&[[0, 0], [20, 900]], None),
            (&[[90, 0], [96, 0]], None),
        ] {
            let open: Vec<_> = (0..).map(Upid).zip(sizes.to_vec()).collect();
            assert_eq!(owner_of(100, &open), owner.map(Upid), "{sizes:?}");
        }
    }
}
