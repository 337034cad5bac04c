//! The quick part of `scripts/suites`.

use crate::support::{PTALLY, output};
use std::process::Command;

#[test]
fn other_peoples_suites_give_the_same_results() {
    let mut suites = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/suites"));
    suites
        .env("PTALLY", PTALLY)
        .env("MODES", "default everything");
    let ran = output(suites.args(["test_mmap", "redis"]));
    let said = String::from_utf8_lossy(&ran.stdout);
    assert!(
        ran.status.success() && said.matches("same ").count() == 4,
        "{ran:?}"
    );
}
