//! Forked workers and shared memory, against the kernel's own totals.

use crate::support::{Running, Scratch, assert_near, conda, eventually, stdout_of, target_source};
use crate::{Ledger, MIB, Target, json, kernel, list, number, ptally};
use serde_json::Value;
use std::path::Path;

fn group_of(target: &Target) -> Value {
    Ledger::of(&["--tree", &target.pid()]).0["group"].take()
}

fn finding<'a>(whole: &'a Value, kind: &str) -> Option<&'a Value> {
    list(&whole["findings"])
        .iter()
        .find(|one| one["kind"] == kind)
}

/// The kernel's PSS of the group's anonymous memory.
fn anonymous_pss(group: &Value) -> u64 {
    let of = |one: &Value| kernel(&one["pid"].to_string(), "smaps_rollup", "Pss_Anon");
    list(&group["processes"]).iter().map(of).sum()
}

/// The group of forked_workers.py, and the kernel's figure for it.
fn python(program: &Path, args: &[&str]) -> (Value, u64) {
    let scratch = Scratch::new();
    let mut command = scratch.command(program, &[]);
    command.arg(target_source("forked_workers.py")).args(args);
    let target = Target::run(command, scratch).settled();
    let group = group_of(&target);
    let pss = anonymous_pss(&group);
    let bytes = list(&group["findings"])
        .iter()
        .map(|one| number(&one["bytes"]));
    assert!(bytes.sum::<u64>() <= pss, "{}", group["findings"]);
    (group, pss)
}

fn check_freezing(program: &Path) {
    let (group, before) = python(program, &[]);
    let first = &group["findings"][0];
    assert_eq!(first["kind"], "copy-on-write", "{program:?}");
    assert!(
        first["remedy"]
            .as_str()
            .unwrap()
            .starts_with("call gc.freeze()")
    );
    let (frozen, after) = python(program, &["freeze"]);
    assert_near("saved", number(&first["saves"]), before - after, 25.0);
    assert_eq!(finding(&frozen, "copy-on-write"), None, "{program:?}");
}

#[test]
fn freezing_saves_what_the_collector_copied() {
    check_freezing(Path::new("python3"));
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn the_collector_is_found_in_other_releases() {
    for version in ["3.8", "3.10", "3.13", "3.14"] {
        check_freezing(&conda("pythons").join(version).join("bin/python3"));
    }
}

#[test]
fn freezing_is_not_promised_to_stop_reference_counts() {
    for (args, is_offered) in [(&["touch"][..], true), (&["touch", "freeze"], false)] {
        let (group, _) = python(Path::new("python3"), args);
        let found = finding(&group, "copy-on-write").unwrap();
        let remedy = found["remedy"].as_str().unwrap();
        assert!(
            remedy.contains("reference count") && found["saves"].is_null(),
            "{found}"
        );
        assert_eq!(remedy.contains("gc.freeze()"), is_offered);
    }
}

#[test]
fn loading_before_the_fork_saves_what_the_workers_repeat() {
    for more in [&[][..], &["shifted"], &["shifted", "table"]] {
        let (group, before) = python(Path::new("python3"), &[&["late"], more].concat());
        let first = &group["findings"][0];
        assert_eq!(first["kind"], "loaded-after-fork", "{more:?}");
        let (healthy, after) = python(Path::new("python3"), &[&["freeze"], more].concat());
        let what = format!("saved with {more:?}");
        assert_near(&what, number(&first["saves"]), before - after, 25.0);
        assert_eq!(finding(&healthy, "loaded-after-fork"), None);
    }
}

#[test]
fn nothing_is_promised_of_what_workers_hold_in_different_amounts() {
    let (group, _) = python(Path::new("python3"), &["late", "uneven"]);
    let found = finding(&group, "loaded-after-fork").unwrap();
    assert!(found["saves"].is_null(), "{found}");
}

#[test]
fn giving_back_a_segments_pages_frees_them_and_ends_the_finding() {
    let script = "import mmap, os, sys\n\
        file = os.memfd_create('pool'); os.write(file, b'x' * (48 << 20))\n\
        view = mmap.mmap(file, 0); print('{}', flush=True); sys.stdin.readline()\n\
        view.madvise(mmap.MADV_REMOVE, 1 << 20, 47 << 20)\n\
        print(os.fstat(file).st_blocks * 512, flush=True); sys.stdin.read()";
    let scratch = Scratch::new();
    let mut target = Target::run(scratch.command("python3", &["-c", script]), scratch);
    let group = group_of(&target);
    let found = finding(&group, "shared-memory").unwrap();
    assert!(found["remedy"].as_str().unwrap().contains("MADV_REMOVE"));
    let freed = 48 * MIB - target.ask();
    assert_near("freed", number(&found["bytes"]), freed, 25.0);
    assert_eq!(
        finding(&Ledger::of(&["--tree", &target.pid()]).0, "shared-memory"),
        None
    );
}

#[test]
fn a_counter_on_each_page_is_a_finding_and_new_contents_are_none() {
    let [counting, rewriting, reading] = ["count", "rewrite", "read"].map(|mode| {
        let mut target = Target::start("forked_workers.c", &[], &["32", "3", mode]);
        target.ask();
        let group = group_of(&target);
        let pss = anonymous_pss(&group);
        (group, pss)
    });
    let first = &counting.0["findings"][0];
    assert_eq!(first["kind"], "copy-on-write");
    assert_near(
        "saved",
        number(&first["saves"]),
        counting.1 - reading.1,
        5.0,
    );
    for (group, pss) in [counting, rewriting.clone(), reading.clone()] {
        let bytes = list(&group["findings"])
            .iter()
            .map(|one| number(&one["bytes"]));
        assert!(bytes.sum::<u64>() <= pss, "{}", group["findings"]);
    }
    for (healthy, _) in [rewriting, reading] {
        assert_eq!(finding(&healthy, "copy-on-write"), None);
    }
}

#[test]
fn a_segment_counts_whole_and_once() {
    // Long arguments leave room for the titles.
    let room = "-".repeat(40);
    let target = Target::start("forked_workers.c", &[], &["24", "150", "segment", &room]).settled();
    let group = group_of(&target);
    let segment = &group["segments"][0];
    assert_eq!(number(&segment["processes"]), 151);
    assert_near("mapped in", number(&segment["pss"]), 6 * MIB, 5.0);
    if segment["is_whole"] == true {
        assert_eq!(number(&segment["resident"]), 48 * MIB);
        assert_near(
            "the rest",
            number(&group["total"]) - number(&group["pss"]),
            42 * MIB,
            1.0,
        );
        assert_eq!(group["findings"][0]["kind"], "shared-memory");
    } else {
        let mut files = std::fs::read_dir(format!("/proc/{}/map_files", target.pid())).unwrap();
        assert!(files.next().unwrap().unwrap().path().metadata().is_err());
    }

    let text = stdout_of(&mut ptally(&["explain", "--tree", &target.pid()]));
    assert!(text.lines().count() <= 120, "{text}");
    assert!(
        text.contains("pool: worker ") && text.contains("password=***"),
        "{text}"
    );
    let titled = Ledger::of(&["--tree", &target.pid(), "--process", "pool: worker 7"]);
    assert_eq!(titled.0["pid"], target.truth["workers"][7]);
    assert!(!text.contains("hunter2") && !group.to_string().contains("hunter2"));
}

#[test]
fn a_small_segment_is_no_finding() {
    let target = Target::start("forked_workers.c", &[], &["4", "2", "segment"]).settled();
    assert_eq!(finding(&group_of(&target), "shared-memory"), None);
}

#[test]
fn the_verdict_names_the_largest_row() {
    let target = Target::start("forked_workers.c", &[], &["32", "2", "read"]).settled();
    let text = stdout_of(&mut ptally(&["explain", "--tree", &target.pid()]));
    assert!(
        text.lines().next().unwrap().ends_with("% is heap."),
        "{text}"
    );
}

/// The group, as it is seen by one who may not follow `/proc/PID/map_files`.
fn unprivileged(target: &Target, args: &[&str]) -> Value {
    let mut explain = ptally(&[]);
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    if status.contains("\nUid:\t0\t") {
        let dropped = "--bounding-set=-sys_admin,-checkpoint_restore";
        explain = target.scratch.command("setpriv", &[dropped, crate::PTALLY]);
    }
    let text = stdout_of(explain.args(["explain", "--json"]).args(args));
    serde_json::from_str::<Value>(&text).unwrap()["group"].take()
}

#[test]
fn a_cgroup_tells_of_an_anonymous_segment_without_privileges() {
    let target = Target::start("forked_workers.c", &[], &["24", "1", "segment"]).settled();
    let pids = format!("{}\n{}\n", target.pid(), target.truth["workers"][0]);
    let charge = 48 * MIB;
    for (name, text) in [
        ("cgroup.procs", pids),
        ("memory.current", charge.to_string()),
        ("memory.stat", format!("file {charge}\nshmem {charge}\n")),
    ] {
        std::fs::write(target.scratch.path(name), text).unwrap();
    }
    let folder = target.scratch.path("").display().to_string();
    for (args, bytes) in [
        (["--tree", &target.pid()], 6 * MIB),
        (["--cgroup", &folder], charge),
    ] {
        let group = unprivileged(&target, &args);
        assert_eq!(group["segments"][0]["is_whole"], false);
        assert_near(
            "segment",
            number(&group["segments"][0]["resident"]),
            bytes,
            2.0,
        );
    }
}

#[test]
fn a_named_segment_is_whole_without_privileges() {
    let script = "import mmap, os, sys\n\
        file = os.memfd_create('pool'); os.write(file, b'x' * (40 << 20))\n\
        view = mmap.mmap(file, 0); print('{}', flush=True); sys.stdin.read()";
    let scratch = Scratch::new();
    let target = Target::run(scratch.command("python3", &["-c", script]), scratch);
    let group = unprivileged(&target, &["--tree", &target.pid()]);
    assert_eq!(group["segments"][0]["path"], "shared/memfd/pool");
    assert_eq!(number(&group["segments"][0]["resident"]), 40 * MIB);
}

#[test]
fn the_process_with_the_most_private_memory_is_detailed() {
    let script = "import os, sys\n\
        shared = b'x' * (40 << 20)\n\
        if os.fork() and os.fork() == 0:\n    \
            del shared; own = b'y' * (12 << 20); print(os.getpid(), flush=True)\n\
        sys.stdin.read()";
    let scratch = Scratch::new();
    let target = Target::run(scratch.command("python3", &["-c", script]), scratch);
    let ledger = Ledger::of(&["--tree", &target.pid()]).0;
    assert_eq!(ledger["pid"], target.truth);
    assert_eq!(ledger["group"]["processes"][0]["pid"], target.truth);
    assert_eq!(finding(&ledger, "shared-memory"), None);
}

#[test]
fn a_recording_sums_what_its_workers_copied() {
    let scratch = Scratch::new();
    let program = scratch.compile("forked_workers.c", "app", &[]);
    let mut record = scratch.ptally(&["record", "-q", "-e", "heap", "--every", "100ms"]);
    record
        .args(["-o", "run.ptally", "--"])
        .arg(program)
        .args(["24", "2", "count"]);
    let mut running = Running::start(&mut record);
    running.line();
    std::io::Write::write_all(running.child.stdin.as_mut().unwrap(), b"\n").unwrap();
    running.line();
    let path = scratch.path("run.ptally").display().to_string();
    let query = "select count(distinct upid) from ledger where detail like '%copy-on-write made%'";
    eventually("both workers were walked", || {
        stdout_of(&mut ptally(&["sql", "--csv", &path, query])).ends_with("2\n")
    });
    drop(running.child.stdin.take());
    running.finish();
    let ledger = json("explain", &[&path]);
    let found = finding(&ledger, "copy-on-write").unwrap();
    assert_near("copied", number(&found["bytes"]), 24 * MIB, 5.0);
    let text = stdout_of(&mut ptally(&["report", &path]));
    assert!(text.contains("the 2 workers have"), "{text}");
}
