//! mimalloc 2's segments: 32 MiB, aligned, cut into slices whose records follow the header.

use super::page::{LIST_FLAGS, Page, SLICE_SIZE};
use ptally_process::{Address, AddressRange, Process};
use std::ops::Range;

pub(super) const SEGMENT_SIZE: u64 = 32 << 20;
const SLICES: u64 = SEGMENT_SIZE / SLICE_SIZE;
/// The header's counts follow two commit masks, at an offset that depends on the release.
const COUNTS: Range<u64> = 160..400;

/// The ways in which releases lay out a slice's record.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    V2_0,
    /// As 2.0, but the first block lies at another offset.
    V2_1,
    /// As 2.1, with the fields that free-threaded CPython adds at the end.
    CPython,
    /// The record holds the first block's address.
    V2_1Later,
}

impl Layout {
    const ALL: [Self; 4] = [Self::V2_1Later, Self::V2_0, Self::V2_1, Self::CPython];

    pub fn name(self) -> &'static str {
        match self {
            Self::V2_0 => "mimalloc 2.0",
            Self::V2_1 | Self::CPython => "mimalloc 2.1",
            Self::V2_1Later => "mimalloc 2.1 or later",
        }
    }

    fn record_size(self) -> u64 {
        match self {
            Self::V2_0 | Self::V2_1 => 80,
            Self::V2_1Later | Self::CPython => 96,
        }
    }

    /// The layout under which the most pages' counts and free lists fit their blocks.
    pub fn vote(process: &Process, segments: &[Segment]) -> Option<Self> {
        const VOTERS: usize = 8;
        let votes = |layout: Self| {
            let read = segments
                .iter()
                .filter(|segment| segment.thread != 0)
                .chain(segments);
            let votes = read.take(VOTERS).map(|it| it.sound_pages(process, layout));
            votes.sum::<usize>()
        };
        let (most, winner) = Self::ALL
            .map(|layout| (votes(layout), layout))
            .into_iter()
            .rev()
            .max_by_key(|v| v.0)?;
        (most > 0).then_some(winner)
    }
}

pub(super) struct Segment {
    pub range: Range<Address>,
    /// The end of the slices that the header takes.
    pub header_end: Address,
    /// The owner's id; 0 once it has ended or has freed the segment, and all ones if it is in swap.
    pub thread: u64,
    /// The address of the header's counts.
    counts: Address,
    records: Address,
}

/// Consecutive slices.
pub(super) enum Run {
    Page(Page),
    Free(Range<Address>),
    /// Its record is corrupt or changing.
    Torn(Range<Address>),
}

impl Segment {
    /// Recognises a header by its counts of slices, which the first slice's record repeats.
    pub fn read(process: &Process, start: Address) -> Option<Self> {
        const MOST_HEADER_SLICES: u64 = 4;
        (start + COUNTS.start..start + COUNTS.end)
            .every(8)
            .find_map(|counts| {
                let [slices, header_slices, kind, entries, thread, first] =
                    process.record(counts)?;
                let is_huge = kind as u32 == 1;
                // A hardened build keeps the last slice for a guard.
                let is_header = (1..=MOST_HEADER_SLICES).contains(&header_slices)
                    && first == header_slices
                    && header_slices < slices
                    && (is_huge || (kind as u32 == 0 && slices == SLICES))
                    && slices.min(SLICES).wrapping_sub(entries) <= 1;
                let range = start..start.checked_add(slices.checked_mul(SLICE_SIZE)?)?;
                (is_header && process.is_mapped(range.clone())).then(|| Self {
                    header_end: start + header_slices * SLICE_SIZE,
                    range,
                    thread,
                    counts,
                    records: counts + 40,
                })
            })
    }

    /// Recognises a segment whose first page is in swap, by the records on its later pages.
    pub fn without_header(process: &Process, start: Address) -> Option<Self> {
        const PAGES_TO_TRUST: usize = 2;
        let range = process.mapped(start, SEGMENT_SIZE)?;
        let segments = (start + COUNTS.start..start + COUNTS.end)
            .every(8)
            .map(|counts| Self {
                range: range.clone(),
                header_end: start + SLICE_SIZE,
                thread: u64::MAX,
                counts,
                records: counts + 40,
            });
        let with_votes = |segment: Self| {
            let votes = Layout::ALL.map(|layout| segment.sound_pages(process, layout));
            (votes.into_iter().max().unwrap_or(0), segment)
        };
        let (votes, segment) = segments.map(with_votes).max_by_key(|(votes, _)| *votes)?;
        (votes >= PAGES_TO_TRUST).then_some(segment)
    }

    fn sound_pages(&self, process: &Process, layout: Layout) -> usize {
        let is_sound = |run: &&Run| matches!(run, Run::Page(page) if page.looks_sound());
        self.runs(process, layout).iter().filter(is_sound).count()
    }

    /// Whether free slices wait for their delayed return to the kernel. For the earlier layouts.
    pub fn has_purge_pending(&self, process: &Process) -> bool {
        const DEADLINE_BEFORE_COUNTS: u64 = 184;
        process
            .u64(self.counts - DEADLINE_BEFORE_COUNTS)
            .is_some_and(|deadline| deadline != 0)
    }

    /// All that follows the header, in order.
    pub fn runs(&self, process: &Process, layout: Layout) -> Vec<Run> {
        let mut runs = Vec::new();
        let mut at = self.header_end;
        // Only a huge block lies past the last record, and it starts before it.
        let described = self.range.end.min(self.range.start + SEGMENT_SIZE);
        while at < described {
            let run = self
                .run_at(process, layout, at)
                .unwrap_or(Run::Torn(at..at + SLICE_SIZE));
            let (Run::Free(slices) | Run::Torn(slices) | Run::Page(Page { slices, .. })) = &run;
            at = slices.end;
            runs.push(run);
        }
        runs
    }

    pub fn run_at(&self, process: &Process, layout: Layout, start: Address) -> Option<Run> {
        let record = self.records + (start - self.range.start) / SLICE_SIZE * layout.record_size();
        let words: [u64; 9] = process.record(record)?;
        let [count, sizes, free, ..] = words;
        // A count with a high half is a later slice's offset from the first of its run.
        let end = start + u64::from(u32::try_from(count).ok().filter(|&n| n > 0)?) * SLICE_SIZE;
        let slices = start..end.min(self.range.end);
        let (used, block_size, local_free, remote, heap) = match layout {
            Layout::V2_0 | Layout::V2_1 | Layout::CPython => (
                words[3] & 0xffff_ffff,
                words[3] >> 32,
                words[4],
                words[5],
                words[6],
            ),
            Layout::V2_1Later => (words[4] & 0xffff, words[5], words[3], words[7], words[8]),
        };
        if block_size == 0 {
            return Some(Run::Free(slices));
        }
        let first_block = match (layout, block_size) {
            (Layout::V2_1Later, _) => Address(words[6]),
            (Layout::V2_0, ..=1024) => start + 384,
            (Layout::V2_1 | Layout::CPython, ..=64) => start + 3 * block_size,
            (Layout::V2_1 | Layout::CPython, ..=512) => start + block_size,
            _ => start,
        };
        let (capacity, reserved) = ((sizes >> 16) & 0xffff, (sizes >> 32) & 0xffff);
        let room = slices
            .contains(&first_block)
            .then(|| slices.end - first_block)?;
        // The size of a block of 2 GiB or more does not fit the earlier records.
        let block_size = if block_size >= 2 << 30 {
            room
        } else {
            block_size
        };
        (used <= capacity && capacity <= reserved && reserved <= room / block_size).then_some(
            Run::Page(Page {
                slices,
                first_block,
                block_size,
                capacity,
                reserved,
                used,
                free_lists: [free, local_free].map(Address),
                holds_tables: false,
                remote_list: Address(remote & !LIST_FLAGS),
                heap: Address(heap),
            }),
        )
    }
}
