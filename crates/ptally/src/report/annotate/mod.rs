//! One function's source lines and instructions, each with its samples or bytes.

mod instructions;

use crate::flags::metric_parser;
use anyhow::bail;
use ptally_analysis::annotate::{Figures, Tally, find_function};
use ptally_analysis::modules;
use ptally_base::{Diagnostic, printable};
use ptally_bintools::SourceFile;
use ptally_store::{Filter, Metric, Recording};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::PathBuf;

/// Unless a metric is asked for, each of these that the function has is shown.
const USUAL_METRICS: [Metric; 4] = [
    Metric::Cpu,
    Metric::Allocated,
    Metric::Syscalls,
    Metric::Faults,
];
/// A listing longer than this shows only the rows with figures, and `CONTEXT` rows around each.
const SHORT_LISTING: usize = 40;
const CONTEXT: usize = 4;

/// The flags of `ptally report` that ask for this view.
#[derive(clap::Args)]
pub struct Annotate {
    /// Show one function's lines and instructions. A part of its name is enough if no other has it
    #[arg(long = "annotate", id = "annotate", value_name = "FUNCTION")]
    pub function: Option<String>,
    /// Show only this figure, by function and by stack; or annotate with it
    #[arg(long, value_parser = metric_parser(), conflicts_with_all = ["html", "rules"])]
    pub metric: Option<Metric>,
    /// A folder with binaries that are no longer at their recorded paths, for --annotate
    #[arg(long, requires = "annotate", value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
}

/// A source line or an instruction.
struct Row {
    figures: Figures,
    text: String,
}

impl Annotate {
    pub fn write(
        &self,
        out: &mut dyn Write,
        recording: &Recording,
        process: Option<String>,
    ) -> anyhow::Result<()> {
        let stacks = recording.stack_table()?;
        let function = find_function(&stacks, self.function.as_deref().unwrap_or_default())?;
        recording.select(process.as_deref())?;
        let filter = Filter {
            process,
            ..Filter::default()
        };
        let mut tallies = Vec::new();
        for metric in self
            .metric
            .map_or(USUAL_METRICS.to_vec(), |metric| vec![metric])
        {
            match recording.profile(metric, &filter) {
                Err(ptally_store::Error::Absent(_)) if self.metric.is_none() => {}
                samples => tallies.extend(Tally::new(metric, function, &samples?, &stacks)),
            }
        }
        if tallies.is_empty() {
            bail!(
                Diagnostic::new(format!("{function} has no figures of this kind"))
                    .help("choose another --metric or --process")
            );
        }

        let search = modules::search(&self.debug_dir)?;
        let mappings = recording.mappings()?;
        let started = (recording.number(ptally_store::key::START_UNIX)?)
            .map(|nanos| std::time::UNIX_EPOCH + std::time::Duration::from_nanos(nanos));
        for (index, tally) in tallies.iter().enumerate() {
            write!(out, "{}", if index > 0 { "\n" } else { "" })?;
            write_heading(out, function, tally)?;
            for (file, lines) in &tally.lines {
                let modified = std::fs::metadata(file).and_then(|file| file.modified());
                let title = match started.zip(modified.ok()) {
                    Some((started, modified)) if modified > started => &format!(
                        "{file} (changed since the recording: its text may not fit these lines)"
                    ),
                    _ => &file.to_string(),
                };
                write_rows(out, tally.metric, title, &source_rows(file, lines))?;
            }
            for mapping in &mappings {
                let Some(addresses) = tally.addresses.get(&mapping.id) else {
                    continue;
                };
                match instructions::rows(mapping, &search, function, addresses) {
                    Ok(rows) => write_rows(out, tally.metric, &mapping.name, &rows)?,
                    Err(why) => writeln!(
                        out,
                        "\nNo instructions of {}: {why}.",
                        printable(&mapping.name)
                    )?,
                }
            }
        }
        Ok(())
    }
}

fn amount(metric: Metric, value: i64) -> String {
    metric.unit().format(value.max(0).unsigned_abs())
}

fn write_heading(out: &mut dyn Write, function: &str, tally: &Tally) -> io::Result<()> {
    let unit = if tally.metric == Metric::Cpu {
        "CPU samples"
    } else {
        tally.metric.name()
    };
    let (own, total) = (
        amount(tally.metric, tally.whole.own),
        amount(tally.metric, tally.whole.total.value),
    );
    let error = match tally.whole.total.standard_error() {
        0 => String::new(),
        error => format!(
            " ± {}, estimated from samples",
            amount(tally.metric, error.cast_signed())
        ),
    };
    let share = 100.0 * tally.whole.total.value as f64 / tally.everything as f64;
    writeln!(
        out,
        "{}, {unit}: {own} in itself, {total}{error} with what it calls ({share:.1}% of all)",
        printable(function)
    )
}

fn source_rows(path: &str, lines: &BTreeMap<u32, Figures>) -> Vec<Row> {
    let source = SourceFile::read(path);
    let around =
        |&line: &u32| line.saturating_sub(CONTEXT as u32)..=line.saturating_add(CONTEXT as u32);
    let shown: BTreeSet<_> = lines.keys().flat_map(around).collect();
    let mut rows = Vec::new();
    let mut last = None;
    for line in shown {
        let figures = lines.get(&line).copied();
        let text = source.as_ref().and_then(|source| source.line(line));
        let Some(text) = text.or_else(|| figures.map(|_| "(the source is not here)".to_owned()))
        else {
            continue;
        };
        if last.replace(line).is_some_and(|last| last + 1 < line) && source.is_some() {
            rows.push(Row::gap());
        }
        rows.push(Row {
            figures: figures.unwrap_or_default(),
            text: format!("{line:6}  {text}"),
        });
    }
    rows
}

impl Row {
    fn gap() -> Self {
        Self {
            figures: Figures::default(),
            text: "   ...".into(),
        }
    }
}

/// Cuts the stretches without figures out of a long listing.
fn shortened(rows: Vec<Row>) -> Vec<Row> {
    if rows.len() <= SHORT_LISTING {
        return rows;
    }
    let near =
        |index: usize| &rows[index.saturating_sub(CONTEXT)..rows.len().min(index + CONTEXT + 1)];
    let kept: Vec<_> = (0..rows.len())
        .map(|index| near(index).iter().any(|row| row.figures.total.value != 0))
        .collect();
    let row = |(index, row): (usize, Row)| match kept[index] {
        true => Some(row),
        false => (index == 0 || kept[index - 1]).then(Row::gap),
    };
    rows.into_iter().enumerate().filter_map(row).collect()
}

fn write_rows(out: &mut dyn Write, metric: Metric, title: &str, rows: &[Row]) -> io::Result<()> {
    writeln!(
        out,
        "\n{:>10} {:>10}  {}",
        "self",
        "total",
        printable(title)
    )?;
    let cell = |value| {
        if value == 0 {
            ".".to_owned()
        } else {
            amount(metric, value)
        }
    };
    for Row { figures, text } in rows {
        writeln!(
            out,
            "{:>10} {:>10}  {}",
            cell(figures.own),
            cell(figures.total.value),
            text.trim_end()
        )?;
    }
    Ok(())
}
