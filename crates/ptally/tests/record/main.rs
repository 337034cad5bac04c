//! `ptally record -e heap` on programs whose heaps are known, and the commands that read the result.

#[path = "../support/mod.rs"]
mod support;

mod blocks;
mod faults;
mod first_touch;
mod formats;
mod harm;
mod order;
mod peaks;
#[cfg(target_arch = "x86_64")]
mod portability;
mod processes;
mod reading;
mod repeats;
mod sampling;
mod wrapper;

use std::process::Command;
use support::{Scratch, eventually, output, stdout_of};

const RECORDING: &str = "out.ptally";
const EXACT: &str = "-q --exact -e heap";

/// A scratch folder with the program `tests/targets/record/NAME.c` in it.
fn with_program(name: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.compile(&format!("record/{name}.c"), name, &["-ldl"]);
    scratch
}

/// `ptally record FLAGS -- COMMAND`.
fn recorder(scratch: &Scratch, flags: &str, command: &[&str]) -> Command {
    let mut ptally = scratch.ptally(&["record", "--force", "-o", RECORDING]);
    ptally
        .args(flags.split_whitespace())
        .arg("--")
        .args(command);
    ptally
}

/// Runs a recorder, which must succeed in silence, and returns the program's output.
fn silently(recorder: &mut Command) -> String {
    let ran = output(recorder);
    assert_eq!(
        (ran.status.code(), &*String::from_utf8_lossy(&ran.stderr)),
        (Some(0), ""),
        "{recorder:?}"
    );
    String::from_utf8_lossy(&ran.stdout).into_owned()
}

fn record(scratch: &Scratch, command: &[&str]) -> String {
    silently(&mut recorder(scratch, EXACT, command))
}

/// Checks, for each run of frames, the sum over the stacks that end with it.
#[track_caller]
fn check(scratch: &Scratch, metric: &str, expected: &[(&str, u64)]) {
    let folded = stdout_of(&mut scratch.ptally(&[
        "export", RECORDING, "--format", "folded", "--metric", metric,
    ]));
    for &(leaf_end, bytes) in expected {
        let stacks = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
        let matching =
            stacks.filter(|(stack, _)| format!(";{stack}").ends_with(&format!(";{leaf_end}")));
        let sum: u64 = matching
            .map(|(_, value)| value.parse::<u64>().unwrap())
            .sum();
        assert_eq!(sum, bytes, "{metric} of {leaf_end:.200} in\n{folded:.4000}");
    }
}

/// The rows of a query, as CSV without the header.
fn sql(scratch: &Scratch, query: &str) -> String {
    let csv = stdout_of(&mut scratch.ptally(&["sql", "--csv", RECORDING, query]));
    csv.split_once('\n').unwrap().1.trim_end().to_owned()
}

fn number(scratch: &Scratch, query: &str) -> u64 {
    sql(scratch, query).parse().unwrap()
}

fn report(scratch: &Scratch) -> String {
    stdout_of(&mut scratch.ptally(&["report", "--all", RECORDING]))
}

/// Whether the recording can be opened and `query` gives a number other than 0.
fn shows(scratch: &Scratch, query: &str) -> bool {
    let ran = output(&mut scratch.ptally(&["sql", "--csv", RECORDING, query]));
    String::from_utf8_lossy(&ran.stdout)
        .lines()
        .nth(1)
        .is_some_and(|value| !["", "0"].contains(&value))
}

fn signal(name: &str, target: &str) {
    stdout_of(Command::new("kill").args(["-s", name, "--", target]));
}

/// Lets a program go on from its `meet`.
fn proceed(program: &mut support::Running) {
    std::io::Write::write_all(program.child.stdin.as_mut().unwrap(), b"\n").unwrap();
}
