//! Go's allocation sites, read from outside, beside `go tool pprof` on the program's own profile.

use crate::support::{Running, Scratch, conda, eventually, output, stdout_of, target_source};
use std::collections::BTreeMap;
use std::path::Path;

const FUNCTIONS: [&str; 3] = ["main.inlined", "main.name", "main.drop"];

fn build(scratch: &Scratch, go: &Path, flags: &[&str]) {
    let mut build = scratch.command(go, &["build", "-buildvcs=false"]);
    build.args(flags).arg("-o").arg(scratch.path("app"));
    stdout_of(
        build
            .current_dir(target_source("go_sites"))
            .env("CGO_ENABLED", "0"),
    );
}

/// The bytes of each of [`FUNCTIONS`], with its callees.
fn by_pprof(scratch: &Scratch, index: &str) -> [u64; 3] {
    let index = format!("-sample_index={index}");
    let words = [
        "tool",
        "pprof",
        "-top",
        "-unit=B",
        "-nodefraction=0",
        &index,
        "own.pb.gz",
    ];
    let top = stdout_of(&mut scratch.command("go", &words));
    FUNCTIONS.map(|name| {
        let mut rows = top
            .lines()
            .map(|row| row.split_whitespace().collect::<Vec<_>>());
        let row = rows.find(|row| row.get(5) == Some(&name));
        row.map_or(0, |row| row[3].trim_end_matches('B').parse().unwrap())
    })
}

fn folded(scratch: &Scratch, metric: &str) -> BTreeMap<String, u64> {
    let words = [
        "export", "r.ptally", "--format", "folded", "--metric", metric,
    ];
    let text = String::from_utf8(output(&mut scratch.ptally(&words)).stdout).unwrap();
    let rows = text.lines().filter_map(|line| line.rsplit_once(' '));
    rows.map(|(stack, bytes)| (stack.to_owned(), bytes.parse().unwrap()))
        .collect()
}

/// Whether the recording has what `pprof` has, but for its rounding.
fn agrees(scratch: &Scratch, metric: &str, truth: [u64; 3]) -> bool {
    let stacks = folded(scratch, metric);
    FUNCTIONS.iter().zip(truth).all(|(name, truth)| {
        let through = stacks.iter().filter(|(stack, _)| stack.contains(name));
        through.map(|(_, bytes)| bytes).sum::<u64>().abs_diff(truth) < 100
    })
}

fn check(go: &Path, flags: &[&str], is_launched: bool) {
    let scratch = Scratch::new();
    build(&scratch, go, flags);
    let record = ["record", "-q", "-o", "r.ptally"];
    let mut program = Running::start(&mut match is_launched {
        true => scratch.ptally(&[&record[..], &["--", "./app", "own.pb.gz"]].concat()),
        false => scratch.command("./app", &["own.pb.gz"]),
    });
    program.line();
    let uptime = std::fs::read_to_string("/proc/uptime").unwrap();
    let (collected, _) = uptime.split_once(' ').unwrap();
    let attach = || Running::start(scratch.ptally(&record).args(["-p", &program.pid()]));
    let attached = (!is_launched).then(attach);
    let live = by_pprof(&scratch, "inuse_space");
    assert!(live[0] > 20 << 20 && live[2] == 0, "{live:?}");
    eventually("the profile is read", || agrees(&scratch, "live", live));
    // An earlier walk is of a moment at which the garbage was still there.
    eventually("it is walked after its collection", || {
        let query = format!("SELECT max(ts) > {collected} * 1e9 AS late FROM ledger");
        output(&mut scratch.ptally(&["sql", "--csv", "r.ptally", &query])).stdout == b"late\n1\n"
    });
    drop(program.child.stdin.take());
    assert!(program.finish().success());
    assert!(attached.is_none_or(|mut recorder| recorder.finish().success()));

    assert!(agrees(&scratch, "live", live));
    assert!(agrees(
        &scratch,
        "allocated",
        by_pprof(&scratch, "alloc_space")
    ));
    let budget = output(&mut scratch.ptally(&["check", "r.ptally", "--max", "peak=1G"]));
    let said = String::from_utf8_lossy(&budget.stdout);
    assert!(
        said.contains("UNKNOWN") && said.contains("Go's own profile"),
        "{said}"
    );
    let report = stdout_of(&mut scratch.ptally(&["report", "r.ptally"]));
    assert!(report.contains("main.go:20"), "{report}");
    // The answer may be about the peak, at which garbage leads. At the end there is none.
    let at_end = stdout_of(&mut scratch.ptally(&["report", "r.ptally", "--metric", "live"]));
    let first = at_end.lines().find(|line| line.contains("main.go:"));
    assert!(
        first.is_some_and(|it| it.contains("main.go:20")),
        "{at_end}"
    );
    let whole = "runtime.goexit;runtime.main;main.main;main.remember;main.inlined";
    let stacks = folded(&scratch, "live");
    assert!(stacks.contains_key(whole), "{stacks:?}");
    let query = "SELECT DISTINCT name, line_number * (origin = 'client'), origin FROM stack_profile_symbol \
        WHERE name IN ('main.inlined', 'strings.Repeat') AND language = 'go' ORDER BY name";
    let symbols = stdout_of(&mut scratch.ptally(&["sql", "--csv", "r.ptally", query]));
    let rows: Vec<_> = symbols.lines().skip(1).collect();
    assert_eq!(
        rows,
        ["main.inlined,20,client", "strings.Repeat,0,built-in"]
    );
}

#[test]
fn a_launched_stripped_program_agrees_with_pprof() {
    check(Path::new("go"), &["-ldflags", "-s -w"], true);
}

#[test]
fn a_running_program_agrees_with_pprof() {
    check(Path::new("go"), &["-ldflags", "-s -w"], false);
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn a_recent_go_agrees_with_pprof_when_position_independent() {
    check(
        &conda("go/bin/go"),
        &["-buildmode=pie", "-ldflags", "-s -w"],
        true,
    );
}

#[test]
fn a_profile_that_the_linker_switched_off_is_not_taken_for_an_empty_heap() {
    let scratch = Scratch::new();
    let source = "package main\nimport \"os\"\nvar kept []byte\n\
        func main() { REMEDY; kept = make([]byte, 64<<20); os.Stdin.Read(kept) }\n";
    let record = |source: String, is_done: &dyn Fn(&str) -> bool| {
        std::fs::write(scratch.path("main.go"), source).unwrap();
        stdout_of(&mut scratch.command("go", &["build", "-o", "app", "main.go"]));
        let _ = std::fs::remove_file(scratch.path("r.ptally"));
        let words = ["record", "-q", "-o", "r.ptally", "--", "./app"];
        let mut program = Running::start(&mut scratch.ptally(&words));
        let mut said = String::new();
        eventually("the recording tells", || {
            let words = [
                "export", "r.ptally", "--format", "folded", "--metric", "live",
            ];
            let ran = output(&mut scratch.ptally(&words));
            said = String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap();
            is_done(&said)
        });
        drop(program.child.stdin.take());
        assert!(program.finish().success());
        said
    };
    let said = record(source.replace("REMEDY", ""), &|said| {
        said.contains("profile is off")
    });
    let remedy = said.split('`').nth(1).unwrap();
    let fixed = source
        .replace("REMEDY", remedy)
        .replace("\"os\"", "(\"os\"; \"runtime\")");
    record(fixed, &|said| said.contains("main.main 67108864"));
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn the_variables_are_found_in_arm_code_as_the_symbols_have_them() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("main.go"), "package main\nfunc main() {}\n").unwrap();
    let mut build = scratch.command(conda("go/bin/go"), &["build", "-o", "app", "main.go"]);
    stdout_of(build.env("GOARCH", "arm64"));
    let path = scratch.path("app");
    let module = ptally_binary::Module::open(std::fs::File::open(&path).unwrap(), &path).unwrap();
    let found = module.go_profile_variables().unwrap();
    let address = |name| module.symbol(name).unwrap().address;
    assert_eq!(
        [found.buckets, found.rate],
        ["runtime.mbuckets", "runtime.MemProfileRate"].map(address)
    );
}
