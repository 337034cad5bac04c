//! Flags, line protocols, links and errors.

use crate::helpers::{assert_same_lines, known_chain};
use crate::support::{PTALLY, Running, Scratch};
use std::fs;
use std::io::Write;

fn program() -> (Scratch, String) {
    let scratch = Scratch::new();
    scratch.run("gcc -O2 -g -gdwarf-4 @inline_chain.c -o a.out");
    let marker = scratch.address_of("a.out", "marker");
    (scratch, marker)
}

#[test]
fn addr2line_takes_gnus_flags() {
    let (scratch, marker) = program();
    let start = scratch.address_of("a.out", "start");
    for flags in [
        "",
        "-f",
        "-aif",
        "-Cfipsa",
        "-ea.out -i -i",
        "--exe=a.out --functions --inlines --pretty --addresses --basenames --demangle",
    ] {
        let line =
            format!("addr2line {flags} {marker} {start} 0 ffffffffffffffff outer+4 nonsense");
        assert_same_lines(
            &scratch.run(&format!("ptally {line}")),
            &scratch.run(&line),
            &line,
        );
    }
    assert_eq!(
        scratch.run("ptally addr2line -f -j .text 4"),
        scratch.run("addr2line -f -j .text 4")
    );
}

#[test]
fn llvm_symbolizer_speaks_llvms_protocols() {
    let (scratch, _) = program();
    let (main, sink) = (
        scratch.address_of("a.out", "main"),
        scratch.address_of("a.out", "sink"),
    );
    let inlined = crate::helpers::hex(&scratch.address_of("a.out", "marker")) - 1;
    let requests = format!(
        "CODE a.out {main}\n\"a.out\" {inlined}\nDATA a.out {sink}\nDATA a.out 0\na.out 0\njunk\n"
    );
    for flags in [
        "",
        "--inlining -demangle=false",
        "-pas",
        "--output-style=GNU",
        "--output-style=JSON",
        "--verbose",
        "--functions=none",
        "--functions=short",
    ] {
        let line = format!("llvm-symbolizer {flags}");
        assert_same_lines(
            &scratch.feed(&format!("ptally {line}"), &requests),
            &scratch.feed(&line, &requests),
            &line,
        );
    }
    let line = format!("llvm-symbolizer --output-style=JSON --obj a.out {main} 0");
    assert_eq!(scratch.run(&format!("ptally {line}")), scratch.run(&line));
    assert!(
        scratch
            .feed("ptally llvm-symbolizer --output-style=JSON", "missing 1\n")
            .contains(r#""Error":{"Message":"No such file"#)
    );
}

#[test]
fn each_answer_comes_before_the_next_question() {
    let (scratch, marker) = program();
    for tool in [
        "addr2line -f",
        "llvm-symbolizer --output-style=GNU --no-inlines -f=short --obj=a.out",
    ] {
        let mut running = Running::start(&mut scratch.line(&format!("ptally {tool}")));
        for _ in 0..2 {
            // Half of the next question is no reason to hold the answer back.
            write!(running.child.stdin.as_mut().unwrap(), "{marker}\n ").unwrap();
            assert_eq!(running.line(), "inner");
            assert!(running.line().contains("inline_chain.c:"));
        }
    }
}

#[test]
fn links_run_the_tools_and_replace_nothing() {
    let (scratch, marker) = program();
    scratch.run("ptally links bin; ptally links bin");
    let addr2line = scratch.path("bin/addr2line");
    assert_eq!(
        scratch.run(&format!("{} -fips {marker}", addr2line.display())),
        known_chain()
    );

    scratch.run("mkdir other; ln -s /bin/true other/nm; cp a.out other/objdump");
    assert!(scratch.fail("ptally links other").contains("--force"));
    assert!(
        scratch
            .fail("ptally links --force other")
            .contains("is not a link")
    );
    assert_eq!(scratch.path("other").read_dir().unwrap().count(), 2);
    scratch.run("rm other/objdump; ptally links --force other");
    assert_eq!(
        scratch.path("other/nm").canonicalize().unwrap(),
        fs::canonicalize(PTALLY).unwrap()
    );
}

#[test]
fn bad_files_and_flags_are_named() {
    let (scratch, _) = program();
    let whole = fs::read(scratch.path("a.out")).unwrap();
    fs::write(scratch.path("cut"), &whole[..whole.len() / 2]).unwrap();
    fs::write(scratch.path("text"), "not a program").unwrap();
    scratch.run("touch empty; mkfifo pipe");
    for tool in ["addr2line 0 -e", "nm", "objdump -d"] {
        for (file, cause) in [
            ("cut", "the file is truncated"),
            ("text", "file format not recognized"),
            ("empty", "file format not recognized"),
            ("missing", "No such file"),
            ("pipe", "not an ordinary file"),
            (".", "not an ordinary file"),
        ] {
            let message = scratch.fail(&format!("ptally {tool} {file}"));
            assert!(
                message.contains(&format!("cannot read {file}: {cause}")),
                "{message}"
            );
        }
    }
    for tool in ["addr2line", "llvm-symbolizer", "nm", "objdump"] {
        assert!(
            scratch
                .fail(&format!("ptally {tool} --frobnicate"))
                .contains("'--frobnicate'")
        );
        assert!(
            scratch
                .run(&format!("ptally {tool} --help"))
                .contains("Examples:")
        );
    }
    assert!(
        scratch
            .fail("ptally addr2line -j .nowhere 0")
            .contains("cannot find section .nowhere")
    );
}

#[test]
fn corrupt_debug_information_is_reported_and_symbols_still_serve() {
    let (scratch, _) = program();
    fs::write(scratch.path("junk"), [0xee; 64]).unwrap();
    scratch.run("objcopy --update-section .debug_info=junk a.out");
    let ran = crate::support::output(&mut scratch.line("ptally addr2line -fp outer"));
    assert_eq!(String::from_utf8_lossy(&ran.stdout), "outer at ??:?\n");
    assert!(String::from_utf8_lossy(&ran.stderr).contains("the debug information is corrupt"));
}

#[test]
fn names_cannot_act_on_the_terminal() {
    let (scratch, _) = program();
    scratch.run("objcopy --strip-debug --redefine-sym outer=\x1b[2J a.out");
    for tool in ["nm", "objdump -dlt"] {
        let listing = scratch.run(&format!("ptally {tool}"));
        assert!(listing.contains("\\x1b[2J") && !listing.contains('\x1b'));
    }
}
