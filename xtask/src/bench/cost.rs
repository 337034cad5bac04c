//! What the default recording costs a run of about a second, and a script of short processes.

use super::heap::DEFAULT;
use super::workloads::{self, words};
use super::{Bench, measure, project_file, succeed};
use anyhow::Result;
use std::process::Command;

/// dash starts its children with `vfork`, and bash with `fork`.
const SHELLS: [(&str, &str); 2] = [("true-from-dash", "dash"), ("true-from-bash", "bash")];
const SCRIPT: &str = "i=0; while [ $i -lt 1000 ]; do /bin/true; i=$((i + 1)); done";

pub fn run(bench: &Bench) -> Result<()> {
    let ptally = || bench.record(DEFAULT, "cost.ptally");
    println!(
        "CPU time against the bare run, with both on one core at once. That doubles the run's \
         length, and with it the polls and ledgers, so ptally's threads are also measured in a run \
         by itself.\n"
    );
    println!(
        "| Workload | The program | All | All, with the summary | ptally's threads, by itself | Added memory | Without files' pages |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (name, workload) in workloads::all(bench)? {
        if !bench.wants(name) || name == "churn-2-threads" {
            continue;
        }
        // `slowdown` would send Python's small objects to malloc.
        let workload = [words("env PYTHONMALLOC=pymalloc"), workload].concat();
        if name == "churn" {
            let (own, all) = measure::slowdown(bench, bench.command(&["env"]), &workload)?;
            println!("| control | {own:.3}x | {all:.3}x | | | | |");
        }
        let (own, all) = measure::slowdown(bench, ptally(), &workload)?;
        let (_, told) = measure::slowdown(bench, bench.record("", "cost.ptally"), &workload)?;
        let share = measure::wrappers_share(bench, ptally(), &workload)? * 100.0;
        let added = |most: fn(&mut Command) -> Result<f64>| -> Result<f64> {
            Ok(most(ptally().args(&workload))? - most(&mut bench.command(&workload))?)
        };
        let memory = added(measure::tree_memory)?;
        let unfiled = added(measure::tree_memory_without_files)?;
        println!(
            "| {name} | {own:.3}x | {all:.3}x | {told:.3}x | {share:.1}% | {memory:.0} MiB | {unfiled:.0} MiB |"
        );
    }
    short_processes(bench)
}

fn short_processes(bench: &Bench) -> Result<()> {
    let mut compile = bench.command(&words("cc -O2 -shared -fPIC -fno-plt -o empty.so"));
    succeed(compile.arg(project_file("xtask/workloads/empty_hooks.c")))?;
    println!("\nAll CPU time for 1,000 runs of `true`.\n");
    println!(
        "| Script | Control | Empty hooks | `-e cpu --hz 99` | `-e heap` | Default | With the summary |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (name, shell) in SHELLS.into_iter().filter(|row| bench.wants(row.0)) {
        let script = [shell, "-c", SCRIPT];
        let cell = |mut wrapper: Command| {
            let ratio =
                measure::cpu_ratio(bench.runs, wrapper.args(script), &bench.command(&script));
            ratio.map(|ratio| format!("{ratio:.2}x"))
        };
        let cells = [
            cell(bench.command(&["env"]))?,
            cell(bench.command(&["env", "LD_PRELOAD=./empty.so"]))?,
            cell(bench.record("-q -e cpu --hz 99", "cost.ptally"))?,
            cell(bench.record("-q -e heap", "cost.ptally"))?,
            cell(bench.record(DEFAULT, "cost.ptally"))?,
            cell(bench.record("", "cost.ptally"))?,
        ];
        println!("| {name} | {} |", cells.join(" | "));
    }
    Ok(())
}
