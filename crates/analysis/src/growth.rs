//! Finds the lines whose memory grows all the time, as a leak's does.
//!
//! A process's time is cut into equal spans. A stack grows steadily if it gains in nearly every
//! span, the last included, and no single span holds most of the gain. Start-up, a cache that
//! fills and levels off, and one large step all fail that test. Only what the stack never gives
//! back counts, so a table that is built up and then freed is no finding.

use crate::attached::NetChange;
use crate::coverage::Coverage;
use crate::stacks::{Blamed, Held, Line, Ranking, Reader, StackRow, blame};
use anyhow::Result;
use ptally_base::units::{elapsed, size};
use ptally_ledger::{Finding, FindingKind, SiteId};
use ptally_store::{Error, Filter, Metric, Process, Recording, Upid, key};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;

/// The first of these spans may be start-up and the last clean-up, so both are left out.
const SPANS: u64 = 10;
/// With fewer spans that hold a snapshot, nothing can be called steady.
const FEWEST_SPANS: usize = 4;
const LEAST_BYTES: u64 = 256 << 10;
/// A site that holds less is followed only if there are signs of a leak by very many paths.
const LEAST_OF_A_SITE: i64 = 4 << 10;
const MANY_PATHS: usize = 16;
const MOST_FINDINGS: usize = 5;

/// Memory that grows steadily.
pub(crate) struct Growth {
    /// Its process; of several that grow at the same line, the one that grows the most.
    pub upid: Upid,
    /// `live` or `mapped`.
    pub metric: Metric,
    pub finding: Finding,
}

/// Where to look for growth.
pub(crate) struct Search<'a> {
    pub processes: &'a [Process],
    pub coverage: &'a Coverage,
    pub times: RangeInclusive<u64>,
    /// A process whose interpreter freed everything at its end, and when it began to. What it held
    /// at its peak stands for what it never gave back.
    pub shutdown: Option<(Upid, u64)>,
    /// A process, the time of one of its ledgers, and what its stacks had in use then, from the
    /// reader that the search is run with.
    pub held: Option<(Upid, u64, &'a Held)>,
}

/// Stacks of one process that grow.
struct Cause {
    upid: Upid,
    blamed: Blamed,
    /// In bytes a second, since the snapshot `from`.
    rate: u64,
    from: u64,
    /// What mending it frees of each site.
    sites: Vec<(SiteId, u64)>,
}

impl Cause {
    fn bytes(&self) -> u64 {
        (self.sites.iter().map(|site| site.1)).fold(0, u64::saturating_add)
    }

    /// Puts it in the terms of a ledger: all that its stacks have `held`, as far as that is resident.
    /// A leak whose pages are untouched stays as it was requested. The ledger is `later` by some
    /// nanoseconds than the last span's end.
    fn measure(&mut self, held: &Ranking, later: u64, histories: &BTreeMap<SiteId, History>) {
        // One stack may have several sites in turn, as when its code is compiled again.
        let rows = &self.blamed.stacks.rows;
        let own: FxHashSet<_> = rows.iter().map(|row| &row.stack.lines).collect();
        // Few of those that are held even lead with the same line, which is quick to tell.
        let first = |row: &StackRow| row.stack.lines.first().map(Rc::as_ptr);
        let firsts: FxHashSet<_> = rows.iter().map(first).collect();
        let held = (held.rows.iter())
            .filter(|row| firsts.contains(&first(row)) && own.contains(&row.stack.lines));
        let held: Vec<_> = held.flat_map(|row| row.sites.iter().copied()).collect();
        let resident = held.iter().map(|site| site.1).fold(0, u64::saturating_add);
        let sum = |of: fn(&History) -> i64| -> f64 {
            let each = self.sites.iter().map(|(site, _)| of(&histories[site]));
            each.map(|bytes| bytes as f64).sum()
        };
        let at_last_mark = sum(|its| {
            its.gains
                .into_iter()
                .fold(its.at_first_mark, i64::saturating_add)
        });
        let requested =
            (at_last_mark + self.rate as f64 * later as f64 / 1e9).min(sum(|its| its.at_end));
        let of_growing: FxHashSet<_> = self.sites.iter().map(|site| site.0).collect();
        let of_growing = held.iter().filter(|(site, _)| of_growing.contains(site));
        let share = of_growing.map(|site| site.1 as f64).sum::<f64>() / requested;
        if resident >= LEAST_BYTES {
            (self.sites, self.rate) = (held, (self.rate as f64 * share.min(1.0)) as u64);
        }
    }
}

/// A site's bytes over time.
#[derive(Clone, Copy, Default)]
struct History {
    at_start: i64,
    at_first_mark: i64,
    gains: [i64; SPANS as usize],
    at_end: i64,
}

impl History {
    fn together<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            at_start: sum.at_start.saturating_add(one.at_start),
            at_first_mark: sum.at_first_mark.saturating_add(one.at_first_mark),
            gains: std::array::from_fn(|span| sum.gains[span].saturating_add(one.gains[span])),
            at_end: sum.at_end.saturating_add(one.at_end),
        })
    }
}

/// The sites that are followed, and the bytes with which those and the others end.
#[derive(Default)]
struct Histories {
    by_process: BTreeMap<Upid, BTreeMap<SiteId, History>>,
    followed: u64,
    left_out: u64,
}

impl Histories {
    /// Whether those that were left out may be a leak, or a good part of one of `causes`.
    fn may_hide_paths_of(&self, causes: &[Cause]) -> bool {
        let is_spread =
            |cause: &Cause| cause.sites.len() >= MANY_PATHS && self.left_out > cause.bytes() / 20;
        self.left_out >= LEAST_BYTES
            && (self.left_out > self.followed || causes.iter().any(is_spread))
    }
}

/// The time in which one process is examined, and the snapshots that cut it into spans.
struct Window {
    from: u64,
    to: u64,
    marks: Vec<u64>,
}

/// The stacks of `processes` that grow steadily within `times`, the largest first.
pub fn findings(
    recording: &Recording,
    processes: &[Process],
    coverage: &Coverage,
    times: RangeInclusive<u64>,
) -> Result<Vec<Finding>> {
    let search = Search {
        processes,
        coverage,
        times,
        shutdown: None,
        held: None,
    };
    let found = search.run(&mut Reader::new(recording))?;
    Ok(found.into_iter().map(|growth| growth.finding).collect())
}

impl Search<'_> {
    /// What grows, the largest first.
    pub fn run(&self, reader: &mut Reader) -> Result<Vec<Growth>> {
        let windows = self.windows(reader.recording)?;
        let mut found = Vec::new();
        for metric in [Metric::Live, Metric::Mapped] {
            let large = self.histories(reader.recording, metric, &windows, LEAST_OF_A_SITE)?;
            let mut causes = self.causes(reader, metric, &windows, &large)?;
            if large.may_hide_paths_of(&causes) {
                let all = self.histories(reader.recording, metric, &windows, 1)?;
                causes = self.causes(reader, metric, &windows, &all)?;
            }
            found.append(&mut causes);
        }
        found.sort_by_key(|cause| Reverse(cause.blamed.stacks.total.value));
        let mut told = Vec::new();
        while !found.is_empty() && told.len() < MOST_FINDINGS {
            let cause = found.remove(0);
            let (upid, metric, before) = (cause.upid, cause.blamed.stacks.metric, found.len());
            // The workers of a server all have the same leak.
            found.retain(|Cause { blamed, .. }| {
                (&blamed.line, blamed.stacks.metric) != (&cause.blamed.line, metric)
            });
            let (start, marks) = (reader.recording.start()?, &windows[&upid].marks);
            let [from, to] = [cause.from, marks[marks.len() - 1]].map(|ts| elapsed(start, ts));
            let how = format!("{}/s from {from} to {to}", size(cause.rate));
            let finding = self.describe(cause, &how, before - found.len());
            told.push(Growth {
                upid,
                metric,
                finding,
            });
        }
        Ok(told)
    }

    fn causes(
        &self,
        reader: &mut Reader,
        metric: Metric,
        windows: &FxHashMap<Upid, Window>,
        histories: &Histories,
    ) -> Result<Vec<Cause>> {
        let mut found = Vec::new();
        for (&upid, sites) in &histories.by_process {
            let window = &windows[&upid];
            // An earlier ledger does not have all of the growth.
            let held = self.held.filter(|&(whose, ts, _)| {
                (whose, metric) == (upid, Metric::Live) && window.marks.last() <= Some(&ts)
            });
            for (blamed, rate, from) in growing(reader, metric, window, sites)? {
                let mut cause = Cause {
                    upid,
                    sites: blamed.sites(),
                    blamed,
                    rate,
                    from,
                };
                if let Some(((_, ts, held), last)) = held.zip(window.marks.last()) {
                    cause.measure(held.ranking(reader)?, ts - last, sites);
                }
                // What takes the place of blocks from before attaching only seems to grow.
                let is_turnover = metric == Metric::Live
                    && NetChange::of(reader.recording, upid)?
                        .is_some_and(|net| net.growth() < cause.bytes() / 4);
                if !is_turnover {
                    found.push(cause);
                }
            }
        }
        Ok(found)
    }

    fn shutdown_of(&self, upid: Upid) -> Option<u64> {
        (self.shutdown).and_then(|(whose, ts)| (whose == upid).then_some(ts))
    }

    fn windows(&self, recording: &Recording) -> Result<FxHashMap<Upid, Window>> {
        let (snapshots, end) = (recording.snapshots()?, recording.number(key::END)?);
        let window = |process: &Process| {
            let from = process.start_ts.max(*self.times.start());
            let ends = self.shutdown_of(process.upid).or(process.end_ts).or(end);
            let to = ends?.min(*self.times.end());
            let marks = marks(&snapshots, from, to)?;
            Some((process.upid, Window { from, to, marks }))
        };
        let is_trusted = |process: &&Process| !self.coverage.missed_frees_of(process.upid);
        let trusted = self.processes.iter().filter(is_trusted);
        Ok(trusted.filter_map(window).collect())
    }

    /// Of the sites that end with `least` bytes or more. Most changes are of others.
    fn histories(
        &self,
        recording: &Recording,
        metric: Metric,
        windows: &FxHashMap<Upid, Window>,
        least: i64,
    ) -> Result<Histories> {
        let mut all = Histories::default();
        let Some(last) = windows.values().flat_map(|its| &its.marks).max() else {
            return Ok(all);
        };
        let at_end = match recording.figures(metric, &Filter::default()) {
            Err(Error::Absent(_)) => return Ok(all),
            at_end => at_end?,
        };
        let shut_down = self
            .shutdown
            .filter(|_| metric == Metric::Live)
            .map(|it| it.0);
        let at_end = at_end.filter(|(site, _)| Some(site.upid) != shut_down);
        let at_peak =
            shut_down.map(|upid| recording.figures(Metric::Peak, &Filter::of_process(upid)));
        let held = at_end.chain(at_peak.transpose()?.into_iter().flatten());
        let sites = recording.sites()?;
        // By site: its place in `followed`, if it has one.
        let (mut places, mut followed) = (vec![u32::MAX; sites.all().len()], Vec::new());
        for (site, amount) in held.filter(|(_, amount)| amount.value > 0) {
            let Some(window) = windows.get(&site.upid) else {
                continue;
            };
            if amount.value < least {
                all.left_out = all.left_out.saturating_add_signed(amount.value);
            } else if let Some(index) = sites.index_of(site.id) {
                all.followed = all.followed.saturating_add_signed(amount.value);
                let history = History {
                    at_end: amount.value,
                    ..History::default()
                };
                places[index] = followed.len() as u32;
                followed.push((site, window, history));
            }
        }
        let ids: Vec<_> = followed.iter().map(|(site, ..)| site.id).collect();
        recording.each_change(metric, 0..=*last, Some(&ids), |change| {
            let place = sites.index_of(change.site).map(|index| places[index]);
            if let Some((_, window, history)) = place.and_then(|at| followed.get_mut(at as usize)) {
                let add = |sum: &mut i64| *sum = sum.saturating_add(change.value);
                if change.ts <= window.from {
                    add(&mut history.at_start);
                }
                match window.marks.partition_point(|&mark| mark < change.ts) {
                    0 => add(&mut history.at_first_mark),
                    next if next < window.marks.len() => add(&mut history.gains[next - 1]),
                    _ => {}
                }
            }
        })?;
        for (site, _, history) in followed {
            all.by_process
                .entry(site.upid)
                .or_default()
                .insert(site.id, history);
        }
        Ok(all)
    }

    fn describe(&self, cause: Cause, how: &str, others: usize) -> Finding {
        let (upid, bytes, sites, cause) = (cause.upid, cause.bytes(), cause.sites, cause.blamed);
        let mut whose = match self.processes.iter().find(|process| process.upid == upid) {
            Some(owner) if self.processes.len() > 1 => {
                format!(" in {} (pid {})", owner.name, owner.pid)
            }
            _ => String::new(),
        };
        whose += &match others {
            0 => String::new(),
            1 => " and 1 other process".to_owned(),
            _ => format!(" and {others} other processes"),
        };
        let text = match (self.shutdown_of(upid), self.coverage.cut_short()) {
            (Some(_), _) => format!("kept growing {cause} until the interpreter shut down"),
            (_, Some(_)) => format!("was still growing {cause} when the recording ended"),
            _ => format!("is a likely leak {cause}"),
        };
        let (undo, verb) = match (cause.stacks.metric, cause.line.language) {
            (Metric::Mapped, _) => ("unmap", "maps"),
            (_, Some(_)) => ("close or let go of", "makes"),
            _ => ("free", "allocates"),
        };
        let name = &cause.line.name;
        Finding {
            kind: FindingKind::Growth,
            bytes,
            text: format!("{text}: {how}{whose}"),
            remedy: format!("{undo} what {name} {verb}, or put a limit on what holds it"),
            saves: Some(bytes),
            sites,
            ..Finding::default()
        }
    }
}

/// The causes of steady growth among the `sites` of one process, each with its bytes a second and
/// the time since which that is measured.
fn growing(
    reader: &mut Reader,
    metric: Metric,
    window: &Window,
    sites: &BTreeMap<SiteId, History>,
) -> Result<Vec<(Blamed, u64, u64)>> {
    let (spans, marks) = (window.marks.len() - 1, &window.marks);
    let measured = (marks[spans] - marks[0]) as f64;
    // The spans that were left out count as far as they gained no faster than the rest.
    let lasting_of = |history: &History| {
        let gain = history.gains.into_iter().fold(0, i64::saturating_add);
        let stays = gain.min(history.at_end.saturating_sub(history.at_first_mark));
        let whole = (stays as f64 * (window.to - window.from) as f64 / measured) as i64;
        let bytes = whole.min(history.at_end.saturating_sub(history.at_start));
        u64::try_from(bytes).unwrap_or(0)
    };
    // A path that gains only in the last span counts for no more than a place in its line's pool.
    let has_gained = |history: &History| history.at_end > history.at_first_mark;
    let gaining = sites.iter().filter(|(_, history)| has_gained(history));
    let lasting: Vec<_> = gaining
        .map(|(&site, history)| (site, lasting_of(history).max(1)))
        .collect();
    if lasting
        .iter()
        .map(|site| site.1)
        .fold(0, u64::saturating_add)
        < LEAST_BYTES
    {
        return Ok(Vec::new());
    }
    let gains_of = |rows: &[StackRow]| {
        let mut sums = vec![0_i64; spans];
        for (site, _) in rows.iter().flat_map(|row| &row.sites) {
            let gains = sums.iter_mut().zip(sites[site].gains);
            gains.for_each(|(sum, gain)| *sum = sum.saturating_add(gain));
        }
        sums
    };
    let gain_of = |rows: &[StackRow]| steady_gain(&gains_of(rows));
    let mut rows = Ranking::of_bytes(reader, metric, lasting)?.rows;
    rows.retain(|row| !row.stack.is_import());
    // What one of many paths to a line gains in a span is chance, so they are judged and sized as one.
    let is_minor = |row: &StackRow| row.amount.value.unsigned_abs() < LEAST_BYTES;
    let (minor, mut rows): (Vec<_>, Vec<_>) = rows.into_iter().partition(is_minor);
    let mut steady = Vec::new();
    for mut pool in by_line(minor) {
        match pool.len() >= MANY_PATHS && gain_of(&pool).is_some() {
            true => {
                let members = pool.iter().flat_map(|row| &row.sites);
                let whole = History::together(members.map(|(site, _)| &sites[site]));
                share_out(&mut pool, lasting_of(&whole), sites);
                steady.append(&mut pool);
            }
            false => rows.append(&mut pool),
        }
    }
    // Code that is compiled again goes on at another site, which reads the same.
    let mut alike = FxHashMap::<_, Vec<StackRow>>::default();
    for row in rows {
        alike.entry(row.stack.lines.clone()).or_default().push(row);
    }
    let (alone, others): (Vec<_>, Vec<_>) =
        (alike.into_values()).partition(|rows| gain_of(rows).is_some());
    steady.extend(alone.into_iter().flatten());
    let (alone, others): (Vec<_>, Vec<_>) = (others.into_iter().flatten())
        .partition(|row| gain_of(std::slice::from_ref(row)).is_some());
    steady.extend(alone);
    // A path that is taken now and then is steady only together with the others to its line.
    steady.extend(
        by_line(others)
            .filter(|rows| gain_of(rows).is_some())
            .flatten(),
    );
    let with_rate = |cause: Blamed| {
        let gains = gains_of(&cause.stacks.rows);
        let least = least_gain(steady_gain(&gains)? as i64, &gains);
        // A growth that begins late has only a part of its first span.
        let first = match gains.iter().position(|&gain| gain > least)? {
            0 => 0,
            late => late + 1,
        };
        let gain = gains[first..].iter().copied().fold(0, i64::saturating_add);
        let rate = gain as f64 * 1e9 / (marks[spans] - marks[first]) as f64;
        Some((cause, rate as u64, marks[first]))
    };
    let causes = blame(&Ranking::of_rows(metric, steady), LEAST_BYTES);
    Ok(causes.into_iter().filter_map(with_rate).collect())
}

/// `rows`, gathered by the line that they lead with.
fn by_line(rows: Vec<StackRow>) -> impl Iterator<Item = Vec<StackRow>> {
    let mut pools = FxHashMap::<Option<Line>, Vec<StackRow>>::default();
    for row in rows {
        let line = row.stack.lines.first().map(|line| Line::clone(line));
        pools.entry(line).or_default().push(row);
    }
    pools.into_values()
}

/// Gives the sites of `rows` these `bytes` in all, each by what it has gained in its history.
fn share_out(rows: &mut [StackRow], bytes: u64, histories: &BTreeMap<SiteId, History>) {
    let gain = |site: &SiteId| {
        histories[site]
            .at_end
            .saturating_sub(histories[site].at_start) as f64
    };
    let all: f64 = (rows.iter().flat_map(|row| &row.sites))
        .map(|(site, _)| gain(site))
        .sum();
    for row in rows {
        for (site, its) in &mut row.sites {
            *its = (bytes as f64 * gain(site) / all) as u64;
        }
        row.amount.value =
            (row.sites.iter().map(|site| site.1)).fold(0, i64::saturating_add_unsigned);
    }
}

/// The snapshots that cut `from..=to` into spans, if there are enough.
fn marks(snapshots: &[u64], from: u64, to: u64) -> Option<Vec<u64>> {
    let span = to.checked_sub(from)? / SPANS;
    let last_before = |time: u64| snapshots[..snapshots.partition_point(|&ts| ts <= time)].last();
    let cuts = (1..SPANS).filter_map(|index| last_before(from + index * span).copied());
    let mut marks: Vec<_> = cuts.filter(|&ts| ts >= from).collect();
    marks.dedup();
    (marks.len() > FEWEST_SPANS).then_some(marks)
}

/// What a span must gain to count. It goes by the mean, so that a growth that dies away does not
/// count for its last few bytes.
fn least_gain(total: i64, gains: &[i64]) -> i64 {
    total / gains.len() as i64 / 8
}

/// The sum of `gains`, if they are steady.
fn steady_gain(gains: &[i64]) -> Option<u64> {
    let total = gains.iter().copied().fold(0, i64::saturating_add);
    let is_gain = |gain: &&i64| **gain > least_gain(total, gains);
    let is_steady = total > 0
        && gains.iter().filter(is_gain).count() * 4 >= gains.len() * 3
        && gains.last().is_some_and(|last| is_gain(&last))
        && gains.iter().all(|gain| gain.saturating_abs() <= total / 2);
    is_steady.then_some(total.unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::steady_gain;

    #[test]
    fn only_a_rise_that_goes_on_is_steady() {
        for (mib, is_steady) in [
            ([1, 1, 1, 1, 1, 1, 1, 1], true),
            ([2, 0, 3, 1, -1, 2, 2, 1], true),
            ([4, 4, 4, 4, 4, 4, 0, 0], false),
            ([1, 1, 1, 40, 1, 1, 1, 1], false),
            ([9, -9, 9, -9, 9, -9, 9, 1], false),
            ([0; 8], false),
        ] {
            let gains = mib.map(|gain: i64| gain << 20);
            assert_eq!(steady_gain(&gains).is_some(), is_steady, "{mib:?}");
        }
    }
}
