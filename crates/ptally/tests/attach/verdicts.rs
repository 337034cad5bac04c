//! The first line, where the end of the recording is not what matters.

use super::*;

/// Holds 50 MiB, after a peak of as many as its argument says. Each line has it take 100 more.
const SCRIPT: &str = "import os, sys
def take(mib): return b'x' * (mib << 20)
take(int(sys.argv[1]))
kept = [take(50)]
print('ready', flush=True)
for line in sys.stdin:
    if line == 'take\\n': kept.append(take(100))
    if line == 'free\\n': kept.pop()
    if line == 'exec\\n': os.execv('/bin/sleep', ['sleep', '1'])
    if line == 'kill\\n': os.kill(os.getpid(), 9)
    print(len(bytes(5000)), flush=True)";

/// The report on a process that takes 100 MiB while attached to, and then does as `ending` says.
fn report(earlier_peak: &str, ending: &str) -> String {
    let scratch = Scratch::new();
    let mut program =
        start(&mut scratch.command("/usr/bin/python3", &["-c", SCRIPT, earlier_peak]));
    let mut ptally = Running::start(&mut recorder(&scratch, &program.pid(), "--exact"));
    eventually("the hooks are in place", || {
        ask(&mut program, "");
        sql(&scratch, "select count(distinct upid) from heap_by_stack") == "1"
    });
    ask(&mut program, "take");
    eventually("that is seen", || {
        sql(&scratch, "select peak_rss > 150 << 20 from process") == "1"
    });
    match ending {
        "free" => {
            ask(&mut program, ending);
            detach(ptally);
        }
        _ => {
            writeln!(program.child.stdin.take().unwrap(), "{ending}").unwrap();
            program.finish();
            assert!(ptally.finish().success());
        }
    }
    stdout_of(&mut scratch.ptally(&["report", RECORDING]))
}

/// The MiB that follow `words` in the first line.
#[track_caller]
fn figure(report: &str, words: &str) -> f64 {
    let rest = report
        .lines()
        .next()
        .and_then(|line| line.split_once(words));
    let number = rest.and_then(|(_, rest)| rest.split_once(" MiB")?.0.parse().ok());
    number.unwrap_or_else(|| panic!("no `{words}` in {report}"))
}

#[test]
fn a_spike_a_kill_and_a_teardown_lead_with_what_was_gained() {
    for (ending, words) in [
        ("free", ", and fell to "),
        ("kill", " or more, and ended"),
        ("exit", " went from "),
        ("exec", " went from "),
    ] {
        let report = report("0", ending);
        let first = report.lines().next().unwrap();
        assert!(first.contains(words) && first.contains(" take"), "{report}");
        let gain = figure(&report, "MiB to ") - figure(&report, " from ");
        assert!((gain - 100.0).abs() < 5.0, "{report}");
        assert!((figure(&report, "s, ") - 100.0).abs() < 5.0, "{report}");
    }
}

#[test]
fn a_peak_from_before_the_recording_is_only_a_note() {
    for ending in ["free", "exit"] {
        let report = report("300", ending);
        assert!(
            (155.0..170.0).contains(&figure(&report, "MiB to ")),
            "{report}"
        );
        assert!(
            report.lines().next().unwrap().contains(" or more"),
            "{report}"
        );
        assert!(report.contains("it had reached 3"), "{report}");
    }
}

#[test]
fn a_process_that_has_shrunk_is_not_told_as_it_was() {
    for (events, words) in [
        ("heap", " shrank by "),
        ("faults", " It has since fallen to "),
    ] {
        let scratch = Scratch::new();
        let mut program = start(&mut scratch.command("/usr/bin/python3", &["-c", SCRIPT, "0"]));
        ask(&mut program, "take");
        let args = [
            "record",
            "-q",
            "-o",
            RECORDING,
            "-e",
            events,
            "-p",
            &program.pid(),
        ];
        let ptally = Running::start(&mut scratch.ptally(&args));
        eventually("it is walked", || {
            ask(&mut program, "");
            sql(&scratch, "select count(*) > 0 from ledger") == "1"
        });
        ask(&mut program, "free");
        detach(ptally);
        let report = stdout_of(&mut scratch.ptally(&["report", RECORDING]));
        assert!(report.lines().next().unwrap().contains(words), "{report}");
        if events == "heap" {
            let root = report
                .lines()
                .find_map(|line| line.split_once(" MiB 100.0%  RSS"));
            assert!(
                root.unwrap().0.trim().parse::<f64>().unwrap() < 70.0,
                "{report}"
            );
        }
    }
}
