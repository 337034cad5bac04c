//! Real processes, seen through reads that change or hide their memory.

use crate::Known;
use crate::native::known_c;
use crate::runtimes::{start_go, start_python};
use crate::support::Scratch;
use ptally_holders::find;
use ptally_process::fake::Swapped;
use ptally_process::{Pid, Runs, Target};
use std::path::Path;

fn open(known: &Known) -> ptally_os::LiveProcess {
    ptally_os::open(Pid(known.running.child.id())).unwrap()
}

/// The debug build panics on any overflow, and a walk without a bound would never end.
fn survive_garbling(known: &Known, rounds: u64) {
    let process = open(known);
    ptally_fuzz::run(rounds, |random| {
        let _ = find(&ptally_fuzz::garbled(&process, random), &());
    });
}

#[test]
fn fuzz_a_heap_of_c() {
    survive_garbling(&Known::start(&mut known_c(&Scratch::new(), &[])), 6);
}

#[test]
fn fuzz_a_heap_of_python() {
    survive_garbling(&start_python(Path::new("/usr/bin/python3"), &[]), 2);
}

#[test]
fn fuzz_a_heap_of_go() {
    survive_garbling(&start_go(&Scratch::new(), Path::new("go"), "-s -w"), 4);
}

#[test]
fn with_a_page_in_swap_nothing_is_unreachable() {
    let known = Known::start(&mut known_c(&Scratch::new(), &[]));
    let process = open(&known);
    let snapshot = process.snapshot();
    let mut regions = snapshot.regions.iter();
    let shared = regions.find(|region| region.name.starts_with("/dev/zero"));
    let resident = &snapshot.pages.as_ref().unwrap().resident;
    let page: Runs = resident.within(shared.unwrap().range()).collect();
    assert_eq!(page.bytes(), snapshot.page_size);
    let holders = find(&Swapped::new(&process, &page), &()).unwrap();
    let unheld =
        ["unreachable", "globals/[shared memory]"].map(|path| known.truth[path].as_u64().unwrap());
    assert_eq!(holders.retained_under("unreachable"), 0);
    assert_eq!(
        holders.retained_under("unexplained"),
        unheld.iter().sum::<u64>()
    );
    assert!(holders.notes[0].contains("in swap"), "{:?}", holders.notes);
}
