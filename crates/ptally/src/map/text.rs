//! A map as text.

use ptally_base::printable;
use ptally_base::units::size;
use ptally_ledger::fold::{self, Row, Totals};
use ptally_ledger::{Explanation, Incomplete};
use ptally_process::{Address, Pid, Share};
use std::io::{self, Write};

fn share_code(share: Share) -> &'static str {
    match share {
        Share::Private => "prv",
        Share::Shared => "shm",
        Share::CopyOnWrite => "cow",
        Share::Aliased => "ali",
        Share::Empty => "nul",
    }
}

fn write_size_headings(out: &mut dyn Write) -> io::Result<()> {
    for heading in [
        "RESERVED",
        "COMMITTED",
        "RESIDENT",
        "DIRTY",
        "SWAPPED",
        "HUGE",
    ] {
        write!(out, " {heading:>10}")?;
    }
    writeln!(out, " PIECES  LABEL")
}

fn write_sizes(
    out: &mut dyn Write,
    map: &Explanation,
    totals: Totals,
    label: &str,
) -> io::Result<()> {
    let Totals {
        reserved,
        committed,
        resident,
        dirty,
        swapped,
        huge,
        pieces,
    } = totals;
    let is_known = map.incomplete != Some(Incomplete::NoResidentSizes);
    let in_use = [resident, dirty, swapped, huge].map(|bytes| is_known.then_some(bytes));
    for bytes in [Some(reserved), Some(committed)].into_iter().chain(in_use) {
        match bytes {
            None => out.write_all(b"          ?")?,
            Some(0) => out.write_all(b"          -")?,
            Some(bytes) => {
                // A width in a format writes its spaces one by one.
                let text = size(bytes);
                out.write_all(&b"           "[text.len().min(10)..])?;
                out.write_all(text.as_bytes())?;
            }
        }
    }
    writeln!(out, " {pieces:>6}  {}", printable(label))
}

pub fn write_rows(
    out: &mut dyn Write,
    map: &Explanation,
    rows: &[Row],
    with_groups: bool,
) -> io::Result<()> {
    if map.pid != Pid::default() {
        writeln!(out, "{} (pid {})", printable(&map.name), map.pid)?;
    }
    write!(
        out,
        "{:<25} {:<7} {:<5} {:>8}",
        "RANGE", "NOW/MAX", "SHARE", "OFFSET"
    )?;
    write_size_headings(out)?;
    for group in rows.chunk_by(|row, next| with_groups && row.is_continued_by(next)) {
        if let [first, .., last] = group {
            write!(
                out,
                "{:012x}-{:012x} {:<22}",
                first.region.start, last.region.end, "group"
            )?;
            write_sizes(out, map, fold::totals(group), &first.label)?;
        }
        for (index, row) in group.iter().enumerate() {
            let region = &row.region;
            write!(
                out,
                "{:012x}-{:012x} {}/",
                region.start, region.end, region.protection
            )?;
            match region.max_protection {
                Some(most) => write!(out, "{most}")?,
                None => write!(out, "?  ")?,
            }
            write!(
                out,
                " {:<5} {:>8x}",
                share_code(region.share),
                region.offset
            )?;
            let label = match group.len() {
                1 => &row.label,
                length if index + 1 == length => "└─",
                _ => "├─",
            };
            write_sizes(out, map, row.totals(), label)?;
        }
    }
    Ok(())
}

pub fn write_totals(out: &mut dyn Write, map: &Explanation, rows: &[Row]) -> io::Result<()> {
    writeln!(out, "\nTotals by label")?;
    write_size_headings(out)?;
    for (label, totals) in fold::totals_by_label(rows) {
        write_sizes(out, map, totals, label)?;
    }
    let label = match map.incomplete {
        None | Some(Incomplete::NoResidentSizes) => "total".to_owned(),
        Some(why) => format!("total, at least: {why}"),
    };
    write_sizes(
        out,
        map,
        Totals {
            pieces: map.regions.len() as u64,
            ..fold::totals(rows)
        },
        &label,
    )
}

pub fn write_position(out: &mut dyn Write, row: &Row, address: Address) -> io::Result<()> {
    let into = address - row.region.start;
    write!(out, "\n{address:#x} is {into:#x} bytes into this region")?;
    if row.region.is_file() {
        let offset = row.region.offset.wrapping_add(into);
        write!(
            out,
            ", at offset {offset:#x} of {}",
            printable(&row.region.name)
        )?;
    }
    writeln!(out)
}
