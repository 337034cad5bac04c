//! The answer in one sentence.

use super::{Answer, LargeRow, Profile};
use crate::Source;
use crate::attached::{NetChange, earlier};
use crate::coverage::{ProcessName, whose};
use crate::lead::Why;
use crate::live::Group;
use crate::moment::When;
use crate::stacks::blame;
use anyhow::Result;
use ptally_base::units::{count, elapsed, size};
use ptally_formats::about_memory;
use ptally_ledger::{Explanation, Incomplete};
use ptally_store::{At, EventKind, Metric, Process, Recording, key};
use std::cmp::Ordering;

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

/// Says where most of `bytes` is from, if `profile` shows one place.
fn mostly(profile: &Profile, bytes: u64) -> Option<String> {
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

/// Such as `grew by 2.0 MiB, to 9.0 MiB`.
fn change(net: &NetChange) -> String {
    let (by, to) = (size(net.after.abs_diff(net.before)), size(net.after));
    match net.after.cmp(&net.before) {
        Ordering::Greater => format!("grew by {by}, to {to}"),
        Ordering::Less => format!("shrank by {by}, to {to}"),
        Ordering::Equal => format!("stayed at {to}"),
    }
}

/// The verdict on CPU samples or system calls, whichever `activity` has first.
fn of_activity(activity: &[Profile]) -> Option<String> {
    let of = |metric| {
        let mut rankings = activity.iter().map(|profile| &*profile.ranking);
        rankings.find(|ranking| ranking.metric == metric)
    };
    let ranking = of(Metric::Cpu).or_else(|| of(Metric::SyscallTime))?;
    let total = ranking.total.value.unsigned_abs();
    let top = ranking.functions().into_iter().next()?;
    let (share, line) = (percent(top.own.value.unsigned_abs(), total), top.line);
    Some(match ranking.metric {
        Metric::Cpu => format!(
            "{line} has the most CPU time: {share} of {} {}.",
            count(total),
            if total == 1 { "sample" } else { "samples" }
        ),
        _ => format!(
            "System calls took {}, waits included; {line} has the most, {share}.",
            elapsed(0, total)
        ),
    })
}

/// The verdict where CPU samples or system calls were asked for, and `processes` have none.
fn of_no_activity(recording: &Recording, processes: &[Process]) -> Result<String> {
    let what = match recording.has_event(EventKind::Cpu)? {
        true => "No CPU sample was taken",
        false => "No system call was seen",
    };
    let whose = match processes {
        [only] => format!(" of {}", only.name),
        _ => String::new(),
    };
    let start = recording.start()?;
    let during = (recording.number(key::END)?).map(|end| format!(" in {}", elapsed(start, end)));
    Ok(format!(
        "{what}{whose}{}. If it is slow, `ptally record -e wall` tells what it waits for.",
        during.unwrap_or_default()
    ))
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
    if answer.is_about_time && busy.is_empty() {
        return of_no_activity(recording, processes);
    }
    if let Some((busiest, time)) = busy.first()
        && let Some(verdict) = of_activity(&answer.activity)
    {
        if processes.iter().all(|one| one.pid == busiest.pid) {
            return Ok(verdict);
        }
        let total = busy.iter().map(|one| one.1).fold(0, u64::saturating_add);
        let (who, share) = (ProcessName::from(busiest), percent(*time, total));
        return Ok(format!(
            "{verdict} The busiest process is {who}, with {share}."
        ));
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
        && moment.asked_time().is_none()
    {
        let (upid, who) = (moment.process.upid, name(&(&moment.process).into()));
        let head = match NetChange::of(recording, upid)? {
            Some(net) => format!(
                "In the {} since attaching, the heap of {who} {}.",
                elapsed(attached, net.until),
                change(&net)
            ),
            None => format!("The net change in the heap of {who} was not measured."),
        };
        // Every figure is of the end, also where the heap was larger before.
        let ledgers = recording.ledgers()?;
        let last = At::End.choose(&ledgers, upid, 0).unwrap_or(&moment.info);
        let ledger = &recording.explanation(last.id)?;
        let when = match moment.process.end_ts.is_none() || last.is_at_end_of(&moment.process) {
            true => "the end".to_owned(),
            false => elapsed(recording.start()?, last.ts),
        };
        let since = answer.memory.as_ref();
        let kept = since.map_or(0, |since| since.ranking.total.value.unsigned_abs());
        return Ok(format!(
            "{head} {} was allocated since attaching and is still live{}; of its {} of RSS at {when}, {} was allocated earlier and has no stacks.",
            size(kept),
            since
                .and_then(|since| mostly(since, kept))
                .unwrap_or_default(),
            size(ledger.rss),
            size(earlier(recording, upid, ledger)?),
        ));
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
    if let Some(Why::Grew { from, to }) = moment.lead.as_ref().map(|lead| lead.why)
        && moment.when != When::Nearest
    {
        let grew = format!("{who} grew from {} to {}", size(from), size(to));
        return Ok(match ledger.rss == to {
            true => format!("{grew}{share}."),
            false => format!("{grew}; {when} it held {held}{share}."),
        });
    }
    Ok(match peaked {
        Some(peaked) if is_its_peak && moment.when != When::Nearest => format!("{peaked}{share}."),
        Some(peaked) if !is_its_peak => format!("{peaked}; {when} {who} held {held}{share}."),
        _ => format!("{who} held {held} {when}{share}."),
    })
}
