//! The answer in one sentence.

use super::{Answer, LargeRow, Profile, of_time, since_attaching};
use crate::Source;
use crate::attached::is_about_end;
use crate::coverage::{ProcessName, whose};
use crate::lead::{Why, is_marked};
use crate::live::Group;
use crate::moment::When;
use crate::stacks::blame;
use anyhow::Result;
use ptally_base::units::{elapsed, size};
use ptally_formats::about_memory;
use ptally_ledger::{Explanation, Incomplete};
use ptally_store::{At, Metric, Process, Recording, key};

pub(super) fn percent(part: u64, whole: u64) -> String {
    // Only all of it is 100%.
    let share = (part as f64 * 100.0 / whole.max(1) as f64).round();
    format!("{}%", share.min(if part < whole { 99.0 } else { 100.0 }))
}

/// Such as `84% is heap in use`.
fn share(ledger: &Explanation, row: Option<&LargeRow>) -> Option<String> {
    row.map(|row| format!("{} is {}", percent(row.bytes, ledger.rss), row.phrase))
}

pub(super) fn of_ledger(ledger: &Explanation, row: Option<&LargeRow>, is_running: bool) -> String {
    let name = match ledger.name.as_str() {
        "" => "The process",
        name => name,
    };
    let holds = if is_running { "holds" } else { "held" };
    let bytes = size(ledger.rss);
    let head = match ledger.incomplete {
        Some(why @ Incomplete::NoResidentSizes) => return format!("RSS is unknown: {why}."),
        _ if about_memory::is_explicit_tree(&ledger.entries) => {
            return format!("{name} reported {bytes} of allocations.");
        }
        Some(_) => format!("{name} {holds} at least {bytes}"),
        None => format!("{name} {holds} {bytes}"),
    };
    share(ledger, row).map_or(format!("{head}."), |share| format!("{head}: {share}."))
}

/// The verdict on several running processes together.
pub fn of_group(group: &Group) -> String {
    let together = Explanation {
        rss: group.total,
        entries: group.entries(),
        ..Explanation::default()
    };
    // PSS is known only by top-level row.
    let whole = [
        ("heap", "heap"),
        ("runtime", "the runtime's objects and areas"),
    ];
    let whole = whole.map(|(path, phrase)| LargeRow {
        path,
        bytes: together.resident_under(path),
        phrase,
        metric: None,
    });
    let rows = whole.into_iter().chain(LargeRow::of(&together));
    let largest = rows.filter(|row| row.bytes > 0).max_by_key(|row| row.bytes);
    let share = share(&together, largest.as_ref());
    let who = match group.processes.len() {
        1 => "1 process holds".to_owned(),
        count => format!("{count} processes hold"),
    };
    let share = share.map_or(String::new(), |share| format!(": {share}"));
    format!("{who} {}{share}.", size(group.total))
}

/// The `highest` RSS that `process` was seen to have. It may have had more between two polls.
pub(super) fn reached(recording: &Recording, process: &Process, highest: u64) -> Result<String> {
    let is_next = |one: &Process| (one.pid, one.parent_upid) == (process.pid, Some(process.upid));
    let more = match process.end_ts {
        Some(_) if process.peak_rss_final => "",
        Some(_) if recording.processes()?.iter().any(is_next) => {
            " or more, and ran another program"
        }
        Some(_) => " or more, and ended",
        None if process.is_earlier_peak(highest) => " or more",
        None => "",
    };
    Ok(format!("{}{more}", size(highest)))
}

/// Says where most of `bytes` is from, if `profile` shows one place.
pub(super) fn mostly(profile: &Profile, bytes: u64) -> Option<String> {
    let half = bytes.max(profile.ranking.total.value.unsigned_abs()) / 2;
    let cause = blame(&profile.ranking, half).into_iter().next()?;
    Some(match profile.ranking.metric {
        _ if profile.is_from_faults => {
            format!(", mostly first touched by {} (estimated)", cause.line)
        }
        Metric::Pinned => format!(", mostly blocks from {}", cause.line),
        _ => format!(", mostly from {}", cause.line),
    })
}

pub(super) fn of_recording(
    answer: &Answer,
    source: &Source,
    processes: &[Process],
    busy: &[(Process, u64)],
) -> Result<String> {
    let recording = source.require_recording()?;
    let peak = match &answer.moment {
        Some(moment) => moment.peak(&source.coverage),
        None => source.coverage.peak_rss.clone(),
    };
    let peak = peak.as_ref();
    let name = |process: &ProcessName| match processes.len() {
        1 => process.name.clone(),
        _ => process.to_string(),
    };
    let peaked = peak.map(|peak| {
        let who = peak.process.as_ref().map_or(whose(None), name);
        let or_more = if peak.is_lower_bound() {
            " or more"
        } else {
            ""
        };
        format!("{who} peaked at {}{or_more}", size(peak.bytes))
    });
    if answer.is_about_time
        && let Some(verdict) = of_time::verdict(recording, &answer.activity, processes, busy)?
    {
        return Ok(verdict);
    }
    let (Some(moment), Some(ledger)) = (&answer.moment, &answer.ledger) else {
        let rest = "no ledger of its memory was taken";
        return Ok(peaked.map_or(
            "The program ended before its memory was read.".to_owned(),
            |peaked| format!("{peaked}; {rest}."),
        ));
    };
    let row = answer.large_row.as_ref();
    // What `explain` saves is one moment.
    if ledger.incomplete.is_some() || recording.number(key::END)? == Some(recording.start()?) {
        return Ok(of_ledger(ledger, row, false));
    }
    if let Some(attached) = recording.number(key::ATTACHED)?
        && moment.process.heap_unseen.is_none()
    {
        let (who, since) = (name(&(&moment.process).into()), answer.memory.as_ref());
        return match is_about_end(recording, moment)? {
            true => since_attaching::at_end(recording, moment, attached, &who, since),
            false => since_attaching::at_moment(recording, moment, ledger, &who, since),
        };
    }
    let of_row = (answer.memory.as_ref()).zip(row).filter(|(profile, row)| {
        row.metric == Some(profile.ranking.metric) && profile.ranking.metric != Metric::Peak
    });
    let place = of_row.and_then(|(profile, row)| mostly(profile, row.bytes));
    let share = share(ledger, row).map(|share| format!(": {share}{}", place.unwrap_or_default()));
    let share = share.unwrap_or_default();
    let is_its_peak = peak.is_some_and(|peak| {
        peak.process.as_ref().map(|its| its.upid) == Some(moment.process.upid)
            && !peak.is_above(ledger.rss)
    });
    let (who, held) = (name(&(&moment.process).into()), size(ledger.rss));
    let when = match moment.when {
        When::End if moment.is_at_end() => "at the end".to_owned(),
        _ => format!("at {}", elapsed(recording.start()?, moment.info.ts)),
    };
    let highest = moment.process.peak_rss.max(ledger.rss);
    let growth = match moment.lead.as_ref().map(|lead| lead.why) {
        Some(Why::Grew { from, to }) => Some((from, to)),
        _ => (moment.process.found.map(|found| (found.rss, highest)))
            .filter(|&(from, to)| is_marked(from, to)),
    };
    let verdict = match (growth.filter(|_| moment.when != When::Nearest), peaked) {
        (Some((from, to)), _) => {
            let (from, reached) = (size(from), reached(recording, &moment.process, to)?);
            match ledger.rss == to {
                true => format!("{who} grew from {from} to {reached}{share}."),
                false => {
                    format!("{who} grew from {from} to {reached}; {when} it held {held}{share}.")
                }
            }
        }
        (_, Some(peaked)) if is_its_peak && moment.when != When::Nearest => {
            format!("{peaked}{share}.")
        }
        (_, Some(peaked)) if !is_its_peak => format!("{peaked}; {when} {who} held {held}{share}."),
        _ => format!("{who} held {held} {when}{share}."),
    };
    // Whoever looks at a process that runs on must know that it is no longer that large.
    let ledgers = recording.ledgers()?;
    let last = At::End.choose(&ledgers, moment.process.upid, 0);
    let runs_on = moment.process.found.is_some() && moment.process.end_ts.is_none();
    Ok(
        match last.filter(|last| runs_on && is_marked(last.rss, ledger.rss)) {
            Some(last) => format!("{verdict} It has since fallen to {}.", size(last.rss)),
            None => verdict,
        },
    )
}
