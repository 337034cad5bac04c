//! Zend MM, the allocator of PHP 7 and 8, which holds all that a script makes.
//!
//! It is recognised by its ring of chunks. The proof of a walk is that its blocks add up to the
//! heap's own count, to the byte.

mod books;
mod chunk;
mod free_slots;

use crate::slab::{Slab, Use};
use crate::{Heap, Host, Overhead, Sink};
use books::Books;
use chunk::{BINS, CHUNK_SIZE, Chunk, Contents, HEAP_IN_CHUNK, PAGE, Run};
use free_slots::{FreeSlots, Links};
use ptally_process::{Address, AddressRange, Counter, Process, Remedy};
use std::collections::BTreeSet;
use std::ops::Range;

const NAME: &str = "PHP's Zend MM";

pub(super) fn walk(process: &Process, heap: &mut Heap<impl Sink>) {
    if !Host::is_php(process) {
        return;
    }
    heap.identify(NAME);
    heap.eludes_hooks();
    heap.lives_in(None);
    let heaps = books::find_chunks(process);
    if heaps.is_empty() {
        return heap.note_no_tables(NAME, "PHP 7.4 to 8.5");
    }
    let mut sums = Sums {
        counted: Some(0),
        ..Sums::default()
    };
    for (record, chunks) in heaps {
        walk_heap(process, heap, record, &chunks, &mut sums);
    }
    if process.wants_blocks() {
        conclude(process, heap, &sums);
    }
}

/// What the heaps add up to. But for the first, these are resident bytes.
#[derive(Default)]
struct Sums {
    /// By their own count, if the walk does not contradict it.
    counted: Option<u64>,
    /// In the chunks that a collection would give back.
    collectable: u64,
    /// In the empty chunks that are kept for later requests.
    spare: u64,
    /// In the other chunks with no block in use.
    emptied: u64,
    skipped: u64,
}

fn walk_heap(
    process: &Process,
    heap: &mut Heap<impl Sink>,
    record: Address,
    in_use: &BTreeSet<Address>,
    sums: &mut Sums,
) {
    let books = Books::read(process, record);
    let mut spare = (books.as_ref()).map_or_else(BTreeSet::new, |b| b.spare_chunks(process));
    spare.retain(|start| !in_use.contains(start));
    for &start in in_use.union(&spare) {
        heap.span(start..start + CHUNK_SIZE, "PHP chunk");
    }
    let (mut huge, is_whole) = (books.as_ref()).map_or((vec![], false), |b| b.huge_blocks(process));
    let read = |&start: &Address| Chunk::read(process, start);
    let chunks: Vec<_> = match process.wants_blocks() || !is_whole {
        true => in_use.iter().map(read).collect(),
        false => Vec::new(),
    };
    let runs = || chunks.iter().flat_map(|chunk| chunk.runs.iter().flatten());
    if !is_whole {
        huge.extend(runs().flat_map(|run| huge_blocks_named_in(process, run)));
        huge.sort_unstable_by_key(|block| block.start);
        huge.dedup_by(|next, kept| next.start < kept.end);
    }
    for block in &huge {
        heap.span(block.clone(), "PHP huge block");
    }
    if !process.wants_blocks() {
        return;
    }

    let links = Links::read(process, &chunks);
    let large = runs().filter(|run| run.contents == Contents::Large);
    let large = large.map(|run| &run.range).chain(&huge);
    let in_blocks = large.fold(links.bytes, |sum, block| sum.saturating_add(block.size()));
    let is_all_read = links.unread == 0 && chunks.iter().all(|chunk| chunk.runs.is_some());
    let free = free_slots(
        process,
        heap,
        books.as_ref(),
        &links,
        in_blocks,
        is_all_read,
    );
    let used = books.as_ref().filter(|_| free.is_some()).map(|b| b.used);
    sums.counted = (sums.counted.zip(used)).map(|(sum, used)| sum.saturating_add(used));

    huge.into_iter().for_each(|block| heap.live(block));
    for &start in &spare {
        sums.spare += process.resident_bytes(start..start + CHUNK_SIZE);
        heap.free(start..start + CHUNK_SIZE);
    }
    let mut emptied = Vec::new();
    for chunk in &chunks {
        let is_empty = report(process, heap, chunk, free.as_ref(), &mut sums.skipped);
        if is_empty && chunk.start + HEAP_IN_CHUNK != record {
            emptied.push(process.resident_bytes(chunk.range()));
        }
    }
    sums.emptied += emptied.iter().sum::<u64>();
    // An emptied chunk is unmapped only while there are more than a request usually takes.
    let usual = books.map_or(f64::MAX, |books| books.usual_chunks);
    let kept = (usual + 0.1).ceil() as usize;
    emptied.truncate((chunks.len() + spare.len()).saturating_sub(kept));
    sums.collectable += emptied.iter().sum::<u64>();
}

/// Finds entries of the list of huge blocks that lie beyond a cut in it.
fn huge_blocks_named_in(process: &Process, run: &Run) -> Vec<Range<Address>> {
    let entries = (run.slots()).filter(|&(bin, _)| BINS[bin].0 == books::HUGE_ENTRY_SIZE);
    let entries = entries.into_iter().flat_map(|(_, slots)| slots);
    entries
        .filter_map(|entry| books::huge_block(process, entry))
        .collect()
}

/// The free small blocks, unless a heap that is at rest and all there does not add up.
fn free_slots(
    process: &Process,
    heap: &mut Heap<impl Sink>,
    books: Option<&Books>,
    links: &Links,
    in_blocks: u64,
    is_all_read: bool,
) -> Option<FreeSlots> {
    if let Some(books) = books {
        let listed = links.listed(&books.free_lists);
        if in_blocks.checked_sub(listed.bytes()) == Some(books.used) {
            return Some(listed);
        }
        if books.have_changed(process) {
            process.saw_change();
        } else if is_all_read {
            return None;
        }
    }
    // With no obstacle to blame, it is the layout that differs.
    let cause = Some(process.obstacle("")).filter(|cause| !cause.is_empty())?;
    heap.note(format!(
        "{NAME}: its free lists were cut, so its free small blocks were told by their links: {cause}"
    ));
    Some(links.linked())
}

/// Returns whether `chunk` is known to have no block in use.
fn report(
    process: &Process,
    heap: &mut Heap<impl Sink>,
    chunk: &Chunk,
    free: Option<&FreeSlots>,
    skipped: &mut u64,
) -> bool {
    let Some(runs) = &chunk.runs else {
        *skipped += process.resident_bytes(chunk.range());
        return false;
    };
    heap.metadata(chunk.start..chunk.start + PAGE);
    let mut is_empty = true;
    for run in runs {
        let range = run.range.clone();
        match (run.contents, free) {
            (Contents::Free, _) => heap.free(range),
            (Contents::Large, _) => {
                is_empty = false;
                heap.live(range);
            }
            (Contents::Small(_), None) => {
                is_empty = false;
                *skipped += process.resident_bytes(range);
            }
            (Contents::Small(bin), Some(free)) => {
                is_empty &= report_slots(heap, range, BINS[bin].0, &free.0[bin]);
            }
        }
    }
    is_empty
}

/// Returns whether all the blocks of `run` are free.
fn report_slots(
    heap: &mut Heap<impl Sink>,
    run: Range<Address>,
    size: u64,
    free: &[Address],
) -> bool {
    let mut slab = Slab::default();
    slab.begin(run.start, size, run.size() / size);
    let from = free.partition_point(|&slot| slot < run.start);
    for &slot in free[from..].iter().take_while(|&&slot| slot < run.end) {
        slab.set((slot - run.start) / size, Use::Free);
    }
    slab.report(heap);
    let is_empty = !slab.has_live_blocks();
    match is_empty {
        true => heap.free(slab.end()..run.end),
        false => heap.metadata(slab.end()..run.end),
    }
    is_empty
}

fn conclude(process: &Process, heap: &mut Heap<impl Sink>, sums: &Sums) {
    heap.counter(Counter {
        name: "memory_get_usage()".to_owned(),
        value: sums.counted,
        terms: Vec::new(),
    });
    heap.in_empty_chunks(sums.spare + sums.emptied);
    let collect = "call `gc_mem_caches()` after a busy phase";
    heap.releasable(sums.collectable, Remedy::new(collect));
    if process.snapshot().name.starts_with("php-fpm") {
        let text = "is in empty chunks, which this worker of PHP keeps since a large request";
        let remedy =
            Remedy::new("lower `pm.max_requests`, so that a new worker replaces it sooner");
        let remedy = remedy.saving(sums.spare);
        heap.finding(Overhead::Releasable, sums.spare, text, remedy);
    }
    heap.skipped(sums.skipped);
}
