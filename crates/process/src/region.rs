//! One row of a memory map.

use crate::{Address, AddressRange, How};
use std::fmt;
use std::ops::Range;

/// One mapping as the kernel lists it. Sizes are bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Region {
    /// The first address.
    pub start: Address,
    /// The address after the last.
    pub end: Address,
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
    /// Resident bytes that no other process maps, if the map tells.
    pub private: Option<u64>,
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
    /// What macOS calls the region's user tag, such as `MALLOC_TINY`.
    pub tag: Option<Box<str>>,
    /// The owner, where a saved map tells it or its shape suggests it.
    pub owner: Option<Box<RegionOwner>>,
}

impl Region {
    /// The region's addresses.
    pub fn range(&self) -> Range<Address> {
        self.start..self.end
    }

    /// The region's size.
    pub fn size(&self) -> u64 {
        self.range().size()
    }

    /// The resident bytes that other processes are known to map too.
    pub fn shared(&self) -> u64 {
        (self.private).map_or(0, |private| self.resident.saturating_sub(private))
    }

    /// Whether a file, or shared memory that looks like one, backs the region.
    pub fn is_file(&self) -> bool {
        self.inode != 0 || self.name.starts_with('/')
    }

    /// Whether this is private memory with no file behind it.
    pub fn is_anonymous(&self) -> bool {
        !self.is_file() && self.share != Share::Shared
    }

    /// Whether the process may have stored pointers here. A file on a disk has none but in its
    /// private copies, and a device's memory is not to be read.
    pub fn may_hold_pointers(&self) -> bool {
        const MEMORY: [&str; 5] = [
            "/dev/zero",
            "/dev/shm/",
            "/SYSV",
            "/memfd:",
            "/anon_hugepage",
        ];
        !self.is_file()
            || MEMORY.iter().any(|name| self.name.starts_with(name))
            || self.share != Share::Shared && (self.anonymous > 0 || self.swapped > 0)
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

impl RegionOwner {
    /// An owner that the map names.
    pub fn named(path: impl Into<String>, label: impl Into<String>) -> Box<Self> {
        Box::new(Self {
            path: path.into(),
            label: label.into(),
            how: How::Counted,
        })
    }

    /// An owner that is only likely. Its label ends with a question mark.
    pub fn guessed(path: impl Into<String>, label: &str) -> Box<Self> {
        Box::new(Self {
            path: path.into(),
            label: format!("{label}?"),
            how: How::Guessed,
        })
    }
}

/// What may be done with a region's pages. As a string it is `rw-`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
