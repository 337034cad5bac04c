//! Finds the records of what V8 mapped, where nothing in a mapping leads back to its record.
//!
//! The records are blocks of malloc's. Each has a word that is a whole number of pages, so only
//! the neighbours of such words are looked at.

use super::page::{Holder, Page, PageReader};
use super::wasm::{Buffer, Code};
use ptally_process::{Address, AddressRange, Process, Region, Runs};
use std::collections::BTreeMap;
use std::ops::Range;

/// Fewer resident bytes than this are not worth a search for their owner.
const LEAST_SOUGHT: u64 = 192 << 10;
/// What is reserved after a linear memory, unless V8 checks each access against its bounds.
const LEAST_GUARD: u64 = 4 << 30;

/// Each by its first address, since a stale copy of a record may be met too.
#[derive(Default)]
pub(super) struct Found {
    /// Only with a sandbox, where a page holds no pointer to its record.
    pub pages: BTreeMap<Address, Page>,
    pub buffers: BTreeMap<Address, Buffer>,
    pub code: BTreeMap<Address, Code>,
    /// The reservations that V8 hands out pages of, such as its cages. They may nest.
    pub address_spaces: Vec<Range<Address>>,
}

/// Searches outside of `known`. Without a sandbox it goes on only while `growing` or executable
/// memory has no owner, and a program that shows no sign of WebAssembly is not searched at all.
pub(super) fn search(reader: &PageReader, known: &Runs, growing: &[Range<Address>]) -> Found {
    let process = reader.process;
    let anonymous = |is_wanted: fn(&Region) -> bool| {
        let regions = process.regions().iter();
        (regions.filter(move |region| region.is_anonymous() && is_wanted(region)))
            .map(Region::range)
    };
    let code: Vec<_> = (anonymous(|region| region.protection.execute && region.name != "[vdso]"))
        .flat_map(|area| known.gaps(area))
        .collect();
    // A large block of malloc's often lies just before some reservation too.
    let has_code = (code.iter()).any(|area| process.resident_bytes(area.clone()) > 0);
    let is_likely = |area: &&Range<Address>| {
        let guard = process.region_at(area.end);
        has_code || reader.is_sandboxed || guard.is_some_and(|r| r.size() >= LEAST_GUARD)
    };
    let memories = growing.iter().filter(is_likely);
    let sought: Runs = (memories.flat_map(|area| known.gaps(area.clone())))
        .chain(code)
        .collect();
    let resident_in = |range: Range<Address>| -> u64 {
        let parts = sought.within(range);
        parts.map(|part| process.resident_bytes(part)).sum()
    };
    let mut left = resident_in(Address::NULL..Address::MAX);
    let mut found = Found::default();
    // What is sought is mostly large and holds no record, so it comes last, if it has no owner.
    for is_last in [false, true] {
        let skipped: Runs = match is_last {
            false => known.iter().chain(sought.iter()).collect(),
            true => found.ranges().collect(),
        };
        let areas: Vec<_> = match is_last {
            false => anonymous(|region| region.protection.write).collect(),
            true => sought.iter().collect(),
        };
        let areas = areas.into_iter().flat_map(|area| skipped.gaps(area));
        let mut words = areas.flat_map(|area| process.resident_words(area));
        while (reader.is_sandboxed || left >= LEAST_SOUGHT)
            && let Some((at, _)) = words.find(|&(_, word)| is_whole_pages(word))
        {
            let new = found.look_at(reader, at).into_iter();
            left = left.saturating_sub(new.map(resident_in).sum());
        }
    }
    found
}

#[inline]
fn is_whole_pages(word: Address) -> bool {
    word.is_aligned(4096) && word.is_plausible()
}

impl Found {
    fn ranges(&self) -> impl Iterator<Item = Range<Address>> {
        (self.pages.values().map(|page| page.range.clone()))
            .chain(self.buffers.values().map(|buffer| buffer.range.clone()))
            .chain(self.code.values().flat_map(|code| code.spaces.clone()))
    }

    /// Takes a record that has whole pages at `at`. Returns the WebAssembly that is new.
    fn look_at(&mut self, reader: &PageReader, at: Address) -> Vec<Range<Address>> {
        if let Some(buffer) = Buffer::read(reader, at) {
            let range = buffer.range.clone();
            let is_new = self.buffers.insert(range.start, buffer).is_none();
            return is_new.then_some(range).into_iter().collect();
        }
        if let Some(code) = Code::read(reader, at.wrapping_sub(Code::COMMITTED)) {
            let spaces = code.spaces.clone();
            let is_new = self.code.insert(spaces[0].start, code).is_none();
            return if is_new { spaces } else { Vec::new() };
        }
        if reader.is_sandboxed {
            self.address_spaces
                .extend(address_space(reader.process, at));
            if let Some(page) = reader.page_with_size_at(at) {
                let old = self.pages.get(&page.range.start);
                if !old.is_some_and(|old| matches!(old.holder, Holder::Space { .. })) {
                    self.pages.insert(page.range.start, page);
                }
            }
        }
        Vec::new()
    }
}

/// What the `RegionAllocator` at `at` manages. It keeps its size in three forms, one of them two
/// fifths of it, and what is resident must fit in what it has handed out.
fn address_space(process: &Process, at: Address) -> Option<Range<Address>> {
    let [start, size, _, pages, load, free, page] = process.record(at)?;
    let is_sound = page.is_power_of_two()
        && pages.checked_mul(page) == Some(size)
        && load.abs_diff(size / 5 * 2) <= 2;
    let handed_out = size.checked_sub(free).filter(|_| is_sound)?;
    let range = process.mmapped(Address(start), size)?;
    (range.size() == size && process.resident_bytes(range.clone()) <= handed_out).then_some(range)
}
