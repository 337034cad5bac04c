//! objdump and nm against GNU's.

use crate::helpers::{LIBC, assert_same_lines, hex};
use crate::support::Scratch;

const ARM: &str = "aarch64-linux-gnu-";

#[track_caller]
fn check(scratch: &Scratch, prefix: &str, line: &str) {
    assert_same_lines(
        &scratch.run(&format!("ptally {line}")),
        &scratch.run(&format!("{prefix}{line}")),
        line,
    );
}

/// Compares whole instructions. Labels are left out, since ours also come from debug files.
fn check_instructions(prefix: &str, line: &str) {
    let scratch = Scratch::new();
    let instructions = |line: &str| -> String {
        let listing = scratch.run(line);
        let instructions = listing.lines().filter(|line| line.starts_with(' '));
        instructions
            .flat_map(|line| [line.split('<').next().unwrap(), "\n"])
            .collect()
    };
    assert_same_lines(
        &instructions(&format!("ptally {line}")),
        &instructions(&format!("{prefix}{line}")),
        line,
    );
}

#[test]
fn all_of_libc_in_att_syntax() {
    check_instructions("", &format!("objdump -dz {LIBC}"));
}

#[test]
fn all_of_libc_in_intel_syntax() {
    check_instructions("", &format!("objdump -dz -M intel {LIBC}"));
}

#[test]
fn all_of_libc_on_aarch64() {
    check_instructions(ARM, "objdump -dz /usr/aarch64-linux-gnu/lib/libc.so.6");
}

#[test]
fn listings_are_gnus_to_the_byte() {
    for prefix in ["", ARM] {
        let scratch = Scratch::new();
        scratch.run(&format!("{prefix}gcc -O2 -g @inline_chain.c -o a; {prefix}gcc -O2 -g -c @inline_chain.c -o a.o; ar rc a.a a.o"));
        let outer = hex(&scratch.address_of("a", "outer"));
        let range = format!(
            "--start-address={outer:#x} --stop-address={}",
            hex(&scratch.address_of("a", "marker"))
        );
        for flags in [
            "-h",
            "-t",
            "-T",
            "-lS --disassemble=outer",
            "-d -j .plt",
            &format!("-dl --no-show-raw-insn {range}"),
        ] {
            check(&scratch, prefix, &format!("objdump {flags} a"));
        }
        check(&scratch, prefix, "objdump -h a.o a.a");
        for flags in [
            "",
            "-n -S --format=posix",
            "-D",
            "-u",
            "-gr",
            "--size-sort -S",
            "-A -td",
            "-p --defined-only",
        ] {
            check(&scratch, prefix, &format!("nm {flags} a"));
        }
        check(&scratch, prefix, "nm a.o a.a");
    }
}

#[test]
fn whole_programs_with_their_source() {
    let scratch = Scratch::new();
    scratch.run("gcc -O2 -g @inline_chain.c -o a; gcc -O2 -g -c @inline_chain.c -o a.o");
    for line in [
        "objdump -d a",
        "objdump -S a",
        "objdump -dl a",
        "objdump -dw -Mintel a",
        "objdump -dlSt a.o",
    ] {
        check(&scratch, "", line);
    }
}

#[test]
fn versions_of_dynamic_symbols() {
    for line in ["nm -D", "objdump -T"] {
        check(&Scratch::new(), "", &format!("{line} {LIBC}"));
    }
}

#[test]
fn cpp_names_are_demangled_as_gnu_does() {
    let scratch = Scratch::new();
    check(
        &scratch,
        "",
        "nm -DCp /usr/lib/x86_64-linux-gnu/libstdc++.so.6",
    );
    scratch.run("g++ -std=c++17 -O0 -c @many_inlines.cpp -o a.o");
    check(&scratch, "", "nm -Cp a.o");
}
