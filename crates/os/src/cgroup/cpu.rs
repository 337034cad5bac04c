//! How long a cgroup's CPU quota has kept its threads from running.

use super::mount_of;
use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// The quotas that bind a process: its cgroup's, and those above it.
#[derive(Clone, Debug, Default)]
pub struct CpuQuotas(Vec<PathBuf>);

impl CpuQuotas {
    /// For a process whose `/proc/PID/cgroup` is `membership`.
    pub fn of(membership: &str) -> Self {
        let mounts = read_to_string("/proc/self/mountinfo").unwrap_or_default();
        Self::under(&mounts, membership).unwrap_or_default()
    }

    fn under(mounts: &str, membership: &str) -> Option<Self> {
        let mount = mount_of("cpu", mounts)?;
        let has_quota = |folder: &&Path| {
            let quotas =
                ["cpu.max", "cpu.cfs_quota_us"].map(|name| read_to_string(folder.join(name)));
            (quotas.iter().flatten()).any(|quota| quota.starts_with(|c: char| c.is_ascii_digit()))
        };
        let own = mount.folder_of(membership)?;
        let folders = (own.ancestors()).take_while(|folder| folder.starts_with(&mount.folder));
        let stats = folders
            .filter(has_quota)
            .map(|folder| folder.join("cpu.stat"));
        Some(Self(stats.collect()))
    }

    /// The nanoseconds for which they have throttled so far, summed over the CPUs.
    pub fn throttled(&self) -> u64 {
        let nanos = |line: &str| match line.split_once(' ')? {
            ("throttled_usec", micros) => micros.parse::<u64>().ok()?.checked_mul(1000),
            ("throttled_time", nanos) => nanos.parse().ok(),
            _ => None,
        };
        let of = |stat: &PathBuf| read_to_string(stat).ok()?.lines().find_map(nanos);
        self.0.iter().filter_map(of).fold(0, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_of_an_ancestor_counts_in_both_versions() {
        for (kind, [name, none, some], stat) in [
            (
                "cgroup2 x rw",
                ["cpu.max", "max 100000", "50000 100000"],
                "throttled_usec 7",
            ),
            (
                "cgroup x rw,cpu,cpuacct",
                ["cpu.cfs_quota_us", "-1", "50000"],
                "throttled_time 7000",
            ),
        ] {
            let root = tempfile::tempdir().unwrap();
            for (folder, quota) in [("pod", some), ("pod/app", none)] {
                let folder = root.path().join(folder);
                std::fs::create_dir(&folder).unwrap();
                std::fs::write(folder.join(name), quota).unwrap();
                std::fs::write(folder.join("cpu.stat"), format!("nr_periods 3\n{stat}\n")).unwrap();
            }
            let mounts = format!("30 2 0:2 / {} rw - {kind}\n", root.path().display());
            let quotas = CpuQuotas::under(&mounts, "3:cpu,cpuacct:/pod/app\n0::/pod/app\n");
            assert_eq!(quotas.unwrap().throttled(), 7000);
        }
    }
}
