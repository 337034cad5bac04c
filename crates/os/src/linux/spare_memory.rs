//! How much memory we can take without anyone running short.

use super::procfs::{status_size, text};
use crate::cgroup::Cgroup;
use ptally_process::Pid;

/// The least of what the machine has available, what our cgroup's limits leave, and our limit on
/// address space. It is 0 if the first is not known.
pub fn spare_memory() -> u64 {
    let available = text("/proc/meminfo")
        .ok()
        .and_then(|all| status_size(&all, "MemAvailable"));
    let in_cgroup = || {
        Some(
            Cgroup::of_process(Pid::own())?
                .monitor()?
                .binding()?
                .headroom(),
        )
    };
    let address_space = || {
        let limits = text("/proc/self/limits").ok()?;
        let row = limits
            .lines()
            .find_map(|line| line.strip_prefix("Max address space"))?;
        row.split_whitespace().next()?.parse().ok()
    };
    [in_cgroup(), address_space()]
        .into_iter()
        .flatten()
        .fold(available.unwrap_or(0), u64::min)
}
