//! Makes a recording of an earlier format read like one of today's. The file is never changed.

use crate::Error;
use crate::packed::Layout;
use rusqlite::Connection;

/// From format 1 to 2, and so on.
const STEPS: [&str; crate::FORMAT_VERSION as usize - 1] = [
    // Only a last ledger read the high-water mark as an image ended.
    "CREATE TEMP TABLE process_coverage (upid INTEGER PRIMARY KEY, peak_rss_final, mapped_anonymous, mapped_files);
     INSERT INTO process_coverage SELECT DISTINCT upid, 1, 0, 0 FROM ledger WHERE reason = 'end';
     CREATE TEMP TABLE symbol_origin (symbol_id INTEGER PRIMARY KEY, language, origin);
     CREATE TEMP TABLE ledger_entry AS
       SELECT ledger_id, path, resident, swapped, how, NULL AS private FROM main.ledger_entry ORDER BY rowid;
     CREATE INDEX temp.entries_by_ledger ON ledger_entry (ledger_id)",
    // What format 3 packs stays as it is: see `Layout::Plain`.
    "CREATE TEMP TABLE process_found (upid INTEGER PRIMARY KEY, found_rss, found_peak)",
];
const FIRST_PACKED: u32 = 3;

/// Adds to the connection, as temporary tables, what the file's format lacks.
pub(crate) fn apply(db: &Connection) -> Result<Layout, Error> {
    let version: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let mut due = STEPS.iter().skip(version.saturating_sub(1) as usize);
    due.try_for_each(|step| db.execute_batch(step))?;
    Ok(match version {
        FIRST_PACKED.. => Layout::Packed,
        _ => Layout::Plain,
    })
}

/// Words of the findings of format 1, each with the kind that it is today.
pub(crate) const FINDING_PHRASES: [(&str, &str); 24] = [
    ("could go back to the kernel", "releasable"),
    ("shares its pages with blocks in use", "fragmentation"),
    ("is rounding up to size classes", "rounding"),
    ("one arena cannot reuse another's", "arenas"),
    ("is free at the ends of thread arenas", "arena-tops"),
    ("is in fastbins", "fastbins"),
    ("is in jemalloc's thread caches", "thread-caches"),
    (
        "is in tcmalloc's thread and transfer caches",
        "thread-caches",
    ),
    ("was freed by other threads", "remote-frees"),
    ("is the extra page that jemalloc gives", "padding"),
    ("is whole free pages of blocks under", "small-class-pages"),
    ("is in scudo's quarantine", "quarantine"),
    ("of the Java heap holds no objects", "runtime-free"),
    ("of Go's heap is idle", "runtime-free"),
    ("is free but resident in CPython's arenas", "runtime-free"),
    ("is free on V8's pages", "runtime-free"),
    ("of RSS is not real", "counted-again"),
    ("of stack lies below the stack pointers", "deep-stacks"),
    ("ended and were never joined", "unjoined-threads"),
    ("was given up with MADV_FREE", "lazy-free"),
    ("is in swap", "swap"),
    ("lies in transparent huge pages", "huge-pages"),
    ("files that were deleted or replaced", "deleted-files"),
    ("% of its limit", "near-limit"),
];

/// The kind of a finding of format 1, which stored only its words.
pub(crate) fn kind_of_finding(text: &str) -> &'static str {
    let known = FINDING_PHRASES
        .iter()
        .find(|(phrase, _)| text.contains(phrase));
    known.map_or("other", |&(_, kind)| kind)
}
