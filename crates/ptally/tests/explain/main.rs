//! `explain` and `map` on running processes, checked against the kernel and the programs' own word.
#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod glibc;
mod groups;
mod hostile;
mod map;
mod names;
mod private;
mod recorded;
mod rows;
mod selection;

use serde_json::Value;
use std::process::Command;
use support::{PTALLY, Running, Scratch, eventually, output, stdout_of};

const MIB: u64 = 1 << 20;

/// A target program that has said it is ready.
struct Target {
    running: Running,
    /// Its first line, if that is JSON.
    truth: Value,
    scratch: Scratch,
}

impl Target {
    fn start(source: &str, flags: &[&str], args: &[&str]) -> Self {
        let scratch = Scratch::new();
        let program = scratch.compile(source, "target", flags);
        Self::run(scratch.command(program, args), scratch)
    }

    fn run(mut command: Command, scratch: Scratch) -> Self {
        let mut running = Running::start(&mut command);
        let truth = serde_json::from_str(&running.line()).unwrap_or_default();
        Self {
            running,
            truth,
            scratch,
        }
    }

    fn pid(&self) -> String {
        self.running.pid()
    }

    /// Waits until every thread sleeps, so that nothing changes any more.
    fn settled(self) -> Self {
        eventually("the target sleeps", || support::is_asleep(&self.pid()));
        self
    }

    fn truth(&self, key: &str) -> u64 {
        number(&self.truth[key])
    }

    fn ledger(&self) -> Ledger {
        Ledger::of(&[&self.pid()])
    }

    /// Sends a line, and returns the number that the program answers with.
    fn ask(&mut self) -> u64 {
        std::io::Write::write_all(self.running.child.stdin.as_mut().unwrap(), b"\n").unwrap();
        self.running.line().parse().unwrap()
    }

    /// The kernel's own figure for `key` in the file `/proc/PID/FILE`, in bytes.
    fn kernel(&self, file: &str, key: &str) -> u64 {
        kernel(&self.pid(), file, key)
    }
}

fn kernel(pid: &str, file: &str, key: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))
        .unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
}

/// The JSON of `explain`.
struct Ledger(Value);

impl Ledger {
    fn of(args: &[&str]) -> Self {
        Self::checked(json("explain", args))
    }

    /// Every ledger that a test looks at must be made of leaves that sum to its RSS.
    fn checked(json: Value) -> Self {
        let ledger = Self(json);
        assert_eq!(ledger.under(""), ledger.rss());
        for (path, _) in ledger.entries() {
            let below = format!("{path}/");
            assert!(
                !ledger.entries().any(|(other, _)| other.starts_with(&below)),
                "{path} is no leaf"
            );
        }
        ledger
    }

    fn entries(&self) -> impl Iterator<Item = (&str, u64)> {
        list(&self.0["entries"])
            .iter()
            .map(|entry| (entry["path"].as_str().unwrap(), number(&entry["resident"])))
    }

    fn under(&self, ancestor: &str) -> u64 {
        let is_under = |path: &str| {
            ancestor.is_empty() || format!("{path}/").starts_with(&format!("{ancestor}/"))
        };
        self.entries()
            .filter(|(path, _)| is_under(path))
            .map(|(_, bytes)| bytes)
            .sum()
    }

    fn rss(&self) -> u64 {
        number(&self.0["rss"])
    }

    fn heap(&self, key: &str) -> u64 {
        number(&self.0["heaps"][0][key])
    }

    fn says(&self, key: &str, words: &str) -> bool {
        self.0[key].to_string().contains(words)
    }
}

fn ptally(args: &[&str]) -> Command {
    let mut command = Command::new(PTALLY);
    command.args(args);
    command
}

fn json(command: &str, args: &[&str]) -> Value {
    serde_json::from_str(&stdout_of(ptally(&[command, "--json"]).args(args))).unwrap()
}

/// The message of a command that must fail without a panic.
fn error_of(command: &mut Command) -> String {
    let ran = output(command);
    let message = String::from_utf8_lossy(&ran.stderr).into_owned();
    assert!(
        ran.status.code() == Some(1) && message.starts_with("error: "),
        "{}: {message}",
        ran.status
    );
    message
}

#[track_caller]
fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| panic!("{value} is not a number"))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}
