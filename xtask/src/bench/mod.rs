//! Benchmarks. Each prints a Markdown table of ratios that were measured in this one run.

mod attach;
mod cost;
mod cpu;
mod day;
mod dwarf;
mod heap;
mod holders;
mod inspect;
mod java;
mod measure;
mod page;
mod python;
mod redis;
mod scale;
mod scope;
mod steady;
mod tools;
mod trace;
mod wall;
mod workloads;

use anyhow::{Context, Result, bail, ensure};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

type Benchmark = fn(&Bench) -> Result<()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("heap", heap::run), // Recording the heap, beside heaptrack and jemalloc's profiler.
    ("cost", cost::run), // The default recording of short runs and short processes.
    ("steady", steady::run), // The default recording of longer runs.
    ("python", python::run), // A Python job with its lines, beside memray, tracemalloc and py-spy.
    ("redis", redis::run), // A server's latency under the default recording.
    ("java", java::run), // Recording a JVM.
    ("attach", attach::run), // A malloc and a free, launched and attached.
    ("scale", scale::run), // The cost at ten times the job.
    ("day", day::run),   // A simulated day's recording.
    ("inspect", inspect::run), // `map` and `explain`, beside pmap.
    ("holders", holders::run), // Following pointers, beside LeakSanitizer.
    ("cpu", cpu::run),   // Sampling CPU time, beside perf.
    ("wall", wall::run), // Recording waits, beside perf.
    ("trace", trace::run), // Tracing system calls, beside strace.
    ("tools", tools::run), // addr2line and objdump, beside GNU's and LLVM's.
    ("dwarf", dwarf::run), // Our DWARF reader, beside the addr2line crate.
    ("page", page::run), // Opening the report page, beside speedscope.
    ("scope", scope::run), // Entering and leaving a scope.
];

/// What a benchmark works with.
pub struct Bench {
    /// The binary under test.
    pub ptally: PathBuf,
    /// How often to repeat each measurement.
    pub runs: usize,
    /// If not empty, the only rows to measure.
    only: Vec<String>,
    folder: tempfile::TempDir,
}

pub fn usage() -> String {
    let names: Vec<_> = BENCHMARKS.iter().map(|(name, _)| *name).collect();
    format!(
        "usage: cargo xtask bench [{}]... [--runs N] [--only ROW]... [--ptally BINARY]",
        names.join("|")
    )
}

pub fn run(arguments: &[String]) -> Result<()> {
    let (mut names, mut only, mut runs, mut ptally) = (Vec::new(), Vec::new(), 5, None);
    let mut arguments = arguments.iter();
    while let Some(argument) = arguments.next() {
        let mut value = || arguments.next().with_context(usage);
        match argument.as_str() {
            "--runs" => runs = value()?.parse::<usize>()?.max(1),
            "--only" => only.push(value()?.clone()),
            "--ptally" => ptally = Some(std::fs::canonicalize(value()?)?),
            name if BENCHMARKS.iter().any(|(known, _)| *known == name) => names.push(name),
            _ => bail!("{}", usage()),
        }
    }
    let built = ptally.map_or_else(build_release, Ok)?;
    let chosen = BENCHMARKS
        .iter()
        .filter(|(name, _)| names.is_empty() || names.contains(name));
    let chosen: Vec<_> = chosen.collect();
    let &[(name, benchmark)] = &chosen[..] else {
        return run_apart(chosen.iter().map(|one| one.0), runs, &only, &built);
    };
    let folder = tempfile::tempdir()?;
    // As it is installed. What a linker has just written lies in the page cache in smaller pieces
    // than any other file, which adds a fifth to the time that it takes to start.
    let ptally = folder.path().join("ptally");
    std::fs::copy(built, &ptally)?;
    let bench = Bench {
        ptally,
        runs,
        only,
        folder,
    };
    println!("\n## {name}\n");
    let started = Instant::now();
    benchmark(&bench)?;
    eprintln!("`{name}` took {} s", started.elapsed().as_secs());
    Ok(())
}

/// Runs each benchmark in a process of its own. A child's peak of RSS is never less than its
/// parent's, so one that grew would spoil the figures of the next.
fn run_apart<'a>(
    names: impl Iterator<Item = &'a str>,
    runs: usize,
    only: &[String],
    ptally: &Path,
) -> Result<()> {
    let mut failed = Vec::new();
    for name in names {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench", name, "--runs", &runs.to_string(), "--ptally"]);
        command
            .arg(ptally)
            .args(only.iter().flat_map(|row| ["--only", row]));
        if !command.status()?.success() {
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}

/// The path of a file of the project.
pub fn project_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name)
}

fn build_release() -> Result<PathBuf> {
    let target = project_file("target");
    succeed(
        Command::new(env!("CARGO"))
            .args(["build", "--release", "--package", "ptally", "--target-dir"])
            .arg(&target),
    )?;
    Ok(target.join("release/ptally"))
}

/// Runs `command`, which must succeed.
pub fn succeed(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {command:?}; scripts/setup installs the peers"))?;
    ensure!(status.success(), "{command:?}: {status}");
    Ok(())
}

impl Bench {
    /// Whether the row `name` is to be measured.
    pub fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|only| only == name)
    }

    /// A path in the scratch folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A command that runs in the scratch folder. The first word is the program.
    pub fn command<S: AsRef<OsStr>>(&self, words: &[S]) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(self.folder.path());
        // Cargo sets it for the tests.
        command.env_remove("PTALLY_MAX_WAIT");
        command
    }

    /// The size of a file in the scratch folder.
    pub fn file_bytes(&self, name: &str) -> Result<f64> {
        Ok(self.path(name).metadata()?.len() as f64)
    }

    /// `ptally record` with `flags`, into `file`. The command to record is still to be added.
    pub fn record(&self, flags: &str, file: &str) -> Command {
        let mut command = self.command(&[&self.ptally]);
        command.arg("record").args(flags.split_whitespace());
        command.args(["--force", "-o", file, "--"]);
        command
    }

    /// Builds `xtask/workloads/SOURCE` as programs are shipped: optimised, with no frame pointers.
    /// The result is in the scratch folder, named as the source without its extension.
    pub fn compile(&self, source: &str) -> Result<PathBuf> {
        let compiler = if source.ends_with(".cpp") {
            "c++"
        } else {
            "cc"
        };
        let program = self.path(source).with_extension("");
        let source = project_file("xtask/workloads").join(source);
        succeed(
            self.command(&[compiler, "-O2", "-g", "-Wall", "-Wextra", "-pthread", "-o"])
                .arg(&program)
                .arg(source),
        )?;
        Ok(program)
    }
}
