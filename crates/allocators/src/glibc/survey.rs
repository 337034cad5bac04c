//! Works out an arena's fastbins from one pass in address order.
//!
//! It takes every small chunk whose first word reads as a link, then drops those that neither a bin
//! nor another such chunk leads to, until none is left to drop. Copying the heap is half the cost,
//! so it also notes where chunks begin, and the walk need not copy them again.

use super::arenas::{Arena, Segment};
use super::caches::Links;
use super::chunk_set::ChunkSet;
use super::chunks::{
    ALIGNMENT, FLAGS, HEADER, PREVIOUS_IN_USE, SMALLEST_CHUNK, Step, impossible_bits, step,
};
use super::fastbins::LARGEST_FAST_CHUNK;
use super::link_counts::LinkCounts;
use ptally_process::{Address, Process, Runs};
use std::ops::Range;

const PAGE: u64 = 4096;
/// Read at once, and small enough to stay in the processor's cache.
const WINDOW: u64 = 32 * PAGE;
const PLACES: usize = (WINDOW / ALIGNMENT) as usize;

/// Rows of chunks that all look used, and whose first words point into no file.
#[derive(Default)]
pub(super) struct Rows {
    /// Ascending. Each runs from its first chunk to the chunk after its last.
    ranges: Vec<Range<Address>>,
    /// Those chunks, and all between.
    pub starts: ChunkSet,
}

impl Rows {
    /// The end of the row that has a chunk at `at`.
    #[inline]
    pub fn end_of(&self, at: Address) -> Option<Address> {
        let row = (self.ranges).get(self.ranges.partition_point(|row| row.end <= at))?;
        (row.start <= at && self.starts.contains(at)).then_some(row.end)
    }

    fn add(&mut self, row: Range<Address>) {
        let index = self.ranges.partition_point(|other| other.start < row.start);
        match self.ranges[..index].last_mut() {
            Some(before) if before.end == row.start => before.end = row.end,
            _ => self.ranges.insert(index, row),
        }
    }
}

/// The addresses of mapped files, where a first word may find its class.
struct Files {
    runs: Runs,
    /// By megabyte, folded: whether any is there.
    filter: Box<[bool; Self::FOLD]>,
}

impl Files {
    const FOLD: usize = 1 << 14;

    fn of(process: &Process) -> Self {
        let files = || {
            (process.regions().iter())
                .filter(|it| it.is_file())
                .map(|it| it.range())
        };
        let mut filter = Box::new([false; Self::FOLD]);
        for file in files() {
            for megabyte in (file.start.0 >> 20..=file.end.0 >> 20).take(Self::FOLD) {
                filter[megabyte as usize % Self::FOLD] = true;
            }
        }
        Self {
            runs: files().collect(),
            filter,
        }
    }

    #[inline]
    fn hold(&self, word: u64) -> bool {
        self.filter[(word >> 20) as usize % Self::FOLD] && self.runs.run_at(Address(word)).is_some()
    }
}

/// The chunks of some pages.
struct Window {
    bytes: Vec<u8>,
    /// Those that may be members: each one's place in units of the alignment, and its link.
    found: Box<[(u64, Address); PLACES / 2]>,
    count: usize,
    starts: [u64; PLACES / 64],
    is_row: bool,
}

impl Window {
    /// Passes over the chunks from `start` on that end within the window, and returns the next one.
    /// Members lie at random among blocks in use, so nothing here branches on which it is.
    fn read(
        &mut self,
        links: &Links,
        segment: &Segment,
        start: Address,
        bounds: &Range<Address>,
        files: &Files,
    ) -> Option<Address> {
        let (page, resident) = (
            start.align_down(PAGE),
            links.process.resident().run_at(start)?,
        );
        let end = (page + WINDOW).min(resident.end).min(segment.chunks.end);
        let bytes = &mut self.bytes[..(end - page) as usize];
        links
            .process
            .read(start, &mut bytes[(start - page) as usize..])?;
        let pairs: &[[u8; HEADER as usize]] = bytes.as_chunks().0;
        let words_at = |place: u64| {
            let pair = u128::from_le_bytes(*pairs.get(place as usize)?);
            Some((pair as u64, (pair >> 64) as u64))
        };
        let (impossible, span) = (impossible_bits(segment.kind), bounds.end - bounds.start);
        let (mut place, mut count, mut is_row) = ((start - page) / ALIGNMENT, 0, true);
        let (mut field, mut all_fields) = (words_at(place)?.1, PREVIOUS_IN_USE);
        self.starts.fill(0);
        loop {
            self.starts[place as usize / 64 % (PLACES / 64)] |= 1 << (place % 64);
            let (size, next) = (field & !FLAGS, place + field / ALIGNMENT);
            let (Some((_, next_field)), Some((first_word, _))) =
                (words_at(next), words_at(place + 1))
            else {
                break;
            };
            if field & impossible != 0 || size < SMALLEST_CHUNK {
                break;
            }
            let link = links.unmask(page + (place + 1) * ALIGNMENT, first_word);
            let is_inside = link.0.wrapping_sub(bounds.start.0) < span;
            let may_be_link = link.is_null() | (is_inside & link.is_aligned(ALIGNMENT));
            let may_be_fast = (size <= LARGEST_FAST_CHUNK) & (next_field & PREVIOUS_IN_USE != 0);
            self.found[count % (PLACES / 2)] = (place, link);
            count += usize::from(may_be_link & may_be_fast);
            all_fields &= next_field;
            is_row = is_row && !files.hold(first_word);
            (place, field) = (next, next_field);
        }
        (self.count, self.is_row) = (count, is_row && all_fields != 0);
        Some(page + place * ALIGNMENT)
    }
}

/// The chunks that look like members, and how many of them lead to each chunk.
pub(super) struct Survey {
    candidates: ChunkSet,
    /// The candidates whose link is the end of a list.
    ending: ChunkSet,
    led_to: LinkCounts,
}

impl Survey {
    /// `None` if the chain of chunks is broken.
    pub fn take(links: &Links, arena: &Arena, rows: &mut Rows) -> Option<Self> {
        let ranges = || arena.segments.iter().map(|segment| segment.chunks.clone());
        let bounds = ranges().map(|it| it.start).min()?..ranges().map(|it| it.end).max()?;
        let mut survey = Self {
            candidates: ChunkSet::default(),
            ending: ChunkSet::default(),
            led_to: LinkCounts::new(&bounds, ranges()),
        };
        let files = Files::of(links.process);
        let mut window = Window {
            bytes: vec![0; WINDOW as usize],
            found: Box::new([(0, Address::NULL); _]),
            count: 0,
            starts: [0; _],
            is_row: false,
        };
        for segment in &arena.segments {
            // After a large chunk, a window would likely be read for nothing.
            let (mut at, mut is_among_small) = (segment.chunks.start, true);
            while at + HEADER < segment.chunks.end {
                if is_among_small
                    && let Some(next) = window.read(links, segment, at, &bounds, &files)
                {
                    let (page, start) = (at.align_down(PAGE), std::mem::replace(&mut at, next));
                    survey.consider_all(page, &window.found[..window.count]);
                    if window.is_row && start < at {
                        rows.starts.insert_pages(page, &window.starts);
                        rows.add(start..at);
                    }
                    if at - start > WINDOW / 2 || at + HEADER >= segment.chunks.end {
                        continue;
                    }
                }
                let size = match step(links.process, at, segment.chunks.end, segment.kind) {
                    Step::InUse(size @ ..=LARGEST_FAST_CHUNK) => {
                        if let Some(link) = links.next(at, 0) {
                            let found = (at % PAGE / ALIGNMENT, link.unwrap_or_default());
                            survey.consider_all(at.align_down(PAGE), &[found]);
                        }
                        size
                    }
                    Step::InUse(size) | Step::Free(size) | Step::Top(size) => size,
                    Step::Fence if at + 2 * HEADER >= segment.chunks.end => break,
                    Step::Fence | Step::Broken => return None,
                };
                (at, is_among_small) = (at + size, size < PAGE);
            }
        }
        Some(survey)
    }

    fn consider_all(&mut self, page: Address, found: &[(u64, Address)]) {
        let mut candidates = [0; PLACES / 64];
        for &(place, link) in found {
            if link.is_null() {
                self.ending.insert(page + place * ALIGNMENT);
            } else if !self.led_to.add(link) {
                continue;
            }
            candidates[place as usize / 64 % (PLACES / 64)] |= 1 << (place % 64);
        }
        self.candidates.insert_pages(page, &candidates);
    }

    /// Adds to `fast` the lists that begin at `heads`.
    pub fn mark_members(self, links: &Links, heads: &[Address], fast: &mut ChunkSet) {
        let Self {
            mut candidates,
            ending,
            mut led_to,
        } = self;
        heads.iter().for_each(|&head| _ = led_to.add(head));
        led_to.settle();
        let mut orphans = ChunkSet::default();
        orphans.add_filtered(&candidates, |at| !(led_to.word(at) | ending.word(at)));
        for first in orphans.iter() {
            let mut orphan = Some(first);
            while let Some(chunk) =
                orphan.filter(|&it| candidates.contains(it) && !ending.contains(it))
            {
                candidates.remove(chunk);
                orphan = (links.next(chunk, 0).flatten()).filter(|&next| led_to.take_back(next));
            }
        }
        drop(orphans);
        fast.add_filtered(&candidates, |at| led_to.word(at));
    }
}
