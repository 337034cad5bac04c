//! The kernel's peak of RSS, and how much of it the ledgers account for.

use super::{Examined, NOISE, ProcessName};
use ptally_ledger::{Explanation, path};
use ptally_store::{MappedBytes, Process};
use serde::Serialize;

/// A process has about this much resident before it does anything, in ptally's own image too.
const BARE_PROCESS: u64 = 4 << 20;

/// The highest RSS of any one process.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PeakRss {
    /// The highest that is known.
    pub bytes: u64,
    /// Whose it is. `None` if the kernel told only that some process of the command reached it.
    pub process: Option<ProcessName>,
    /// The most that it can have been, if anything bounds it.
    pub at_most: Option<u64>,
    /// The largest process whose own high-water mark was not read as it ended.
    pub unread: Option<ProcessName>,
}

/// By how much a process was once larger than any of its ledgers shows.
#[derive(Clone, Debug, PartialEq)]
pub struct Spike {
    /// `None` as in [`PeakRss`].
    pub process: Option<ProcessName>,
    /// The resident bytes at its peak that may belong to any row.
    pub resident: u64,
    /// The requested bytes at its heap's peak beyond those at any ledger.
    pub requested: u64,
    /// What it once had mapped beyond what it had at any ledger, also below its peak.
    pub mapped: MappedBytes,
    /// The most that it can have had resident.
    pub ceiling: u64,
    /// Whether `resident` was seen, and is not merely possible.
    pub is_certain: bool,
}

impl Examined<'_> {
    fn peak_rss(&self) -> u64 {
        let in_ledgers = self.ledgers.iter().map(|(info, _)| info.rss);
        in_ledgers.fold(self.process.peak_rss, u64::max)
    }

    /// A ledger of the end comes with the high-water mark.
    fn is_peak_final(&self) -> bool {
        let is_hidden = self.process.is_earlier_peak(self.process.peak_rss);
        self.process.peak_rss_final || (self.has_last_ledger() && !is_hidden)
    }
}

impl PeakRss {
    /// Whether the process may have been larger than was seen.
    pub(crate) fn is_lower_bound(&self) -> bool {
        self.at_most.is_none() || (self.process.is_some() && self.process == self.unread)
    }

    /// Whether a ledger of `rss` bytes falls short of the peak by more than the recorder lets pass.
    pub fn is_above(&self, rss: u64) -> bool {
        beyond(self.bytes, rss, NOISE.max(rss / 32)) > 0
    }

    /// `of_command` is the kernel's figure for the command with its descendants, and `is_all`
    /// tells whether all of those were examined.
    pub(super) fn of(examined: &[Examined], of_command: Option<u64>, is_all: bool) -> Option<Self> {
        let largest = examined.iter().max_by_key(|one| one.peak_rss())?;
        let unread = examined.iter().filter(|one| !one.is_peak_final());
        let unread = unread.max_by_key(|one| one.peak_rss());
        let known = largest.peak_rss();
        // The command's figure includes ptally's own small image, from before the first exec.
        let is_news =
            |all: u64| all > known && (all - known > BARE_PROCESS || all > 4 * BARE_PROCESS);
        let nameless = of_command.filter(|&all| is_all && is_news(all));
        let bytes = nameless.unwrap_or(known);
        (bytes > 0).then(|| Self {
            bytes,
            process: nameless.is_none().then(|| largest.process.into()),
            at_most: match unread {
                Some(_) => of_command.map(|all| all.max(bytes)),
                None => Some(bytes),
            },
            unread: unread.map(|one| one.process.into()),
        })
    }
}

/// By how much `high` exceeds `shown`, if that is more than `noise`. The kernel's counts are
/// approximate.
fn beyond(high: u64, shown: u64, noise: u64) -> u64 {
    match high.saturating_sub(shown) {
        more if more > noise.max(shown / 50) => more,
        _ => 0,
    }
}

/// The bytes of a ledger that have a row, or were walked and found to have none.
fn accounted(ledger: &Explanation) -> u64 {
    match ledger.carried_from {
        Some(_) => (ledger.rss).saturating_sub(ledger.resident_under(path::UNEXPLAINED)),
        None => ledger.rss,
    }
}

fn heap_level(ledger: &Explanation) -> u64 {
    let requested = (ledger.reconciliation.as_ref()).and_then(|sums| sums.requested);
    (requested.unwrap_or(0)).max(ledger.resident_under(path::LIVE))
}

/// The most that `process` can have inherited: a fork has its parent's arguments.
fn inherited(process: &Process, all: &[Process]) -> u64 {
    let parent_of = |child: &&Process| {
        let found = all.binary_search_by_key(&child.parent_upid?, |other| other.upid);
        let parent = &all[found.ok()?];
        (parent.upid < child.upid && parent.cmdline == child.cmdline).then_some(parent)
    };
    let ancestors = std::iter::successors(parent_of(&process), parent_of);
    // A chain of forks is short, unless the file is made up.
    let peaks = ancestors.take(16).map(|ancestor| ancestor.peak_rss);
    peaks.max().unwrap_or(0)
}

pub(super) fn spikes(examined: &[Examined], all: &[Process], peak: Option<&PeakRss>) -> Vec<Spike> {
    let of_process = |one: &Examined| {
        let most = |of: fn(&Explanation) -> u64| one.ledgers.iter().map(|(_, l)| of(l)).max();
        let is_walked = (one.ledgers.iter()).any(|(_, ledger)| ledger.carried_from.is_none());
        let shown = most(accounted).unwrap_or(0);
        let ceiling = match one.is_peak_final() {
            true => one.peak_rss(),
            false => peak.and_then(|peak| peak.at_most).unwrap_or(u64::MAX),
        };
        let resident = match (is_walked, one.process.end_ts) {
            // One that was killed may have grown after the last poll.
            (true, Some(_)) => beyond(ceiling, shown, NOISE),
            (true, None) => beyond(one.peak_rss(), shown, NOISE),
            (false, _) => {
                let shown = shown.max(inherited(one.process, all));
                beyond(one.peak_rss(), shown, BARE_PROCESS)
            }
        };
        let mapped = one.process.mapped_between_ledgers;
        Spike {
            process: Some(one.process.into()),
            resident,
            requested: Some((one.process.heap_peak).saturating_sub(most(heap_level).unwrap_or(0)))
                .filter(|&more| more > NOISE)
                .unwrap_or(0),
            mapped: MappedBytes {
                anonymous: beyond(mapped.anonymous.min(ceiling), 0, BARE_PROCESS),
                files: beyond(mapped.files.min(ceiling), 0, BARE_PROCESS),
            },
            ceiling,
            is_certain: resident == 0
                || !is_walked
                || one.process.end_ts.is_none()
                || one.is_peak_final(),
        }
    };
    let nameless = peak.filter(|peak| peak.process.is_none());
    let nameless = nameless.map(|peak| Spike {
        process: None,
        resident: peak.bytes,
        requested: 0,
        mapped: MappedBytes::default(),
        ceiling: peak.bytes,
        is_certain: true,
    });
    let spikes = examined.iter().map(of_process).chain(nameless);
    (spikes.filter(|spike| {
        spike.resident > 0 || spike.requested > 0 || spike.mapped != MappedBytes::default()
    }))
    .collect()
}
