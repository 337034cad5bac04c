//! The peaks of RSS and of the heap, and the last ledger, where no walk could be made.

use crate::support::{Running, assert_near};
use crate::*;

const MIB: u64 = 1 << 20;

/// Records a scenario that waits at `steady`, and lets it go on once it has a ledger.
fn past_steady(scratch: &Scratch, flags: &str, scenario: &str) -> Running {
    let _ = std::fs::remove_file(scratch.path(RECORDING));
    let mut program = Running::start(&mut recorder(scratch, flags, &["./peaks", scenario]));
    assert_eq!(program.line(), "steady");
    eventually("there is a ledger", || {
        shows(scratch, "select count(*) from ledger where rss > 20e6")
    });
    proceed(&mut program);
    program
}

/// The same, to its end. Returns its next line.
fn from_steady(scratch: &Scratch, flags: &str, scenario: &str) -> String {
    let mut program = past_steady(scratch, flags, scenario);
    let line = program.line();
    assert!(program.finish().success());
    line
}

#[test]
fn a_burst_is_explained_at_the_kernels_peak() {
    let scratch = with_program("peaks");
    for (scenario, flags, row, bytes) in [
        ("block_burst", "-q", "heap/live", 140 * MIB),
        ("small_burst", "-q", "heap", 20 * MIB + 600_000 * 112),
        ("block_burst", EXACT, "heap/live", 140 * MIB),
        ("mapping_burst", "-q", "mmap", 90 * MIB),
    ] {
        let kernel = from_steady(&scratch, flags, scenario)
            .trim()
            .parse()
            .unwrap();
        let json =
            stdout_of(&mut scratch.ptally(&["explain", RECORDING, "--at", "peak", "--json"]));
        let ledger = ptally_formats::json::read_ledger(&json).unwrap();
        assert_near(scenario, ledger.rss, kernel, 4.0);
        assert_near(scenario, ledger.resident_under(row), bytes, 10.0);
        assert_eq!(ledger.resident_under(""), ledger.rss);
        assert!(ledger.unexplained() < kernel / 10, "{json}");
    }
}

#[test]
fn a_childs_peak_is_the_kernels_however_it_ends() {
    let scratch = with_program("peaks");
    for scenario in ["child_exits", "child_is_killed"] {
        let kernel = silently(&mut recorder(&scratch, "-q", &["./peaks", scenario]));
        let recorded = number(&scratch, "select peak_rss from process where upid = 1");
        assert_near(scenario, recorded, kernel.trim().parse().unwrap(), 4.0);
    }
}

#[test]
fn a_daemon_keeps_its_inherited_heap_in_the_peak() {
    let scratch = with_program("peaks");
    for flags in ["-q --wait --exact", "-q --wait"] {
        silently(&mut recorder(
            &scratch,
            flags,
            &["./peaks", "becomes_daemon"],
        ));
        let at_peak = [("table", 200 * MIB), ("draft", 0), ("leak", 100 * MIB)];
        check(&scratch, "peak", &at_peak);
        check(&scratch, "allocated", &[("table", 200 * MIB)]);
        let left = "select sum(size) from heap_profile_allocation";
        assert_eq!(number(&scratch, left), 0);
    }
}

#[test]
fn the_sampled_peak_of_a_flat_heap_is_its_level() {
    let scratch = with_program("peaks");
    silently(&mut recorder(&scratch, "-q -e heap", &["./peaks", "flat"]));
    // The highest sample is some 70% above, and the estimate's own spread is under 10%.
    let peak = number(&scratch, "select sum(peak) from heap_by_stack");
    assert_near("the peak", peak, 1_000_000, 40.0);
}

#[test]
fn a_forked_child_does_not_wait_for_a_walk_of_its_parents_heap() {
    let scratch = with_program("peaks");
    let mut default = recorder(&scratch, "-q", &["./peaks", "forks_to_exec"]);
    silently(default.env_remove("PTALLY_MAX_WAIT"));
    assert_eq!(number(&scratch, "select count(*) from process"), 7);
    let walks = "select count(*) from ledger where upid > 0 and reason = 'end'
        and detail ->> 'carried_from' is null";
    assert_eq!(number(&scratch, walks), 0);
}

#[test]
fn a_last_ledger_that_comes_too_late_is_carried_forward() {
    let scratch = with_program("peaks");
    from_steady(&scratch, "-q -e heap --max-wait 1ms", "grows_and_ends");
    let json = stdout_of(&mut scratch.ptally(&["explain", RECORDING, "--at", "peak", "--json"]));
    let ledger = ptally_formats::json::read_ledger(&json).unwrap();
    assert_near("live", ledger.resident_under("heap/live"), 120 * MIB, 5.0);
}

/// What ptally prints for the words of `line` and the recording.
fn view(scratch: &Scratch, line: &str) -> String {
    let words: Vec<_> = line.split(' ').chain([RECORDING]).collect();
    stdout_of(&mut scratch.ptally(&words))
}

fn ledger_at(scratch: &Scratch, moment: &str) -> ptally_ledger::Explanation {
    let json = view(scratch, &format!("explain --json --at {moment}"));
    ptally_formats::json::read_ledger(&json).unwrap()
}

#[test]
fn a_killed_process_ends_with_what_it_held_last() {
    let scratch = with_program("peaks");
    for scenario in ["is_killed", "worker_is_killed"] {
        past_steady(&scratch, "-q -e heap", scenario).finish();
        let live = ledger_at(&scratch, "end").resident_under("heap/live");
        assert_near(scenario, live, 20 * MIB + 80_000_000, 8.0);
        let screen = view(&scratch, "explain --at end");
        let verdict = screen.lines().next().unwrap();
        assert!(verdict.ends_with(" last_burst."), "{screen}");
        assert!(!report(&scratch).contains("not all resident"));
    }
}

#[test]
fn a_killed_worker_among_short_processes_has_the_kernels_peak_and_is_said_not_to_have_exited() {
    let scratch = with_program("peaks");
    let kernel = from_steady(&scratch, "-q -e heap", "grows_until_killed");
    let recorded = number(&scratch, "select max(peak_rss) from process");
    assert_near("the peak", recorded, kernel.parse().unwrap(), 0.5);
    let pid = number(
        &scratch,
        "select pid from process order by peak_rss desc limit 1",
    );
    let screen = view(&scratch, "report");
    let worker = format!("peaks (pid {pid})");
    assert!(
        screen.starts_with(&format!("{worker} peaked at ")),
        "{screen}"
    );
    let note = format!("note: {worker}: it ended with no call of exit seen");
    assert!(screen.contains(&note), "{screen}");

    for scenario in ["child_exits", "forks_to_exec"] {
        silently(&mut recorder(&scratch, "-q", &["./peaks", scenario]));
        assert!(!report(&scratch).contains("no call of exit"), "{scenario}");
    }
}

#[test]
fn a_ledger_from_before_a_kill_is_not_called_the_end() {
    let scratch = with_program("peaks");
    past_steady(&scratch, "-q -e heap", "shrinks_and_is_killed").finish();
    let screens = view(&scratch, "explain --at end") + &report(&scratch);
    for claim in ["; at the end", "Ledger at the end", "Resident at the end"] {
        assert!(!screens.contains(claim), "{screens}");
    }
    assert!(screens.contains("before the process ended"), "{screens}");
}

#[test]
fn global_variables_are_neither_files_nor_an_untouched_block() {
    let scratch = Scratch::new();
    scratch.compile("record/peaks.c", "peaks", &["-DWITH_TABLE"]);
    from_steady(&scratch, "-q -e heap", "variables_burst");
    let heap = ledger_at(&scratch, "peak").resident_under("heap");
    assert_near("the heap", heap, 20 * MIB, 15.0);
    let screen = view(&scratch, "explain --at peak");
    let mut tables = screen
        .lines()
        .filter(|line| line.starts_with("Memory in use"));
    assert!(tables.all(|title| title.ends_with("% of RSS")), "{screen}");

    from_steady(&scratch, "-q -e heap --max-wait 10s", "variables_stay");
    let screen = view(&scratch, "report");
    let verdict = screen.lines().next().unwrap();
    assert!(verdict.contains("% is global variables (bss)"), "{screen}");
    assert!(
        screen.contains("─ bss") && screen.contains("nm --size-sort"),
        "{screen}"
    );
    assert!(!screen.contains("Live at the heap's peak"), "{screen}");
}

#[test]
fn a_mapping_that_no_snapshot_saw_has_its_line() {
    let scratch = with_program("peaks");
    from_steady(&scratch, "-q -e heap", "mapping_burst");
    // A snapshot may have come in time, by chance.
    let forget = "DELETE FROM packed_metric_change";
    stdout_of(&mut scratch.command("sqlite3", &[RECORDING, forget]));
    let screen = view(&scratch, "report");
    let verdict = screen.lines().next().unwrap();
    assert!(verdict.contains(" one_mapping"), "{screen}");
    assert!(
        !screen.contains("warning") || screen.contains("first touched"),
        "{screen}"
    );
    let mapped = view(&scratch, "report --metric mapped");
    assert!(
        mapped.contains("the most: 90.0 MiB") && mapped.contains("one_mapping"),
        "{mapped}"
    );
}
