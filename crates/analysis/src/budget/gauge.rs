//! How much of a quantity a source shows, and how much more its gaps may hide.

use super::reading::Reading;
use super::{Quantity, can_exist};
use crate::coverage::{Coverage, Gap, LEAST_SECOND_HEAP, ProcessBytes, Spike, whose};
use crate::live::Depth;
use crate::{Content, Source};
use anyhow::Result;
use ptally_base::units::{elapsed, size};
use ptally_formats::about_memory;
use ptally_ledger::carry::NOT_WALKED;
use ptally_ledger::{Entry, Explanation, path};
use ptally_process::How;
use ptally_store::{Amount, At, Error, Filter, LedgerInfo, Metric, Reason, Recording, Upid, key};

struct Ledger {
    upid: Option<Upid>,
    /// Whose it is and when it was taken.
    place: String,
    entries: Vec<Entry>,
    /// Whether it is an earlier walk, carried forward by events.
    is_carried: bool,
    is_of_end: bool,
    /// If it stands for a moment that it is not of: how much higher RSS may have been then.
    unseen_growth: u64,
}

impl Ledger {
    fn rows_under<'a>(&'a self, row: &'a str) -> impl Iterator<Item = &'a Entry> {
        self.entries
            .iter()
            .filter(move |entry| path::is_under(&entry.path, row))
    }

    fn bytes_under(&self, row: &str) -> u64 {
        self.rows_under(row)
            .map(|entry| entry.resident)
            .fold(0, u64::saturating_add)
    }

    /// What counts toward a budget on `row`. What a carried ledger leaves unexplained is only
    /// not yet walked.
    fn counted(&self, row: &str) -> u64 {
        match self.is_carried && row == path::UNEXPLAINED {
            true => 0,
            false => self.bytes_under(row),
        }
    }

    /// The mapped bytes under `row` that no walk saw, and which one might have put elsewhere.
    fn not_walked(&self, row: &str) -> u64 {
        let rows = self.rows_under(row).filter(|_| self.is_carried);
        rows.filter(|entry| entry.path.split('/').any(|name| name == NOT_WALKED))
            .map(|entry| entry.resident)
            .sum()
    }

    /// The bytes of `row` that samples gave. Those of a walk add up to a counted whole.
    fn estimated(&self, row: &str) -> u64 {
        let rows = self.rows_under(row);
        rows.filter(|entry| entry.how == How::Estimated && path::is_under(&entry.path, "heap"))
            .filter(|entry| entry.path == row || (self.is_carried && !row.is_empty()))
            .map(|entry| entry.resident)
            .sum()
    }

    /// The coarser row that may hold bytes of `row`, and its size.
    fn hiding_place(&self, row: &str) -> Option<(String, u64)> {
        let is_present = |row| self.rows_under(row).next().is_some();
        let coarser = path::ancestors(row).flat_map(|parent| {
            let is_whole = self.rows_under(parent).all(|entry| entry.path == parent);
            let whole = is_whole.then(|| parent.to_owned());
            whole.into_iter().chain([format!("{parent}/unsplit")])
        });
        // With an allocator that ptally does not know, there are no heap rows at all.
        let has_unknown_heap = path::is_under(row, "heap") && !is_present("heap");
        let places = coarser.chain(has_unknown_heap.then(|| path::UNEXPLAINED.to_owned()));
        let sized = |place: String| {
            let bytes = self.bytes_under(&place);
            (place, bytes)
        };
        let apart = places.filter(|place| !path::is_under(row, place) || !is_present(row));
        apart.map(sized).max_by_key(|&(_, bytes)| bytes)
    }
}

/// Whether the pages of a direct mapping may belong to `row`.
fn may_be_mapped(row: &str) -> bool {
    let kinds = ["runtime", "shared", "files", "mmap", "stacks"];
    row.is_empty() || kinds.iter().any(|kind| path::is_under(row, kind))
}

/// Reads quantities off one source: at one moment, or the highest over all.
pub struct Gauge<'a> {
    source: &'a Source,
    coverage: &'a Coverage,
    process: Option<&'a str>,
    at: Option<At>,
    ledgers: Vec<Ledger>,
    /// The mean bytes between heap samples; 0 if there are none.
    interval: u64,
}

impl<'a> Gauge<'a> {
    pub fn new(source: &'a Source, at: Option<At>) -> Result<Self> {
        source.require_moment(at.unwrap_or_default())?;
        let process = source.process.as_deref();
        let only = |ledger: &Explanation| {
            vec![Ledger {
                upid: None,
                place: String::new(),
                entries: ledger.entries.clone(),
                is_carried: ledger.carried_from.is_some(),
                is_of_end: true,
                unseen_growth: 0,
            }]
        };
        let (ledgers, interval) = match &source.content {
            Content::Ledger(ledger) => (only(ledger), None),
            Content::Core(core) => (only(&core.ledger()), None),
            Content::Running(running) => (only(&running.snapshot(process, Depth::Blocks)?), None),
            Content::Recording(recording) => (
                ledgers_of(recording, process, at)?,
                recording.number(key::INTERVAL)?,
            ),
        };
        Ok(Self {
            source,
            coverage: &source.coverage,
            process,
            at,
            ledgers,
            interval: interval.unwrap_or(0),
        })
    }

    /// Whether `row` is a row here, or could be one.
    pub fn knows(&self, row: &str) -> bool {
        can_exist(row) || self.has(row)
    }

    fn has(&self, row: &str) -> bool {
        self.ledgers
            .iter()
            .any(|ledger| ledger.rows_under(row).next().is_some())
    }

    pub fn read(&self, quantity: &Quantity) -> Result<Reading> {
        let mut reading = match quantity {
            Quantity::Rss => self.rss(),
            Quantity::Total(metric) => self.total(*metric)?,
            Quantity::Row(row) => self.row(row),
            Quantity::Wait(reason) => super::waits::read(self.source, self.at, *reason)?,
        };
        // The heap's peak is the whole run's, whatever the moment.
        let is_at_a_time =
            matches!(self.at, Some(At::Time(_))) && *quantity != Quantity::Total(Metric::Peak);
        for gap in &self.coverage.gaps {
            if matches!(gap, Gap::IncompleteMap { .. }) || (gap.cuts_short() && !is_at_a_time) {
                reading.may_reach(u64::MAX, || gap.to_string());
            }
        }
        Ok(reading)
    }

    /// The highest that `row` is in any ledger.
    fn in_ledgers(&self, row: &str) -> Reading {
        let Some(highest) = self.ledgers.iter().max_by_key(|ledger| ledger.counted(row)) else {
            return Reading::unknown(format!("{} has no ledger", self.source.name));
        };
        let is_leaf = highest.entries.iter().any(|entry| entry.path == row);
        let remark = match highest.rows_under(row).map(|entry| entry.how).max() {
            None if !self.has(row) => "no ledger has this row".to_owned(),
            Some(How::Estimated) if is_leaf || (highest.is_carried && !row.is_empty()) => {
                format!("estimated {}", highest.place)
            }
            Some(How::Guessed) if is_leaf => format!("guessed {}", highest.place),
            _ => highest.place.clone(),
        };
        let mut reading = Reading::exact(highest.counted(row), remark);
        for ledger in &self.ledgers {
            reading.may_reach(ledger.counted(row) + ledger.unseen_growth, || {
                format!("the nearest ledger is of another moment: {}", ledger.place)
            });
        }
        match highest.estimated(row) {
            0 => reading,
            // No sample stands for more than an interval beyond its own bytes.
            bytes => reading.sampled(bytes.saturating_mul(self.interval).isqrt(), self.interval),
        }
    }

    fn row(&self, row: &str) -> Reading {
        let mut reading = self.in_ledgers(row);
        for ledger in &self.ledgers {
            if let Some((place, hidden)) = ledger.hiding_place(row) {
                reading.may_reach(ledger.counted(row).saturating_add(hidden), || {
                    format!("{} in `{place}` may belong to it", size(hidden))
                });
            }
        }
        if may_be_mapped(row) {
            self.allow_for_unwalked_mappings(row, &mut reading);
        }
        for spike in &self.coverage.spikes {
            self.allow_for_spike(row, spike, &mut reading);
        }
        if ["heap", path::LIVE, path::UNRECORDED].contains(&row) {
            self.allow_for_unknown_allocators(row, &mut reading);
        }
        reading
    }

    /// Only a walk tells a runtime's pages and shared ones from other mappings.
    fn allow_for_unwalked_mappings(&self, row: &str, reading: &mut Reading) {
        let why = |bytes| format!("{} were mapped while no walk was made", size(bytes));
        for ledger in &self.ledgers {
            let elsewhere = ledger.not_walked("") - ledger.not_walked(row);
            reading.may_reach(ledger.counted(row) + elsewhere, || why(elsewhere));
        }
        let sure = |ledger: &Ledger| ledger.counted(row).saturating_sub(ledger.not_walked(row));
        let (least, shown) = (self.ledgers.iter().map(sure).max(), reading.bytes);
        if let Some(least) = least.filter(|_| !path::is_under(row, "runtime")) {
            reading.may_fall_to(least, || why(shown - least));
        }
    }

    /// The highest that `row` is in the ledgers of one process.
    fn highest_in(&self, upid: Option<Upid>, row: &str) -> u64 {
        let own = self.ledgers.iter().filter(|ledger| ledger.upid == upid);
        own.map(|ledger| ledger.counted(row)).max().unwrap_or(0)
    }

    fn allow_for_unknown_allocators(&self, row: &str, reading: &mut Reading) {
        for gap in &self.coverage.gaps {
            if !matches!(gap, Gap::UnseenHeap { place, .. } if place.may_be_any_heap()) {
                continue;
            }
            for share in gap.shares() {
                let hidden = match self.at {
                    Some(At::End) => share.bytes_at_end,
                    _ => share.bytes,
                };
                let shown = self.highest_in(Some(share.process.upid), row);
                reading.may_reach(shown.saturating_add(hidden), || gap.to_string());
            }
        }
    }

    /// Allows that `row` rose and fell between two ledgers.
    fn allow_for_spike(&self, row: &str, spike: &Spike, reading: &mut Reading) {
        let upid = spike.process.as_ref().map(|process| process.upid);
        let own = || self.ledgers.iter().filter(|ledger| ledger.upid == upid);
        let shown = self.highest_in(upid, row);
        let most = |hidden| shown.saturating_add(hidden).min(spike.ceiling);
        let mapped = spike.mapped.anonymous.saturating_add(spike.mapped.files);
        if mapped > 0 && may_be_mapped(row) && matches!(self.at, None | Some(At::Time(_))) {
            reading.may_reach(most(mapped), || mapped_unseen(spike, mapped));
        }
        match self.at {
            Some(At::Time(_)) => return,
            Some(At::End) if own().any(|ledger| ledger.is_of_end) => return,
            _ => {}
        }
        let is_walk_of_peak = self.at == Some(At::Peak) && !own().any(|ledger| ledger.is_carried);
        let is_of_blocks = path::is_under(path::REQUESTED, row) && !is_walk_of_peak;
        let hidden = (spike.resident).max(if is_of_blocks { spike.requested } else { 0 });
        reading.may_reach(most(hidden), || {
            let whose = whose(spike.process.as_ref());
            match spike.is_certain {
                true => format!(
                    "{whose} once had {} more than its ledgers account for",
                    size(hidden)
                ),
                false => format!("{whose} ended before its peak was read"),
            }
        });
    }

    fn rss(&self) -> Reading {
        let is_resident = |ledger: &Ledger| !about_memory::is_explicit_tree(&ledger.entries);
        if !self.ledgers.iter().all(is_resident) {
            let name = &self.source.name;
            return Reading::unknown(format!("{name} has allocated bytes, not resident ones"));
        }
        let (Some(peak), None | Some(At::Peak)) = (&self.coverage.peak_rss, self.at) else {
            let mut reading = self.in_ledgers("");
            for spike in &self.coverage.spikes {
                self.allow_for_spike("", spike, &mut reading);
            }
            return reading;
        };
        let remark = format!("the kernel's peak, in {}", whose(peak.process.as_ref()));
        let mut reading = Reading::exact(peak.bytes, remark);
        // A process that runs on has a reason of its own.
        if self.coverage.cut_short().is_none() {
            reading.may_reach(peak.at_most.unwrap_or(u64::MAX), || {
                let unread = whose(peak.unread.as_ref());
                format!("{unread} ended before its peak was read; --process checks another")
            });
        }
        reading
    }

    fn total(&self, metric: Metric) -> Result<Reading> {
        let name = &self.source.name;
        let Some(recording) = self.source.recording() else {
            return Ok(Reading::unknown(format!(
                "{name} is a ledger, not a recording of the heap"
            )));
        };
        let filter = Filter {
            process: self.process.map(str::to_owned),
            at: self.at.unwrap_or_default(),
        };
        let total: Amount = match recording.by_stack(metric, &filter) {
            Ok(stacks) => stacks.into_iter().map(|(_, amount)| amount).sum(),
            Err(Error::Absent(why)) => return Ok(Reading::unknown(why.one_line())),
            Err(error) => return Err(error.into()),
        };
        let interval = if metric == Metric::Mapped {
            0
        } else {
            self.interval
        };
        let remark = match total.standard_error() {
            0 if interval > 0 => "estimated".to_owned(),
            0 => String::new(),
            error => format!("estimated, ± {}", size(error)),
        };
        let bytes = total.value.max(0).unsigned_abs();
        let mut reading = Reading::exact(bytes, remark).sampled(total.standard_error(), interval);
        self.allow_for_hooks(metric, &mut reading);
        Ok(reading)
    }

    /// Allows for all that the hooks missed of `metric`.
    fn allow_for_hooks(&self, metric: Metric, reading: &mut Reading) {
        let bytes = reading.bytes;
        let is_at_end = metric == Metric::Live && self.at.unwrap_or_default() == At::End;
        let together = |shares: &[&ProcessBytes]| match is_at_end {
            true => (shares.iter().map(|share| share.bytes_at_end)).fold(0, u64::saturating_add),
            false => (self.coverage)
                .most_at_once(shares.iter().map(|share| (share.process.upid, share.bytes))),
        };
        let major: Vec<_> = self.coverage.major_heap_gaps().collect();
        let mut bounded = Vec::new();
        for gap in self.coverage.gaps.iter().filter(|gap| gap.is_of_hooks()) {
            match (gap, metric) {
                (Gap::UnseenHeap { place, .. }, Metric::Mapped) if place.is_bounded() => continue,
                // What came and went in the larger part of a heap has no bound.
                (Gap::UnseenHeap { .. }, Metric::Allocated) if major.contains(&gap) => {}
                (Gap::UnseenHeap { place, .. }, _) if place.is_bounded() => {
                    bounded.push(gap);
                    continue;
                }
                (Gap::UnseenFrees { processes }, Metric::Peak | Metric::Live) => {
                    let stale = processes.iter().map(|share| share.bytes);
                    let stale = stale.fold(0, u64::saturating_add);
                    reading.may_fall_to(bytes.saturating_sub(stale), || gap.to_string());
                }
                _ => {}
            }
            reading.may_reach(u64::MAX, || gap.to_string());
        }
        let shares: Vec<_> = bounded.iter().flat_map(|gap| gap.shares()).collect();
        let bytes = bytes.saturating_add(together(&shares));
        if let Some(gap) = bounded.iter().max_by_key(|gap| gap.shares()[0].bytes) {
            reading.may_reach(bytes, || gap.to_string());
        }
        // An allocator that the hooks miss may have filled and emptied between two ledgers.
        for spike in self
            .coverage
            .spikes
            .iter()
            .filter(|_| metric == Metric::Peak)
        {
            let mapped = spike.mapped.anonymous;
            if mapped >= LEAST_SECOND_HEAP {
                reading.may_reach(bytes.saturating_add(mapped), || {
                    mapped_unseen(spike, mapped)
                });
            }
            let hidden = spike.resident.saturating_sub(spike.requested);
            if hidden >= LEAST_SECOND_HEAP && spike.is_certain && spike.process.is_some() {
                reading.may_reach(bytes.saturating_add(hidden), || {
                    let whose = whose(spike.process.as_ref());
                    let hidden = size(hidden);
                    format!("{whose} once had {hidden} that neither the hooks nor a ledger saw")
                });
            }
        }
    }
}

/// The RSS of the next ledger on the other side of `moment`, unless `nearest` is of that moment.
fn rss_across(all: &[LedgerInfo], nearest: &LedgerInfo, moment: u64) -> u64 {
    const SAME_MOMENT: u64 = 20_000_000;
    let is_across = |other: &&LedgerInfo| (other.ts < moment) != (nearest.ts < moment);
    let own = all.iter().filter(|other| other.upid == nearest.upid);
    let across = own
        .filter(is_across)
        .min_by_key(|other| other.ts.abs_diff(moment));
    (across.filter(|_| nearest.ts.abs_diff(moment) > SAME_MOMENT)).map_or(0, |other| other.rss)
}

fn mapped_unseen(spike: &Spike, bytes: u64) -> String {
    let (whose, bytes) = (whose(spike.process.as_ref()), size(bytes));
    format!("{whose} mapped and unmapped up to {bytes} between two ledgers")
}

/// Every ledger of the selected processes, or the one of each for a moment.
fn ledgers_of(recording: &Recording, process: Option<&str>, at: Option<At>) -> Result<Vec<Ledger>> {
    let (all, start) = (recording.ledgers()?, recording.start()?);
    let mut ledgers = Vec::new();
    for process in recording.select(process)? {
        let own: Vec<&LedgerInfo> = match at {
            Some(at) => at.choose(&all, process.upid, start).into_iter().collect(),
            None => all
                .iter()
                .filter(|info| info.upid == process.upid)
                .collect(),
        };
        for info in own {
            let time = elapsed(start, info.ts);
            let is_carried = matches!(info.reason, Reason::Peak | Reason::End | Reason::Death)
                && recording.ledger_figures(info.id)?.carried_from.is_some();
            ledgers.push(Ledger {
                upid: Some(process.upid),
                is_carried,
                is_of_end: info.reason == Reason::End,
                unseen_growth: match at {
                    Some(At::End) if info.reason != Reason::End => process.peak_rss,
                    Some(At::Time(time)) => {
                        rss_across(&all, info, start.saturating_add(time.as_nanos() as u64))
                    }
                    _ => 0,
                }
                .saturating_sub(info.rss),
                place: format!("in {} (pid {}) at {time}", process.name, process.pid),
                entries: recording.ledger_entries(info.id)?,
            });
        }
    }
    Ok(ledgers)
}
