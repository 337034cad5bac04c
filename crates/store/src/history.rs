//! How figures changed over time.

use crate::recording::unsigned;
use crate::{At, Error, Metric, MetricChange, Recording, key};

impl Recording {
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
        let rows = match metric {
            Metric::Allocated => "allocated AS value FROM heap_change WHERE".to_owned(),
            Metric::Live => "allocated - freed - ended AS value FROM heap_change WHERE".to_owned(),
            _ => format!(
                "value FROM metric_change WHERE metric = '{}' AND",
                metric.name()
            ),
        };
        let sql = format!("SELECT ts, site_id, {rows} value != 0");
        let mut changes = self.all(&sql, [], |row| {
            Ok(MetricChange {
                ts: unsigned(row, 0)?,
                site: row.get(1)?,
                metric,
                value: row.get(2)?,
            })
        })?;
        changes.sort_by_key(|change| change.ts);
        Ok(changes)
    }
}
