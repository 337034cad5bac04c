//! One run of the command, measured from outside.

use super::effect::Observed;
use super::input::Input;
use super::{Plan, Variant};
use crate::live::Depth;
use anyhow::{Context, Result, ensure};
use ptally_base::Diagnostic;
use ptally_os::linux::job::{self, Job};
use ptally_os::secrets::Masker;
use ptally_process::Pid;
use std::fmt;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStderr, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

const SAMPLE_EVERY: Duration = Duration::from_millis(5);
/// Sampling holds the program's lock on its map, so it takes at most one part in so many.
const SAMPLING_SHARE: u32 = 10;
const LONGEST_BETWEEN_LOOKS: Duration = Duration::from_millis(500);

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// With this status.
    Exited(i32),
    /// By this signal, which was not ours.
    Killed(i32),
    /// It ran for as long as it was meant to.
    Stopped,
}

impl Ending {
    /// Whether nothing went wrong.
    pub fn is_success(self) -> bool {
        matches!(self, Self::Exited(0) | Self::Stopped)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exited(status) => write!(f, "exited with status {status}"),
            Self::Killed(signal) => write!(f, "was killed by signal {signal}"),
            Self::Stopped => f.write_str("ran until it was stopped"),
        }
    }
}

/// The figures of one run, over the command and all that descend from it.
pub struct Run {
    /// The most bytes at one moment.
    pub peak: u64,
    /// The bytes on average over time.
    pub mean: u64,
    /// User and system time.
    pub cpu: Duration,
    /// From its start to its end.
    pub elapsed: Duration,
    /// How it ended.
    pub ending: Ending,
    /// If it failed, its last line on stderr, without secrets.
    pub complaint: Option<String>,
    /// How many processes outlived the command, and were ended.
    pub left_behind: usize,
    pub(super) observed: Option<Observed>,
}

/// With a `depth`, another thread looks at the largest process from time to time.
pub(super) fn run(
    plan: &Plan,
    variant: &Variant,
    input: &Input,
    depth: Option<Depth>,
) -> Result<Run> {
    let mut command = Command::new(&plan.program);
    command
        .arg0(&plan.words[0])
        .args(&plan.words[1..])
        .envs(&variant.environment);
    command
        .stdin(input.rewound()?)
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let (mut job, mut child) = Job::start(&mut command)
        .with_context(|| format!("cannot run `{}`", plan.program.display()))?;
    let (largest, (stop, stopped)) = (&AtomicU32::new(child.id()), mpsc::channel());
    let measured = thread::scope(|scope| {
        input.feed(child.stdin.take())?;
        let said = last_line(child.stderr.take())?;
        let look = |depth| move || observe(largest, depth, &stopped);
        let observer = depth.map(|depth| thread::Builder::new().spawn_scoped(scope, look(depth)));
        let mut run = sample(&mut job, plan.duration, largest);
        drop(stop);
        run.observed = observer.transpose()?.and_then(|thread| thread.join().ok()?);
        anyhow::Ok((run, said))
    });
    ensure!(
        job.end(),
        Diagnostic::new("some of the command's processes could not be ended")
            .help("they may belong to another user; end them, and try as that user")
    );
    let (mut run, said) = measured?;
    (run.cpu, run.peak) = (job.cpu, run.peak.max(job.peak_rss));
    if !run.ending.is_success() {
        // A process outside the job may have been handed the pipe.
        let line = said.recv_timeout(Duration::from_secs(1)).ok();
        run.complaint = line.map(|line| Masker::default().mask(&line));
    }
    Ok(run)
}

/// Follows `job` until it is over. Within a `duration`, a daemon goes on after its command.
fn sample(job: &mut Job, duration: Option<Duration>, largest: &AtomicU32) -> Run {
    let start = Instant::now();
    let (mut peak, mut area, mut elapsed, mut last) = (0, 0.0, Duration::ZERO, 0);
    let (ending, left_behind) = loop {
        let (left, now) = (job.refresh(), start.elapsed());
        area += last as f64 * (now - elapsed).as_secs_f64();
        elapsed = now;
        let ending = job.status.map(|status| match status.code() {
            Some(status) => Ending::Exited(status),
            None => Ending::Killed(status.signal().unwrap_or(0)),
        });
        let is_over = |ending: &Ending| left == 0 || duration.is_none() || !ending.is_success();
        if let Some(ending) = ending.filter(is_over) {
            break (ending, left);
        }
        if duration.is_some_and(|most| now >= most) || job::interruption().is_some() {
            break (Ending::Stopped, 0);
        }
        let footprint = job.footprint();
        (peak, last) = (peak.max(footprint.bytes), footprint.bytes);
        largest.store(footprint.largest.unwrap_or_default().0, Relaxed);
        let pause = SAMPLE_EVERY.max((start.elapsed() - now) * SAMPLING_SHARE);
        let time_left = duration.map_or(pause, |most| most.saturating_sub(start.elapsed()));
        thread::sleep(pause.min(time_left));
    };
    Run {
        peak,
        mean: (area / elapsed.as_secs_f64()) as u64,
        cpu: Duration::ZERO,
        elapsed,
        ending,
        complaint: None,
        left_behind,
        observed: None,
    }
}

/// Looks ever less often until `stopped` is closed.
fn observe(largest: &AtomicU32, depth: Depth, stopped: &Receiver<()>) -> Option<Observed> {
    let (mut seen, mut pause) = (None::<Observed>, Duration::from_millis(1));
    let mut cost = Duration::ZERO;
    while stopped.recv_timeout(pause.max(cost)) == Err(RecvTimeoutError::Timeout) {
        let start = Instant::now();
        if let Some(now) = Observed::of(Pid(largest.load(Relaxed)), depth) {
            seen = Some(now.merged_with(seen));
        }
        // A timed run is disturbed less.
        cost = start.elapsed()
            * if depth == Depth::Map {
                SAMPLING_SHARE
            } else {
                1
            };
        pause = (pause + pause / 2).min(LONGEST_BETWEEN_LOOKS);
    }
    seen
}

/// Drains `stderr`, and at its end sends its last line that is not blank.
fn last_line(stderr: Option<ChildStderr>) -> std::io::Result<Receiver<String>> {
    const LONGEST: u64 = 400;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let (mut reader, mut last, mut line) = (BufReader::new(stderr?), Vec::new(), Vec::new());
        while (&mut reader)
            .take(LONGEST)
            .read_until(b'\n', &mut line)
            .ok()?
            > 0
        {
            if line.len() as u64 == LONGEST && !line.ends_with(b"\n") {
                reader.skip_until(b'\n').ok()?;
                // Half a secret would not be recognized.
                line.truncate(line.iter().rposition(|&byte| byte == b' ').unwrap_or(0));
            }
            if !line.trim_ascii().is_empty() {
                std::mem::swap(&mut last, &mut line);
            }
            line.clear();
        }
        let last = Some(last.trim_ascii()).filter(|last| !last.is_empty())?;
        sender.send(String::from_utf8_lossy(last).into_owned()).ok()
    })?;
    Ok(receiver)
}
