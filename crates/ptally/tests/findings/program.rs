//! A program that wastes memory in a known way, and what the kernel says it holds.

use crate::support::{PTALLY, Running, Scratch, at_rest, stdout_of, target_source};
use ptally_ledger::Explanation;
use std::env::consts::ARCH;
use std::io::Write;
use std::process::Command;

/// How to start one of the programs in tests/targets/wasteful.
#[derive(Clone)]
pub struct Program {
    source: &'static str,
    mode: &'static str,
    flags: &'static [&'static str],
    environment: Vec<(String, String)>,
}

pub fn c(mode: &'static str) -> Program {
    Program::new("wasteful.c", mode)
}

pub fn java(mode: &'static str, flags: &'static [&'static str]) -> Program {
    Program {
        flags,
        ..Program::new("Wasteful.java", mode)
    }
}

impl Program {
    pub fn new(source: &'static str, mode: &'static str) -> Self {
        Self {
            source,
            mode,
            flags: &[],
            environment: Vec::new(),
        }
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    pub fn on(self, library: &str) -> Self {
        let path = std::path::Path::new(&format!("/usr/lib/{ARCH}-linux-gnu")).join(library);
        assert!(
            path.exists(),
            "{path:?} is missing; scripts/test installs it"
        );
        self.with("LD_PRELOAD", path.to_str().unwrap())
    }

    pub fn on_jemalloc(self, options: &str) -> Self {
        self.on("libjemalloc.so.2").with("MALLOC_CONF", options)
    }

    pub fn on_scudo(self, options: &str) -> Self {
        let folder = "/usr/lib/llvm-14/lib/clang/14.0.6/lib/linux";
        let library = format!("{folder}/libclang_rt.scudo_standalone-{ARCH}.so");
        self.on(&library).with("SCUDO_OPTIONS", options)
    }

    /// Builds it in `scratch`, unless it is there, and returns the words that run it.
    fn words(&self, scratch: &Scratch) -> Vec<String> {
        let name = format!("wasteful/{}", self.source);
        let source = target_source(&name).to_str().unwrap().to_owned();
        let build = |made: &str, program: &str, args: &[&str]| {
            if !scratch.path(made).exists() {
                stdout_of(scratch.command(program, args).arg(&source));
            }
        };
        let program: &[&str] = match self.source.rsplit('.').next().unwrap() {
            "c" => {
                build(
                    "wasteful",
                    "cc",
                    &["-g", "-fno-builtin", "-pthread", "-o", "wasteful"],
                );
                &["./wasteful"]
            }
            "go" => {
                build("wasteful", "go", &["build", "-o", "wasteful"]);
                &["./wasteful"]
            }
            "java" => {
                build("Wasteful.class", "javac", &["-d", "."]);
                &[
                    &["java", "-XX:TieredStopAtLevel=1"],
                    self.flags,
                    &["Wasteful"],
                ]
                .concat()
            }
            "py" => &["python3", &source],
            _ => &["ruby", &source],
        };
        let variables = (self.environment.iter()).map(|(name, value)| format!("{name}={value}"));
        let words = program
            .iter()
            .chain([&self.mode])
            .map(|&word| word.to_owned());
        variables.chain(words).collect()
    }

    pub fn start(&self, scratch: &Scratch, more: &[&str]) -> Started {
        let mut running = Running::start(
            scratch
                .command("env", &[])
                .args(self.words(scratch))
                .args(more),
        );
        let held = running.line().parse().unwrap();
        Started { running, held }
    }

    /// The last ledger of a recording of it.
    pub fn recorded(&self, scratch: &Scratch, more: &[&str]) -> Explanation {
        let mut record = scratch.ptally(&[
            "record", "--exact", "--force", "-o", "r.ptally", "--", "env",
        ]);
        stdout_of(record.args(self.words(scratch)).args(more));
        ledger(&mut scratch.ptally(&["explain", "--json", "r.ptally"]))
    }
}

pub struct Started {
    running: Running,
    /// What it has written to files in memory and to sockets.
    held: u64,
}

impl Started {
    pub fn pid(&self) -> String {
        self.running.pid()
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.running.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.running.line();
    }

    pub fn ledger(&self) -> Explanation {
        explain(&self.pid())
    }

    /// All its memory, in RSS or not, by the kernel's count and its own.
    pub fn memory(&self) -> u64 {
        let field = |file: &str, key: &str| {
            let text = std::fs::read_to_string(format!("/proc/{}/{file}", self.pid())).unwrap();
            let value = text
                .lines()
                .find_map(|line| line.strip_prefix(key))
                .unwrap();
            value.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
        };
        field("smaps_rollup", "Rss:") + field("status", "VmPTE:") + self.held
    }
}

pub fn explain(pid: &str) -> Explanation {
    at_rest(pid, || {
        ledger(Command::new(PTALLY).args(["explain", "--json", pid]))
    })
}

/// Reads a ledger, and checks what holds for all findings.
fn ledger(explain: &mut Command) -> Explanation {
    let mut ledger = ptally_formats::json::read_ledger(&stdout_of(explain)).unwrap();
    // The machine's own cgroup is no part of any case.
    (ledger.findings).retain(|found| found.kind != ptally_ledger::FindingKind::NearLimit);
    let in_rss = ledger
        .findings
        .iter()
        .filter(|found| !found.rows.is_empty());
    assert!(in_rss.map(|found| found.bytes).sum::<u64>() <= ledger.rss);
    let savings = ledger.findings.iter().filter_map(|found| found.saves);
    assert!(savings.rev().is_sorted(), "{:#?}", ledger.findings);
    ledger
}
