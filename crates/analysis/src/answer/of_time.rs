//! The verdict on a recording of CPU samples or system calls alone.

use super::Profile;
use super::verdict::percent;
use crate::coverage::ProcessName;
use anyhow::Result;
use ptally_base::units::{count, elapsed};
use ptally_store::{EventKind, Metric, Process, Recording, key};

/// With fewer CPU samples, their shares are mostly chance.
pub const FEW_SAMPLES: u64 = 20;

/// `busy` has those of `processes` that have a figure, the busiest first.
pub(super) fn verdict(
    recording: &Recording,
    activity: &[Profile],
    processes: &[Process],
    busy: &[(Process, u64)],
) -> Result<Option<String>> {
    let total = busy.iter().map(|one| one.1).fold(0, u64::saturating_add);
    if let Some(verdict) = of_no_activity(recording, processes, total)? {
        return Ok(Some(verdict));
    }
    let with_process = |(verdict, (busiest, figure)): (String, &(Process, u64))| {
        if processes.iter().all(|one| one.pid == busiest.pid) {
            return verdict;
        }
        let (who, share) = (ProcessName::from(busiest), percent(*figure, total));
        format!("{verdict} The busiest process is {who}, with {share}.")
    };
    Ok(of_activity(activity).zip(busy.first()).map(with_process))
}

/// The lines that lead the CPU samples, or else the system calls.
fn of_activity(activity: &[Profile]) -> Option<String> {
    let of = |metric| {
        let mut rankings = activity.iter().map(|profile| &*profile.ranking);
        rankings.find(|ranking| ranking.metric == metric)
    };
    let leader = |metric| {
        let ranking = of(metric)?;
        let total = ranking.total.value.unsigned_abs();
        let top = ranking.functions().into_iter().next()?;
        Some((
            top.line,
            percent(top.own.value.unsigned_abs(), total),
            total,
        ))
    };
    if let Some((line, share, total)) = leader(Metric::Cpu) {
        return Some(format!(
            "{line} has the most CPU time: {share} of {}.",
            samples(total)
        ));
    }
    let (line, share, nanos) = leader(Metric::SyscallTime)?;
    let (caller, its_share, calls) = leader(Metric::Syscalls)?;
    Some(format!(
        "System calls took {}, waits included; {line} has the most, {share}. Of {} calls, {caller} made the most, {its_share}.",
        elapsed(0, nanos),
        count(calls)
    ))
}

fn samples(number: u64) -> String {
    match number {
        1 => "1 sample".to_owned(),
        _ => format!("{} samples", count(number)),
    }
}

/// The verdict where CPU samples or system calls were asked for, if `processes` have next to none.
/// They have `taken` in all.
fn of_no_activity(
    recording: &Recording,
    processes: &[Process],
    taken: u64,
) -> Result<Option<String>> {
    /// An idle program runs for less than this part of the time.
    const QUIET_PARTS: u64 = 50;
    let (start, end) = (recording.start()?, recording.number(key::END)?);
    let period = recording.number(key::CPU_PERIOD)?.unwrap_or(0);
    let unsampled = recording.number(key::CPU_KERNEL_UNSAMPLED)?.unwrap_or(0);
    let ran = taken.saturating_mul(period).saturating_add(unsampled);
    let is_idle = taken < FEW_SAMPLES
        && !recording.has_event(EventKind::Syscalls)?
        && ran < end.unwrap_or(start).saturating_sub(start) / QUIET_PARTS;
    let whose = match processes {
        [only] => format!(" of {}", only.name),
        _ => String::new(),
    };
    let what = match taken {
        0 if recording.has_event(EventKind::Cpu)? => format!("No CPU sample was taken{whose}"),
        0 => format!("No system call was seen{whose}"),
        _ if is_idle => format!(
            "The program was nearly idle: {} of CPU time",
            samples(taken)
        ),
        _ => return Ok(None),
    };
    let during = end.map(|end| format!(" in {}", elapsed(start, end)));
    Ok(Some(format!(
        "{what}{}. If it is slow, `ptally record -e wall` tells what it waits for.",
        during.unwrap_or_default()
    )))
}
