//! Every `sh` block must run as it stands, among stand-ins for the reader's programs and files.

use crate::support::{Running, Scratch, conda, in_project, output, stdout_of};
use crate::{pages_with, ptally, shell};
use std::fs;
use std::net::TcpListener;

/// What would take minutes or never end, and the same cut short.
const SHORTENED: [(&str, &str); 4] = [
    ("ptally watch ", "ptally watch -n 1 "),
    ("-e cpu -p ", "-e cpu --duration 10ms -p "),
    ("--duration 10m ", "--duration 10ms "),
    ("--from 1m --to 10m", "--from 10ms --to 100ms"),
];

/// What a page's commands must print, beyond succeeding.
const EXPECTED: [(&str, &str); 3] = [
    ("deploying.md", "open_session"),
    ("recording.md", "open_session"),
    ("binary-tools.md", "ROUTINE ======================== main"),
];

/// A folder with the programs that pages speak of, a recording and a gperftools profile.
fn prepared() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("manual_server.c", "server", &[]);
    stdout_of(&mut ptally(
        &scratch,
        "record -q --exact -o recording -- ./server",
    ));
    let profiled = [
        ("LD_PRELOAD", "libprofiler.so.0"),
        ("CPUPROFILE", "cpu.prof"),
    ];
    stdout_of(scratch.command("./server", &["spin"]).envs(profiled));
    scratch
}

/// A folder for one page, with each recording that `script` reads and does not write.
fn folder_for(script: &str, prepared: &Scratch) -> Scratch {
    let scratch = Scratch::new();
    let copy = |from, to: &str| {
        fs::create_dir_all(scratch.path(to).parent().unwrap()).unwrap();
        fs::copy(from, scratch.path(to)).unwrap();
    };
    for name in ["server", "job", "build/server", "IMAGE/app/server"] {
        copy(prepared.path("server"), name);
    }
    copy(prepared.path("cpu.prof"), "cpu.prof");
    copy(
        in_project("crates/ptally/tests/saved/maps/vmmap.txt"),
        "vmmap.txt",
    );
    for word in script.split_whitespace() {
        if word.ends_with(".ptally")
            && !word.contains('/')
            && !script.contains(&format!("-o {word}"))
        {
            copy(prepared.path("recording"), word);
        }
    }
    scratch
}

/// `script` without the lines that build or test the project. Its scripts must at least exist.
fn without_builds(script: &str) -> String {
    let is_kept = |line: &&str| {
        let program = line.split(' ').next().unwrap();
        let is_script = program.starts_with("scripts/");
        assert!(!is_script || in_project(program).exists(), "{line}");
        !is_script && program != "cargo"
    };
    script
        .lines()
        .filter(is_kept)
        .map(|line| format!("{line}\n"))
        .collect()
}

#[test]
fn the_manuals_commands_run() {
    run_pages(false);
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn the_manuals_commands_with_pprof_run() {
    run_pages(true);
}

/// Runs the pages that need the standalone pprof, or the others.
fn run_pages(with_pprof: bool) {
    let prepared = prepared();
    // Only processes and ports of our own may answer to the names that the pages use.
    let name = format!("manual-{}", std::process::id());
    std::os::unix::fs::symlink("server", prepared.path(&name)).unwrap();
    let mut server = Running::start(&mut prepared.command(prepared.path(&name), &["wait"]));
    let (address, pid) = (server.line(), server.pid());
    let pyroscope = TcpListener::bind("127.0.0.1:0").unwrap();
    let pyroscope_address = pyroscope.local_addr().unwrap().to_string();
    let ours = [
        ("--listen 9847", "--listen 127.0.0.1:0"),
        ("4182", &pid),
        ("postgres", &name),
        ("0x7f3a5c0012d0", &address),
        ("localhost:4040", &pyroscope_address),
    ];

    for (page, script) in pages_with("sh") {
        if page.path.ends_with("binary-tools.md") != with_pprof {
            continue;
        }
        let mut script = without_builds(&script);
        for (written, run) in SHORTENED.into_iter().chain(ours) {
            script = script.replace(written, run);
        }
        assert!(
            script.matches("://").count() == script.matches(&pyroscope_address).count(),
            "{script}"
        );
        let scratch = folder_for(&script, &prepared);
        fs::create_dir(scratch.path("db.service")).unwrap();
        fs::write(scratch.path("db.service/cgroup.procs"), &pid).unwrap();
        fs::create_dir_all(scratch.path("system.slice/db.service")).unwrap();
        fs::write(scratch.path("system.slice/cgroup.procs"), "").unwrap();
        fs::write(scratch.path("system.slice/db.service/cgroup.procs"), &pid).unwrap();

        let stand_ins = include_str!("stand_ins.sh");
        let mut run = shell(&scratch, &format!("{stand_ins}\n{script}"));
        run.env("HOME", scratch.path(""))
            .envs(with_pprof.then(|| ("PPROF_FOLDER", conda("pprof"))));
        let ran = output(run.env("SAVED_MAPS", in_project("crates/ptally/tests/saved/maps")));
        let printed = String::from_utf8_lossy(&ran.stdout);
        let mut expected = EXPECTED
            .iter()
            .filter(|(file, _)| page.path.ends_with(file));
        assert!(
            ran.status.success() && expected.all(|(_, text)| printed.contains(text)),
            "{}:\n{printed}",
            page.path.display()
        );
    }
}
