//! Stacks for memory that the hooks miss, from page faults.

use crate::*;
use std::io::{Read, Write};
use std::process::{Child, Stdio};
use support::assert_near;

const MIB: u64 = 1 << 20;
/// Without CPU samples, the program can tell when its faults are sampled.
const HEAP: &str = "-q -e heap --max-wait 10s";

/// The bytes of `heap` in the last process's last walk, under the stacks that end with `function`.
fn resident(scratch: &Scratch, heap: &str, function: &str) -> u64 {
    let query = format!(
        "select coalesce(sum(resident), 0) from ledger_site join site on site.id = site_id
         join stack_profile_callsite as callsite on callsite.id = callsite_id
         join stack_profile_frame as frame on frame.id = frame_id
         where heap_name = '{heap}' and coalesce(frame.name, '') like '{function}'
         and ledger_id = (select id from ledger where reason != 'peak' order by upid desc, ts desc)"
    );
    number(scratch, &query)
}

#[track_caller]
fn check_callers(scratch: &Scratch) {
    for (function, mib) in [("load_index", 48), ("load_cache", 16), ("reuse", 8)] {
        let bytes = resident(scratch, "pages.touched", function);
        assert_near(function, bytes, mib * MIB, 10.0);
    }
}

#[test]
fn a_pool_is_split_among_its_users_net_of_what_they_gave_back() {
    let scratch = with_program("pools");
    silently(&mut recorder(&scratch, HEAP, &["./pools", "thread"]));
    check_callers(&scratch);
    assert_eq!(resident(&scratch, "pages.touched", "use_malloc"), 0);
    let unseen = resident(&scratch, "pages.unseen", "%");
    assert_near("unseen", unseen, 20 * MIB, 10.0);
    let screen = stdout_of(&mut scratch.ptally(&["report", RECORDING]));
    let verdict = screen.lines().next().unwrap();
    assert!(verdict.ends_with("load_index (estimated)."), "{screen}");
    assert!(screen.contains("(estimated from page faults)"), "{screen}");
}

#[test]
fn a_forked_child_has_its_own_first_touches() {
    let scratch = with_program("pools");
    silently(&mut recorder(&scratch, HEAP, &["./pools", "child"]));
    check_callers(&scratch);
}

#[test]
fn a_pool_that_is_gone_by_the_end_has_stacks_at_its_peak() {
    let scratch = with_program("pools");
    silently(&mut recorder(&scratch, HEAP, &["./pools", "unmapped"]));
    let screen = stdout_of(&mut scratch.ptally(&["report", RECORDING]));
    let verdict = screen.lines().next().unwrap();
    assert!(verdict.ends_with("load_index (estimated)."), "{screen}");
}

#[test]
fn a_stripped_program_with_an_allocator_is_sampled_before_it_grows() {
    let scratch = Scratch::new();
    scratch.compile("record/pools.c", "pools", &["-DBUILT_IN", "-s"]);
    silently(&mut recorder(&scratch, HEAP, &["./pools", "thread"]));
    let bytes = resident(&scratch, "pages.touched", "%");
    assert_near("touched", bytes, 72 * MIB, 5.0);
}

#[test]
fn an_ordinary_heap_is_not_sampled() {
    let scratch = with_program("pools");
    let readers = silently(&mut recorder(&scratch, HEAP, &["./pools", "ordinary"]));
    assert_eq!(readers, "0\n");
}

/// Records `command`, and gives it `input` once its faults are sampled.
fn record_when_sampled(scratch: &Scratch, flags: &str, command: &[&str], input: &str) {
    let mut ptally = recorder(scratch, flags, command);
    let mut ptally = ptally.stdin(Stdio::piped()).spawn().unwrap();
    wait_for_sampling(&ptally);
    (ptally.stdin.take().unwrap().write_all(input.as_bytes())).unwrap();
    assert!(ptally.wait().unwrap().success());
}

fn wait_for_sampling(ptally: &Child) {
    eventually("faults are sampled", || {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", ptally.id())).unwrap();
        let mut names = tasks.flat_map(|task| std::fs::read_to_string(task?.path().join("comm")));
        names.any(|name| name == "ptally-touches\n")
    });
}

#[test]
fn a_pool_from_before_attaching_gets_stacks_for_its_growth() {
    let scratch = with_program("pools");
    let mut pools = scratch.command("./pools", &["on_cue"]);
    let pools = pools.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut pools = pools.spawn().unwrap();
    let (mut cue, mut said) = (pools.stdin.take().unwrap(), pools.stdout.take().unwrap());
    said.read_exact(&mut [0]).unwrap();
    let pid = pools.id().to_string();
    let flags = ["record", "-q", "-e", "heap", "-o", RECORDING, "-p", &pid];
    let mut ptally = scratch.ptally(&flags).spawn().unwrap();
    wait_for_sampling(&ptally);
    cue.write_all(b"!").unwrap();
    said.read_exact(&mut [0]).unwrap();
    stdout_of(Command::new("kill").arg(ptally.id().to_string()));
    assert!(ptally.wait().unwrap().success());
    drop(cue);
    assert!(pools.wait().unwrap().success());
    check_callers(&scratch);
}

#[test]
fn huge_pages_count_whole_on_the_python_line_that_touched_them() {
    const JOB: &str = "import ctypes, mmap, sys
pool = mmap.mmap(-1, 256 << 20, flags=mmap.MAP_PRIVATE)
pool.madvise(23, 0, 32 << 20)  # MADV_POPULATE_WRITE
pool.madvise(mmap.MADV_HUGEPAGE)
start = ctypes.addressof(ctypes.c_char.from_buffer(pool))
sys.stdin.read()
def fill(): ctypes.memset(start + (32 << 20), 1, 224 << 20)
fill()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
";
    let scratch = Scratch::new();
    std::fs::write(scratch.path("job.py"), JOB).unwrap();
    record_when_sampled(&scratch, HEAP, &["/usr/bin/python3", "job.py"], "");
    let bytes = resident(&scratch, "pages.touched", "%");
    assert_near("touched", bytes, 224 * MIB, 10.0);
    let screen = stdout_of(&mut scratch.ptally(&["report", RECORDING]));
    assert!(screen.contains("first touched by job.py:7 "), "{screen}");
}

#[test]
fn stripped_ruff_has_stacks_for_most_of_its_peak() {
    let (scratch, ruff) = (Scratch::new(), support::tool("ruff").join("bin/ruff"));
    let function = |n| format!("def f{n}(a, b):\n    return [a + b * {n} for _ in range(a)]\n");
    let source: String = (0..20_000).map(function).collect();
    let command = [ruff.to_str().unwrap(), "check", "-ns", "--exit-zero", "-"];
    record_when_sampled(&scratch, HEAP, &command, &source);
    let peak = number(&scratch, "select max(rss) from ledger");
    let query = "select max(bytes) from (select sum(resident) as bytes from ledger_site
        join site on site.id = site_id where heap_name = 'pages.touched' group by ledger_id)";
    assert!(number(&scratch, query) > peak / 2, "{}", report(&scratch));
    let screen = stdout_of(&mut scratch.ptally(&["report", RECORDING]));
    assert!(screen.contains("(estimated from page faults)"), "{screen}");
}
