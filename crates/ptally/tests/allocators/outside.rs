//! `ptally explain PID` and `ptally map PID` on a known heap.

use crate::support::{Running, Scratch, assert_near, at_rest, stdout_of};
use crate::{Allocator, Truth, assert_explained, counter_by_terms, explain, system_library};
use ptally_ledger::Explanation;
#[cfg(target_arch = "x86_64")]
use ptally_process::{Address, Pid};
use std::io::Write;

/// libc and libstdc++ have a few blocks of their own, the largest of them 72 KiB.
const OTHER_BLOCKS: u64 = 16;

struct Program {
    running: Running,
    truth: Truth,
    scratch: Scratch,
}

impl Program {
    fn start(allocator: &Allocator, flags: &[&str], options: &[(&str, &str)]) -> Self {
        let scratch = Scratch::new();
        let program = scratch.compile("any_allocator.c", "program", flags);
        let mut command = scratch.command(program, &[]);
        command
            .env("LD_PRELOAD", &allocator.library)
            .envs(options.iter().copied());
        let mut running = Running::start(&mut command);
        let truth = Truth::parse(&running.line());
        Self {
            running,
            truth,
            scratch,
        }
    }

    fn tell(&mut self, command: &[u8]) {
        self.running
            .child
            .stdin
            .as_ref()
            .unwrap()
            .write_all(command)
            .unwrap();
        self.running.line();
    }

    fn ledger(&self) -> Explanation {
        explain(&[&self.running.pid()])
    }
}

fn check_split(allocator: &Allocator, program: &Program) -> Explanation {
    let (ledger, truth) = (program.ledger(), &program.truth);
    let heap = allocator.heap_in(&ledger);
    assert_explained(allocator.name, &ledger, 1);
    assert_eq!(ledger.overlaps, []);
    let expected = truth.blocks..truth.blocks + OTHER_BLOCKS;
    assert!(
        expected.contains(&heap.live_blocks),
        "{} is not in {expected:?}",
        heap.live_blocks
    );
    // scudo's malloc_usable_size is the requested size, without the rest of the block.
    match allocator.name.starts_with("scudo") {
        true => assert!((truth.requested..truth.counter).contains(&heap.live)),
        false => assert_near("live bytes", heap.live, truth.usable, 1.0),
    }
    if truth.counter > 0 {
        let counter = heap.counter.as_ref().unwrap();
        assert_eq!(counter.value, Some(truth.counter));
        assert_near(
            "the terms' sum",
            counter_by_terms(heap.live, counter),
            truth.counter,
            0.1,
        );
    }
    for row in ["heap/free/cached", "heap/free/fragmented", "heap/metadata"] {
        assert!(ledger.resident_under(row) > 0, "{row} is empty");
    }
    ledger
}

/// Checks the split, then the predicted release against what the kernel gets back.
fn check(allocator: Allocator, flags: &[&str], options: &[(&str, &str)]) {
    let mut program = Program::start(&allocator, flags, options);
    let before = check_split(&allocator, &program);
    program.tell(b"p");
    let released = before.anonymous.saturating_sub(program.ledger().anonymous);
    let predicted = allocator.heap_in(&before).predicted_release;
    crate::assert_release(predicted, released);
    let advised = before
        .findings
        .iter()
        .any(|finding| finding.bytes == predicted);
    assert!(
        advised || predicted < before.rss / 50,
        "{:?}",
        before.findings
    );
}

#[test]
fn jemalloc() {
    check(Allocator::jemalloc(), &[], &[]);
}

#[test]
fn mimalloc() {
    check(Allocator::mimalloc(), &[], &[]);
}

#[test]
fn tcmalloc() {
    check(Allocator::tcmalloc(), &[], &[]);
}

#[test]
fn scudo() {
    check(Allocator::scudo(), &[], &[]);
}

#[test]
fn scudo_in_androids_configuration() {
    check(Allocator::android_scudo(), &[], &[]);
}

#[test]
fn jemalloc_built_into_a_stripped_program() {
    let archive = system_library("libjemalloc_pic.a");
    let built_in = Allocator {
        name: "jemalloc 5.3",
        ..Allocator::glibc()
    };
    check(built_in, &["-s", archive.to_str().unwrap(), "-lm"], &[]);
}

#[test]
fn scudo_built_into_a_stripped_program() {
    let archive = Allocator::scudo().library.with_extension("a");
    let flags = [
        "-s",
        "-Wl,--whole-archive",
        archive.to_str().unwrap(),
        "-Wl,--no-whole-archive",
    ];
    check(
        Allocator {
            name: "scudo",
            ..Allocator::glibc()
        },
        &flags,
        &[],
    );
}

#[test]
fn options_that_change_an_allocators_layout() {
    for (allocator, option) in [
        (
            Allocator::jemalloc(),
            ("MALLOC_CONF", "thp:always,metadata_thp:always"),
        ),
        (
            Allocator::jemalloc(),
            ("MALLOC_CONF", "retain:false,narenas:1,tcache_max:1048576"),
        ),
        (Allocator::jemalloc(), ("MALLOC_CONF", "hpa:true")),
        (Allocator::tcmalloc(), ("TCMALLOC_SKIP_SBRK", "true")),
        (
            Allocator::mimalloc(),
            ("MIMALLOC_RESERVE_OS_MEMORY", "1GiB"),
        ),
        (
            Allocator::scudo(),
            (
                "SCUDO_OPTIONS",
                "quarantine_size_kb=4096:thread_local_quarantine_size_kb=64:quarantine_max_chunk_size=2048",
            ),
        ),
    ] {
        println!("{option:?}");
        check_split(&allocator, &Program::start(&allocator, &[], &[option]));
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "scripts/test-conda runs it"]
fn other_releases() {
    for (name, library) in [
        ("jemalloc 5.2", "libjemalloc.so.2"),
        ("gperftools tcmalloc", "libtcmalloc_minimal.so.4"),
        (
            "scudo",
            "clang/19/lib/linux/libclang_rt.scudo_standalone-x86_64.so",
        ),
    ] {
        println!("{library}");
        check(
            Allocator::new(name, crate::installed("libraries/lib").join(library)),
            &[],
            &[],
        );
    }
}

/// From 5.3.1 a large block is whole pages, with or without an extra one.
#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "scripts/test-conda runs it"]
fn jemalloc_with_large_blocks_of_any_size() {
    let library = crate::installed("newer/lib/libjemalloc.so.2");
    for options in [
        "",
        "cache_oblivious:false",
        "disable_large_size_classes:false",
    ] {
        let allocator = Allocator::new("jemalloc 5.3", library.clone());
        check(allocator, &[], &[("MALLOC_CONF", options)]);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "scripts/test-conda runs it"]
fn gperftools_2_18() {
    let library = crate::installed("newer/lib/libtcmalloc_minimal.so.4");
    check(Allocator::new("gperftools tcmalloc", library), &[], &[]);
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "scripts/test-conda runs it"]
fn mimalloc_3() {
    for library in crate::MIMALLOC_3.map(crate::installed) {
        let path = library.display().to_string();
        println!("{path}");
        let flags = [&crate::MIMALLOC_ENTRY_POINTS[..], &[&path]].concat();
        check(Allocator::new("mimalloc 3", library), &flags, &[]);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "scripts/test-conda runs it"]
fn the_mimallocs_of_later_debians_agree_with_their_visitors() {
    for (library, version) in ["trixie", "sid"].map(crate::libraries::debian_mimalloc) {
        let allocator = Allocator::new("mimalloc 3", library.clone());
        let scratch = Scratch::new();
        let program = scratch.compile("mimalloc_visits.c", "program", &[library.to_str().unwrap()]);
        let mut running = Running::start(scratch.command(program, &[]).env("LD_PRELOAD", &library));
        let own: serde_json::Value = serde_json::from_str(&running.line()).unwrap();
        let ledger = explain(&[&running.pid()]);
        assert_explained(&version, &ledger, 1);
        let heap = allocator.heap_in(&ledger);
        assert_near(&version, heap.live, own["used"].as_u64().unwrap(), 0.5);
        assert_near(
            &version,
            heap.live_blocks,
            own["blocks"].as_u64().unwrap(),
            0.05,
        );
        check(allocator, &[], &[]);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "scripts/test-conda runs it"]
fn an_unknown_release_gives_coarser_rows_and_says_so() {
    let library = crate::installed(crate::MIMALLOC_3[0]);
    let allocator = Allocator::new("mimalloc (unknown version)", library);
    let mut flags = crate::MIMALLOC_ENTRY_POINTS.to_vec();
    flags.push(allocator.library.to_str().unwrap());
    let program = Program::start(&allocator, &flags, &[]);
    let real = &ptally_os::open(Pid(program.running.child.id())).unwrap();
    // Spoils the page map: a record lies in an arena, and the entries that point to it do not.
    let map = ptally_ledger::map(real).regions;
    let arenas = map.iter().flat_map(|row| {
        let whole = row
            .parts
            .is_empty()
            .then(|| (row.region.range(), &row.label));
        let parts = row
            .parts
            .iter()
            .map(|part| (part.start..part.end, &part.label));
        parts
            .chain(whole)
            .filter(|(_, label)| *label == "mimalloc arena")
    });
    let arenas: ptally_process::Runs = arenas.map(|(range, _)| range).collect();
    let distort =
        |at: u64, word: u64| match (arenas.run_at(Address(at)), arenas.run_at(Address(word))) {
            (None, Some(_)) => 0,
            _ => word,
        };
    let ledger = ptally_fuzz::Distorted { real, distort }.ledger();
    assert!(allocator.heap_in(&ledger).resident > program.truth.requested);
    assert!(ledger.resident_under("heap/unsplit") > program.truth.requested);
    assert!(ledger.unexplained() < ledger.rss / 100);
    let is_about_layout = |note: &String| note.contains("nothing is laid out as in");
    assert!(
        ledger.notes.iter().any(is_about_layout),
        "{:?}",
        ledger.notes
    );
}

#[test]
fn the_map_names_each_allocators_regions() {
    for (allocator, labels) in [
        (
            Allocator::jemalloc(),
            ["jemalloc arena 0", "jemalloc metadata"],
        ),
        (
            Allocator::mimalloc(),
            ["mimalloc segment", "mimalloc thread data"],
        ),
        (
            Allocator::tcmalloc(),
            ["tcmalloc page heap", "tcmalloc metadata"],
        ),
        (
            Allocator::scudo(),
            ["scudo 64 B blocks", "scudo large block"],
        ),
    ] {
        let program = Program::start(&allocator, &[], &[]);
        let map = stdout_of(&mut program.scratch.ptally(&["map", &program.running.pid()]));
        assert!(
            labels.iter().all(|label| map.contains(label)),
            "{labels:?} in\n{map}"
        );
    }
}

#[test]
fn only_the_allocator_in_use_is_reported() {
    let ledger = Program::start(&Allocator::glibc(), &[], &[]).ledger();
    let names: Vec<_> = ledger.heaps.iter().map(|heap| &heap.allocator).collect();
    assert_eq!(names, ["glibc malloc"]);
    assert_eq!(ledger.notes, [""; 0]);
}

#[test]
fn a_changing_heap_keeps_its_owner() {
    for allocator in Allocator::all() {
        let mut program = Program::start(&allocator, &[], &[]);
        program.tell(b"c");
        for _ in 0..3 {
            let ledger = program.ledger();
            // Two of the four threads' blocks never move.
            assert!(allocator.heap_in(&ledger).live > program.truth.requested / 3);
        }
    }
}

#[test]
fn corrupt_free_lists_end_the_walk_of_their_own_pages_only() {
    for allocator in Allocator::all() {
        let mut program = Program::start(&allocator, &[], &[]);
        program.tell(b"x");
        let ledger = at_rest(&program.running.pid(), || program.ledger());
        assert!(allocator.heap_in(&ledger).live > program.truth.requested / 4 * 3);
        assert!(ledger.unexplained() < ledger.rss / 100);
        // Nothing is swapped out, and the program waits.
        let blames = |note: &String| note.contains("swap") || note.contains("changing");
        assert!(!ledger.notes.iter().any(blames), "{:?}", ledger.notes);
    }
}

#[test]
fn a_heap_of_several_gigabytes_is_found_whole() {
    let scratch = Scratch::new();
    let program = scratch.compile("wide_heap.c", "program", &[]);
    for allocator in Allocator::all() {
        let mut command = scratch.command(&program, &[]);
        let mut running = Running::start(command.env("LD_PRELOAD", &allocator.library));
        let left: u64 = running.line().trim().parse().unwrap();
        let ledger = explain(&[&running.pid()]);
        let found = allocator.heap_in(&ledger).live_blocks;
        assert!(
            (left..left + OTHER_BLOCKS).contains(&found),
            "{}: {found} blocks of {left}",
            allocator.name
        );
    }
}
