//! V8, as node embeds it: the pages of its heap, by space, and its frames.
//!
//! Buffers and the compilers' zones come from malloc, and stay in the `heap` rows.

mod frames;
mod page;
mod recent;
mod sampled;
mod unique_symbols;

pub(crate) use frames::origin;
pub use frames::{RUNTIME, UNKNOWN};
pub use sampled::{SampleReader, SampledStack};

use crate::{Overhead, Sink};
use page::{Holder, Page, PageReader};
use ptally_frames::v8::PAGE_ALIGNMENT;
use ptally_process::{Address, AddressRange, Census, CensusRow, How, Process, Runs};
use std::collections::BTreeMap;

/// The libraries that may hold V8, if the executable does not.
const LIBRARIES: &[&str] = &["libnode", "libv8"];

/// The spaces of each major version, by their id.
fn space_names(major: u32) -> &'static [&'static str] {
    match major {
        9 | 10 => &[
            "read-only",
            "old",
            "code",
            "map",
            "large",
            "large-code",
            "large-new",
            "new",
        ],
        11 => &[
            "read-only",
            "new",
            "old",
            "code",
            "shared",
            "large-new",
            "large",
            "large-code",
            "large-shared",
        ],
        12 => &[
            "read-only",
            "new",
            "old",
            "code",
            "shared",
            "trusted",
            "large-new",
            "large",
            "large-code",
        ],
        13 | 14 => &[
            "read-only",
            "new",
            "old",
            "code",
            "shared",
            "trusted",
            "shared-trusted",
            "large-new",
            "large",
            "large-code",
        ],
        _ => &[],
    }
}

pub(crate) fn claim(process: &Process, sink: &mut dyn Sink) {
    let Some((module, major)) = crate::exporter(process, LIBRARIES, RUNTIME.symbol) else {
        return;
    };
    let major = process.u32(major).unwrap_or(0);
    let names = space_names(major);
    let pages = find_pages(
        process,
        &PageReader {
            process,
            module,
            major,
        },
    );
    let mut free_bytes = 0;
    let mut isolates: BTreeMap<Address, CensusRow> = BTreeMap::new();
    for page in &pages {
        if let Holder::Space { heap, .. } = page.holder {
            let isolate = isolates.entry(heap).or_default();
            isolate.count += 1;
            isolate.bytes += page.range.size();
        }
        free_bytes += claim_page(process, sink, page, names);
    }
    claim_dispatch_table(process, sink, &pages);
    if !module.is_executable() && process.wants_blocks() {
        unique_symbols::claim(process, sink);
    }
    let is_in_space = |page: &Page| matches!(page.holder, Holder::Space { .. });
    let is_unknown = |page: &Page| matches!(page.holder, Holder::Unknown);
    let count = |is_wanted: fn(&Page) -> bool| pages.iter().filter(|page| is_wanted(page)).count();
    // Freed pages can be of no known layout too, so a modest share of read ones is enough.
    const UNKNOWN_PER_KNOWN: usize = 8;
    if pages.is_empty() {
        sink.note_if_unexplained(&format!("no page of V8 {major}'s heap was found"));
    } else if names.is_empty() {
        sink.note(&format!(
            "V8 {major} is not a known version, so its spaces are not told apart"
        ));
    } else if count(is_unknown) > UNKNOWN_PER_KNOWN * count(is_in_space) {
        let cause = process.obstacle("its pages' records have no known layout");
        sink.note(&format!(
            "the spaces of V8 {major} are not told apart: {cause}"
        ));
    }
    let rows: Vec<_> = (names.iter().map(|name| format!("runtime/v8/{name}/free"))).collect();
    sink.finding(
        Overhead::FreeHeap,
        free_bytes,
        &rows.iter().map(String::as_str).collect::<Vec<_>>(),
        "is free on V8's pages, between objects that survived",
        ptally_process::Remedy::new(
            "V8 reuses it, and compacts sparse pages in its full collections. Lower \
             --max-old-space-size only if --trace-gc shows that far less survives at the busiest \
             time, or the program will run out of memory",
        ),
    );
    if isolates.len() > 1 && process.wants_blocks() {
        sink.census(census_of(isolates.into_values().collect()));
    }
}

fn find_pages(process: &Process, reader: &PageReader) -> Vec<Page> {
    let regions = process.regions().iter();
    let mut pages = Vec::new();
    let mut at = Address::NULL;
    for region in regions.filter(|region| region.is_anonymous() && region.name != "[heap]") {
        for run in process.resident().within(region.range()) {
            at = run.start.max(at).align_up(PAGE_ALIGNMENT);
            while at < run.end {
                let page = reader.page_at(at);
                let end = page.as_ref().map_or(at + 1, |page| page.range.end);
                at = end.align_up(PAGE_ALIGNMENT);
                pages.extend(page);
            }
        }
    }
    pages
}

/// Returns how many of the page's resident bytes are free.
fn claim_page(process: &Process, sink: &mut dyn Sink, page: &Page, names: &[&str]) -> u64 {
    let (name, contents) = match page.holder {
        Holder::Space {
            id, header, used, ..
        } => match names.get(id as usize) {
            // The new space is filled without counting, and a large page holds one object.
            Some(&name) if name == "new" || name.starts_with("large") => (name, None),
            Some(&name) => (name, Some((header, used))),
            None => ("other", None),
        },
        Holder::ReadOnly => ("read-only", None),
        Holder::Pool => ("pooled", None),
        Holder::Unknown => ("other", None),
    };
    let (path, label) = (format!("runtime/v8/{name}"), format!("V8 {name} space"));
    let Some((header, used)) = contents.filter(|_| process.wants_blocks()) else {
        sink.counted(page.range.clone(), &path, &label);
        return 0;
    };
    let owner = sink.owner(&format!("{path}/used"), &label, How::Estimated);
    sink.claim(page.range.clone(), owner);
    let objects_start = page.range.start + header;
    let header = process.resident_bytes(page.range.start..objects_start);
    let free = process
        .resident_bytes(objects_start..page.range.end)
        .saturating_sub(used);
    sink.carve(owner, &format!("{path}/headers"), header, How::Counted);
    sink.carve(owner, &format!("{path}/free"), free, How::Estimated);
    free
}

/// From V8 13, a table pairs each function's entry point with its code object, which is stored
/// shifted. It is known by a first entry that leads to code and into the heap.
fn claim_dispatch_table(process: &Process, sink: &mut dyn Sink, pages: &[Page]) {
    const SEGMENT: u64 = 64 << 10;
    const OBJECT_SHIFT: u32 = 16;
    let heap: Runs = pages.iter().map(|page| page.range.clone()).collect();
    let is_table = |start: Address| {
        process.record(start).is_some_and(|[entry, object]| {
            process
                .region_at(Address(entry))
                .is_some_and(|region| region.protection.execute)
                && heap.run_at(Address(object >> OBJECT_SHIFT)).is_some()
        })
    };
    // The table grows in the middle of its own reservation.
    for pair in process.regions().windows(2) {
        let (table, rest) = (&pair[0], &pair[1]);
        let is_reserved = table.end == rest.start && !rest.protection.is_accessible();
        if is_reserved
            && table.is_anonymous()
            && table.start.is_aligned(SEGMENT)
            && table.end.is_aligned(SEGMENT)
            && is_table(table.start)
        {
            sink.counted(
                table.range(),
                "runtime/v8/dispatch-table",
                "V8 dispatch table",
            );
        }
    }
}

fn census_of(mut rows: Vec<CensusRow>) -> Census {
    rows.sort_by_key(|row| std::cmp::Reverse(row.bytes));
    for (number, row) in (1..).zip(&mut rows) {
        row.name = format!("isolate {number}");
    }
    let title = "V8 pages by isolate (the main thread and each worker)".to_owned();
    Census { title, rows }
}
