//! Stopping a thread with ptrace for one sample. It is seized for that moment only, so its
//! signals and system calls never pass through us.

use super::wait::peek;
use super::{Follow, Resume, Stop, Tracee};
use crate::CodeMapping;
use crate::linux::procfs::{Stat, numbered, text};
use crate::linux::tasks;
use crate::sampling::{Inspector, Kind, Sample, Suspend, ThreadTime, copy_stack};
use ptally_process::{Pid, Tid};
use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

/// How often all processes are searched for new descendants.
const SEARCH_EVERY: Duration = Duration::from_millis(10);
/// One library can replace another of the same size unnoticed, but only for this long.
const MAP_TRUSTED_FOR: Duration = Duration::from_millis(50);

/// How long a thread may take to stop. It has to be given a CPU first.
const PATIENCE: Duration = Duration::from_millis(50);

/// A process and its descendants, as a [`Suspend`].
pub struct Suspender {
    processes: HashMap<Pid, Process>,
    /// The processes that have been looked at, ours or not.
    seen: HashSet<Pid>,
    searched: Instant,
    /// Seized threads that were slow to stop, or were killed while stopped.
    unreleased: Vec<Tracee>,
    inspector: Inspector,
}

#[derive(Default)]
struct Process {
    /// Where its code and stack start, which tells one exec from the next.
    image: Option<[Option<u64>; 2]>,
    /// Its virtual size and the time when the map was last read.
    map_read: Option<(Option<u64>, Instant)>,
    code: Vec<CodeMapping>,
    names: HashMap<Tid, String>,
}

impl Suspender {
    /// Covers `pid` and the processes that it starts from now on.
    pub fn new(pid: Pid, inspector: Inspector) -> io::Result<Self> {
        super::mute_stops();
        let mut suspender = Self {
            processes: HashMap::new(),
            seen: numbered("/proc")?.into_iter().map(Pid).collect(),
            searched: Instant::now(),
            unreleased: Vec::new(),
            inspector,
        };
        suspender.add(pid)?;
        Ok(suspender)
    }

    /// Covers one more process in the same way.
    pub fn add(&mut self, pid: Pid) -> io::Result<()> {
        // Seizing stops nothing, and ends with the thread that did it.
        let probe =
            std::thread::spawn(move || Tracee::seize(pid.main_thread(), Follow::Thread).map(drop));
        probe
            .join()
            .unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))?;
        self.processes.insert(pid, Process::default());
        Ok(())
    }

    fn find_descendants(&mut self) {
        self.searched = Instant::now();
        let running = numbered("/proc").unwrap_or_default();
        let running: Vec<_> = running.into_iter().map(Pid).collect();
        for &pid in running.iter().filter(|pid| !self.seen.contains(pid)) {
            let parent = Stat::read(pid)
                .ok()
                .and_then(|stat| stat.number(Stat::PARENT));
            if parent.is_some_and(|parent| self.processes.contains_key(&Pid(parent as u32))) {
                self.processes.entry(pid).or_default();
            }
        }
        self.seen = running.into_iter().collect();
        self.processes.retain(|pid, _| self.seen.contains(pid));
    }
}

/// Lets a stopped thread go. Fails if it was killed meanwhile, and so has yet to be collected.
fn release(tracee: Tracee, stop: Stop) -> bool {
    // It may have gone to sleep between our look and the interrupt.
    tracee.restart_interrupted_wait(true);
    let signal = if let Stop::Signal(signal) = stop {
        signal
    } else {
        0
    };
    tracee.resume(Resume::Detached, signal).is_ok()
}

impl Suspend for Suspender {
    fn threads(&mut self) -> Vec<ThreadTime> {
        self.unreleased.retain(|&tracee| {
            peek(tracee).is_ok_and(|stop| stop.is_none_or(|stop| !release(tracee, stop)))
        });
        if self.searched.elapsed() >= SEARCH_EVERY {
            self.find_descendants();
        }
        let time = |(pid, tid)| {
            let figures = text(format!("/proc/{pid}/task/{tid}/schedstat")).ok()?;
            let used = Duration::from_nanos(figures.split(' ').next()?.parse().ok()?);
            Some(ThreadTime { pid, tid, used })
        };
        (self.processes.keys())
            .flat_map(|&pid| tasks::threads(pid).into_iter().map(move |tid| (pid, tid)))
            .filter_map(time)
            .collect()
    }

    fn capture(&mut self, pid: Pid, tid: Tid) -> Option<Sample> {
        tasks::is_running(pid, tid).then_some(())?;
        let tracee = Tracee::seize(tid, Follow::Thread).ok()?;
        let _ = tracee.interrupt();
        let asked = Instant::now();
        let stop = loop {
            match peek(tracee).ok()? {
                Some(stop) => break stop,
                None if asked.elapsed() < PATIENCE => std::thread::sleep(Duration::from_micros(1)),
                None => {
                    self.unreleased.push(tracee);
                    return None;
                }
            }
        };
        let registers = tracee.registers().ok();
        let stack = registers.map(|at| copy_stack(at.sp(), |from, to| tracee.read(from, to)));
        let mut sample = Sample {
            registers,
            stack: stack.unwrap_or_default(),
            ..Sample::default()
        };
        (self.inspector)(pid, tid, &mut sample);
        self.unreleased
            .extend((!release(tracee, stop)).then_some(tracee));
        Some(sample)
    }

    fn changes(&mut self, pid: Pid, tid: Tid) -> Vec<Kind> {
        const VIRTUAL_SIZE: usize = 23;
        const START_OF_CODE_AND_STACK: [usize; 2] = [26, 28];
        let (mut changes, process) = (Vec::new(), self.processes.entry(pid).or_default());
        let Ok(stat) = Stat::read(tid) else {
            return changes;
        };
        let image = Some(START_OF_CODE_AND_STACK.map(|field| stat.number(field)));
        // In the middle of an exit or an exec there is no code, and that is no new program.
        if matches!(image, Some([Some(0), _])) {
            return changes;
        }
        if process.image.is_some() && process.image != image {
            *process = Process::default();
            changes.push(Kind::Executed(stat.name().to_owned()));
        }
        process.image = image;
        if process
            .names
            .get(&tid)
            .is_none_or(|name| name != stat.name())
        {
            process.names.insert(tid, stat.name().to_owned());
            changes.push(Kind::Named(stat.name().to_owned()));
        }
        let size = stat.number(VIRTUAL_SIZE);
        if process
            .map_read
            .is_none_or(|(then, at)| then != size || at.elapsed() >= MAP_TRUSTED_FOR)
        {
            process.map_read = Some((size, Instant::now()));
            let mut code = tasks::code_mappings(tid).unwrap_or_default();
            code.retain(|mapping| mapping.executable);
            let new = code
                .iter()
                .filter(|mapping| !process.code.contains(mapping));
            changes.extend(new.cloned().map(Kind::Mapped));
            process.code = code;
        }
        changes
    }
}
