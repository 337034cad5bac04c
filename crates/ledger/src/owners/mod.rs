//! The owner tree: whose the allocated bytes are, by the program's own account.
//!
//! Its heap rows sum to the ledger's live blocks. Where accounts overlap, a byte goes to the first
//! of: a reporter that claimed its block, a pool's block, a named range, a scope.

mod declared;
mod reports;
mod scopes;

pub use declared::*;

use crate::{Claims, Entry, Explanation, LiveSet, Reconciliation, Recorded, path};
use ptally_process::{How, Process, Runs};
use scopes::Scoped;
use std::collections::BTreeMap;

/// Live heap that has no owner.
pub const UNCLASSIFIED: &str = "heap-unclassified";
/// What the allocator added to the sizes that were asked for.
pub const ROUNDING: &str = "heap-rounding";
const LONGEST_PATH: usize = 1024;

/// Where an owner's bytes are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// In live blocks.
    #[default]
    Heap,
    /// In other accessible memory.
    NonHeap,
}

/// A row of the owner tree.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnerRow {
    /// Its place in the tree.
    pub path: String,
    /// Where the bytes are. A path may have a row of each kind.
    pub kind: Kind,
    /// Its bytes, resident or not.
    pub bytes: u64,
    /// How the number is known.
    pub how: How,
    /// What its reporter says it is.
    pub description: String,
}

/// The owners of one process at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnerTree {
    /// The usable bytes of all live blocks, and the sum of the heap rows.
    pub heap: u64,
    /// The rows. After [`Self::settle`] they are sorted leaves.
    pub rows: Vec<OwnerRow>,
    /// What was wrong with a reporter or an owner, in a sentence that names it.
    pub problems: Vec<String>,
    /// The stacks with the most bytes that nobody claimed. A view that can name stacks fills it.
    pub unclaimed: Vec<Culprit>,
    /// The same for bytes that were claimed twice.
    pub claimed_twice: Vec<Culprit>,
}

/// A stack and the bytes that it is listed for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Culprit {
    /// Requested bytes.
    pub bytes: u64,
    /// Function names, leaf first.
    pub stack: Vec<String>,
}

impl OwnerTree {
    /// Its leaves in the shape that views of a ledger take.
    pub fn entries(&self) -> Vec<Entry> {
        // A path may have a row of each kind, and they are neighbours.
        let entry = |rows: &[OwnerRow]| Entry {
            path: rows[0].path.clone(),
            resident: rows
                .iter()
                .map(|row| row.bytes)
                .fold(0, u64::saturating_add),
            private: None,
            swapped: 0,
            how: rows.iter().map(|row| row.how).max().unwrap_or_default(),
        };
        self.rows
            .chunk_by(|a, b| a.path == b.path)
            .map(entry)
            .collect()
    }

    /// The bytes of `ancestor` and all below it.
    pub fn bytes_under(&self, ancestor: &str) -> u64 {
        let below = self
            .rows
            .iter()
            .filter(|row| path::is_under(&row.path, ancestor));
        below.map(|row| row.bytes).fold(0, u64::saturating_add)
    }

    /// Whether anything has an owner, or tried to have one.
    pub fn has_owners(&self) -> bool {
        let is_owner = |row: &OwnerRow| ![UNCLASSIFIED, ROUNDING].contains(&row.path.as_str());
        !self.problems.is_empty() || self.rows.iter().any(is_owner)
    }

    /// Adds up equal rows and sorts them. A row with rows below it becomes their sibling `other`.
    pub fn settle(&mut self) {
        loop {
            let mut merged = BTreeMap::<(String, Kind), OwnerRow>::new();
            for row in self.rows.drain(..) {
                let sum = merged.entry((row.path.clone(), row.kind));
                sum.and_modify(|sum| {
                    sum.bytes = sum.bytes.saturating_add(row.bytes);
                    sum.how = sum.how.max(row.how);
                })
                .or_insert(row);
            }
            merged.retain(|_, row| row.bytes > 0 || row.path == UNCLASSIFIED);
            let mut moved = false;
            for row in merged.values() {
                let (mut row, prefix) = (row.clone(), format!("{}/", row.path));
                let next = merged.range((prefix.clone(), Kind::Heap)..).next();
                if next.is_some_and(|((path, _), _)| path.starts_with(&prefix)) {
                    (row.path, moved) = (prefix + "other", true);
                }
                self.rows.push(row);
            }
            if !moved {
                return;
            }
        }
    }
}

/// Why `path` cannot name an owner, if it cannot.
pub fn fault_of(path: &str) -> Option<&'static str> {
    if path.len() > LONGEST_PATH {
        Some("is longer than 1024 bytes")
    } else if path.split('/').any(str::is_empty) {
        Some("has an empty part (write \\ for a slash within a name)")
    } else if path.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) {
        Some("has control characters or is not UTF-8")
    } else if [UNCLASSIFIED, ROUNDING]
        .iter()
        .any(|own| path::is_under(path, own))
    {
        Some("is one that ptally works out itself")
    } else {
        None
    }
}

/// The start of a path that may be of any length, for a message.
fn quoted(path: &str) -> String {
    format!("`{}`", path.chars().take(80).collect::<String>())
}

/// Adds the owner tree to a finished ledger, and to its stacks what each has unclassified.
pub(crate) fn add(
    process: &Process,
    claims: &Claims,
    recorded: &Recorded,
    ledger: &mut Explanation,
) {
    let Some(declared) = recorded.declared else {
        return;
    };
    let segments = claims.settle().into_iter();
    let spans = segments.filter(|segment| claims.info(segment.owner).heap.is_some());
    let accessible = process
        .regions()
        .iter()
        .filter(|region| region.protection.is_accessible());
    let accessible: Runs = accessible.map(|region| region.range()).collect();
    let space = scopes::Space {
        live: recorded.live,
        heap: &spans.map(|segment| segment.range).collect(),
        accessible: &accessible,
    };
    let walked = ledger
        .reconciliation
        .as_ref()
        .map_or(0, |bridge| bridge.live);
    let is_exact = matches!(recorded.live, LiveSet::Exact(_));

    let matched = ledger
        .reconciliation
        .as_ref()
        .filter(|_| is_exact)
        .and_then(recorded_usable)
        .unwrap_or(0);

    let mut problems = Vec::new();
    let mut runs = reports::usable_runs(&declared.runs, &mut problems);
    // A reporter that does not fit is left out with its claims, which changes all the rest.
    loop {
        let claimed = reports::Claimed::by(&runs, is_exact);
        let mut scoped = Scoped::measure(space, declared, &claimed.blocks);
        let heap = if is_exact || walked == 0 {
            walked.max(scoped.usable)
        } else {
            walked
        };
        // A custom heap does not tell its blocks' usable sizes, but the walk may have.
        scoped.rounding = scoped
            .rounding
            .saturating_add(matched.saturating_sub(scoped.usable));
        let shares = reports::share_out(&runs, &claimed, &mut scoped.rows);
        let counted = scoped.rows.iter().filter(|row| row.how == How::Counted);
        let room = [
            (Kind::Heap, heap.saturating_sub(total(counted, Kind::Heap))),
            (
                Kind::NonHeap,
                accessible
                    .bytes()
                    .saturating_sub(total(&scoped.rows, Kind::NonHeap)),
            ),
        ];
        if let Some((index, problem)) = reports::over_reporter(&runs, &shares, room) {
            runs.remove(index);
            problems.push(problem);
            continue;
        }
        problems.extend(claimed.problems);
        problems.append(&mut scoped.problems);
        for stack in &mut ledger.stacks {
            stack.unclassified = scoped.unclassified.get(&stack.stack).copied().unwrap_or(0);
        }
        for (&address, &bytes) in &claimed.twice {
            let stack = space.block_at(address).map(|block| block.stack);
            if let Some(Ok(at)) =
                stack.map(|id| ledger.stacks.binary_search_by_key(&id, |s| s.stack))
            {
                ledger.stacks[at].claimed_twice =
                    ledger.stacks[at].claimed_twice.saturating_add(bytes);
            }
        }
        scoped
            .rows
            .extend(shares.into_iter().flat_map(|share| share.rows));
        let rows = with_remainder(scoped, heap, is_exact);
        ledger.owners = Some(OwnerTree {
            heap,
            rows,
            problems,
            ..OwnerTree::default()
        });
        return;
    }
}

/// The walked sizes of the recorded blocks: the reconciliation's first step is their rounding.
fn recorded_usable(bridge: &Reconciliation) -> Option<u64> {
    bridge
        .requested?
        .checked_add_signed(bridge.to_live.first()?.bytes)
}

fn total<'a>(rows: impl IntoIterator<Item = &'a OwnerRow>, kind: Kind) -> u64 {
    let of_kind = rows.into_iter().filter(|row| row.kind == kind);
    of_kind.map(|row| row.bytes).fold(0, u64::saturating_add)
}

/// Shrinks `rows` in proportion if they hold more than `room`, which makes them estimates.
pub fn fit(rows: &mut [&mut OwnerRow], room: u64) {
    let wanted: u128 = rows.iter().map(|row| u128::from(row.bytes)).sum();
    if wanted > room.into() {
        for row in rows {
            row.bytes = (u128::from(row.bytes) * u128::from(room) / wanted) as u64;
            row.how = How::Estimated;
        }
    }
}

/// Completes the heap's rows so that they sum to `heap`.
fn with_remainder(scoped: Scoped, heap: u64, is_exact: bool) -> Vec<OwnerRow> {
    let mut rows = scoped.rows;
    let counted = total(
        rows.iter().filter(|row| row.how == How::Counted),
        Kind::Heap,
    );
    let is_estimate = |row: &&mut OwnerRow| row.kind == Kind::Heap && row.how != How::Counted;
    fit(
        &mut rows.iter_mut().filter(is_estimate).collect::<Vec<_>>(),
        heap.saturating_sub(counted),
    );
    let left = heap.saturating_sub(total(&rows, Kind::Heap));
    let rounding = scoped.rounding.min(left);
    rows.extend(
        [(ROUNDING, rounding), (UNCLASSIFIED, left - rounding)].map(|(path, bytes)| OwnerRow {
            path: path.to_owned(),
            bytes,
            how: if is_exact {
                How::Counted
            } else {
                How::Estimated
            },
            ..OwnerRow::default()
        }),
    );
    rows
}
