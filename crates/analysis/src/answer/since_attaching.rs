//! The verdict on a heap whose stacks have only what was allocated since attaching.

use super::large_row::samples_at;
use super::verdict::{mostly, reached};
use super::{Profile, if_present};
use crate::attached::{NetChange, earlier, first_rss};
use crate::moment::Moment;
use anyhow::Result;
use ptally_base::units::{elapsed, size};
use ptally_ledger::Explanation;
use ptally_store::{At, Filter, Metric, Recording};
use std::cmp::Ordering;

/// Such as `grew by 2.0 MiB, to 9.0 MiB`.
fn change(net: &NetChange) -> String {
    let (by, to) = (size(net.after.abs_diff(net.before)), size(net.after));
    match net.after.cmp(&net.before) {
        Ordering::Greater => format!("grew by {by}, to {to}"),
        Ordering::Less => format!("shrank by {by}, to {to}"),
        Ordering::Equal => format!("stayed at {to}"),
    }
}

/// The size of `since`, and where most of it is from.
fn kept(since: Option<&Profile>) -> (String, String) {
    let bytes = since.map_or(0, |since| since.ranking.total.value.unsigned_abs());
    let place = since.and_then(|since| mostly(since, bytes));
    (size(bytes), place.unwrap_or_default())
}

/// The net change of the heap of `who` since the time `attached`. Every figure is of the end.
pub(super) fn at_end(
    recording: &Recording,
    moment: &Moment,
    attached: u64,
    who: &str,
    since: Option<&Profile>,
) -> Result<String> {
    let (upid, ledgers) = (moment.process.upid, recording.ledgers()?);
    let last = At::End.choose(&ledgers, upid, 0).unwrap_or(&moment.info);
    let head = match NetChange::of(recording, upid)? {
        Some(net) => {
            let time = elapsed(attached, net.until);
            format!(
                "In the {time} since attaching, the heap of {who} {}.",
                change(&net)
            )
        }
        None => format!(
            "The RSS of {who} went from {} to {}; the net change in its heap was not measured.",
            size(first_rss(&moment.process, &ledgers)),
            size(last.rss)
        ),
    };
    let ledger = &recording.explanation(last.id)?;
    let when = match moment.process.end_ts.is_none() || last.is_at_end_of(&moment.process) {
        true => "the end".to_owned(),
        false => elapsed(recording.start()?, last.ts),
    };
    let live = if_present(recording.profile(Metric::Live, &Filter::of_process(upid)))?;
    let (kept, place) = kept(since);
    Ok(format!(
        "{head} {kept} was allocated since attaching and is still live{place}; of its {} of RSS at {when}, {} was allocated earlier and has no stacks.",
        size(ledger.rss),
        size(earlier(ledger, &live.unwrap_or_default())),
    ))
}

/// How large `who` became, and what it held in the `ledger` of `moment`.
pub(super) fn at_moment(
    recording: &Recording,
    moment: &Moment,
    ledger: &Explanation,
    who: &str,
    since: Option<&Profile>,
) -> Result<String> {
    let (process, ledgers) = (&moment.process, recording.ledgers()?);
    let (first, highest) = (
        first_rss(process, &ledgers),
        process.peak_rss.max(ledger.rss),
    );
    let last = At::End
        .choose(&ledgers, process.upid, 0)
        .unwrap_or(&moment.info);
    let course = match process.end_ts {
        _ if moment.asked_time().is_some() => format!("{who} began with {}", size(first)),
        Some(_) => format!(
            "{who} went from {} to {}",
            size(first),
            reached(recording, process, highest)?
        ),
        None => format!(
            "{who} rose from {} to {}, and fell to {}",
            size(first),
            reached(recording, process, highest)?,
            size(last.rss)
        ),
    };
    let live = samples_at(recording, moment, Metric::Live)?;
    let (kept, place) = kept(since);
    Ok(format!(
        "{course}. Of its {} of RSS at {}, {kept} was allocated since attaching{place}; {} was allocated earlier and has no stacks.",
        size(ledger.rss),
        elapsed(recording.start()?, moment.info.ts),
        size(earlier(ledger, &live.unwrap_or_default())),
    ))
}
