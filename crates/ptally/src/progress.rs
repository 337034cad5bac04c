//! A sign of life on the terminal, for work that takes longer than a second.

use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const QUIET_FOR: Duration = Duration::from_secs(1);
const REDRAW_EVERY: Duration = Duration::from_millis(125);
const SPINNER: [char; 4] = ['|', '/', '-', '\\'];
const ERASE_LINE: &str = "\r\x1b[K";

/// What the work last said of itself. It is shown in place of what it began as.
static STAGE: Mutex<Option<String>> = Mutex::new(None);

/// Changes the line of progress.
pub fn now_doing(stage: String) {
    if let Ok(mut shown) = STAGE.lock() {
        *shown = Some(stage);
    }
}

/// Whether `stream` is a terminal that can move its cursor.
pub fn is_screen(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Shows what is being done, and for how long, on stderr. Dropping it erases the line.
pub struct Progress(Option<(Sender<()>, JoinHandle<()>)>);

impl Progress {
    pub fn start(doing: &'static str) -> Self {
        if !is_screen(&io::stderr()) {
            return Self(None);
        }
        let (stop, stopped) = mpsc::channel();
        let started = Instant::now();
        let draw = move || {
            let goes_on = |wait| stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
            if !goes_on(QUIET_FOR) {
                return;
            }
            for spinner in SPINNER.iter().cycle() {
                let seconds = started.elapsed().as_secs();
                let stage = STAGE.lock().ok().and_then(|stage| stage.clone());
                let doing = stage.as_deref().unwrap_or(doing);
                let line = format!("{ERASE_LINE}{spinner} {doing} ({seconds} s)\r");
                if io::stderr().write_all(line.as_bytes()).is_err() || !goes_on(REDRAW_EVERY) {
                    break;
                }
            }
            let _ = io::stderr().write_all(ERASE_LINE.as_bytes());
        };
        // Without a thread the work goes on, unseen.
        let thread = std::thread::Builder::new().spawn(draw).ok();
        Self(thread.map(|thread| (stop, thread)))
    }

    /// Keeps the line until the first byte goes to `out`, which may be the same terminal.
    pub fn until_output<W: Write>(self, out: W) -> impl Write {
        UntilOutput(Some(self), out)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

struct UntilOutput<W>(Option<Progress>, W);

impl<W: Write> Write for UntilOutput<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 = None;
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0 = None;
        self.1.flush()
    }
}

/// Buffered stdout, with a line of progress until something reaches it.
pub fn stdout(doing: &'static str) -> impl Write {
    let out = Progress::start(doing).until_output(io::stdout().lock());
    io::BufWriter::with_capacity(1 << 16, out)
}
