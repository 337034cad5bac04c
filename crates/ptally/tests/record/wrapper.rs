//! The command cannot tell that it is wrapped, and neither can its caller.

use crate::support::{PTALLY, Running};
use crate::*;
use std::os::unix::process::{CommandExt, ExitStatusExt};

#[test]
fn the_exit_status_or_signal_passes_through() {
    let scratch = Scratch::new();
    let status = |script| output(&mut recorder(&scratch, "-q", &["sh", "-c", script])).status;
    assert_eq!(status("exit 42").code(), Some(42));
    assert_eq!(status("kill -TERM $$").signal(), Some(15));
}

#[test]
fn environment_descriptors_masks_and_limits_are_the_callers() {
    let scratch = Scratch::new();
    let look = "env; ls /proc/$$/fd; grep ^Sig[BI] /proc/self/status; ulimit -a; ldd /bin/sh | cut -d'(' -f1";
    for (preparation, variables) in [
        ("", ""),
        (
            "trap '' PIPE HUP; exec 7</dev/null <&-; ulimit -Sn 99",
            "A=1 LD_PRELOAD=libm.so.6 Z=2",
        ),
    ] {
        let run = |wrapper: &str| {
            let script = format!(
                "{preparation}\nexec env -i PATH=/usr/bin:/bin {variables} {wrapper} sh -c \"$0\""
            );
            silently(&mut scratch.command("sh", &["-c", &script, look]))
        };
        assert_eq!(run(&format!("{PTALLY} record -q --")), run(""));
    }
}

#[test]
fn a_signal_arrives_once_whether_sent_to_ptally_or_to_the_job() {
    let scratch = with_program("processes");
    for sign in ["", "-"] {
        let mut running = Running::start(
            recorder(&scratch, "-q", &["./processes", "count_signals"]).process_group(0),
        );
        assert_eq!(running.line(), "ready");
        proceed(&mut running);
        signal("TERM", &format!("{sign}{}", running.pid()));
        assert_eq!(running.line(), "1");
        assert!(running.child.wait().unwrap().success());
    }
}

#[test]
fn own_failures_exit_as_env_does_and_destroy_nothing() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("precious"), "data").unwrap();
    for (arguments, code, complaint) in [
        ("--force -o precious -- no-such-program", 127, "cannot run"),
        ("-- ./precious", 126, "Permission denied"),
        ("-o precious -- true", 125, "--force"),
        ("-o no/such/folder -- true", 125, "cannot create"),
        ("--force -o /dev/null -- true", 125, "not a regular file"),
        ("--config precious -- true", 125, "precious:1:"),
        ("--interval lots -- true", 125, "not a size"),
        ("-e heap -p 4194304", 125, "no process with pid"),
    ] {
        let ran = output(scratch.ptally(&["record"]).args(arguments.split(' ')));
        let said = String::from_utf8_lossy(&ran.stderr);
        assert!(
            ran.status.code() == Some(code) && said.contains(complaint),
            "{arguments}: {}: {said}",
            ran.status
        );
    }
    assert_eq!(
        std::fs::read_to_string(scratch.path("precious")).unwrap(),
        "data"
    );
    assert_eq!(scratch.path("").read_dir().unwrap().count(), 1);
}

#[test]
fn each_run_gets_a_fresh_private_file_and_a_next_step() {
    let scratch = Scratch::new();
    for name in ["true.ptally", "true.2.ptally"] {
        let ran = output(&mut scratch.ptally(&["record", "true"]));
        assert!(
            ran.stdout.is_empty()
                && ran
                    .stderr
                    .ends_with(format!("Next: ptally report {name}\n").as_bytes())
        );
        assert_eq!(
            std::os::unix::fs::MetadataExt::mode(&scratch.path(name).metadata().unwrap()) & 0o777,
            0o600
        );
    }
    assert_eq!(scratch.path("").read_dir().unwrap().count(), 2);
}

const COMPLETE: &str = "select int_value from metadata where name = 'complete'";

#[test]
fn a_limit_ends_the_recording_and_not_the_command() {
    let scratch = with_program("processes");
    for limit in ["--duration 100ms", "--max-size 1k"] {
        let _ = std::fs::remove_file(scratch.path(RECORDING));
        let mut running = Running::start(&mut recorder(
            &scratch,
            &format!("-q --exact {limit}"),
            &["./processes", "busy"],
        ));
        assert_eq!(running.line(), "ready");
        eventually("the recording is complete", || shows(&scratch, COMPLETE));
        proceed(&mut running);
        assert_eq!(running.line(), "done");
        proceed(&mut running);
        assert!(running.child.wait().unwrap().success());
        assert!(report(&scratch).contains("limit, while the program ran on"));
    }
}

#[test]
fn a_detached_command_keeps_the_pid() {
    let scratch = with_program("processes");
    let mut running = Running::start(&mut recorder(
        &scratch,
        "-q --exact --detach",
        &["./processes", "sixteen_threads"],
    ));
    assert_eq!(running.line(), running.pid());
    proceed(&mut running);
    assert!(running.child.wait().unwrap().success());
    eventually("the recording is complete", || shows(&scratch, COMPLETE));
    check(
        &scratch,
        "allocated",
        &[("allocate_and_wait", 16 * 5000 * 100)],
    );
}

#[test]
fn a_running_process_gets_ledgers_from_outside() {
    let scratch = with_program("processes");
    let mut running = Running::start(&mut scratch.command("./processes", &["busy"]));
    assert_eq!(running.line(), "ready");
    silently(&mut scratch.ptally(&[
        "record",
        "-q",
        "-o",
        RECORDING,
        "--duration",
        "100ms",
        "-p",
        &running.pid(),
    ]));
    let sizes = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", running.pid())).unwrap();
    let kernels: u64 = sizes
        .split_once("Rss:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(
        number(
            &scratch,
            "select sum(resident) from ledger_timeline group by ts order by ts desc limit 1"
        ),
        kernels << 10
    );
    assert_eq!(
        sql(
            &scratch,
            "select count(*) from ledger_entry where path = 'profiler'"
        ),
        "0"
    );
}
