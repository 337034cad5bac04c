//! What the first screen, and the other commands, make of waits.

use crate::support::{Running, assert_near, eventually, is_asleep, output, stdout_of};
use crate::{Engine, Place};
use std::io::Write;

#[test]
fn a_pool_is_set_aside_and_the_thread_that_is_stuck_leads() {
    let place = Place::new(&[]);
    let mut program = Running::start(&mut place.as_user("./waits", &["stuck"]));
    program.line();
    let pid = program.pid();
    eventually("all wait", || is_asleep(&pid));
    let turns = || std::fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap();
    let before = turns();
    for engine in [Engine::Switches, Engine::Procfs] {
        let ran = output(&mut place.recorder(engine, &["--duration", "4s", "-p", &pid]));
        let said = String::from_utf8_lossy(&ran.stderr);
        let verdict = said.trim_start().lines().next().unwrap();
        for part in ["in_contended (tid ", " s for a lock, in waits.c:"] {
            assert!(verdict.contains(part), "{said}");
        }
        assert!(said.contains("Set aside: 1,000 idle threads"), "{said}");
        assert!(said.lines().count() <= 35, "{said}");
    }
    assert_eq!(turns(), before, "the program was woken");
}

#[test]
fn budgets_diffs_and_exports_take_waits() {
    let place = Place::new(&[]);
    place.record(Engine::Switches, &["true"]);
    std::fs::rename(place.0.path("r.ptally"), place.0.path("before.ptally")).unwrap();
    let recorded = place.record(Engine::Switches, &["./waits", "kinds"]);
    let check = |budget| {
        output(
            &mut place
                .0
                .ptally(&["check", "r.ptally", "--json", "--max", budget]),
        )
    };
    for (budget, code) in [
        ("wait=1h", 0),
        ("wait/lock=100ms", 1),
        ("wait/lock=1G", 2),
        ("wait/x=1s", 2),
    ] {
        assert_eq!(check(budget).status.code(), Some(code), "{budget}");
    }
    let json: serde_json::Value = serde_json::from_slice(&check("wait/lock=1h").stdout).unwrap();
    assert_eq!(json["budgets"][0]["value"], recorded.sum(&["[lock]"]));
    let diff = place.ptally(&["diff", "before.ptally", "r.ptally"]);
    assert!(diff.contains("Time spent waiting"), "{diff}");
    let report = place.ptally(&["report", "r.ptally", "--metric", "wait", "--top", "30"]);
    assert!(report.contains("[lock] waits.c:"), "{report}");
    for format in ["pprof", "firefox"] {
        place.ptally(&["export", "r.ptally", "--format", format, "-o", format]);
    }
    let top = stdout_of(&mut place.0.command("go", &["tool", "pprof", "-top", "pprof"]));
    assert!(
        top.contains("Type: wait") && top.contains("[socket]"),
        "{top}"
    );
    assert!(place.ptally(&["doctor"]).contains("context switches"));
}

#[test]
fn postgres_waits_for_a_row_as_for_a_lock_and_for_its_client_on_a_socket() {
    let place = Place::new(&[]);
    let release = std::fs::read_dir("/usr/lib/postgresql").unwrap().next();
    let folder = release.unwrap().unwrap().path().join("bin");
    let postgres =
        |program, args: &[&str]| place.as_user(folder.join(program).to_str().unwrap(), args);
    let here = place.0.path("").display().to_string();
    stdout_of(&mut postgres(
        "initdb",
        &["--no-sync", "--no-locale", "-U", "tester", "-D", "data"],
    ));
    let mut server = Running::start(&mut postgres(
        "postgres",
        &["-D", "data", "-k", &here, "-h", "", "-F"],
    ));
    eventually("it accepts", || {
        output(&mut postgres(
            "pg_isready",
            &["-h", &here, "-U", "tester", "-d", "postgres"],
        ))
        .status
        .success()
    });
    let client = || {
        Running::start(&mut postgres(
            "psql",
            &["-XqAt", "-h", &here, "-U", "tester", "postgres"],
        ))
    };
    let send = |client: &mut Running, sql: &str| {
        writeln!(client.child.stdin.as_ref().unwrap(), "{sql}").unwrap()
    };
    let (mut holder, mut waiter) = (client(), client());
    send(
        &mut holder,
        "CREATE TABLE t AS SELECT 1 AS n; BEGIN; UPDATE t SET n = 2; SELECT 1;",
    );
    holder.line();
    send(&mut waiter, "SELECT pg_backend_pid();");
    let backend = waiter.line();

    let recorder = ["-c", "exec \"$@\" 2>&1", "sh", "./ptally"];
    let mut recorder = Running::start(
        place
            .as_user("sh", &recorder)
            .args(crate::RECORD)
            .args(["-p", &backend]),
    );
    assert!(recorder.line().starts_with("Recording pid"));
    send(
        &mut waiter,
        "SELECT 1; UPDATE t SET n = 3 RETURNING extract(epoch FROM clock_timestamp() - now());",
    );
    waiter.line();
    send(&mut holder, "SELECT pg_sleep(2); COMMIT;");
    let seconds: f64 = waiter.line().parse().unwrap();
    std::thread::sleep(std::time::Duration::from_secs(3));
    drop((holder, waiter));
    assert!(recorder.finish().success());
    stdout_of(&mut postgres(
        "pg_ctl",
        &["stop", "-D", "data", "-m", "immediate", "--no-wait"],
    ));
    server.finish();

    let recorded = place.read(String::new());
    assert_near(
        &recorded.folded,
        recorded.sum(&["LockAcquire"]),
        (seconds * 1e9) as u64,
        5.0,
    );
    assert!(
        recorded.sum(&["secure_read", "[socket]"]) > 2_800_000_000,
        "{}",
        recorded.folded
    );
    let report = place.ptally(&["report", "r.ptally"]);
    let verdict = report.lines().next().unwrap();
    assert!(
        verdict.contains(" s for a lock, in ") && verdict.contains("XactLockTableWait"),
        "{report}"
    );
}

#[test]
fn children_that_are_not_followed_are_named() {
    let place = Place::new(&[]);
    let script = "exec 3<&0; cat <&3 & echo $!; wait";
    let mut parent = Running::start(&mut place.as_user("sh", &["-c", script]));
    let child = parent.line();
    let said = |pid: &str| {
        let flags = ["--duration", "200ms", "-p", pid];
        String::from_utf8(output(&mut place.recorder(Engine::Switches, &flags)).stderr).unwrap()
    };
    let (of_parent, of_child) = (said(&parent.pid()), said(&child));
    assert!(
        of_parent.contains(&format!("does the work: {child}\n")),
        "{of_parent}"
    );
    assert!(!of_child.contains("children"), "{of_child}");
}
