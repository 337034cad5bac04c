//! The containers and services below a cgroup, told by the names that systemd, the kubelet and
//! container runtimes give their folders.

use super::{Cgroup, MOST_FOLDERS, Usage, container_of};
use ptally_process::Pid;
use std::fs::{read_dir, read_to_string};
use std::path::{Path, PathBuf};

const DEEPEST: usize = 64;
const ID_DIGITS: usize = 64;
const UNITS: [&str; 5] = [".service", ".scope", ".socket", ".mount", ".swap"];

/// What a workload's folder says that it is.
#[derive(Clone, Debug, PartialEq)]
pub enum Identity {
    /// A container of any runtime.
    Container {
        /// In hex.
        id: String,
        /// The uid of its Kubernetes pod.
        pod: Option<String>,
        /// The user in whose slice it runs.
        user: Option<u32>,
    },
    /// A systemd unit, by its path without slices: `user@1000.service/dbus.service`.
    Unit(String),
    /// Any other cgroup, by such a path. That of the parent itself is `/`.
    Cgroup(String),
}

/// A container, a service or another cgroup that has processes. No process is in two.
#[derive(Clone, Debug)]
pub struct Workload {
    /// Its folder.
    pub cgroup: Cgroup,
    /// What it is.
    pub identity: Identity,
    /// Ascending. A process of a pid namespace that we cannot see is there as 0.
    pub pids: Vec<Pid>,
    /// Whether all in and below its folder is its own, and so is the folder's charge.
    is_whole: bool,
}

impl Workload {
    /// Its usage, if its folder has a charge that is its alone.
    pub fn usage(&self) -> Option<Usage> {
        let usage = self.is_whole.then(|| self.cgroup.usage())??;
        // Under systemd, crun puts a container's processes and its limit one level down.
        let inner = matches!(self.identity, Identity::Container { .. })
            .then(|| Cgroup(self.cgroup.0.join("container")).usage())
            .flatten();
        Some(inner.map_or(usage, |inner| Usage {
            limit: usage.limit.into_iter().chain(inner.limit).min(),
            oom_kills: usage.oom_kills.max(inner.oom_kills),
            ..usage
        }))
    }
}

/// What is below a cgroup.
#[derive(Default)]
pub struct Workloads {
    /// Those that have processes.
    pub found: Vec<Workload>,
    /// Folders that were too many, too deep or not readable. What is in them is not in `found`.
    pub unlisted: usize,
    /// Whether the cgroup is there to hold others, and is not itself one service or container.
    pub is_parent: bool,
    folders: usize,
}

/// A folder and those below it.
struct Node {
    folder: PathBuf,
    name: String,
    pids: Vec<Pid>,
    children: Vec<Node>,
    /// Whether a unit or a container is among those below.
    holds_named: bool,
}

fn container_id(folder: &str) -> Option<&str> {
    container_of(folder).filter(|id| id.len() == ID_DIGITS)
}

fn is_unit(folder: &str) -> bool {
    UNITS.iter().any(|ending| folder.ends_with(ending))
}

fn is_named(folder: &str) -> bool {
    is_unit(folder) || container_id(folder).is_some()
}

/// The uid in `podUID`, or in `kubepods-burstable-podUID.slice`, where it has `_` for `-`.
fn pod_uid(folder: &str) -> Option<String> {
    const LEAST_DIGITS: usize = 32;
    let uid = match folder.split_once(".slice") {
        Some((slice, _)) => slice.rsplit_once("-pod")?.1,
        None => folder.strip_prefix("pod")?,
    };
    let uid = uid.replace('_', "-");
    let is_uid =
        uid.len() >= LEAST_DIGITS && uid.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
    is_uid.then_some(uid)
}

fn user_id(folder: &str) -> Option<u32> {
    folder
        .strip_prefix("user-")?
        .strip_suffix(".slice")?
        .parse()
        .ok()
}

/// What `read` finds in the innermost name of `folder` where it finds anything.
fn innermost<T>(folder: &Path, read: impl Fn(&str) -> Option<T>) -> Option<T> {
    folder.iter().rev().find_map(|name| read(name.to_str()?))
}

impl Node {
    fn into_pids(self) -> Vec<Pid> {
        let mut pids = self.pids;
        pids.extend(self.children.into_iter().flat_map(Self::into_pids));
        pids
    }
}

impl Workloads {
    fn read(&mut self, folder: PathBuf, depth: usize) -> Node {
        self.folders += 1;
        let entries = read_dir(&folder);
        self.unlisted += usize::from(entries.is_err() && folder.exists());
        let inner: Vec<_> = (entries.into_iter().flatten().flatten())
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| entry.path())
            .collect();
        let mut children = Vec::new();
        for child in inner {
            match depth < DEEPEST && self.folders < MOST_FOLDERS {
                true => children.push(self.read(child, depth + 1)),
                false => self.unlisted += 1,
            }
        }
        let listed = read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
        Node {
            name: (folder.file_name().unwrap_or_default().to_string_lossy()).into_owned(),
            pids: listed
                .lines()
                .filter_map(|line| line.parse().ok())
                .collect(),
            holds_named: (children.iter()).any(|child| child.holds_named || is_named(&child.name)),
            children,
            folder,
        }
    }

    /// Adds the workloads in and below `node`, which is at `path` if slices are left out.
    fn divide(&mut self, mut node: Node, path: &str, is_top: bool) {
        let id = container_id(&node.name).filter(|_| !is_top);
        let is_unit = is_unit(&node.name) && !is_top;
        let is_whole = id.is_some() || node.children.is_empty() || (is_unit && !node.holds_named);
        let own_path = match is_top {
            true => "/".to_owned(),
            false => format!("{path}{}", node.name),
        };
        if !is_whole {
            let path = match is_top || node.name.ends_with(".slice") {
                true => path.to_owned(),
                false => format!("{own_path}/"),
            };
            for child in std::mem::take(&mut node.children) {
                self.divide(child, &path, false);
            }
        }
        let identity = match id {
            Some(id) => Identity::Container {
                id: id.to_owned(),
                pod: innermost(&node.folder, pod_uid),
                user: innermost(&node.folder, user_id),
            },
            None if is_unit => Identity::Unit(own_path),
            None => Identity::Cgroup(own_path),
        };
        let cgroup = Cgroup(node.folder.clone());
        let mut pids = node.into_pids();
        pids.sort_unstable();
        pids.dedup_by(|one, other| one == other && one.0 != 0);
        if !pids.is_empty() {
            self.found.push(Workload {
                cgroup,
                identity,
                pids,
                is_whole,
            });
        }
    }
}

impl Cgroup {
    /// Its folder.
    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// Divides the processes in it and below it. A container has all that is below its folder, and
    /// so has a unit unless other units or containers are there.
    pub fn workloads(&self) -> Workloads {
        let mut workloads = Workloads::default();
        let top = workloads.read(self.0.clone(), 0);
        let holds_others = !top.children.is_empty() || top.pids.is_empty();
        workloads.is_parent = top.holds_named || (holds_others && !is_named(&top.name));
        workloads.divide(top, "", true);
        workloads
    }
}
