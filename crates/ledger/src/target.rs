//! What the ledger needs from the operating system, a saved map or a test.

use crate::{How, Module, Runs};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Range;

/// A process as one moment shows it. Sources never use this directly: [`crate::Process`] wraps
/// it, and sees to it that only present pages are read.
pub trait Target {
    /// The regions, threads and totals.
    fn snapshot(&self) -> &Snapshot;

    /// Fills `buffer` from the process's memory. Asked only for pages that are present.
    fn read_memory(&self, _address: u64, _buffer: &mut [u8]) -> bool {
        false
    }

    /// Fills `buffer` from the file behind `region`, at `offset` in that file. Bytes past the
    /// file's end are zero.
    fn read_file(&self, _region: &Region, _offset: u64, _buffer: &mut [u8]) -> bool {
        false
    }

    /// The loaded modules, for a target whose ELF headers cannot be read from its memory.
    fn modules(&self) -> Option<Vec<Module>> {
        None
    }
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
    pub pid: u32,
    /// The process's short name.
    pub name: String,
    /// The size of a base page: a power of two, at least 4096.
    pub page_size: u64,
    /// The mappings, in ascending order and disjoint.
    pub regions: Vec<Region>,
    /// The state of each page. Without it, only whole regions can be given an owner.
    pub pages: Option<Pages>,
    /// The live threads, the main one first.
    pub threads: Vec<Thread>,
    /// Where the memory that `brk` grows begins.
    pub start_of_brk: Option<u64>,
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
            pid: 0,
            name: String::new(),
            page_size: 4096,
            regions: Vec::new(),
            pages: None,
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
}

/// One thread of the process.
#[derive(Clone, Debug, Default)]
pub struct Thread {
    /// The id that the process itself knows it by, in its own pid namespace.
    pub id: u32,
    /// The thread's name.
    pub name: String,
    /// Known for a thread that is blocked or stopped.
    pub stack_pointer: Option<u64>,
}

/// One mapping as the kernel lists it. Sizes are bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Region {
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
    /// The current protection.
    pub protection: Protection,
    /// The most that the protection may be raised to.
    pub max_protection: Option<Protection>,
    /// Who else sees a write.
    pub share: Share,
    /// The offset in the backing file.
    pub offset: u64,
    /// The backing file's device, as `major << 32 | minor`.
    pub device: u64,
    /// The backing file's inode; 0 for anonymous memory.
    pub inode: u64,
    /// The file's path or the kernel's name, such as `[heap]`; empty if it has none.
    pub name: String,
    /// The region's part of RSS.
    pub resident: u64,
    /// Resident bytes, each divided by the number of its mappings (PSS).
    pub proportional: u64,
    /// Resident bytes that differ from any backing file.
    pub dirty: u64,
    /// Resident bytes that belong to no file; in a file's mapping, the private copies.
    pub anonymous: u64,
    /// Bytes in swap, or in the compressor.
    pub swapped: u64,
    /// Resident bytes in transparent huge pages.
    pub huge: u64,
    /// Bytes in hugetlb pages, which are outside RSS.
    pub hugetlb: u64,
    /// Resident bytes given up with `MADV_FREE`, which the kernel may take at any time.
    pub lazy_free: u64,
    /// The owner, where the map itself tells it: a macOS user tag, a JVM's own label.
    #[serde(skip)]
    pub owner: Option<Box<RegionOwner>>,
}

impl Region {
    /// The region's addresses.
    pub fn range(&self) -> Range<u64> {
        self.start..self.end
    }

    /// The region's size.
    pub fn size(&self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    /// Whether a file, or shared memory that looks like one, backs the region.
    pub fn is_file(&self) -> bool {
        self.inode != 0 || self.name.starts_with('/')
    }

    /// Whether this is private memory with no file behind it.
    pub fn is_anonymous(&self) -> bool {
        !self.is_file() && self.share != Share::Shared
    }

    /// The last component of the backing file's path, without the kernel's ` (deleted)`.
    pub fn file_name(&self) -> &str {
        let path = self.name.strip_suffix(" (deleted)").unwrap_or(&self.name);
        path.rsplit('/').next().unwrap_or(path)
    }
}

/// The row and label of a whole region, for the bytes that no source claims.
#[derive(Clone, Debug, PartialEq)]
pub struct RegionOwner {
    /// The ledger's path.
    pub path: String,
    /// The map's label.
    pub label: String,
    /// How the owner is known.
    pub how: How,
}

/// What may be done with a region's pages. Written as `rw-`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub struct Protection {
    /// Pages may be read.
    pub read: bool,
    /// Pages may be written.
    pub write: bool,
    /// Pages may be executed.
    pub execute: bool,
}

impl Protection {
    /// Reads the letters of `rw-p` or `r-x`.
    pub fn from_letters(letters: &str) -> Self {
        Self {
            read: letters.contains('r'),
            write: letters.contains('w'),
            execute: letters.contains('x'),
        }
    }

    /// Whether any access is allowed, which is what "committed" means on Linux.
    pub fn is_accessible(self) -> bool {
        self.read || self.write || self.execute
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SPELLED: [&str; 8] = ["---", "--x", "-w-", "-wx", "r--", "r-x", "rw-", "rwx"];
        let [read, write, execute] = [self.read, self.write, self.execute].map(usize::from);
        f.pad(SPELLED[read << 2 | write << 1 | execute])
    }
}

impl From<Protection> for String {
    fn from(protection: Protection) -> Self {
        protection.to_string()
    }
}

impl From<String> for Protection {
    fn from(letters: String) -> Self {
        Self::from_letters(&letters)
    }
}

/// How a region's pages are shared. Linux has only the first two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Share {
    /// Writes are seen by this process alone.
    #[default]
    Private,
    /// Writes are seen by every process that maps it.
    Shared,
    /// Shared until written.
    CopyOnWrite,
    /// Mapped more than once in this process.
    Aliased,
    /// No pages yet.
    Empty,
}
