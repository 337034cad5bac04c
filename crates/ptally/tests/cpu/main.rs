//! `record -e cpu` and `-e syscalls`, and `doctor`, against programs whose figures are known.
#![cfg(target_os = "linux")]

mod engines;
mod filtered;
mod java;
#[cfg(target_arch = "x86_64")]
mod no_tables;
mod programs;
mod restricted;
#[path = "../support/mod.rs"]
mod support;
mod syscalls;
mod tracepoints;
mod workers;

use support::{Scratch, stdout_of};

/// Records to `r.ptally`. `args` end in the command.
fn record(scratch: &Scratch, args: &[&str]) {
    stdout_of(
        scratch
            .ptally(&["record", "-q", "--force", "-o", "r.ptally"])
            .args(args),
    );
}

/// The rows that `query` gives on `r.ptally`, without their heading.
fn sql(scratch: &Scratch, query: &str) -> Vec<String> {
    let text = stdout_of(&mut scratch.ptally(&["sql", "r.ptally", query, "--csv"]));
    text.lines().skip(1).map(str::to_owned).collect()
}

fn metadata(scratch: &Scratch, name: &str) -> String {
    sql(
        scratch,
        &format!("SELECT coalesce(int_value, str_value) FROM metadata WHERE name = '{name}'"),
    )
    .concat()
}

/// One figure of `r.ptally`, by stack.
struct Folded(String);

impl Folded {
    fn of(scratch: &Scratch, metric: &str) -> Self {
        Self(stdout_of(&mut scratch.ptally(&[
            "export", "r.ptally", "--format", "folded", "--metric", metric,
        ])))
    }

    /// The sum over the stacks that contain `part`.
    fn sum(&self, part: &str) -> u64 {
        self.sum_of_all(&[part])
    }

    fn sum_of_all(&self, parts: &[&str]) -> u64 {
        let rows = self.0.lines().filter_map(|line| line.rsplit_once(' '));
        rows.filter(|(stack, _)| parts.iter().all(|part| stack.contains(part)))
            .map(|(_, value)| value.parse::<u64>().unwrap())
            .sum()
    }

    #[track_caller]
    fn assert_percent(&self, part: &str, range: std::ops::RangeInclusive<f64>) {
        let percent = self.sum(part) as f64 * 100.0 / self.sum("") as f64;
        let shown: String = self.0.chars().take(6000).collect();
        assert!(
            range.contains(&percent),
            "`{part}` has {percent:.1}% of:\n{shown}"
        );
    }
}

fn with_burners() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("cpu_burners.c", "burn", &[]);
    scratch
}
