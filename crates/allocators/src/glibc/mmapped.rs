//! Finds what malloc took with `mmap` and keeps on no list: large blocks, and the main arena's
//! segments after `brk` has failed.
//!
//! Both are known by the two words at the start of a page. Other data can look the same, so what
//! is found has to agree with the totals that malloc keeps.

use super::arenas::{Kind, Malloc, MappedTotals, Segment};
use super::chunks::{FLAGS, HEADER, IS_MAPPED, PREVIOUS_IN_USE, Step, size_of_chunk, step};
use crate::{Heap, Sink};
use ptally_process::{Address, AddressRange, Process, Runs};
use std::ops::{Range, RangeInclusive};

/// The map is meant to be quick, so it looks at no more pages than this.
const MOST_PAGES_FOR_MAP: usize = 1 << 14;
/// How far a drifting total may be above the truth and still tell look-alikes from blocks. It is
/// less than the smallest block that gets a mapping by default.
const USUAL_DRIFT: u64 = (128 << 10) - HEADER;

/// A block with a mapping of its own.
pub(super) struct MappedChunk {
    pub mapping: Range<Address>,
    pub block: Range<Address>,
}

impl MappedChunk {
    fn size(&self) -> u64 {
        self.mapping.size()
    }
}

/// Returns the large blocks, and adds stray segments to the main arena.
pub(super) fn find(
    process: &Process,
    heap: &mut Heap<impl Sink>,
    malloc: &mut Malloc,
) -> Vec<MappedChunk> {
    let unnamed = process.regions().iter().filter(|region| {
        let is_mallocs = region.name.is_empty() || region.name.starts_with("[anon: glibc: malloc");
        region.is_anonymous() && is_mallocs && region.protection.write && !region.protection.execute
    });
    let mut search = Search {
        process,
        space: unnamed.map(|region| region.range()).collect(),
        taken: Runs::default(),
    };
    search.taken = malloc
        .segments()
        .map(|segment| segment.reserved.clone())
        .collect();
    if malloc.strayed > 0 {
        let strays = search.strays(heap, malloc);
        malloc.arenas[0].segments.extend(strays);
        search.taken = malloc
            .segments()
            .map(|segment| segment.reserved.clone())
            .collect();
    }
    if malloc.mapped.is_some_and(|expected| expected.count == 0) {
        return Vec::new();
    }
    // Nearly every block starts where a run of resident pages does, or right after another block.
    let mut found = search.chunks(heap, 0);
    let drift = if malloc.drifts { USUAL_DRIFT } else { 0 };
    let MappedTotals { count, bytes } = totals(&found);
    let is_all =
        |all: MappedTotals| all.count == count && (bytes..=bytes + drift).contains(&all.bytes);
    if !malloc.mapped.is_some_and(is_all) {
        found = search.chunks(
            heap,
            if process.wants_blocks() {
                usize::MAX
            } else {
                MOST_PAGES_FOR_MAP
            },
        );
    }
    let is_proven = match malloc.mapped {
        Some(expected) => reconcile(&mut found, expected, drift),
        // With the totals in swap, the headers are all the evidence that there is.
        None => process.has_swap() && process.met_swap(),
    };
    if !is_proven && !found.is_empty() {
        malloc.look_for_change(process);
        let cause = process.obstacle(match malloc.mapped {
            Some(_) => "more pages look like them than malloc counts",
            None => "malloc's count of them was not found",
        });
        heap.note(format!(
            "glibc malloc: its large blocks are only guessed: {cause}"
        ));
        found
            .drain(..)
            .for_each(|chunk| heap.guessed(chunk.mapping, "malloc large block?"));
    }
    found
}

fn totals(chunks: &[MappedChunk]) -> MappedTotals {
    MappedTotals {
        count: chunks.len() as u64,
        bytes: chunks.iter().map(MappedChunk::size).sum(),
    }
}

/// Drops the look-alikes, if the totals tell which they are. Returns whether what is left fits
/// within the totals; less is found when a header is swapped out or a block is newer than the map.
/// The expected bytes may be up to `drift` too high.
fn reconcile(found: &mut Vec<MappedChunk>, expected: MappedTotals, drift: u64) -> bool {
    let MappedTotals { count, bytes } = totals(found);
    if count <= expected.count {
        return bytes <= expected.bytes;
    }
    /// Beyond this many steps, the search for a subset is given up.
    const MOST_STEPS: u64 = 1 << 20;
    let mut steps = MOST_STEPS;
    let extra_bytes =
        bytes.saturating_sub(expected.bytes)..=(bytes + drift).saturating_sub(expected.bytes);
    let Some(extra) = subset(found, count - expected.count, extra_bytes, &mut steps) else {
        return false;
    };
    for index in extra.into_iter().rev() {
        found.remove(index);
    }
    true
}

/// The ascending indices of `count` of `chunks` whose sizes add up to a number in `bytes`.
fn subset(
    chunks: &[MappedChunk],
    count: u64,
    bytes: RangeInclusive<u64>,
    steps: &mut u64,
) -> Option<Vec<usize>> {
    const MOST_LOOK_ALIKES: u64 = 64;
    if count == 0 || count > MOST_LOOK_ALIKES {
        return (count == 0 && bytes.contains(&0)).then(Vec::new);
    }
    for (index, chunk) in chunks.iter().enumerate() {
        *steps = steps.checked_sub(1)?;
        let least = bytes.start().saturating_sub(chunk.size());
        if let Some(most) = bytes.end().checked_sub(chunk.size())
            && let Some(mut indices) = subset(&chunks[..index], count - 1, least..=most, steps)
        {
            indices.push(index);
            return Some(indices);
        }
    }
    None
}

struct Search<'a> {
    process: &'a Process<'a>,
    /// The anonymous, writable addresses.
    space: Runs,
    /// The arenas' part of them.
    taken: Runs,
}

impl Search<'_> {
    /// Offers unowned resident pages to `recognise`, which returns the end of what starts there.
    /// Once `budget` is spent, only the pages where something is likely to start are offered.
    fn scan(
        &self,
        heap: &Heap<impl Sink>,
        mut budget: usize,
        mut recognise: impl FnMut(Range<Address>) -> Option<Address>,
    ) {
        let page = self.process.page_size();
        for space in self.space.iter() {
            let mut at = space.start;
            for run in self.process.resident().within(space.clone()) {
                at = at.max(run.start);
                while at < run.end {
                    let owned_until =
                        (self.taken.run_at(at).map(|run| run.end)).or_else(|| heap.taken_until(at));
                    at = match owned_until.or_else(|| recognise(at..space.end)) {
                        Some(end) => end.checked_align_up(page).unwrap_or(Address::MAX),
                        None if budget == 0 => run.end,
                        None => {
                            budget -= 1;
                            at + page
                        }
                    };
                }
            }
        }
    }

    fn chunks(&self, heap: &Heap<impl Sink>, budget: usize) -> Vec<MappedChunk> {
        let mut found = Vec::new();
        self.scan(heap, budget, |room| {
            found.push(self.chunk_at(room)?);
            Some(found.last()?.mapping.end)
        });
        found
    }

    fn chunk_at(&self, room: Range<Address>) -> Option<MappedChunk> {
        let (process, start) = (self.process, room.start);
        let page = process.page_size();
        // A chunk's first word is its distance from the mapping's start. Its size reaches the
        // mapping's end, or from 2.43 stops one header short of it.
        let placed_at = |chunk: Address| {
            let field = process
                .u64(chunk + 8)
                .filter(|field| field & FLAGS == IS_MAPPED)?;
            (process.u64(chunk)? & !1 == chunk - start).then_some(())?;
            let reach = chunk.checked_add(field & !FLAGS)?;
            let end = reach
                .checked_align_up(page)
                .filter(|&end| end <= room.end)?;
            let block = chunk + HEADER..if end == reach {
                end
            } else {
                reach + HEADER / 2
            };
            let is_sound = [0, HEADER].contains(&(end - reach)) && !block.is_empty();
            (is_sound && self.taken.bytes_in(start..end) == 0).then_some(MappedChunk {
                mapping: start..end,
                block,
            })
        };
        let plain = placed_at(start)?;
        // An aligned block leaves that header behind and gets its own further in.
        let furthest = if process.wants_blocks() {
            plain.size()
        } else {
            page
        };
        let alignments = (5..u64::BITS)
            .map(|bits| 1_u64 << bits)
            .take_while(|&a| a <= furthest);
        let mut places = alignments.map(|a| (start + 3 * HEADER).align_up(a) - HEADER);
        Some(places.find_map(placed_at).unwrap_or(plain))
    }

    /// A stray segment is a sound chain of chunks from a page's start to a fence or the top chunk.
    fn strays(&self, heap: &Heap<impl Sink>, malloc: &Malloc) -> Vec<Segment> {
        let (process, top) = (self.process, malloc.arenas[0].top);
        let mut left = malloc.strayed;
        let mut found = Vec::new();
        self.scan(heap, usize::MAX, |room| {
            let is_first = process.u64(room.start)? == 0
                && process.u64(room.start + 8)? & FLAGS == PREVIOUS_IN_USE;
            let mut at = Some(room.start).filter(|_| is_first && left > 0)?;
            let end = loop {
                match step(process, at, room.end, Kind::Stray) {
                    _ if at == top => break top.checked_add(size_of_chunk(process, top)?)?,
                    Step::InUse(size) | Step::Free(size) => at += size,
                    Step::Fence => break (at + 2 * HEADER).align_up(process.page_size()),
                    Step::Top(_) | Step::Broken => return None,
                }
            };
            left = left
                .checked_sub(end - room.start)
                .filter(|_| end <= room.end)?;
            found.push(Segment {
                reserved: room.start..end,
                chunks: room.start..end,
                kind: Kind::Stray,
            });
            Some(end)
        });
        found
    }
}
