use crate::support::{assert_near, target_source};
use crate::{Explained, conda};
use std::path::Path;
use std::process::Command;

fn check(python: &Path) {
    let python = Explained::start(Command::new(python).arg(target_source("held_objects.py")));
    python.assert_unexplained_within(1);
    let used = python.under("runtime/python/arenas/used");
    assert_near("used", used, python.truth("used"), 0.5);
    let free = python.under("runtime/python/arenas/free/blocks");
    assert_near("free", free, python.truth("free_blocks"), 2.0);
    assert_near(
        "arenas",
        python.mapped("Python arena", "reserved"),
        python.truth("arenas"),
        2.0,
    );
    let kept = python.count("CPython objects", "Kept");
    assert_near("objects", kept, python.truth("kept"), 0.01);
}

#[test]
fn alone_the_systems_python_agrees_with_its_allocator() {
    check(Path::new("/usr/bin/python3"));
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn alone_python_3_8_agrees_with_its_allocator() {
    check(&conda("pythons/3.8/bin/python3"));
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn alone_python_3_14_agrees_with_its_allocator() {
    check(&conda("pythons/3.14/bin/python3"));
}

#[test]
fn without_arenas_none_is_claimed_and_a_note_says_so() {
    let mut command = Command::new("/usr/bin/python3");
    command
        .arg(target_source("held_objects.py"))
        .env("PYTHONMALLOC", "malloc");
    let python = Explained::start(&mut command);
    assert_eq!(python.under("runtime/python/arenas"), 0);
    assert!(python.ledger["notes"].to_string().contains("PYTHONMALLOC"));
    python.assert_unexplained_within(1);
}

#[test]
fn arenas_are_found_after_the_first_one_was_freed() {
    // At exit the oldest objects go, and their arenas with them. A late one is kept on purpose.
    let script = "import ctypes\nearly = [str(i) for i in range(100000)]\n\
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([str(i) for i in range(100000)]))";
    let ledger = crate::ledger_at_exit(&["/usr/bin/python3", "-c", script]);
    assert!(ledger.resident_under("runtime/python/arenas/used") >= 100_000 * 64);
    let ledger = crate::ledger_at_exit(&[
        "/usr/bin/python3",
        "-c",
        "x = [str(i) for i in range(100000)]",
    ]);
    assert!(ledger.unexplained() < 256 << 10, "{:?}", ledger.entries);
    assert!(
        !ledger.notes.concat().contains("arenas were not found"),
        "{:?}",
        ledger.notes
    );
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn a_free_threaded_python_agrees_with_its_mimalloc() {
    let python = Explained::start(&mut crate::scripts::free_threaded_python());
    python.assert_unexplained_within(1);
    assert_eq!(python.under("heap/unsplit"), 0);
    let found = crate::number(&python.ledger["heaps"][0]["live_blocks"]);
    assert_near("blocks", found, python.truth("blocks"), 1.0);
    assert!(python.ledger["notes"].to_string().contains("free-threaded"));
}

#[test]
fn pyarrow_agrees_with_its_pool() {
    let python = Explained::start(&mut crate::scripts::pyarrow());
    python.assert_unexplained_within(1);
    assert_eq!(python.under("heap/unsplit"), 0);
    let heaps = python.typed().heaps;
    let pool = heaps.iter().find(|heap| heap.allocator == "mimalloc 3");
    let pool = pool.unwrap_or_else(|| panic!("{heaps:?}"));
    assert_near("used", pool.live, python.truth("used"), 1.0);
    assert!(pool.free > 0);
}
