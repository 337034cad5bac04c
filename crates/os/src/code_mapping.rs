//! A mapping as the system reports it to those who take stacks.

use std::ops::Range;
use std::path::PathBuf;

/// A range of a process that holds code, or could.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CodeMapping {
    /// Its addresses.
    pub range: Range<u64>,
    /// The file offset of its first byte.
    pub offset: u64,
    /// The device that holds the file.
    pub device: u64,
    /// The file's inode, or 0 for anonymous memory.
    pub inode: u64,
    /// The file's path, or a name such as `[vdso]`.
    pub path: PathBuf,
    /// Whether it may be executed now.
    pub executable: bool,
}
