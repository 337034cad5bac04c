use crate::support::{Scratch, assert_near, conda, stdout_of, target_source};
use crate::{Recorded, SYSTEM};
use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

/// The live bytes of each line of `python_lines.py` that is the innermost Python frame.
fn live_by_line(run: &Recorded) -> BTreeMap<usize, u64> {
    let query = "WITH RECURSIVE python AS (
            SELECT f.id, source_file, line_number FROM stack_profile_frame f
            JOIN stack_profile_symbol USING (symbol_set_id) WHERE language = 'python'),
        up (site, size) AS (
            SELECT callsite_id, sum(allocated - freed) FROM heap_change JOIN site s ON s.id = site_id
            GROUP BY callsite_id
            UNION ALL SELECT parent_id, size FROM up JOIN stack_profile_callsite c ON c.id = up.site
            WHERE size != 0 AND frame_id NOT IN (SELECT id FROM python))
        SELECT line_number, sum(size) FROM up JOIN stack_profile_callsite c ON c.id = up.site
        JOIN python p ON p.id = frame_id
        WHERE source_file LIKE '%/python_lines.py' AND line_number > 0 GROUP BY line_number";
    let pair = |row: &String| {
        let (line, bytes) = row.split_once(',').unwrap();
        (line.parse().unwrap(), bytes.parse().unwrap())
    };
    run.sql(query).iter().map(pair).collect()
}

fn measured_lines() -> Vec<usize> {
    let source = std::fs::read_to_string(target_source("python_lines.py")).unwrap();
    let lines = (1..).zip(source.lines());
    let measured = lines.filter(|(_, line)| line.ends_with("# measured"));
    measured.map(|(number, _)| number).collect()
}

pub fn check_against_tracemalloc(python: &Path) {
    const INTERVAL: f64 = 4096.0;
    let mut bare = Command::new(python);
    let truth = stdout_of(bare.arg(target_source("python_lines.py")).arg("trace"));
    let truth: BTreeMap<usize, u64> = serde_json::from_str(&truth).unwrap();
    let [exact, sampled] = ["--exact", "--interval 4k"]
        .map(|flags| live_by_line(&Recorded::of(flags, python, "python_lines.py")));
    assert_eq!(measured_lines().len(), 7);
    for line in measured_lines() {
        assert_eq!(exact.get(&line), Some(&truth[&line]), "line {line}");
        let standard_error = 100.0 * (INTERVAL / truth[&line] as f64).sqrt();
        assert_near(
            &format!("line {line}"),
            sampled[&line],
            truth[&line],
            5.0 * standard_error,
        );
    }
}

#[test]
fn bytes_by_line_agree_with_tracemalloc() {
    check_against_tracemalloc(Path::new(SYSTEM));
}

#[test]
fn tracemalloc_in_the_program_finds_the_same() {
    let mut bare = Command::new(SYSTEM);
    let bare = stdout_of(bare.arg(target_source("python_lines.py")).arg("trace"));
    let recorded = Recorded::of("", Path::new(SYSTEM), "python_lines.py trace").printed;
    let [bare, recorded] =
        [bare, recorded].map(|text| serde_json::from_str::<BTreeMap<usize, u64>>(&text).unwrap());
    for line in measured_lines() {
        assert_eq!(recorded[&line], bare[&line], "line {line}");
    }
}

pub fn check_places(python: &Path) {
    let run = Recorded::of("--exact", python, "python_cases.py places");
    let live = run.folded("live");
    let expect = |pattern: &str, bytes| assert_near(pattern, live.sum(pattern), bytes, 2.0);
    for number in 0..20 {
        expect(
            &format!("*;compiled_anew;*made_{number:02}*"),
            (number + 1) * 100_000,
        );
    }
    expect("*_bootstrap;*run;*without_gil;*ffi_call*", 7_000_000);
    expect("*;places;*called_back;*qsort*;compare*", 5_000_000);
    expect("*;places;*größe_名*", 3_000_000);
    expect("*;places;*in_child;*<genexpr>*", 40_000 * 233);
    let (deepest, _) = live.matching(";descend").max_by_key(|row| row.1).unwrap();
    assert_eq!(deepest.matches(";descend").count(), 301);
    let origins = "SELECT DISTINCT origin FROM stack_profile_symbol \
        WHERE name = 'places' OR name LIKE '%_bootstrap_inner' ORDER BY 1";
    assert_eq!(run.sql(origins), ["built-in", "client"]);
}

#[test]
fn each_block_has_the_frames_that_made_it_in_their_true_order() {
    check_places(Path::new(SYSTEM));
}

pub fn check_pinned(python: &Path) {
    for (flags, percent) in [("--exact", 3.0), ("--interval 2k", 25.0)] {
        let run = Recorded::of(flags, python, "python_cases.py pinned");
        let [resident, pinned] = ["resident", "pinned"].map(|metric| run.folded(metric));
        assert_near("resident", resident.sum(";survivor"), 5000 * 433, percent);
        assert_near(
            "pinned",
            pinned.sum(";survivor"),
            95_000 * 448,
            percent + 5.0,
        );
        assert!(pinned.sum(";passing") < 1 << 20);
        assert!(
            run.folded("mapped").sum("") < 1 << 20,
            "arenas are counted twice"
        );
        let budget = ["check", "r.ptally", "--max", "peak-heap=60M"];
        stdout_of(&mut run.scratch.ptally(&budget));
    }
}

#[test]
fn the_line_whose_objects_hold_arenas_is_blamed_for_them() {
    check_pinned(Path::new(SYSTEM));
}

#[test]
fn objects_lie_where_they_would_and_python_still_knows_its_allocator() {
    let mut bare = Command::new(SYSTEM);
    let bare = stdout_of(bare.arg(target_source("python_cases.py")).arg("layout"));
    assert!(bare.trim().parse::<u32>().unwrap() > 90, "{bare}");
    let run = Recorded::of("", Path::new(SYSTEM), "python_cases.py layout");
    assert_eq!(run.printed, bare);
    let script = "import os, sys; os.dup2(1, 2); sys._debugmallocstats()";
    let record = ["record", "-q", "-o", "s.ptally", SYSTEM, "-c", script];
    assert!(stdout_of(&mut run.scratch.ptally(&record)).contains("# arenas allocated total"));
}

#[test]
fn no_choice_of_allocator_loses_an_object_or_counts_it_twice() {
    let script = "def make():\n    return [bytes(200) for _ in range(100000)]\nkept = make()";
    for (allocator, has_stacks) in [("malloc", true), ("pymalloc", true), ("debug", false)] {
        let scratch = Scratch::new();
        let mut record = scratch.ptally(&["record", "-q", "-o", "r.ptally", SYSTEM, "-c", script]);
        let printed = stdout_of(record.env("PYTHONMALLOC", allocator));
        let run = Recorded { scratch, printed };
        let bytes = run.folded("allocated").sum(";make;");
        match has_stacks {
            true => assert!(
                (20 << 20..40 << 20).contains(&bytes),
                "{allocator}: {bytes}"
            ),
            false => assert!(bytes < 12 << 20 && run.notes().contains("have no stacks")),
        }
    }
}

fn check_embedded(library: &Path, home: &Path) {
    let scratch = Scratch::new();
    let program = scratch.compile("embeds_python.c", "host", &["-ldl"]);
    let mut record = scratch.ptally(&["record", "-q", "-o", "r.ptally", "--interval", "4k"]);
    let printed = stdout_of(record.arg(program).arg(library).env("PYTHONHOME", home));
    let run = Recorded { scratch, printed };
    assert_eq!(run.printed, "unloaded\n");
    for function in ["first_life", "second_life"] {
        let bytes = run
            .folded("allocated")
            .sum(&format!("*;main;run_script;*;{function}*"));
        assert!((8 << 20..16 << 20).contains(&bytes), "{function}: {bytes}");
    }
}

#[test]
fn a_python_that_a_program_loads_and_restarts_has_frames() {
    let script =
        "import sysconfig; print('{LIBDIR}/{INSTSONAME}'.format(**sysconfig.get_config_vars()))";
    let library = stdout_of(Command::new(SYSTEM).args(["-c", script]));
    check_embedded(Path::new(library.trim()), Path::new("/usr"));
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn so_has_one_that_forgets_its_hooks_when_it_restarts() {
    let home = conda("pythons/3.13");
    check_embedded(&home.join("lib/libpython3.13.so"), &home);
}
