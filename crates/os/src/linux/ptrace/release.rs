//! Readies threads for the end of their tracer.

use super::wait::peek;
use super::{CallStop, Resume, Stop, Tracee};
use std::time::{Duration, Instant};

/// A thread that sleeps uninterruptibly may never stop.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_micros(50);

/// Stops `tracees`, which were last seen outside any system call, where letting go does no harm.
///
/// The kernel wakes a thread that it lets go as if for a signal. If the thread stands at the
/// beginning of a call such as `epoll_wait`, that call fails with EINTR. Such a thread is taken to
/// the end of its call, where the failure can be undone. No stop is collected, so the signals and
/// exit statuses that they carry are kept.
pub fn stop_between_calls(mut tracees: Vec<Tracee>) {
    let deadline = Instant::now() + LONGEST_WAIT;
    tracees.retain(|tracee| tracee.interrupt().is_ok());
    while !tracees.is_empty() && Instant::now() < deadline {
        tracees.retain(|&tracee| match peek(tracee) {
            Ok(None) => true,
            Ok(Some(Stop::Call)) if matches!(tracee.call(), Ok(CallStop::Entry { .. })) => {
                // Arriving at this stop may have used up the first request.
                tracee.interrupt().is_ok() && tracee.resume(Resume::ToCall, 0).is_ok()
            }
            Ok(Some(Stop::Call | Stop::Paused)) => {
                tracee.restart_interrupted_wait(true);
                false
            }
            _ => false,
        });
        std::thread::sleep(POLL);
    }
}
