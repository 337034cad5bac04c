//! Findings fit the process: they appear only for a true cause, and speak in its terms.

use crate::program::{Program, c, explain, java};
use crate::support::{PTALLY, Running, Scratch, assert_near, stdout_of};
use crate::{assert_healthy, first, quoted, start_with};
use ptally_ledger::{Explanation, FindingKind};

const MIB: u64 = 1 << 20;

fn ledger_of(program: &Program) -> Explanation {
    program.start(&Scratch::new(), &[]).ledger()
}

#[test]
fn fewer_arenas_are_advised_with_no_promise_and_only_once() {
    let (scratch, program) = (Scratch::new(), c("pinned_in_threads"));
    let running = program.start(&scratch, &[]);
    let ledger = running.ledger();
    let found = first(&ledger, "arenas");
    assert_eq!(found.saves, None);

    // These threads take turns, which is the best case.
    let limited = start_with(&program, &scratch, found);
    let saved = running.memory() - limited.memory();
    assert!(
        (found.bytes / 2..found.bytes).contains(&saved),
        "{saved} {found:#?}"
    );
    let findings = limited.ledger().findings;
    let is_repeated = findings.iter().any(|f| f.remedy.contains("ARENA_MAX"));
    assert!(!is_repeated, "{findings:#?}");
}

/// Redis writes its title over the environment that the kernel shows.
#[test]
fn redis_is_advised_in_its_own_terms_and_its_options_are_kept() {
    let scratch = Scratch::new();
    let start = || {
        let mut server =
            scratch.command("redis-server", &["--port", "0", "--unixsocket", "socket"]);
        server.args([
            "--enable-debug-command",
            "yes",
            "--jemalloc-bg-thread",
            "no",
            "--hz",
            "1",
        ]);
        let mut server = Running::start(server.env("MALLOC_CONF", "narenas:1,dirty_decay_ms:-1"));
        while !server.line().to_lowercase().contains("ready to accept") {}
        server
    };
    let ask = |args: &[&str]| stdout_of(scratch.command("redis-cli", &["-s", "socket"]).args(args));
    let ledger = |server: &Running| explain(&server.pid());
    let server = start();

    ask(&["debug", "populate", "2000", "large", "20000"]);
    ask(&[
        "eval",
        "for i = 0, 1999 do redis.call('del', 'large:' .. i) end",
        "0",
    ]);
    let before = ledger(&server);
    let found = first(&before, "releasable");
    assert_eq!(
        found.environment["MALLOC_CONF"],
        "narenas:1,dirty_decay_ms:0"
    );
    ask(&quoted(&found.remedy, "redis-cli")
        .split(' ')
        .skip(1)
        .collect::<Vec<_>>());
    assert_near(
        "the purge",
        before.rss - ledger(&server).rss,
        found.saves.unwrap(),
        25.0,
    );

    ask(&["debug", "populate", "100000", "k", "300"]);
    let thin = "for i = 0, 99999 do if i % 8 > 0 then redis.call('del', 'k:' .. i) end end";
    ask(&["eval", thin, "0"]);
    ask(&["memory", "purge"]);
    let before = ledger(&server);
    let found = first(&before, "fragmentation");
    assert!(found.remedy.contains("restart"), "{found:#?}");
    ask(&["save"]);
    drop(server);
    let after = ledger(&start());
    assert_near(
        "the restart",
        before.rss - after.rss,
        found.saves.unwrap(),
        25.0,
    );
    assert_healthy(&after);
}

#[test]
fn huge_pages_that_are_in_use_are_no_finding() {
    for mode in ["huge_dense", "huge_cleared"] {
        let ledger = ledger_of(&c(mode));
        assert!(ledger.huge > 0, "the kernel gave no huge pages");
        assert_healthy(&ledger);
    }
    let pinned = ledger_of(&c("huge_pinned").with("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"));
    assert!(pinned.huge > 0, "the kernel gave no huge pages");
    first(&pinned, "fragmentation");
    let on_huge_pages = pinned
        .findings
        .iter()
        .filter(|f| f.kind == FindingKind::HugePages);
    // Only the last huge page of the heap has room that was never used.
    assert!(on_huge_pages.map(|found| found.bytes).sum::<u64>() <= 2 * MIB);
}

#[test]
fn a_purge_of_pages_shared_since_a_fork_saves_nothing() {
    let ledger = ledger_of(&c("holes_then_fork"));
    let found = first(&ledger, "releasable");
    assert!(
        found.bytes > 30 * MIB && found.saves.unwrap() < MIB,
        "{found:#?}"
    );
}

#[test]
fn memory_outside_rss_is_named_beside_the_tree() {
    let running = c("memfds").start(&Scratch::new(), &[]);
    let [held] = &running.ledger().outside[..] else {
        panic!("not one group")
    };
    assert_eq!(
        (&*held.name, held.count, held.bytes),
        ("20 memfds \"frame\"", 20, 20 * MIB)
    );
    let text = stdout_of(std::process::Command::new(PTALLY).args(["explain", &running.pid()]));
    assert!(
        text.contains("20.0 MiB  in 20 memfds \"frame\", outside RSS"),
        "{text}"
    );

    let mapped = ledger_of(&c("mapped_memfd"));
    assert_eq!(mapped.outside, []);
    assert_healthy(&mapped);
}

#[test]
fn live_memory_gets_its_census_and_the_next_step() {
    let ledger = ledger_of(&c("live"));
    let found = first(&ledger, "live");
    assert_near("live", found.bytes, 40_000 * 1000, 2.0);
    assert!(
        found.text.contains("40,000")
            && found.remedy.starts_with("`ptally holders ")
            && found.remedy.contains("ptally record -e heap -p "),
        "{found:#?}"
    );

    let scratch = Scratch::new();
    let running = java("live", &["-Xmx160m"]).start(&scratch, &[]);
    let command = quoted(&first(&running.ledger(), "live").remedy, "jcmd");
    assert!(stdout_of(&mut scratch.command("sh", &["-c", &command])).contains("[B"));
}

#[test]
fn java_options_that_are_set_are_not_repeated() {
    let program = java("idle", &["-XX:+UseG1GC", "-Xms600m", "-XX:+AlwaysPreTouch"]);
    let ledger = ledger_of(&program.with("_JAVA_OPTIONS", "-Dpassword=hunter2"));
    assert!(
        first(&ledger, "runtime-free")
            .remedy
            .contains("-XX:-AlwaysPreTouch")
    );
    assert!(!format!("{ledger:?}").contains("hunter2"));
}

#[test]
fn no_setting_lowers_the_limit_of_a_heap_that_was_once_full() {
    let flags: [&[&str]; 2] = [
        &["-XX:+UseSerialGC", "-Xms350m", "-Xmx350m"],
        &["-XX:+UseSerialGC", "-Xms16m", "-Xmx350m"],
    ];
    let scratch = Scratch::new();
    for program in flags.map(|flags| java("burst", flags)) {
        let ledger = program.start(&scratch, &[]).ledger();
        // It says that it is ready only if it has had room for its burst.
        start_with(&program, &scratch, first(&ledger, "runtime-free"));
    }
}

#[test]
fn the_verdict_tells_free_arenas_from_pythons_objects() {
    let running = Program::new("wasteful.py", "sparse").start(&Scratch::new(), &[]);
    let text = stdout_of(std::process::Command::new(PTALLY).args(["explain", &running.pid()]));
    let verdict = text.lines().next().unwrap();
    assert!(verdict.contains("free space in Python's arenas"), "{text}");
}
