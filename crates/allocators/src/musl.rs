//! musl's malloc since 1.2.1 (mallocng), as in Alpine containers.
//!
//! Blocks are slots in groups of up to 32. Each group has a record, and the records fill a list of
//! pages that all begin with one secret. A small group lies in a slot of a larger one.

use crate::scan::{resident_boundaries, set_words};
use crate::{Heap, Sink};
use ptally_process::{Address, Process, Runs, pthreads};
use std::ops::Range;

/// The size of a page of records, and the unit of a group's mapping, whatever the real page size.
const AREA: u64 = 4096;
const AREA_HEADER: u64 = 24;
const RECORD: u64 = 40;
const RECORDS_PER_AREA: u64 = (AREA - AREA_HEADER) / RECORD;
/// The offset of the first area in malloc's context. Some processors have one more field before it.
const FIRST_AREA: [u64; 2] = [56, 64];
/// A group's header, and the unit of slot sizes.
const UNIT: u64 = 16;
/// A slot's last bytes are the next one's header.
const SLOT_HEADER: u64 = 4;
/// Each level of groups is several times larger than the last, so real ones nest less than this.
const DEEPEST_NESTING: u32 = 8;
/// Each size class's slot size, in units.
const SLOT_UNITS: [u32; 48] = [
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 18, 20, 25, 31, 36, 42, 50, 63, 72, 84, 102, 127, 146,
    170, 204, 255, 292, 340, 409, 511, 584, 682, 818, 1023, 1169, 1364, 1637, 2047, 2340, 2730,
    3276, 4095, 4680, 5460, 6552, 8191,
];

pub(super) fn walk(process: &Process, heap: &mut Heap<impl Sink>) {
    let areas = match process.has_swap() {
        true => find_loose_areas(process),
        false => find_areas(process),
    };
    let Some(areas) = areas else {
        return;
    };
    heap.identify("musl malloc");
    heap.hides_rounding();
    let records = areas.iter().flat_map(|&area| {
        (0..RECORDS_PER_AREA).map(move |index| area + AREA_HEADER + index * RECORD)
    });
    let mut groups: Vec<Group> = records
        .filter_map(|at| Group::read(process, at))
        .filter(|group| !group.is_nested)
        .collect();
    groups.sort_unstable_by_key(|group| group.start);
    let areas: Runs = areas.iter().map(|&area| area..area + AREA).collect();
    let spans: Runs = groups.iter().map(Group::extent).collect();
    spans.iter().for_each(|span| heap.span(span, "musl malloc"));
    for range in areas.iter() {
        heap.span(range.clone(), "musl malloc records");
        if process.wants_blocks() {
            heap.metadata(range);
        }
    }
    if process.wants_blocks() {
        groups
            .iter()
            .for_each(|group| group.report(process, heap, &areas, group.extent().end, 0));
    }
}

/// The pages of records. Malloc's context holds the secret, and a little later the first of them.
fn find_areas(process: &Process) -> Option<Vec<Address>> {
    let libc = pthreads::musl_libc(process)?;
    let is_area = |area: Address, secret: u64| {
        area.is_aligned(AREA)
            && process
                .record(area)
                .is_some_and(|[check, _, count]| check == secret && count == RECORDS_PER_AREA)
    };
    let mut words = pthreads::libc_data(libc).flat_map(|data| set_words(process, data));
    let (secret, first) = words.find_map(|(at, secret)| {
        let mut heads = FIRST_AREA
            .into_iter()
            .filter_map(|offset| process.address(at + offset));
        Some((
            secret,
            heads.find(|&area| !area.is_null() && is_area(area, secret))?,
        ))
    })?;
    let mut seen = rustc_hash::FxHashSet::from_iter([first]);
    let next = |&area: &Address| {
        process
            .address(area + 8)
            .filter(|&next| is_area(next, secret) && seen.insert(next))
    };
    Some(std::iter::successors(Some(first), next).collect())
}

/// The same by their headers alone, since swap may hide the context or cut the list.
fn find_loose_areas(process: &Process) -> Option<Vec<Address>> {
    pthreads::musl_libc(process)?;
    let with_secret = |area: Address| {
        let [secret, next, count] = process.record(area)?;
        let is_area = count == RECORDS_PER_AREA && next.is_multiple_of(AREA) && secret >> 32 != 0;
        is_area.then_some((secret, area))
    };
    let mut found: Vec<_> = resident_boundaries(process, AREA)
        .filter_map(with_secret)
        .collect();
    found.sort_unstable();
    let alike = found
        .chunk_by(|a, b| a.0 == b.0)
        .max_by_key(|alike| alike.len())?;
    Some(alike.iter().map(|&(_, area)| area).collect())
}

struct Group {
    start: Address,
    /// The size of its own mapping; 0 if it lies in something else.
    mapped: u64,
    stride: u32,
    free_slots: u32,
    slots: u8,
    is_nested: bool,
}

impl Group {
    /// Reads a record that is in use.
    fn read(process: &Process, record: Address) -> Option<Self> {
        let [_, _, start, masks, bits] = process.record(record)?;
        let start = Address(start);
        let (slots, can_be_freed, class) =
            ((bits & 31) as u8 + 1, bits >> 5 & 1 == 1, bits >> 6 & 63);
        let mapped = (bits >> 12) * AREA;
        let group = Self {
            start,
            mapped,
            stride: SLOT_UNITS
                .get(class as usize)
                .map_or(0, |units| units * UNIT as u32),
            free_slots: masks as u32 | (masks >> 32) as u32,
            slots,
            // The loader donates the gaps between segments, as groups that are never freed.
            is_nested: mapped == 0 && can_be_freed,
        };
        process.region_at(start)?;
        start.checked_add(mapped)?;
        let fits = mapped == 0 || UNIT + u64::from(slots) * group.stride() <= mapped + SLOT_HEADER;
        (group.stride() > 0 && fits && process.is_mapped(group.extent())).then_some(group)
    }

    fn stride(&self) -> u64 {
        match self.slots == 1 && self.mapped > 0 {
            true => self.mapped - UNIT,
            false => self.stride.into(),
        }
    }

    fn extent(&self) -> Range<Address> {
        let size = if self.mapped > 0 {
            self.mapped
        } else {
            UNIT + u64::from(self.slots) * self.stride()
        };
        self.start..self.start + size
    }

    /// Reports the group, which has the bytes up to `end`.
    fn report(
        &self,
        process: &Process,
        heap: &mut Heap<impl Sink>,
        areas: &Runs,
        end: Address,
        depth: u32,
    ) {
        let mut at = self.start + UNIT;
        heap.metadata(self.start..at);
        for index in 0..self.slots {
            let next = (at + self.stride()).min(end);
            let slot = at..(at + self.stride() - SLOT_HEADER).min(end);
            // A group begins with the address of its record, which points back.
            let inner = || {
                let record = process
                    .address(at)
                    .filter(|&record| depth < DEEPEST_NESTING && areas.run_at(record).is_some())?;
                Self::read(process, record).filter(|inner| inner.is_nested && inner.start == at)
            };
            if self.free_slots >> index & 1 == 1 {
                heap.free(at..next);
            } else {
                heap.metadata(slot.end..next);
                match inner() {
                    Some(inner) => inner.report(process, heap, areas, slot.end, depth + 1),
                    None => heap.live(slot),
                }
            }
            at = next;
        }
        heap.free(at..end);
    }
}
