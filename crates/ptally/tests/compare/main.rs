//! `diff` and `check`, on programs whose figures are known by construction.
#![cfg(target_os = "linux")]

mod check;
mod coverage;
mod diff;
#[path = "../support/mod.rs"]
mod support;
mod trial;

use support::{Scratch, stdout_of};

const MIB: u64 = 1 << 20;

/// A folder with `old.ptally` and `new.ptally`, exact recordings of two builds of one program.
/// The old keeps 6 MiB. The new keeps 8 MiB more in `fill_cache` and 1 MiB in `open_journal`.
fn two_builds(flags: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    for (recording, build) in [("old.ptally", "-DEARLIER"), ("new.ptally", "-DLATER")] {
        scratch.compile("two_builds.c", "app", &[&[build], flags].concat());
        let record = [
            "record", "-q", "--exact", "-e", "heap", "-o", recording, "./app",
        ];
        stdout_of(&mut scratch.ptally(&record));
    }
    scratch
}

/// Runs ptally with the words of `line`. Returns its exit code and all that it printed.
fn run(scratch: &Scratch, line: &str) -> (i32, String) {
    let ran = support::output(&mut scratch.ptally(&line.split(' ').collect::<Vec<_>>()));
    let text = String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap();
    (ran.status.code().unwrap(), text)
}

#[track_caller]
fn expect(scratch: &Scratch, line: &str, code: i32, words: &str) {
    let (found, text) = run(scratch, line);
    assert!(
        found == code && text.contains(words),
        "{line}: {found}\n{text}"
    );
}

/// Saves a ledger with these rows as `explain --json` would.
fn save_ledger(scratch: &Scratch, name: &str, rows: &[(&str, u64)]) {
    let entry = |&(path, resident): &(&str, u64)| serde_json::json!({"path": path, "resident": resident, "swapped": 0, "how": "counted"});
    let ledger = serde_json::json!({
        "version": 1,
        "rss": rows.iter().map(|row| row.1).sum::<u64>(),
        "entries": rows.iter().map(entry).collect::<Vec<_>>(),
    });
    std::fs::write(scratch.path(name), ledger.to_string()).unwrap();
}
