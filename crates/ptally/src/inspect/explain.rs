//! `ptally explain`: the ledger of a process.

use super::{Detail, write_ledger};
use ptally_ledger::Recorded;

/// Account for every resident byte of a process
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ptally explain 4182")]
pub struct Args {
    /// The process
    pid: u32,
    /// Show every row, however small
    #[arg(long, conflicts_with = "brief")]
    all: bool,
    /// Show only the tree and the findings
    #[arg(long)]
    brief: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        let ledger = ptally_ledger::explain(&ptally_os::open(self.pid)?, &Recorded::default());
        let out = &mut std::io::stdout().lock();
        let detail = match (self.all, self.brief) {
            (true, _) => Detail::Unfolded,
            (_, true) => Detail::Brief,
            _ => Detail::Full,
        };
        match self.json {
            true => serde_json::to_writer(out, &ledger)?,
            false => write_ledger(out, &ledger, detail)?,
        }
        Ok(())
    }
}
