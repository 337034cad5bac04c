//! Servers that run already: their workers are followed, and those with no work are set aside.

use crate::support::{Running, assert_near, eventually, is_asleep, output};
use crate::{Engine, Place};

const ENGINES: [Engine; 2] = [Engine::Switches, Engine::Procfs];

fn with_server() -> Place {
    let place = Place::new(&[]);
    place.0.compile("waits/server.c", "server", &[]);
    place
}

/// Starts `./server HOW TROUBLE`, and waits until its `processes` sleep.
fn start(place: &Place, [how, trouble]: [&str; 2], processes: usize) -> Running {
    let args = [how, trouble, &"x".repeat(64)];
    let mut server = Running::start(&mut place.as_user("./server", &args));
    for _ in 0..processes {
        let pid = server.line();
        eventually("it waits", || is_asleep(&pid));
    }
    server
}

fn summary(place: &Place, engine: Engine, server: &Running) -> String {
    let ran = output(&mut place.recorder(engine, &["--duration", "1s", "-p", &server.pid()]));
    assert!(ran.status.success(), "{ran:?}");
    String::from_utf8(ran.stderr)
        .unwrap()
        .trim_start()
        .to_owned()
}

#[test]
fn a_grandchild_that_is_held_up_leads_under_its_whole_title() {
    let place = with_server();
    for (engine, trouble, words) in [
        (Engine::Switches, "lock", "for a lock, in server.c:"),
        (Engine::Procfs, "answer", "on a socket, in server.c:"),
    ] {
        let server = start(&place, ["epoll", trouble], 4);
        let said = summary(&place, engine, &server);
        let verdict = said.lines().next().unwrap();
        assert!(verdict.starts_with("server: job for tester "), "{said}");
        assert!(
            verdict.contains(words) && !said.contains("hunter2"),
            "{said}"
        );
        assert!(said.contains("Set aside: 3 idle threads"), "{said}");
        let headline = format!("server: master process (pid {}): recorded", server.pid());
        assert!(said.contains(&headline), "{said}");
        // All four were blocked throughout.
        let recorded = place.read(String::new());
        let master = recorded.sum(&["pause", "[other]"]);
        assert_near("job", recorded.sum(&["do_job"]), master, 5.0);
        assert_near("workers", recorded.sum(&["[listening]"]), 2 * master, 5.0);
        let all = place.ptally(&["report", "r.ptally", "--process", "server"]);
        assert!(all.contains("in 4 process images"), "{all}");
        let explained = place.ptally(&["explain", &server.pid()]);
        assert!(
            explained.starts_with("server: master process holds "),
            "{explained}"
        );
    }
}

#[test]
fn a_server_with_no_requests_is_idle_and_a_client_in_the_same_call_is_not() {
    let place = with_server();
    for (args, processes, start_of_it) in [
        (["accept", "alone"], 1, "All threads were idle."),
        (["epoll", "alone"], 1, "All threads were idle."),
        (["poll", "none"], 3, "All threads were idle."),
        (["epoll", "client"], 1, "server: master process (pid "),
    ] {
        let server = start(&place, args, processes);
        let said = summary(&place, Engine::Switches, &server);
        assert!(said.starts_with(start_of_it), "{args:?}: {said}");
    }
}

#[test]
fn a_child_that_may_not_be_read_is_named_and_the_others_are_followed() {
    let place = with_server();
    let server = start(&place, ["accept", "closed"], 4);
    for engine in ENGINES {
        let said = summary(&place, engine, &server);
        assert!(
            said.contains("are not included") && said.contains("not dumpable"),
            "{said}"
        );
        assert!(said.contains("Set aside: 3 idle threads"), "{said}");
    }
}

#[test]
fn a_child_from_before_has_its_cpu_samples_and_ptally_does_not_follow_itself() {
    let place = Place::new(&[]);
    let script = "awk 'BEGIN { while (1) {} }' & \
        ./ptally record -q -o r.ptally -e wall,cpu --duration 1s -p $$; kill $!";
    assert!(
        output(&mut place.as_user("sh", &["-c", script]))
            .status
            .success()
    );
    let query =
        "SELECT DISTINCT name || ' ' || metric FROM metric_by_stack JOIN process USING (upid)";
    let rows = place.ptally(&["sql", "r.ptally", query, "--csv"]);
    assert!(
        rows.contains("awk cpu") && rows.contains("awk running"),
        "{rows}"
    );
    assert!(!rows.contains("ptally"), "{rows}");
}
