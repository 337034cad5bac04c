use crate::support::{Running, Scratch, eventually, target_source};
use crate::{Recorded, SYSTEM, release};
use std::path::Path;

fn assert_split(run: &Recorded, what: &str) {
    let cpu = run.folded("cpu");
    let [heavy, light] =
        ["heavy", "light"].map(|name| cpu.sum(&format!("*;rounds;*{name};*spin*")));
    let share = 100.0 * heavy as f64 / (heavy + light) as f64;
    assert!(
        (72.0..=78.0).contains(&share),
        "{what}: {heavy} to {light}; {}",
        run.notes()
    );
    let rooted = ["_start;*;<module>;*split;*", "clone*;*_bootstrap;*"]
        .map(|root| cpu.sum(&format!("{root}rounds;*spin*")));
    assert!(rooted[0] > 0 && rooted[1] > 0, "{what}: {rooted:?}");
    assert!(
        (rooted[0] + rooted[1]) * 100 >= (heavy + light) * 98,
        "{what}: {rooted:?}"
    );
    // Starting Python takes a few samples too.
    let all = cpu.sum("*");
    assert!(
        (heavy + light) * 100 >= all * 85,
        "{what}: {heavy} and {light} of {all}"
    );
}

pub fn check_split(python: &Path, engine: &str) {
    let flags = format!("-e cpu --cpu-engine {engine}");
    assert_split(
        &Recorded::of(&flags, python, "python_cases.py split"),
        engine,
    );
}

#[test]
fn alone_callers_that_burn_three_to_one_are_told_apart_by_every_engine() {
    for engine in ["perf", "timers", "ptrace"] {
        check_split(Path::new(SYSTEM), engine);
    }
}

/// Timers fire only at the kernel's ticks, which a thread that shares its core meets by chance.
#[test]
#[ignore = "scripts/test-conda runs it"]
fn alone_timers_tell_them_apart_in_other_releases() {
    for version in ["3.9", "3.10", "3.12", "3.13", "3.14"] {
        check_split(&release(version), "timers");
    }
}

#[test]
fn alone_a_running_python_has_frames_too() {
    let scratch = Scratch::new();
    let mut python = scratch.command(SYSTEM, &[]);
    let mut python = Running::start(
        python
            .arg(target_source("python_cases.py"))
            .arg("waiting_split"),
    );
    python.line();
    let record = [
        "record",
        "-q",
        "-o",
        "r.ptally",
        "-e",
        "cpu",
        "-p",
        &python.pid(),
    ];
    let mut recorder = scratch.ptally(&record).spawn().unwrap();
    let has_reader = |task: std::io::Result<std::fs::DirEntry>| {
        std::fs::read_to_string(task.unwrap().path().join("comm"))
            .is_ok_and(|name| name == "ptally-frames\n")
    };
    let tasks = format!("/proc/{}/task", recorder.id());
    eventually("ptally samples", || {
        std::fs::read_dir(&tasks).unwrap().any(has_reader)
    });
    std::fs::write(scratch.path("go"), "").unwrap();
    assert!(recorder.wait().unwrap().success());
    let printed = String::new();
    assert_split(&Recorded { scratch, printed }, "-p");
}

#[test]
fn alone_native_frames_stand_under_the_line_that_called_them() {
    for engine in ["perf", "timers", "ptrace"] {
        let flags = format!("-e cpu --cpu-engine {engine}");
        let run = Recorded::of(&flags, Path::new(SYSTEM), "python_cases.py bursts");
        let folded = run.folded("cpu");
        let cpu = |pattern| folded.sum(pattern);
        let right = cpu("*;squeeze;*deflate*") + cpu("*;sum_up;*crc32*");
        let wrong = cpu("*;bursts;*deflate*") + cpu("*;bursts;*crc32*") - right;
        assert!(
            right > 50 && wrong * 100 <= right,
            "{engine}: {right} right, {wrong} wrong"
        );
    }
}

pub fn check_system_calls(python: &Path) {
    let run = Recorded::of("-e syscalls", python, "python_cases.py calls");
    for caller in ["<module>;*calls", "_bootstrap;*run"] {
        let pattern = format!("*{caller};*ask_parent;*getppid");
        assert_eq!(run.folded("syscalls").sum(&pattern), 25, "{pattern}");
    }
}

#[test]
fn system_calls_have_their_python_callers() {
    check_system_calls(Path::new(SYSTEM));
}
