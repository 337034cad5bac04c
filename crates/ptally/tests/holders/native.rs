use crate::support::{Scratch, assert_near, stdout_of, target_source};
use crate::{Known, holders_of, objects, ptally};
use std::env::consts::ARCH;
use std::process::Command;

pub fn known_c(scratch: &Scratch, flags: &[&str]) -> Command {
    Command::new(scratch.compile("holders/known.c", "known", flags))
}

pub fn known_rust(scratch: &Scratch) -> Command {
    let mut build = scratch.command("rustc", &["--edition=2024", "-g"]);
    stdout_of(build.arg(target_source("holders/known.rs")));
    scratch.command(scratch.path("known"), &[])
}

/// Thread-local variables have their names only on x86-64.
fn start(command: &mut Command) -> Known {
    let mut known = Known::start(command);
    if ARCH != "x86_64" {
        let bytes = known.truth["threads/worker/t_buffer"].take();
        known.truth["threads/worker/thread-local"] = bytes;
    }
    known
}

#[test]
fn each_kind_of_root_holds_what_the_program_gave_it() {
    let scratch = Scratch::new();
    let known = start(&mut known_c(&scratch, &[]));
    let pid = known.running.pid();
    let resident = || {
        let totals = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
        totals
            .lines()
            .find(|line| line.starts_with("Rss:"))
            .unwrap()
            .to_owned()
    };
    let before = resident();
    for flags in [&[][..], &["--pause"]] {
        let holders = known.check(flags);
        assert_eq!(holders.retained_under(""), known.live_in_ledger());
        assert_eq!(objects(&holders, "globals/g_list/node"), 10_000);
        assert!(holders.retained_under("globals/g_list/node/payload") >= 10_000 * 200);
        assert_eq!(
            holders.sharers[0].roots,
            ["globals/g_left", "globals/g_right"]
        );
    }
    assert_eq!(resident(), before);
    let text = ptally(&["holders", &pid]);
    assert!(
        text.contains("is held by globals/g_list: 10,000 × node → payload\n"),
        "{text}"
    );
    assert!(
        text.contains("is shared by globals/g_left and globals/g_right."),
        "{text}"
    );
    assert!(text.lines().count() <= 35, "{text}");
}

#[test]
fn every_allocator_gives_the_same_holders() {
    let scratch = Scratch::new();
    let program = scratch.compile("holders/known.c", "known", &[]);
    let scudo = format!(
        "/usr/lib/llvm-14/lib/clang/14.0.6/lib/linux/libclang_rt.scudo_standalone-{ARCH}.so"
    );
    for library in [
        "libjemalloc.so.2",
        "libmimalloc.so.2",
        "libtcmalloc_minimal.so.4",
        &scudo,
    ] {
        eprintln!("{library}");
        let mut known = start(
            Command::new(&program)
                .env("LD_PRELOAD", library)
                // Otherwise it gives a page each to blocks that it picks at random.
                .env("SCUDO_OPTIONS", "GWP_ASAN_Enabled=false"),
        );
        // Its malloc_usable_size leaves out its rounding.
        if library == scudo {
            let holders = holders_of(&[&known.running.pid(), "--pause"]);
            for (path, bytes) in known.paths() {
                let found = holders.retained_under(path);
                assert!(
                    (bytes..bytes * 3 / 2).contains(&found),
                    "{path}: {found}, not {bytes}"
                );
            }
            known.truth = serde_json::json!({});
        }
        let holders = known.check(&["--pause"]);
        assert_eq!(holders.retained_under(""), known.live_in_ledger());
        assert_eq!(objects(&holders, "globals/g_list/node"), 10_000);
    }
}

#[test]
fn static_programs_have_their_holders_on_glibc_and_musl() {
    let scratch = Scratch::new();
    start(&mut known_c(&scratch, &["-static"])).check(&["--pause"]);
    let mut build = scratch.command("musl-gcc", &["-O1", "-g", "-static", "-o", "musl"]);
    stdout_of(build.arg(target_source("holders/known.c")));
    let known = start(&mut Command::new(scratch.path("musl")));
    let holders = holders_of(&[&known.running.pid(), "--pause"]);
    assert_eq!(objects(&holders, "globals/g_list/node"), 10_000);
    // Its malloc_usable_size leaves out its rounding.
    for (path, bytes) in known.paths() {
        let found = holders.retained_under(path);
        assert!(
            (bytes..bytes * 3 / 2).contains(&found),
            "{path}: {found}, not {bytes}"
        );
    }
}

/// The roots of `program` without its symbols, against its truth by the addresses of its symbols.
fn check_stripped(scratch: &Scratch, program: &str, variables: &[&str]) {
    let symbols = stdout_of(&mut scratch.command("nm", &[program]));
    stdout_of(&mut scratch.command("strip", &[program]));
    let known = Known::start(&mut Command::new(scratch.path(program)));
    let holders = holders_of(&[&known.running.pid()]);
    for variable in variables {
        let line = symbols
            .lines()
            .find(|line| line.ends_with(&format!(" {variable}")))
            .unwrap();
        let start = u64::from_str_radix(&line[..16], 16).unwrap();
        let words = if *variable == "g_sessions" { 3 } else { 1 };
        let held = |word: u64| {
            holders.retained_under(&format!("globals/{program}+{:#x}", start + 8 * word))
        };
        let truth = known.truth[format!("globals/{variable}")].as_u64().unwrap();
        assert_near(variable, (0..words).map(held).sum(), truth, 2.0);
    }
}

#[test]
fn without_symbols_a_root_is_a_module_and_an_offset() {
    let scratch = Scratch::new();
    scratch.compile("holders/known.c", "c", &[]);
    check_stripped(
        &scratch,
        "c",
        &["g_list", "g_table", "g_interior", "g_left", "g_right"],
    );
    scratch.compile("holders/known.cpp", "cpp", &["-O0"]);
    check_stripped(&scratch, "cpp", &["g_sessions"]);
}

#[test]
fn containers_of_cxx_fold_into_classes_and_fields() {
    let scratch = Scratch::new();
    let program = scratch.compile("holders/known.cpp", "known", &["-O0"]);
    // There the end of a vector is the start of another block.
    for library in ["", "libjemalloc.so.2"] {
        let known = Known::start(Command::new(&program).env("LD_PRELOAD", library));
        let holders = known.check(&["--pause"]);
        assert_eq!(objects(&holders, "globals/g_sessions/Session"), 5000);
        assert_near(
            "history",
            holders.retained_under("globals/g_sessions/Session/history"),
            5000 * 516,
            1.0,
        );
        assert_eq!(
            objects(&holders, "globals/shop::catalogue/items/shop::Item"),
            3000
        );
        assert!(
            holders.retained_under("globals/shop::catalogue/items/shop::Item/description")
                > 3000 * 300
        );
        assert!(
            holders.retained_under("globals/shop::catalogue/visitors/Session/history")
                >= 1000 * 512
        );
        assert!(objects(&holders, "unreachable/Ring") >= 1990);
    }
}

#[test]
fn statics_of_rust_have_their_fields() {
    let scratch = Scratch::new();
    let holders = Known::start(&mut known_rust(&scratch)).check(&["--pause"]);
    assert!(
        holders.retained_under("globals/known::CACHE/known::Page/body") >= 4000 * 700,
        "{holders:#?}"
    );
    assert!(
        holders.retained_under("globals/known::QUEUE/known::Page/body") >= 2000 * 400,
        "{holders:#?}"
    );
}

#[test]
fn the_keys_of_jemallocs_tree_share_no_block() {
    let scratch = Scratch::new();
    let program = scratch.compile("holders/aligned.c", "aligned", &[]);
    Known::start(Command::new(program).env("LD_PRELOAD", "libjemalloc.so.2")).check(&[]);
}
