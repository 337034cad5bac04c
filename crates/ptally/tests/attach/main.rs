//! The agent as ptally places it: in a process that runs already, and in static and musl programs.
#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod built_in;
mod harm;
mod launched;
mod python;
mod refusals;
mod running;
mod verdicts;

use std::io::Write;
use std::process::Command;
use support::{Running, Scratch, eventually, output, stdout_of};

const RECORDING: &str = "out.ptally";

/// What one round of `growing.c` leaves live, by the end of its stack.
const GROWTH: [(&str, u64); 9] = [
    ("grow;by_malloc", 3_000_000),
    ("grow;by_calloc", 77),
    ("grow;by_realloc", 5000),
    ("grow;by_memalign", 300),
    ("grow;by_aligned_alloc", 640),
    ("grow;by_pointer", 123),
    ("grow;from_old", 9000),
    ("in_thread", 3 * 4321),
    ("grow;in_child", 555),
];

/// A scratch folder with `growing` and its plug-in.
fn with_growing(flags: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("attach/plug_in.c", "plug_in.so", &["-shared", "-fPIC"]);
    scratch.compile("attach/growing.c", "growing", flags);
    scratch
}

fn start(command: &mut Command) -> Running {
    let mut program = Running::start(command);
    assert_eq!(program.line(), "ready");
    program
}

/// Gives the program a line, and returns its answer.
fn ask(program: &mut Running, command: &str) -> String {
    let input = program.child.stdin.as_mut().unwrap();
    input.write_all(format!("{command}\n").as_bytes()).unwrap();
    program.line()
}

fn recorder(scratch: &Scratch, pid: &str, flags: &str) -> Command {
    let _ = std::fs::remove_file(scratch.path(RECORDING));
    let mut ptally = scratch.ptally(&["record", "-q", "-e", "heap", "-o", RECORDING, "-p", pid]);
    ptally.args(flags.split_whitespace());
    ptally
}

/// The rows of a query without the header; nothing while the recording cannot be read.
fn sql(scratch: &Scratch, query: &str) -> String {
    let ran = output(&mut scratch.ptally(&["sql", "--csv", RECORDING, query]));
    let csv = String::from_utf8_lossy(&ran.stdout);
    csv.lines().skip(1).collect::<Vec<_>>().join("\n")
}

/// Starts ptally, and waits until so many `processes` have sent a block.
fn attach(scratch: &Scratch, pid: &str, processes: usize) -> Running {
    let mut ptally = Running::start(&mut recorder(scratch, pid, "--exact"));
    eventually("the hooks are in place", || {
        assert_eq!(ptally.child.try_wait().unwrap(), None);
        sql(scratch, "select count(distinct upid) from heap_by_stack") == processes.to_string()
    });
    ptally
}

fn signal(name: &str, pid: &str) {
    stdout_of(Command::new("kill").args(["-s", name, pid]));
}

fn detach(mut ptally: Running) {
    signal("TERM", &ptally.pid());
    assert!(ptally.finish().success());
}

/// The sum of `metric` over the stacks that end with `leaf_end`.
fn total(folded: &str, leaf_end: &str) -> u64 {
    let stacks = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
    let matching =
        stacks.filter(|(stack, _)| format!(";{stack}").ends_with(&format!(";{leaf_end}")));
    matching
        .map(|(_, value)| value.parse::<u64>().unwrap())
        .sum()
}

fn folded(scratch: &Scratch, metric: &str) -> String {
    stdout_of(&mut scratch.ptally(&[
        "export", RECORDING, "--format", "folded", "--metric", metric,
    ]))
}

#[track_caller]
fn check_growth(scratch: &Scratch, rounds: u64) {
    let live = folded(scratch, "live");
    for (leaf_end, bytes) in GROWTH {
        assert_eq!(
            total(&live, leaf_end),
            rounds * bytes,
            "{leaf_end} in\n{live}"
        );
    }
    // A call from one hook into another counts once.
    let allocated = folded(scratch, "allocated");
    assert_eq!(
        total(&allocated, "by_realloc"),
        rounds * 5010,
        "{allocated}"
    );
    let dropped = "select int_value from metadata where name = 'heap_dropped'";
    assert_eq!(sql(scratch, dropped), "0");
}

/// Runs `compiler` on `growing.c`.
fn compile_with(scratch: &Scratch, compiler: &str, flags: &[&str]) {
    let common = [
        "-O1",
        "-g",
        "-fno-inline",
        "-fno-builtin",
        "-pthread",
        "-o",
        "growing",
    ];
    let source = support::target_source("attach/growing.c");
    stdout_of(scratch.command(compiler, &common).arg(source).args(flags));
}
