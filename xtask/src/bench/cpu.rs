//! What sampling CPU time at 999 Hz costs, beside perf.

use super::{Bench, heap, measure};
use anyhow::Result;
use std::process::Command;

/// Runs its arguments, and appends their own CPU time to the file `$0`.
const TIMED: &str = r#"TIMEFORMAT='%3U %3S'; { time "$@" >/dev/null 2>&1; } 2>>"$0""#;
const RECORD: &str = "record -q --force -o cpu.ptally -e cpu --hz 999 --";
const PERF_RECORD: &str = "perf record -q -F 999 --call-graph dwarf -o perf.data --";

pub fn run(bench: &Bench) -> Result<()> {
    println!(
        "| Workload | Program's CPU | With ptally's | perf record + script | File | perf's file |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for (name, workload) in heap::workloads(bench)? {
        if bench.wants(name) && !name.starts_with("churn") {
            measure_one(bench, name, &workload)?;
        }
    }
    Ok(())
}

fn measure_one(bench: &Bench, name: &str, workload: &[String]) -> Result<()> {
    let record = || {
        let mut command = bench.command(&[&bench.ptally]);
        command.args(RECORD.split(' '));
        command
    };
    let timed = |mut command: Command, log: &str| {
        command
            .args(["bash", "-c", TIMED, &format!("{name}.{log}")])
            .args(workload);
        command
    };
    let (sampled, bare) = (
        timed(record(), "sampled"),
        timed(bench.command(&["env"]), "bare"),
    );
    let total = measure::cpu_ratio(bench.runs, &sampled, &bare)?;
    let seconds = |log: &str| -> Result<f64> {
        let text = std::fs::read_to_string(bench.path(&format!("{name}.{log}")))?;
        text.split_whitespace()
            .map(|figure| Ok(figure.replace(',', ".").parse::<f64>()?))
            .sum()
    };
    let own = seconds("sampled")? / seconds("bare")?;

    let alone = measure::run(bench.command(&["env"]).args(workload))?;
    measure::run(record().args(workload))?;
    let recorded = measure::run(
        bench
            .command(&PERF_RECORD.split(' ').collect::<Vec<_>>())
            .args(workload),
    )?;
    let scripted = measure::run(&mut bench.command(&["perf", "script", "-i", "perf.data"]))?;
    let perf = (recorded.cpu + scripted.cpu) / alone.cpu;
    let bytes = |file| bench.path(file).metadata().map(|file| file.len() as f64);
    let (ours, theirs) = (bytes("cpu.ptally")?, bytes("perf.data")?);
    let (kib, larger) = (ours / 1024.0, theirs / ours);
    println!(
        "| {name} | {own:.3}x | {total:.3}x | {perf:.2}x | {kib:.0} KiB | {larger:.0}x larger |"
    );
    Ok(())
}
