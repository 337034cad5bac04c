//! What is worth acting on.

use crate::SiteId;
use ptally_allocators::Overhead as Allocator;
use ptally_process::Remedy;
use ptally_runtimes::Overhead as Runtime;
use std::collections::BTreeMap;

/// Some bytes that are worth acting on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Finding {
    /// What it is about. Code goes by this, and the words are for people.
    pub kind: FindingKind,
    /// The bytes at stake. Views print them before `text`.
    pub bytes: u64,
    /// What is the matter with them, such as `is free but resident in glibc malloc`.
    pub text: String,
    /// What to do about it.
    pub remedy: String,
    /// What the remedy takes off the process's memory, if that can be predicted.
    pub saves: Option<u64>,
    /// The remedy as variables to set, each with its whole value, if it is a setting.
    pub environment: BTreeMap<String, String>,
    /// The paths of the ledger that hold its bytes, which are taken from them in this order. There
    /// are none for memory outside RSS.
    pub rows: Vec<String>,
    /// The allocation sites to blame, each with its part of `bytes`.
    pub sites: Vec<(SiteId, u64)>,
}

impl Finding {
    /// "`bytes` `text`. `remedy`", of bytes that lie in `rows`.
    pub fn new(
        kind: FindingKind,
        bytes: u64,
        rows: &[&str],
        text: impl Into<String>,
        remedy: Remedy,
    ) -> Self {
        Self {
            kind,
            bytes,
            text: text.into(),
            remedy: remedy.text,
            saves: remedy.saves,
            environment: remedy.environment,
            rows: rows.iter().map(|&row| row.to_owned()).collect(),
            sites: Vec::new(),
        }
    }
}

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FindingKind {
    /// Free bytes on pages that live blocks pin.
    Fragmentation,
    /// More rounding up to size classes than is usual.
    Rounding,
    /// Something that an allocator keeps.
    Allocator(Allocator),
    /// Something that a managed runtime keeps.
    Runtime(Runtime),
    /// Resident stack below the stack pointers.
    DeepStacks,
    /// The stacks of threads that ended and were never joined.
    UnjoinedThreads,
    /// Pages given up with `MADV_FREE`.
    LazyFree,
    /// Pages that a forked worker no longer shares, though little in them has changed.
    CopyOnWrite,
    /// What each forked worker loaded for itself, and could have inherited.
    LoadedAfterFork,
    /// The segments of shared memory of some processes.
    SharedMemory,
    /// Pages in swap. Only older recordings have it: it has no remedy, and is now a note.
    Swap,
    /// Pages that ZGC maps several times. The same holds for it.
    CountedAgain,
    /// Unused parts of transparent huge pages.
    HugePages,
    /// Pages of files that were deleted or replaced.
    DeletedFiles,
    /// Page tables that map few pages.
    PageTables,
    /// Open memfds and deleted files of a tmpfs.
    OpenFiles,
    /// What waits in sockets.
    SocketBuffers,
    /// The little room that a cgroup has left below its limit.
    NearLimit,
    /// A stack that holds steadily more.
    Growth,
    /// Live memory that some stacks allocated.
    LiveStacks,
    /// Live memory, where no stack is known.
    Live,
    /// It was read from a file that gives no kind, or one of a later release.
    #[default]
    Other,
}

impl FindingKind {
    /// Every kind, with its name.
    pub const NAMES: &[(Self, &str)] = &[
        (Self::Allocator(Allocator::Releasable), "releasable"),
        (Self::Allocator(Allocator::Muzzy), "muzzy"),
        (Self::Allocator(Allocator::MmapThreshold), "mmap-threshold"),
        (Self::Allocator(Allocator::Alignment), "alignment"),
        (Self::Fragmentation, "fragmentation"),
        (Self::Rounding, "rounding"),
        (Self::Allocator(Allocator::Arenas), "arenas"),
        (Self::Allocator(Allocator::ArenaTops), "arena-tops"),
        (Self::Allocator(Allocator::Fastbins), "fastbins"),
        (Self::Allocator(Allocator::ThreadCaches), "thread-caches"),
        (Self::Allocator(Allocator::RemoteFrees), "remote-frees"),
        (Self::Allocator(Allocator::Padding), "padding"),
        (
            Self::Allocator(Allocator::SmallClassPages),
            "small-class-pages",
        ),
        (Self::Allocator(Allocator::Quarantine), "quarantine"),
        (Self::Runtime(Runtime::FreeHeap), "runtime-free"),
        (Self::CountedAgain, "counted-again"),
        (Self::DeepStacks, "deep-stacks"),
        (Self::UnjoinedThreads, "unjoined-threads"),
        (Self::LazyFree, "lazy-free"),
        (Self::CopyOnWrite, "copy-on-write"),
        (Self::LoadedAfterFork, "loaded-after-fork"),
        (Self::SharedMemory, "shared-memory"),
        (Self::Swap, "swap"),
        (Self::HugePages, "huge-pages"),
        (Self::DeletedFiles, "deleted-files"),
        (Self::PageTables, "page-tables"),
        (Self::OpenFiles, "open-files"),
        (Self::SocketBuffers, "socket-buffers"),
        (Self::NearLimit, "near-limit"),
        (Self::Growth, "growth"),
        (Self::LiveStacks, "live-stacks"),
        (Self::Live, "live"),
        (Self::Other, "other"),
    ];
}

/// Its name in JSON and in recordings.
impl From<FindingKind> for String {
    fn from(kind: FindingKind) -> Self {
        let known = FindingKind::NAMES.iter().find(|(known, _)| *known == kind);
        known.expect("every kind has a name").1.to_owned()
    }
}

impl From<String> for FindingKind {
    fn from(name: String) -> Self {
        let known = Self::NAMES.iter().find(|(_, known)| *known == name);
        known.map_or(Self::Other, |&(kind, _)| kind)
    }
}
