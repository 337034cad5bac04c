//! The `ptally` command line. The only crate that prints.

mod compare;
mod failure;
mod inspect;
mod output;
#[cfg(target_os = "linux")]
mod program;
mod progress;
#[cfg(target_os = "linux")]
mod record;
mod text;
mod tools;
#[cfg(target_os = "linux")]
mod trace;
mod units;
mod views;

use clap::{Parser, Subcommand};
use std::process::ExitCode;

/// Tells where a process's memory, CPU time and system calls go.
#[derive(Parser)]
#[command(name = "ptally", version, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(target_os = "linux")]
    Record(record::Args),
    #[command(flatten)]
    Inspect(inspect::Command),
    #[command(flatten)]
    Views(views::Command),
    #[command(flatten)]
    Compare(compare::Command),
    #[cfg(target_os = "linux")]
    Trace(trace::Args),
    #[command(flatten)]
    Tools(tools::Command),
}

fn main() -> ExitCode {
    let outcome = tools::run_if_named().unwrap_or_else(|| match Cli::parse().command {
        #[cfg(target_os = "linux")]
        Command::Record(args) => Ok(args.run()),
        Command::Inspect(command) => command.run(),
        Command::Views(command) => command.run(),
        Command::Compare(command) => command.run(),
        #[cfg(target_os = "linux")]
        Command::Trace(args) => Ok(args.run()),
        Command::Tools(command) => command.run(),
    });
    outcome.unwrap_or_else(|error| failure::report(&error, 1))
}
