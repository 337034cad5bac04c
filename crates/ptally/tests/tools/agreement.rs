//! 20,000 addresses in each compiler's output, against llvm-symbolizer and GNU addr2line.

use crate::helpers::{LIBC, assert_same_lines};
use crate::support::Scratch;

const ADDRESSES: usize = 20_000;

fn check(build: &str) {
    let scratch = Scratch::new();
    scratch.run(build);
    let addresses = scratch.addresses_in("a", ADDRESSES);
    let ask = |line: &str| scratch.feed(line, &addresses);

    let llvm = "llvm-symbolizer --no-demangle -a --obj=a";
    let (ours, theirs) = (ask(&format!("ptally {llvm}")), ask(llvm));
    assert_eq!(ours.lines().count(), theirs.lines().count());
    // LLVM does not read the symbol table of a separate debug file.
    let is_stripped = scratch.path("a").is_symlink();
    for (ours, theirs) in ours.split("\n\n").zip(theirs.split("\n\n")) {
        assert!(
            ours == theirs || is_stripped && theirs.contains("\n??\n"),
            "{ours}\n{theirs}"
        );
    }

    let ours = answers(&ask("ptally addr2line -aife a"));
    let gnu = answers(&ask("addr2line -aife a"));
    let llvm = answers(&ask(&format!("{llvm} --output-style=GNU")));
    // Without the symbol table, LLVM names the outermost frame from the debug information too.
    let described = answers(&ask(
        "llvm-symbolizer -a --obj=a --output-style=GNU --functions=short",
    ));
    assert_eq!(ours.len(), ADDRESSES);
    for (index, ours) in ours.iter().enumerate() {
        let peers = [&gnu[index], &llvm[index], &described[index]];
        let agrees = |line: usize| {
            peers
                .iter()
                .any(|peer| peer.len() == ours.len() && peer[line] == ours[line])
        };
        assert!(
            (0..ours.len()).all(agrees),
            "{build}: {ours:?} is none of {peers:?}"
        );
    }
    assert!(
        ours.iter().filter(|lines| lines.len() > 2).count() > ADDRESSES / 20,
        "too little inlining to test"
    );
}

/// Each address's lines, in one spelling: a line that is not known is 0, and discriminators go.
fn answers(text: &str) -> Vec<Vec<String>> {
    let line = |line: &str| {
        line.split(" (discriminator")
            .next()
            .unwrap()
            .replace(":?", ":0")
    };
    text.split("\n0x")
        .map(|answer| answer.lines().skip(1).map(line).collect())
        .collect()
}

#[test]
fn gcc_c_with_a_compressed_debug_file() {
    check(&format!("ln -s {LIBC} a"));
}

#[test]
fn gcc_cpp() {
    check("g++ -std=c++17 -O2 -g @many_inlines.cpp -o a");
}

#[test]
fn clang_cpp() {
    check("clang++ -std=c++17 -O2 -g @many_inlines.cpp -o a");
}

#[test]
fn rustc() {
    check("rustc -O -g @many_inlines.rs -o a");
}

#[test]
fn go() {
    check("go build -o a @go_frames/main.go");
}

#[test]
fn split_and_shared_debug_information_says_what_the_plain_does() {
    let scratch = Scratch::new();
    let build = |flags: &str| {
        scratch.run(&format!(
            "g++ -std=c++17 -O1 -g {flags} @many_inlines.cpp -o a"
        ))
    };
    build("");
    let addresses = scratch.addresses_in("a", ADDRESSES);
    let ask = || scratch.feed("ptally addr2line -aife a", &addresses);
    let plain = ask();
    scratch.run("cp a b; dwz -m shared a b");
    assert_same_lines(&ask(), &plain, "dwz");
    build("-gsplit-dwarf");
    assert_same_lines(&ask(), &plain, "split");
}
