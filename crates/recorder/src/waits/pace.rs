//! How much of a CPU the sampler takes.

use super::sampler::{MILLISECOND, Round};

/// The shortest time between rounds. It grows with their number, since an estimate is as good as
/// the count of its samples, however long they took.
const SHORTEST: std::ops::RangeInclusive<u64> = MILLISECOND / 4..=4 * MILLISECOND;
const GROWTH_PER_ROUND: u64 = 100;
/// A pause is at least so many times the CPU time of its round, or of one that found nothing new.
const PAUSE_PER_WORK: u64 = 5;
const PAUSE_PER_IDLE_WORK: u64 = 200;
const LONGEST_IDLE_PAUSE: u64 = 50 * MILLISECOND;

/// CPU time that may be spent. It comes back as time passes.
struct Allowance {
    most: u64,
    /// The inverse of the share of a CPU that it allows in the long run.
    parts: u64,
    spent: u64,
}

/// Rounds at each switch, for as long as that is cheap. They come in runs, within which every wait
/// is seen, whatever its length.
pub(super) struct Budget {
    /// A short recording needs more of a CPU than a long one to see as many waits.
    allowances: [Allowance; 2],
    time: u64,
}

impl Budget {
    pub fn new(time: u64) -> Self {
        let limits = [(8 * MILLISECOND, 3), (2000 * MILLISECOND, 20)];
        let allowances = limits.map(|(most, parts)| Allowance {
            most,
            parts,
            spent: 0,
        });
        Self { allowances, time }
    }

    /// Whether, after `work` of CPU time, a switch may start the next round.
    pub fn allows(&mut self, work: u64, now: u64) -> bool {
        let passed = now.saturating_sub(std::mem::replace(&mut self.time, now));
        for one in &mut self.allowances {
            // One costly round, as for a large library's tables, must not leave us deaf for long.
            let spent = (one.spent + work).saturating_sub(passed / one.parts);
            one.spent = spent.min(one.most + 8 * MILLISECOND);
        }
        self.allowances.iter().all(|one| one.spent < one.most)
    }
}

/// Rounds by the clock: often while waits are missed, and seldom otherwise.
pub(super) struct Pace {
    period: u64,
    longest: u64,
    hurried_rounds: u64,
    random: u64,
}

impl Pace {
    pub fn new(longest: u64) -> Self {
        Self {
            period: *SHORTEST.start(),
            longest,
            hurried_rounds: 0,
            random: ptally_os::now(),
        }
    }

    /// After a `round` that took `work` of CPU time.
    pub fn pause(&mut self, round: Round, work: u64) -> u64 {
        self.hurried_rounds += u64::from(round >= Round::Missed);
        let shortest = self.hurried_rounds * GROWTH_PER_ROUND;
        let shortest = shortest.clamp(*SHORTEST.start(), *SHORTEST.end());
        self.period = match round {
            Round::Missed | Round::Behind => (self.period / 4).max(shortest),
            _ => (self.period + self.period / 4).min(self.longest),
        };
        let least = match round {
            Round::Idle if self.period == self.longest => work * PAUSE_PER_IDLE_WORK,
            _ => (work * PAUSE_PER_WORK).min(self.longest),
        };
        // An even pace could fall into step with a loop of the program's.
        self.random = (self.random.wrapping_mul(6_364_136_223_846_793_005)).wrapping_add(1);
        let mean = self.period.max(least.min(LONGEST_IDLE_PAUSE));
        mean / 2 + (self.random >> 33) % mean
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_never_stops_switching_gets_a_third_of_a_cpu_and_then_a_twentieth() {
        let (mut budget, mut now, mut spent) = (Budget::new(0), 0, [0; 10]);
        while let Some(second) = spent.get_mut((now / 1000 / MILLISECOND) as usize) {
            let work = MILLISECOND / 20;
            (now, *second) = (now + work, *second + work);
            if !budget.allows(work, now) {
                now += 16 * MILLISECOND;
            }
        }
        let percents = [spent[1], spent[9]].map(|nanos| (nanos as f64 / 1e7).round());
        assert_eq!(percents, [33.0, 5.0]);
    }
}
