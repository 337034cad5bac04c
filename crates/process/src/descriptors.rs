//! Memory that a process holds through its file descriptors, which RSS does not count.

/// What a process's descriptors hold.
#[derive(Clone, Debug, Default)]
pub struct Held {
    /// Files that live in memory and have no name left: memfds, and deleted files of a tmpfs.
    pub files: Vec<MemoryFile>,
    /// How many sockets have something queued.
    pub sockets: u64,
    /// The bytes in their queues.
    pub queued: u64,
    /// How many descriptors were not looked at, being too many.
    pub skipped: u64,
}

/// A file whose contents are in memory for as long as it is open or mapped.
#[derive(Clone, Debug)]
pub struct MemoryFile {
    /// What kind of file it is.
    pub kind: MemoryFileKind,
    /// The name that the memfd was given, or the path that the file had.
    pub name: String,
    /// Its device, as a [`Region`](crate::Region) gives it.
    pub device: u64,
    /// Its inode.
    pub inode: u64,
    /// The pages that it has, in memory or in swap.
    pub bytes: u64,
}

/// How a [`MemoryFile`] came to have no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MemoryFileKind {
    /// `memfd_create` made it.
    Memfd,
    /// It was deleted from a tmpfs.
    Deleted,
}
