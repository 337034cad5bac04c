//! V8, as node and Chromium embed it: the pages of its heap by space, WebAssembly, the C++ heap
//! Oilpan, and its frames.
//!
//! Buffers and the compilers' zones come from malloc, and stay in the `heap` rows.

mod frames;
mod oilpan;
mod page;
mod recent;
mod sampled;
mod search;
mod unique_symbols;
mod wasm;

pub(crate) use frames::origin;
pub use frames::{RUNTIME, UNKNOWN};
pub use sampled::{SampleReader, SampledStack};

use crate::{Overhead, Sink, reservations};
use page::{Holder, Page, PageReader};
use ptally_frames::v8::PAGE_ALIGNMENT;
use ptally_process::{Address, AddressRange, Census, CensusRow, How, Process, Runs};
use std::collections::BTreeMap;
use std::ops::Range;

/// The libraries that may hold V8, if the executable does not.
const LIBRARIES: &[&str] = &["libnode", "libv8"];

/// The files from which a V8 starts that is built as in Chromium.
const SNAPSHOTS: [&str; 2] = ["v8_context_snapshot.bin", "snapshot_blob.bin"];
/// The newest major version that is known.
const NEWEST: u32 = 15;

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
        13..=NEWEST => &[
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
    let exported = crate::exporter(process, LIBRARIES, RUNTIME.symbol);
    let is_sandboxed = (process.regions().iter())
        .any(|region| SNAPSHOTS.iter().any(|name| region.name.ends_with(name)));
    // Chromium exports nothing of V8's, and is by far the largest of its modules.
    let largest = || process.modules().iter().max_by_key(|m| m.range.size());
    let module = exported.map(|(module, _)| module);
    let Some(module) = module.or_else(|| is_sandboxed.then(largest)?) else {
        return;
    };
    let major = exported.map(|(_, at)| process.u32(at).unwrap_or(0));
    let reader = PageReader {
        process,
        module,
        major: major.unwrap_or(NEWEST),
        is_sandboxed,
    };
    let mut pages = find_pages(process, &reader);
    let searched = claim_outside_heap(&reader, sink, &pages);
    pages.extend(searched);
    if !module.is_executable() && exported.is_some() && process.wants_blocks() {
        unique_symbols::claim(process, sink);
    }
    let names = space_names(reader.major);
    let is_known = major.is_some() || pages.iter().all(|page| suits(process, page, names));
    let v8 = major.map_or("V8".to_owned(), |major| format!("V8 {major}"));
    claim_heap(
        process,
        sink,
        &pages,
        if is_known { names } else { &[] },
        &v8,
    );
}

/// Whether `page` is as its space's name says. This stands in for a version that is not exported.
fn suits(process: &Process, page: &Page, names: &[&str]) -> bool {
    let Holder::Space { id, .. } = page.holder else {
        return true;
    };
    let is_code = (process.regions_in(page.range.clone()).iter()).any(|r| r.protection.execute);
    names.get(id as usize).is_none_or(|name| {
        name.ends_with("code") == is_code
            && (name.starts_with("large") || page.range.size() == PAGE_ALIGNMENT)
            && *name != "read-only"
    })
}

/// Claims all but the pages of the heap. Returns those pages that only a search finds.
fn claim_outside_heap(reader: &PageReader, sink: &mut dyn Sink, pages: &[Page]) -> Vec<Page> {
    /// What is larger is the sandbox, in which Chromium's allocator has a pool.
    const LARGEST_CAGE: u64 = 4 << 30;
    /// V8's tables and read-only pages take less.
    const MOST_WITHOUT_HEAP: u64 = 2 << 20;
    let process = reader.process;
    let mut growing = reservations::growing(process);
    growing.retain(|area| !is_malloc_arena(process, area));
    let cpp_pages = oilpan::find_pages(reader, &growing);
    let known: Runs = (pages.iter().map(|page| page.range.clone()))
        .chain(cpp_pages.iter().map(|page| page.range.clone()))
        .chain(claim_dispatch_tables(process, sink, pages))
        .collect();
    let found = search::search(reader, &known, &growing);
    (found.buffers.values()).for_each(|buffer| buffer.claim(process, sink));
    (found.code.values()).for_each(|code| code.claim(process, sink));
    let has_cpp_page =
        |space: &Range<Address>| (cpp_pages.iter()).any(|page| space.contains(&page.range.start));
    let (cages, others): (Vec<_>, _) = found.address_spaces.into_iter().partition(has_cpp_page);
    oilpan::claim(process, sink, &cpp_pages, &cages);
    let mut reserved = 0;
    for space in others.into_iter().filter(|s| s.size() <= LARGEST_CAGE) {
        reserved += process.resident_bytes(space.clone());
        sink.counted(space, "runtime/v8/other", "V8 reservation");
    }
    let mut all = pages.iter().chain(found.pages.values());
    if reserved > MOST_WITHOUT_HEAP && !all.any(|page| matches!(page.holder, Holder::Space { .. }))
    {
        let cause = process.obstacle("its pages' records have no known layout");
        sink.note(&format!("the spaces of V8 are not told apart: {cause}"));
    }
    let searched = found.pages.into_values();
    (searched.filter(|page| known.run_at(page.range.start).is_none())).collect()
}

/// Whether `area` ends with a heap of glibc's for threads, which gives its open size in its header.
fn is_malloc_arena(process: &Process, area: &Range<Address>) -> bool {
    let start = (area.end - 1).align_down(64 << 20);
    start >= area.start && (process.record(start)).is_some_and(|[_, _, _, n]| n == area.end - start)
}

/// Claims `pages`, whose spaces have `names`. Notes call the runtime `v8`.
fn claim_heap(process: &Process, sink: &mut dyn Sink, pages: &[Page], names: &[&str], v8: &str) {
    let mut free_bytes = 0;
    let mut isolates: BTreeMap<Address, CensusRow> = BTreeMap::new();
    for page in pages {
        if let Holder::Space { heap, .. } = page.holder {
            let isolate = isolates.entry(heap).or_default();
            isolate.count += 1;
            isolate.bytes += page.range.size();
        }
        free_bytes += claim_page(process, sink, page, names);
    }
    let is_in_space = |page: &Page| matches!(page.holder, Holder::Space { .. });
    let is_unknown = |page: &Page| matches!(page.holder, Holder::Unknown);
    let count = |is_wanted: fn(&Page) -> bool| pages.iter().filter(|page| is_wanted(page)).count();
    // Freed pages can be of no known layout too, so a modest share of read ones is enough.
    const UNKNOWN_PER_KNOWN: usize = 8;
    if pages.is_empty() {
        sink.note_if_unexplained(&format!("no page of {v8}'s heap was found"));
    } else if names.is_empty() {
        sink.note(&format!(
            "{v8} is not a known version, so its spaces are not told apart"
        ));
    } else if count(is_unknown) > UNKNOWN_PER_KNOWN * count(is_in_space) {
        let cause = process.obstacle("its pages' records have no known layout");
        sink.note(&format!("the spaces of {v8} are not told apart: {cause}"));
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
        sink.census("runtime/v8", census_of(isolates.into_values().collect()));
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
fn claim_dispatch_tables(
    process: &Process,
    sink: &mut dyn Sink,
    pages: &[Page],
) -> Vec<Range<Address>> {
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
    let mut tables = Vec::new();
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
            tables.push(table.range());
        }
    }
    tables
}

fn census_of(mut rows: Vec<CensusRow>) -> Census {
    rows.sort_by_key(|row| std::cmp::Reverse(row.bytes));
    for (number, row) in (1..).zip(&mut rows) {
        row.name = format!("isolate {number}");
    }
    let title = "V8 pages by isolate (the main thread and each worker)".to_owned();
    Census { title, rows }
}
