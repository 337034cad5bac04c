//! How long to sleep between two polls of something that cannot wake us.
//!
//! On a busy machine each poll takes a core from the program for a moment, which its slowest
//! requests show. So polls grow further apart while nothing of note happens.

use std::time::Duration;

const LONGEST: Duration = Duration::from_millis(100);
/// The end of an idle time is noticed within this part of its length.
const POLLS_PER_IDLE_TIME: u32 = 4;

/// A polling interval that grows with the time for which nothing of note has happened.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    since: u64,
}

impl Backoff {
    /// The wait while things happen.
    pub const SHORTEST: Duration = Duration::from_millis(20);

    /// For something that has been idle since `since`.
    pub fn since(since: u64) -> Self {
        Self { since }
    }

    /// How long after `now` to poll again.
    pub fn wait(self, now: u64) -> Duration {
        let length = Duration::from_nanos(now.saturating_sub(self.since));
        (length / POLLS_PER_IDLE_TIME).clamp(Self::SHORTEST, LONGEST)
    }
}

#[cfg(test)]
mod tests {
    use super::Backoff;

    #[test]
    fn waits_lengthen_while_idle_and_have_bounds() {
        let backoff = Backoff::since(5_000_000_000);
        let waits = [0, 5000, 5080, 5200, 86_400_000]
            .map(|millis: u64| backoff.wait(millis * 1_000_000).as_millis());
        assert_eq!(waits, [20, 20, 20, 50, 100]);
    }
}
