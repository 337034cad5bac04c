//! `ptally sql`: the user's own queries.

use crate::render;
use anyhow::{Result, ensure};
use ptally_analysis::{Expected, open};
use ptally_base::Diagnostic;
use ptally_formats::rows::{write_csv, write_json, write_table};
use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;

const LIST_TABLES: &str = "SELECT s.name, s.type, (SELECT group_concat(name, ', ') FROM pragma_table_xinfo(s.name)) AS columns
    FROM sqlite_schema s WHERE s.type IN ('table', 'view') AND s.name NOT GLOB 'packed_*' ORDER BY s.type DESC, s.name";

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
        let source = open(
            &self.recording,
            self.process.as_deref(),
            Expected::Recording,
        )?;
        let recording = source.require_recording()?;
        render::warn(&source.coverage, true);
        if let Some(selector) = &self.process {
            recording.narrow_to(&recording.select(Some(selector))?)?;
        }
        let query = match self.query {
            Some(query) if query != "-" => query,
            None if io::stdin().is_terminal() => String::new(),
            _ => {
                let mut bytes = Vec::new();
                io::stdin().read_to_end(&mut bytes)?;
                ptally_base::decode(&bytes).into_owned()
            }
        };
        ensure!(
            !query.contains('\0'),
            Diagnostic::new("the query has NUL bytes, as UTF-16 without a byte order mark has")
                .help("save it as UTF-8")
        );
        let query = as_typed(&query);
        let query = Some(query.trim()).filter(|query| !query.is_empty());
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

/// Undoes what a web page or a word processor does to SQL. Strings and quoted names stay as they are.
fn as_typed(pasted: &str) -> String {
    /// How each stretch that is not code starts, and what may end it.
    const STRETCHES: [(&str, &[&str]); 9] = [
        ("'", &["'"]),
        ("\"", &["\""]),
        ("```", &["\n", "\r"]),
        ("`", &["`"]),
        ("[", &["]"]),
        ("/*", &["*/"]),
        ("--", &["\n", "\r"]),
        ("‘", &["’"]),
        ("“", &["”"]),
    ];
    let (mut typed, mut rest) = (String::new(), pasted);
    while let Some(c) = rest.chars().next() {
        let Some((start, ends)) = STRETCHES.iter().find(|(start, _)| rest.starts_with(start))
        else {
            match c {
                '\u{feff}' | '\u{ad}' | '\u{2060}' | '\u{200c}'..='\u{200f}' => {}
                _ if c.is_whitespace() || c == '\u{200b}' => typed.push(' '),
                _ => typed.push(c),
            }
            rest = &rest[c.len_utf8()..];
            continue;
        };
        let body = &rest[start.len()..];
        let end = (body.char_indices()).find_map(|(at, _)| {
            Some((at, *ends.iter().find(|end| body[at..].starts_with(**end))?))
        });
        let (length, end) = end.unwrap_or((body.len(), ""));
        let inside = &body[..length];
        match *start {
            "--" | "```" => typed.push(' '),
            "‘" => typed += &format!("'{}'", inside.replace('\'', "''")),
            "“" => typed += &format!("\"{inside}\""),
            _ => typed.extend([start, inside, end]),
        }
        rest = &body[length + end.len()..];
    }
    typed
}
