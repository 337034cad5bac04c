//! Every export is read by the program that it is for, which must show what `ptally sql` shows.
#![cfg(target_os = "linux")]

mod consumers;
mod push;
mod pyroscope;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/tls.rs"]
mod tls;

use std::collections::BTreeMap;
use std::process::Command;
use support::{Scratch, stdout_of};

const MIB: i64 = 1 << 20;

/// Figures by the innermost function of their stacks, without zeros.
type ByLeaf = BTreeMap<String, i64>;

fn by_leaf<'a>(figures: impl IntoIterator<Item = (&'a str, i64)>) -> ByLeaf {
    let mut sums = ByLeaf::new();
    for (leaf, figure) in figures.into_iter().filter(|&(_, figure)| figure != 0) {
        *sums.entry(leaf.to_owned()).or_default() += figure;
    }
    sums
}

fn ptally(scratch: &Scratch, line: &str) -> Command {
    scratch.ptally(&line.split(' ').collect::<Vec<_>>())
}

/// The rows of a query on `run.ptally`, without the heading.
fn sql(scratch: &Scratch, query: &str) -> Vec<String> {
    let csv = stdout_of(&mut scratch.ptally(&["sql", "--csv", "run.ptally", query]));
    csv.lines().skip(1).map(str::to_owned).collect()
}

/// What `ptally sql` gives for `cpu`, or for a column of `heap_by_stack`.
fn recorded(scratch: &Scratch, metric: &str) -> ByLeaf {
    let query = match metric {
        "cpu" => "select stack, value from metric_by_stack where metric = 'cpu'".to_owned(),
        _ => format!("select stack, {metric} from heap_by_stack"),
    };
    queried(scratch, &query)
}

/// The result of a query for stacks and their figures.
fn queried(scratch: &Scratch, query: &str) -> ByLeaf {
    let rows = sql(scratch, query);
    let figures = by_leaf(rows.iter().map(|row| {
        let (stack, figure) = row.rsplit_once(',').unwrap();
        (
            stack.rsplit(';').next().unwrap().trim_matches('"'),
            figure.parse().unwrap(),
        )
    }));
    assert!(!figures.is_empty(), "nothing was recorded: {query}");
    figures
}

/// What `go tool pprof` shows of one sample type, over all of `files`.
fn pprof(scratch: &Scratch, sample_type: &str, files: &[&str]) -> ByLeaf {
    let unit = if sample_type.ends_with("_space") {
        "-unit=B"
    } else {
        "-unit=minimum"
    };
    let flags = [
        "tool",
        "pprof",
        "-top",
        "-nodefraction=0",
        "-symbolize=none",
        unit,
        "-sample_index",
        sample_type,
    ];
    let top = stdout_of(scratch.command("go", &flags).args(files));
    let rows = top
        .lines()
        .skip_while(|line| !line.contains("flat%"))
        .skip(1);
    by_leaf(rows.map(|row| {
        let (flat, name) = (
            row.split_whitespace().next().unwrap(),
            row.splitn(4, '%').nth(3).unwrap(),
        );
        let name = name
            .trim()
            .trim_end_matches(" (inline)")
            .trim_end_matches(" (partial-inline)");
        (name, flat.trim_end_matches('B').parse().unwrap())
    }))
}
