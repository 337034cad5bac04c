//! Decides what the kernel does for each call, beyond a short copy of its stack.
//!
//! Calls get a long copy too, except for the kinds that are frequent and have shown no need of one.
//! And as many as a budget allows wake a reader, which can then read all of their stack in place.

use ptally_os::linux::perf::calls::{CallEvents, FILTERS, Role, record_time};

/// Calls are frequent if this many come within [`WINDOW_NANOS`].
const WINDOW_CALLS: u32 = 1024;
const WINDOW_NANOS: u64 = 50_000_000;
/// The budget of wakes: how many may be saved up, and how often one is added.
const MOST_WAKES: u64 = 1000;
const NANOS_PER_WAKE: u64 = 1_000_000;
/// Higher numbers always get their long copies.
const NUMBERS: usize = 512;
/// Turning events on and off takes longer with every thread, and gets a share of the time this small.
const TIMES_AS_LONG: u64 = 50;

#[derive(Clone, Copy, Default)]
struct Seen {
    calls: u32,
    needs_long_copy: bool,
}

#[derive(Debug, PartialEq)]
enum Change {
    Turn(Role, bool),
    Spare(usize, Vec<u64>),
}

pub(super) struct Pace {
    /// By number, since `since`.
    window: [Seen; NUMBERS],
    calls: u32,
    since: u64,
    /// The numbers that each `Role::Long` spares; none for the first.
    spared: Vec<Vec<u64>>,
    current: usize,
    /// The budget of wakes is used up to this time.
    spent_until: u64,
    rings: bool,
    resting_until: u64,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            window: [Seen::default(); _],
            calls: 0,
            since: 0,
            spared: vec![Vec::new()],
            current: 0,
            spent_until: 0,
            rings: true,
            resting_until: 0,
        }
    }
}

impl Pace {
    pub fn count(&mut self, number: u64, needs_long_copy: bool) {
        self.calls += 1;
        if let Some(seen) = self.window.get_mut(number as usize) {
            seen.calls += 1;
            seen.needs_long_copy |= needs_long_copy;
        }
    }

    pub fn count_wake(&mut self, now: u64) {
        let earliest = now.saturating_sub(MOST_WAKES * NANOS_PER_WAKE);
        self.spent_until = self.spent_until.max(earliest) + NANOS_PER_WAKE;
    }

    pub fn steer(&mut self, events: &CallEvents) {
        let now = record_time();
        for change in self.decide(now) {
            match change {
                Change::Turn(role, on) => events.turn(role, on),
                Change::Spare(filter, numbers) => events.spare(filter, &numbers),
            }
            self.resting_until = now + (record_time() - now) * TIMES_AS_LONG;
        }
    }

    fn decide(&mut self, now: u64) -> Vec<Change> {
        let (mut changes, is_rested) = (Vec::new(), now >= self.resting_until);
        let saved = now.saturating_sub(self.spent_until) / NANOS_PER_WAKE;
        let rings = saved > 0 && (self.rings || (saved > MOST_WAKES / 4 && is_rested));
        if std::mem::replace(&mut self.rings, rings) != rings {
            changes.push(Change::Turn(Role::Bell, rings));
        }
        let elapsed = now.saturating_sub(self.since);
        let is_wrong = self.worth(&self.spared[self.current]).is_none();
        if !is_wrong && self.calls < WINDOW_CALLS && elapsed < WINDOW_NANOS {
            return changes;
        }
        let is_frequent = u64::from(self.calls) * WINDOW_NANOS / u64::from(WINDOW_CALLS) > elapsed;
        let next = match is_frequent && !is_wrong {
            true if is_rested => self.choose(&mut changes),
            true => self.current,
            false => 0,
        };
        if next != self.current {
            changes.push(Change::Turn(Role::Long(next), true));
            changes.push(Change::Turn(Role::Long(self.current), false));
        }
        (self.current, self.since, self.calls) = (next, now, 0);
        self.window.fill(Seen::default());
        changes
    }

    /// How many of the window's calls have these `numbers`, unless one needed its long copy.
    fn worth(&self, numbers: &[u64]) -> Option<u32> {
        let seen = numbers.iter().map(|&number| self.window[number as usize]);
        seen.map(|seen| (!seen.needs_long_copy).then_some(seen.calls))
            .sum()
    }

    /// The filter that spares the most, which is a new one if that spares far more.
    fn choose(&mut self, changes: &mut Vec<Change>) -> usize {
        let worths = self.spared.iter().map(|numbers| self.worth(numbers));
        let (mut best, worth) = (worths.enumerate().rev())
            .max_by_key(|&(index, worth)| (worth, index == self.current))
            .unwrap_or_default();
        let is_common = |seen: Seen| seen.calls >= self.calls / 64 && !seen.needs_long_copy;
        let common = (0..NUMBERS as u64).filter(|&number| is_common(self.window[number as usize]));
        let common: Vec<_> = common.collect();
        let enough = worth.unwrap_or(0) + self.calls / 3;
        if self.spared.len() <= FILTERS && self.worth(&common) > Some(enough) {
            best = self.spared.len();
            changes.push(Change::Spare(best, common.clone()));
            self.spared.push(common);
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::Change::{Spare, Turn};
    use super::*;

    const START: u64 = 5_000_000_000;

    fn switch(from: usize, to: usize) -> [Change; 2] {
        [Turn(Role::Long(to), true), Turn(Role::Long(from), false)]
    }

    #[test]
    fn only_frequent_calls_that_need_none_lose_their_long_copies() {
        let (mut pace, mut now) = (Pace::default(), START);
        let mut window = |millis: u64, calls: &[(u64, u32, bool)]| {
            for &(number, times, needs) in calls {
                (0..times).for_each(|_| pace.count(number, needs));
            }
            now += millis * 1_000_000;
            pace.decide(now)
        };
        assert_eq!(window(0, &[]), []);
        assert_eq!(window(900, &[(7, 2000, false)]), []);
        let usual = [(7, 2000, false), (8, 500, true), (9, 3, false)];
        let changes = window(5, &usual);
        assert_eq!(
            (&changes[0], &changes[1..]),
            (&Spare(1, vec![7]), &switch(0, 1)[..])
        );
        assert_eq!(window(5, &usual), []);
        assert_eq!(window(1, &[(7, 1, true)]), switch(1, 0));
        assert_eq!(window(5, &usual), switch(0, 1));
        assert_eq!(window(60, &[(7, 10, false)]), switch(1, 0));
    }

    #[test]
    fn wakes_keep_to_their_budget() {
        let mut pace = Pace::default();
        (1..MOST_WAKES).for_each(|_| pace.count_wake(START));
        assert_eq!(pace.decide(START), []);
        pace.count_wake(START);
        assert_eq!(pace.decide(START), [Turn(Role::Bell, false)]);
        assert_eq!(pace.decide(START + 100_000_000), []);
        assert_eq!(pace.decide(START + 300_000_000), [Turn(Role::Bell, true)]);
    }
}
