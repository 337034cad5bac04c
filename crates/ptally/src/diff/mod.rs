//! `ptally diff`: what changed between two runs, or two moments of one.

mod holders;
mod text;

use crate::flags::{metric_parser, parse_at};
use crate::{output, page};
use anyhow::{Result, ensure};
use ptally_analysis::diff::{Difference, Request};
use ptally_analysis::{Expected, open};
use ptally_base::Diagnostic;
use ptally_store::{At, Metric};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

/// Show what changed between two recordings, two moments of one, or saved ledgers
///
/// Ledgers are compared row by row. Stacks are matched by their functions' names, so the two
/// recordings may be of different builds. A stack that grows steadily is named as a finding.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptally diff main.ptally branch.ptally            two builds, as each ended
  ptally diff main.ptally branch.ptally --at peak  the same, each at its peak
  ptally diff server.ptally --from 1m --to 10m     what grew within one run
  ptally diff a.ptally b.ptally --html diff.html   as a page
  ptally diff before.ptally 4182                   a saved ledger and the process now")]
pub struct Args {
    /// Before: a recording, the output of `explain --json`, a saved map, a pid or a name
    #[arg(value_name = "A", value_hint = clap::ValueHint::FilePath)]
    before: String,
    /// After; without it, two moments of A are compared
    #[arg(value_name = "B", value_hint = clap::ValueHint::FilePath)]
    after: Option<String>,
    /// The moment of both: peak, end or a time since the start [default: end]
    #[arg(long, value_name = "WHEN", value_parser = parse_at)]
    #[arg(requires = "after", conflicts_with_all = ["from", "to"])]
    at: Option<At>,
    /// The earlier moment [default: end; without B, the start]
    #[arg(long, value_name = "WHEN", value_parser = parse_at)]
    from: Option<At>,
    /// The later moment [default: end]
    #[arg(long, value_name = "WHEN", value_parser = parse_at)]
    to: Option<At>,
    /// Only this process: its name, its pid, or upid:N
    #[arg(long)]
    process: Option<String>,
    /// The figures to compare by stack, with commas between [default: the main ones that both have]
    #[arg(long, value_parser = metric_parser(), value_delimiter = ',')]
    metric: Vec<Metric>,
    /// How many stacks to show for each figure
    #[arg(long, value_name = "N", default_value_t = 5)]
    top: usize,
    /// How many frames to show of each stack
    #[arg(long, value_name = "N", default_value_t = 4)]
    frames: usize,
    /// Show every row and stack that changed, however little
    #[arg(long, conflicts_with = "top")]
    all: bool,
    /// Print JSON, with every row and every stack that changed
    #[arg(long)]
    json: bool,
    /// Write a page to explore in a browser: one file that needs no network
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "top", "frames", "all"])]
    html: Option<PathBuf>,
    /// Replace the page if it exists
    #[arg(long, requires = "html")]
    force: bool,
}

impl Args {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let difference = self.difference()?;
        if let Some(path) = &self.html {
            return output::write(Some(path), self.force, out, |out| {
                Ok(page::write(out, &ptally_analysis::page::diff(&difference))?)
            });
        }
        if self.json {
            return ptally_analysis::diff::write_json(out, &difference);
        }
        let extent = text::Extent {
            all: self.all,
            top: self.top,
            frames: self.frames,
        };
        Ok(text::write(out, &difference, &extent)?)
    }

    fn difference(&self) -> Result<Difference> {
        let process = self.process.as_deref();
        let open = |name: &String| open(name, process, Expected::Anything);
        let (before, after) = (
            open(&self.before)?,
            self.after.as_ref().map(open).transpose()?,
        );
        ensure!(
            after.is_some() || before.recording().is_some(),
            Diagnostic::new(format!("{} is a single ledger", before.name))
                .help("name another to compare it with")
        );
        let usual_from = match after {
            Some(_) => At::End,
            None => At::Time(Duration::ZERO),
        };
        Difference::of(&Request {
            sources: [&before, after.as_ref().unwrap_or(&before)],
            moments: [
                self.from.or(self.at).unwrap_or(usual_from),
                self.to.or(self.at).unwrap_or(At::End),
            ],
            metrics: &self.metric,
        })
    }
}
