//! The report page. Each test here makes pages, and a script beside it drives them in Chromium.

mod fixture;
#[path = "../support/mod.rs"]
mod support;

use fixture::Fixture;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use support::{Scratch, output, stdout_of, tool};

/// Runs the tests of `script` on the pages in `scratch`.
fn browse(scratch: &Scratch, script: &str) {
    let ran = output(
        scratch
            .command("node", &["--test-reporter=spec"])
            .arg(
                Path::new(env!("CARGO_MANIFEST_DIR"))
                    .join("tests/page")
                    .join(script),
            )
            .env("NODE_PATH", tool("page").join("node_modules")),
    );
    let [stdout, stderr] = [&ran.stdout, &ran.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(ran.status.success(), "{stdout}{stderr}");
}

/// Makes the page `NAME.html` of `NAME.ptally`.
fn make_page(scratch: &Scratch, name: &str, flags: &[&str]) {
    let (recording, page) = (format!("{name}.ptally"), format!("{name}.html"));
    stdout_of(
        scratch
            .ptally(&["report", &recording, "--html", &page])
            .args(flags),
    );
}

#[test]
fn a_leak_has_its_true_rate_though_it_begins_late_or_is_compiled_again() {
    for (start, measured_from) in [(0, 2), (7, 8)] {
        let scratch = Scratch::new();
        fixture::recompiled(start).write(&scratch.path("r.ptally"));
        let report = stdout_of(&mut scratch.ptally(&["report", "r.ptally"]));
        let finding = format!("leak at app.js:2 remember: 1.0 MiB/s from {measured_from}.00 s");
        assert!(report.contains(&finding), "{report}");
    }
}

/// A file whose line N reads `text_of_line(N) < 1;`.
fn source_file(scratch: &Scratch, name: &str) -> PathBuf {
    let text: String = (1..=30)
        .map(|n| format!("text_of_line({n}) < 1;\n"))
        .collect();
    fs::write(scratch.path(name), text).unwrap();
    scratch.path(name)
}

#[test]
fn interactions_show_the_figures_that_were_written() {
    let scratch = Scratch::new();
    fixture::server(&source_file(&scratch, "server.c"), 1).write(&scratch.path("server.ptally"));
    make_page(&scratch, "server", &["--source"]);
    let printed = stdout_of(&mut scratch.ptally(&["report", "server.ptally"]));
    fs::write(scratch.path("server.txt"), printed).unwrap();
    browse(&scratch, "interactions.cjs");
}

#[test]
fn pages_leave_out_what_is_missing_or_unwanted() {
    let scratch = Scratch::new();
    let (source, edited) = (source_file(&scratch, "a.c"), source_file(&scratch, "b.c"));
    let tomorrow = SystemTime::now() + Duration::from_secs(86400);
    fs::File::open(&edited)
        .unwrap()
        .set_modified(tomorrow)
        .unwrap();
    let mut no_ledgers = fixture::server(&source, 1);
    no_ledgers.batch.ledgers.clear();
    for (name, fixture, flags) in [
        ("no-source", fixture::server(&source, 1), &[][..]),
        ("edited-source", fixture::server(&edited, 1), &["--source"]),
        (
            "not-source",
            fixture::server(&source_file(&scratch, "secret.key"), 1),
            &["--source"],
        ),
        (
            "one-process",
            fixture::server(&source, 1),
            &["--process", "server"],
        ),
        ("no-ledgers", no_ledgers, &[]),
        ("empty", Fixture::default(), &[]),
    ] {
        fixture.write(&scratch.path(&format!("{name}.ptally")));
        make_page(&scratch, name, flags);
    }
    browse(&scratch, "omissions.cjs");
}

#[test]
fn what_fell_between_snapshots_or_after_the_last_is_told() {
    let scratch = Scratch::new();
    fixture::cut_short(Path::new("server.c")).write(&scratch.path("cut-short.ptally"));
    make_page(&scratch, "cut-short", &[]);
    browse(&scratch, "coverage.cjs");
}

#[test]
#[cfg(target_os = "linux")]
fn threads_are_shown_over_time() {
    let scratch = Scratch::new();
    scratch.compile("waits/waits.c", "waits", &[]);
    let record = [
        "record",
        "-e",
        "wall",
        "-o",
        "waits.ptally",
        "./waits",
        "kinds",
    ];
    stdout_of(&mut scratch.ptally(&record));
    make_page(&scratch, "waits", &[]);
    browse(&scratch, "waits.cjs");
}

#[test]
fn source_frames_lead_and_noise_gets_no_card() {
    let scratch = Scratch::new();
    for (name, drift) in [("a", 0), ("b", 1)] {
        fixture::script(drift).write(&scratch.path(&format!("{name}.ptally")));
    }
    make_page(&scratch, "a", &[]);
    stdout_of(&mut scratch.ptally(&["diff", "a.ptally", "b.ptally", "--html", "noise.html"]));
    browse(&scratch, "script.cjs");
}

#[test]
fn saved_holders_have_a_panel() {
    let scratch = Scratch::new();
    let program = scratch.compile("holders/known.c", "known", &[]);
    let mut running = support::Running::start(&mut scratch.command(program, &[]));
    for name in ["before.ptally", "after.ptally"] {
        running.line();
        stdout_of(&mut scratch.ptally(&["holders", &running.pid(), "--pause", "-o", name]));
        std::io::Write::write_all(running.child.stdin.as_mut().unwrap(), b"\n").unwrap();
    }
    make_page(&scratch, "before", &[]);
    stdout_of(&mut scratch.ptally(&[
        "diff",
        "before.ptally",
        "after.ptally",
        "--html",
        "grown.html",
    ]));
    browse(&scratch, "holders.cjs");
}

#[test]
fn a_diff_shows_what_changed() {
    let scratch = Scratch::new();
    for (name, leak_rate) in [("a", 1), ("b", 3)] {
        fixture::server(Path::new("server.c"), leak_rate)
            .write(&scratch.path(&format!("{name}.ptally")));
        let saved = stdout_of(&mut scratch.ptally(&[
            "explain",
            &format!("{name}.ptally"),
            "--at",
            "end",
            "--json",
        ]));
        fs::write(scratch.path(&format!("{name}.json")), saved).unwrap();
    }
    for command in [
        "diff a.ptally b.ptally --html runs.html",
        "diff a.ptally --from 2s --to 3s --html moments.html",
        "diff b.json a.json --html ledgers.html",
    ] {
        stdout_of(scratch.ptally(&[]).args(command.split(' ')));
    }
    browse(&scratch, "diff.cjs");
}

#[test]
fn a_hundred_thousand_stacks_fit_in_ten_megabytes() {
    const STACKS: u64 = 100_000;
    let scratch = Scratch::new();
    let mut fixture = Fixture::new(4, 4);
    for index in 0..STACKS {
        // The digits of a scrambled index, so that every stack is distinct.
        let digits = format!("{:06}", index * 7919 % 1_000_003);
        let calls = digits
            .char_indices()
            .map(|(depth, _)| format!("module::step_{}", &digits[depth.saturating_sub(3)..]));
        let site = fixture.site(1, &calls.collect::<Vec<_>>());
        fixture.heap(1 + index % 4, site, index.cast_signed() + 1);
    }
    let deep = fixture.site(1, &["recurse"; 5000]);
    fixture.heap(1, deep, 1 << 40);
    fixture.write(&scratch.path("large.ptally"));
    make_page(&scratch, "large", &[]);
    assert!(fs::metadata(scratch.path("large.html")).unwrap().len() < 10_000_000);
    browse(&scratch, "large.cjs");
}

#[cfg(target_os = "linux")]
#[test]
fn the_page_of_a_real_program_names_its_faults() {
    let scratch = Scratch::new();
    scratch.compile("session_cache.c", "session_cache", &["-O0"]);
    for (name, flags) in [("exact", &["--exact"][..]), ("sampled", &[])] {
        let mut record = scratch.ptally(&["record", "-q", "-o", &format!("{name}.ptally")]);
        stdout_of(record.args(flags).args(["--", "./session_cache"]));
        make_page(&scratch, name, &["--source"]);
    }
    let include = format!(
        "-I{}",
        support::in_project("crates/reporter/include").display()
    );
    scratch.compile("toy_runtime.c", "toy", &[&include]);
    stdout_of(&mut scratch.ptally(&["record", "-q", "--exact", "-o", "toy.ptally", "./toy"]));
    make_page(&scratch, "toy", &[]);
    let script = "./toy >/dev/null; env ./session_cache --a-flag; true";
    stdout_of(&mut scratch.ptally(&["record", "-q", "-o", "tree.ptally", "bash", "-c", script]));
    make_page(&scratch, "tree", &[]);
    browse(&scratch, "recorded.cjs");
}

#[test]
fn no_file_is_replaced_unasked() {
    let scratch = Scratch::new();
    Fixture::new(1, 1).write(&scratch.path("a.ptally"));
    fs::write(scratch.path("a.html"), "mine").unwrap();
    for (page, flags) in [("a.html", &[][..]), ("a.ptally", &["--force"])] {
        let before = fs::read(scratch.path(page)).unwrap();
        let ran = output(
            scratch
                .ptally(&["report", "a.ptally", "--html", page])
                .args(flags),
        );
        assert!(!ran.status.success());
        assert_eq!(fs::read(scratch.path(page)).unwrap(), before);
    }
    make_page(&scratch, "a", &["--force"]);
    assert!(
        fs::read_to_string(scratch.path("a.html"))
            .unwrap()
            .starts_with("<!doctype html>")
    );
}
