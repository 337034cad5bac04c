//! One known instruction, found through every way of storing debug information.

use crate::helpers::{build_macho, build_mini_debug_info, hex, known_chain};
use crate::support::{Scratch, output};

/// Builds `a` by `build`, changes it by `then`, and looks up the marker.
#[track_caller]
fn check(build: &str, then: &str) {
    let scratch = Scratch::new();
    scratch.run(&format!("{build} -O2 -g @inline_chain.c -o a"));
    let marker = scratch.address_of("a", "marker");
    let answer = scratch.run(&format!("{then}; ptally addr2line -fipse a {marker}"));
    assert_eq!(answer, known_chain(), "{build}; {then}");
}

#[test]
fn every_dwarf_version() {
    for compiler in ["gcc", "clang"] {
        for flags in [
            "-gdwarf-2",
            "-gdwarf-3",
            "-gdwarf-4",
            "-gdwarf-5",
            "-gdwarf-5 -gdwarf64",
        ] {
            check(&format!("{compiler} {flags}"), "true");
        }
    }
}

#[test]
fn other_linkers_and_architectures() {
    check("gcc -flto", "true");
    check("gcc -static", "true");
    check(
        "clang -fuse-ld=lld -ffunction-sections -Wl,--gc-sections",
        "true",
    );
    check("aarch64-linux-gnu-gcc", "true");
    for target in ["i386-linux", "aarch64_be-linux", "powerpc-linux"] {
        check(
            &format!("clang -target {target} -fuse-ld=lld -nostdlib -static -Wl,-emain"),
            "true",
        );
    }
}

#[test]
fn files_that_are_not_yet_linked() {
    for compiler in [
        "gcc",
        "clang",
        "aarch64-linux-gnu-gcc",
        "clang -m32",
        "gcc -gz",
    ] {
        check(&format!("{compiler} -c"), "true");
    }
    let scratch = Scratch::new();
    scratch.run("gcc -O2 -g -c -ffunction-sections @inline_chain.c -o a");
    let marker = scratch.address_of("a", "marker");
    assert_eq!(
        scratch.run(&format!(
            "ptally addr2line -fipse a -j .text.outer {marker}"
        )),
        known_chain()
    );
    assert_eq!(
        scratch.run("ptally addr2line -fe a -j .text.outer 0xfff"),
        "??\n??:0\n"
    );
}

#[test]
fn compressed_sections() {
    for method in ["zlib", "zlib-gnu", "zstd"] {
        check(
            "gcc",
            &format!("objcopy --compress-debug-sections={method} a"),
        );
    }
}

#[test]
fn split_dwarf() {
    for compiler in ["gcc", "clang"] {
        for version in [4, 5] {
            check(
                &format!("{compiler} -gdwarf-{version} -gsplit-dwarf"),
                "true",
            );
        }
    }
    check(
        "gcc -gdwarf-4 -gsplit-dwarf",
        "dwp -e a; find . -name *.dwo -delete",
    );
    check(
        "clang -gdwarf-5 -gsplit-dwarf",
        "llvm-dwp -e a -o a.dwp; find . -name *.dwo -delete",
    );
}

#[test]
fn a_split_file_of_another_build_is_named_and_not_used() {
    let scratch = Scratch::new();
    scratch.run("gcc -O2 -g -gsplit-dwarf @inline_chain.c -o a; mv a old; gcc -O0 -g -gsplit-dwarf @inline_chain.c -o a");
    let ran = output(&mut scratch.line("ptally addr2line -ise old marker"));
    let innermost = known_chain()
        .lines()
        .next()
        .unwrap()
        .replace("inner at ", "");
    assert_eq!(String::from_utf8_lossy(&ran.stdout).trim(), innermost);
    assert!(String::from_utf8_lossy(&ran.stderr).contains("cannot find a-inline_chain.dwo"));
}

#[test]
fn dwz_files() {
    check("gcc", "cp a b; dwz -m shared a b");
    check("gcc", "cp a b; dwz --dwarf-5 -m shared a b");
}

#[test]
fn debug_links() {
    let split =
        "objcopy --only-keep-debug a a.debug; objcopy --strip-all --add-gnu-debuglink=a.debug a";
    check("gcc", split);
    check("gcc -Wl,--build-id=none", split);
    check("gcc", &format!("{split}; mkdir .debug; mv a.debug .debug"));
}

#[test]
fn a_debug_file_of_another_build_is_not_used() {
    for id in ["sha1", "none"] {
        let scratch = Scratch::new();
        scratch.run(&format!(
            "gcc -O2 -g -Wl,--build-id={id} @inline_chain.c -o a.debug"
        ));
        let marker = scratch.address_of("a.debug", "marker");
        let answer = scratch.run(&format!(
            "objcopy --strip-all --add-gnu-debuglink=a.debug a.debug a;
             gcc -O1 -g -Wl,--build-id={id} @inline_chain.c -o a.debug; ptally addr2line -fe a {marker}"
        ));
        assert_eq!(answer, "??\n??:0\n");
    }
}

#[test]
fn mini_debug_info() {
    let scratch = Scratch::new();
    build_mini_debug_info(&scratch, "a");
    let helper = hex(&scratch.address_of("full", "private_helper")) + 1;
    assert_eq!(
        scratch.run(&format!("ptally addr2line -fpe a {helper:x}")),
        "private_helper at inline_chain.c:?\n"
    );
}

#[test]
fn macho_with_dsym_thin_and_fat() {
    let scratch = Scratch::new();
    for architecture in ["x86_64", "arm64"] {
        build_macho(&scratch, architecture, architecture);
        for (file, named) in [("", ""), (".dSYM", ""), (".o", ".o")] {
            let marker = scratch.address_of(&format!("{architecture}{named}"), "marker");
            assert_eq!(
                scratch.run(&format!(
                    "ptally addr2line -fipse {architecture}{file} {marker}"
                )),
                known_chain()
            );
        }
        assert_eq!(
            scratch.run(&format!("ptally nm {architecture}")),
            scratch.run(&format!("llvm-nm {architecture}"))
        );
        assert!(
            scratch
                .run(&format!(
                    "ptally objdump --disassemble=_main {architecture}"
                ))
                .contains(" <_outer>\n")
        );
    }
    scratch.run(
        "llvm-lipo-14 -create x86_64 arm64 -output fat; mkdir -p fat.dSYM/Contents/Resources/DWARF;
         llvm-lipo-14 -create x86_64.dSYM/Contents/Resources/DWARF/x86_64 arm64.dSYM/Contents/Resources/DWARF/arm64
             -output fat.dSYM/Contents/Resources/DWARF/fat",
    );
    for architecture in ["x86_64", "arm64"] {
        let line = format!(
            "llvm-symbolizer -ps --obj=fat --default-arch={architecture} {}",
            scratch.address_of(architecture, "outer")
        );
        assert_eq!(scratch.run(&format!("ptally {line}")), scratch.run(&line));
    }
    assert!(
        scratch
            .run("ptally objdump -h fat")
            .contains("(for architecture arm64):     file format mach-o-arm64")
    );
}

#[test]
fn a_stripped_macho_function_does_not_take_its_neighbours_name() {
    let scratch = Scratch::new();
    build_macho(&scratch, "arm64", "a");
    let (helper, main) = (
        scratch.address_of("a", "private_helper"),
        scratch.address_of("a", "main"),
    );
    let answer = scratch.run(&format!(
        "llvm-strip -x a -o stripped; ptally addr2line -fpe stripped {helper} {main}"
    ));
    assert_eq!(answer, "?? ??:0\nmain at ??:?\n");
}
