//! A running process as a ledger's target.

use super::libproc;
use super::regions::{Listing, SMALLEST_PAGE};
use crate::{OpenError, ProcessEntry};
use ptally_process::{Pid, Snapshot, Target};
use std::io;

/// A process whose map was read at one moment. Its memory is never read.
pub struct LiveProcess(Snapshot);

impl Target for LiveProcess {
    fn snapshot(&self) -> &Snapshot {
        &self.0
    }
}

/// Takes a snapshot of `pid`, without stopping it.
pub fn open(pid: Pid) -> Result<LiveProcess, OpenError> {
    let failed = |source: io::Error| match source.raw_os_error() {
        Some(libc::ESRCH) => OpenError::Gone(pid),
        Some(libc::EPERM | libc::EACCES) => OpenError::Denied {
            pid,
            cause: "it belongs to another user".to_owned(),
            remedy: "run ptally as that user, or with sudo".to_owned(),
        },
        _ => OpenError::Io { pid, source },
    };
    // With this argument the kernel answers for zombies too.
    const ZOMBIES_TOO: u64 = 1;
    let about: libc::proc_bsdshortinfo = libproc::info(pid.0, ZOMBIES_TOO).map_err(failed)?;
    if about.pbsi_status == libc::SZOMB {
        return Err(OpenError::NoMemory {
            pid,
            what: "a zombie",
        });
    }
    let page_size = match libproc::is_translated(&about) {
        true => SMALLEST_PAGE,
        false => libproc::page_size(),
    };
    let listing = Listing::read(page_size, |at| libproc::region_from(pid.0, at)).map_err(failed)?;
    // To the walk, a process that is ending looks like the end of its map.
    const IN_EXIT: u32 = 4;
    if libproc::about(pid.0).map_err(failed)?.pbsi_flags & IN_EXIT != 0 {
        return Err(OpenError::Gone(pid));
    }
    let mut notes = vec![
        "macOS counts a region's pages that are in memory, whoever brought them in, and the \
         heap is split by malloc's size classes, not into used and free"
            .to_owned(),
    ];
    notes.extend(listing.uncounted_note());
    let task = libproc::info::<libc::proc_taskinfo>(pid.0, 0).ok();
    if let (Some(task), Some(footprint)) = (task, libproc::physical_footprint(pid.0)) {
        notes.push(format!(
            "the kernel gives a resident size of {} KiB, and charges a physical footprint of {} KiB",
            task.pti_resident_size / 1024,
            footprint / 1024
        ));
    }
    let name = libproc::text(&about.pbsi_comm);
    Ok(LiveProcess(Snapshot {
        pid,
        name,
        page_size: listing.page_size,
        regions: listing.regions,
        notes,
        ..Snapshot::default()
    }))
}

/// Whether `pid` exists and is no zombie.
pub fn is_running(pid: Pid) -> bool {
    libproc::about(pid.0).is_ok()
}

/// Lists the running processes. Those of other users have no resident size.
pub fn processes() -> io::Result<Vec<ProcessEntry>> {
    let entry = |pid| {
        let about = libproc::about(pid).ok()?;
        let task = libproc::info::<libc::proc_taskinfo>(pid, 0);
        Some(ProcessEntry {
            pid: Pid(pid),
            parent: Pid(about.pbsi_ppid),
            name: libproc::text(&about.pbsi_comm),
            program: libproc::program(pid).rsplit('/').next()?.to_owned(),
            resident: task.map_or(0, |task| task.pti_resident_size),
        })
    };
    Ok(libproc::pids()?.into_iter().filter_map(entry).collect())
}
