//! What sampling CPU time costs: at 999 Hz beside perf, and as part of the default recording.

use super::heap::DEFAULT;
use super::{Bench, measure, workloads};
use anyhow::Result;
use std::process::Command;

/// Runs its arguments, and appends their own CPU time to the file `$0`.
const TIMED: &str = r#"TIMEFORMAT='%3U %3S'; { time "$@" >/dev/null 2>&1; } 2>>"$0""#;
const RECORD: &str = "-q -e cpu --hz 999";
const PERF_RECORD: &str = "perf record -q -F 999 --call-graph dwarf -o perf.data --";

pub fn run(bench: &Bench) -> Result<()> {
    println!("CPU time against the bare run. \"Program\" leaves out ptally's own threads.\n");
    println!(
        "| Workload | Default: program | 999 Hz: program | in all | perf record + script | File | perf's file |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (name, workload) in workloads::all(bench)? {
        if bench.wants(name) {
            measure_one(bench, name, &workload)?;
        }
    }
    Ok(())
}

/// The ratios of the program's own CPU time, and of all CPU time, when recorded with `flags`.
fn slowdown(bench: &Bench, flags: &str, workload: &[String]) -> Result<(f64, f64)> {
    let timed = |mut command: Command, log: &str| {
        let _ = std::fs::remove_file(bench.path(log));
        command.args(["bash", "-c", TIMED, log]).args(workload);
        command
            .env("PYTHONMALLOC", "malloc")
            .env("PYTHONHASHSEED", "0");
        command
    };
    let recorded = timed(bench.record(flags, "cpu.ptally"), "recorded.log");
    let bare = timed(bench.command(&["env"]), "bare.log");
    let total = measure::cpu_ratio(bench.runs, &recorded, &bare)?;
    let seconds = |log: &str| -> Result<Vec<f64>> {
        let text = std::fs::read_to_string(bench.path(log))?.replace(',', ".");
        let run = |line: &str| line.split(' ').map(|part| Ok(part.parse::<f64>()?)).sum();
        text.lines().map(run).collect()
    };
    let runs = seconds("recorded.log")?
        .into_iter()
        .zip(seconds("bare.log")?);
    Ok((
        measure::median(runs.map(|(recorded, bare)| recorded / bare)),
        total,
    ))
}

fn measure_one(bench: &Bench, name: &str, workload: &[String]) -> Result<()> {
    let (default, _) = slowdown(bench, DEFAULT, workload)?;
    let (own, total) = slowdown(bench, RECORD, workload)?;
    let alone = measure::run(bench.command(&["env"]).args(workload))?;
    measure::run(bench.record(RECORD, "cpu.ptally").args(workload))?;
    let recorded = measure::run(bench.command(&workloads::words(PERF_RECORD)).args(workload))?;
    let scripted = measure::run(&mut bench.command(&["perf", "script", "-i", "perf.data"]))?;
    let perf = (recorded.cpu + scripted.cpu) / alone.cpu;
    let (ours, theirs) = (
        bench.file_bytes("cpu.ptally")?,
        bench.file_bytes("perf.data")?,
    );
    let (kib, larger) = (ours / 1024.0, theirs / ours);
    println!(
        "| {name} | {default:.3}x | {own:.3}x | {total:.3}x | {perf:.2}x | {kib:.0} KiB | {larger:.0}x larger |"
    );
    Ok(())
}
