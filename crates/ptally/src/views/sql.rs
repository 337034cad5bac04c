//! `ptally sql`: the user's own queries.

use crate::text::printable;
use anyhow::Result;
use ptally_store::{Cell, Recording, Rows};
use serde_json::{Value, json};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

const JSON_VERSION: u32 = 1;
const LIST_TABLES: &str = "SELECT s.name, s.type, (SELECT group_concat(name, ', ') FROM pragma_table_xinfo(s.name)) AS columns
    FROM sqlite_schema s WHERE s.type IN ('table', 'view') ORDER BY s.type DESC, s.name";

/// Query a recording, which has Perfetto's tables and some ready views
///
/// With no query, it is read from stdin; if there is none there either, the tables are listed.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptally sql app.ptally 'select * from heap_peak'
  ptally sql app.ptally 'select function, live from heap_by_function order by live desc limit 5'
  ptally sql app.ptally --csv < query.sql")]
pub struct Args {
    /// The recording
    #[arg(value_name = "FILE")]
    recording: PathBuf,

    /// One or more statements
    query: Option<String>,

    /// Write CSV with a header line
    #[arg(long, conflicts_with = "json")]
    csv: bool,

    /// Write one JSON object for each statement
    #[arg(long)]
    json: bool,

    /// Let the query see only this process: its name, its pid, or upid:N
    #[arg(long)]
    process: Option<String>,
}

impl Args {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let recording = Recording::open(&self.recording)?;
        if let Some(selector) = &self.process {
            recording.narrow_to(&recording.select(Some(selector))?)?;
        }
        let query = match self.query {
            Some(query) if query != "-" => query,
            None if io::stdin().is_terminal() => String::new(),
            _ => io::read_to_string(io::stdin())?,
        };
        let query =
            Some(query.trim_start_matches('\u{feff}').trim()).filter(|query| !query.is_empty());
        for rows in recording.query(query.unwrap_or(LIST_TABLES))? {
            match (self.csv, self.json) {
                (true, _) => write_csv(out, &rows)?,
                (_, true) => write_json(out, &rows)?,
                _ => write_table(out, &rows)?,
            }
        }
        Ok(())
    }
}

fn text(cell: &Cell) -> String {
    match cell {
        Cell::Null => String::new(),
        Cell::Integer(number) => number.to_string(),
        Cell::Real(number) => format!("{number:?}"),
        Cell::Text(text) => text.clone(),
        Cell::Blob(bytes) => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
    }
}

/// The header and the rows as text.
fn lines(rows: &Rows) -> impl Iterator<Item = Vec<String>> {
    [rows.columns.clone()]
        .into_iter()
        .chain(rows.rows.iter().map(|row| row.iter().map(text).collect()))
}

fn write_csv(out: &mut dyn Write, rows: &Rows) -> io::Result<()> {
    let on_terminal = io::stdout().is_terminal();
    let field = |text: String| {
        let text = if on_terminal {
            printable(&text).into_owned()
        } else {
            text
        };
        if text.contains([',', '"', '\n', '\r']) {
            format!("\"{}\"", text.replace('"', "\"\""))
        } else {
            text
        }
    };
    lines(rows).try_for_each(|line| {
        writeln!(
            out,
            "{}",
            line.into_iter().map(field).collect::<Vec<_>>().join(",")
        )
    })
}

fn write_json(out: &mut dyn Write, rows: &Rows) -> io::Result<()> {
    let value = |cell: &Cell| match cell {
        Cell::Null => Value::Null,
        Cell::Integer(number) => json!(number),
        Cell::Real(number) => json!(number),
        other => json!(text(other)),
    };
    let object = |row: &Vec<Cell>| {
        Value::Object(
            rows.columns
                .iter()
                .cloned()
                .zip(row.iter().map(value))
                .collect(),
        )
    };
    let objects: Vec<_> = rows.rows.iter().map(object).collect();
    writeln!(
        out,
        "{}",
        json!({ "version": JSON_VERSION, "columns": rows.columns, "rows": objects })
    )
}

fn write_table(out: &mut dyn Write, rows: &Rows) -> io::Result<()> {
    /// A longer value sticks out rather than widen every line.
    const WIDEST: usize = 60;
    let lines: Vec<Vec<_>> = lines(rows)
        .map(|line| {
            line.iter()
                .map(|text| printable(text).into_owned())
                .collect()
        })
        .collect();
    let layout = |column: usize| {
        let width = lines
            .iter()
            .map(|line| line[column].chars().count())
            .max()
            .unwrap_or(0)
            .min(WIDEST);
        (
            width,
            rows.rows
                .iter()
                .any(|row| matches!(row[column], Cell::Integer(_) | Cell::Real(_))),
        )
    };
    let layouts: Vec<_> = (0..rows.columns.len()).map(layout).collect();
    lines.iter().try_for_each(|line| {
        let cells = line.iter().zip(&layouts).map(|(text, &(width, numeric))| {
            if numeric {
                format!("{text:>width$}")
            } else {
                format!("{text:width$}")
            }
        });
        writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())
    })
}
