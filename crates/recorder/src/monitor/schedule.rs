//! Decides when a ledger is worth its cost.
//!
//! A ledger reads the whole heap, so those that nobody waits for share a budget of CPU time. It
//! is larger when the next ledger is likely to be the one that the user will want. The
//! smaller budgets earn nothing while the program only waits for a CPU: it does not change then,
//! and on such a machine a ledger takes its time from the program.

use ptally_os::linux::vitals::{self, Sizes};
use ptally_process::Pid;
use ptally_store::Reason;
use std::ops::RangeInclusive;

const MILLISECOND: u64 = 1_000_000;
const MIB: u64 = 1 << 20;
/// From this size on, a process that has doubled may be on its way to being killed.
const LARGE: u64 = 256 * MIB;
/// Routine ledgers grow further apart with the recording's age, since old ones are thinned anyway.
const USUAL_PERIOD: RangeInclusive<u64> = 1000 * MILLISECOND..=10_000 * MILLISECOND;
const PERIODS_PER_AGE: u64 = 64;

/// The growth beyond `rss` that calls for a ledger.
fn growth_step(rss: u64) -> u64 {
    (rss / 20).max(4 * MIB)
}

/// Lets work take one part in `share` of a core.
struct Budget {
    share: u64,
    /// The time up to which earlier work has spent it.
    spent_until: u64,
}

impl Budget {
    fn charge(&mut self, cost: u64, now: u64) {
        /// Quiet time saves up for at most this much work, which a burst of growth may spend.
        const MOST_SAVED: u64 = 1000 * MILLISECOND;
        self.spent_until = self
            .spent_until
            .max(now.saturating_sub(MOST_SAVED * self.share))
            + cost * self.share;
    }
}

/// The budgets of a recording.
pub(super) struct Schedule {
    /// The user's wish for the time between ledgers.
    period: Option<u64>,
    first_from: u64,
    pressing: Budget,
    growth: Budget,
    periodic: Budget,
    /// When the last round of polls ended.
    last_round: u64,
    /// What the processes of this round have used since, and whether one of them wants a CPU.
    used: u64,
    is_wanting: bool,
}

/// What is remembered of one process.
#[derive(Default)]
pub(super) struct History {
    /// Whether it ran before the recording. What it gains is measured from its first ledger.
    pub is_found: bool,
    last_ts: u64,
    highest_rss: u64,
    /// Whether it was at rest for its last ledger.
    rested: bool,
    /// When it was last polled, and its CPU time then.
    last_poll: (u64, u64),
    /// The RSS at its last walk, and the CPU time of that.
    last_walk: (u64, u64),
    /// When its size was last seen, and that size.
    last_size: Option<(u64, u64)>,
}

impl History {
    /// Takes in the process's size. Returns the time in which, at its recent pace, that will change
    /// by half of what calls for a ledger; 0 for a new process.
    pub fn time_to_resize(&mut self, rss: u64, now: u64) -> u64 {
        self.last_size.replace((now, rss)).map_or(0, |(then, was)| {
            let time = u128::from(now - then) * u128::from(growth_step(was) / 2);
            let time = time.checked_div(rss.abs_diff(was).into());
            time.and_then(|it| it.try_into().ok()).unwrap_or(u64::MAX)
        })
    }

    /// Notes that a walk of `rss` bytes took `cost` nanoseconds.
    pub fn walked(&mut self, rss: u64, cost: u64) {
        self.last_walk = (rss, cost);
    }

    /// About how long a walk of `rss` bytes would take; 0 if no walk so far can tell.
    pub fn expected_cost(&self, rss: u64) -> u64 {
        let (walked, cost) = self.last_walk;
        // Much of a small walk's cost does not grow with the heap.
        match walked >= LARGE {
            true => (u128::from(cost) * u128::from(rss) / u128::from(walked)) as u64,
            false => 0,
        }
    }

    /// Takes in the process's CPU time. Returns how much it has used since the last poll, and
    /// whether that is hardly any.
    fn has_used(&mut self, total: u64, now: u64) -> (u64, bool) {
        let (then, before) = std::mem::replace(&mut self.last_poll, (now, total));
        let used = total.saturating_sub(before);
        (used, then != 0 && used < (now - then) / 50)
    }
}

impl Schedule {
    pub fn new(period: Option<u64>, now: u64) -> Self {
        let budget = |share, spent_until| Budget { share, spent_until };
        // The head start lets a short program's peak have a ledger even right after another.
        let pressing = budget(25, now.saturating_sub(2000 * MILLISECOND));
        Self {
            period,
            first_from: now + 60 * MILLISECOND,
            pressing,
            growth: budget(200, now),
            periodic: budget(400, now),
            last_round: now,
            used: 0,
            is_wanting: false,
        }
    }

    /// Why the process `pid` should have a ledger now, if it should.
    pub fn due(
        &mut self,
        history: &mut History,
        pid: Pid,
        Sizes {
            rss, is_runnable, ..
        }: Sizes,
        near_limit: bool,
        now: u64,
    ) -> Option<Reason> {
        let highest = history.highest_rss;
        let step = if near_limit {
            highest / 200
        } else {
            growth_step(highest)
        };
        let usual = (now.saturating_sub(self.first_from) / PERIODS_PER_AGE)
            .clamp(*USUAL_PERIOD.start(), *USUAL_PERIOD.end());
        let has_grown = highest == 0 || rss > highest + step;
        let is_time = now - history.last_ts >= self.period.unwrap_or(usual);
        // The kernel adds up the times of all threads, which is dear for a large pool.
        if !(has_grown || is_time || is_runnable) {
            return None;
        }
        let (used, is_idle) = history.has_used(vitals::process_cpu_time(pid), now);
        (self.used, self.is_wanting) = (self.used + used, self.is_wanting || is_runnable);
        // A ledger of a process at rest slows nothing.
        let resting = is_idle && !is_runnable;
        let (reason, budget) = if has_grown {
            let is_baseline = history.is_found && highest == 0;
            let pressing = near_limit || resting || is_baseline || rss >= LARGE.max(2 * highest);
            (
                Reason::Growth,
                if pressing {
                    &self.pressing
                } else {
                    &self.growth
                },
            )
        } else if is_time {
            (
                Reason::Periodic,
                // Coming to rest is worth one early ledger, and staying there is not.
                if (resting && !history.rested) || self.period.is_some() {
                    &self.pressing
                } else {
                    &self.periodic
                },
            )
        } else {
            return None;
        };
        if now < budget.spent_until.max(self.first_from) {
            return None;
        }
        (history.last_ts, history.highest_rss) = (now, rss.max(highest));
        history.rested = resting;
        Some(reason)
    }

    /// Ends a round of [`Self::due`].
    pub fn end_round(&mut self, now: u64) {
        let length = now.saturating_sub(std::mem::replace(&mut self.last_round, now));
        let unused = length.saturating_sub(std::mem::take(&mut self.used));
        if std::mem::take(&mut self.is_wanting) {
            self.growth.spent_until += unused;
            self.periodic.spent_until += unused;
        }
    }

    /// Notes that a ledger took `cost` nanoseconds of CPU time.
    pub fn charge(&mut self, cost: u64, now: u64) {
        for budget in [&mut self.pressing, &mut self.growth, &mut self.periodic] {
            budget.charge(cost, now);
            // What a pressing ledger overdraws from the smaller budgets is not owed for ever.
            budget.spent_until = budget.spent_until.min(now + cost * budget.share);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{History, MIB, MILLISECOND, Schedule};

    #[test]
    fn a_budget_grows_with_time_but_for_that_in_which_the_program_waits_for_a_cpu() {
        let earned = |used, is_wanting| {
            let mut schedule = Schedule::new(None, 0);
            (schedule.used, schedule.is_wanting) = (used * MILLISECOND, is_wanting);
            schedule.end_round(20 * MILLISECOND);
            20 - schedule.growth.spent_until / MILLISECOND
        };
        let cases = [
            earned(20, true),
            earned(40, true),
            earned(5, true),
            earned(5, false),
        ];
        assert_eq!(cases, [20, 20, 5, 20]);
    }

    #[test]
    fn a_process_is_polled_as_often_as_its_size_changes() {
        let mut history = History::default();
        let polls = [
            (0, 20),
            (20, 22),
            (120, 23),
            (220, 23),
            (320, 1000),
            (420, 950),
        ];
        let waits = polls.map(|(at, mib)| history.time_to_resize(mib * MIB, at * MILLISECOND));
        let never = u64::MAX / MILLISECOND;
        assert_eq!(waits.map(|it| it / MILLISECOND), [0, 20, 200, never, 0, 50]);
    }
}
