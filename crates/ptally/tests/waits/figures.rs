//! The time and the reason of each wait.

use crate::support::{assert_near, stdout_of, target_source};
use crate::{Engine, Place, RECORD, sum_of};

const KINDS: [(&str, &str); 8] = [
    ("in_nap", "[sleep]"),
    ("in_contended", "[lock]"),
    ("in_signalled", "[condition]"),
    ("in_receive", "[socket]"),
    ("in_events", "[socket]"),
    ("in_fifo", "[pipe]"),
    ("in_file", "[lock]"),
    ("in_parent", "[child]"),
];

#[test]
fn each_kind_of_wait_has_its_time_and_its_reason() {
    for (engine, flags) in [
        (Engine::Switches, &["-O0"][..]),
        (
            Engine::Switches,
            &["-O2", "-static", "-fno-optimize-sibling-calls"],
        ),
        (Engine::Procfs, &["-O1", "-fno-omit-frame-pointer"]),
    ] {
        let recorded = Place::new(flags).record(engine, &["sh", "-c", "./waits kinds; true"]);
        for (function, reason) in KINDS {
            recorded.assert_waited(function, reason);
            assert_eq!(
                recorded.sum(&["[truncated]", function]),
                0,
                "{}",
                recorded.folded
            );
        }
        // The frame of `alloca` is crossed only if a callee saved its frame pointer.
        let all = recorded.sum(&["with_alloca;"]);
        assert_near(
            "alloca",
            all,
            sum_of(&recorded.measured, &["in_alloca"]),
            5.0,
        );
        let ways = ["in_alloca;with_alloca;", "[truncated];with_alloca;"];
        assert_eq!(
            ways.map(|way| recorded.sum(&[way])).iter().sum::<u64>(),
            all
        );
    }
}

#[test]
fn alone_thousands_of_short_waits_keep_their_time_beside_a_long_one() {
    let recorded = Place::new(&[]).record(Engine::Switches, &["./waits", "short"]);
    for function in ["brief", "longer", "in_once"] {
        recorded.assert_waited(function, "[sleep]");
    }
}

#[test]
fn threads_that_share_a_cpu_wait_for_it() {
    let place = Place::new(&[]);
    for engine in [Engine::Switches, Engine::Procfs] {
        let recorded = place.record(engine, &["./waits", "rivals"]);
        let query = "SELECT metric || ' ' || sum(value) FROM metric_by_stack \
            WHERE function IN ('[running]', '[waiting for a CPU]') GROUP BY metric";
        let totals = place.ptally(&["sql", "r.ptally", query, "--csv"]);
        let totals = totals.split_once('\n').unwrap().1;
        assert_near("running", sum_of(totals, &["running"]), 400_000_000, 5.0);
        // They also queue before they begin to measure.
        let (queued, measured) = (
            sum_of(totals, &["wait"]),
            sum_of(&recorded.measured, &["rival"]),
        );
        assert!(queued > measured / 100 * 95, "{queued} of {measured}");
    }
}

#[test]
fn source_frames_name_the_waits_of_python_java_javascript_and_go() {
    let place = Place::new(&[]);
    let source = |name| {
        target_source(&format!("waits/{name}"))
            .display()
            .to_string()
    };
    stdout_of(
        &mut place
            .0
            .command("javac", &["-d", ".", &source("Waits.java")]),
    );
    stdout_of(&mut place.0.command(
        "go",
        &["build", "-o", "go_waits", &source("go_waits/main.go")],
    ));
    for (command, kinds) in [
        (&["/usr/bin/python3", &source("waits.py")][..], &KINDS[..3]),
        (&["java", "Waits"], &KINDS[..3]),
        (&["node", &source("waits.js")], &KINDS[2..3]),
        (&["./go_waits"], &KINDS[..1]),
    ] {
        let recorded = place.read(stdout_of(place.0.ptally(&RECORD).args(command)));
        for (function, reason) in kinds {
            recorded.assert_waited(function, reason);
        }
    }
}
