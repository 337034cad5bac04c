//! What the screens lead with, how long they are, and the way to the rest.

use crate::*;

#[test]
fn every_view_leads_with_the_same_verdict_about_the_peak() {
    let scratch = with_program();
    let said = record(&scratch, "--exact ./app table");
    let verdict = said.trim_start().lines().next().unwrap();
    let cause = format!(
        "is heap in use, mostly from {} load_table.",
        place_of("// the table")
    );
    assert!(
        verdict.starts_with("app peaked at ") && verdict.ends_with(&cause),
        "{said}"
    );
    for view in ["report", "report --all", "explain", "explain --brief"] {
        let text = run(&scratch, &format!("{view} run.ptally"));
        assert!(text.starts_with(verdict), "{view}: {text}");
    }
    let end = run(&scratch, "explain run.ptally --at end");
    assert!(end.lines().next().unwrap().contains("free heap"), "{end}");
}

#[test]
fn what_is_left_out_is_a_flag_away() {
    let scratch = with_program();
    record(&scratch, "--exact -e heap ./app table");
    let usual = run(&scratch, "report run.ptally");
    for (flag, more) in [
        ("--all-frames", "xmalloc"),
        ("--all-frames", "_start"),
        ("--all", "xmalloc"),
        ("--all", "Ledger at the end"),
        ("--all", "From requested bytes to RSS"),
        ("--all", "Allocated in all"),
        ("--metric allocated", "Allocated in all, by function"),
        ("--metric live", "Live at the end, by stack"),
    ] {
        let text = run(&scratch, &format!("report run.ptally {flag}"));
        assert!(
            text.contains(more) && !usual.contains(more),
            "{more}: {text}\n{usual}"
        );
    }
    let absent = output(&mut scratch.ptally(&["report", "run.ptally", "--metric", "syscalls"]));
    assert!(String::from_utf8_lossy(&absent.stderr).contains("-e syscalls"));
}

#[test]
fn a_recording_of_a_running_process_leads_with_what_it_kept_since() {
    let scratch = with_program();
    record(&scratch, "--exact -e heap ./app paths");
    let attach = "INSERT INTO metadata (name, int_value) SELECT 'heap_attached_ts', min(start_ts) FROM process;
        INSERT INTO ledger_entry (ledger_id, path, resident, swapped, how)
            SELECT id, 'heap/live/earlier', 900 << 20, 0, 'counted' FROM ledger";
    stdout_of(&mut scratch.command("sqlite3", &["run.ptally", attach]));
    let text = run(&scratch, "report run.ptally");
    for words in [
        "50.0 MiB was allocated since attaching and is still live, mostly from one_cause.c handle_request",
        "900.0 MiB was allocated earlier",
    ] {
        assert!(text.lines().next().unwrap().contains(words), "{text}");
    }
}

#[test]
fn a_crowd_of_processes_notes_and_findings_fits_and_is_counted() {
    let scratch = with_program();
    scratch.compile("one_cause.c", "static", &["-static"]);
    let script = "for n in 1 2 3 4 5 6; do cp static s$n; ./s$n reserve; done; ./app paths & ./app table; wait";
    std::fs::write(scratch.path("crowd.sh"), script).unwrap();
    let said = record(&scratch, "--exact -e heap,cpu sh crowd.sh");
    assert!(
        said.lines().count() <= 35 && said.contains("could not see the heap"),
        "{said}"
    );

    let crowd = r#"WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200)
            INSERT INTO note SELECT 0, NULL, 'remark ' || i || char(10) || 'more' FROM n;
        INSERT INTO ledger_entry (ledger_id, path, resident, swapped, how) SELECT id, 'mmap/a/b/c/' || n.rowid % 7 || '/' || n.rowid, 1 << 20, 0, 'counted'
            FROM ledger, note n;
        UPDATE ledger SET detail = json_set(detail, '$.notes', (SELECT json_group_array('of it ' || rowid) FROM note),
            '$.findings', (SELECT json_group_array(json_object('bytes', 1 << 24, 'text', 'is ' || rowid, 'remedy', 'r')) FROM note))"#;
    stdout_of(&mut scratch.command("sqlite3", &["run.ptally", crowd]));
    for view in ["report", "explain"] {
        let text = run(&scratch, &format!("{view} run.ptally"));
        let last = text.lines().last().unwrap();
        assert!(text.lines().count() <= 120, "{text}");
        assert!(
            last.contains("more findings") && last.contains("more notes"),
            "{text}"
        );
        let all = run(&scratch, &format!("{view} run.ptally --all"));
        assert!(
            all.contains("note: of it 200") && all.contains("is 200") && !all.contains("Not shown")
        );
    }
}

#[test]
fn a_python_job_is_explained_as_it_was_before_the_interpreter_shut_down() {
    let scratch = Scratch::new();
    let script = "rows = [bytes([n % 256]) * 2000 for n in range(30000)]\nlast = b'x' * 3000";
    std::fs::write(scratch.path("job.py"), script).unwrap();
    let said = record(&scratch, "--max-wait 10s /usr/bin/python3 job.py");
    let verdict = said.trim_start().lines().next().unwrap();
    assert!(
        verdict.contains("is heap in use, mostly from job.py:1 ") && said.lines().count() <= 35,
        "{said}"
    );
    let peak = run(&scratch, "explain run.ptally --at peak --json");
    let peak: serde_json::Value = serde_json::from_str(&peak).unwrap();
    let entries = peak["entries"].as_array().unwrap().iter();
    let live = entries.filter(|entry| entry["path"].as_str().unwrap().starts_with("heap/live"));
    let live = live.map(|entry| entry["resident"].as_u64().unwrap()).sum();
    support::assert_near("live at the peak", live, 59 * MIB, 15.0);
}

#[test]
fn pythons_own_frames_are_a_switch_away_and_its_library_is_another_owner() {
    let scratch = Scratch::new();
    let script = "import base64, os\ndef load():\n    return base64.b64decode(b'A' * 8_000_000)\n\
        data = load()\nown = bytearray(3_000_000)\nos.execv('/bin/true', ['true'])";
    std::fs::write(scratch.path("job.py"), script).unwrap();
    record(&scratch, "-e heap --max-wait 10s /usr/bin/python3 job.py");
    let stacks = "report run.ptally --process python3 --metric live";
    let usual = run(&scratch, stacks);
    assert!(usual.contains("job.py:3 load (in b64decode)"), "{usual}");
    let all = run(&scratch, &format!("{stacks} --all-frames"));
    assert!(
        all.contains("_PyEval_EvalFrameDefault") && all.contains("base64.py:"),
        "{all}"
    );
    assert!(!usual.contains("base64.py:"), "{usual}");

    let json = run(&scratch, "explain run.ptally --json");
    let ledger: serde_json::Value = serde_json::from_str(&json).unwrap();
    let owners = ledger["owners"]["rows"].as_array().unwrap();
    for (path, bytes) in [
        ("python/built-in/base64.py", 6_000_000),
        ("python/client/job.py", 3_000_000),
    ] {
        let row = owners.iter().find(|row| row["path"] == path).expect(path);
        support::assert_near(path, row["bytes"].as_u64().unwrap(), bytes, 15.0);
    }
}

#[test]
fn stacks_say_that_they_are_estimated_if_the_ledger_is() {
    let scratch = Scratch::new();
    scratch.compile("fills_and_ends.c", "app", &[]);
    let table = |flags| {
        record(&scratch, &format!("--exact -e heap {flags} ./app"));
        let text = run(&scratch, "explain run.ptally --at end");
        let table = text
            .lines()
            .skip_while(|line| !line.starts_with("Memory in use"));
        let table: Vec<_> = table.take(2).map(str::to_owned).collect();
        assert_eq!(table.len(), 2, "{text}");
        table
    };
    let walked = table("--max-wait 10s");
    assert_eq!(walked[0], "Memory in use, by function");
    assert!(walked[1].contains(" 19.0 MiB "), "{walked:?}");
    let carried = table("--max-wait 1ms");
    assert_eq!(carried[0], "Memory in use, by function (estimated)");
    let mib = carried[1].split_whitespace().next().unwrap();
    assert!(mib.parse::<f64>().unwrap() > 18.0, "{carried:?}");
    let report = run(&scratch, "report run.ptally --metric resident");
    assert!(report.contains("by function (estimated)"), "{report}");
}
