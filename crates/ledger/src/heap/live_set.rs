//! Joins the recorder's exact live set with the allocators' walks.
//!
//! A walked block that holds a recorded one splits into requested bytes and rounding. Recorded
//! blocks that no walk found are counted on their own evidence, so an unknown allocator still gets
//! `heap/live`, and a walk that calls them free is caught.

use super::tally::{CELL, Column, Tally, reported};
use super::{Heap, Totals};
use crate::{LiveBlock, Runs};
use std::ops::Range;

pub(super) struct Matcher<'a> {
    blocks: &'a [LiveBlock],
    matched: Vec<bool>,
    /// The index after the last match, since walks mostly ascend.
    next: usize,
}

impl<'a> Matcher<'a> {
    pub fn new(blocks: &'a [LiveBlock]) -> Self {
        Self {
            blocks,
            matched: vec![false; blocks.len()],
            next: 0,
        }
    }

    fn first_from(&self, address: u64) -> usize {
        let (before, after) = self.blocks.split_at(self.next);
        let is_next = before.last().is_none_or(|block| block.address < address)
            && after.first().is_none_or(|block| block.address >= address);
        match is_next {
            true => self.next,
            false => self.blocks.partition_point(|block| block.address < address),
        }
    }

    /// Counts the live block `walked`, and returns its resident bytes.
    pub fn split(&mut self, walked: Range<u64>, tally: &mut Tally, totals: &mut Totals) -> u64 {
        self.next = self.first_from(walked.start);
        let inside =
            |block: &&LiveBlock| block.address < walked.end.max(walked.start.saturating_add(1));
        let Some(block) = self.blocks.get(self.next).filter(inside) else {
            return tally.add(walked, Column::Live);
        };
        self.matched[self.next] = true;
        self.next += 1;
        let size = walked.end.saturating_sub(walked.start);
        totals.recorded += size;
        let requested_end = block.requested_range().end.min(walked.end);
        tally.add(walked.start..block.address, Column::Rounding)
            + tally.add(block.address..requested_end, Column::Requested)
            + tally.add(requested_end..walked.end, Column::Rounding)
    }

    fn unmatched(&self) -> Vec<&'a LiveBlock> {
        let pairs = self.blocks.iter().zip(&self.matched);
        pairs
            .filter(|(_, matched)| !**matched)
            .map(|(block, _)| block)
            .collect()
    }
}

impl Heap<'_> {
    /// Counts the recorded blocks that no walk found, as the blocks of one more allocator.
    pub(crate) fn add_unwalked_blocks(&mut self) {
        let mut blocks = self
            .matcher
            .as_ref()
            .map(Matcher::unmatched)
            .unwrap_or_default();
        if blocks.is_empty() || self.process.snapshot().pages.is_none() {
            return;
        }
        let has_room = |block: &LiveBlock| {
            let fits = |(cell, piece): (usize, Range<u64>)| {
                reported(&self.tally.cells[cell]) + (piece.end - piece.start) <= CELL
            };
            self.tally.pieces(block.usable_range()).all(fits)
        };
        let disputed: Vec<_> = blocks.extract_if(.., |block| !has_room(block)).collect();
        if !disputed.is_empty() {
            let bytes: u64 = disputed.iter().map(|block| block.requested).sum();
            self.claims.note(format!(
                "{} recorded blocks ({bytes} bytes) were not live in the allocator's own \
                 structures, as happens when threads run during the walk",
                disputed.len()
            ));
        }

        let settled = self.claims.settle();
        let spans = settled
            .into_iter()
            .filter(|s| self.claims.info(s.owner).heap.is_some());
        let spans: Runs = spans.map(|segment| segment.range).collect();
        let page = self.process.page_size();
        let mut pages = Runs::default();
        for block in blocks
            .iter()
            .filter(|block| spans.run_at(block.address).is_none())
        {
            let Range { start, end } = block.usable_range();
            pages.push(start - start % page..end.checked_next_multiple_of(page).unwrap_or(end));
        }
        self.run(|_, heap| {
            heap.identify("blocks known from the recording alone");
            heap.current.has_spans = !blocks.is_empty();
            for range in pages.within(0..u64::MAX) {
                heap.span(range, "heap (recorded blocks)");
            }
            blocks
                .iter()
                .for_each(|block| heap.live(block.usable_range()));
        });
    }
}
