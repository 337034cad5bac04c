//! Walks a segment's chunks by their sizes, and finds the chain again after damage.

mod replay;

use super::arenas::{Kind, Segment};
use super::caches::Caches;
use super::chain::Chain;
use super::chunks::{
    ALIGNMENT, FLAGS, HEADER, PREVIOUS_IN_USE, SIZE_FIELD, SMALLEST_CHUNK, Step, impossible_bits,
    step,
};
use super::swapped::{self, LooseLinks};
use super::tuning::DEFAULT_THRESHOLD;
use crate::{BlockState, Heap, PackedBlock, Sink};
use ptally_process::{Address, AddressRange, Process};

use std::ops::Range;

const LARGEST_ON_A_PAGE: u64 = 4096;
/// A free chunk keeps its header and two links; a large one has two more.
const FREE_HEADER: u64 = 32;
const LARGE_FREE_HEADER: u64 = 48;
/// Bounds the search for the chain in a heap of garbage.
const MOST_ATTEMPTS: u64 = 1 << 18;

/// Whole chunks' bytes by kind, as `mallinfo2` would count them, and what a trim would return.
#[derive(Default)]
pub(super) struct Sums {
    pub live_headers: u64,
    pub free: u64,
    pub fast: u64,
    pub tcache: u64,
    pub bookkeeping: u64,
    pub foreign: u64,
    pub skipped: u64,
    /// Resident bytes that `malloc_trim(0)` would return.
    pub trimmable: u64,
    /// The resident free bytes of the top chunks.
    pub tops: u64,
    /// The part of those beyond the default pad. A trim shrinks only the main arena's.
    pub main_top: u64,
    pub thread_tops: u64,
    /// Resident pages of the fastbin chunks that would merge with a top.
    pub before_main_top: u64,
    pub before_thread_tops: u64,
    /// The free chunks that are as large as a block that is mapped by default.
    pub holes: Vec<Range<Address>>,
    /// Resident bytes of the free chunks that `memalign` may have left, by the next block's
    /// alignment as a power of two.
    pub gaps: [u64; 32],
    attempts: u64,
}

impl Sums {
    /// The place in `gaps` of a free chunk, if the block after it is aligned to more than its size.
    #[inline]
    fn gap(&mut self, chunk: Address, size: u64) -> Option<&mut u64> {
        const LEAST_ALIGNMENT_BITS: u32 = 6;
        let bits = (chunk + size + HEADER).0.trailing_zeros().min(31);
        let is_gap = bits >= LEAST_ALIGNMENT_BITS && size < (1 << bits) + SMALLEST_CHUNK;
        is_gap.then(|| &mut self.gaps[bits as usize])
    }
}

pub(super) struct Walk<'w, 'h, S> {
    pub process: &'w Process<'w>,
    pub heap: &'w mut Heap<'h, S>,
    pub caches: &'w Caches,
    pub loose_links: Option<&'w LooseLinks>,
    pub huge_page: Option<u64>,
    pub segment: &'w Segment,
    pub sums: &'w mut Sums,
}

impl<'w, S: Sink> Walk<'w, '_, S> {
    fn chain(&self) -> Chain<'w> {
        Chain {
            process: self.process,
            end: self.segment.chunks.end,
            kind: self.segment.kind,
        }
    }

    pub fn run(&mut self) {
        let Segment {
            reserved,
            chunks,
            kind,
        } = self.segment;
        self.heap
            .metadata(reserved.start..chunks.start + SIZE_FIELD);
        self.heap.free(chunks.end..reserved.end);
        self.sums.bookkeeping += chunks.start - reserved.start;
        let mut at = chunks.start;
        // Where the free and fastbin chunks before `at` begin. A trim merges them first.
        let mut merged = at;
        let mut reread = None;
        let mut blocks = Vec::new();
        while at + HEADER <= chunks.end {
            if self.loose_links.is_none() {
                at = self.rest_of_page(at, &mut merged, &mut blocks);
            }
            let found = match step(self.process, at, chunks.end, *kind) {
                Step::Broken => swapped::step_by_links(self.chain(), at).unwrap_or(Step::Broken),
                found => found,
            };
            at = match found {
                Step::InUse(size) if self.is_fast(at, size) => self.fast(at, size),
                Step::InUse(size) => {
                    self.trim(merged..at);
                    merged = self.in_use(at, size);
                    merged
                }
                Step::Free(size) => self.hole(at, size),
                Step::Top(size) => return self.top(merged, at, size),
                Step::Fence => {
                    self.trim(merged..at);
                    merged = self.cross_fence(at);
                    merged
                }
                Step::Broken if self.is_behind_swap(at) => {
                    merged = self.skip_swap(at);
                    merged
                }
                // The two headers may have been read at different times.
                Step::Broken
                    if reread.replace(at) != Some(at) && self.sums.attempts < MOST_ATTEMPTS =>
                {
                    self.sums.attempts += 1;
                    self.process.refresh();
                    at
                }
                Step::Broken => {
                    merged = self.skip_damage(at);
                    merged
                }
            };
        }
    }

    /// Takes the ordinary chunks from `start` on that end on the same page, straight from the
    /// cached bytes, and returns the next one. A heap of small blocks spends its time here.
    fn rest_of_page(
        &mut self,
        start: Address,
        merged: &mut Address,
        blocks: &mut Vec<PackedBlock>,
    ) -> Address {
        let start = self.replay(start, merged, blocks);
        let (caches, sums) = (self.caches, &mut *self.sums);
        let impossible = impossible_bits(self.segment.kind);
        let room = (self.segment.chunks.end - start) as usize;
        let page_size = self.process.page_size();
        let mut at = start;
        blocks.clear();
        self.process.look_at_cached(start, |bytes| {
            let pairs: &[[u8; HEADER as usize]] = bytes[..bytes.len().min(room)].as_chunks().0;
            let words_at = |chunk: Address| {
                let pair = u128::from_le_bytes(*pairs.get(((chunk - start) / HEADER) as usize)?);
                Some((pair as u64, (pair >> 64) as u64))
            };
            let page = caches.on_page(start);
            let (mut live, mut fast, mut free) = (0, 0, 0);
            let mut field = words_at(at).map_or(0, |(_, field)| field);
            while field & impossible == 0
                && let size @ SMALLEST_CHUNK..LARGEST_ON_A_PAGE = field & !FLAGS
                && let Some((size_before_next, next_field)) = words_at(at + size)
                && let Some((first_word, _)) = words_at(at + HEADER)
            {
                let state = if next_field & PREVIOUS_IN_USE == 0 {
                    if size_before_next != size {
                        break;
                    }
                    free += size;
                    if let Some(gaps) = sums.gap(at, size) {
                        *gaps += size;
                    }
                    BlockState::Free
                } else if page.is_fast(at) {
                    fast += size;
                    BlockState::Cached
                } else if page.is_special(at, size) || at - *merged > page_size {
                    break;
                } else {
                    live += 1;
                    *merged = at + size;
                    BlockState::Live
                };
                blocks.push(PackedBlock {
                    size: (size - SIZE_FIELD) as u32,
                    state,
                    first_word,
                });
                (at, field) = (at + size, next_field);
            }
            sums.live_headers += live * SIZE_FIELD;
            sums.fast += fast;
            sums.free += free;
        });
        if !blocks.is_empty() {
            self.heap
                .packed(start + SIZE_FIELD..at + SIZE_FIELD, SIZE_FIELD, blocks);
        }
        at
    }

    #[inline]
    fn is_fast(&self, at: Address, size: u64) -> bool {
        let looks_so = |links: &LooseLinks| {
            !self.caches.is_in_tcache(at) && links.is_member(self.process, at, size)
        };
        self.caches.is_fast(at) || self.loose_links.is_some_and(looks_so)
    }

    #[inline]
    fn in_use(&mut self, at: Address, size: u64) -> Address {
        let block = at + HEADER..at + size + SIZE_FIELD;
        self.heap.metadata(at + SIZE_FIELD..block.start);
        if self.caches.is_in_tcache(at) {
            self.sums.tcache += size;
            self.heap.cached(block);
        } else if self.caches.is_table(at, size) {
            self.sums.bookkeeping += size;
            self.heap.metadata(block);
        } else {
            self.sums.live_headers += SIZE_FIELD;
            self.heap.live(block);
        }
        at + size
    }

    #[inline]
    fn fast(&mut self, at: Address, size: u64) -> Address {
        self.sums.fast += size;
        self.heap.metadata(at + SIZE_FIELD..at + HEADER);
        self.heap.cached(at + HEADER..at + size + SIZE_FIELD);
        at + size
    }

    fn hole(&mut self, at: Address, size: u64) -> Address {
        if size >= DEFAULT_THRESHOLD {
            self.sums.holes.push(at..at + size);
        } else if self.sums.gap(at, size).is_some() {
            let pinned =
                self.process.resident_bytes(at..at + size) - self.whole_pages(at..at + size);
            if let Some(gaps) = self.sums.gap(at, size) {
                *gaps += pinned;
            }
        }
        self.free(at, size, at + size + SIZE_FIELD)
    }

    fn free(&mut self, at: Address, size: u64, end: Address) -> Address {
        self.sums.free += size;
        // Links that fall on the next page keep it resident too.
        let links_cross = (at + HEADER).0 & (self.process.page_size() - 1) == 0;
        let header_end = (at + if links_cross { FREE_HEADER } else { HEADER }).min(end);
        self.heap.metadata(at + SIZE_FIELD..header_end);
        self.heap.free(header_end..end);
        at + size
    }

    fn top(&mut self, merged: Address, at: Address, size: u64) {
        let before = self.heap.totals().resident_free;
        self.free(at, size, at + size);
        self.sums.tops += self.heap.totals().resident_free - before;
        let spare = self.whole_pages(at + DEFAULT_THRESHOLD.min(size)..at + size);
        let unmerged = self.whole_pages(merged..at);
        let sums = &mut *self.sums;
        let (top, before_top) = match self.segment.kind {
            Kind::Brk => (&mut sums.main_top, &mut sums.before_main_top),
            _ => (&mut sums.thread_tops, &mut sums.before_thread_tops),
        };
        (*top, *before_top) = (*top + spare, *before_top + unmerged);
        match (self.segment.kind, self.huge_page) {
            (Kind::Brk, None) => self.trim(merged..at + size),
            (Kind::Brk, Some(step)) => {
                let end = at + size;
                let spare = (merged + LARGE_FREE_HEADER..end).size();
                self.sums.trimmable += self.process.resident_bytes(end - spare / step * step..end);
            }
            _ => {}
        }
    }

    #[inline]
    fn trim(&mut self, free: Range<Address>) {
        if free.size() > self.process.page_size() {
            self.sums.trimmable += self.whole_pages(free);
        }
    }

    /// The resident pages inside a free chunk.
    fn whole_pages(&self, free: Range<Address>) -> u64 {
        let page = self.process.page_size();
        let start = (free.start + LARGE_FREE_HEADER).align_up(page);
        self.process
            .resident_bytes(start..free.end.align_down(page))
    }

    /// Passes a fence. Chunks go on after it only where other code moved the break in between.
    fn cross_fence(&mut self, at: Address) -> Address {
        let end = self.segment.chunks.end;
        let after = (at + 2 * HEADER).min(end);
        self.sums.bookkeeping += after - at;
        self.heap.metadata(at + SIZE_FIELD..after);
        let next = self.find_chain(after);
        if next - after > HEADER {
            self.sums.foreign += next - after;
            self.heap.foreign(after..next, "sbrk outside malloc");
        }
        next
    }

    fn skip_damage(&mut self, at: Address) -> Address {
        let end = self.segment.chunks.end;
        // A thread arena's full heap ends with a header of size zero.
        if at + HEADER == end {
            self.sums.bookkeeping += HEADER;
            self.heap.metadata(at + SIZE_FIELD..end);
            return end;
        }
        let next = self.find_chain(at + ALIGNMENT);
        self.sums.skipped += next - at;
        next
    }

    /// Passes the chunks whose headers, or whose successors' headers, are in swap.
    fn skip_swap(&mut self, at: Address) -> Address {
        let chain = self.chain();
        let mut starts = chain.starts(swapped::swapped_successor(chain, at).unwrap_or(at));
        let next = starts.find(|&start| chain.is_sound_until_swap(start));
        let next = next.unwrap_or(chain.end);
        self.sums.skipped += next - at;
        next
    }

    fn is_behind_swap(&self, at: Address) -> bool {
        self.process.is_swapped(at) || swapped::swapped_successor(self.chain(), at).is_some()
    }

    /// The first address from `from` on where a sound chain of chunks begins, or the end.
    fn find_chain(&mut self, from: Address) -> Address {
        let chain = self.chain();
        let mut starts = chain.starts(from).take_while(|_| {
            self.sums.attempts += 1;
            self.sums.attempts <= MOST_ATTEMPTS
        });
        let found = starts.find(|&start| chain.follow(start).is_ok());
        found.unwrap_or(chain.end)
    }
}
