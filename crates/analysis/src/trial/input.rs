//! Gives every run the same standard input.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::process::{ChildStdin, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

/// No more of a pipe is kept.
const MOST_KEPT: u64 = 4 << 30;

pub(super) enum Input {
    /// A terminal cannot be replayed, so runs get nothing.
    Nothing,
    /// A file, and where in it the caller was.
    File(File, u64),
    Pipe(Arc<Spool>),
}

/// What has come through a pipe so far. It is read only as far as a run takes it, so a pipe that
/// nobody writes to or closes holds nothing up.
pub(super) struct Spool {
    source: Mutex<File>,
    kept: OnceLock<File>,
    length: AtomicU64,
    is_cut: AtomicBool,
}

impl Input {
    pub fn of_caller() -> Self {
        let open = || {
            let mut file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
            let kind = file.metadata()?.file_type();
            io::Result::Ok(if kind.is_file() {
                let start = file.stream_position()?;
                Self::File(file, start)
            } else if kind.is_fifo() || kind.is_socket() {
                Self::Pipe(Arc::new(Spool {
                    source: Mutex::new(file),
                    kept: OnceLock::new(),
                    length: AtomicU64::new(0),
                    is_cut: AtomicBool::new(false),
                }))
            } else {
                Self::Nothing
            })
        };
        open().unwrap_or(Self::Nothing)
    }

    /// The standard input of the next run. If that is a pipe, pass it to [`Self::feed`].
    pub fn rewound(&self) -> io::Result<Stdio> {
        Ok(match self {
            Self::Nothing => Stdio::null(),
            Self::File(file, start) => {
                let mut file = file.try_clone()?;
                file.seek(SeekFrom::Start(*start))?;
                file.into()
            }
            Self::Pipe(_) => Stdio::piped(),
        })
    }

    /// Writes to `pipe` on a thread, which ends when the input does or when nobody reads.
    pub fn feed(&self, pipe: Option<ChildStdin>) -> io::Result<()> {
        if let (Self::Pipe(spool), Some(pipe)) = (self, pipe) {
            let spool = Arc::clone(spool);
            std::thread::Builder::new().spawn(move || {
                if spool.replay(pipe).is_err() {
                    spool.is_cut.store(true, SeqCst);
                }
            })?;
        }
        Ok(())
    }

    /// Whether a run got less than the whole input.
    pub fn is_cut(&self) -> bool {
        matches!(self, Self::Pipe(spool) if spool.is_cut.load(SeqCst))
    }
}

impl Spool {
    fn replay(&self, mut pipe: ChildStdin) -> io::Result<()> {
        let (mut buffer, mut at) = (vec![0; 64 << 10], 0);
        loop {
            if at == self.length.load(SeqCst) {
                self.fetch(at, &mut buffer)?;
            }
            let length = (self.length.load(SeqCst) - at).min(buffer.len() as u64);
            let Some(kept) = self.kept.get().filter(|_| length > 0) else {
                return Ok(());
            };
            let piece = &mut buffer[..length as usize];
            kept.read_exact_at(piece, at)?;
            if pipe.write_all(piece).is_err() {
                return Ok(());
            }
            at += length;
        }
    }

    /// Keeps what follows `end`, unless the feeder of an earlier run has done so meanwhile.
    fn fetch(&self, end: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut source = self.source.lock().map_err(|_| io::ErrorKind::Other)?;
        if self.length.load(SeqCst) > end {
            return Ok(());
        }
        let read = source.read(buffer)?;
        if read == 0 {
            return Ok(());
        } else if end >= MOST_KEPT {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let kept = match self.kept.get() {
            Some(kept) => kept,
            None => tempfile::tempfile().map(|file| self.kept.get_or_init(|| file))?,
        };
        kept.write_all_at(&buffer[..read], end)?;
        self.length.fetch_add(read as u64, SeqCst);
        Ok(())
    }
}
