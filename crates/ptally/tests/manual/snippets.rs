//! The blocks of code and configuration, each given to the program that it is for.

use crate::support::{PTALLY, Running, Scratch, eventually, in_project, output, stdout_of};
use crate::{pages_with, ptally};
use std::fs;

/// Records `./program` and returns its ledger with its owners.
fn explained(scratch: &Scratch, flags: &str) -> String {
    stdout_of(&mut ptally(
        scratch,
        "record -q --exact -o run.ptally -- ./program",
    ));
    stdout_of(&mut ptally(
        scratch,
        &format!("explain run.ptally --json{flags}"),
    ))
}

/// The bytes of the owner `path`.
fn owned(explained: &str, path: &str) -> Option<u64> {
    let ledger: serde_json::Value = serde_json::from_str(explained).unwrap();
    let mut rows = ledger["owners"]["rows"].as_array()?.iter();
    rows.find(|row| row["path"] == path)?["bytes"].as_u64()
}

/// Builds `manual_owners.c` around the manual's C. Definitions go before `main`, and the rest in it.
fn with_c_program() -> Scratch {
    let (scratch, code) = (Scratch::new(), pages_with("c").remove(0).1);
    let (before, rest) = code.split_once("static ").unwrap();
    let (definition, after) = rest.split_once("\n}\n").unwrap();
    fs::write(
        scratch.path("definitions.h"),
        format!("static {definition}\n}}\n"),
    )
    .unwrap();
    fs::write(scratch.path("statements.h"), format!("{before}{after}")).unwrap();
    let include = format!("-I{}", in_project("crates/reporter/include").display());
    scratch.compile("manual_owners.c", "program", &[&include, "-I.", "-Werror"]);
    scratch
}

#[test]
fn the_c_examples_and_the_rules_give_their_owners() {
    let scratch = with_c_program();
    fs::write(scratch.path("my.rules"), pages_with("rules").remove(0).1).unwrap();
    let ledger = explained(&scratch, " --rules my.rules");
    assert_eq!(
        owned(&ledger, "js/realm(a.example)/self-hosted"),
        Some(1000)
    );
    assert_eq!(owned(&ledger, "db/cache"), Some(4096));
    assert_eq!(owned(&ledger, "plugins/parsing"), Some(3000));
}

#[test]
fn the_rust_examples_give_their_owner() {
    let (scratch, code) = (Scratch::new(), pages_with("rust").remove(0).1);
    let program = format!(
        "use ptally_reporter::{{Owner, Profiled}};
        use std::alloc::System as MiMalloc;
        fn clone_function(_: (), _: ()) {{ std::mem::forget(vec![1_u8; 1000]) }}
        fn main() {{
            let (realm, name) = ((), ());
            {code}
        }}"
    );
    fs::write(scratch.path("program.rs"), program).unwrap();
    let rustc = |flags| {
        stdout_of(
            scratch
                .command("rustc", &["--edition=2024"])
                .args::<&[&str], _>(flags),
        )
    };
    let library = in_project("crates/reporter/src/lib.rs");
    let library = [
        "--crate-type=lib",
        "--crate-name=ptally_reporter",
        library.to_str().unwrap(),
    ];
    rustc(&library);
    rustc(&["--extern=ptally_reporter", "-L.", "program.rs"]);
    assert_eq!(
        owned(&explained(&scratch, ""), "js/realm(a.example)/self-hosted"),
        Some(1000)
    );
}

#[test]
fn systemd_accepts_the_unit_and_its_command_keeps_the_pid() {
    let scratch = Scratch::new();
    let app = scratch
        .compile("manual_server.c", "app", &[])
        .display()
        .to_string();
    fs::create_dir(scratch.path("state")).unwrap();
    let addition = (pages_with("ini").remove(0).1)
        .replace("/usr/local/bin/ptally", PTALLY)
        .replace("/usr/bin/app", &format!("{app} wait"))
        .replace("/var/lib/app", scratch.path("state").to_str().unwrap());
    let unit = format!("[Unit]\nDefaultDependencies=no\n[Service]\nExecStart={app}\n{addition}");
    fs::write(scratch.path("app.service"), unit).unwrap();
    let verified = output(&mut scratch.command("systemd-analyze", &["verify", "./app.service"]));
    let complaints = String::from_utf8_lossy(&verified.stderr);
    assert!(
        verified.status.success() && !complaints.contains("app.service"),
        "{complaints}"
    );

    let line = addition
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix("ExecStart="));
    let words: Vec<_> = line.unwrap().split(' ').collect();
    for file in ["state/app.ptally", "state/app.2.ptally"] {
        let mut service = Running::start(&mut scratch.command(words[0], &words[1..]));
        service.line();
        let program = fs::read_link(format!("/proc/{}/exe", service.pid())).unwrap();
        assert!(program.ends_with("app"), "{program:?}");
        drop(service);
        let outcome = "select 'is ' || str_value from metadata where name = 'outcome'";
        eventually("the recording is finished", || {
            output(&mut scratch.ptally(&["sql", "--csv", file, outcome]))
                .stdout
                .ends_with(b"is ended\n")
        });
    }
}

#[test]
fn prometheus_accepts_the_queries() {
    let scratch = Scratch::new();
    for query in pages_with("promql")
        .iter()
        .flat_map(|(_, code)| code.lines())
    {
        let rule = serde_json::json!({"groups": [{"name": "a", "rules": [{"record": "a", "expr": query}]}]});
        fs::write(scratch.path("rules.yml"), rule.to_string()).unwrap();
        stdout_of(&mut scratch.command("promtool", &["check", "rules", "rules.yml"]));
    }
}
