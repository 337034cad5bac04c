//! How much a segment of shared memory holds, with the pages that no process has mapped in.
//!
//! Its file is never opened: its number of blocks tells.

use super::procfs::{numbered, text};
use ptally_process::{Pid, Region};
use std::fs;
use std::os::unix::fs::MetadataExt;

/// The bytes, resident or in swap, of the segment that `pid` maps as `region`.
///
/// Only root may follow `map_files`. Others are told of a segment that has a name, a descriptor or
/// a System V id, but not of an anonymous one.
pub fn allocated(pid: Pid, region: &Region) -> Option<u64> {
    const BLOCK: u64 = 512;
    let of_file = |path: String| {
        let file = fs::metadata(path).ok()?;
        let device =
            (libc::major(file.dev() as _) as u64) << 32 | libc::minor(file.dev() as _) as u64;
        ((device, file.ino()) == (region.device, region.inode)).then(|| file.blocks() * BLOCK)
    };
    let by_mapping = format!("/proc/{pid}/map_files/{:x}-{:x}", region.start, region.end);
    if let Some(bytes) = of_file(by_mapping) {
        return Some(bytes);
    }
    if region.name.starts_with("/SYSV") {
        return of_system_v(pid, region.inode);
    }
    of_file(format!("/proc/{pid}/root{}", region.name)).or_else(|| {
        let descriptors = numbered(format!("/proc/{pid}/fd")).ok()?.into_iter();
        let paths = descriptors.map(|number| format!("/proc/{pid}/fd/{number}"));
        // Following a descriptor of another file could wait on a network.
        let is_it =
            |path: &String| fs::read_link(path).is_ok_and(|to| to.as_os_str() == &*region.name);
        paths.filter(is_it).find_map(of_file)
    })
}

fn of_system_v(pid: Pid, id: u64) -> Option<u64> {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/ipc")).ok();
    (namespace(&pid.to_string()) == namespace("self")).then_some(())?;
    let table = text("/proc/sysvipc/shm").ok()?;
    let (heading, rows) = table.split_once('\n')?;
    let cell = |row: &str, name: &str| {
        let mut cells = heading.split_whitespace().zip(row.split_whitespace());
        cells.find(|cell| cell.0 == name)?.1.parse::<u64>().ok()
    };
    let row = rows.lines().find(|row| cell(row, "shmid") == Some(id))?;
    cell(row, "rss")?.checked_add(cell(row, "swap")?)
}
