//! The rule that keeps findings apart and puts them in order.
//!
//! A finding takes its bytes out of rows of the ledger, and a row gives each byte once.

use crate::{Entry, Explanation, Finding, FindingKind, path};
use std::cmp::Reverse;

/// A finding is worth its line from this size, and from this share of RSS.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_PERCENT: u64 = 2;

/// The fewest bytes that are worth a finding in a process of this `rss`.
pub fn least(rss: u64) -> u64 {
    LEAST_BYTES.max(rss / 100 * LEAST_PERCENT)
}

/// Adds `more` to the findings of `ledger`. Each keeps what its rows still hold after those before
/// it, the small ones are dropped, and the rest are put in [`order`].
///
/// The ledger's own come first, except that what it says of live memory yields to any stack.
pub fn merge(ledger: &mut Explanation, more: Vec<Finding>) {
    let own = std::mem::take(&mut ledger.findings).into_iter();
    let (live, causes): (Vec<_>, Vec<_>) = own.partition(|found| found.kind == FindingKind::Live);
    let mut left = Left::new(&ledger.entries);
    let least = least(ledger.rss);
    let all = causes.into_iter().chain(more).chain(live);
    ledger.findings = all.filter_map(|found| left.take(found, least)).collect();
    order(&mut ledger.findings);
}

/// Sorts by what the remedy saves. Where that is not known, the bytes at stake stand for it.
pub fn order(findings: &mut [Finding]) {
    findings.sort_by_key(|found| Reverse(found.saves.unwrap_or(found.bytes)));
}

/// The bytes of each row that no finding has yet.
struct Left<'a>(Vec<(&'a str, u64)>);

impl<'a> Left<'a> {
    fn new(entries: &'a [Entry]) -> Self {
        let rows = entries.iter().map(|entry| (&*entry.path, entry.resident));
        Self(rows.collect())
    }

    /// Cuts `found` down to what its rows have left, and takes that unless it is under `least`.
    fn take(&mut self, mut found: Finding, least: u64) -> Option<Finding> {
        if !found.rows.is_empty() {
            let is_its = |leaf: &str| found.rows.iter().any(|row| path::is_under(leaf, row));
            let its = self.0.iter().filter(|(leaf, _)| is_its(leaf));
            let bytes = its.map(|(_, bytes)| bytes).sum::<u64>().min(found.bytes);
            let cut = |part: u64| {
                (u128::from(part) * u128::from(bytes) / u128::from(found.bytes.max(1))) as u64
            };
            found.saves = found.saves.map(cut);
            (found.sites.iter_mut()).for_each(|(_, part)| *part = cut(*part));
            found.bytes = bytes;
        }
        if found.bytes < least {
            return None;
        }
        let mut wanted = found.bytes;
        for row in &found.rows {
            for (_, left) in (self.0.iter_mut()).filter(|(leaf, _)| path::is_under(leaf, row)) {
                let taken = wanted.min(*left);
                (*left, wanted) = (*left - taken, wanted - taken);
            }
        }
        Some(found)
    }
}
