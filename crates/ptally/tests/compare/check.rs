use crate::support::{Scratch, stdout_of};
use crate::{MIB, expect, save_ledger, two_builds};

#[test]
fn exit_codes_tell_within_over_and_could_not_check() {
    let scratch = two_builds(&[]);
    let growth = "--baseline old.ptally --max-growth";
    for (budgets, code, words) in [
        (format!("--max peak-heap={}", 15 * MIB), 0, "ok"),
        (
            format!("--max peak-heap={}", 15 * MIB - 1),
            1,
            "1 B too much",
        ),
        (
            "--max heap/live=16M rss=1G --max mmap/cache=0".into(),
            0,
            "no ledger has this row",
        ),
        ("--max heap=14M".into(), 1, "OVER"),
        ("--max rss=15M --json".into(), 1, r#""verdict":"over""#),
        (
            format!("{growth} live=9M"),
            0,
            "+9.0 MiB on the baseline's 6.0 MiB",
        ),
        (format!("{growth} live=150%"), 0, "ok"),
        (format!("{growth} live=149%"), 1, "OVER"),
        (format!("{growth} heap/live=8M"), 1, "OVER"),
        (
            "--max heap/lvie=1G".into(),
            2,
            "no ledger can have a row `heap/lvie`",
        ),
        ("--max heap=5%".into(), 2, "needs --max-growth"),
        ("--max heap".into(), 2, "write a budget like"),
        ("--max-growth heap=1M".into(), 2, "--baseline"),
        (
            "--max rss=1G --process other".into(),
            2,
            "no process `other`",
        ),
        ("--max rss=1G --at 1h".into(), 2, "ends after"),
        ("--json".into(), 2, "--max"),
    ] {
        expect(
            &scratch,
            &format!("check new.ptally {budgets}"),
            code,
            words,
        );
    }
    for (line, code, words) in [
        ("check --max rss=1G heap=14M new.ptally", 1, "OVER"),
        (
            "check --baseline old.ptally --max-growth live=9M new.ptally --max rss=1G",
            0,
            "ok",
        ),
        ("check --max rss=1G", 2, "nothing to check"),
    ] {
        expect(&scratch, line, code, words);
    }
    expect(
        &scratch,
        "check missing.ptally --max rss=1G",
        2,
        "cannot open",
    );
}

#[test]
fn an_unfinished_recording_can_be_over_but_never_within() {
    let scratch = two_builds(&[]);
    let unfinish = "UPDATE metadata SET int_value = 0 WHERE name = 'complete'";
    stdout_of(&mut scratch.command("sqlite3", &["new.ptally", unfinish]));
    expect(
        &scratch,
        "check new.ptally --max peak-heap=1G",
        2,
        "is not complete",
    );
    expect(&scratch, "check new.ptally --max peak-heap=1M", 1, "OVER");
}

#[test]
fn bytes_that_cannot_be_told_apart_are_never_a_pass() {
    let scratch = Scratch::new();
    save_ledger(
        &scratch,
        "outside.json",
        &[("heap/live", 900), ("heap/unsplit", 50)],
    );
    save_ledger(&scratch, "foreign.json", &[("unexplained", 900)]);
    for (line, code, words) in [
        ("outside.json --max heap/live=950", 0, "ok"),
        (
            "outside.json --max heap/live=949",
            2,
            "50 B in `heap/unsplit`",
        ),
        ("outside.json --max heap/live=899", 1, "OVER"),
        ("outside.json --max heap/unsplit=50", 0, "ok"),
        (
            "outside.json --max heap/live/rounding=100",
            2,
            "900 B in `heap/live`",
        ),
        ("outside.json --max peak-heap=1G", 2, "not a recording"),
        ("outside.json --max peak-heap=1G heap=1", 1, "OVER"),
        ("foreign.json --max heap=100", 2, "in `unexplained`"),
    ] {
        expect(&scratch, &format!("check {line}"), code, words);
    }
}

#[test]
fn the_verdict_outlasts_a_closed_pipe() {
    let scratch = Scratch::new();
    save_ledger(&scratch, "a.json", &[("kernel", 8)]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let status = scratch
        .ptally(&["check", "a.json", "--max", "rss=1"])
        .stdout(writer)
        .status();
    assert_eq!(status.unwrap().code(), Some(1));
}
