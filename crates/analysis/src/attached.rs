//! What the heap of an attached process did as a whole.
//!
//! Its stacks have only the blocks that were allocated since attaching, and not the older ones that
//! were freed. So only its ledgers tell growth from turnover.

use crate::moment::Moment;
use ptally_ledger::{Explanation, path};
use ptally_store::{
    At, Error, LedgerInfo, PYTHON_HEAP, Process, Reason, Recording, Sample, Upid, key,
};

const PYTHON_OBJECTS: &str = "runtime/python/arenas/used";
const GO_OBJECTS: &str = "runtime/go/heap/used";
/// A walk stands for the moment of attaching if it began before that, or within the first of this
/// many parts of the time since.
const PARTS: u64 = 20;

/// The bytes in use at attaching, and at the last walk.
pub(crate) struct NetChange {
    pub before: u64,
    pub after: u64,
    /// The time of the last walk.
    pub until: u64,
}

impl NetChange {
    /// `None` unless `upid` was attached, and its heap was read both then and later.
    pub fn of(recording: &Recording, upid: Upid) -> Result<Option<Self>, Error> {
        let Some(attached) = recording.number(key::ATTACHED)? else {
            return Ok(None);
        };
        let mut own = recording.ledgers()?;
        own.retain(|ledger| ledger.upid == upid);
        own.sort_by_key(|ledger| ledger.ts);
        let span = own
            .last()
            .map_or(0, |last| last.ts.saturating_sub(attached));
        let is_early = |one: &&LedgerInfo| one.ts.saturating_sub(attached) <= span / PARTS;
        let first = first_read(recording, own.iter().filter(is_early))?;
        let last = first_read(recording, own.iter().rev())?;
        let both = (first.zip(last)).filter(|(first, last)| last.0 > first.0.max(attached));
        Ok(both.map(|((_, before), (until, after))| Self {
            before,
            after,
            until,
        }))
    }

    pub fn growth(&self) -> u64 {
        self.after.saturating_sub(self.before)
    }
}

/// The time and the bytes in use of the first of `ledgers` that is a walk of nearly all the heap.
fn first_read<'a>(
    recording: &Recording,
    ledgers: impl Iterator<Item = &'a LedgerInfo>,
) -> Result<Option<(u64, u64)>, Error> {
    for info in ledgers {
        let ledger = recording.explanation(info.id)?;
        let objects = [PYTHON_OBJECTS, GO_OBJECTS].map(|row| ledger.resident_under(row));
        let blocks = ledger.heaps.iter().map(|heap| heap.live);
        let in_use = blocks.chain(objects).fold(0, u64::saturating_add);
        if ledger.carried_from.is_none() && ledger.resident_under(path::UNSPLIT) < in_use / 10 {
            return Ok(Some((info.ts, in_use)));
        }
    }
    Ok(None)
}

/// Whether the answer at `moment` is about where the process stood as the recording ended. It is not
/// if no walk tells that, as after a kill or a teardown, or if the process was much larger in between.
pub(crate) fn is_about_end(recording: &Recording, moment: &Moment) -> Result<bool, Error> {
    const LEAST_SPIKE: u64 = 8 << 20;
    let mut own = recording.ledgers()?;
    own.retain(|ledger| ledger.upid == moment.process.upid);
    let (process, last) = (
        &moment.process,
        At::End.choose(&own, moment.process.upid, 0),
    );
    let last = last.unwrap_or(&moment.info);
    let ends = last.rss.max(first_rss(process, &own));
    Ok(moment.asked_time().is_none()
        && moment.teardown.is_none()
        && (process.end_ts.is_none() || last.reason == Reason::End)
        && moment.info.rss <= ends.saturating_add(LEAST_SPIKE.max(ends / 10)))
}

/// The RSS of `process` when it was found, or else at the first of its `ledgers`.
pub(crate) fn first_rss(process: &Process, ledgers: &[LedgerInfo]) -> u64 {
    let own = ledgers.iter().filter(|one| one.upid == process.upid);
    let first = own.min_by_key(|one| one.ts).map_or(0, |one| one.rss);
    process.found.map_or(first, |found| found.rss)
}

/// The blocks and CPython's small objects in `ledger` that are from before attaching. `samples` are
/// the live ones of its time.
pub(crate) fn earlier(ledger: &Explanation, samples: &[Sample]) -> u64 {
    let since = (samples.iter())
        .filter(|sample| sample.site.heap_name.as_deref() == Some(PYTHON_HEAP))
        .fold(0, |sum: u64, sample| {
            sum.saturating_add_signed(sample.amount.value)
        });
    let objects = ledger.resident_under(PYTHON_OBJECTS).saturating_sub(since);
    ledger.resident_under(path::EARLIER).saturating_add(objects)
}
