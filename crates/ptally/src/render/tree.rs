//! The ledger as a text tree that pastes into a bug report.

use ptally_base::printable;
use ptally_base::units::size;
use ptally_formats::about_memory;
use ptally_ledger::{Entry, Folding, Tree, path};
use ptally_process::How;
use std::io::{self, Write};

/// A row says how much of it is private if it shares this much, and a tenth of the total.
const LEAST_SHARED: u64 = 4 << 20;

/// What the bytes of `entries` add up to.
pub fn root_name(entries: &[Entry]) -> &'static str {
    match about_memory::is_explicit_tree(entries) {
        true => "allocated bytes",
        false => "RSS",
    }
}

/// What follows the name of a row that is not counted.
pub fn mark(row: &Tree) -> &'static str {
    match row.how_shown() {
        How::Counted => "",
        How::Estimated => " (estimated)",
        How::Guessed => " (guessed)",
    }
}

/// Writes `entries` under a root called `title`, in at most `rows` rows. With `usize::MAX`, no row
/// is folded.
pub fn write(out: &mut dyn Write, title: &str, entries: &[Entry], rows: usize) -> io::Result<()> {
    let tree = Tree {
        name: title.to_owned(),
        ..Tree::of(entries)
    };
    let tree = match rows {
        usize::MAX => tree.fold(Folding::NONE),
        _ => tree.fold_within(rows),
    };
    let is_estimate = entries.len() > 1 && entries.iter().all(|entry| entry.how != How::Counted);
    write_rows(out, &tree, is_estimate)
}

/// Writes the rows that a folded tree shows. If all are estimated, only its root says so.
pub fn write_rows(out: &mut dyn Write, tree: &Tree, is_estimate: bool) -> io::Result<()> {
    for (branches, row) in tree.lines() {
        let ([_, resident], [_, swapped]) = (row.resident, row.swapped);
        let percent = resident as f64 * 100.0 / tree.resident[1].max(1) as f64;
        let mark = match row.how_shown() {
            _ if is_estimate && branches.is_empty() => " (its rows are estimated)",
            How::Estimated if is_estimate => "",
            _ => mark(row),
        };
        let name = printable(&row.name);
        write!(
            out,
            "{:>10} {percent:5.1}%  {branches}{name}{mark}",
            size(resident)
        )?;
        // What every program shares of its libraries' code is no news.
        let is_shown = !row.is_gathered && !path::is_under(&row.path, "files");
        let is_much = |private: &u64| {
            resident.saturating_sub(*private) > (tree.resident[1] / 10).max(LEAST_SHARED)
        };
        if let Some(private) = row.private[1].filter(|private| is_shown && is_much(private)) {
            write!(out, " [{} private]", size(private))?;
        }
        match swapped {
            0 => writeln!(out)?,
            _ => writeln!(out, " [+{} in swap]", size(swapped))?,
        }
    }
    Ok(())
}
