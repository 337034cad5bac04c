//! Browsers, and WebAssembly in node.

use crate::headless::Browser;
use crate::support::{conda, target_source};
use crate::{Program, Row, heap, ledger_of, number, run, version_in};
use std::process::Command;

pub const PROGRAMS: &[Program] = &[
    ("node wasm", wasm),
    ("chromium", chromium),
    ("firefox", firefox),
];

fn wasm() -> Vec<Row> {
    let newer = ["nodes/22/bin/node", "nodes/24/bin/node"].map(conda);
    let row = |node| {
        let version = version_in(Command::new(&node).arg("--version"));
        let mut command = Command::new(&node);
        command.arg("--no-wasm-lazy-compilation");
        let (ledger, figures) = run(command.arg(target_source("held_wasm.js")));
        let ours = ledger.resident_under("runtime/v8/wasm-memory");
        Row::new(format!("node {version} with WebAssembly"), &ledger).against(
            "bytes written to linear memories",
            ours,
            number(&figures["written"]),
        )
    };
    let nodes = std::iter::once(std::path::PathBuf::from("node")).chain(newer);
    nodes.map(row).collect()
}

fn chromium() -> Vec<Row> {
    let version = version_in(Command::new("chromium").arg("--version"));
    let kinds = ["renderer", "browser", "GPU"].map(|kind| (kind, kind));
    let name = format!("Chromium {version}");
    rows("chromium", &name, &kinds, "PartitionAlloc")
}

fn firefox() -> Vec<Row> {
    let version = version_in(Command::new("firefox-esr").arg("--version"));
    let kinds = [("file", "content"), ("parent", "parent")];
    rows(
        "firefox",
        &format!("Firefox {version}"),
        &kinds,
        "mozjemalloc",
    )
}

/// A row for the largest process of each kind, which comes with what the table calls it.
fn rows(driver: &str, name: &str, kinds: &[(&str, &str)], allocator: &str) -> Vec<Row> {
    let browser = Browser::start(driver);
    let row = |&(kind, title): &(&str, &str)| {
        let process = browser.largest(kind);
        let ledger = ledger_of(&process.pid.to_string());
        let counter = heap(&ledger, allocator).counter.as_ref().unwrap();
        Row::new(format!("{name}, {title} process"), &ledger).against(
            &format!("`{}`, a moment earlier", counter.name),
            counter.value.unwrap(),
            process.allocated(),
        )
    };
    kinds.iter().map(row).collect()
}
