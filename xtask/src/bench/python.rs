//! What it costs to see a Python job's lines, small objects included, beside Python's own tools.

use super::workloads::words;
use super::{Bench, measure, project_file, succeed};
use anyhow::Result;
use std::process::Command;

const PYTHON: &str = "/usr/bin/python3";
/// The job runs for some seconds, so that start-up counts little.
const JOB: &str = "records.py 4";

/// Each row's name, the flags of `record` if it is ours, and what comes before the job.
const ROWS: [(&str, Option<&str>, &str); 9] = [
    ("control", None, PYTHON),
    ("ptally", Some("-q"), PYTHON),
    ("ptally --exact", Some("-q --exact"), PYTHON),
    ("ptally -e cpu --hz 100", Some("-q -e cpu --hz 100"), PYTHON),
    ("memray, without small objects", None, "memray"),
    (
        "memray, small objects",
        None,
        "memray --trace-python-allocators",
    ),
    (
        "memray, small objects and native frames",
        None,
        "memray --trace-python-allocators --native",
    ),
    (
        "tracemalloc, one frame",
        None,
        "/usr/bin/python3 -X tracemalloc",
    ),
    (
        "py-spy --native, 100 Hz",
        None,
        "peers/bin/py-spy record --native -o spy.svg -- /usr/bin/python3",
    ),
];

pub fn run(bench: &Bench) -> Result<()> {
    let peers = bench.path("peers");
    let install =
        "-m pip install --quiet --only-binary :all: memray==1.21.* py-spy==0.4.* --target";
    succeed(bench.command(&[PYTHON]).args(words(install)).arg(&peers))?;
    std::fs::copy(
        project_file("xtask/workloads/records.py"),
        bench.path("records.py"),
    )?;
    let with_job = |mut command: Command, before: &str| {
        let before = before.replace(
            "memray",
            "/usr/bin/python3 -m memray run -q --force -o out.bin",
        );
        command.args(words(&before)).args(words(JOB));
        command.env("PYTHONPATH", &peers).env("PYTHONHASHSEED", "0");
        command
    };
    println!("CPU time against the bare run. The peers work inside the program, or beside it.\n");
    println!("| Tool | The program | All processes |\n|---|--:|--:|");
    // `slowdown` would send small objects to malloc.
    let job = words(&format!("env PYTHONMALLOC=pymalloc {PYTHON} {JOB}"));
    let bare = with_job(bench.command(&["env"]), PYTHON);
    for (name, flags, before) in ROWS.into_iter().filter(|row| bench.wants(row.0)) {
        let wrapper = flags.map_or_else(
            || bench.command(&["env"]),
            |flags| bench.record(flags, "python.ptally"),
        );
        if before == PYTHON {
            let (own, all) = measure::slowdown(bench, wrapper, &job)?;
            println!("| {name} | {own:.3}x | {all:.3}x |");
        } else {
            let all = measure::cpu_ratio(bench.runs, &with_job(wrapper, before), &bare)?;
            println!("| {name} | | {all:.2}x |");
        }
    }
    Ok(())
}
