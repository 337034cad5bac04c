//! The first screen of `record`, `report` and `explain`, on programs with one known cause.
#![cfg(target_os = "linux")]

mod family;
mod findings;
mod screens;
#[path = "../support/mod.rs"]
mod support;

use support::{Scratch, output, stdout_of};

const MIB: u64 = 1 << 20;

fn with_program() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("one_cause.c", "app", &[]);
    scratch
}

/// Records to `run.ptally` with the words of `line`, and returns what ptally said.
fn record(scratch: &Scratch, line: &str) -> String {
    let mut command = scratch.ptally(&["record", "--force", "-o", "run.ptally"]);
    let ran = output(command.args(line.split(' ')));
    assert!(ran.status.success(), "{ran:?}");
    String::from_utf8(ran.stderr).unwrap()
}

/// What ptally prints for the words of `line`.
fn run(scratch: &Scratch, line: &str) -> String {
    stdout_of(&mut scratch.ptally(&line.split(' ').collect::<Vec<_>>()))
}

/// `one_cause.c:N` for the line that has `code`.
fn place_of(code: &str) -> String {
    let source = std::fs::read_to_string(support::target_source("one_cause.c")).unwrap();
    let index = source.lines().position(|line| line.contains(code));
    format!("one_cause.c:{}", index.unwrap() + 1)
}
