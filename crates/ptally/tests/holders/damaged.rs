//! Real processes, seen through reads that change or hide their memory.

use crate::Known;
use crate::native::known_c;
use crate::runtimes::{start_go, start_python};
use crate::support::Scratch;
use ptally_holders::find;
use ptally_process::{Address, AddressRange, Pid, Region, Runs, Snapshot, Target};
use std::ops::Range;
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

/// A process with one page in swap, which must not be read.
struct Swapped(ptally_os::LiveProcess, Snapshot, Range<Address>);

impl Target for Swapped {
    fn snapshot(&self) -> &Snapshot {
        &self.1
    }

    fn read_memory(&self, address: Address, buffer: &mut [u8]) -> bool {
        assert!(address >= self.2.end || address + buffer.len() as u64 <= self.2.start);
        self.0.read_memory(address, buffer)
    }

    fn read_file(&self, region: &Region, offset: u64, buffer: &mut [u8]) -> bool {
        self.0.read_file(region, offset, buffer)
    }
}

#[test]
fn with_a_page_in_swap_nothing_is_unreachable() {
    let known = Known::start(&mut known_c(&Scratch::new(), &[]));
    let process = open(&known);
    let mut snapshot = process.snapshot().clone();
    let shared = snapshot
        .regions
        .iter()
        .find(|region| region.name.starts_with("/dev/zero"));
    let pages = snapshot.pages.as_mut().unwrap();
    let page = pages
        .resident
        .within(shared.unwrap().range())
        .next()
        .unwrap();
    assert_eq!(page.size(), snapshot.page_size);
    pages.swapped = Runs::from_iter([page.clone()]);
    pages.resident = pages
        .resident
        .iter()
        .flat_map(|run| pages.swapped.gaps(run))
        .collect();
    let holders = find(&Swapped(process, snapshot, page), &()).unwrap();
    let unheld =
        ["unreachable", "globals/[shared memory]"].map(|path| known.truth[path].as_u64().unwrap());
    assert_eq!(holders.retained_under("unreachable"), 0);
    assert_eq!(
        holders.retained_under("unexplained"),
        unheld.iter().sum::<u64>()
    );
    assert!(holders.notes[0].contains("in swap"), "{:?}", holders.notes);
}
