//! The Nth write fails, once or from then on. `PTALLY_WRITE_STRIDE=1` tries every N.

use crate::support::{Scratch, output, stdout_of};
use crate::with_recording;
use std::fs;
use std::process::Output;

/// What was there before: a recording for the commands that write one, and else some text.
fn old_file(command: &str) -> &'static [u8] {
    match command {
        "record" | "explain" => include_bytes!("../fixtures/format-1.ptally"),
        _ => b"an earlier result",
    }
}

/// Runs ptally with each failure in turn, writing to `out/file`, which holds [`old_file`]. `judge` gets
/// its outcome and the names in `out`.
fn with_each_failure(
    arguments: &[&str],
    usual_stride: usize,
    judge: impl Fn(&Scratch, &Output, &[String]),
) {
    let stride =
        std::env::var("PTALLY_WRITE_STRIDE").map_or(usual_stride, |text| text.parse().unwrap());
    let scratch = with_recording();
    let shim = scratch.compile("safety/fail_writes.c", "shim.so", &["-shared", "-fPIC"]);
    for (nth, is_once) in (0..)
        .step_by(stride)
        .flat_map(|nth| [(nth, true), (nth, false)])
    {
        let _ = fs::remove_dir_all(scratch.path("out"));
        fs::create_dir(scratch.path("out")).unwrap();
        fs::write(scratch.path("out/file"), old_file(arguments[0])).unwrap();
        let mut ptally = scratch.ptally(arguments);
        ptally
            .env("LD_PRELOAD", &shim)
            .env("FAIL_AT", nth.to_string());
        let ran = output(ptally.envs(is_once.then_some(("FAIL_ONCE", "1"))));
        let entries = fs::read_dir(scratch.path("out")).unwrap();
        let left: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        println!("write {nth}, once: {is_once}: {left:?} {ran:?}");
        judge(&scratch, &ran, &left);
        if fs::remove_dir(scratch.path("failed")).is_err() {
            assert!(nth > 0, "no write failed");
            return;
        }
    }
}

fn complains(ran: &Output) -> bool {
    ran.stderr.starts_with(b"error: cannot write out/file")
}

fn assert_opens(scratch: &Scratch) {
    let check = ["sql", "--csv", "out/file", "pragma integrity_check"];
    assert!(stdout_of(&mut scratch.ptally(&check)).ends_with("\nok\n"));
    stdout_of(&mut scratch.ptally(&["report", "out/file"]));
}

#[test]
fn a_recorded_program_is_unharmed_and_what_is_left_opens() {
    let arguments = [
        "record",
        "-q",
        "--force",
        "-o",
        "out/file",
        "--",
        "sh",
        "-c",
        "echo fine; exit 7",
    ];
    with_each_failure(&arguments, 29, |scratch, ran, left| {
        assert_eq!((ran.status.code(), &*ran.stdout), (Some(7), &b"fine\n"[..]));
        assert!(ran.stderr.is_empty() || complains(ran));
        if !left.is_empty() {
            assert_opens(scratch);
        }
        if !complains(ran) {
            let query = "select int_value from metadata where name = 'complete'";
            assert!(
                stdout_of(&mut scratch.ptally(&["sql", "--csv", "out/file", query]))
                    .ends_with("\n1\n")
            );
        }
    });
}

#[test]
fn a_traced_program_is_unharmed() {
    let arguments = [
        "trace",
        "--force",
        "-o",
        "out/file",
        "--",
        "sh",
        "-c",
        "echo fine; exit 7",
    ];
    with_each_failure(&arguments, 1, |_, ran, _| {
        assert_eq!(ran.stdout, b"fine\n");
        assert!(
            ran.status.code() == Some(7)
                || ran.stderr.starts_with(b"error: the trace is incomplete")
        );
    });
}

/// The output is whole, or the old file is as it was and there is an error.
fn replaces_or_keeps(line: &str, usual_stride: usize, assert_whole: impl Fn(&Scratch)) {
    with_each_failure(
        &line.split(' ').collect::<Vec<_>>(),
        usual_stride,
        |scratch, ran, left| {
            assert_eq!(left, ["file"]);
            if ran.status.success() {
                assert_whole(scratch);
            } else {
                assert!(ran.status.code() == Some(1) && complains(ran));
                let old = old_file(line.split(' ').next().unwrap());
                assert!(fs::read(scratch.path("out/file")).unwrap() == old);
            }
        },
    );
}

#[test]
fn a_saved_ledger_appears_whole_or_not_at_all() {
    replaces_or_keeps("explain a.ptally --force -o out/file", 1, assert_opens);
}

#[test]
fn exports_and_pages_appear_whole_or_not_at_all() {
    for command in [
        "export a.ptally --format pprof -o",
        "export a.ptally --format firefox -o",
        "report a.ptally --html",
    ] {
        replaces_or_keeps(&format!("{command} out/file --force"), 1, |scratch| {
            let whole = output(&mut scratch.capped_ptally(&format!("{command} -"))).stdout;
            assert!(fs::read(scratch.path("out/file")).unwrap() == whole);
        });
    }
}

#[test]
fn a_limit_on_file_size_is_an_error_that_leaves_nothing() {
    let scratch = with_recording();
    for line in [
        "report a.ptally --html new",
        "explain a.ptally -o new",
        "symbolize a.ptally -o new",
    ] {
        let mut limited = scratch.command("prlimit", &["--fsize=5000", crate::support::PTALLY]);
        let ran = output(limited.args(line.split(' ')));
        assert!(
            ran.status.code() == Some(1) && ran.stderr.starts_with(b"error: cannot write"),
            "{line}: {ran:?}"
        );
        assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 2, "{line}");
    }
}
