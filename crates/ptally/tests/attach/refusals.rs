//! Where attaching is not safe, ptally says why and changes nothing.

use super::*;

const MEMFD_CREATE: &str = if cfg!(target_arch = "x86_64") {
    "319"
} else {
    "279"
};
const UNUSED_CALL: &str = "999";

#[track_caller]
fn assert_refuses(mut ptally: Command, cause: &str) {
    let ran = output(&mut ptally);
    let said = String::from_utf8_lossy(&ran.stderr);
    assert_eq!(ran.status.code(), Some(125), "{said}");
    assert!(
        said.contains(cause) && said.contains("`ptally record -p"),
        "{said}"
    );
}

#[track_caller]
fn assert_untouched(scratch: &Scratch, program: &mut Running) {
    assert!(!scratch.path(RECORDING).exists());
    assert_eq!([ask(program, "c"), ask(program, "g")], ["same", "done"]);
}

#[test]
fn a_stopped_or_traced_process() {
    let scratch = with_growing(&[]);
    let mut program = start(&mut scratch.command("./growing", &["busy"]));
    let pid = program.pid();
    let status = || std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    signal("STOP", &pid);
    eventually("it is stopped", || status().contains("State:\tT"));
    assert_refuses(recorder(&scratch, &pid, ""), "it is stopped");
    signal("CONT", &pid);
    let _tracer = Running::start(Command::new("strace").args(["-qo", "/dev/null", "-p", &pid]));
    eventually("it is traced", || !status().contains("TracerPid:\t0"));
    assert_refuses(recorder(&scratch, &pid, ""), "(strace) traces it");
    assert_untouched(&scratch, &mut program);
}

#[test]
fn a_process_that_another_ptally_records() {
    let scratch = with_growing(&[]);
    let other = Scratch::new();
    let program = start(&mut scratch.command("./growing", &["busy"]));
    let _ptally = attach(&scratch, &program.pid(), 1);
    assert_refuses(recorder(&other, &program.pid(), ""), "another ptally");

    let mut launched =
        start(&mut scratch.ptally(&["record", "-q", "-e", "heap", "./growing", "busy"]));
    let pid = stdout_of(Command::new("pgrep").args(["-xP", &launched.pid(), "growing"]));
    assert_refuses(recorder(&other, pid.trim(), ""), "another ptally");
    assert_untouched(&other, &mut launched);
}

#[test]
fn a_stripped_program_with_its_own_malloc() {
    let scratch = with_growing(&["-l:libjemalloc_pic.a", "-lm", "-s"]);
    let mut program = start(&mut scratch.command("./growing", &["busy"]));
    assert_refuses(recorder(&scratch, &program.pid(), ""), "allocator built in");
    assert_untouched(&scratch, &mut program);
}

#[test]
fn a_stripped_static_program() {
    let scratch = with_growing(&["-static", "-s"]);
    let mut program = start(&mut scratch.command("./growing", &["busy"]));
    assert_refuses(
        recorder(&scratch, &program.pid(), ""),
        "no symbol for malloc",
    );
    assert_untouched(&scratch, &mut program);
}

#[test]
fn a_seccomp_filter_that_forbids_the_start_or_cannot_be_read() {
    let scratch = with_growing(&[]);
    scratch.compile("attach/confined.c", "confined", &[]);
    // The second is always about to wake, so its filter is never asked for.
    for (call, scenario) in [(MEMFD_CREATE, "idle"), (UNUSED_CALL, "busy")] {
        let mut program = start(&mut scratch.command("./confined", &[call, "./growing", scenario]));
        assert_refuses(recorder(&scratch, &program.pid(), ""), "seccomp filter");
        assert_untouched(&scratch, &mut program);
    }
}

#[test]
fn a_filter_that_ptally_shares_is_no_obstacle() {
    let scratch = with_growing(&[]);
    scratch.compile("attach/confined.c", "confined", &[]);
    let mut program =
        start(&mut scratch.command("./confined", &[UNUSED_CALL, "./growing", "busy"]));
    let mut confined = scratch.command("./confined", &[UNUSED_CALL, support::PTALLY]);
    let ptally =
        Running::start(confined.args(recorder(&scratch, &program.pid(), "--exact").get_args()));
    eventually("the hooks are in place", || {
        sql(&scratch, "select count(*) > 0 from heap_by_stack") == "1"
    });
    ask(&mut program, "g");
    detach(ptally);
    check_growth(&scratch, 1);
    assert_eq!(ask(&mut program, "c"), "same");
}
