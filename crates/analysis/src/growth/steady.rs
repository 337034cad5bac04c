//! The test of steady growth.
//!
//! A process's time is cut into equal spans. A stack grows steadily if it gains in nearly every
//! span, the last included, and no single span holds most of the gain. Start-up, a cache that
//! fills and levels off, and one large step all fail that test. Only what the stack never gives
//! back counts, so a table that is built up and then freed is no finding.

use crate::stacks::{Blamed, Line, Ranking, Reader, StackRow, blame};
use anyhow::Result;
use ptally_ledger::SiteId;
use ptally_store::Metric;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// The first of these spans may be start-up and the last clean-up, so both are left out.
const SPANS: u64 = 10;
/// With fewer spans that hold a snapshot, nothing can be called steady.
const FEWEST_SPANS: usize = 4;
pub(super) const LEAST_BYTES: u64 = 256 << 10;
/// From so many paths that each gain less, a line is judged as a whole.
const MANY_PATHS: usize = 16;

/// A site's bytes over time.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct History {
    pub at_start: i64,
    pub at_first_mark: i64,
    pub gains: [i64; SPANS as usize],
    pub at_end: i64,
}

impl History {
    pub fn has_gained(&self) -> bool {
        self.at_end > self.at_first_mark
    }

    fn together<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            at_start: sum.at_start.saturating_add(one.at_start),
            at_first_mark: sum.at_first_mark.saturating_add(one.at_first_mark),
            gains: std::array::from_fn(|span| sum.gains[span].saturating_add(one.gains[span])),
            at_end: sum.at_end.saturating_add(one.at_end),
        })
    }
}

/// The time in which one process is examined, and the snapshots that cut it into spans.
pub(super) struct Window {
    pub from: u64,
    pub to: u64,
    pub marks: Vec<u64>,
}

/// The causes of steady growth among the `sites` of one process, each with its bytes a second and
/// the time since which that is measured.
pub(super) fn growing(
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
    // A path with no lasting gain still counts towards the course of its line.
    let lasting = sites
        .iter()
        .map(|(&site, history)| (site, lasting_of(history).max(1)));
    let lasting: Vec<_> = lasting.collect();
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
        let members = pool.iter().flat_map(|row| &row.sites);
        let whole = History::together(members.map(|(site, _)| &sites[site]));
        let bytes = lasting_of(&whole);
        // Where most of what some paths gain is what others lose, a small rise of the whole is chance.
        let gross = pool
            .iter()
            .map(|row| row.amount.value)
            .fold(0, u64::saturating_add_signed);
        if pool.len() >= MANY_PATHS && bytes < gross / 2 {
            continue;
        }
        if pool.len() >= MANY_PATHS && gain_of(&pool).is_some() {
            // Paths that hold only what came at the start belong to it if that came at its rate.
            let is_all = bytes >= whole.at_end.abs_diff(whole.at_start) / 20 * 19;
            let belongs = |its: &History| its.has_gained() || (is_all && its.at_end > its.at_start);
            pool.retain(|row| row.sites.iter().any(|(site, _)| belongs(&sites[site])));
            share_out(&mut pool, bytes, sites);
            steady.append(&mut pool);
        } else if pool.len() < MANY_PATHS || bytes >= LEAST_BYTES {
            rows.append(&mut pool);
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
    steady.retain(|row| row.amount.value > 1);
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
            .saturating_sub(histories[site].at_start)
            .max(0) as f64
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
pub(super) fn marks(snapshots: &[u64], from: u64, to: u64) -> Option<Vec<u64>> {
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
