//! What the tests of the binary tools share.

use crate::support::{PTALLY, Scratch, output, stdout_of, target_source};
use std::fs::{self, File};
use std::process::Command;

pub const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";

impl Scratch {
    /// A command from a line of words. `ptally` is ours, and `@NAME` is a target's source.
    pub fn line(&self, line: &str) -> Command {
        let mut words = line
            .split_whitespace()
            .map(|word| match word.strip_prefix('@') {
                Some(source) => target_source(source),
                None if word == "ptally" => PTALLY.into(),
                None => word.into(),
            });
        let mut command = self.command(words.next().unwrap(), &[]);
        command
            .args(words)
            .env_remove("DEBUGINFOD_URLS")
            .env("LC_ALL", "C");
        command
    }

    /// Runs lines that are separated by `;`, and returns what the last printed.
    pub fn run(&self, lines: &str) -> String {
        let outputs = lines.split(';').map(|line| stdout_of(&mut self.line(line)));
        outputs.reduce(|_, later| later).unwrap()
    }

    /// Runs a line with `input` as its stdin.
    pub fn feed(&self, line: &str, input: &str) -> String {
        fs::write(self.path("stdin"), input).unwrap();
        stdout_of(
            self.line(line)
                .stdin(File::open(self.path("stdin")).unwrap()),
        )
    }

    /// Runs a line that must fail with exit code 1, and returns its stderr.
    pub fn fail(&self, line: &str) -> String {
        let ran = output(&mut self.line(line));
        assert_eq!(ran.status.code(), Some(1), "{line}");
        String::from_utf8(ran.stderr).unwrap()
    }

    /// A symbol's address as LLVM's nm gives it, with `0x`.
    pub fn address_of(&self, file: &str, symbol: &str) -> String {
        let listing = self.run(&format!("llvm-nm {file}"));
        let is_named = |line: &&str| {
            line.split(' ')
                .nth(2)
                .is_some_and(|name| name.trim_start_matches('_') == symbol)
        };
        format!(
            "0x{}",
            listing
                .lines()
                .find(is_named)
                .expect(symbol)
                .split(' ')
                .next()
                .unwrap()
        )
    }

    /// Addresses all over `.text`, one a line.
    pub fn addresses_in(&self, file: &str, count: usize) -> String {
        let sections = self.run(&format!("objdump -h -j .text {file}"));
        let fields: Vec<_> = sections
            .split_whitespace()
            .skip_while(|&word| word != ".text")
            .collect();
        let (size, start) = (hex(fields[1]), hex(fields[2]));
        let mut random = ptally_fuzz::Random::new(1);
        (0..count)
            .map(|_| format!("{:#x}\n", start + random.below(size)))
            .collect()
    }
}

pub fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}

/// The line of a target's source that holds `text`.
pub fn line_of(source: &str, text: &str) -> usize {
    let source = fs::read_to_string(target_source(source)).unwrap();
    source.lines().position(|line| line.contains(text)).unwrap() + 1
}

/// What `addr2line -fips` must say about `marker` in inline_chain.c.
pub fn known_chain() -> String {
    let frame = |name| {
        format!(
            "{name} at inline_chain.c:{}\n",
            line_of("inline_chain.c", &format!("/* in {name} */"))
        )
    };
    ["inner", "middle", "outer"]
        .map(frame)
        .join(" (inlined by) ")
}

/// Fails at the first line that differs, without printing all the others.
#[track_caller]
pub fn assert_same_lines(ours: &str, theirs: &str, what: &str) {
    assert!(!theirs.is_empty(), "{what}: nothing to compare");
    for (number, (ours, theirs)) in (1..).zip(ours.lines().zip(theirs.lines())) {
        assert_eq!(ours, theirs, "{what}, line {number}");
    }
    assert_eq!(ours.lines().count(), theirs.lines().count(), "{what}");
}

/// Builds inline_chain.c as the Mach-O program `name`, with its dSYM.
pub fn build_macho(scratch: &Scratch, architecture: &str, name: &str) {
    scratch.run(&format!(
        "clang -target {architecture}-apple-macos11 -O2 -g -c @inline_chain.c -o {name}.o;
         ld64.lld-14 -arch {architecture} -platform_version macos 11.0 11.0 {name}.o -o {name};
         dsymutil {name}"
    ));
}

/// Builds inline_chain.c as `name`, stripped but for MiniDebugInfo. `full` keeps its symbols.
pub fn build_mini_debug_info(scratch: &Scratch, name: &str) {
    scratch.run(&format!(
        "gcc -O2 @inline_chain.c -o full; objcopy --only-keep-debug full mini; xz mini;
         objcopy --strip-all --add-section .gnu_debugdata=mini.xz full {name}"
    ));
}
