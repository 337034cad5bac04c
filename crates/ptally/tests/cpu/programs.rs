//! Programs of other kinds: static, Go, interpreters and JIT compilers.

use crate::support::{Scratch, assert_near, stdout_of, target_source};
use crate::{Folded, record, sql};

#[test]
fn static_and_go_programs_are_unwound() {
    let scratch = Scratch::new();
    scratch.compile("cpu_burners.c", "burn", &["-static"]);
    record(&scratch, &["./burn", "replaced"]);
    Folded::of(&scratch, "cpu").assert_percent("main;replaced;burn", 95.0..=100.0);

    stdout_of(
        scratch
            .command("go", &["build", "-o", "work"])
            .arg(target_source("go_work/main.go")),
    );
    record(&scratch, &["./work"]);
    Folded::of(&scratch, "cpu")
        .assert_percent("runtime.main;main.main;main.work;main.spin", 80.0..=100.0);
}

#[test]
fn real_programs_unwind_to_their_roots() {
    let scratch = Scratch::new();
    std::fs::write(
        scratch.path("a.cpp"),
        "#include <map>\n#include <string>\nstd::map<int, std::string> names{{1, \"a\"}};\n",
    )
    .unwrap();
    let python = "import json\nfor _ in range(15): json.loads(json.dumps([{'a': [i]} for i in range(20000)]))";
    let query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 400000) SELECT max(hex(i)) FROM n";
    for command in [
        &["/usr/bin/python3", "-c", python][..],
        &["sqlite3", ":memory:", query],
        &["g++", "-c", "a.cpp"],
    ] {
        record(&scratch, command);
        Folded::of(&scratch, "cpu").assert_percent("[truncated]", 0.0..=1.0);
    }
}

/// Records a runtime that writes its perf map to `/tmp`, and removes that file.
fn record_with_perf_map(scratch: &Scratch, command: &[&str]) -> Folded {
    record(scratch, &[&["-e", "cpu"], command].concat());
    for pid in sql(scratch, "SELECT DISTINCT pid FROM process") {
        let _ = std::fs::remove_file(format!("/tmp/perf-{pid}.map"));
    }
    Folded::of(scratch, "cpu")
}

#[test]
fn nodes_frames_are_named_as_its_map_grows() {
    let (scratch, script) = (Scratch::new(), target_source("hot_function.js"));
    let cpu = record_with_perf_map(
        &scratch,
        &["node", "--perf-basic-prof", script.to_str().unwrap()],
    );
    cpu.assert_percent("hotFunction", 40.0..=100.0);
    cpu.assert_percent("[truncated]", 0.0..=10.0);
}

#[test]
fn nodes_built_in_functions_lead_to_their_callers() {
    let (scratch, script) = (Scratch::new(), target_source("builtin_calls.js"));
    let node = [
        "node",
        "--perf-basic-prof",
        "--interpreted-frames-native-stack",
    ];
    for engine in ["perf", "timers"] {
        let flags = ["-e", "heap", "--interval=8k", "--cpu-engine", engine];
        let command = [&flags[..], &node, &[script.to_str().unwrap()]].concat();
        let cpu = record_with_perf_map(&scratch, &command);
        let (filling, whole) = (
            cpu.sum("PrototypeFill"),
            cpu.sum_of_all(&["node::Start", "fillOften", "PrototypeFill"]),
        );
        assert!(filling > 0 && whole == filling, "{engine}: {:.6000}", cpu.0);
        let kept = Folded::of(&scratch, "allocated").sum_of_all(&["node::Start", "keepBuffer"]);
        assert_near("buffers", kept, 20 << 20, 5.0);
    }
}

#[test]
fn a_short_program_that_several_sources_see_is_one_image() {
    let scratch = Scratch::new();
    let script = "i=0; while [ $i -lt 200 ]; do /bin/true; i=$((i+1)); done";
    record(&scratch, &["sh", "-c", script]);
    let query = "SELECT count(*) FROM process WHERE name = 'true'";
    assert_eq!(sql(&scratch, query), ["200"]);
}
