//! Takes the chunks that a survey has seen from its notes, without reading them again.

use super::Walk;
use crate::glibc::chunks::{ALIGNMENT, SIZE_FIELD};
use crate::{BlockState, PackedBlock, Sink};
use ptally_process::Address;
use std::hint::select_unpredictable;

const PAGE: u64 = 4096;
/// What one word of a set of chunks covers.
const WORD_SPAN: u64 = 64 * ALIGNMENT;

impl<S: Sink> Walk<'_, '_, S> {
    /// Takes the rest of the row that `start` is in, if any, and returns the next chunk.
    #[inline]
    pub(super) fn replay(
        &mut self,
        start: Address,
        merged: &mut Address,
        blocks: &mut Vec<PackedBlock>,
    ) -> Address {
        let (mut at, end) = (start, self.caches.rows.end_of(start).unwrap_or(start));
        while at < end {
            at = self.sum_page(at, end, merged, blocks).unwrap_or(at);
            at = self.replay_page(at, end, merged, blocks);
        }
        at
    }

    /// Takes the chunks from `start` on that end on its page, if all are ordinary and the sink
    /// needs only sums. Those in fastbins are then what the others leave, and cost nothing.
    fn sum_page(
        &mut self,
        start: Address,
        end: Address,
        merged: &mut Address,
        blocks: &mut Vec<PackedBlock>,
    ) -> Option<Address> {
        let (base, page) = (start.align_down(PAGE), self.caches.on_page(start));
        let (starts, fast) = (self.caches.rows.starts.page(start).0, page.only_fast()?.0);
        let place = |at: Address| ((at - base) / ALIGNMENT) as usize;
        let below = |at: Address, word: usize| match place(at).saturating_sub(64 * word) {
            count @ ..64 => (1 << count) - 1,
            _ => u64::MAX,
        };
        let between = |from, to| -> [u64; 4] {
            std::array::from_fn(|word| starts[word] & below(to, word) & !below(from, word))
        };
        let near = between(start, end.min(base + PAGE - ALIGNMENT));
        let word = near.iter().rposition(|&bits| bits != 0)?;
        let next = base + (64 * word as u64 + u64::from(near[word].ilog2())) * ALIGNMENT;
        if !self
            .heap
            .needs_only_sums(start + SIZE_FIELD..next + SIZE_FIELD)
        {
            return None;
        }
        let (mut since, mut live_bytes, mut fast_count) = (*merged, 0, 0);
        let page_size = self.process.page_size();
        blocks.clear();
        for (word, all) in between(start, next).into_iter().enumerate() {
            let ahead = starts.get(word + 1).copied().unwrap_or(0);
            let mut live = all & !fast[word];
            fast_count += u64::from((all & fast[word]).count_ones());
            while live != 0 {
                let bit = live.trailing_zeros();
                let at = base + (64 * word as u64 + u64::from(bit)) * ALIGNMENT;
                let after = (starts[word] >> 1 >> bit) | (ahead << (63 - bit));
                let size = u64::from(after.trailing_zeros() + 1) * ALIGNMENT;
                if after == 0 || page.is_special(at, size) || at - since > page_size {
                    return None;
                }
                blocks.push(block(size, false));
                (since, live_bytes, live) = (at + size, live_bytes + size, live & (live - 1));
            }
        }
        let live_end = start + SIZE_FIELD + live_bytes;
        let headers_end = live_end + fast_count * SIZE_FIELD;
        (self.heap).packed(start + SIZE_FIELD..live_end, SIZE_FIELD, blocks);
        self.heap.metadata(live_end..headers_end);
        self.heap.cached(headers_end..next + SIZE_FIELD);
        self.sums.live_headers += blocks.len() as u64 * SIZE_FIELD;
        self.sums.fast += next - start - live_bytes;
        *merged = since;
        Some(next)
    }

    /// Takes the chunks from `start` on that end on its page, and then one more.
    fn replay_page(
        &mut self,
        start: Address,
        end: Address,
        merged: &mut Address,
        blocks: &mut Vec<PackedBlock>,
    ) -> Address {
        let (starts, page) = (&self.caches.rows.starts, self.caches.on_page(start));
        let (page_size, last) = (
            self.process.page_size(),
            end.min(start.align_down(PAGE) + PAGE - ALIGNMENT),
        );
        let mut base = start.align_down(WORD_SPAN);
        let mut bits = starts.word(base) & (u64::MAX << 1 << ((start - base) / ALIGNMENT));
        let (mut at, mut since, mut live, mut fast) = (start, *merged, 0, 0);
        blocks.clear();
        // Which chunks are in fastbins is random, so nothing here branches on it.
        let (size, is_fast, is_ordinary) = loop {
            // The row's end is among the starts.
            while bits == 0 {
                base += WORD_SPAN;
                bits = starts.word(base);
            }
            let next = base + u64::from(bits.trailing_zeros()) * ALIGNMENT;
            let (size, is_fast) = (next - at, page.is_fast(at));
            let is_ordinary = is_fast | !(page.is_special(at, size) | (at - since > page_size));
            if next >= last || !is_ordinary {
                break (size, is_fast, is_ordinary);
            }
            blocks.push(block(size, is_fast));
            fast += select_unpredictable(is_fast, size, 0);
            live += u64::from(!is_fast);
            since = select_unpredictable(is_fast, since, next);
            (at, bits) = (next, bits & (bits - 1));
        };
        self.sums.live_headers += live * SIZE_FIELD;
        self.sums.fast += fast;
        if !blocks.is_empty() {
            (self.heap).packed(start + SIZE_FIELD..at + SIZE_FIELD, SIZE_FIELD, blocks);
        }
        *merged = if is_fast { since } else { at + size };
        if is_fast {
            return self.fast(at, size);
        }
        self.trim(since..at);
        if !is_ordinary {
            return self.in_use(at, size);
        }
        self.sums.live_headers += SIZE_FIELD;
        let range = at + SIZE_FIELD..at + size + SIZE_FIELD;
        self.heap.packed(range, SIZE_FIELD, &[block(size, false)]);
        at + size
    }
}

#[inline]
fn block(chunk_size: u64, is_fast: bool) -> PackedBlock {
    PackedBlock {
        size: (chunk_size - SIZE_FIELD) as u32,
        state: select_unpredictable(is_fast, BlockState::Cached, BlockState::Live),
        first_word: 0,
    }
}
