//! The program behaves as it would untraced, whatever happens to ptally.

use crate::support::{Running, Scratch, stdout_of};
use crate::{trace, with_behaviours};
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::time::{Duration, Instant};

fn signal(scratch: &Scratch, name: &str, target: &str) {
    stdout_of(&mut scratch.command("bash", &["-c", "kill -s $0 -- $1", name, target]));
}

fn wait_for_trace_of(scratch: &Scratch, text: &str) {
    let started = Instant::now();
    while !std::fs::read_to_string(scratch.path("trace"))
        .unwrap_or_default()
        .contains(text)
    {
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "the trace never showed {text}"
        );
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
/// If a tracer leaves while a thread is stopped on its way into `epoll_wait`, the kernel fails that
/// call with EINTR. So the tests end ptally once the wait has begun.
fn wait_until_asleep(pid: &str) {
    let status = format!("/proc/{}/status", pid.trim());
    while !std::fs::read_to_string(&status)
        .unwrap()
        .contains("(sleeping)")
    {
        std::thread::yield_now();
    }
}

fn assert_echoes(program: &mut Running) {
    program
        .child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(b"alive\n")
        .unwrap();
    assert_eq!(program.line(), "alive");
}

#[test]
fn exit_statuses_and_fatal_signals_pass_through() {
    let scratch = Scratch::new();
    assert_eq!(trace(&scratch, &["sh", "-c", "exit 42"]).0.code(), Some(42));
    let (status, text) = trace(&scratch, &["sh", "-c", "kill -PIPE $$"]);
    assert_eq!(status.signal(), Some(libc::SIGPIPE));
    assert!(
        text.contains("--- SIGPIPE {si_signo=SIGPIPE, si_code=SI_USER, si_pid="),
        "{text}"
    );
    assert!(text.ends_with("+++ killed by SIGPIPE +++\n"), "{text}");
}

#[test]
fn the_command_gets_its_callers_descriptors_and_signal_state() {
    let scratch = Scratch::new();
    for probe in [
        &["ls", "/proc/self/fd"][..],
        &["grep", "^Sig[BI]", "/proc/self/status"],
    ] {
        let traced = stdout_of(
            scratch
                .ptally(&["trace", "-k", "-o", "/dev/null"])
                .args(probe),
        );
        assert_eq!(
            traced,
            stdout_of(&mut scratch.command(probe[0], &probe[1..]))
        );
    }
}

#[test]
fn exec_from_a_thread_restarted_calls_and_job_control_work() {
    let scratch = with_behaviours();
    for (mode, code, shown) in [
        (
            "exec-from-thread",
            7,
            r#"execve("/bin/sh", ["sh", "-c", "exit 7"]"#,
        ),
        ("restart", 0, "= ? ERESTARTSYS"),
        ("job-control", 5, "--- stopped by SIGSTOP ---"),
    ] {
        for engine in [&["-k"][..], &["--seccomp", "-e", "execve,read"]] {
            let (status, text) = trace(&scratch, &[engine, &["./behave", mode]].concat());
            assert!(
                status.code() == Some(code) && text.contains(shown),
                "{mode}: {status}\n{text}"
            );
        }
    }
}

#[test]
fn a_signal_arrives_once_whether_sent_to_ptally_or_to_the_whole_job() {
    let scratch = with_behaviours();
    for group in ["", "-"] {
        let mut command =
            scratch.ptally(&["trace", "-o", "/dev/null", "./behave", "count-signals"]);
        let mut ptally = Running::start(command.process_group(0));
        ptally.line();
        signal(&scratch, "TERM", &format!("{group}{}", ptally.pid()));
        assert_eq!(ptally.child.wait().unwrap().code(), Some(1));
    }
}

#[test]
fn attaching_and_leaving_in_any_way_disturbs_no_wait() {
    let scratch = with_behaviours();
    let mut program = Running::start(&mut scratch.command("./behave", &["echo"]));
    program.line();
    for (ending, code) in [("INT", Some(0)), ("KILL", None), ("TERM", Some(0))] {
        let mut ptally = Running::start(&mut scratch.ptally(&[
            "trace",
            "-k",
            "-o",
            "trace",
            "-p",
            &program.pid(),
        ]));
        wait_for_trace_of(&scratch, "(chatter+0x");
        wait_for_trace_of(&scratch, "<unfinished ...>");
        assert_echoes(&mut program);
        wait_until_asleep(&program.pid());
        signal(&scratch, ending, &ptally.pid());
        assert_eq!(ptally.child.wait().unwrap().code(), code);
        assert_echoes(&mut program);
        std::fs::remove_file(scratch.path("trace")).unwrap();
    }
}

#[test]
fn a_launched_program_outlives_ptally() {
    let scratch = with_behaviours();
    let mut ptally =
        Running::start(&mut scratch.ptally(&["trace", "-k", "-o", "trace", "./behave", "echo"]));
    ptally.line();
    wait_until_asleep(&stdout_of(
        &mut scratch.command("pgrep", &["-P", &ptally.pid()]),
    ));
    // Waiting for a child closes its stdin, which the program shares.
    let stdin = ptally.child.stdin.take();
    ptally.child.kill().unwrap();
    ptally.child.wait().unwrap();
    ptally.child.stdin = stdin;
    assert_echoes(&mut ptally);
}
