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

/// Runs `work`, and then each line of its input.
fn after(command: &mut Command, work: &str) -> Explained {
    let rest =
        "print('{}', flush=True)\nfor line in sys.stdin: exec(line); print('{}', flush=True)";
    Explained::start(command.args(["-S", "-c", &format!("import sys\n{work}\n{rest}")]))
}

fn with_columns<'a>(variables: impl IntoIterator<Item = (&'a String, &'a String)>) -> Explained {
    let mut command = Command::new("/usr/bin/python3");
    command.env("PYTHONPATH", crate::support::tool("pyarrow"));
    let work = "import pyarrow\nmade = [pyarrow.repeat(n + 1, 100000) for n in range(200)]";
    after(command.envs(variables), work)
}

#[test]
fn pyarrow_gives_back_what_is_predicted_by_a_call_of_its_own() {
    let mut python = with_columns([]);
    python.tell("made = made[::10]");
    python.apply_remedy("release_unused", "", 10.0);
}

#[test]
fn the_huge_pages_that_pyarrow_asks_for_are_stopped_by_a_setting() {
    let before = with_columns([]).typed();
    let mut findings = before.findings.iter();
    let found = findings.find(|found| found.kind == ptally_ledger::FindingKind::HugePages);
    assert!(found.is_some() || before.huge == 0, "{before:?}");
    let mode = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    let is_by_default = mode.is_ok_and(|mode| mode.contains("[always]"));
    if let Some(found) = found.filter(|_| !is_by_default) {
        let saved = before.anonymous - with_columns(&found.environment).typed().anonymous;
        assert_near("saved", saved, found.saves.unwrap(), 25.0);
    }
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn a_free_threaded_python_is_not_told_to_call_what_it_hides() {
    let work = "import ctypes
assert not hasattr(ctypes.pythonapi, 'mi_collect')
made = [{'n': n, 's': str(n) * 5} for n in range(200000)]
del made[2000:]";
    let python = after(&mut Command::new(conda("pythons/3.14t/bin/python3")), work);
    let found = &python.typed().findings[0];
    assert!(found.text.contains("could go back"), "{found:?}");
    assert!(found.remedy.contains("child process"), "{found:?}");
}
