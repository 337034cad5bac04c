//! Damaged files must cause no panic and no hang. `PTALLY_MUTATIONS` sets the seeds per file.

use crate::helpers::{Random, build_macho, build_mini_debug_info};
use crate::support::{Scratch, output};
use ptally_binary::disasm::{Disassembler, Labels, Syntax};
use ptally_binary::{Architecture, Module, ObjectFile, demangle};
use std::ops::Range;
use std::{fs, panic};

/// One seed in this many also goes through the commands, which cost far more than the library.
const COMMANDS_EVERY: u64 = 25;

fn seeds() -> u64 {
    std::env::var("PTALLY_MUTATIONS").map_or(200, |count| count.parse().unwrap())
}

/// Damages one of `parts`, so that a small table is hit as often as a large one.
fn mutate(whole: &[u8], parts: &[Range<u64>], seed: u64) -> Vec<u8> {
    let mut random = Random(seed);
    let mut bytes = whole.to_vec();
    let part = &parts[random.below(parts.len() as u64) as usize];
    for _ in 0..=random.below(6) {
        let at = (part.start + random.below(part.end - part.start)) as usize;
        let run = at..bytes.len().min(at + (1 << random.below(4)));
        match random.below(4) {
            0 => bytes[run].fill([0, 0x7f, 0x80, 0xff][random.below(4) as usize]),
            1 => bytes[at] ^= 1 << random.below(8),
            _ => bytes[at] = random.below(256) as u8,
        }
    }
    if random.below(50) == 0 {
        bytes.truncate(random.below(whole.len() as u64) as usize);
    }
    bytes
}

/// Damages `victim` while `a` is read. Only the sections that `is_hit` accepts, and headers.
fn check(scratch: &Scratch, victim: &str, is_hit: fn(&str) -> bool) {
    const HEADERS: u64 = 2048;
    let (path, victim) = (scratch.path("a"), scratch.path(victim));
    let whole = fs::read(&victim).unwrap();
    let len = whole.len() as u64;
    let sections = ObjectFile::open(&victim).unwrap().sections.into_iter();
    let sections =
        sections.filter(|section| section.stored && section.size > 0 && is_hit(&section.name));
    let mut parts = vec![0..64, 0..len.min(HEADERS), len.saturating_sub(HEADERS)..len];
    parts.extend(sections.flat_map(|section| {
        [section.size.min(128), section.size].map(|size| section.offset..section.offset + size)
    }));

    let file = ObjectFile::open(&path).unwrap();
    let text = file.section(".text").unwrap();
    let addresses: Vec<_> = (0..text.size)
        .step_by(text.size as usize / 60 + 1)
        .map(|at| text.address + at)
        .collect();
    let stated: Vec<_> = addresses
        .iter()
        .map(|address| format!("{:#x}", address - text.shift))
        .collect();
    let stop = text.address - text.shift + 0x400;
    for seed in 0..seeds() {
        fs::write(&victim, mutate(&whole, &parts, seed)).unwrap();
        let read = panic::catch_unwind(|| {
            let module = Module::new(ObjectFile::open(&path).ok()?, &path);
            addresses
                .iter()
                .for_each(|&address| drop(module.symbolize(address)));
            Labels::new(&module).slot(addresses[0])
        });
        assert!(read.is_ok(), "seed {seed}");
        if seed % COMMANDS_EVERY != 0 {
            continue;
        }
        let lookup = format!("addr2line -Cfie a {}", stated.join(" "));
        for tool in [
            &lookup,
            &format!("objdump -hdlStTC --stop-address={stop} a"),
            "nm -aClS a",
        ] {
            let ran = output(&mut scratch.line(&format!("timeout 120 ptally {tool}")));
            assert!(
                matches!(ran.status.code(), Some(0 | 1)),
                "seed {seed}, {tool}: {}",
                String::from_utf8_lossy(&ran.stderr)
            );
        }
    }
}

fn check_build(build: &str, victim: &str) {
    let scratch = Scratch::new();
    scratch.run(&build.replace("SOURCE", "-O2 -g @inline_chain.c -o a"));
    check(&scratch, victim, |_| true);
}

#[test]
fn elf() {
    for build in [
        "gcc SOURCE",
        "clang SOURCE",
        "gcc -gdwarf-2 -c SOURCE",
        "aarch64-linux-gnu-gcc -shared -fPIC SOURCE",
    ] {
        check_build(build, "a");
    }
}

#[test]
fn compressed() {
    check_build("gcc -gz SOURCE", "a");
    check_build("gcc SOURCE; objcopy --compress-debug-sections=zstd a", "a");
    let scratch = Scratch::new();
    build_mini_debug_info(&scratch, "a");
    check(&scratch, "a", |name| name == ".gnu_debugdata");
}

#[test]
fn split_and_shared() {
    check_build("clang -gsplit-dwarf SOURCE", "inline_chain.dwo");
    check_build(
        "clang -gsplit-dwarf SOURCE; llvm-dwp -e a -o a.dwp",
        "a.dwp",
    );
    check_build("gcc SOURCE; cp a b; dwz -m shared a b", "shared");
}

#[test]
fn macho() {
    let scratch = Scratch::new();
    build_macho(&scratch, "arm64", "a");
    build_macho(&scratch, "x86_64", "b");
    scratch.run("cp a thin");
    check(&scratch, "a", |_| true);
    scratch.run("cp thin a");
    check(&scratch, "a.dSYM/Contents/Resources/DWARF/a", |_| true);
    scratch.run("llvm-lipo-14 -create thin b -output a");
    check(&scratch, "a", |_| false);
}

#[test]
fn go() {
    let scratch = Scratch::new();
    scratch.run("go build -ldflags=-s -o a @go_frames/main.go");
    check(&scratch, "a", |name| name == ".gopclntab");
}

#[test]
fn any_bytes_disassemble() {
    let mut random = Random(0);
    for (architecture, syntax) in [
        (Architecture::X86_64, Syntax::Att),
        (Architecture::X86_64, Syntax::Intel),
        (Architecture::I386, Syntax::Att),
        (Architecture::Aarch64, Syntax::Att),
    ] {
        let mut disassembler = Disassembler::new(architecture, syntax).unwrap();
        for _ in 0..500 * seeds() {
            let code = [random.below(u64::MAX), random.below(u64::MAX)]
                .map(u64::to_le_bytes)
                .concat();
            let code = &code[..=random.below(16) as usize];
            let instruction = disassembler.decode(code, random.below(u64::MAX));
            assert!(
                (1..=code.len()).contains(&instruction.size) && !instruction.text.is_empty(),
                "{code:x?}"
            );
        }
    }
}

#[test]
fn any_name_demangles() {
    let listing = Scratch::new().run("nm -Dj /usr/lib/x86_64-linux-gnu/libstdc++.so.6");
    let names: Vec<_> = listing
        .lines()
        .filter(|name| name.starts_with("_Z"))
        .collect();
    let mut random = Random(0);
    for _ in 0..100 * seeds() {
        let [mut name, other] =
            [(); 2].map(|()| names[random.below(names.len() as u64) as usize].to_owned());
        let (at, from) = (
            random.below(name.len() as u64) as usize,
            random.below(other.len() as u64) as usize,
        );
        let piece = &other[from..other.len().min(from + 1 + random.below(8) as usize)];
        name.replace_range(at..=at, &piece.repeat(1 << random.below(4).pow(2)));
        assert!(!demangle::full(&name).is_empty(), "{name}");
        demangle::short(&name);
    }
}
