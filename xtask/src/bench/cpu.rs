//! What sampling CPU time at 999 Hz costs, beside perf.

use super::steady::TIMES;
use super::{Bench, measure, workloads};
use anyhow::Result;

const RECORD: &str = "-q -e cpu --hz 999";
const PERF_RECORD: &str = "perf record -q -F 999 --call-graph dwarf -o perf.data --";

pub fn run(bench: &Bench) -> Result<()> {
    println!("CPU time against the bare run. \"Program\" leaves out ptally's own threads.\n");
    println!(
        "| Workload | Program | In all | perf record + script | File | perf's file | On {TIMES} times the work |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (name, workload) in workloads::all(bench)? {
        if bench.wants(name) && !name.starts_with("churn") {
            measure_one(bench, name, &workload)?;
        }
    }
    Ok(())
}

fn our_bytes(bench: &Bench, workload: &[String]) -> Result<f64> {
    measure::run(bench.record(RECORD, "cpu.ptally").args(workload))?;
    bench.file_bytes("cpu.ptally")
}

fn perf_record(bench: &Bench, workload: &[String]) -> Result<measure::Cost> {
    measure::run(bench.command(&workloads::words(PERF_RECORD)).args(workload))
}

fn measure_one(bench: &Bench, name: &str, workload: &[String]) -> Result<()> {
    let (own, total) = measure::slowdown(bench, bench.record(RECORD, "cpu.ptally"), workload)?;
    let alone = measure::run(bench.command(&["env"]).args(workload))?;
    let (ours, recorded) = (our_bytes(bench, workload)?, perf_record(bench, workload)?);
    let scripted = measure::run(&mut bench.command(&["perf", "script", "-i", "perf.data"]))?;
    let perf = (recorded.cpu + scripted.cpu) / alone.cpu;
    let theirs = bench.file_bytes("perf.data")?;
    let (kib, larger) = (ours / 1024.0, theirs / ours);
    let mut longer = String::new();
    if let Some(workload) = workloads::repeated(name, workload.to_vec(), TIMES) {
        perf_record(bench, &workload)?;
        let larger = bench.file_bytes("perf.data")? / our_bytes(bench, &workload)?;
        longer = format!("{larger:.0}x larger");
    }
    println!(
        "| {name} | {own:.3}x | {total:.3}x | {perf:.2}x | {kib:.0} KiB | {larger:.0}x larger | {longer} |"
    );
    Ok(())
}
