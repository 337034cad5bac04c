//! Holds a child of ours between its exec and its first instruction.

use super::wait::peek;
use super::{Follow, Resume, Stop, Tracee};
use ptally_process::Pid;
use std::io;
use std::time::Duration;

/// Calls `release`, which lets the child `pid` go on to an exec, then runs `work` before the new
/// program does, and leaves it untraced. Gives `None` if the child ended instead, and leaves its
/// status to be collected. `release` is called whatever happens.
pub fn at_exec<T>(
    pid: Pid,
    release: impl FnOnce(),
    work: impl FnOnce() -> T,
) -> io::Result<Option<T>> {
    let seized = Tracee::seize(pid.main_thread(), Follow::Descendants);
    release();
    let tracee = seized?;
    loop {
        let Ok(stop) = peek(tracee) else {
            return Ok(None);
        };
        match stop {
            None => std::thread::sleep(Duration::from_micros(50)),
            Some(Stop::Executed) => break,
            Some(Stop::Signal(signal)) => tracee.resume(Resume::Freely, signal)?,
            Some(Stop::JobControl(_)) => tracee.resume(Resume::Listening, 0)?,
            Some(_) => tracee.resume(Resume::Freely, 0)?,
        }
    }
    let result = work();
    // This fails only if it was killed meanwhile.
    let _ = tracee.resume(Resume::Detached, 0);
    Ok(Some(result))
}
