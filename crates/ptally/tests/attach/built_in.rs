//! Allocators that are part of an executable or of a library, and that no preload comes before.

use super::*;

fn launch(scratch: &Scratch, command: &[&str]) -> Command {
    let mut ptally = scratch.ptally(&["record", "-q", "--force", "--exact", "-e", "heap"]);
    ptally.args(["-o", RECORDING, "--"]).args(command);
    ptally
}

/// The sum of `metric` over the stacks that pass through `frame`.
fn through(scratch: &Scratch, metric: &str, frame: &str) -> u64 {
    let folded = folded(scratch, metric);
    let stacks = folded.lines().filter(|line| line.contains(frame));
    stacks
        .map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap())
        .sum()
}

#[test]
fn jemalloc_in_an_executable_has_the_totals_of_a_dynamic_one() {
    let scratch = with_growing(&["-l:libjemalloc_pic.a", "-lm"]);
    stdout_of(&mut launch(&scratch, &["./growing", "at_once"]));
    check_growth(&scratch, 1);
    assert_eq!(sql(&scratch, "select count(heap_unseen) from process"), "0");

    // The same under a prefix, beside glibc's.
    let archive = stdout_of(Command::new("cc").arg("-print-file-name=libjemalloc_pic.a"));
    let mut rename = scratch.command("objcopy", &[archive.trim(), "prefixed.a"]);
    let mut flags = Vec::new();
    let names = "malloc calloc realloc free posix_memalign aligned_alloc memalign valloc \
                 mallocx rallocx dallocx sdallocx mallctl malloc_usable_size";
    for name in names.split_whitespace() {
        rename.arg(format!("--redefine-sym={name}=_rjem_{name}"));
        flags.push(format!("-D{name}=_rjem_{name}"));
    }
    stdout_of(&mut rename);
    let mut flags: Vec<_> = flags.iter().map(String::as_str).collect();
    flags.extend(["prefixed.a", "-lm"]);
    compile_with(&scratch, "cc", &flags);
    stdout_of(&mut launch(&scratch, &["./growing", "at_once"]));
    check_growth(&scratch, 1);

    let mut program = start(&mut scratch.command("./growing", &["busy"]));
    let ptally = attach(&scratch, &program.pid(), 1);
    ask(&mut program, "g");
    detach(ptally);
    check_growth(&scratch, 1);
    assert_eq!(ask(&mut program, "c"), "same");
}

#[test]
fn a_plug_ins_allocator_counts_once_and_its_mappings_not_at_all() {
    let scratch = with_growing(&["-DPLUG_IN=\"./plug_in.so\"", "-ldl"]);
    scratch.compile(
        "attach/prefixed.c",
        "plug_in.so",
        &["-shared", "-fPIC", "-O2"],
    );
    let check = || {
        let totals =
            ["live", "allocated", "mapped"].map(|metric| through(&scratch, metric, ";plug_in"));
        assert_eq!(totals, [2468, 3668, 0]);
    };
    let mut program = start(&mut launch(&scratch, &["./growing", "idle"]));
    assert_eq!(ask(&mut program, "l"), "done");
    drop(program.child.stdin.take());
    assert!(program.finish().success());
    check();

    let mut program = start(&mut scratch.command("./growing", &["busy"]));
    ask(&mut program, "l");
    let ptally = attach(&scratch, &program.pid(), 1);
    ask(&mut program, "l");
    detach(ptally);
    check();
    assert_eq!(ask(&mut program, "l"), "done");
}

#[test]
fn rusts_global_allocator_is_hooked() {
    let scratch = Scratch::new();
    let source = support::target_source("attach/own_allocator.rs");
    stdout_of(
        scratch
            .command("rustc", &["--edition=2021", "-o", "own"])
            .arg(source),
    );
    stdout_of(&mut launch(&scratch, &["./own"]));
    let totals = ["live", "allocated"].map(|metric| through(&scratch, metric, "keeps"));
    assert_eq!(totals, [7000, 12_100]);
}

#[test]
fn polars_has_stacks_for_a_column() {
    let scratch = Scratch::new();
    let script =
        "import os, polars; kept = polars.int_range(0, 5_000_003, eager=True); os._exit(0)";
    // A sample of so large a block is exact.
    let mut ptally = scratch.ptally(&["record", "-q", "-e", "heap", "-o", RECORDING]);
    ptally.args(["/usr/bin/python3", "-c", script]);
    stdout_of(ptally.env("PYTHONPATH", support::tool("polars")));
    let largest = sql(&scratch, "select max(live) from heap_by_stack");
    assert_eq!(largest, (8 * 5_000_003).to_string());
}
