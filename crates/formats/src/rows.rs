//! A query's rows as a table, as CSV or as JSON.

use crate::json_line;
use ptally_base::printable;
use ptally_store::{Cell, Rows};
use serde_json::{Value, json};
use std::borrow::Cow;
use std::io::{self, Write};

const JSON_VERSION: u32 = 1;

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

/// Puts a `'` before text that a spreadsheet would run as a formula, which no number is.
fn without_formula(text: &str) -> Cow<'_, str> {
    let is_number = || text.ends_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok();
    let start = text.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
    match start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) && !is_number() {
        true => format!("'{text}").into(),
        false => text.into(),
    }
}

/// Writes CSV in which no text is a formula.
pub fn write_csv(out: &mut dyn Write, rows: &Rows) -> io::Result<()> {
    let field = |text: String| {
        // In much of the world a spreadsheet splits lines at semicolons.
        let text = printable(&text);
        let text = text
            .split(';')
            .map(without_formula)
            .collect::<Vec<_>>()
            .join(";");
        if text.contains([',', '"']) {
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

/// Writes one object, with the columns' names and an object for each row.
pub fn write_json(out: &mut dyn Write, rows: &Rows) -> io::Result<()> {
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
    let whole = json!({ "version": JSON_VERSION, "columns": rows.columns, "rows": objects });
    json_line::write(out, &whole)
}

/// Writes aligned columns.
pub fn write_table(out: &mut dyn Write, rows: &Rows) -> io::Result<()> {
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
