//! Finds the chunks in an arena's fastbins, which can be most of a heap.
//!
//! Following a list costs a system call for each link that leaves the cached memory, so millions
//! of blocks freed in random order would take a minute. Such lists are left to a [`Survey`].

use super::arenas::Arena;
use super::caches::Links;
use super::chunk_set::ChunkSet;
use super::chunks::size_of_chunk;
use super::survey::{Rows, Survey};
use ptally_process::Address;

pub(super) const LARGEST_FAST_CHUNK: u64 = 176;
/// One fetch costs about as much as passing over this many bytes of chunks in order.
const BYTES_PER_FETCH: u64 = 4096;
const LEAST_FETCHES: u64 = 1024;
/// A fetch that serves this many links has paid for itself.
const LINKS_PER_FETCH: u64 = 64;

pub(super) fn mark(links: &Links, arena: &Arena, fast: &mut ChunkSet, rows: &mut Rows) {
    let process = links.process;
    let resident: u64 = arena
        .segments
        .iter()
        .map(|s| process.resident_bytes(s.chunks.clone()))
        .sum();
    let mut limit = process.fetches() + LEAST_FETCHES.max(resident / BYTES_PER_FETCH / 64);
    let mut followed = 0;
    let mut cursors: Vec<Address> = arena
        .fastbins
        .iter()
        .copied()
        .filter(|&c| links.is_chunk(c))
        .collect();
    // Blocks freed in address order make lists that descend. Always advancing the highest cursor
    // then takes all lists over the same pages together.
    while let Some((index, &chunk)) = cursors.iter().enumerate().max_by_key(|&(_, &chunk)| chunk) {
        if process.fetches().saturating_sub(followed / LINKS_PER_FETCH) > limit {
            match Survey::take(links, arena, rows) {
                Some(survey) => {
                    cursors.extend(&arena.fastbins);
                    return survey.mark_members(links, &cursors, fast);
                }
                // The chain of chunks is broken, so the lists are the only way.
                None => limit = u64::MAX,
            }
        }
        match follow(links, chunk, fast, &mut followed) {
            Some(next) => cursors[index] = next,
            None => _ = cursors.swap_remove(index),
        }
    }
}

/// Marks the list from `chunk` on while it stays near there, and returns where it goes on.
fn follow(
    links: &Links,
    mut chunk: Address,
    fast: &mut ChunkSet,
    count: &mut u64,
) -> Option<Address> {
    const NEAR: u64 = 64 << 10;
    let start = chunk;
    while chunk.abs_diff(start) < NEAR {
        let is_member = size_of_chunk(links.process, chunk)? <= LARGEST_FAST_CHUNK;
        (is_member && fast.insert(chunk)).then_some(())?;
        *count += 1;
        chunk = links.next(chunk, 0)??;
    }
    Some(chunk)
}
