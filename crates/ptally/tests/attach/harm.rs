//! The program stays whole and as it was, whatever becomes of ptally. `scripts/suites` has the long
//! forms.

use super::*;
use std::time::Duration;

fn busy_server() -> (Scratch, Running) {
    let scratch = Scratch::new();
    scratch.compile("attach/plug_in.c", "plug_in.so", &["-shared", "-fPIC"]);
    scratch.compile("attach/busy_server.c", "server", &["-ldl"]);
    let mut server = Running::start(&mut scratch.command("./server", &[]));
    server.line();
    (scratch, server)
}

fn maps(pid: &str) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap()
}

fn agent_mappings(pid: &str) -> Vec<String> {
    let maps = maps(pid);
    let lines = maps.lines().filter(|line| line.contains("ptally"));
    lines
        .map(|line| line.split(' ').next().unwrap().to_owned())
        .collect()
}

fn descriptors(pid: &str) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .count()
}

#[test]
fn rounds_leave_a_busy_server_right_and_use_one_mapping() {
    const ROUNDS: usize = 8;
    let (scratch, mut server) = busy_server();
    let (pid, mut standstills) = (server.pid(), Vec::new());
    detach(attach_to_some(&scratch, &server));
    let first = agent_mappings(&pid);
    for round in 0..ROUNDS {
        let flags = ["--duration 60ms", "--duration 60ms --exact"][round % 2];
        stdout_of(&mut recorder(&scratch, &pid, flags));
        let answer = ask(&mut server, "");
        let (micros, code) = answer.split_once(' ').unwrap();
        assert_eq!(code, "same");
        standstills.push(micros.parse::<u64>().unwrap());
    }
    assert_eq!(agent_mappings(&pid), first);
    // On a loaded machine any round may wait for a lock whose holder has no processor.
    assert!(
        *standstills.iter().min().unwrap() < 10_000,
        "{standstills:?}"
    );
}

/// Starts ptally, and waits until the server has been seen to allocate.
fn attach_to_some(scratch: &Scratch, server: &Running) -> Running {
    let ptally = Running::start(&mut recorder(scratch, &server.pid(), ""));
    eventually("the hooks are in place", || {
        sql(scratch, "select count(*) > 0 from heap_by_stack") == "1"
    });
    ptally
}

#[test]
fn kills_of_ptally_leave_a_busy_server_right() {
    let (scratch, mut server) = busy_server();
    let pid = server.pid();
    ptally_fuzz::run(12, |random| {
        let flags = *random.pick(&["--duration 30ms", "--exact"]);
        let ptally = Running::start(&mut recorder(&scratch, &pid, flags));
        std::thread::sleep(Duration::from_micros(random.below(120_000)));
        drop(ptally);
    });
    ask(&mut server, "");
    drop(attach_to_some(&scratch, &server));
    eventually("the agent has taken its hooks out", || {
        ask(&mut server, "").ends_with("same")
    });
}

#[test]
fn an_idle_process_is_left_as_it_was() {
    let scratch = with_growing(&[]);
    let mut program = start(&mut scratch.command("./growing", &["idle"]));
    let pid = program.pid();
    let before = (maps(&pid), descriptors(&pid));
    stdout_of(&mut recorder(&scratch, &pid, "--duration 100ms"));
    assert_eq!(ask(&mut program, "c"), "same");
    assert_eq!((maps(&pid), descriptors(&pid)), before);

    // Its next allocation waits a moment for a ptally that is gone, and maps nothing.
    let ptally = Running::start(&mut recorder(&scratch, &pid, ""));
    eventually("the bootstrap is there", || {
        ask(&mut program, "c") == "patched"
    });
    drop(ptally);
    assert_eq!(ask(&mut program, "g"), "done");
    assert_eq!(
        (agent_mappings(&pid).len(), descriptors(&pid)),
        (0, before.1)
    );
    stdout_of(&mut recorder(&scratch, &pid, "--duration 10ms"));
    assert_eq!(ask(&mut program, "c"), "same");
}

#[test]
fn without_heap_nothing_is_injected() {
    let scratch = with_growing(&[]);
    let mut program = start(&mut scratch.command("./growing", &["busy"]));
    let _ptally = Running::start(&mut scratch.ptally(&[
        "record",
        "-q",
        "-o",
        RECORDING,
        "-p",
        &program.pid(),
    ]));
    eventually("it records", || {
        !sql(&scratch, "select pid from process").is_empty()
    });
    assert_eq!(ask(&mut program, "c"), "same");
    assert_eq!(agent_mappings(&program.pid()).len(), 0);
}
