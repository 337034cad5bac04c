//! How the page tally takes what the walkers give.

use super::tally::Column;
use super::{PageTally, live_set};
use crate::claims::{OwnerInfo, Rank};
use crate::{LiveSet, SampledBlock, path};
use ptally_allocators::{BlockState, EntryPoint, PackedBlock, Report, Sink, Totals};
use ptally_process::{Address, AddressRange, How};
use std::hint::select_unpredictable;
use std::ops::Range;

impl Sink for PageTally<'_> {
    fn span(&mut self, range: Range<Address>, label: &str) {
        let owner = self.claims.intern(OwnerInfo {
            path: path::UNSPLIT.to_owned(),
            label: label.to_owned(),
            how: How::Counted,
            rank: Rank::Proven,
            heap: Some(self.finished.len() as u8),
        });
        self.current.has_spans = true;
        if !matches!(self.live_set, LiveSet::Unknown) {
            self.current.spans.push(range.clone());
        }
        self.tally.open_span(&range);
        self.claims.claim(range, owner);
    }

    #[inline]
    fn live(&mut self, block: Range<Address>) {
        let first_word = (self.vtables.as_ref()).and_then(|_| self.process.u64(block.start));
        self.live_beginning(block, first_word.unwrap_or(0));
    }

    #[inline]
    fn live_beginning(&mut self, block: Range<Address>, first_word: u64) {
        let size = block.size();
        let totals = &mut self.current.totals;
        totals.live_blocks += 1;
        totals.live = totals.live.saturating_add(size);
        totals.counts.add_size(size);
        let first_word = Address(first_word);
        if (self.vtables.as_ref()).is_some_and(|vtables| vtables.may_hold(first_word)) {
            totals.counts.add_object(first_word, size);
        }
        let resident = match &mut self.matcher {
            Some(matcher) => matcher.split(block, &mut self.tally, &mut self.current),
            None => self.tally.add(block, Column::Live),
        };
        let totals = &mut self.current.totals;
        totals.live_resident += resident;
        totals.moved += std::mem::take(&mut self.tally.moved);
    }

    #[inline]
    fn cached(&mut self, range: Range<Address>) {
        let total = &mut self.current.totals.cached;
        *total = total.saturating_add(range.size());
        self.tally.add(range, Column::Cached);
    }

    #[inline]
    fn free(&mut self, range: Range<Address>) {
        let total = &mut self.current.totals.free;
        *total = total.saturating_add(range.size());
        self.current.totals.free_resident += self.tally.add(range, Column::Free);
    }

    #[inline]
    fn metadata(&mut self, range: Range<Address>) {
        self.tally.add(range, Column::Metadata);
    }

    fn packed(&mut self, range: Range<Address>, header: u64, blocks: &[PackedBlock]) {
        let start = range.start;
        if !self.needs_only_sums(range) {
            return PackedBlock::give_each(blocks, start, header, self);
        }
        let totals = &mut self.current.totals;
        let (mut live, mut live_blocks, mut cached, mut free) = (0, 0, 0, 0);
        // States may follow one another at random, so nothing here branches on them.
        for block in blocks {
            let size = u64::from(block.size);
            let is_live = matches!(block.state, BlockState::Live);
            let bytes_if = |is_so| select_unpredictable(is_so, size, 0);
            live += bytes_if(is_live);
            cached += bytes_if(matches!(block.state, BlockState::Cached));
            free += bytes_if(matches!(block.state, BlockState::Free));
            live_blocks += u64::from(is_live);
            totals.counts.add_size_if(size, is_live);
            let first_word = Address(select_unpredictable(is_live, block.first_word, 0));
            if (self.vtables.as_ref()).is_some_and(|vtables| vtables.may_hold(first_word)) {
                totals.counts.add_object(first_word, size);
            }
        }
        totals.live_blocks += live_blocks;
        totals.live = totals.live.saturating_add(live);
        // On a plain page only the amounts matter, not where they lie.
        totals.live_resident += self.tally.add(start..start + live, Column::Live);
        self.metadata(start..start + header * blocks.len() as u64);
        self.cached(start..start + cached);
        self.free(start..start + free);
    }

    #[inline]
    fn needs_only_sums(&self, range: Range<Address>) -> bool {
        self.matcher.is_none() && self.tally.is_plain(range)
    }

    fn totals(&self) -> Totals {
        let totals = &self.current.totals;
        Totals {
            live: totals.live,
            cached: totals.cached,
            resident_free: totals.free_resident,
        }
    }

    fn least_finding(&self) -> u64 {
        crate::findings::least(self.process.resident().bytes())
    }

    fn finish(&mut self, mut report: Report) {
        let claims = &mut self.claims;
        report.notes.drain(..).for_each(|note| claims.note(note));
        (claims.notes_if_unexplained).append(&mut report.notes_if_unexplained);
        let mut allocator = std::mem::take(&mut self.current);
        if allocator.has_spans {
            allocator.is_bypassed = match report.entry_point {
                EntryPoint::Malloc => false,
                // Only a recording has hooks that could be passed by.
                EntryPoint::Beside(_) if matches!(self.live_set, LiveSet::Unknown) => false,
                EntryPoint::Beside(name) => !self.process.exports_beside_malloc(name),
                EntryPoint::Own => true,
            };
            allocator.report = report;
            self.finished.push(allocator);
        }
    }

    fn foreign(&mut self, range: Range<Address>, label: &str) {
        self.claims.counted(range, path::UNEXPLAINED, label);
    }

    fn guessed(&mut self, range: Range<Address>, label: &str) {
        let owner = (self.claims).owner("heap/unsplit/large-blocks", label, How::Guessed);
        self.claims.claim(range, owner);
    }

    fn hides_rounding(&mut self) {
        self.current.hides_rounding = true;
    }

    /// Corrects the usable sizes of the sampled blocks.
    fn block_ends(&mut self, end_of: impl Fn(Address) -> Option<Address>) {
        if let LiveSet::Sampled { blocks, .. } = self.live_set {
            let samples = self.resized_samples.get_or_insert_with(|| blocks.to_vec());
            for SampledBlock { block, .. } in samples {
                if let Some(end) = end_of(block.address)
                    && live_set::is_same_block(block, &(block.address..end), false)
                {
                    block.usable = end - block.address;
                }
            }
        }
    }

    /// A runtime, a stack or the profiler has a proven claim on it, or the program mapped it
    /// itself: no hook sees libc's mappings.
    fn taken_until(&self, address: Address) -> Option<Address> {
        (self.tally.claimed_until(address))
            .or_else(|| Some(self.mapped_directly.run_at(address)?.end))
    }
}
