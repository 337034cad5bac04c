//! Damaged files must cause no panic and no hang: in the readers, the unwinder or the commands.

use crate::helpers::{build_macho, build_mini_debug_info};
use crate::support::{Scratch, assert_ends_cleanly};
use ptally_binary::disasm::{Disassembler, Labels, Syntax};
use ptally_binary::{Architecture, Detail, Module, ObjectFile, demangle};
use ptally_fuzz::Random;
use ptally_os::Registers;
use ptally_recorder::modules::Modules;
use ptally_recorder::space::{AddressSpace, Mapping, NOW};
use ptally_recorder::unwind::{Code, CopiedStack, Start, Unwinder};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// One case in this many also goes through the commands, which cost far more than the library.
const COMMANDS_EVERY: u64 = 25;
const CASES_PER_FILE: u64 = 200;

/// The program `a`, and the file to damage while it is read.
struct Subject {
    scratch: Scratch,
    victim: PathBuf,
    whole: Vec<u8>,
    /// One is damaged at a time, so that a small table is hit as often as a large one.
    parts: Vec<Range<u64>>,
    /// Places in the code, and by how much the commands' addresses for them are lower.
    addresses: Vec<u64>,
    shift: u64,
}

impl Subject {
    /// Only headers are hit, and the sections that `is_hit` accepts.
    fn new(scratch: Scratch, victim: &str, is_hit: fn(&str) -> bool) -> Self {
        const HEADERS: u64 = 2048;
        let victim = scratch.path(victim);
        let whole = fs::read(&victim).unwrap();
        let len = whole.len() as u64;
        let sections = ObjectFile::open(&victim).unwrap().sections.into_iter();
        let sections =
            sections.filter(|section| section.stored && section.size > 0 && is_hit(&section.name));
        let mut parts = vec![0..64, 0..len.min(HEADERS), len.saturating_sub(HEADERS)..len];
        parts.extend(sections.flat_map(|section| {
            [section.size.min(128), section.size].map(|size| section.offset..section.offset + size)
        }));
        let file = ObjectFile::open(&scratch.path("a")).unwrap();
        let text = file.section(".text").unwrap();
        let addresses =
            (text.address..text.address + text.size).step_by(text.size as usize / 60 + 1);
        Self {
            scratch,
            victim,
            whole,
            parts,
            addresses: addresses.collect(),
            shift: text.shift,
        }
    }

    fn built(build: &str, victim: &str, is_hit: fn(&str) -> bool) -> Self {
        let scratch = Scratch::new();
        scratch.run(&build.replace("SOURCE", "-O2 -g @inline_chain.c -o a"));
        Self::new(scratch, victim, is_hit)
    }

    fn try_once(&self, random: &mut Random) {
        let (mut bytes, part) = (self.whole.clone(), random.pick(&self.parts));
        random.damage(&mut bytes[part.start as usize..part.end as usize]);
        if random.one_in(50) {
            bytes.truncate(random.index(bytes.len()));
        }
        fs::write(&self.victim, bytes).unwrap();
        let path = self.scratch.path("a");
        if let Ok(file) = ObjectFile::open(&path) {
            let module = Module::new(file, &path);
            self.addresses
                .iter()
                .for_each(|&address| drop(module.symbolize(address, Detail::DebugInfo)));
            Labels::new(&module).slot(self.addresses[0]);
            self.unwind(&path, random);
        }
        if random.one_in(COMMANDS_EVERY) {
            self.run_commands();
        }
    }

    /// Unwinds from each address, over a stack of return addresses, frame pointers and junk.
    fn unwind(&self, path: &Path, random: &mut Random) {
        const STACK_WORDS: u64 = 128;
        let (mut modules, mut space) = (Modules::default(), AddressSpace::default());
        let module = modules.open(path, None, [path.to_owned()]);
        space.map(
            Mapping {
                range: 0..1 << 40,
                module,
                bias: 0,
            },
            0,
        );
        let code = Code {
            space: &space,
            modules: &modules,
            time: NOW - 1,
        };
        let start = *random.pick(&[0, 1 << 46, u64::MAX - 8 * STACK_WORDS + 1]);
        let word = |random: &mut Random| match random.below(5) {
            0 | 1 => *random.pick(&self.addresses),
            2 | 3 => start + 8 * random.below(STACK_WORDS),
            _ => random.edge(),
        };
        let bytes: Vec<_> = (0..STACK_WORDS)
            .flat_map(|_| word(random).to_ne_bytes())
            .collect();
        let mut unwinder = Unwinder::default();
        for &address in &self.addresses {
            let mut registers = Registers(std::array::from_fn(|_| word(random)));
            registers.set(Registers::PROGRAM_COUNTER, address);
            let (kind, bytes) = (*random.pick(&[Start::Interrupted, Start::InCall]), &bytes);
            unwinder.unwind(
                &registers,
                kind,
                &mut CopiedStack { start, bytes },
                code,
                None,
            );
        }
    }

    fn run_commands(&self) {
        let stated = self.addresses.iter().map(|address| address - self.shift);
        let stated: Vec<_> = stated.map(|address| format!("{address:#x}")).collect();
        let stop = self.addresses[0] - self.shift + 0x400;
        for tool in [
            &format!("addr2line -Cfie a {}", stated.join(" ")),
            &format!("objdump -hdlStTC --stop-address={stop} a"),
            "nm -aClS a",
        ] {
            assert_ends_cleanly(&mut self.scratch.capped_ptally(tool));
        }
    }
}

fn check(subjects: &[Subject]) {
    ptally_fuzz::run(CASES_PER_FILE * subjects.len() as u64, |random| {
        random.pick(subjects).try_once(random);
    });
}

#[test]
fn fuzz_elf() {
    let builds = [
        "gcc SOURCE",
        "clang SOURCE",
        "gcc -gdwarf-2 -c SOURCE",
        "aarch64-linux-gnu-gcc -shared -fPIC SOURCE",
    ];
    check(&builds.map(|build| Subject::built(build, "a", |_| true)));
}

#[test]
fn fuzz_unwind_tables() {
    let builds = ["gcc SOURCE", "gcc -fno-asynchronous-unwind-tables SOURCE"];
    check(&builds.map(|build| Subject::built(build, "a", |name| name.contains("_frame"))));
}

#[test]
fn fuzz_compressed() {
    let scratch = Scratch::new();
    build_mini_debug_info(&scratch, "a");
    check(&[
        Subject::built("gcc -gz SOURCE", "a", |_| true),
        Subject::built(
            "gcc SOURCE; objcopy --compress-debug-sections=zstd a",
            "a",
            |_| true,
        ),
        Subject::new(scratch, "a", |name| name == ".gnu_debugdata"),
    ]);
}

#[test]
fn fuzz_split_and_shared() {
    let builds = [
        ("clang -gsplit-dwarf SOURCE", "inline_chain.dwo"),
        (
            "clang -gsplit-dwarf SOURCE; llvm-dwp -e a -o a.dwp",
            "a.dwp",
        ),
        ("gcc SOURCE; cp a b; dwz -m shared a b", "shared"),
    ];
    check(&builds.map(|(build, victim)| Subject::built(build, victim, |_| true)));
}

#[test]
fn fuzz_macho() {
    let [thin, with_dsym, fat] = [(); 3].map(|()| {
        let scratch = Scratch::new();
        build_macho(&scratch, "arm64", "a");
        scratch
    });
    build_macho(&fat, "x86_64", "b");
    fat.run("cp a thin; llvm-lipo-14 -create thin b -output a");
    check(&[
        Subject::new(thin, "a", |_| true),
        Subject::new(with_dsym, "a.dSYM/Contents/Resources/DWARF/a", |_| true),
        Subject::new(fat, "a", |_| false),
    ]);
}

#[test]
fn fuzz_go_tables() {
    let build = "go build -ldflags=-s -o a @go_frames/main.go";
    check(&[Subject::built(build, "a", |name| name == ".gopclntab")]);
}

#[test]
fn fuzz_disassembly() {
    let mut disassemblers = [
        (Architecture::X86_64, Syntax::Att),
        (Architecture::X86_64, Syntax::Intel),
        (Architecture::I386, Syntax::Att),
        (Architecture::Aarch64, Syntax::Att),
    ]
    .map(|(architecture, syntax)| Disassembler::new(architecture, syntax).unwrap());
    ptally_fuzz::run(500, |random| {
        for disassembler in &mut disassemblers {
            for _ in 0..200 {
                let code = [random.word(), random.word()]
                    .map(u64::to_le_bytes)
                    .concat();
                let code = &code[..=random.index(16)];
                let instruction = disassembler.decode(code, random.edge());
                assert!(
                    (1..=code.len()).contains(&instruction.size) && !instruction.text.is_empty(),
                    "{code:x?}"
                );
            }
        }
    });
}

#[test]
fn fuzz_demangling() {
    let listing = Scratch::new().run("nm -Dj /usr/lib/x86_64-linux-gnu/libstdc++.so.6");
    let names: Vec<_> = listing
        .lines()
        .filter(|name| name.starts_with("_Z"))
        .collect();
    ptally_fuzz::run(20_000, |random| {
        let [mut name, other] = [(); 2].map(|()| (*random.pick(&names)).to_owned());
        let (at, from) = (random.index(name.len()), random.index(other.len()));
        let piece = &other[from..other.len().min(from + 1 + random.index(8))];
        name.replace_range(at..=at, &piece.repeat(1 << random.below(4).pow(2)));
        if random.one_in(4) {
            name = format!("_{}", random.garble_text(&name[1..]));
        }
        assert!(!demangle::full(&name).is_empty(), "{name}");
        demangle::short(&name);
    });
}
