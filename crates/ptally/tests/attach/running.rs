//! What is recorded of a process that runs already.

use super::*;

/// Attaches to `pid`, has `program` grow once, and detaches.
fn record_growth(scratch: &Scratch, program: &mut Running, pid: &str) {
    let ptally = attach(scratch, pid, 1);
    assert_eq!(ask(program, "g"), "done");
    detach(ptally);
    check_growth(scratch, 1);
    assert_eq!(ask(program, "c"), "same");
}

#[test]
fn totals_are_exact_and_older_blocks_have_a_row() {
    let scratch = with_growing(&["-DPLUG_IN=\"./plug_in.so\"", "-ldl", "-Wl,-z,now"]);
    let mut program = start(&mut scratch.command("./growing", &["busy"]));
    let pid = program.pid();
    let ptally = attach(&scratch, &pid, 1);
    assert_eq!(ask(&mut program, "c"), "patched");
    ask(&mut program, "g");
    ask(&mut program, "l");
    detach(ptally);
    check_growth(&scratch, 1);
    let live = folded(&scratch, "live");
    assert_eq!(total(&live, "main;busy;serve;plug_in"), 2468, "{live}");
    assert!(
        live.contains(";by_libc;") && !live.contains("truncated"),
        "{live}"
    );
    assert_eq!(total(&folded(&scratch, "mapped"), "by_mmap"), 1 << 20);
    let threads = "select count(*) from thread where upid = 0 and not is_main_thread";
    assert_eq!(sql(&scratch, threads), "3");

    let ledger = stdout_of(&mut scratch.ptally(&["explain", RECORDING, "--json"]));
    let ledger: serde_json::Value = serde_json::from_str(&ledger).unwrap();
    let mut entries = ledger["entries"].as_array().unwrap().iter();
    let earlier = entries.find(|entry| entry["path"] == "heap/live/earlier");
    let earlier = earlier.unwrap()["resident"].as_u64().unwrap();
    support::assert_near("earlier", earlier, 4094 * 4000, 2.0);

    // The second time, the agent is there already.
    record_growth(&scratch, &mut program, &pid);
}

#[test]
fn other_allocators_and_c_libraries_give_the_same_totals() {
    let scratch = Scratch::new();
    let builds: [(&str, &[&str]); 7] = [
        (
            "cc",
            &["-no-pie", "-Wl,--no-as-needed", "-l:libjemalloc.so.2"],
        ),
        ("cc", &["-Wl,--no-as-needed", "-l:libmimalloc.so.2"]),
        ("cc", &["-Wl,--no-as-needed", "-l:libtcmalloc_minimal.so.4"]),
        ("cc", &["-l:libjemalloc_pic.a", "-lm"]),
        ("cc", &["-static"]),
        ("musl-gcc", &[]),
        ("musl-gcc", &["-static"]),
    ];
    for (compiler, flags) in builds {
        eprintln!("{compiler} {flags:?}");
        compile_with(&scratch, compiler, flags);
        let mut program = start(&mut scratch.command("./growing", &["busy"]));
        let pid = program.pid();
        record_growth(&scratch, &mut program, &pid);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "scripts/test-conda runs it"]
fn other_releases_of_glibc_give_the_same_totals() {
    for version in ["2.17", "2.28", "2.34", "2.39"] {
        eprintln!("{version}");
        let flags = support::glibc_flags(version);
        let mut flags: Vec<_> = flags.iter().map(String::as_str).collect();
        let scratch = Scratch::new();
        scratch.compile(
            "attach/plug_in.c",
            "plug_in.so",
            &[&flags[..], &["-shared", "-fPIC"]].concat(),
        );
        flags.extend(["-DPLUG_IN=\"./plug_in.so\"", "-ldl"]);
        scratch.compile("attach/growing.c", "growing", &flags);
        let mut program = start(&mut scratch.command("./growing", &["busy"]));
        let ptally = attach(&scratch, &program.pid(), 1);
        ask(&mut program, "g");
        ask(&mut program, "l");
        detach(ptally);
        check_growth(&scratch, 1);
        let live = folded(&scratch, "live");
        assert_eq!(total(&live, "serve;plug_in"), 2468, "{live}");
    }
}

/// Where the kernel puts it there at all, that is so in about one start of a hundred.
#[test]
#[ignore = "scripts/test-conda runs it"]
fn the_vdso_may_lie_between_the_segments_of_an_old_loader() {
    let flags = support::glibc_flags("2.17");
    let scratch = Scratch::new();
    scratch.compile(
        "attach/growing.c",
        "growing",
        &flags.each_ref().map(String::as_str),
    );
    let begin = || start(&mut scratch.command("./growing", &["busy"]));
    let is_between = |program: &Running| {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", program.pid())).unwrap();
        (maps.find("/ld-")..maps.rfind("/ld-")).contains(&maps.find("[vdso]"))
    };
    let found = std::iter::repeat_with(begin).take(600).find(is_between);
    let mut program = found.unwrap_or_else(begin);
    let ptally = attach(&scratch, &program.pid(), 1);
    ask(&mut program, "g");
    detach(ptally);
    check_growth(&scratch, 1);
}

#[test]
fn operator_new_counts_once_and_may_throw() {
    let scratch = Scratch::new();
    for allocator in ["-lc", "-l:libjemalloc.so.2", "-l:libtcmalloc_minimal.so.4"] {
        scratch.compile(
            "attach/throwing.cpp",
            "throwing",
            &["-Wl,--no-as-needed", allocator],
        );
        let mut program = start(&mut scratch.command("./throwing", &[]));
        let ptally = attach(&scratch, &program.pid(), 1);
        assert_eq!(ask(&mut program, ""), "caught", "{allocator}");
        detach(ptally);
        let totals = ["live", "allocated"].map(|metric| total(&folded(&scratch, metric), "by_new"));
        assert_eq!(totals, [777, 1777], "{allocator}");
    }
}

#[test]
fn forked_workers_are_attached_with_their_idle_master() {
    let scratch = with_growing(&[]);
    let mut program = start(&mut scratch.command("./growing", &["master"]));
    assert_eq!(program.line(), "ready");
    let ptally = attach(&scratch, &program.pid(), 2);
    assert_eq!([ask(&mut program, "g"), program.line()], ["done"; 2]);
    detach(ptally);
    check_growth(&scratch, 2);
    let split = "select count(distinct upid) from ledger_timeline where path = 'heap/live/earlier'";
    assert_eq!(sql(&scratch, split), "2");
    assert_eq!([ask(&mut program, "c"), program.line()], ["same"; 2]);
}

#[test]
fn a_process_in_other_namespaces_with_an_empty_root_is_reached() {
    let scratch = with_growing(&["-static"]);
    let contained = [
        "--map-root-user",
        "--mount",
        "--pid",
        "--net",
        "--ipc",
        "--fork",
        "--kill-child",
    ];
    let mut unshare = scratch.command("unshare", &contained);
    let mut program = start(unshare.args(["--root=.", "/growing", "busy"]));
    let pid = stdout_of(Command::new("pgrep").args(["-P", &program.pid()]));
    record_growth(&scratch, &mut program, pid.trim());
    let query = "select pid from heap_by_stack join process using (upid) where live = 3000000";
    assert_eq!(sql(&scratch, query), pid.trim());
}

#[test]
fn an_exec_ends_the_image_and_is_listed() {
    let scratch = with_growing(&[]);
    let mut program = start(&mut scratch.command("./growing", &["busy"]));
    let ptally = attach(&scratch, &program.pid(), 1);
    let input = program.child.stdin.as_mut().unwrap();
    input.write_all(b"x\n").unwrap();
    eventually("the exec is noticed", || {
        sql(
            &scratch,
            "select name from process where heap_unseen like '%exec%'",
        ) == "cat"
    });
    detach(ptally);
    assert_eq!(ask(&mut program, "echo"), "echo");
}

#[test]
fn turnover_is_no_growth_and_older_python_objects_are_earlier() {
    const SCRIPT: &str = "import sys, time
small = [bytes(95) for _ in range(160 << 10)]
large = [b'x' * (64 << 10) for _ in range(640)]
print('ready', flush=True)
sys.stdin.readline()
del large[320:]
for n in range(160):
    large[n] = b'y' * ((64 << 10) + n % 2)
    time.sleep(.02)
print('done', flush=True)
sys.stdin.read()";
    let scratch = Scratch::new();
    let mut program = start(&mut scratch.command("/usr/bin/python3", &["-c", SCRIPT]));
    let ptally = Running::start(&mut recorder(&scratch, &program.pid(), "--exact"));
    eventually("it is attached", || {
        let attached = "select count(*) from metadata where name = 'heap_attached_ts'";
        let walked = "select count(*) > 0 from ledger where reason = 'periodic'";
        [attached, walked].map(|query| sql(&scratch, query)) == ["1", "1"]
    });
    assert_eq!(ask(&mut program, ""), "done");
    detach(ptally);
    let report = stdout_of(&mut scratch.ptally(&["report", RECORDING]));
    let is_near = |after: &str, mib: f64| {
        let figure = report.split_once(after).and_then(|(_, rest)| {
            let (number, _) = rest.split_once(" MiB")?;
            number.parse::<f64>().ok()
        });
        figure.is_some_and(|figure| (figure - mib).abs() < mib / 10.0)
    };
    assert!(is_near("shrank by ", 20.0), "{report}");
    assert!(is_near("MiB. ", 10.0), "{report}");
    // 10 MiB of large objects, 20 MiB of small ones, their list, and the interpreter's own.
    assert!(is_near("of RSS at the end, ", 33.5), "{report}");
    assert!(
        !report.contains("never freed") && !report.contains("grows"),
        "{report}"
    );
}
