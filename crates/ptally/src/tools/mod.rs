//! The commands that read object files.

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {}
    }
}

/// Runs a binary tool if the first argument, or the link we were started through, names one.
pub fn run_if_named() -> Option<anyhow::Result<ExitCode>> {
    None
}
