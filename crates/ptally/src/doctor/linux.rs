//! The checks for Linux. Each tries the real thing, and reads settings only to explain a refusal.

use super::{Check, Finding, Status};
use ptally_base::Diagnostic;
use ptally_base::units::size;
use ptally_binary::Module;
use ptally_os::linux::perf::{self, Begin, Sampler};
use ptally_os::linux::{seccomp, tasks};
use ptally_os::pipe;
use ptally_process::{Pid, Target};
use std::fs::{self, File};
use std::io::{self, Read};
use std::process::{Command, Output, Stdio};
use std::time::Duration;

pub fn checks() -> Vec<Check> {
    let check = |name, finding| Check { name, finding };
    vec![
        check("heap", heap()),
        check("cpu", cpu()),
        check("wall", wall()),
        check("syscalls", syscalls()),
        check("trace", trace(&[], "system calls can be traced")),
        check(
            "trace --seccomp",
            trace(
                &["--seccomp", "-e", "exit_group"],
                "filters can be installed",
            ),
        ),
        check("explain", explain()),
        check("other processes", other_processes()),
        check("libc symbols", libc_symbols()),
    ]
}

fn setting(name: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?;
    Some(text.trim().to_owned())
}

/// Runs ptally with `args` and returns its stdout, or else its complaint.
fn run_ourselves(args: &[&str]) -> Result<String, Diagnostic> {
    let run = |ptally| -> io::Result<Output> {
        let ((mut results, stdout), (mut complaints, stderr)) = (pipe()?, pipe()?);
        let mut child = (Command::new(ptally).args(args).stdin(Stdio::null()))
            .stdout(stdout)
            .stderr(stderr)
            .spawn()?;
        // A complaint is short, so it cannot fill its pipe in the meantime.
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let read = (results.read_to_end(&mut stdout)).and(complaints.read_to_end(&mut stderr));
        let status = child.wait()?;
        read.map(|_| Output {
            status,
            stdout,
            stderr,
        })
    };
    let ran = (std::env::current_exe().and_then(run)).map_err(|error| {
        Diagnostic::new(format!("cannot run ptally: {error}")).help("mount /proc")
    })?;
    let complaint = String::from_utf8_lossy(&ran.stderr);
    match complaint.trim().trim_start_matches("error: ") {
        _ if ran.status.success() => Ok(String::from_utf8_lossy(&ran.stdout).into_owned()),
        "" => Err(Diagnostic::new(format!(
            "the trial ended with {}",
            ran.status
        ))),
        complaint => Err(as_printed(complaint)),
    }
}

/// The diagnostic that another ptally has printed as `text`.
fn as_printed(text: &str) -> Diagnostic {
    let mut parts = text.split("\nhelp: ");
    let message = Diagnostic::new(parts.next().unwrap_or_default());
    parts.fold(message, Diagnostic::help)
}

/// A command that is sure to exist, allocates, and ends at once.
const SUBJECT: [&str; 3] = ["--", "/proc/self/exe", "--version"];

fn heap() -> Finding {
    let trial = || {
        let folder = tempfile::tempdir().map_err(|error| {
            Diagnostic::new(format!(
                "not tried, for want of a temporary folder: {error}"
            ))
            .help("set TMPDIR to one")
        })?;
        let file = folder.path().join("trial.ptally");
        let file = &*file.to_string_lossy();
        run_ourselves(
            &[
                &["record", "-q", "-e", "heap", "--exact", "-o", file][..],
                &SUBJECT,
            ]
            .concat(),
        )?;
        let query = "SELECT heap_unseen FROM process WHERE heap_unseen IS NOT NULL";
        match run_ourselves(&["sql", file, query, "--csv"])?
            .lines()
            .nth(1)
        {
            Some(why) => Err(Diagnostic::new(why.trim_matches('"'))),
            None => Ok(()),
        }
    };
    match trial() {
        Ok(()) => Finding::ok("allocations can be recorded"),
        Err(why) => Finding::of(Status::Failed, why),
    }
}

fn cpu() -> Finding {
    let message = match Sampler::open(
        Pid::own().main_thread(),
        Duration::from_millis(1),
        Begin::AtExec,
    ) {
        Err(error) if !seccomp::allows(seccomp::Call::TimerCreate) => perf::why_unavailable(&error)
            .context("a seccomp filter forbids timer_create, and perf events are not available"),
        Err(error) if !tasks::cpu_timers_spare_calls() => perf::why_unavailable(&error).context(
            "this kernel's timers can interrupt system calls, so they need --cpu-engine timers, \
             and perf events are not available",
        ),
        Err(error) => perf::why_unavailable(&error).context(
            "timers are used instead of perf events, which leaves out -p and static programs",
        ),
        Ok(sampler) if sampler.stack_bytes() < perf::MOST_STACK_BYTES => Diagnostic::new(format!(
            "perf events work, but stacks are cut after {}, as little memory may be locked",
            size(sampler.stack_bytes() as u64)
        ))
        .help("raise `ulimit -l`, or sudo sysctl kernel.perf_event_mlock_kb=1028"),
        Ok(sampler) if !sampler.samples_kernel() => Diagnostic::new(
            "perf events work; time in the kernel is shown as a total, without stacks",
        )
        .help("sudo sysctl kernel.perf_event_paranoid=1"),
        Ok(_) => return Finding::ok("perf events work, for time in the kernel too"),
    };
    Finding::of(Status::Limited, message)
}

fn wall() -> Finding {
    let own = Pid::own().main_thread();
    let Err(error) = Sampler::open(own, perf::Trigger::Switches, Begin::AtExec) else {
        return Finding::ok("waits are timed by the kernel's context switches");
    };
    let (status, effect) = match ptally_os::linux::waits::Counters::of(own) {
        Some(_) => (
            Status::Limited,
            "waits are sampled, as context switches cannot be had",
        ),
        None => (
            Status::Failed,
            "neither /proc/PID/schedstat nor context switches can be had",
        ),
    };
    Finding::of(status, perf::why_unavailable(&error).context(effect))
}

fn syscalls() -> Finding {
    const SLOW: &str =
        "ptrace is used, at several times the cost, as tracepoints are not available";
    match ptally_recorder::syscalls::Syscalls::try_tracepoints() {
        Ok(()) => Finding::ok("the kernel's tracepoints are used, and ptrace for source frames"),
        Err(why) => Finding::of(Status::Limited, why.context(SLOW)),
    }
}

fn trace(flags: &[&str], success: &str) -> Finding {
    match run_ourselves(&[&["trace", "-o", "/dev/null"], flags, &SUBJECT].concat()) {
        Ok(_) => Finding::ok(success),
        Err(why) if flags.is_empty() => Finding::of(Status::Failed, why),
        Err(why) => Finding::of(Status::Limited, why),
    }
}

fn explain() -> Finding {
    match ptally_os::open(Pid::own()) {
        Err(error) => Finding::of(Status::Failed, error.diagnostic()),
        Ok(process) => match process.snapshot().notes.first() {
            Some(note) => Finding::of(Status::Limited, Diagnostic::new(note)),
            None => Finding::ok("maps, resident pages and memory can be read"),
        },
    }
}

/// Who may be read and traced. This is the one check that is not tried: the answer depends on
/// processes that ptally did not start.
fn other_processes() -> Finding {
    const CAP_SYS_PTRACE: u64 = 1 << 19;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let privileged = effective.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    let privileged = privileged.is_some_and(|mask| mask & CAP_SYS_PTRACE != 0);
    let elevate = if seccomp::is_confined() {
        "start the container with --cap-add SYS_PTRACE"
    } else {
        "run ptally with sudo"
    };
    let message = match setting("kernel.yama.ptrace_scope").as_deref() {
        Some("3") => Diagnostic::new("none can be read or traced: kernel.yama.ptrace_scope is 3").help("set it to 0 under /etc/sysctl.d, and reboot"),
        _ if privileged => return Finding::ok("every user's can be read and traced"),
        None | Some("0") => Diagnostic::new("only this user's can be read and traced").help(elevate),
        Some(scope) => Diagnostic::new(format!("their memory cannot be read, nor their calls traced: kernel.yama.ptrace_scope is {scope}")).help(format!("{elevate}, or sudo sysctl kernel.yama.ptrace_scope=0")),
    };
    Finding::of(Status::Limited, message)
}

fn libc_symbols() -> Finding {
    let mappings = tasks::code_mappings(Pid::own().main_thread()).unwrap_or_default();
    let is_libc = |name: &str| name.starts_with("libc.so") || name.starts_with("libc-");
    let libc = mappings.iter().find_map(|mapping| {
        mapping
            .path
            .file_name()?
            .to_str()
            .filter(|name| is_libc(name))?;
        Module::open(File::open(&mapping.path).ok()?, &mapping.path).ok()
    });
    match libc.as_ref().and_then(Module::debug_path) {
        Some(path) => Finding::ok(format!("found in {}", path.display())),
        None => Finding::of(
            Status::Limited,
            Diagnostic::new("no debug file was found, so libc's inner functions may have no names")
                .help("install libc6-dbg (Debian, Ubuntu) or glibc-debuginfo (Fedora, SUSE)"),
        ),
    }
}
