//! An [`Explanation`] as text: the tree, and what stands beside it.

use super::screen::Screen;
use super::{owners, tree};
use ptally_analysis::answer::notes_of;
use ptally_base::printable;
use ptally_base::units::{count, size};
use ptally_ledger::cgroup::Bridge;
use ptally_ledger::{Explanation, Incomplete, Reconciliation};
use ptally_process::{Census, CensusRow, Pid, Term};
use std::io::{self, Write};

const CENSUS_ROWS_SHOWN: usize = 8;

/// Writes the tree of one process in at most `rows` rows, under `heading` if there is one.
pub fn write_tree(
    out: &mut dyn Write,
    heading: &str,
    ledger: &Explanation,
    rows: usize,
) -> io::Result<()> {
    writeln!(
        out,
        "{}{heading}",
        if heading.is_empty() { "" } else { "\n" }
    )?;
    let measure = tree::root_name(&ledger.entries);
    let title = match (ledger.pid, ledger.name.as_str()) {
        (Pid(0), "") => measure.to_owned(),
        (Pid(0), name) => format!("{measure} of {name}"),
        (pid, name) => format!("{measure} of {name} (pid {pid})"),
    };
    let title = match ledger.incomplete {
        None => title,
        Some(why @ Incomplete::NoResidentSizes) => {
            return writeln!(out, "{:>10}  {}: {why}", "unknown", printable(&title));
        }
        Some(why) => format!("or more {title}: {why}"),
    };
    tree::write(out, &title, &ledger.entries, rows)
}

/// Adds the owner tree, if there is one.
pub fn add_owners(
    screen: &mut Screen,
    ledger: &Explanation,
    rank: u8,
    all: bool,
) -> anyhow::Result<()> {
    let mut trees = ledger.owners.iter();
    trees.try_for_each(|tree| {
        screen.add(rank, "the owners", |out| Ok(owners::write(out, tree, all)?))
    })
}

/// Adds all that stands beside the tree.
pub fn add_details(
    screen: &mut Screen,
    ledger: &Explanation,
    rank: u8,
    all: bool,
) -> anyhow::Result<()> {
    add_owners(screen, ledger, rank, all)?;
    if ledger.incomplete != Some(Incomplete::NoResidentSizes) {
        screen.add(rank, "the side figures", |out| {
            Ok(write_side_figures(out, ledger)?)
        })?;
    }
    if let Some(bridge) = &ledger.reconciliation {
        screen.add(rank + 1, "the way to RSS", |out| {
            Ok(write_reconciliation(out, bridge, ledger.rss)?)
        })?;
    }
    if let Some(bridge) = &ledger.cgroup {
        screen.add(rank, "the cgroup's charge", |out| {
            Ok(write_cgroup(out, bridge, ledger.rss)?)
        })?;
    }
    for census in &ledger.censuses {
        screen.add(rank + 1, "the censuses", |out| {
            Ok(write_census(out, census, all)?)
        })?;
    }
    screen.add(rank, "the unexplained ranges", |out| {
        Ok(write_unexplained(out, ledger)?)
    })
}

/// Writes what limits a ledger or a map.
pub fn write_notes(out: &mut dyn Write, ledger: &Explanation) -> io::Result<()> {
    let notes = notes_of(ledger);
    if !notes.is_empty() {
        writeln!(out)?;
    }
    (notes.iter()).try_for_each(|note| writeln!(out, "note: {}", printable(note)))
}

fn write_side_figures(out: &mut dyn Write, ledger: &Explanation) -> io::Result<()> {
    let mut lines = Vec::new();
    write_side_lines(&mut lines, ledger)?;
    if !lines.is_empty() {
        writeln!(out, "\nBeside the tree")?;
    }
    out.write_all(&lines)
}

fn write_side_lines(out: &mut dyn Write, ledger: &Explanation) -> io::Result<()> {
    let mut line = |bytes: u64, what: &str| match bytes {
        0 => Ok(()),
        _ => writeln!(out, "{:>10}  {}", size(bytes), printable(what)),
    };
    line(ledger.pss, "proportional set size (PSS)")?;
    line(ledger.peak_rss.unwrap_or(0), "peak RSS so far (VmHWM)")?;
    line(ledger.huge, "of RSS in transparent huge pages")?;
    line(ledger.hugetlb, "in hugetlb pages, outside RSS")?;
    line(
        ledger.page_tables.unwrap_or(0),
        "of page tables, outside RSS",
    )?;
    for held in &ledger.outside {
        line(held.bytes, &format!("in {}, outside RSS", held.name))?;
    }
    for heap in &ledger.heaps {
        let blocks = count(heap.live_blocks);
        line(
            heap.resident,
            &format!("resident in {}, with {blocks} live blocks", heap.allocator),
        )?;
        line(heap.not_resident, "  allocated but not resident")?;
        line(heap.predicted_release, "  would be returned by a purge")?;
    }
    // Most saved maps say nothing of swap, which is not the same as none.
    line(ledger.swapped, "in swap")?;
    if let Some(share) = ledger.hooks_saw {
        writeln!(
            out,
            "{:>9.1}%  of the live heap was seen by the hooks",
            // Only all of it is 100%.
            (share * 1000.0).floor() / 10.0
        )?;
    }
    Ok(())
}

/// Writes terms that lead from one total to the next.
fn write_terms(out: &mut dyn Write, terms: &[Term]) -> io::Result<()> {
    terms.iter().try_for_each(|term| {
        let sign = if term.bytes < 0 { '-' } else { '+' };
        write_step(out, sign, term.bytes.unsigned_abs(), &term.name)
    })
}

/// Writes one line of a sum, rounded and to the byte.
fn write_step(out: &mut dyn Write, sign: char, bytes: u64, what: &str) -> io::Result<()> {
    writeln!(
        out,
        "{sign} {:>10} {:>15}  {}",
        size(bytes),
        count(bytes),
        printable(what)
    )
}

fn write_reconciliation(out: &mut dyn Write, bridge: &Reconciliation, rss: u64) -> io::Result<()> {
    const LIVE: &str = "usable in live blocks";
    match bridge.requested {
        Some(requested) => {
            writeln!(out, "\nFrom requested bytes to RSS")?;
            let error = bridge
                .standard_error
                .map(|error| format!(" (estimated, ± {})", size(error)));
            write_step(
                out,
                ' ',
                requested,
                &format!("requested{}", error.unwrap_or_default()),
            )?;
            write_terms(out, &bridge.to_live)?;
            write_step(out, '=', bridge.live, LIVE)?;
        }
        None => {
            writeln!(out, "\nFrom live blocks to RSS")?;
            write_step(out, ' ', bridge.live, LIVE)?;
        }
    }
    write_terms(out, &bridge.to_rss)?;
    write_step(out, '=', rss, "RSS")?;
    if let Some(counter) = &bridge.counter {
        writeln!(out, "\nFrom live blocks to the allocator's counter")?;
        write_step(out, ' ', bridge.live, LIVE)?;
        write_terms(out, &counter.terms)?;
        let reached = counter
            .terms
            .iter()
            .fold(bridge.live, |sum, t| sum.wrapping_add_signed(t.bytes));
        let how = if counter.value.is_some() {
            ""
        } else {
            " (predicted)"
        };
        write_step(out, '=', reached, &format!("{}{how}", counter.name))?;
    }
    Ok(())
}

fn write_cgroup(out: &mut dyn Write, bridge: &Bridge, rss: u64) -> io::Result<()> {
    writeln!(
        out,
        "\nFrom RSS to the charge of {}",
        printable(&bridge.path)
    )?;
    write_step(out, ' ', rss, "RSS")?;
    write_terms(out, &bridge.terms)?;
    let limit = match (bridge.limit, &bridge.ancestor) {
        (Some(limit), _) => format!("a limit of {}", size(limit)),
        (None, Some(_)) => "no limit of its own".to_owned(),
        (None, None) => "no limit".to_owned(),
    };
    write_step(
        out,
        '=',
        bridge.charge,
        &format!("charged to the cgroup, with {limit}"),
    )?;
    let Some(above) = &bridge.ancestor else {
        return Ok(());
    };
    let (path, limit) = (&above.path, size(above.bytes));
    let what = match above.is_out_of_view {
        true => format!("or more count against a limit of {limit}, set above {path}"),
        false => format!("charged to the enclosing {path}, with a limit of {limit}"),
    };
    write_step(out, ' ', above.usage, &what)
}

fn write_census(out: &mut dyn Write, census: &Census, all: bool) -> io::Result<()> {
    writeln!(out, "\n{}", printable(&census.title))?;
    let least = census.rows.first().map_or(0, |row| row.bytes / 200);
    let large = census.rows.iter().take_while(|row| row.bytes >= least);
    let shown = if all {
        census.rows.len()
    } else {
        large.count().min(CENSUS_ROWS_SHOWN)
    };
    let (rows, rest) = census.rows.split_at(shown);
    let mut line = |bytes, n, name: &str| {
        writeln!(
            out,
            "{:>10} {:>12} × {}",
            size(bytes),
            count(n),
            printable(name)
        )
    };
    rows.iter()
        .try_for_each(|row| line(row.bytes, row.count, &row.name))?;
    let sum = |of: fn(&CensusRow) -> u64| rest.iter().map(of).fold(0, u64::saturating_add);
    match rest {
        [] => Ok(()),
        _ => line(sum(|row| row.bytes), sum(|row| row.count), "(others)"),
    }
}

fn write_unexplained(out: &mut dyn Write, ledger: &Explanation) -> io::Result<()> {
    let is_worth_a_look = ledger.unexplained() >= ledger.rss / 200;
    if !is_worth_a_look || ledger.unexplained_ranges.is_empty() {
        return Ok(());
    }
    writeln!(out, "\nLargest unexplained ranges")?;
    for range in &ledger.unexplained_ranges {
        writeln!(
            out,
            "{:>10}  {:x}-{:x}",
            size(range.resident),
            range.start,
            range.end
        )?;
    }
    writeln!(
        out,
        "{:>10}  `ptally record` names the code that maps them; so does prctl(PR_SET_VMA_ANON_NAME)",
        ""
    )
}
