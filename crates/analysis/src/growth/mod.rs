//! Finds the lines whose memory grows all the time, as a leak's does, and words the findings.

mod steady;

use crate::attached::NetChange;
use crate::coverage::Coverage;
use crate::stacks::{Blamed, Held, Ranking, Reader, StackRow};
use anyhow::Result;
use ptally_base::units::{elapsed, size};
use ptally_ledger::{Finding, FindingKind, SiteId};
use ptally_store::{Error, Filter, Metric, Process, Recording, Upid, key};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use steady::{History, LEAST_BYTES, Window, growing, marks};

/// A site that holds less is followed only if there are signs of growth by very many paths.
const LEAST_OF_A_SITE: i64 = 4 << 10;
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

/// The sites that are followed, and the bytes with which those and the others end.
#[derive(Default)]
struct Histories {
    by_process: BTreeMap<Upid, BTreeMap<SiteId, History>>,
    followed: u64,
    left_out: u64,
    /// Whether every site is followed, also those that end with nothing.
    is_complete: bool,
}

impl Histories {
    /// Whether the others may change the verdict on `causes`. They may be further paths of a leak, or
    /// those that a cache has dropped while it took in the ones that seem to grow.
    fn are_too_few_for(&self, causes: &[Cause]) -> bool {
        let is_spread = |cause: &Cause| {
            let each = cause.blamed.sites().into_iter().map(|site| site.1);
            let minor = each
                .filter(|&bytes| bytes < LEAST_BYTES)
                .fold(0, u64::saturating_add);
            minor > cause.blamed.stacks.total.value.unsigned_abs() / 2
        };
        !self.is_complete
            && (self.left_out > self.followed.max(LEAST_BYTES) || causes.iter().any(is_spread))
    }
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
            if large.are_too_few_for(&causes) {
                let all = self.histories(reader.recording, metric, &windows, 0)?;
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

    /// Of the sites that end with `least` bytes or more, or of all if those are a good part of them.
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
        let held: Vec<_> = held.filter(|(_, amount)| amount.value > 0).collect();
        // Following the rest too then costs less than a second search would.
        let large = held
            .iter()
            .filter(|(_, amount)| amount.value >= least)
            .count();
        all.is_complete = least == 0 || large > places.len() / 4;
        for (site, amount) in held {
            let Some(window) = windows.get(&site.upid) else {
                continue;
            };
            if amount.value < least && !all.is_complete {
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
        for (site, place) in sites
            .all()
            .iter()
            .zip(&mut places)
            .filter(|_| all.is_complete)
        {
            if let Some(window) = windows.get(&site.upid).filter(|_| *place == u32::MAX) {
                *place = followed.len() as u32;
                followed.push((site, window, History::default()));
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
        let counts = |history: &History| match all.is_complete {
            true => *history != History::default(),
            false => history.has_gained(),
        };
        followed.retain(|(.., history)| counts(history));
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
