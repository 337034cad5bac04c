//! The page of records that describes a super page.

use super::{SUPER_PAGE, partition_page};
use ptally_process::{Address, AddressRange, Process, WORD};
use std::ops::Range;

/// The first record names the partition. Each other is of the partition page in its place.
const RECORD: u64 = 32;
/// In a record's last word: whether its page is in a slot span, and how far from the span's first.
const PLACE: u64 = 0x7f << 48;
const STARTS_SPAN: u64 = 0x40 << 48;
/// That word starts with the counts of allocated and of unprovisioned slots.
const COUNT_BITS: u32 = 15;
/// A partition's buckets are fields of its root.
const LARGEST_ROOT: u64 = 64 << 10;

pub(super) struct SuperPage {
    /// For a large block, all of its super pages.
    pub range: Range<Address>,
    pub records: Address,
    pub contents: Contents,
}

pub(super) enum Contents {
    Spans(Vec<SlotSpan>),
    Large(Range<Address>),
    /// The records name the partition's buckets, but are of no known layout.
    Unknown,
}

pub(super) struct SlotSpan {
    pub range: Range<Address>,
    pub slot_size: u64,
    record: Address,
}

/// What changes in a slot span as it is used.
pub(super) struct State {
    pub free_list: Address,
    pub allocated: u64,
    /// The slots, from the first on, that were ever handed out or put on the list.
    pub provisioned: u64,
}

/// Whether `at` is an open page between guards, as every page of records is. In a pool that
/// protects pointers, a table may follow it.
pub(super) fn is_lone_page(process: &Process, at: Address) -> bool {
    process.region_at(at).is_some_and(|region| {
        region.start == at
            && region.size() <= 2 * process.page_size()
            && region.is_anonymous()
            && region.protection.write
    })
}

fn is_open(process: &Process, at: Address) -> bool {
    process
        .region_at(at)
        .is_some_and(|region| region.protection.write)
}

impl SuperPage {
    /// The super page at `start`, if the page at `records` describes one that the map has there.
    pub fn read(process: &Process, start: Address, records: Address) -> Option<Self> {
        is_lone_page(process, records).then_some(())?;
        let root = process.pointer(records)?;
        let unit = partition_page(process);
        let mut range = process.mmapped(start, SUPER_PAGE)?;
        let mut spans: Vec<SlotSpan> = Vec::new();
        let (mut has_bucket, mut is_known) = (false, true);
        for index in 1..SUPER_PAGE / unit - 1 {
            let (record, at) = (records + index * RECORD, start + index * unit);
            let [free_list, _, bucket, counts] = process.record(record)?;
            let bucket = Address(bucket);
            if bucket == record + 2 * RECORD {
                let (block, size) = large_block(process, start, at, bucket)?;
                range = process
                    .mmapped(start, size)
                    .filter(|r| block.end <= r.end)?;
                let contents = Contents::Large(block);
                return Some(Self {
                    range,
                    records,
                    contents,
                });
            }
            if bucket.offset_from(root).is_none_or(|n| n >= LARGEST_ROOT) {
                is_known &= counts & PLACE != STARTS_SPAN;
                continue;
            }
            // This is what ties records that lie elsewhere to this super page.
            (free_list == 0 || range.contains(&Address(free_list))).then_some(())?;
            (free_list != 0 || counts % (1 << COUNT_BITS) == 0 || is_open(process, at))
                .then_some(())?;
            has_bucket = true;
            let after = spans.last().map_or(start, |last| last.range.end);
            let span = SlotSpan::read(process, at, record, bucket)
                .filter(|span| after <= at && span.range.end <= range.end - unit);
            is_known &= span.is_some();
            spans.extend(span);
        }
        has_bucket.then_some(Self {
            range,
            records,
            contents: match is_known {
                true => Contents::Spans(spans),
                false => Contents::Unknown,
            },
        })
    }
}

/// The block at `at`, and the size of its reservation at `start`. It has a bucket of its own, and
/// behind that a record which points back at the bucket.
fn large_block(
    process: &Process,
    start: Address,
    at: Address,
    bucket: Address,
) -> Option<(Range<Address>, u64)> {
    let words: [u64; 14] = process.record(bucket)?;
    let extent = words[6..].windows(3).find(|w| Address(w[0]) == bucket)?;
    let (size, padding) = (extent[1], extent[2]);
    // The size once had 32 bits, and what followed it is zero here.
    let block = process.mmapped(at, words[3])?;
    let is_placed = padding == at - start - partition_page(process);
    (is_open(process, at) && is_placed && size.is_multiple_of(SUPER_PAGE)).then_some((block, size))
}

impl SlotSpan {
    /// A bucket has its slots' size, the pages of its spans, and the size's reciprocal as proof.
    fn read(process: &Process, start: Address, record: Address, bucket: Address) -> Option<Self> {
        const RECIPROCAL_MASK: u64 = (1 << 42) - 1;
        let [size, second, third] = process.record(bucket + 3 * WORD)?;
        // The size grew from 32 bits to 64.
        let layouts = [
            (size, second, third),
            (size & 0xffff_ffff, size >> 32, second),
        ];
        let (slot_size, pages, _) = layouts.into_iter().find(|&(size, _, reciprocal)| {
            (2 * WORD..SUPER_PAGE).contains(&size) && RECIPROCAL_MASK / size + 1 == reciprocal
        })?;
        let range = start..start + (pages & 0xff) * process.page_size();
        (range.size() >= slot_size).then_some(Self {
            range,
            slot_size,
            record,
        })
    }

    pub fn state(&self, process: &Process) -> Option<State> {
        let [free_list, _, _, counts] = process.record(self.record)?;
        let [allocated, unprovisioned] = [0, COUNT_BITS].map(|n| (counts >> n) % (1 << COUNT_BITS));
        let slots = self.range.size() / self.slot_size;
        let is_decommitted = free_list == 0 && allocated == 0 && unprovisioned == 0;
        Some(State {
            free_list: Address(free_list),
            allocated,
            provisioned: match is_decommitted {
                true => 0,
                false => slots.checked_sub(unprovisioned)?,
            },
        })
    }
}
