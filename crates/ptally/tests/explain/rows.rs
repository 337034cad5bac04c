//! The rows outside the heap, and what the live bytes are.

use crate::support::{Scratch, assert_near, stdout_of, target_source};
use crate::{MIB, Target, list, number, ptally};

#[test]
fn stacks_are_named_and_split_at_the_stack_pointer() {
    let target = Target::start("stacks_and_classes.cpp", &["-s"], &[]).settled();
    let ledger = target.ledger();
    assert_near(
        "was deep",
        ledger.under("stacks/was\\deep/below-stack-pointer"),
        4 * MIB,
        2.0,
    );
    assert_near(
        "is deep",
        ledger.under("stacks/is-deep/in-use"),
        2 * MIB,
        2.0,
    );
    assert!(ledger.under("stacks/(ended, not joined)") > 0 && ledger.under("stacks/(cached)") > 0);
    // This stack lies in a block from malloc, and is counted once.
    assert_near("on the heap", ledger.under("stacks/on-heap"), MIB, 2.0);
    assert_eq!(ledger.heap("moved"), ledger.under("stacks/on-heap"));
    assert!(ledger.under("unexplained") * 100 < ledger.rss());

    let classes = list(&ledger.0["censuses"])
        .iter()
        .find(|census| census["title"] == "C++ objects by class");
    let count = |name: &str| {
        number(
            &list(&classes.unwrap()["rows"])
                .iter()
                .find(|row| row["name"] == name)
                .unwrap()["count"],
        )
    };
    assert_eq!(
        [count("shop::Order"), count("shop::Box<long>")],
        [50_000, 7_000]
    );

    for args in [&["explain", "--all"][..], &["map"]] {
        let text = stdout_of(ptally(args).arg(target.pid()));
        assert!(text.contains("\\x1b[2Jmaker") && !text.contains('\x1b'));
    }
}

#[test]
fn files_and_shared_memory_have_their_own_rows() {
    let target = Target::start("odd_mappings.c", &[], &["table"]).settled();
    let ledger = target.ledger();
    assert_eq!(ledger.rss(), target.kernel("smaps_rollup", "Rss"));
    for (path, mib) in [
        ("shared/memfd/frames\\0", 2),
        ("shared/anonymous", 3),
        ("shared/sysv", 1),
        ("files/table (deleted)/data/clean", 3),
        ("files/table (deleted)/data/dirty", 1),
        ("files/target/bss", 6),
        // The other half of that mapping is the zero page.
        ("unexplained", 4),
    ] {
        assert_near(path, ledger.under(path), mib * MIB, 1.0);
    }
    assert_eq!(
        number(&ledger.0["unexplained_ranges"][0]["start"]),
        target.truth("pieces")
    );
}

#[test]
fn python_is_explained() {
    let program = "import json, sys\nkept = [json.dumps([i] * (i % 300)) for i in range(40000)][::3]\nprint(0, flush=True)\nsys.stdin.read()";
    let scratch = Scratch::new();
    let mut command = scratch.command("python3", &["-c", program]);
    command.env("PYTHONMALLOC", "malloc");
    let ledger = Target::run(command, scratch).settled().ledger();
    assert!(
        ledger.under("unexplained") * 100 < ledger.rss(),
        "{}",
        ledger.0
    );
}

#[test]
fn musl_has_its_heap_and_stacks_read() {
    for linking in ["-pie", "-static"] {
        let scratch = Scratch::new();
        let flags = ["-O1", "-fno-builtin", "-s", linking, "-o", "target"];
        stdout_of(
            scratch
                .command("musl-gcc", &flags)
                .arg(target_source("known_heap.c")),
        );
        let target = Target::run(
            scratch.command(scratch.path("target"), &["2", "20000"]),
            scratch,
        )
        .settled();
        let ledger = target.ledger();
        assert_near(
            "blocks",
            ledger.heap("live_blocks"),
            target.truth("blocks"),
            0.2,
        );
        // musl's `malloc_usable_size` is the size asked for, which leaves out the slot's rounding.
        assert_near("live", ledger.heap("live"), target.truth("usable"), 1.5);
        assert_near(
            "unexplained",
            ledger.under("unexplained"),
            target.truth("raw"),
            1.0,
        );
        assert_eq!(ledger.under("heap/unsplit"), 0);
        assert!(ledger.under("stacks/filler/in-use") > 0);
    }
}
