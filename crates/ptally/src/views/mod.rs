//! The commands that read a recording.

mod export;
mod folded;
mod report;
mod sql;
pub mod summary;
mod top_stacks;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    Report(report::Args),
    Sql(sql::Args),
    Export(export::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        match self {
            Self::Report(args) => args.run(&mut out)?,
            Self::Sql(args) => args.run(&mut out)?,
            Self::Export(args) => args.run(&mut out)?,
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}
