//! The holders as people read them: `globals/g_sessions → 150,000 × Session → history`.

use ptally_base::units::{count, size};
use ptally_ledger::Tree;
use ptally_ledger::holders::{Holders, OWN, SHARED, Sharers, root_of};
use rustc_hash::FxHashMap;

/// What every view says of the method.
pub const CAVEAT: &str =
    "The scan is conservative: a stale word can hide a leak, and a disguised pointer can fake one.";
const ARROW: &str = "→ ";

/// The root that holds the most, or the roots that do together.
pub struct Largest {
    /// Their paths.
    pub roots: String,
    /// Their bytes.
    pub retained: u64,
    /// The steps below that lead to most of those; it may be empty.
    pub trail: String,
}

/// The number of objects in each row.
pub(super) struct Counts<'h>(FxHashMap<&'h str, u64>);

impl<'h> Counts<'h> {
    pub fn of(holders: &'h Holders) -> Self {
        Self(
            holders
                .entries
                .iter()
                .map(|entry| (entry.row(), entry.objects))
                .collect(),
        )
    }

    fn label(&self, row: &Tree) -> String {
        match self.0.get(row.path.as_str()) {
            Some(&objects @ 2..) => format!("{} × {}", count(objects), row.name),
            _ => row.name.clone(),
        }
    }

    /// The steps below `root` that each have at least half of its weight.
    pub fn trail(&self, root: &Tree) -> String {
        let heaviest = |row: &&'_ Tree| -> Option<usize> {
            let mut children = row.children.iter();
            children.position(|child| child.name != OWN && child.weight > root.weight / 2)
        };
        let rows = std::iter::successors(Some(root), |row| Some(&row.children[heaviest(row)?]));
        let labels: Vec<_> = rows.skip(1).map(|row| self.label(row)).collect();
        labels.join(&format!(" {ARROW}"))
    }
}

/// The names of roots that share something.
pub(super) fn names_of(sharers: &Sharers) -> String {
    match &sharers.roots[..] {
        [] => "five or more roots".to_owned(),
        [only] => only.clone(),
        [others @ .., last] => format!("{} and {last}", others.join(", ")),
    }
}

/// Says how much some roots share.
pub fn sharing_sentence(sharers: &Sharers) -> String {
    format!(
        "{} is shared by {}.",
        size(sharers.retained),
        names_of(sharers)
    )
}

/// What to name first, unless there are no blocks.
pub fn largest(holders: &Holders) -> Option<Largest> {
    let mut roots = holders.roots();
    // Roots that are too many to name tell nothing, unless they have most of the heap.
    let half = holders.retained_under("") / 2;
    let shared = (holders.sharers.iter())
        .find(|sharers| !sharers.roots.is_empty() || sharers.retained > half);
    if let Some(bytes) = roots.get_mut(SHARED) {
        *bytes = shared.map_or(0, |sharers| sharers.retained);
    }
    let (root, retained) = roots.into_iter().max_by_key(|&(_, bytes)| bytes)?;
    let tree = holders.tree();
    let row = tree.find(root)?;
    Some(Largest {
        roots: shared
            .filter(|_| root == SHARED)
            .map_or(root.to_owned(), names_of),
        retained,
        // That of `shared` may be of other roots.
        trail: match retained > row.weight / 4 * 3 {
            true => Counts::of(holders).trail(row),
            false => String::new(),
        },
    })
}

/// The tree as `fold` arranges it, with counts in its names. A row's own bytes have no line.
pub fn shown_tree(holders: &Holders, fold: impl FnOnce(Tree) -> Tree) -> Tree {
    fn prepare(row: &mut Tree, counts: &Counts) {
        if root_of(&row.path) != row.path && row.name != OWN {
            row.name = format!("{ARROW}{}", counts.label(row));
        }
        // Beside one other child it stays for now, or that one would be joined to its parent.
        if row.children.len() > 2 {
            row.children.retain(|child| child.name != OWN);
        }
        row.children
            .iter_mut()
            .for_each(|child| prepare(child, counts));
    }
    fn finish(row: &mut Tree) {
        let joined = row.name.replace(&format!("/{ARROW}"), &format!(" {ARROW}"));
        row.name = joined.trim_start_matches(ARROW).to_owned();
        row.children.retain(|child| child.name != OWN);
        row.children.iter_mut().for_each(finish);
    }
    let mut tree = holders.tree();
    prepare(&mut tree, &Counts::of(holders));
    let mut tree = fold(tree);
    finish(&mut tree);
    tree
}
