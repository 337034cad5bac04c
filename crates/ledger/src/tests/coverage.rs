//! What a ledger says of the hooks, on made-up processes.

use super::{Allocator, explain_with};
use crate::{
    Explanation, HookCoverage, LiveBlock, LiveSet, PageTally, Recorded, SampledBlock, SiteId,
};
use ptally_allocators::{EntryPoint, Report, Sink};
use ptally_process::fake::FakeTarget;
use ptally_process::{Address, How, Thread};

const PAGE: u64 = 4096;
const HOOKED: Address = Address(0x10_0000);
const BUILT_IN: Address = Address(0x20_0000);
const UNMAPPED: Address = Address(0x30_0000);

fn target() -> FakeTarget {
    let mut target = FakeTarget::default();
    for start in [HOOKED, BUILT_IN] {
        let range = start.0..start.0 + 16 * PAGE;
        target.map(range.clone(), "").touch(range);
    }
    target
}

/// Eight blocks of a page each, then eight free pages.
fn hooked(heap: &mut PageTally) -> Report {
    heap.span(HOOKED..HOOKED + 16 * PAGE, "hooked");
    (0..8).for_each(|i| heap.live(HOOKED + i * PAGE..HOOKED + (i + 1) * PAGE));
    heap.free(HOOKED + 8 * PAGE..HOOKED + 16 * PAGE);
    Report::default()
}

/// One block of four pages, and twelve pages that are not read.
fn built_in(heap: &mut PageTally) -> Report {
    heap.span(BUILT_IN..BUILT_IN + 16 * PAGE, "built in");
    heap.live(BUILT_IN..BUILT_IN + 4 * PAGE);
    Report {
        entry_point: EntryPoint::Beside("own_malloc"),
        ..Report::default()
    }
}

/// A block with 16 bytes of rounding.
fn block(address: Address, usable: u64) -> LiveBlock {
    LiveBlock {
        address,
        requested: usable - 16,
        usable,
        stack: SiteId(1),
    }
}

fn pages(count: u64) -> Vec<LiveBlock> {
    (0..count).map(|i| block(HOOKED + i * PAGE, PAGE)).collect()
}

/// The ledgers of an exact recording of `blocks`, and of one that samples all of them.
fn ledgers(
    target: &FakeTarget,
    allocators: &[Allocator],
    blocks: &[LiveBlock],
    is_waiting: bool,
) -> [Explanation; 2] {
    let sample = |&block| SampledBlock { block, weight: 1.0 };
    let sampled = LiveSet::Sampled {
        blocks: &blocks.iter().map(sample).collect::<Vec<_>>(),
        requested: blocks.iter().map(|block| block.requested).sum(),
        standard_error: 0,
    };
    [LiveSet::Exact(&blocks.iter().copied().collect()), sampled].map(|live| {
        let recorded = Recorded {
            live,
            interval: 1,
            is_waiting,
            ..Recorded::default()
        };
        let ledger = explain_with(target, &[], allocators, &recorded);
        assert_eq!(ledger.resident_under(""), ledger.rss);
        assert_eq!(term(&ledger, "not accounted for"), 0);
        assert_eq!(term(&ledger, "sampling error"), 0);
        ledger
    })
}

fn term(ledger: &Explanation, name: &str) -> i64 {
    let mut terms = ledger.reconciliation.iter().flat_map(|way| &way.to_live);
    terms.find(|term| term.name == name).map_or(0, |t| t.bytes)
}

fn coverage(seen: u64, unseen: u64, stale: u64, unsettled: u64) -> Option<HookCoverage> {
    Some(HookCoverage {
        seen,
        unseen,
        stale,
        unsettled,
    })
}

#[test]
fn a_heap_without_hooks_is_unseen_with_its_unsplit_pages() {
    for is_waiting in [false, true] {
        for ledger in ledgers(&target(), &[hooked, built_in], &pages(8), is_waiting) {
            assert_eq!(ledger.hooks, coverage(8 * PAGE, 16 * PAGE, 0, 0));
            assert_eq!(ledger.hooks_saw, Some(1.0 / 3.0));
            assert_eq!(ledger.heaps[1].unseen, 16 * PAGE);
            assert_eq!(ledger.resident_under("heap/live/unrecorded"), 4 * PAGE);
        }
    }
}

#[test]
fn a_large_block_that_moved_under_the_walk_is_still_heap() {
    let mut blocks = pages(8);
    blocks.push(block(BUILT_IN, 16 * PAGE));
    for ledger in ledgers(&target(), &[hooked], &blocks, false) {
        assert_eq!(ledger.resident_under("heap/live"), 24 * PAGE);
        assert_eq!(ledger.unexplained(), 0);
    }
}

#[test]
fn recorded_blocks_that_are_free_or_unmapped_are_stale() {
    let mut blocks = pages(8);
    blocks.extend([block(HOOKED + 9 * PAGE, 1016), block(UNMAPPED, 50_016)]);
    for ledger in ledgers(&target(), &[hooked], &blocks, true) {
        assert_eq!(ledger.hooks, coverage(8 * PAGE, 0, 51_000, 0));
        assert_eq!(term(&ledger, "frees the hooks did not see"), -51_032);
        assert_eq!(ledger.heaps.len(), 1);
    }
}

#[test]
fn a_hooked_heap_is_judged_only_while_no_thread_runs() {
    for ledger in ledgers(&target(), &[hooked], &pages(2), true) {
        assert_eq!(ledger.hooks, coverage(2 * PAGE, 6 * PAGE, 0, 0));
    }
    let mut busy = target();
    busy.snapshot.threads = vec![Thread::default(); 2];
    for (target, is_waiting) in [(target(), false), (busy, true)] {
        for ledger in ledgers(&target, &[hooked], &pages(2), is_waiting) {
            assert_eq!(ledger.hooks, coverage(2 * PAGE, 0, 0, 6 * PAGE));
        }
    }
}

#[test]
fn a_later_block_in_a_recorded_ones_place_is_not_rounding() {
    // Each of the last four pages held two blocks of half a page when the live set was copied.
    let mut blocks = pages(4);
    blocks.extend((8..16).map(|half| block(HOOKED + half * PAGE / 2, PAGE / 2)));
    for ledger in ledgers(&target(), &[hooked], &blocks, false) {
        assert_eq!(term(&ledger, "rounding"), 12 * 16);
        let mut rows = ledger.entries.iter();
        let row = rows.find(|row| row.path == "heap/live/rounding").unwrap();
        assert_eq!((row.resident, row.how), (12 * 16, How::Estimated));
        assert_eq!(ledger.hooks, coverage(8 * PAGE, 0, 0, 0));
    }
}

#[test]
fn a_heap_too_small_to_be_sampled_is_not_unseen() {
    let recorded = Recorded {
        live: LiveSet::Sampled {
            blocks: &[],
            requested: 0,
            standard_error: 0,
        },
        interval: 32 << 10,
        is_waiting: true,
        ..Recorded::default()
    };
    let ledger = explain_with(&target(), &[], &[hooked], &recorded);
    assert_eq!(ledger.hooks, coverage(8 * PAGE, 0, 0, 0));
}
