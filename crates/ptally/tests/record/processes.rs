//! Children are followed where they can be, and named where they cannot.

use crate::*;

const PERFETTO_PEAK: &str = r#"select a.ts - min(b.ts) time, round(sum(size) / 1024.0 / 1024.0, 2) space_size, "MiB" units from (select distinct ts from heap_profile_allocation) a join (select ts, size from heap_profile_allocation) b ON (b.ts <= a.ts) group by a.ts order by 2 desc limit 1"#;

#[test]
fn every_way_to_start_a_process_is_followed() {
    let scratch = with_program("processes");
    record(&scratch, &["./processes", "family"]);
    check(
        &scratch,
        "live",
        &[
            ("main;started;leak", 5),
            ("forked;leak", 40),
            ("family;leak", 300),
        ],
    );
    assert_eq!(
        sql(
            &scratch,
            "select count(*) from process where heap_unseen is not null or end_ts is null"
        ),
        "0"
    );
}

#[test]
fn a_forked_childs_ledger_shows_its_parents_blocks_as_inherited() {
    let scratch = with_program("processes");
    record(&scratch, &["./processes", "big_child"]);
    let inherited = number(
        &scratch,
        "select resident from ledger_timeline where upid = 1 and reason = 'end' and path = 'heap/live/inherited'",
    );
    support::assert_near("inherited", inherited, 20_000_000, 1.0);
}

#[test]
fn finished_processes_do_not_add_up_to_a_peak() {
    let scratch = with_program("blocks");
    let makefile = "all: a b c d e f g h\na b c d e f g h:\n\t@./blocks brief_peak\n";
    std::fs::write(scratch.path("Makefile"), makefile).unwrap();
    record(&scratch, &["make", "-j2"]);
    let ours: f64 = sql(&scratch, "select mib from heap_peak").parse().unwrap();
    assert_eq!(
        sql(&scratch, PERFETTO_PEAK)
            .split(',')
            .nth(1)
            .unwrap()
            .parse(),
        Ok(ours)
    );
    // One spike, or two at once. Each of the eight leaves 3 MiB behind.
    assert!(
        (31.0..35.0).contains(&ours) || (62.0..63.0).contains(&ours),
        "{ours}"
    );
    assert_eq!(
        sql(&scratch, "select sum(peak) from heap_by_stack"),
        sql(&scratch, "select size from heap_peak")
    );
    check(&scratch, "live", &[("brief_peak;leak", 24 << 20)]);
}

#[test]
fn a_daemon_is_followed_with_wait() {
    let scratch = with_program("processes");
    silently(&mut recorder(
        &scratch,
        "-q --exact -e heap --wait",
        &["./processes", "outlive_parent"],
    ));
    check(&scratch, "live", &[("outlive_parent;leak", 555)]);
}

#[test]
fn a_server_that_drops_privileges_is_followed_until_it_execs() {
    let scratch = with_program("processes");
    assert_eq!(
        record(&scratch, &["./processes", "drop_privileges"]),
        "unharmed\n"
    );
    check(&scratch, "live", &[("drop_privileges;forked;leak", 20)]);
    assert_eq!(
        sql(
            &scratch,
            "select name from process where heap_unseen like '%another user%' order by name"
        ),
        "echo\nsh"
    );
}

#[test]
fn a_heap_that_the_hooks_cannot_see_is_never_shown_as_empty() {
    let scratch = with_program("own_malloc");
    scratch.compile("record/processes.c", "static", &["-static", "-s"]);
    for (command, why) in [
        (&["./static", "started"][..], "statically linked"),
        (&["./own_malloc"], "allocator built in"),
    ] {
        let ran = output(&mut recorder(&scratch, "-e heap", command));
        let summary = String::from_utf8_lossy(&ran.stderr);
        assert!(
            ran.status.success() && summary.contains(why) && !summary.contains("peak heap"),
            "{summary}"
        );
        let export = output(&mut scratch.ptally(&["export", RECORDING, "--format", "folded"]));
        assert!(!export.status.success() && String::from_utf8_lossy(&export.stderr).contains(why));
    }
    record(&scratch, &["sh", "-c", "./static started; :"]);
    assert!(report(&scratch).contains("could not see the heap of static"));
    let budget = output(&mut scratch.ptally(&["check", RECORDING, "--max", "peak-heap=1G"]));
    assert_eq!(budget.status.code(), Some(2));
}

#[test]
fn a_config_selects_among_the_descendants() {
    let scratch = with_program("blocks");
    std::fs::write(
        scratch.path("config"),
        "sampling_interval_bytes: 1\nprocess_cmdline: \"/opt/blo*\"\n",
    )
    .unwrap();
    silently(&mut recorder(
        &scratch,
        "-q -e heap --config config",
        &["sh", "-c", "./blocks brief_peak; :"],
    ));
    assert_eq!(
        sql(
            &scratch,
            "select name, sum(live) from heap_by_stack join process using (upid) group by name"
        ),
        "blocks,3145728"
    );
}

#[test]
fn a_config_s_name_fits_a_program_whatever_follows_its_at_sign() {
    let scratch = with_program("blocks");
    std::fs::copy(scratch.path("blocks"), scratch.path("hal@1.0-service")).unwrap();
    let config = "sampling_interval_bytes: 1\nprocess_cmdline: \"/bin/hal@2.0\"\n";
    std::fs::write(scratch.path("config"), config).unwrap();
    let both = "./blocks brief_peak; ./hal@1.0-service brief_peak; :";
    silently(&mut recorder(
        &scratch,
        "-q -e heap --config config",
        &["sh", "-c", both],
    ));
    assert_eq!(
        sql(
            &scratch,
            "select name, sum(live) from heap_by_stack join process using (upid) group by name"
        ),
        "hal@1.0-service,3145728"
    );
}
