//! Holders that were saved: shown again, compared and exported.

use crate::native::known_c;
use crate::support::{Scratch, assert_ends_cleanly, assert_near, stdout_of};
use crate::{Known, SECRET, holders_of};
use std::io::Write;

#[test]
fn saved_holders_are_compared_and_exported() {
    let scratch = Scratch::new();
    let mut known = Known::start(&mut known_c(&scratch, &[]));
    let pid = known.running.pid();
    let run = |line: &str| stdout_of(&mut scratch.ptally(&line.split(' ').collect::<Vec<_>>()));
    let shown = run(&format!("holders {pid} -o before.ptally"));
    assert_eq!(run("holders before.ptally"), shown);
    let file = std::fs::read(scratch.path("before.ptally")).unwrap();
    assert!(!String::from_utf8_lossy(&file).contains(SECRET));
    assert!(run("explain before.ptally").contains("RSS"));

    let before = holders_of(&[scratch.path("before.ptally").to_str().unwrap()]);
    let folded = run("export before.ptally --format folded");
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
    assert_eq!(
        folded.lines().map(value).sum::<u64>(),
        before.retained_under("")
    );
    let payload = before.retained_under("globals/g_list/node/payload");
    assert!(
        folded.contains(&format!("globals;g_list;node;payload {payload}\n")),
        "{folded}"
    );
    run("export before.ptally --format pprof -o before.pb.gz");
    let top = stdout_of(
        &mut scratch.command("go", &["tool", "pprof", "-top", "-unit=B", "before.pb.gz"]),
    );
    let row = top.lines().find(|line| line.ends_with(" g_list")).unwrap();
    let cumulative = format!("{}B", before.retained_under("globals/g_list"));
    assert_eq!(row.split_whitespace().nth(3), Some(&*cumulative), "{top}");

    known
        .running
        .child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(b"\n")
        .unwrap();
    let grown: u64 = known.running.line().parse().unwrap();
    run(&format!("holders {pid} -o after.ptally"));
    for after in ["after.ptally", &pid] {
        let text = run(&format!("diff before.ptally {after}"));
        let sentence =
            "Holders\n  globals/g_list grew by 4.3 MiB, to 6.4 MiB: 30,000 × node → payload\n";
        assert!(text.contains(sentence), "{text}");
    }
    let json: serde_json::Value =
        serde_json::from_str(&run("diff before.ptally after.ptally --json")).unwrap();
    assert_eq!(json["holders"][0]["root"], "globals/g_list");
    assert_near(
        "growth",
        json["holders"][0]["change"].as_u64().unwrap(),
        grown,
        0.1,
    );

    run(&format!("explain {pid} -o ledger.ptally"));
    for (line, complaint) in [
        ("holders ledger.ptally", "has no holders"),
        ("holders before.ptally --pause", "is for running processes"),
        (
            "holders before.ptally -o before.ptally --force",
            "a recording already",
        ),
        (&format!("holders {pid} -o before.ptally"), "exists"),
    ] {
        let said = assert_ends_cleanly(&mut scratch.ptally(&line.split(' ').collect::<Vec<_>>()));
        assert!(
            said.as_ref().is_some_and(|said| said.contains(complaint)),
            "{line}: {said:?}"
        );
    }
    assert_eq!(std::fs::read(scratch.path("before.ptally")).unwrap(), file);
}
