//! The ranges that one image mapped directly and has not unmapped.

use super::owners::NameId;
use crate::model::{Model, Place};
use crate::ranges::{Ranged, cut_out};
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

impl Ranged for Mapped {
    fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    fn over(&self, range: Range<u64>) -> Self {
        Self { range, ..*self }
    }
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
        cut_out(&mut self.0, range, |piece| {
            model.count(
                piece.place,
                Metric::Mapped,
                bytes(&piece.range).wrapping_neg(),
            );
            pieces.push(piece);
        });
        pieces
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mapped> {
        self.0.values()
    }
}
