//! A library that brings an allocator of its own: polars, with a prefixed jemalloc 5.4.

use crate::support::{Running, Scratch, assert_near, stdout_of};
use crate::{assert_explained, counter_by_terms, explain};
use ptally_ledger::{Explanation, HeapSummary};
use std::process::{Command, Stdio};

/// The bytes of one column, which is no size class of jemalloc's.
const KEPT: u64 = 8 * 5_000_003;
const SCRIPT: &str = "import os, sys, polars
kept = polars.int_range(0, 5_000_003, eager=True)
polars.int_range(0, 2_000_000, eager=True)
print(flush=True)
sys.stdin.read()
os._exit(0)";

fn with_polars(command: &mut Command) -> &mut Command {
    let options = "dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0";
    (command.args(["/usr/bin/python3", "-c", SCRIPT]))
        .env("PYTHONPATH", crate::support::tool("polars"))
        .env("_RJEM_MALLOC_CONF", options)
}

fn jemalloc_in(ledger: &Explanation) -> &HeapSummary {
    let mut heaps = ledger.heaps.iter();
    let found = heaps.find(|heap| heap.allocator == "jemalloc 5.4");
    found.unwrap_or_else(|| panic!("{:?}", ledger.heaps))
}

#[test]
fn its_release_blocks_caches_and_variable_are_found() {
    let mut running = Running::start(with_polars(&mut Command::new("env")));
    running.line();
    let ledger = explain(&["--pause", &running.pid()]);
    let heap = jemalloc_in(&ledger);
    assert_explained("polars", &ledger, 2);
    assert_near("live bytes", heap.live, KEPT, 1.0);
    // This build lists no caches, and its threads' variables are not in static TLS.
    assert!(heap.cached > 0);
    let counter = heap.counter.as_ref().unwrap();
    assert_eq!(counter.value, Some(counter_by_terms(heap.live, counter)));
    // The freed column is still there, so the advised variable is the one that the build read.
    let mut findings = ledger.findings.iter();
    let freed = findings.find(|finding| finding.remedy.contains("set _RJEM_MALLOC_CONF="));
    assert!(freed.unwrap().bytes >= 8 * 2_000_000);
}

#[test]
fn a_recording_counts_its_heap_as_unseen_if_it_is_stripped() {
    const LIBRARY: &str = "_polars_runtime_32/_polars_runtime.abi3.so";
    let (scratch, whole) = (Scratch::new(), crate::support::tool("polars"));
    let stripped = scratch.path("stripped");
    let mut link = Command::new("cp");
    stdout_of(link.arg("-rs").arg(whole.join(".")).arg(&stripped));
    std::fs::remove_file(stripped.join(LIBRARY)).unwrap();
    let mut strip = Command::new("strip");
    stdout_of((strip.arg(whole.join(LIBRARY)).arg("-o")).arg(stripped.join(LIBRARY)));
    let mut record = scratch.ptally(&["record", "-q", "-e", "heap", "-o", "run.ptally", "--"]);
    with_polars(&mut record).env("PYTHONPATH", stripped);
    stdout_of(record.stdin(Stdio::null()));
    let file = scratch.path("run.ptally");
    let ledger = explain(&[file.to_str().unwrap(), "--at", "end"]);
    assert_near("unseen", jemalloc_in(&ledger).unseen, KEPT, 1.0);
    assert_near("all unseen", ledger.hooks.unwrap().unseen, KEPT, 1.0);
    let unrecorded = ledger.resident_under("heap/live/unrecorded");
    assert_near("unrecorded", unrecorded, KEPT, 1.0);
}
