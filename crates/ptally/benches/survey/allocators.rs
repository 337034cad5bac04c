//! A C program on each allocator.

use crate::libraries::{Allocator, debian_mimalloc, installed};
use crate::support::{Scratch, conda, stdout_of};
use crate::{Program, Row, heap, number, run, version_in};
use std::process::Command;

pub const PROGRAMS: &[Program] = &[
    ("glibc", glibc),
    ("jemalloc", jemalloc),
    ("tcmalloc", tcmalloc),
    ("scudo", scudo),
    ("mimalloc", mimalloc),
];

fn packaged(package: &str) -> String {
    version_in(Command::new("dpkg-query").args(["-Wf", "${Version}", package]))
}

fn row(title: &str, allocator: &Allocator, counter: &str) -> Row {
    built_with(&[], title, allocator, counter)
}

/// The counter includes what the ledger's reconciliation names, such as headers and caches.
fn built_with(flags: &[&str], title: &str, allocator: &Allocator, counter: &str) -> Row {
    let scratch = Scratch::new();
    let program = scratch.compile("any_allocator.c", "program", flags);
    let (ledger, own) = run(Command::new(program).env("LD_PRELOAD", &allocator.library));
    let heap = heap(&ledger, allocator.name);
    let our = crate::libraries::counter_by_terms(heap.live, heap.counter.as_ref().unwrap());
    Row::new(format!("C on {title}"), &ledger).against(counter, our, number(&own["counter"]))
}

fn glibc() -> Vec<Row> {
    let version = stdout_of(Command::new("getconf").arg("GNU_LIBC_VERSION"));
    let root = conda("newer-debian/sid");
    let newest = version_in(Command::new("cat").arg(root.join("libc6.version")));
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    let on_newest = format!(
        "-Wl,-rpath={0},-dynamic-linker={0}/ld-linux-x86-64.so.2",
        libraries.display()
    );
    vec![
        row(version.trim(), &Allocator::glibc(), "`mallinfo2`"),
        built_with(
            &[&on_newest],
            &format!("glibc {newest}"),
            &Allocator::glibc(),
            "`mallinfo2`",
        ),
    ]
}

fn jemalloc() -> Vec<Row> {
    let newest = Allocator::new("jemalloc", installed("newer/lib/libjemalloc.so.2"));
    let system = format!("jemalloc {}", packaged("libjemalloc2"));
    vec![
        row(&system, &Allocator::jemalloc(), "`stats.allocated`"),
        row("jemalloc 5.3.1", &newest, "`stats.allocated`"),
    ]
}

fn tcmalloc() -> Vec<Row> {
    let newest = Allocator::new("tcmalloc", installed("newer/lib/libtcmalloc_minimal.so.4"));
    let system = format!("gperftools {}", packaged("libtcmalloc-minimal4"));
    vec![
        row(&system, &Allocator::tcmalloc(), "`current_allocated_bytes`"),
        row("gperftools 2.18.1", &newest, "`current_allocated_bytes`"),
    ]
}

fn scudo() -> Vec<Row> {
    let newest = "libraries/lib/clang/19/lib/linux/libclang_rt.scudo_standalone-x86_64.so";
    let newest = Allocator::new("scudo", installed(newest));
    vec![
        row("scudo of LLVM 14", &Allocator::scudo(), "`mallinfo`"),
        row("scudo of LLVM 19", &newest, "`mallinfo`"),
        row(
            "scudo, Android's configuration",
            &Allocator::android_scudo(),
            "`mallinfo`",
        ),
    ]
}

fn mimalloc() -> Vec<Row> {
    let releases = [
        (Allocator::mimalloc().library, packaged("libmimalloc2.0")),
        debian_mimalloc("trixie"),
        debian_mimalloc("sid"),
        (installed("libmimalloc-3.7.so"), "3.7.3".to_owned()),
    ];
    let row = |(library, version): (std::path::PathBuf, String)| {
        let scratch = Scratch::new();
        let program = scratch.compile("mimalloc_visits.c", "program", &[library.to_str().unwrap()]);
        let (ledger, own) = run(Command::new(program).env("LD_PRELOAD", &library));
        let (our, own) = (heap(&ledger, "mimalloc").live, number(&own["used"]));
        Row::new(format!("C on mimalloc {version}"), &ledger).against(
            "`mi_heap_visit_blocks`",
            our,
            own,
        )
    };
    releases.map(row).into()
}
