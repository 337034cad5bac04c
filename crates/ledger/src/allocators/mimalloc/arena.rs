//! mimalloc 3, which has no segments: pages lie directly in arenas, and a page map lists them.

use super::page::{LIST_FLAGS, Page, SLICE_SIZE};
use crate::allocators::scan;
use crate::{Process, Runs};
use std::collections::BTreeSet;
use std::ops::Range;

const ARENA_ALIGNMENT: u64 = 4 << 20;
const SMALLEST_ARENA: u64 = 32 << 20;
const HEADER_WORDS: usize = 24;
/// The page map's root has an entry for each leaf, and a leaf one for each slice.
const LEAF_SIZE: u64 = 8 << 13;
const LEAF_REACH: u64 = SLICE_SIZE << 13;
const ROOT_SIZE: u64 = 8 * ((1 << 47) / LEAF_REACH);

pub(super) struct Arena {
    pub range: Range<u64>,
    /// The end of the slices that its own tables take.
    pub header_end: u64,
    /// The bitmap of the free slices that wait to be given back.
    purge_bitmap: Option<u64>,
}

impl Arena {
    /// Some releases align an arena to a slice only. It then lies near the start of a large region
    /// or the end of another arena, after any small mappings that the kernel merged with it.
    pub fn find_all(process: &Process) -> Vec<Self> {
        const LARGE_REGION: u64 = 128 << 20;
        let large = process
            .regions()
            .iter()
            .filter(|r| r.is_anonymous() && r.resident > 0 && r.size() >= LARGE_REGION);
        let slices_near = |at: u64| {
            (at.next_multiple_of(SLICE_SIZE)..at + ARENA_ALIGNMENT).step_by(SLICE_SIZE as usize)
        };
        let mut starts: BTreeSet<u64> =
            scan::resident_boundaries(process, ARENA_ALIGNMENT).collect();
        starts.extend(large.flat_map(|region| slices_near(region.start)));
        let mut arenas = Vec::new();
        while let Some(start) = starts.pop_first() {
            if let Some(arena) = Self::read(process, start) {
                starts = starts.split_off(&arena.range.end);
                starts.extend(slices_near(arena.range.end));
                arenas.push(arena);
            }
        }
        arenas
    }

    /// An arena begins with the address and size of its mapping. Its counts of slices follow, and
    /// later the addresses of four bitmaps.
    fn read(process: &Process, start: u64) -> Option<Self> {
        let words: [u64; HEADER_WORDS] = scan::fields(process, start)?;
        let [base, size, ..] = words;
        (start.checked_sub(base)? < SMALLEST_ARENA && size >= SMALLEST_ARENA).then_some(())?;
        let (range, header_end) = words[2..].windows(2).find_map(|counts| {
            let bytes = counts[0].checked_mul(SLICE_SIZE)?;
            let fits =
                size.checked_sub(bytes)? <= SMALLEST_ARENA && (1..counts[0]).contains(&counts[1]);
            let range = start..start.checked_add(bytes)?;
            (fits && process.is_mapped(range.clone()))
                .then(|| (range, start + counts[1] * SLICE_SIZE))
        })?;
        let is_table = |word: &u64| (start + 8..header_end).contains(word);
        let bitmaps = words[2..]
            .windows(4)
            .find(|words| words.iter().all(is_table));
        Some(Self {
            range,
            header_end,
            purge_bitmap: bitmaps.map(|bitmaps| bitmaps[3]),
        })
    }

    /// The resident bytes of the slices that wait to be given back, and were not taken `in_use` again.
    pub fn purgeable(&self, process: &Process, in_use: &Runs) -> u64 {
        const BITS_OFFSET: u64 = 128;
        let length = ((self.range.end - self.range.start) / SLICE_SIZE).div_ceil(64) * 8;
        let bits = self
            .purge_bitmap
            .and_then(|at| process.words(at + BITS_OFFSET..at + BITS_OFFSET + length));
        let bits = bits.unwrap_or_default();
        (0..bits.len() as u64 * 64)
            .filter(|slice| bits[*slice as usize / 64] >> (slice % 64) & 1 == 1)
            .map(|slice| self.range.start + slice * SLICE_SIZE)
            .filter(|&start| in_use.run_at(start).is_none())
            .map(|start| process.resident_bytes(start..start + SLICE_SIZE))
            .sum()
    }
}

/// The pages in use, and the tables that list them.
pub(super) struct PageMap {
    /// Each page with the address of its record, in ascending order.
    pub pages: Vec<(Page, u64)>,
    pub tables: Runs,
}

impl PageMap {
    /// The root is the target of the word in a module's data that leads, through the entries for
    /// `arena`, to a page in `arena`.
    pub fn find(process: &Process, arena: &Arena) -> Option<Self> {
        const ENTRIES_TRIED: usize = 8;
        let first = arena.range.start / LEAF_REACH * LEAF_REACH;
        let is_root = |root: &u64| {
            let leaf = process
                .u64(root + first / LEAF_REACH * 8)
                .filter(|&leaf| scan::is_pointer(process, leaf));
            let pages = leaf
                .into_iter()
                .flat_map(|leaf| entries(process, leaf, first).take(ENTRIES_TRIED));
            pages.flatten().any(|(page, _)| page.looks_sound())
        };
        let words = process
            .modules()
            .iter()
            .flat_map(|module| scan::data_words(process, module));
        let root = (words.map(|(_, word)| word))
            .filter(|&word| {
                word.is_multiple_of(64) && process.region_at(word).is_some_and(|r| r.is_anonymous())
            })
            .find(is_root)?;
        let mut pages: Vec<(Page, u64)> = Vec::new();
        let mut tables = Vec::from_iter(std::iter::once(root..root + ROOT_SIZE));
        for (slot, leaf) in scan::set_words(process, root..root + ROOT_SIZE)
            .filter(|&(_, leaf)| scan::is_pointer(process, leaf))
        {
            tables.push(leaf..leaf + LEAF_SIZE);
            for (page, record) in entries(process, leaf, (slot - root) / 8 * LEAF_REACH).flatten() {
                if pages
                    .last()
                    .is_none_or(|(last, _)| last.slices.end <= page.slices.start)
                {
                    pages.push((page, record));
                }
            }
        }
        Some(Self {
            pages,
            tables: tables.into_iter().collect(),
        })
    }
}

/// For each entry of a leaf that is set, the page that starts in that entry's slice, if one does.
fn entries<'p>(
    process: &'p Process,
    leaf: u64,
    first: u64,
) -> impl Iterator<Item = Option<(Page, u64)>> + use<'p> {
    scan::set_words(process, leaf..leaf + LEAF_SIZE).map(move |(entry, record)| {
        let slice = first + (entry - leaf) / 8 * SLICE_SIZE;
        Some((
            read_page(process, record).filter(|page| page.slices.start == slice)?,
            record,
        ))
    })
}

pub(super) fn read_page(process: &Process, record: u64) -> Option<Page> {
    let [
        _,
        free,
        counts,
        local_free,
        remote,
        block_size,
        first_block,
        heap,
        later_heap,
    ] = scan::fields(process, record)?;
    let [used, capacity, reserved] = [0, 16, 32].map(|shift| (counts >> shift) & 0xffff);
    let end = first_block.checked_add(block_size.checked_mul(reserved)?)?;
    let slices = first_block / SLICE_SIZE * SLICE_SIZE..end.checked_next_multiple_of(SLICE_SIZE)?;
    let is_sound = first_block < end
        && used <= capacity
        && capacity <= reserved
        && process.is_mapped(slices.clone());
    is_sound.then(|| Page {
        slices,
        first_block,
        block_size,
        capacity,
        reserved,
        used,
        free_lists: [free, local_free],
        remote_list: remote & !LIST_FLAGS,
        // Before 3.2 a word of flags comes first.
        heap: if heap == 0 || scan::is_pointer(process, heap) {
            heap
        } else {
            later_heap
        },
    })
}
