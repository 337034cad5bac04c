//! Finds the chunks in an arena's fastbins, which can be most of a heap.
//!
//! Following a list costs a system call for each link that leaves the cached memory, so millions
//! of blocks freed in random order would take a minute. Such lists are worked out from one pass in
//! address order instead: take every small chunk whose first word reads as a link, then drop those
//! that neither a bin nor another such chunk leads to, until none is left to drop.

use super::arenas::Arena;
use super::caches::Links;
use super::chunk_set::ChunkSet;
use super::chunks::{HEADER, Step, size_of_chunk, step};
use rustc_hash::FxHashMap;

const LARGEST_FAST_CHUNK: u64 = 176;
/// One fetch costs about as much as passing over this many bytes of chunks in order.
const BYTES_PER_FETCH: u64 = 4096;
const LEAST_FETCHES: u64 = 1024;

pub(super) fn mark(links: &Links, arena: &Arena, fast: &mut ChunkSet) {
    let process = links.process;
    let resident: u64 = arena
        .segments
        .iter()
        .map(|s| process.resident_bytes(s.chunks.clone()))
        .sum();
    let mut limit = process.fetches() + LEAST_FETCHES.max(resident / BYTES_PER_FETCH / 8);
    let mut cursors: Vec<u64> = arena
        .fastbins
        .iter()
        .copied()
        .filter(|&c| links.is_chunk(c))
        .collect();
    // Blocks freed in address order make lists that descend. Always advancing the highest cursor
    // then takes all lists over the same pages together.
    while let Some((index, &chunk)) = cursors.iter().enumerate().max_by_key(|&(_, &chunk)| chunk) {
        if process.fetches() > limit {
            match Survey::take(links, arena) {
                Some(survey) => return survey.mark_members(links, &cursors, fast),
                // The chain of chunks is broken, so the lists are the only way.
                None => limit = u64::MAX,
            }
        }
        match follow(links, chunk, fast) {
            Some(next) => cursors[index] = next,
            None => _ = cursors.swap_remove(index),
        }
    }
}

/// Marks the list from `chunk` on while it stays near there, and returns where it goes on.
fn follow(links: &Links, mut chunk: u64, fast: &mut ChunkSet) -> Option<u64> {
    const NEAR: u64 = 64 << 10;
    let start = chunk;
    while chunk.abs_diff(start) < NEAR {
        let is_member = size_of_chunk(links.process, chunk)? <= LARGEST_FAST_CHUNK;
        (is_member && fast.insert(chunk)).then_some(())?;
        chunk = links.next(chunk, 0)??;
    }
    Some(chunk)
}

/// The chunks that look like members, and how many of them lead to each chunk.
#[derive(Default)]
struct Survey {
    candidates: ChunkSet,
    /// The candidates whose link is not the end of a list.
    linking: ChunkSet,
    led_to: ChunkSet,
    led_to_again: FxHashMap<u64, u64>,
}

impl Survey {
    fn take(links: &Links, arena: &Arena) -> Option<Self> {
        let mut survey = Self::default();
        for segment in &arena.segments {
            let mut at = segment.chunks.start;
            while at + HEADER < segment.chunks.end {
                at += match step(links.process, at, segment.chunks.end, segment.kind) {
                    Step::InUse(size @ ..=LARGEST_FAST_CHUNK) => {
                        survey.consider(at, links.next(at, 0));
                        size
                    }
                    Step::InUse(size) | Step::Free(size) | Step::Top(size) => size,
                    Step::Fence if at + 2 * HEADER >= segment.chunks.end => break,
                    Step::Fence | Step::Broken => return None,
                };
            }
        }
        Some(survey)
    }

    #[inline]
    fn consider(&mut self, chunk: u64, link: Option<Option<u64>>) {
        if let Some(next) = link {
            self.candidates.insert(chunk);
            if let Some(next) = next {
                self.linking.insert(chunk);
                self.lead_to(next);
            }
        }
    }

    fn lead_to(&mut self, chunk: u64) {
        if !self.led_to.insert(chunk) {
            *self.led_to_again.entry(chunk).or_default() += 1;
        }
    }

    /// Takes back one link to `chunk`, and returns whether it was the last.
    fn unlink(&mut self, chunk: u64) -> bool {
        match self.led_to_again.get_mut(&chunk) {
            Some(others @ 1..) => *others -= 1,
            _ => self.led_to.remove(chunk),
        }
        !self.led_to.contains(chunk)
    }

    fn mark_members(mut self, links: &Links, heads: &[u64], fast: &mut ChunkSet) {
        heads.iter().for_each(|&head| self.lead_to(head));
        let candidates = std::mem::take(&mut self.candidates);
        for candidate in candidates.iter() {
            let mut orphan = Some(candidate).filter(|&chunk| !self.led_to.contains(chunk));
            while let Some(chunk) = orphan.filter(|&chunk| self.linking.contains(chunk)) {
                self.linking.remove(chunk);
                orphan = links
                    .next(chunk, 0)
                    .flatten()
                    .filter(|&next| self.unlink(next));
            }
        }
        for member in candidates
            .iter()
            .filter(|&chunk| self.led_to.contains(chunk))
        {
            fast.insert(member);
        }
    }
}
