//! `explain` on real runtimes, checked against what each says of itself.
#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

#[path = "../support/headless.rs"]
mod headless;
#[path = "../support/scripts.rs"]
mod scripts;
#[path = "../support/servers.rs"]
mod servers;

mod browsers;
mod distorted;
mod go;
mod go_profile;
mod jvm;
mod jvm_frames;
mod node;
mod node_frames;
mod php;
mod python;
mod ruby;
mod wasm;

use ptally_ledger::glossary;
use serde_json::Value;
use std::io::Write;
use std::process::Command;
use support::{PTALLY, Running, conda, stdout_of};

/// A waiting program, the figures that it printed, and its ledger.
struct Explained {
    running: Running,
    truth: Value,
    ledger: Value,
}

fn ledger_at_rest(pid: &str) -> Value {
    support::at_rest(pid, || json("explain", pid))
}

impl Explained {
    fn start(command: &mut Command) -> Self {
        let mut running = Running::start(command);
        let truth = serde_json::from_str(&running.line()).unwrap();
        let ledger = ledger_at_rest(&running.pid());
        let explained = Self {
            running,
            truth,
            ledger,
        };
        assert_eq!(explained.under(""), number(&explained.ledger["rss"]));
        assert_eq!(explained.ledger["overlaps"], serde_json::json!([]));
        explained.assert_rows_explain_themselves();
        explained
    }

    fn assert_rows_explain_themselves(&self) {
        let entries = self.ledger["entries"].as_array().unwrap().iter();
        assert_described(entries.map(|entry| entry["path"].as_str().unwrap()));
    }

    fn typed(&self) -> ptally_ledger::Explanation {
        ptally_formats::json::read_ledger(&self.ledger.to_string()).unwrap()
    }

    /// Has the program run `line`, and takes its figures and its ledger again.
    fn tell(&mut self, line: &str) {
        writeln!(self.running.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.truth = serde_json::from_str(&self.running.line()).unwrap();
        self.ledger = ledger_at_rest(&self.running.pid());
    }

    /// Has the program run what the remedy with these `words` quotes, followed by `end`. That must
    /// save what was predicted, within `percent`.
    #[track_caller]
    fn apply_remedy(&mut self, words: &str, end: &str, percent: f64) {
        let before = self.typed();
        let found = (before.findings.iter()).find(|found| found.remedy.contains(words));
        let found = found.unwrap_or_else(|| panic!("no {words} in {:?}", before.findings));
        let call = found.remedy.split('`').nth(1).unwrap();
        self.tell(&format!("{call}{end}"));
        let saved = before.anonymous.saturating_sub(self.typed().anonymous);
        println!("{call}: {:?} bytes predicted, {saved} saved", found.saves);
        support::assert_near(call, saved, found.saves.unwrap(), percent);
    }

    fn truth(&self, key: &str) -> u64 {
        number(&self.truth[key])
    }

    fn sum_of(&self, is_wanted: impl Fn(&Value) -> bool) -> u64 {
        let entries = self.ledger["entries"].as_array().unwrap().iter();
        entries
            .filter(|entry| is_wanted(entry))
            .map(|entry| number(&entry["resident"]))
            .sum()
    }

    /// The resident bytes of the rows whose paths start with `prefix`.
    fn under(&self, prefix: &str) -> u64 {
        self.sum_of(|entry| entry["path"].as_str().unwrap().starts_with(prefix))
    }

    #[track_caller]
    fn assert_unexplained_within(&self, percent: u64) {
        let left = self.sum_of(|entry| entry["path"] == "unexplained" || entry["how"] == "guessed");
        assert!(
            left * 100 <= self.under("") * percent,
            "{left} unexplained in {}",
            self.ledger
        );
    }

    /// How many objects the census whose title has `title` in it counts as `name`.
    fn count(&self, title: &str, name: &str) -> u64 {
        let mut censuses = self.ledger["censuses"].as_array().unwrap().iter();
        let census = censuses.find(|census| census["title"].as_str().unwrap().contains(title));
        let mut rows = census.unwrap()["rows"].as_array().unwrap().iter();
        number(&rows.find(|row| row["name"] == name).unwrap()["count"])
    }

    /// One of the sizes that `map` gives, summed over the regions that it calls `label`.
    fn mapped(&self, label: &str, size: &str) -> u64 {
        let map = json("map", &self.running.pid());
        let mut totals = map["totals"].as_array().unwrap().iter();
        totals
            .find(|total| total["label"] == label)
            .map_or(0, |total| number(&total[size]))
    }
}

/// Each of a runtime's rows has words of its own, and not only those of a row above it.
fn assert_described<'a>(paths: impl Iterator<Item = &'a str>) {
    for path in paths.filter(|path| path.starts_with("runtime/")) {
        let help = glossary::rows().nth(glossary::find(path).unwrap()).unwrap();
        let [depth, described] = [path, help.pattern].map(|path| path.split('/').count());
        assert_eq!(depth, described, "{path}");
    }
}

fn json(command: &str, pid: &str) -> Value {
    let printed = stdout_of(Command::new(PTALLY).args([command, "--json", pid]));
    serde_json::from_str(&printed).unwrap()
}

#[track_caller]
fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| panic!("{value} is not a number"))
}

/// The last ledger of a recording of `command`, which is taken after its runtime has shut down.
fn ledger_at_exit(command: &[&str]) -> ptally_ledger::Explanation {
    let scratch = support::Scratch::new();
    let mut record = scratch.ptally(&["record", "-q", "-e", "heap", "-o", "run.ptally", "--"]);
    stdout_of(record.args(command));
    let explain = ["explain", "--json", "--at", "end", "run.ptally"];
    ptally_formats::json::read_ledger(&stdout_of(&mut scratch.ptally(&explain))).unwrap()
}
