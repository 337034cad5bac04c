//! The memory controller's counters: what a cgroup is charged, and the limits above it.

use super::{Cgroup, Mount};
use ptally_process::cgroup::{Charge, Limit};
use std::fs::{read_dir, read_to_string};
use std::path::Path;
use std::time::{Duration, Instant};

/// Version 1 writes "no limit" as a number near the largest.
const NO_LIMIT_FROM: u64 = 1 << 62;

/// The names that a version of the controller gives its files.
#[derive(Debug, PartialEq)]
struct Names {
    usage: &'static str,
    limit: &'static str,
    events: &'static str,
    /// Starts the keys of `memory.stat` that include the cgroups below.
    total: &'static str,
}

const VERSION_1: Names = Names {
    usage: "memory.usage_in_bytes",
    limit: "memory.limit_in_bytes",
    events: "memory.oom_control",
    total: "total_",
};

const VERSION_2: Names = Names {
    usage: "memory.current",
    limit: "memory.max",
    events: "memory.events",
    total: "",
};

fn number(folder: &Path, file: &str) -> Option<u64> {
    read_to_string(folder.join(file)).ok()?.trim().parse().ok()
}

/// A file with a key and a number on each line.
#[derive(Default)]
struct Counters(String);

impl Counters {
    fn read(folder: &Path, file: &str) -> Option<Self> {
        read_to_string(folder.join(file)).ok().map(Self)
    }

    fn get(&self, key: &str) -> Option<u64> {
        let mut lines = self.0.lines();
        lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
    }

    fn sum(&self, prefix: &str, keys: &[&str]) -> u64 {
        let values = keys
            .iter()
            .flat_map(|key| self.get(&format!("{prefix}{key}")));
        values.fold(0, u64::saturating_add)
    }
}

impl Names {
    fn of(folder: &Path) -> Option<&'static Self> {
        [&VERSION_2, &VERSION_1]
            .into_iter()
            .find(|names| folder.join(names.usage).exists())
    }

    fn limit(&self, folder: &Path) -> Option<u64> {
        number(folder, self.limit).filter(|&limit| limit < NO_LIMIT_FROM)
    }

    /// The limit `bytes`, set against the usage of `folder`.
    fn against(&self, folder: &Path, bytes: u64) -> Option<Limit> {
        let stat = Counters::read(folder, "memory.stat").unwrap_or_default();
        Some(Limit {
            path: folder.to_string_lossy().into_owned(),
            bytes,
            usage: number(folder, self.usage)?,
            inactive_file: stat.sum(self.total, &["inactive_file"]),
            is_out_of_view: false,
        })
    }

    /// The limits on `own` and on its ancestors, the innermost first.
    fn limits(&self, own: &Path) -> Vec<Limit> {
        // Before Linux 5.11, a cgroup of version 1 could leave its children out of its count.
        let counts_children = |folder: &&Path| {
            folder.join(self.usage).exists() && number(folder, "memory.use_hierarchy") != Some(0)
        };
        let above = own.ancestors().skip(1).take_while(counts_children);
        let folders: Vec<&Path> = [own].into_iter().chain(above).collect();
        let mut limits: Vec<Limit> = folders
            .iter()
            .filter_map(|folder| self.against(folder, self.limit(folder)?))
            .collect();
        // Version 1 also tells the lowest limit of all, which a container may not see the owner of.
        let lowest = (*self == VERSION_1)
            .then(|| Counters::read(own, "memory.stat")?.get("hierarchical_memory_limit"))
            .flatten()
            .filter(|&lowest| lowest < NO_LIMIT_FROM && limits.iter().all(|l| l.bytes > lowest));
        let hidden = lowest.and_then(|bytes| self.against(folders.last()?, bytes));
        limits.extend(hidden.map(|limit| Limit {
            is_out_of_view: true,
            ..limit
        }));
        limits
    }
}

/// The limit with the least headroom.
fn binding(limits: &[Limit]) -> Option<&Limit> {
    limits.iter().min_by_key(|limit| limit.headroom())
}

/// How far the charge of `folder` can be from the sum of its `memory.stat`.
fn most_in_batches(folder: &Path) -> u64 {
    /// `MEMCG_CHARGE_BATCH`: each CPU charges this many pages ahead, and counts as many late.
    const BATCH_PAGES: u64 = 64;
    /// `NR_MEMCG_STOCK`: a CPU charges ahead for this many cgroups at once.
    const STOCKS: u64 = 7;
    // SAFETY: `sysconf` takes no pointer.
    let setting = |name| u64::try_from(unsafe { libc::sysconf(name) }).unwrap_or(1);
    let mut entries = read_dir(folder).into_iter().flatten().flatten();
    let has_children = entries.any(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let batches = 1 + if has_children { STOCKS } else { 1 };
    batches * BATCH_PAGES * setting(libc::_SC_PAGESIZE) * setting(libc::_SC_NPROCESSORS_CONF)
}

/// What the hugetlb controller counts, in all sizes. Linux 6.7 to 6.12 can charge these pages as
/// memory, but do not list them in `memory.stat`.
fn hugetlb_in_use(folder: &Path) -> u64 {
    let entries = read_dir(folder).into_iter().flatten().flatten();
    let sizes = entries.filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let size = name.strip_prefix("hugetlb.")?.strip_suffix(".current")?;
        number(folder, &name).filter(|_| !size.ends_with(".rsvd"))
    });
    sizes.fold(0, u64::saturating_add)
}

/// The main figures of a cgroup, which cost little to read. Sizes are bytes.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// What it and all below it are charged.
    pub charge: u64,
    /// The part of that which is not easily reclaimed.
    pub working_set: u64,
    /// Its own hard limit, if it has one.
    pub limit: Option<u64>,
    /// How many of its processes the OOM killer has ended, if the kernel tells.
    pub oom_kills: Option<u64>,
}

impl Cgroup {
    /// Its usage, if it accounts for memory itself.
    pub(super) fn usage(&self) -> Option<Usage> {
        let (folder, names) = (&self.0, Names::of(&self.0)?);
        let now = names.against(folder, 0)?;
        Some(Usage {
            charge: now.usage,
            working_set: now.working_set(),
            limit: names.limit(folder),
            oom_kills: Counters::read(folder, names.events)
                .and_then(|events| events.get("oom_kill")),
        })
    }

    /// The folder that is charged for this one. Where version 2's controller is not enabled, that
    /// is an ancestor.
    fn accounted(&self) -> Option<(&Path, &'static Names)> {
        let mut folders = self.0.ancestors();
        folders.find_map(|folder| Some((folder, Names::of(folder)?)))
    }

    /// What it is charged, if it or an ancestor accounts for memory.
    pub fn charge(&self) -> Option<Charge> {
        let (folder, names) = self.accounted()?;
        let limits = names.limits(folder);
        let path = folder.to_string_lossy().into_owned();
        let is_above = |limit: &&Limit| limit.is_out_of_view || limit.path != path;
        let ancestor = binding(&limits).filter(is_above).cloned();
        let stat = Counters::read(folder, "memory.stat")?;
        let total = number(folder, names.usage)?;
        let sum = |keys: &[&str]| stat.sum(names.total, keys);
        let (anonymous, cache, kernel) = if *names == VERSION_2 {
            let parts = ["kernel_stack", "pagetables", "percpu", "vmalloc", "slab"];
            let kernel = stat.get("kernel").unwrap_or_else(|| sum(&parts));
            ("anon", "file", kernel)
        } else {
            // The root's usage is only its anonymous pages and its cache.
            let is_root = folder.join("release_agent").exists();
            let kernel = number(folder, "memory.kmem.usage_in_bytes").filter(|_| !is_root);
            ("rss", "cache", kernel.unwrap_or(0))
        };
        Some(Charge {
            path,
            total,
            limit: names.limit(folder),
            ancestor,
            anonymous: sum(&[anonymous]),
            cache: sum(&[cache]),
            shared_memory: sum(&["shmem"]),
            inactive_file: sum(&["inactive_file"]),
            active_file: sum(&["active_file"]),
            other_lists: sum(&["inactive_anon", "active_anon", "unevictable"]),
            hugetlb: stat.get("hugetlb").unwrap_or_else(|| {
                let is_charged = Mount::find().is_some_and(|mount| mount.charges_hugetlb);
                if is_charged {
                    hugetlb_in_use(folder)
                } else {
                    0
                }
            }),
            kernel,
            sockets: sum(&["sock"]),
            batches: most_in_batches(folder),
        })
    }

    /// Starts to follow the limits on it, if it or an ancestor accounts for memory.
    pub fn monitor(&self) -> Option<LimitMonitor> {
        let (folder, names) = self.accounted()?;
        Some(LimitMonitor {
            limits: names.limits(folder),
            surveyed: Instant::now(),
            cgroup: Self(folder.to_owned()),
            names,
        })
    }
}

/// Follows the limits on a cgroup, cheaply enough to be asked every few milliseconds.
#[derive(Debug)]
pub struct LimitMonitor {
    cgroup: Cgroup,
    names: &'static Names,
    limits: Vec<Limit>,
    surveyed: Instant,
}

impl LimitMonitor {
    /// The limit with the least headroom, the cgroup's own or an ancestor's, with the present usage
    /// of the cgroup that has it. This reads one small file for each limit. The limits themselves
    /// and the inactive cache, which cost more, are read again once a second.
    pub fn binding(&mut self) -> Option<&Limit> {
        const SURVEY_PERIOD: Duration = Duration::from_secs(1);
        // The last figures of a cgroup that has been removed still tell why its processes died.
        if self.surveyed.elapsed() >= SURVEY_PERIOD && self.cgroup.0.exists() {
            self.limits = self.names.limits(&self.cgroup.0);
            self.surveyed = Instant::now();
        }
        for limit in &mut self.limits {
            limit.usage = number(limit.path.as_ref(), self.names.usage).unwrap_or(limit.usage);
        }
        binding(&self.limits)
    }

    /// How many of the cgroup's processes the OOM killer has ended. The kernel counts a kill in the
    /// victim's cgroup, whichever limit was reached, and even if it was the machine's memory.
    pub fn oom_kills(&self) -> Option<u64> {
        Counters::read(&self.cgroup.0, self.names.events)?.get("oom_kill")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(folder: &Path, files: &[(&str, &str)]) {
        std::fs::create_dir_all(folder).unwrap();
        for (name, text) in files {
            std::fs::write(folder.join(name), format!("{text}\n")).unwrap();
        }
    }

    #[test]
    fn the_limit_with_the_least_headroom_binds_with_its_own_usage() {
        for names in [VERSION_1, VERSION_2] {
            let root = tempfile::tempdir().unwrap();
            let (pod, app) = (root.path().join("pod"), root.path().join("pod/app"));
            let set = |folder: &Path, usage, limit, inactive: u64| {
                let stat = format!("{}inactive_file {inactive}", names.total);
                let files = [(names.usage, usage), (names.limit, limit)];
                write(folder, &files);
                write(folder, &[("memory.stat", &stat)]);
            };
            // The outermost is full, but only of cache.
            set(root.path(), "9000", "9000", 7000);
            set(&pod, "900", "1000", 0);
            set(&app, "100", "500", 0);
            write(
                &app,
                &[(names.events, "oom_kill_disable 0\noom 7\noom_kill 2")],
            );

            let charge = Cgroup(app.clone()).charge().unwrap();
            let above = charge.ancestor.unwrap();
            assert_eq!((charge.total, charge.limit), (100, Some(500)));
            assert_eq!((above.usage, above.bytes), (900, 1000));
            assert_eq!(Path::new(&above.path), pod);

            // A folder without the controller is charged to its parent.
            let mut monitor = Cgroup(app.join("worker")).monitor().unwrap();
            assert_eq!(monitor.binding(), Some(&above));
            assert_eq!(monitor.oom_kills(), Some(2));
            set(&app, "450", "500", 0);
            assert_eq!(monitor.binding().map(|limit| limit.usage), Some(450));
            assert_eq!(Cgroup(app).charge().unwrap().ancestor, None);
        }
    }

    #[test]
    fn hugetlb_pages_of_every_size_count_and_reservations_do_not() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("hugetlb.2MB.current", "4"),
            ("hugetlb.1GB.current", "30"),
            ("hugetlb.2MB.rsvd.current", "500"),
            ("hugetlb.2MB.max", "6000"),
        ];
        write(root.path(), &files);
        assert_eq!(hugetlb_in_use(root.path()), 34);
    }

    #[test]
    fn a_limit_above_a_container_is_marked_as_out_of_view() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            (VERSION_1.usage, "100"),
            (VERSION_1.limit, "9223372036854771712"),
            ("memory.stat", "hierarchical_memory_limit 4096"),
        ];
        write(root.path(), &files);
        let charge = Cgroup(root.path().into()).charge().unwrap();
        let above = charge.ancestor.unwrap();
        assert_eq!(charge.limit, None);
        assert_eq!((above.bytes, above.is_out_of_view), (4096, true));
    }
}
