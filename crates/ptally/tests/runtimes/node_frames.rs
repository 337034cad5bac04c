//! JavaScript's functions in CPU, system-call and heap stacks.

use crate::support::{Running, Scratch, conda, stdout_of, target_source};
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

const CPU: &str = "SELECT callsite_id, count(*) FROM perf_sample GROUP BY 1";
const MARKED_CALLS: &str = "SELECT callsite_id, value FROM metric_by_stack \
    WHERE metric = 'syscalls' AND function = 'getpriority'";
const MARKED_BUFFERS: &str = "SELECT callsite_id, sum(allocated) >> 22 AS marks FROM heap_change \
    JOIN site ON site.id = site_id GROUP BY 1 HAVING marks > 0";
/// `--max-opt` keeps code in the interpreter, or lets it reach Sparkplug, Maglev or TurboFan.
const TIERS: [&str; 4] = ["--max-opt=0", "--max-opt=1", "--max-opt=2", "--max-opt=3"];

fn system_node() -> PathBuf {
    "node".into()
}

fn newer_nodes() -> [PathBuf; 2] {
    ["nodes/22/bin/node", "nodes/24/bin/node"].map(conda)
}

fn script(name: &str) -> String {
    target_source(name).to_str().unwrap().to_owned()
}

/// The line of a script that ends in the comment `name`.
fn line_of(script: &str, name: &str) -> u32 {
    let text = std::fs::read_to_string(target_source(script)).unwrap();
    let is_it = |line: &str| line.ends_with(&format!("// {name}"));
    text.lines().position(is_it).unwrap() as u32 + 1
}

#[derive(Clone, Debug, Default)]
struct Frame {
    name: String,
    file: String,
    line: u32,
    /// Empty in a native frame.
    origin: String,
    is_compiled: bool,
}

/// A recording, and what its program printed.
struct Recorded {
    scratch: Scratch,
    printed: String,
}

impl Recorded {
    fn new(flags: &str, node: &Path, args: &[&str]) -> Self {
        let scratch = Scratch::new();
        let mut record = scratch.ptally(&["record", "-q", "-o", "r.ptally"]);
        record.args(flags.split_whitespace());
        let printed = stdout_of(record.arg("--").arg(node).args(args));
        Self { scratch, printed }
    }

    fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.scratch.path("r.ptally")).unwrap()
    }

    fn rows<T>(&self, query: &str, read: fn(&rusqlite::Row) -> rusqlite::Result<T>) -> Vec<T> {
        let database = self.database();
        let mut query = database.prepare(query).unwrap();
        (query.query_map([], read).unwrap().map(Result::unwrap)).collect()
    }

    /// The stacks, root first, and the values that `query` gives for call sites.
    fn stacks(&self, query: &str) -> Vec<(Vec<Frame>, u32)> {
        let frames = "SELECT f.id, coalesce(f.name, ''), coalesce(source_file, ''), \
            coalesce(line_number, 0), coalesce(origin, ''), type = 'jit' FROM stack_profile_frame f \
            LEFT JOIN stack_profile_symbol s ON s.symbol_set_id = f.symbol_set_id AND origin NOT NULL";
        let frames = self.rows(frames, |row| {
            let frame = Frame {
                name: row.get(1)?,
                file: row.get(2)?,
                line: row.get(3)?,
                origin: row.get(4)?,
                is_compiled: row.get(5)?,
            };
            Ok((row.get(0)?, frame))
        });
        let frames: HashMap<u32, _> = frames.into_iter().collect();
        let callsites = "SELECT id, parent_id, frame_id FROM stack_profile_callsite";
        let callsites = self.rows(callsites, |row| {
            Ok((row.get(0)?, (row.get(1)?, row.get(2)?)))
        });
        let callsites: HashMap<u32, (Option<u32>, u32)> = callsites.into_iter().collect();
        let stack = |(leaf, value): (u32, u32)| {
            let ids = std::iter::successors(Some(leaf), |id| callsites[id].0);
            let mut frames: Vec<_> = ids.map(|id| frames[&callsites[&id].1].clone()).collect();
            frames.reverse();
            (frames, value)
        };
        let values = self.rows(query, |row| Ok((row.get(0)?, row.get(1)?)));
        values.into_iter().map(stack).collect()
    }
}

/// The sum over the stacks that have all these functions, in this order.
fn sum(stacks: &[(Vec<Frame>, u32)], names: &[&str]) -> f64 {
    let has_all = |frames: &[Frame]| {
        let mut frames = frames.iter();
        (names.iter()).all(|name| frames.any(|frame| frame.name == *name))
    };
    let wanted = stacks.iter().filter(|(frames, _)| has_all(frames));
    wanted.map(|(_, value)| f64::from(*value)).sum()
}

#[track_caller]
fn assert_burns_three_to_one(recorded: &Recorded, what: &str) -> Vec<(Vec<Frame>, u32)> {
    let stacks = recorded.stacks(CPU);
    let [heavy, light] = ["heavy", "light"].map(|name| sum(&stacks, &["main", name, "burn"]));
    let share = 100.0 * heavy / (heavy + light);
    assert!((72.0..=78.0).contains(&share), "{what}: {heavy} to {light}");
    let (cut, all) = (sum(&stacks, &["[truncated]"]), sum(&stacks, &[]));
    assert!(cut <= 0.02 * all, "{what}: {cut} of {all} are cut");
    let [in_loop, calls_burn, calls_heavy] =
        ["loop", "heavy", "calls heavy"].map(|name| line_of("js_burners.js", name));
    let is_at_lines = |frames: &[Frame]| {
        let own = frames.iter().filter(|frame| frame.origin == "client");
        (own.map(|frame| frame.line).skip(1)).eq([calls_heavy, calls_burn, in_loop])
    };
    let placed = stacks.iter().filter(|(frames, _)| is_at_lines(frames));
    let placed: u32 = placed.map(|(_, samples)| samples).sum();
    assert!(
        f64::from(placed) > 0.9 * heavy,
        "{what}: {placed} of {heavy}"
    );
    stacks
}

/// With 4,000 samples, 3 points are more than four standard deviations.
fn check_burners(node: &Path, tier: &str) {
    let args = [tier, &script("js_burners.js"), "1200"];
    let recorded = Recorded::new("-e cpu --hz 4000", node, &args);
    let stacks = assert_burns_three_to_one(&recorded, &format!("{node:?} {tier}"));
    let mut burns = (stacks.iter().flat_map(|(frames, _)| frames)).filter(|it| it.name == "burn");
    assert_eq!(burns.any(|frame| frame.is_compiled), tier != TIERS[0]);
}

#[test]
fn callers_get_their_share_of_cpu_time() {
    for tier in [TIERS[0], TIERS[1], TIERS[3]] {
        check_burners(&system_node(), tier);
    }
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn callers_get_their_share_in_node_22_and_24() {
    for node in newer_nodes() {
        check_burners(&node, TIERS[0]);
        check_burners(&node, TIERS[3]);
    }
}

#[test]
fn a_running_node_is_read_too() {
    let scratch = Scratch::new();
    let mut node =
        Running::start(&mut scratch.command("node", &[&script("js_burners.js"), "2500"]));
    let printed = node.line();
    let flags = [
        "record", "-q", "-o", "r.ptally", "-e", "cpu", "--hz", "4000",
    ];
    stdout_of(scratch.ptally(&flags).args(["-p", &node.pid()]));
    assert_burns_three_to_one(&Recorded { scratch, printed }, "-p");
}

/// Compares the stacks of `query`, whose values count marks, with those that V8 gave.
fn check_against_v8(flags: &str, query: &str, node: &Path, tier: &str) {
    let is_interpreted = tier == TIERS[0];
    let period = if is_interpreted { "5" } else { "12000" };
    // Compiling on the spot makes it certain which code runs.
    let options = ["--expose-gc", "--no-concurrent-recompilation", tier];
    let program = script("js_stacks.js");
    let recorded = Recorded::new(flags, node, &[&options[..], &[&program, period]].concat());
    let mut expected = BTreeMap::new();
    for line in recorded.printed.lines() {
        *expected.entry(line.to_owned()).or_insert(0) += 1;
    }
    let (mut found, mut compiled) = (BTreeMap::new(), 0);
    for (frames, marks) in recorded.stacks(query) {
        assert_ne!(frames[0].name, "[truncated]", "{frames:#?}");
        let mut texts = Vec::new();
        for frame in frames.iter().filter(|frame| !frame.origin.is_empty()) {
            let origin = match &frame.file {
                file if file.is_empty() || file.starts_with("node:") => "built-in",
                file if file.ends_with("wide/index.js") => "package",
                _ => "client",
            };
            assert_eq!(frame.origin, origin, "{frame:?}");
            if origin != "built-in" {
                let name = Some(&*frame.name).filter(|name| !name.starts_with('('));
                texts.push(format!(
                    "{} {}:{}",
                    name.unwrap_or(""),
                    frame.file,
                    frame.line
                ));
                compiled += u32::from(frame.is_compiled);
            }
        }
        if texts.last().is_some_and(|leaf| leaf.starts_with("mark ")) {
            *found.entry(texts.join(";")).or_insert(0) += marks;
        }
    }
    let differing = |of: &BTreeMap<String, u32>, other: &BTreeMap<String, u32>| {
        let own = of
            .iter()
            .filter(|(stack, marks)| other.get(*stack) != Some(marks));
        own.map(|(stack, marks)| format!("{marks} {stack}"))
            .collect::<Vec<_>>()
    };
    let (missed, invented) = (differing(&expected, &found), differing(&found, &expected));
    assert!(
        missed.is_empty() && invented.is_empty() && expected.len() > 20,
        "{node:?} {tier}: V8 has {missed:#?}, and we have {invented:#?}"
    );
    assert_eq!(compiled == 0, is_interpreted, "{node:?} {tier}");
}

#[test]
fn the_stacks_of_system_calls_are_those_of_v8() {
    for tier in [TIERS[0], TIERS[1], TIERS[3]] {
        check_against_v8("-e syscalls", MARKED_CALLS, &system_node(), tier);
    }
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn the_stacks_of_system_calls_are_those_of_v8_in_node_22_and_24() {
    for node in newer_nodes() {
        for tier in TIERS {
            check_against_v8("-e syscalls", MARKED_CALLS, &node, tier);
        }
    }
}

#[test]
fn the_stacks_of_buffers_are_those_of_v8() {
    for tier in [TIERS[0], TIERS[1], TIERS[3]] {
        check_against_v8("-e heap", MARKED_BUFFERS, &system_node(), tier);
    }
    check_against_v8("-e heap --exact", MARKED_BUFFERS, &system_node(), TIERS[3]);
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn the_stacks_of_buffers_are_those_of_v8_in_node_22_and_24() {
    for node in newer_nodes() {
        for tier in TIERS {
            check_against_v8("-e heap", MARKED_BUFFERS, &node, tier);
        }
    }
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn what_the_collector_allocates_has_its_callers_in_node_22_and_24() {
    for node in newer_nodes() {
        let args = [
            "--expose-gc",
            "-e",
            "(function collect() { gc(); gc(); })()",
        ];
        let recorded = Recorded::new("-e heap --interval 256", &node, &args);
        let stacks = recorded.stacks("SELECT callsite_id, 1 FROM site");
        let in_assembly = "PushAllRegistersAndIterateStack";
        assert!(sum(&stacks, &["collect", in_assembly]) > 0.0, "{node:?}");
        assert_eq!(sum(&stacks, &["[truncated]", in_assembly]), 0.0, "{node:?}");
    }
}

#[test]
fn the_first_screen_names_the_line_that_keeps_buffers() {
    let recorded = Recorded::new("", &system_node(), &[&script("js_service.js")]);
    let report = stdout_of(&mut recorded.scratch.ptally(&["report", "r.ptally"]));
    let first = report
        .lines()
        .take(35)
        .find(|line| line.contains("js_service.js:"));
    let leak = format!("js_service.js:{}", line_of("js_service.js", "leak"));
    assert!(
        first.is_some_and(|line| line.contains(&leak) && line.contains("remember")),
        "{report}"
    );
}

#[test]
fn nearly_every_frame_of_a_service_that_awaits_is_named() {
    let program = crate::support::in_project("xtask/workloads/messages.js");
    let args = [program.to_str().unwrap(), "0.4"];
    let stacks = Recorded::new("-e cpu", &system_node(), &args).stacks(CPU);
    let all = sum(&stacks, &[]);
    for gap in ["[unknown JavaScript]", "[truncated]"] {
        let count = sum(&stacks, &[gap]);
        assert!(count <= 0.02 * all, "{count} of {all} have {gap}");
    }
    assert!(sum(&stacks, &["main", "frame"]) > 0.0);
}

#[test]
fn timers_and_ptrace_read_javascript_too() {
    for engine in ["timers", "ptrace"] {
        let flags = format!("-e cpu --cpu-engine {engine}");
        let stacks =
            Recorded::new(&flags, &system_node(), &[&script("js_burners.js"), "600"]).stacks(CPU);
        let [heavy, light] = ["heavy", "light"].map(|name| sum(&stacks, &["main", name, "burn"]));
        assert!(light > 0.0 && heavy > light, "{engine}: {heavy} to {light}");
        assert_eq!(
            heavy + light,
            sum(&stacks, &["(top level)", "main", "burn"]),
            "{engine}"
        );
    }
}

fn check_other_code(node: &Path) {
    // A loop that Maglev has inlined counts for its caller, for as long as TurboFan takes.
    let args = ["--no-maglev-inlining", &script("js_other_code.js")];
    let stacks = Recorded::new("-e cpu", node, &args).stacks(CPU);
    for (caller, code) in [
        ("matching", "[RegExp]"),
        ("spinning", "[WebAssembly]"),
        ("evaluating", "(anonymous)"),
    ] {
        let (named, all) = (sum(&stacks, &[caller, code]), sum(&stacks, &[caller]));
        assert!(
            all > 50.0 && named > 0.7 * all,
            "{node:?}: {named} of {all} in {code}"
        );
    }
    assert!(sum(&stacks, &["[truncated]"]) <= 0.02 * sum(&stacks, &[]));
    let mut frames = stacks.iter().flat_map(|(frames, _)| frames);
    let made = script("js_other_code.js") + " (eval)";
    assert!(frames.any(|frame| frame.file == made));
}

#[test]
fn other_generated_code_is_told_by_its_kind() {
    check_other_code(&system_node());
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn other_generated_code_is_told_by_its_kind_in_node_22_and_24() {
    for node in newer_nodes() {
        check_other_code(&node);
    }
}

#[test]
fn a_perf_map_names_what_has_no_function() {
    let args = ["--perf-basic-prof", &script("js_other_code.js")];
    let recorded = Recorded::new("-e cpu", &system_node(), &args);
    for pid in recorded.rows("SELECT pid FROM process", |row| row.get::<_, u32>(0)) {
        let _ = std::fs::remove_file(format!("/tmp/perf-{pid}.map"));
    }
    let stacks = recorded.stacks(CPU);
    let mut frames = stacks.iter().flat_map(|(frames, _)| frames);
    assert!(frames.any(|frame| frame.name.contains("^[ab]*c")));
    assert!(sum(&stacks, &["matching"]) > 0.0);
}

#[test]
fn an_unknown_v8_gets_native_stacks_and_a_note() {
    let built = Scratch::new();
    let program = built.compile("future_v8.c", "future", &["-rdynamic"]);
    for events in ["-e cpu", "-e heap", "-e syscalls"] {
        let recorded = Recorded::new(events, &program, &[]);
        let notes = recorded.rows("SELECT text FROM note", |row| row.get::<_, String>(0));
        let told = notes
            .iter()
            .filter(|note| note.contains("no JavaScript functions"));
        assert_eq!(told.count(), 1, "{events}: {notes:?}");
    }
}
