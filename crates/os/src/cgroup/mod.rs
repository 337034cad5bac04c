//! Linux's cgroups, versions 1 and 2. Other systems have none to find.

mod cpu;
mod memory;
mod workloads;

pub use cpu::CpuQuotas;
pub use memory::{LimitMonitor, Usage};
pub use workloads::{Identity, Workload, Workloads};

use ptally_process::Pid;
use std::fs::{read_dir, read_to_string};
use std::path::{Path, PathBuf};

/// Bounds the search for a cgroup by name.
const MOST_FOLDERS: usize = 1 << 16;

/// A cgroup's folder.
#[derive(Clone, Debug)]
pub struct Cgroup(PathBuf);

/// A mounted hierarchy.
struct Mount {
    /// The cgroup that is mounted, which in a container is not the root.
    root: String,
    folder: PathBuf,
    controller: &'static str,
    is_version_1: bool,
    charges_hugetlb: bool,
}

fn memory_mount(mountinfo: &str) -> Option<Mount> {
    mount_of("memory", mountinfo)
}

/// The hierarchy that has `controller`: version 1's if it is mounted, else version 2's.
fn mount_of(controller: &'static str, mountinfo: &str) -> Option<Mount> {
    let mounts = mountinfo.lines().filter_map(|line| {
        let (place, kind) = line.split_once(" - ")?;
        let is_version_1 = match kind.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup", _, options] if options.split(',').any(|option| option == controller) => true,
            ["cgroup2", ..] => false,
            _ => return None,
        };
        let mut fields = place
            .split(' ')
            .skip(3)
            .map(|field| field.replace("\\040", " ").replace("\\134", "\\"));
        Some(Mount {
            root: fields.next()?,
            folder: fields.next()?.into(),
            controller,
            is_version_1,
            charges_hugetlb: kind.contains("memory_hugetlb_accounting"),
        })
    });
    mounts.min_by_key(|mount| !mount.is_version_1)
}

impl Mount {
    fn find() -> Option<Self> {
        memory_mount(&read_to_string("/proc/self/mountinfo").ok()?)
    }

    /// The folder for a process's `/proc/PID/cgroup`.
    fn folder_of(&self, membership: &str) -> Option<PathBuf> {
        let path = membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let wanted = if self.is_version_1 {
                self.controller
            } else {
                ""
            };
            controllers
                .split(',')
                .any(|controller| controller == wanted)
                .then_some(path)
        })?;
        Some(
            self.folder
                .join(Path::new(path).strip_prefix(&self.root).ok()?),
        )
    }
}

impl Cgroup {
    /// The memory cgroup of `pid`.
    pub fn of_process(pid: Pid) -> Option<Self> {
        let membership = read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        Mount::find()?.folder_of(&membership).map(Self)
    }

    /// Finds a cgroup by its folder, its path in the hierarchy, or its own name: a systemd unit,
    /// or a container's id or the first twelve digits of it.
    pub fn find(name: &str) -> Option<Self> {
        match is_cgroup(name.as_ref()) {
            true => std::path::absolute(name).ok().map(Self),
            false => Self::find_below(Mount::find()?.folder, name),
        }
    }

    fn find_below(root: PathBuf, name: &str) -> Option<Self> {
        let is_named = |folder: &PathBuf| {
            let own = folder.file_name().unwrap_or_default().to_string_lossy();
            own == name || own.strip_suffix(".service") == Some(name) || is_container(&own, name)
        };
        Some(root.join(name.trim_start_matches('/')))
            .filter(|folder| is_cgroup(folder))
            .or_else(|| folders_from(root).into_iter().find(is_named))
            .map(|folder| Self(within_scope(folder)))
    }

    /// The processes in it and below it.
    pub fn processes(&self) -> Vec<Pid> {
        let lists = folders_from(self.0.clone())
            .into_iter()
            .filter_map(|f| read_to_string(f.join("cgroup.procs")).ok());
        let mut pids: Vec<Pid> = Vec::new();
        lists
            .for_each(|list| pids.extend(list.lines().filter_map(|line| line.parse::<Pid>().ok())));
        pids.sort_unstable();
        pids.dedup();
        pids
    }
}

fn is_cgroup(folder: &Path) -> bool {
    folder.join("cgroup.procs").exists()
}

/// The id in `folder` if it is named as runtimes name a container: `ID`, `docker-ID.scope` or
/// `system.slice:cri-containerd:ID`. Its monitor, mounts and health checks bear the id too.
fn container_of(folder: &str) -> Option<&str> {
    let unit = folder.strip_suffix(".scope").unwrap_or(folder);
    let (runtime, id) = unit.rsplit_once(['-', ':']).unwrap_or(("", unit));
    (id.bytes().all(|byte| byte.is_ascii_hexdigit()) && !runtime.contains("conmon")).then_some(id)
}

fn is_container(folder: &str, id: &str) -> bool {
    const SHORT_ID: usize = 12;
    // Kubernetes writes `containerd://ID`.
    let id = id.rsplit_once("://").map_or(id, |(_, id)| id);
    id.len() >= SHORT_ID && container_of(folder).is_some_and(|own| own.starts_with(id))
}

/// Under systemd, crun puts a container and its limits one level below the scope that bears its id.
fn within_scope(folder: PathBuf) -> PathBuf {
    let inner = folder.join("container");
    let is_scope = folder.extension().is_some_and(|ending| ending == "scope");
    if is_scope && is_cgroup(&inner) {
        inner
    } else {
        folder
    }
}

/// `top` and the folders below it, the shallow ones first.
fn folders_from(top: PathBuf) -> Vec<PathBuf> {
    let mut folders = vec![top];
    let mut next = 0;
    while next < folders.len().min(MOST_FOLDERS) {
        let entries = read_dir(&folders[next]).into_iter().flatten().flatten();
        let inner = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.extend(inner.map(|entry| entry.path()));
        next += 1;
    }
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_found_in_the_hierarchy_that_has_memory() {
        let unified = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";
        let legacy = "35 30 0:31 /docker/ab /cg/memory rw - cgroup cgroup rw,memory\n";
        let membership = "4:memory:/docker/ab/worker\n1:cpu:/\n0::/system.slice/db.service\n";
        let folder = |mounts: &str| memory_mount(mounts)?.folder_of(membership);
        assert_eq!(
            folder(unified),
            Some("/sys/fs/cgroup/system.slice/db.service".into())
        );
        assert_eq!(
            folder(&[unified, legacy].concat()),
            Some("/cg/memory/worker".into())
        );
        assert_eq!(folder("1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"), None);
    }

    #[test]
    fn an_id_finds_the_container_and_not_its_helpers() {
        let id = "0123456789abcdef".repeat(4);
        for container in [
            "machine.slice/libpod-ID.scope",
            "kubepods.slice/pod1.slice/crio-ID.scope",
            "kubepods/pod1/crio-ID",
            "docker/ID",
            "system.slice/pod1.slice:cri-containerd:ID",
        ] {
            let root = tempfile::tempdir().unwrap();
            let folder = |name: &str| root.path().join(name.replace("ID", &id));
            // These are nearer to the top, so the search meets them first.
            let helpers = [
                "libpod-conmon-ID.scope",
                "crio-conmon-ID.scope",
                "crio-conmon-ID",
                "var-lib-docker-containers-ID-mounts-shm.mount",
                "ID-5f3a.service",
                "docker-ffID.scope",
            ];
            for name in helpers.into_iter().chain([container]) {
                std::fs::create_dir_all(folder(name)).unwrap();
            }
            let find = |name: &str| Cgroup::find_below(root.path().into(), name).map(|c| c.0);
            for name in [&id, &id[..12], &format!("cri-o://{id}")] {
                assert_eq!(find(name), Some(folder(container)), "{name}");
            }
            assert_eq!(find(&id[..11]), None);
            let monitor = helpers[0].replace("ID", &id);
            assert_eq!(find(&monitor), Some(folder(&monitor)));
        }
    }

    #[test]
    fn fuzz_cgroups() {
        let mounts = "35 30 0:31 /a\\040b /cg rw - cgroup cgroup rw,memory\n30 2 0:2 / /u rw - cgroup2 x rw\n";
        let stat = "anon 8192\nfile 4096\nshmem 4096\nslab 10\nsock 1\ninactive_file 7\ntotal_rss 9\ntotal_cache 5\n";
        ptally_fuzz::run(200, |random| {
            let membership = random.garble_text("4:memory:/a b/c\n0::/d.service\n");
            memory_mount(&random.garble_text(mounts)).map(|mount| mount.folder_of(&membership));
            let folder = tempfile::tempdir().unwrap();
            let total = *random.pick(&["memory.current", "memory.usage_in_bytes"]);
            for (name, text) in [
                ("memory.stat", random.garble_text(stat)),
                (total, random.edge().to_string()),
                ("memory.max", random.garble_text("65536\n")),
                ("cgroup.procs", random.garble_text("1\n20\n")),
            ] {
                std::fs::write(folder.path().join(name), text).unwrap();
            }
            let cgroup = Cgroup(folder.path().to_owned());
            assert!(cgroup.processes().is_sorted());
            cgroup.charge();
        });
    }
}
