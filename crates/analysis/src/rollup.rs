//! The ledger in a few rows whose names never come from the program, for series over time.

use ptally_ledger::{Entry, path};
use std::collections::{BTreeMap, BTreeSet};

/// The rows whose names are the ledger's own.
pub(crate) const FIXED_ROWS: [&str; 13] = [
    path::REQUESTED,
    path::ROUNDING,
    path::INHERITED,
    path::EARLIER,
    path::UNRECORDED,
    path::RELEASABLE,
    path::FRAGMENTED,
    path::CACHED,
    path::METADATA,
    path::UNSPLIT,
    path::KERNEL,
    path::PROFILER,
    path::UNEXPLAINED,
];
/// However long a process is watched, it gets no more rows than this, and `other`.
const MOST_ROWS: usize = 48;
const OTHER: &str = "other";

/// A row's figures.
#[derive(Clone, Copy, Default)]
pub struct Bytes {
    /// Its part of RSS.
    pub resident: u64,
    /// Its bytes in swap.
    pub swapped: u64,
}

impl Bytes {
    fn add(&mut self, other: Self) {
        self.resident = self.resident.saturating_add(other.resident);
        self.swapped = self.swapped.saturating_add(other.swapped);
    }
}

/// Rows by name.
pub type Rows = BTreeMap<String, Bytes>;

/// The row that `leaf` is counted in: one of the heap's own, a runtime's area, or a top-level row.
fn summary_row(leaf: &str) -> String {
    let mut fixed = FIXED_ROWS.iter().chain(&[path::LIVE]);
    if let Some(row) = fixed.find(|row| path::is_under(leaf, row)) {
        return (*row).to_owned();
    }
    let depth = if path::is_under(leaf, "runtime") {
        3
    } else {
        1
    };
    let row = leaf.split('/').take(depth).collect::<Vec<_>>().join("/");
    row.replace(['(', ')'], "").replace(
        |c: char| !c.is_ascii_alphanumeric() && !"/_.".contains(c),
        "-",
    )
}

/// Sums `entries` into rows that still add up to RSS.
fn summary_rows(entries: &[Entry]) -> Rows {
    let mut rows = Rows::new();
    for &Entry {
        ref path,
        resident,
        swapped,
        ..
    } in entries
    {
        rows.entry(summary_row(path))
            .or_default()
            .add(Bytes { resident, swapped });
    }
    rows
}

/// The resident bytes of each such row.
pub fn resident(entries: &[Entry]) -> BTreeMap<String, u64> {
    let rows = summary_rows(entries).into_iter();
    rows.map(|(row, bytes)| (row, bytes.resident)).collect()
}

/// Keeps the set of rows bounded and steady from poll to poll.
#[derive(Default)]
pub struct BoundedRows(BTreeSet<String>);

impl BoundedRows {
    /// Every row that was ever seen, also if it is empty now: a series should not vanish.
    pub fn of(&mut self, entries: &[Entry]) -> Rows {
        let mut rows: Rows = self
            .0
            .iter()
            .map(|row| (row.clone(), Bytes::default()))
            .collect();
        let mut found: Vec<_> = summary_rows(entries).into_iter().collect();
        found.sort_by_key(|(_, bytes)| std::cmp::Reverse(bytes.resident));
        for (row, bytes) in found {
            let has_room = self.0.len() < MOST_ROWS || self.0.contains(&row);
            let row = if has_room { row } else { OTHER.to_owned() };
            self.0.insert(row.clone());
            rows.entry(row).or_default().add(bytes);
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_from_the_program_are_cut_off() {
        for (leaf, row) in [
            ("heap/live", "heap/live"),
            ("heap/unsplit/large-blocks", "heap/unsplit"),
            ("stacks/worker-17", "stacks"),
            ("runtime/jvm/heap/used", "runtime/jvm/heap"),
            ("runtime/jvm/(several areas)", "runtime/jvm/several-areas"),
        ] {
            assert_eq!(summary_row(leaf), row);
        }
    }

    #[test]
    fn ever_new_rows_are_bounded_and_keep_their_bytes() {
        let mut bounded = BoundedRows::default();
        for poll in 0..200 {
            let rows = bounded.of(&[Entry {
                path: format!("runtime/v8/space-{poll}"),
                resident: 7,
                ..Entry::default()
            }]);
            assert!(rows.len() <= MOST_ROWS + 1);
            assert_eq!(rows.values().map(|bytes| bytes.resident).sum::<u64>(), 7);
        }
    }
}
