//! What recording waits costs: for threads that are idle, and for threads that only switch.

use super::workloads::words;
use super::{Bench, measure};
use anyhow::{Context, Result};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

const RECORD: &str = "-q -e wall";
const PERF_RECORD: &str = "perf record -q -e dummy:u --switch-events -o perf.data --";
/// What the longer run costs more is the steady cost, and the rest is that to begin and end.
const SECONDS: [u32; 2] = [2, 12];

pub fn run(bench: &Bench) -> Result<()> {
    bench.compile("pool.c")?;
    println!("CPU time with 1,000 idle threads, from runs of {SECONDS:?} seconds.\n");
    println!("| Recording | Share of a core | Once, to begin and end |\n|---|--:|--:|");
    let pool = |seconds| words(&format!("./pool 1000 {seconds}"));
    if bench.wants("launch") {
        let bare = measure::best_of(bench.runs, 1, |_| bench.command(&pool(0)))?[0].cpu;
        idle_row(bench, "launch", bare, |seconds| {
            let mut command = bench.record(RECORD, "wall.ptally");
            command.args(pool(seconds));
            command
        })?;
    }
    if bench.wants("attach") {
        let mut program = bench.command(&pool(600)).stdout(Stdio::piped()).spawn()?;
        let ready = program.stdout.take().context("it has no output")?;
        let _ = BufReader::new(ready).read_line(&mut String::new());
        let measured = idle_row(bench, "attach", 0.0, |seconds| {
            let flags = format!("{RECORD} --duration {seconds} -p {}", program.id());
            bench.record(&flags, "wall.ptally")
        });
        program.kill()?;
        program.wait()?;
        measured?;
    }
    if bench.wants("switches") {
        let work = words("./pool 0 0 200000");
        let bare = bench.command(&work);
        let ratio =
            |mut wrapper: Command| measure::cpu_ratio(bench.runs, wrapper.args(&work), &bare);
        let ours = ratio(bench.record(RECORD, "wall.ptally"))?;
        let perf = ratio(bench.command(&words(PERF_RECORD)))?;
        let control = ratio(bench.command(&["env"]))?;
        println!(
            "\nAll CPU time of two threads that do nothing but wake each other, against the bare run.\n"
        );
        println!("| ptally | perf's switch records, without stacks | Control |\n|--:|--:|--:|");
        println!("| {ours:.2}x | {perf:.2}x | {control:.2}x |");
    }
    Ok(())
}

/// `bare` is the part of each run's CPU time that is the program's own.
fn idle_row(bench: &Bench, name: &str, bare: f64, command: impl Fn(u32) -> Command) -> Result<()> {
    let costs = measure::best_of(bench.runs, 2, |index| command(SECONDS[index]))?;
    let [short, long] = SECONDS.map(f64::from);
    let rate = (costs[1].cpu - costs[0].cpu) / (long - short);
    let once = costs[0].cpu - bare - rate * short;
    println!(
        "| {name} | {:.2}% | {:.0} ms |",
        rate * 100.0,
        once * 1000.0
    );
    Ok(())
}
