//! The engine on made-up processes, whose every byte is known.

use super::explain_with;
use crate::{
    Explanation, LiveBlock, LiveSet, OwnedMapping, PageTally, Recorded, SampledBlock, SiteId,
};
use ptally_allocators::{Report, Sink};
use ptally_process::fake::FakeTarget;
use ptally_process::{Address, Counter, How, Process, Term};
use std::ops::Range;

const PAGE: u64 = 4096;
const BASE: Address = Address(0x10_0000);

fn pages(range: Range<u64>) -> Range<Address> {
    BASE + range.start * PAGE..BASE + range.end * PAGE
}

/// Sixteen pages in one mapping, of which the first eight are resident.
fn target() -> FakeTarget {
    let mut target = FakeTarget::default();
    target
        .map(BASE.0..pages(0..16).end.0, "")
        .touch(BASE.0..pages(0..8).end.0);
    target
}

#[track_caller]
fn check(explanation: &Explanation, expected: &[(&str, u64)]) {
    let rows: Vec<_> = explanation
        .entries
        .iter()
        .map(|entry| (entry.path.as_str(), entry.resident))
        .collect();
    assert_eq!(rows, expected);
    assert_eq!(explanation.resident_under(""), explanation.rss);
    if let Some(bridge) = &explanation.reconciliation {
        let sum = |from: u64, terms: &[Term]| {
            terms
                .iter()
                .fold(from, |sum, term| sum.wrapping_add_signed(term.bytes))
        };
        assert_eq!(
            sum(bridge.requested.unwrap_or(bridge.live), &bridge.to_live),
            bridge.live
        );
        assert_eq!(sum(bridge.live, &bridge.to_rss), explanation.rss);
    }
}

/// Page 0 has a header, a 96-byte block and a cached one. Pages 1 and 2 are free, and 3 and 4 are
/// not described. A large block starts at page 5 and runs past what is resident.
fn allocator(heap: &mut PageTally) -> Report {
    heap.span(pages(0..12), "toy heap");
    heap.live(pages(5..12));
    heap.metadata(BASE..BASE + 16);
    heap.live(BASE + 16..BASE + 112);
    heap.cached(BASE + 112..BASE + 144);
    heap.free(BASE + 144..pages(0..3).end);
    let value = Some(heap.totals().live + 40);
    let counter = Some(Counter {
        name: "toy.used".into(),
        value,
        terms: vec![Term::plus("cached", 32)],
    });
    Report {
        counter,
        ..Report::default()
    }
}

const AROUND_LIVE: [(&str, u64); 5] = [
    ("heap/free/cached", 32),
    ("heap/free/fragmented", PAGE - 144),
    ("heap/free/releasable", 2 * PAGE),
    ("heap/metadata", 16),
    ("heap/unsplit", 2 * PAGE),
];

fn with_live<'a>(live: &[(&'a str, u64)]) -> Vec<(&'a str, u64)> {
    let mut rows = [&AROUND_LIVE, live].concat();
    rows.sort_unstable();
    rows
}

fn block(address: Address, requested: u64, usable: u64, stack: u32) -> LiveBlock {
    LiveBlock {
        address,
        requested,
        usable,
        stack: SiteId(stack),
    }
}

fn recorded(live: LiveSet) -> Recorded {
    Recorded {
        live,
        ..Recorded::default()
    }
}

#[test]
fn blocks_are_intersected_with_resident_pages() {
    let explanation = explain_with(&target(), &[], &[allocator], &Recorded::default());
    check(&explanation, &with_live(&[("heap/live", 3 * PAGE + 96)]));
    assert_eq!(explanation.heaps[0].not_resident, 4 * PAGE);
    let counter = explanation.reconciliation.unwrap().counter.unwrap();
    assert_eq!(
        counter.terms,
        [Term::plus("cached", 32), Term::plus("not accounted for", 8)]
    );
}

#[test]
fn on_larger_pages_less_is_releasable() {
    let mut target = target();
    target.snapshot.page_size = 4 * PAGE;
    let explanation = explain_with(&target, &[], &[allocator], &Recorded::default());
    assert_eq!(explanation.resident_under("heap/free/releasable"), 0);
    assert_eq!(
        explanation.resident_under("heap/free/fragmented"),
        3 * PAGE - 144
    );
}

#[test]
fn a_runtimes_area_inside_a_block_is_the_runtimes() {
    let runtime = |_: &Process, claims: &mut dyn ptally_runtimes::Sink| {
        let owner = claims.owner("runtime/toy/free", "toy area", How::Counted);
        claims.claim(pages(5..6).start + 100..pages(5..7).end, owner);
        claims.carve(owner, "runtime/toy/used", 500, How::Counted);
    };
    let explanation = explain_with(&target(), &[runtime], &[allocator], &Recorded::default());
    let rows = [
        ("heap/live", PAGE + 196),
        ("runtime/toy/free", 2 * PAGE - 600),
        ("runtime/toy/used", 500),
    ];
    check(&explanation, &with_live(&rows));
    assert_eq!(explanation.heaps[0].moved, 2 * PAGE - 100);
}

#[test]
fn crossing_claims_surface_and_a_guess_yields_to_proof() {
    let runtime = |_: &Process, claims: &mut dyn ptally_runtimes::Sink| {
        claims.counted(pages(0..4), "runtime/a", "a");
        claims.counted(pages(3..6), "runtime/b", "b");
        let guess = claims.owner("runtime/c", "c", How::Guessed);
        claims.claim(pages(5..7), guess);
    };
    let explanation = explain_with(&target(), &[runtime], &[], &Recorded::default());
    check(
        &explanation,
        &[
            ("runtime/a", 3 * PAGE),
            ("runtime/b", 3 * PAGE),
            ("runtime/c", PAGE),
            ("unexplained", PAGE),
        ],
    );
    assert_eq!(explanation.unexplained(), 2 * PAGE);
    let overlap = &explanation.overlaps[0];
    assert_eq!(
        (overlap.start..overlap.end, explanation.overlaps.len()),
        (pages(3..4), 1)
    );
}

#[test]
fn a_page_reported_twice_is_unsplit() {
    let twice = |heap: &mut PageTally| {
        heap.span(pages(0..8), "toy heap");
        heap.live(pages(0..4));
        heap.free(pages(3..4));
        heap.free(pages(4..8));
        Report::default()
    };
    let explanation = explain_with(&target(), &[], &[twice], &Recorded::default());
    check(
        &explanation,
        &[
            ("heap/free/releasable", 4 * PAGE),
            ("heap/live", 3 * PAGE),
            ("heap/unsplit", PAGE),
        ],
    );
    assert!(explanation.notes[0].contains("overlapped"));
}

#[test]
fn an_exact_live_set_splits_live_blocks_and_checks_the_walk() {
    let blocks = [
        block(BASE + 16, 90, 0, 7),
        // The walk calls this one free.
        block(pages(1..2).start, 10, 16, 8),
    ];
    let blocks = blocks.into_iter().collect();
    let in_a_child = Recorded {
        forked: true,
        is_waiting: true,
        ..recorded(LiveSet::Exact(&blocks))
    };
    let explanation = explain_with(&target(), &[], &[allocator], &in_a_child);
    let live = [
        ("heap/live/inherited", 3 * PAGE),
        ("heap/live/requested", 90),
        ("heap/live/rounding", 6),
    ];
    check(&explanation, &with_live(&live));
    let first = explanation.stacks[0];
    assert_eq!(
        (first.stack.0, first.resident, first.pinned),
        (7, 90, PAGE - 144)
    );
    assert_eq!(explanation.stacks[1].pinned, 0);
    assert_eq!(explanation.hooks.unwrap().stale, 10);
}

#[test]
fn an_exact_live_set_needs_no_walk() {
    let blocks = [
        block(BASE + 16, 90, 96, 1),
        block(pages(7..8).start, 3 * PAGE, 0, 2),
    ];
    let blocks = blocks.into_iter().collect();
    let explanation = explain_with(&target(), &[], &[], &recorded(LiveSet::Exact(&blocks)));
    let rows = [
        ("heap/live/requested", PAGE + 90),
        ("heap/live/rounding", 6),
        ("heap/unsplit", PAGE - 96),
        ("unexplained", 6 * PAGE),
    ];
    check(&explanation, &rows);
}

#[test]
fn samples_share_out_the_walked_row_and_claim_nothing() {
    let blocks = [SampledBlock {
        block: block(BASE + 16, 72, 96, 1),
        weight: 100.0,
    }];
    let sampled = recorded(LiveSet::Sampled {
        blocks: &blocks,
        requested: 7200,
        standard_error: 7000,
    });
    let explanation = explain_with(&target(), &[], &[allocator], &sampled);
    let quarter = (3 * PAGE + 96) / 4;
    check(
        &explanation,
        &with_live(&[
            ("heap/live/requested", 3 * quarter),
            ("heap/live/rounding", quarter),
        ]),
    );
    assert_eq!(explanation.stacks[0].pinned, PAGE - 144);
    check(
        &explain_with(&target(), &[], &[], &sampled),
        &[("unexplained", 8 * PAGE)],
    );
}

#[test]
fn a_recorded_mapping_names_only_what_nothing_else_explains() {
    let runtime = |_: &Process, claims: &mut dyn ptally_runtimes::Sink| {
        claims.counted(pages(0..4), "runtime/toy", "toy")
    };
    let recorded = Recorded {
        mappings: vec![OwnedMapping {
            range: pages(3..6),
            owner: "operator/".into(),
        }],
        profiler_ranges: vec![pages(7..8), pages(9..10)],
        ..Recorded::default()
    };
    let rows = [
        ("mmap/operator\\", 2 * PAGE),
        ("profiler", PAGE),
        ("runtime/toy", 4 * PAGE),
        ("unexplained", PAGE),
    ];
    check(&explain_with(&target(), &[runtime], &[], &recorded), &rows);
}

#[test]
fn the_kernels_charge_rules_when_the_page_table_disagrees() {
    for charged in [5, 11] {
        let mut target = target();
        target.snapshot.regions[0].resident = charged * PAGE;
        let explanation = explain_with(&target, &[], &[allocator], &Recorded::default());
        assert_eq!(
            [explanation.rss, explanation.resident_under("")],
            [charged * PAGE; 2]
        );
    }
}

#[test]
fn swapped_pages_are_counted_and_never_read() {
    let runtime = |process: &Process, claims: &mut dyn ptally_runtimes::Sink| {
        assert_eq!(
            [9, 10].map(|page| process.u64(BASE + page * PAGE)),
            [None, Some(0)]
        );
        claims.counted(pages(7..10), "runtime/toy", "toy");
    };
    let mut target = target();
    target.snapshot.regions[0].swapped = 2 * PAGE;
    target.snapshot.pages.as_mut().unwrap().swapped =
        [pages(9..10), pages(12..13)].into_iter().collect();
    let explanation = explain_with(&target, &[runtime], &[], &Recorded::default());
    assert_eq!(
        explanation
            .entries
            .iter()
            .map(|entry| entry.swapped)
            .collect::<Vec<_>>(),
        [PAGE, PAGE]
    );
}
