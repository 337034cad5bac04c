//! Programs that ptally starts, and that no loader gives the agent to.

use super::*;

#[test]
fn static_and_musl_programs_have_the_totals_of_a_dynamic_one() {
    let scratch = Scratch::new();
    let builds: [(&str, &[&str]); 6] = [
        ("cc", &[]),
        ("cc", &["-static"]),
        ("cc", &["-static-pie"]),
        ("cc", &["-static", "-ljemalloc", "-lm"]),
        ("musl-gcc", &[]),
        ("musl-gcc", &["-static"]),
    ];
    for (compiler, flags) in builds {
        eprintln!("{compiler} {flags:?}");
        compile_with(&scratch, compiler, flags);
        let mut ptally = scratch.ptally(&["record", "-q", "--force", "--exact", "-o", RECORDING]);
        stdout_of(ptally.args(["--", "./growing", "at_once"]));
        check_growth(&scratch, 1);
        assert_eq!(total(&folded(&scratch, "allocated"), "main"), 4096 * 4000);
        let live = folded(&scratch, "live");
        assert!(live.contains("grow;by_libc"), "{live}");
        let unseen = "select count(*) from process where heap_unseen is not null";
        assert_eq!(sql(&scratch, unseen), "0");
    }
}

#[test]
fn a_static_program_keeps_its_status_and_outlives_its_recording() {
    let scratch = with_growing(&["-static"]);
    let record = |flags: &[&str]| {
        let mut ptally =
            scratch.ptally(&["record", "-q", "--force", "-e", "heap", "-o", RECORDING]);
        ptally.args(flags);
        ptally
    };
    assert_eq!(output(&mut record(&["./growing"])).status.code(), Some(1));
    let mut program = start(&mut record(&["--duration", "200ms", "./growing", "busy"]));
    eventually("the recording is complete", || {
        sql(
            &scratch,
            "select int_value from metadata where name = 'complete'",
        ) == "1"
    });
    assert_eq!(ask(&mut program, "g"), "done");
    drop(program.child.stdin.take());
    assert!(program.finish().success());
}
