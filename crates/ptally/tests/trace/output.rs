//! What a trace says.

use crate::support::{Scratch, output, stdout_of};
use crate::{objects, trace, with_behaviours};
use std::collections::BTreeMap;

#[test]
fn arguments_and_results_are_decoded() {
    let scratch = with_behaviours();
    let (status, text) = trace(&scratch, &["./behave", "arguments"]);
    assert!(status.success());
    let folder = scratch.path("").canonicalize().unwrap();
    let text = text.replace(folder.to_str().unwrap(), "DIR");
    let text = text
        .split(' ')
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    assert!(
        text.starts_with(r#"execve("./behave", ["./behave", "arguments"], 0x"#),
        "{text}"
    );
    for expected in [
        r#"openat(AT_FDCWD, "a\n\33b", O_RDWR|O_CREAT|O_CLOEXEC, 0600) = 3<DIR/a\n\33b> <0."#,
        r#"write(3<DIR/a\n\33b>, "hello\n", 6) = 6"#,
        r#">, "ello\n", 8, 1) = 5"#,
        ">, {st_mode=S_IFREG|0600, st_size=6, ...}) = 0",
        "mmap(NULL, 8192, PROT_READ, MAP_SHARED, 3<",
        r#"openat(AT_FDCWD, "missing", O_RDONLY) = -1 ENOENT (No such file or directory)"#,
        "openat(AT_FDCWD, 0x1, O_RDONLY) = -1 EFAULT",
        ">, 0x1, -1) = -1 EINVAL",
        "syscall_0x270f(",
        "socket(AF_INET, SOCK_DGRAM|SOCK_NONBLOCK, 0) = 4<socket:[",
        r#"{sa_family=AF_INET, sin_port=htons(0), sin_addr=inet_addr("127.0.0.1")}, 16) = 0"#,
        "exit_group(0) = ?\n+++ exited with 0 +++\n",
    ] {
        assert!(text.contains(expected), "no `{expected}` in:\n{text}");
    }
}

#[test]
fn a_selection_shows_the_same_calls_with_and_without_seccomp() {
    let scratch = with_behaviours();
    for engine in [&[][..], &["--seccomp"]] {
        let args = [
            engine,
            &[
                "-e",
                "%network,writev",
                "sh",
                "-c",
                "./behave arguments; true",
            ],
        ]
        .concat();
        let calls = objects(&scratch, "syscall", &args);
        let seen: Vec<_> = calls
            .iter()
            .map(|call| (call["name"].as_str().unwrap(), call["errno"].as_str()))
            .collect();
        assert_eq!(
            seen,
            [("writev", Some("EINVAL")), ("socket", None), ("bind", None)]
        );
    }
}

/// Calls and errors by name, from a table in strace's layout.
fn counts(table: &str) -> BTreeMap<String, String> {
    let rows = table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[0].parse::<f64>().is_ok())
        .map(|row| {
            (
                row[row.len() - 1].to_owned(),
                row[3..row.len() - 1].join(" "),
            )
        })
        .collect()
}

#[test]
fn counts_equal_straces() {
    let scratch = Scratch::new();
    for command in [
        &["ls", "-l", "/usr/lib"][..],
        &["/usr/bin/python3", "-B", "-I", "-c", "import json"],
    ] {
        stdout_of(
            scratch
                .command("strace", &["-f", "-c", "-o", "peer"])
                .args(command),
        );
        let mut truth = counts(&std::fs::read_to_string(scratch.path("peer")).unwrap());
        let mut ours = counts(&trace(&scratch, &[&["-c"], command].concat()).1);
        // How often the heap grows depends on where it happens to start.
        for table in [&mut truth, &mut ours] {
            table.retain(|name, _| !["brk", "mmap", "total"].contains(&name.as_str()));
        }
        assert!(truth.len() > 10);
        assert_eq!(ours, truth);
    }
}

#[test]
fn failures_are_explained_and_have_envs_exit_codes() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("precious"), "keep").unwrap();
    for (args, code, message) in [
        (
            &["no-such-program"][..],
            127,
            "cannot run `no-such-program`",
        ),
        (&["./precious"], 126, "Permission denied"),
        (&["-o", "precious", "touch", "ran"], 125, "--force"),
        (
            &["-o", "no/folder", "touch", "ran"],
            125,
            "cannot write no/folder",
        ),
        (&["-o", "/dev/full", "true"], 125, "the trace is incomplete"),
        (&["-p", "2147483647"], 125, "no such process"),
    ] {
        let ran = output(scratch.ptally(&["trace"]).args(args));
        let stderr = String::from_utf8_lossy(&ran.stderr);
        assert!(
            ran.status.code() == Some(code) && stderr.contains(message),
            "{args:?}: {stderr}"
        );
    }
    assert!(!scratch.path("ran").exists());
    assert_eq!(std::fs::read(scratch.path("precious")).unwrap(), b"keep");
}
