//! mimalloc 3, which has no segments: pages lie directly in arenas, and a page map lists them.

use super::page::{Page, SLICE_SIZE};
use super::record::Layout;
use crate::scan;
use ptally_process::{Address, AddressRange, Module, Process, Runs};
use std::collections::BTreeSet;
use std::ops::Range;

const ARENA_ALIGNMENT: u64 = 4 << 20;
const SMALLEST_ARENA: u64 = 32 << 20;
const HUGE_PAGE: u64 = 2 << 20;
const HEADER_WORDS: usize = 24;
/// In later releases each such stretch of an arena begins with a record for each of its slices,
/// and the arena's header follows the first stretch's.
const STRETCH: u64 = 256 << 20;
const RECORDS_SIZE: u64 = 128 * (STRETCH / SLICE_SIZE);
/// The page map's root has an entry for each leaf, and a leaf one for each slice.
const LEAF_SIZE: u64 = 8 << 13;
const LEAF_REACH: u64 = SLICE_SIZE << 13;
const ROOT_SIZE: u64 = 8 * ((1 << 47) / LEAF_REACH);

pub(super) struct Arena {
    pub range: Range<Address>,
    /// The end of the slices that its own tables take.
    pub header_end: Address,
    /// Whether it is laid out in stretches.
    has_stretches: bool,
    /// The address of a variable of the copy of mimalloc that it belongs to.
    pub variable: Option<Address>,
    /// The bitmap of the free slices that wait to be given back.
    purge_bitmap: Option<Address>,
    /// The bitmap of the slices where a page starts.
    page_bitmap: Option<Address>,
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
        let slices_near =
            |at: Address| (at.align_up(SLICE_SIZE)..at + ARENA_ALIGNMENT).every(SLICE_SIZE);
        let mut starts: BTreeSet<Address> =
            scan::resident_boundaries(process, ARENA_ALIGNMENT).collect();
        starts.extend(large.flat_map(|region| slices_near(region.start)));
        let after_records = scan::resident_boundaries(process, RECORDS_SIZE);
        let after_records = after_records.filter(|&at| at % STRETCH == RECORDS_SIZE);
        starts.extend(after_records.map(|header| header - RECORDS_SIZE));
        let mut arenas = Vec::new();
        while let Some(start) = starts.pop_first() {
            if let Some(arena) =
                Self::read(process, start).or_else(|| Self::read_in_stretches(process, start))
            {
                starts = starts.split_off(&arena.range.end);
                starts.extend(slices_near(arena.range.end));
                arenas.push(arena);
            }
        }
        arenas
    }

    /// An arena begins with the address and size of its mapping. Its counts of slices follow, and
    /// later the addresses of four bitmaps.
    fn read(process: &Process, start: Address) -> Option<Self> {
        let words: [u64; HEADER_WORDS] = process.record(start)?;
        let [base, size, ..] = words;
        (start.offset_from(Address(base))? < SMALLEST_ARENA && size >= SMALLEST_ARENA)
            .then_some(())?;
        let (range, header_end) = words[2..].windows(2).find_map(|counts| {
            let bytes = counts[0].checked_mul(SLICE_SIZE)?;
            let fits =
                size.checked_sub(bytes)? <= SMALLEST_ARENA && (1..counts[0]).contains(&counts[1]);
            let range = start..start.checked_add(bytes)?;
            (fits && process.is_mapped(range.clone()))
                .then(|| (range, start + counts[1] * SLICE_SIZE))
        })?;
        Some(Self::new(process, range, header_end, words.map(Address)))
    }

    /// A header that follows the records has the arena's address, and then the counts of slices.
    fn read_in_stretches(process: &Process, start: Address) -> Option<Self> {
        start.is_aligned(STRETCH).then_some(())?;
        let words: [u64; HEADER_WORDS] = process.record(start + RECORDS_SIZE)?;
        let [_, _, _, _, _, own_start, slices, own_slices, ..] = words;
        (Address(own_start) == start
            && (RECORDS_SIZE / SLICE_SIZE + 1..slices).contains(&own_slices))
        .then_some(())?;
        let range = start..start.checked_add(slices.checked_mul(SLICE_SIZE)?)?;
        process.is_mapped(range.clone()).then(|| Self {
            has_stretches: true,
            ..Self::new(
                process,
                range,
                start + own_slices * SLICE_SIZE,
                words.map(Address),
            )
        })
    }

    fn new(
        process: &Process,
        range: Range<Address>,
        header_end: Address,
        header: [Address; HEADER_WORDS],
    ) -> Self {
        let is_table = |word: &Address| (range.start + 8..header_end).contains(word);
        let bitmaps = header[2..]
            .windows(4)
            .find(|words| words.iter().all(is_table));
        let in_module = |word: &Address| process.module_at(*word).is_some();
        Self {
            purge_bitmap: bitmaps.map(|bitmaps| bitmaps[3]),
            // The bitmaps follow one another, and this is the next one that the header names.
            page_bitmap: bitmaps
                .and_then(|bitmaps| bitmaps[3].checked_add(bitmaps[3].offset_from(bitmaps[2])?))
                .filter(|next| is_table(next) && header.contains(next)),
            variable: header[2..].iter().copied().find(in_module),
            has_stretches: false,
            range,
            header_end,
        }
    }

    /// Whether the slice at `start` holds the arena's own tables.
    pub fn is_table(&self, start: Address) -> bool {
        start < self.header_end || self.has_stretches && start % STRETCH < RECORDS_SIZE
    }

    /// The bits of `bitmap`, one for each slice.
    fn bits(&self, process: &Process, bitmap: Option<Address>) -> Option<Vec<u64>> {
        const BITS_OFFSET: u64 = 128;
        let length = (self.range.size() / SLICE_SIZE).div_ceil(64) * 8;
        process.words(bitmap? + BITS_OFFSET..bitmap? + BITS_OFFSET + length)
    }

    /// Whether it is known to hold no page.
    pub fn is_empty(&self, process: &Process) -> bool {
        (self.bits(process, self.page_bitmap)).is_some_and(|bits| bits.iter().all(|&w| w == 0))
    }

    /// The resident bytes of the slices that wait to be given back, and were not taken `in_use` again.
    pub fn purgeable(&self, process: &Process, in_use: &Runs) -> u64 {
        let bits = self.bits(process, self.purge_bitmap).unwrap_or_default();
        // Releases with stretches purge only whole huge pages, where the kernel gives those.
        let mut regions = process.regions_in(self.range.clone()).iter();
        let step = match self.has_stretches && regions.any(|region| region.huge > 0) {
            true => HUGE_PAGE / SLICE_SIZE,
            false => 1,
        };
        let waits = |slice: u64| bits[slice as usize / 64] >> (slice % 64) & 1 == 1;
        (0..bits.len() as u64 * 64)
            .step_by(step as usize)
            .map(|first| first..first + step)
            .filter(|slices| slices.clone().all(waits))
            .flatten()
            .map(|slice| self.range.start + slice * SLICE_SIZE)
            .filter(|&start| in_use.run_at(start).is_none())
            .map(|start| process.resident_bytes(start..start + SLICE_SIZE))
            .sum()
    }
}

/// The pages in use, and the tables that list them.
#[derive(Default)]
pub(super) struct PageMap {
    /// Each page with the address of its record, in ascending order.
    pub pages: Vec<(Page, Address)>,
    pub tables: Runs,
    pub layout: Layout,
}

impl PageMap {
    /// The root is at or just after the target of the word in a module's data that leads, through
    /// the entries for `arena`, to a page in `arena`.
    pub fn find(process: &Process, arena: &Arena, module: Option<&Module>) -> Option<Self> {
        const ENTRIES_TRIED: usize = 8;
        /// Later releases put a few words and a lock before the root.
        const LONGEST_HEADER: u64 = 128;
        let first = arena.range.start.align_down(LEAF_REACH);
        let layout_at = |root: Address| {
            let leaf = process.address(root + first / LEAF_REACH * 8)?;
            scan::is_pointer(process, leaf).then_some(())?;
            Layout::ALL.into_iter().find(|&layout| {
                let pages = entries(process, layout, leaf, first).take(ENTRIES_TRIED);
                pages.flatten().any(|(page, _)| page.looks_sound())
            })
        };
        let modules = module.map_or(process.modules(), std::slice::from_ref);
        let words = (modules.iter()).flat_map(|module| scan::data_words(process, module));
        let (start, root, layout) = (words.map(|(_, word)| Address(word)))
            .filter(|&word| {
                word.is_aligned(64) && process.region_at(word).is_some_and(|r| r.is_anonymous())
            })
            .find_map(|start| {
                let mut roots = (start..start + LONGEST_HEADER + 1).every(8);
                roots.find_map(|root| Some((start, root, layout_at(root)?)))
            })?;
        let mut pages: Vec<(Page, Address)> = Vec::new();
        let mut tables = Vec::from_iter(std::iter::once(
            start..(root + ROOT_SIZE).align_up(process.page_size()),
        ));
        for (slot, leaf) in scan::pointers(process, root..root + ROOT_SIZE)
            .filter(|&(_, leaf)| scan::is_pointer(process, leaf))
        {
            tables.push(leaf..leaf + LEAF_SIZE);
            for (page, record) in entries(
                process,
                layout,
                leaf,
                Address((slot - root) / 8 * LEAF_REACH),
            )
            .flatten()
            {
                if !layout.is_freed(process, &page, record)
                    && pages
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
            layout,
        })
    }
}

/// For each entry of a leaf that is set, the page that starts in that entry's slice, if one does.
fn entries<'p>(
    process: &'p Process,
    layout: Layout,
    leaf: Address,
    first: Address,
) -> impl Iterator<Item = Option<(Page, Address)>> + use<'p> {
    // 3.0 leaves the entries of freed pages set, also once their records are purged.
    let is_there = |&(_, record): &(Address, Address)| process.record(record) != Some([0; 10]);
    scan::pointers(process, leaf..leaf + LEAF_SIZE)
        .filter(is_there)
        .map(move |(entry, record)| {
            let slice = first + (entry - leaf) / 8 * SLICE_SIZE;
            Some((
                layout
                    .read_page(process, record)
                    .filter(|page| page.slices.start == slice)?,
                record,
            ))
        })
}
