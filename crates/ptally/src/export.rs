//! `ptally export`: a recording in another tool's format.

use crate::flags::{metric_parser, parse_at};
use crate::{output, render};
use anyhow::ensure;
use ptally_analysis::{Expected, ledgers, open, rollup};
use ptally_base::Diagnostic;
use ptally_formats::{about_memory, firefox, folded, holders, perfetto, pprof};
use ptally_store::{At, EventKind, Filter, Metric};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

/// Write a recording in another tool's format
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptally export app.ptally --format folded --metric peak | flamegraph.pl > peak.svg
  ptally export app.ptally --format pprof -o heap.pb.gz && go tool pprof -top heap.pb.gz
  ptally export app.ptally --format firefox --metric cpu -o app.json    for profiler.firefox.com
  ptally export app.ptally --format perfetto -o app.pftrace             for ui.perfetto.dev")]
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

    /// The moment to give it for: peak, end or a time since the start [default: end]
    #[arg(long, value_name = "WHEN", value_parser = parse_at)]
    at: Option<At>,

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
    /// A gzipped profile for pprof and the tools that read its format
    Pprof,
    /// JSON for the Firefox Profiler: the metric by thread, with a graph of the heap
    Firefox,
    /// A trace for Perfetto: the heap at every snapshot, CPU samples and the ledger's rows
    Perfetto,
}

impl Args {
    pub fn run(self, stdout: &mut dyn Write) -> anyhow::Result<()> {
        let source = open(
            &self.recording,
            self.process.as_deref(),
            Expected::Recording,
        )?;
        let recording = source.require_recording()?;
        self.refuse_misuse()?;
        source.require_moment(self.at.unwrap_or_default())?;
        if let (Format::Folded | Format::Pprof, None | Some(Metric::Live)) =
            (self.format, self.metric)
            && !recording.has_event(EventKind::Heap)?
            && let Some(saved) = ptally_analysis::holders::saved_in(&source)?
        {
            return output::write(self.output.as_deref(), self.force, stdout, |out| {
                Ok(match self.format {
                    Format::Folded => holders::write_folded(out, &saved),
                    _ => holders::write_pprof(out, &saved),
                }?)
            });
        }
        let recorded = |metric: &Metric| recording.has_event(metric.event()).unwrap_or(false);
        let metric = self
            .metric
            .or_else(|| Metric::ALL.into_iter().find(recorded))
            .unwrap_or(Metric::Live);
        render::warn(&source.coverage, metric.event() == EventKind::Heap);
        if let (Format::Perfetto, dropped @ 1..) = (self.format, recording.cpu_samples_dropped()?) {
            let _ = writeln!(
                io::stderr(),
                "warning: the trace lacks the first {dropped} CPU samples, of which only counts are kept; \
                 the other formats have them all"
            );
        }
        let filter = Filter {
            process: self.process,
            at: self.at.unwrap_or_default(),
        };
        output::write(
            self.output.as_deref(),
            self.force,
            stdout,
            |out| match self.format {
                Format::Folded => folded::write(out, recording, metric, &filter),
                Format::AboutMemory => about_memory::write(out, ledgers::last_of_each(&source)?),
                Format::Pprof => pprof::write(out, recording, metric, &filter),
                Format::Firefox => firefox::write(out, recording, metric, &filter),
                Format::Perfetto => perfetto::write(
                    out,
                    recording,
                    self.metric,
                    filter.process.as_deref(),
                    rollup::resident,
                ),
            },
        )
    }

    fn refuse_misuse(&self) -> anyhow::Result<()> {
        let is_binary = matches!(self.format, Format::Pprof | Format::Perfetto);
        let to_stdout = self
            .output
            .as_ref()
            .is_none_or(|path| path == Path::new("-"));
        ensure!(
            !(is_binary && to_stdout && io::stdout().is_terminal()),
            Diagnostic::new("this format is binary, and stdout is a terminal")
                .help("name a file with -o")
        );
        ensure!(
            self.at.is_none() || !matches!(self.format, Format::Perfetto | Format::AboutMemory),
            Diagnostic::new("this format has no choice of moment").help("leave out --at")
        );
        Ok(())
    }
}
