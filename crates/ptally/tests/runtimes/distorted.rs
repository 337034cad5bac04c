//! Real runtimes, seen through reads that garble their memory. The processes are left as they are.

use crate::support::target_source;
use crate::{Explained, go, jvm};
use ptally_fuzz::{Distorted, garble};
use ptally_ledger::Explanation;
use ptally_process::fake::Swapped;
use ptally_process::{AddressRange, Pid, Region, Runs, Target};
use std::path::Path;
use std::process::Command;

pub fn ledger(of: &Explained, distort: impl Fn(u64, u64) -> u64) -> Explanation {
    let real = &ptally_os::open(Pid(of.running.child.id())).unwrap();
    Distorted { real, distort }.ledger()
}

/// The ledger if the anonymous pages whose numbers are chosen were in swap, but for variables.
pub fn with_pages_in_swap(of: &Explained, is_chosen: impl Fn(u64) -> bool) -> Explanation {
    let real = &ptally_os::open(Pid(of.running.child.id())).unwrap();
    let process = ptally_process::Process::new(real, false);
    let snapshot = real.snapshot();
    let (size, present) = (
        snapshot.page_size,
        &snapshot.pages.as_ref().unwrap().resident,
    );
    let may_go = |region: &&Region| {
        region.is_anonymous() && region.anonymous > 0 && process.module_at(region.start).is_none()
    };
    let pages: Runs = (snapshot.regions.iter().filter(may_go))
        .flat_map(|region| present.within(region.range()))
        .flat_map(|run| run.every(size))
        .filter(|&page| is_chosen(page / size))
        .map(|page| page..page + size)
        .collect();
    ptally_ledger::explain(&Swapped::new(real, &pages), &Default::default())
}

/// The debug build panics on any overflow, and a walk without a bound would never end.
fn survive_garbling(runtimes: &[Explained]) {
    let open = |runtime: &Explained| ptally_os::open(Pid(runtime.running.child.id())).unwrap();
    let processes: Vec<_> = runtimes.iter().map(open).collect();
    ptally_fuzz::run(3 * processes.len() as u64, |random| {
        garble(&processes[random.index(processes.len())], random);
    });
}

fn node() -> Explained {
    Explained::start(
        Command::new("node")
            .args(["--expose-gc", "--no-memory-reducer"])
            .arg(target_source("held_objects.js")),
    )
}

#[test]
fn fuzz_python() {
    let mut python = Command::new("/usr/bin/python3");
    survive_garbling(&[Explained::start(
        python.arg(target_source("held_objects.py")),
    )]);
}

#[test]
fn fuzz_php() {
    survive_garbling(&[Explained::start(&mut crate::scripts::php("php", &[]))]);
}

#[test]
fn fuzz_ruby() {
    survive_garbling(&[Explained::start(&mut crate::scripts::ruby("ruby", &[]))]);
}

#[test]
fn fuzz_node() {
    survive_garbling(&[node()]);
}

#[test]
fn fuzz_webassembly() {
    survive_garbling(&[crate::wasm::start(Path::new("node"), &[])]);
}

#[test]
fn fuzz_go() {
    survive_garbling(&[go::start(Path::new("go"), "-s")]);
}

#[test]
fn fuzz_jvms() {
    let scratch = jvm::compiled();
    let start = |collector| jvm::start(&scratch, Path::new("java"), collector, &[]);
    survive_garbling(&jvm::COLLECTORS.map(start));
}

#[test]
fn v8_pages_of_an_unknown_layout_are_still_v8s_and_a_note_says_so() {
    let node = node();
    // Spoils the end of each page's objects, wherever a record has it.
    let is_page_end =
        |at: u64, word: u64| word > at && word.is_multiple_of(1 << 18) && word - at < 1 << 18;
    let ledger = ledger(
        &node,
        |at, word| if is_page_end(at, word) { 0 } else { word },
    );
    let old = node.under("runtime/v8/old");
    assert!(ledger.resident_under("runtime/v8/other") >= old * 9 / 10);
    assert!(ledger.unexplained() <= ledger.rss / 100);
    assert!(
        ledger.notes.iter().any(|note| note.contains("V8")),
        "{:?}",
        ledger.notes
    );
}

#[test]
fn go_spans_of_an_unknown_layout_leave_the_heap_unsplit_and_a_note_says_so() {
    let go = go::start(Path::new("go"), "-s");
    // Hides the length and the capacity of the list of spans.
    let is_count = |word: u64| (1 << 13..1 << 16).contains(&word) && word != 1 << 14;
    let ledger = ledger(&go, |_, word| if is_count(word) { 1 } else { word });
    let heap = go.under("runtime/go/heap") + go.under("runtime/go/stacks");
    assert!(ledger.resident_under("runtime/go/heap/unsplit") >= heap * 9 / 10);
    assert!(
        ledger.notes.iter().any(|note| note.contains("Go's spans")),
        "{:?}",
        ledger.notes
    );
}
