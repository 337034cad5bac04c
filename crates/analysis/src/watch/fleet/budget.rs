//! Keeps all of ptally's threads together within a share of one core.

use std::time::{Duration, Instant};

/// The CPU time that ptally has used.
#[cfg(target_os = "linux")]
pub fn cpu_time() -> Duration {
    let own = ptally_process::Pid::own();
    Duration::from_nanos(ptally_os::linux::vitals::process_cpu_time(own))
}

/// Other systems have no cgroups to watch.
#[cfg(not(target_os = "linux"))]
pub fn cpu_time() -> Duration {
    Duration::ZERO
}

/// An account of CPU time, into which the clock pays. Work that cannot be split overdraws it.
pub struct Budget {
    share: f64,
    /// In seconds, as is `most`.
    balance: f64,
    /// No more can be saved up.
    most: f64,
    settled: (Instant, Duration),
}

impl Budget {
    /// It starts with its `share` of `saved`, and never holds more.
    pub fn new(share: f64, saved: Duration) -> Self {
        let most = share * saved.as_secs_f64();
        Self {
            share,
            balance: most,
            most,
            settled: (Instant::now(), cpu_time()),
        }
    }

    /// Whether more work may begin.
    pub fn allows(&mut self) -> bool {
        self.allows_at(Instant::now(), cpu_time())
    }

    fn allows_at(&mut self, time: Instant, cpu: Duration) -> bool {
        let (then, used) = std::mem::replace(&mut self.settled, (time, cpu));
        let earned = (time - then).as_secs_f64() * self.share;
        self.balance =
            (self.balance + earned - cpu.saturating_sub(used).as_secs_f64()).min(self.most);
        self.balance > 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_of_any_size_gets_its_share_and_idle_time_is_not_hoarded() {
        for step in [1, 70, 4000].map(Duration::from_millis) {
            let mut budget = Budget::new(0.05, Duration::from_secs(10));
            let (start, before) = budget.settled;
            let start = start + Duration::from_secs(86_400);
            let (mut time, mut cpu) = (start, before);
            while time - start < Duration::from_secs(1000) {
                match budget.allows_at(time, cpu) {
                    true => (time, cpu) = (time + step, cpu + step),
                    false => time += Duration::from_secs(1),
                }
            }
            let allowed = Duration::from_millis(50_500);
            assert!((cpu - before).abs_diff(allowed) <= step + Duration::from_millis(100));
        }
    }
}
