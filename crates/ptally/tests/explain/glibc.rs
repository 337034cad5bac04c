//! glibc's heap against `malloc_usable_size`, `mallinfo2` and what `malloc_trim` returns.

use crate::support::{Scratch, assert_near};
use crate::{Ledger, MIB, Target, number};

/// What the C library allocates for itself: thread vectors, and stdio in a static build.
const LIBRARYS_OWN: u64 = 8192;
/// Loader pages that nothing points to.
const SMALL_CHANGE: u64 = 32 << 10;

/// Checks all that `known_heap.c` knows about itself.
#[track_caller]
fn check(target: Target, also_unexplained: u64) -> Ledger {
    let mut target = target.settled();
    let ledger = target.ledger();
    assert_eq!(ledger.rss(), target.kernel("smaps_rollup", "Rss"));
    assert_eq!(ledger.0["notes"], serde_json::json!([]));
    assert_eq!(ledger.0["overlaps"], serde_json::json!([]));

    let within = |what: &str, actual: u64, truth: u64, slack: u64| {
        assert!(
            (truth..=truth + slack).contains(&actual),
            "{what}: {actual}, but the truth is {truth}"
        );
    };
    within(
        "live bytes",
        ledger.heap("live"),
        target.truth("usable"),
        LIBRARYS_OWN,
    );
    within(
        "live blocks",
        ledger.heap("live_blocks"),
        target.truth("blocks"),
        16,
    );
    within(
        "unexplained",
        ledger.under("unexplained"),
        target.truth("raw") + also_unexplained,
        SMALL_CHANGE,
    );
    within("unsplit", ledger.under("heap/unsplit"), 0, SMALL_CHANGE);
    // With huge pages on `always`, one of them may reach into the untouched block.
    assert_near(
        "not resident",
        ledger.heap("not_resident"),
        target.truth("untouched"),
        7.0,
    );

    let counter = &ledger.0["reconciliation"]["counter"];
    assert_eq!(number(&counter["value"]), target.truth("counter"));
    let unaccounted = crate::list(&counter["terms"])
        .iter()
        .find(|term| term["name"] == "not accounted for");
    within(
        "not accounted for",
        unaccounted.map_or(0, |term| term["bytes"].as_i64().unwrap().unsigned_abs()),
        0,
        256,
    );

    assert_near(
        "predicted release",
        ledger.heap("predicted_release"),
        target.ask(),
        1.0,
    );
    ledger
}

fn known_heap(args: &[&str]) -> Target {
    Target::start("known_heap.c", &[], args)
}

#[test]
fn a_fragmented_heap_in_several_arenas() {
    let ledger = check(known_heap(&["3", "20000"]), 0);
    assert_near(
        "releasable",
        ledger.under("heap/free/releasable"),
        ledger.heap("predicted_release"),
        2.0,
    );
    assert!(ledger.says("findings", "malloc_trim") && ledger.says("findings", "MALLOC_ARENA_MAX"));
}

#[test]
fn a_thread_arena_of_several_heaps() {
    check(known_heap(&["1", "180000"]), 0);
}

#[test]
fn fastbins_in_address_order_and_in_none() {
    for variant in ["fast", "shuffled"] {
        let target = known_heap(&["1", "300000", variant]);
        let fast = target.truth("fast");
        // The row leaves out the chunks' headers, and has the thread caches as well.
        assert_near(
            variant,
            check(target, 0).under("heap/free/cached"),
            fast * 9 / 10,
            3.0,
        );
    }
}

#[test]
fn memory_that_the_program_took_with_sbrk_is_not_heap() {
    check(known_heap(&["0", "20000", "sbrk"]), MIB);
}

#[test]
fn a_main_arena_that_went_on_without_brk() {
    check(known_heap(&["0", "20000", "no-brk"]), 0);
}

#[test]
fn a_static_stripped_build() {
    check(
        Target::start("known_heap.c", &["-static", "-s"], &["2", "20000"]),
        0,
    );
}

#[test]
fn tuned_limits() {
    let scratch = Scratch::new();
    let mut command = scratch.command(
        scratch.compile("known_heap.c", "target", &["-no-pie"]),
        &["2", "20000"],
    );
    command.env(
        "GLIBC_TUNABLES",
        "glibc.malloc.tcache_count=100:glibc.malloc.mmap_max=999:glibc.malloc.arena_max=2",
    );
    check(Target::run(command, scratch), 0);
}

#[test]
fn huge_pages() {
    let scratch = Scratch::new();
    let mut command = scratch.command(
        scratch.compile("known_heap.c", "target", &[]),
        &["2", "20000"],
    );
    command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
    let target = Target::run(command, scratch).settled();
    // The kernel may join small pages at any time, but it has no cause to split any.
    let before = target.kernel("smaps_rollup", "AnonHugePages");
    let ledger = target.ledger();
    assert!(
        (before..=target.kernel("smaps_rollup", "AnonHugePages"))
            .contains(&number(&ledger.0["huge"]))
    );
    assert_near(
        "unexplained",
        ledger.under("unexplained"),
        target.truth("raw"),
        1.0,
    );
    assert_near("live", ledger.heap("live"), target.truth("usable"), 0.1);
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "scripts/test-conda runs it"]
fn other_releases() {
    for version in ["2.17", "2.28", "2.34", "2.39"] {
        let flags = crate::support::glibc_flags(version);
        for args in [&["2", "20000"][..], &["1", "100000", "fast"]] {
            println!("glibc {version} {args:?}");
            let target = Target::start("known_heap.c", &flags.each_ref().map(String::as_str), args);
            let maps = std::fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap();
            assert!(maps.contains(&format!("glibc/{version}/")));
            assert!(check(target, 0).under("stacks/filler") > 0);
        }
    }
}

#[test]
fn reading_leaves_the_target_as_it_was() {
    // The child shares every page with the target, and reading must not give either a copy.
    let target = known_heap(&["1", "20000", "fork"]).settled();
    let state = || {
        let shared = target.kernel("smaps_rollup", "Shared_Dirty") / MIB;
        [
            target.kernel("smaps_rollup", "Rss"),
            target.kernel("status", "VmPTE"),
            shared,
        ]
    };
    let before = state();
    assert!(before[2] > 30);
    assert_near(
        "live",
        target.ledger().heap("live"),
        target.truth("usable"),
        0.1,
    );
    assert_eq!(state(), before);
}
