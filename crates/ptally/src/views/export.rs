//! `ptally export`: a recording in another tool's format.

use super::folded;
use crate::output;
use crate::owners::about_memory;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ptally_store::{At, Filter, Metric, Recording};
use std::io::Write;
use std::path::PathBuf;

/// Write a recording in another tool's format
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptally export app.ptally --format folded --metric peak | flamegraph.pl > peak.svg")]
pub struct Args {
    /// The recording
    #[arg(value_name = "FILE")]
    recording: PathBuf,

    /// The format to write
    #[arg(long)]
    format: Format,

    /// The figure to give for each stack [default: live, or the first that was recorded]
    #[arg(long, value_parser = metric_parser())]
    metric: Option<Metric>,

    /// Only this process: its name, its pid, or upid:N
    #[arg(long)]
    process: Option<String>,

    /// Write to FILE instead of stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Replace the output if it exists
    #[arg(long)]
    force: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One line for each stack, for flame graph tools and speedscope
    Folded,
    /// The owners and the ledger, for Firefox's about:memory
    AboutMemory,
}

pub fn metric_parser() -> impl TypedValueParser<Value = Metric> {
    let named = |name: String| {
        Metric::ALL
            .into_iter()
            .find(|metric| metric.name() == name)
            .ok_or("no such metric")
    };
    PossibleValuesParser::new(Metric::ALL.map(Metric::name)).try_map(named)
}

impl Args {
    pub fn run(self, stdout: &mut dyn Write) -> anyhow::Result<()> {
        let recording = Recording::open(&self.recording)?;
        let recorded = |metric: &Metric| recording.has_event(metric.event()).unwrap_or(false);
        let metric = self
            .metric
            .or_else(|| Metric::ALL.into_iter().find(recorded))
            .unwrap_or(Metric::Live);
        let filter = Filter {
            process: self.process,
            at: At::End,
        };
        output::write(
            self.output.as_deref(),
            self.force,
            stdout,
            |out| match self.format {
                Format::Folded => folded::write(out, &recording, metric, &filter),
                Format::AboutMemory => {
                    about_memory::export(out, &recording, filter.process.as_deref())
                }
            },
        )
    }
}
