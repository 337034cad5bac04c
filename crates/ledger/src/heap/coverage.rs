//! Sets the recording's live blocks against each allocator's, to tell how much the hooks saw.
//!
//! The two are of one moment only if the process waits for its ledger. Otherwise a difference in a
//! heap that the hooks cover proves nothing, and only a heap that they never touch is `unseen`.

use super::live_set::Amount;
use super::{Allocator, PageTally};
use crate::{HookCoverage, LiveSet, Reconciliation};
use ptally_process::Term;

/// The name of the reconciliation's first term.
pub(super) const ROUNDING: &str = "rounding";
/// An estimate differs from the walk only beyond this many standard errors.
const SIGNIFICANT: f64 = 4.0;

/// What the process could do between the copy of its live set and the end of the walk.
#[derive(Clone, Copy, PartialEq)]
enum Activity {
    /// Its only thread waited.
    Still,
    /// One thread waited and the others were blocked, though they may have woken for a moment.
    Resting,
    Running,
}

/// The live bytes of one allocator that no recorded block accounts for.
#[derive(Clone, Copy, Default)]
pub(super) struct Unmatched {
    pub unseen: u64,
    pub inherited: u64,
    /// As many bytes as were freed since the live set was copied: their successors.
    pub replaced: u64,
    /// What a running process has beyond those.
    pub grown: u64,
}

impl Unmatched {
    pub fn unsettled(&self) -> u64 {
        self.replaced + self.grown
    }
}

pub(super) struct Comparison {
    /// One for each allocator.
    pub heaps: Vec<Unmatched>,
    /// The recorded blocks that no allocator has.
    pub gone: Amount,
    /// The usable bytes of `gone` whose frees were surely missed.
    missed: u64,
}

impl PageTally<'_> {
    fn activity(&self) -> Activity {
        match self.process.threads() {
            _ if !self.is_waiting => Activity::Running,
            [] | [_] => Activity::Still,
            all if all.iter().all(|thread| thread.stack_pointer.is_some()) => Activity::Resting,
            _ => Activity::Running,
        }
    }

    /// By how much the recorded bytes of `allocator` can miss its live bytes by chance.
    fn sampling_error(&self, allocator: &Allocator) -> u64 {
        let LiveSet::Sampled { .. } = self.live_set else {
            return 0;
        };
        // Samples that are absent have no variance, so the heap's own size bounds it from below.
        let found = &allocator.totals.recorded;
        let inflation = (found.usable / found.requested.max(1.0)).max(1.0);
        let expected = allocator.totals.live as f64 * self.interval as f64 * inflation;
        (SIGNIFICANT * found.variance.max(expected).sqrt()) as u64
    }

    pub(super) fn compare(&self) -> Comparison {
        let activity = self.activity();
        let mut gone = self.gone;
        for allocator in &self.finished {
            // A freed sample cannot be told from a live neighbour, but too many of them show.
            let found = &allocator.totals.recorded;
            let surplus = found.usable - allocator.totals.live as f64;
            if surplus > self.sampling_error(allocator) as f64 {
                gone.requested += surplus * found.requested / found.usable;
                gone.usable += surplus;
            }
        }
        let mut to_replace = match activity {
            Activity::Still => 0,
            _ => gone.usable as u64,
        };
        let mut judge = |allocator: &Allocator| {
            let totals = &allocator.totals;
            let mut unmatched = Unmatched::default();
            if !allocator.is_hooked() {
                unmatched.unseen = totals.live;
                return unmatched;
            }
            let mut rest = totals.live.saturating_sub(totals.recorded.usable as u64);
            unmatched.replaced = rest.min(to_replace);
            to_replace -= unmatched.replaced;
            rest -= unmatched.replaced;
            match activity {
                _ if self.older.is_some() => unmatched.inherited = rest.min(self.most_inherited),
                _ if rest <= self.sampling_error(allocator) => {}
                Activity::Running => unmatched.grown = rest,
                _ => unmatched.unseen = rest,
            }
            unmatched
        };
        let heaps = self.finished.iter().map(&mut judge).collect();
        Comparison {
            heaps,
            gone,
            missed: match activity {
                Activity::Still => gone.usable as u64,
                Activity::Resting => to_replace,
                Activity::Running => 0,
            },
        }
    }

    /// Begins the reconciliation: from requested bytes to the usable bytes of live blocks.
    pub(super) fn reconcile(&self, comparison: &Comparison) -> Reconciliation {
        let live = self.total_live();
        let mut bridge = Reconciliation {
            live,
            ..Reconciliation::default()
        };
        let (gone, unread) = (comparison.gone.usable as u64, self.unread.usable as u64);
        let found = self.finished.iter().map(|a| &a.totals.recorded);
        let all = found.chain([&self.gone, &self.unread]);
        let mut rounding = all.map(Amount::rounding).sum::<f64>() as u64;
        let requested = match self.live_set {
            LiveSet::Unknown => return bridge,
            LiveSet::Exact(blocks) => sum(blocks.iter().map(|block| block.requested)),
            LiveSet::Sampled {
                requested,
                standard_error,
                ..
            } => {
                // One sampled block that is tiny but highly aligned can stand for far too much
                // rounding. The walk bounds it.
                let least_requested = requested.saturating_sub(standard_error.saturating_mul(3));
                let most_usable = sum([live, self.gone.usable as u64, unread]);
                rounding = rounding.min(most_usable.saturating_sub(least_requested));
                bridge.standard_error = Some(standard_error);
                requested
            }
        };
        bridge.requested = Some(requested);
        let older = match self.older {
            Some(crate::path::EARLIER) => "allocated before attaching",
            _ => "inherited through fork",
        };
        bridge.to_live = vec![
            Term::plus(ROUNDING, rounding),
            Term::plus(older, comparison.sum(|h| h.inherited)),
            Term::plus("blocks the hooks did not see", comparison.sum(|h| h.unseen)),
            Term::minus("frees the hooks did not see", comparison.missed),
            Term::minus("recorded, but gone by the walk", gone - comparison.missed),
            Term::plus(
                "found by the walk, but not recorded by then",
                comparison.sum(Unmatched::unsettled),
            ),
            Term::minus("recorded in pages that were not walked", unread),
        ];
        let reached = (bridge.to_live.iter())
            .fold(requested, |sum, term| sum.wrapping_add_signed(term.bytes));
        let rest = match bridge.standard_error {
            Some(_) => "sampling error",
            None => "not accounted for",
        };
        bridge.to_live.push(Term::between(rest, reached, live));
        bridge
    }

    /// `unseen` is the sum over the allocators, with their unsplit pages.
    pub(super) fn coverage(&self, comparison: &Comparison, unseen: u64) -> HookCoverage {
        let Comparison { gone, missed, .. } = comparison;
        let unmatched = comparison.sum(|heap| heap.unseen + heap.grown);
        let all = self.total_live().saturating_add(self.unread.usable as u64);
        let shrunk = (gone.usable as u64 - missed).saturating_sub(comparison.sum(|h| h.replaced));
        HookCoverage {
            seen: all.saturating_sub(unmatched),
            unseen,
            stale: (*missed as f64 * (1.0 - gone.share_of_rounding())).round() as u64,
            unsettled: comparison.sum(|heap| heap.grown).saturating_add(shrunk),
        }
    }

    fn total_live(&self) -> u64 {
        sum(self.finished.iter().map(|allocator| allocator.totals.live))
    }
}

impl Comparison {
    fn sum(&self, part: fn(&Unmatched) -> u64) -> u64 {
        sum(self.heaps.iter().map(part))
    }
}

fn sum(parts: impl IntoIterator<Item = u64>) -> u64 {
    parts.into_iter().fold(0, u64::saturating_add)
}
