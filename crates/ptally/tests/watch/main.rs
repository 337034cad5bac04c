//! `watch` on a program that grows on cue: into a pipe, on a terminal, and scraped by Prometheus.
#![cfg(target_os = "linux")]

mod fleet;
mod serving;
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::io::Write;
use support::{PTALLY, Running, Scratch, assert_near, output, stdout_of};

/// What the program keeps at its start, and for each cue.
const STEP: u64 = 16 << 20;

/// A folder with the program, under a name that no other test's has.
fn program() -> (Scratch, String) {
    let scratch = Scratch::new();
    let name = format!("grows{}", scratch.path("").file_name().unwrap().display());
    scratch.compile("grows_on_cue.c", &name, &[]);
    (scratch, name)
}

fn start(scratch: &Scratch, name: &str) -> Running {
    let mut app = Running::start(&mut scratch.command(scratch.path(name), &[]));
    app.line();
    app
}

fn grow(app: &mut Running) {
    writeln!(app.child.stdin.as_ref().unwrap()).unwrap();
    app.line();
}

fn kernel_rss(app: &Running) -> u64 {
    let rollup = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", app.pid())).unwrap();
    let line = rollup
        .lines()
        .find(|line| line.starts_with("Rss:"))
        .unwrap();
    line.split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<u64>()
        .unwrap()
        * 1024
}

/// Tries until `attempt` gives something.
#[track_caller]
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut found = None;
    support::eventually("an attempt succeeds", || {
        found = attempt();
        found.is_some()
    });
    found.unwrap()
}

#[test]
fn lines_follow_the_program_until_it_ends() {
    let (scratch, name) = program();
    let mut app = start(&scratch, &name);
    let mut watch = Running::start(&mut scratch.ptally(&["watch", &app.pid(), "--every", "100ms"]));
    let mut next = || -> BTreeMap<String, u64> {
        let word = |word: &str| {
            word.split_once('=')
                .and_then(|(key, value)| Some((key.to_owned(), value.parse().ok()?)))
        };
        watch.line().split(' ').filter_map(word).collect()
    };
    let first = next();
    assert_near("rss", first["rss"], kernel_rss(&app), 0.5);
    assert_near("live", first["heap/live"], STEP, 1.0);
    let rows = first
        .iter()
        .filter(|(key, _)| !["pid", "rss", "pss", "swap"].contains(&key.as_str()));
    assert_eq!(rows.map(|(_, bytes)| bytes).sum::<u64>(), first["rss"]);
    grow(&mut app);
    eventually(|| (next()["heap/live"].abs_diff(2 * STEP) < STEP / 50).then_some(()));
    drop(app);
    assert!(watch.child.wait().unwrap().success());
}

#[test]
fn a_terminal_gets_growth_by_row_within_its_size() {
    let (scratch, name) = program();
    let mut app = start(&scratch, &name);
    let line = format!("stty rows 20 cols 90; exec '{PTALLY}' watch {name} --every 100ms");
    let mut terminal = scratch.command("script", &["-qec", &line, "/dev/null"]);
    let mut watch = Running::start(terminal.env("TERM", "xterm").env("NO_COLOR", "1"));
    let mut next_frame = || {
        while !watch.line().contains("\x1b[H") {}
        let lines = std::iter::repeat_with(|| watch.line().replace("\x1b[K", ""));
        lines
            .take_while(|line| !line.contains("\x1b[J"))
            .collect::<Vec<_>>()
    };
    next_frame();
    grow(&mut app);
    let has_grown = |line: &String| line.contains(" +16.0 MiB ") && line.ends_with("live");
    let frame = eventually(|| Some(next_frame()).filter(|frame| frame.iter().any(has_grown)));
    assert!(
        frame.len() < 20
            && frame
                .iter()
                .all(|line| line.chars().count() <= 90 && !line.contains('\x1b')),
        "{frame:#?}"
    );
    assert!(
        frame.iter().any(|line| line.contains(r#"odd"\x1b[2J"#)),
        "{frame:#?}"
    );
    drop(app);
    assert!(watch.child.wait().unwrap().success());
}

#[test]
fn a_line_of_json_is_a_saved_ledger_and_totals_cover_all_of_a_name() {
    let (scratch, name) = program();
    let (_small, mut large) = (start(&scratch, &name), start(&scratch, &name));
    grow(&mut large);
    let line = stdout_of(&mut scratch.ptally(&["watch", &name, "--json", "-n", "1"]));
    let look: serde_json::Value = serde_json::from_str(&line).unwrap();
    assert_eq!(look["pid"].to_string(), large.pid());
    assert_near(
        "both heaps",
        look["group"]["pss_by_kind"]["heap"].as_u64().unwrap(),
        3 * STEP,
        3.0,
    );
    std::fs::write(scratch.path("look.json"), line).unwrap();
    stdout_of(&mut scratch.ptally(&["check", "look.json", "--max", "heap/live=33M"]));
}

#[test]
fn a_cgroup_s_chosen_process_is_followed_for_a_time() {
    let (scratch, name) = program();
    let (small, mut large) = (start(&scratch, &name), start(&scratch, &name));
    grow(&mut large);
    std::fs::create_dir(scratch.path("unit")).unwrap();
    let members = format!("{}\n{}\n", small.pid(), large.pid());
    std::fs::write(scratch.path("unit/cgroup.procs"), members).unwrap();
    let mut watch = scratch.ptally(&["watch", "--cgroup", "./unit", "--duration", "100ms"]);
    let line = stdout_of(watch.args(["--process", &small.pid()]));
    assert_eq!(line.lines().count(), 1);
    assert!(line.contains(&format!(" pid={} ", small.pid())) && line.contains(" processes=2 "));
}

#[test]
fn what_is_not_there_is_an_error() {
    let (scratch, name) = program();
    for (args, words) in [
        (&["watch", "2147483647"][..], "no process with pid"),
        (&["watch", &name], "found no running process"),
        (&["watch", "--cgroup", &name], "found no running process"),
    ] {
        let ran = output(&mut scratch.ptally(args));
        assert!(
            ran.status.code() == Some(1) && String::from_utf8_lossy(&ran.stderr).contains(words),
            "{args:?}"
        );
    }
}
