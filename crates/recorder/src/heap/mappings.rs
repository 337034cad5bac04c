//! The ranges that one image mapped directly and has not unmapped.

use super::holdings::When;
use super::owners::NameId;
use crate::model::{Model, Place};
use crate::ranges::{Ranged, cut_out};
use ptally_ledger::SiteId;
use ptally_store::{CallsiteId, MappedBytes, Metric};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

/// What a mapping holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Content {
    File,
    Anonymous,
    /// CPython's small objects. They count as blocks, so their arena is not in [`Metric::Mapped`].
    Arena,
}

#[derive(Clone)]
pub(super) struct Mapped {
    pub range: Range<u64>,
    pub place: Place,
    pub content: Content,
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
pub(super) struct Mappings {
    ranges: BTreeMap<u64, Mapped>,
    sums: Sums,
}

/// A stack, and what its mappings hold.
type Key = (CallsiteId, Content);

/// The mapped bytes now, and at their high in a short span of time.
#[derive(Default)]
struct Sums {
    total: i64,
    by_stack: FxHashMap<Key, StackSums>,
    high: i64,
    since_high: FxHashMap<Key, i64>,
}

#[derive(Default)]
struct StackSums {
    /// That of the first thread to map there. Arenas have none.
    site: Option<SiteId>,
    now: i64,
    highest: i64,
    /// The most at the moment of any ledger.
    in_ledgers: i64,
}

impl Sums {
    fn add(&mut self, mapped: &Mapped, sign: i64, model: &mut Model) {
        let (key, bytes) = (
            (mapped.place.callsite, mapped.content),
            sign * bytes(&mapped.range),
        );
        self.total += bytes;
        let own = self.by_stack.entry(key).or_default();
        if mapped.content != Content::Arena {
            model.count(mapped.place, Metric::Mapped, bytes);
            own.site.get_or_insert_with(|| model.site_of(mapped.place));
        }
        own.now += bytes;
        own.highest = own.highest.max(own.now);
        *self.since_high.entry(key).or_default() += bytes;
        if self.total > self.high {
            self.mark();
        }
    }

    fn mark(&mut self) {
        self.high = self.total;
        self.since_high.clear();
    }
}

fn bytes(range: &Range<u64>) -> i64 {
    (range.end - range.start) as i64
}

impl Mappings {
    /// Adds `mapped` in place of whatever lay in its range.
    pub fn insert(&mut self, mapped: Mapped, model: &mut Model) {
        if !mapped.range.is_empty() {
            self.remove(mapped.range.clone(), model);
            self.sums.add(&mapped, 1, model);
            self.ranges.insert(mapped.range.start, mapped);
        }
    }

    /// Cuts `range` out, and returns the pieces.
    pub fn remove(&mut self, range: Range<u64>, model: &mut Model) -> Vec<Mapped> {
        let mut pieces = Vec::new();
        cut_out(&mut self.ranges, range, |piece| {
            self.sums.add(&piece, -1, model);
            pieces.push(piece);
        });
        pieces
    }

    /// Whether an anonymous mapping holds `address`.
    pub fn is_anonymous_at(&self, address: u64) -> bool {
        let below = self.ranges.range(..=address).next_back();
        below.is_some_and(|(_, mapped)| {
            mapped.content == Content::Anonymous && mapped.range.contains(&address)
        })
    }

    /// The bytes of anonymous mappings that each stack has now.
    pub fn anonymous(&self) -> impl Iterator<Item = (CallsiteId, u64)> {
        let sums = self.sums.by_stack.iter();
        sums.filter(|(key, own)| key.1 == Content::Anonymous && own.now > 0)
            .map(|(key, own)| (key.0, own.now as u64))
    }

    pub fn total(&self) -> u64 {
        self.sums.total as u64
    }

    /// How far the total is below the window's high.
    pub fn fall(&self) -> u64 {
        (self.sums.high - self.sums.total) as u64
    }

    /// Makes the present the window's high.
    pub fn mark_window(&mut self) {
        self.sums.mark();
    }

    /// The mapped bytes at a moment that is to have a ledger.
    pub fn by_stack(&mut self, when: When) -> impl Iterator<Item = (Key, Option<SiteId>, u64)> {
        let since_high = &self.sums.since_high;
        let since = move |key| since_high.get(key).filter(|_| when == When::WindowHigh);
        (self.sums.by_stack.iter_mut())
            .map(move |(key, own)| {
                let bytes = own.now - since(key).unwrap_or(&0);
                own.in_ledgers = own.in_ledgers.max(bytes);
                (*key, own.site, bytes as u64)
            })
            .filter(|&(.., bytes)| bytes > 0)
    }

    /// What each stack once had mapped beyond what it had at any ledger, added up.
    pub fn between_ledgers(&self) -> MappedBytes {
        let mut sums = MappedBytes::default();
        for (&(_, content), own) in &self.sums.by_stack {
            let sum = match content {
                Content::File => &mut sums.files,
                Content::Anonymous | Content::Arena => &mut sums.anonymous,
            };
            *sum = sum.saturating_add((own.highest - own.in_ledgers) as u64);
        }
        sums
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mapped> {
        self.ranges.values()
    }
}
