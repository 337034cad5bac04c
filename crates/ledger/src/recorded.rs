//! What a recorder knows that cannot be seen from outside.

use crate::BlockList;
use ptally_process::Address;
use std::ops::Range;

ptally_base::ids! {
    /// What a recording keys its figures by: a stack, with its thread, heap and owner.
    SiteId;
}

/// The recorder's knowledge of one process. The default is none: a look from outside.
#[derive(Clone, Debug, Default)]
pub struct Recorded<'a> {
    /// The blocks that the hooks know to be live.
    pub live: LiveSet<'a>,
    /// Samples of the objects in a runtime's arenas, in any order.
    pub small_objects: &'a [SampledBlock],
    /// Or else all of those objects.
    pub all_small_objects: Option<&'a BlockList>,
    /// Whether the process is a forked child. Live blocks that its hooks did not see are then
    /// its parent's.
    pub forked: bool,
    /// Whether the hooks came when it, or its parent, ran already. Blocks that they did not see are
    /// then from before.
    pub attached: bool,
    /// The most usable bytes that it can have inherited, where samples could suggest more.
    pub most_inherited: Option<u64>,
    /// The mean number of bytes between samples, if `live` is a sample.
    pub interval: u64,
    /// Whether a thread of the process waits for this ledger, so that `live` has all its events.
    pub is_waiting: bool,
    /// Our own memory in the target.
    pub profiler_ranges: Vec<Range<Address>>,
    /// The agent's library, as the target's map names it (` (deleted)` may be left off).
    pub profiler_library: Option<String>,
    /// Mappings that the program made directly.
    pub mappings: Vec<OwnedMapping>,
    /// Its page faults, if they are sampled.
    pub touches: Option<&'a crate::touched::Touches>,
    /// What the program has said about its own memory.
    pub declared: Option<&'a crate::owners::Declared>,
}

impl Recorded<'_> {
    /// The known objects in a runtime's arenas.
    pub(crate) fn each_small_object(&self) -> impl Iterator<Item = SampledBlock> {
        let all = self.all_small_objects.into_iter().flat_map(BlockList::iter);
        let all = all.map(|block| SampledBlock { block, weight: 1.0 });
        self.small_objects.iter().copied().chain(all)
    }

    pub(crate) fn row_of_older_blocks(&self) -> Option<&'static str> {
        match self.attached {
            true => Some(crate::path::EARLIER),
            false => self.forked.then_some(crate::path::INHERITED),
        }
    }
}

/// The live blocks that the hooks saw.
#[derive(Clone, Copy, Debug, Default)]
pub enum LiveSet<'a> {
    /// The heap was not recorded.
    #[default]
    Unknown,
    /// Every live block.
    Exact(&'a BlockList),
    /// A sample of them. Samples never claim ranges.
    Sampled {
        /// The sampled blocks, sorted by address.
        blocks: &'a [SampledBlock],
        /// The estimate of live requested bytes, inherited blocks left out.
        requested: u64,
        /// That estimate's standard error.
        standard_error: u64,
    },
}

/// A block that was allocated and not yet freed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LiveBlock {
    /// What the allocator returned.
    pub address: Address,
    /// The size asked for.
    pub requested: u64,
    /// The size given; 0 if unknown.
    pub usable: u64,
    /// Where it was allocated.
    pub stack: SiteId,
}

impl LiveBlock {
    pub(crate) fn requested_range(&self) -> Range<Address> {
        self.address..self.address.saturating_add(self.requested)
    }

    pub(crate) fn usable_range(&self) -> Range<Address> {
        self.address..self.address.saturating_add(self.usable.max(self.requested))
    }
}

/// A live block that stands for others like it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SampledBlock {
    /// The block itself.
    pub block: LiveBlock,
    /// How many blocks it stands for: one over its chance of being sampled.
    pub weight: f64,
}

/// A direct `mmap` that is still mapped.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnedMapping {
    /// Its addresses.
    pub range: Range<Address>,
    /// Who made it, such as the calling function. Its row is `mmap/OWNER`.
    pub owner: String,
}
