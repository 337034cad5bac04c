//! Tells whether a process has run between two moments, without touching it.

use super::procfs::{numbered, status_field, text};
use ptally_process::Pid;

/// A moment at which no thread of a process was running.
#[derive(PartialEq, Eq)]
pub struct Rest(Vec<(u32, [String; 2])>);

impl Rest {
    /// How often each thread has left a CPU, if all are off theirs. If that is the same at two
    /// moments, none ran in between.
    pub fn of(pid: Pid) -> Option<Self> {
        let of_thread = |id: u32| {
            let status = text(format!("/proc/{pid}/task/{id}/status")).ok()?;
            (!status_field(&status, "State")?.starts_with('R')).then_some(())?;
            let count = |key| Some(status_field(&status, key)?.to_owned());
            let switches = [
                count("voluntary_ctxt_switches")?,
                count("nonvoluntary_ctxt_switches")?,
            ];
            Some((id, switches))
        };
        let threads = numbered(format!("/proc/{pid}/task")).ok()?;
        threads
            .into_iter()
            .map(of_thread)
            .collect::<Option<_>>()
            .map(Self)
    }
}
