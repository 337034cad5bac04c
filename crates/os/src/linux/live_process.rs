//! A running process as a [`Target`].

use super::access::{Refusal, refusal};
use super::pagemap::PageMap;
use super::procfs::{self, Stat, status_field, status_size};
use super::remote;
use crate::OpenError;
use ptally_base::open_ordinary;
use ptally_process::{Address, Pages, Pid, Region, Relative, Share, Snapshot, Target};
use std::cell::RefCell;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};

/// A process whose map was read at one moment, and whose memory is read on demand.
pub struct LiveProcess {
    snapshot: Snapshot,
    /// A thread that has the address space. The main one may have ended before the others.
    thread: u32,
    memory: Option<File>,
    /// The file that was last read, or could not be opened.
    last_file: RefCell<Option<(FileId, Option<File>)>>,
}

/// A device and an inode.
type FileId = (u64, u64);

/// Takes a snapshot of `pid`, without stopping it. If its memory may not be read, the snapshot
/// has the map alone and a note that names the setting at fault.
pub fn open(pid: Pid) -> Result<LiveProcess, OpenError> {
    opened(pid, read(pid.0))
}

/// Opens `pid` to read its structures. The snapshot has the map without sizes, and no threads, so
/// its cost does not grow with the process's memory.
pub fn open_unmeasured(pid: Pid) -> Result<LiveProcess, OpenError> {
    opened(pid, read_unmeasured(pid))
}

fn opened(pid: Pid, result: io::Result<Option<LiveProcess>>) -> Result<LiveProcess, OpenError> {
    result
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound => OpenError::Gone(pid),
            _ if error.raw_os_error() == Some(libc::ESRCH) => OpenError::Gone(pid),
            ErrorKind::PermissionDenied => {
                let Refusal { cause, remedy } = refusal(pid);
                OpenError::Denied { pid, cause, remedy }
            }
            _ => OpenError::Io { pid, source: error },
        })?
        .ok_or_else(|| without_memory(pid))
}

/// Of a process's main thread. Every other thread has the flag.
fn is_fork(stat: &Stat) -> bool {
    const PF_FORKNOEXEC: u64 = 0x40;
    stat.number(Stat::FLAGS).unwrap_or(0) & PF_FORKNOEXEC != 0
}

fn without_memory(pid: Pid) -> OpenError {
    const PF_KTHREAD: u64 = 0x0020_0000;
    match Stat::read(pid)
        .ok()
        .and_then(|stat| stat.number(Stat::FLAGS))
    {
        None => OpenError::Gone(pid),
        Some(flags) if flags & PF_KTHREAD != 0 => OpenError::NoMemory {
            pid,
            what: "a kernel thread",
        },
        Some(_) => OpenError::NoMemory {
            pid,
            what: "a zombie, which has ended and waits for its parent",
        },
    }
}

fn read(pid: u32) -> io::Result<Option<LiveProcess>> {
    let Some((thread, status)) = procfs::thread_with_memory(pid)? else {
        return Ok(None);
    };
    let pid = status_field(&status, "Tgid")
        .and_then(|id| id.parse().ok())
        .unwrap_or(pid);
    let stat = Stat::read(thread)?;
    let in_pid_namespace = status_field(&status, "NSpid").is_some_and(|ids| ids.contains('\t'));
    let main = Stat::read(pid)?;
    let mut snapshot = Snapshot {
        pid: Pid(pid),
        name: main.name().to_owned(),
        is_fork: is_fork(&main),
        page_size: procfs::page_size(),
        threads: procfs::threads(pid, in_pid_namespace),
        regions: procfs::regions(thread)?,
        start_of_brk: stat
            .number(Stat::START_OF_BRK)
            .filter(|&address| address != 0)
            .map(Address),
        peak_rss: status_size(&status, "VmHWM"),
        page_tables: status_size(&status, "VmPTE"),
        ..Snapshot::default()
    };
    if snapshot.regions.is_empty() {
        return Ok(None);
    }
    let open = |name: &str| File::open(format!("/proc/{thread}/{name}"));
    let memory = match open("mem").and_then(|memory| Ok((memory, open("pagemap")?))) {
        Ok((memory, file)) => {
            let page_map = PageMap {
                file,
                memory: &memory,
                page_size: snapshot.page_size,
                unplaced: Default::default(),
            };
            snapshot.pages = Some(page_map.read(&snapshot.regions));
            if let bytes @ 1.. = page_map.unplaced.get() {
                snapshot.notes.push(format!(
                    "{} lies deep in vast mappings, such as a sanitizer's shadow, and was not \
                     located: without PAGEMAP_SCAN, from Linux 6.7, that takes a second for each TiB",
                    ptally_base::units::size(bytes)
                ));
            }
            Some(memory)
        }
        Err(error) => {
            let why = match error.kind() {
                ErrorKind::PermissionDenied => {
                    let Refusal { cause, remedy } = refusal(Pid(pid));
                    format!("{cause}; {remedy}")
                }
                _ => error.to_string(),
            };
            snapshot.notes.push(format!(
                "only the map was used, as the memory cannot be read: {why}"
            ));
            snapshot.is_memory_denied = true;
            None
        }
    };
    Ok(Some(LiveProcess {
        snapshot,
        thread,
        memory,
        last_file: RefCell::default(),
    }))
}

fn read_unmeasured(pid: Pid) -> io::Result<Option<LiveProcess>> {
    let Some((thread, _)) = procfs::thread_with_memory(pid.0)? else {
        return Ok(None);
    };
    let memory = File::open(format!("/proc/{thread}/mem"))?;
    let regions = procfs::regions_in(&format!("/proc/{thread}/maps"))?;
    // Code and constants are read from their file, so that none of their pages becomes resident.
    // What the loader relocates and then protects lies just before a file's writable data.
    let may_be_written = |index: usize| {
        let region = &regions[index];
        let mut near = regions[index..].iter().take(2);
        !region.is_file() || near.any(|it| it.protection.write && it.inode == region.inode)
    };
    let written = (0..regions.len()).filter(|&index| may_be_written(index));
    let pages = Pages {
        uncharged: written.map(|index| regions[index].range()).collect(),
        ..Pages::default()
    };
    Ok(Some(LiveProcess {
        snapshot: Snapshot {
            pid,
            page_size: procfs::page_size(),
            regions,
            pages: Some(pages),
            ..Snapshot::default()
        },
        thread,
        memory: Some(memory),
        last_file: RefCell::default(),
    }))
}

impl LiveProcess {
    /// The file whose offsets are the addresses of this image, if it may be read.
    pub fn into_memory(self) -> Option<File> {
        self.memory
    }

    /// Its threads, for a tracer that knows more of them.
    #[cfg(target_os = "linux")]
    pub(super) fn threads_mut(&mut self) -> &mut [ptally_process::Thread] {
        &mut self.snapshot.threads
    }

    /// Whether the address space that was opened is gone, by exit or exec.
    pub fn has_ended(&self) -> bool {
        // A `mem` file reads as empty once its address space is gone. Address 0 is unmapped.
        self.memory
            .as_ref()
            .is_some_and(|memory| matches!(memory.read_at(&mut [0], 0), Ok(0)))
    }

    /// Whether it is known that no page of these addresses is shared with another process.
    fn is_exclusive(&self, address: Address, length: usize) -> bool {
        let regions = &self.snapshot.regions;
        regions[regions.partition_point(|region| region.end <= address)..]
            .iter()
            .take_while(|region| region.start < address + length as u64)
            .all(|region| region.resident > 0 && region.proportional == region.resident)
    }

    /// Opens the very file that is mapped, wherever it is mounted and even if it was deleted.
    pub fn open_backing(&self, region: &Region) -> Option<File> {
        let thread = self.thread;
        let by_mapping = format!(
            "/proc/{thread}/map_files/{:x}-{:x}",
            region.start, region.end
        );
        let by_name = format!("/proc/{thread}/root{}", region.name);
        let paths = [
            by_mapping,
            by_name,
            region.name.clone(),
            format!("/proc/{thread}/exe"),
        ];
        let open = |path: &String| open_ordinary(path.as_ref(), |file| file.ino() == region.inode);
        paths.iter().find_map(|path| open(path).ok())
    }
}

impl Target for LiveProcess {
    fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    fn initial_environment(&self) -> Vec<u8> {
        std::fs::read(format!("/proc/{}/environ", self.thread)).unwrap_or_default()
    }

    fn held_by_descriptors(&self) -> ptally_process::Held {
        super::descriptors::held_by(self.thread)
    }

    fn has_huge_pages_by_default(&self) -> bool {
        procfs::text("/sys/kernel/mm/transparent_hugepage/enabled")
            .is_ok_and(|modes| modes.contains("[always]"))
    }

    /// `process_vm_readv` is the faster way, but it pins pages, and pinning a page that is shared
    /// since a fork gives the target a copy of its own. The `mem` file leaves it shared.
    fn read_memory(&self, address: Address, buffer: &mut [u8]) -> bool {
        (self.is_exclusive(address, buffer.len())
            && remote::read(self.thread, address.0, buffer) == buffer.len())
            || self
                .memory
                .as_ref()
                .is_some_and(|file| file.read_exact_at(buffer, address.0).is_ok())
    }

    fn relative(&self, which: Relative) -> Option<Box<dyn Target>> {
        let pid = self.snapshot.pid.0;
        let own = Stat::read(pid).ok().filter(is_fork)?;
        let mut other = u32::try_from(own.number(Stat::PARENT)?).ok()?;
        if which == Relative::ElderSibling {
            let children = procfs::text(format!("/proc/{other}/task/{other}/children")).ok()?;
            let children = children.split_whitespace().filter_map(|id| id.parse().ok());
            other = children.take_while(|&child: &u32| child != pid).last()?;
        }
        // An orphan's new parent is no relative, and neither is one that has called exec.
        let layout =
            |stat: &Stat| [Stat::START_OF_STACK, Stat::START_OF_BRK].map(|f| stat.number(f));
        (layout(&Stat::read(other).ok()?) == layout(&own)).then_some(())?;
        Some(Box::new(read(other).ok()??))
    }

    fn read_file(&self, region: &Region, mut offset: u64, mut buffer: &mut [u8]) -> bool {
        // An absent page of shared memory may be in swap, and reading would bring it back.
        if region.share == Share::Shared {
            return false;
        }
        let key = (region.device, region.inode);
        let mut last = self.last_file.borrow_mut();
        last.take_if(|(last_key, _)| *last_key != key);
        let (_, Some(file)) = last.get_or_insert_with(|| (key, self.open_backing(region))) else {
            return false;
        };
        while !buffer.is_empty() {
            match file.read_at(buffer, offset) {
                Ok(0) => break,
                Ok(read) => (offset, buffer) = (offset + read as u64, &mut buffer[read..]),
                Err(_) => return false,
            }
        }
        buffer.fill(0);
        true
    }
}
