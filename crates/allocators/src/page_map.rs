//! The two-level table from a page to the record that owns it, as jemalloc and tcmalloc keep it.
//!
//! Both keep the entries of a record's first and last page current. Those between may be anything.

use super::scan;
use ptally_process::{Address, Process, Runs};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub(super) const ADDRESS_BITS: u32 = 48;
/// How often the records that changed under a read are read again.
const RETRIES: usize = 2;

/// A record of consecutive pages.
pub(super) trait Record {
    fn pages(&self) -> Range<Address>;
}

pub(super) struct PageMap {
    pub page_shift: u32,
    /// The bits of an entry that are the record's address.
    pub pointer_mask: u64,
    /// The address of each leaf, by the first address that it covers.
    pub leaves: BTreeMap<Address, Address>,
}

/// What one leaf describes, in address order.
pub(super) struct Leaf<R> {
    pub records: Vec<R>,
    /// The allocator's pages whose records kept changing.
    pub torn: Vec<Range<Address>>,
}

impl<R: Record> Leaf<R> {
    /// Adds records that were found without the map, but for those that overlap another.
    pub fn add(&mut self, mut found: Vec<R>) {
        let pages_of = |records: &[R]| -> Runs { records.iter().map(R::pages).collect() };
        let (known, mut reached) = (pages_of(&self.records), Address::NULL);
        found.sort_unstable_by_key(|record| record.pages().start);
        for record in found {
            let pages = record.pages();
            if pages.start >= reached && known.bytes_in(pages.clone()) == 0 {
                reached = pages.end;
                self.records.push(record);
            }
        }
        (self.records).sort_unstable_by_key(|record| record.pages().start);
        let all = pages_of(&self.records);
        self.torn = (self.torn.iter().flat_map(|range| all.gaps(range.clone()))).collect();
    }
}

impl PageMap {
    pub fn new(page_shift: u32, pointer_mask: u64) -> Self {
        Self {
            page_shift,
            pointer_mask,
            leaves: BTreeMap::new(),
        }
    }

    /// The two levels share a page number's bits evenly, and the leaf takes an odd one.
    fn leaf_bits(&self) -> u32 {
        (ADDRESS_BITS - self.page_shift).div_ceil(2)
    }

    pub fn leaf_size(&self) -> u64 {
        8 << self.leaf_bits()
    }

    /// How many addresses one leaf covers.
    pub fn reach(&self) -> u64 {
        1 << (self.leaf_bits() + self.page_shift)
    }

    /// Where in its leaf the entry for `address` lies.
    pub fn entry_offset(&self, address: Address) -> u64 {
        8 * ((address % self.reach()) >> self.page_shift)
    }

    fn entry(&self, process: &Process, address: Address) -> Option<Address> {
        let leaf = self.leaves.get(&address.align_down(self.reach()))?;
        Some(Address(
            process.u64(*leaf + self.entry_offset(address))? & self.pointer_mask,
        ))
    }

    /// Reads leaf after leaf, so that only one leaf's records are held at a time.
    pub fn walk<R: Record>(
        &self,
        process: &Process,
        read: impl Fn(Address) -> Option<R>,
        mut visit: impl FnMut(Leaf<R>),
    ) {
        let mut reached = Address::NULL;
        let mut walked = BTreeSet::new();
        for (&first, &table) in &self.leaves {
            // Real leaves are disjoint. Those of a damaged root could have the same memory read
            // once for each of its entries.
            let reach = self.leaf_size() - 1;
            let overlapping = table.saturating_sub(reach)..=table.saturating_add(reach);
            if walked.range(overlapping).next().is_some() {
                continue;
            }
            walked.insert(table);
            let covered = first.max(reached)..first + self.reach();
            let mut leaf = Leaf {
                records: Vec::new(),
                torn: vec![covered],
            };
            for attempt in 0..=RETRIES {
                if attempt > 0 {
                    process.refresh();
                }
                for range in std::mem::take(&mut leaf.torn) {
                    // A record may reach into the next leaf, but not over one already taken.
                    let limit = if attempt == 0 {
                        Address::MAX
                    } else {
                        range.end
                    };
                    self.read_range(process, &read, range, limit, &mut leaf);
                }
                if leaf.torn.is_empty() {
                    break;
                }
            }
            leaf.records
                .sort_unstable_by_key(|record| record.pages().start);
            reached = leaf.records.last().map_or(reached, |last| last.pages().end);
            visit(leaf);
        }
    }

    /// All leaves as one.
    pub fn whole<R: Record>(
        &self,
        process: &Process,
        read: impl Fn(Address) -> Option<R>,
    ) -> Leaf<R> {
        let (mut records, mut torn) = (Vec::new(), Vec::new());
        self.walk(process, read, |leaf| {
            records.extend(leaf.records);
            torn.extend(leaf.torn);
        });
        Leaf { records, torn }
    }

    /// The runs of pages in `range` that have the same entry, which is not empty.
    fn entries(&self, process: &Process, range: &Range<Address>) -> Vec<(Range<Address>, Address)> {
        let first = range.start.align_down(self.reach());
        let mut runs: Vec<(Range<Address>, Address)> = Vec::new();
        let Some(&leaf) = self.leaves.get(&first).filter(|_| !range.is_empty()) else {
            return runs;
        };
        let slots =
            leaf + self.entry_offset(range.start)..leaf + self.entry_offset(range.end - 1) + 8;
        for (slot, word) in scan::set_words(process, slots) {
            let page = first + (((slot - leaf) / 8) << self.page_shift);
            let (end, record) = (
                page + (1 << self.page_shift),
                Address(word & self.pointer_mask),
            );
            match runs.last_mut() {
                _ if record.is_null() => {}
                Some((run, last)) if *last == record && run.end == page => run.end = end,
                _ => runs.push((page..end, record)),
            }
        }
        runs
    }

    fn read_range<R: Record>(
        &self,
        process: &Process,
        read: impl Fn(Address) -> Option<R>,
        range: Range<Address>,
        limit: Address,
        leaf: &mut Leaf<R>,
    ) {
        let entries = self.entries(process, &range);
        // Records are read in the order of their own addresses, which keeps the reads sequential.
        let mut by_record: Vec<_> = entries.iter().collect();
        by_record.sort_unstable_by_key(|(_, record)| *record);
        let mut found: Vec<(R, Address)> = (by_record.into_iter())
            .filter_map(|(run, at)| {
                Some((read(*at).filter(|r| run.contains(&r.pages().start))?, *at))
            })
            .collect();
        found.sort_unstable_by_key(|(record, _)| record.pages().start);

        let mut reached = range.start;
        let mut note_gap = |gap: Range<Address>| {
            let from = &entries[entries.partition_point(|(run, _)| run.end <= gap.start)..];
            let inside = &from[..from.partition_point(|(run, _)| run.start < gap.end)];
            if let (Some((first, _)), Some((last, _))) = (inside.first(), inside.last()) {
                let torn = first.start.max(gap.start)..last.end.min(gap.end);
                leaf.torn.extend((!torn.is_empty()).then_some(torn));
            }
        };
        for (record, address) in found {
            let Range { start, end } = record.pages();
            let fits = reached <= start && start < end && end <= limit;
            if fits && self.entry(process, end - 1) == Some(address) {
                if reached < start {
                    note_gap(reached..start);
                }
                reached = end;
                leaf.records.push(record);
            }
        }
        if reached < range.end {
            note_gap(reached..range.end);
        }
    }
}

/// Joins the ranges that touch and have the same key. They come in ascending order.
pub(super) fn joined<K: PartialEq>(
    ranges: impl Iterator<Item = (Range<Address>, K)>,
) -> Vec<(Range<Address>, K)> {
    let mut runs: Vec<(Range<Address>, K)> = Vec::new();
    for (range, key) in ranges {
        match runs.last_mut() {
            Some((run, last)) if run.end == range.start && *last == key => run.end = range.end,
            _ => runs.push((range, key)),
        }
    }
    runs
}
