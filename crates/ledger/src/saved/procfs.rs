//! Linux's and Android's `/proc/PID/smaps` and `/proc/PID/maps`.

use super::{Listing, table};
use crate::smaps;

pub(super) fn read(lines: &[&str]) -> Listing {
    let has = |lines: &[&str], key: &str| lines.iter().any(|line| line.starts_with(key));
    let has_resident = has(lines, "Rss:");
    let has_anonymous = has(lines, "Anonymous:");
    let mut listing = Listing {
        format: if has_resident { "smaps" } else { "maps" },
        has_resident,
        ..Listing::default()
    };
    let starts_row = |line: &str| {
        let mut cells = table::Cells(line);
        cells.next().and_then(table::range).is_some() && cells.next().is_none_or(table::is_mode)
    };
    // The kernel's parser is given one row at a time, as the rows may have been sorted.
    for row in lines
        .chunk_by(|_, next| !starts_row(next))
        .filter(|row| starts_row(row[0]))
    {
        let mut parser = smaps::Parser::default();
        row.iter().for_each(|line| parser.line(line.as_bytes()));
        let is_whole = |line: &&str| line.starts_with("Rss:") && line.ends_with(" kB");
        match parser.finish().pop() {
            Some(mut region) if !has_resident || row.iter().any(is_whole) => {
                if !has_anonymous {
                    table::infer_anonymous(&mut region);
                }
                listing.regions.push(region);
            }
            _ => listing.damaged_rows += 1,
        }
    }
    listing
}
