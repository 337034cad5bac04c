//! What changed in the counts of live blocks and objects.

use ptally_base::units::change;
use ptally_ledger::OTHER_CENSUS_ROWS;
use ptally_process::Census;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A census that both sides have.
pub struct CensusChange {
    /// What was counted.
    pub title: String,
    /// The groups that changed, the most bytes first.
    pub rows: Vec<GroupChange>,
}

/// One group of a census, before and after.
#[derive(Debug, PartialEq)]
pub struct GroupChange {
    /// What its members share.
    pub name: String,
    /// Its size on each side.
    pub sizes: [GroupSize; 2],
}

/// What a census says of a group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupSize {
    /// It is listed, or the census is whole without it.
    Counted {
        /// How many members it has.
        count: u64,
        /// Their bytes together.
        bytes: u64,
    },
    /// The census lists only larger groups. This one has at most so many bytes.
    AtMost(u64),
}

impl GroupChange {
    /// The change in bytes; the least that is certain, if one side does not list the group.
    pub fn change(&self) -> i64 {
        use GroupSize::{AtMost, Counted};
        match self.sizes {
            [Counted { bytes: before, .. }, Counted { bytes, .. }] => change(before, bytes),
            [AtMost(before), Counted { bytes, .. }] => change(before, bytes).max(0),
            [Counted { bytes, .. }, AtMost(after)] => change(bytes, after).min(0),
            [AtMost(_), AtMost(_)] => 0,
        }
    }

    /// The change in members, if both sides tell.
    pub fn change_in_count(&self) -> Option<i64> {
        let [before, after] = self.sizes.map(|size| match size {
            GroupSize::Counted { count, .. } => Some(count),
            GroupSize::AtMost(_) => None,
        });
        Some(change(before?, after?))
    }
}

/// Compares the censuses that have the same title.
pub(super) fn compare(before: &[Census], after: &[Census]) -> Vec<CensusChange> {
    let of_both = after.iter().filter_map(|later| {
        let earlier = before.iter().find(|census| census.title == later.title)?;
        Some(compare_one([earlier, later]))
    });
    of_both.collect()
}

fn compare_one(sides: [&Census; 2]) -> CensusChange {
    let listed =
        |side: usize| (sides[side].rows.iter()).filter(|row| row.name != OTHER_CENSUS_ROWS);
    let absent = [0, 1].map(|side| {
        let rest = sides[side]
            .rows
            .iter()
            .find(|row| row.name == OTHER_CENSUS_ROWS);
        rest.map_or(GroupSize::Counted { count: 0, bytes: 0 }, |rest| {
            GroupSize::AtMost(listed(side).map(|row| row.bytes).fold(rest.bytes, u64::min))
        })
    });
    let mut groups = BTreeMap::new();
    for side in [0, 1] {
        for row in listed(side) {
            let (count, bytes) = (row.count, row.bytes);
            groups.entry(&row.name).or_insert(absent)[side] = GroupSize::Counted { count, bytes };
        }
    }
    let changed = groups.into_iter().map(|(name, sizes)| GroupChange {
        name: name.clone(),
        sizes,
    });
    let mut rows: Vec<_> = changed.filter(|row| row.change() != 0).collect();
    rows.sort_by_key(|row| Reverse(row.change().unsigned_abs()));
    CensusChange {
        title: sides[1].title.clone(),
        rows,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_process::CensusRow;

    fn changes(sides: [&[(&str, u64)]; 2]) -> Vec<(String, i64, Option<i64>)> {
        let [before, after] = sides.map(|rows| Census {
            title: "classes".to_owned(),
            rows: Vec::from_iter(rows.iter().map(|&(name, count)| CensusRow {
                name: name.to_owned(),
                count,
                bytes: count * 10,
            })),
        });
        let rows = compare(&[before], &[after]).remove(0).rows;
        let figures = |row: &GroupChange| (row.name.clone(), row.change(), row.change_in_count());
        rows.iter().map(figures).collect()
    }

    #[test]
    fn a_group_that_a_whole_census_lacks_is_empty() {
        assert_eq!(
            changes([&[("a", 5), ("b", 3)], &[("c", 9), ("a", 5)]]),
            [("c".into(), 90, Some(9)), ("b".into(), -30, Some(-3))]
        );
    }

    #[test]
    fn a_group_that_a_shortened_census_lacks_is_only_bounded() {
        let before = [("a", 5), ("b", 3), (OTHER_CENSUS_ROWS, 20)];
        let after = [("c", 90), ("a", 5), (OTHER_CENSUS_ROWS, 20)];
        assert_eq!(changes([&before, &after]), [("c".into(), 870, None)]);
    }
}
