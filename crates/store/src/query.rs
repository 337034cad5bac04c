//! The user's own SQL.

use crate::packed::{self, Layout};
use crate::writer::{id, insert};
use crate::{Error, Process, Recording, callsites, views};
use rusqlite::fallible_iterator::FallibleIterator;
pub use rusqlite::types::Value as Cell;
use rusqlite::types::ValueRef;

/// The views of the peak, for images that need not have been at theirs when the whole tree was.
const OWN_PEAKS: &str = "
    CREATE TEMP TABLE own_peak (site_id INTEGER PRIMARY KEY, size INTEGER);
    DROP VIEW temp.heap_peak;
    CREATE TEMP VIEW heap_peak AS
      SELECT heap_peak_ts AS ts, max(0, heap_peak_ts - (SELECT min(ts) FROM heap_change)) AS time,
        heap_peak AS size, round(heap_peak / 1024.0 / 1024.0, 2) AS mib
      FROM process WHERE heap_peak_ts IS NOT NULL ORDER BY size DESC, ts LIMIT 1;
    DROP VIEW temp.heap_by_stack;
    CREATE TEMP VIEW heap_by_stack AS
      SELECT totals.*, function, stack FROM (
        SELECT upid, callsite_id, sum(live) AS live, sum(allocated) AS allocated,
          sum(allocations) AS allocations, coalesce(sum(own_peak.size), 0) AS peak
        FROM (SELECT site_id, sum(allocated - freed) AS live, sum(allocated) AS allocated,
            sum(allocated_count) AS allocations FROM heap_change GROUP BY site_id)
          LEFT JOIN own_peak USING (site_id) JOIN site ON site.id = site_id GROUP BY upid, callsite_id) totals
      JOIN stack USING (callsite_id);";

/// The result of one statement.
#[derive(Debug, PartialEq)]
pub struct Rows {
    /// The columns' names.
    pub columns: Vec<String>,
    /// The rows.
    pub rows: Vec<Vec<Cell>>,
}

/// Replaces the view of a packed table with a copy, which is far quicker to make than SQL's own.
type Unpack = fn(&Recording) -> Result<(), Error>;

const PACKED: [(&str, Unpack); 6] = [
    (callsites::NAME, Recording::copy_unpacked_callsites),
    (packed::SITES.name, |it| packed::SITES.copy_unpacked(&it.db)),
    (packed::HEAP_CHANGES.name, |it| {
        packed::HEAP_CHANGES.copy_unpacked(&it.db)
    }),
    (packed::PROCESS_PEAKS.name, |it| {
        packed::PROCESS_PEAKS.copy_unpacked(&it.db)
    }),
    (packed::METRIC_CHANGES.name, |it| {
        packed::METRIC_CHANGES.copy_unpacked(&it.db)
    }),
    (packed::LEDGER_SITES.name, |it| {
        packed::LEDGER_SITES.copy_unpacked(&it.db)
    }),
];

/// A failure of the user's statement.
fn refused(error: rusqlite::Error) -> Error {
    match error {
        rusqlite::Error::SqlInputError { msg, .. } => Error::Query(msg),
        error if error.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseCorrupt) => {
            error.into()
        }
        error => Error::Query(error.to_string()),
    }
}

impl Recording {
    fn define_views(&self) -> Result<(), Error> {
        match self.views.set(()) {
            Ok(()) => {
                // SQLite's default, which also bounds what it sorts in memory.
                self.db.execute_batch("PRAGMA main.cache_size = -2000")?;
                Ok(self.db.execute_batch(&views::temporary(self.layout))?)
            }
            Err(()) => Ok(()),
        }
    }

    /// Makes tables of those views of packed tables that are `wanted`.
    fn unpack(&self, wanted: impl Fn(&str) -> bool) -> Result<(), Error> {
        let sql = "SELECT 1 FROM sqlite_temp_schema WHERE type = 'view' AND name = ?";
        for (name, unpack) in PACKED {
            if self.layout == Layout::Packed
                && wanted(name)
                && self.db.prepare(sql)?.exists([name])?
            {
                self.db.execute_batch(&format!("DROP VIEW temp.{name}"))?;
                unpack(self)?;
            }
        }
        Ok(())
    }

    /// Makes later queries see only the rows of `processes`, and for a peak each one's own.
    pub fn narrow_to(&self, processes: &[Process]) -> Result<(), Error> {
        let upids: Vec<_> = processes
            .iter()
            .map(|process| process.upid.to_string())
            .collect();
        let by_upid = format!("upid IN ({})", upids.join(","));
        let (by_site, by_ledger) = (
            "site_id IN (SELECT id FROM temp.site)",
            "ledger_id IN (SELECT id FROM temp.ledger)",
        );
        let tables = [
            ("process", by_upid.as_str()),
            ("thread", &by_upid),
            ("site", &by_upid),
            ("ledger", &by_upid),
            ("heap_change", by_site),
            ("heap_process_peak", by_site),
            ("metric_change", by_site),
            ("ledger_entry", by_ledger),
            ("ledger_site", by_ledger),
            ("perf_sample", "utid IN (SELECT utid FROM temp.thread)"),
        ];
        self.define_views()?;
        self.unpack(|name| tables.iter().any(|&(table, _)| table == name))?;
        // Temporary tables hide the file's own, from the views too.
        let copies = tables.map(|(table, kept)| {
            // A migration or unpacking may have made the copy already.
            format!(
                "CREATE TEMP TABLE IF NOT EXISTS {table} AS SELECT * FROM main.{table} WHERE {kept};
                 DELETE FROM temp.{table} WHERE NOT {kept};"
            )
        });
        let peaks: Vec<_> = self.own_peaks(processes)?.into_iter().collect();
        self.db.execute_batch(&(copies.concat() + OWN_PEAKS))?;
        insert(&self.db, "INSERT INTO own_peak", &peaks, |(site, peak)| {
            [id(*site), ValueRef::Integer(peak.value)]
        })
    }

    /// Runs each statement of `sql`, and returns the results of those that have columns.
    /// The recording is read-only; temporary tables and views may be made.
    pub fn query(&self, sql: &str) -> Result<Vec<Rows>, Error> {
        self.define_views()?;
        let mut statements = rusqlite::Batch::new(&self.db, sql);
        let mut results = Vec::new();
        while let Some(statement) = statements.next().map_err(refused)? {
            let sql = statement.expanded_sql().unwrap_or_default();
            let plan = format!("EXPLAIN QUERY PLAN {sql}");
            // A statement that has no plan reads nothing.
            let plan = self.all(&plan, [], |step| step.get::<_, String>(3));
            let plan = plan.unwrap_or_default().join(" ");
            self.unpack(|name| plan.contains(&format!("packed_{name}")))?;
            let rows = run(statement).map_err(refused)?;
            results.extend((!rows.columns.is_empty()).then_some(rows));
        }
        Ok(results)
    }
}

fn run(mut statement: rusqlite::Statement) -> rusqlite::Result<Rows> {
    let cell = |value: ValueRef| match value {
        ValueRef::Text(bytes) => Cell::Text(String::from_utf8_lossy(bytes).into_owned()),
        ValueRef::Blob(bytes) => Cell::Blob(bytes.to_vec()),
        ValueRef::Integer(number) => Cell::Integer(number),
        ValueRef::Real(number) => Cell::Real(number),
        ValueRef::Null => Cell::Null,
    };
    let rows = statement.query_map([], |row| {
        (0..row.as_ref().column_count())
            .map(|index| row.get_ref(index).map(cell))
            .collect()
    })?;
    let rows = rows.collect::<Result<_, _>>()?;
    // Only now are they sure: a statement is prepared again if a table was unpacked for it.
    let columns = statement.column_names().map(str::to_owned).collect();
    Ok(Rows { columns, rows })
}
