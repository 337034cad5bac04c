//! How long to sleep between two looks at something that cannot wake us.
//!
//! On a busy machine each look takes a core from the program for a moment, which its slowest
//! requests show. So looks grow further apart while nothing of note happens.

use std::time::Duration;

const SHORTEST: Duration = Duration::from_millis(20);
const LONGEST: Duration = Duration::from_millis(100);
/// The end of a lull is noticed within this part of its length.
const LOOKS_PER_LULL: u32 = 32;

/// The time for which nothing of note has happened.
#[derive(Clone, Copy, Debug)]
pub struct Lull {
    since: u64,
}

impl Lull {
    /// One that began at `since`.
    pub fn since(since: u64) -> Self {
        Self { since }
    }

    /// How long after `now` to look again.
    pub fn wait(self, now: u64) -> Duration {
        let length = Duration::from_nanos(now.saturating_sub(self.since));
        (length / LOOKS_PER_LULL).clamp(SHORTEST, LONGEST)
    }
}

#[cfg(test)]
mod tests {
    use super::Lull;

    #[test]
    fn waits_lengthen_with_the_lull_and_have_bounds() {
        let lull = Lull::since(5_000_000_000);
        let waits = [0, 5000, 5600, 6600, 86_400_000]
            .map(|millis: u64| lull.wait(millis * 1_000_000).as_millis());
        assert_eq!(waits, [20, 20, 20, 50, 100]);
    }
}
