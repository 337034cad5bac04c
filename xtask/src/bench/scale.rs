//! How the cost of recording grows when one thing about the job grows tenfold.

use super::heap::{DEFAULT, EXACT};
use super::{Bench, measure};
use anyhow::Result;
use std::process::Command;

/// The arguments of `scaled`, and the ones to try tenfold.
const BASE: [u32; 6] = [1, 2000, 0, 0, 10, 248];
/// 1000 MiB of 40-byte blocks.
const SMALL_BLOCKS: [u32; 6] = [1, 2000, 0, 1000, 10, 40];
const MODES: [(&str, &str); 2] = [("default", DEFAULT), ("exact", EXACT)];
const DIMENSIONS: [(&str, usize, u32); 5] = [
    ("threads", 0, 2),
    ("stacks", 1, 2000),
    ("mappings", 2, 5000),
    ("heap", 3, 100),
    ("duration", 4, 50),
];

pub fn run(bench: &Bench) -> Result<()> {
    bench.compile("scaled.c")?;
    println!("What ptally adds to the job, and to ten times the job.\n");
    println!("| Tenfold | Mode | CPU, ms | Growth | Memory, MiB | File, KiB |");
    println!("|---|---|--:|--:|--:|--:|");
    for (name, argument, size) in DIMENSIONS {
        if !bench.wants(name) {
            continue;
        }
        for (mode, flags) in MODES {
            let [small, large] = [size, 10 * size].map(|size| {
                let mut arguments = BASE;
                arguments[argument] = size;
                added(bench, flags, arguments)
            });
            let (small, large) = (small?, large?);
            let [cpu, memory, file] =
                [0, 1, 2].map(|figure| format!("{:.0} to {:.0}", small[figure], large[figure]));
            let growth = large[0] / small[0];
            println!("| {name} from {size} | {mode} | {cpu} | {growth:.1}x | {memory} | {file} |");
        }
    }
    if bench.wants("small-blocks") {
        println!("\n| 1000 MiB of 40-byte blocks | Added memory |\n|---|--:|");
        for (mode, flags) in MODES {
            let (mut recorded, mut bare) = commands(bench, flags, SMALL_BLOCKS);
            let memory = measure::tree_memory(&mut recorded)? - measure::tree_memory(&mut bare)?;
            println!("| {mode} | {memory:.0} MiB |");
        }
    }
    Ok(())
}

/// The job under ptally, and by itself.
fn commands(bench: &Bench, flags: &str, arguments: [u32; 6]) -> (Command, Command) {
    let mut job = vec!["./scaled".to_owned()];
    job.extend(arguments.map(|argument| argument.to_string()));
    let mut recorded = bench.record(flags, "scaled.ptally");
    recorded.args(&job);
    (recorded, bench.command(&job))
}

/// Milliseconds of CPU time, MiB of memory and KiB of file.
fn added(bench: &Bench, flags: &str, arguments: [u32; 6]) -> Result<[f64; 3]> {
    let (mut recorded, mut bare) = commands(bench, flags, arguments);
    let pairs = measure::side_by_side(bench.runs.min(3), &recorded, &bare)?;
    let cpu = measure::median(pairs.iter().map(|(recorded, bare)| recorded - bare));
    let memory = measure::tree_memory(&mut recorded)? - measure::tree_memory(&mut bare)?;
    Ok([
        cpu * 1e3,
        memory,
        bench.file_bytes("scaled.ptally")? / 1024.0,
    ])
}
