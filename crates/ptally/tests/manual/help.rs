//! Completions in real shells, man pages in man, and progress on a terminal.

use crate::ptally;
use crate::support::{PTALLY, Scratch, output, stdout_of};

fn commands(scratch: &Scratch) -> Vec<String> {
    let help = stdout_of(&mut ptally(scratch, "--help"));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed
        .take_while(|line| !line.is_empty())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names
        .filter(|name| !["", "help"].contains(name))
        .map(str::to_owned)
        .collect()
}

#[test]
fn every_command_has_examples_and_a_man_page() {
    let scratch = Scratch::new();
    stdout_of(&mut ptally(&scratch, "man --dir pages"));
    let commands = commands(&scratch);
    assert!(commands.len() > 10);
    for command in commands {
        let help = stdout_of(&mut scratch.ptally(&[&command, "--help"]));
        assert!(help.contains("Example"), "{command} --help has no example");
        assert!(
            scratch.path(&format!("pages/ptally-{command}.1")).exists(),
            "{command}"
        );
    }
    let mut man = scratch.command("man", &["--warnings", "-l", "pages/ptally-check.1"]);
    let shown = output(man.env("MANWIDTH", "120").env("LC_ALL", "C"));
    assert_eq!(String::from_utf8_lossy(&shown.stderr), "");
    let page = String::from_utf8(shown.stdout).unwrap();
    assert!(
        page.contains("--max-growth")
            && page.contains(" ptally check run.ptally --max rss=512M --max peak-heap=300M\n"),
        "{page}"
    );
}

#[test]
fn shells_complete_commands_and_values() {
    let scratch = Scratch::new();
    for (shell, script, expected) in [
        (
            "bash",
            "source ./script; COMP_WORDS=(ptally export --format pe); COMP_CWORD=3; _ptally ptally pe --format; echo $COMPREPLY",
            "perfetto",
        ),
        (
            "fish",
            "source ./script; complete -C 'ptally check --max-g'",
            "--max-growth",
        ),
        (
            "zsh",
            "compdef() { echo $@ }; source ./script",
            "_ptally ptally",
        ),
    ] {
        let completions = stdout_of(&mut scratch.ptally(&["completions", shell]));
        std::fs::write(scratch.path("script"), completions).unwrap();
        let offered = stdout_of(
            scratch
                .command(shell, &["-c", script])
                .env("HOME", scratch.path("")),
        );
        assert!(offered.starts_with(expected), "{shell}: {offered}");
    }
}

#[test]
fn slow_work_shows_progress_only_on_a_terminal() {
    let scratch = Scratch::new();
    stdout_of(&mut ptally(&scratch, "record -q -o run.ptally true"));
    let slow = format!("(sleep 4; echo 'select 6 * 7') | '{PTALLY}' sql run.ptally");
    let shown = stdout_of(
        scratch
            .command("script", &["-qec", &slow, "/dev/null"])
            .env("TERM", "xterm"),
    );
    let (progress, answer) = shown.rsplit_once("\r\x1b[K").unwrap();
    assert!(
        progress.contains("reading the recording (") && answer.contains("42"),
        "{shown:?}"
    );
    assert_eq!(
        output(&mut scratch.command("sh", &["-c", &slow])).stderr,
        b""
    );
}
