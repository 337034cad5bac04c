//! How figures changed over time.

use crate::ids::id_at;
use crate::packed::{
    HEAP_CHANGE_SIZES, HEAP_CHANGES, Layout, METRIC_CHANGES, Table, bits, id_of, real,
};
use crate::recording::unsigned;
use crate::writer::{number, text};
use crate::{
    At, Batch, Blocks, CallsiteId, Error, HeapChange, Metric, MetricChange, Recording, Utid, key,
};
use ptally_ledger::SiteId;
use rusqlite::Connection;
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;

/// Adds the changes of `batch`.
pub(crate) fn write(db: &Connection, batch: &Batch) -> Result<(), Error> {
    let mut changes: Vec<_> = (batch.heap_changes.iter())
        .map(|change| (change.ts, change.site, change))
        .collect();
    changes.sort_unstable_by_key(|&(ts, site, _)| (ts, site));
    for changes in changes.chunk_by(|one, next| one.0 == next.0) {
        HEAP_CHANGES.insert(db, &[number(changes[0].0)], changes, |(.., change)| {
            let (allocated, freed, ended) = (change.allocated, change.freed, change.ended);
            [
                change.site.0.into(),
                allocated.size,
                allocated.count,
                freed.size,
                freed.count,
                ended.size,
                ended.count,
                allocated.count.wrapping_sub(change.samples.cast_signed()),
                bits(allocated.variance),
                bits(freed.variance),
                bits(ended.variance),
            ]
        })?;
    }
    let mut changes = batch.metric_changes.clone();
    changes.sort_unstable_by_key(|change| (change.ts, change.metric, change.site));
    for changes in changes.chunk_by(|one, next| (one.ts, one.metric) == (next.ts, next.metric)) {
        let keys = [number(changes[0].ts), text(changes[0].metric.name())];
        METRIC_CHANGES.insert(db, &keys, changes, |one| [one.site.0.into(), one.value])?;
    }
    Ok(())
}

#[inline(always)]
fn heap_change(ts: u64, numbers: &[i64; 11]) -> Result<HeapChange, Error> {
    let blocks = |nth: usize| Blocks {
        size: numbers[1 + 2 * nth],
        count: numbers[2 + 2 * nth],
        variance: real(numbers[8 + nth]),
    };
    let (allocated, freed, ended) = (blocks(0), blocks(1), blocks(2));
    Ok(HeapChange {
        ts,
        site: id_of(numbers[0])?,
        allocated,
        freed,
        ended,
        samples: allocated.count.wrapping_sub(numbers[7]).cast_unsigned(),
    })
}

impl Recording {
    /// The times of the snapshots, in order.
    pub fn snapshots(&self) -> Result<Vec<u64>, Error> {
        self.all("SELECT ts FROM snapshot ORDER BY ts", [], |row| {
            unsigned(row, 0)
        })
    }

    /// Every change in the heap, in order of time.
    pub fn heap_changes(&self) -> Result<Vec<HeapChange>, Error> {
        let mut changes = Vec::new();
        self.each_heap_change(0..=u64::MAX, |change| changes.push(change))?;
        changes.sort_by_key(|change| change.ts);
        Ok(changes)
    }

    /// Visits the changes in the heap that lie in `times`, in no particular order.
    pub(crate) fn each_heap_change(
        &self,
        times: RangeInclusive<u64>,
        visit: impl FnMut(HeapChange),
    ) -> Result<(), Error> {
        self.heap_changes_where(&HEAP_CHANGES, WITHIN, times, visit)
    }

    fn heap_changes_where(
        &self,
        table: &Table<11>,
        clause: &str,
        times: RangeInclusive<u64>,
        mut visit: impl FnMut(HeapChange),
    ) -> Result<(), Error> {
        table.each(self.tables(), clause, bounds(times), |keys, rows| {
            let ts = unsigned(keys, 0)?;
            for numbers in rows {
                visit(heap_change(ts, numbers)?);
            }
            Ok(())
        })
    }

    /// The time that a moment stands for, as far as stacks go. The end is after every snapshot.
    pub fn time_of(&self, at: At) -> Result<u64, Error> {
        Ok(match at {
            At::End => i64::MAX as u64,
            At::Peak => self.number(key::HEAP_PEAK)?.unwrap_or(0),
            At::Time(offset) => self.start()?.saturating_add(offset.as_nanos() as u64),
        })
    }

    /// The time `ts` in nanoseconds since 1970.
    pub fn unix_time_of(&self, ts: u64) -> Result<u64, Error> {
        let start = self.number(key::START_UNIX)?.unwrap_or(0);
        Ok(start.saturating_add(ts.saturating_sub(self.start()?)))
    }

    /// Every change in a site's figure, in order of time. `live` falls to zero when its image
    /// ends; `peak`, `resident` and `pinned` belong to one moment and have no changes.
    pub fn changes_over_time(&self, metric: Metric) -> Result<Vec<MetricChange>, Error> {
        let mut changes = Vec::new();
        self.each_change(metric, 0..=u64::MAX, None, |change| changes.push(change))?;
        changes.sort_by_key(|change| change.ts);
        Ok(changes)
    }

    /// The CPU samples in order of time, each at the time that it was taken. Old ones that are
    /// kept only as counts have the time of the snapshot that stored them, which may be far later.
    pub fn cpu_samples_over_time(&self) -> Result<Vec<MetricChange>, Error> {
        let mut counts = self.changes_over_time(Metric::Cpu)?;
        let sites = self.sites()?;
        let place = |site: SiteId| sites.get(site).map(|site| (site.utid, site.callsite));
        let mut times = FxHashMap::<_, Vec<u64>>::default();
        let sql = "SELECT utid, callsite_id, ts FROM perf_sample WHERE callsite_id IS NOT NULL ORDER BY id";
        self.all(sql, [], |row| {
            let place: (Utid, CallsiteId) = (id_at(row, 0)?, id_at(row, 1)?);
            times.entry(place).or_default().push(unsigned(row, 2)?);
            Ok(())
        })?;
        let mut samples = Vec::new();
        // The samples that are kept are the latest.
        for count in counts.iter_mut().rev() {
            let mut times = place(count.site).and_then(|place| times.get_mut(&place));
            while count.value > 0
                && let Some(ts) = times.as_mut().and_then(|times| times.pop())
            {
                count.value -= 1;
                samples.push(MetricChange {
                    ts,
                    value: 1,
                    ..*count
                });
            }
        }
        samples.extend(counts.into_iter().filter(|count| count.value != 0));
        samples.sort_by_key(|sample| sample.ts);
        Ok(samples)
    }

    /// Visits those of [`Self::changes_over_time`] that lie in `times`, in no particular order.
    /// With `sites`, those of other sites may be left out.
    pub fn each_change(
        &self,
        metric: Metric,
        times: RangeInclusive<u64>,
        sites: Option<&[SiteId]>,
        mut visit: impl FnMut(MetricChange),
    ) -> Result<(), Error> {
        let mut clause = WITHIN.to_owned();
        match sites {
            Some([]) => return Ok(()),
            // SQLite passes over rows faster than it hands them to us.
            Some(sites) if self.layout == Layout::Plain => {
                let ids: Vec<_> = sites.iter().map(SiteId::to_string).collect();
                clause += &format!(" AND site_id IN ({})", ids.join(","));
            }
            _ => {}
        }
        let mut offer = |ts: u64, site: SiteId, value: i64| {
            if value != 0 {
                visit(MetricChange {
                    ts,
                    site,
                    metric,
                    value,
                });
            }
        };
        if let Metric::Allocated | Metric::Live = metric {
            return self.heap_changes_where(&HEAP_CHANGE_SIZES, &clause, times, |change| {
                let gone = match metric {
                    Metric::Live => change.freed.size.saturating_add(change.ended.size),
                    _ => 0,
                };
                offer(
                    change.ts,
                    change.site,
                    change.allocated.size.saturating_sub(gone),
                );
            });
        }
        clause += &format!(" AND metric = '{}'", metric.name());
        METRIC_CHANGES.each(self.tables(), &clause, bounds(times), |keys, rows| {
            let ts = unsigned(keys, 0)?;
            (rows.iter())
                .try_for_each(|&[site, value]| id_of(site).map(|site| offer(ts, site, value)))
        })
    }
}

/// Selects the changes between two [`bounds`].
const WITHIN: &str = "WHERE ts BETWEEN ? AND ?";

/// Times as SQLite compares them.
fn bounds(times: RangeInclusive<u64>) -> [i64; 2] {
    [*times.start(), *times.end()].map(|time| i64::try_from(time).unwrap_or(i64::MAX))
}
