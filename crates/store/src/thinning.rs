//! Keeps a long recording small. Totals, the heap's peak and the end stay exact.

use crate::writer::{insert, number};
use crate::{Error, key};
use rusqlite::Connection;

/// At this many snapshots, they are merged to about half. Perfetto users' peak query is
/// quadratic in their number.
const MOST_SNAPSHOTS: usize = 256;
/// The same for the periodic ledgers of one process.
const MOST_LEDGERS: usize = 256;
const MOST_SAMPLES: u32 = 500_000;

/// Of ascending `times`, the last of each of `count` equal spans, and every one in `pinned`.
fn evenly(times: &[u64], count: usize, pinned: &[u64]) -> Vec<u64> {
    let (Some(&first), Some(&last)) = (times.first(), times.last()) else {
        return Vec::new();
    };
    let span = |time: u64| (time - first) / ((last - first) / count as u64 + 1);
    let ends_span = |index: usize| {
        times
            .get(index + 1)
            .is_none_or(|&next| span(next) != span(times[index]))
    };
    let kept = (0..times.len()).filter(|&index| ends_span(index) || pinned.contains(&times[index]));
    kept.map(|index| times[index]).collect()
}

fn times(db: &Connection, sql: &str, parameters: impl rusqlite::Params) -> Result<Vec<u64>, Error> {
    let mut statement = db.prepare_cached(sql)?;
    let rows = statement.query_map(parameters, |row| row.get(0).map(i64::cast_unsigned))?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// Adds each snapshot that is dropped to the next one that is kept.
pub(crate) fn merge_snapshots(db: &Connection) -> Result<(), Error> {
    let all = times(db, "SELECT ts FROM snapshot ORDER BY ts", [])?;
    if all.len() < MOST_SNAPSHOTS {
        return Ok(());
    }
    let peak = times(
        db,
        "SELECT int_value FROM metadata WHERE name = ?",
        [key::HEAP_PEAK],
    )?;
    let kept = evenly(&all, MOST_SNAPSHOTS / 2, &peak);
    let moves: Vec<_> = all
        .iter()
        .map(|&ts| (ts, kept[kept.partition_point(|&kept| kept < ts)]))
        .collect();
    db.execute_batch("CREATE TEMP TABLE moves (old INTEGER PRIMARY KEY, new INTEGER)")?;
    insert(db, "INSERT INTO moves", &moves, |&(old, new)| {
        [number(old), number(new)]
    })?;
    let heap_sums = "sum(allocated), sum(allocated_count), sum(freed), sum(freed_count), sum(ended), sum(ended_count),
        sum(samples), sum(allocated_variance), sum(freed_variance), sum(ended_variance)";
    for (table, keys, sums) in [
        ("heap_change", "site_id", heap_sums),
        ("metric_change", "site_id, metric", "sum(value)"),
    ] {
        db.execute_batch(&format!(
            "CREATE TEMP TABLE merged AS SELECT new, {keys}, {sums} FROM {table} JOIN moves ON old = ts GROUP BY new, {keys};
             DELETE FROM {table}; INSERT INTO {table} SELECT * FROM merged; DROP TABLE merged"
        ))?;
    }
    Ok(db.execute_batch(
        "DELETE FROM snapshot WHERE ts NOT IN (SELECT new FROM moves); DROP TABLE moves",
    )?)
}

/// Drops the oldest CPU samples. Their counts per stack stay in `metric_change`.
pub(crate) fn drop_samples(db: &Connection) -> Result<(), Error> {
    db.execute(
        "DELETE FROM perf_sample WHERE id <= (SELECT max(id) FROM perf_sample) - ?",
        [MOST_SAMPLES],
    )?;
    Ok(())
}

/// Drops ledgers evenly over time, but never a process's largest or last reported, nor one of its end or a purge.
pub(crate) fn drop_ledgers(db: &Connection) -> Result<(), Error> {
    const ROUTINE: &str = "reason IN ('periodic', 'growth', 'report')";
    let crowded = format!(
        "SELECT upid FROM ledger WHERE {ROUTINE} GROUP BY upid HAVING count(*) >= {MOST_LEDGERS}"
    );
    for upid in times(db, &crowded, [])? {
        let upid = upid.cast_signed();
        let all = times(
            db,
            &format!("SELECT ts FROM ledger WHERE upid = ? AND {ROUTINE} ORDER BY ts"),
            [upid],
        )?;
        let pinned = times(
            db,
            "SELECT * FROM (SELECT ts FROM ledger WHERE upid = ?1 ORDER BY rss DESC LIMIT 1)
             UNION SELECT * FROM (SELECT ts FROM ledger WHERE upid = ?1 AND reason = 'report' ORDER BY ts DESC LIMIT 1)",
            [upid],
        )?;
        let kept = evenly(&all, MOST_LEDGERS / 2, &pinned);
        for ts in all.iter().filter(|ts| kept.binary_search(ts).is_err()) {
            db.execute(
                "DELETE FROM ledger WHERE upid = ? AND ts = ?",
                [upid, ts.cast_signed()],
            )?;
        }
        db.execute_batch(
            "DELETE FROM ledger_entry WHERE ledger_id NOT IN (SELECT id FROM ledger);
             DELETE FROM ledger_site WHERE ledger_id NOT IN (SELECT id FROM ledger)",
        )?;
    }
    Ok(())
}
