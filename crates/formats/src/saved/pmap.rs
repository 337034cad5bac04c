//! `pmap`: procps's plain, `-d`, `-x`, `-X` and `-XX`, and those of BusyBox and Toybox. Its columns
//! vary, so its heading is read.

use super::Listing;
use super::table::{self, Cells, SOME_INODE};
use ptally_process::{Address, Pid, Region};

/// The columns of the forms that may come without a heading.
const PLAIN: &[&str] = &["Address", "Kbytes", "Mode"];
const DEVICE: &[&str] = &["Address", "Kbytes", "Mode", "Offset", "Device"];
const EXTENDED: &[&str] = &["Address", "Kbytes", "RSS", "Dirty", "Mode"];
const OLD_EXTENDED: &[&str] = &["Address", "Kbytes", "RSS", "Anon", "Locked", "Mode"];
const BUSYBOX: &[&str] = &["Address", "Kbytes", "PSS", "Dirty", "Swap", "Mode"];
/// How the rows of `-X` and `-XX` start. The rest depends on the kernel.
const WIDE: &[&str] = &["Address", "Perm", "Offset", "Device", "Inode", "Size"];
const SHORTEST_ADDRESS: usize = 4;

pub(super) fn read(lines: &[&str]) -> Listing {
    let has_address = |line: &&str| Cells(line).next().and_then(table::hex).is_some();
    if !lines.iter().any(has_address) {
        return Listing::default();
    }
    let columns = columns(lines);
    let column = |wanted| {
        columns
            .iter()
            .position(|name| name.eq_ignore_ascii_case(wanted))
    };
    let resident = column("rss").or(column("pss"));
    let mut listing = Listing {
        format: "pmap",
        has_resident: resident.is_some(),
        is_proportional: column("rss").is_none(),
        ..Listing::default()
    };
    // The totals start under the size.
    let size = column("size").or(column("kbytes"));
    let total_at = resident.and_then(|resident| resident.checked_sub(size?));
    for (index, line) in lines.iter().enumerate() {
        let starts_map = |next: &&str| is_heading(next) || row(next, &columns).is_some();
        if let Some((mut region, name)) = row(line, &columns) {
            if listing.is_proportional {
                region.resident = region.proportional;
            }
            region.name = full_name(listing.name_in(name));
            complete(&mut region, &columns);
            listing.add(region);
        } else if let Some((pid, command)) = title(line)
            // BusyBox leaves one space after the pid, as prose would.
            && (command.starts_with(' ') || lines.get(index + 1).is_some_and(starts_map))
        {
            let program = Cells(command).next().unwrap_or_default();
            listing.name = program.rsplit('/').next().unwrap_or_default().to_owned();
            listing.pid = pid;
            listing.titles += 1;
        } else if let Some(totals) = totals(line) {
            let total = total_at.and_then(|at| Cells(totals).nth(at)?.parse::<u64>().ok());
            // The last number of a file that was cut short may lack digits.
            let is_whole = total_at.is_some_and(|at| Cells(totals).nth(at + 1).is_some());
            let total = total
                .filter(|_| is_whole)
                .and_then(|kib| kib.checked_mul(1024));
            listing.stated_total = listing.stated_total.or(total);
        } else if table::is_like_row(line, |cell| table::hex(cell).is_some())
            || (listing.follows_row() && is_start_of_row(line))
        {
            listing.damaged_rows += 1;
        } else if !is_heading(line) {
            listing.skip();
        }
    }
    listing
}

pub(super) fn is_wide_row(line: &str) -> bool {
    row(line, WIDE).is_some()
}

fn is_heading(line: &str) -> bool {
    line.starts_with("Address ") && line.contains(" Mapp")
}

fn columns<'a>(lines: &[&'a str]) -> Vec<&'a str> {
    if let Some(heading) = lines.iter().find(|line| is_heading(line)) {
        let names = Cells(heading).take_while(|name| !name.starts_with("Mapp"));
        return names.collect();
    }
    let fits = |columns: &&[&str]| lines.iter().any(|line| row(line, columns).is_some());
    // The old form has as many columns as BusyBox's, but writes a dash for none.
    let is_old = |line: &&str| row(line, BUSYBOX).is_some() && line.contains(" - ");
    match [EXTENDED, BUSYBOX, DEVICE].into_iter().find(fits) {
        Some(BUSYBOX) if lines.iter().any(is_old) => OLD_EXTENDED.into(),
        found => found.unwrap_or(PLAIN).into(),
    }
}

fn title(line: &str) -> Option<(Pid, &str)> {
    let (pid, command) = line.split_once(": ")?;
    Some((pid.parse().ok()?, command))
}

/// The numbers in a line of totals.
fn totals(line: &str) -> Option<&str> {
    let labelled = line.strip_prefix("total ");
    let numbers = labelled.map(|rest| rest.trim_start_matches(|c: char| !c.is_ascii_digit()));
    numbers.or(line.strip_suffix(" KB"))
}

/// Whether `line` is an address followed by nothing but numbers.
fn is_start_of_row(line: &str) -> bool {
    let mut cells = Cells(line);
    let is_address = |cell: &str| cell.len() >= 2 * SHORTEST_ADDRESS && table::hex(cell).is_some();
    cells.next().is_some_and(is_address)
        && (cells.next()).is_none_or(|cell| cell.starts_with(|c: char| c.is_ascii_digit()))
}

/// A row's figures, and the text after them.
fn row<'a>(line: &'a str, columns: &[&str]) -> Option<(Region, &'a str)> {
    let mut cells = Cells(line);
    let mut region = Region::default();
    let mut size = 0;
    for &column in columns {
        if column == "VmFlags" {
            let is_flag =
                |cell: &str| cell.len() == 2 && cell.bytes().all(|b| b.is_ascii_lowercase());
            while cells.next_if(is_flag).is_some() {}
            continue;
        }
        let cell = cells.next()?;
        match column {
            "Address" => {
                region.start = Address(table::hex(cell).filter(|_| cell.len() >= SHORTEST_ADDRESS)?)
            }
            "Perm" | "Mode" => {
                table::set_mode(&mut region, Some(cell).filter(|c| table::is_mode(c))?)
            }
            "Offset" => region.offset = table::hex(cell)?,
            "Device" => cell.contains(':').then_some(())?,
            "Inode" => region.inode = cell.parse().ok()?,
            "Size" | "Kbytes" => size = table::kib(cell.strip_suffix('K').unwrap_or(cell))?,
            _ => add_size(&mut region, column, table::kib(cell)?),
        }
    }
    region.end = region.start.checked_add(size).filter(|_| size > 0)?;
    Some((region, cells.rest()))
}

/// The name as the kernel has it, as far as that can be told.
fn full_name(name: &str) -> String {
    let bracketed = name
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    match (bracketed.map(str::trim), name) {
        (Some("anon"), _) => String::new(),
        (Some(inner), _) if inner.starts_with("shmid=") => "/SYSV".to_owned(),
        (Some(inner), _) => format!("[{inner}]"),
        // Only the last component of a path is printed, and these need their slash.
        (_, "zero (deleted)") => "/dev/zero".to_owned(),
        _ if ["memfd:", "SYSV", "[aio]"]
            .iter()
            .any(|start| name.starts_with(start)) =>
        {
            format!("/{name}")
        }
        _ => name.to_owned(),
    }
}

/// Works out what `columns` lack.
fn complete(region: &mut Region, columns: &[&str]) {
    if !columns.contains(&"Inode") && !region.name.is_empty() && !region.name.starts_with('[') {
        region.inode = SOME_INODE;
    }
    if !columns.contains(&"Anonymous") {
        table::infer_anonymous(region);
    } else if region.dirty == 0 {
        region.dirty = region.anonymous;
    }
}

fn add_size(region: &mut Region, column: &str, bytes: u64) {
    if column == "Private_Clean" || column == "Private_Dirty" {
        region.private = Some(region.private.unwrap_or(0).saturating_add(bytes));
    }
    let sum = match column {
        "Rss" | "RSS" => &mut region.resident,
        "Pss" | "PSS" => &mut region.proportional,
        "Dirty" | "Anon" | "Shared_Dirty" | "Private_Dirty" => &mut region.dirty,
        "Anonymous" => &mut region.anonymous,
        "Swap" => &mut region.swapped,
        "AnonHugePages" | "ShmemPmdMapped" | "FilePmdMapped" => &mut region.huge,
        "Shared_Hugetlb" | "Private_Hugetlb" => &mut region.hugetlb,
        "LazyFree" => &mut region.lazy_free,
        _ => return,
    };
    *sum = sum.saturating_add(bytes);
}
