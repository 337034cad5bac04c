//! How long a recording's threads waited.

use super::reading::Reading;
use crate::Source;
use crate::stacks::{Ranking, Reader};
use anyhow::Result;
use ptally_base::units::elapsed;
use ptally_store::{At, Error, Filter, Metric, WaitReason};

/// Until `at`, for `reason` or for any.
pub fn read(source: &Source, at: Option<At>, reason: Option<WaitReason>) -> Result<Reading> {
    let Some(recording) = source.recording() else {
        return Ok(Reading::unknown(format!("{} is no recording", source.name)));
    };
    let filter = Filter {
        process: source.process.clone(),
        at: at.unwrap_or_default(),
    };
    let ranking = match Ranking::of(&mut Reader::new(recording), Metric::Wait, &filter) {
        Err(Error::Absent(why)) => return Ok(Reading::unknown(why.one_line())),
        ranking => ranking?,
    };
    let time = |reason: Option<WaitReason>| {
        let rows = ranking.rows.iter();
        let rows = rows.filter(|row| reason.is_none_or(|it| it == row.stack.reason()));
        (rows.map(|row| row.amount.value.unsigned_abs())).fold(0, u64::saturating_add)
    };
    let (nanos, unseen) = (time(reason), time(Some(WaitReason::Unknown)));
    let mut reading = Reading::of_time(nanos);
    if reason.is_some_and(|reason| reason != WaitReason::Unknown) {
        let why = || format!("waits of {} were not seen", elapsed(0, unseen));
        reading.may_reach(nanos.saturating_add(unseen), why);
    }
    Ok(reading)
}
