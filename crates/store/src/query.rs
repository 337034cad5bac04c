//! The user's own SQL.

use crate::{Error, Process, Recording};
use rusqlite::fallible_iterator::FallibleIterator;
pub use rusqlite::types::Value as Cell;

/// The result of one statement.
#[derive(Debug, PartialEq)]
pub struct Rows {
    /// The columns' names.
    pub columns: Vec<String>,
    /// The rows.
    pub rows: Vec<Vec<Cell>>,
}

impl Recording {
    /// Makes later queries see only the rows of `processes`.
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
        // Temporary tables hide the file's own, from the views too.
        let copies = tables.map(|(table, kept)| {
            format!("CREATE TEMP TABLE {table} AS SELECT * FROM main.{table} WHERE {kept};")
        });
        Ok(self.db.execute_batch(&copies.concat())?)
    }

    /// Runs each statement of `sql`, and returns the results of those that have columns.
    /// The recording is read-only; temporary tables and views may be made.
    pub fn query(&self, sql: &str) -> Result<Vec<Rows>, Error> {
        self.run(sql).map_err(|error| match error {
            rusqlite::Error::SqlInputError { msg, .. } => Error::Query(msg),
            error if error.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseCorrupt) => {
                error.into()
            }
            error => Error::Query(error.to_string()),
        })
    }

    fn run(&self, sql: &str) -> rusqlite::Result<Vec<Rows>> {
        let mut statements = rusqlite::Batch::new(&self.db, sql);
        let mut results = Vec::new();
        while let Some(mut statement) = statements.next()? {
            let columns: Vec<_> = statement.column_names().map(str::to_owned).collect();
            let cell = |value: rusqlite::types::ValueRef| match value {
                rusqlite::types::ValueRef::Text(bytes) => {
                    Cell::Text(String::from_utf8_lossy(bytes).into_owned())
                }
                rusqlite::types::ValueRef::Blob(bytes) => Cell::Blob(bytes.to_vec()),
                rusqlite::types::ValueRef::Integer(number) => Cell::Integer(number),
                rusqlite::types::ValueRef::Real(number) => Cell::Real(number),
                rusqlite::types::ValueRef::Null => Cell::Null,
            };
            let rows = statement.query_map([], |row| {
                (0..columns.len())
                    .map(|index| row.get_ref(index).map(cell))
                    .collect()
            })?;
            let rows = rows.collect::<Result<_, _>>()?;
            if !columns.is_empty() {
                results.push(Rows { columns, rows });
            }
        }
        Ok(results)
    }
}
