//! `ptally holders`: what keeps each live block alive.

use crate::{output, progress, render};
use ptally_analysis::holders::{self, Reading, Stage};
use ptally_analysis::{Expected, ledgers, open_under};
use ptally_base::units::{count, size};
use ptally_base::{Mirror, printable};
use ptally_formats::{json, json_line};
use ptally_ledger::holders::{Holders, UNREACHABLE};
use ptally_ledger::{Explanation, Folding, path};
use serde::Serialize;
use std::io::{self, Write};
use std::path::PathBuf;

const TREE_ROWS: usize = 22;
const MOST_SHARERS: usize = 3;

/// Show what keeps the live heap alive, and what nothing points to
///
/// It follows the pointers from globals and threads, in a process that needs no preparation. The
/// scan is conservative: a stale word can hide a leak, and a disguised pointer can fake one.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptally holders 4182                   a running process, which is not stopped
  ptally holders 4182 --pause           a leak check of a busy one
  ptally holders core.4182.zst          a core, compressed or not
  ptally holders 4182 -o before.ptally  save them, for `ptally diff before.ptally 4182` later")]
pub struct Args {
    /// A pid, a process name, a core, or holders that were saved
    target: String,
    /// Of several processes, the one to read [default: the largest]
    #[arg(long, value_name = "PID|NAME")]
    process: Option<String>,
    /// Stop the process with ptrace while its memory is copied
    #[arg(long)]
    pause: bool,
    /// Show every row
    #[arg(long)]
    all: bool,
    /// For a core: a folder with its binaries, such as a container's image
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also save the result as a recording, with the process's ledger
    #[arg(short, long, value_name = "F.ptally")]
    output: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "output")]
    force: bool,
}

#[derive(Serialize)]
struct Json<'a> {
    version: u32,
    pid: u32,
    name: &'a str,
    live: u64,
    #[serde(flatten)]
    holders: json::Holders,
}

fn show_stage(stage: Stage) {
    progress::now_doing(match stage {
        Stage::Walking => "finding the live blocks".to_owned(),
        Stage::Scanning { done, blocks } => format!(
            "scanning {} blocks, {}%",
            count(blocks),
            done * 100 / blocks
        ),
        Stage::Following => "following the pointers".to_owned(),
        Stage::Naming => "naming the holders".to_owned(),
    });
}

impl Args {
    pub fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        let source = open_under(
            &self.target,
            self.process.as_deref(),
            Expected::Anything,
            self.root.as_deref(),
        )?;
        if let Some(path) = &self.output {
            anyhow::ensure!(
                source.recording().is_none(),
                "{} is a recording already",
                source.name
            );
            // A name that is taken is refused before the process is disturbed.
            ptally_store::Reservation::for_recording(path, self.force)?.undo();
        }
        let reading = Reading {
            pauses: self.pause,
            wants_ledger: self.output.is_some(),
            progress: &show_stage,
        };
        ptally_os::use_huge_pages();
        let ledger = holders::of(&source, &reading)?;
        if let Some(path) = &self.output {
            output::write_recording(
                path,
                self.force,
                &ledgers::as_recording(vec![ledger.clone()]),
            )?;
        }
        let holders = &ledger.holders.clone().unwrap_or_default();
        if !self.json {
            return Ok(write(out, &ledger, holders, self.all)?);
        }
        let json = Json {
            version: json::VERSION,
            pid: ledger.pid.0,
            name: &ledger.name,
            live: holders.retained_under(""),
            holders: Mirror::of(holders),
        };
        Ok(json_line::write(out, &json)?)
    }
}

fn write(
    out: &mut dyn Write,
    ledger: &Explanation,
    holders: &Holders,
    all: bool,
) -> io::Result<()> {
    let live = holders.retained_under("");
    let blocks = holders
        .entries
        .iter()
        .map(|entry| entry.blocks)
        .fold(0, u64::saturating_add);
    let (name, pid) = (printable(&ledger.name), ledger.pid);
    writeln!(
        out,
        "{name} (pid {pid}) has {} live in {} blocks.",
        size(live),
        count(blocks)
    )?;
    if let Some(largest) = holders::largest(holders) {
        let (roots, bytes) = (printable(&largest.roots), size(largest.retained));
        let by = if [UNREACHABLE, path::UNEXPLAINED].contains(&&*roots) {
            ""
        } else {
            "held by "
        };
        let colon = if largest.trail.is_empty() { "" } else { ": " };
        writeln!(
            out,
            "{bytes} is {by}{roots}{colon}{}\n",
            printable(&largest.trail)
        )?;
        let mut tree = holders::shown_tree(holders, |tree| match all {
            true => tree.fold(Folding::NONE),
            false => tree.fold_within(TREE_ROWS),
        });
        "live heap".clone_into(&mut tree.name);
        render::tree::write_rows(out, &tree, false)?;
    }
    writeln!(out)?;
    let is_shown = |bytes: u64| all || bytes > live / 100;
    let sharers = holders
        .sharers
        .iter()
        .filter(|sharers| is_shown(sharers.retained));
    for sharers in sharers.take(if all { usize::MAX } else { MOST_SHARERS }) {
        writeln!(out, "{}", printable(&holders::sharing_sentence(sharers)))?;
    }
    match holders.retained_under(UNREACHABLE) {
        0 if holders.retained_under(path::UNEXPLAINED) > 0 => {}
        0 => writeln!(out, "Nothing is unreachable.")?,
        bytes => writeln!(out, "{} is unreachable: nothing points to it.", size(bytes))?,
    }
    writeln!(out, "{}", holders::CAVEAT)?;
    (holders.notes.iter()).try_for_each(|note| writeln!(out, "note: {}", printable(note)))
}
