//! A program that a recording has met before starts at less cost, and is recorded as well.

use crate::support::Running;
use crate::*;

/// Runs `first`, waits until the recorder has stored what `awaited` asks for, and runs `then`.
fn in_two_steps(scratch: &Scratch, before: &[&str], [first, then]: [&str; 2], awaited: &str) {
    let script = format!("{first}; echo ready; read x; {then}; :");
    let ptally = recorder(scratch, EXACT, &["sh", "-c", &script]);
    let mut command = scratch.command("env", before);
    command.arg(ptally.get_program()).args(ptally.get_args());
    let mut running = Running::start(&mut command);
    running.line();
    eventually("the first run is stored", || shows(scratch, awaited));
    proceed(&mut running);
    assert!(running.child.wait().unwrap().success());
}

fn with_small_program() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("record/small.c", "small", &[]);
    scratch
}

const HAS_RUN: &str = "select count(*) from heap_by_function where function = 'keep'";

#[test]
fn hundreds_of_short_processes_each_have_their_figures() {
    let scratch = with_small_program();
    let again = "i=0; while [ $i -lt 300 ]; do ./small $i; i=$((i + 1)); done";
    in_two_steps(&scratch, &[], ["./small first", again], HAS_RUN);
    check(&scratch, "live", &[("main;keep", 301 * 1000)]);
    let whole = "select count(distinct cmdline) from process where name = 'small'
        and heap_peak = 1000 and peak_rss > 0 and start_ts < end_ts";
    assert_eq!(number(&scratch, whole), 301);
    // Their times are their own, and not those at which the recorder read of them.
    let starts = "select count(distinct start_ts) from process where name = 'small'";
    assert_eq!(number(&scratch, starts), 301);
}

#[test]
fn a_known_program_neither_wakes_the_recorder_nor_asks_proc_who_it_is() {
    let scratch = with_small_program();
    let strace = ["strace", "-ff", "-o", "calls"];
    let steps = ["./small", "sh -c 'echo $$ > pid; exec ./small'"];
    in_two_steps(&scratch, &strace, steps, HAS_RUN);
    let read = |name: &str| std::fs::read_to_string(scratch.path(name)).unwrap();
    let calls = read(&format!("calls.{}", read("pid").trim()));
    let (_, calls) = calls.rsplit_once("execve(").unwrap();
    assert!(calls.contains("MAP_SHARED"), "{calls}");
    for needless in ["FUTEX_WAKE", "/proc/self/exe", "/proc/self/cmdline"] {
        assert!(!calls.contains(needless), "{needless} in {calls}");
    }
}

#[test]
fn another_program_under_the_same_name_gets_its_own_names() {
    let scratch = with_small_program();
    scratch.compile("record/small.c", "other", &["-Dkeep=hold"]);
    let steps = ["./small", "mv other small; ./small"];
    in_two_steps(&scratch, &[], steps, HAS_RUN);
    check(
        &scratch,
        "live",
        &[("main;keep", 1000), ("main;hold", 1000)],
    );
}
