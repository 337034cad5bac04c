//! What follows from the finished rows: the reconciliation and the findings.

use crate::{Claims, Explanation, HeapSummary, findings, path};
use ptally_process::{Census, CensusRow, Counter, Term};
use std::cmp::Reverse;

const CENSUS_ROWS_KEPT: usize = 40;

pub(super) fn draw(mut claims: Claims, explanation: &mut Explanation) {
    if let Some(mut bridge) = explanation.reconciliation.take() {
        bridge.counter = way_to_counter(&explanation.heaps, bridge.live);
        bridge.to_rss = way_to_rss(explanation, bridge.live);
        bridge.to_live.retain(|term| term.bytes != 0);
        explanation.reconciliation = Some(bridge);
    }
    explanation.overlaps = claims.overlaps();
    findings::settle(explanation, claims.findings);
    explanation.notes.extend(claims.notes);
    if explanation.unexplained() >= findings::least(explanation.rss) {
        explanation.notes.extend(claims.notes_if_unexplained);
    }
    claims
        .censuses
        .retain(|(_, census)| !census.rows.is_empty());
    let censuses = claims.censuses.into_iter();
    explanation.censuses = censuses.map(|(_, census)| shortened(census)).collect();
}

fn way_to_counter(heaps: &[HeapSummary], live: u64) -> Option<Counter> {
    let heap = heaps.iter().max_by_key(|heap| heap.live)?;
    let mut counter = heap.counter.clone()?;
    counter.terms.insert(
        0,
        Term::between("blocks of other allocators", live, heap.live),
    );
    let reached = counter
        .terms
        .iter()
        .fold(live, |sum, term| sum.wrapping_add_signed(term.bytes));
    counter.terms.extend(
        counter
            .value
            .map(|value| Term::between("not accounted for", reached, value)),
    );
    counter.terms.retain(|term| term.bytes != 0);
    Some(counter)
}

fn way_to_rss(explanation: &Explanation, live: u64) -> Vec<Term> {
    let heaps = &explanation.heaps;
    let not_resident = heaps
        .iter()
        .map(|heap| heap.not_resident)
        .fold(0, u64::saturating_add);
    let moved: u64 = heaps.iter().map(|heap| heap.moved).sum();
    let under = |path| explanation.resident_under(path);
    let mut terms = vec![
        Term::minus("allocated but not resident", not_resident),
        Term::minus("shown under a runtime or a stack", moved),
        Term::between(
            "on pages that changed",
            live.wrapping_sub(not_resident).wrapping_sub(moved),
            under(path::LIVE),
        ),
        Term::plus("headers and tables", under(path::METADATA)),
        Term::plus("cached free blocks", under(path::CACHED)),
        Term::plus("free, on pages in use", under(path::FRAGMENTED)),
        Term::plus("free whole pages", under(path::RELEASABLE)),
        Term::plus("heap pages not split", under(path::UNSPLIT)),
        Term::between("outside the heap", under("heap"), explanation.rss),
    ];
    terms.retain(|term| term.bytes != 0);
    terms
}

fn shortened(mut census: Census) -> Census {
    census.rows.sort_by_key(|row| Reverse(row.bytes));
    if census.rows.len() > CENSUS_ROWS_KEPT {
        let rest = census.rows.split_off(CENSUS_ROWS_KEPT - 1);
        census.rows.push(CensusRow {
            name: crate::OTHER_CENSUS_ROWS.to_owned(),
            count: rest.iter().map(|row| row.count).sum(),
            bytes: rest
                .iter()
                .map(|row| row.bytes)
                .fold(0, u64::saturating_add),
        });
    }
    census
}
