//! Python's functions and lines in heap, CPU and system-call stacks.
#![cfg(target_os = "linux")]

mod cpu;
mod heap;
#[path = "../support/mod.rs"]
mod support;

use std::path::{Path, PathBuf};
use support::{Scratch, conda, stdout_of, target_source};

const SYSTEM: &str = "/usr/bin/python3";

fn release(version: &str) -> PathBuf {
    conda(&format!("pythons/{version}/bin/python3"))
}

/// A recording, and what its program printed.
struct Recorded {
    scratch: Scratch,
    printed: String,
}

impl Recorded {
    /// `flags` are those of `record`, and `script` is a target and its argument.
    fn of(flags: &str, python: &Path, script: &str) -> Self {
        let (scratch, mut words) = (Scratch::new(), script.split(' '));
        let mut record = scratch.ptally(&["record", "-q", "-o", "r.ptally"]);
        record.args(flags.split_whitespace()).arg("--").arg(python);
        let printed = stdout_of(record.arg(target_source(words.next().unwrap())).args(words));
        Self { scratch, printed }
    }

    /// The rows that `query` gives, without their heading.
    fn sql(&self, query: &str) -> Vec<String> {
        let text = stdout_of(&mut self.scratch.ptally(&["sql", "r.ptally", query, "--csv"]));
        text.lines().skip(1).map(str::to_owned).collect()
    }

    fn folded(&self, metric: &str) -> Folded {
        let export = [
            "export", "r.ptally", "--format", "folded", "--metric", metric,
        ];
        Folded(stdout_of(&mut self.scratch.ptally(&export)))
    }

    fn notes(&self) -> String {
        self.sql("SELECT text FROM note").join("\n")
    }
}

/// One metric of a recording, by stack.
struct Folded(String);

impl Folded {
    /// The stacks that have all parts of `pattern` between its stars, in their order.
    fn matching<'a>(&'a self, pattern: &'a str) -> impl Iterator<Item = (&'a str, u64)> {
        let rows = self.0.lines().filter_map(|line| line.rsplit_once(' '));
        let after = |rest: &'a str, part: &str| Some(rest.split_once(part)?.1);
        rows.filter(move |(stack, _)| pattern.split('*').try_fold(*stack, after).is_some())
            .map(|(stack, value)| (stack, value.parse().unwrap()))
    }

    fn sum(&self, pattern: &str) -> u64 {
        self.matching(pattern).map(|(_, value)| value).sum()
    }
}

/// Defines a test that runs every check on one of conda-forge's releases.
macro_rules! releases {
    ($($name:ident $version:literal)*) => {$(
        #[test]
        #[ignore = "scripts/test-conda runs it"]
        fn $name() {
            let python = release($version);
            heap::check_against_tracemalloc(&python);
            heap::check_places(&python);
            heap::check_pinned(&python);
            cpu::check_system_calls(&python);
            cpu::check_split(&python, "perf");
        }
    )*};
}

releases! {
    python_3_9 "3.9"
    python_3_10 "3.10"
    python_3_12 "3.12"
    python_3_13 "3.13"
    python_3_14 "3.14"
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn an_unknown_python_gets_native_stacks_and_a_note() {
    for (version, flags) in [
        ("3.8", "-e heap"),
        ("3.14t", "-e heap"),
        ("3.14t", "-e syscalls"),
    ] {
        let run = Recorded::of(flags, &release(version), "python_cases.py calls");
        let named = "SELECT count(*) FROM stack_profile_symbol WHERE language = 'python'";
        assert_eq!(run.sql(named), ["0"], "{version}");
        assert!(
            run.notes().contains("no Python frames"),
            "{version} {flags}"
        );
    }
}
