//! Cores of the programs whose holders are known.

use crate::native::known_c;
use crate::runtimes::{start_go, start_python};
use crate::support::{Scratch, assert_ends_cleanly, assert_near, stdout_of};
use crate::{Known, holders_of, objects, ptally};
use ptally_ledger::Explanation;
use ptally_process::core_file::CoreFile;
use std::path::Path;

fn text(path: &Path) -> String {
    path.to_str().unwrap().to_owned()
}

fn gcore(scratch: &Scratch, known: &Known) -> String {
    let pid = known.running.pid();
    stdout_of(
        scratch
            .command("gcore", &["-o", "dump", &pid])
            .env("DEBUGINFOD_URLS", ""),
    );
    text(&scratch.path(&format!("dump.{pid}")))
}

/// Where the system hands cores to a program, the kernel's cannot be had, and gdb's stands in.
fn crash(scratch: &Scratch, known: &mut Known) -> String {
    let pattern = std::fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    if !pattern.starts_with("core") {
        return gcore(scratch, known);
    }
    let pid = known.running.pid();
    let folder = std::fs::read_link(format!("/proc/{pid}/cwd")).unwrap();
    assert!(folder.starts_with(scratch.path("")), "{folder:?}");
    stdout_of(&mut scratch.command("prlimit", &["--core=unlimited", "--pid", &pid]));
    stdout_of(&mut scratch.command("kill", &["-ABRT", &pid]));
    known.running.finish();
    let mut files = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    text(
        &files
            .find(|path| {
                path.file_name()
                    .unwrap()
                    .to_str()
                    .unwrap()
                    .starts_with("core")
            })
            .unwrap(),
    )
}

fn ledger(source: &str) -> Explanation {
    let ledger =
        ptally_formats::json::read_ledger(&ptally(&["explain", "--json", source])).unwrap();
    assert_eq!(ledger.resident_under(""), ledger.rss);
    ledger
}

/// A core has no names of threads.
#[track_caller]
fn check(known: &Known, args: &[&str]) -> ptally_ledger::holders::Holders {
    let holders = holders_of(args);
    for (path, bytes) in known.paths() {
        let path = path.replace("threads/worker", "threads/(other threads)");
        assert!(
            holders.retained_under(&path) > 0,
            "{path}: {}",
            ptally(&[&["holders"], args].concat())
        );
        assert_near(&path, holders.retained_under(&path), bytes, 2.0);
    }
    holders
}

#[test]
fn cores_of_gdb_and_of_the_kernel_have_the_holders_and_the_heap_of_the_process() {
    for library in ["", "libjemalloc.so.2"] {
        let scratch = Scratch::new();
        let mut known = Known::start(
            known_c(&scratch, &[])
                .current_dir(scratch.path(""))
                .env("LD_PRELOAD", library),
        );
        let live = ledger(&known.running.pid());
        for core in [gcore(&scratch, &known), crash(&scratch, &mut known)] {
            eprintln!("{library} {core}");
            let holders = check(&known, &[&core]);
            assert_eq!(objects(&holders, "globals/g_list/node"), 10_000);
            let dumped = ledger(&core);
            assert_eq!((dumped.pid, &dumped.name), (live.pid, &live.name));
            assert_eq!(dumped.heaps[0].live, live.heaps[0].live);
            let notes = dumped.notes.concat();
            assert!(notes.contains("does not record residency"));
            // Most of this program's pages are zeros, which only holes tell from untouched ones.
            if !core.contains("dump.") && notes.contains("sparse") {
                assert_near(
                    "resident",
                    dumped.resident_under("heap"),
                    live.resident_under("heap"),
                    2.0,
                );
            }
            let map = ptally(&["map", &core]);
            assert!(
                map.contains("libc.so.6") && map.contains("stack: known"),
                "{map}"
            );
        }
    }
}

#[test]
fn cores_of_cxx_and_python_have_their_holders() {
    let scratch = Scratch::new();
    let program = scratch.compile("holders/known.cpp", "known", &["-O0"]);
    let mut known = Known::start(&mut scratch.command(program, &[]));
    let core = crash(&scratch, &mut known);
    assert_eq!(
        objects(&check(&known, &[&core]), "globals/g_sessions/Session"),
        5000
    );
    let known = start_python(Path::new("/usr/bin/python3"), &[]);
    check(&known, &[&gcore(&scratch, &known)]);
}

#[test]
fn a_core_of_rust_has_its_holders() {
    let scratch = Scratch::new();
    let mut known = Known::start(&mut crate::native::known_rust(&scratch));
    let core = crash(&scratch, &mut known);
    check(&known, &[&core]);
}

#[test]
fn a_core_of_go_has_its_holders() {
    let scratch = Scratch::new();
    let mut known = start_go(&scratch, Path::new("go"), "");
    let core = crash(&scratch, &mut known);
    // Its handler of the signal runs first, and allocates nothing.
    check(&known, &[&core]);
}

#[test]
fn a_core_may_be_compressed_or_truncated_and_its_program_elsewhere() {
    let scratch = Scratch::new();
    let mut known = Known::start(known_c(&scratch, &[]).current_dir(scratch.path("")));
    let core = crash(&scratch, &mut known);
    let whole = check(&known, &[&core]);
    for (packer, ending) in [("zstd", "zst"), ("lz4", "lz4"), ("xz", "xz")] {
        let packed = scratch.path(&format!("packed.{ending}"));
        let ran = crate::support::output(&mut scratch.command(packer, &["-1", "-c", &core]));
        std::fs::write(&packed, ran.stdout).unwrap();
        assert_eq!(
            holders_of(&[&text(&packed)]).entries,
            whole.entries,
            "{packer}"
        );
    }

    // Another build has taken its place, and it has another name.
    std::fs::create_dir_all(scratch.path("image/bin")).unwrap();
    std::fs::rename(scratch.path("known"), scratch.path("image/bin/renamed")).unwrap();
    known_c(&scratch, &["-O0"]);
    let nameless = holders_of(&[&core]);
    assert!(
        nameless
            .notes
            .concat()
            .contains("known that the core was made with"),
        "{:?}",
        nameless.notes
    );
    assert_eq!(nameless.retained_under("globals/g_list"), 0);
    assert_eq!(nameless.retained_under(""), whole.retained_under(""));
    assert_eq!(
        holders_of(&[&core, "--root", &text(&scratch.path("image"))]),
        whole
    );

    let bytes = std::fs::read(&core).unwrap();
    let refusal = |bytes: &[u8], command: &str| {
        std::fs::write(scratch.path("damaged"), bytes).unwrap();
        assert_ends_cleanly(&mut scratch.capped_ptally(&format!("{command} damaged")))
    };
    for command in ["explain", "map", "holders"] {
        assert!(
            refusal(&bytes[..200], command)
                .unwrap()
                .contains("truncated")
        );
        refusal(&bytes[..bytes.len() / 2], command);
    }
    let mut foreign = bytes.clone();
    foreign[18] = 21;
    assert!(
        refusal(&foreign, "explain")
            .unwrap()
            .contains("another processor")
    );
    // gdb writes its notes last, and the kernel the main thread's stack.
    if refusal(&bytes[..bytes.len() - (100 << 10)], "holders").is_none() {
        let partial = holders_of(&[&text(&scratch.path("damaged"))]);
        assert!(
            partial.notes.concat().contains("truncated"),
            "{:?}",
            partial.notes
        );
        assert_eq!(partial.retained_under("unreachable"), 0);
        assert_eq!(partial.retained_under(""), whole.retained_under(""));
    }
}

#[test]
fn fuzz_the_headers_and_notes_of_a_core() {
    let scratch = Scratch::new();
    let script = "echo '{}'; read -r _";
    let mut known = Known::start(&mut scratch.command("sh", &["-c", script]));
    let core = std::fs::read(crash(&scratch, &mut known)).unwrap();
    assert!(CoreFile::parse(Box::new(core.clone())).is_ok());
    let sample = ptally_fuzz::CoreSample::new(core);
    ptally_fuzz::run(60, |random| {
        let changes: Vec<_> = (0..8 * (1 + random.below(8)))
            .flat_map(|_| (random.word() as u16).to_le_bytes())
            .collect();
        if let Some(core) = sample.changed(&changes) {
            ptally_ledger::explain(&core, &Default::default());
            let _ = ptally_holders::find(&core, &());
        }
    });
}
