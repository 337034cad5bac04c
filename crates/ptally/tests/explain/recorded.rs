//! The ledger in a recording: three numbers reconciled, and the stacks that pin pages.

use crate::support::{Scratch, assert_near, stdout_of};
use crate::{Ledger, list, number};
use serde_json::Value;

struct Run {
    scratch: Scratch,
    truth: Value,
    ledger: Ledger,
}

impl Run {
    fn record(mode: &[&str]) -> Self {
        let scratch = Scratch::new();
        let program = scratch.compile("pinned_pages.c", "target", &[]);
        let mut record = scratch.ptally(&["record", "-q", "-e", "heap", "-o", "run.ptally"]);
        let truth =
            serde_json::from_str(&stdout_of(record.args(mode).arg("--").arg(program))).unwrap();
        let ledger = Ledger::of(&[scratch.path("run.ptally").to_str().unwrap()]);
        Self {
            scratch,
            truth,
            ledger,
        }
    }

    fn truth(&self, key: &str) -> u64 {
        number(&self.truth[key])
    }

    /// The metric's bytes for the stacks that end in `function`.
    fn metric(&self, metric: &str, function: &str) -> u64 {
        let folded = stdout_of(&mut self.scratch.ptally(&[
            "export",
            "run.ptally",
            "--format",
            "folded",
            "--metric",
            metric,
        ]));
        let lines = folded.lines().filter_map(|line| line.rsplit_once(' '));
        lines
            .filter(|(stack, _)| stack.ends_with(function))
            .map(|(_, bytes)| bytes.parse::<u64>().unwrap())
            .sum()
    }

    /// Each list of terms must lead to a figure that the program or the kernel gave.
    fn check_reconciliation(&self) {
        let bridge = &self.ledger.0["reconciliation"];
        let follow = |from: u64, terms: &Value| {
            list(terms).iter().fold(from, |sum, term| {
                sum.wrapping_add_signed(term["bytes"].as_i64().unwrap())
            })
        };
        let live = follow(number(&bridge["requested"]), &bridge["to_live"]);
        assert_eq!(live, self.truth("usable"));
        assert_eq!(
            follow(live, &bridge["counter"]["terms"]),
            self.truth("counter")
        );
        assert!(!self.ledger.says("reconciliation", "not accounted for"));
        assert_eq!(follow(live, &bridge["to_rss"]), self.ledger.rss());
        assert_eq!(
            self.ledger.under("shared"),
            0,
            "our own pages belong under `profiler`"
        );
        assert_near(
            "not resident",
            self.ledger.heap("not_resident"),
            self.truth("untouched"),
            7.0,
        );
        assert!(self.ledger.under("unexplained") * 200 < self.ledger.rss());
        assert!(
            self.ledger.says("findings", "keep_sparse")
                && !self.ledger.says("findings", "keep_dense")
        );
    }
}

#[test]
fn an_exact_recording_reconciles_to_the_byte() {
    let run = Run::record(&["--exact"]);
    run.check_reconciliation();
    assert_eq!(
        number(&run.ledger.0["reconciliation"]["requested"]),
        run.truth("requested")
    );
    assert_eq!(run.ledger.0["hooks_saw"], 1.0);
    assert_eq!(run.metric("resident", "keep_dense"), run.truth("dense"));
    assert_near(
        "pinned",
        run.metric("pinned", "keep_sparse"),
        run.truth("pinned"),
        1.0,
    );
    assert!(run.metric("pinned", "keep_dense") * 100 < run.truth("pinned"));
}

#[test]
fn a_sampled_recording_reconciles_and_blames_the_same_stack() {
    let run = Run::record(&["--interval", "1k"]);
    run.check_reconciliation();
    assert_near(
        "resident",
        run.metric("resident", "keep_dense"),
        run.truth("dense"),
        5.0,
    );
    assert_near(
        "pinned",
        run.metric("pinned", "keep_sparse"),
        run.truth("pinned"),
        30.0,
    );
    assert!(run.metric("pinned", "") <= run.ledger.under("heap/free/fragmented") + 2);
}
