//! Which differences between variants are more than noise, and which variant wins.

use super::{Ending, NoEffect, Run, Variant};
use std::time::Duration;

/// The mean of a shorter run rests on too few samples.
const SHORTEST_FOR_MEAN: Duration = Duration::from_millis(200);

/// What is compared.
#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    /// The most memory, in bytes.
    Peak,
    /// The mean memory, in bytes.
    Mean,
    /// CPU time, in nanoseconds.
    Cpu,
}

impl Measure {
    /// In the order of the table.
    pub const ALL: [Self; 3] = [Self::Peak, Self::Mean, Self::Cpu];

    fn of(self, run: &Run) -> u64 {
        match self {
            Self::Peak => run.peak,
            Self::Mean => run.mean,
            Self::Cpu => run.cpu.as_nanos() as u64,
        }
    }

    /// The least difference from `bare` that counts, however steady the runs are.
    fn floor(self, bare: u64) -> u64 {
        match self {
            Self::Peak => (bare / 33).max(1 << 20),
            Self::Mean => (bare / 10).max(1 << 20),
            Self::Cpu => (bare / 10).max(50_000_000),
        }
    }
}

/// One measure over the runs of a variant.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Spread {
    /// The median.
    pub median: u64,
    /// The least.
    pub min: u64,
    /// The most.
    pub max: u64,
}

/// A variant and its runs.
pub struct Outcome {
    /// What was set.
    pub variant: Variant,
    /// Those that were not interrupted.
    pub runs: Vec<Run>,
    /// Why it changes nothing, if that is known.
    pub no_effect: Option<NoEffect>,
    /// Whether a run lasted long enough, and could be read, to tell that.
    pub was_observed: bool,
}

impl Outcome {
    pub(super) fn new(variant: Variant) -> Self {
        Self {
            variant,
            runs: Vec::new(),
            no_effect: None,
            was_observed: false,
        }
    }

    /// There is none without a run.
    pub fn spread(&self, measure: Measure) -> Option<Spread> {
        let mut values: Vec<_> = self.runs.iter().map(|run| measure.of(run)).collect();
        values.sort_unstable();
        let (min, max, count) = (*values.first()?, *values.last()?, values.len());
        let median = values[(count - 1) / 2].midpoint(values[count / 2]);
        Some(Spread { median, min, max })
    }

    /// The change from `bare` as a share of it, if it is more than noise: more than the ranges of
    /// both together, and than the measure's floor.
    pub fn change(&self, bare: &Self, measure: Measure) -> Option<f64> {
        let is_brief = |run: &Run| measure == Measure::Mean && run.elapsed < SHORTEST_FOR_MEAN;
        let can_tell = |one: &Self| one.runs.len() > 1 && !one.runs.iter().any(is_brief);
        (can_tell(self) && can_tell(bare)).then_some(())?;
        let (own, bare) = (self.spread(measure)?, bare.spread(measure)?);
        let noise = (own.max - own.min + bare.max - bare.min).max(measure.floor(bare.median));
        (own.median.abs_diff(bare.median) > noise)
            .then(|| own.median as f64 / bare.median.max(1) as f64 - 1.0)
    }

    /// Whether its memory differs from that of `bare` by more than noise.
    pub(super) fn differs_from(&self, bare: &Self) -> bool {
        (self
            .change(bare, Measure::Peak)
            .or(self.change(bare, Measure::Mean)))
        .is_some()
    }

    /// A run that did not end as those of `bare` usually do.
    pub fn deviation(&self, bare: &Self) -> Option<&Run> {
        let usual = bare.usual_ending()?;
        self.runs.iter().find(|run| run.ending != usual)
    }

    /// How most of its runs ended.
    pub fn usual_ending(&self) -> Option<Ending> {
        let times = |ending: &Ending| self.runs.iter().filter(|run| run.ending == *ending).count();
        self.runs.iter().map(|run| run.ending).max_by_key(times)
    }
}

/// The variant that saves the most memory or, if none saves any, the most CPU time. It must reach
/// the program, end as `bare` does, and not raise the peak.
pub(super) fn winner<'a>(bare: &Outcome, others: &'a [Outcome]) -> Option<&'a Outcome> {
    // A command that the kernel kills for its memory may survive under a variant.
    let is_killed = matches!(bare.usual_ending()?, Ending::Killed(_));
    let gains = |one: &'a Outcome| {
        let is_sound = match is_killed {
            true => one.runs.iter().all(|run| run.ending.is_success()),
            false => one.deviation(bare).is_none(),
        };
        let [peak, mean, cpu] = Measure::ALL.map(|m| -one.change(bare, m).unwrap_or(0.0));
        let gains = (peak + mean, cpu);
        (is_sound && one.no_effect.is_none() && peak >= 0.0 && gains > (0.0, 0.0))
            .then_some((gains, one))
    };
    let best = (others.iter().filter_map(gains))
        .reduce(|best, next| if next.0 > best.0 { next } else { best });
    best.map(|(_, one)| one)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs of a second with these peaks in MiB, and this much CPU time.
    fn outcome(peaks: &[u64], cpu_seconds: u64, ending: Ending) -> Outcome {
        let run = |peak: &u64| Run {
            peak: peak << 20,
            mean: 10 << 20,
            cpu: Duration::from_secs(cpu_seconds),
            elapsed: Duration::from_secs(1),
            ending,
            complaint: None,
            left_behind: 0,
            observed: None,
        };
        Outcome {
            runs: peaks.iter().map(run).collect(),
            ..Outcome::new(Variant::bare())
        }
    }

    #[test]
    fn only_a_sound_variant_beyond_the_noise_wins() {
        const OK: Ending = Ending::Exited(0);
        let bare = outcome(&[100, 104, 102], 2, OK);
        for (peaks, cpu, ending, wins) in [
            (&[80, 82, 81][..], 2, OK, true),
            (&[80, 82, 81], 3, OK, true),
            (&[102, 102, 102], 1, OK, true),
            (&[99, 99, 99], 2, OK, false),
            (&[60, 85, 100], 2, OK, false),
            (&[150, 150, 150], 1, OK, false),
            (&[10], 2, OK, false),
            (&[10, 10, 10], 2, Ending::Exited(1), false),
            (&[10, 10, 10], 2, Ending::Killed(11), false),
        ] {
            let others = [outcome(peaks, cpu, ending)];
            assert_eq!(
                winner(&bare, &others).is_some(),
                wins,
                "{peaks:?} {cpu} {ending}"
            );
        }
        let others = [
            outcome(&[102; 3], 1, OK),
            outcome(&[50; 3], 3, OK),
            outcome(&[70; 3], 2, OK),
        ];
        assert_eq!(winner(&bare, &others).unwrap().runs[0].peak, 50 << 20);
    }
}
