//! `ptally trace`, against programs with known calls and against strace.
#![cfg(target_os = "linux")]

mod output;
mod stacks;
#[path = "../support/mod.rs"]
mod support;
mod transparency;

use serde_json::Value;
use std::process::ExitStatus;
use support::{Scratch, output};

/// Traces with `args`, which end in the command. Returns how ptally ended and what it wrote.
fn trace(scratch: &Scratch, args: &[&str]) -> (ExitStatus, String) {
    let ran = output(
        scratch
            .ptally(&["trace", "--force", "-o", "trace"])
            .args(args),
    );
    assert_eq!(String::from_utf8_lossy(&ran.stderr), "");
    (
        ran.status,
        std::fs::read_to_string(scratch.path("trace")).unwrap(),
    )
}

/// The objects of this `kind` in the JSON trace of a command that succeeds.
fn objects(scratch: &Scratch, kind: &str, args: &[&str]) -> Vec<Value> {
    let (status, text) = trace(scratch, &[&["--json"], args].concat());
    assert!(status.success(), "{status}");
    let all = text
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.inspect(|object| assert_eq!(object["version"], 1))
        .filter(|object| object["type"] == kind)
        .collect()
}

fn with_behaviours() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("call_behaviours.c", "behave", &[]);
    scratch
}
