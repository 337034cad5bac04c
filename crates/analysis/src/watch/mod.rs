//! Polls running processes for their ledgers.

pub mod fleet;
mod history;
pub mod metrics;
mod totals;

pub use history::{History, Series};
pub use totals::Totals;

use crate::live::{self, Depth, Selection};
use anyhow::{Context, Result};
use ptally_base::Diagnostic;
use ptally_ledger::Explanation;
use ptally_process::Pid;
use std::time::{Duration, Instant, SystemTime};

/// What one poll found.
pub struct Poll {
    /// Of the process that is followed.
    pub ledger: Explanation,
    /// Totals over all processes of the name or the cgroup; `None` for a pid.
    pub group: Option<Totals>,
    /// Seconds since 1970.
    pub unix_time: f64,
    /// How long it took.
    pub cost: Duration,
}

fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64()
}

/// What a purge of the allocators would take off RSS, if any is known.
fn purgeable(ledger: &Explanation) -> Option<u64> {
    let heaps = ledger.heaps.iter();
    heaps
        .map(|heap| heap.predicted_release)
        .reduce(u64::saturating_add)
}

/// Follows one process of a selection and, when that ends, the next.
pub struct Poller {
    /// The processes to choose from.
    pub selection: Selection,
    /// As `--process` gave it.
    wanted: Option<String>,
    /// Kept while it lives, so that two processes of one size do not take turns.
    followed: Option<Followed>,
}

struct Followed {
    pid: Pid,
    #[cfg(target_os = "linux")]
    vitals: ptally_os::linux::vitals::Vitals,
}

impl Followed {
    fn new(pid: Pid) -> Self {
        Self {
            pid,
            #[cfg(target_os = "linux")]
            vitals: ptally_os::linux::vitals::Vitals::of(pid),
        }
    }

    /// Its RSS until it ends, even if another process has got the pid since.
    #[cfg(target_os = "linux")]
    fn resident(&self) -> Option<u64> {
        self.vitals.resident()
    }

    /// Only a cgroup's processes are compared by this, and here are none.
    #[cfg(not(target_os = "linux"))]
    fn resident(&self) -> Option<u64> {
        let opened = ptally_os::open(self.pid);
        (!matches!(opened, Err(ptally_os::OpenError::Gone(_)))).then_some(0)
    }

    fn has_ended(&self) -> bool {
        self.resident().is_none()
    }
}

impl Poller {
    /// Takes the first poll, for which a process must be there.
    pub fn start(selection: Selection, wanted: Option<String>) -> Result<(Self, Poll)> {
        if !selection.is_group() {
            ptally_os::open(selection.choose(None)?)?;
        }
        let such = wanted
            .as_ref()
            .map_or(String::new(), |wanted| format!(" `{wanted}`"));
        let missing = Diagnostic::new(format!("found no running process{such} for {selection}"))
            .help("`ptally explain` lists the processes of a name or a cgroup");
        let mut poller = Self {
            selection,
            wanted,
            followed: None,
        };
        let first = poller.poll()?.context(missing)?;
        Ok((poller, first))
    }

    /// `None` if no process is left.
    pub fn poll(&mut self) -> Result<Option<Poll>> {
        let started = Instant::now();
        let selection = &mut self.selection;
        selection.refresh()?;
        let mut ledger = loop {
            let is_current = |followed: &Followed| {
                selection.pids.contains(&followed.pid) && !followed.has_ended()
            };
            if !self.followed.as_ref().is_some_and(is_current) {
                if self.followed.is_some() && !selection.is_group() {
                    return Ok(None);
                }
                self.followed = selection
                    .choose(self.wanted.as_deref())
                    .ok()
                    .map(Followed::new);
            }
            let Some(followed) = &self.followed else {
                return Ok(None);
            };
            let ledger = live::snapshot(followed.pid, Depth::Blocks);
            // Of a process that ended meanwhile, only a part was seen.
            if !followed.has_ended() && !ledger.as_ref().is_err_and(live::is_gone) {
                break ledger?;
            }
            selection.pids.retain(|&pid| pid != followed.pid);
        };
        selection.relate_to_cgroup(&mut ledger);
        let group = selection
            .is_group()
            .then(|| Totals::of(Some(&ledger), &selection.pids));
        Ok(Some(Poll {
            ledger,
            group,
            unix_time: unix_time(),
            cost: started.elapsed(),
        }))
    }
}
