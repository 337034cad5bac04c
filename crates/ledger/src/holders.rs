//! What keeps the live blocks alive, as plain data.

use crate::{Entry, Tree, path};
use std::collections::BTreeMap;

/// Variables by symbol, and memory that has no better name.
pub const GLOBALS: &str = "globals";
/// Stacks, registers and thread-local variables, by thread.
pub const THREADS: &str = "threads";
/// The globals of Python's modules.
pub const PYTHON: &str = "python";
/// What several roots hold.
pub const SHARED: &str = "shared";
/// What no root holds.
pub const UNREACHABLE: &str = "unreachable";
/// The leaf with a row's own blocks, where it also has rows below it.
pub const OWN: &str = "(self)";

/// What holds the live blocks of one process. Sizes are usable bytes, resident or not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holders {
    /// Leaves that sum to the live bytes, sorted by path.
    pub entries: Vec<Holding>,
    /// The largest parts of [`SHARED`].
    pub sharers: Vec<Sharers>,
    /// What limits the answer.
    pub notes: Vec<String>,
}

/// A leaf of the holders' tree.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holding {
    /// A root, and then fields, classes and sizes: `globals/g_sessions/Session/history`.
    pub path: String,
    /// The bytes of its blocks.
    pub retained: u64,
    /// How many blocks it has.
    pub blocks: u64,
    /// How many of them are of the class or size that the path ends with. The rest are their parts.
    pub objects: u64,
}

/// Some roots, and the bytes that they hold together.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sharers {
    /// Their paths. There are none if they are too many to name.
    pub roots: Vec<String>,
    /// The bytes that each of them leads to, and no other root.
    pub retained: u64,
}

impl Holding {
    /// The path of the row that it gives the own blocks of.
    pub fn row(&self) -> &str {
        let above = self
            .path
            .strip_suffix(OWN)
            .and_then(|path| path.strip_suffix('/'));
        above.unwrap_or(&self.path)
    }
}

/// The start of `path` that names its root.
pub fn root_of(path: &str) -> &str {
    let depth = match path.split('/').next() {
        Some(GLOBALS) => 2,
        Some(THREADS | PYTHON) => 3,
        _ => 1,
    };
    path::ancestors(path).nth(depth - 1).unwrap_or(path)
}

impl Holders {
    /// The bytes of `ancestor` and all below it.
    pub fn retained_under(&self, ancestor: &str) -> u64 {
        let below = self
            .entries
            .iter()
            .filter(|entry| path::is_under(&entry.path, ancestor));
        below
            .map(|entry| entry.retained)
            .fold(0, u64::saturating_add)
    }

    /// The bytes of each root, by its path.
    pub fn roots(&self) -> BTreeMap<&str, u64> {
        let mut roots = BTreeMap::<_, u64>::new();
        for entry in &self.entries {
            let sum = roots.entry(root_of(&entry.path)).or_default();
            *sum = sum.saturating_add(entry.retained);
        }
        roots
    }

    /// Its leaves as a ledger has them, with retained bytes for resident ones.
    pub fn as_entries(&self) -> Vec<Entry> {
        let entry = |holding: &Holding| Entry {
            path: holding.path.clone(),
            resident: holding.retained,
            ..Entry::default()
        };
        self.entries.iter().map(entry).collect()
    }

    /// Its leaves as a tree.
    pub fn tree(&self) -> Tree {
        Tree::of(&self.as_entries())
    }
}
