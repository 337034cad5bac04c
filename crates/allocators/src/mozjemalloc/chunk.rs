//! A chunk of an arena: its map of pages, and the runs of small blocks in it.

use super::CHUNK;
use crate::slab::{Slab, Use};
use crate::{Heap, Sink};
use ptally_process::{Address, AddressRange, Process, WORD};
use std::ops::Range;

/// Where the map starts, which depends on the version.
const MAP_OFFSETS: [u64; 3] = [4 * WORD, 5 * WORD, 6 * WORD];
/// An entry is two links, and a word of flags with a size or an address above them.
const ENTRY_WORDS: usize = 3;
const FLAGS: u64 = 0xfff;
const ALLOCATED: u64 = 0x1;
const LARGE: u64 = 0x2;
const DECOMMITTED: u64 = 0x20;
const RETRIES: usize = 2;

pub(super) struct Chunk {
    start: Address,
    pub arena: Address,
    map: Address,
    /// Newer versions count in pages of 4 KiB, whatever the kernel's are.
    page: u64,
    /// The pages up to the end of the guard that follows the map.
    header_pages: usize,
}

pub(super) fn is_guard(process: &Process, at: Address) -> bool {
    (process.region_at(at)).is_some_and(|r| r.is_anonymous() && !r.protection.is_accessible())
}

impl Chunk {
    /// The chunk at `start`, if its map marks two guards just where the kernel has them.
    pub fn read(process: &Process, start: Address) -> Option<Self> {
        let end = process.mmapped(start, CHUNK)?.end;
        let guard = process.region_at(start)?.end;
        (guard < end - CHUNK / 2 && is_guard(process, guard) && is_guard(process, end - 1))
            .then_some(())?;
        let arena = process
            .pointer(start)
            .filter(|&a| process.is_anonymous(a))?;
        let with_page = |page: u64| {
            MAP_OFFSETS.into_iter().find_map(|offset| {
                let chunk = Self {
                    start,
                    arena,
                    map: start + offset,
                    page,
                    header_pages: ((guard + process.page_size() - start) / page) as usize,
                };
                let entries = chunk.entries(process)?;
                let guards = [entries[chunk.header_pages - 1], *entries.last()?];
                (entries[0] == 0 && guards == [DECOMMITTED; 2]).then_some(chunk)
            })
        };
        [process.page_size(), 4096].into_iter().find_map(with_page)
    }

    pub fn range(&self) -> Range<Address> {
        self.start..self.start + CHUNK
    }

    /// The last word of each page's entry.
    fn entries(&self, process: &Process) -> Option<Vec<u64>> {
        let size = CHUNK / self.page * ENTRY_WORDS as u64 * WORD;
        let words = process.words(self.map..self.map + size)?;
        let entries = words.as_chunks::<ENTRY_WORDS>().0.iter();
        Some(entries.map(|&[.., bits]| bits).collect())
    }

    /// Returns the resident bytes that could not be read.
    pub fn report(&self, process: &Process, heap: &mut Heap<impl Sink>, slab: &mut Slab) -> u64 {
        let Some(entries) = self.entries(process) else {
            return process.resident_bytes(self.range());
        };
        let mut at = self.start + self.header_pages as u64 * self.page;
        heap.metadata(self.start..at);
        let mut skipped = 0;
        // The pages of a small run all hold its address, and only a large run's first has a size.
        let is_same_run = |&a: &u64, &b: &u64| match a & (ALLOCATED | LARGE) {
            ALLOCATED => a == b,
            0 | LARGE => b & ALLOCATED == 0,
            _ => b == ALLOCATED | LARGE,
        };
        for run in entries[self.header_pages..].chunk_by(is_same_run) {
            let range = at..at + run.len() as u64 * self.page;
            at = range.end;
            let (bits, value) = (run[0], run[0] & !FLAGS);
            if bits & ALLOCATED == 0 {
                heap.free(range);
            } else if bits & LARGE != 0 && value == range.size() {
                heap.live(range);
            } else if bits & LARGE == 0
                && Address(value) == range.start
                && let Some(first) = read_run_at_rest(process, &range, slab)
            {
                heap.metadata(range.start..first);
                slab.report(heap);
            } else {
                skipped += process.resident_bytes(range);
            }
        }
        skipped
    }
}

fn read_run_at_rest(process: &Process, run: &Range<Address>, slab: &mut Slab) -> Option<Address> {
    (0..=RETRIES).find_map(|attempt| {
        if attempt > 0 {
            process.refresh();
        }
        read_run(process, run, slab)
    })
}

/// Fills `slab`, and returns its first block. The blocks that the run's bin describes must end
/// with the run, and its bitmap must agree with its count.
fn read_run(process: &Process, run: &Range<Address>, slab: &mut Slab) -> Option<Address> {
    const BITMAP: u64 = 4 * WORD;
    let [_, _, bin, counts] = process.record(run.start)?;
    let [_, _, size, blocks, first] = process.record(Address(bin))?;
    let (blocks, first) = (blocks & 0xffff_ffff, first & 0xffff_ffff);
    let fills = size.checked_mul(blocks)?.checked_add(first)? == run.size();
    (fills && size > 0 && first >= BITMAP + blocks.div_ceil(8)).then_some(())?;
    slab.begin(run.start + first, size, blocks);
    let mut free = 0;
    for word in 0..blocks.div_ceil(32) {
        let mut bits = process.u32(run.start + BITMAP + 4 * word)?;
        while bits != 0 {
            slab.set(32 * word + u64::from(bits.trailing_zeros()), Use::Free);
            bits &= bits - 1;
            free += 1;
        }
    }
    (free == counts >> 32).then_some(run.start + first)
}
