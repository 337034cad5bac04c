//! Threads that mostly await work: what else they wait for leads, and with no work they are idle.

use crate::support::{Running, eventually, is_asleep, stdout_of, target_source};
use crate::{Place, RECORD};
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

const IN_DOWNSTREAM: &str = "service.py:18 call_downstream (in recv)";

/// A place with `service.py`, and the downstream that it calls.
fn with_downstream() -> Place {
    let place = Place::new(&[]);
    let script = place.0.path("service.py");
    std::fs::copy(target_source("waits/service.py"), script).unwrap();
    let listener = UnixListener::bind(place.0.path("downstream")).unwrap();
    std::thread::spawn(move || {
        for mut peer in listener.incoming().flatten() {
            peer.read_exact(&mut [0]).unwrap();
            std::thread::sleep(Duration::from_millis(200));
            peer.write_all(b"!").unwrap();
        }
    });
    place
}

/// The first of the busy threads' waits that is not for a CPU.
fn first_wait(report: &str) -> Option<&str> {
    let waits = report.lines().skip_while(|it| !it.starts_with("Waits of"));
    waits.skip(1).find(|it| !it.contains("[waiting for a CPU]"))
}

/// On a loaded machine the wait for a CPU may truly be longer, and then the next one is checked.
#[track_caller]
fn assert_leads(place: &Place, words: &str) -> String {
    let report = place.ptally(&["report", "r.ptally"]);
    // A command may outlive the program that ran it.
    let mut first = (report.lines()).find(|it| !it.starts_with("warning: still running"));
    if first.is_some_and(|line| line.ends_with(" for a CPU.")) {
        first = first_wait(&report);
    }
    assert!(first.is_some_and(|line| line.contains(words)), "{report}");
    report
}

fn launch(place: &Place, command: &[&str]) {
    stdout_of(place.0.ptally(&RECORD).arg("--").args(command));
}

fn scenario(place: &Place, words: &str) {
    let command = ["/usr/bin/python3", "service.py"].into_iter();
    launch(place, &command.chain(words.split(' ')).collect::<Vec<_>>());
}

/// Records each scenario, whose answer must lead with its words.
#[track_caller]
fn assert_each_leads(scenarios: &[(&str, &str)]) {
    let place = with_downstream();
    for (name, words) in scenarios {
        scenario(&place, name);
        assert_leads(&place, words);
    }
}

#[test]
fn a_few_slow_requests_lead_in_a_gunicorn_that_is_otherwise_idle() {
    let place = with_downstream();
    let get = |path: &str| {
        let mut server = UnixStream::connect(place.0.path("web"))?;
        write!(server, "GET {path} HTTP/1.0\r\n\r\n")?;
        server.read_to_end(&mut Vec::new())
    };
    for threads in ["1", "4"] {
        let args = ["--threads", threads, "-b", "unix:web", "service:app"];
        let mut server = Running::start(&mut place.0.command("gunicorn", &args));
        eventually("it serves", || get("/").is_ok());
        for (path, words) in [
            (None, " idle."),
            (Some("/downstream"), IN_DOWNSTREAM),
            (Some("/sleep"), "service.py:22 back_off"),
        ] {
            let script = format!(
                "exec ./ptally {} -p {} 2>&1",
                RECORD.join(" "),
                server.pid()
            );
            let mut recorder = Running::start(&mut place.0.command("sh", &["-c", &script]));
            assert!(recorder.line().starts_with("Recording pid"));
            if let Some(path) = path {
                get(path).unwrap();
            }
            std::thread::sleep(Duration::from_secs(1));
            stdout_of(&mut place.0.command("kill", &["-INT", &recorder.pid()]));
            recorder.finish();
            assert_leads(&place, words);
        }
        stdout_of(&mut place.0.command("kill", &[&server.pid()]));
        server.finish();
    }
}

#[test]
fn an_exhausted_connection_pool_leads_and_its_slow_holders_follow() {
    let place = with_downstream();
    scenario(&place, "exhausted_pool");
    let report = assert_leads(&place, ".checkout (in Queue.get)");
    assert!(report.contains("[socket] service.py:18"), "{report}");
    let remedies = ["remedy: enlarge that pool", "remedy: run fewer threads"];
    assert!(remedies.iter().any(|it| report.contains(it)), "{report}");
}

#[test]
fn a_sleeping_main_thread_leads_only_if_no_other_is_held_up_meanwhile() {
    assert_each_leads(&[
        ("own_pool", IN_DOWNSTREAM),
        ("executor", IN_DOWNSTREAM),
        ("sleep_after_work", " sleep_after_work (in clock_nanosleep)"),
    ]);
}

#[test]
fn a_launched_server_with_no_requests_is_idle() {
    let place = with_downstream();
    scenario(&place, "idle_server");
    assert_leads(&place, "All threads were idle.");
    let script = "require('fs').stat('.', () => {});
        const server = require('http').createServer();
        server.listen('web', () => setTimeout(() => server.close(), 2000))";
    launch(&place, &["node", "-e", script]);
    assert_leads(&place, " idle");
}

#[test]
fn a_blocked_write_or_put_is_no_rest() {
    assert_each_leads(&[
        ("full_pipe", ".log (in write)"),
        ("full_queue", ".produce (in Queue.put)"),
    ]);
}

#[test]
fn sleeps_that_may_be_timers_or_work_are_named_as_such() {
    let place = with_downstream();
    for (name, threads, function) in [
        ("saturated 1", "1 thread", ".consume"),
        ("saturated 8", "8 threads", ".consume"),
        ("workers", "2 threads", " heartbeat"),
        ("logger", "1 thread", "logger."),
    ] {
        scenario(&place, name);
        let report = place.ptally(&["report", "r.ptally"]);
        let doubt = format!("a rest or slow work: {threads} waited all along ");
        let first = report.lines().next().unwrap();
        assert!(
            first.contains(&doubt) && first.contains(function),
            "{report}"
        );
        assert!(!first.contains("idle"), "{report}");
    }
}

#[test]
fn work_that_is_held_up_leads_over_timers_and_long_polls() {
    assert_each_leads(&[
        ("slow_consumer", "service.py:22 back_off"),
        ("workers call_downstream", IN_DOWNSTREAM),
        ("workers convert", " convert (in run)"),
        ("commands", " convert (in run)"),
        ("job call_downstream", IN_DOWNSTREAM),
        ("job convert", " convert (in run)"),
    ]);
}

#[test]
fn the_stops_of_ptrace_are_not_the_programs_waits() {
    let place = with_downstream();
    let command = [
        "-e",
        "syscalls",
        "/usr/bin/python3",
        "service.py",
        "many_calls",
    ];
    stdout_of(place.0.ptally(&RECORD).args(command));
    let report = place.ptally(&["report", "r.ptally"]);
    let first = first_wait(&report);
    assert!(
        first.unwrap().contains("service.py:22 back_off"),
        "{report}"
    );
    let folded = place.ptally(&[
        "export", "r.ptally", "--format", "folded", "--metric", "wait",
    ]);
    let [traced, in_stat] = [["[traced]"], ["stat"]].map(|parts| crate::sum_of(&folded, &parts));
    assert!(in_stat < traced / 20, "{folded}");
}

#[test]
fn a_slow_command_leads_with_the_code_that_waits_for_it() {
    let place = Place::new(&[]);
    let script = "function convert() { require('child_process').execSync('sleep 1') }\nconvert()";
    std::fs::write(place.0.path("job.js"), script).unwrap();
    launch(&place, &["node", "job.js"]);
    assert_leads(&place, "job.js:1 convert (in execSync)");
    let source = r#"public class Job {
        public static void main(String[] args) throws Exception {
            new ProcessBuilder("sleep", "5").start().waitFor();
        }
    }"#;
    std::fs::write(place.0.path("Job.java"), source).unwrap();
    stdout_of(&mut place.0.command("javac", &["Job.java"]));
    launch(&place, &["java", "Job"]);
    assert_leads(
        &place,
        "Job.java:3 Job.main (in java.lang.ProcessImpl.waitFor)",
    );
}

#[test]
fn a_server_with_no_source_frames_is_not_idle_in_a_request() {
    let place = Place::new(&[]);
    for (request, words) in [
        ("usleep(500000)", "[sleep]"),
        ("shell_exec('sleep 0.5')", "[pipe]"),
    ] {
        let script = format!(
            "$server = stream_socket_server('tcp://127.0.0.1:0');
            @stream_socket_accept($server, 1); {request}; @stream_socket_accept($server, 1);"
        );
        launch(&place, &["php", "-r", &script]);
        let report = place.ptally(&["report", "r.ptally"]);
        let first = first_wait(&report);
        assert!(
            first.is_some_and(|it| it.contains(words) && it.contains("zend")),
            "{report}"
        );
    }
}

#[test]
fn the_launcher_of_a_java_source_file_is_no_framework() {
    let place = Place::new(&[]);
    let source = r#"public class Idle {
        public static void main(String[] args) throws Exception {
            var server = new java.net.ServerSocket(0, 1, java.net.InetAddress.getLoopbackAddress());
            new Thread(() -> { try { server.accept(); } catch (Exception e) {} }).start();
            System.out.println("ready");
            new java.util.concurrent.CountDownLatch(1).await();
        }
    }"#;
    std::fs::write(place.0.path("Idle.java"), source).unwrap();
    let mut server = Running::start(&mut place.0.command("java", &["Idle.java"]));
    server.line();
    eventually("all wait", || is_asleep(&server.pid()));
    let args = ["--duration", "2s", "-p", &server.pid()];
    stdout_of(place.0.ptally(&RECORD).args(args));
    let report = place.ptally(&["report", "r.ptally"]);
    let waits = report.lines().skip_while(|it| !it.starts_with("Waits of"));
    let mut told = report.lines().take(1).chain(waits);
    assert!(!told.any(|line| line.contains("Idle.main")), "{report}");
    let recorded = place.read(String::new());
    assert!(recorded.sum(&["Idle.main", "[condition]"]) > 0, "{report}");
}
