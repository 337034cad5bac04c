//! `record -e wall`, as an ordinary user, against what programs measure of their own waits.
#![cfg(target_os = "linux")]

mod answer;
mod figures;
mod servers;
mod services;
#[path = "../support/mod.rs"]
mod support;

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;
use support::{PTALLY, Scratch, assert_near, stdout_of};

const RECORD: [&str; 6] = ["record", "--force", "-o", "r.ptally", "-e", "wall"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Engine {
    Switches,
    Procfs,
}

/// A folder in which an ordinary user can run `./ptally` and `./waits`.
struct Place(Scratch);

impl Place {
    fn new(flags: &[&str]) -> Self {
        let scratch = Scratch::new();
        std::fs::set_permissions(scratch.path(""), PermissionsExt::from_mode(0o777)).unwrap();
        // The build folder may be closed to that user.
        if std::fs::hard_link(PTALLY, scratch.path("ptally")).is_err() {
            stdout_of(&mut scratch.command("cp", &[PTALLY, "ptally"]));
        }
        scratch.compile("waits/waits.c", "waits", flags);
        scratch.compile("without_perf.c", "without_perf", &[]);
        Self(scratch)
    }

    fn as_user(&self, program: &str, args: &[&str]) -> Command {
        const NOBODY: u32 = 65534;
        let mut command = self.0.command(program, args);
        if self.0.path("").metadata().unwrap().uid() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn recorder(&self, engine: Engine, args: &[&str]) -> Command {
        let mut command = match engine {
            Engine::Switches => self.as_user("./ptally", &[]),
            Engine::Procfs => self.as_user("./without_perf", &["./ptally"]),
        };
        command.args(RECORD).args(args);
        command
    }

    fn record(&self, engine: Engine, command: &[&str]) -> Recorded {
        let recorded = self.read(stdout_of(&mut self.recorder(engine, command)));
        let query = "SELECT str_value FROM metadata WHERE name = 'wait_engine'";
        let name = format!("{engine:?}").to_lowercase();
        assert!(self.ptally(&["sql", "r.ptally", query]).contains(&name));
        recorded
    }

    fn ptally(&self, args: &[&str]) -> String {
        stdout_of(&mut self.0.ptally(args))
    }

    fn read(&self, measured: String) -> Recorded {
        let folded = self.ptally(&["export", "r.ptally", "--format", "folded"]);
        Recorded { measured, folded }
    }
}

/// What a program printed, and its waits by stack.
struct Recorded {
    measured: String,
    folded: String,
}

fn sum_of(lines: &str, parts: &[&str]) -> u64 {
    let rows = lines.lines().filter_map(|line| line.rsplit_once(' '));
    let rows = rows.filter(|(key, _)| parts.iter().all(|part| key.contains(part)));
    rows.map(|(_, value)| value.parse::<u64>().unwrap()).sum()
}

impl Recorded {
    fn sum(&self, parts: &[&str]) -> u64 {
        sum_of(&self.folded, parts)
    }

    /// Fails unless `function` has the time that it measured, and was blocked only for `reason`.
    #[track_caller]
    fn assert_waited(&self, function: &str, reason: &str) {
        let (frame, what) = (
            format!("{function};"),
            format!("{function} in\n{}", self.folded),
        );
        let all = self.sum(&[&frame]);
        // A thread that is preempted within the function shows no stack.
        let preempted = self
            .folded
            .lines()
            .filter(|line| line.starts_with("[waiting for a CPU]"));
        let preempted: u64 = preempted.map(|line| sum_of(line, &[])).sum();
        let measured = sum_of(&self.measured, &[function]);
        assert_near(&what, measured.clamp(all, all + preempted), measured, 5.0);
        let blocked = all - self.sum(&[&frame, "[waiting for a CPU]"]);
        assert_near(&what, self.sum(&[&frame, reason]), blocked, 5.0);
        assert!(blocked > 0, "{what}");
    }
}
