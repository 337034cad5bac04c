//! `holders` on a million blocks and on ten million, which fill 1 GiB, beside LeakSanitizer's scan.

use super::{Bench, measure, project_file, succeed};
use anyhow::{Context, Result};
use std::io::{BufRead, BufReader};
use std::process::Stdio;

const SHAPES: [&str; 3] = ["list", "tree", "table"];
const BLOCKS: [u32; 2] = [1_000_000, 10_000_000];

pub fn run(bench: &Bench) -> Result<()> {
    bench.compile("held.c")?;
    let mut sanitized = bench.command(&["cc", "-O2", "-fsanitize=leak", "-o", "sanitized"]);
    succeed(sanitized.arg(project_file("xtask/workloads/held.c")))?;
    println!("| Shape | Blocks | `holders`, s | LeakSanitizer, s | Ratio | Our bytes a block |");
    println!("|---|--:|--:|--:|--:|--:|");
    for shape in SHAPES.into_iter().filter(|shape| bench.wants(shape)) {
        for blocks in BLOCKS {
            let count = blocks.to_string();
            let mut peer = f64::MAX;
            for _ in 0..bench.runs.min(3) {
                let ran = bench.command(&["./sanitized", &count, shape]).output()?;
                peer = peer.min(String::from_utf8(ran.stdout)?.trim().parse()?);
            }
            let mut held = bench.command(&["./held", &count, shape]);
            let mut held = held.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            BufReader::new(held.stdout.take().context("no output")?)
                .read_line(&mut String::new())?;
            let ours = measure::best_of(bench.runs, 1, |_| {
                let mut holders = bench.command(&[&bench.ptally]);
                holders.args(["holders", &held.id().to_string()]);
                holders
            });
            // This closes its input.
            held.wait()?;
            let ours = ours?[0];
            let (ratio, bytes) = (
                ours.wall / peer,
                ours.peak_mib * 1048576.0 / f64::from(blocks),
            );
            println!(
                "| {shape} | {blocks} | {:.2} | {peer:.2} | {ratio:.2} | {bytes:.0} |",
                ours.wall
            );
        }
    }
    Ok(())
}
