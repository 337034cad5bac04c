//! The findings that come from stacks: each names the code, and mending that saves what it says.

use crate::support::assert_near;
use crate::*;
use serde_json::Value;

fn findings(scratch: &Scratch, at: &str) -> Vec<Value> {
    let json = run(scratch, &format!("explain run.ptally --json --at {at}"));
    let ledger: Value = serde_json::from_str(&json).unwrap();
    ledger["findings"].as_array().unwrap().clone()
}

#[track_caller]
fn check(flags: &str, scenario: &str, at: &str, kind: &str, place: &str) {
    let scratch = with_program();
    let said = record(&scratch, &format!("-e heap {flags} ./app {scenario}"));
    let found = findings(&scratch, at);
    let [finding] = &found[..] else {
        panic!("{found:#?}");
    };
    let text = finding["text"].as_str().unwrap();
    assert!(text.contains(place), "{finding:#}");
    assert_eq!(finding["kind"], kind);
    assert!(
        said.contains(place) && !said.contains("xmalloc") && !said.contains("_start"),
        "{said}"
    );

    let peak = |words: &[&str]| {
        let kib = stdout_of(&mut scratch.command("./app", words));
        kib.trim().parse::<u64>().unwrap() << 10
    };
    let saved = peak(&[scenario]) - peak(&[scenario, "fixed"]);
    assert_near(
        "the saving",
        finding["saves"].as_u64().unwrap(),
        saved,
        25.0,
    );

    let said = record(&scratch, &format!("-e heap {flags} ./app {scenario} fixed"));
    assert!(
        findings(&scratch, at).is_empty() && !said.contains("Findings"),
        "{said}"
    );
}

#[test]
fn alone_a_leak_through_five_paths_is_one_finding_at_their_caller() {
    check(
        "--every 50ms",
        "leak",
        "end",
        "growth",
        "one_cause.c handle_request",
    );
}

#[test]
fn alone_a_leak_through_thousands_of_paths_has_its_size_and_its_rate() {
    let scratch = Scratch::new();
    scratch.compile("spread_leak.c", "app", &[]);
    record(&scratch, "-e heap --exact --every 100ms ./app");
    let diff: Value = serde_json::from_str(&run(&scratch, "diff run.ptally --json")).unwrap();
    for found in [&findings(&scratch, "end")[0], &diff["findings"][0]] {
        assert_eq!(found["kind"], "growth");
        assert_near("bytes", found["bytes"].as_u64().unwrap(), 24 * MIB, 10.0);
        let (rate, _) = found["text"]
            .as_str()
            .unwrap()
            .split_once(" MiB/s")
            .unwrap();
        let rate: f64 = rate.rsplit(' ').next().unwrap().parse().unwrap();
        assert!((rate - 8.0).abs() < 0.8, "{found}");
    }
}

#[test]
fn a_full_cache_that_thousands_of_paths_feed_is_no_leak() {
    let scratch = Scratch::new();
    scratch.compile("spread_leak.c", "app", &[]);
    for flags in ["--exact", "--interval 4k"] {
        let said = record(
            &scratch,
            &format!("-e heap {flags} --every 100ms ./app cache"),
        );
        let found = findings(&scratch, "end");
        assert!(found.iter().all(|one| one["kind"] != "growth"), "{said}");
    }
}

#[test]
fn much_memory_through_five_paths_is_one_finding_at_their_caller() {
    check(
        "--exact",
        "paths",
        "end",
        "live-stacks",
        "one_cause.c handle_request",
    );
}

#[test]
fn a_table_that_is_freed_before_the_exit_is_the_finding_and_its_free_pages_are_not() {
    let place = format!("{} load_table", place_of("// the table"));
    for flags in ["--exact", "--interval 32k"] {
        check(flags, "table", "peak", "live-stacks", &place);
    }
}

#[test]
fn a_mapping_is_blamed_on_the_line_that_made_it() {
    let place = format!("{} map_buffer", place_of("kept = mmap(NULL, size"));
    check("--exact", "mapping", "end", "live-stacks", &place);
}

#[test]
fn memory_that_was_never_touched_is_no_finding() {
    let scratch = with_program();
    let said = record(&scratch, "--exact ./app reserve");
    assert!(!said.contains("Findings"), "{said}");
    assert_eq!(findings(&scratch, "peak"), Vec::<Value>::new());
}

#[test]
fn alone_a_leak_of_blocks_that_are_partly_written_has_their_resident_bytes() {
    let scratch = with_program();
    let said = record(&scratch, "-e heap --exact --every 50ms ./app sparse");
    let found = &findings(&scratch, "end")[0];
    assert_eq!(found["kind"], "growth");
    for key in ["bytes", "saves"] {
        assert_near(key, found[key].as_u64().unwrap(), 25 * MIB, 10.0);
    }
    assert!(said.contains("(requested, and not all resident)"), "{said}");
}

#[test]
fn a_program_that_rests_after_it_has_freed_its_heap_had_no_teardown() {
    let said = record(&with_program(), "-e heap --exact ./app rest");
    assert!(
        said.contains("malloc_trim") && !said.contains("is in use"),
        "{said}"
    );
}

#[test]
fn an_import_has_its_own_words_and_a_second_place_is_named() {
    let scratch = Scratch::new();
    let job = "import tables, time\nrows = b'y' * (20 << 20)\ntime.sleep(0.5)";
    let module = "table = b'x' * (40 << 20)";
    std::fs::create_dir(scratch.path("site-packages")).unwrap();
    std::fs::write(scratch.path("site-packages/tables.py"), module).unwrap();
    std::fs::write(scratch.path("job.py"), job).unwrap();
    let said = record(
        &scratch,
        "-e heap --max-wait 10s env PYTHONPATH=site-packages /usr/bin/python3 job.py",
    );
    assert!(
        said.contains("modules that are imported at job.py:1") && said.contains("made at job.py:2"),
        "{said}"
    );
}
