//! Real runtimes, seen through reads that garble their memory. The processes are left as they are.

use crate::support::target_source;
use crate::{Explained, go, jvm};
use ptally_ledger::{Explanation, Region, Snapshot, Target};
use std::path::Path;
use std::process::Command;

/// A process in which `distort(address, word)` is read in place of each word.
struct Distorted<'a, F> {
    real: &'a dyn Target,
    distort: F,
}

impl<F: Fn(u64, u64) -> u64> Target for Distorted<'_, F> {
    fn snapshot(&self) -> &Snapshot {
        self.real.snapshot()
    }

    fn read_memory(&self, address: u64, buffer: &mut [u8]) -> bool {
        let is_read = self.real.read_memory(address, buffer);
        for (at, word) in (address..).step_by(8).zip(buffer.as_chunks_mut().0) {
            *word = (self.distort)(at, u64::from_le_bytes(*word)).to_le_bytes();
        }
        is_read
    }

    fn read_file(&self, region: &Region, offset: u64, buffer: &mut [u8]) -> bool {
        self.real.read_file(region, offset, buffer)
    }
}

fn ledger(of: &Explained, distort: impl Fn(u64, u64) -> u64) -> Explanation {
    let real = &ptally_os::open(of.running.child.id()).unwrap();
    let ledger = ptally_ledger::explain(&Distorted { real, distort }, &Default::default());
    assert_eq!(ledger.resident_under(""), ledger.rss);
    ledger
}

/// The debug build panics on any overflow, and a walk without a bound would never end.
fn survives_garbling(runtime: &Explained) {
    for (seed, one_in) in (0..).zip([30, 300, 3000]) {
        ledger(runtime, |at, word| {
            let noise = (at ^ seed << 48)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(31)
                .wrapping_mul(0xbf58_476d_1ce4_e5b9)
                >> 16;
            let garbled = [
                0,
                u64::MAX,
                u64::MAX - 4095,
                at,
                at - 8,
                word ^ 1 << (noise >> 32 & 63),
                word << 8,
                1 << 40,
            ];
            if noise.is_multiple_of(one_in) {
                garbled[(noise >> 24) as usize % garbled.len()]
            } else {
                word
            }
        });
    }
}

fn node() -> Explained {
    Explained::start(
        Command::new("node")
            .args(["--expose-gc", "--no-memory-reducer"])
            .arg(target_source("held_objects.js")),
    )
}

#[test]
fn garbled_python_still_adds_up() {
    survives_garbling(&Explained::start(
        Command::new("/usr/bin/python3").arg(target_source("held_objects.py")),
    ));
}

#[test]
fn garbled_node_still_adds_up() {
    survives_garbling(&node());
}

#[test]
fn garbled_go_still_adds_up() {
    survives_garbling(&go::start(Path::new("go"), "-s"));
}

#[test]
fn garbled_jvms_still_add_up() {
    let scratch = jvm::compiled();
    for collector in jvm::COLLECTORS {
        survives_garbling(&jvm::start(&scratch, Path::new("java"), collector, &[]));
    }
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
