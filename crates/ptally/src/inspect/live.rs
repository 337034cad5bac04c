//! Takes the ledger of a process that runs now.

use super::Depth;
use ptally_ledger::Explanation;

/// Looks at `pid` without stopping it.
pub fn look(pid: u32, depth: Depth) -> anyhow::Result<Explanation> {
    let process = ptally_os::open(pid)?;
    #[cfg_attr(not(target_os = "linux"), expect(unused_mut))]
    let mut explanation = depth.look_at(&process);
    #[cfg(target_os = "linux")]
    if process.has_ended() {
        let note = "the process ended or called exec while it was read, so some rows are coarse";
        explanation.notes.insert(0, note.to_owned());
    }
    Ok(explanation)
}

/// Looks at `pid` while it is stopped.
#[cfg(target_os = "linux")]
pub fn look_paused(pid: u32) -> anyhow::Result<Explanation> {
    let started = std::time::Instant::now();
    let mut explanation = ptally_os::linux::while_paused(pid, || look(pid, Depth::Blocks))??;
    explanation.notes.push(format!(
        "the process was stopped with ptrace for {}; a call such as epoll_wait may have returned EINTR",
        crate::units::duration(started.elapsed())
    ));
    Ok(explanation)
}

#[cfg(not(target_os = "linux"))]
pub fn look_paused(_pid: u32) -> anyhow::Result<Explanation> {
    anyhow::bail!("--pause works only on Linux\nhelp: leave it out")
}
