//! Keeps the file up to date as a cgroup nears its memory limit, at which ptally may be killed too.

use ptally_os::cgroup::{Cgroup, LimitMonitor};
use ptally_process::Pid;
use ptally_store::{Value, key};

const MILLISECOND: u64 = 1_000_000;
/// About as many bytes as a few threads can fault in, each millisecond.
const FASTEST_GROWTH: u64 = 4 << 20;

/// The memory limit of the recorded process, and the use of it.
#[derive(Default)]
pub(super) struct Pressure {
    /// The cgroup, once it has been looked for, and its count of kills then.
    monitor: Option<Option<(LimitMonitor, Option<u64>)>>,
    gauge: Option<Gauge>,
}

#[derive(Clone, Copy, Default)]
struct Gauge {
    limit: u64,
    used: u64,
    ts: u64,
    /// Bytes gained in a millisecond, since the poll before.
    rate: u64,
    /// The most that was used at a recent snapshot.
    saved: u64,
}

impl Gauge {
    fn update(&mut self, limit: u64, used: u64, now: u64) {
        let gained = u128::from(used.saturating_sub(self.used)) * u128::from(MILLISECOND);
        self.rate = (gained / u128::from(now.saturating_sub(self.ts).max(1))) as u64;
        (self.limit, self.used, self.ts) = (limit, used, now);
    }

    fn is_near(self) -> bool {
        self.used >= self.limit / 4 * 3
    }

    fn is_ahead_of_file(self) -> bool {
        self.used >= self.limit / 2 && self.used > self.saved + self.limit / 100
    }

    /// Short enough to see a burst coming, and then to see each hundredth of the limit.
    fn longest_wait(self) -> u64 {
        let to_notice = (self.limit.saturating_sub(self.used) / FASTEST_GROWTH).max(5);
        let step = (self.limit / 100).max((self.limit / 2).saturating_sub(self.used));
        let to_follow = step.checked_div(self.rate).unwrap_or(u64::MAX).max(1);
        to_notice.min(to_follow).saturating_mul(MILLISECOND)
    }
}

impl Pressure {
    /// Reads the use of the cgroup that `pid` was in at the first call.
    pub fn poll(&mut self, pid: Pid, now: u64) {
        let start = || {
            let monitor = Cgroup::of_process(pid)?.monitor()?;
            let kills = monitor.oom_kills();
            Some((monitor, kills))
        };
        let monitor = self.monitor.get_or_insert_with(start).as_mut();
        match monitor.and_then(|(monitor, _)| monitor.binding()) {
            Some(limit) => {
                (self.gauge.get_or_insert_default()).update(limit.bytes, limit.working_set(), now)
            }
            None => self.gauge = None,
        }
    }

    /// The limit, if little of it is left.
    pub fn near_limit(&self) -> Option<u64> {
        let gauge = self.gauge.filter(|gauge| gauge.is_near())?;
        Some(gauge.limit)
    }

    /// Whether a snapshot should not wait for its time.
    pub fn wants_snapshot(&self) -> bool {
        self.gauge.is_some_and(Gauge::is_ahead_of_file)
    }

    /// The most nanoseconds until the next poll.
    pub fn longest_wait(&self) -> u64 {
        self.gauge.map_or(u64::MAX, Gauge::longest_wait)
    }

    /// The metadata for a snapshot that is being taken. Kills are counted anew if there
    /// `may_be_kills`.
    pub fn save(
        &mut self,
        may_be_kills: bool,
    ) -> impl Iterator<Item = (&'static str, Value)> + use<> {
        let kills = (self.monitor.iter().flatten().filter(|_| may_be_kills))
            .find_map(|(monitor, before)| monitor.oom_kills()?.checked_sub((*before)?));
        let figures = [
            (key::MEMORY_LIMIT, self.gauge.map(|gauge| gauge.limit)),
            (key::MEMORY_USED, self.gauge.map(|gauge| gauge.used)),
            (key::OOM_KILLS, kills.filter(|&kills| kills > 0)),
        ];
        if let Some(gauge) = &mut self.gauge {
            gauge.saved = gauge.used;
        }
        (figures.into_iter()).filter_map(|(key, figure)| Some((key, Value::Number(figure?))))
    }
}

#[cfg(test)]
mod tests {
    use super::{Gauge, MILLISECOND};

    /// A cgroup grows to its limit at a steady rate, after a rest.
    #[test]
    fn the_last_snapshot_is_within_a_twentieth_of_the_limit() {
        const LIMIT: u64 = 150 << 20;
        for (rest, per_millisecond) in [(10, 1 << 10), (10, 2 << 20), (100, 100 << 10)] {
            let used =
                |now: u64| (rest << 20) + (now / MILLISECOND).saturating_sub(999) * per_millisecond;
            let (mut gauge, mut now) = (Gauge::default(), 0);
            while used(now) < LIMIT {
                gauge.update(LIMIT, used(now), now);
                if gauge.is_ahead_of_file() {
                    gauge.saved = gauge.used;
                }
                now += gauge.longest_wait().min(100 * MILLISECOND);
            }
            assert!(LIMIT - gauge.saved < LIMIT / 40, "{}", gauge.saved);
        }
    }
}
