//! The user's own SQL.

use crate::{Error, Recording};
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
            let columns: Vec<_> = statement
                .column_names()
                .into_iter()
                .map(str::to_owned)
                .collect();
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
