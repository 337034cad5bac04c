//! The engine's result: plain data that every view renders from. The stored format and the public
//! JSON have types of their own.

use crate::{Finding, SiteId, path};
use ptally_process::{Address, Census, Counter, How, Pid, Region, Term};
use std::collections::BTreeMap;
use std::fmt;

/// No address space is this large, and sums below it cannot overflow.
pub const MOST_BYTES: u64 = 1 << 60;

/// The name of the last row of a census that lists only its largest groups.
pub const OTHER_CENSUS_ROWS: &str = "(others)";

/// Where one process's resident bytes are. All sizes are bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Explanation {
    /// The process id; 0 if unknown.
    pub pid: Pid,
    /// The process's short name.
    pub name: String,
    /// The kernel's RSS in this snapshot, and the sum of the entries.
    pub rss: u64,
    /// RSS with each shared page divided among its mappings.
    pub pss: u64,
    /// The part of RSS that no other process maps (USS), if that is known; see [`Entry::private`].
    pub private: Option<u64>,
    /// PSS by the first component of the path, for totals over several processes.
    pub pss_by_kind: BTreeMap<String, u64>,
    /// Bytes in swap.
    pub swapped: u64,
    /// The part of RSS that belongs to no file.
    pub anonymous: u64,
    /// The part of RSS in transparent huge pages.
    pub huge: u64,
    /// The part of `huge` that is in allocators' spans.
    pub huge_in_heap: u64,
    /// Hugetlb pages, which are outside RSS.
    pub hugetlb: u64,
    /// The part of RSS that the kernel may take back at any time (`MADV_FREE`).
    pub lazy_free: u64,
    /// The highest RSS so far.
    pub peak_rss: Option<u64>,
    /// Set if no walk was made at this moment: the RSS of the walk that was carried forward to
    /// it by the recorded events, or 0 if there was none. Only the entries are carried.
    pub carried_from: Option<u64>,
    /// Page tables, which are outside RSS.
    pub page_tables: Option<u64>,
    /// What its file descriptors hold outside RSS.
    pub outside: Vec<OutsideRss>,
    /// The ledger's leaves, sorted by path.
    pub entries: Vec<Entry>,
    /// The kernel's rows with their owners.
    pub regions: Vec<MapRegion>,
    /// Set for a saved map that has sums by owner but no addresses. Those in `regions` mean nothing.
    pub is_totals_only: bool,
    /// Set for a saved map whose sizes do not cover the whole process.
    pub incomplete: Option<Incomplete>,
    /// One summary for each allocator found.
    pub heaps: Vec<HeapSummary>,
    /// The way from requested bytes to the allocator's counter and to RSS.
    pub reconciliation: Option<Reconciliation>,
    /// The way from RSS to what the process's cgroup is charged.
    pub cgroup: Option<crate::cgroup::Bridge>,
    /// The share of the heap on which the hooks and the allocators agree, from 0 to 1.
    pub hooks_saw: Option<f64>,
    /// The bytes behind that share.
    pub hooks: Option<HookCoverage>,
    /// Resident and pinned bytes by site, sorted by id.
    pub stacks: Vec<StackBytes>,
    /// The sites that lose the most to rounding, each with those bytes.
    pub most_rounded: Vec<(SiteId, u64)>,
    /// The bytes that each site had mapped, resident or not. Only a recording of the heap knows.
    pub mapped: Vec<(SiteId, u64)>,
    /// Where in the heap the live and the free bytes lie.
    pub picture: Option<crate::PagePicture>,
    /// Whose the allocated bytes are. Only a recording of the heap knows.
    pub owners: Option<crate::owners::OwnerTree>,
    /// What keeps the live blocks alive. Only `ptally holders` finds that out.
    pub holders: Option<crate::holders::Holders>,
    /// What the live bytes are.
    pub censuses: Vec<Census>,
    /// The largest ranges of the `unexplained` row.
    pub unexplained_ranges: Vec<UnexplainedRange>,
    /// Ranges that two sources both claimed, neither inside the other.
    pub overlaps: Vec<Overlap>,
    /// What could be done, the largest saving first. No byte is in two.
    pub findings: Vec<Finding>,
    /// What limits this ledger.
    pub notes: Vec<String>,
}

impl Explanation {
    /// Why a ledger that was read from a file cannot be shown, if it cannot.
    pub fn check(&self) -> Result<(), String> {
        Entry::check_all(&self.entries)?;
        let mut owners = self.owners.iter().flat_map(|tree| &tree.rows);
        owners.try_for_each(|row| path::check_depth(&row.path))
    }

    /// The resident bytes of `ancestor` and all below it.
    pub fn resident_under(&self, ancestor: &str) -> u64 {
        let below = |entry: &&Entry| path::is_under(&entry.path, ancestor);
        self.entries.iter().filter(below).map(|e| e.resident).sum()
    }

    /// The bytes without evidence: the `unexplained` row and every guess.
    pub fn unexplained(&self) -> u64 {
        let unproven = |e: &&Entry| e.how == How::Guessed || e.path == path::UNEXPLAINED;
        self.entries
            .iter()
            .filter(unproven)
            .map(|e| e.resident)
            .sum()
    }
}

/// Why the sizes of a saved map are less than the process's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Incomplete {
    /// It lists only address space. Every resident size is unknown, not zero.
    NoResidentSizes,
    /// It is cut short, or rows are damaged or left out. Sizes are lower bounds.
    MissingRows,
    /// It has PSS in place of RSS. Sizes are lower bounds.
    ProportionalSizes,
}

impl fmt::Display for Incomplete {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoResidentSizes => "the map has no resident sizes",
            Self::MissingRows => "a part of the map is missing",
            Self::ProportionalSizes => "the map has PSS, not RSS",
        })
    }
}

/// A leaf of the ledger.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// Its place in the tree, such as `heap/free/cached`.
    pub path: String,
    /// Its part of RSS.
    pub resident: u64,
    /// The part of `resident` that no other process maps. The rest is shared: since a fork, or as
    /// a file or shared memory. Older recordings and most saved maps do not tell.
    pub private: Option<u64>,
    /// Its bytes in swap.
    pub swapped: u64,
    /// How the number is known.
    pub how: How,
}

impl Entry {
    /// The private bytes of `entries`, if there are any entries and each knows its own.
    pub fn private_of(entries: &[Self]) -> Option<u64> {
        let mut known = entries.iter().map(|entry| entry.private);
        let first = known.next()??;
        known.try_fold(first, |sum, more| Some(sum.saturating_add(more?)))
    }

    /// Why entries that were read from a file cannot be shown, if they cannot.
    pub fn check_all(entries: &[Self]) -> Result<(), String> {
        let sizes = entries
            .iter()
            .flat_map(|entry| [entry.resident, entry.swapped]);
        if sizes.fold(0, u64::saturating_add) > MOST_BYTES {
            return Err("its sizes are larger than any address space".to_owned());
        }
        if (entries.iter()).any(|entry| entry.private > Some(entry.resident)) {
            return Err("a row has more private than resident bytes".to_owned());
        }
        entries
            .iter()
            .try_for_each(|entry| path::check_depth(&entry.path))
    }
}

/// Memory of one sort that a process holds, and that RSS does not count.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutsideRss {
    /// The kind of finding that it can lead to.
    pub kind: crate::FindingKind,
    /// What holds it, such as `200 memfds "frame"`.
    pub name: String,
    /// How many files or sockets that is.
    pub count: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// A kernel row and who owns it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MapRegion {
    /// The row as the kernel gave it.
    pub region: Region,
    /// Its owner; of several, the one with the most addresses.
    pub label: String,
    /// If it has several owners, their pieces, which cover it in order.
    pub parts: Vec<MapPart>,
}

/// One owner's piece of a mapping that the kernel merged.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MapPart {
    /// The first address.
    pub start: Address,
    /// The address after the last.
    pub end: Address,
    /// Its owner.
    pub label: String,
    /// Its part of RSS.
    pub resident: u64,
    /// Its bytes in swap.
    pub swapped: u64,
}

/// One allocator's totals.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HeapSummary {
    /// The allocator's name and, if known, version.
    pub allocator: String,
    /// The resident bytes of its rows under `heap`.
    pub resident: u64,
    /// How many blocks are in use.
    pub live_blocks: u64,
    /// Their usable bytes, resident or not.
    pub live: u64,
    /// The part of `live` that is allocated but not resident.
    pub not_resident: u64,
    /// The resident part of `live` that is shown under another owner, such as a runtime.
    pub moved: u64,
    /// Bytes in caches, resident or not.
    pub cached: u64,
    /// Free bytes, resident or not.
    pub free: u64,
    /// Resident pages that are wholly free.
    pub releasable: u64,
    /// What a purge would take off RSS.
    pub predicted_release: u64,
    /// The allocator's own counter.
    pub counter: Option<Counter>,
    /// Its part of [`HookCoverage::unseen`].
    pub unseen: u64,
    /// Whether a recording's hooks never see its blocks. Known only of a running process or a core.
    pub eludes_hooks: bool,
}

/// How a recording's live blocks compare with the allocators' own books, in bytes. A difference
/// within the sampling error counts as seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HookCoverage {
    /// Live blocks that the recording accounts for, or that a parent allocated.
    pub seen: u64,
    /// Live blocks that did not come through the hooks, and the unsplit pages of heaps that the
    /// hooks do not cover.
    pub unseen: u64,
    /// Requested bytes that are recorded as live, but that no allocator has: missed frees.
    pub stale: u64,
    /// What a hooked heap differs by if the process ran during its ledger. It proves nothing.
    pub unsettled: u64,
}

impl HookCoverage {
    /// `seen` as a share of all four, unless there is no heap.
    pub fn share(&self) -> Option<f64> {
        let parts = [self.seen, self.unseen, self.stale, self.unsettled];
        let all: f64 = parts.into_iter().map(|bytes| bytes as f64).sum();
        (all > 0.0).then(|| self.seen as f64 / all)
    }
}

/// Why a profiler, the allocator and the kernel give three numbers. Each list sums exactly.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reconciliation {
    /// The live bytes that the program asked for. Only a recording knows them.
    pub requested: Option<u64>,
    /// The standard error of `requested`, if it is estimated from samples.
    pub standard_error: Option<u64>,
    /// From `requested` to `live`.
    pub to_live: Vec<Term>,
    /// The usable bytes of all live blocks.
    pub live: u64,
    /// From `live` to the counter of the allocator that holds the most.
    pub counter: Option<Counter>,
    /// From `live` to RSS.
    pub to_rss: Vec<Term>,
}

/// What one allocating stack keeps resident.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StackBytes {
    /// Where they were allocated.
    pub stack: SiteId,
    /// The resident part of its live blocks' requested bytes.
    pub resident: u64,
    /// Its share of the free bytes on the pages that its blocks lie on.
    pub pinned: u64,
    /// The requested bytes of its blocks that no scope or reporter owns.
    pub unclassified: u64,
    /// The bytes of its blocks that reporters claimed once more.
    pub claimed_twice: u64,
}

/// Addresses that no source claimed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnexplainedRange {
    /// The first address.
    pub start: Address,
    /// The address after the last.
    pub end: Address,
    /// Its part of RSS.
    pub resident: u64,
}

/// A disagreement between sources. The bytes are counted once, for the smaller claim.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overlap {
    /// The first address.
    pub start: Address,
    /// The address after the last.
    pub end: Address,
    /// The two claims' labels.
    pub labels: [String; 2],
}
