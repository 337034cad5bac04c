//! Ledgers of processes that run now.

mod group;
mod segments;
mod selection;

pub use group::{Group, Member, Survey};
pub use segments::Segment;
pub use selection::Selection;
pub(crate) use selection::{Selector, relate_to};

use ptally_ledger::Explanation;
use ptally_os::OpenError;
use ptally_process::Pid;

/// How much of a process is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Who owns each region.
    Map,
    /// Every block of the heap as well.
    Blocks,
}

/// Takes the ledger of `pid` without stopping it.
pub fn snapshot(pid: Pid, depth: Depth) -> anyhow::Result<Explanation> {
    Ok(ledger_of(&ptally_os::open(pid)?, depth))
}

pub(crate) fn ledger_of(process: &ptally_os::LiveProcess, depth: Depth) -> Explanation {
    #[cfg_attr(not(target_os = "linux"), expect(unused_mut))]
    let mut explanation = match depth {
        Depth::Map => ptally_ledger::map(process),
        Depth::Blocks => ptally_ledger::explain(process, &Default::default()),
    };
    #[cfg(target_os = "linux")]
    if process.has_ended() {
        let note = "the process ended or called exec while it was read, so some rows are coarse";
        explanation.notes.insert(0, note.to_owned());
    }
    explanation
}

/// Takes the ledger of `pid` while it is stopped.
#[cfg(target_os = "linux")]
pub fn snapshot_paused(pid: Pid) -> anyhow::Result<Explanation> {
    let started = std::time::Instant::now();
    let mut explanation = ptally_os::linux::while_paused(pid, || snapshot(pid, Depth::Blocks))??;
    explanation.notes.push(format!(
        "the process was stopped with ptrace for {}; a call such as epoll_wait may have returned EINTR",
        ptally_base::units::duration(started.elapsed())
    ));
    Ok(explanation)
}

/// Fails, since only ptrace can stop a process safely.
#[cfg(not(target_os = "linux"))]
pub fn snapshot_paused(_pid: Pid) -> anyhow::Result<Explanation> {
    anyhow::bail!(ptally_base::Diagnostic::new("--pause works only on Linux").help("leave it out"))
}

/// Whether a snapshot failed because the process has ended.
pub(crate) fn is_gone(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(OpenError::Gone(_) | OpenError::NoMemory { .. })
    )
}
