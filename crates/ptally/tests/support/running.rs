//! A program that runs beside a test.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

/// A program that is silent for this long has hung, and must not hang the other tests.
const PATIENCE: Duration = Duration::from_secs(300);

/// A started program with piped stdin and stdout, killed and reaped on drop.
///
/// A thread reads its output, so that it never waits for a test that waits for someone else.
pub struct Running {
    pub child: Child,
    lines: Receiver<Vec<u8>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = stdout.split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        Self { child, lines }
    }

    pub fn pid(&self) -> String {
        self.child.id().to_string()
    }

    /// Waits for the program's next line, which is how it says that it is ready.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let line = self.next_line().expect("the program ended early");
        String::from_utf8(line).unwrap().trim_end().to_owned()
    }

    /// Waits for the program's end, and drops what else it writes.
    #[track_caller]
    pub fn finish(&mut self) -> ExitStatus {
        while self.next_line().is_some() {}
        self.child.wait().unwrap()
    }

    #[track_caller]
    fn next_line(&self) -> Option<Vec<u8>> {
        let line = self.lines.recv_timeout(PATIENCE);
        assert_ne!(line, Err(RecvTimeoutError::Timeout), "the program hangs");
        line.ok()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
