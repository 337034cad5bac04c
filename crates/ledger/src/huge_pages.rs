//! Memory that is resident only because a neighbour in its transparent huge page was touched.
//!
//! The kernel does not know which small pages of a huge one are used. Like its own shrinker, we
//! take those that hold only zeros for unused.

use ptally_allocators::Host;
use ptally_process::{Address, AddressRange, Process, Remedy, WORD};
use std::ops::Range;

const HUGE_PAGES_SAMPLED: usize = 64;
const SAMPLES_IN_EACH: u64 = 16;

fn huge_page_size(process: &Process) -> u64 {
    process.page_size() / WORD * process.page_size()
}

fn is_zero(process: &Process, page: Address) -> bool {
    let bytes = process.bytes(page..page + process.page_size());
    bytes.is_some_and(|bytes| bytes.iter().fold(0, |any, byte| any | byte) == 0)
}

/// A sample of the unused pages in huge pages, each with the bytes that it stands for.
pub(crate) fn sample_unused(process: &Process) -> Vec<(Address, u64)> {
    let (huge, page) = (huge_page_size(process), process.page_size());
    let mut candidates = Vec::new();
    for region in (process.regions().iter()).filter(|r| r.huge > 0 && r.is_anonymous()) {
        let runs = process.resident().within(region.range());
        let whole =
            runs.flat_map(|run| (run.start.align_up(huge)..run.end.align_down(huge)).every(huge));
        let whole: Vec<_> = whole.collect();
        let weight = region.huge / whole.len().max(1) as u64;
        candidates.extend(whole.into_iter().map(|start| (start, weight)));
    }
    let taken = candidates.len().min(HUGE_PAGES_SAMPLED);
    let stratum = huge / page / SAMPLES_IN_EACH;
    let mut unused = Vec::new();
    for index in 0..taken {
        let (start, weight) = candidates[index * candidates.len() / taken];
        // The offsets vary, so that they fall in step with no array.
        let offset = |n: u64| (n * stratum + (index as u64 * 7 + n * 13) % stratum) * page;
        let pages = (0..SAMPLES_IN_EACH).map(|n| start + offset(n));
        let zeros: Vec<_> = pages.filter(|&at| is_zero(process, at)).collect();
        // Something touched each huge page. If all of it is zero, the program wrote zeros.
        let is_cleared = || {
            (start..start + huge)
                .every(page)
                .all(|at| is_zero(process, at))
        };
        if zeros.len() as u64 != SAMPLES_IN_EACH || !is_cleared() {
            let bytes = weight * candidates.len() as u64 / taken as u64 / SAMPLES_IN_EACH;
            unused.extend(zeros.into_iter().map(|at| (at, bytes)));
        }
    }
    unused
}

/// The bytes of huge pages in `below`, a stack below its pointer, that the thread never reached.
pub(crate) fn unreached(process: &Process, below: Range<Address>) -> u64 {
    /// So many zero pages in a row are past the deepest frame.
    const ZERO_RUN: u64 = 8;
    let huge: u64 = process
        .regions_in(below.clone())
        .iter()
        .map(|r| r.huge)
        .sum();
    if huge == 0 {
        return 0;
    }
    let page = process.page_size();
    let (mut at, mut deepest) = (below.end, below.end);
    while at >= below.start + page && deepest - at < ZERO_RUN * page {
        at = at - page;
        if process.resident_bytes(at..at + page) > 0 && !is_zero(process, at) {
            deepest = at;
        }
    }
    process.resident_bytes(below.start..deepest).min(huge)
}

/// What stops huge pages where no allocator has a setting for them.
pub(crate) fn remedy(process: &Process) -> Remedy {
    Remedy::new(match process.target().has_huge_pages_by_default() {
        true => {
            "write `madvise` to /sys/kernel/mm/transparent_hugepage/enabled; or call \
             `prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)` at the start, for this program alone"
        }
        false if matches!(Host::of(process), Host::Jvm(_)) => "remove -XX:+UseTransparentHugePages",
        false => {
            "remove the MADV_HUGEPAGE that asks for them, or call \
             `prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)` at the start"
        }
    })
}
