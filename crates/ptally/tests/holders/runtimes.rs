use crate::support::{Running, Scratch, assert_near, conda, stdout_of, target_source};
use crate::{Known, holders_of, objects};
use std::path::Path;
use std::process::Command;

pub fn start_python(python: &Path, args: &[&str]) -> Known {
    let mut command = Command::new(python);
    Known::start(
        command
            .arg(target_source("holders/known.py"))
            .args(args)
            .env("OPENBLAS_NUM_THREADS", "1"),
    )
}

/// That of the thread with the most. Python names its threads from 3.14 on.
fn thread_name(holders: &ptally_ledger::holders::Holders) -> &str {
    let threads = holders
        .roots()
        .into_iter()
        .filter(|(root, _)| root.starts_with("threads/"));
    threads
        .max_by_key(|&(_, bytes)| bytes)
        .unwrap()
        .0
        .split('/')
        .nth(1)
        .unwrap()
}

fn check_python(python: &Path, args: &[&str]) {
    let known = start_python(python, args);
    let holders = known.check(&["--pause"]);
    assert_eq!(holders.retained_under(""), known.live_in_ledger());
    assert_eq!(objects(&holders, "python/__main__/CACHE/dict/Session"), 400);
    let shared = &holders.sharers[0];
    assert_eq!(
        shared.roots,
        ["python/__main__/LEFT", "python/__main__/RIGHT"]
    );
    assert_near("shared", shared.retained, 1_500_000, 2.0);
    // Only the collector's lists lead to these.
    assert_near(
        "cycles",
        holders.retained_under("unreachable/list"),
        100 * 20_100,
        2.0,
    );
    assert_near(
        "locals",
        holders.retained_under(&format!(
            "threads/{}/locals/work.batch",
            thread_name(&holders)
        )),
        100 * 30_040,
        2.0,
    );
}

#[test]
fn globals_of_the_systems_python_hold_objects_and_numpys_memory() {
    check_python(Path::new("/usr/bin/python3"), &["numpy"]);
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn globals_of_each_python_hold_their_objects() {
    for version in ["3.9", "3.10", "3.12", "3.13", "3.14"] {
        eprintln!("{version}");
        check_python(&conda(&format!("pythons/{version}/bin/python3")), &[]);
    }
}

#[test]
fn the_cache_of_a_gunicorn_worker_is_named_first() {
    let scratch = Scratch::new();
    let application = format!(
        "import flask\napp = flask.Flask(__name__)\n\
         class Profile:\n    def __init__(self): self.app, self.photo = app, bytes(20000)\n\
         CACHE = {{f'{}{{n}}': Profile() for n in range(500)}}\n\
         import os; print(os.getpid(), flush=True)\n",
        crate::SECRET
    );
    std::fs::write(scratch.path("shop.py"), application).unwrap();
    let mut server = Running::start(
        &mut scratch.command("/usr/bin/gunicorn", &["-b", "unix:shop.sock", "shop:app"]),
    );
    let text = crate::ptally(&["holders", &server.line()]);
    stdout_of(Command::new("kill").args(["-INT", &server.pid()]));
    server.finish();
    assert!(
        text.contains("is held by python/shop/CACHE: dict → 500 × Profile → photo → 500 × bytes\n"),
        "{text}"
    );
}

pub fn start_go(scratch: &Scratch, go: &Path, link_flags: &str) -> Known {
    let mut build = Command::new(go);
    build
        .args(["build", "-buildvcs=false", "-ldflags", link_flags, "-o"])
        .arg(scratch.path("known"));
    stdout_of(
        build
            .current_dir(target_source("holders/go_holders"))
            .env("CGO_ENABLED", "0"),
    );
    Known::start(
        scratch
            .command(scratch.path("known"), &[])
            .env("GOTRACEBACK", "crash")
            .stderr(std::process::Stdio::null()),
    )
}

fn check_go(go: &Path) {
    let known = start_go(&Scratch::new(), go, "");
    let holders = known.check(&["--pause"]);
    assert_near(
        "live",
        holders.retained_under(""),
        known.live_in_ledger(),
        0.1,
    );
    assert_eq!(
        objects(&holders, "globals/main.sessions/main.Session"),
        10_000
    );
    assert_eq!(
        holders.retained_under("globals/main.sessions/main.Session/history"),
        10_000 * 512
    );
    assert!(holders.retained_under("globals/main.store/pages") >= 1000 * 3000);

    let stripped = start_go(&Scratch::new(), go, "-s -w");
    let holders = holders_of(&[&stripped.running.pid(), "--pause"]);
    let roots = holders.roots();
    let (root, &bytes) = roots.iter().max_by_key(|(_, bytes)| **bytes).unwrap();
    assert!(root.starts_with("globals/known+0x"), "{roots:?}");
    assert_near(
        root,
        bytes,
        stripped.truth["globals/main.sessions"].as_u64().unwrap(),
        2.0,
    );
}

#[test]
fn variables_and_goroutines_of_the_systems_go_hold_their_objects() {
    check_go(Path::new("go"));
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn variables_and_goroutines_of_a_recent_go_hold_their_objects() {
    check_go(&conda("go/bin/go"));
}

#[test]
fn a_class_or_a_slot_that_input_named_is_neither_shown_nor_saved() {
    const SCRIPT: &str = "import sys
word = sys.argv[1]
def make(name, slot):
    made = type(name, (), {'__slots__': (slot,)})
    all = [made() for _ in range(2000)]
    for one in all: setattr(one, slot, bytes(1000))
    return all
ASCII, OTHER = make(word + 'type', word + 'slot'), make(word + '\\xe9', word + '\\xe8')
WRITTEN = make('Written', 'payload')
print(flush=True)
sys.stdin.read()";
    let scratch = Scratch::new();
    let arguments = ["-c", SCRIPT, crate::SECRET];
    let mut program = Running::start(&mut scratch.command("/usr/bin/python3", &arguments));
    program.line();
    let holders = ["holders", &program.pid(), "--all", "-o", "saved.ptally"];
    let text = stdout_of(&mut scratch.ptally(&holders));
    for name in ["× (class named at run time)", "× Written", "payload"] {
        assert!(text.contains(name), "{name}: {text}");
    }
    assert!(!text.contains(crate::SECRET), "{text}");
    let file = std::fs::read(scratch.path("saved.ptally")).unwrap();
    assert!(!String::from_utf8_lossy(&file).contains(crate::SECRET));
}
