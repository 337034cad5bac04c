//! The rule that keeps findings apart and puts them in order.
//!
//! A finding takes its bytes out of rows of the ledger, and a row gives each byte once.

use crate::fold::share_of;
use crate::{Entry, Explanation, Finding, FindingKind, SiteId, StackBytes, path};
use ptally_allocators::Overhead;
use ptally_base::units::size;
use std::cmp::Reverse;

/// A finding is worth its line from this size, and from this share of RSS.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_PERCENT: u64 = 2;
/// Any heap in use has this much that is free.
const LEAST_IN_A_HEAP: u64 = 4 << 20;
/// Live blocks come before their own padding and rounding if they are so many times larger.
const TIMES_A_SIDE_EFFECT: u64 = 3;

/// The fewest bytes that are worth a finding in a process of this `rss`.
pub fn least(rss: u64) -> u64 {
    LEAST_BYTES.max(rss / 100 * LEAST_PERCENT)
}

/// Gives `ledger` the engine's findings. Of two that want the same bytes, the earlier gets them.
pub(crate) fn settle(ledger: &mut Explanation, mut found: Vec<Finding>) {
    let least = least(ledger.rss);
    found.retain(|found| found.bytes >= least);
    (found.iter_mut()).for_each(|found| discount_shared(found, &ledger.entries));
    merge(ledger, found);
}

/// Adds `more` to the findings of `ledger`. Each keeps what its rows still hold after those before
/// it, the small ones are dropped, and the rest are put in [`order`].
///
/// The ledger's own stay as they are, except that what it says of live memory yields to any other.
pub fn merge(ledger: &mut Explanation, more: Vec<Finding>) {
    let own = std::mem::take(&mut ledger.findings).into_iter();
    let (live, mut all): (Vec<_>, Vec<_>) = own.partition(|found| found.kind == FindingKind::Live);
    let mut left = Left::new(&ledger.entries);
    // Those with the least choice take first, so that each finds its bytes again.
    all.sort_by_key(|found| found.rows.len());
    all.iter().for_each(|found| left.remove(found));
    let least = least(ledger.rss);
    let more = more.into_iter().chain(live);
    all.extend(more.filter_map(|found| left.take(found, least)));
    order(&mut all);
    ledger.findings = all;
}

/// Sorts by what the remedy saves. Where that is not known, the bytes at stake stand for it: all
/// of them if they are idle, and an eighth if they are in use. Live blocks come before what is only
/// a small side effect of them.
pub fn order(findings: &mut [Finding]) {
    use FindingKind::{Allocator, Live, LiveStacks, LoadedAfterFork, NearLimit, Rounding};
    let weight = |found: &Finding| {
        found.saves.unwrap_or(match found.kind {
            Live | LiveStacks | LoadedAfterFork => found.bytes / 8,
            NearLimit => 0,
            _ => found.bytes,
        })
    };
    let side_effects = findings.iter();
    let side_effects =
        side_effects.filter(|f| matches!(f.kind, Rounding | Allocator(Overhead::Padding)));
    let side_effect = side_effects.map(weight).max().unwrap_or(0);
    findings.sort_by_key(|found| {
        let is_cause = found.kind == Live && found.bytes / TIMES_A_SIDE_EFFECT >= side_effect;
        Reverse(weight(found).max(if is_cause { side_effect + 1 } else { 0 }))
    });
}

/// The sites that pin the most, each with those bytes.
pub(crate) fn pinning(stacks: &[StackBytes]) -> Vec<(SiteId, u64)> {
    const SITES_KEPT: usize = 256;
    let sites = stacks.iter().map(|site| (site.stack, site.pinned));
    let mut sites: Vec<_> = sites.filter(|&(_, bytes)| bytes > 0).collect();
    sites.sort_by_key(|&(_, bytes)| Reverse(bytes));
    sites.truncate(SITES_KEPT);
    sites
}

/// A page that relatives share since a fork stays in memory when one of them gives it up.
fn discount_shared(found: &mut Finding, entries: &[Entry]) {
    use FindingKind::{Allocator, Fragmentation, LazyFree, Runtime};
    let (Allocator(_) | Runtime(_) | Fragmentation | LazyFree) = found.kind else {
        return;
    };
    let (mut wanted, mut shared) = (found.bytes, 0);
    for row in &found.rows {
        for entry in entries.iter().filter(|e| path::is_under(&e.path, row)) {
            let taken = wanted.min(entry.resident);
            let private = entry.private.unwrap_or(entry.resident);
            shared += taken - share_of(taken, private, entry.resident);
            wanted -= taken;
        }
    }
    if shared > found.bytes / 10 {
        let saves = found.saves.unwrap_or(found.bytes);
        found.saves = Some(share_of(saves, found.bytes - shared, found.bytes));
        found.text += &format!(
            "; {} of it is shared since a fork, and giving that up in this process alone saves nothing",
            size(shared)
        );
    }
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
            let cut = |part| share_of(part, bytes, found.bytes);
            found.saves = found.saves.map(cut);
            (found.sites.iter_mut()).for_each(|(_, part)| *part = cut(*part));
            found.bytes = bytes;
        }
        use FindingKind::{Allocator, Fragmentation, Rounding, Runtime};
        let is_of_heap = matches!(
            found.kind,
            Allocator(_) | Runtime(_) | Fragmentation | Rounding
        );
        if found.bytes < least || (is_of_heap && found.bytes < LEAST_IN_A_HEAP) {
            return None;
        }
        self.remove(&found);
        Some(found)
    }

    fn remove(&mut self, found: &Finding) {
        let mut wanted = found.bytes;
        for row in &found.rows {
            for (_, left) in (self.0.iter_mut()).filter(|(leaf, _)| path::is_under(leaf, row)) {
                let taken = wanted.min(*left);
                (*left, wanted) = (*left - taken, wanted - taken);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_mib(kind: FindingKind, mib: u64) -> Finding {
        Finding {
            kind,
            bytes: mib << 20,
            ..Finding::default()
        }
    }

    #[test]
    fn blocks_come_before_a_small_side_effect_of_them() {
        use FindingKind::{Allocator, Fragmentation, Live, Rounding};
        for (other, mib, is_live_first) in [
            (Allocator(Overhead::Padding), 28, true),
            (Rounding, 28, true),
            (Rounding, 70, false),
            (Fragmentation, 28, false),
        ] {
            let mut found = [of_mib(other, mib), of_mib(Live, 144)];
            order(&mut found);
            assert_eq!(found[0].kind == Live, is_live_first, "{other:?} {mib}");
        }
    }

    #[test]
    fn a_little_free_heap_in_a_small_process_is_no_finding() {
        let mut ledger = Explanation {
            rss: 21 << 20,
            ..Explanation::default()
        };
        let found = [2, 6].map(|mib| of_mib(FindingKind::Fragmentation, mib));
        settle(&mut ledger, found.to_vec());
        assert_eq!(ledger.findings, found[1..]);
    }
}
