//! What was not seen is never a pass or a headline, and what was seen still passes.

use crate::support::{Scratch, eventually, stdout_of};
use crate::{expect, run, two_builds};
use std::process::Stdio;

/// A folder with `run.ptally`, a recording of one scenario of `out_of_sight.c`. Each has 40 MiB.
fn recorded(flags: &str, scenario: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("out_of_sight.c", "app", &[]);
    let line = format!("record -q {flags} -o run.ptally ./app {scenario}");
    expect(&scratch, &line, 0, "");
    scratch
}

fn edit(scratch: &Scratch, file: &str, sql: &str) {
    stdout_of(&mut scratch.command("sqlite3", &[file, sql]));
}

#[track_caller]
fn assert_never_passes(scratch: &Scratch, budget: &str) {
    let (code, text) = run(scratch, &format!("check run.ptally --max {budget}"));
    assert!(code != 0 && !text.contains("ok "), "{budget}: {text}");
}

#[test]
fn a_heap_that_the_hooks_missed_is_no_pass_and_no_headline() {
    for (flags, scenario) in [
        ("--exact", "other_malloc"),
        ("-e heap", "other_malloc"),
        ("-e heap", "break"),
    ] {
        let scratch = recorded(flags, scenario);
        let missed = "the hooks did not see 4";
        for total in ["peak-heap", "live", "allocated"] {
            expect(
                &scratch,
                &format!("check run.ptally --max {total}=1G"),
                2,
                missed,
            );
        }
        expect(&scratch, "check run.ptally --max rss=1G", 0, "ok");
        for view in ["report", "explain", "diff"] {
            let (_, text) = run(&scratch, &format!("{view} run.ptally"));
            let claims = ["peak heap", "100.0%  of the live heap"];
            assert!(
                text.contains(missed) && !claims.iter().any(|claim| text.contains(claim)),
                "{view} of {scenario}: {text}"
            );
        }
        expect(
            &scratch,
            "explain run.ptally --json",
            0,
            r#""kind":"unseen-heap""#,
        );
    }
}

#[test]
fn the_end_of_a_killed_program_is_not_its_last_walk() {
    let scratch = Scratch::new();
    let script =
        "import os, time; time.sleep(.3); kept = b'x' * (150 << 20); os.kill(os.getpid(), 9)";
    let record = [
        "record",
        "-q",
        "-o",
        "run.ptally",
        "/usr/bin/python3",
        "-c",
        script,
    ];
    scratch.ptally(&record).status().unwrap();
    assert_never_passes(&scratch, "rss=100M --at end");
    assert_never_passes(&scratch, "heap=100M --at end");
}

#[test]
fn a_burst_of_mapped_memory_counts_toward_the_row_that_a_walk_would_give_it() {
    let shared = "import mmap; m = mmap.mmap(-1, 100 << 20); m[::4096] = b'x' * 25600; m.close()";
    let objects = "kept = [(n, n + 1) for n in range(1200000)]; del kept";
    let [shared_later, objects_later] =
        [shared, objects].map(|burst| format!("big = 250; b'x' * (big << 20); {burst}"));
    for (script, budget) in [
        (shared, "shared=50M"),
        (objects, "runtime/python=80M"),
        (&shared_later, "shared=50M"),
        (&objects_later, "runtime/python=80M"),
    ] {
        let scratch = Scratch::new();
        let record = [
            "record",
            "-q",
            "-o",
            "run.ptally",
            "/usr/bin/python3",
            "-c",
            script,
        ];
        stdout_of(&mut scratch.ptally(&record));
        assert_never_passes(&scratch, budget);
        assert_ne!(run(&scratch, "check run.ptally --max files=50M").0, 1);
    }
}

#[test]
fn own_mappings_pass_only_if_they_fit_in_the_budget_too() {
    let scratch = recorded("--exact", "mappings");
    for (budget, code, words) in [
        ("peak-heap=39M", 2, "in mappings of its own"),
        ("heap/live=39M", 2, "in mappings of its own"),
        ("peak-heap=41M", 0, "at most 40.0 MiB"),
        ("allocated=1G", 2, "in mappings of its own"),
        ("mapped=41M", 0, "ok"),
        ("mapped=39M", 1, "OVER"),
    ] {
        expect(
            &scratch,
            &format!("check run.ptally --max {budget}"),
            code,
            words,
        );
    }
}

#[test]
fn missed_frees_are_no_failure() {
    let scratch = recorded("--exact", "other_free");
    expect(
        &scratch,
        "check run.ptally --max live=10M",
        2,
        "missed frees",
    );
    let (_, text) = run(&scratch, "report run.ptally");
    assert!(
        text.contains("warning: the hooks missed frees") && !text.contains("100.0%  of the live"),
        "{text}"
    );
}

#[test]
fn a_burst_or_a_killed_child_never_passes_below_its_size() {
    for scenario in ["burst", "killed_child"] {
        let scratch = recorded("-e heap", scenario);
        for budget in ["rss=35M", "heap/live=35M", "heap=35M", "peak-heap=35M"] {
            assert_never_passes(&scratch, budget);
        }
        assert_never_passes(&scratch, "rss=35M --at peak");
    }
}

#[test]
fn the_peak_is_the_kernels_though_no_ledger_has_it() {
    let scratch = recorded("--exact", "burst");
    edit(
        &scratch,
        "run.ptally",
        "DELETE FROM ledger WHERE reason != 'end'; UPDATE process SET peak_rss = 50 << 20",
    );
    for (line, code, words) in [
        ("check run.ptally --at peak --max rss=49M", 1, "50.0 MiB of"),
        ("check run.ptally --max rss=50M", 0, "ok"),
        (
            "check run.ptally --max stacks=20M",
            2,
            "more than its ledgers",
        ),
        ("check run.ptally --max heap/live=50M", 0, "ok"),
        ("check run.ptally --at end --max heap/live=1M", 0, "ok"),
        ("explain run.ptally --at peak", 0, "RSS peaked at 50.0 MiB"),
        ("report run.ptally", 0, "peak RSS      50.0 MiB"),
        ("diff run.ptally --to peak", 0, "at its peak of 50.0 MiB"),
    ] {
        expect(&scratch, line, code, words);
    }
}

#[test]
fn a_carried_ledger_is_the_peak_and_says_how_it_is_known() {
    let scratch = recorded("--exact", "burst");
    let carry = r#"DELETE FROM ledger WHERE reason != 'end'; UPDATE process SET peak_rss = 50 << 20;
        INSERT INTO ledger SELECT 99, upid, ts - 1, 'peak', 50 << 20, 0, 0,
            '{"rss": 52428800, "carried_from": 2097152}', regions FROM ledger;
        INSERT INTO ledger_entry VALUES (99, 'heap/live/requested', 40 << 20, 0, 'estimated', NULL),
            (99, 'unexplained', 10 << 20, 0, 'counted', NULL)"#;
    edit(&scratch, "run.ptally", carry);
    let how = "the nearest walk, of 2.0 MiB, carried forward";
    for (line, code, words) in [
        ("explain run.ptally --at peak", 0, "50.0 MiB 100.0%"),
        ("explain run.ptally --at peak", 0, how),
        ("report run.ptally", 0, "Ledger at the peak"),
        ("diff run.ptally --from peak", 0, how),
        ("map run.ptally --at peak", 0, "libc.so"),
        ("check run.ptally --max heap/live=39M", 1, "estimated"),
        ("check run.ptally --max heap/live=45M", 2, "10.0 MiB more"),
        ("check run.ptally --max heap/live=50M", 0, "ok"),
        ("check run.ptally --max unexplained=5M", 2, "10.0 MiB more"),
        ("check run.ptally --at 0s --max rss=20M", 0, "ok"),
    ] {
        expect(&scratch, line, code, words);
    }
}

#[test]
fn a_program_that_outlives_the_recording_never_passes() {
    let scratch = Scratch::new();
    scratch.compile("out_of_sight.c", "app", &[]);
    for (file, command, why) in [
        ("daemon.ptally", &["./app", "daemon"][..], "still running"),
        (
            "early.ptally",
            &["--duration", "50ms", "cat"],
            "ended before the program",
        ),
    ] {
        let mut record = scratch.ptally(&["record", "-q", "-o", file]);
        let mut recorder = record.args(command).stdin(Stdio::piped()).spawn().unwrap();
        let check = format!("check {file} --max rss=1G");
        eventually("the recording is finished", || {
            let (code, text) = run(&scratch, &check);
            assert_eq!(code, 2, "{text}");
            text.contains(why)
        });
        drop(recorder.stdin.take());
        assert!(recorder.wait().unwrap().success());
        expect(
            &scratch,
            &format!("check {file} --max peak-heap=1G"),
            2,
            why,
        );
        expect(&scratch, &format!("check {file} --max rss=1k"), 1, "OVER");
    }
}

#[test]
fn every_view_says_first_that_a_recording_is_unfinished_and_names_an_oom_kill() {
    let scratch = two_builds(&[]);
    let set = |values: &str| {
        let sql = format!("REPLACE INTO metadata (name, int_value) VALUES {values}");
        edit(&scratch, "new.ptally", &sql);
    };
    let views = [
        "report new.ptally",
        "explain new.ptally",
        "diff old.ptally new.ptally",
        "check new.ptally --max rss=1G",
    ];
    set("('complete', 0), ('memory_limit', 256 << 20), ('memory_used', 250 << 20)");
    for view in views {
        let (_, text) = run(&scratch, view);
        let lines: Vec<_> = text.lines().collect();
        assert!(lines[0].contains("unfinished"), "{view}: {text}");
        assert!(
            lines[1].contains("most likely out of memory") && lines[1].contains("256.0 MiB"),
            "{view}: {text}"
        );
    }
    set("('memory_used', 20 << 20)");
    assert!(!run(&scratch, views[0]).1.contains("OOM"));
    // The program exited, so what the kernel killed was another's.
    set("('complete', 1), ('oom_kills', 1)");
    expect(&scratch, views[3], 0, "ok");
    edit(
        &scratch,
        "new.ptally",
        "UPDATE ledger SET reason = 'growth'",
    );
    for view in views {
        let (_, text) = run(&scratch, view);
        let first = text.lines().next().unwrap();
        assert!(
            first.contains("OOM killer ended a") && first.contains("256.0 MiB"),
            "{text}"
        );
    }
}

#[test]
fn lost_events_are_no_pass() {
    let scratch = two_builds(&[]);
    let lose = "REPLACE INTO metadata (name, int_value) VALUES ('heap_dropped', 7)";
    edit(&scratch, "new.ptally", lose);
    expect(
        &scratch,
        "check new.ptally --max live=1G",
        2,
        "lost heap events: 7",
    );
    expect(&scratch, "check new.ptally --max rss=1G", 0, "ok");
}

#[test]
fn a_sampled_figure_is_unknown_at_its_own_estimate() {
    let scratch = two_builds(&[]);
    expect(&scratch, "record -q -e heap -o run.ptally ./app", 0, "");
    let (_, text) = run(&scratch, "check run.ptally --max live=1G --json");
    let json: serde_json::Value = serde_json::from_str(&text).unwrap();
    let estimate = json["budgets"][0]["value"].as_u64().unwrap();
    for (budget, code) in [
        (format!("--max live={}", estimate + 1), 2),
        (format!("--max live={}", estimate - 1), 2),
        ("--max live=25M".to_owned(), 0),
        ("--max live=5M".to_owned(), 1),
        ("--baseline run.ptally --max-growth live=1%".to_owned(), 2),
        ("--baseline run.ptally --max-growth live=50%".to_owned(), 0),
    ] {
        expect(&scratch, &format!("check run.ptally {budget}"), code, "");
    }
}

#[test]
fn a_map_without_sizes_or_cut_short_is_no_pass() {
    let scratch = Scratch::new();
    let own = |name: &str| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap();
    let smaps = own("smaps");
    let cut = smaps.rfind("\nRss:").unwrap() + 3;
    for (name, text, code) in [
        ("whole", &smaps[..], 0),
        ("cut", &smaps[..cut], 2),
        ("sizeless", &own("maps"), 2),
    ] {
        std::fs::write(scratch.path(name), text).unwrap();
        expect(&scratch, &format!("check {name} --max rss=1G"), code, "");
    }
    expect(&scratch, "check cut --max rss=1k", 1, "OVER");
    expect(
        &scratch,
        "diff sizeless whole",
        1,
        "cannot compare sizeless",
    );
}

#[test]
fn ordinary_programs_pass() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("Makefile"), "all:\n\tls / | sort | wc -l\n").unwrap();
    for command in [
        &["make", "-s"][..],
        &[
            "/usr/bin/python3",
            "-c",
            "kept = [str(n) for n in range(100000)]",
        ],
    ] {
        let mut record = scratch.ptally(&["record", "-q", "--force", "-o", "run.ptally"]);
        stdout_of(record.args(command));
        let budgets = "rss=100M peak-heap=100M allocated=1G live=100M heap/live=100M";
        expect(
            &scratch,
            &format!("check run.ptally --max {budgets}"),
            0,
            "ok",
        );
    }
}
