//! One thread's time, and whose the waits are that ended before they were seen.
//!
//! The kernel gives the length of every wait, and a look gives the stack of some. Those are a fair
//! sample of the waits that were as long, and get their time. A long wait thus never gets that of many short ones.

use ptally_store::{CallsiteId, WaitReason};
use std::collections::BTreeMap;

/// Lengths that differ by a factor of two are this many classes apart.
const CLASSES_PER_DOUBLING: u16 = 16;
/// Waits go without an example for this many reports. Then a less similar one must do, or none.
const PATIENCE: u32 = 10;
/// Within that time they are not shared out among fewer examples, whose shares are mostly chance.
const ENOUGH_EXAMPLES: u64 = 256;
const LEAST_SIMILAR: u16 = 3 * CLASSES_PER_DOUBLING;

/// A wait that is seen later than this is no fair example, as a brief one would have been over.
const PROMPT: u64 = 150_000;

/// Where a thread waited, and for what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cause {
    pub stack: Option<CallsiteId>,
    pub reason: WaitReason,
}

impl Cause {
    pub const UNKNOWN: Self = Self {
        stack: None,
        reason: WaitReason::Unknown,
    };

    pub const TRACED: Self = Self {
        stack: None,
        reason: WaitReason::Traced,
    };

    /// The wait for a CPU that follows this one. But for a tracer, the thread would have kept its CPU.
    pub fn queued(self) -> Self {
        let reason = match self.reason {
            WaitReason::Traced => WaitReason::Traced,
            _ => WaitReason::Cpu,
        };
        Self { reason, ..self }
    }
}

fn entry<T: Default>(list: &mut Vec<(Cause, T)>, cause: Cause) -> &mut T {
    let known = list.iter().position(|(other, _)| *other == cause);
    let at = known.unwrap_or(list.len());
    list.extend(known.is_none().then(|| (cause, T::default())));
    &mut list[at].1
}

/// Nanoseconds of one thread.
#[derive(Debug, Default)]
pub(super) struct Times {
    pub running: u64,
    pub waits: Vec<(Cause, u64)>,
    /// The part of `waits` whose stack is that of a similar wait.
    pub inferred: u64,
}

impl Times {
    pub fn add(&mut self, cause: Cause, nanos: u64) {
        if nanos > 0 {
            *entry(&mut self.waits, cause) += nanos;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.running == 0 && self.waits.is_empty()
    }
}

/// Waits that have ended.
#[derive(Clone, Copy, Default)]
struct Tally {
    blocked: u64,
    queued: u64,
    /// How many have yet to get their share of the time in the queue.
    wake_ups: u64,
    /// How many reports they have waited for an example.
    reports: u32,
}

/// By class of length: the waits that were seen, each with their number.
type Examples = BTreeMap<u16, Vec<(Cause, u64)>>;

#[derive(Default)]
pub(super) struct Account {
    /// What needs no more work.
    pub times: Times,
    seen: Vec<(Cause, Tally)>,
    missed: BTreeMap<u16, Tally>,
    fresh: Examples,
    /// The latest of each class, fair or not.
    earlier: Examples,
    /// How many reports `fresh` has been gathered for.
    reports: u32,
}

fn class_of(nanos: u64) -> u16 {
    ((nanos.max(1) as f64).log2() * f64::from(CLASSES_PER_DOUBLING)) as u16
}

fn nearest(examples: &Examples, class: u16, reach: u16) -> Option<&[(Cause, u64)]> {
    let near = examples.range(class.saturating_sub(reach)..=class + reach);
    let (_, causes) = near.min_by_key(|(other, _)| other.abs_diff(class))?;
    Some(causes)
}

impl Account {
    /// Adds a wait that was blocked for at most `length`, and of which `nanos` are not yet counted.
    /// If it was `seen`, that is its cause and how long it had lasted by then.
    pub fn add_wait(&mut self, seen: Option<(Cause, u64)>, length: u64, nanos: u64) {
        let tally = match seen {
            Some((cause, age)) => {
                if age <= PROMPT {
                    *entry(self.fresh.entry(class_of(length)).or_default(), cause) += 1;
                } else {
                    self.earlier.insert(class_of(length), vec![(cause, 1)]);
                }
                entry(&mut self.seen, cause)
            }
            None => self.missed.entry(class_of(length)).or_default(),
        };
        tally.blocked += nanos;
        tally.wake_ups += 1;
    }

    pub fn has_missed_waits(&self) -> bool {
        !self.missed.is_empty()
    }

    /// Takes `nanos` for which the thread was awake and had no CPU out of the waits that have
    /// ended, evenly. Returns how much they could give.
    pub fn take_out_queueing(&mut self, nanos: u64) -> u64 {
        let seen = self.seen.iter_mut().map(|(_, tally)| tally);
        let mut woken: Vec<_> = seen.chain(self.missed.values_mut()).collect();
        woken.retain(|tally| tally.wake_ups > 0);
        woken.sort_by_key(|tally| tally.blocked / tally.wake_ups);
        let (mut left, mut wake_ups) = (nanos, woken.iter().map(|it| it.wake_ups).sum::<u64>());
        for tally in woken {
            let share = (left / wake_ups * tally.wake_ups).min(tally.blocked);
            (tally.blocked, tally.queued) = (tally.blocked - share, tally.queued + share);
            left -= share;
            wake_ups -= std::mem::take(&mut tally.wake_ups);
        }
        nanos - left
    }

    /// Takes all the time whose cause is settled, which at the thread's end is all.
    pub fn take(&mut self, is_last: bool) -> Times {
        let mut times = std::mem::take(&mut self.times);
        for (cause, tally) in self.seen.drain(..) {
            times.add(cause, tally.blocked);
            times.add(cause.queued(), tally.queued);
        }
        self.reports += 1;
        let examples: u64 = self.fresh.values().flatten().map(|(_, count)| count).sum();
        let can_wait = !is_last && self.reports < PATIENCE && self.has_missed_waits();
        if can_wait && examples < ENOUGH_EXAMPLES {
            return times;
        }
        let reports = std::mem::take(&mut self.reports);
        self.earlier.extend(self.fresh.clone());
        let (fresh, earlier) = (std::mem::take(&mut self.fresh), &self.earlier);
        self.missed.retain(|&class, tally| {
            tally.reports += reports;
            let is_due = is_last || tally.reports > PATIENCE;
            let reach = if is_due {
                LEAST_SIMILAR
            } else {
                CLASSES_PER_DOUBLING
            };
            let found = nearest(&fresh, class, CLASSES_PER_DOUBLING);
            let examples = match found.or_else(|| nearest(earlier, class, reach)) {
                Some(examples) => {
                    times.inferred += tally.blocked + tally.queued;
                    examples
                }
                None if is_due => &[(Cause::UNKNOWN, 1)],
                None => return true,
            };
            let all: u64 = examples.iter().map(|(_, count)| count).sum();
            for &(cause, count) in examples {
                times.add(cause, tally.blocked * count / all);
                times.add(cause.queued(), tally.queued * count / all);
            }
            false
        });
        times
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(stack: u32) -> Cause {
        Cause {
            stack: Some(CallsiteId(stack)),
            reason: WaitReason::Sleep,
        }
    }

    fn add(account: &mut Account, cause: Option<Cause>, length: u64, count: usize) {
        let seen = cause.map(|cause| (cause, 0));
        (0..count).for_each(|_| account.add_wait(seen, length, length));
    }

    #[test]
    fn a_wait_that_was_seen_late_is_an_example_only_for_want_of_another() {
        for (fair, heir) in [(1, at(1)), (0, at(2))] {
            let mut account = Account::default();
            add(&mut account, Some(at(1)), 1_500_000, fair);
            account.add_wait(Some((at(2), 900_000)), 1_000_000, 0);
            add(&mut account, None, 1_000_000, 1);
            let waits = account.take(true).waits;
            assert_eq!(waits, [(heir, 1_000_000 + 1_500_000 * fair as u64)]);
        }
    }

    #[test]
    fn missed_waits_go_to_those_of_their_length_or_stay_unknown() {
        let mut account = Account::default();
        add(&mut account, Some(at(1)), 1_000_000, 1);
        add(&mut account, Some(at(2)), 1000, 300);
        add(&mut account, Some(at(3)), 1000, 100);
        add(&mut account, None, 1100, 100);
        add(&mut account, None, 10, 7);
        let times = account.take(false);
        assert_eq!(
            times.waits,
            [(at(1), 1_000_000), (at(2), 382_500), (at(3), 127_500)]
        );
        assert_eq!(times.inferred, 110_000);
        assert_eq!(account.take(true).waits, [(Cause::UNKNOWN, 70)]);
    }

    #[test]
    fn a_new_phase_does_not_feed_the_one_before() {
        let mut account = Account::default();
        add(&mut account, Some(at(1)), 1000, 1);
        account.take(false);
        add(&mut account, Some(at(2)), 1200, 1);
        add(&mut account, None, 1000, 9);
        assert_eq!(account.take(true).waits, [(at(2), 10_200)]);
    }

    #[test]
    fn each_wake_up_has_its_share_of_the_queue_as_far_as_it_lasted() {
        let mut account = Account::default();
        add(&mut account, Some(at(1)), 1000, 2);
        add(&mut account, Some(at(2)), 10, 2);
        assert_eq!(account.take_out_queueing(220), 220);
        let expected = [(at(1), 1800), (at(1).queued(), 200), (at(2).queued(), 20)];
        assert_eq!(account.take(true).waits, expected);
    }
}
