//! Recognises a page of V8's heap by the record that describes it.
//!
//! The record names the page's own address, and the space that it names must name the same heap
//! and be an object of V8's. No symbol describes these records, so each known layout is tried.

use ptally_frames::v8::{PAGE_ALIGNMENT, PAGE_RECORDS, PageRecord};
use ptally_process::{Address, AddressRange, Module, Process, WORD};
use std::ops::Range;

const RECORD_WORDS: usize = 16;
/// The header before a page's objects is shorter than this, guard pages included.
const LONGEST_HEADER: u64 = 192 << 10;

/// Later versions share a layout with this one, but their links have not been looked for.
const LAST_WITH_KNOWN_LINKS: u32 = 13;

pub(super) struct Page {
    pub range: Range<Address>,
    pub holder: Holder,
}

pub(super) enum Holder {
    Space {
        heap: Address,
        id: u32,
        /// The bytes before the first object.
        header: u64,
        /// The objects, dead ones included until they are swept.
        used: u64,
    },
    ReadOnly,
    /// Freed, and kept for reuse.
    Pool,
    /// V8 reserved the page, but its record has no known layout.
    Unknown,
}

pub(super) struct PageReader<'a> {
    pub process: &'a Process<'a>,
    pub module: &'a Module,
    /// V8's major version.
    pub major: u32,
    /// Whether V8 is built as in Chromium, where its pages hold no pointer to what lies outside.
    pub is_sandboxed: bool,
}

impl PageReader<'_> {
    pub fn page_at(&self, start: Address) -> Option<Page> {
        let inline: [u64; RECORD_WORDS] = self.process.record(start)?;
        let outside = || {
            self.process
                .record(Some(Address(inline[1])).filter(|&at| at.is_plausible())?)
        };
        let known = |at, record: &_| {
            PAGE_RECORDS
                .iter()
                .find_map(|l| self.known(start, at, record, l))
        };
        known(start, &inline).or_else(|| {
            let outside = outside();
            (outside
                .as_ref()
                .and_then(|record| known(Address(inline[1]), record)))
            .or_else(|| self.reserved(start, &inline))
            .or_else(|| self.reserved(start, &outside?))
        })
    }

    /// The page whose record, which is not on the page, has the page's size at `at`.
    pub fn page_with_size_at(&self, at: Address) -> Option<Page> {
        let [.., layout] = &PAGE_RECORDS;
        let address = at.checked_sub(layout.size as u64 * WORD)?;
        let record: [u64; RECORD_WORDS] = self.process.record(address)?;
        let start = Address(record[layout.area_start]).align_down(PAGE_ALIGNMENT);
        let is_current = match record[layout.heap] {
            // A read-only page names nothing else. The map must show it, and its objects fill it.
            0 => {
                let region = self.process.region_at(start)?;
                let area = record[layout.area_end].checked_sub(record[layout.area_start])?;
                region.is_anonymous()
                    && region.protection.read
                    && record[layout.size] <= PAGE_ALIGNMENT
                    && (area / 2..=area).contains(&record[layout.allocated])
            }
            // A record that was freed has lost its reservation.
            _ => Address(record[1]) == start,
        };
        is_current.then(|| self.known(start, address, &record, layout))?
    }

    /// The page at `start`, if its `record`, which lies at `address`, has `layout`.
    fn known(
        &self,
        start: Address,
        address: Address,
        record: &[u64; RECORD_WORDS],
        layout: &PageRecord,
    ) -> Option<Page> {
        let (area, size) = (
            Range::of(record[layout.area_start]..record[layout.area_end]),
            record[layout.size],
        );
        let header = area.start.offset_from(start)?;
        let is_sound = (1..LONGEST_HEADER).contains(&header)
            && !area.is_empty()
            && area.end - start <= size
            && size.is_multiple_of(self.process.page_size());
        is_sound.then_some(())?;
        let range = self.process.mapped(start, size)?;
        let holder = match (record[layout.heap], record[layout.owner]) {
            (0, 0) if !self.process.region_at(start)?.protection.write => Holder::ReadOnly,
            // From V8 14 the pool takes a large page's reservation out of its record.
            (1.., 0) if address != start && record[..3] == [0; 3] => Holder::Pool,
            (_, 0) => self.reserved(start, record).map(|_| Holder::Pool)?,
            (heap, owner) => {
                let [vtable, its_heap, id, committed] = self.process.record(Address(owner))?;
                (its_heap == heap && self.module.range.contains(&Address(vtable))).then_some(())?;
                let links = layout
                    .links
                    .filter(|_| self.major <= LAST_WITH_KNOWN_LINKS)
                    .and_then(|at| self.process.record(address.checked_add(at * WORD)?));
                // A space's only page has no neighbours either.
                if links == Some([0, 0]) && committed != size {
                    return Some(Page {
                        range,
                        holder: Holder::Pool,
                    });
                }
                let used = record[layout.allocated].min(size);
                Holder::Space {
                    heap: Address(heap),
                    id: id as u32,
                    header,
                    used,
                }
            }
        };
        Some(Page { range, holder })
    }

    /// Every version keeps a page's reservation in its record: the page allocator, the address
    /// and the size. The allocator must be an object of V8's.
    fn reserved(&self, start: Address, record: &[u64; RECORD_WORDS]) -> Option<Page> {
        let mut reservations = record
            .windows(3)
            .filter(|fields| Address(fields[1]) == start);
        reservations.find_map(|fields| {
            Some(Page {
                range: self.reservation(fields.try_into().ok()?)?,
                holder: Holder::Unknown,
            })
        })
    }

    /// The addresses of a `VirtualMemory`.
    pub fn reservation(&self, [allocator, start, size]: [u64; 3]) -> Option<Range<Address>> {
        let is_sound =
            self.is_object(Address(allocator)) && size.is_multiple_of(self.process.page_size());
        (self.process.mapped(Address(start), size)).filter(|_| is_sound)
    }

    /// Whether an object of one of V8's classes with virtual functions may be at `at`.
    pub fn is_object(&self, at: Address) -> bool {
        (self.process.pointer(at)).is_some_and(|vtable| self.module.range.contains(&vtable))
    }
}
