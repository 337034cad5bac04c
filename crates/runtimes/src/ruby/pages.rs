//! The pages of Ruby's collected heap, each of which holds slots of one size.
//!
//! A page begins with the address of its record, and the record has the address of the page's first
//! slot. A page is Ruby's if the two agree, and is read if its slots then fill it.

use ptally_process::{Address, AddressRange, Process, WORD};
use std::collections::BTreeMap;
use std::ops::Range;

/// A page's size and alignment before 3.2, and since.
const SIZES: [u64; 2] = [16 << 10, 64 << 10];
/// Each slot's size is a multiple of this, and so is its address.
const SMALLEST_SLOT: u64 = 40;
/// A page's first slot starts within so many bytes.
const LARGEST_GAP: u64 = 1024;
/// The start of a record, up to its bitmaps.
const RECORD_WORDS: usize = 9;
/// The bits of an object's first word that give its type. A free slot's word is zero.
pub(super) const TYPE_MASK: u64 = 0x1f;

pub(super) struct Page {
    pub range: Range<Address>,
    pub record: Address,
    pub contents: Contents,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Contents {
    Slots(Slots),
    /// It waits in a pool, and has no size of slot yet.
    Empty,
    Unknown,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Slots {
    pub first: Address,
    pub size: u64,
    pub count: u64,
    /// At least so many are free. A page that is being allocated from counts none.
    pub least_free: u64,
}

impl Slots {
    pub fn range(&self) -> Range<Address> {
        self.first..self.first + self.size * self.count
    }
}

impl Page {
    pub fn at(process: &Process, start: Address) -> Option<Self> {
        let record = process.pointer(start)?;
        (record.is_aligned(WORD) && !(start..start + LARGEST_GAP).contains(&record))
            .then_some(())?;
        Self::by_record(process, start, record)
    }

    /// Until its size is known from the others, a page without slots has the smallest.
    fn by_record(process: &Process, start: Address, record: Address) -> Option<Self> {
        process.is_anonymous(record).then_some(())?;
        let words: [u64; RECORD_WORDS] = process.record(record)?;
        let [a, b, c] = [0, 1, 2].map(|index| words[0] >> (16 * index) & 0xffff);
        let mut inward = words[1..].iter().map(|&word| Address(word));
        let first = inward.find(|word| (start + WORD..start + LARGEST_GAP).contains(word));
        let page = |size, contents| {
            let range = process.mapped(start, size)?;
            Some(Self {
                range,
                record,
                contents,
            })
        };
        let Some(first) = first else {
            let is_pooled = [a, b, c] == [0; 3] && words[1..].contains(&start.0);
            return is_pooled.then(|| page(SIZES[0], Contents::Empty))?;
        };
        // Before 3.1 all slots had one size, and a page was a block of malloc's.
        let layouts = [([SMALLEST_SLOT, a, b], false), ([a, b, c], true)];
        let filled = layouts.into_iter().find_map(|(counts, is_mapped)| {
            let [size, count, least_free] = counts;
            let used = first - start + size * count;
            let fills = |&whole: &u64| used <= whole && whole - used < size + SMALLEST_SLOT;
            let whole = SIZES.into_iter().find(fills)?;
            let slots = Slots {
                first,
                size,
                count,
                least_free,
            };
            (size >= 2 * WORD && size.is_multiple_of(WORD) && count > 1 && least_free <= count)
                .then_some(())
                .filter(|()| start.is_aligned(whole))?;
            page(if is_mapped { whole } else { used }, Contents::Slots(slots))
        });
        filled.or_else(|| page(SIZES[0], Contents::Unknown))
    }
}

/// All pages, in ascending order. `object` is the address of one object.
pub(super) fn find(process: &Process, object: Option<Address>) -> Vec<Page> {
    let page_of = |size| Page::at(process, object?.align_down(size));
    let sample = SIZES.into_iter().rev().filter_map(page_of);
    let mut sample = sample.filter(|page| matches!(page.contents, Contents::Slots(_)));
    let known_size = (sample.next()).map(|page| page.range.size().next_power_of_two());
    let step = known_size.unwrap_or(SIZES[0]);

    let regions = process.regions().iter();
    let resident = regions
        .filter(|region| region.is_anonymous() && region.protection.write)
        .flat_map(|region| process.resident().within(region.range()));
    let starts: Vec<_> = resident
        .flat_map(|run| (run.start.align_up(step)..run.end).every(step))
        .collect();
    let read = |&start: &Address| Some((start, Page::at(process, start)?));
    let mut pages: BTreeMap<_, _> = starts.iter().filter_map(read).collect();

    // Where the layout is known, a mere pointer back is some other structure's.
    let has_slots = |page: &Page| matches!(page.contents, Contents::Slots(_));
    let size = match pages.values().find(|page| has_slots(page)) {
        Some(page) => {
            let size = page.range.size().next_power_of_two();
            pages
                .retain(|start, page| page.contents != Contents::Unknown && start.is_aligned(size));
            size
        }
        None => {
            pages.retain(|_, page| page.contents == Contents::Unknown);
            let Some(size) = size_by_alignment(&pages) else {
                return Vec::new();
            };
            size
        }
    };
    if process.regions().iter().any(|region| region.swapped > 0) {
        add_swapped(process, &mut pages, size);
    }
    let whole = |mut page: Page| {
        if !has_slots(&page) {
            page.range = process.mapped(page.range.start, size)?;
        }
        page.range.start.is_aligned(size).then_some(page)
    };
    pages.into_values().filter_map(whole).collect()
}

/// The size of pages whose records are not understood, if there are enough to be a heap.
fn size_by_alignment(pages: &BTreeMap<Address, Page>) -> Option<u64> {
    const FEWEST: usize = 8;
    let aligned = pages.keys().filter(|start| start.is_aligned(SIZES[1]));
    let are_large = aligned.count() * 10 >= pages.len() * 9;
    (pages.len() >= FEWEST).then_some(SIZES[usize::from(are_large)])
}

/// Adds the pages whose first word or whose record is in swap.
fn add_swapped(process: &Process, pages: &mut BTreeMap<Address, Page>, size: u64) {
    // Records are in lists, which link the same field of each.
    let mut records: Vec<_> = pages.values().map(|page| page.record).collect();
    while let Some(record) = records.pop() {
        let words: [u64; RECORD_WORDS] = process.record(record).unwrap_or_default();
        let links = (1..).zip(&words[1..]).flat_map(|(index, &link)| {
            [index, index - 1].map(|field| Address(link).wrapping_sub(field * WORD))
        });
        for other in links.filter(|&other| process.is_anonymous(other)) {
            let words: [u64; RECORD_WORDS] = process.record(other).unwrap_or_default();
            for start in words.map(|word| Address(word).align_down(size)) {
                if !pages.contains_key(&start)
                    && process.is_anonymous(start)
                    && process.u64(start).is_none()
                    && let Some(page) = Page::by_record(process, start, other)
                    && matches!(page.contents, Contents::Slots(_))
                {
                    pages.insert(start, page);
                    records.push(other);
                }
            }
        }
    }
    let regions = process.regions().iter();
    let starts = regions
        .filter(|region| region.is_anonymous() && region.protection.write && region.resident > 0)
        .flat_map(|region| (region.start.align_up(size)..region.end).every(size));
    let is_hidden = |&start: &Address| {
        let record = process.address(start);
        let is_swapped =
            |at| process.is_anonymous(at) && process.record::<RECORD_WORDS>(at).is_none();
        !pages.contains_key(&start)
            && record.is_none_or(is_swapped)
            && holds_slots(process, pages, start..start + size)
    };
    let hidden: Vec<_> = starts.filter(is_hidden).collect();
    pages.extend(hidden.into_iter().map(|start| {
        let page = Page {
            range: start..start + size,
            record: Address::NULL,
            contents: Contents::Unknown,
        };
        (start, page)
    }));
}

/// Whether `range` has objects whose classes are on `pages`, or free slots that link to each other.
fn holds_slots(process: &Process, pages: &BTreeMap<Address, Page>, range: Range<Address>) -> bool {
    const ENOUGH: usize = 16;
    const CLASS: u64 = 2;
    let is_slot = |&at: &Address| match process.record(at) {
        Some([0, next]) => range.contains(&Address(next)) && next.is_multiple_of(SMALLEST_SLOT),
        Some([_, class]) => {
            pages.contains_key(&Address(class).align_down(range.size()))
                && process.u64(Address(class)).map(|flags| flags & TYPE_MASK) == Some(CLASS)
                && process
                    .u64(at)
                    .is_some_and(|flags| !process.is_anonymous(Address(flags)))
        }
        None => false,
    };
    let first = Address(range.start.0.next_multiple_of(SMALLEST_SLOT));
    let mut slots = (first..range.end).every(SMALLEST_SLOT).filter(is_slot);
    slots.nth(ENOUGH - 1).is_some()
}
