//! WebAssembly in node, checked against what the program made and what V8 says of it.

use crate::support::{
    Running, Scratch, assert_near, eventually, in_project, is_asleep, target_source, tool,
};
use crate::{Explained, conda};
use ptally_fuzz::Distorted;
use ptally_process::Pid;
use std::cell::Cell;
use std::path::Path;
use std::process::Command;

pub fn start(node: &Path, flags: &[&str]) -> Explained {
    let mut node = Command::new(node);
    node.arg("--no-wasm-lazy-compilation").args(flags);
    Explained::start(node.arg(target_source("held_wasm.js")))
}

fn check(node: &Path) {
    // Without the handler of traps, a memory has no guards beyond its largest size.
    for flags in [&[][..], &["--disable-wasm-trap-handler"]] {
        let node = start(node, flags);
        node.assert_unexplained_within(1);
        let row = |name| node.under(&format!("runtime/v8/{name}"));
        assert_eq!(row("wasm-memory"), node.truth("written"));
        assert_eq!(row("resizable-buffers"), node.truth("resizable"));
        let length = node.mapped("WebAssembly memory", "reserved");
        assert_eq!(length, node.truth("length"));
        assert_near("external", length, node.truth("external"), 2.0);
        let findings = node.typed().findings;
        let found = findings.iter().find(|f| f.text.contains("WebAssembly"));
        assert_eq!(found.unwrap().bytes, node.truth("written"));
        // V8's trace leaves out the jump tables, and the padding of each function.
        assert_near("code", row("wasm-code/used"), node.truth("code"), 5.0);
    }
    is_not_searched_without_webassembly(node);
}

fn is_not_searched_without_webassembly(node: &Path) {
    const BUFFERS: &str = "globalThis.kept = Array.from({length: 40}, () => Buffer.alloc(1e6, 1));
        console.log('ready'); process.stdin.resume()";
    let mut node = Running::start(Command::new(node).args(["--single-threaded", "-e", BUFFERS]));
    node.line();
    // A page of code that is being made has no record yet, and so starts a search.
    eventually("node sleeps", || is_asleep(&node.pid()));
    let real = &ptally_os::open(Pid(node.child.id())).unwrap();
    let read = Cell::new(0);
    let distort = |_, word| {
        read.set(read.get() + 8);
        word
    };
    ptally_ledger::map(&Distorted { real, distort });
    assert!(read.get() < 4 << 20, "{} bytes were read", read.get());
}

#[test]
fn the_systems_node_has_rows_for_memories_and_code() {
    check(Path::new("node"));
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn node_22_and_24_have_rows_for_memories_and_code() {
    check(&conda("nodes/22/bin/node"));
    check(&conda("nodes/24/bin/node"));
}

#[test]
fn perfettos_trace_processor_is_explained() {
    let scratch = Scratch::new();
    let trace = r#"{"traceEvents": [{"ph": "X", "name": "a", "ts": 1, "dur": 1, "pid": 1}]}"#;
    std::fs::write(scratch.path("trace.json"), trace).unwrap();
    std::fs::write(scratch.path("wait.cjs"), "process.stdin.resume();").unwrap();
    let mut node = scratch.command("node", &["--no-memory-reducer", "-r", "./wait.cjs"]);
    node.arg(in_project(
        "crates/ptally/tests/exports/trace_processor.cjs",
    ));
    node.arg(tool("perfetto"));
    let node = Explained::start(node.args(["trace.json", "select count(*) from slice"]));
    assert_eq!(node.truth[0], 1);
    node.assert_unexplained_within(1);
    assert!(node.under("runtime/v8/wasm-memory") > 1 << 20);
    assert!(node.under("runtime/v8/wasm-code/used") > 1 << 20);
}
