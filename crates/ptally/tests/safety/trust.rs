//! Other people's recordings, processes and files. strace is the witness.

use crate::support::{PTALLY, Running, Scratch, assert_ends_cleanly, output, stdout_of};
use crate::{READERS, edit, with_recording};
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};

/// A user with no name and no files.
const STRANGER: u32 = 54321;

/// The calls that ptally makes of those in `calls`, with descriptors shown as their files.
fn calls_of(scratch: &Scratch, calls: &str, line: &str) -> String {
    let watch = ["-fy", "-o", "calls", "-e", calls, PTALLY];
    let mut strace = scratch.command("strace", &watch);
    stdout_of(strace.args(line.split(' ')));
    fs::read_to_string(scratch.path("calls")).unwrap()
}

/// Whether a file whose path ends with `name` was opened, rather than only pinned or looked at.
fn was_opened(calls: &str, name: &str) -> bool {
    let mut opens = calls.lines().filter(|call| !call.contains("O_PATH"));
    opens.any(|call| call.contains(&format!("{name}>")))
}

#[test]
fn every_output_is_private() {
    let scratch = with_recording();
    for line in [
        "record -q -o new -- sh -c 'stat -c %a new* >modes'",
        "explain a.ptally -o new",
        "export a.ptally --format folded -o new",
        "report a.ptally --html new",
        "diff a.ptally a.ptally --html new",
        "symbolize a.ptally -o new",
        "trace -o new -- true",
    ] {
        stdout_of(&mut scratch.command("sh", &["-c", &format!("umask 0; {PTALLY} {line}")]));
        assert_eq!(
            scratch.path("new").metadata().unwrap().mode() & 0o777,
            0o600,
            "{line}"
        );
        fs::remove_file(scratch.path("new")).unwrap();
    }
    let while_recording = fs::read_to_string(scratch.path("modes")).unwrap();
    assert!(
        while_recording.lines().all(|mode| mode == "600"),
        "{while_recording}"
    );
    let ran = output(&mut scratch.ptally(&["trace", "--force", "-o", "a.ptally", "--", "true"]));
    assert!(String::from_utf8_lossy(&ran.stderr).contains("is a recording"));
}

#[test]
fn opening_a_recording_runs_nothing_and_touches_no_file_that_it_names() {
    let scratch = with_recording();
    let secret = fs::File::create(scratch.path("secret.c")).unwrap();
    secret.set_len(100).unwrap();
    secret.set_modified(std::time::UNIX_EPOCH).unwrap();
    let secret = scratch.path("secret.c");
    for change in [
        "UPDATE string SET text = ? WHERE id IN (SELECT file_id FROM symbol)",
        "UPDATE stack_profile_mapping SET name = ?",
        "UPDATE process SET cmdline = ?",
    ] {
        assert!(edit(&scratch).execute(change, [secret.to_str()]).unwrap() > 0);
    }
    let watched = "trace=%file,%process,%network";
    for reader in READERS {
        let calls = calls_of(&scratch, watched, reader);
        let is_innocent = |call: &&str| !call.contains("secret") && !call.contains(" socket(");
        assert_eq!(
            calls.lines().find(|call| !is_innocent(call)),
            None,
            "{reader}"
        );
        assert_eq!(calls.matches(" execve(").count(), 1, "{reader}");
    }
    for asking in ["report a.ptally --html - --source", "symbolize a.ptally"] {
        assert!(
            was_opened(&calls_of(&scratch, watched, asking), "/secret.c"),
            "{asking}"
        );
    }
}

#[test]
fn a_pipe_beside_a_recording_is_refused_and_not_waited_for() {
    for side in ["a.ptally-wal", "a.ptally-shm", "a.ptally-journal"] {
        let scratch = with_recording();
        stdout_of(&mut scratch.command("mkfifo", &[side]));
        let said = assert_ends_cleanly(&mut scratch.capped_ptally("report a.ptally"));
        assert!(said.unwrap().contains("not a regular file"));
    }
}

/// The stripped program `a` of a stranger, which names `a.debug` for its symbols.
fn strangers_program() -> Scratch {
    let scratch = Scratch::new();
    scratch.compile("safety/spinner.c", "a", &[]);
    let split = "objcopy --only-keep-debug a a.debug; objcopy --strip-all --add-gnu-debuglink=a.debug a; chmod 755 .";
    stdout_of(&mut scratch.command("sh", &["-ec", split]));
    scratch
}

fn is_root() -> bool {
    fs::metadata("/proc/self").unwrap().uid() == 0
}

#[test]
fn a_process_cannot_make_us_open_a_pipe_or_a_device() {
    let scratch = strangers_program();
    stdout_of(&mut scratch.command("mkfifo", &["pipe"]));
    let mut program = Running::start(&mut scratch.command("./a", &[]));
    program.line();
    for trap in ["pipe", "/dev/zero"] {
        for name in ["a", "a (deleted)", "a.debug", "a.dwp"] {
            let _ = fs::remove_file(scratch.path(name));
            symlink(trap, scratch.path(name)).unwrap();
        }
        for line in ["explain", "record -q --force -o new --duration 200ms -p"] {
            let calls = calls_of(
                &scratch,
                "trace=open,openat",
                &format!("{line} {}", program.pid()),
            );
            assert!(calls.contains("/maps>") || calls.contains("/smaps>"));
            assert!(!was_opened(&calls, trap), "{line}: {calls}");
        }
    }
}

/// Only root can give files away, and only root has rights to lend.
#[test]
fn root_does_not_lend_a_stranger_its_right_to_read() {
    if !is_root() {
        return eprintln!("not run: this needs root");
    }
    let scratch = strangers_program();
    let listing = stdout_of(&mut scratch.command("nm", &["a.debug"]));
    let spin = listing
        .lines()
        .find(|line| line.ends_with(" spin"))
        .unwrap();
    let lookup = format!("addr2line -fe a 0x{}", spin.split(' ').next().unwrap());
    for (programs_owner, debug_owner, mode, is_read) in [
        (STRANGER, 0, 0o600, false),
        (STRANGER, 0, 0o640, false),
        (STRANGER, 0, 0o644, true),
        (STRANGER, STRANGER, 0o600, true),
        (0, STRANGER, 0o600, true),
    ] {
        chown(
            scratch.path("a"),
            Some(programs_owner),
            Some(programs_owner),
        )
        .unwrap();
        chown(
            scratch.path("a.debug"),
            Some(debug_owner),
            Some(debug_owner),
        )
        .unwrap();
        fs::set_permissions(scratch.path("a.debug"), fs::Permissions::from_mode(mode)).unwrap();
        let calls = calls_of(&scratch, "trace=open,openat", &lookup);
        assert_eq!(
            was_opened(&calls, "/a.debug"),
            is_read,
            "{programs_owner} {debug_owner} {mode:o}"
        );
    }
}
