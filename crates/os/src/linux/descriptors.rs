//! The memory behind a process's file descriptors. No file or socket of its is opened.

use super::{procfs, socket_queues};
use ptally_process::{Held, MemoryFile, MemoryFileKind};
use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;

/// Each takes a few microseconds.
const MOST_DESCRIPTORS: usize = 1 << 16;
/// The unit of `st_blocks`.
const BLOCK: u64 = 512;

pub(super) fn held_by(pid: u32) -> Held {
    let all = procfs::numbered(format!("/proc/{pid}/fd")).unwrap_or_default();
    let tmpfs = LazyCell::new(|| tmpfs_mounts(pid));
    // `stat` on another file system could wait for a server that is gone.
    let is_on_tmpfs = |fd: u32| {
        let info = procfs::text(format!("/proc/{pid}/fdinfo/{fd}")).unwrap_or_default();
        procfs::status_field(&info, "mnt_id").is_some_and(|mount| tmpfs.contains(mount))
    };
    let (mut files, mut sockets) = (BTreeMap::new(), BTreeMap::new());
    for &fd in all.iter().take(MOST_DESCRIPTORS) {
        let link = format!("/proc/{pid}/fd/{fd}");
        let target = fs::read_link(&link).unwrap_or_default();
        let target = target.to_string_lossy();
        if let Some(inode) = socket_inode(&target) {
            sockets.insert(inode, link);
            continue;
        }
        let Some(path) = target.strip_suffix(" (deleted)") else {
            continue;
        };
        let (kind, name) = match path.strip_prefix("/memfd:") {
            Some(name) => (MemoryFileKind::Memfd, name),
            None if is_on_tmpfs(fd) => (MemoryFileKind::Deleted, path),
            None => continue,
        };
        if let Ok(file) = fs::metadata(&link)
            && file.is_file()
            && file.nlink() == 0
        {
            let [major, minor] = [libc::major, libc::minor].map(|part| part(file.dev()) as u64);
            let found = MemoryFile {
                kind,
                name: name.to_owned(),
                device: major << 32 | minor,
                inode: file.ino(),
                bytes: file.blocks().saturating_mul(BLOCK),
            };
            files.insert((found.device, found.inode), found);
        }
    }
    let queues = socket_queues::of(pid, &sockets);
    Held {
        files: files.into_values().collect(),
        sockets: queues.iter().filter(|&&bytes| bytes > 0).count() as u64,
        queued: queues.iter().sum(),
        skipped: all.len().saturating_sub(MOST_DESCRIPTORS) as u64,
    }
}

fn socket_inode(target: &str) -> Option<u64> {
    let number = target.strip_prefix("socket:[")?.strip_suffix(']')?;
    number.parse().ok()
}

/// The ids of the mounts whose files are in memory.
fn tmpfs_mounts(pid: u32) -> BTreeSet<String> {
    let table = procfs::text(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
    let mounts = table.lines().filter(|line| line.contains(" - tmpfs "));
    mounts
        .filter_map(|line| Some(line.split(' ').next()?.to_owned()))
        .collect()
}
