//! Java frames, against programs whose figures are known and against the JVM's own stack traces.

use crate::support::{
    Running, Scratch, assert_near, conda, eventually, output, stdout_of, target_source,
};
use crate::{Folded, record, sql};
use serde_json::Value;
use std::os::unix::fs::FileExt;

/// A collector whose loops have safepoints, however small the machine.
const G1: &str = "-XX:+UseG1GC";

fn compiled(class: &str) -> Scratch {
    let scratch = Scratch::new();
    let source = target_source(&format!("{class}.java"));
    stdout_of(scratch.command("javac", &["-d", "."]).arg(source));
    scratch
}

/// The `java` of each release but the system's.
fn later_releases() -> [String; 2] {
    ["jdk21", "jdk25"].map(|jdk| conda(jdk).join("bin/java").display().to_string())
}

#[track_caller]
fn assert_three_to_one(scratch: &Scratch, what: &str) {
    let cpu = Folded::of(scratch, "cpu");
    let [heavy, light] = ["heavy", "light"].map(|caller| {
        let calls = ["main", "measured", "round", caller, "spin"];
        let calls = calls.map(|method| format!("JavaBurners.{method}"));
        cpu.sum(&format!("[call stub];{}", calls.join(";")))
    });
    let share = heavy as f64 * 100.0 / (heavy + light) as f64;
    assert!((72.0..=78.0).contains(&share), "{what}: {heavy} to {light}");
    // While JDK 25 starts, the kernel's copy of the stack ends within one native frame.
    let cut = cpu.sum("[truncated]") - cpu.sum("[truncated];Threads::create_vm");
    assert!(cut * 50 <= cpu.sum(""), "{what}: {cut} in {:.6000}", cpu.0);
    assert!((heavy + light) * 2 > cpu.sum(""), "{what}: {:.6000}", cpu.0);
}

fn check_callers(java: &str) {
    let scratch = compiled("JavaBurners");
    for (flag, kind) in [
        ("-Xint", "interpreted"),
        ("-XX:-Inline", "jit"),
        ("-XX:-TieredCompilation", "jit"),
    ] {
        let command = [java, G1, "-Xbatch", flag, "JavaBurners", "1000"];
        record(&scratch, &[&["-e", "cpu"][..], &command].concat());
        assert_three_to_one(&scratch, &format!("{java} {flag}"));
        let busiest = "SELECT type, source_file, line_number / 2, language, origin FROM perf_sample \
            JOIN stack_profile_callsite c ON c.id = callsite_id \
            JOIN stack_profile_frame f ON f.id = frame_id \
            JOIN stack_profile_symbol USING (symbol_set_id) \
            GROUP BY 1, 2, 3 ORDER BY count(*) DESC LIMIT 1";
        // The loop has the lines 14 and 15.
        let expected = format!("{kind},JavaBurners.java,7,java,client");
        assert_eq!(sql(&scratch, busiest), [expected], "{java} {flag}");
    }
}

#[test]
fn interpreted_compiled_and_inlined_callers_get_their_shares() {
    check_callers("java");
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn callers_get_their_shares_in_later_releases() {
    later_releases().iter().for_each(|java| check_callers(java));
}

#[test]
fn the_agents_timers_get_java_frames_too() {
    let scratch = compiled("JavaBurners");
    for flag in ["-Xint", "-Xbatch"] {
        let command = ["java", G1, flag, "JavaBurners", "1000"];
        let engine = ["-e", "cpu", "--cpu-engine", "timers"];
        record(&scratch, &[&engine[..], &command].concat());
        // Timers tick too seldom for a share to be close.
        let cpu = Folded::of(&scratch, "cpu");
        cpu.assert_percent("JavaBurners.heavy;JavaBurners.spin", 40.0..=90.0);
        cpu.assert_percent("JavaBurners.light;JavaBurners.spin", 8.0..=40.0);
        cpu.assert_percent("[truncated]", 0.0..=2.0);
    }
}

#[test]
fn a_running_jvm_is_read_with_perf_events_and_with_ptrace() {
    let scratch = compiled("JavaBurners");
    let arguments = [G1, "-Xbatch", "JavaBurners", "600000", "wait"];
    let mut jvm = Running::start(&mut scratch.command("java", &arguments));
    assert_eq!(jvm.line(), "ready");
    drop(jvm.child.stdin.take());
    for engine in ["perf", "ptrace"] {
        // However busy the machine, until there are samples enough.
        for seconds in ["1s", "4s", "16s", "64s"] {
            let flags = ["-e", "cpu", "--cpu-engine", engine, "--duration", seconds];
            record(&scratch, &[&flags[..], &["-p", &jvm.pid()]].concat());
            if engine == "ptrace" || Folded::of(&scratch, "cpu").sum("") > 700 {
                break;
            }
        }
        match engine {
            "perf" => assert_three_to_one(&scratch, engine),
            _ => Folded::of(&scratch, "cpu").assert_percent("heavy;JavaBurners.spin", 1.0..=99.0),
        }
    }
}

/// Makes the running JVM `pid` say that it is of a release to come.
fn pretend_release_99(pid: &str) {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let first = maps
        .lines()
        .find(|row| row.ends_with("/libjvm.so"))
        .unwrap();
    let symbols =
        stdout_of(std::process::Command::new("nm").arg(first.rsplit(' ').next().unwrap()));
    let variable = symbols
        .lines()
        .find(|row| row.ends_with("_vm_major_versionE"));
    let address = |row: &str| u64::from_str_radix(row.split([' ', '-']).next().unwrap(), 16);
    let at = address(first).unwrap() + address(variable.unwrap()).unwrap();
    let memory = std::fs::File::options()
        .write(true)
        .open(format!("/proc/{pid}/mem"));
    memory.unwrap().write_all_at(&[99], at).unwrap();
}

#[test]
fn an_unknown_release_gets_a_note_and_the_names_of_the_map_that_it_writes_at_exit() {
    let scratch = compiled("JavaBurners");
    let flags = [
        "-XX:+UnlockDiagnosticVMOptions",
        "-XX:+DumpPerfMapAtExit",
        "-XX:+PreserveFramePointer",
    ];
    let mut java = scratch.command("java", &flags);
    let mut jvm = Running::start(java.args(["-Xbatch", "JavaBurners", "800", "wait"]));
    assert_eq!(jvm.line(), "ready");
    let pid = jvm.pid();
    pretend_release_99(&pid);
    let mut record = scratch.ptally(&["record", "-q", "-o", "r.ptally", "-e", "cpu", "-p", &pid]);
    let mut recorder = Running::start(&mut record);
    eventually("ptally samples", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", recorder.pid())).unwrap();
        let mut names = threads.flat_map(|it| std::fs::read_to_string(it?.path().join("comm")));
        names.any(|name| name == "ptally-cpu\n")
    });
    drop(jvm.child.stdin.take());
    assert!(jvm.finish().success() && recorder.finish().success());
    std::fs::remove_file(format!("/tmp/perf-{pid}.map")).unwrap();
    Folded::of(&scratch, "cpu").assert_percent("JavaBurners.", 40.0..=100.0);
    let notes = sql(&scratch, "SELECT text FROM note").concat();
    assert!(notes.contains("not of release 99"), "{notes}");
    let java_frames = "SELECT count(language) FROM stack_profile_symbol";
    assert_eq!(sql(&scratch, java_frames), ["0"]);
}

/// The Java frames with lines that led to `JavaLines.probe`, as that method writes them.
fn probed(stack: &[Value]) -> String {
    let is_probe = |frame: &&Value| frame["function"] == "JavaLines.probe";
    let frames = stack.iter().skip_while(|frame| !is_probe(frame));
    frames
        .filter(|frame| frame["module"].is_null() && frame["line"].is_u64())
        .map(|frame| format!("{}:{} ", frame["function"].as_str().unwrap(), frame["line"]))
        .collect()
}

fn check_lines(java: &str) {
    let scratch = compiled("JavaLines");
    for flag in ["-Xint", "-XX:TieredStopAtLevel=1", "-XX:-TieredCompilation"] {
        let mut trace = scratch.ptally(&["trace", "-k", "--json", "--seccomp", "-e", "write"]);
        trace.args(["--force", "-o", "calls", "--", java, flag, "-Xbatch"]);
        trace.args(["-XX:+UnlockDiagnosticVMOptions", "-XX:+ShowHiddenFrames"]);
        stdout_of(trace.args(["JavaLines", "traces"]));
        let read = |name| std::fs::read_to_string(scratch.path(name)).unwrap();
        let (calls, traces) = (read("calls"), read("traces"));
        let calls = calls.lines().filter(|call| call.contains("/traces>"));
        let ours: Vec<_> = calls
            .map(|call| serde_json::from_str::<Value>(call).unwrap())
            .inspect(|call| assert!(!call["stack"].to_string().contains("[truncated]")))
            .map(|call| probed(call["stack"].as_array().unwrap()))
            .collect();
        assert_eq!(ours.len(), 30);
        for (ours, its) in ours.iter().zip(traces.lines()) {
            assert_eq!(ours, its, "{java} {flag}");
        }
    }
}

#[test]
fn the_stacks_of_system_calls_equal_the_jvms_own_traces() {
    check_lines("java");
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn stacks_equal_the_traces_of_later_releases() {
    later_releases().iter().for_each(|java| check_lines(java));
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn a_virtual_thread_leads_to_its_carrier_before_and_after_it_yields() {
    let scratch = compiled("JavaVirtual");
    for java in later_releases() {
        record(&scratch, &["-e", "cpu", &java, "JavaVirtual"]);
        let cpu = Folded::of(&scratch, "cpu");
        let carried = |parts: [&str; 2]| cpu.sum_of_all(&["start_thread", parts[0], parts[1]]);
        let before = carried(["Continuation.enter;", "descend;JavaVirtual.burn"]);
        let after = carried([
            "Continuation.run;[frames in the Java heap];JavaVirtual.descend",
            "resumed;JavaVirtual.burn",
        ]);
        assert!(before > 0 && after > 0, "{:.6000}", cpu.0);
        assert!((before + after) * 50 >= cpu.sum("JavaVirtual.burn") * 49);
    }
}

/// The line of JavaLeaks.java that ends with `comment`.
fn line_of(comment: &str) -> usize {
    let source = std::fs::read_to_string(target_source("JavaLeaks.java")).unwrap();
    1 + source.lines().position(|it| it.ends_with(comment)).unwrap()
}

/// The bytes that `callee` allocated under that line.
fn allocated_under(scratch: &Scratch, comment: &str, callee: &str) -> u64 {
    let line = line_of(comment);
    let under = |name: &str, condition: &str| {
        format!(
            "{name}(id) AS (SELECT c.id FROM stack_profile_callsite c \
             JOIN stack_profile_frame f ON f.id = frame_id \
             JOIN stack_profile_symbol s USING (symbol_set_id) WHERE {condition} \
             UNION SELECT c.id FROM stack_profile_callsite c JOIN {name} ON parent_id = {name}.id)"
        )
    };
    let query = format!(
        "WITH RECURSIVE {}, {} SELECT coalesce(sum(size), 0) FROM heap_profile_allocation \
         WHERE size > 0 AND callsite_id IN line AND callsite_id IN callee",
        under(
            "line",
            &format!("source_file = 'JavaLeaks.java' AND line_number = {line}")
        ),
        under("callee", &format!("s.name = '{callee}'")),
    );
    sql(scratch, &query)[0].parse().unwrap()
}

fn check_native_memory(java: &str) {
    let scratch = compiled("JavaLeaks");
    let library = scratch.compile("java_leaks.c", "leaks.so", &["-shared", "-fPIC"]);
    let command = [java, "-Xbatch", "JavaLeaks", library.to_str().unwrap()];
    // Sampling errs by 2.8% on the smallest figure, at one standard deviation.
    for (mode, percent) in [("--exact", 0.0), ("--interval=2k", 15.0)] {
        record(&scratch, &[&["-e", "heap", mode][..], &command].concat());
        for (comment, callee, bytes) in [
            ("/ 5,000 calls", "Java_JavaLeaks_take", 5_000 * 500),
            ("/ 15,000 calls", "Java_JavaLeaks_take", 15_000 * 500),
            (
                "buffers",
                "jdk.internal.misc.Unsafe.allocateMemory0",
                20_000 * 1000,
            ),
        ] {
            let found = allocated_under(&scratch, comment, callee);
            // The first call of a native method also links it.
            let percent = if callee.contains('.') {
                percent + 0.1
            } else {
                percent
            };
            assert_near(&format!("{java} {mode} {comment}"), found, bytes, percent);
        }
        // By zlib's manual 256 KiB, and a few more for small objects.
        let deflaters = allocated_under(&scratch, "Deflaters", "java.util.zip.Deflater.init");
        assert_near("Deflaters", deflaters, 200 * (262 << 10), 3.0);
        let all = Folded::of(&scratch, "allocated");
        assert_eq!(all.sum_of_all(&["[truncated]", "JavaLeaks"]), 0);
    }
}

#[test]
fn native_memory_is_blamed_on_the_java_line_that_asked_for_it() {
    check_native_memory("java");
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn native_memory_is_blamed_in_later_releases() {
    (later_releases().iter()).for_each(|java| check_native_memory(java));
}

#[test]
fn the_first_screen_names_the_line_that_leaks_deflaters() {
    let scratch = compiled("JavaLeaks");
    let mut record = scratch.ptally(&["record", "-o", "r.ptally", "--", "java", "JavaLeaks"]);
    let screen = String::from_utf8(output(&mut record).stderr).unwrap();
    let place = format!("JavaLeaks.java:{} JavaLeaks.compress", line_of("Deflaters"));
    assert!(screen.contains(&place), "{screen}");
}
