//! The commands that look at a process from outside.

mod explain;
mod ledger_text;
mod tree;

pub use ledger_text::{Detail, write_ledger};

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    Explain(explain::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Explain(args) => args.run()?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
