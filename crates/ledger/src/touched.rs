//! Blames the resident pages that no hook explains on the stacks that first touched them.
//!
//! Every fault's page is known, and the stack of one fault in some dozens. A page that is still
//! resident goes to the nearest such sample that is too. A page with no fault has no stack.

use crate::{Claims, Explanation, LiveSet, Recorded, SiteId, StackBytes, path, regions};
use ptally_process::{Address, AddressRange, Process, Runs};
use std::collections::BTreeMap;
use std::ops::Range;

/// A sample stands for faults up to this many periods away. Beyond that, samples were lost.
const FARTHEST_PERIODS: usize = 8;

/// The page faults of one process.
#[derive(Clone, Debug, Default)]
pub struct Touches {
    /// The pages that have had a fault.
    pub faulted: Runs,
    /// Those whose latest fault has a stack.
    pub sampled: BTreeMap<Address, SiteId>,
    /// One in so many faults has a stack.
    pub period: u32,
    /// The site of pages whose first touch was not seen.
    pub unseen: SiteId,
}

/// Whether the row `row` is anonymous memory whose use no allocator or runtime tells.
fn is_bare(row: &str) -> bool {
    let rows = ["mmap", path::UNEXPLAINED, path::UNSPLIT];
    row != "mmap/dynamic-loader"
        && (rows.iter().any(|bare| path::is_under(row, bare)) || path::is_bss(row))
}

/// The resident bytes of `ledger` that are sure to have come past the hooks.
pub fn past_the_hooks(ledger: &Explanation) -> u64 {
    let is_past = |row: &str| {
        row == path::UNRECORDED || (is_bare(row) && !path::is_under(row, path::UNSPLIT))
    };
    let entries = ledger.entries.iter().filter(|entry| is_past(&entry.path));
    entries.map(|entry| entry.resident).sum()
}

/// Adds to the stacks of `ledger`, which stay sorted, those of the recording's page faults.
pub(crate) fn add_stacks(
    process: &Process,
    recorded: &Recorded,
    claims: &Claims,
    ledger: &mut Explanation,
) {
    let Some(touches) = recorded.touches else {
        return;
    };
    let pages = unhooked_pages(process, recorded, claims, ledger);
    let mut blame = Blame::new(touches.period);
    let page_size = process.page_size();
    // A huge page replaces one page table.
    let huge_size = page_size * (page_size / 8);
    for region in process.regions() {
        let mut huge_left = region.huge;
        let mut rest = region.range();
        while let Some(first) = pages.within(rest.clone()).next() {
            let start = first.start.align_down(huge_size);
            let frame = start..start.saturating_add(huge_size);
            let faulted = (pages.within(first.start..frame.end.min(region.end)))
                .flat_map(|run| touches.faulted.within(run));
            let faulted: Vec<_> = faulted.flat_map(|run| run.every(page_size)).collect();
            let is_huge = huge_left >= huge_size
                && (1..huge_size / page_size / 2).contains(&(faulted.len() as u64))
                && process.resident_bytes(frame.clone()) == huge_size;
            let each = match is_huge {
                true => pages.bytes_in(frame.clone()) / faulted.len() as u64,
                false => page_size,
            };
            huge_left -= u64::from(is_huge) * huge_size;
            for page in faulted {
                blame.add(page, each, touches.sampled.get(&page).copied());
            }
            rest.start = frame.end.min(region.end);
        }
    }
    let mut sums = blame.finish();
    let unseen = pages.bytes().saturating_sub(sums.values().sum());
    sums.insert(touches.unseen, unseen);
    ledger.stacks.extend(stacks_of(sums));
    ledger.stacks.sort_unstable_by_key(|bytes| bytes.stack);
}

pub(crate) fn stacks_of(sums: BTreeMap<SiteId, u64>) -> impl Iterator<Item = StackBytes> {
    let sums = sums.into_iter().filter(|&(_, resident)| resident > 0);
    sums.map(|(stack, resident)| StackBytes {
        stack,
        resident,
        ..StackBytes::default()
    })
}

/// The resident pages of the heaps and the anonymous mappings that hold no recorded block.
fn unhooked_pages(
    process: &Process,
    recorded: &Recorded,
    claims: &Claims,
    ledger: &Explanation,
) -> Runs {
    let has_block = |range: &Range<Address>| {
        let next = match recorded.live {
            LiveSet::Unknown => None,
            LiveSet::Exact(all) => all.starting_at(range.start).upcoming,
            LiveSet::Sampled { blocks, .. } => blocks
                .get(blocks.partition_point(|one| one.block.address < range.start))
                .map(|one| one.block),
        };
        next.is_some_and(|block| block.address < range.end)
    };
    let is_unhooked = |heap: u8| {
        matches!(recorded.live, LiveSet::Unknown)
            || (ledger.heaps.get(usize::from(heap))).is_some_and(|it| it.unseen >= it.live.max(1))
    };
    let segments = claims.settle();
    let claimed: Runs = segments.iter().map(|one| one.range.clone()).collect();
    let owned = segments.into_iter().filter(|segment| {
        let info = claims.info(segment.owner);
        info.heap.map_or_else(|| is_bare(&info.path), is_unhooked)
    });
    let unclaimed = (process.regions().iter())
        .filter(|region| region.is_anonymous() && is_bare(&regions::row_of(region)))
        .flat_map(|region| claimed.gaps(region.range()));
    (owned.map(|segment| segment.range).chain(unclaimed))
        .filter(|range| !has_block(range))
        .flat_map(|range| process.resident().within(range))
        .collect()
}

/// Gives each of the faults, which come in order of address, to the nearest sample.
struct Blame {
    farthest: usize,
    last: Option<(Address, SiteId)>,
    /// The pages and bytes of the faults since that sample.
    between: Vec<(Address, u64)>,
    sums: BTreeMap<SiteId, u64>,
}

impl Blame {
    fn new(period: u32) -> Self {
        Self {
            farthest: period as usize * FARTHEST_PERIODS,
            last: None,
            between: Vec::new(),
            sums: BTreeMap::new(),
        }
    }

    fn add(&mut self, page: Address, bytes: u64, site: Option<SiteId>) {
        self.between.push((page, bytes));
        if let Some(site) = site {
            self.settle(Some((page, site)));
        }
    }

    fn settle(&mut self, next: Option<(Address, SiteId)>) {
        let count = self.between.len();
        for (index, (page, bytes)) in self.between.drain(..).enumerate() {
            let below = self.last.filter(|_| index < self.farthest);
            let above = next.filter(|_| count - index <= self.farthest);
            let samples = below.into_iter().chain(above);
            if let Some((_, site)) = samples.min_by_key(|(at, _)| at.abs_diff(page)) {
                *self.sums.entry(site).or_default() += bytes;
            }
        }
        self.last = next;
    }

    fn finish(mut self) -> BTreeMap<SiteId, u64> {
        self.settle(None);
        self.sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_goes_to_the_nearest_sample_unless_that_is_far() {
        let mut blame = Blame::new(2);
        for page in (0..4).chain(1000..1100) {
            let site = [(0, 0), (1005, 1)].into_iter().find(|&(at, _)| at == page);
            blame.add(Address(page), 1, site.map(|(_, site)| SiteId(site)));
        }
        let expected = [(SiteId(0), 4), (SiteId(1), 6 + 16)];
        assert_eq!(blame.finish(), expected.into());
    }
}
