//! What stands in for malloc's own records while they are in swap, where they are not read.

use super::arenas::{Arena, Kind, LARGEST_HEADER, Malloc, Segment, USUAL_HEAP};
use super::chain::Chain;
use super::chunks::{ALIGNMENT, FLAGS, HEADER, SIZE_FIELD, Step, impossible_bits, size_of_chunk};
use super::fastbins::LARGEST_FAST_CHUNK;
use ptally_process::{Address, AddressRange, Process, Region, Runs};
use std::collections::BTreeMap;
use std::ops::Range;

const LARGEST_TCACHE_CHUNK: u64 = 0x410;

/// The arenas by the shapes of their mappings, each proven by a header or by a chain of chunks.
pub(super) fn find_arenas(process: &Process) -> Option<Malloc> {
    let mut by_first_heap: BTreeMap<Address, Vec<Segment>> = BTreeMap::new();
    let is_data = |region: &&Region| region.is_anonymous() && region.protection.write;
    for region in process.regions().iter().filter(is_data) {
        for heap in (region.start.align_up(USUAL_HEAP)..region.end).every(USUAL_HEAP) {
            if let Some((first, segment)) = thread_heap(process, heap..region.end) {
                by_first_heap.entry(first).or_default().push(segment);
            }
        }
    }
    let main = Vec::from_iter(brk_heap(process));
    (!main.is_empty() || !by_first_heap.is_empty()).then(|| {
        let segments = [main].into_iter().chain(by_first_heap.into_values());
        Malloc::of_arenas(process, segments.map(Arena::of_segments).collect())
    })
}

fn has_chain(chain: Chain, from: Address) -> bool {
    chain.starts(from).any(|start| chain.follow(start).is_ok())
}

fn brk_heap(process: &Process) -> Option<Segment> {
    let mut regions = process.regions().iter().filter(|r| r.name == "[heap]");
    let first = regions.next()?;
    let (end, kind) = (regions.next_back().unwrap_or(first).end, Kind::Brk);
    let start = process.snapshot().start_of_brk.unwrap_or(first.start);
    let chunks = start.checked_align_up(ALIGNMENT)?..end;
    (process.is_mapped(start..end) && has_chain(Chain { process, end, kind }, chunks.start))
        .then_some(Segment {
            reserved: start..end,
            chunks,
            kind,
        })
}

/// The heap at the start of `writable`, and its arena's first heap if its header tells.
fn thread_heap(process: &Process, writable: Range<Address>) -> Option<(Address, Segment)> {
    /// A heap's header and an arena together take less.
    const BEFORE_CHUNKS: u64 = 4096;
    let (heap, kind) = (writable.start, Kind::Thread);
    let reserved = process.mapped(heap, USUAL_HEAP)?;
    let mut end = writable.end.min(reserved.end);
    let first = match process.record(heap) {
        Some([arena, _, size]) => {
            let is_header = (HEADER..=LARGEST_HEADER).contains(&(arena % USUAL_HEAP))
                && process.is_anonymous(Address(arena))
                && (1..=end - heap).contains(&size)
                && size.is_multiple_of(process.page_size());
            end = is_header.then(|| heap + size)?;
            Address(arena).align_down(USUAL_HEAP)
        }
        None => {
            let mut rest = process.regions_in(end..reserved.end).iter();
            let is_shaped = end == reserved.end || rest.all(|r| !r.protection.is_accessible());
            (is_shaped && has_chain(Chain { process, end, kind }, heap)).then_some(heap)?
        }
    };
    let (chain, least) = (Chain { process, end, kind }, heap + 2 * HEADER);
    let mut near = chain
        .starts(least)
        .take_while(|&at| at < heap + BEFORE_CHUNKS);
    let start = near.find(|&at| chain.is_sound_until_swap(at));
    let chunks = start.unwrap_or(least)..end;
    Some((
        first,
        Segment {
            reserved,
            chunks,
            kind,
        },
    ))
}

/// The header that follows the chunk at `at`, if that one is in swap.
pub(super) fn swapped_successor(chain: Chain, at: Address) -> Option<Address> {
    let field = chain.process.u64(at + SIZE_FIELD)?;
    let next = at.checked_add(field & !FLAGS)?;
    let is_sound = field & impossible_bits(chain.kind) == 0 && next < chain.end;
    (is_sound && chain.process.is_swapped(next)).then_some(next)
}

/// Tells the use of a chunk without the next one's flag: a free chunk is in a ring.
pub(super) fn step_by_links(chain: Chain, at: Address) -> Option<Step> {
    let (process, size) = (chain.process, swapped_successor(chain, at)? - at);
    let [forward, back] = process.record(at + HEADER)?.map(Address);
    if [forward, back]
        .iter()
        .any(|&to| process.region_at(to).is_none())
    {
        return Some(Step::InUse(size));
    }
    let return_link = || process.address(forward + HEADER + 8);
    let is_in_ring = return_link().or_else(|| process.address(back + HEADER))? == at;
    Some(if is_in_ring {
        Step::Free(size)
    } else {
        Step::InUse(size)
    })
}

/// Knows the members of fastbins and thread caches by their links, where swap has cut their lists.
/// A block that was taken from one and never written looks the same.
pub(super) struct LooseLinks {
    chunks: Runs,
    /// From 2.32 a link is XORed with its own page number, and so is unlike any pointer.
    are_surely_masked: bool,
}

impl LooseLinks {
    /// `None` if all lists could be followed. Ask once they have been.
    pub fn if_needed(process: &Process, malloc: &Malloc) -> Option<Self> {
        let misses_threads = || process.thread_descriptors().len() < process.threads().len();
        (process.has_swap() && (process.met_swap() || misses_threads())).then(|| Self {
            chunks: malloc.segments().map(|s| s.chunks.clone()).collect(),
            are_surely_masked: process.symbol("__libc_single_threaded").is_some(),
        })
    }

    pub fn is_member(&self, process: &Process, chunk: Address, size: u64) -> bool {
        /// Below this the mask is so small that a pointer may unmask to another chunk.
        const LOW: Address = Address(1 << 40);
        let words = (size <= LARGEST_TCACHE_CHUNK).then(|| process.record(chunk + HEADER));
        let Some([word, key]) = words.flatten() else {
            return false;
        };
        // A thread cache clears the key of a block that it hands out.
        let (may_be_fast, may_be_in_tcache) = (size <= LARGEST_FAST_CHUNK, key != 0);
        let is_chunk = |at: Address| at.is_aligned(ALIGNMENT) && self.chunks.run_at(at).is_some();
        let leads_to = |next: Address| {
            is_chunk(next)
                && (chunk >= LOW || size_of_chunk(process, next).is_none_or(|n| n == size))
        };
        let (plain, link) = (Address(word), Address(word ^ ((chunk + HEADER).0 >> 12)));
        may_be_fast && (link.is_null() || leads_to(link))
            || may_be_in_tcache && (link.is_null() || leads_to(link.wrapping_sub(HEADER)))
            || may_be_fast
                && !self.are_surely_masked
                && is_chunk(plain)
                && size_of_chunk(process, plain) == Some(size)
    }
}
