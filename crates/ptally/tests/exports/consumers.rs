use crate::support::{Scratch, conda, output, stdout_of, tool};
use crate::{ByLeaf, MIB, by_leaf, pprof, ptally, queried, recorded, sql};
use serde_json::{Value, json};
use std::path::Path;
use std::process::Command;

/// The query with which Perfetto's users find the heap's peak.
const PEAK_QUERY: &str = r#"select a.ts - min(b.ts) time, round(sum(size) / 1024.0 / 1024.0, 2) space_size, "MiB" units
    from (select distinct ts from heap_profile_allocation) a join (select ts, size from heap_profile_allocation) b
    ON (b.ts <= a.ts) group by a.ts order by 2 desc limit 1"#;

/// A folder with `run.ptally`: a shell that execs a program with a thread and a child.
fn recording(heap_flag: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("varied_work.c", "app", &[]);
    let record = format!("record -q -e heap,cpu {heap_flag} --every 50ms -o run.ptally sh -c");
    stdout_of(ptally(&scratch, &record).arg("exec ./app 200"));
    scratch
}

fn export(scratch: &Scratch, flags: &str, file: &str) {
    stdout_of(&mut ptally(
        scratch,
        &format!("export run.ptally --force -o {file} --format {flags}"),
    ));
}

fn script(scratch: &Scratch, name: &str) -> Command {
    let mut node = scratch.command("node", &[]);
    node.arg(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/exports")
            .join(name),
    );
    node
}

fn json_lines(command: &mut Command) -> Vec<Value> {
    let lines = stdout_of(command);
    lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn pprof_shows_every_function_s_figures() {
    for heap_flag in ["--exact", "--interval 4k"] {
        let scratch = recording(heap_flag);
        export(&scratch, "pprof", "heap.pb.gz");
        export(&scratch, "pprof --metric cpu", "cpu.pb.gz");
        for (sample_type, file, metric) in [
            ("inuse_space", "heap.pb.gz", "live"),
            ("alloc_space", "heap.pb.gz", "allocated"),
            ("alloc_objects", "heap.pb.gz", "allocations"),
            ("peak_space", "heap.pb.gz", "peak"),
            ("samples", "cpu.pb.gz", "cpu"),
        ] {
            assert_eq!(
                pprof(&scratch, sample_type, &[file]),
                recorded(&scratch, metric),
                "{sample_type}"
            );
        }
        export(&scratch, "pprof --at peak", "peak.pb.gz");
        let at_peak = pprof(&scratch, "inuse_space", &["peak.pb.gz"]);
        assert_eq!(
            [at_peak["inlined_keep"], at_peak["reach_peak"]],
            [3 * MIB, 20 * MIB]
        );
        let lines = stdout_of(
            &mut scratch.command("go", &["tool", "pprof", "-top", "-lines", "heap.pb.gz"]),
        );
        assert!(
            lines.contains("Type: inuse_space") && lines.contains("varied_work.c:16 (inline)"),
            "{lines}"
        );
    }
}

#[test]
fn perfetto_finds_the_same_peak_and_reports_no_fault() {
    let scratch = recording("--exact");
    export(&scratch, "perfetto", "run.pftrace");
    let on_both = [
        PEAK_QUERY,
        "select sum(size), sum(count), count(distinct ts) from heap_profile_allocation where size > 0",
        "select pid, sum(max(size, 0)), sum(size) from heap_profile_allocation join process using (upid) group by 1 order by 1",
        "select f.name, sum(size) from heap_profile_allocation join stack_profile_callsite c on c.id = callsite_id
            join stack_profile_frame f on f.id = frame_id where size > 0 group by 1 order by 1",
        "select tid, count(*), max(ts), sum(depth) from perf_sample join thread using (utid)
            join stack_profile_callsite c on c.id = callsite_id group by 1 order by 1",
        "select distinct line_number from stack_profile_symbol where name = 'inlined_keep' and line_number = 16",
    ];
    let own = [
        "select name from stats where value > 0 and severity != 'info'",
        "select cast(max(value) as int) from counter join process_counter_track t on t.id = track_id where name = 'ledger: rss'",
        "select count(*) from thread join process using (upid) where process.name = 'app' and thread.name like '<b>%'",
    ];
    let mut processor = script(&scratch, "trace_processor.cjs");
    let answers = json_lines(
        processor
            .arg(tool("perfetto"))
            .arg("run.pftrace")
            .args(on_both)
            .args(own),
    );
    let cells = |query| {
        let cell = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
        Value::from_iter(sql(&scratch, query).join(",").split(',').map(cell))
    };
    let numbers_alike = |cells: &Value| -> Vec<Value> {
        let cells = cells.as_array().unwrap().iter();
        cells
            .map(|cell| cell.as_f64().map_or(cell.clone(), Value::from))
            .collect()
    };
    for (query, answer) in on_both.into_iter().zip(&answers) {
        assert_eq!(
            numbers_alike(answer),
            numbers_alike(&cells(query)),
            "{query}"
        );
    }
    assert!((23.0..23.2).contains(&answers[0][1].as_f64().unwrap()));
    assert_eq!(
        answers[on_both.len()..],
        [json!([]), cells("select max(rss) from ledger"), json!([1])]
    );
}

/// A profile in the Firefox Profiler's command line, whose daemon is stopped on drop.
struct Profiler<'a>(&'a Scratch);

impl Profiler<'_> {
    fn command(&self, line: &str) -> Command {
        let mut node = self.0.command(conda("nodes/24/bin/node"), &[]);
        node.arg(conda("firefox-profiler/node_modules/.bin/profiler-cli"))
            .args(line.split(' '))
            .env("PROFILER_CLI_SESSION_DIR", self.0.path("sessions"))
            .env("PROFILER_CLI_NO_SYMBOLICATE", "1");
        node
    }

    /// `load` gives its daemon only half a second, which a busy machine does not meet.
    fn load(&self, file: &str) {
        let loaded = output(self.command("load").arg(file));
        let is_ready = |_| output(&mut self.command("profile info")).status.success();
        assert!(
            loaded.status.success() || (0..200).any(is_ready),
            "{loaded:?}"
        );
    }

    fn ask(&self, line: &str) -> Value {
        serde_json::from_str(&stdout_of(self.command(line).arg("--json"))).unwrap()
    }
}

impl Drop for Profiler<'_> {
    fn drop(&mut self) {
        let _ = self.command("stop").output();
    }
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn the_firefox_profiler_shows_every_function_s_figures() {
    let scratch = recording("--exact");
    for metric in ["live", "allocated", "cpu"] {
        export(&scratch, &format!("firefox --metric {metric}"), "run.json");
        let written: Value =
            serde_json::from_slice(&std::fs::read(scratch.path("run.json")).unwrap()).unwrap();
        let threads =
            (0..written["threads"].as_array().unwrap().len()).map(|index| format!("t-{index}"));
        let profiler = Profiler(&scratch);
        profiler.load("run.json");
        // The profiler drops the weights when it merges threads, so each is asked by itself.
        let ask =
            |thread| profiler.ask(&format!("thread functions --thread {thread} --limit 1000"));
        let shown: Vec<_> = threads.map(ask).collect();
        let functions = shown
            .iter()
            .flat_map(|thread| thread["functions"].as_array().unwrap());
        let figures = functions.map(|row| {
            (
                row["name"].as_str().unwrap(),
                row["selfSamples"].as_i64().unwrap(),
            )
        });
        assert_eq!(by_leaf(figures), recorded(&scratch, metric), "{metric}");
    }
}

#[test]
fn speedscope_shows_every_function_s_figures() {
    let scratch = recording("--exact");
    export(&scratch, "folded --metric allocated", "run.txt");
    export(&scratch, "pprof", "run.pb.gz");
    let mut speedscope = script(&scratch, "speedscope.cjs");
    speedscope
        .args(["run.txt", "run.pb.gz"])
        .env("NODE_PATH", tool("page/node_modules"));
    let figures = |shown| {
        let mut figures: ByLeaf = serde_json::from_value(shown).unwrap();
        figures.retain(|_, figure| *figure != 0);
        figures
    };
    let shown: Vec<_> = json_lines(&mut speedscope)
        .into_iter()
        .map(figures)
        .collect();
    // From pprof, speedscope takes only the outermost function of each address.
    let not_inlined = queried(&scratch, "select function, live from heap_by_stack");
    assert_eq!(shown, [recorded(&scratch, "allocated"), not_inlined]);
}

#[test]
fn what_a_format_cannot_hold_is_refused_and_leaves_no_file() {
    let scratch = recording("--exact");
    for (flags, words) in [
        ("pprof --metric syscalls", "record with `-e syscalls`"),
        ("firefox --process other", "no process `other`"),
        ("firefox --at 1h", "ends after"),
        ("perfetto --metric pinned", "use --format pprof"),
        ("perfetto --at peak", "no choice of moment"),
    ] {
        let ran = output(&mut ptally(
            &scratch,
            &format!("export run.ptally -o out --format {flags}"),
        ));
        let told = String::from_utf8_lossy(&ran.stderr);
        assert!(
            ran.status.code() == Some(1) && told.contains(words),
            "{flags}: {told}"
        );
        assert!(!scratch.path("out").exists());
    }
}

#[test]
fn pprof_does_not_take_pythons_names_for_templates() {
    let scratch = Scratch::new();
    let script = "rows = [bytes(9000) for _ in range(999)]; more = bytes(9_000_000)";
    let mut record = scratch.ptally(&["record", "-e", "heap", "-o", "run.ptally", "--"]);
    stdout_of(record.args(["/usr/bin/python3", "-c", script]));
    export(&scratch, "pprof --at peak", "peak.pb.gz");
    let top = stdout_of(&mut scratch.command("go", &["tool", "pprof", "-top", "peak.pb.gz"]));
    assert!(top.contains("<module>"), "{top}");
}
