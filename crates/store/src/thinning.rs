//! Keeps a long recording small. Totals, the heap's peak and the end stay exact.

use crate::packed::{HEAP_CHANGES, Layout, METRIC_CHANGES, Table};
use crate::writer::{number, text};
use crate::{Error, Recording, key};
use rusqlite::Connection;
use rustc_hash::FxHashMap;

/// At this many snapshots, they are merged to half or fewer. Perfetto users' peak query is
/// quadratic in their number.
const MOST_SNAPSHOTS: usize = 256;
/// They are merged sooner if their changes come to this many rows, which a report must read.
const MOST_CHANGES: u64 = 600_000;
/// The same two limits for the routine ledgers of one process, and for the bytes of all ledgers.
const MOST_LEDGERS: usize = 256;
const MOST_LEDGER_BYTES: u64 = 24 << 20;
/// Neither is thinned to fewer spans than half of this: telling a leak from a cache needs some.
const FEWEST_SPANS: usize = 32;
const MOST_SAMPLES: u32 = 500_000;

/// Of ascending `times`, the last in each of about `count` equal spans, and every one in `pinned`.
///
/// A span is a power of two long and lies on a multiple of that. So what was thinned before is
/// left alone until the recording is twice as long.
fn evenly(times: &[u64], count: usize, pinned: &[u64]) -> Vec<u64> {
    let (Some(&first), Some(&last)) = (times.first(), times.last()) else {
        return Vec::new();
    };
    let span = ((last - first) / count as u64 + 1).next_power_of_two();
    let ends_span = |index: usize| {
        times
            .get(index + 1)
            .is_none_or(|&next| next / span != times[index] / span)
    };
    let kept = (0..times.len()).filter(|&index| ends_span(index) || pinned.contains(&times[index]));
    kept.map(|index| times[index]).collect()
}

/// How many spans to thin `count` things to, if they are too many or `too_large`.
fn spans_for(count: usize, most: usize, too_large: bool) -> Option<usize> {
    (count >= most || (too_large && count > FEWEST_SPANS))
        .then(|| (count.min(most) / 2).max(FEWEST_SPANS))
}

fn numbers(
    db: &Connection,
    sql: &str,
    parameters: impl rusqlite::Params,
) -> Result<Vec<u64>, Error> {
    let mut statement = db.prepare_cached(sql)?;
    let rows = statement.query_map(parameters, |row| row.get(0).map(i64::cast_unsigned))?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// The times of the first and the last snapshot of each group that is to become one.
pub(crate) type Groups = Vec<[u64; 2]>;

/// The merges that are due, in several steps: SQLite's log must hold all that one step rewrites.
pub(crate) fn plan_merges(db: &Connection) -> Result<Vec<Groups>, Error> {
    const STEPS: usize = 6;
    let all = numbers(db, "SELECT ts FROM snapshot ORDER BY ts", [])?;
    let sql = "SELECT coalesce(sum(length(gaps)), 0) FROM packed_heap_change
        UNION ALL SELECT coalesce(sum(length(gaps)), 0) FROM packed_metric_change";
    let changes: u64 = numbers(db, sql, [])?.iter().sum();
    let Some(spans) = spans_for(all.len(), MOST_SNAPSHOTS, changes > MOST_CHANGES) else {
        return Ok(Vec::new());
    };
    let peak = numbers(
        db,
        "SELECT int_value FROM metadata WHERE name = ?",
        [key::HEAP_PEAK],
    )?;
    let kept = evenly(&all, spans, &peak);
    let heir = |ts: u64| kept[kept.partition_point(|&kept| kept < ts)];
    let groups: Vec<_> = all
        .chunk_by(|&a, &b| heir(a) == heir(b))
        .filter(|group| group.len() > 1)
        .map(|group| [group[0], heir(group[0])])
        .collect();
    let steps = groups.chunks(kept.len().div_ceil(STEPS));
    Ok(steps.map(<[_]>::to_vec).collect())
}

/// Adds the snapshots of each group to its last one.
pub(crate) fn merge_snapshots(db: &Connection, groups: &Groups) -> Result<(), Error> {
    for &times in groups {
        merge(db, &HEAP_CHANGES, times)?;
        merge(db, &METRIC_CHANGES, times)?;
        db.prepare_cached("DELETE FROM snapshot WHERE ts >= ? AND ts < ?")?
            .execute(times.map(u64::cast_signed))?;
    }
    Ok(())
}

/// `table` is keyed by time, and perhaps by metric.
fn merge<const N: usize>(db: &Connection, table: &Table<N>, times: [u64; 2]) -> Result<(), Error> {
    const WITHIN: &str = "WHERE ts BETWEEN ? AND ?";
    let bounds = times.map(u64::cast_signed);
    let mut metrics = FxHashMap::<Option<String>, FxHashMap<i64, [i64; N]>>::default();
    table.each((db, Layout::Packed), WITHIN, bounds, |keys, rows| {
        let metric = (table.keys > 1).then(|| keys.get(1)).transpose()?;
        let sums = metrics.entry(metric).or_default();
        for row in rows {
            let sum = sums.entry(row[0]).and_modify(|sum| table.add(sum, row));
            sum.or_insert(*row);
        }
        Ok(())
    })?;
    let sql = format!("DELETE FROM packed_{} {WITHIN}", table.name);
    db.prepare_cached(&sql)?.execute(bounds)?;
    for (metric, sums) in &metrics {
        let mut keys = vec![number(times[1])];
        keys.extend(metric.as_deref().map(text));
        let mut rows: Vec<_> = sums.values().collect();
        rows.sort_unstable_by_key(|row| row[0]);
        table.insert(db, &keys, &rows, |row| **row)?;
    }
    Ok(())
}

/// Drops the oldest CPU samples. Their counts per stack stay in `metric_change`.
pub(crate) fn drop_samples(db: &Connection) -> Result<(), Error> {
    db.execute(
        "DELETE FROM perf_sample WHERE id <= (SELECT max(id) FROM perf_sample) - ?",
        [MOST_SAMPLES],
    )?;
    Ok(())
}

impl Recording {
    /// How many of the oldest CPU samples are left only as counts per stack.
    pub fn cpu_samples_dropped(&self) -> Result<u64, Error> {
        let sql = "SELECT max(0, coalesce(min(id), 1) - 1) FROM perf_sample";
        Ok(numbers(&self.db, sql, [])?.iter().sum())
    }
}

/// Drops ledgers evenly over time, but never a process's largest or last reported, nor one of its end or a purge.
pub(crate) fn drop_ledgers(db: &Connection) -> Result<(), Error> {
    const ROUTINE: &str = "reason IN ('periodic', 'growth', 'report')";
    // A row of `ledger_site` takes about 10 bytes, and one of `ledger_entry` 80.
    let sql = "SELECT coalesce(sum(octet_length(detail) + length(regions)), 0)
        + 10 * (SELECT coalesce(sum(length(gaps)), 0) FROM packed_ledger_site)
        + 80 * (SELECT count(*) FROM ledger_entry) FROM ledger";
    let too_large = numbers(db, sql, [])?.iter().sum::<u64>() > MOST_LEDGER_BYTES;
    let crowded = format!(
        "SELECT upid FROM ledger WHERE {ROUTINE} GROUP BY upid HAVING count(*) > {FEWEST_SPANS}"
    );
    for upid in numbers(db, &crowded, [])? {
        let upid = upid.cast_signed();
        let all = numbers(
            db,
            &format!("SELECT ts FROM ledger WHERE upid = ? AND {ROUTINE} ORDER BY ts"),
            [upid],
        )?;
        let Some(spans) = spans_for(all.len(), MOST_LEDGERS, too_large) else {
            continue;
        };
        let pinned = numbers(
            db,
            "SELECT * FROM (SELECT ts FROM ledger WHERE upid = ?1 ORDER BY rss DESC LIMIT 1)
             UNION SELECT * FROM (SELECT ts FROM ledger WHERE upid = ?1 AND reason = 'report' ORDER BY ts DESC LIMIT 1)",
            [upid],
        )?;
        let kept = evenly(&all, spans, &pinned);
        for ts in all.iter().filter(|ts| kept.binary_search(ts).is_err()) {
            let sql =
                format!("DELETE FROM ledger WHERE upid = ? AND ts = ? AND {ROUTINE} RETURNING id");
            for id in numbers(db, &sql, [upid, ts.cast_signed()])? {
                db.execute_batch(&format!(
                    "DELETE FROM ledger_entry WHERE ledger_id = {id};
                     DELETE FROM packed_ledger_site WHERE ledger_id = {id}"
                ))?;
            }
        }
    }
    Ok(())
}
