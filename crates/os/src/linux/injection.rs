//! A process whose code ptally changes through `/proc/PID/mem`, with no stop and no signal.

use super::access::{Refusal, refusal};
use super::procfs::{self, status_field, text};
use super::tasks;
use ptally_base::{Diagnostic, open_ordinary};
use ptally_process::{Address, Pages, Pid, Snapshot, Target, Tid, smaps};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};

/// One address space, open for writing. After an exec it is gone, so a write never reaches another
/// program.
#[derive(Debug)]
pub struct Injectee {
    /// Its process.
    pub pid: Pid,
    /// A thread that has the address space.
    thread: u32,
    memory: File,
}

/// An [`Injectee`] as its map showed it. Unlike a ledger's view this is cheap for any size of
/// process, and a read may fault a page in.
pub struct View<'a> {
    snapshot: Snapshot,
    memory: &'a File,
}

impl Target for View<'_> {
    fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    fn read_memory(&self, address: Address, buffer: &mut [u8]) -> bool {
        self.memory.read_exact_at(buffer, address.0).is_ok()
    }
}

impl Injectee {
    /// Opens `pid`, which changes nothing.
    pub fn open(pid: Pid) -> Result<Self, Diagnostic> {
        let Ok(Some((thread, _))) = procfs::thread_with_memory(pid.0) else {
            return Err(Diagnostic::new("it has ended"));
        };
        let path = format!("/proc/{thread}/mem");
        match File::options().read(true).write(true).open(path) {
            Ok(memory) => Ok(Self {
                pid,
                thread,
                memory,
            }),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let Refusal { cause, remedy } = refusal(pid);
                Err(Diagnostic::new(cause).help(remedy))
            }
            Err(error) => Err((&error).into()),
        }
    }

    /// Keeps other ptallys away for as long as this is open. Returns false if one is there.
    pub fn reserve(&self) -> bool {
        !matches!(self.memory.try_lock(), Err(fs::TryLockError::WouldBlock))
    }

    /// Refuses a process that is stopped, or that another program traces.
    pub fn check_is_free(&self) -> Result<(), Diagnostic> {
        for thread in tasks::threads(self.pid) {
            let status = text(format!("/proc/{thread}/status")).unwrap_or_default();
            let tracer = status_field(&status, "TracerPid").and_then(|id| id.parse().ok());
            let tracer = tracer.filter(|&id| id != 0).map(Tid);
            if let Some(tracer) = tracer.filter(|&id| tasks::process_of(id) != Some(Pid::own())) {
                let name = tasks::name(tracer).unwrap_or_default();
                let name = ptally_base::printable(&name);
                let cause =
                    format!("pid {tracer} ({name}) traces it, and may have changed its code");
                return Err(Diagnostic::new(cause).help("detach that tracer first"));
            }
            if status_field(&status, "State").is_some_and(|state| state.starts_with('T')) {
                return Err(Diagnostic::new("it is stopped")
                    .help(format!("`kill -CONT {}` lets it go on", self.pid)));
            }
        }
        Ok(())
    }

    /// Whether the address space is gone, by exit or exec.
    pub fn is_gone(&self) -> bool {
        matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// Reads `length` bytes.
    pub fn bytes(&self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.memory.read_exact_at(&mut bytes, address)?;
        Ok(bytes)
    }

    /// Reads eight bytes.
    pub fn word(&self, address: u64) -> io::Result<[u8; 8]> {
        let mut word = [0; 8];
        self.memory.read_exact_at(&mut word, address)?;
        Ok(word)
    }

    /// Writes `bytes`, whatever the page's protection. The kernel copies eight of them with one
    /// store, and keeps the instruction caches right.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, address)
    }

    /// Reads the map.
    pub fn view(&self) -> io::Result<View<'_>> {
        let maps = fs::read(format!("/proc/{}/maps", self.thread))?;
        let mut parser = smaps::Parser::default();
        (maps.split(|&byte| byte == b'\n')).for_each(|line| parser.line(line));
        let regions = parser.finish();
        let readable = regions.iter().filter(|region| region.protection.read);
        let pages = Pages {
            resident: readable.map(|region| region.range()).collect(),
            ..Pages::default()
        };
        let snapshot = Snapshot {
            pid: self.pid,
            page_size: procfs::page_size(),
            regions,
            pages: Some(pages),
            ..Snapshot::default()
        };
        Ok(View {
            snapshot,
            memory: &self.memory,
        })
    }

    /// The program's first instruction, apart from its loader's.
    pub fn entry_point(&self) -> Option<u64> {
        let vector = fs::read(format!("/proc/{}/auxv", self.thread)).ok()?;
        let pairs = vector.as_chunks::<8>().0.as_chunks::<2>().0.iter();
        let mut pairs = pairs.map(|pair| pair.map(u64::from_ne_bytes));
        pairs.find_map(|[kind, value]| (kind == libc::AT_ENTRY).then_some(value))
    }

    /// The file of its executable.
    pub fn executable(&self) -> io::Result<File> {
        open_ordinary(format!("/proc/{}/exe", self.thread).as_ref(), |_| true)
    }

    /// Opens the empty memory file called `name` that the process has as `descriptor`. If that has
    /// come to be another file, it is not opened.
    pub fn memory_file(&self, descriptor: u32, name: &str) -> io::Result<File> {
        use std::os::unix::fs::OpenOptionsExt;
        let path = format!("/proc/{}/fd/{descriptor}", self.thread);
        let pinned = (File::options().read(true).custom_flags(libc::O_PATH)).open(path)?;
        let pin = format!("/proc/self/fd/{}", pinned.as_raw_fd());
        let is_it = fs::read_link(&pin)?.as_os_str() == format!("/memfd:{name} (deleted)").as_str()
            && pinned.metadata()?.len() == 0;
        match is_it {
            true => File::options().read(true).write(true).open(pin),
            false => Err(io::ErrorKind::NotFound.into()),
        }
    }
}

/// The children of `pid`.
pub fn children(pid: Pid) -> Vec<Pid> {
    if !fs::exists("/proc/thread-self/children").unwrap_or(false) {
        let all = procfs::processes().unwrap_or_default().into_iter();
        return (all.filter_map(|entry| (entry.parent == pid).then_some(entry.pid))).collect();
    }
    let of = |thread| text(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
    let list: String = tasks::threads(pid).into_iter().map(of).collect();
    let ids = list.split_ascii_whitespace();
    ids.filter_map(|id| id.parse().ok()).map(Pid).collect()
}

/// The descendants of `pid` that run the same executable, parents first.
pub fn workers(pid: Pid) -> Vec<Pid> {
    let program = |pid: Pid| {
        let file = fs::metadata(format!("/proc/{pid}/exe")).ok()?;
        Some((file.dev(), file.ino()))
    };
    let (mut family, mut visited) = (children(pid), 0);
    while let Some(&next) = family.get(visited) {
        family.extend(children(next));
        visited += 1;
    }
    let own = program(pid);
    family.retain(|&other| other != Pid::own() && own.is_some() && program(other) == own);
    family
}
