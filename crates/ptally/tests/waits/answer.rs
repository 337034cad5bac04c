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
    let own = ["tool", "pprof", "-top", "-show=waits\\.c", "pprof"];
    let own = stdout_of(&mut place.0.command("go", &own));
    let first = own
        .lines()
        .skip_while(|line| !line.contains("flat%"))
        .nth(1);
    assert!(first.is_some_and(|line| !line.contains('[')), "{own}");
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

    let mut recorders =
        [("r.ptally", backend.clone()), ("all.ptally", server.pid())].map(|(file, pid)| {
            let script = format!("exec ./ptally record -e wall -o {file} -p {pid} 2>&1");
            let mut recorder = Running::start(&mut place.as_user("sh", &["-c", &script]));
            assert!(recorder.line().starts_with("Recording pid"));
            recorder
        });
    send(
        &mut waiter,
        "SELECT 1; UPDATE t SET n = 3 RETURNING extract(epoch FROM clock_timestamp() - now());",
    );
    waiter.line();
    send(&mut holder, "SELECT pg_sleep(2); COMMIT;");
    let seconds: f64 = waiter.line().parse().unwrap();
    std::thread::sleep(std::time::Duration::from_secs(3));
    drop((holder, waiter));
    assert!(recorders[0].finish().success());
    stdout_of(&mut postgres(
        "pg_ctl",
        &["stop", "-D", "data", "-m", "immediate", "--no-wait"],
    ));
    server.finish();
    assert!(recorders[1].finish().success());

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
    for file in ["r.ptally", "all.ptally"] {
        let report = place.ptally(&["report", file]);
        let verdict = report.lines().next().unwrap();
        let who =
            format!("postgres: tester postgres [local] UPDATE waiting (pid {backend}) waited ");
        for part in [&who, " s for a lock, in ", "XactLockTableWait"] {
            assert!(verdict.contains(part), "{report}");
        }
    }
    let folded = place.ptally(&["export", "all.ptally", "--format", "folded"]);
    let waited = crate::sum_of(&folded, &["LockAcquire"]);
    assert_near(&folded, waited, (seconds * 1e9) as u64, 5.0);
}

#[test]
fn a_wait_for_a_cpu_leads_only_if_no_longer_wait_holds_the_program_up() {
    let place = Place::new(&[]);
    for (mode, words) in [
        ("crowd", " for a CPU."),
        ("crowd-and-nap", " in a sleep, in waits.c:"),
    ] {
        place.record(Engine::Switches, &["./waits", mode]);
        let report = place.ptally(&["report", "r.ptally"]);
        assert!(report.lines().next().unwrap().contains(words), "{report}");
    }
}
