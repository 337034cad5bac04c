use crate::support::{Running, Scratch, assert_near, stdout_of};
use crate::{MIB, expect, run, save_ledger, two_builds};
use serde_json::Value;
use std::io::Write;

fn json(scratch: &Scratch, sides: &str) -> Value {
    let (code, text) = run(scratch, &format!("diff {sides} --json"));
    assert_eq!(code, 0, "{text}");
    serde_json::from_str(&text).unwrap()
}

fn list<'a>(value: &'a Value, key: &str) -> &'a [Value] {
    value[key].as_array().unwrap()
}

/// The stacks whose live bytes changed, from `main` on, with their changes.
fn live_changes(diff: &Value) -> Vec<(String, u64)> {
    let live = list(diff, "metrics")
        .iter()
        .find(|one| one["metric"] == "live");
    let change = |stack: &Value| {
        let names: Vec<_> = list(stack, "stack")
            .iter()
            .filter_map(Value::as_str)
            .collect();
        let main = names.iter().position(|name| *name == "main");
        (
            names[main.unwrap_or(names.len() - 1)..].join(";"),
            stack["change"].as_i64().unwrap().cast_unsigned(),
        )
    };
    list(live.unwrap(), "stacks").iter().map(change).collect()
}

fn growth_under(diff: &Value, row: &str) -> u64 {
    let rows = list(diff, "rows").iter();
    let below = rows.filter(|found| found["path"].as_str().unwrap().starts_with(row));
    let sum: i64 = below.map(|found| found["change"].as_i64().unwrap()).sum();
    sum.try_into().unwrap()
}

#[test]
fn stacks_of_two_builds_are_matched_by_name() {
    let scratch = two_builds(&[]);
    let diff = json(&scratch, "old.ptally new.ptally");
    let expected = [
        ("main;fill_cache;keep", 8 * MIB),
        ("main;open_journal;keep", MIB),
    ];
    assert_eq!(
        live_changes(&diff),
        expected.map(|(stack, bytes)| (stack.to_owned(), bytes))
    );
    assert_near("live rows", growth_under(&diff, "heap/live"), 9 * MIB, 1.0);
    let rss = |side: &str| diff[side]["rss"].as_u64().unwrap();
    assert_eq!(growth_under(&diff, ""), rss("after") - rss("before"));
    expect(
        &scratch,
        "diff old.ptally new.ptally",
        0,
        "+8.0 MiB    4.0 MiB   12.0 MiB    two_builds.c:",
    );
    expect(
        &scratch,
        "diff new.ptally old.ptally",
        0,
        "-9.0 MiB   15.0 MiB    6.0 MiB  Live,",
    );
}

#[test]
fn stripped_builds_are_matched_by_module() {
    let diff = json(&two_builds(&["-s"]), "old.ptally new.ptally");
    assert_eq!(live_changes(&diff), [("[app]".to_owned(), 9 * MIB)]);
}

#[test]
fn a_saved_ledger_is_compared_with_the_process_now() {
    let scratch = Scratch::new();
    let program = scratch.compile("two_builds.c", "app", &[]);
    let mut app = Running::start(&mut scratch.command(program, &["wait"]));
    app.line();
    let saved =
        stdout_of(&mut scratch.ptally(&["explain", &app.pid(), "--json", "-o", "saved.ptally"]));
    std::fs::write(scratch.path("saved.json"), saved).unwrap();
    writeln!(app.child.stdin.as_ref().unwrap()).unwrap();
    app.line();
    for saved in ["saved.ptally", "saved.json"] {
        let diff = json(&scratch, &format!("{saved} {}", app.pid()));
        assert_near(saved, growth_under(&diff, "heap/live"), 8 * MIB, 1.0);
    }
}

#[test]
fn only_the_steady_leak_is_a_finding() {
    let scratch = Scratch::new();
    scratch.compile("slow_leak.c", "app", &[]);
    expect(
        &scratch,
        "record -q --exact -e heap --every 50ms -o run.ptally ./app",
        0,
        "",
    );
    let diff = json(&scratch, "run.ptally");
    let [finding] = list(&diff, "findings") else {
        panic!("{}", diff["findings"]);
    };
    assert!(
        finding["remedy"]
            .as_str()
            .unwrap()
            .contains("forget_request")
    );
    assert_near(
        "the leak",
        finding["bytes"].as_u64().unwrap(),
        12 * MIB,
        25.0,
    );

    let later = live_changes(&json(&scratch, "run.ptally --from 1500ms"));
    assert_eq!(later[0].0, "main;forget_request");
    assert_near("the second half", later[0].1, 6 * MIB, 40.0);
    expect(
        &scratch,
        "diff run.ptally --from 1h",
        1,
        "run.ptally ends after",
    );
}

#[test]
fn rows_are_compared_as_finely_as_both_sides_allow_and_stay_text() {
    let scratch = Scratch::new();
    save_ledger(
        &scratch,
        "a.json",
        &[("heap/live", 700), ("kernel", 8), ("stacks/\x1b[2J", 100)],
    );
    save_ledger(
        &scratch,
        "b.json",
        &[
            ("heap/live/requested", 900),
            ("heap/live/rounding", 50),
            ("kernel", 8),
        ],
    );
    let expected = "\
before  a.json
after   b.json

     CHANGE     BEFORE      AFTER
     +150 B      808 B      958 B  RSS
     +250 B      700 B      950 B  ├─ heap/live
     -100 B      100 B        0 B  ├─ stacks/\\x1b[2J
          0        8 B        8 B  └─ kernel

note: a.json does not tell private bytes from shared ones, so only RSS is compared
note: b.json does not tell private bytes from shared ones, so only RSS is compared
";
    assert_eq!(
        run(&scratch, "diff a.json b.json"),
        (0, expected.to_owned())
    );
}

#[test]
fn what_cannot_be_compared_is_refused() {
    let scratch = Scratch::new();
    save_ledger(&scratch, "a.json", &[("kernel", 8)]);
    for (name, content) in [
        ("cut.json", r#"{"version": 1, "entries": ["#),
        ("new.json", r#"{"version": 2, "entries": []}"#),
        ("off.json", r#"{"version": 1, "rss": 5, "entries": []}"#),
    ] {
        std::fs::write(scratch.path(name), content).unwrap();
    }
    for (line, words) in [
        ("diff a.json", "is a single ledger"),
        ("diff a.json a.json --at 2s", "has no times"),
        ("diff a.json a.json --metric live", "only recordings have"),
        ("diff a.json missing.ptally", "cannot open missing.ptally"),
        ("diff a.json cut.json", "cannot read cut.json"),
        ("diff a.json new.json", "a later ptally"),
        ("diff a.json off.json", "do not add up"),
    ] {
        expect(&scratch, line, 1, words);
    }
}

#[test]
fn censuses_name_the_sizes_that_grew() {
    let scratch = Scratch::new();
    let program = scratch.compile("forked_workers.c", "app", &[]);
    for (name, mib) in [("small.ptally", "4"), ("large.ptally", "12")] {
        let mut app = Running::start(&mut scratch.command(&program, &[mib, "0", "read"]));
        app.line();
        stdout_of(&mut scratch.ptally(&["explain", &app.pid(), "-o", name]));
    }
    let diff = json(&scratch, "small.ptally large.ptally");
    let grown = &diff["censuses"][0]["rows"][0];
    assert_near("bytes", grown["change"].as_u64().unwrap(), 8 * MIB, 1.0);
    expect(&scratch, "diff small.ptally large.ptally", 0, "(512 more)");
}
