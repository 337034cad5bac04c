//! What recording the heap costs: by default, in exact mode, and under heaptrack.

use super::measure::{self, Cost};
use super::{Bench, project_file, succeed};
use anyhow::Result;
use std::process::Command;

fn words(text: &str) -> Vec<String> {
    text.split(' ').map(str::to_owned).collect()
}

pub fn workloads(bench: &Bench) -> Result<Vec<(&'static str, Vec<String>)>> {
    for source in ["churn.c", "index.cpp"] {
        bench.compile(source)?;
    }
    for input in ["records.py", "orders.sql", "heavy.cpp"] {
        std::fs::copy(
            project_file("xtask/workloads").join(input),
            bench.path(input),
        )?;
    }
    // heaptrack follows no children, so the compiler proper is run directly.
    succeed(&mut bench.command(&words("c++ -std=c++17 -E heavy.cpp -o heavy.ii")))?;
    let answer = |question| {
        Ok::<_, anyhow::Error>(
            String::from_utf8(bench.command(question).output()?.stdout)?
                .trim()
                .to_owned(),
        )
    };
    let compiler = answer(&["c++", "-print-prog-name=cc1plus"][..])?;
    let python = answer(&["python3", "-c", "import sys; print(sys.executable)"])?;
    Ok(vec![
        ("churn", words("./churn 1")),
        ("churn-2-threads", words("./churn 2")),
        ("index", words("./index")),
        ("python", vec![python, "records.py".to_owned()]),
        (
            "sqlite",
            vec![
                "sqlite3".to_owned(),
                ":memory:".to_owned(),
                ".read orders.sql".to_owned(),
            ],
        ),
        (
            "cc1plus",
            [
                vec![compiler],
                words("-quiet -fpreprocessed -std=c++17 -O1 heavy.ii -o /dev/null"),
            ]
            .concat(),
        ),
    ])
}

pub fn run(bench: &Bench) -> Result<()> {
    let record = |flags: &str| {
        [
            vec![bench.ptally.display().to_string()],
            words(&format!("record -q --force {flags} --")),
        ]
        .concat()
    };
    // `env` does nothing, and so shows the noise.
    let wrappers = [
        vec![],
        words("env"),
        record("-o default.ptally"),
        record("-o exact.ptally --exact -e heap"),
        words("heaptrack -o peer"),
    ];
    let wrapped = |wrapper: usize, workload: &[String]| -> Command {
        let mut command = bench.command(&[&wrappers[wrapper], workload].concat());
        command
            .env("PYTHONMALLOC", "malloc")
            .env("PYTHONHASHSEED", "0");
        command
    };
    println!("Ratios to the bare run, as wall / CPU of all processes.\n");
    println!(
        "| Workload | Bare | Control | Default | Exact | heaptrack | Exact's share of what heaptrack adds |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    let mut sizes = Vec::new();
    for (name, workload) in workloads(bench)?
        .into_iter()
        .filter(|(name, _)| bench.wants(name))
    {
        let costs = measure::best_of(bench.runs, wrappers.len(), |wrapper| {
            wrapped(wrapper, &workload)
        })?;
        let bare = costs[0];
        let mut ratios: Vec<_> = costs
            .iter()
            .map(|cost| (cost.wall / bare.wall, cost.cpu / bare.cpu))
            .collect();
        // The control and the default differ from the bare run by less than the noise.
        for small in [1, 2] {
            ratios[small].1 = measure::cpu_ratio(
                bench.runs,
                &wrapped(small, &workload),
                &wrapped(0, &workload),
            )?;
        }
        let cells: String = ratios[1..]
            .iter()
            .map(|(wall, cpu)| format!(" {wall:.2} / {cpu:.2} |"))
            .collect();
        let share = |ours: f64, peers: f64| (ours - 1.0) / (peers - 1.0) * 100.0;
        let (exact, peer) = (ratios[3], ratios[4]);
        println!(
            "| {name} | {:.2} s |{cells} {:.0}% / {:.0}% |",
            bare.wall,
            share(exact.0, peer.0),
            share(exact.1, peer.1)
        );
        sizes.push(results(bench, name)?);
    }
    println!(
        "\n| Workload | File: default | exact | heaptrack | Report: exact | heaptrack_print |\n|---|--:|--:|--:|--:|--:|"
    );
    sizes.iter().for_each(|row| println!("{row}"));
    let idle = measure::best_of(bench.runs, 1, |_| wrapped(2, &words("true")))?[0];
    println!(
        "\nRecording `true` takes {:.0} ms and {:.0} MiB.",
        idle.wall * 1e3,
        idle.peak_mib
    );
    Ok(())
}

/// The row about the last recordings: their sizes, and the time and memory to report on them.
fn results(bench: &Bench, name: &str) -> Result<String> {
    let peer = if bench.path("peer.zst").exists() {
        "peer.zst"
    } else {
        "peer.gz"
    };
    let ptally = bench.ptally.display().to_string();
    let readers = [
        vec![ptally.as_str(), "report", "exact.ptally"],
        vec!["heaptrack_print", peer],
    ];
    let costs = measure::best_of(bench.runs.min(3), readers.len(), |reader| {
        bench.command(&readers[reader])
    })?;
    let size = |file| {
        Ok::<_, anyhow::Error>(format!(
            "{:.2} MB",
            bench.path(file).metadata()?.len() as f64 / 1e6
        ))
    };
    let cost = |cost: Cost| format!("{:.0} ms, {:.0} MiB", cost.wall * 1e3, cost.peak_mib);
    Ok(format!(
        "| {name} | {} | {} | {} | {} | {} |",
        size("default.ptally")?,
        size("exact.ptally")?,
        size(peer)?,
        cost(costs[0]),
        cost(costs[1])
    ))
}
