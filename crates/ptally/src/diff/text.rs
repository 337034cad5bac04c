//! A [`Difference`] as text.

use crate::render::{tree, write_finding};
use ptally_analysis::diff::{CensusChange, Difference, GroupSize, MatchedStacks, ProfileChange};
use ptally_base::printable;
use ptally_base::units::{Unit, change, count, size};
use ptally_ledger::{Folding, Tree};
use ptally_store::{Amount, Metric};
use std::io::{self, Write};

/// Rows with less than this many hundredths of all the movement are folded together.
const FOLD_BELOW_PERCENT: u64 = 2;
/// A change of fewer standard errors may be the sampling's alone.
const SIGNIFICANT_ERRORS: u64 = 2;

/// How much to show.
pub struct Extent {
    pub all: bool,
    pub top: usize,
    pub frames: usize,
}

pub fn write(out: &mut dyn Write, difference: &Difference, extent: &Extent) -> io::Result<()> {
    for warning in &difference.warnings {
        writeln!(out, "warning: {}", printable(warning))?;
    }
    writeln!(out, "before  {}", printable(&difference.sides[0].title))?;
    writeln!(out, "after   {}", printable(&difference.sides[1].title))?;
    if !difference.findings.is_empty() {
        writeln!(out, "\nFindings")?;
    }
    for finding in &difference.findings {
        write_finding(out, finding, &[], 11)?;
    }
    if let Some(changes) = &difference.holders {
        super::holders::write(
            out,
            changes,
            if extent.all { usize::MAX } else { extent.top },
        )?;
    }
    if let (Some(rows), Some([_, after])) = (&difference.rows, difference.ledgers()) {
        write_tree(out, tree::root_name(&after.entries), rows, extent.all)?;
    }
    if let Some(owners) = difference
        .owners
        .as_ref()
        .filter(|root| !root.children.is_empty())
    {
        write_tree(out, "owners", owners, extent.all)?;
    }
    for census in &difference.censuses {
        write_census(out, census, extent)?;
    }
    if let Some(stacks) = &difference.stacks {
        for profile in &difference.profiles {
            write_profile(out, difference, stacks, profile, extent)?;
        }
    }
    if !difference.notes.is_empty() {
        writeln!(out)?;
    }
    (difference.notes.iter()).try_for_each(|note| writeln!(out, "note: {}", printable(note)))
}

/// Writes the rows in which enough bytes moved or, with `all`, any.
fn write_tree(out: &mut dyn Write, title: &str, rows: &Tree, all: bool) -> io::Result<()> {
    let least = if all {
        0
    } else {
        rows.weight / 100 * FOLD_BELOW_PERCENT
    };
    let folding = Folding {
        least: least.max(1),
        keeps_fixed_rows: false,
        ..Folding::NONE
    };
    let root = rows.clone().fold(folding);
    let signed = |[before, after]: [u64; 2]| Unit::Bytes.format_signed(change(before, after));
    writeln!(out, "\n{:>11} {:>10} {:>10}", "CHANGE", "BEFORE", "AFTER")?;
    for (branches, row) in root.lines() {
        let (changed, [before, after]) = (signed(row.resident), row.resident.map(size));
        write!(out, "{changed:>11} {before:>10} {after:>10}  {branches}")?;
        match row.is_gathered {
            // They changed little, but need not be small.
            true => write!(out, "({} others)", row.children.len())?,
            false if branches.is_empty() => write!(out, "{title}")?,
            false => write!(out, "{}{}", printable(&row.name), tree::mark(row))?,
        }
        // Pages that a forked process copies become private, and leave its RSS as it was.
        let differs = |&[before, after]: &[u64; 2]| {
            let in_rss = change(row.resident[0], row.resident[1]);
            change(before, after).abs_diff(in_rss) >= folding.least
        };
        if let Some(private) = row.known_private().filter(differs) {
            write!(out, " [{} private]", signed(private))?;
        }
        match row.swapped[0] == row.swapped[1] {
            true => writeln!(out)?,
            false => writeln!(out, " [{} in swap]", signed(row.swapped))?,
        }
    }
    Ok(())
}

fn write_census(out: &mut dyn Write, census: &CensusChange, extent: &Extent) -> io::Result<()> {
    let changes = census.rows.iter().map(|row| row.change().unsigned_abs());
    let least = changes.fold(0, u64::saturating_add) / 100 * FOLD_BELOW_PERCENT;
    let large = (census.rows).partition_point(|row| row.change().unsigned_abs() >= least);
    let (shown, rest) = census.rows.split_at(match extent.all {
        true => census.rows.len(),
        false => large.max(1).min(extent.top).min(census.rows.len()),
    });
    if !census.rows.is_empty() {
        writeln!(out, "\n{:35}{}:", "", printable(&census.title))?;
    }
    for row in shown {
        let changed = Unit::Bytes.format_signed(row.change());
        let [before, after] = row.sizes.map(|known| match known {
            GroupSize::Counted { bytes, .. } => size(bytes),
            GroupSize::AtMost(bytes) => format!("≤{}", size(bytes)),
        });
        let name = printable(&row.name);
        write!(out, "{changed:>11} {before:>10} {after:>10}    {name}")?;
        match row.change_in_count() {
            Some(0) | None => writeln!(out)?,
            Some(more @ 1..) => writeln!(out, "  ({} more)", count(more.unsigned_abs()))?,
            Some(fewer) => writeln!(out, "  ({} fewer)", count(fewer.unsigned_abs()))?,
        }
    }
    if !rest.is_empty() {
        let changed = rest.iter().map(|row| row.change());
        let changed = Unit::Bytes.format_signed(changed.fold(0, i64::saturating_add));
        writeln!(out, "{changed:>11} {:25}({} others)", "", rest.len())?;
    }
    Ok(())
}

/// What a metric's figure is, as a heading.
fn title(metric: Metric) -> &'static str {
    match metric {
        Metric::Live => "Live",
        Metric::Allocated => "Allocated",
        Metric::Peak => "Live at the heap's peak",
        Metric::Resident => "Resident in live blocks",
        Metric::Pinned => "Free bytes kept resident",
        Metric::Mapped => "Mapped",
        Metric::Cpu => "CPU samples",
        Metric::Wait => "Time spent waiting",
        Metric::Running => "Time spent running",
        Metric::Syscalls => "System calls",
        Metric::SyscallTime => "Time in system calls",
        Metric::SyscallErrors => "Failed system calls",
        Metric::Faults => "Page faults",
    }
}

fn write_profile(
    out: &mut dyn Write,
    difference: &Difference,
    stacks: &MatchedStacks,
    profile: &ProfileChange,
    extent: &Extent,
) -> io::Result<()> {
    if profile.stacks.is_empty() {
        return Ok(());
    }
    let metric = profile.metric;
    let in_unit = |value| metric.unit().format(value);
    let write_figures = |out: &mut dyn Write, amounts: [Amount; 2], label: &str| {
        let [before, after] = amounts.map(|amount| amount.value.max(0).unsigned_abs());
        let changed = metric.unit().format_signed(change(before, after));
        write!(
            out,
            "{changed:>11} {:>10} {:>10}  {label}",
            in_unit(before),
            in_unit(after)
        )?;
        match difference.standard_error(metric, amounts) {
            0 => writeln!(out),
            error => writeln!(out, "  (± {})", in_unit(error)),
        }
    };
    writeln!(out)?;
    write_figures(
        out,
        profile.totals,
        &format!("{}, by stack:", title(metric)),
    )?;

    let stands_out = |[before, after]: [Amount; 2]| {
        let errors = difference.standard_error(metric, [before, after]);
        let noise = errors.saturating_mul(SIGNIFICANT_ERRORS) * u64::from(!extent.all);
        after.value.abs_diff(before.value) > noise
    };
    let room = if extent.all { usize::MAX } else { extent.top };
    let (mut others, mut rest) = (profile.stacks.len() as u64, profile.totals);
    let rows = stacks.as_read(profile, extent.frames.max(1), extent.all);
    for row in rows.iter().filter(|row| stands_out(row.amounts)).take(room) {
        others -= row.stacks;
        rest = [0, 1].map(|side| rest[side] - row.amounts[side]);
        write_figures(out, row.amounts, &format!("  {}", row.stack.head()))?;
        for caller in row.stack.lines.iter().skip(1) {
            writeln!(out, "{:37}← {caller}", "")?;
        }
    }
    match others {
        0 => Ok(()),
        1 => write_figures(out, rest, "  (1 other stack)"),
        _ => write_figures(out, rest, &format!("  ({} other stacks)", count(others))),
    }
}
