//! The owner tree of a recording: completed with rules and stacks.

mod origins;
mod rules;

pub use rules::Rules;

use crate::stacks::{Reader, is_interpreter};
use ptally_base::units::duration;
use ptally_ledger::owners::{self, Culprit, OwnerRow, OwnerTree, UNCLASSIFIED};
use ptally_ledger::{Explanation, StackBytes};
use ptally_process::How;
use ptally_store::{CallsiteId, LedgerInfo, Metric, Reason, Recording};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::time::Duration;

const UNREPORTED: &str = "heap-unreported";
const BY_RULE: &str = "Blocks whose stacks match an owner rule.";
const STACKS_LISTED: usize = 10;
const CALLSITES_NAMED: usize = 100;

/// Gives `ledger`, which is the recording's `info`, its finished owner tree, or none if nothing has
/// an owner. Reporters run only at safe points, so the tree is that of the nearest one.
pub(crate) fn complete(
    recording: &Recording,
    info: &LedgerInfo,
    ledger: &mut Explanation,
    rules: &Rules,
) -> anyhow::Result<()> {
    let reported = recording.ledgers()?.into_iter();
    let reported =
        reported.filter(|other| other.upid == info.upid && other.reason == Reason::Report);
    ledger.owners = match reported.min_by_key(|other| other.ts.abs_diff(info.ts)) {
        Some(nearest) if nearest.id != info.id => {
            let time = Duration::from_nanos(nearest.ts.saturating_sub(recording.start()?));
            ledger.notes.push(format!(
                "the owners are those of the nearest safe point, {} after the start",
                duration(time)
            ));
            let mut tree = finished(recording, &recording.explanation(nearest.id)?, rules)?;
            if let (Some(tree), Some(now)) = (&mut tree, &ledger.owners) {
                grow_to(tree, now.heap);
            }
            tree
        }
        _ => finished(recording, ledger, rules)?,
    };
    Ok(())
}

/// Gives the tree of another moment a row for what it lacks of `heap`, unless that is little.
fn grow_to(tree: &mut OwnerTree, heap: u64) {
    const LEAST_GROWTH: u64 = 1 << 20;
    let growth = heap.saturating_sub(tree.heap);
    if growth >= LEAST_GROWTH.max(heap / 50) {
        tree.rows.push(OwnerRow {
            path: UNREPORTED.to_owned(),
            bytes: growth,
            how: How::Estimated,
            description: "What the heap has more than at the nearest safe point.".to_owned(),
            ..OwnerRow::default()
        });
        tree.heap = heap;
        tree.settle();
    }
}

fn finished(
    recording: &Recording,
    ledger: &Explanation,
    rules: &Rules,
) -> anyhow::Result<Option<OwnerTree>> {
    let modules = recording.mappings()?;
    let rules = rules.for_modules(&modules);
    let may_match = !rules.is_empty() || modules.iter().any(|module| is_interpreter(&module.name));
    let is_wanted = |tree: &OwnerTree| tree.has_owners() || may_match;
    let Some(mut tree) = ledger.owners.clone().filter(is_wanted) else {
        return Ok(None);
    };
    // Sites are per thread, and a reader thinks in stacks.
    let sites = recording.sites()?;
    let by_callsite = |bytes: fn(&StackBytes) -> u64| {
        let mut sums = FxHashMap::<CallsiteId, u64>::default();
        for stack in ledger.stacks.iter().filter(|stack| bytes(stack) > 0) {
            if let Some(site) = sites.get(stack.stack) {
                let sum = sums.entry(site.callsite).or_default();
                *sum = sum.saturating_add(bytes(stack));
            }
        }
        sums
    };
    let mut unclaimed = by_callsite(|stack| stack.unclassified);
    if may_match {
        let stacks = recording.stack_tree()?;
        let mut matcher = rules.matcher(stacks, &modules);
        let (mut by_rule, mut by_source) = (FxHashMap::default(), FxHashMap::default());
        unclaimed.retain(|&callsite, &mut bytes| {
            let sum: Option<&mut u64> = match matcher.owner_of(callsite) {
                Some(owner) => Some(by_rule.entry(owner).or_default()),
                None => origins::innermost(stacks, callsite)
                    .map(|function| by_source.entry(function).or_default()),
            };
            sum.map(|sum| *sum = sum.saturating_add(bytes)).is_none()
        });
        let ruled = by_rule
            .into_iter()
            .map(|(owner, bytes)| ((owner.to_owned(), BY_RULE), bytes));
        let mut found: FxHashMap<_, _> = ruled.collect();
        for (function, bytes) in by_source {
            if let Some(owner) = origins::owner(&stacks.symbol(&function)) {
                let sum = found.entry(owner).or_default();
                *sum = sum.saturating_add(bytes);
            }
        }
        classify(&mut tree, found);
    }
    tree.settle();
    tree.unclaimed = culprits(recording, unclaimed)?;
    tree.claimed_twice = culprits(recording, by_callsite(|stack| stack.claimed_twice))?;
    Ok(Some(tree).filter(OwnerTree::has_owners))
}

/// Moves bytes from the unclassified heap to the owners that their stacks show, each with its
/// description.
fn classify(tree: &mut OwnerTree, found: FxHashMap<(String, &str), u64>) {
    let Some(rest) = tree.rows.iter_mut().find(|row| row.path == UNCLASSIFIED) else {
        return;
    };
    let row = |((path, description), bytes): ((String, &str), u64)| OwnerRow {
        path,
        bytes,
        description: description.to_owned(),
        ..rest.clone()
    };
    let mut rows: Vec<_> = found.into_iter().map(row).collect();
    owners::fit(&mut rows.iter_mut().collect::<Vec<_>>(), rest.bytes);
    rest.bytes -= rows.iter().map(|row| row.bytes).sum::<u64>();
    tree.rows.extend(rows);
}

fn culprits(
    recording: &Recording,
    by_callsite: FxHashMap<CallsiteId, u64>,
) -> anyhow::Result<Vec<Culprit>> {
    let mut largest: Vec<_> = by_callsite.into_iter().collect();
    largest.sort_unstable_by_key(|&(callsite, bytes)| (Reverse(bytes), callsite));
    let mut reader = Reader::for_few(recording);
    let named = |(callsite, bytes)| {
        let lines = reader.stack(callsite, Metric::Live)?.lines;
        let stack = lines.iter().map(|line| line.name.clone()).collect();
        anyhow::Ok(Culprit { bytes, stack })
    };
    // Calls from several lines of the same functions read alike.
    let mut merged: Vec<Culprit> = Vec::new();
    for culprit in largest.into_iter().take(CALLSITES_NAMED).map(named) {
        let culprit = culprit?;
        match merged.iter_mut().find(|known| known.stack == culprit.stack) {
            Some(known) => known.bytes = known.bytes.saturating_add(culprit.bytes),
            None => merged.push(culprit),
        }
    }
    merged.sort_by_key(|culprit| Reverse(culprit.bytes));
    merged.truncate(STACKS_LISTED);
    Ok(merged)
}
