//! `-p` on a master, whose workers are older than the recording.

use crate::support::{PTALLY, Running, Scratch, eventually, output, stdout_of};
use crate::{Folded, sql};
use std::io::Write;

const TURNS: u64 = 1000;

fn master(scratch: &Scratch) -> Running {
    scratch.compile("many_calls.c", "many", &[]);
    let mut master = Running::start(&mut scratch.command("./many", &["master", "1000"]));
    master.line();
    master
}

fn attach(scratch: &Scratch, flags: &str, pid: &str) -> Running {
    let script = format!("exec \"$0\" record --force -o r.ptally {flags} -p {pid} 2>&1");
    let mut recorder = Running::start(&mut scratch.command("sh", &["-c", &script, PTALLY]));
    let first = recorder.line();
    assert!(first.starts_with("Recording pid"), "{first}");
    recorder
}

/// Lets the worker of `master` do its job, after which all end.
fn serve(mut master: Running, mut recorder: Running) {
    writeln!(master.child.stdin.as_ref().unwrap()).unwrap();
    assert!(master.finish().success());
    assert!(recorder.finish().success());
}

#[test]
fn every_call_of_a_worker_is_counted_once() {
    for flags in [
        "-e syscalls",
        "-e syscalls --syscall-engine ptrace",
        "-e wall,cpu,syscalls",
    ] {
        let scratch = Scratch::new();
        let master = master(&scratch);
        let recorder = attach(&scratch, flags, &master.pid());
        serve(master, recorder);
        let calls = Folded::of(&scratch, "syscalls");
        let counts = ["main;master;serve;left;ask;syscall;getppid", "getppid"];
        assert_eq!(counts.map(|part| calls.sum(part)), [TURNS; 2], "{flags}");
        let pids = sql(&scratch, "SELECT pid FROM process ORDER BY upid");
        assert_eq!(pids.len(), 3);
        if !flags.contains("wall") {
            // Its parents spend the most time in calls.
            let report = stdout_of(&mut scratch.ptally(&["report", "r.ptally"]));
            let busiest = format!("The busiest process is many (pid {})", pids[2]);
            assert!(
                report.lines().next().unwrap().contains(&busiest),
                "{report}"
            );
        }
    }
}

#[test]
fn the_faults_of_a_worker_are_sampled() {
    let scratch = Scratch::new();
    let master = master(&scratch);
    let recorder = attach(&scratch, "-e faults", &master.pid());
    serve(master, recorder);
    // Each CPU counts towards its next sample by itself.
    let unsampled = 16 * std::thread::available_parallelism().unwrap().get() as u64;
    let faults = Folded::of(&scratch, "faults").sum("main;master;serve");
    assert!(faults.abs_diff(TURNS) <= unsampled, "{faults}");
}

#[test]
fn a_python_worker_under_a_shell_has_its_frames() {
    const WORKER: &str = "import os\ndef ask():\n  os.getppid()\n\
        print(flush=True)\ninput()\nfor _ in range(100): ask()\n";
    let scratch = Scratch::new();
    std::fs::write(scratch.path("worker.py"), WORKER).unwrap();
    let script = "/usr/bin/python3 worker.py; exit 0";
    let mut master = Running::start(&mut scratch.command("sh", &["-c", script]));
    master.line();
    let worker = stdout_of(&mut scratch.command("pgrep", &["-P", &master.pid()]));
    let recorder = attach(&scratch, "-e syscalls", &master.pid());
    eventually("ptrace has it", || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", worker.trim()));
        !status.unwrap().contains("TracerPid:\t0")
    });
    serve(master, recorder);
    let calls = Folded::of(&scratch, "syscalls");
    assert_eq!(calls.sum_of_all(&["ask", "getppid"]), 100, "{}", calls.0);
}

#[test]
fn a_worker_that_another_tracer_has_is_named() {
    let scratch = Scratch::new();
    let master = master(&scratch);
    let child = stdout_of(&mut scratch.command("pgrep", &["-P", &master.pid()]));
    let (child, status) = (child.trim(), format!("/proc/{}/status", child.trim()));
    let _strace =
        Running::start(&mut scratch.command("strace", &["-qo", "/dev/null", "-p", child]));
    eventually("strace has it", || {
        !(std::fs::read_to_string(&status).unwrap()).contains("TracerPid:\t0")
    });
    let recorder = attach(
        &scratch,
        "-e syscalls --syscall-engine ptrace",
        &master.pid(),
    );
    serve(master, recorder);
    let report = stdout_of(&mut scratch.ptally(&["report", "r.ptally", "--all"]));
    let note = format!("the system calls of pid {child} are not included");
    assert!(report.contains(&note), "{report}");
    assert_eq!(Folded::of(&scratch, "syscalls").sum("getppid"), TURNS);
}

#[test]
fn trace_says_that_it_leaves_them_out() {
    let scratch = Scratch::new();
    let master = master(&scratch);
    let args = ["-s", "INT", "2", PTALLY, "trace", "-c", "-p", &master.pid()];
    let said = String::from_utf8(output(&mut scratch.command("timeout", &args)).stderr).unwrap();
    assert!(said.contains("were not traced"), "{said}");
}
