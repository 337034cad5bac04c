//! jemalloc's thread caches: for each size class a bin, which is a stack of freed blocks.
//!
//! The stacks of one cache lie end to end in one block, which is how a run of bins is recognised.

use super::base::BaseBlock;
use super::extent::Release;
use crate::scan;
use crate::slab::{Marks, Use};
use ptally_process::{Address, AddressRange, Module, Process, Runs};
use rustc_hash::FxHashSet;
use std::ops::Range;

const BIN_SIZE: u64 = 24;
/// So many stacks that lie end to end are a cache's.
const FEWEST_BINS: usize = 4;
const MOST_BINS: u64 = 256;
const MOST_CACHES: usize = 1 << 16;
/// An arena, with the head of its list of caches, lies this near the start of its first block.
const ARENA_REACH: u64 = 64 << 10;

pub(super) fn read(
    process: &Process,
    module: Option<&Module>,
    release: Release,
    blocks: &[BaseBlock],
) -> Marks {
    let mut reader = Reader {
        process,
        release,
        marks: Marks::default(),
        seen: FxHashSet::default(),
    };
    // Arenas list their caches, explicit ones too, but only in builds that keep statistics.
    let tables: Runs = blocks.iter().map(|block| block.range.clone()).collect();
    let mut listed = FxHashSet::default();
    for BaseBlock { range, .. } in blocks.iter().filter(|block| block.is_first) {
        let words = scan::pointers(process, range.start..range.start + ARENA_REACH);
        for (_, mut link) in words.filter(|&(_, word)| tables.run_at(word).is_none()) {
            while scan::is_pointer(process, link)
                && listed.len() < MOST_CACHES
                && listed.insert(link)
            {
                let Some(next) = reader.listed_cache(link) else {
                    break;
                };
                link = next;
            }
        }
    }
    let mut areas = Vec::new();
    if reader.seen.is_empty() || process.has_swap() {
        areas.extend(scan::thread_areas(process));
    }
    // What was listed may be another copy's.
    areas.extend(
        module
            .iter()
            .flat_map(|module| scan::late_thread_areas(process, module)),
    );
    for area in areas {
        for (address, _) in scan::set_words(process, area) {
            reader.bins(address);
        }
    }
    reader.marks.sorted()
}

struct Reader<'p> {
    process: &'p Process<'p>,
    release: Release,
    marks: Marks,
    /// The bins that were read.
    seen: FxHashSet<Address>,
}

impl Reader<'_> {
    /// Reads the cache whose place in a ring is `link`, and returns the next place.
    fn listed_cache(&mut self, link: Address) -> Option<Address> {
        let [next, _, bins, large_bins] = self.process.record(link)?.map(Address);
        (self.process.address(next.checked_add(8)?)? == link).then_some(())?;
        self.bins(bins);
        if self.release == Release::Before5_3 {
            self.bins(large_bins);
        }
        Some(next)
    }

    /// Reads the run of bins at `first`, if there is one.
    fn bins(&mut self, first: Address) {
        if self.seen.contains(&first) || !scan::is_pointer(self.process, first) {
            return;
        }
        let bins = (0..MOST_BINS).map_while(|bin| self.process.record(first + bin * BIN_SIZE));
        let stacks = match self.release {
            Release::From5_3 => stacks_from_5_3(self.process, bins),
            Release::Before5_3 => stacks_before_5_3(self.process, bins),
        };
        if let Some(stack) = stacks.first() {
            self.marks.add(stack.end - 8, Use::Table);
        }
        for (bin, stack) in (0..).zip(stacks) {
            self.seen.insert(first + bin * BIN_SIZE);
            for block in self.process.addresses(stack).unwrap_or_default() {
                self.marks.add(block, Use::Cached);
            }
        }
    }
}

/// The filled part of each bin's stack. A bin holds its stack's top, a statistic, and the low 16
/// bits of three addresses: the low-water mark, the full position and the empty one.
fn stacks_from_5_3(process: &Process, bins: impl Iterator<Item = [u64; 3]>) -> Vec<Range<Address>> {
    const WORD_BEFORE_STACKS: u64 = 0x7a7a_7a7a_7a7a_7a7a;
    let mut is_unproven = false;
    let mut stacks: Vec<Range<Address>> = Vec::new();
    for [top, _, positions] in bins.take_while(|bin| scan::is_pointer(process, Address(bin[0]))) {
        let (full, empty) = ((positions >> 16) as u16, (positions >> 32) as u16);
        let (top, low_bits) = (Address(top), top as u16);
        let full = top.wrapping_sub(low_bits.wrapping_sub(full).into());
        let follows = match stacks.last() {
            Some(previous) => previous.end == full,
            None => {
                let before = full.wrapping_sub(8);
                is_unproven = process.is_swapped(before);
                is_unproven || process.u64(before) == Some(WORD_BEFORE_STACKS)
            }
        };
        if !follows {
            break;
        }
        stacks.push(top..top.saturating_add(empty.wrapping_sub(low_bits).into()));
    }
    if is_unproven && stacks.len() < FEWEST_BINS {
        stacks.clear();
    }
    stacks
}

/// The same, for bins that hold a low-water mark and a count, a statistic, and the stack's end.
fn stacks_before_5_3(
    process: &Process,
    bins: impl Iterator<Item = [u64; 3]>,
) -> Vec<Range<Address>> {
    const STACK_SIZES: std::ops::RangeInclusive<u64> = 20 * 8..=200 * 8;
    let mut stacks: Vec<Range<Address>> = Vec::new();
    for [counts, _, end] in bins.take_while(|bin| scan::is_pointer(process, Address(bin[2]))) {
        let room = stacks
            .last()
            .map_or(*STACK_SIZES.end(), |last| end.wrapping_sub(last.end.0));
        let filled = 8 * (counts >> 32);
        if !STACK_SIZES.contains(&room) || filled > room {
            break;
        }
        stacks.push(Range::of(end.saturating_sub(filled)..end));
    }
    if stacks.len() < FEWEST_BINS {
        stacks.clear();
    }
    stacks
}
