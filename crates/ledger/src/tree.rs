//! The ledger's leaves as a tree, for every view.
//!
//! A tree is of two moments. That of one ledger is its change from nothing, so one rule sums,
//! sorts and folds both kinds.

use crate::{Entry, path};
use ptally_process::How;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// No real path is this deep. The rest of a deeper one stays in one name, since each row holds its
/// whole path.
const DEEPEST: usize = 16;

/// A row, and all below it. Each figure is the sum of its children's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree {
    /// The end of its path, after its parent's. The root has none.
    pub name: String,
    /// Its whole path. That of [gathered](Self::is_gathered) rows is their parent's and `/…`.
    pub path: String,
    /// Resident bytes, before and now.
    pub resident: [u64; 2],
    /// The part of `resident` that no other process maps. `None` where a ledger does not tell.
    pub private: [Option<u64>; 2],
    /// Bytes in swap, before and now.
    pub swapped: [u64; 2],
    /// The changes of its leaves without their signs, so bytes that only moved count too, as do
    /// shared pages that became private. For one ledger, this is its resident and swapped bytes.
    pub weight: u64,
    /// How the least well known of its leaves is known.
    pub how: How,
    /// By name; once [folded](Self::fold), the heaviest first.
    pub children: Vec<Self>,
    /// Whether it stands for several small rows, which are its children.
    pub is_gathered: bool,
    /// Whether it stands for the threads of one pool, which are its children.
    pub is_pool: bool,
    /// Whether its children are too small to show.
    pub is_closed: bool,
}

/// Which rows are too small to show.
#[derive(Clone, Copy, Debug)]
pub struct Folding {
    /// A lighter row is closed, and gathered with others like it.
    pub least: u64,
    /// Below the top level, the children after so many are gathered too.
    pub most_children: usize,
    /// Whether the top level and the heap's own rows are never gathered. They are few, and a
    /// reader looks for each by name.
    pub keeps_fixed_rows: bool,
}

impl Folding {
    /// Shows every row.
    pub const NONE: Self = Self {
        least: 0,
        most_children: usize::MAX,
        keeps_fixed_rows: true,
    };
}

fn sum_of_known(sum: Option<u64>, more: Option<u64>) -> Option<u64> {
    more.map(|more| more.saturating_add(sum.unwrap_or(0)))
        .or(sum)
}

impl Tree {
    /// The tree of one ledger. Its entries may be in any order.
    pub fn of(entries: &[Entry]) -> Self {
        Self::between(&[], entries)
    }

    /// The change from one ledger to another. A row that one of them lacks has no bytes there.
    ///
    /// A recording splits `heap/live`, and a look from outside does not. Such a row is compared
    /// whole, since its parts would all seem new.
    pub fn between(before: &[Entry], now: &[Entry]) -> Self {
        let unsplit = [before, now].map(|entries| {
            let mut paths: BTreeSet<_> = entries.iter().map(|entry| entry.path.as_str()).collect();
            for parent in entries
                .iter()
                .flat_map(|entry| path::ancestors(&entry.path))
            {
                paths.remove(parent);
            }
            paths
        });
        // Keyed by components, since `a-b` sorts between `a` and `a/b`.
        let mut leaves = BTreeMap::<Vec<&str>, Self>::new();
        for (side, entries) in [before, now].into_iter().enumerate() {
            for entry in entries {
                let whole =
                    path::ancestors(&entry.path).find(|row| unsplit[1 - side].contains(row));
                let names = whole.unwrap_or(&entry.path).splitn(DEEPEST, '/').collect();
                let leaf = leaves.entry(names).or_default();
                leaf.resident[side] = leaf.resident[side].saturating_add(entry.resident);
                leaf.private[side] = sum_of_known(leaf.private[side], entry.private);
                leaf.swapped[side] = leaf.swapped[side].saturating_add(entry.swapped);
                // Estimated parts add up to a counted whole.
                if whole.is_none() || entry.how == How::Guessed {
                    leaf.how = leaf.how.max(entry.how);
                }
            }
        }
        let mut root = Self::default();
        let knows_private = [before, now].map(|entries| Entry::private_of(entries).is_some());
        for (names, mut leaf) in leaves {
            let distance = |[before, now]: [u64; 2]| before.abs_diff(now);
            leaf.private =
                [0, 1].map(|side| knows_private[side].then(|| leaf.private[side].unwrap_or(0)));
            let in_private = leaf.known_private().map_or(0, distance);
            leaf.weight =
                (distance(leaf.resident).max(in_private)).saturating_add(distance(leaf.swapped));
            root.insert(&names, &leaf);
        }
        root
    }

    /// Adds a leaf that sorts after all so far.
    fn insert(&mut self, names: &[&str], leaf: &Self) {
        let mut row = self;
        row.add(leaf);
        for (depth, &name) in names.iter().enumerate() {
            if row.children.last().is_none_or(|last| last.name != name) {
                row.children.push(Self {
                    name: name.to_owned(),
                    path: names[..=depth].join("/"),
                    ..Self::default()
                });
            }
            let last = row.children.len() - 1;
            row = &mut row.children[last];
            row.add(leaf);
        }
    }

    fn add(&mut self, other: &Self) {
        for side in [0, 1] {
            self.resident[side] = self.resident[side].saturating_add(other.resident[side]);
            self.private[side] = sum_of_known(self.private[side], other.private[side]);
            self.swapped[side] = self.swapped[side].saturating_add(other.swapped[side]);
        }
        self.weight = self.weight.saturating_add(other.weight);
        self.how = self.how.max(other.how);
    }

    /// Its private bytes before and now, if both are known.
    pub fn known_private(&self) -> Option<[u64; 2]> {
        Some([self.private[0]?, self.private[1]?])
    }

    /// This row and all below it, each before its children.
    pub fn rows(&self) -> impl Iterator<Item = &Self> {
        let mut waiting = vec![self];
        std::iter::from_fn(move || {
            let row = waiting.pop()?;
            waiting.extend(row.children.iter().rev());
            Some(row)
        })
    }

    /// The rows below this one that have no children.
    pub fn leaves(&self) -> impl Iterator<Item = &Self> {
        self.rows().skip(1).filter(|row| row.children.is_empty())
    }

    /// The row that has `path`.
    pub fn find(&self, path: &str) -> Option<&Self> {
        self.rows().find(|row| row.path == path)
    }

    /// Arranges a root for reading. Heavy rows come first and `unexplained` last, an only child is
    /// joined to its parent, and small rows are gathered and closed. No row is lost.
    #[must_use]
    pub fn fold(mut self, folding: Folding) -> Self {
        self.arrange(folding, true);
        self
    }

    /// Folds a root's small rows, and as many more as it takes to show at most `rows`.
    #[must_use]
    pub fn fold_within(self, rows: usize) -> Self {
        /// With this much room, even the smallest of the fixed rows are named.
        const ROOMY: usize = 30;
        let mut folding = Folding {
            least: self.weight / if rows >= ROOMY { 100 } else { 50 },
            keeps_fixed_rows: rows >= ROOMY,
            ..Folding::NONE
        };
        loop {
            let mut tree = self.clone().fold(folding);
            if !folding.keeps_fixed_rows {
                tree.children.iter_mut().for_each(Self::close_details);
            }
            // It is better to name a row without its parts than not at all.
            for minor in (1..tree.children.len()).rev() {
                if !folding.keeps_fixed_rows && tree.lines().len() > rows {
                    tree.children[minor].is_closed = true;
                }
            }
            if tree.lines().len() <= rows || tree.is_closed || folding.least == u64::MAX {
                return tree;
            } else if !std::mem::take(&mut folding.keeps_fixed_rows) {
                folding.least = folding.least.saturating_add(folding.least / 4 + 1);
            }
        }
    }

    /// Closes the rows whose parts would add little: a file that is not mostly variables, and live
    /// blocks that are nearly all requested bytes.
    fn close_details(&mut self) {
        let requested = self.children.iter().find(|row| row.path == path::REQUESTED);
        if requested.is_some_and(|row| row.weight >= self.weight / 10 * 9) {
            // Estimated parts add up to a counted whole.
            (self.is_closed, self.how) = (true, How::Counted);
        }
        if self.path.starts_with("files/") {
            let variables = self.leaves().filter(|row| path::is_written(&row.path));
            self.is_closed |= variables.map(|row| row.weight).sum::<u64>() <= self.weight / 2;
        }
        self.children.iter_mut().for_each(Self::close_details);
    }

    /// Puts threads whose names differ only in their numbers under one row, such as `worker-*`.
    fn gather_pools(&mut self) {
        let mut pools = BTreeMap::<String, Vec<Self>>::new();
        for thread in std::mem::take(&mut self.children) {
            let mut name = thread.name.replace(|c: char| c.is_ascii_digit(), "*");
            while name.contains("**") {
                name = name.replace("**", "*");
            }
            pools.entry(name).or_default().push(thread);
        }
        for (name, threads) in pools {
            if threads.len() == 1 {
                self.children.extend(threads);
                continue;
            }
            let mut pool = Self {
                name: format!("{name} ({} names)", threads.len()),
                path: format!("{}/{name}", self.path),
                is_pool: true,
                ..Self::default()
            };
            threads.iter().for_each(|thread| pool.add(thread));
            pool.children = threads;
            self.children.push(pool);
        }
    }

    fn arrange(&mut self, folding: Folding, is_root: bool) {
        if self.path == "stacks" {
            self.gather_pools();
        }
        while !is_root && self.children.len() == 1 {
            let only = self.children.remove(0);
            *self = Self {
                name: format!("{}/{}", self.name, only.name),
                ..only
            };
        }
        (self.children.iter_mut()).for_each(|child| child.arrange(folding, false));
        self.is_closed = self.weight < folding.least || (self.is_pool && folding.least > 0);
        self.children
            .sort_by_key(|child| Reverse((child.weight, child.resident[1])));
        let is_fixed = is_root || ["heap", path::LIVE, "heap/free"].contains(&self.path.as_str());
        let most = if is_root {
            usize::MAX
        } else {
            folding.most_children
        };
        let heavy = self
            .children
            .partition_point(|child| child.weight >= folding.least);
        let shown = heavy.min(most).max(1);
        // One row that stood for one would only hide its name.
        if !(is_fixed && folding.keeps_fixed_rows) && shown + 1 < self.children.len() {
            let small = self.children.split_off(shown);
            let mut rest = Self {
                name: format!("({} smaller)", small.len()),
                path: format!("{}/…", self.path),
                is_gathered: true,
                is_closed: true,
                ..Self::default()
            };
            small.iter().for_each(|row| rest.add(row));
            self.children.push(Self {
                children: small,
                ..rest
            });
        }
        (self.children).sort_by_key(|child| (child.is_gathered, child.path == path::UNEXPLAINED));
    }

    /// The children that are shown.
    pub fn open_children(&self) -> &[Self] {
        if self.is_closed { &[] } else { &self.children }
    }

    /// How to mark the row: open rows leave that to their children, and gathered ones are mixed.
    pub fn how_shown(&self) -> How {
        match self.open_children() {
            [] if !self.is_gathered => self.how,
            _ => How::Counted,
        }
    }

    /// The rows that are shown, from the top, each after the branches that lead to it: `│  ├─ `.
    pub fn lines(&self) -> Vec<(String, &Self)> {
        let mut lines = vec![(String::new(), self)];
        self.add_lines("", &mut lines);
        lines
    }

    fn add_lines<'t>(&'t self, indent: &str, lines: &mut Vec<(String, &'t Self)>) {
        let children = self.open_children();
        for (index, child) in children.iter().enumerate() {
            let (branch, below) = match index + 1 == children.len() {
                true => ("└─ ", "   "),
                false => ("├─ ", "│  "),
            };
            lines.push((format!("{indent}{branch}"), child));
            child.add_lines(&format!("{indent}{below}"), lines);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use expect_test::{Expect, expect};

    /// A path that ends with `~` is estimated.
    fn entries(rows: &[(&str, u64)]) -> Vec<Entry> {
        let entry = |&(path, resident): &(&str, u64)| Entry {
            path: path.trim_end_matches('~').to_owned(),
            resident,
            private: None,
            swapped: 0,
            how: [How::Counted, How::Estimated][usize::from(path.ends_with('~'))],
        };
        rows.iter().map(entry).collect()
    }

    fn check(tree: &Tree, expected: Expect) {
        for row in tree.rows().filter(|row| !row.children.is_empty()) {
            let weights = row.children.iter().map(|child| child.weight);
            assert_eq!(row.weight, weights.sum(), "{}", row.path);
        }
        let line = |(branches, row): (String, &Tree)| {
            format!(
                "{branches}{} {:?} {:?}\n",
                row.name,
                row.resident,
                row.how_shown()
            )
        };
        expected.assert_eq(&tree.lines().into_iter().map(line).collect::<String>());
    }

    #[test]
    fn small_rows_fold_and_keep_their_bytes() {
        let ledger = entries(&[
            ("unexplained", 900),
            ("files/a/code", 200),
            ("files/b/code", 3),
            ("files/c/code", 4),
            ("heap/live", 700),
            ("heap/metadata", 1),
            ("heap/unsplit", 2),
            ("runtime/go/heap~", 3),
            ("runtime/go/stacks", 2),
        ]);
        let tree = Tree::of(&ledger).fold(Folding {
            least: 10,
            ..Folding::NONE
        });
        assert_eq!(tree.leaves().count(), ledger.len());
        check(
            &tree,
            expect![[r#"
             [0, 1815] Counted
            ├─ heap [0, 703] Counted
            │  ├─ live [0, 700] Counted
            │  ├─ unsplit [0, 2] Counted
            │  └─ metadata [0, 1] Counted
            ├─ files [0, 207] Counted
            │  ├─ a/code [0, 200] Counted
            │  └─ (2 smaller) [0, 7] Counted
            ├─ runtime/go [0, 5] Estimated
            └─ unexplained [0, 900] Counted
        "#]],
        );
    }

    #[test]
    fn a_row_stays_one_whatever_sorts_between_its_children() {
        let ledger = entries(&[("a/x", 1), ("a-b", 4), ("a/y", 2)]);
        let tree = Tree::of(&ledger);
        let paths: Vec<_> = tree.rows().map(|row| row.path.as_str()).collect();
        assert_eq!(paths, ["", "a", "a/x", "a/y", "a-b"]);
        assert_eq!(tree.find("a").unwrap().resident, [0, 3]);
    }

    #[test]
    fn a_pool_of_threads_is_one_row_and_any_tree_fits_its_room() {
        let names = (0..40).map(|n| format!("stacks/pool-{}-thread-{n}/in-use", n % 2));
        let names: Vec<_> = names.chain(["stacks/gc1/in-use".to_owned()]).collect();
        let rows: Vec<_> = names.iter().map(|name| (name.as_str(), 100)).collect();
        let tree = Tree::of(&entries(&rows));
        check(
            &tree.clone().fold_within(50),
            expect![[r#"
                 [0, 4100] Counted
                └─ stacks [0, 4100] Counted
                   ├─ pool-*-thread-* (40 names) [0, 4000] Counted
                   └─ gc1/in-use [0, 100] Counted
            "#]],
        );
        assert_eq!(tree.clone().fold(Folding::NONE).lines().len(), 44);
        assert!((1..5).all(|rows| tree.clone().fold_within(rows).lines().len() <= rows));
    }

    #[test]
    fn a_very_deep_path_makes_few_rows() {
        let path = ["a"; 500].join("/");
        let tree = Tree::of(&entries(&[(&path, 1)]));
        assert_eq!(tree.rows().count(), 1 + DEEPEST);
        assert_eq!(tree.leaves().next().unwrap().path, path);
    }

    #[test]
    fn bytes_that_moved_weigh_and_a_row_split_on_one_side_is_whole() {
        let before = entries(&[
            ("heap/live", 500),
            ("heap/free", 100),
            ("kernel", 8),
            ("stacks", 16),
        ]);
        let now = entries(&[
            ("heap/live/requested~", 90),
            ("heap/live/rounding~", 10),
            ("heap/free", 500),
            ("kernel", 8),
            ("stacks", 16),
        ]);
        let folding = Folding {
            least: 1,
            keeps_fixed_rows: false,
            ..Folding::NONE
        };
        let tree = Tree::between(&before, &now).fold(folding);
        assert_eq!(tree.weight, 800);
        check(
            &tree,
            expect![[r#"
             [624, 624] Counted
            ├─ heap [600, 600] Counted
            │  ├─ free [100, 500] Counted
            │  └─ live [500, 100] Counted
            └─ (2 smaller) [24, 24] Counted
        "#]],
        );
    }
}
