//! Languages: the system's release of each, and the newest that the tests install.

use crate::support::{Scratch, conda, stdout_of, target_source};
use crate::{Program, Row, heap, number, run, scripts, version_in};
use std::path::{Path, PathBuf};
use std::process::Command;

pub const PROGRAMS: &[Program] = &[
    ("php", || releases("php", "phps/8.5", php)),
    ("ruby", || releases("ruby", "rubies/4.0", ruby)),
    ("python", || {
        releases("/usr/bin/python3", "pythons/3.14", python)
    }),
    ("free-threaded python", free_threaded_python),
    ("pyarrow", pyarrow),
    ("java", || releases("java", "jdk25", java)),
    ("node", || releases("node", "nodes/26", node)),
    ("go", || releases("go", "go", go)),
];

fn releases(system: &str, newest: &str, row: fn(&Path) -> Row) -> Vec<Row> {
    let system = PathBuf::from(system);
    let newest = conda(newest).join("bin").join(system.file_name().unwrap());
    vec![row(&system), row(&newest)]
}

fn title(name: &str, program: &Path) -> String {
    let version = version_in(Command::new(program).arg("--version"));
    format!("{name} {version}")
}

fn php(program: &Path) -> Row {
    let (ledger, own) = run(&mut scripts::php(program, &[]));
    let (our, own) = (heap(&ledger, "Zend").live, number(&own["used"]));
    Row::new(title("PHP", program), &ledger).against("`memory_get_usage()`", our, own)
}

fn ruby(program: &Path) -> Row {
    let (ledger, own) = run(&mut scripts::ruby(program, &[]));
    let our = ledger.resident_under("runtime/ruby/heap/used");
    Row::new(title("Ruby", program), &ledger).against("`GC.stat`", our, number(&own["used"]))
}

fn python(program: &Path) -> Row {
    let (ledger, own) = run(Command::new(program).arg(target_source("held_objects.py")));
    let our = ledger.resident_under("runtime/python/arenas/used");
    let row = Row::new(title("CPython", program), &ledger);
    row.against("`sys._debugmallocstats()`", our, number(&own["used"]))
}

fn free_threaded_python() -> Vec<Row> {
    let mut command = scripts::free_threaded_python();
    let (ledger, own) = run(&mut command);
    let title = title("free-threaded CPython", Path::new(command.get_program()));
    let (our, own) = (
        heap(&ledger, "mimalloc").live_blocks,
        number(&own["blocks"]),
    );
    vec![Row::new(title, &ledger).against_blocks("`sys.getallocatedblocks()`", our, own)]
}

fn pyarrow() -> Vec<Row> {
    let (ledger, own) = run(&mut scripts::pyarrow());
    let row = Row::new(
        format!("pyarrow {}", own["version"].as_str().unwrap()),
        &ledger,
    );
    let our = heap(&ledger, "mimalloc").live;
    vec![row.against("`total_allocated_bytes()`", our, number(&own["used"]))]
}

fn java(program: &Path) -> Row {
    let scratch = Scratch::new();
    stdout_of((scratch.command("javac", &["-d", "."])).arg(target_source("HeldObjects.java")));
    let options = ["-Xms512m", "-Xmx512m", "-XX:+UseG1GC", "HeldObjects"];
    let (ledger, own) = run(&mut scratch.command(program, &options));
    let our = ledger.resident_under("runtime/jvm/heap/used");
    let row = Row::new(title("OpenJDK", program), &ledger);
    row.against("the memory pools", our, number(&own["heap_used"]))
}

fn node(program: &Path) -> Row {
    let mut command = Command::new(program);
    command.args(["--expose-gc", "--no-memory-reducer"]);
    let (ledger, own) = run(command.arg(target_source("held_objects.js")));
    let our = ledger.resident_under("runtime/v8/old/used");
    let row = Row::new(title("node", program), &ledger);
    row.against(
        "V8's statistics of its old space",
        our,
        number(&own["old_space_used"]),
    )
}

fn go(program: &Path) -> Row {
    let (scratch, mut build) = (Scratch::new(), Command::new(program));
    let built = scratch.path("held");
    (build.args(["build", "-buildvcs=false", "-ldflags", "-s -w", "-o"])).arg(&built);
    stdout_of((build.current_dir(target_source("go_held"))).env("CGO_ENABLED", "0"));
    let (ledger, own) = run(&mut Command::new(built));
    let title = format!("Go {}", version_in(Command::new(program).arg("version")));
    let our = ledger.resident_under("runtime/go/heap/used");
    Row::new(title, &ledger).against("`HeapAlloc`", our, number(&own["used"]))
}
