//! What a walk tells of an allocator, beside its blocks.

use ptally_process::{Counter, Remedy};

/// What is known of one allocator once it has been walked.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Its name and, if known, its version.
    pub name: String,
    /// How the program calls it.
    pub entry_point: EntryPoint,
    /// Whether a recording's hooks never see its blocks.
    pub eludes_hooks: bool,
    /// Whether the walk had to leave out some of its blocks.
    pub has_gaps: bool,
    /// Its own figure for "allocated".
    pub counter: Option<Counter>,
    /// What a purge would take off RSS, if that is not simply the wholly free pages.
    pub predicted_release: Option<u64>,
    /// If it gives back only whole chunks: the resident bytes of those with no block in use.
    pub in_empty_chunks: Option<u64>,
    /// Its own setting that stops transparent huge pages, if one would.
    pub without_huge_pages: Option<Remedy>,
    /// What it keeps beside the blocks in use. Of two with the same bytes, the first gets them.
    pub findings: Vec<Finding>,
    /// What limits the walk.
    pub notes: Vec<String>,
    /// What was not found. That matters only if much of RSS ends up unexplained.
    pub notes_if_unexplained: Vec<String>,
}

/// Whether calls of `malloc` lead to an allocator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EntryPoint {
    /// They do.
    #[default]
    Malloc,
    /// They do if one module exports both `malloc` and this function of the allocator's.
    Beside(&'static str),
    /// They do not: its module exports no `malloc`.
    Own,
}

/// Why an allocator keeps more than its blocks in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overhead {
    /// Free pages that a purge would return.
    Releasable,
    /// Free pages that were given up with `MADV_FREE`.
    Muzzy,
    /// Large freed blocks that stay, since the size from which blocks are mapped has grown.
    MmapThreshold,
    /// The gaps before aligned blocks.
    Alignment,
    /// One arena cannot reuse what is free in another.
    Arenas,
    /// The free ends of arenas, which a setting keeps.
    ArenaTops,
    /// Freed chunks that are not merged with their neighbours.
    Fastbins,
    /// Freed blocks that threads keep for themselves.
    ThreadCaches,
    /// Blocks that one thread freed, and that their owner has yet to collect.
    RemoteFrees,
    /// An extra page for each large block.
    Padding,
    /// Whole free pages of small size classes, which a purge passes over.
    SmallClassPages,
    /// Freed blocks whose reuse is put off, to catch their use.
    Quarantine,
}

/// Some bytes of overhead, and what to do about them: "`bytes` `text`. `remedy`".
#[derive(Clone, Debug)]
pub struct Finding {
    /// What sort they are.
    pub kind: Overhead,
    /// How many.
    pub bytes: u64,
    /// What is the matter with them.
    pub text: String,
    /// What to do about it.
    pub remedy: Remedy,
}
