//! Which roots hold more or less than they did.

use super::view::{Counts, names_of};
use ptally_ledger::Tree;
use ptally_ledger::holders::{Holders, SHARED, UNREACHABLE, root_of};
use ptally_ledger::path::UNEXPLAINED;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The bytes of one root at two moments.
#[derive(Debug, PartialEq, Serialize)]
pub struct Change {
    /// Its path. A part of `shared` is named by its roots: `shared by A and B`.
    pub root: String,
    /// What it retained before.
    pub before: u64,
    /// What it retains now.
    pub after: u64,
    /// The difference.
    pub change: i64,
    /// The steps below it where most of the change is, with the counts of now.
    pub trail: String,
}

/// The roots that changed, the most first. They sum to the change of the live bytes.
pub fn changes(before: &Holders, after: &Holders) -> Vec<Change> {
    let mut by_root = BTreeMap::<String, [u64; 2]>::new();
    for (side, holders) in [before, after].into_iter().enumerate() {
        for (root, bytes) in holders.roots() {
            by_root.entry(root.to_owned()).or_default()[side] = bytes;
        }
        for sharers in &holders.sharers {
            let rest = &mut by_root.entry(SHARED.to_owned()).or_default()[side];
            let bytes = sharers.retained.min(*rest);
            *rest -= bytes;
            by_root
                .entry(format!("{SHARED} by {}", names_of(sharers)))
                .or_default()[side] += bytes;
        }
    }
    // The same bytes are the one or the other, by whether the process ran while it was read.
    if let Some(unexplained) = by_root.remove(UNEXPLAINED) {
        let unreachable = by_root.remove(UNREACHABLE).unwrap_or_default();
        let both = [0, 1].map(|side| unreachable[side].saturating_add(unexplained[side]));
        by_root.insert(format!("{UNREACHABLE} or {UNEXPLAINED}"), both);
    }
    let tree = Tree::between(&before.as_entries(), &after.as_entries());
    let roots = tree
        .rows()
        .filter(|row| root_of(&row.path) == row.path && row.path != SHARED);
    let roots: FxHashMap<_, _> = roots.map(|row| (row.path.as_str(), row)).collect();
    let counts = Counts::of(after);
    let mut changes: Vec<_> = (by_root.into_iter())
        .filter(|(_, [before, after])| before != after)
        .map(|(root, [before, after])| Change {
            trail: roots
                .get(root.as_str())
                .map(|row| counts.trail(row))
                .unwrap_or_default(),
            root,
            before,
            after,
            change: ptally_base::units::change(before, after),
        })
        .collect();
    changes.sort_by_key(|change| Reverse(change.change.unsigned_abs()));
    changes
}
