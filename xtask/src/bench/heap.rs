//! What recording the heap costs: sampled beside jemalloc's profiler, and exact beside heaptrack.

use super::Bench;
use super::measure::{self, Cost};
use super::workloads::{self, words};
use anyhow::{Context, Result};
use std::process::Command;

pub const DEFAULT: &str = "-q";
pub const EXACT: &str = "-q --exact -e heap";
const JEMALLOC: &str = "env LD_PRELOAD=libjemalloc.so.2";
/// A sample every 32 KiB, as ours.
const JEMALLOC_PROFILER: &str = "MALLOC_CONF=prof:true,prof_final:true,lg_prof_sample:15";

/// A way to run a workload.
struct Tool {
    name: &'static str,
    wrapper: Vec<String>,
    /// What it is compared with.
    baseline: Vec<String>,
    /// How the name of the file that it writes starts, and the command that reports on that file.
    result: Option<(&'static str, Vec<String>)>,
}

fn tools(bench: &Bench, program: &str) -> [Tool; 6] {
    let ptally = || vec![bench.ptally.display().to_string()];
    let ours = |name, flags: &str, baseline: &str| Tool {
        name,
        wrapper: [
            ptally(),
            words(&format!(
                "record {flags} -o run.ptally --force -- {baseline}"
            )),
        ]
        .concat(),
        baseline: words(baseline),
        result: Some(("run.ptally", [ptally(), words("report")].concat())),
    };
    let peer = |name, wrapper: &str, baseline, result| Tool {
        name,
        wrapper: words(wrapper),
        baseline: words(baseline),
        result,
    };
    let jeprof = [words("jeprof --text"), vec![program.to_owned()]].concat();
    [
        peer("control", "env", "", None),
        ours("default", DEFAULT, ""),
        ours("heap only, on jemalloc", "-q -e heap", JEMALLOC),
        peer(
            "jemalloc's profiler",
            &format!("{JEMALLOC} {JEMALLOC_PROFILER}"),
            JEMALLOC,
            Some(("jeprof.", jeprof)),
        ),
        ours("exact", EXACT, ""),
        peer(
            "heaptrack",
            "heaptrack -o peer",
            "",
            Some(("peer.", words("heaptrack_print"))),
        ),
    ]
}

pub fn run(bench: &Bench) -> Result<()> {
    println!(
        "Times are against the run without the tool. The control does nothing, and so shows the noise.\n"
    );
    println!("| Workload | Tool | Wall | CPU | Added memory | File | Report |");
    println!("|---|---|--:|--:|--:|--:|--:|");
    let mut shares = Vec::new();
    for (name, workload) in workloads::all(bench)? {
        if bench.wants(name) {
            shares.push(measure_one(bench, name, &workload)?);
        }
    }
    println!(
        "\n| Workload | Bare | Exact adds, of what heaptrack adds: wall | CPU | Report, sooner than heaptrack's |"
    );
    println!("|---|--:|--:|--:|--:|");
    shares.iter().for_each(|row| println!("{row}"));
    let idle = measure::best_of(bench.runs, 1, |_| {
        let mut command = bench.record(DEFAULT, "run.ptally");
        command.arg("true");
        command
    })?[0];
    println!(
        "\nRecording `true` takes {:.0} ms and {:.0} MiB.",
        idle.wall * 1e3,
        idle.peak_mib
    );
    Ok(())
}

/// Prints a row for each tool, and returns the row that compares exact mode with heaptrack.
fn measure_one(bench: &Bench, name: &str, workload: &[String]) -> Result<String> {
    let tools = tools(bench, &path_of(bench, &workload[0])?);
    let wrapped = |wrapper: &[String]| -> Command {
        let mut command = bench.command(&[wrapper, workload].concat());
        command
            .env("PYTHONMALLOC", "malloc")
            .env("PYTHONHASHSEED", "0");
        command
    };
    let baselines = [vec![], words(JEMALLOC)];
    let wrappers: Vec<_> = baselines
        .iter()
        .chain(tools.iter().map(|tool| &tool.wrapper))
        .collect();
    let costs = measure::best_of(bench.runs, wrappers.len(), |index| wrapped(wrappers[index]))?;
    let (bare, costs) = costs.split_at(baselines.len());
    let mut figures = Vec::new();
    for (tool, cost) in tools.iter().zip(costs) {
        let bare = bare[usize::from(!tool.baseline.is_empty())];
        let (mut with, mut without) = (wrapped(&tool.wrapper), wrapped(&tool.baseline));
        let wall = cost.wall / bare.wall;
        // Sampling costs less than the noise between two runs. Recording every block does not,
        // and sharing a core would hide what its threads do to each other's caches.
        let cpu = match tool.name {
            "exact" | "heaptrack" => cost.cpu / bare.cpu,
            _ => measure::cpu_ratio(bench.runs, &with, &without)?,
        };
        let memory = measure::tree_memory(&mut with)? - measure::tree_memory(&mut without)?;
        let result = tool
            .result
            .as_ref()
            .map(|(file, reader)| report(bench, file, reader));
        let result = result.transpose()?;
        let cells = result.map_or_else(
            || "|".to_owned(),
            |(bytes, cost)| format!("{:.2} MB | {:.0} ms", bytes / 1e6, cost.wall * 1e3),
        );
        println!(
            "| {name} | {} | {wall:.2}x | {cpu:.2}x | {memory:.0} MiB | {cells} |",
            tool.name
        );
        figures.push([wall - 1.0, cpu - 1.0, result.unwrap_or_default().1.wall]);
    }
    let [wall, cpu, report] = [0, 1, 2].map(|figure| figures[4][figure] / figures[5][figure]);
    Ok(format!(
        "| {name} | {:.2} s | {:.0}% | {:.0}% | {:.0}x |",
        bare[0].wall,
        wall * 100.0,
        cpu * 100.0,
        1.0 / report
    ))
}

fn path_of(bench: &Bench, program: &str) -> Result<String> {
    let found = bench
        .command(&["sh", "-c", "command -v \"$0\"", program])
        .output()?;
    Ok(String::from_utf8(found.stdout)?.trim().to_owned())
}

/// The size of the newest file whose name starts with `prefix`, and the cost of `reader` on it.
fn report(bench: &Bench, prefix: &str, reader: &[String]) -> Result<(f64, Cost)> {
    let files = bench.path("").read_dir()?.flatten();
    let newest = files
        .filter(|file| file.file_name().to_string_lossy().starts_with(prefix))
        .max_by_key(|file| file.metadata().and_then(|status| status.modified()).ok())
        .with_context(|| format!("nothing wrote a file named {prefix}*"))?;
    let cost = measure::best_of(bench.runs.min(3), 1, |_| {
        let mut command = bench.command(reader);
        command.arg(newest.path());
        command
    })?[0];
    Ok((newest.metadata()?.len() as f64, cost))
}
