//! The running processes that a pid, a name or a cgroup stands for.

use super::{Depth, snapshot};
use anyhow::{Context, Result, bail};
use ptally_base::Diagnostic;
use ptally_ledger::Explanation;
use ptally_os::ProcessEntry;
use ptally_os::cgroup::Cgroup;
use ptally_process::Pid;
use std::fmt;

/// How the user named some processes.
#[derive(Clone)]
pub(crate) enum Selector {
    Pid(Pid),
    Name(String),
    /// As the user named it. A unit's folder is made anew when it restarts.
    Cgroup(String),
}

/// Some running processes, and how to find them again.
pub struct Selection {
    selector: Selector,
    cgroup: Option<Cgroup>,
    /// As they were when last listed.
    pub pids: Vec<Pid>,
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.selector {
            Selector::Pid(pid) => write!(f, "pid {pid}"),
            Selector::Name(name) => write!(f, "`{name}`"),
            Selector::Cgroup(name) => write!(f, "the cgroup `{name}`"),
        }
    }
}

impl Selection {
    pub(crate) fn of(selector: Selector) -> Result<Self> {
        let mut cgroup = None;
        let pids = match &selector {
            &Selector::Pid(pid) => vec![pid],
            Selector::Name(name) => {
                let is_meant = |entry: &ProcessEntry| entry.name == *name || entry.program == *name;
                let (named, rest): (Vec<_>, _) = others()?.into_iter().partition(is_meant);
                let found = match named.is_empty() {
                    true => with_title(rest, name),
                    false => named,
                };
                found.iter().map(|entry| entry.pid).collect()
            }
            Selector::Cgroup(name) => {
                cgroup = Cgroup::find(name);
                let members = cgroup.iter().flat_map(Cgroup::processes);
                members.filter(|&pid| pid != Pid::own()).collect()
            }
        };
        Ok(Self {
            selector,
            cgroup,
            pids,
        })
    }

    /// Lists the processes anew.
    pub(crate) fn refresh(&mut self) -> Result<()> {
        *self = Self::of(self.selector.clone())?;
        Ok(())
    }

    pub(crate) fn has_cgroup(&self) -> bool {
        self.cgroup.is_some()
    }

    /// What its cgroup, if it is one, is charged for tmpfs and shared memory.
    pub(crate) fn shared_memory_charge(&self) -> Option<u64> {
        Some(self.cgroup.as_ref()?.charge()?.shared_memory)
    }

    /// Whether it is by name or by cgroup, so that other processes may join it.
    pub fn is_group(&self) -> bool {
        !matches!(self.selector, Selector::Pid(_))
    }

    /// Adds all that descend from these processes.
    pub fn add_descendants(&mut self) -> Result<()> {
        let mut rest = others()?;
        rest.retain(|entry| !self.pids.contains(&entry.pid));
        let mut next = 0;
        while let Some(&parent) = self.pids.get(next) {
            let children = rest.extract_if(.., |entry| entry.parent == parent);
            self.pids.extend(children.map(|entry| entry.pid));
            next += 1;
        }
        Ok(())
    }

    /// The process that `--process` names by pid or name; without it, the largest.
    pub fn choose(&self, wanted: Option<&str>) -> Result<Pid> {
        if let (&[only], None) = (&self.pids[..], wanted) {
            return Ok(only);
        }
        let is_wanted = |entry: &ProcessEntry| {
            wanted.is_none_or(|wanted| {
                [&entry.pid.to_string(), &entry.name, &entry.program]
                    .iter()
                    .any(|own| *own == wanted)
            })
        };
        let members = (others()?.into_iter()).filter(|entry| self.pids.contains(&entry.pid));
        let (mut among, rest): (Vec<_>, _) = members.partition(is_wanted);
        if let Some(title) = wanted.filter(|_| among.is_empty()) {
            among = with_title(rest, title);
        }
        match (among.into_iter().max_by_key(|entry| entry.resident), wanted) {
            (Some(entry), _) => Ok(entry.pid),
            (None, Some(wanted)) => bail!(
                Diagnostic::new(format!("none of these processes is `{wanted}`"))
                    .help("leave out --process to list them")
            ),
            (None, None) => bail!("none of these processes runs any longer"),
        }
    }

    /// The ledger of the [chosen](Self::choose) process.
    pub fn snapshot(&self, wanted: Option<&str>, depth: Depth) -> Result<Explanation> {
        snapshot(self.choose(wanted)?, depth)
    }

    /// Gives the ledger of one of them the way from its RSS to its cgroup's charge.
    pub fn relate_to_cgroup(&self, ledger: &mut Explanation) {
        relate_to(self.cgroup.as_ref(), ledger);
    }
}

/// Gives `ledger` the way from its RSS to the charge of `cgroup`, or else of its process's own.
pub(crate) fn relate_to(cgroup: Option<&Cgroup>, ledger: &mut Explanation) {
    // A folder of a hierarchy without the memory controller names processes but no charge.
    let charge = cgroup.and_then(Cgroup::charge);
    if let Some(charge) = charge.or_else(|| Cgroup::of_process(ledger.pid)?.charge()) {
        ptally_ledger::cgroup::relate(ledger, &charge);
    }
}

/// Those of `entries` whose titles start with the whole words `start`.
fn with_title(mut entries: Vec<ProcessEntry>, start: &str) -> Vec<ProcessEntry> {
    // No title is shown, so none needs masking.
    let mut masker = ptally_os::secrets::Masker::off();
    entries.retain(|entry| {
        let title = ptally_os::title::of(entry.pid, &mut masker).unwrap_or_default();
        let rest = title.strip_prefix(start).filter(|_| !start.is_empty());
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', ':']))
    });
    entries
}

/// The running processes that have memory, except ourselves.
fn others() -> Result<Vec<ProcessEntry>> {
    let mut all = ptally_os::processes().context("cannot list the processes")?;
    all.retain(|entry| entry.pid != Pid::own() && entry.resident > 0);
    Ok(all)
}
