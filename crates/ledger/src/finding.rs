//! What is worth acting on.

use crate::SiteId;
use ptally_allocators::Overhead as Allocator;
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

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FindingKind {
    /// Free pages of a heap that a purge would return.
    Releasable,
    /// Free bytes on pages that live blocks pin.
    Fragmentation,
    /// More rounding up to size classes than is usual.
    Rounding,
    /// Something that only some allocators keep.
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
    /// Pages in swap.
    Swap,
    /// Free heap in transparent huge pages.
    HugePages,
    /// Pages of files that were deleted or replaced.
    DeletedFiles,
    /// A cgroup's working set that is near its limit.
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
    const NAMES: [(Self, &str); 27] = [
        (Self::Releasable, "releasable"),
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
        (Self::Runtime(Runtime::CountedAgain), "counted-again"),
        (Self::DeepStacks, "deep-stacks"),
        (Self::UnjoinedThreads, "unjoined-threads"),
        (Self::LazyFree, "lazy-free"),
        (Self::CopyOnWrite, "copy-on-write"),
        (Self::LoadedAfterFork, "loaded-after-fork"),
        (Self::SharedMemory, "shared-memory"),
        (Self::Swap, "swap"),
        (Self::HugePages, "huge-pages"),
        (Self::DeletedFiles, "deleted-files"),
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
