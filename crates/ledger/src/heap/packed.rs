//! Reports a page's small blocks together, which is several times faster than one by one.

use super::Heap;
use super::tally::Column;

/// What a block is for.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    Live,
    Cached,
    Free,
}

/// One of a row of small blocks.
pub(crate) struct PackedBlock {
    pub size: u32,
    pub usage: Use,
    /// What it begins with, which for a C++ object tells its class.
    pub first_word: u64,
}

impl Heap<'_> {
    /// Reports blocks that follow one another from `start` on, each behind `header` bytes of
    /// metadata, and that all end by `end`.
    pub(crate) fn packed(&mut self, start: u64, end: u64, header: u64, blocks: &[PackedBlock]) {
        if self.matcher.is_some() || !self.tally.is_plain(start..end) {
            return self.one_by_one(start, header, blocks);
        }
        let totals = &mut self.current.totals;
        let (mut live, mut live_blocks, mut cached, mut free) = (0, 0, 0, 0);
        for block in blocks {
            let size = u64::from(block.size);
            match block.usage {
                Use::Cached => cached += size,
                Use::Free => free += size,
                Use::Live => {
                    live += size;
                    live_blocks += 1;
                    totals.counts.add_size(size);
                    if self
                        .vtables
                        .as_ref()
                        .is_some_and(|vtables| vtables.may_hold(block.first_word))
                    {
                        totals.counts.add_object(block.first_word, size);
                    }
                }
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

    fn one_by_one(&mut self, mut at: u64, header: u64, blocks: &[PackedBlock]) {
        for block in blocks {
            let range = at + header..at + header + u64::from(block.size);
            self.metadata(at..range.start);
            at = range.end;
            match block.usage {
                Use::Live => self.live(range),
                Use::Cached => self.cached(range),
                Use::Free => self.free(range),
            }
        }
    }
}
