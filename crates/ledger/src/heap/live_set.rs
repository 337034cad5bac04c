//! Joins the recorder's live set with the allocators' walks.
//!
//! A walked block that is a recorded one splits into requested bytes and rounding. Recorded blocks
//! that lie where no walk reached are counted on their own evidence, so an unknown allocator still
//! gets `heap/live`. Those that a walk calls free, or that are not mapped, are gone.

use super::tally::{CELL, Column, Tally, reported};
use super::{Allocator, PageTally};
use crate::{BlockList, Blocks, LiveBlock, LiveSet};
use ptally_allocators::{Report, Sink};
use ptally_process::{Address, AddressRange, Runs};
use std::ops::Range;

/// The bytes that some recorded blocks stand for.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub requested: f64,
    pub usable: f64,
    /// The variance of `usable`, if the blocks are samples.
    pub variance: f64,
}

impl Amount {
    fn add(&mut self, block: &LiveBlock, weight: f64) {
        let usable = block.usable.max(block.requested) as f64;
        self.requested += weight * block.requested as f64;
        self.usable += weight * usable;
        self.variance += weight * (weight - 1.0) * usable * usable;
    }

    pub fn rounding(&self) -> f64 {
        self.usable - self.requested
    }

    pub fn share_of_rounding(&self) -> f64 {
        self.rounding() / self.usable.max(1.0)
    }
}

/// Whether `walked` has the size of `block`, and so is not a later block in the same place.
/// If the allocator does not tell usable sizes, it need only be a size that rounding could give.
pub(super) fn is_same_block(block: &LiveBlock, walked: &Range<Address>, tells_size: bool) -> bool {
    /// What `malloc_usable_size` and a walk may differ by: a header's worth.
    const SLACK: u64 = 15;
    /// No allocator wastes more than its largest page on a small block.
    const MOST_PADDING: u64 = 64 << 10;
    let alignment = block.address.0 & block.address.0.wrapping_neg();
    let size = walked.size();
    block.requested_range().end <= walked.end
        && match tells_size && block.usable > 0 {
            true => {
                walked.end.abs_diff(block.usable_range().end) <= SLACK
                    && block.address - walked.start < alignment
            }
            false => size.saturating_sub(block.requested) <= block.requested.max(MOST_PADDING),
        }
}

pub(super) struct Matcher<'a> {
    blocks: &'a BlockList,
    /// A bit for each.
    matched: Vec<u64>,
    /// The blocks from `floor` on. That is where the last match ended, since walks mostly ascend.
    rest: Blocks<'a>,
    floor: Address,
}

impl<'a> Matcher<'a> {
    pub fn new(blocks: &'a BlockList) -> Self {
        Self {
            blocks,
            matched: vec![0; blocks.len().div_ceil(64)],
            rest: blocks.iter(),
            floor: Address::NULL,
        }
    }

    /// The recorded block that `walked` is.
    #[inline(always)]
    fn find(&mut self, walked: &Range<Address>, tells_size: bool) -> Option<LiveBlock> {
        let is_passed = |block: LiveBlock| block.address < walked.start;
        if self.floor > walked.start || self.rest.upcoming.is_some_and(is_passed) {
            (self.rest, self.floor) = (self.blocks.starting_at(walked.start), walked.start);
        }
        let end = walked.end.max(walked.start.saturating_add(1));
        loop {
            let (index, block) = (self.rest.index, self.rest.upcoming?);
            if block.address >= end {
                return None;
            }
            self.rest.next();
            self.floor = block.address.saturating_add(1);
            if is_same_block(&block, walked, tells_size) {
                self.matched[index / 64] |= 1 << (index % 64);
                return Some(block);
            }
        }
    }

    /// Counts the live block `walked`, and returns its resident bytes.
    pub fn split(
        &mut self,
        walked: Range<Address>,
        tally: &mut Tally,
        owner: &mut Allocator,
    ) -> u64 {
        let Some(block) = self.find(&walked, !owner.hides_rounding) else {
            return tally.add(walked, Column::Live);
        };
        owner.totals.recorded.requested += block.requested as f64;
        owner.totals.recorded.usable += walked.size() as f64;
        let requested = block.requested_range();
        tally.add(walked.start..requested.start, Column::Rounding)
            + tally.add(requested.end..walked.end, Column::Rounding)
            + tally.add(requested, Column::Requested)
    }

    fn unmatched(&self) -> BlockList {
        let is_left = |index: usize| self.matched[index / 64] >> (index % 64) & 1 == 0;
        let blocks = self.blocks.iter().enumerate();
        (blocks.filter_map(|(index, block)| is_left(index).then_some(block))).collect()
    }
}

/// Where a recorded block was found that was not matched with a walked one.
enum Place {
    /// Among the live blocks of this allocator, as far as the counts of its pages tell.
    Live(usize),
    /// On pages that no walk described: this allocator's, or those of none.
    Unread(Option<usize>),
    Gone,
}

impl PageTally<'_> {
    /// Each allocator's addresses.
    fn territories(&self) -> Vec<Runs> {
        let spans = |allocator: &Allocator| allocator.spans.iter().cloned().collect();
        self.finished.iter().map(spans).collect()
    }

    fn place_of(&self, block: &LiveBlock, territories: &[Runs]) -> Place {
        let range = block.usable_range();
        if !(self.process).is_mapped(range.start..range.end.max(range.start.saturating_add(1))) {
            return Place::Gone;
        }
        let holds = |spans: &Runs| spans.run_at(block.address).is_some();
        let Some(owner) = territories.iter().position(holds) else {
            return Place::Unread(None);
        };
        let (mut is_resident, mut has_room, mut is_live) = (false, true, true);
        // The first pages tell, and a large block has many.
        for (index, piece) in self.tally.pieces(range).take(2) {
            let cell = &self.tally.cells[index];
            let bytes = piece.end - piece.start - self.tally.taken_from(index, &piece);
            is_resident |= bytes > 0;
            has_room &= reported(cell) + bytes <= CELL;
            is_live &= bytes <= u64::from(cell[Column::Live as usize]);
        }
        let allocator = &self.finished[owner];
        match is_resident {
            true if has_room => Place::Unread(Some(owner)),
            true if is_live => Place::Live(owner),
            true => Place::Gone,
            false if allocator.was_read_whole() => Place::Live(owner),
            false => Place::Unread(Some(owner)),
        }
    }

    /// Sorts the samples by where they lie.
    pub(super) fn place_samples(&mut self) {
        let LiveSet::Sampled { blocks, .. } = self.live_set else {
            return;
        };
        let territories = self.territories();
        for sample in blocks {
            let amount = match self.place_of(&sample.block, &territories) {
                Place::Live(owner) => &mut self.finished[owner].totals.recorded,
                Place::Unread(owner) => {
                    self.saw_block_in(owner);
                    &mut self.unread
                }
                Place::Gone => &mut self.gone,
            };
            amount.add(&sample.block, sample.weight);
        }
    }

    fn saw_block_in(&mut self, owner: Option<usize>) {
        if let Some(owner) = owner {
            self.finished[owner].is_bypassed = false;
        }
    }

    /// The samples that stand for themselves alone and lie in no allocator's addresses, if the
    /// process ran on: `realloc` may have moved such a block between the map and the walk.
    fn samples_moved_under_walk(&self) -> BlockList {
        const SURE: f64 = 1.001;
        let is_running = !self.is_waiting && self.finished.iter().any(|one| !one.is_bypassed);
        let (LiveSet::Sampled { blocks, .. }, true) = (self.live_set, is_running) else {
            return BlockList::default();
        };
        let territories = std::cell::LazyCell::new(|| self.territories());
        let sure = blocks.iter().filter(|sample| sample.weight < SURE);
        let mut moved: Vec<_> = (sure.map(|sample| sample.block))
            .filter(|block| self.mapped_directly.bytes_in(block.usable_range()) == 0)
            .filter(|block| matches!(self.place_of(block, &territories), Place::Unread(None)))
            .collect();
        moved.sort_unstable_by_key(|block| block.address);
        moved.into_iter().collect()
    }

    /// Counts the recorded blocks that lie where no walk reached, as the blocks of one more
    /// allocator.
    pub(crate) fn add_unwalked_blocks(&mut self) {
        let unmatched = self.matcher.as_ref().map(Matcher::unmatched);
        let blocks = unmatched.unwrap_or_else(|| self.samples_moved_under_walk());
        if blocks.is_empty() || self.process.snapshot().pages.is_none() {
            return;
        }
        let territories = self.territories();
        let page = self.process.page_size();
        let mut pages = Runs::default();
        let is_unread = |block: &LiveBlock| {
            let Place::Unread(owner) = self.place_of(block, &territories) else {
                self.gone.add(block, 1.0);
                return false;
            };
            self.saw_block_in(owner);
            if owner.is_none() {
                let Range { start, end } = block.usable_range();
                pages.push(start.align_down(page)..end.checked_align_up(page).unwrap_or(end));
            }
            true
        };
        let blocks: BlockList = blocks.iter().filter(is_unread).collect();
        self.current.has_spans = !blocks.is_empty();
        for range in pages.iter() {
            self.span(range, "heap (recorded blocks)");
        }
        for block in blocks.iter() {
            self.live(block.usable_range());
        }
        self.finish(Report {
            name: "blocks known from the recording alone".to_owned(),
            ..Report::default()
        });
    }
}
