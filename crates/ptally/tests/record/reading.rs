//! `report`, `sql` and `export`.

use crate::*;

#[test]
fn the_report_gives_totals_ledger_and_stacks_with_lines() {
    let scratch = with_program("blocks");
    record(&scratch, &["./blocks", "brief_peak"]);
    let text = report(&scratch);
    for expected in [
        "peak heap     31.0 MiB",
        "live at end    3.0 MiB",
        "peak RSS",
        "Ledger at the peak",
        "Ledger at the end",
        "blocks.c:",
        " spike",
    ] {
        assert!(text.contains(expected), "no `{expected}` in\n{text}");
    }
    assert_eq!(
        sql(
            &scratch,
            "select count(*) from ledger where rss != (select sum(resident) from ledger_entry where ledger_id = id)"
        ),
        "0"
    );
}

#[test]
fn readers_take_a_process_and_any_sqlite_client_opens_the_file() {
    let scratch = with_program("blocks");
    record(&scratch, &["sh", "-c", "./blocks brief_peak; :"]);
    let query = "select sum(size) as bytes from heap_profile_allocation where size > 0";
    let json =
        stdout_of(&mut scratch.ptally(&["sql", RECORDING, "--json", "--process", "blocks", query]));
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&json).unwrap()["rows"][0]["bytes"],
        33 << 20
    );
    let own_peak = stdout_of(&mut scratch.ptally(&[
        "export",
        RECORDING,
        "--format",
        "folded",
        "--metric",
        "peak",
        "--process",
        "blocks",
    ]));
    assert_eq!(
        own_peak
            .lines()
            .map(|line| line.rsplit(';').next().unwrap())
            .collect::<Vec<_>>(),
        ["leak 1048576", "spike 31457280"]
    );
    let shell = stdout_of(&mut scratch.command(
        "sqlite3",
        &[
            RECORDING,
            "select peak from heap_by_function where function = 'spike'",
        ],
    ));
    assert_eq!(shell, "31457280\n");
}

#[test]
fn a_programs_text_cannot_act_on_the_terminal() {
    let scratch = with_program("blocks");
    let name = "./red\x1b[31m;\n";
    stdout_of(&mut scratch.command("strip", &["blocks", "-o", name]));
    record(&scratch, &[name, "brief_peak"]);
    for arguments in [
        &["report", RECORDING][..],
        &["sql", RECORDING, "select * from process"],
        &["export", RECORDING, "--format", "folded"],
    ] {
        let text = stdout_of(&mut scratch.ptally(arguments));
        assert!(
            text.contains("red\\x1b[31m") && !text.contains('\x1b'),
            "{text}"
        );
    }
}

#[test]
fn bad_requests_get_an_error_and_leave_the_recording_alone() {
    let scratch = Scratch::new();
    record(&scratch, &["ls"]);
    let whole = std::fs::read(scratch.path(RECORDING)).unwrap();
    std::fs::write(scratch.path("half"), &whole[..whole.len() / 2]).unwrap();
    for (arguments, complaint) in [
        (&["report", "half"][..], "truncated"),
        (&["report", "/bin/sh"], "not a ptally recording"),
        (&["report", "missing"], "cannot open"),
        (&["report", RECORDING, "--process", "nobody"], "it has ls"),
        (&["sql", RECORDING, "select colour"], "no such column"),
        (&["sql", RECORDING, "delete from process"], "readonly"),
        (
            &[
                "export", RECORDING, "--format", "folded", "--metric", "syscalls",
            ],
            "-e syscalls",
        ),
        (
            &[
                "export", RECORDING, "--format", "folded", "--force", "-o", RECORDING,
            ],
            "is a recording",
        ),
    ] {
        let ran = output(&mut scratch.ptally(arguments));
        let said = String::from_utf8_lossy(&ran.stderr);
        assert!(
            ran.status.code() == Some(1) && said.contains(complaint),
            "{arguments:?}: {said}"
        );
    }
    assert!(std::fs::read(scratch.path(RECORDING)).unwrap() == whole);
}
