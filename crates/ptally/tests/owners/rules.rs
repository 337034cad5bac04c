//! Owner rules, on a program of known sizes and on real runtimes.

use crate::support::{Scratch, output, stdout_of};
use crate::{RECORDING, assert_rows, owners, record, with_toy};
use std::fs;

#[test]
fn the_rule_nearest_to_the_allocation_wins() {
    let scratch = with_toy(&["-DPTALLY_DISABLE"]);
    record(&scratch, &["--exact", "./toy"]);
    let rules = "\u{feff}# The toy.\r\n\r\n\
        run_client => client\r\n\
        run_*; toy!call_builtin => clones\n\
        call_builtin => shorter\n\
        lose_blocks; main => wrong-order\n\
        other.so!fill_cache => wrong-module\n\
        main;lose_*=>lost";
    fs::write(scratch.path("toy.rules"), rules).unwrap();
    let tree = owners(&scratch, &["--rules", "toy.rules"]);
    assert_rows(
        &tree,
        &[
            ("client", 100 * 100),
            ("clones", 41 * 300),
            ("lost", 21_000),
        ],
    );
    let pasted = rules.replace("=> clones", "=> clones # lazily");
    let pasted = pasted.replace(' ', "\u{a0}");
    let utf16: Vec<u8> = pasted.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(scratch.path("pasted.rules"), utf16).unwrap();
    assert_eq!(owners(&scratch, &["--rules", "pasted.rules"]), tree);
    assert!(
        stdout_of(&mut scratch.ptally(&["report", RECORDING, "--rules", "toy.rules"]))
            .contains("clones")
    );

    for (rule, error) in [
        ("main", "line 2: it has no `=>`"),
        ("main => a//b", "has an empty part"),
        ("a;; => b", "pattern is empty"),
    ] {
        fs::write(scratch.path("bad.rules"), format!("\n{rule}")).unwrap();
        let ran = output(&mut scratch.ptally(&["explain", RECORDING, "--rules", "bad.rules"]));
        assert!(
            !ran.status.success() && String::from_utf8_lossy(&ran.stderr).contains(error),
            "{ran:?}"
        );
    }
}

#[test]
fn rules_take_nothing_from_scopes_or_reporters() {
    let scratch = with_toy(&[]);
    record(&scratch, &["--exact", "./toy"]);
    fs::write(
        scratch.path("toy.rules"),
        "fill_cache => cache\nlose_blocks => lost",
    )
    .unwrap();
    let rows = [&crate::TOY_ROWS[..], &[("lost", 21_000)]].concat();
    assert_rows(&owners(&scratch, &["--rules", "toy.rules"]), &rows);
}

#[test]
fn cpythons_imports_are_kept_apart_from_its_client() {
    const MEGA: u64 = 1_000_000;
    let scratch = Scratch::new();
    fs::write(scratch.path("table.py"), "data = bytearray(3_000_000)").unwrap();
    let script = "import os, table; own = bytearray(9_000_000); os.execv('/bin/true', ['true'])";
    record(&scratch, &["--exact", "/usr/bin/python3", "-c", script]);
    let tree = owners(&scratch, &[]);
    assert!(
        (3 * MEGA..4 * MEGA).contains(&tree.bytes_under("python/import/module-bodies")),
        "{tree:?}"
    );
    assert!(tree.bytes_under("python/import/machinery") > 0);
    assert!(tree.bytes_under("python/client") + tree.bytes_under("heap-unclassified") >= 9 * MEGA);
}

#[test]
fn the_jvms_compilers_have_rows_only_when_they_run() {
    let scratch = Scratch::new();
    record(
        &scratch,
        &[
            "--exact",
            "java",
            "-Xcomp",
            "-XX:TieredStopAtLevel=1",
            "--version",
        ],
    );
    let tree = owners(&scratch, &[]);
    assert!(
        tree.bytes_under("jvm/compilers/c1") > 0 && tree.bytes_under("jvm/compilers/c2") == 0,
        "{tree:?}"
    );
    record(
        &scratch,
        &[
            "--exact",
            "java",
            "-XX:-TieredCompilation",
            "-Xbatch",
            "-XX:CompileThreshold=100",
            "--version",
        ],
    );
    let tree = owners(&scratch, &[]);
    assert!(
        tree.bytes_under("jvm/compilers/c2") > 0 && tree.bytes_under("jvm/compilers/c1") == 0,
        "{tree:?}"
    );
}
