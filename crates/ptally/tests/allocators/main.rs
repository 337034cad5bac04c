//! The ledger on each allocator, against programs whose heaps are known and the allocators' own
//! counters.

#[path = "../support/mod.rs"]
mod support;

#[path = "../support/allocators.rs"]
mod libraries;
#[path = "../support/servers.rs"]
mod servers;

#[cfg(target_arch = "x86_64")]
mod built_in;
mod garbled;
mod outside;
mod recorded;
mod redis;
mod swapped;

#[cfg(target_arch = "x86_64")]
use libraries::installed;
use libraries::{Allocator, counter_by_terms, system_library};
use ptally_ledger::Explanation;
use std::process::Command;
use support::{PTALLY, stdout_of};

/// Compiler flags that make a program call mimalloc by its own names.
#[cfg(target_arch = "x86_64")]
const MIMALLOC_ENTRY_POINTS: [&str; 5] = [
    "-Dmalloc=mi_malloc",
    "-Dcalloc=mi_calloc",
    "-Dfree=mi_free",
    "-Dposix_memalign=mi_posix_memalign",
    "-Dmalloc_usable_size=mi_usable_size",
];

/// Releases of mimalloc 3 whose pages' records differ, as `installed` finds them.
#[cfg(target_arch = "x86_64")]
const MIMALLOC_3: [&str; 3] = [
    "libraries/lib/libmimalloc.so.3",
    "newer/lib/libmimalloc.so.3",
    "libmimalloc-3.7.so",
];

/// What tests/targets/any_allocator.c knows about its heap.
struct Truth {
    blocks: u64,
    requested: u64,
    usable: u64,
    /// The allocator's own counter; 0 if it has none.
    counter: u64,
}

impl Truth {
    fn parse(line: &str) -> Self {
        let json: serde_json::Value = serde_json::from_str(line).unwrap();
        let [blocks, requested, usable, counter] =
            ["blocks", "requested", "usable", "counter"].map(|key| json[key].as_u64().unwrap());
        Self {
            blocks,
            requested,
            usable,
            counter,
        }
    }
}

fn explain(args: &[&str]) -> Explanation {
    let json = stdout_of(Command::new(PTALLY).args(["explain", "--json"]).args(args));
    let ledger = ptally_formats::json::read_ledger(&json).unwrap();
    assert_eq!(ledger.resident_under(""), ledger.rss);
    ledger
}

/// Fails if more than `percent` of RSS is unexplained, or known only to be the allocator's.
#[track_caller]
fn assert_explained(what: &str, ledger: &Explanation, percent: u64) {
    let left = ledger.unexplained() + ledger.resident_under("heap/unsplit");
    assert!(
        left * 100 <= ledger.rss * percent,
        "{what}: {left} of {} bytes are left: {:x?} {:?}",
        ledger.rss,
        ledger.unexplained_ranges,
        ledger.notes
    );
}

/// Fails unless the prediction is within 5%. mimalloc 2.0 may rightly return next to nothing, and
/// the purge itself touches a few pages.
#[track_caller]
fn assert_release(predicted: u64, released: u64) {
    let slack = (released / 20).max(64 << 10);
    assert!(
        predicted.abs_diff(released) <= slack,
        "{predicted} were predicted, and {released} released"
    );
}
