//! `ptally map`: the address space, each region with its owner.

mod text;

use crate::flags::{parse_at, refuse_moment};
use crate::render::{self, ledger::write_notes};
use anyhow::{bail, ensure};
use ptally_analysis::ledgers::{self, Wanted};
use ptally_analysis::live::Depth;
use ptally_analysis::owners::Rules;
use ptally_analysis::{Content, Expected, open_under};
use ptally_base::Diagnostic;
use ptally_formats::json_line;
use ptally_formats::map_json::MapJson;
use ptally_ledger::Explanation;
use ptally_ledger::fold::{self, Row};
use ptally_process::Address;
use ptally_store::At;
use std::io::Write;
use text::{write_position, write_rows, write_totals};

const EXAMPLES: &str = "Examples:
  ptally map 4182                            regions with their owners, and totals by owner
  ptally map java --no-fold                  the kernel's own rows
  ptally map 4182 --address 0x7f3a5c0012d0   whose address is this?";

/// List a process's address space, each region with its owner
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A pid, a process name, a recording, a core or a saved map
    target: String,
    /// Print the kernel's rows, neither folded nor split between owners
    #[arg(long)]
    no_fold: bool,
    /// Print only the region that holds this hexadecimal address
    #[arg(long, value_name = "A", value_parser = parse_address)]
    address: Option<Address>,
    /// In a recording: peak, end or a time since the start [default: end]
    #[arg(long, value_name = "WHEN", value_parser = parse_at)]
    at: Option<At>,
    /// Of several processes, the one to map [default: the largest]
    #[arg(long, value_name = "PID|NAME")]
    process: Option<String>,
    /// For a core: a folder with its binaries, such as a container's image
    #[arg(long, value_name = "DIR")]
    root: Option<std::path::PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn parse_address(text: &str) -> Result<Address, String> {
    let digits = text
        .strip_prefix("0x")
        .or(text.strip_prefix("0X"))
        .unwrap_or(text);
    u64::from_str_radix(digits, 16)
        .map(Address)
        .map_err(|_| format!("`{text}` is not an address; write it like 0x7f3a5c0012d0"))
}

impl Args {
    fn read(&self) -> anyhow::Result<Explanation> {
        let process = self.process.as_deref();
        let source = open_under(
            &self.target,
            process,
            Expected::Anything,
            self.root.as_deref(),
        )?;
        refuse_moment(&source, self.at)?;
        Ok(match source.content {
            Content::Running(selection) => {
                let mut map = selection.snapshot(process, Depth::Map)?;
                if let (count @ 2.., None) = (selection.pids.len(), process) {
                    map.notes.push(format!("this is the largest of {count} processes of that name; --process picks another"));
                }
                map
            }
            Content::Recording(_) => {
                let at = self.at.unwrap_or_default();
                let map = ledgers::at(&source, at, &Rules::load(None)?, Wanted::Walk)?;
                render::warn(&source.coverage, false);
                map
            }
            Content::Core(core) => ptally_ledger::map(core.target()),
            Content::Ledger(map) => {
                ensure!(
                    !map.regions.is_empty(),
                    Diagnostic::new(format!("{} has a ledger but no regions", source.name)).help(
                        "`ptally explain` shows it; `ptally explain PID -o F.ptally` saves both"
                    )
                );
                *map
            }
        })
    }

    pub fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        let map = self.read()?;
        let mut rows = match self.no_fold {
            true => fold::unfolded(&map.regions),
            false => fold::folded(&map.regions),
        };
        if let Some(address) = self.address {
            if map.is_totals_only {
                bail!(
                    Diagnostic::new("this saved map has no addresses")
                        .help("smaps, `showmap -a` and plain vmmap have them")
                );
            }
            rows = vec![row_at(rows, address)?];
        }
        if self.json {
            return Ok(json_line::write(out, &MapJson::new(&map, &rows))?);
        }
        if !map.is_totals_only {
            write_rows(out, &map, &rows, !self.no_fold)?;
        }
        match self.address {
            Some(address) => write_position(out, &rows[0], address)?,
            None => write_totals(out, &map, &rows)?,
        }
        Ok(write_notes(out, &map)?)
    }
}

fn row_at(mut rows: Vec<Row>, address: Address) -> anyhow::Result<Row> {
    let index = rows.partition_point(|row| row.region.end <= address);
    if rows
        .get(index)
        .is_some_and(|row| row.region.start <= address)
    {
        return Ok(rows.swap_remove(index));
    }
    let neighbours = rows[index.saturating_sub(1)..rows.len().min(index + 1)].iter();
    let names: Vec<_> = neighbours
        .map(|row| {
            format!(
                "{:x}-{:x} ({})",
                row.region.start, row.region.end, row.label
            )
        })
        .collect();
    bail!(
        "nothing is mapped at {address:#x}; the nearest regions are {}",
        names.join(" and ")
    )
}
