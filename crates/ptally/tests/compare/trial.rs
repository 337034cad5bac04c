//! `try`, on a program whose memory is known by construction.

use crate::MIB;
use crate::support::{Running, Scratch, assert_near, eventually, output, stdout_of};
use serde_json::Value;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

fn built(flags: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("tried.c", "app", flags);
    scratch
}

fn tried(scratch: &Scratch, line: &str) -> Value {
    let mut command = scratch.ptally(&["try", "--json", "--runs", "2"]);
    serde_json::from_str(&stdout_of(command.args(line.split(' ')))).unwrap()
}

#[track_caller]
fn variant<'a>(trial: &'a Value, name: &str) -> &'a Value {
    let mut all = trial["variants"].as_array().unwrap().iter();
    all.find(|one| one["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {trial}"))
}

fn runs(scratch: &Scratch) -> Vec<String> {
    let text = std::fs::read_to_string(scratch.path("runs")).unwrap_or_default();
    text.lines().map(str::to_owned).collect()
}

fn is_running(scratch: &Scratch) -> bool {
    let mut processes = std::fs::read_dir("/proc").unwrap().flatten();
    processes.any(|one| {
        one.path()
            .join("exe")
            .read_link()
            .is_ok_and(|exe| exe == scratch.path("app"))
    })
}

#[test]
fn it_runs_as_often_as_it_says_and_its_line_can_be_pasted() {
    let scratch = built(&[]);
    let script = format!(
        "printf 12345 | '{}' try --runs 2 --with \"LEAN=it's so\" --with BROKEN=1 -- ./app 32 0 50 'a  $b' \"$(printf '\\377')\"",
        crate::support::PTALLY
    );
    let ran = output(&mut scratch.command("sh", &["-c", &script]));
    let [text, said] = [ran.stdout, ran.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let inputs = runs(&scratch);
    assert!(
        said.contains(&format!("run {} times in all", inputs.len())),
        "{said}"
    );
    assert!(inputs.iter().all(|length| length == "5"), "{inputs:?}");
    assert!(!text.contains("own output") && !said.contains("own output"));
    assert!(
        text.contains("failed: it exited with status 3: cannot go on"),
        "{text}"
    );

    let line = text.lines().last().unwrap();
    std::fs::remove_file(scratch.path("app")).unwrap();
    std::os::unix::fs::symlink("/bin/sh", scratch.path("app")).unwrap();
    std::fs::write(
        scratch.path("32"),
        "echo \"$LEAN|$3|$(printf %s \"$4\" | od -An -to1)\"",
    )
    .unwrap();
    assert_eq!(
        stdout_of(&mut scratch.command("sh", &["-c", line])),
        "it's so|a  $b| 377\n"
    );
}

#[test]
fn the_whole_tree_is_measured_and_equals_do_not_win() {
    let scratch = built(&[]);
    let trial = tried(
        &scratch,
        "--with UNHEARD_OF=1 --with GOGC=10 --with API_TOKEN=hunter2 -- ./app 24 2 600",
    );
    let peak = variant(&trial, "bare")["peak"]["median"].as_u64().unwrap();
    assert_near("three processes", peak, 72 * MIB, 5.0);
    assert!(variant(&trial, "bare")["cpu"]["min"].as_u64().unwrap() > 0);
    assert_eq!(variant(&trial, "jemalloc")["no_effect"], Value::Null);
    for name in ["UNHEARD_OF=1", "GOGC=10"] {
        assert_eq!(variant(&trial, name)["no_effect"], "not-read");
        assert_ne!(trial["winner"]["name"], name);
    }
    assert!(!trial.to_string().contains("hunter2"));
}

#[test]
fn a_variant_that_cannot_reach_the_program_says_why() {
    let check = |flags, wrapper, why| {
        let trial = tried(&built(flags), &format!("-- {wrapper}./app 8 0 700"));
        assert_eq!(variant(&trial, "jemalloc")["no_effect"], why, "{trial}");
        assert_ne!(trial["winner"]["name"], "jemalloc");
    };
    // They mostly sleep.
    std::thread::scope(|scope| {
        scope.spawn(|| check(&["-static"][..], "", "static"));
        scope.spawn(|| check(&["-DOWN_MALLOC"], "", "built-in-allocator"));
        scope.spawn(|| check(&[], "env -i ", "environment-cleared"));
        scope.spawn(|| check(&["-ljemalloc"], "", "already-in-use"));
    });
}

#[test]
fn a_server_and_a_daemon_are_ended_after_their_time() {
    let scratch = built(&[]);
    std::fs::write(scratch.path("daemon"), "./app 16 1 600000 &").unwrap();
    for command in ["./app 16 1 600000", "sh daemon"] {
        let trial = tried(&scratch, &format!("--duration 300ms -- {command}"));
        let bare = variant(&trial, "bare");
        assert!(
            bare["runs"][0]["status"].is_null() && bare["remark"].is_null(),
            "{bare}"
        );
        assert!(!is_running(&scratch));
    }
    let trial = tried(&scratch, "-- sh daemon");
    assert!(
        variant(&trial, "bare")["remark"]
            .to_string()
            .contains("--duration")
    );
    assert!(!is_running(&scratch));
}

#[test]
fn an_interruption_ends_the_command_and_the_trial() {
    let scratch = built(&[]);
    let mut command = scratch.ptally(&["try", "--", "./app", "1", "2", "600000"]);
    let mut running = Running::start(command.stderr(Stdio::null()));
    drop(running.child.stdin.take());
    eventually("the command runs", || runs(&scratch).len() == 1);
    stdout_of(&mut scratch.command("kill", &["-TERM", &running.pid()]));
    assert!(running.line().starts_with("Interrupted"));
    assert_eq!(running.finish().signal(), Some(libc::SIGTERM));
    assert!(!is_running(&scratch) && runs(&scratch).len() == 1);
}

#[test]
fn a_command_that_cannot_start_is_not_repeated() {
    let scratch = Scratch::new();
    for (line, code, words) in [
        ("try -- ./missing", 1, "cannot run `./missing`"),
        ("try -- env ./missing", 1, "did not start (status 127)"),
        ("try --with nothing -- true", 2, "like MALLOC_ARENA_MAX=2"),
    ] {
        crate::expect(&scratch, line, code, words);
    }
}

#[test]
fn the_remedy_of_a_finding_is_tried() {
    let scratch = built(&[]);
    let mut command = scratch.ptally(&["try", "--json", "--runs", "2", "./app", "32", "0", "900"]);
    command.env("IDLE", "1").env("MALLOC_TOP_PAD_", "268435456");
    let trial: Value = serde_json::from_str(&stdout_of(&mut command)).unwrap();
    let remedy = variant(&trial, "MALLOC_TOP_PAD_=131072");
    assert_eq!(remedy["finding"], "arena-tops");
    let mean = |one: &Value| one["mean"]["median"].as_u64().unwrap();
    assert!(mean(remedy) < mean(variant(&trial, "bare")) / 2, "{trial}");
}
