//! `ptally record`: runs a command, or follows a process, and writes a recording.

mod attach;
mod detach;
mod file;

mod launch;
mod plan;
mod push;
mod sources;

use crate::progress::Progress;
use crate::render::summary;
use crate::{failure, program};
use clap::builder::TypedValueParser;
use plan::Plan;
use ptally_base::units::{parse_duration, parse_size};
use ptally_process::Pid;
use ptally_recorder::Session;
use ptally_store::{EventKind, Recording};
use push::Pusher;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

/// Run a command and record where its memory and time go
///
/// Threads and child processes are followed. The command keeps its input, output, signals and exit
/// status; ptally's own words go to stderr. ptally's own failures exit with 125, 126 or 127.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptally record -- ./server --port 80          cheap enough to leave on
  ptally record --exact -e heap -- make -j8    every block of every process
  ptally record --purge -- ./job               what would the allocator give back?
  ptally record -e syscalls -- ./job           which stacks make which system calls
  ptally record -e wall -p 4182                what is it waiting for?
  ptally record -p 4182 --duration 1m          CPU and ledgers over time, from outside
  ptally record -e heap -p 4182 --duration 1m  who makes a running process grow?")]
pub struct Args {
    #[command(flatten)]
    file: file::Args,

    /// What to record, with commas between [default: all that is cheap and available]
    #[arg(short, long, value_name = "EVENTS", value_delimiter = ',')]
    events: Vec<Event>,

    /// Mean bytes allocated between heap samples [default: 32k]
    #[arg(long, value_name = "BYTES", value_parser = positive_size, conflicts_with = "exact")]
    interval: Option<u64>,

    /// Record every block instead of a sample
    #[arg(long)]
    exact: bool,

    /// CPU samples for each second that a thread runs [default: 999 with -e cpu, or else 99]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=20_000))]
    hz: Option<u32>,

    /// How to sample CPU time [default: perf, or timers where that is denied]
    #[arg(long, value_name = "ENGINE")]
    cpu_engine: Option<CpuEngine>,

    /// See system calls with ptrace alone [default: the kernel's tracepoints, where allowed]
    #[arg(long, value_name = "ENGINE", value_parser = ["ptrace"])]
    syscall_engine: Option<String>,

    /// Time between snapshots, all of which are then kept [default: 250ms, growing]
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    every: Option<Duration>,

    /// End the recording, but not the command, after this time
    #[arg(long, value_name = "TIME", value_parser = positive_time)]
    duration: Option<Duration>,

    /// End the recording, but not the command, once the file has reached this size
    #[arg(long, value_name = "SIZE", value_parser = positive_size)]
    max_size: Option<u64>,

    /// How long a thread may wait for a stalled ptally, or for its last ledger [default: 50ms,
    /// and at exit 250ms or 5% of the run; with --exact, 3s and 10s]
    #[arg(long, value_name = "TIME", value_parser = positive_time, env = "PTALLY_MAX_WAIT")]
    max_wait: Option<Duration>,

    /// Ask the allocator to release its free pages at exit, and whenever ptally gets SIGUSR2
    #[arg(long, conflicts_with = "pid")]
    purge: bool,

    /// Take settings from a heapprofd text config; flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Go on until the command's descendants have ended too
    #[arg(long, conflicts_with_all = ["detach", "pid"])]
    wait: bool,

    /// Let the command take over ptally's pid, and record from the background
    #[arg(long, conflicts_with = "pid")]
    detach: bool,

    /// Print only errors
    #[arg(short, long)]
    quiet: bool,

    /// Follow a running process until it ends or Ctrl-C; only with -e heap is anything injected
    #[arg(short, long, conflicts_with = "command")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)).map(Pid))]
    pid: Option<Pid>,

    /// The command to run
    #[arg(
        value_name = "CMD",
        required_unless_present = "pid",
        trailing_var_arg = true
    )]
    command: Vec<OsString>,

    #[command(flatten)]
    push: push::Args,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Event {
    /// Allocations and direct mappings, with their stacks
    Heap,
    /// Samples of where each thread spends its CPU time
    Cpu,
    /// Each thread's time running and waiting, with the stack and the reason of its waits
    Wall,
    /// Counts, time and errors of system calls; this slows every call
    Syscalls,
    /// Page faults, one in 16 of them unless --exact; this needs perf events
    Faults,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum CpuEngine {
    /// The kernel's perf events; any program
    Perf,
    /// A timer in each thread; glibc programs that ptally starts
    Timers,
    /// Stop each busy thread for a moment; any program, at a higher cost
    Ptrace,
}

impl Event {
    fn kind(self) -> EventKind {
        match self {
            Self::Heap => EventKind::Heap,
            Self::Faults => EventKind::Faults,
            Self::Cpu => EventKind::Cpu,
            Self::Wall => EventKind::Wall,
            Self::Syscalls => EventKind::Syscalls,
        }
    }
}

fn positive_size(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|&bytes| bytes > 0)
        .ok_or_else(|| "it must be at least one byte".to_owned())
}

fn positive_time(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|time| time.as_millis() > 0)
        .ok_or_else(|| "it must be at least 1ms".to_owned())
}

impl Args {
    pub fn run(self) -> ExitCode {
        let recorded = Plan::of(&self).and_then(|plan| match self.pid {
            Some(pid) => attach::record(&plan, pid),
            None if self.detach => detach::record(&plan),
            None => launch::record(&plan),
        });
        recorded.unwrap_or_else(|error| failure::report(&error, program::exit_code_for(&error)))
    }
}

/// Completes the recording and its uploads. `outcome` says how the command ended, if it has.
fn finish(
    plan: &Plan,
    session: Session,
    pusher: Option<Pusher>,
    outcome: Option<String>,
) -> Result<(), ptally_store::Error> {
    // While the command runs on, the terminal is its own.
    let is_shown =
        !plan.args.quiet && !plan.args.detach && (outcome.is_some() || plan.args.pid.is_some());
    let complete = || {
        let _progress = is_shown.then(|| Progress::start("finishing the recording"));
        let written = session.finish(outcome);
        if let Some(link) = plan.link.get() {
            link.wait_for_launches();
        }
        written
    };
    match pusher {
        Some(pusher) => pusher.finish(complete),
        None => complete(),
    }
}

/// Tells the user how the recording went. Returns whether it was written.
fn conclude(
    plan: &Plan,
    written: Result<(), ptally_store::Error>,
    status: Option<ExitStatus>,
) -> bool {
    match plan.output.close(written, status) {
        Ok(true) => {}
        Ok(false) => return false,
        Err(error) => {
            failure::report(&error, 0);
            return false;
        }
    }
    if plan.args.quiet && !plan.args.events.contains(&Event::Heap) {
        return true;
    }
    let path = &plan.output.name;
    let mut text = Vec::new();
    let told = Recording::open(&plan.options.path)
        .map_err(anyhow::Error::from)
        .and_then(|recording| {
            if !plan.args.quiet {
                summary::write_short(&mut text, recording, path)
            } else {
                // Asked for by name and not to be had: that is an error, even under -q.
                Ok(recording.require(ptally_store::Metric::Live, &recording.processes()?)?)
            }
        });
    let _ = io::stderr().write_all(&text);
    if let Err(error) = told {
        failure::report(&error, 0);
    }
    true
}
