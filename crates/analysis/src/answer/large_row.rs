//! The largest part of a ledger, and its stacks in whichever metric holds them.

use super::if_present;
use super::verdict::percent;
use crate::coverage::LEAST_SECOND_HEAP;
use crate::moment::{Moment, is_of_walked_heap};
use crate::stacks::{Held, Ranking, Reader};
use crate::{Source, attached};
use ptally_ledger::{Entry, Explanation, path};
use ptally_process::How;
use ptally_store::{At, Error, EventKind, Filter, Metric, Recording, Sample, key};
use std::rc::Rc;
use std::time::Duration;

/// The parts of a ledger, what their bytes are, and the metric that has their stacks. Free pages
/// were filled by what was live at the heap's peak.
const PARTS: [(&str, &str, Option<Metric>); 22] = [
    (path::LIVE, "heap in use", Some(Metric::Resident)),
    (
        path::FRAGMENTED,
        "free heap that blocks in use pin",
        Some(Metric::Pinned),
    ),
    (
        path::RELEASABLE,
        "free heap that the allocator keeps",
        Some(Metric::Peak),
    ),
    (
        path::CACHED,
        "free heap in the allocator's caches",
        Some(Metric::Peak),
    ),
    (
        path::METADATA,
        "the allocator's headers and tables",
        Some(Metric::Resident),
    ),
    (
        path::UNSPLIT,
        "heap whose blocks could not be read",
        Some(Metric::Peak),
    ),
    (
        "runtime/python",
        "Python's small objects",
        Some(Metric::Resident),
    ),
    (
        "runtime/python/arenas/free",
        "free space in Python's arenas that objects in use pin",
        Some(Metric::Pinned),
    ),
    (
        "runtime/go",
        "the Go runtime's heap and tables",
        Some(Metric::Resident),
    ),
    ("runtime/jvm", "the JVM's own areas", None),
    ("runtime/v8", "V8's own areas", None),
    ("runtime/oilpan", "Blink's C++ objects", None),
    ("runtime/spidermonkey", "SpiderMonkey's own areas", None),
    ("runtime/php", "the stacks of PHP's fibers", None),
    ("runtime/ruby", "Ruby's own areas", None),
    ("runtime/ruby/heap/used", "Ruby's objects", None),
    ("runtime/ruby/heap/free", "free space in Ruby's heap", None),
    ("stacks", "thread stacks", None),
    ("mmap", "mapped outside the allocator", Some(Metric::Mapped)),
    ("shared", "shared memory", Some(Metric::Mapped)),
    ("files", "code and other mapped files", None),
    (path::UNEXPLAINED, "unexplained", Some(Metric::Peak)),
];

/// The parts that lie in the row of every file. They are no files' contents, but the process's own.
pub(super) const BSS: &str = "files/*/bss";
const DIRTY_DATA: &str = "files/*/data/dirty";

/// The largest part of a ledger.
#[derive(Clone, Copy, Debug)]
pub struct LargeRow {
    /// Its path.
    pub path: &'static str,
    /// Its resident bytes.
    pub bytes: u64,
    /// What they are, to follow "is".
    pub phrase: &'static str,
    /// The metric that has its stacks, if any has.
    pub metric: Option<Metric>,
}

impl LargeRow {
    pub(super) fn of(ledger: &Explanation) -> Option<Self> {
        let sum_of = |is_in: fn(&str) -> bool| -> u64 {
            let rows = ledger.entries.iter().filter(|row| is_in(&row.path));
            rows.map(|row| row.resident).sum()
        };
        let (bss, written) = (sum_of(path::is_bss), sum_of(path::is_written));
        let in_files = [
            (BSS, bss, "global variables (bss)"),
            (
                DIRTY_DATA,
                written - bss,
                "global variables and other written pages of files",
            ),
        ];
        let in_files = in_files.map(|(path, bytes, phrase)| Self {
            path,
            bytes,
            phrase,
            metric: None,
        });
        let in_inner_parts = |outer: &str| -> u64 {
            if outer == "files" {
                return written;
            }
            let inner = PARTS.iter().map(|part| part.0);
            let inner = inner.filter(|&inner| inner != outer && path::is_under(inner, outer));
            inner.map(|inner| ledger.resident_under(inner)).sum()
        };
        let rows = PARTS.into_iter().map(|(path, phrase, metric)| Self {
            path,
            bytes: (ledger.resident_under(path)).saturating_sub(in_inner_parts(path)),
            phrase,
            metric,
        });
        let rows = rows.chain(in_files).filter(|row| row.bytes > 0);
        rows.max_by_key(|row| row.bytes)
    }

    /// Whether it is large, and known to hold none of the blocks that the hooks saw in `ledger`.
    fn is_beside_heap(&self, ledger: &Explanation) -> bool {
        let is_beside = match self.path {
            // An allocator that no walk knows may lie there.
            path::UNEXPLAINED => ledger.carried_from.is_some(),
            row => !path::is_under(row, "heap") && !path::is_under(row, "runtime"),
        };
        is_beside && self.bytes >= LEAST_SECOND_HEAP
    }
}

/// One metric's stacks, under a heading.
pub struct Profile {
    /// What the figures are.
    pub title: &'static str,
    /// Whether they are estimated from samples of the heap.
    pub is_sampled: bool,
    /// Whether they are from a ledger whose live rows are estimated, as when the heap was changing.
    pub is_estimated: bool,
    /// Whether they lack much of the heap, which the hooks did not see.
    pub is_partial: bool,
    /// Whether any are estimated from page faults.
    pub is_from_faults: bool,
    /// The RSS that they stand beside, if they are less than half of it.
    pub small_part_of: Option<u64>,
    /// The stacks. [`Ranking::functions`] makes a table of them.
    pub ranking: Rc<Ranking>,
}

impl Profile {
    /// `None` if the recording does not hold `metric`, or no stack has any of it.
    pub fn of(source: &Source, reader: &mut Reader, metric: Metric) -> Result<Option<Self>, Error> {
        let filter = Filter {
            process: source.process.clone(),
            at: At::End,
        };
        Self::filtered(source, reader, metric, &filter)
    }

    /// As [`Self::of`]. Mappings of which much was gone by the end are also given at their most.
    pub fn all_of(
        source: &Source,
        reader: &mut Reader,
        metric: Metric,
    ) -> Result<Vec<Self>, Error> {
        let mut all = Vec::from_iter(Self::of(source, reader, metric)?);
        if metric == Metric::Mapped {
            let at_end = all.first().map_or(0, |end| end.ranking.total.value);
            let most = source.coverage.most_mapped.iter().copied();
            let most = Ranking::of_bytes(reader, metric, most)?;
            if most.total.value - most.total.value / 10 > at_end {
                let title = "Mapped when each process had the most";
                all.extend(Self::titled(source, reader.recording, title, most)?);
            }
        }
        Ok(all)
    }

    fn filtered(
        source: &Source,
        reader: &mut Reader,
        metric: Metric,
        filter: &Filter,
    ) -> Result<Option<Self>, Error> {
        let Some(ranking) = if_present(Ranking::of(reader, metric, filter))? else {
            return Ok(None);
        };
        let (is_estimated, is_old) = match metric {
            Metric::Resident | Metric::Pinned => state_of_ledgers(reader.recording, filter)?,
            _ => (false, false),
        };
        let title = match metric {
            Metric::Peak => "Live at the heap's peak",
            Metric::Live => "Live at the end",
            Metric::Allocated => "Allocated in all",
            Metric::Resident if is_old => "Resident in the last ledger",
            Metric::Resident => "Resident at the end",
            Metric::Pinned => PINNED,
            Metric::Mapped => "Still mapped at the end",
            Metric::Cpu => "CPU samples",
            Metric::Wait => "Time spent waiting",
            Metric::Running => "Time spent running",
            Metric::Syscalls => "System calls",
            Metric::SyscallTime => "Time in system calls",
            Metric::SyscallErrors => "System calls that failed",
            Metric::Faults => "Page faults",
        };
        let profile = Self::titled(source, reader.recording, title, ranking)?;
        Ok(profile.map(|profile| Self {
            is_estimated,
            ..profile
        }))
    }

    /// Says how the figures are known, to follow their heading. It is empty if they are whole and counted.
    pub fn how(&self) -> String {
        let extent = match self.is_partial && !self.is_from_faults {
            true => ", as far as the hooks saw",
            false => "",
        };
        let basis = match () {
            () if self.is_from_faults => " (estimated from page faults)",
            () if self.is_sampled => " (estimated from samples)",
            () if self.is_estimated => " (estimated)",
            () => "",
        };
        let part = self.small_part_of.map_or(String::new(), |rss| {
            let share = percent(self.ranking.total.value.unsigned_abs(), rss);
            format!("; together only {share} of RSS")
        });
        format!("{extent}{basis}{part}")
    }

    /// Keeps blocks that are a small part of `rss` from being taken for its cause.
    pub(super) fn compare_with(&mut self, rss: u64) {
        let is_in_use = matches!(self.ranking.metric, Metric::Resident | Metric::Peak);
        let is_small = self.ranking.total.value.unsigned_abs() < rss / 2;
        self.small_part_of = (is_in_use && is_small).then_some(rss);
    }

    /// Whether any stack leads with a function of Python, Java, JavaScript or Go.
    pub fn has_source_frames(&self) -> bool {
        let mut firsts = (self.ranking.rows.iter()).filter_map(|row| row.stack.lines.first());
        firsts.any(|line| line.language.is_some())
    }

    fn titled(
        source: &Source,
        recording: &Recording,
        title: &'static str,
        ranking: impl Into<Rc<Ranking>>,
    ) -> Result<Option<Self>, Error> {
        let ranking = ranking.into();
        let is_sampled = is_of_blocks(ranking.metric) && recording.number(key::INTERVAL)? > Some(0);
        let sites = recording.sites()?;
        let is_from_faults = ranking.metric == Metric::Resident
            && (ranking.rows.iter().flat_map(|row| &row.sites))
                .any(|&(site, _)| sites.get(site).is_some_and(|site| site.is_of_pages()));
        Ok((ranking.total.value > 0).then_some(Self {
            is_from_faults,
            title,
            is_sampled,
            is_estimated: false,
            small_part_of: None,
            is_partial: is_of_blocks(ranking.metric)
                && source.coverage.major_heap_gaps().next().is_some(),
            ranking,
        }))
    }
}

const PINNED: &str = "Free bytes kept resident by blocks";

fn is_of_blocks(metric: Metric) -> bool {
    metric.event() == EventKind::Heap && metric != Metric::Mapped
}

/// The figures of `live` or `mapped` at the snapshot that is nearest to `moment`.
pub(super) fn samples_at(
    recording: &Recording,
    moment: &Moment,
    mut metric: Metric,
) -> Result<Option<Vec<Sample>>, Error> {
    let Moment { process, info, .. } = moment;
    let mut filter = Filter::of_process(process.upid);
    if !moment.is_at_end() {
        let gone = (moment.teardown.map(|teardown| teardown.ts + 1)).or(process.end_ts);
        let is_alive = |ts: &u64| *ts > process.start_ts && gone.is_none_or(|gone| *ts < gone);
        let distance = |ts: &u64| ts.abs_diff(info.ts);
        let nearest = (recording.snapshots()?.into_iter().filter(is_alive)).min_by_key(distance);
        let peak = process.heap_peak_ts.filter(|_| metric == Metric::Live);
        match nearest {
            Some(ts) if peak.is_none_or(|peak| distance(&ts) < distance(&peak)) => {
                filter.at = At::Time(Duration::from_nanos(ts.saturating_sub(recording.start()?)));
            }
            _ if peak.is_some() => metric = Metric::Peak,
            _ => {}
        }
    }
    if_present(recording.profile(metric, &filter))
}

/// What each stack has in use at `moment`: the resident bytes of the heaps that the ledger has
/// measured, and the requested bytes of the others, such as a runtime's.
pub(super) fn held(
    recording: &Recording,
    moment: &Moment,
    ledger: &Explanation,
) -> Result<Option<Held>, Error> {
    let is_walked = is_of_walked_heap(recording, ledger)?;
    let has_others = ledger.stacks.is_empty() || ledger.resident_under("runtime") > 0;
    let others = match has_others {
        true => samples_at(recording, moment, Metric::Live)?.unwrap_or_default(),
        false => Vec::new(),
    };
    let others = others.iter().filter(|sample| !is_walked(sample));
    let others = others.map(|sample| (sample.site.id, sample.amount.value.max(0).unsigned_abs()));
    let measured = ledger.stacks.iter().map(|one| (one.stack, one.resident));
    Ok(Held::of(measured.chain(others)))
}

/// Whether any ledger that `filter` selects is unsettled, and whether any is older than its process's end.
fn state_of_ledgers(recording: &Recording, filter: &Filter) -> Result<(bool, bool), Error> {
    let (ledgers, start) = (recording.ledgers()?, recording.start()?);
    let (mut has_unsettled, mut has_old) = (false, false);
    for process in recording.select(filter.process.as_deref())? {
        if let Some(ledger) = filter.at.choose(&ledgers, process.upid, start) {
            has_unsettled = has_unsettled || is_unsettled(&recording.ledger_figures(ledger.id)?);
            has_old |= !ledger.is_at_end_of(&process);
        }
    }
    Ok((has_unsettled, has_old))
}

/// Whether the live blocks of `ledger` were not walked as they were at its moment.
fn is_unsettled(ledger: &Explanation) -> bool {
    let is_estimate = |row: &Entry| row.path == path::REQUESTED && row.how != How::Counted;
    ledger.carried_from.is_some() || ledger.entries.iter().any(is_estimate)
}

/// The stacks of the large row of `ledger`, unless they have only a small part of it.
pub(super) fn stacks(
    source: &Source,
    reader: &mut Reader,
    moment: &Moment,
    ledger: &Explanation,
    held: Option<&Held>,
) -> Result<Option<Profile>, Error> {
    let (recording, row) = (reader.recording, LargeRow::of(ledger));
    let in_use = |reader: &mut Reader| match held {
        Some(held) => {
            let ranking = Rc::clone(held.ranking(reader)?);
            Profile::titled(source, recording, "Memory in use", ranking)
        }
        None => Ok(None),
    };
    if recording.number(key::ATTACHED)?.is_some() {
        let filter = Filter::of_process(moment.process.upid);
        let (since, title) = match attached::is_about_end(recording, moment)? {
            true => (
                Profile::filtered(source, reader, Metric::Live, &filter)?,
                "Allocated since attaching and still live",
            ),
            false => (in_use(reader)?, "Allocated since attaching and in use then"),
        };
        let is_estimated =
            |since: &Profile| since.ranking.metric == Metric::Resident && is_unsettled(ledger);
        return Ok(since.map(|since| Profile {
            title,
            is_estimated: is_estimated(&since),
            ..since
        }));
    }
    let profile = match row.and_then(|row| row.metric) {
        Some(Metric::Resident) => in_use(reader)?,
        Some(Metric::Pinned) => {
            let pinned = ledger.stacks.iter().map(|one| (one.stack, one.pinned));
            let ranking = Ranking::of_bytes(reader, Metric::Pinned, pinned)?;
            Profile::titled(source, recording, PINNED, ranking)?
        }
        Some(Metric::Mapped) => {
            // The ledgers of older recordings do not tell.
            let ranking = if ledger.mapped.is_empty() {
                let samples = samples_at(recording, moment, Metric::Mapped)?.unwrap_or_default();
                let amounts = samples.iter().map(|sample| (sample.site.id, sample.amount));
                Ranking::of_sites(reader, Metric::Mapped, amounts)?
            } else {
                Ranking::of_bytes(reader, Metric::Mapped, ledger.mapped.iter().copied())?
            };
            Profile::titled(source, recording, "Mapped, resident or not", ranking)?
        }
        _ => None,
    };
    let bytes = row.map_or(0, |row| row.bytes);
    let has = |least| move |profile: &Profile| profile.ranking.total.value.unsigned_abs() >= least;
    let profile = match profile.filter(has(bytes / 10)) {
        // Blocks that are few beside it, or were never touched, would be taken for its cause.
        None if row.is_some_and(|row| row.is_beside_heap(ledger)) => {
            in_use(reader)?.filter(has(bytes / 4))
        }
        None => {
            let filter = Filter::of_process(moment.process.upid);
            return Profile::filtered(source, reader, Metric::Peak, &filter);
        }
        profile => profile,
    };
    Ok(profile.map(|profile| Profile {
        is_estimated: profile.ranking.metric != Metric::Mapped && is_unsettled(ledger),
        ..profile
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_runtime_can_be_the_largest_part() {
        let rows = ptally_ledger::glossary::rows().map(|help| help.pattern);
        for row in rows.filter(|row| row.starts_with("runtime/") && !row.contains('*')) {
            assert!(
                PARTS.iter().any(|part| path::is_under(row, part.0)),
                "{row}"
            );
        }
    }
}
