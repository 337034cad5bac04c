//! The report page of 100,000 distinct stacks: its size, and its time to open beside speedscope's.

use super::{Bench, measure, project_file, succeed};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

/// Each row's name, its calls per stack, and how often every stack allocates.
const SHAPES: [(&str, &str, &str); 3] = [
    ("shallow", "12", "1"),
    ("deep", "24", "1"),
    ("churning", "12", "20"),
];

pub fn run(bench: &Bench) -> Result<()> {
    let ptally = bench
        .ptally
        .to_str()
        .context("the binary's path is not UTF-8")?;
    let words = |text: &str| {
        let mut command = bench.command(&[ptally]);
        command.args(text.split(' '));
        command
    };
    bench.compile("many_stacks.c")?;
    succeed(&mut bench.command(&[project_file("scripts/tools/page")]))?;
    println!("| Stacks | Distinct | Page | Written in | Opens in | speedscope | Ratio |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (name, depth, rounds) in SHAPES.into_iter().filter(|(name, ..)| bench.wants(name)) {
        succeed(&mut words(&format!(
            "record -q -e heap --exact -o {name}.ptally -- ./many_stacks {depth} {rounds}"
        )))?;
        succeed(&mut words(&format!(
            "export {name}.ptally --format folded --metric peak -o {name}.txt"
        )))?;
        let written = measure::run(&mut words(&format!(
            "report {name}.ptally --html {name}.html"
        )))?;
        let (page, folded) = (format!("{name}.html"), format!("{name}.txt"));
        let (ours, peer) = time_in_browser(bench, &page, &folded)?;
        println!(
            "| {name} | {} | {:.1} MB | {:.1} s | {ours:.0} ms | {peer:.0} ms | {:.2} |",
            fs::read_to_string(bench.path(&folded))?.lines().count(),
            fs::metadata(bench.path(&page))?.len() as f64 / 1e6,
            written.wall,
            ours / peer,
        );
    }
    Ok(())
}

/// The milliseconds that the page and speedscope need.
fn time_in_browser(bench: &Bench, page: &str, folded: &str) -> Result<(f64, f64)> {
    let home =
        || PathBuf::from(std::env::var_os("HOME").unwrap_or_default()).join(".cache/ptally-tools");
    let tools = std::env::var_os("PTALLY_TOOLS").map_or_else(home, PathBuf::from);
    let ran = bench
        .command(&["node"])
        .arg(project_file("xtask/src/bench/page.cjs"))
        .args([page, folded, &bench.runs.to_string()])
        .env("NODE_PATH", tools.join("page/node_modules"))
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run node")?;
    ensure!(ran.status.success(), "page.cjs: {}", ran.status);
    let text = String::from_utf8(ran.stdout)?;
    let (ours, peer) = text
        .trim()
        .split_once(' ')
        .context("page.cjs gave no times")?;
    Ok((ours.parse()?, peer.parse()?))
}
