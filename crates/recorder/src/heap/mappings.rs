//! The ranges that one image mapped directly and has not unmapped.

use super::owners::NameId;
use crate::model::{Model, Place};
use ptally_store::Metric;
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone)]
pub(super) struct Mapped {
    pub range: Range<u64>,
    pub place: Place,
    pub anonymous: bool,
    pub owner: NameId,
}

#[derive(Default)]
pub(super) struct Mappings(BTreeMap<u64, Mapped>);

fn bytes(range: &Range<u64>) -> i64 {
    (range.end - range.start) as i64
}

impl Mappings {
    /// Adds `mapped` in place of whatever lay in its range.
    pub fn insert(&mut self, mapped: Mapped, model: &mut Model) {
        if !mapped.range.is_empty() {
            self.remove(mapped.range.clone(), model);
            model.count(mapped.place, Metric::Mapped, bytes(&mapped.range));
            self.0.insert(mapped.range.start, mapped);
        }
    }

    /// Cuts `range` out, and returns the pieces.
    pub fn remove(&mut self, range: Range<u64>, model: &mut Model) -> Vec<Mapped> {
        let mut pieces = Vec::new();
        while let Some((&start, last)) = self.0.range(..range.end).next_back()
            && last.range.end > range.start
            && !range.is_empty()
            && let Some(hit) = self.0.remove(&start)
        {
            for rest in [start..range.start, range.end..hit.range.end]
                .into_iter()
                .filter(|rest| !rest.is_empty())
            {
                self.0.insert(rest.start, Mapped { range: rest, ..hit });
            }
            let piece = start.max(range.start)..hit.range.end.min(range.end);
            model.count(hit.place, Metric::Mapped, bytes(&piece).wrapping_neg());
            pieces.push(Mapped {
                range: piece,
                ..hit
            });
        }
        pieces
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mapped> {
        self.0.values()
    }
}
