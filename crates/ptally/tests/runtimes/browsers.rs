//! Every process of a real browser, checked against the browser's own reports.

use crate::headless::{Browser, Reported};
use crate::support::assert_near;
use ptally_fuzz::{Distorted, garble};
use ptally_ledger::{Explanation, HeapSummary};
use ptally_process::{Pid, Target};
use std::collections::BTreeSet;

const MIB: u64 = 1 << 20;
/// What the page has written of its WebAssembly memory.
const WRITTEN: u64 = 24 * MIB;

fn open(process: &Reported) -> impl Target + use<> {
    ptally_os::open(Pid(process.pid)).unwrap()
}

/// A ledger in which next to nothing is unexplained or unsplit, even of its anonymous memory.
fn whole_ledger(process: &Reported) -> Explanation {
    let ledger = ptally_ledger::explain(&open(process), &Default::default());
    assert_eq!(ledger.resident_under(""), ledger.rss);
    assert_eq!(ledger.overlaps, []);
    let paths = || ledger.entries.iter().map(|entry| entry.path.as_str());
    crate::assert_described(paths());
    let unsplit = paths().filter(|path| path.ends_with("unsplit"));
    let left = ledger.unexplained() + unsplit.map(|p| ledger.resident_under(p)).sum::<u64>();
    assert!(
        left <= ledger.anonymous / 20,
        "{left} in {}: {:?} {:?}",
        process.kind,
        ledger.unexplained_ranges,
        ledger.notes
    );
    ledger
}

fn heap<'l>(ledger: &'l Explanation, allocator: &str) -> &'l HeapSummary {
    let mut heaps = ledger.heaps.iter();
    heaps.find(|heap| heap.allocator == allocator).unwrap()
}

/// A report takes memory and gives some back, before the process can be stopped. So only the
/// page's process, whose heap is mostly the page's, is held to its counter.
fn check_counter(ledger: &Explanation, allocator: &str, process: &Reported) {
    let counter = heap(ledger, allocator).counter.as_ref().unwrap();
    assert_near(allocator, counter.value.unwrap(), process.allocated(), 10.0);
}

/// The debug build panics on any overflow, and a walk without a bound would never end.
fn survive_garbling(process: &Reported) {
    let real = open(process);
    ptally_fuzz::run(2, |random| drop(garble(&real, random)));
}

fn has_note(ledger: &Explanation, words: &str) -> bool {
    ledger.notes.iter().any(|note| note.contains(words))
}

#[test]
fn chromium_agrees_with_its_memory_dump() {
    let chromium = Browser::start("chromium");
    let page = chromium.largest("renderer");
    for other in chromium.processes.iter().filter(|p| p.pid != page.pid) {
        assert!(heap(&whole_ledger(other), "PartitionAlloc").live > 0);
    }
    let ledger = whole_ledger(page);
    check_counter(&ledger, "PartitionAlloc", page);
    assert!(heap(&ledger, "PartitionAlloc").cached > 0);
    assert_eq!(ledger.resident_under("runtime/v8/wasm-memory"), WRITTEN);
    for (row, theirs, percent) in [
        ("v8/old/used", "v8/main/heap/old_space:", 2.0),
        ("v8/large", "v8/main/heap/large_object_space:", 2.0),
        ("oilpan/heap/used", "blink_gc/main/heap:", 10.0),
    ] {
        let ours = ledger.resident_under(&format!("runtime/{row}"));
        let theirs = page.sum(theirs, ":allocated_objects_size");
        assert_near(row, ours, theirs, percent);
    }

    // As if another version had moved the reciprocals of slots' sizes, and the ends of V8's pages.
    let reciprocals: BTreeSet<u64> = (1..256).map(|n| ((1 << 42) - 1) / (16 * n) + 1).collect();
    let distort = |_, word: u64| match word {
        _ if !word.is_multiple_of(4096) && reciprocals.contains(&word) => 0,
        _ if word % (256 << 10) == 16 && word >> 40 != 0 => 0,
        _ => word,
    };
    let real = &open(page);
    let coarse = Distorted { real, distort }.ledger();
    assert!(coarse.unexplained() <= coarse.anonymous / 20);
    assert!(coarse.resident_under("heap/unsplit") > MIB && has_note(&coarse, "PartitionAlloc"));
    assert!(heap(&coarse, "PartitionAlloc").live < heap(&ledger, "PartitionAlloc").live);
    let other = coarse.resident_under("runtime/v8/other");
    assert!(other >= ledger.resident_under("runtime/v8/old") && has_note(&coarse, "V8"));
    survive_garbling(page);
}

#[test]
fn firefox_agrees_with_about_memory() {
    let firefox = Browser::start("firefox");
    let page = firefox.largest("file");
    for other in firefox.processes.iter().filter(|p| p.pid != page.pid) {
        assert!(heap(&whole_ledger(other), "mozjemalloc").live > 0);
    }
    let ledger = whole_ledger(page);
    check_counter(&ledger, "mozjemalloc", page);
    let row = |name| ledger.resident_under(&format!("runtime/spidermonkey/{name}"));
    // The page before it has its record.
    let page_size = open(page).snapshot().page_size;
    assert_eq!(row("wasm-memory"), WRITTEN + page_size);
    let theirs = |part| {
        page.sum(
            &format!("js-main-runtime-gc-heap-committed/used/{part}"),
            "",
        )
    };
    let cells = theirs("gc-things") + theirs("arena-admin");
    assert_near("cells", row("heap/used"), cells, 2.0);
    assert!(row("nursery") > 0 && row("code") > 0 && row("buffers") > 2 * MIB);

    // As if another version had moved each chunk's counts of free arenas.
    let distort = |at: u64, word: u64| if at % MIB == 40 { word ^ 1 } else { word };
    let real = &open(page);
    let coarse = Distorted { real, distort }.ledger();
    assert_eq!(coarse.resident_under("runtime/spidermonkey/heap/used"), 0);
    let unsplit = coarse.resident_under("runtime/spidermonkey/heap/unsplit");
    assert!(unsplit >= row("heap/used") && has_note(&coarse, "SpiderMonkey"));
    survive_garbling(page);
}
