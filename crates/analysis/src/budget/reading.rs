//! A figure with all that is uncertain about it, and what that leaves of a verdict.

use super::Limit;
use ptally_base::units::{elapsed, size};
use serde::Serialize;

/// A sampled figure is within so many standard errors of the truth in 19 runs of 20.
const STANDARD_ERRORS: f64 = 2.0;
/// So many intervals' worth of blocks go without any sample in one run of 20.
const UNSAMPLED_INTERVALS: u64 = 3;

/// From best to worst: a budget that is known to be broken outweighs one that is in doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The figure is at most its limit.
    Within,
    /// The answer lies in what was not seen, or within the sampling error.
    Unknown,
    /// The figure exceeds its limit.
    Over,
}

/// A bound on a figure, and why it is not the figure itself.
#[derive(Clone, Default)]
struct Bound {
    bytes: u64,
    why: String,
}

/// What a source shows of one quantity.
#[derive(Clone, Default)]
pub struct Reading {
    pub bytes: u64,
    /// Of `bytes`; 0 if they are counted.
    pub standard_error: u64,
    /// The mean bytes between samples; 0 if they are counted.
    interval: u64,
    at_least: Bound,
    at_most: Bound,
    /// Where the figure comes from, and how it is known.
    remark: String,
    /// Whether its "bytes" are nanoseconds.
    is_time: bool,
}

impl Reading {
    pub fn exact(bytes: u64, remark: String) -> Self {
        let why = String::new();
        Self {
            bytes,
            at_least: Bound {
                bytes,
                why: why.clone(),
            },
            at_most: Bound { bytes, why },
            remark,
            ..Self::default()
        }
    }

    pub fn of_time(nanos: u64) -> Self {
        Self {
            is_time: true,
            ..Self::exact(nanos, String::new())
        }
    }

    pub fn unknown(why: String) -> Self {
        let mut reading = Self::default();
        reading.may_reach(u64::MAX, || why);
        reading
    }

    pub fn sampled(self, standard_error: u64, interval: u64) -> Self {
        Self {
            standard_error,
            interval,
            ..self
        }
    }

    /// Allows that the truth is as high as `bytes`.
    pub fn may_reach(&mut self, bytes: u64, why: impl FnOnce() -> String) {
        if bytes > self.at_most.bytes {
            self.at_most = Bound { bytes, why: why() };
        }
    }

    /// Allows that the truth is as low as `bytes`.
    pub fn may_fall_to(&mut self, bytes: u64, why: impl FnOnce() -> String) {
        if bytes < self.at_least.bytes {
            self.at_least = Bound { bytes, why: why() };
        }
    }

    /// The verdict on this figure, and a remark: why it is unknown, or else how it is known.
    pub fn judge(&self, limit: Limit, baseline: Option<&Self>) -> (Verdict, String) {
        let nothing = Self::default();
        let base = baseline.unwrap_or(&nothing);
        // The two were sampled independently.
        let base_error = limit.over(base.standard_error) - limit.over(0);
        let error = (self.standard_error as f64).hypot(base_error as f64);
        let margin = |upward: &Self| {
            let unsampled = upward.interval.saturating_mul(UNSAMPLED_INTERVALS);
            ((STANDARD_ERRORS * error) as u64).saturating_add(unsampled)
        };
        let [lowest, usual, highest] =
            [base.at_least.bytes, base.bytes, base.at_most.bytes].map(|base| limit.over(base));
        if self.at_least.bytes.saturating_sub(margin(base)) > highest {
            return (Verdict::Over, self.remark.clone());
        }
        if self.at_most.bytes.saturating_add(margin(self)) <= lowest {
            let Bound { bytes, why } = &self.at_most;
            let most = if self.is_time {
                elapsed(0, *bytes)
            } else {
                size(*bytes)
            };
            let remark = match bytes - self.bytes > self.bytes / 10 {
                true => format!("{}; at most {most}, since {why}", self.remark),
                false => self.remark.clone(),
            };
            return (Verdict::Within, remark.trim_start_matches("; ").to_owned());
        }
        let of_baseline = |bound: &Bound| format!("in the baseline, {}", bound.why);
        let why = if self.bytes > usual && self.at_least.bytes <= usual {
            self.at_least.why.clone()
        } else if self.bytes > usual && highest > usual {
            of_baseline(&base.at_most)
        } else if self.bytes <= usual && self.at_most.bytes > usual {
            self.at_most.why.clone()
        } else if lowest < usual {
            of_baseline(&base.at_least)
        } else {
            format!(
                "{} ± {} is too near the limit of {} for samples to tell; record with --exact",
                size(self.bytes),
                size((error as u64).max(self.interval)),
                size(usual)
            )
        };
        (Verdict::Unknown, why)
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Over, Unknown, Within};
    use super::{Limit, Reading};

    fn sampled(bytes: u64, error: u64) -> Reading {
        Reading::exact(bytes, String::new()).sampled(error, 1)
    }

    #[test]
    fn a_sampled_figure_passes_or_fails_only_outside_its_error() {
        for (limit, verdict) in [(799, Over), (800, Unknown), (1202, Unknown), (1203, Within)] {
            let (found, _) = sampled(1000, 100).judge(Limit::Absolute(limit), None);
            assert_eq!(found, verdict, "{limit}");
        }
        // No sample is no proof of no bytes.
        assert_eq!(sampled(0, 0).judge(Limit::Absolute(0), None).0, Unknown);
    }

    #[test]
    fn the_errors_of_both_runs_add_as_squares() {
        // 30 and 40 make 50, so a growth of 500 is known to within 100.
        let (before, after) = (sampled(1000, 30), sampled(1500, 40));
        for (limit, verdict) in [(396, Over), (397, Unknown), (602, Unknown), (603, Within)] {
            let (found, _) = after.judge(Limit::Absolute(limit), Some(&before));
            assert_eq!(found, verdict, "{limit}");
        }
    }
}
