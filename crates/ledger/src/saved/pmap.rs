//! procps's `pmap`: plain, `-x`, `-X` and `-XX`. Its columns vary, so its heading is read.

use super::Listing;
use super::table::{self, Cells, SOME_INODE};
use crate::Region;

/// The columns of the forms that may come without a heading.
const PLAIN: [&str; 3] = ["Address", "Kbytes", "Mode"];
const EXTENDED: [&str; 5] = ["Address", "Kbytes", "RSS", "Dirty", "Mode"];
const SHORTEST_ADDRESS: usize = 4;

pub(super) fn read(lines: &[&str]) -> Listing {
    let is_heading = |line: &&&str| line.starts_with("Address ") && line.contains(" Mapping");
    let columns: Vec<&str> = match lines.iter().find(is_heading) {
        Some(heading) => Cells(heading)
            .take_while(|&name| name != "Mapping")
            .collect(),
        None if lines.iter().any(|line| row(line, &EXTENDED).is_some()) => EXTENDED.into(),
        None => PLAIN.into(),
    };
    let resident = columns
        .iter()
        .position(|name| name.eq_ignore_ascii_case("rss"));
    let mut listing = Listing {
        format: "pmap",
        has_resident: resident.is_some(),
        ..Listing::default()
    };
    for line in lines {
        let first = Cells(line).next().unwrap_or_default();
        if let Some(region) = row(line, &columns) {
            listing.regions.push(region);
        } else if let Some(pid) = line.split_once(":  ").and_then(|(pid, _)| pid.parse().ok()) {
            let program = Cells(line).nth(1).unwrap_or_default();
            listing.name = program.rsplit('/').next().unwrap_or_default().to_owned();
            listing.pid = pid;
            listing.titles += 1;
        } else if let Some(totals) = line.strip_prefix("total kB") {
            listing.stated_total = Cells(totals)
                .nth(1)
                .and_then(table::kib)
                .filter(|_| listing.has_resident);
        } else if let Some(totals) = line.strip_suffix(" KB") {
            // The totals start under `Size`.
            let size = columns.iter().position(|&name| name == "Size");
            let index = resident
                .zip(size)
                .and_then(|(resident, size)| resident.checked_sub(size));
            listing.stated_total = index.and_then(|index| table::kib(Cells(totals).nth(index)?));
        } else if first.len() >= 2 * SHORTEST_ADDRESS && table::hex(first).is_some() {
            listing.damaged_rows += 1;
        }
    }
    listing
}

fn row(line: &str, columns: &[&str]) -> Option<Region> {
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
                region.start = table::hex(cell).filter(|_| cell.len() >= SHORTEST_ADDRESS)?
            }
            "Perm" | "Mode" => {
                table::set_mode(&mut region, Some(cell).filter(|c| table::is_mode(c))?)
            }
            "Offset" => region.offset = table::hex(cell)?,
            "Device" => {}
            "Inode" => region.inode = cell.parse().ok()?,
            "Size" | "Kbytes" => size = table::kib(cell.strip_suffix('K').unwrap_or(cell))?,
            _ => add_size(&mut region, column, table::kib(cell)?),
        }
    }
    region.end = region.start.checked_add(size).filter(|_| size > 0)?;
    region.name = match cells.rest() {
        "[ anon ]" => String::new(),
        "[ stack ]" => "[stack]".to_owned(),
        name if name.starts_with("[ shmid=") => "/SYSV".to_owned(),
        // Only the last component of a path is printed, and these two need their slash.
        name if name.starts_with("memfd:") || name.starts_with("SYSV") => format!("/{name}"),
        "zero (deleted)" => "/dev/zero".to_owned(),
        name => name.to_owned(),
    };
    if !columns.contains(&"Inode") && !region.name.is_empty() && !region.name.starts_with('[') {
        region.inode = SOME_INODE;
    }
    if !columns.contains(&"Anonymous") {
        table::infer_anonymous(&mut region);
    } else if region.dirty == 0 {
        region.dirty = region.anonymous;
    }
    Some(region)
}

fn add_size(region: &mut Region, column: &str, bytes: u64) {
    let sum = match column {
        "Rss" | "RSS" => &mut region.resident,
        "Pss" => &mut region.proportional,
        "Dirty" | "Shared_Dirty" | "Private_Dirty" => &mut region.dirty,
        "Anonymous" => &mut region.anonymous,
        "Swap" => &mut region.swapped,
        "AnonHugePages" | "ShmemPmdMapped" | "FilePmdMapped" => &mut region.huge,
        "Shared_Hugetlb" | "Private_Hugetlb" => &mut region.hugetlb,
        "LazyFree" => &mut region.lazy_free,
        _ => return,
    };
    *sum = sum.saturating_add(bytes);
}
