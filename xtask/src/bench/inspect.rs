//! What looking from outside costs: `map` beside `pmap -X`, and `explain` beside filling the heap.

use super::{Bench, measure};
use anyhow::{Result, ensure};
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

const MAPPED: [(&str, &[&str]); 4] = [
    ("map-small", &["./small_blocks", "1"]),
    ("map-1g", &["./small_blocks", "1024"]),
    ("map-4t-reserved", &["./many_mappings", "0"]),
    ("map-60000", &["./many_mappings", "60000"]),
];

const EXPLAINED: [(&str, &[&str]); 4] = [
    ("explain-100m", &["./small_blocks", "100"]),
    ("explain-1g", &["./small_blocks", "1024"]),
    ("explain-1g-fastbins", &["./small_blocks", "1024", "freed"]),
    (
        "explain-1g-shuffled",
        &["./small_blocks", "1024", "shuffled"],
    ),
];

/// A workload that has printed its line. It is killed on drop.
struct Waiting {
    child: Child,
    line: String,
}

impl Waiting {
    fn start(bench: &Bench, words: &[&str]) -> Result<Self> {
        let child = bench.command(words).stdout(Stdio::piped()).spawn()?;
        let mut waiting = Self {
            child,
            line: String::new(),
        };
        if let Some(stdout) = waiting.child.stdout.take() {
            BufReader::new(stdout).read_line(&mut waiting.line)?;
        }
        ensure!(!waiting.line.is_empty(), "{words:?} ended early");
        Ok(waiting)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    for source in ["small_blocks.c", "many_mappings.c"] {
        bench.compile(source)?;
    }
    let ptally = bench.ptally.to_string_lossy();

    println!("| Target | `pmap -X` | `ptally map` | Ratio |\n|---|--:|--:|--:|");
    for (name, words) in MAPPED.iter().filter(|(name, _)| bench.wants(name)) {
        let target = Waiting::start(bench, words)?;
        let pid = target.child.id().to_string();
        let commands = [["pmap", "-X", &pid], [&ptally, "map", &pid]];
        // A run of milliseconds needs many tries to miss all noise.
        let runs = bench.runs * if *name == "map-60000" { 1 } else { 10 };
        let costs = measure::best_of(runs, 2, |index| bench.command(&commands[index]))?;
        let [theirs, ours] = [0, 1].map(|index| costs[index].wall * 1e3);
        println!(
            "| {name} | {theirs:.1} ms | {ours:.1} ms | {:.2} |",
            ours / theirs
        );
    }

    println!("\n| Heap | Filling it | `ptally explain` | Ratio | Our RSS |\n|---|--:|--:|--:|--:|");
    for (name, words) in EXPLAINED.iter().filter(|(name, _)| bench.wants(name)) {
        let target = Waiting::start(bench, words)?;
        let fill: f64 = target.line.trim().parse()?;
        let pid = target.child.id().to_string();
        let cost = measure::best_of(bench.runs, 1, |_| {
            bench.command(&[&*ptally, "explain", &pid])
        })?[0];
        let (wall, ratio, mib) = (cost.wall, cost.wall / fill, cost.peak_mib);
        println!("| {name} | {fill:.3} s | {wall:.3} s | {ratio:.2} | {mib:.0} MiB |");
    }
    Ok(())
}
