//! `record -e syscalls` gives the same figures with tracepoints as with ptrace.
//!
//! Those who may not use tracepoints get ptrace in both cases.

use crate::support::{PTALLY, Running, Scratch, eventually, is_asleep, output, stdout_of};
use crate::{Folded, metadata, record, sql};
use std::collections::BTreeMap;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;

const PYTHON: &str = "/usr/bin/python3";
const NOBODY: u32 = 65534;

fn has_tracepoints(scratch: &Scratch) -> bool {
    let said = output(&mut scratch.ptally(&["doctor"])).stdout;
    String::from_utf8_lossy(&said).contains("tracepoints are used")
}

fn is_root(scratch: &Scratch) -> bool {
    scratch.path("").metadata().unwrap().uid() == 0
}

fn with_program() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("many_calls.c", "many", &[]);
    scratch
}

fn calls(scratch: &Scratch, args: &[&str]) -> Folded {
    record(scratch, &[&["-e", "syscalls"], args].concat());
    Folded::of(scratch, "syscalls")
}

fn by_name(folded: &Folded) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::new();
    for (stack, value) in folded.0.lines().filter_map(|line| line.rsplit_once(' ')) {
        let name = stack.rsplit(';').next().unwrap().to_owned();
        *sums.entry(name).or_default() += value.parse::<u64>().unwrap();
    }
    sums
}

#[test]
fn busy_threads_lose_no_call_and_no_frame() {
    let scratch = with_program();
    let has_tracepoints = has_tracepoints(&scratch);
    let turns = if has_tracepoints { 20_000 } else { 2000 };
    let found = calls(&scratch, &["./many", "hot", &turns.to_string()]);
    let expected = [
        ("left;ask;syscall;getppid", 3 * turns),
        ("right;ask;syscall;getppid", turns),
        ("right;ask;syscall;close", turns),
        ("rare;descend", turns / 125),
    ];
    for (path, times) in expected {
        assert_eq!(
            found.sum(&format!("start_thread;worker;{path}")),
            times,
            "{path}"
        );
    }
    assert_eq!(
        Folded::of(&scratch, "syscall-errors").sum("worker;right"),
        turns
    );
    let engine = if has_tracepoints {
        "tracepoints"
    } else {
        "ptrace"
    };
    assert_eq!(metadata(&scratch, "syscall_engine"), engine);
    assert_eq!(sql(&scratch, "SELECT text FROM note"), [""; 0]);
}

/// Long copies fill a buffer fast, and the readers of other recordings have the same priority.
#[test]
fn alone_frequent_calls_from_a_deep_stack_are_completed_and_say_so() {
    let scratch = with_program();
    let found = calls(&scratch, &["./many", "deep", "30000"]);
    let path = format!("main;deep;{}ask;syscall;getppid", "descend;".repeat(10));
    let completed = metadata(&scratch, "syscall_stacks_completed");
    let notes = sql(&scratch, "SELECT text FROM note").concat();
    assert_eq!(found.sum(&path), 30_000, "{notes}\n{}", found.0);
    assert_eq!(
        completed.parse().unwrap_or(0) > found.sum("") / 100,
        notes.contains("outer frames from another call"),
        "{completed}: {notes}"
    );
}

#[test]
fn both_engines_find_the_same_stacks_errors_and_images() {
    let scratch = Scratch::new();
    // Its stacks are deeper than any copy, and lead through a signal's own stack.
    scratch.compile("call_stacks.c", "stacks", &[]);
    scratch.compile("call_behaviours.c", "behave", &[]);
    // An idle CPU could take the thread over while a reader is still at its stack.
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let (_, cpus) = status.split_once("Cpus_allowed_list:\t").unwrap();
    let cpu = cpus.split([',', '-', '\n']).next().unwrap();
    for command in [
        &["taskset", "-c", cpu, "./stacks"][..],
        &[
            "sh",
            "-c",
            "exec find /usr/include/linux missing -name none 2>&-",
        ],
        &["./behave", "exec-from-thread"],
    ] {
        let [usual, ptrace] = [&[][..], &["--syscall-engine", "ptrace"]].map(|flags| {
            let record = [
                "record", "-q", "--force", "-o", "r.ptally", "-e", "syscalls",
            ];
            let status = output(scratch.ptally(&record).args(flags).args(command)).status;
            let stacks = ["syscalls", "syscall-errors"].map(|metric| {
                let Folded(text) = Folded::of(&scratch, metric);
                // Whether one thread waits for another is a race.
                let is_racy = |line: &&str| line.contains("futex") || line.contains("pause");
                let lines = text.lines().filter(|line| !is_racy(line));
                lines.map(str::to_owned).collect::<Vec<_>>()
            });
            let images = sql(&scratch, "SELECT count(*) FROM process");
            (status, images, (command[0] != "./behave").then_some(stacks))
        });
        assert_eq!(usual, ptrace, "{command:?}");
    }
}

#[test]
fn the_counts_are_straces() {
    let scratch = Scratch::new();
    let command = ["tar", "-cf", "all.tar", "-C", "/usr/include", "linux"];
    stdout_of(&mut scratch.command(command[0], &command[1..]));
    stdout_of(
        scratch
            .command("strace", &["-f", "-c", "-o", "peer"])
            .args(command),
    );
    let table = std::fs::read_to_string(scratch.path("peer")).unwrap();
    let row = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        Some(((*words.last()?).to_owned(), words.get(3)?.parse().ok()?))
    };
    let mut truth: BTreeMap<String, u64> = table.lines().filter_map(row).collect();
    // strace counts the exec that starts the command, and no call that never returns.
    truth.retain(|name, _| name != "total" && name != "execve");
    truth.insert("exit_group".to_owned(), 1);
    assert_eq!(by_name(&calls(&scratch, &command)), truth);
}

#[test]
fn calls_that_a_filter_refuses_are_counted() {
    let scratch = with_program();
    assert_eq!(calls(&scratch, &["./many", "refused"]).sum(";getppid"), 7);
    assert_eq!(Folded::of(&scratch, "syscall-errors").sum(";getppid"), 7);
}

#[test]
fn python_in_a_script_has_its_frames_and_the_rest_goes_on() {
    let scratch = with_program();
    let code = "import os\ndef ask():\n    os.getpgrp()\nfor _ in range(9):\n    ask()\n";
    std::fs::write(scratch.path("job.py"), code).unwrap();
    let script = format!("{PYTHON} -IS job.py; ./many deep 5; {PYTHON} -IS job.py; exit 0");
    let [usual, ptrace] = [&[][..], &["--syscall-engine", "ptrace"]].map(|flags| {
        let found = calls(&scratch, &[flags, &["sh", "-c", &script]].concat());
        let call = if cfg!(target_arch = "x86_64") {
            ";getpgrp"
        } else {
            ";getpgid"
        };
        assert_eq!(found.sum_of_all(&["ask", call]), 18, "{}", found.0);
        assert_eq!(found.sum_of_all(&["main;deep", ";getppid"]), 5);
        let names = by_name(&found);
        let counts = ["openat", "mmap", "execve", "exit_group"].map(|name| names[name]);
        (counts, sql(&scratch, "SELECT count(*) FROM process"))
    });
    assert_eq!(usual, ptrace);
}

#[test]
fn a_program_that_changes_its_group_is_still_followed() {
    let scratch = with_program();
    if is_root(&scratch) {
        std::os::unix::fs::chown(scratch.path("many"), None, Some(NOBODY)).unwrap();
    }
    std::fs::set_permissions(scratch.path("many"), PermissionsExt::from_mode(0o2755)).unwrap();
    for command in [
        &["./many", "deep", "5"][..],
        &["sh", "-c", "./many deep 5; exit 0"],
    ] {
        assert_eq!(
            calls(&scratch, command).sum_of_all(&["main;deep", ";getppid"]),
            5
        );
    }
}

#[test]
fn a_call_that_began_before_attaching_has_its_stack_and_its_time() {
    let scratch = Scratch::new();
    // The kernel does not tell the frame pointer of a thread that waits.
    scratch.compile("many_calls.c", "many", &["-O0"]);
    let mut program = Running::start(&mut scratch.command("./many", &["asleep"]));
    program.line();
    let pid = program.pid();
    eventually("it reads", || is_asleep(&pid));
    let found = calls(&scratch, &["--duration", "300ms", "-p", &pid]);
    assert_eq!(
        (found.sum("_main;main;asleep"), found.sum("")),
        (1, 1),
        "{}",
        found.0
    );
    assert!(Folded::of(&scratch, "syscall-time").sum("main;asleep") > 0);
}

#[test]
fn the_slowest_stack_is_shown_although_it_is_rare() {
    let scratch = Scratch::new();
    stdout_of(&mut scratch.ptally(&["trace", "-c", "-k", "-o", "table", "sleep", "0.3"]));
    let text = std::fs::read_to_string(scratch.path("table")).unwrap();
    let (_, slowest) = text.split_once("took the most time").unwrap();
    assert!(slowest.contains("1 x clock_nanosleep"), "{text}");
}

#[test]
fn an_ordinary_user_gets_calls_ranked_by_time_and_by_count() {
    let scratch = Scratch::new();
    std::fs::set_permissions(scratch.path(""), PermissionsExt::from_mode(0o777)).unwrap();
    stdout_of(&mut scratch.command("cp", &[PTALLY, "ptally"]));
    let record = ["record", "-o", "r.ptally", "-e", "syscalls", "sleep", "1"];
    let mut command = scratch.command("./ptally", &record);
    if is_root(&scratch) {
        command.uid(NOBODY).gid(NOBODY);
    }
    let summary = String::from_utf8(output(&mut command).stderr).unwrap();
    let report = stdout_of(&mut scratch.ptally(&["report", "r.ptally"]));
    let engine = format!("seen with {}", metadata(&scratch, "syscall_engine"));
    for text in [summary, report] {
        let first_after = |title| {
            text.split_once(title)
                .and_then(|(_, rest)| rest.lines().nth(1))
        };
        let slowest = first_after("Time in system calls, by function");
        let commonest = first_after("System calls, by function");
        assert!(
            slowest.is_some_and(|line| line.contains(" s "))
                && commonest.is_some()
                && text.contains(&engine),
            "{text}"
        );
    }
}
