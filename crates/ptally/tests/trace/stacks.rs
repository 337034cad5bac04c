//! `-k`.

use crate::objects;
use crate::support::{PTALLY, Scratch, stdout_of, target_source};
use serde_json::Value;

fn frames(call: &Value) -> &[Value] {
    call["stack"].as_array().unwrap()
}

/// For each getppid call, its functions from the root, as `;a;b;`.
fn getppid_stacks(scratch: &Scratch, args: &[&str]) -> Vec<String> {
    let calls = objects(
        scratch,
        "syscall",
        &[&["-k", "-e", "getppid"], args].concat(),
    );
    let name = |frame: &Value| format!("{};", frame["function"].as_str().unwrap_or("?"));
    calls
        .iter()
        .map(|call| {
            frames(call)
                .iter()
                .rev()
                .map(name)
                .fold(";".to_owned(), |all, name| all + &name)
        })
        .collect()
}

#[track_caller]
fn check(stacks: &[String], expected: &[(&str, usize)]) {
    assert!(
        !stacks.iter().any(|stack| stack.contains("truncated")),
        "{stacks:#?}"
    );
    for &(part, times) in expected {
        let found = stacks.iter().filter(|stack| stack.contains(part)).count();
        assert_eq!(found, times, "{part} in {stacks:#?}");
    }
}

#[test]
fn stacks_cross_threads_forks_signal_frames_and_many_pages() {
    let scratch = Scratch::new();
    let deep = format!(";main;{}ask;", "recurse;".repeat(300));
    let expected = [
        (";main;ask;", 1),
        (";on_thread;ask;", 2),
        (";main;in_child;ask;", 3),
        (";handler;ask;", 4),
        (";main;interrupted;", 4),
        (&deep, 5),
    ];
    for flags in [
        &[][..],
        &["-static"],
        &["-no-pie", "-fno-asynchronous-unwind-tables"],
    ] {
        scratch.compile("call_stacks.c", "program", flags);
        check(&getppid_stacks(&scratch, &["./program"]), &expected);
    }
}

#[test]
fn a_c_library_without_unwind_tables_is_crossed() {
    let scratch = Scratch::new();
    for linking in ["-static", "-pie"] {
        let flags = ["-O1", "-fno-inline", "-fPIE", linking, "-o", "program"];
        stdout_of(
            scratch
                .command("musl-gcc", &flags)
                .arg(target_source("call_stacks.c")),
        );
        let stacks = getppid_stacks(&scratch, &["./program"]);
        for (part, times) in [
            (";main;ask;", 1),
            (";on_thread;ask;", 2),
            (";main;interrupted;", 4),
        ] {
            let found = stacks.iter().filter(|stack| stack.contains(part)).count();
            assert_eq!(found, times, "{part} in {stacks:#?}");
        }
    }
}

#[test]
fn libraries_that_take_turns_at_one_address_are_told_apart() {
    let scratch = Scratch::new();
    scratch.compile("call_plugins.c", "host", &["-ldl"]);
    scratch.compile(
        "call_plugin.c",
        "a.so",
        &["-shared", "-fPIC", "-DNAME=apple", "-DPADDING=8"],
    );
    scratch.compile(
        "call_plugin.c",
        "b.so",
        &["-shared", "-fPIC", "-DNAME=berry", "-DPADDING=72"],
    );
    for engine in [&[][..], &["--seccomp"]] {
        let stacks = getppid_stacks(
            &scratch,
            &[engine, &["./host", "./a.so", "./b.so"]].concat(),
        );
        check(
            &stacks,
            &[(";main;entry;apple;", 3), (";main;entry;berry;", 3)],
        );
    }
}

#[test]
fn a_stripped_go_program_unwinds_like_its_unstripped_twin() {
    let scratch = Scratch::new();
    let source = target_source("go_work/main.go");
    stdout_of(
        scratch
            .command("go", &["build", "-o", "whole"])
            .arg(&source),
    );
    stdout_of(&mut scratch.command("strip", &["-o", "stripped", "whole"]));
    let part = ";runtime.main;main.main;main.work;main.ask;";
    check(&getppid_stacks(&scratch, &["./whole"]), &[(part, 3)]);
    let addresses = |program| {
        let calls = objects(&scratch, "syscall", &["-k", "-e", "getppid", program]);
        let mut addresses: Vec<_> = frames(&calls[0])
            .iter()
            .map(|frame| frame["address"].as_u64())
            .collect();
        addresses.dedup();
        addresses
    };
    assert_eq!(addresses("./stripped"), addresses("./whole"));
}

#[test]
fn stacks_equal_straces_frame_for_frame() {
    let scratch = Scratch::new();
    let args = ["-k", "-e", "openat,getdents64,write,close", "ls", "/usr"];
    stdout_of(scratch.command("strace", &["-o", "peer"]).args(args));
    let mut truth: Vec<Vec<String>> = Vec::new();
    for line in std::fs::read_to_string(scratch.path("peer"))
        .unwrap()
        .lines()
    {
        match line.strip_prefix(" > ") {
            Some(frame) => {
                let (module, address) = (frame.split('(').next(), frame.rsplit(' ').next());
                truth
                    .last_mut()
                    .unwrap()
                    .push(format!("{} {}", module.unwrap(), address.unwrap()));
            }
            None if line.starts_with("+++") => {}
            None => truth.push(Vec::new()),
        }
    }
    let place = |frame: &Value| {
        format!(
            "{} [{:#x}]",
            frame["module"].as_str().unwrap(),
            frame["address"].as_u64().unwrap()
        )
    };
    let physical = |call: &Value| {
        frames(call)
            .iter()
            .filter(|frame| frame["inlined"] == false)
            .map(place)
            .collect()
    };
    let ours: Vec<Vec<_>> = objects(&scratch, "syscall", &args)
        .iter()
        .map(physical)
        .collect();
    assert!(truth.len() > 5);
    assert_eq!(ours, truth);
}

#[test]
fn the_map_is_read_once_for_each_program() {
    let scratch = Scratch::new();
    let traced = [PTALLY, "trace", "-k", "-o", "trace", "ls", "-l", "/usr"];
    stdout_of(
        scratch
            .command("strace", &["-e", "%file", "-o", "peer"])
            .args(traced),
    );
    let opened = std::fs::read_to_string(scratch.path("peer")).unwrap();
    let of_target = opened
        .lines()
        .filter(|line| line.contains("maps\"") && !line.contains("/self/"));
    // Once for the stack of the exec itself, and once for ls.
    assert_eq!(of_target.count(), 2);
}
