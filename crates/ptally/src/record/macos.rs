//! `ptally record` on macOS, where it samples the CPU time of one process. This file stands in for
//! `mod.rs` there. It is type-checked, and has not been run on a Mac.

mod file;

use crate::failure;
use crate::program::{self, NotRun};
use crate::render::shell_word;
use crate::render::summary;
use anyhow::{Context, Result};
use file::Output;
use ptally_base::Diagnostic;
use ptally_base::units::{parse_duration, parse_size};
use ptally_os::macos::job::{self, Child};
use ptally_process::Pid;
use ptally_recorder::cpu::Cpu;
use ptally_recorder::model::Model;
use ptally_recorder::{Options, Session, Waker};
use ptally_store::{EventKind, Recording};
use std::ffi::OsString;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(20);

/// Run a command and record where its CPU time goes
///
/// Threads are followed, and child processes are not. It needs root, or a debugger's entitlement.
/// ptally's own failures exit with 125, 126 or 127.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo ptally record -- ./server --port 80
  sudo ptally record -p 4182 --duration 1m")]
pub struct Args {
    #[command(flatten)]
    file: file::Args,

    /// What to record; the other events need Linux
    #[arg(short, long, value_name = "EVENTS", value_parser = ["cpu"])]
    events: Option<String>,

    /// CPU samples for each second that a thread runs
    #[arg(long, value_name = "N", default_value = "999")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=20_000))]
    hz: u32,

    /// End the recording, but not the command, after this time
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,

    /// End the recording, but not the command, once the file has reached this size
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<u64>,

    /// Print only errors
    #[arg(short, long)]
    quiet: bool,

    /// Follow a running process, until it ends or Ctrl-C
    #[arg(short, long, conflicts_with = "command")]
    pid: Option<Pid>,

    /// The command to run
    #[arg(
        value_name = "CMD",
        required_unless_present = "pid",
        trailing_var_arg = true
    )]
    command: Vec<OsString>,
}

impl Args {
    pub fn run(self) -> ExitCode {
        let recorded = match self.pid {
            Some(pid) => self.attach(pid),
            None => self.launch(),
        };
        recorded.unwrap_or_else(|error| failure::report(&error, program::exit_code_for(&error)))
    }

    fn attach(&self, pid: Pid) -> Result<ExitCode> {
        use ptally_process::Target;
        let name = ptally_os::open(pid)?.snapshot().name.clone();
        let (mut session, output) = self.start(pid, &name, name.as_bytes())?;
        output.reservation.confirm();
        let mut ended = false;
        while session.turn(|| {
            ended = !ptally_os::macos::is_running(pid);
            ended || job::take_signal().is_some()
        }) {}
        let written = finish(session, pid, ended.then(|| "ended".to_owned()));
        self.conclude(&output, written, None)?;
        Ok(ExitCode::SUCCESS)
    }

    fn launch(&self) -> Result<ExitCode> {
        let file = program::find(&self.command[0])?;
        let child =
            Child::start_held(&file, &self.command).map_err(|error| NotRun::new(&file, error))?;
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let arguments = program::command_line(&self.command);
        let (mut session, output) = (self.start(child.pid(), &name, &arguments))
            .inspect_err(|_| child.signal(libc::SIGKILL))?;
        child.signal(libc::SIGCONT);

        let mut status = Ok(None);
        while session.turn(|| {
            status = poll_child(&child);
            !matches!(status, Ok(None))
        }) {
            output.reservation.confirm_when_due();
        }
        let mut status = status?;
        let written = finish(session, child.pid(), status.map(program::outcome));
        if let Err(error) = self.conclude(&output, written, status) {
            failure::report(&error, 0);
        }
        loop {
            match status {
                Some(status) => return Ok(program::end_like(status)),
                None => {
                    std::thread::sleep(TICK);
                    status = poll_child(&child)?;
                }
            }
        }
    }

    fn start(&self, pid: Pid, name: &str, arguments: &[u8]) -> Result<(Session, Output)> {
        let output = self.file.reserve(name)?;
        let mut model = Model::default();
        model.processes.masker = self.file.masker();
        let words = model.processes.masker.mask_words(&self.command);
        let words: Vec<_> = words.iter().map(|word| shell_word(word.as_ref())).collect();
        let options = Options {
            path: output.reservation.path().to_owned(),
            command: if words.is_empty() {
                format!("{name} (pid {pid})")
            } else {
                words.join(" ")
            },
            events: vec![EventKind::Cpu],
            is_time_only: true,
            duration: self.duration,
            max_size: self.max_size,
            ..Options::default()
        };
        let start = |cpu| {
            let mut session = Session::start(options, model, Waker::default())?;
            session.follow(pid, arguments, None);
            session.add_source(Box::new(cpu));
            Ok(session)
        };
        job::catch_ending_signals();
        let session = Cpu::with_mach(pid, Duration::from_secs(1) / self.hz)
            .with_context(|| {
                Diagnostic::new(format!("cannot sample {name}"))
                    .help("use sudo; system, hardened and translated programs cannot be sampled")
            })
            .and_then(start)
            .inspect_err(|_| output.reservation.undo())?;
        Ok((session, output))
    }

    fn conclude(
        &self,
        output: &Output,
        written: Result<(), ptally_store::Error>,
        status: Option<ExitStatus>,
    ) -> Result<()> {
        if output.close(written, status)? && !self.quiet {
            let (mut text, recording) = (Vec::new(), Recording::open(output.reservation.path())?);
            summary::write_short(&mut text, recording, &output.name)?;
            eprint!("{}", String::from_utf8_lossy(&text));
        }
        Ok(())
    }
}

fn finish(
    mut session: Session,
    pid: Pid,
    outcome: Option<String>,
) -> Result<(), ptally_store::Error> {
    let processes = &mut session.model().processes;
    if let Some(upid) = processes.latest(pid).filter(|_| outcome.is_some()) {
        processes.end(upid, ptally_os::now());
    }
    session.finish(outcome)
}

/// Passes signals on, but for those of the terminal's keys, which the command has had itself.
fn poll_child(child: &Child) -> Result<Option<ExitStatus>> {
    if let Some(signal @ (libc::SIGHUP | libc::SIGTERM)) = job::take_signal() {
        child.signal(signal);
    }
    child.try_wait().context("lost track of the command")
}
