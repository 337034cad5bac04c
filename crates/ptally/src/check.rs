//! `ptally check`: budgets for continuous integration.

use crate::failure;
use crate::flags::parse_at;
use crate::progress::Progress;
use anyhow::{Context, Result, anyhow};
use ptally_analysis::budget::{self, Budget, Limit, Outcome, Verdict};
use ptally_analysis::{Expected, Source, open};
use ptally_base::units::change;
use ptally_base::{Diagnostic, printable};
use ptally_formats::json_line;
use ptally_store::At;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

const OVER_BUDGET: u8 = 1;
const COULD_NOT_CHECK: u8 = 2;
const JSON_VERSION: u32 = 1;

/// Test a recording against budgets, for continuous integration
///
/// PATH is a row of the ledger with all below it, such as heap/live or stacks; or rss; or a total
/// of the recorded heap: peak-heap, live (not freed at the end), allocated or mapped. A row's
/// highest value in any ledger of any process counts, unless --at or --process narrow that.
/// With a time for SIZE, PATH may be wait, or one reason such as wait/lock.
///
/// Exits with 0 within budget, 1 over budget, and 2 when it could not check: the answer lies in
/// something that was not seen, or within the error of a sampled figure.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptally check run.ptally --max rss=512M --max peak-heap=300M
  ptally check run.ptally --at end --max heap/free/fragmented=20M
  ptally check branch.ptally --baseline main.ptally --max-growth peak-heap=5%")]
#[command(override_usage = "ptally check [OPTIONS] <FILE> <--max|--max-growth> <PATH=SIZE>...")]
#[command(group = clap::ArgGroup::new("budgets").required(true).multiple(true))]
pub struct Args {
    /// A recording, the output of `explain --json`, a saved map, a pid or a name
    #[arg(value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    source: Option<String>,
    /// The most that PATH may be
    #[arg(long, value_name = "PATH=SIZE", num_args = 1.., group = "budgets")]
    max: Vec<String>,
    /// The most that PATH may exceed the baseline's, as a size or as N%
    #[arg(long, value_name = "PATH=SIZE", num_args = 1..)]
    #[arg(group = "budgets", requires = "baseline")]
    max_growth: Vec<String>,
    /// What --max-growth compares with
    #[arg(long, value_name = "FILE", requires = "max_growth", value_hint = clap::ValueHint::FilePath)]
    baseline: Option<String>,
    /// Only this moment: peak, end or a time since the start
    #[arg(long, value_name = "WHEN", value_parser = parse_at)]
    at: Option<At>,
    /// Only this process: its name, its pid, or upid:N
    #[arg(long)]
    process: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn absolute(text: &str) -> Result<Budget, String> {
    Some(Budget::parse(text)?)
        .filter(|budget| matches!(budget.limit, Limit::Absolute(_)))
        .ok_or_else(|| "a share needs --max-growth and --baseline".to_owned())
}

fn budgets(words: &[String], parse: fn(&str) -> Result<Budget, String>) -> Result<Vec<Budget>> {
    let budget = |word: &String| parse(word).map_err(|why| anyhow!("`{word}` is no budget: {why}"));
    words.iter().map(budget).collect()
}

fn line(outcome: &Outcome, path_width: usize) -> String {
    let word = match outcome.verdict {
        Verdict::Within => "ok",
        Verdict::Unknown => "UNKNOWN",
        Verdict::Over => "OVER",
    };
    let mut line = format!("{word:<8} {:<path_width$} ", printable(outcome.path));
    if outcome.verdict == Verdict::Unknown {
        return format!("{line} {}", printable(&outcome.remark));
    }
    let size = |amount| outcome.unit.format(amount);
    line += &format!("{:>10} of {}", size(outcome.value), size(outcome.limit));
    if outcome.verdict == Verdict::Over {
        line += &format!(
            ", {} too much",
            size(outcome.value.saturating_sub(outcome.limit))
        );
    }
    if let Some(baseline) = outcome.baseline {
        let grown = outcome.unit.format_signed(change(baseline, outcome.value));
        line += &format!(", {grown} on the baseline's {}", size(baseline));
    }
    match outcome.remark.trim() {
        "" => line,
        remark => format!("{line} ({})", printable(remark)),
    }
}

impl Args {
    pub fn run(self, out: &mut dyn Write) -> ExitCode {
        self.check(out)
            .unwrap_or_else(|error| failure::report(&error, COULD_NOT_CHECK))
    }

    /// Gives the verdict as an exit code, or fails if there can be none.
    pub fn check(mut self, out: &mut dyn Write) -> Result<ExitCode> {
        let source = self.take_source().context(
            Diagnostic::new("there is nothing to check")
                .help("name a file, as in `ptally check run.ptally --max rss=1G`"),
        )?;
        let max = budgets(&self.max, absolute)?;
        let max_growth = budgets(&self.max_growth, Budget::parse)?;
        let progress = Progress::start("checking");
        let open = |name: &String| open(name, self.process.as_deref(), Expected::Anything);
        let (source, baseline) = (
            open(&source)?,
            self.baseline.as_ref().map(open).transpose()?,
        );
        let outcomes = budget::check(&source, baseline.as_ref(), self.at, &max, &max_growth)?;
        drop(progress);
        let worst = outcomes.iter().map(|outcome| outcome.verdict).max();
        let mut text = Vec::new();
        if self.json {
            let json = serde_json::json!({
                "version": JSON_VERSION,
                "verdict": worst,
                "budgets": outcomes,
                "coverage": source.coverage.to_json(),
            });
            json_line::write(&mut text, &json)?;
        } else {
            let widths = outcomes.iter().map(|outcome| outcome.path.chars().count());
            let width = widths.max().unwrap_or(0);
            for warning in [&source]
                .into_iter()
                .chain(&baseline)
                .flat_map(Source::warnings)
            {
                writeln!(text, "warning: {}", printable(&warning))?;
            }
            for outcome in &outcomes {
                writeln!(text, "{}", line(outcome, width))?;
            }
        }
        match out.write_all(&text) {
            // The verdict stands, whether or not anyone reads to the end.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            written => written?,
        }
        Ok(match worst {
            Some(Verdict::Within) => ExitCode::SUCCESS,
            Some(Verdict::Over) => ExitCode::from(OVER_BUDGET),
            Some(Verdict::Unknown) | None => ExitCode::from(COULD_NOT_CHECK),
        })
    }

    /// A flag takes several budgets, so a file that follows one is found among them.
    fn take_source(&mut self) -> Option<String> {
        let from = |words: &mut Vec<String>| {
            let is_file = |word: &String| !word.contains('=') || Path::new(word).exists();
            let place = words.iter().skip(1).rposition(is_file)?;
            Some(words.remove(place + 1))
        };
        (self.source.take())
            .or_else(|| from(&mut self.max))
            .or_else(|| from(&mut self.max_growth))
    }
}
