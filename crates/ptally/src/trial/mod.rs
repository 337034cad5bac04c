//! `ptally try`: whether another allocator or setting would help a command.

mod result;

use crate::program;
use crate::progress::is_screen;
use ptally_analysis::trial::{Plan, Trial, Variant};
use ptally_base::{printable, units};
use ptally_os::linux::job::interruption;
use ptally_os::secrets::Masker;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

/// Run a command under other allocators and settings, and tell which saves memory
///
/// The command runs once to find remedies, and then several times each: bare, under each remedy
/// that is a setting, and on each allocator that is installed. So it must be safe to repeat. Every
/// run gets the same standard input, and its output is discarded.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptally try -- ./job input.csv                   the remedies and the installed allocators
  ptally try --with MALLOC_ARENA_MAX=2 -- ./job   a setting of your own as well
  ptally try --duration 30s -- ./server           a command that never ends")]
pub struct Args {
    /// Also try this variable; each --with is a variant of its own
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_setting)]
    with: Vec<(String, String)>,
    /// How often to run each variant
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(2..=100))]
    runs: u8,
    /// End each run after this long, by SIGTERM; it follows a daemon too
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    duration: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let setting = text.split_once('=').filter(|(name, _)| is_name(name));
    let (name, value) = setting.ok_or("write a variable and its value, like MALLOC_ARENA_MAX=2")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// The variant's name without secrets.
fn name_of(variant: &Variant) -> String {
    Masker::default().mask(&variant.name())
}

/// Tells of the progress. The runs go on where stderr is closed.
fn say(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let plan = Plan {
            program: program::find(&self.command[0])?,
            words: self.command.clone(),
            runs: self.runs.into(),
            duration: self.duration,
        };
        let (mut trial, runs) = (Trial::new(plan, self.with), self.runs);
        say(&format!(
            "ptally: the command will run at most {} times: once to find remedies, then {runs} times for each variant\n",
            trial.total_runs()
        ));
        if self.duration.is_none() && is_screen(&io::stderr()) {
            say("ptally: its output is discarded; Ctrl-C stops, and a server needs --duration\n");
        }
        if let Some(first) = trial.survey()? {
            let (total, variants) = (trial.total_runs(), trial.outcomes.len());
            let time = units::duration(first.elapsed * (total - 1) as u32);
            say(&format!(
                "ptally: {variants} variants, so it will run {total} times in all; the rest takes about {time}\n"
            ));
            let erase = is_screen(&io::stderr()).then_some("\r\x1b[K");
            let measured = trial.measure(|number, variant| {
                if let Some(erase) = erase {
                    say(&format!(
                        "{erase}run {number} of {total}: {:.50}",
                        printable(&name_of(variant))
                    ));
                }
            });
            say(erase.unwrap_or_default());
            measured?;
        }
        let out = &mut io::stdout().lock();
        match self.json {
            true => result::write_json(out, &trial, &self.command)?,
            false => result::write_text(out, &trial, &self.command)?,
        }
        Ok(interruption().map_or(ExitCode::SUCCESS, |signal| {
            program::end_like(ExitStatus::from_raw(signal))
        }))
    }
}
