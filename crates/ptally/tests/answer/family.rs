//! Which process leads the answer of `record -p`, when the named one has children.

use crate::support::{Running, eventually};
use crate::*;
use std::io::Write;

/// The parent holds 20 MiB, and has a child of 90 MiB and a sibling of 20. Each acts on a line.
const FAMILY: &str = r#"
import os, subprocess, sys, time
def serve():
    kept = []
    for line in sys.stdin:
        word, *rest = line.split()
        if word == "tell":
            print(*rest, file=small.stdin, flush=True)
            small.stdout.readline()
        elif word == "grow":
            kept.append(b"x" * (30 << 20))
        else:
            until = time.process_time() + 0.3
            while time.process_time() < until:
                sum(range(10000))
        print("done", flush=True)
def start(*words):
    child = subprocess.Popen([sys.executable, __file__, *words], stdin=-1, stdout=-1, text=True)
    child.stdout.readline()
    return child
held = b"x" * (int(sys.argv[1]) << 20)
pids = []
if len(sys.argv) > 2:
    if sys.argv[2] == "forks":
        ready, tell = os.pipe()
        pids.append(os.fork())
        if not pids[0]:
            held = b"y" * (90 << 20)
            os.write(tell, b".")
            sys.exit(sys.stdin.read())
        os.read(ready, 1)
    else:
        large, small = start("90"), start("10")
        pids = [large.pid, small.pid]
print(os.getpid(), *pids, flush=True)
serve()
"#;

/// Records the family while it acts on `order`. Returns the pids, the parent's first, and the screen.
fn family(kind: &str, flags: &[&str], order: Option<&str>) -> (Vec<String>, String) {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("family.py"), FAMILY).unwrap();
    let mut parent =
        Running::start(&mut scratch.command("/usr/bin/python3", &["family.py", "20", kind]));
    let pids: Vec<_> = parent.line().split(' ').map(str::to_owned).collect();
    let mut command = scratch.ptally(&["record", "-o", "run.ptally", "-p", &pids[0]]);
    let screen = std::fs::File::create(scratch.path("screen")).unwrap();
    let mut recorder = Running::start(command.args(flags).stderr(screen));
    eventually("each has a ledger", || {
        let query = "select count(distinct upid) from ledger";
        let ran = output(&mut scratch.ptally(&["sql", "--csv", "run.ptally", query]));
        String::from_utf8_lossy(&ran.stdout).lines().nth(1) == Some(&pids.len().to_string())
    });
    if let Some(order) = order {
        writeln!(parent.child.stdin.as_mut().unwrap(), "{order}").unwrap();
        assert_eq!(parent.line(), "done");
    }
    stdout_of(&mut scratch.command("kill", &["-s", "TERM", &recorder.pid()]));
    assert!(recorder.finish().success());
    let said = std::fs::read_to_string(scratch.path("screen")).unwrap();
    let said = said.split_once("\n\n").unwrap().1.to_owned();
    let report = run(&scratch, "report run.ptally");
    assert_eq!(said.lines().next(), report.lines().next());
    if flags.is_empty() {
        let (verdict, diff) = (
            said.lines().next().unwrap(),
            run(&scratch, "diff run.ptally --json"),
        );
        let diff: serde_json::Value = serde_json::from_str(&diff).unwrap();
        let title = diff["after"]["title"].as_str().unwrap();
        let mut named = pids.iter().map(|pid| format!("(pid {pid})"));
        let lead = named.find(|pid| verdict.contains(pid)).unwrap();
        assert!(title.contains(&lead), "{verdict}: {title}");
    }
    (pids, said)
}

#[test]
fn what_grew_leads_and_else_the_named_process_unless_it_is_a_master() {
    for (kind, order, lead, other, relation) in [
        ("spawns", Some("grow"), 0, 1, "was named, and grew the most"),
        ("spawns", Some("tell grow"), 2, 1, "is a child of"),
        ("spawns", None, 0, 1, "the process that was named."),
        ("forks", None, 1, 0, "and the largest"),
    ] {
        let (pids, said) = family(kind, &[], order);
        let lines: Vec<_> = said.lines().collect();
        let lead = format!("(pid {})", pids[lead]);
        assert!(lines[0].contains(&lead), "{said}");
        assert_eq!(lines[0].matches("(pid ").count(), 1, "{said}");
        assert_eq!(lines[0].contains(" grew from "), order.is_some(), "{said}");
        assert!(lines[1].contains(relation), "{said}");
        let way = format!("--process {}`", pids[other]);
        assert!(lines[1].contains(&way), "{said}");
        let root = lines.iter().find(|line| line.contains("100.0%  RSS of"));
        assert!(root.unwrap().contains(&lead), "{said}");
    }
}

#[test]
fn with_only_cpu_samples_time_leads_and_the_busy_child_is_named() {
    let (pids, said) = family("spawns", &["-e", "cpu"], Some("tell burn"));
    let lines: Vec<_> = said.lines().collect();
    let busy = format!("(pid {})", pids[2]);
    assert!(lines[0].contains("the most CPU time"), "{said}");
    assert!(lines[0].contains(&busy), "{said}");
    assert!(lines[1].contains("is a child of"), "{said}");
    assert!(lines[3].starts_with("CPU samples, by function"), "{said}");
    let mut roots = lines.iter().filter(|line| line.contains("RSS of"));
    assert!(roots.all(|root| root.contains(&busy)), "{said}");
}
