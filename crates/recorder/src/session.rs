//! One recording: it polls its sources, whichever they are, and has snapshots written.

use crate::model::Model;
use crate::processes::{ImageStart, Origin, SeenBy};
use crate::source::Source;
use crate::symbolizer::Symbolizer;
use crate::writer::{Haste, SnapshotWriter};
use crate::{Waker, cpu};
use ptally_os::Backoff;
use ptally_process::Pid;
use ptally_store::{EventKind, Upid, Value, key};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

/// What to record, and where to.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// A file from [`ptally_store::Writer::reserve`].
    pub path: PathBuf,
    /// The command, for the record.
    pub command: String,
    /// What is recorded, for the record.
    pub events: Vec<EventKind>,
    /// Whether only time was asked about, so that the answer does not lead with memory.
    pub is_time_only: bool,
    /// Whether detail matters more than cost.
    pub exact: bool,
    /// The time between snapshots. Without it they grow further apart, and old ones are merged.
    pub every: Option<Duration>,
    /// The time before the first snapshot, if not the usual.
    pub first_after: Option<Duration>,
    /// The recording ends after this time.
    pub duration: Option<Duration>,
    /// The recording ends when its file has this many bytes.
    pub max_size: Option<u64>,
}

/// A recording in progress.
pub struct Session {
    options: Options,
    model: Model,
    sources: Vec<Box<dyn Source>>,
    writer: SnapshotWriter,
    waker: Waker,
    start: u64,
    /// Since a source last could not wait.
    backoff: Backoff,
    next_tick: u64,
    next_snapshot: u64,
    last_write: u64,
}

/// With the time to name and write it, the file is to be less than a second behind.
const LONGEST_PERIOD: u64 = 800_000_000;

pub(crate) fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

impl Session {
    /// Starts the recording's threads, so every fork of ptally must be over. What `model` holds
    /// already is written at once.
    pub fn start(options: Options, mut model: Model, waker: Waker) -> io::Result<Self> {
        let start = ptally_os::now();
        model.declare_start(start, options.command.clone(), &options.events);
        let time_only = (key::TIME_ONLY, Value::Number(1));
        (model.batch.metadata).extend(options.is_time_only.then_some(time_only));
        let mut writer = SnapshotWriter::start(
            options.path.clone(),
            options.every.is_none(),
            Symbolizer::new(options.exact),
        )?;
        writer.send(&mut model, Haste::None);
        let backoff = Backoff::since(start);
        let mut session = Self {
            options,
            model,
            sources: Vec::new(),
            writer,
            waker,
            start,
            backoff,
            next_tick: start + nanos(backoff.wait(start)),
            next_snapshot: 0,
            last_write: start,
        };
        let first_after = session.options.first_after;
        session.next_snapshot = start + first_after.map_or(session.period(start), nanos);
        Ok(session)
    }

    /// The recording's state.
    pub fn model(&mut self) -> &mut Model {
        &mut self.model
    }

    /// Adds a source of events.
    pub fn add_source(&mut self, source: Box<dyn Source>) {
        self.sources.push(source);
    }

    /// Lets another thread end the session's sleep.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// Follows a process that no agent will announce. `arguments` are each ended by a NUL.
    pub fn follow(&mut self, pid: Pid, arguments: &[u8], heap_unseen: Option<String>) -> Upid {
        let start = ImageStart {
            pid,
            parent_pid: Pid::default(),
            origin: Origin::Exec,
            seen_by: SeenBy::Agent,
            ts: ptally_os::now(),
        };
        let upid = self.model.processes.begin(start);
        self.model.processes.name(upid, arguments);
        self.model.processes.row_mut(upid).heap_unseen = heap_unseen;
        upid
    }

    /// Handles what has happened, calls `is_over`, and unless that says so sleeps a little.
    /// Returns false when the recording should be finished.
    pub fn turn(&mut self, is_over: impl FnOnce() -> bool) -> bool {
        #[cfg(target_os = "linux")]
        {
            static STARTED: std::sync::Once = std::sync::Once::new();
            STARTED.call_once(ptally_os::linux::wrapper::shed_start_up);
        }
        self.waker.arm();
        let over = is_over();
        self.poll();
        let now = ptally_os::now();
        if now >= self.next_tick {
            self.tick(now);
        }
        let is_time = now >= self.next_snapshot;
        let is_wanted = self.sources.iter().any(|source| source.wants_snapshot());
        if (is_time || is_wanted) && !self.writer.is_busy() {
            if is_time {
                self.next_snapshot = (self.next_snapshot + self.period(now)).max(now);
            }
            self.snapshot(now);
            self.write_if_due(now, is_wanted);
        }
        if let Some(why) = self.limit_reached(now) {
            self.model.note(now, None, why);
            return false;
        }
        if !over {
            self.sleep(now);
        }
        !over && !self.writer.has_failed()
    }

    fn poll(&mut self) {
        for source in &mut self.sources {
            source.poll(&mut self.model);
        }
    }

    fn tick(&mut self, now: u64) {
        for source in self.sources.iter_mut().rev() {
            source.tick(&mut self.model, now);
        }
        if self.options.exact || !self.sources.iter().all(|source| source.can_wait()) {
            self.backoff = Backoff::since(now);
        }
        let limits = self.sources.iter().map(|source| source.longest_tick());
        self.next_tick = now + nanos(limits.fold(self.backoff.wait(now), Duration::min));
    }

    fn sleep(&mut self, now: u64) {
        let until = match self.writer.is_busy() {
            true => self.next_tick,
            false => self.next_tick.min(self.next_snapshot),
        };
        let limits = self
            .sources
            .iter_mut()
            .map(|source| source.longest_sleep(now));
        let longest = limits.fold(
            Duration::from_nanos(until.saturating_sub(now)),
            Duration::min,
        );
        if !longest.is_zero() {
            self.waker.sleep(longest);
        }
    }

    fn period(&self, now: u64) -> u64 {
        const SHORTEST: u64 = 250_000_000;
        // Writing is to take at most about a hundredth of the time.
        let growing = ((now - self.start) / 32)
            .max(self.writer.last_write_nanos() * 100)
            .clamp(SHORTEST, LONGEST_PERIOD);
        self.options.every.map_or(growing, nanos)
    }

    fn limit_reached(&self, now: u64) -> Option<String> {
        if self
            .options
            .duration
            .is_some_and(|duration| now - self.start >= nanos(duration))
        {
            Some("the recording ended at its time limit, while the program ran on".to_owned())
        } else if self
            .options
            .max_size
            .is_some_and(|size| self.writer.file_bytes() >= size)
        {
            Some("the recording ended at its size limit, while the program ran on".to_owned())
        } else {
            None
        }
    }

    fn snapshot(&mut self, now: u64) {
        for source in &mut self.sources {
            source.before_snapshot(&mut self.model);
        }
        let ts = self.model.open_snapshot(now);
        for source in &mut self.sources {
            source.snapshot(&mut self.model, ts);
        }
        self.model
            .batch
            .metadata
            .push((key::END, Value::Number(ts)));
        self.model.close_snapshot();
    }

    /// Much of a commit's cost is fixed, so snapshots that are close together share one.
    fn write_if_due(&mut self, now: u64, is_wanted: bool) {
        let is_urgent = self.sources.iter().any(|source| source.is_urgent());
        let Options {
            every, max_size, ..
        } = self.options;
        let may_wait = self.next_snapshot.saturating_sub(self.last_write) <= LONGEST_PERIOD
            && !(is_wanted || is_urgent || every.is_some() || max_size.is_some());
        if !may_wait {
            self.last_write = now;
            let haste = match every {
                _ if is_urgent => Haste::Urgent,
                None => Haste::Usual,
                Some(_) => Haste::None,
            };
            self.writer.send(&mut self.model, haste);
        }
    }

    /// Stops the sources, writes the rest and completes the file. `outcome` says how the command
    /// ended, if it has.
    pub fn finish(mut self, outcome: Option<String>) -> Result<(), ptally_store::Error> {
        self.poll();
        for source in &mut self.sources {
            source.wind_down(&mut self.model, outcome.is_some());
        }
        for source in self.sources.iter_mut().rev() {
            source.finish(&mut self.model);
        }
        cpu::name_jit_frames(&mut self.model);
        let outcome = outcome.map(|outcome| (key::OUTCOME, Value::Text(outcome)));
        self.model.batch.metadata.extend(outcome);
        self.snapshot(ptally_os::now());
        self.writer.send(&mut self.model, Haste::None);
        self.writer.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::{Cpu, Engine};
    use ptally_os::sampling::{Kind, Polling, Sample, Suspend, ThreadTime};
    use ptally_process::Tid;
    use ptally_store::{Filter, Metric, Recording, Writer};

    /// A thread that has used no time at the first poll, and 7 ms at every later one.
    struct Burst(Duration);

    impl Suspend for Burst {
        fn threads(&mut self) -> Vec<ThreadTime> {
            let used = std::mem::replace(&mut self.0, Duration::from_millis(7));
            vec![ThreadTime {
                pid: Pid(5),
                tid: Tid(900),
                used,
            }]
        }

        fn capture(&mut self, _: Pid, _: Tid) -> Option<Sample> {
            Some(Sample::default())
        }

        fn changes(&mut self, _: Pid, _: Tid) -> Vec<Kind> {
            Vec::new()
        }
    }

    #[test]
    fn the_samples_of_a_suspending_engine_reach_the_file() {
        let (folder, period) = (tempfile::tempdir().unwrap(), Duration::from_millis(1));
        let path = folder.path().join("r.ptally");
        Writer::reserve(&path, false).unwrap();
        let cpu = Cpu::new(
            Engine::Mach,
            period,
            Polling::new(Burst(Duration::ZERO), period),
            Default::default(),
        );
        let options = Options {
            path: path.clone(),
            events: vec![EventKind::Cpu],
            ..Options::default()
        };
        let mut session = Session::start(options, Model::default(), Waker::default()).unwrap();
        session.follow(Pid(5), b"/bin/app\0-x\0", None);
        session.add_source(Box::new(cpu.unwrap()));
        assert!(session.turn(|| false));
        session.finish(Some("ended".to_owned())).unwrap();

        let recording = Recording::open(&path).unwrap();
        let stacks = recording.by_stack(Metric::Cpu, &Filter::default()).unwrap();
        assert_eq!(
            stacks.iter().map(|(_, amount)| amount.value).sum::<i64>(),
            7
        );
        let processes = recording.processes().unwrap();
        assert_eq!((processes.len(), processes[0].name.as_str()), (1, "app"));
    }
}
