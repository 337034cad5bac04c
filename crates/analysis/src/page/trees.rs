//! Trees as the page draws them. Its scripts open and close rows, and build no tree of their own.

use super::bands::{BandSizes, band_of};
use super::part::Part;
use ptally_base::Mirror;
use ptally_formats::json;
use ptally_ledger::owners::OwnerTree;
use ptally_ledger::{Entry, Folding, Tree, glossary};
use rustc_hash::FxHashMap;
use serde_json::{Map, Value, json};

/// The reader opens and closes rows, so only a long list of them is cut short.
const FOLDING: Folding = Folding {
    least: 0,
    most_children: 6,
    keeps_fixed_rows: true,
};

/// The figures that one ledger has for some `rows` and all below them.
fn figures<'t>(rows: impl IntoIterator<Item = &'t Tree>) -> Option<Value> {
    let (mut resident, mut swapped, mut bands) = (0_u64, 0_u64, BandSizes::default());
    let (mut private, mut hows) = (Some(0_u64), Vec::new());
    for leaf in rows
        .into_iter()
        .flat_map(Tree::rows)
        .filter(|row| row.children.is_empty())
    {
        resident = resident.saturating_add(leaf.resident[1]);
        swapped = swapped.saturating_add(leaf.swapped[1]);
        private = private.and_then(|sum| Some(sum.saturating_add(leaf.private[1]?)));
        let band = &mut bands[band_of(&leaf.path, leaf.how)];
        *band = band.saturating_add(leaf.resident[1]);
        hows.push(leaf.how);
    }
    let how = hows.iter().max()?;
    Some(json!({
        "resident": resident,
        "private": private,
        "swapped": swapped,
        "how": json::How::of(how),
        "isMixed": hows.iter().any(|other| other != how),
        "bands": bands,
    }))
}

/// `row` and all below it, each with the fields that `more` gives it. Parents are visited first.
pub fn nested(row: &Tree, more: &mut impl FnMut(&Tree) -> Value) -> Value {
    let mut object = more(row);
    object["name"] = json!(row.name);
    object["path"] = json!(row.path);
    object["children"] = row
        .children
        .iter()
        .map(|child| nested(child, more))
        .collect();
    object
}

/// Adds to `fields` what explains a row of a ledger.
fn explained(row: &Tree, mut fields: Value) -> Value {
    let path = match row.path.rsplit_once('/') {
        Some((parent, _)) if row.is_gathered => parent,
        _ => &row.path,
    };
    fields["help"] = json!(glossary::find(path));
    fields["isGathered"] = json!(row.is_gathered);
    fields
}

/// The tree of one moment.
pub fn of_moment(entries: &[Entry]) -> Value {
    let tree = Tree::of(entries).fold(FOLDING);
    nested(&tree, &mut |row| {
        explained(row, figures([row]).unwrap_or_default())
    })
}

/// The owner tree, each leaf with what its reporter says of it.
pub fn of_owners(owners: &OwnerTree) -> Value {
    let described = owners
        .rows
        .iter()
        .rev()
        .map(|row| (&*row.path, &*row.description));
    let descriptions: FxHashMap<_, _> = described.collect();
    nested(
        &Tree::of(&owners.entries()).fold(Folding::NONE),
        &mut |row| {
            json!({
                "bytes": row.resident[1],
                "how": json::How::of(&row.how),
                "description": descriptions.get(&*row.path),
            })
        },
    )
}

/// The rows in which a range between any two ledgers of a process is shown. A page cannot hold a
/// tree for each pair, so there is one for all, and each ledger has its figures for that.
pub struct RangeTree(Tree);

impl RangeTree {
    /// For the two sides of a comparison.
    pub fn of_change(change: &Tree) -> Self {
        Self(change.clone().fold(FOLDING))
    }

    /// For every pair of `ledgers`. The rows that are gathered are those that ever move least.
    pub fn over(ledgers: &[&[Entry]]) -> Self {
        let mut spans = FxHashMap::<&str, (usize, [u64; 2])>::default();
        for entry in ledgers.iter().copied().flatten() {
            let (seen, [least, most]) = spans.entry(&entry.path).or_insert((0, [u64::MAX, 0]));
            *seen += 1;
            *least = entry.resident.min(*least);
            *most = entry.resident.max(*most);
        }
        // A row that some ledger lacks is empty there.
        for (seen, [least, _]) in spans.values_mut() {
            if *seen < ledgers.len() {
                *least = 0;
            }
        }
        let [least, most] = [0, 1].map(|end| {
            let entry = |(&path, (_, span)): (&&str, &(_, [u64; 2]))| Entry {
                path: path.to_owned(),
                resident: span[end],
                ..Entry::default()
            };
            spans.iter().map(entry).collect::<Vec<_>>()
        });
        Self(Tree::between(&least, &most).fold(FOLDING))
    }

    /// The part for the page's process number `process`. Rows are numbered from the top.
    pub fn part(&self, process: usize) -> Part {
        let mut ids = 0_u32..;
        let root = nested(&self.0, &mut |row| {
            explained(row, json!({ "id": ids.next() }))
        });
        Part::new(&format!("range-{process}"), root, &[])
    }

    /// By number, the figures of the rows that the ledger of `entries` has.
    pub fn figures(&self, entries: &[Entry]) -> Value {
        let tree = Tree::of(entries);
        let own: FxHashMap<_, _> = tree.rows().map(|row| (&*row.path, row)).collect();
        let find = |row: &Tree| {
            // This ledger may not split a row that is joined to its only child here.
            let joined = row.name.find('/').map_or(0, |at| row.name.len() - at);
            let whole = || own.get(&row.path[..row.path.len() - joined]);
            own.get(&*row.path).or_else(whole).copied()
        };
        let of_row = |(id, row): (usize, &Tree)| {
            let figures = match row.is_gathered {
                true => figures(row.children.iter().filter_map(find)),
                false => figures(find(row)),
            };
            Some((id.to_string(), figures?))
        };
        Map::from_iter(self.0.rows().enumerate().filter_map(of_row)).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_ledger_adds_up_in_the_rows_of_a_range() {
        let entry = |path: &str, resident| Entry {
            path: path.to_owned(),
            resident,
            ..Entry::default()
        };
        let ledger = |moment: u64| {
            let steady = (0..9).map(|file| entry(&format!("files/{file}/code"), 1000 + file));
            let passing = entry(&format!("mmap/pool-{moment}"), 50);
            Vec::from_iter(steady.chain([entry("files/log/data", moment), passing]))
        };
        let ledgers = [1, 2, 3].map(ledger);
        let range = RangeTree::over(&ledgers.each_ref().map(Vec::as_slice));
        let rows: Vec<_> = range.0.rows().collect();
        let files = range.0.find("files").unwrap();
        // The one that moves is shown, though it is the smallest.
        assert_eq!(files.children[0].name, "log/data");
        assert!(files.children[6].is_gathered);
        for entries in &ledgers {
            let figures = range.figures(entries);
            let resident = |row: &Tree| {
                let id = rows
                    .iter()
                    .position(|other| other.path == row.path)
                    .unwrap();
                figures[id.to_string()]["resident"].as_u64().unwrap_or(0)
            };
            assert_eq!(
                resident(&range.0),
                entries.iter().map(|entry| entry.resident).sum::<u64>()
            );
            for row in rows.iter().filter(|row| !row.children.is_empty()) {
                assert_eq!(
                    resident(row),
                    row.children.iter().map(resident).sum::<u64>(),
                    "{}",
                    row.path
                );
            }
        }
    }
}
