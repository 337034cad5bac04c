//! The thread that symbolizes and writes, so that neither holds up the reading of events.

use crate::model::Model;
use crate::symbolizer::{Additions, Symbolizer};
use ptally_store::{Batch, Error, Writer};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Instant;

#[derive(Default)]
struct Progress {
    unwritten: AtomicUsize,
    file_bytes: AtomicU64,
    last_write_nanos: AtomicU64,
}

pub(crate) struct Scribe {
    work: Sender<(Batch, Additions)>,
    thread: JoinHandle<Result<(), Error>>,
    progress: Arc<Progress>,
    /// How many modules, frames and call sites have been sent.
    sent: [usize; 3],
}

impl Scribe {
    /// Starts writing to a reserved `path`. With `merge`, old snapshots are merged.
    pub fn start(path: PathBuf, merge: bool, symbolizer: Symbolizer) -> std::io::Result<Self> {
        let (work, queue) = mpsc::channel();
        let progress = Arc::<Progress>::default();
        let shared = Arc::clone(&progress);
        let thread = thread::Builder::new().name("ptally-write".to_owned());
        let thread = thread
            .spawn(move || write_all(Writer::start(&path)?, &queue, &shared, merge, symbolizer))?;
        Ok(Self {
            work,
            thread,
            progress,
            sent: [0; 3],
        })
    }

    /// Hands over all that `model` has gained.
    pub fn send(&mut self, model: &mut Model) {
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
        let _ = self.work.send((model.take_batch(), additions));
    }

    /// Whether an earlier snapshot is still being written.
    pub fn is_busy(&self) -> bool {
        self.progress.unwritten.load(Relaxed) > 0
    }

    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    /// How long the last snapshot took to write.
    pub fn last_write_nanos(&self) -> u64 {
        self.progress.last_write_nanos.load(Relaxed)
    }

    pub fn file_bytes(&self) -> u64 {
        self.progress.file_bytes.load(Relaxed)
    }

    /// Waits until all is written and the file is complete.
    pub fn finish(self) -> Result<(), Error> {
        drop(self.work);
        self.thread
            .join()
            .unwrap_or_else(|_| Err(Error::Storage("the writing thread panicked".to_owned())))
    }
}

fn write_all(
    mut writer: Writer,
    queue: &Receiver<(Batch, Additions)>,
    progress: &Progress,
    merge: bool,
    mut symbolizer: Symbolizer,
) -> Result<(), Error> {
    for (count, (mut batch, additions)) in (1..).zip(queue) {
        symbolizer.complete(additions, &mut batch);
        let start = Instant::now();
        writer.write(&batch)?;
        progress
            .last_write_nanos
            .store(start.elapsed().as_nanos() as u64, Relaxed);
        if count % Writer::WRITES_BETWEEN_THINNINGS == 0 {
            writer.thin(merge)?;
        }
        progress.file_bytes.store(
            writer.path().metadata().map_or(0, |file| file.len()),
            Relaxed,
        );
        progress.unwritten.fetch_sub(1, Relaxed);
    }
    writer.finish()
}
