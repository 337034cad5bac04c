//! A thread that keeps an engine's small buffers empty, however busy the recorder is.

use super::early::{EarlyReaders, lock};
use ptally_os::sampling::{Engine, Kind, Record, Totals};
use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

/// Samples are dropped, and counted, while this many bytes of stacks wait for the recorder.
const MOST_WAITING_BYTES: usize = 64 << 20;

#[derive(Default)]
struct Queue {
    records: Vec<Record>,
    stack_bytes: usize,
    /// Whatever a record from before this time depends on has been queued too.
    settled: u64,
    dropped: u64,
    stopping: bool,
}

impl Queue {
    fn settle(&mut self, time: u64) {
        self.settled = self.settled.max(time);
    }

    fn push(&mut self, record: Record) {
        if let Kind::Sample(sample) = &record.kind {
            if self.stack_bytes > MOST_WAITING_BYTES {
                self.dropped += u64::from(sample.periods);
                return;
            }
            self.stack_bytes += sample.stack.len();
        }
        self.records.push(record);
    }
}

/// What the threads of a pump share.
struct Shared {
    queue: Mutex<Queue>,
    /// Whose frames to read, and whether that is left to the pump.
    readers: Option<(Arc<EarlyReaders>, bool)>,
}

impl Shared {
    fn deliver(&self, mut record: Record) {
        if let Some((readers, reads_frames)) = &self.readers {
            readers.follow(&record);
            if *reads_frames && let Kind::Sample(sample) = &mut record.kind {
                readers.read(record.pid, record.tid, Some(record.time), sample);
            }
        }
        lock(&self.queue).push(record);
    }

    fn wants_prompt_readers(&self) -> bool {
        (self.readers.as_ref())
            .is_some_and(|(readers, reads_frames)| *reads_frames && readers.any())
            && !lock(&self.queue).stopping
    }

    fn run(&self, mut engine: impl Engine, woken: BorrowedFd) -> Totals {
        let read_promptly = |mut reader: Box<dyn Engine>| {
            while self.wants_prompt_readers() {
                reader.wait(woken);
                reader.drain(&mut |record| self.deliver(record));
            }
        };
        thread::scope(|scope| {
            let (mut stopping, mut readers) = (false, Vec::<thread::ScopedJoinHandle<()>>::new());
            while !stopping {
                readers.retain(|reader| !reader.is_finished());
                if readers.is_empty() && self.wants_prompt_readers() {
                    readers.extend(engine.prompt_readers().into_iter().filter_map(|reader| {
                        let builder = thread::Builder::new().name("ptally-frames".to_owned());
                        builder
                            .spawn_scoped(scope, move || read_promptly(reader))
                            .ok()
                    }));
                }
                engine.wait(woken);
                stopping = lock(&self.queue).stopping;
                let before = ptally_os::now();
                engine.drain(&mut |record| self.deliver(record));
                lock(&self.queue).settle(if stopping { u64::MAX } else { before });
            }
        });
        engine.totals()
    }
}

/// Runs an [`Engine`] until stopped or dropped.
pub(super) struct Pump {
    shared: Arc<Shared>,
    wake: PipeWriter,
    thread: Option<JoinHandle<Totals>>,
    /// Records that were taken from the queue before they had settled.
    early: Vec<Record>,
}

impl Pump {
    /// `readers` follow the records. With the flag, they are shown each sample as soon as can be.
    pub fn start(
        engine: impl Engine + 'static,
        readers: Option<(Arc<EarlyReaders>, bool)>,
    ) -> io::Result<Self> {
        Self::start_as("ptally-cpu", engine, readers)
    }

    /// The same, with another `name` for its thread.
    pub fn start_as(
        name: &str,
        engine: impl Engine + 'static,
        readers: Option<(Arc<EarlyReaders>, bool)>,
    ) -> io::Result<Self> {
        let (woken, wake) = ptally_os::pipe()?;
        let queue = Mutex::default();
        let shared = Arc::new(Shared { queue, readers });
        let own = Arc::clone(&shared);
        let builder = thread::Builder::new().name(name.to_owned());
        Ok(Self {
            thread: Some(builder.spawn(move || own.run(engine, woken.as_fd()))?),
            shared,
            wake,
            early: Vec::new(),
        })
    }

    /// Adds records of what happened before the engine started.
    #[cfg(target_os = "linux")]
    pub fn insert(&mut self, records: impl Iterator<Item = Record>) {
        self.early.extend(records);
    }

    /// Settles all records up to now, of which `drain` gives those that the engine has yet to read.
    #[cfg(target_os = "linux")]
    pub fn catch_up(&self, drain: impl FnOnce(&mut dyn FnMut(Record))) {
        let before = ptally_os::now();
        drain(&mut |record| self.shared.deliver(record));
        lock(&self.shared.queue).settle(before);
    }

    /// The records that have settled, in order of time.
    pub fn take(&mut self) -> Vec<Record> {
        let mut records = std::mem::take(&mut self.early);
        let mut queue = lock(&self.shared.queue);
        records.append(&mut queue.records);
        queue.stack_bytes = 0;
        let settled = queue.settled;
        drop(queue);
        records.sort_by_key(|record| record.time);
        self.early = records.split_off(records.partition_point(|record| record.time <= settled));
        records
    }

    /// How many samples found the queue full.
    pub fn dropped(&self) -> u64 {
        lock(&self.shared.queue).dropped
    }

    /// Ends sampling, so that all records settle.
    pub fn stop(&mut self) -> Option<Totals> {
        let thread = self.thread.take()?;
        lock(&self.shared.queue).stopping = true;
        // If this fails, the engine's wait still ends by itself.
        let _ = self.wake.write_all(&[0]);
        thread.join().ok()
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.stop();
    }
}
