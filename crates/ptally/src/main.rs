//! The `ptally` command line. The only crate that prints.
//!
//! Each command has a module of its name, and imports no other. They share `failure`, `flags`,
//! `output`, `page`, `program`, `progress` and `render`.

mod check;
mod diff;
mod doctor;
mod explain;
mod export;
mod failure;
mod flags;
#[cfg(test)]
mod golden;
mod holders;
mod manual;
mod map;
mod output;
mod page;
#[cfg(any(target_os = "linux", target_os = "macos"))]
mod program;
mod progress;
#[cfg(any(target_os = "linux", target_os = "macos"))]
#[cfg_attr(target_os = "macos", path = "record/macos.rs")]
mod record;
mod render;
mod report;
mod sql;
mod tools;
#[cfg(target_os = "linux")]
mod trace;
#[cfg(target_os = "linux")]
mod trial;
mod watch;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use ptally_os::limits;
use std::io::{self, Write};
use std::process::ExitCode;

const READING_MEMORY: &str = "reading the memory";
const READING_FILE: &str = "reading the recording";

#[global_allocator]
static ALLOCATOR: ptally_os::Allocator = ptally_os::Allocator;

/// Tells where a process's memory, CPU time and system calls go.
#[derive(Parser)]
#[command(name = "ptally", version, arg_required_else_help = true)]
#[command(after_help = "\
Examples:
  ptally explain 4182             where a running process's memory is
  ptally record -- ./server       the same over time, and the code to blame
  ptally report server.ptally     what that recording shows")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Only the command that is run gets its flags built.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    Record(record::Args),
    Explain(explain::Args),
    Map(map::Args),
    Holders(holders::Args),
    Watch(watch::Args),
    Report(report::Args),
    Sql(sql::Args),
    Export(export::Args),
    Diff(diff::Args),
    Check(check::Args),
    #[cfg(target_os = "linux")]
    Try(trial::Args),
    #[cfg(target_os = "linux")]
    Trace(trace::Args),
    #[command(flatten)]
    Tools(tools::Command),
    Doctor(doctor::Args),
    #[command(flatten)]
    Manual(manual::Command),
}

/// Whether we pass on a command's exit status, which our own failures must not be taken for.
fn wraps_command() -> bool {
    let name = std::env::args_os().nth(1);
    name.is_some_and(|name| name == "record" || name == "trace")
}

/// The command line with what each command is for, which otherwise comes only with its flags.
fn described_cli() -> clap::Command {
    let mut built = Cli::command();
    built.build();
    Cli::command().mut_subcommands(|command| {
        let whole = built.find_subcommand(command.get_name());
        match whole.and_then(clap::Command::get_about) {
            Some(about) => command.about(about.clone()),
            None => command,
        }
    })
}

/// Reads the command line, or exits with help or a usage error.
fn parse() -> Cli {
    let (mut cli, first) = (Cli::command(), std::env::args_os().nth(1));
    if first.is_none_or(|name| cli.find_subcommand(name).is_none()) {
        cli = described_cli();
    }
    let matches = cli.try_get_matches_from_mut(std::env::args_os());
    let parsed = matches.and_then(|mut matches| Cli::from_arg_matches_mut(&mut matches));
    parsed.unwrap_or_else(|error| {
        if wraps_command() && error.use_stderr() {
            let _ = error.print();
            std::process::exit(failure::OWN_FAILURE.into());
        }
        error.exit()
    })
}

/// Runs a command that writes its result to stdout, and shows what it is `doing` until then.
fn print(
    doing: &'static str,
    run: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    let mut out = progress::stdout(doing);
    run(&mut out)?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    limits::exit_when_out_of_memory(if wraps_command() {
        failure::OWN_FAILURE
    } else {
        1
    });
    limits::survive_file_size_limit();
    let outcome = tools::run_if_named().unwrap_or_else(|| match parse().command {
        #[cfg(any(target_os = "linux", target_os = "macos"))]
        Command::Record(args) => Ok(args.run()),
        Command::Explain(args) => print(READING_MEMORY, |out| args.run(out)),
        Command::Map(args) => print(READING_MEMORY, |out| args.run(out)),
        Command::Holders(args) => print(READING_MEMORY, |out| args.run(out)),
        Command::Watch(args) => args.run(),
        Command::Report(args) => print(READING_FILE, |out| args.run(out)),
        Command::Sql(args) => print(READING_FILE, |out| args.run(out)),
        Command::Export(args) => print(READING_FILE, |out| args.run(out)),
        Command::Diff(args) => print("comparing", |out| args.run(out)),
        Command::Check(args) => Ok(args.run(&mut io::stdout())),
        #[cfg(target_os = "linux")]
        Command::Trace(args) => Ok(args.run()),
        #[cfg(target_os = "linux")]
        Command::Try(args) => args.run(),
        Command::Doctor(args) => args.run(),
        Command::Tools(command) => command.run(),
        Command::Manual(command) => command.run(described_cli()),
    });
    outcome.unwrap_or_else(|error| failure::report(&error, 1))
}
