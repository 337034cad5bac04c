//! Sends a recording's profiles while it is made.
//!
//! A thread of its own reads the file as any reader would, so neither the recorder nor the program
//! ever waits for the server, and the file is the same whatever the server does.

use super::intervals::{Intervals, Upload};
use super::limits::Rate;
use super::{Failure, FailureKind, Server};
use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A period lasts at least this many times what making its profiles took: 5% of one core.
const PERIODS_PER_READING: u32 = 20;
/// An upload is given up after this many periods, which also bounds the memory that they hold.
const MOST_ATTEMPTS: u32 = 5;
/// How long the last upload may delay ptally's exit.
const LAST_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Tally {
    made: u64,
    sent: u64,
    last_failure: Option<String>,
}

#[derive(Default)]
struct Shared {
    /// Held while the file is open for reading: the writer needs it alone to leave a single file.
    reading: Mutex<()>,
    tally: Mutex<Tally>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The thread that pushes.
pub struct Pusher {
    shared: Arc<Shared>,
    /// Dropping it asks for the last upload.
    stop: Sender<()>,
    /// Closed when the thread has ended.
    ended: Receiver<()>,
}

impl Pusher {
    /// Starts to send what this process records to `path`. `on_failure` hears of the first failure.
    pub fn start(
        server: Server,
        period: Duration,
        path: PathBuf,
        on_failure: Option<fn(&str)>,
    ) -> io::Result<Self> {
        let ((stop, stopped), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let shared = Arc::<Shared>::default();
        let mut worker = Worker {
            server,
            period,
            intervals: Intervals::new(path),
            waiting: Vec::new(),
            rate: Rate::new(),
            shared: Arc::clone(&shared),
            on_failure,
        };
        let work = move || {
            worker.run(&stopped);
            drop(running);
        };
        std::thread::Builder::new()
            .name("ptally-push".to_owned())
            .spawn(work)?;
        Ok(Self {
            shared,
            stop,
            ended,
        })
    }

    /// Lets `complete` end the recording, then sends what is left. Also returns what was not sent,
    /// in words.
    pub fn finish<T>(self, complete: impl FnOnce() -> T) -> (T, Option<String>) {
        let completed = {
            let _no_reader = lock(&self.shared.reading);
            complete()
        };
        drop(self.stop);
        let is_late = self.ended.recv_timeout(LAST_WAIT) == Err(RecvTimeoutError::Timeout);
        let tally = lock(&self.shared.tally);
        let why = tally
            .last_failure
            .as_deref()
            .unwrap_or("the server did not answer in time");
        let lost = match tally.made - tally.sent {
            0 => is_late.then(|| "the last profiles were not pushed in time".to_owned()),
            lost => Some(format!(
                "{lost} of {} profiles were not pushed: {why}",
                tally.made
            )),
        };
        (completed, lost)
    }
}

struct Worker {
    server: Server,
    period: Duration,
    intervals: Intervals,
    /// Uploads and how often they have failed, the oldest first.
    waiting: Vec<(Upload, u32)>,
    rate: Rate,
    shared: Arc<Shared>,
    on_failure: Option<fn(&str)>,
}

impl Worker {
    fn run(&mut self, stopped: &Receiver<()>) {
        let mut due = Instant::now() + self.period;
        loop {
            let left = due.saturating_duration_since(Instant::now());
            let is_last = stopped.recv_timeout(left) != Err(RecvTimeoutError::Timeout);
            let started = Instant::now();
            self.read(is_last);
            due = started + self.period.max(started.elapsed() * PERIODS_PER_READING);
            self.send();
            if is_last {
                return;
            }
        }
    }

    fn read(&mut self, is_last: bool) {
        let uploads = {
            let _reading = lock(&self.shared.reading);
            self.intervals.read_new()
        };
        match uploads {
            Ok(uploads) => {
                lock(&self.shared.tally).made += uploads.len() as u64;
                self.waiting
                    .extend(uploads.into_iter().map(|upload| (upload, 0)));
            }
            // The next period covers this one too, as when the file was not begun yet.
            Err(_) if !is_last => {}
            Err(error) => {
                lock(&self.shared.tally).made += 1;
                self.failed(format!("{error:#}"));
            }
        }
    }

    /// Tries each upload once. What the server says of one holds up no other.
    fn send(&mut self) {
        let mut is_away = false;
        for (upload, failures) in std::mem::take(&mut self.waiting) {
            let failure = match is_away {
                true => Some(FailureKind::Away),
                false => self.attempt(&upload),
            };
            is_away = failure == Some(FailureKind::Away);
            if failure.is_some_and(|kind| kind != FailureKind::Refused)
                && failures + 1 < MOST_ATTEMPTS
            {
                self.waiting.push((upload, failures + 1));
            }
        }
    }

    fn attempt(&mut self, upload: &Upload) -> Option<FailureKind> {
        std::thread::sleep(self.rate.wait_for(upload.size));
        let Err(Failure { kind, why }) = self.server.send(upload) else {
            self.rate.spend(upload.size);
            lock(&self.shared.tally).sent += 1;
            return None;
        };
        self.failed(why);
        Some(kind)
    }

    /// Only the first failure is told at once: stderr is the program's too.
    fn failed(&self, why: String) {
        let note = format!("cannot push: {why}");
        let is_first = lock(&self.shared.tally).last_failure.replace(why).is_none();
        if let Some(tell) = self.on_failure.filter(|_| is_first) {
            tell(&note);
        }
    }
}
