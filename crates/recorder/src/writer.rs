//! The thread that writes, so that the disk does not hold up the reading of events.

use crate::model::Model;
use crate::naming::Naming;
use crate::symbolizer::{Additions, Symbolizer};
use ptally_store::{Batch, Error, Writer};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How often late names are polled for.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How soon figures must be in the file. Names that are not ready by then follow them.
#[derive(Clone, Copy)]
pub(crate) enum Haste {
    None,
    /// The file is nearly a second behind.
    Usual,
    /// The recorder may be killed at any moment, as near a cgroup's limit.
    Urgent,
}

impl Haste {
    fn wait_for_names(self) -> Duration {
        Duration::from_millis(match self {
            Self::None => 400,
            Self::Usual => 60,
            Self::Urgent => 10,
        })
    }
}

#[derive(Default)]
struct Progress {
    unwritten: AtomicUsize,
    file_bytes: AtomicU64,
    last_write_nanos: AtomicU64,
}

/// Joins its thread when dropped, so that no file is written after its recording is given up.
struct Joined(Option<JoinHandle<Result<(), Error>>>);

impl Joined {
    fn join(&mut self) -> Result<(), Error> {
        let panicked = |_| Err(Error::Storage("the writing thread panicked".to_owned()));
        (self.0.take()).map_or(Ok(()), |thread| thread.join().unwrap_or_else(panicked))
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.join();
    }
}

pub(crate) struct SnapshotWriter {
    /// Dropped first, which ends the thread.
    work: Sender<(Batch, Additions, Haste)>,
    thread: Joined,
    progress: Arc<Progress>,
    /// How many modules, frames and call sites have been sent.
    sent: [usize; 3],
}

impl SnapshotWriter {
    /// Starts writing to a reserved `path`. With `merge`, old snapshots are merged.
    pub fn start(path: PathBuf, merge: bool, mut symbolizer: Symbolizer) -> std::io::Result<Self> {
        // Done before the command runs, whose first act may be to empty the folder.
        let writer = Writer::start(&path);
        let naming = Naming::start(move |additions, rows| symbolizer.complete(additions, rows))?;
        let (work, queue) = mpsc::channel();
        let progress = Arc::<Progress>::default();
        let shared = Arc::clone(&progress);
        let thread = thread::Builder::new().name("ptally-write".to_owned());
        let thread = thread.spawn(move || write_all(writer?, &queue, &shared, merge, naming))?;
        Ok(Self {
            work,
            thread: Joined(Some(thread)),
            progress,
            sent: [0; 3],
        })
    }

    /// Hands over all that `model` has gained.
    pub fn send(&mut self, model: &mut Model, haste: Haste) {
        let (modules, frames, callsites) = (
            model.modules.all(),
            model.stacks.frames(),
            model.stacks.callsites(),
        );
        let [old_modules, old_frames, old_callsites] = std::mem::replace(
            &mut self.sent,
            [modules.len(), frames.len(), callsites.len()],
        );
        let additions = Additions {
            modules: modules[old_modules..].to_vec(),
            frames: frames[old_frames..].to_vec(),
            callsites: callsites[old_callsites..].to_vec(),
        };
        self.progress.unwritten.fetch_add(1, Relaxed);
        // If the thread has failed, `has_failed` shows it and `finish` says why.
        let _ = self.work.send((model.take_batch(), additions, haste));
    }

    /// Whether an earlier snapshot is still being written.
    pub fn is_busy(&self) -> bool {
        self.progress.unwritten.load(Relaxed) > 0
    }

    pub fn has_failed(&self) -> bool {
        self.thread.0.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// How long the last snapshot took to write.
    pub fn last_write_nanos(&self) -> u64 {
        self.progress.last_write_nanos.load(Relaxed)
    }

    pub fn file_bytes(&self) -> u64 {
        self.progress.file_bytes.load(Relaxed)
    }

    /// Waits until all is written and the file is complete.
    pub fn finish(mut self) -> Result<(), Error> {
        drop(self.work);
        self.thread.join()
    }
}

fn write_all(
    mut writer: Writer,
    queue: &Receiver<(Batch, Additions, Haste)>,
    progress: &Progress,
    merge: bool,
    mut naming: Naming,
) -> Result<(), Error> {
    let mut count = 0;
    loop {
        let next = match naming.is_behind() {
            true => queue.recv_timeout(POLL_INTERVAL),
            false => queue.recv().map_err(RecvTimeoutError::from),
        };
        let is_end = matches!(next, Err(RecvTimeoutError::Disconnected));
        if let Ok((mut batch, additions, haste)) = next {
            naming.complete(additions, &mut batch, haste.wait_for_names());
            let start = Instant::now();
            writer.write(&batch)?;
            (progress.last_write_nanos).store(start.elapsed().as_nanos() as u64, Relaxed);
            count += 1;
            if count % Writer::WRITES_BETWEEN_THINNINGS == 0 {
                writer.thin(merge)?;
            }
            let file_bytes = writer.path().metadata().map_or(0, |file| file.len());
            progress.file_bytes.store(file_bytes, Relaxed);
            progress.unwritten.fetch_sub(1, Relaxed);
        }
        while let Some(named) = naming.revision(is_end) {
            writer.revise(&named)?;
        }
        if is_end {
            return writer.finish();
        }
    }
}
