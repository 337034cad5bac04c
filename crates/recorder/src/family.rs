//! The threads and descendants that a process has from before the recording. In a server that forks
//! workers, those do the work.

use crate::model::Model;
use crate::processes::{ImageStart, Origin, SeenBy};
use ptally_os::linux::waits::{Blocked, Status};
use ptally_os::linux::{injection, tasks, vitals};
use ptally_process::{Pid, Tid};
use rustc_hash::FxHashSet;
use std::collections::VecDeque;
use std::io::{self, ErrorKind::PermissionDenied, ErrorKind::QuotaExceeded};

#[derive(Default)]
pub(crate) struct Family {
    /// Those that are followed, each with its parent, which comes before it.
    members: Vec<(Pid, Pid)>,
    /// Those that we may not read, or have no room for.
    closed: Vec<(Pid, io::Error)>,
    /// Those that have ended, and are not yet collected.
    ended: Vec<Pid>,
}

fn has_ended(pid: Pid) -> bool {
    Status::of(pid.main_thread()).is_none_or(|status| status.state == 'Z')
        && tasks::threads(pid).len() <= 1
}

impl Family {
    /// Has `follow` take on each descendant of `root`, but for ptally. It returns false for one that
    /// it knows already. A process's children are listed only once it is followed, so no fork is missed.
    pub fn of(root: Pid, mut follow: impl FnMut(Pid) -> io::Result<bool>) -> io::Result<Self> {
        let (mut family, mut parents) = (Self::default(), VecDeque::from([root]));
        let mut seen = FxHashSet::from_iter([root, Pid::own()]);
        while let Some(parent) = parents.pop_front() {
            for child in injection::children(parent) {
                if !seen.insert(child) {
                    continue;
                } else if has_ended(child) {
                    family.ended.push(child);
                    continue;
                }
                match Blocked::of(child.main_thread()).and_then(|_| follow(child)) {
                    Ok(true) => family.members.push((child, parent)),
                    Ok(false) => continue,
                    Err(_) if has_ended(child) => continue,
                    Err(error) if matches!(error.kind(), PermissionDenied | QuotaExceeded) => {
                        family.closed.push((child, error));
                    }
                    Err(error) => return Err(error),
                }
                parents.push_back(child);
            }
        }
        Ok(family)
    }

    /// Those that are followed, parents first.
    pub fn members(&self) -> impl Iterator<Item = Pid> {
        self.members.iter().map(|&(pid, _)| pid)
    }

    /// Those that are not followed.
    pub fn left_out(&self) -> impl Iterator<Item = Pid> {
        let closed = self.closed.iter().map(|&(pid, _)| pid);
        closed.chain(self.ended.iter().copied()).chain([Pid::own()])
    }

    /// Adds the members to `model`, and says in a note that the `figures` of the others are missing.
    pub fn introduce(&self, figures: &str, model: &mut Model) {
        const NAMED: usize = 8;
        let ts = ptally_os::now();
        for &(pid, parent_pid) in &self.members {
            if model.processes.latest(pid).is_some() {
                continue;
            }
            let upid = model.processes.begin(ImageStart {
                pid,
                parent_pid,
                origin: Origin::Fork,
                seen_by: SeenBy::Search,
                ts,
            });
            model.processes.name(upid, &vitals::command_line(pid));
        }
        if let Some((first, error)) = self.closed.first() {
            let named = self
                .closed
                .iter()
                .take(NAMED)
                .map(|(pid, _)| pid.to_string());
            let named = named.collect::<Vec<_>>().join(", ");
            let more = match self.closed.len().saturating_sub(NAMED) {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            let why = tasks::why_untraceable(*first, error).one_line();
            let text = format!(
                "the {figures} of pid {named}{more} are not included; as to {first}, {why}"
            );
            model.note(ts, None, text);
        }
    }
}

/// Calls `open` for each thread of `pid`, and gives those that had not ended.
pub(crate) fn for_every_thread(
    pid: Pid,
    mut open: impl FnMut(Tid) -> io::Result<()>,
) -> io::Result<FxHashSet<Tid>> {
    /// A thread is missed only if it starts from one that has no events yet, so few remain after
    /// one more scan. A process that starts threads without pause must not keep us here.
    const SCANS: usize = 3;
    let mut threads = FxHashSet::default();
    for _ in 0..SCANS {
        for tid in tasks::threads(pid) {
            if !threads.contains(&tid) {
                match open(tid) {
                    Ok(()) => _ = threads.insert(tid),
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }
    Ok(threads)
}
