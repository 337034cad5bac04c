//! `record -e syscalls`.

use crate::support::{Running, Scratch, assert_near, eventually, is_asleep, output, stdout_of};
use crate::{Folded, record, sql};

#[test]
fn calls_are_counted_by_stack_alone_and_beside_the_other_events() {
    let scratch = Scratch::new();
    scratch.compile("call_stacks.c", "program", &[]);
    for events in ["syscalls", "heap,cpu,syscalls"] {
        record(&scratch, &["-e", events, "./program"]);
        let calls = Folded::of(&scratch, "syscalls");
        let through = |caller| calls.sum(&format!("{caller};ask;syscall;getppid"));
        assert_eq!(
            ["main", "on_thread", "in_child", "handler", "recurse"].map(through),
            [1, 2, 3, 4, 5]
        );
        assert_eq!(
            calls.sum("getppid"),
            15,
            "the agent's own calls are left out"
        );
        assert_eq!(
            sql(&scratch, "SELECT name FROM process"),
            ["program", "program"]
        );
    }
}

#[test]
fn errors_and_time_are_kept() {
    let scratch = Scratch::new();
    let figure = |metric: &str, call: &str| -> u64 {
        let query = format!(
            "SELECT sum(value) FROM metric_by_stack WHERE metric = '{metric}' AND function = '{call}'"
        );
        sql(&scratch, &query)[0].parse().unwrap()
    };
    record(
        &scratch,
        &["-e", "syscalls", "sh", "-c", "rmdir a b c 2>&-; sleep 1"],
    );
    assert_eq!(
        figure(
            "syscall-errors",
            if cfg!(target_arch = "x86_64") {
                "rmdir"
            } else {
                "unlinkat"
            }
        ),
        3
    );
    assert_eq!(figure("syscalls", "execve"), 2);
    assert_near(
        "sleep",
        figure("syscall-time", "clock_nanosleep"),
        1_000_000_000,
        50.0,
    );
}

#[test]
fn the_commands_status_passes_through_also_when_the_recording_ends_first() {
    let scratch = Scratch::new();
    for (limit, script) in [
        ("1h", "exit 9"),
        (
            "100ms",
            "sleep 1; grep -q 'TracerPid:.0' /proc/$$/status && exit 9",
        ),
    ] {
        let args = [
            "record",
            "--force",
            "-o",
            "r.ptally",
            "-e",
            "syscalls",
            "--duration",
            limit,
            "sh",
            "-c",
            script,
        ];
        assert_eq!(output(&mut scratch.ptally(&args)).status.code(), Some(9));
    }
}

#[test]
fn a_running_process_is_traced_and_let_go() {
    let scratch = Scratch::new();
    scratch.compile("call_behaviours.c", "behave", &[]);
    let mut program = Running::start(&mut scratch.command("./behave", &["echo"]));
    program.line();
    record(
        &scratch,
        &[
            "-e",
            "syscalls",
            "--duration",
            "500ms",
            "-p",
            &program.pid(),
        ],
    );
    assert!(Folded::of(&scratch, "syscalls").sum("start_thread;chatter;syscall;getppid") > 0);
    let report = output(&mut scratch.ptally(&["report", "r.ptally"])).stdout;
    assert!(report.starts_with(b"System calls took "));
    assert!(program.child.try_wait().unwrap().is_none());
}

#[test]
fn a_process_that_never_ran_is_not_answered_with_its_memory() {
    let scratch = Scratch::new();
    let sleeper = Running::start(&mut scratch.command("sleep", &["100"]));
    let pid = sleeper.pid();
    eventually("it sleeps", || is_asleep(&pid));
    record(&scratch, &["-e", "cpu", "--duration", "200ms", "-p", &pid]);
    let report = stdout_of(&mut scratch.ptally(&["report", "r.ptally"]));
    assert!(
        report.starts_with("No CPU sample was taken of sleep in "),
        "{report}"
    );
}

#[test]
fn the_first_line_is_about_what_was_recorded() {
    let scratch = Scratch::new();
    let script = "i=0; while [ $i -lt 50000 ]; do i=$((i+1)); done";
    for (events, words) in [
        ("syscalls", "System calls took "),
        ("cpu", " has the most CPU time: "),
    ] {
        let args = ["record", "-e", events, "sh", "-c", script];
        let said = String::from_utf8(output(&mut scratch.ptally(&args)).stderr).unwrap();
        let verdict = said.trim_start().lines().next().unwrap();
        assert!(verdict.contains(words), "{said}");
    }
}
