use crate::native::known_c;
use crate::support::{Running, Scratch, eventually, is_asleep, output, stdout_of};
use crate::{Known, holders_of};
use ptally_ledger::holders::Holders;
use std::process::{Command, Stdio};

fn blocks_under(holders: &Holders, root: &str) -> u64 {
    let below = holders
        .entries
        .iter()
        .filter(|entry| entry.path.starts_with(root));
    below.map(|entry| entry.blocks).sum()
}

/// The first two numbers after `label` in what `command` says on stderr: bytes and blocks.
fn reported(command: &mut Command, labels: &[&str]) -> [u64; 2] {
    let ran = output(command.stdin(Stdio::null()));
    let said = String::from_utf8_lossy(&ran.stderr).replace(',', "");
    labels.iter().fold([0, 0], |[bytes, blocks], label| {
        let (_, rest) = said.split_once(label).unwrap_or_else(|| panic!("{said}"));
        let mut numbers = rest
            .split_whitespace()
            .filter_map(|word| word.parse::<u64>().ok());
        [
            bytes + numbers.next().unwrap(),
            blocks + numbers.next().unwrap(),
        ]
    })
}

#[test]
fn the_unreachable_blocks_are_those_of_leaksanitizer_and_valgrind() {
    let scratch = Scratch::new();
    let known = Known::start(&mut known_c(&scratch, &[]));
    let holders = known.check(&["--pause"]);
    let leaked = [0, 1].map(|index| known.truth["leaked"][index].as_u64().unwrap());
    assert_eq!(blocks_under(&holders, "unreachable"), leaked[1]);
    assert_eq!(
        holders.retained_under("unreachable"),
        known.truth["unreachable"]
    );

    let mut valgrind = scratch.command("valgrind", &["--undef-value-errors=no", "./known"]);
    assert_eq!(
        reported(&mut valgrind, &["definitely lost:", "indirectly lost:"]),
        leaked
    );
    // LeakSanitizer looks into no memory that the program mapped.
    let sanitized = scratch.compile("holders/known.c", "sanitized", &["-fsanitize=leak"]);
    let found = reported(&mut Command::new(sanitized), &["SUMMARY: LeakSanitizer:"]);
    assert_eq!(found, [leaked[0] + 400_000, leaked[1] + 1]);
}

#[test]
fn nothing_of_a_running_process_is_unreachable_until_its_registers_are_read() {
    let scratch = Scratch::new();
    let mut running = Running::start(&mut Command::new(scratch.compile(
        "holders/spinning.c",
        "spinning",
        &[],
    )));
    running.line();
    let pid = running.pid();
    let holders = holders_of(&[&pid]);
    assert_eq!(holders.retained_under("unreachable"), 0);
    eventually("it is in its loop", || {
        let holders = holders_of(&[&pid, "--pause"]);
        let mebibytes = |path| holders.retained_under(path) >> 20;
        [
            mebibytes("threads/spinning/stack"),
            mebibytes("unreachable"),
        ] == [4, 1]
    });
    let holders = holders_of(&[&pid]);
    assert_eq!(holders.retained_under("unexplained") >> 20, 5);
    assert!(
        holders.notes[0].contains("the process ran while it was read"),
        "{:?}",
        holders.notes
    );
}

#[track_caller]
fn assert_no_leak(pid: &str) {
    let holders = holders_of(&[pid, "--pause"]);
    let unheld = holders.retained_under("unreachable") + holders.retained_under("unexplained");
    assert!(
        unheld < holders.retained_under("") / 100,
        "{}",
        crate::ptally(&["holders", pid, "--pause"])
    );
}

#[test]
fn an_idle_redis_has_no_leak() {
    let scratch = Scratch::new();
    let options = [
        "--port",
        "0",
        "--unixsocket",
        "redis.sock",
        "--save",
        "",
        "--enable-debug-command",
        "yes",
    ];
    let mut server = Running::start(&mut scratch.command("redis-server", &options));
    while !server.line().to_lowercase().contains("ready to accept") {}
    assert_no_leak(&server.pid());
    let fill = [
        "-s",
        "redis.sock",
        "debug",
        "populate",
        "20000",
        crate::SECRET,
        "100",
    ];
    stdout_of(&mut scratch.command("redis-cli", &fill));
    assert_no_leak(&server.pid());
    let holders = holders_of(&[&server.pid()]);
    // Its scripts' clients point to the databases too.
    let databases = &holders.sharers[0];
    assert!(
        databases.roots.contains(&"globals/server".to_owned()),
        "{databases:?}"
    );
    assert!(databases.retained > 20_000 * 100, "{databases:?}");
}

#[test]
fn an_idle_postgres_has_no_leak() {
    let mut postgres = crate::servers::Postgres::start();
    postgres.number("select count(*) from pg_proc");
    assert_no_leak(&postgres.backend.pid());
}

#[test]
fn an_idle_python_has_no_leak() {
    let script = "import sys; print(flush=True); sys.stdin.read()";
    let mut python = Running::start(Command::new("/usr/bin/python3").args(["-c", script]));
    python.line();
    eventually("it sleeps", || is_asleep(&python.pid()));
    assert_no_leak(&python.pid());
}
