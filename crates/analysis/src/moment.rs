//! Which moment of a recording tells why a process was large.
//!
//! Many programs free all that they have just before they exit, and every interpreter does. RSS
//! may stay near its peak through that teardown, but the ledger after it shows only free pages.

use crate::coverage::{Coverage, PeakRss};
use crate::lead::Lead;
use crate::stacks::is_interpreter;
use ptally_base::units::elapsed;
use ptally_ledger::carry::{self, Held, Holdings, Walk};
use ptally_ledger::{Entry, Explanation, StackBytes, path};
use ptally_store::{
    At, Error, Filter, LedgerInfo, Metric, Process, Reason, Recording, Sample, Upid,
};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// A ledger with this share of the highest RSS shows the steady state, and with that one the peak.
const STEADY_PERCENT: u64 = 90;
const PEAK_PERCENT: u64 = 97;
/// A teardown frees at least this much, and a tenth of RSS.
const LEAST_FREED: u64 = 1 << 20;
/// A heap that stands still for this many nanoseconds is not being torn down.
const SHORTEST_PAUSE: u64 = 200_000_000;
/// From its last free to its exit, a process takes at most a quarter of its life, within these.
const LONGEST_EXIT: RangeInclusive<u64> = 300_000_000..=10_000_000_000;

/// What a [`Moment`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// The peak of RSS, or the ledger nearest to it.
    Peak,
    /// The last ledger whose RSS is near the peak, before the end.
    Steady,
    /// The last ledger.
    End,
    /// The ledger nearest to a time that was asked for.
    Nearest,
}

/// The freeing that ended a process.
#[derive(Clone, Copy, Debug)]
pub struct Teardown {
    /// The last time at which it had not begun.
    pub ts: u64,
    /// Whether it was an interpreter's, which frees what the program would have kept for ever.
    pub is_of_interpreter: bool,
    /// The bytes in use before it.
    in_use: u64,
}

/// One process at one time.
#[derive(Clone, Debug)]
pub struct Moment {
    /// The process.
    pub process: Process,
    /// Its ledger.
    pub info: LedgerInfo,
    /// Why that one.
    pub when: When,
    /// Whether no ledger was taken then. `info` has the moment's time and the id of a later
    /// ledger, to which the blocks that were freed since are given back.
    pub is_rewound: bool,
    /// Known unless the end or a time was asked for.
    pub teardown: Option<Teardown>,
    /// Why this process, if it was not simply the largest.
    pub(crate) lead: Option<Lead>,
}

fn is_near(rss: u64, highest: u64, percent: u64) -> bool {
    rss >= highest / 100 * percent
}

/// The resident bytes under any of `rows`.
fn under(entries: &[Entry], rows: &[&str]) -> u64 {
    let is_below = |entry: &&Entry| rows.iter().any(|row| path::is_under(&entry.path, row));
    entries.iter().filter(is_below).map(|e| e.resident).sum()
}

impl Moment {
    pub(crate) fn of_ledger(process: Process, info: LedgerInfo) -> Self {
        Self {
            process,
            info,
            when: When::Nearest,
            is_rewound: false,
            teardown: None,
            lead: None,
        }
    }

    /// The moment `at` of the largest process that `selector` selects, or of the one that leads the
    /// family of a named pid. With `None` it is the steady state if that is near the peak, and else
    /// the peak. The peak is never after a teardown.
    pub fn choose(
        recording: &Recording,
        selector: Option<&str>,
        at: Option<At>,
    ) -> Result<Self, Error> {
        let lead = match selector {
            None => Lead::by_memory(recording)?,
            Some(_) => None,
        };
        let of_lead = lead.as_ref().map(Lead::selector);
        let selector = of_lead.as_deref().or(selector);
        let (process, info) = recording.find_ledger(selector, at.unwrap_or(At::Peak))?;
        let mut moment = Self::of_ledger(process, info);
        moment.lead = lead;
        let (percent, when) = match at {
            Some(At::Time(_)) => return Ok(moment),
            Some(At::End) => {
                moment.when = When::End;
                return Ok(moment);
            }
            Some(At::Peak) => (PEAK_PERCENT, When::Peak),
            None => (STEADY_PERCENT, When::Steady),
        };
        let mut own = recording.ledgers()?;
        own.retain(|ledger| ledger.upid == info.upid);
        let last = *At::End.choose(&own, info.upid, 0).unwrap_or(&info);
        moment.teardown = teardown(recording, &moment.process, &own)?;
        moment.when = When::Peak;
        own.retain(|one| one.reason != Reason::AfterPurge && is_near(one.rss, info.rss, percent));
        // The best comes last. A walk is better than an estimate.
        match when {
            When::Peak => own.sort_by_key(|one| one.rss),
            _ => own.sort_by_key(|one| {
                let is_estimate = matches!(one.reason, Reason::Peak | Reason::Death);
                (!is_estimate, *one == last, one.ts)
            }),
        }
        for &ledger in own.iter().rev() {
            if moment.is_before_teardown(recording, &ledger)? {
                moment.info = ledger;
                moment.when = match when {
                    When::Steady if ledger == last && ledger.reason != Reason::Peak => When::End,
                    When::Steady if ledger != info => When::Steady,
                    _ => When::Peak,
                };
                return Ok(moment);
            }
        }
        if let (Some(ts), Some(&torn)) = (moment.process.heap_peak_ts, own.last()) {
            (moment.info, moment.is_rewound) = (LedgerInfo { ts, ..torn }, true);
        }
        Ok(moment)
    }

    /// The same, of the image `upid`.
    pub fn of_image(recording: &Recording, upid: Upid, at: Option<At>) -> Result<Self, Error> {
        Self::choose(recording, Some(&format!("upid:{upid}")), at)
    }

    /// The peak to set beside it: that of all processes, unless this one was chosen over a larger.
    pub(crate) fn peak(&self, coverage: &Coverage) -> Option<PeakRss> {
        let peak = coverage.peak_rss.clone()?;
        let is_own = (peak.process.as_ref()).is_some_and(|its| its.upid == self.process.upid);
        if is_own || self.lead.is_none() {
            return Some(peak);
        }
        let bytes = self.process.peak_rss.max(self.info.rss);
        Some(PeakRss {
            bytes,
            process: Some((&self.process).into()),
            at_most: self.process.peak_rss_final.then_some(bytes),
            unread: None,
        })
    }

    /// A heading for its ledger.
    pub fn title(&self, recording: &Recording, coverage: &Coverage) -> Result<String, Error> {
        let (ts, at) = (self.info.ts, elapsed(recording.start()?, self.info.ts));
        let is_short = (self.peak(coverage)).is_some_and(|peak| peak.is_above(self.info.rss));
        Ok(match (self.when, self.process.end_ts) {
            (When::End, _) if self.is_at_end() => {
                format!("Ledger at the end ({at})")
            }
            (When::End, Some(end)) => {
                let age = elapsed(ts, end);
                format!("Ledger at {at}, the last one, {age} before the process ended")
            }
            (When::Peak, _) if is_short => format!("Largest ledger, at {at}"),
            (When::Peak, _) => format!("Ledger at the peak, at {at}"),
            _ => format!("Ledger at {at}"),
        })
    }

    /// Whether its ledger is of the moment at which the process ended, and not merely the last.
    pub(crate) fn is_at_end(&self) -> bool {
        self.info.is_at_end_of(&self.process) && !self.is_rewound
    }

    /// The time that was asked for, if one was.
    pub(crate) fn asked_time(&self) -> Option<u64> {
        (self.when == When::Nearest).then_some(self.info.ts)
    }

    fn is_before_teardown(&self, recording: &Recording, one: &LedgerInfo) -> Result<bool, Error> {
        Ok(match self.teardown {
            Some(_) if one.reason == Reason::End => false,
            // It began at some time between two snapshots, and a walk reads on after its start.
            Some(teardown) if one.ts.saturating_add(SHORTEST_PAUSE) > teardown.ts => {
                let entries = recording.ledger_entries(one.id)?;
                let in_use = under(&entries, &[path::LIVE, "runtime"]);
                // Blocks that were never touched are in no row, so the free rows are asked too.
                is_near(in_use, teardown.in_use, STEADY_PERCENT)
                    || under(&entries, &["heap/free", path::UNSPLIT]) < one.rss / 10
            }
            _ => true,
        })
    }

    /// Turns a ledger at or near the `end` into that of the heap's peak.
    pub(crate) fn rewind(
        &self,
        recording: &Recording,
        mut end: Explanation,
    ) -> Result<Explanation, Error> {
        // RSS did not fall, so the same pages were resident then.
        let of_pages = take_first_touches(recording, &mut end)?;
        let filter = Filter::of_process(self.process.upid);
        let holdings = |metric| {
            let mut samples = recording.profile(metric, &filter)?;
            let is_walked = is_of_walked_heap(recording, &end)?;
            samples.retain(|sample| end.stacks.is_empty() || is_walked(sample));
            let held = |sample: Sample| {
                let requested = sample.amount.value.max(0).unsigned_abs();
                Held {
                    stack: sample.site.id,
                    requested,
                    // RSS did not fall, so even large blocks lay on the pages that are free now.
                    blocks: (sample.amount.count.max(0).unsigned_abs()).max(requested >> 15),
                    rounding: 0,
                    are_small_objects: sample.site.heap_name.as_deref()
                        == Some(ptally_store::PYTHON_HEAP),
                }
            };
            Ok::<_, Error>(Holdings {
                stacks: samples.into_iter().map(held).collect(),
                ..Holdings::default()
            })
        };
        let mut then = holdings(Metric::Live)?;
        if self.info.reason != Reason::End {
            // In the midst of the teardown, only the ledger itself knows what was left.
            let held = |stack: &StackBytes| Held {
                stack: stack.stack,
                requested: stack.resident,
                ..Held::default()
            };
            then.stacks = end.stacks.iter().map(held).collect();
        }
        let walk = Walk::new(&end, then, &Walk::default());
        let peak = carry::Moment {
            rss: end.rss,
            file_rss: 0,
            shared_rss: 0,
            stack_size: 0,
            holdings: holdings(Metric::Peak)?,
        };
        let Some(mut rewound) = walk.carry_to(&peak) else {
            end.stacks.extend(of_pages);
            return Ok(end);
        };
        rewound.stacks.extend(of_pages);
        Ok(Explanation {
            pid: end.pid,
            name: end.name,
            notes: vec![
                "no walk was made before the program freed its heap and exited. The rows are a later ledger's with those blocks put back; `explain --at end` shows the last".to_owned(),
            ],
            ..rewound
        })
    }
}

/// Takes out of `ledger` the stacks that are from page faults.
pub(crate) fn take_first_touches(
    recording: &Recording,
    ledger: &mut Explanation,
) -> Result<Vec<StackBytes>, Error> {
    let sites = recording.sites()?;
    let is_touch = |one: &mut StackBytes| sites.get(one.stack).is_some_and(|its| its.is_of_pages());
    Ok(ledger.stacks.extract_if(.., is_touch).collect())
}

/// Tells the samples of the heaps whose blocks `ledger` has measured by stack.
pub(crate) fn is_of_walked_heap<'a>(
    recording: &'a Recording,
    ledger: &Explanation,
) -> Result<impl Fn(&Sample) -> bool + use<'a>, Error> {
    let sites = recording.sites()?;
    let mut heaps = Vec::new();
    for site in (ledger.stacks.iter()).filter_map(|stack| sites.get(stack.stack)) {
        if !heaps.contains(&&site.heap_name) {
            heaps.push(&site.heap_name);
        }
    }
    Ok(move |sample: &Sample| heaps.contains(&&sample.site.heap_name))
}

/// The teardown of `process`, whose ledgers are `own`, if it had one.
fn teardown(
    recording: &Recording,
    process: &Process,
    own: &[LedgerInfo],
) -> Result<Option<Teardown>, Error> {
    // Whoever asks for a purge asks about the end.
    let Some((end, earlier)) = own
        .split_last()
        .filter(|(end, _)| end.reason == Reason::End)
    else {
        return Ok(None);
    };
    let entries = recording.ledger_entries(end.id)?;
    let mut files = entries.iter().filter_map(|e| e.path.strip_prefix("files/"));
    let is_of_interpreter = files.any(|row| row.split('/').next().is_some_and(is_interpreter));
    let least = LEAST_FREED.max(end.rss / 10);
    let is_teardown = |before: u64, after: u64| match is_of_interpreter {
        _ if before.saturating_sub(after) < least => false,
        true => true,
        // What frees most of its blocks and keeps some, all over its heap, has a fault to show.
        false => after <= before / 10 && under(&entries, &[path::FRAGMENTED]) < end.rss / 4,
    };
    let found = |(ts, in_use)| Teardown {
        ts,
        is_of_interpreter,
        in_use,
    };
    let left = match recording.figures(Metric::Live, &Filter::of_process(process.upid)) {
        Err(Error::Absent(_)) => return Ok(None),
        figures => figures?.fold(0, |sum: u64, (_, amount)| {
            sum.saturating_add_signed(amount.value)
        }),
    };
    if is_teardown(process.heap_peak, left) {
        let periodic = earlier.iter().rfind(|one| one.reason == Reason::Periodic);
        let levels = levels(recording, process, end.ts)?;
        let life = end.ts.saturating_sub(process.start_ts);
        let exit = (life / 4).clamp(*LONGEST_EXIT.start(), *LONGEST_EXIT.end());
        let seen_running = periodic.map_or(0, |one| one.ts);
        let start = start_of_fall(&levels, (end.ts, left), seen_running, exit);
        if is_teardown(start.1, left) {
            return Ok(Some(found(start)));
        }
    }
    // The hooks do not see the objects of every runtime, or the blocks of every allocator.
    let Some(before) = earlier.last().filter(|_| is_of_interpreter) else {
        return Ok(None);
    };
    let unseen = ["runtime", path::UNRECORDED];
    let in_use = under(&recording.ledger_entries(before.id)?, &unseen);
    let left = under(&entries, &unseen);
    Ok((is_teardown(in_use, left) && left <= in_use / 2).then(|| found((before.ts, in_use))))
}

/// The live bytes of `process` at each snapshot before `end`, and at its peak.
fn levels(recording: &Recording, process: &Process, end: u64) -> Result<Vec<(u64, u64)>, Error> {
    let (sites, times) = (recording.sites()?, process.start_ts..end);
    let snapshots = recording.snapshots()?.into_iter();
    let snapshots = snapshots.filter(|ts| times.contains(ts));
    let mut changes: BTreeMap<_, _> = snapshots.map(|ts| (ts, 0_i64)).collect();
    recording.each_change(Metric::Live, 0..=end, None, |change| {
        let is_own = (sites.get(change.site)).is_some_and(|site| site.upid == process.upid);
        if let Some(sum) = changes.get_mut(&change.ts).filter(|_| is_own) {
            *sum = sum.saturating_add(change.value);
        }
    })?;
    let level = |level: &mut u64, (ts, change)| {
        *level = level.saturating_add_signed(change);
        Some((ts, *level))
    };
    let mut levels: BTreeMap<_, _> = changes.into_iter().scan(0, level).collect();
    levels.extend(process.heap_peak_ts.map(|ts| (ts, process.heap_peak)));
    Ok(levels.into_iter().collect())
}

/// The time and the level from which `levels` fell without a pause to those of the `end`.
///
/// The heap also stands still while the process exits. So that last pause counts only if it is
/// longer than an `exit`, or if the process was `seen_running` in it. The `end` is when it began to
/// wait for its last walk.
fn start_of_fall(
    levels: &[(u64, u64)],
    end: (u64, u64),
    seen_running: u64,
    exit: u64,
) -> (u64, u64) {
    let mut start = end;
    for &(ts, level) in levels.iter().rev() {
        let has_paused = |until: u64| until.saturating_sub(ts) > SHORTEST_PAUSE;
        let is_steady = match start == end {
            true => has_paused(seen_running) || end.0.saturating_sub(ts) > exit,
            false => has_paused(start.0),
        };
        if level > start.1.saturating_add(start.1 / 20) {
            start = (ts, level);
        } else if is_steady {
            break;
        }
    }
    start
}

#[cfg(test)]
mod tests {
    use super::start_of_fall;

    #[test]
    fn a_fall_is_followed_back_to_its_start_unless_the_program_then_ran_on() {
        const STEP: u64 = 250_000_000;
        for (levels, seen_running, start) in [
            (&[10, 50, 100, 100][..], 3, (3, 100)),
            (&[10, 100, 70, 30], 0, (1, 100)),
            (&[500, 100, 100, 40], 0, (2, 100)),
            (&[10, 100, 2, 2], 1, (1, 100)),
            (&[10, 100, 2, 2], 3, (4, 2)),
            (&[100, 2, 2, 2], 0, (4, 2)),
        ] {
            let levels: Vec<_> = (0..).map(|n| n * STEP).zip(levels.to_vec()).collect();
            let found = start_of_fall(&levels, (4 * STEP, 2), seen_running * STEP, 2 * STEP);
            assert_eq!((found.0 / STEP, found.1), start, "{levels:?}");
        }
    }
}
