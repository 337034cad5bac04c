//! The page tally: a sink for the allocators' blocks, and what the engine derives from it.

mod advice;
mod by_stack;
mod census;
mod coverage;
mod live_set;

mod picture;
mod rows;
mod sink;
mod tally;

pub use census::{Vtables, class_name};
pub use picture::PagePicture;

use crate::claims::Rank;
use crate::{Claims, LiveSet, SampledBlock};
use census::Counts;
use live_set::{Amount, Matcher};
use ptally_allocators::Report;
use ptally_process::{Address, Process};
use std::ops::Range;
use tally::Tally;

/// Counts the allocators' bytes on each resident page, which tells what is releasable and what is
/// fragmented. Bytes of a span that are not given become `heap/unsplit`.
pub(crate) struct PageTally<'a> {
    process: &'a Process<'a>,
    claims: Claims,
    tally: Tally<'a>,
    live_set: LiveSet<'a>,
    interval: u64,
    /// The row of the blocks that were there before the hooks, if any were.
    older: Option<&'static str>,
    most_inherited: u64,
    is_waiting: bool,
    /// The recorded blocks that no allocator has.
    gone: Amount,
    /// The samples on pages that no walk described.
    unread: Amount,
    /// What the program mapped itself, as far as a recording tells.
    mapped_directly: ptally_process::Runs,
    /// The samples with their true sizes, where the allocator did not tell the recorder those.
    resized_samples: Option<Vec<SampledBlock>>,
    matcher: Option<Matcher<'a>>,
    vtables: Option<Vtables>,
    current: Allocator,
    finished: Vec<Allocator>,
}

/// What is known of one allocator.
#[derive(Default)]
struct Allocator {
    report: Report,
    has_spans: bool,
    /// Its addresses, if there are recorded blocks to look for in them.
    spans: Vec<Range<Address>>,
    /// Whether `malloc` leads elsewhere, and no recorded block was found on its unsplit pages.
    is_bypassed: bool,
    /// Whether its `malloc_usable_size` leaves out its rounding.
    hides_rounding: bool,

    /// Its resident bytes if no blocks are wanted, which spares the counting by page.
    unwalked: u64,
    /// The part of those that other processes map too.
    unwalked_shared: u64,
    totals: Totals,
}

impl Allocator {
    fn is_hooked(&self) -> bool {
        !self.is_bypassed || self.totals.recorded.usable > 0.0
    }

    fn was_read_whole(&self) -> bool {
        !self.report.has_gaps && self.totals.live_blocks + self.totals.free > 0
    }
}

/// Sums over the reported blocks, resident or not unless named so.
#[derive(Default)]
struct Totals {
    live_blocks: u64,
    live: u64,
    live_resident: u64,
    moved: u64,
    /// The recorded blocks among the live ones.
    recorded: Amount,
    cached: u64,
    free: u64,
    free_resident: u64,
    counts: Counts,
}

impl<'a> PageTally<'a> {
    /// Takes over `claims`, which hold what the earlier sources found.
    pub(crate) fn new(
        process: &'a Process<'a>,
        claims: Claims,
        recorded: &crate::Recorded<'a>,
    ) -> Self {
        let live_set = recorded.live;
        let mut earlier = claims.settle();
        earlier.retain(|segment| claims.info(segment.owner).rank == Rank::Proven);
        // A recording has stacks, which say more than classes do.
        let wants_classes = process.wants_blocks() && matches!(live_set, LiveSet::Unknown);
        Self {
            process,
            claims,
            tally: Tally::new(process.resident(), earlier),
            live_set,
            interval: recorded.interval,
            older: recorded.row_of_older_blocks(),
            most_inherited: recorded.most_inherited.unwrap_or(u64::MAX),
            is_waiting: recorded.is_waiting,
            gone: Amount::default(),
            unread: Amount::default(),
            mapped_directly: recorded
                .mappings
                .iter()
                .map(|mapping| mapping.range.clone())
                .collect(),
            resized_samples: None,
            matcher: match live_set {
                LiveSet::Exact(blocks) => Some(Matcher::new(blocks)),
                _ => None,
            },
            vtables: wants_classes.then(|| Vtables::locate(process)).flatten(),
            current: Allocator::default(),
            finished: Vec::new(),
        }
    }

    /// Whether any source has found its allocator.
    pub(crate) fn has_allocator(&self) -> bool {
        !self.finished.is_empty()
    }

    /// For findings, notes, and claims outside `heap`.
    pub(crate) fn claims(&mut self) -> &mut Claims {
        &mut self.claims
    }

    /// Records that a span of allocator `heap` won `range`.
    pub(crate) fn own(&mut self, range: Range<Address>, heap: u8) {
        match self.finished.get_mut(usize::from(heap)) {
            Some(allocator) if !self.process.wants_blocks() => {
                allocator.unwalked_shared += self.process.shared().bytes_in(range.clone());
                allocator.unwalked += self.process.resident_bytes(range);
            }
            _ => self.tally.own(range, heap),
        }
    }
}
