//! What must hold whichever engine takes the samples.

use crate::support::{Running, assert_near};
use crate::{Folded, metadata, record, sql, with_burners};

const ENGINES: [&str; 3] = ["perf", "timers", "ptrace"];
/// At this rate the buffers last long enough for a recorder on a loaded machine.
const SLOWLY: &str = "--hz=250";

#[test]
fn samples_go_to_the_threads_that_burn_even_with_every_signal_blocked() {
    let scratch = with_burners();
    for engine in ENGINES {
        record(
            &scratch,
            &[
                "-e",
                "cpu",
                "--cpu-engine",
                engine,
                SLOWLY,
                "./burn",
                "split",
            ],
        );
        assert_eq!(metadata(&scratch, "cpu_engine"), engine);
        assert_eq!(sql(&scratch, "SELECT count(*) FROM ledger"), ["0"]);
        let cpu = Folded::of(&scratch, "cpu");
        cpu.assert_percent("start_thread;thrice;burn", 72.0..=78.0);
        cpu.assert_percent("start_thread;once;burn", 22.0..=28.0);
        cpu.assert_percent("sleeper", 0.0..=1.5);
        let query =
            "SELECT count(*) FROM perf_sample JOIN thread USING (utid) WHERE name = 'heavy'";
        assert_near(engine, sql(&scratch, query)[0].parse().unwrap(), 225, 15.0);
    }
}

#[test]
fn the_programs_own_sigprof_and_waits_are_undisturbed() {
    let scratch = with_burners();
    // Only on x86-64 can a wait that ptrace has interrupted be restarted.
    for engine in ENGINES
        .into_iter()
        .filter(|&engine| engine != "ptrace" || cfg!(target_arch = "x86_64"))
    {
        record(
            &scratch,
            &["--cpu-engine", engine, SLOWLY, "./burn", "undisturbed"],
        );
        let cpu = Folded::of(&scratch, "cpu");
        cpu.assert_percent(";on_tick;burn", 30.0..=70.0);
        cpu.assert_percent("main;undisturbed;", 90.0..=100.0);
    }
}

#[test]
fn alone_forks_and_execs_are_followed_and_each_image_is_listed_once() {
    let scratch = with_burners();
    for engine in ENGINES {
        record(
            &scratch,
            &["--cpu-engine", engine, SLOWLY, "./burn", "forked"],
        );
        let cpu = Folded::of(&scratch, "cpu");
        cpu.assert_percent("main;forked;burn", 40.0..=60.0);
        cpu.assert_percent("main;replaced;burn", 40.0..=60.0);
        assert_eq!(
            sql(&scratch, "SELECT name FROM process ORDER BY upid"),
            ["burn", "burn", "again"],
            "{engine}"
        );
    }
}

#[test]
fn a_running_process_is_sampled_with_its_workers_and_left_running() {
    let scratch = with_burners();
    for (engine, mode, processes) in [
        ("perf", "service", "1"),
        ("ptrace", "service", "1"),
        ("perf", "master", "3"),
        ("ptrace", "master", "3"),
    ] {
        let mut service = Running::start(&mut scratch.command("./burn", &[mode]));
        service.line();
        record(
            &scratch,
            &[
                "--cpu-engine",
                engine,
                SLOWLY,
                "--duration",
                "700ms",
                "-p",
                &service.pid(),
            ],
        );
        Folded::of(&scratch, "cpu").assert_percent("start_thread;forever;burn", 99.0..=100.0);
        assert_eq!(sql(&scratch, "SELECT count(*) FROM process"), [processes]);
        assert!(service.child.try_wait().unwrap().is_none());
    }
}

#[test]
fn a_stack_too_large_for_a_sample_keeps_its_leaf_end_and_is_marked() {
    let scratch = with_burners();
    record(&scratch, &["-e", "cpu", "./burn", "deep"]);
    let cpu = Folded::of(&scratch, "cpu");
    cpu.assert_percent("[truncated];descend;descend", 90.0..=100.0);
    assert_eq!(
        sql(
            &scratch,
            "SELECT count(*) > 200 FROM perf_sample WHERE unwind_error = 'memory_invalid'"
        ),
        ["1"]
    );
}

#[test]
fn samples_that_a_stopped_recorder_misses_are_counted() {
    let scratch = with_burners();
    let script = "kill -STOP $PPID; ./burn replaced; ./burn replaced; kill -CONT $PPID";
    record(&scratch, &["-e", "cpu", "sh", "-c", script]);
    let lost: u64 = metadata(&scratch, "cpu_lost").parse().unwrap();
    assert!(lost > 50, "{lost}");
    assert_near(
        "kept and lost",
        Folded::of(&scratch, "cpu").sum("") + lost,
        400,
        25.0,
    );
    assert!(
        sql(&scratch, "SELECT text FROM note")
            .concat()
            .contains("were lost")
    );
}
