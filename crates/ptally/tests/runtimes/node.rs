use crate::support::{assert_near, target_source};
use crate::{Explained, conda, ledger_at_rest};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

fn check(node: &Path, args: &[&str]) -> Explained {
    let mut command = Command::new(node);
    // The reducer would shrink the heap between V8's own figures and ours.
    command.args(["--expose-gc", "--no-memory-reducer"]);
    let mut node = Explained::start(command.arg(target_source("held_objects.js")).args(args));
    // Pages count their dead objects until a background thread has swept them.
    let deadline = Instant::now() + Duration::from_secs(30);
    while node.under("runtime/v8/old/used") > node.truth("old_space_used") * 102 / 100
        && Instant::now() < deadline
    {
        node.ledger = ledger_at_rest(&node.running.pid());
    }
    node.assert_unexplained_within(1);
    let old = node.mapped("V8 old space", "reserved");
    assert_near("old space", old, node.truth("old_space"), 2.0);
    let used = node.under("runtime/v8/old/used");
    assert_near("old objects", used, node.truth("old_space_used"), 2.0);
    let large = node.mapped("V8 large space", "resident");
    assert_near(
        "large objects",
        large,
        node.truth("large_object_space"),
        2.0,
    );
    assert!(node.under("runtime/v8/new") > 0 && node.under("runtime/v8/code") > 0);
    node
}

#[test]
fn the_systems_node_agrees_with_v8() {
    check(Path::new("node"), &[]);
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn node_22_and_24_agree_with_v8() {
    check(&conda("nodes/22/bin/node"), &[]);
    check(&conda("nodes/24/bin/node"), &[]);
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn the_large_pages_that_node_26_pools_are_found() {
    let mut command = Command::new(conda("nodes/26/bin/node"));
    command.args(["--expose-gc", "--no-memory-reducer"]);
    Explained::start(command.arg(target_source("held_objects.js"))).assert_unexplained_within(1);
}

#[test]
fn a_workers_heap_is_counted_too() {
    let node = check(Path::new("node"), &["worker"]);
    assert!(node.count("isolate", "isolate 2") > 0);
}

#[test]
fn a_heap_that_was_torn_down_is_not_called_unknown() {
    let notes = crate::ledger_at_exit(&["node", "-e", "0"]).notes;
    assert!(!notes.concat().contains("V8"), "{notes:?}");
}
