//! Private bytes apart from shared ones.

use crate::support::{assert_near, stdout_of};
use crate::{Ledger, MIB, Target, json, kernel, list, number};
use serde_json::Value;

fn private_under(ledger: &Ledger, ancestor: &str) -> u64 {
    let entries = list(&ledger.0["entries"]).iter();
    let below = entries.filter(|entry| entry["path"].as_str().unwrap().starts_with(ancestor));
    below.map(|entry| number(&entry["private"])).sum()
}

#[test]
fn a_worker_owns_the_pages_that_it_wrote_to() {
    let mut target = Target::start("forked_workers.c", &[], &["32", "2", "count"]);
    let worker = target.truth["workers"][0].to_string();
    let saved = target.scratch.path("before.ptally");
    let saved = saved.to_str().unwrap();
    let before = Ledger::of(&[&worker, "-o", saved]);
    assert_near("inherited", before.under("heap/live"), 32 * MIB, 1.0);
    assert!(private_under(&before, "heap") < MIB / 4);
    assert_eq!(Ledger::of(&[saved]).0["entries"], before.0["entries"]);

    target.ask();
    let after = Ledger::of(&[&worker]);
    assert_near("copied", private_under(&after, "heap/live"), 16 * MIB, 1.0);
    let by_kernel: u64 = (["Private_Clean", "Private_Dirty"].iter())
        .map(|key| kernel(&worker, "smaps_rollup", key))
        .sum();
    assert_near("all", number(&after.0["private"]), by_kernel, 1.0);
    assert_eq!(number(&after.0["private"]), private_under(&after, ""));

    let query = "select sum(private) from ledger_timeline";
    let sum = stdout_of(&mut target.scratch.ptally(&["sql", "--csv", saved, query]));
    assert!(sum.contains(&before.0["private"].to_string()), "{sum}");

    // RSS stands still, and the difference tells all the same.
    let diff = json("diff", &[saved, &worker]);
    let private = |side: &str| number(&diff[side]["private"]);
    assert_near("grown", private("after") - private("before"), 16 * MIB, 2.0);
    let text = stdout_of(&mut target.scratch.ptally(&["diff", saved, &worker]));
    let live = text.lines().find(|line| line.contains("live"));
    assert!(live.unwrap().contains("[+16.0 MiB private]"), "{text}");
}

#[test]
fn a_source_that_does_not_tell_has_no_zeros() {
    let target = Target::start("forked_workers.c", &[], &["8", "1", "read"]).settled();
    let smaps = std::fs::read_to_string(format!("/proc/{}/smaps", target.pid())).unwrap();
    let without: String = (smaps.split_inclusive('\n'))
        .filter(|line| !line.starts_with("Private_"))
        .collect();
    let [whole, partial] = [("whole", smaps), ("partial", without)].map(|(name, text)| {
        std::fs::write(target.scratch.path(name), text).unwrap();
        target.scratch.path(name).display().to_string()
    });
    let ledger = Ledger::of(&[&whole]);
    assert!(ledger.under("heap") > 8 * MIB && private_under(&ledger, "heap") < MIB / 4);

    let old = crate::support::in_project("crates/ptally/tests/fixtures/format-1.ptally");
    for source in [&partial, old.to_str().unwrap()] {
        let ledger = Ledger::of(&[source]).0;
        assert_eq!(ledger["private"], Value::Null);
        assert!((list(&ledger["entries"]).iter()).all(|entry| entry["private"].is_null()));
        let text = stdout_of(&mut target.scratch.ptally(&["diff", source, &whole]));
        assert!(text.contains("does not tell private bytes"), "{text}");
    }
}
