//! What a `malloc` and a `free` cost alone, launched, attached, and after detaching.

use super::Bench;
use anyhow::{Context, Result, ensure};
use ptally_store::{Filter, Metric, Recording};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

const RECORD: &str = "-q -e heap";
const FILE: &str = "pairs.ptally";
/// Attaching takes a small part of this.
const TIME_TO_ATTACH: Duration = Duration::from_secs(1);

/// The workload, which ends on drop.
struct Pairs(Child);

impl Pairs {
    fn start(mut wrapper: Command) -> Result<Self> {
        wrapper.arg("./pairs");
        let piped = wrapper.stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(Self(piped.spawn()?))
    }

    /// The nanoseconds of a pair at best, and the bytes that all `runs` allocated.
    fn measure(&mut self, runs: usize) -> Result<(f64, f64)> {
        let pipes = self.0.stdin.as_mut().zip(self.0.stdout.as_mut());
        let (input, output) = pipes.context("it has no pipes")?;
        input.write_all(&vec![b'.'; runs])?;
        let (mut lines, mut best, mut all) = (BufReader::new(output).lines(), f64::MAX, 0.0);
        for _ in 0..runs {
            let line = lines.next().context("it ended early")??;
            let (nanos, bytes) = line.split_once(' ').context("it gave no figures")?;
            (best, all) = (best.min(nanos.parse()?), all + bytes.parse::<f64>()?);
        }
        Ok((best, all))
    }
}

impl Drop for Pairs {
    fn drop(&mut self) {
        // This closes its input.
        let _ = self.0.wait();
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    bench.compile("pairs.c")?;
    let (launched, _) = Pairs::start(bench.record(RECORD, FILE))?.measure(bench.runs)?;
    let mut program = Pairs::start(bench.command(&["env"]))?;
    let (alone, _) = program.measure(bench.runs)?;

    let flags = format!("{RECORD} -p {}", program.0.id());
    let mut ptally = bench.record(&flags, FILE).spawn()?;
    std::thread::sleep(TIME_TO_ATTACH);
    // The agent starts at the next allocation.
    let measured = (program.measure(1)).and_then(|(_, first)| {
        let (best, bytes) = program.measure(bench.runs)?;
        Ok((best, bytes + first / 2.0))
    });
    // SAFETY: this only sends a signal, to a child that has not been waited for.
    unsafe { libc::kill(ptally.id() as libc::pid_t, libc::SIGINT) };
    ptally.wait()?;
    let (attached, least) = measured?;
    let seen = Recording::open(&bench.path(FILE))?.total(Metric::Allocated, &Filter::default())?;
    ensure!(seen.value as f64 > least, "ptally attached too late");
    let (detached, _) = program.measure(bench.runs)?;

    println!("Nanoseconds for a `malloc` and a `free` of 32 bytes, with `{RECORD}`.\n");
    println!("| Alone | Launched | Attached | After detaching |\n|--:|--:|--:|--:|");
    println!("| {alone:.1} | {launched:.1} | {attached:.1} | {detached:.1} |");
    Ok(())
}
