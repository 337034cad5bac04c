//! Each allocator's walker on a real heap whose memory reads back damaged.

use crate::Allocator;
use crate::support::{Running, Scratch, stdout_of, target_source};
use ptally_process::Pid;
use std::path::Path;

fn survives_garbling(scratch: &Scratch, name: &str, library: &Path) {
    // Without random addresses, a seed damages the same words on every run.
    let preload = format!("LD_PRELOAD={}", library.display());
    let command = ["-R", "env", "-i", &preload, "./program"];
    let mut running = Running::start(&mut scratch.command("setarch", &command));
    running.line();
    let process = ptally_os::open(Pid(running.child.id())).unwrap();
    let whole = ptally_ledger::explain(&process, &Default::default());
    let mut found = whole.heaps.iter().map(|heap| &heap.allocator);
    assert!(found.any(|found| found.starts_with(name)), "no {name}");
    ptally_fuzz::run(12, |random| _ = ptally_fuzz::garble(&process, random));
}

fn check(allocator: Allocator) {
    let scratch = Scratch::new();
    scratch.compile("small_heap.c", "program", &[]);
    survives_garbling(&scratch, allocator.name, &allocator.library);
}

#[test]
fn fuzz_glibc() {
    check(Allocator::glibc());
}

#[test]
fn fuzz_jemalloc() {
    check(Allocator::jemalloc());
}

#[test]
fn fuzz_mimalloc_2() {
    check(Allocator::mimalloc());
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "scripts/test-conda runs it"]
fn fuzz_mimalloc_3() {
    for library in crate::MIMALLOC_3.map(crate::installed) {
        let flags = [
            &crate::MIMALLOC_ENTRY_POINTS[..],
            &[library.to_str().unwrap()],
        ]
        .concat();
        let scratch = Scratch::new();
        scratch.compile("small_heap.c", "program", &flags);
        survives_garbling(&scratch, "mimalloc 3", &library);
    }
}

#[test]
fn fuzz_tcmalloc() {
    check(Allocator::tcmalloc());
}

#[test]
fn fuzz_scudo() {
    check(Allocator::scudo());
    check(Allocator::android_scudo());
}

#[test]
fn fuzz_musl() {
    let scratch = Scratch::new();
    let mut compiler = scratch.command("musl-gcc", &["-fno-builtin", "-o", "program"]);
    stdout_of(compiler.arg(target_source("small_heap.c")));
    survives_garbling(&scratch, "musl", Path::new(""));
}
