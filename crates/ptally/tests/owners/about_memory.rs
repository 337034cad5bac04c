//! `about:memory` files, to and from real Firefox.

use crate::support::{Scratch, output, stdout_of, target_source};
use crate::{RECORDING, owners, record, with_toy};
use ptally_ledger::Explanation;
use serde_json::{Value, json};
use std::fs;

fn explain(scratch: &Scratch, arguments: &[&str]) -> Explanation {
    ptally_formats::json::read_ledger(&stdout_of(
        scratch.ptally(&["explain", "--json"]).args(arguments),
    ))
    .unwrap()
}

/// The mebibytes in the first line of a page that names `row`.
fn shown(page: &Value, row: &str) -> f64 {
    let text = page["text"].as_str().unwrap();
    let name = format!(" {row}");
    let line = text.lines().find(|line| line.ends_with(&name)).expect(text);
    let (before, _) = line.rsplit_once(" MB").unwrap();
    let number = before
        .rsplit(|c: char| !c.is_ascii_digit() && !".,".contains(c))
        .next()
        .unwrap();
    number.replace(',', "").parse().unwrap()
}

#[track_caller]
fn assert_shown(page: &Value, row: &str, bytes: u64) {
    let (shown, expected) = (shown(page, row), bytes as f64 / f64::from(1 << 20));
    assert!(
        (shown - expected).abs() < 0.011,
        "{row}: Firefox shows {shown}, not {expected}"
    );
}

#[test]
fn firefox_loads_our_export_and_we_read_its_report_as_it_does() {
    let scratch = with_toy(&[]);
    record(&scratch, &["--exact", "./toy", "greedy", "sloppy", "again"]);
    stdout_of(&mut scratch.ptally(&[
        "export",
        RECORDING,
        "--format",
        "about-memory",
        "-o",
        "ours.json",
    ]));
    let files = ["ours.json", "theirs.json.gz"].map(|name| scratch.path(name));
    let pages = stdout_of(
        scratch
            .command("python3", &[])
            .arg(target_source("browsers/ask_firefox.py"))
            .args(files),
    );
    let [ours, theirs]: [Value; 2] = serde_json::from_str(&pages).unwrap();

    let tree = owners(&scratch, &[]);
    assert_eq!(ours["warnings"], json!([]));
    assert_shown(&ours, "explicit", tree.bytes_under(""));
    assert_shown(&ours, "bulk", 20_000_000);
    let read_back = explain(&scratch, &["ours.json"]);
    assert_eq!(
        read_back.resident_under("explicit/heap-unclassified"),
        tree.bytes_under("heap-unclassified")
    );

    let main = explain(&scratch, &["theirs.json.gz", "--process", "Main Process"]);
    // Not the root: Firefox drops the amount of a path that also has paths below it.
    assert_shown(
        &theirs,
        "js-non-window",
        main.resident_under("explicit/js-non-window"),
    );
    assert_shown(
        &theirs,
        "heap-unclassified",
        main.resident_under("explicit/heap-unclassified"),
    );
}

fn save(scratch: &Scratch, name: &str, cache: i64) {
    let report = |process, path, kind, amount: i64| json!({"process": process, "path": path, "kind": kind, "units": 0, "amount": amount, "description": ""});
    let reports = [
        report("Main Process (pid 7)", "heap-allocated", 2, 10_000),
        report("Main Process (pid 7)", "explicit/cache", 1, cache),
        report("Main Process (pid 7)", "explicit/cache", 1, 500),
        report("Main Process (pid 7)", "explicit/code", 0, 4096),
        report("Main Process (pid 7)", "overlapping/cache", 2, 99_999),
        report("web (a.example, pid 8)", "explicit/dom", 1, 30),
    ];
    fs::write(
        scratch.path(name),
        json!({"version": 1, "reports": reports}).to_string(),
    )
    .unwrap();
}

#[test]
fn odd_reports_are_read_as_firefox_does_or_counted() {
    let scratch = Scratch::new();
    let read = |reports: &[(&str, u8, u8, u64)]| {
        let report = |&(path, kind, units, amount)| json!({"path": path, "kind": kind, "units": units, "amount": amount});
        let reports: Vec<Value> = reports.iter().map(report).collect();
        let file = json!({"version": 1, "reports": reports});
        fs::write(scratch.path("report.json"), file.to_string()).unwrap();
        explain(&scratch, &["report.json"])
    };
    let cache = ("explicit/cache", 1, 0, 1000);
    for rest in [
        ("heap-allocated", 0, 0, 4000),
        ("heap-allocated", 1, 0, 4000),
        ("heap-allocated", 2, 0, 4000),
        ("explicit/heap-unclassified", 1, 0, 3000),
    ] {
        let ledger = read(&[cache, rest]);
        assert_eq!(ledger.resident_under("explicit/heap-unclassified"), 3000);
        assert_eq!((ledger.rss, ledger.notes.len()), (4000, 1), "{rest:?}");
    }
    let ledger = read(&[
        cache,
        ("explicit/count", 1, 1, 7),
        ("explicit/odd", 2, 0, 50),
        ("vsize", 2, 0, 9),
    ]);
    assert_eq!((ledger.rss, ledger.incomplete.is_some()), (1050, true));
    let counted = ledger.notes.iter().filter(|note| note.ends_with(": 1"));
    assert_eq!(counted.count(), 3, "{:?}", ledger.notes);
}

#[test]
fn saved_reports_are_explained_and_compared() {
    let scratch = Scratch::new();
    save(&scratch, "before.json", 1000);
    save(&scratch, "after.json", 3000);
    let main = explain(&scratch, &["before.json"]);
    assert_eq!(
        (
            main.pid,
            main.rss,
            main.resident_under("explicit/heap-unclassified")
        ),
        (ptally_process::Pid(7), 14_096, 8500)
    );
    assert_eq!(
        explain(&scratch, &["before.json", "--process", "8"]).name,
        "web (a.example)"
    );

    stdout_of(&mut scratch.command("gzip", &["after.json"]));
    let difference: Value = serde_json::from_str(&stdout_of(&mut scratch.ptally(&[
        "diff",
        "before.json",
        "after.json.gz",
        "--json",
    ])))
    .unwrap();
    let changes: Vec<_> = difference["rows"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["change"].as_i64().unwrap())
        .collect();
    assert_eq!(changes, [2000, 0, -2000]);

    for (name, error) in [
        ("after.json.gz", "damaged or cut short"),
        ("before.json", "not a whole about:memory report"),
    ] {
        let bytes = fs::read(scratch.path(name)).unwrap();
        fs::write(scratch.path("cut"), &bytes[..bytes.len() - 30]).unwrap();
        let ran = output(&mut scratch.ptally(&["explain", "cut"]));
        assert!(
            !ran.status.success() && String::from_utf8_lossy(&ran.stderr).contains(error),
            "{ran:?}"
        );
    }
}
