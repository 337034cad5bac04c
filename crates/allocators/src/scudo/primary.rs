//! scudo's size classes. Each has an equal part of one reservation, of which the start is accessible.

use super::chunk::{Chunk, Header};
use super::config::Config;
use crate::slab::Marks;
use crate::{Heap, Sink, scan};
use ptally_process::{Address, AddressRange, Process, Region};
use std::ops::Range;

/// A region's blocks start up to this many pages into it.
const MOST_RANDOM_PAGES: u64 = 16;
/// A region's accessible part grows by this much.
const GROWTH: u64 = 256 << 10;

/// How many words of a region are searched for evidence of what it holds.
const WORDS_ASKED: usize = 1 << 15;

pub(super) struct ClassRegion {
    /// The accessible part, which starts with the first block.
    pub blocks: Range<Address>,
    pub contents: Contents,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Contents {
    Class(u64),
    /// The free lists, which are batches of pointers to blocks.
    Batches,
    Unknown,
}

/// The runs of writable, anonymous mappings that lie between inaccessible ones, each with the
/// size of the one after it.
pub(super) fn guarded_runs(process: &Process) -> Vec<(Range<Address>, u64)> {
    let is_guard = |region: &Region| region.is_anonymous() && !region.protection.is_accessible();
    let is_data = |region: &Region| region.is_anonymous() && region.protection.write;
    let mut runs = Vec::new();
    let mut start = None;
    for pair in process.regions().windows(2) {
        let (before, region) = (&pair[0], &pair[1]);
        start = match start {
            _ if before.end != region.start => None,
            _ if is_guard(before) && is_data(region) => Some(region.start),
            Some(_) if is_data(region) => start,
            Some(start) if is_guard(region) => {
                runs.push((start..region.start, region.size()));
                None
            }
            _ => None,
        };
    }
    runs
}

/// The regions in use. The map's shape suggests them, and the blocks' headers name their classes.
/// The proof is one more region, of batches that lead to blocks and to each other.
pub(super) fn find(
    process: &Process,
    config: Config,
    runs: &[(Range<Address>, u64)],
) -> Vec<ClassRegion> {
    let (slack, whole) = (
        MOST_RANDOM_PAGES * process.page_size(),
        config.region_size(),
    );
    let fills_a_region = |(run, guard): &&(Range<Address>, u64)| {
        let size = run.size();
        size <= whole && size + guard + slack >= whole
    };
    let are_in_step = |a: Address, b: Address| {
        let distance = a.abs_diff(b);
        distance < config.classes() * whole && (distance + slack) % whole <= 2 * slack
    };
    let runs: Vec<_> = runs
        .iter()
        .filter(fills_a_region)
        .map(|run| &run.0)
        .collect();
    // Other programs have large reservations too, and are spared the reading of them.
    let has_partner = |&index: &usize| {
        let near = index.saturating_sub(1)..runs.len().min(index + 2);
        near.into_iter()
            .any(|other| other != index && are_in_step(runs[other].start, runs[index].start))
    };
    let classify = |index: usize| ClassRegion {
        blocks: runs[index].clone(),
        contents: vote_on_class(process, config, runs[index])
            .map_or(Contents::Unknown, Contents::Class),
    };
    let mut regions: Vec<_> = (0..runs.len()).filter(has_partner).map(classify).collect();
    let known = regions
        .iter()
        .filter(|region| region.contents != Contents::Unknown);
    let known: Vec<_> = known.map(|region| region.blocks.clone()).collect();
    let Some(anchor) = known.first().map(|blocks| blocks.start) else {
        return Vec::new();
    };
    regions.retain(|region| are_in_step(region.blocks.start, anchor));
    let batches = regions
        .iter_mut()
        .filter(|region| region.contents == Contents::Unknown)
        .find(|region| {
            let mut words = scan::pointers(process, region.blocks.clone()).take(WORDS_ASKED);
            words.any(|(_, word)| {
                known
                    .iter()
                    .chain([&region.blocks])
                    .any(|blocks| blocks.contains(&word))
            })
        });
    match batches {
        Some(region) => region.contents = Contents::Batches,
        None => regions.clear(),
    }
    regions
}

/// A word votes for a class if it reads as a header of that class at the start of such a block, and
/// the blocks after it agree. A program's own data often passes the first test.
fn vote_on_class(process: &Process, config: Config, blocks: &Range<Address>) -> Option<u64> {
    const VOTES_TO_WIN: u32 = 8;
    const NEIGHBOURS_ASKED: u64 = 16;
    let class_by = |(at, word): (Address, u64)| {
        let Header {
            class,
            size,
            offset,
            ..
        } = Header::decode(word)?;
        let block_size = (1..config.classes())
            .contains(&class)
            .then(|| config.class_size(class))?;
        let start = at.checked_sub(offset)?;
        let is_block = start.offset_from(blocks.start)?.is_multiple_of(block_size)
            && size + offset < block_size;
        let neighbours =
            (0..NEIGHBOURS_ASKED).map(|n| start + n * block_size..start + (n + 1) * block_size);
        let mut neighbours = neighbours.take_while(|block| block.end <= blocks.end);
        let agrees = |block: Range<Address>| {
            process.u64(block.start).is_none()
                || Chunk::read(process, &block, class) != Chunk::Unreadable
        };
        (is_block && neighbours.all(agrees)).then_some(class)
    };
    let mut votes = vec![0; config.classes() as usize];
    for class in scan::set_words(process, blocks.clone())
        .take(WORDS_ASKED)
        .filter_map(class_by)
    {
        votes[class as usize] += 1;
        if votes[class as usize] == VOTES_TO_WIN {
            break;
        }
    }
    let (class, most) = (0..).zip(votes).max_by_key(|&(_, votes)| votes)?;
    (most > 0).then_some(class)
}

/// What the walks of the regions add up to.
#[derive(Default)]
pub(super) struct Sums {
    /// The headers and alignment gaps of live blocks.
    pub headers: u64,
    pub quarantined: u64,
    /// Resident bytes: what a purge returns, wholly free pages that it passes over, and blocks
    /// whose headers could not be read.
    pub purgeable: u64,
    pub passed_over: u64,
    pub skipped: u64,
}

/// Reports the blocks of one class by their headers. A free block's header may be gone.
pub(super) fn walk<S: Sink>(
    process: &Process,
    heap: &mut Heap<S>,
    config: Config,
    blocks: Range<Address>,
    class: u64,
    cached: &Marks,
    sums: &mut Sums,
) {
    let (size, page) = (config.class_size(class), process.page_size());
    let mut cached = cached
        .within(blocks.clone())
        .map(|(address, _)| address)
        .peekable();
    let (mut free_from, mut taken, mut whole_pages) = (blocks.start, 0, 0);
    let mut ever_used = blocks.size().saturating_sub(GROWTH);
    let mut end_free_run = |heap: &mut Heap<S>, run: Range<Address>| {
        if run.size() >= page {
            whole_pages +=
                process.resident_bytes(run.start.align_up(page)..run.end.align_down(page));
        }
        if !run.is_empty() {
            heap.free(run);
        }
    };
    for start in (blocks.start..blocks.end.saturating_sub(size - 1)).every(size) {
        let block = start..start + size;
        let chunk = Chunk::read(process, &block, class);
        if chunk != Chunk::Untouched {
            ever_used = ever_used.max(block.end - blocks.start);
        }
        while cached.next_if(|&address| address < start).is_some() {}
        let is_free = matches!(chunk, Chunk::Untouched | Chunk::Free);
        if is_free && cached.peek() != Some(&start) {
            continue;
        }
        end_free_run(heap, free_from..start);
        (free_from, taken) = (block.end, taken + size);
        match chunk {
            Chunk::Live { data } => {
                sums.headers += data - start;
                heap.metadata(start..data);
                heap.live(data..block.end);
            }
            Chunk::QuarantineList => {
                sums.quarantined += size;
                heap.metadata(block);
            }
            Chunk::Unreadable => sums.skipped += process.resident_bytes(block),
            Chunk::Quarantined | Chunk::Free | Chunk::Untouched => {
                sums.quarantined += if is_free { 0 } else { size };
                heap.cached(block);
            }
        }
    }
    end_free_run(heap, free_from..blocks.end);

    // scudo does not look for free pages among small blocks unless nearly all of them are free.
    let free_percent = (ever_used.saturating_sub(taken) * 100)
        .checked_div(ever_used)
        .unwrap_or(100);
    match size < page / 16 && free_percent < 99_u64.saturating_sub(size / 16) {
        true => sums.passed_over += whole_pages,
        false => sums.purgeable += whole_pages,
    }
}
