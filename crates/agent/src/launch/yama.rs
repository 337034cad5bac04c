//! Lets a recorder that is no ancestor read the processes that the program starts.
//!
//! Yama takes each process's own word for one such reader, and a child inherits none. Only the
//! recorder is named, and only in a new process, so no choice of the program's is replaced.

use super::environment::{self, SESSION};
use crate::seccomp::Syscall;
use crate::session::{self, Session};
use crate::sys;
use core::sync::atomic::Ordering::Relaxed;

/// Ends the session's variable of a program that is the first in its process.
const NEW_PROCESS: &[u8] = b",new";

fn is_wanted(session: Session) -> bool {
    session.ring.header.wants_access.load(Relaxed) != 0
}

/// What to add to the session's variable for a program that `is_spawned`, or replaces this one.
pub(super) fn mark(session: Session, is_spawned: bool) -> &'static [u8] {
    match is_wanted(session) && (is_spawned || !session.is_own_process()) {
        true => NEW_PROCESS,
        false => b"",
    }
}

/// For a program that starts. After a plain exec, the process has named the recorder already.
pub fn admit_recorder_if_new(session: Session) {
    let variable = || environment::current().value(SESSION);
    if is_wanted(session) && variable().is_some_and(|value| value.ends_with(NEW_PROCESS)) {
        admit_recorder(session);
    }
}

/// For a child that was just forked.
pub fn admit_recorder(session: Session) {
    // SAFETY: the call takes only numbers.
    let name = |pid: u32| unsafe { sys::invoke(Syscall::NameTracer, [pid as usize]) };
    if let Some(recorder) = is_wanted(session).then(recorder).flatten() {
        name(recorder);
        // Its pid may have passed to another process just before.
        if !session.ring.is_open() {
            name(0);
        }
    }
}

/// The recorder's pid, if that number means the same here. It is not taken from the shared memory,
/// which every process of the program can write.
fn recorder() -> Option<u32> {
    let number = |digits: &[u8]| str::from_utf8(digits).ok()?.parse::<u32>().ok();
    let mut buffer = [0; 16];
    let length = sys::read_link(c"/proc/self", &mut buffer)?;
    (number(buffer.get(..length)?)? == session::pid() && !session::has_foreign_pids())
        .then_some(())?;
    let path = environment::session_path().to_bytes();
    number(
        path.strip_prefix(b"/proc/")?
            .split(|&byte| byte == b'/')
            .next()?,
    )
}
