//! What the default recording costs once a program has run for some seconds.

use super::heap::DEFAULT;
use super::{Bench, measure, project_file, succeed, workloads};
use anyhow::Result;
use std::process::Command;

/// How many times the usual work a longer run does.
pub const TIMES: usize = 8;

pub fn run(bench: &Bench) -> Result<()> {
    let mut compile = bench.command(&workloads::words(
        "cc -O2 -shared -fPIC -fno-plt -o empty.so",
    ));
    succeed(compile.arg(project_file("xtask/workloads/empty_hooks.c")))?;
    println!("CPU time against the bare run, on {TIMES} times the work.\n");
    println!("| Workload | Control | Empty hooks | Default: the program | With ptally's threads |");
    println!("|---|--:|--:|--:|--:|");
    for (name, workload) in workloads::all(bench)? {
        let longer = workloads::repeated(name, workload, TIMES).filter(|_| bench.wants(name));
        let Some(workload) = longer else { continue };
        let slowdown = |wrapper: Command| measure::slowdown(bench, wrapper, &workload);
        let (control, _) = slowdown(bench.command(&["env"]))?;
        let (empty, _) = slowdown(bench.command(&["env", "LD_PRELOAD=./empty.so"]))?;
        let (own, total) = slowdown(bench.record(DEFAULT, "steady.ptally"))?;
        println!("| {name} | {control:.3}x | {empty:.3}x | {own:.3}x | {total:.3}x |");
    }
    Ok(())
}
