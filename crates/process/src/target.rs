//! What is needed of the operating system, a saved map or a test to read a process.

use crate::{Address, Module, Pid, Region, Runs, Tid};

/// A process as one moment shows it. Sources never use this directly: [`crate::Process`] wraps
/// it, and sees to it that only present pages are read.
pub trait Target {
    /// The regions, threads and totals.
    fn snapshot(&self) -> &Snapshot;

    /// Fills `buffer` from the process's memory. Asked only for pages that are present.
    fn read_memory(&self, _address: Address, _buffer: &mut [u8]) -> bool {
        false
    }

    /// Fills `buffer` from the file behind `region`, at `offset` in that file. Bytes past the
    /// file's end are zero.
    fn read_file(&self, _region: &Region, _offset: u64, _buffer: &mut [u8]) -> bool {
        false
    }

    /// The strings of the environment that it was started with, each ended by a NUL.
    fn initial_environment(&self) -> Vec<u8> {
        Vec::new()
    }

    /// The memory behind its file descriptors.
    fn held_by_descriptors(&self) -> crate::Held {
        crate::Held::default()
    }

    /// Whether the system gives transparent huge pages to memory that did not ask for them.
    fn has_huge_pages_by_default(&self) -> bool {
        false
    }

    /// The loaded modules, for a target whose ELF headers cannot be read from its memory.
    fn modules(&self) -> Option<Vec<Module>> {
        None
    }

    /// Another process with the same addresses, if this is a fork and neither has called exec.
    fn relative(&self, _which: Relative) -> Option<Box<dyn Target>> {
        None
    }
}

/// What another process is to a forked one.
#[derive(Clone, Copy, PartialEq)]
pub enum Relative {
    /// The one that forked it.
    Parent,
    /// The one that its parent forked before it.
    ElderSibling,
}

/// A snapshot alone is a target with no readable memory, such as a saved map.
impl Target for Snapshot {
    fn snapshot(&self) -> &Snapshot {
        self
    }
}

/// The kernel's view of a process.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// The process id; 0 if unknown.
    pub pid: Pid,
    /// The process's short name.
    pub name: String,
    /// The size of a base page: a power of two, at least 4096.
    pub page_size: u64,
    /// The mappings, in ascending order and disjoint.
    pub regions: Vec<Region>,
    /// The state of each page. Without it, only whole regions can be given an owner.
    pub pages: Option<Pages>,
    /// Set if the system showed the map, but would not let the memory be read.
    pub is_memory_denied: bool,
    /// Whether it is from a core. Pages that the core has lost are then given as swapped.
    pub is_core: bool,
    /// Whether it was forked and has not called exec.
    pub is_fork: bool,
    /// The live threads, the main one first.
    pub threads: Vec<Thread>,
    /// Where the memory that `brk` grows begins.
    pub start_of_brk: Option<Address>,
    /// The highest RSS so far (`VmHWM`).
    pub peak_rss: Option<u64>,
    /// The kernel's page tables for this process, which are outside RSS.
    pub page_tables: Option<u64>,
    /// What the reader has to say, such as the setting that denied it access.
    pub notes: Vec<String>,
}

impl Default for Snapshot {
    fn default() -> Self {
        Self {
            pid: Pid::default(),
            name: String::new(),
            page_size: 4096,
            regions: Vec::new(),
            pages: None,
            is_memory_denied: false,
            is_core: false,
            is_fork: false,
            threads: Vec::new(),
            start_of_brk: None,
            peak_rss: None,
            page_tables: None,
            notes: Vec::new(),
        }
    }
}

/// Which pages are where. All runs are page-aligned.
#[derive(Clone, Debug, Default)]
pub struct Pages {
    /// Pages that count towards RSS.
    pub resident: Runs,
    /// Pages that can be read without a fault but are not in RSS: the zero page, hugetlb.
    pub uncharged: Runs,
    /// Pages in swap. Reading one would bring it back.
    pub swapped: Runs,
    /// Pages that other processes map too, in anonymous regions that have private ones as well.
    pub shared: Runs,
}

/// One thread of the process.
#[derive(Clone, Debug, Default)]
pub struct Thread {
    /// The id that the process itself knows it by, in its own pid namespace.
    pub id: Tid,
    /// The thread's name.
    pub name: String,
    /// Known for a thread that is blocked or stopped.
    pub stack_pointer: Option<Address>,
    /// What its registers hold, in any order. Of a blocked thread, only its call's arguments.
    pub registers: Vec<u64>,
    /// Whether `registers` has every general one, as it does for a thread that we stopped.
    pub has_all_registers: bool,
}
