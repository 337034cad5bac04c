//! A recording in words: its totals, its ledger, its largest stacks and its limits.

use super::{ledgers, top_stacks};
use crate::compare::growth;
use crate::text::printable;
use crate::units::{count, duration, size};
use anyhow::Result;
use ptally_store::{Amount, At, Error, Filter, Metric, Process, Recording, key};
use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

/// The figures that get a list of stacks, their titles, and whether the short form has them.
const LISTS: [(Metric, &str, bool); 9] = [
    (Metric::Peak, "Live at the heap's peak", true),
    (Metric::Live, "Live at the end", true),
    (Metric::Allocated, "Allocated in all", true),
    (Metric::Resident, "Resident at the end", false),
    (
        Metric::Pinned,
        "Free bytes kept resident by blocks from",
        false,
    ),
    (Metric::Mapped, "Still mapped at the end", false),
    (Metric::Cpu, "CPU samples", true),
    (Metric::Syscalls, "System calls", true),
    (Metric::Faults, "Page faults", true),
];
/// Lists of processes are cut to this many.
const NAMED: usize = 5;

/// How much to show.
pub struct Scope {
    pub process: Option<String>,
    /// Stacks per figure.
    pub top: usize,
    /// Frames per stack. `None` is the short form, with one line for each stack.
    pub frames: Option<usize>,
    /// A file of owner rules.
    pub rules: Option<std::path::PathBuf>,
}

/// Writes what `record` says when it ends.
#[cfg(not(target_os = "android"))]
pub fn write_short(
    out: &mut dyn Write,
    recording: &Recording,
    path: &std::path::Path,
) -> Result<()> {
    writeln!(out)?;
    write(
        out,
        recording,
        &Scope {
            process: None,
            top: 3,
            frames: None,
            rules: None,
        },
    )?;
    Ok(writeln!(
        out,
        "\nNext: ptally report {}",
        printable(&crate::text::shell_word(path.as_os_str()))
    )?)
}

/// Turns "the recording does not hold that" into `None`.
fn if_present<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::Absent(_)) => Ok(None),
        other => other.map(Some),
    }
}

pub fn write(out: &mut dyn Write, recording: &Recording, scope: &Scope) -> Result<()> {
    let processes = recording.select(scope.process.as_deref())?;
    let filter = Filter {
        process: scope.process.clone(),
        at: At::End,
    };
    let mut lists = Vec::new();
    for (metric, title, in_short) in LISTS {
        if (in_short || scope.frames.is_some())
            && let Some(stacks) = if_present(recording.by_stack(metric, &filter))?
        {
            lists.push((metric, title, stacks));
        }
    }
    write_headline(out, recording, &processes)?;
    let total = |wanted| {
        lists
            .iter()
            .find(|(metric, ..)| *metric == wanted)
            .map(|(.., stacks)| stacks.iter().map(|&(_, amount)| amount).sum())
    };
    if let [Some(peak), Some(live), Some(allocated)] =
        [Metric::Peak, Metric::Live, Metric::Allocated].map(total)
    {
        let peak_ts = match (&scope.process, &processes[..]) {
            (None, _) => recording.number(key::HEAP_PEAK)?,
            (_, [only]) => only.heap_peak_ts,
            _ => None,
        };
        write_heap(out, recording, peak_ts, [peak, live, allocated])?;
    }
    if let Some(samples) = total(Metric::Cpu) {
        write_cpu(out, recording, samples, scope)?;
    }
    if let Some(largest) = processes
        .iter()
        .filter(|process| process.peak_rss > 0)
        .max_by_key(|process| process.peak_rss)
    {
        writeln!(
            out,
            "  peak RSS    {:>10}  in {}",
            size(largest.peak_rss),
            named(largest)
        )?;
    }
    if let Some((process, ledger)) =
        if_present(recording.find_ledger(scope.process.as_deref(), At::End))?
    {
        ledgers::write(out, recording, scope, &process, &ledger)?;
    }
    if recording.has_event("heap")? {
        for finding in growth::findings(recording, &processes, 0..=u64::MAX)? {
            writeln!(
                out,
                "
Likely leak
{:>10}  {}",
                size(finding.bytes),
                printable(&finding.text)
            )?;
            writeln!(out, "{:>10}  remedy: {}", "", printable(&finding.remedy))?;
        }
    }
    for (metric, title, stacks) in &lists {
        top_stacks::write(out, recording, *metric, title, stacks, scope)?;
    }
    write_limits(out, recording, &processes)
}

fn named(process: &Process) -> String {
    format!("{} (pid {})", printable(&process.name), process.pid)
}

pub(super) fn between(from: u64, to: u64) -> String {
    duration(Duration::from_nanos(to.saturating_sub(from)))
}

fn write_headline(out: &mut dyn Write, recording: &Recording, processes: &[Process]) -> Result<()> {
    const LONGEST_COMMAND: usize = 100;
    let mut command = recording.text(key::COMMAND)?.unwrap_or_default();
    if let Some((cut, _)) = command.char_indices().nth(LONGEST_COMMAND) {
        command.replace_range(cut.., "…");
    }
    let length = between(recording.start()?, recording.number(key::END)?.unwrap_or(0));
    let outcome = recording.text(key::OUTCOME)?.map_or_else(
        || "recorded for".to_owned(),
        |outcome| format!("{outcome} after"),
    );
    let images = if processes.len() > 1 {
        format!(", in {} process images", count(processes.len() as u64))
    } else {
        String::new()
    };
    Ok(writeln!(
        out,
        "{}: {} {length}{images}",
        printable(&command),
        printable(&outcome)
    )?)
}

fn write_heap(
    out: &mut dyn Write,
    recording: &Recording,
    peak_ts: Option<u64>,
    [peak, live, allocated]: [Amount; 3],
) -> Result<()> {
    let interval = recording.number(key::INTERVAL)?.unwrap_or(0);
    let start = recording.start()?;
    let when = peak_ts.map_or(String::new(), |ts| format!(", at {}", between(start, ts)));
    for (name, amount, remark) in [
        ("peak heap", peak, when.as_str()),
        ("live at end", live, ""),
        ("allocated", allocated, ""),
    ] {
        let (error, about) = if interval == 0 {
            (String::new(), "")
        } else {
            (format!(" ± {:<9}", size(amount.standard_error())), "about ")
        };
        let [bytes, blocks] = [amount.value, amount.count].map(|number| number.max(0) as u64);
        writeln!(
            out,
            "  {name:<11} {:>10}{error}  in {about}{} blocks{remark}",
            size(bytes),
            count(blocks)
        )?;
    }
    match interval {
        0 => Ok(()),
        _ if allocated.count == 0 => Ok(writeln!(
            out,
            "  No allocation was sampled, one in {} being taken; --exact sees them all.",
            size(interval)
        )?),
        _ => Ok(writeln!(
            out,
            "  (estimated from a sample every {}; ± is one standard error)",
            size(interval)
        )?),
    }
}

fn write_cpu(
    out: &mut dyn Write,
    recording: &Recording,
    samples: Amount,
    scope: &Scope,
) -> Result<()> {
    let (Some(period), Some(engine)) = (
        recording.number(key::CPU_PERIOD)?,
        recording.text(key::CPU_ENGINE)?,
    ) else {
        return Ok(());
    };
    let samples = samples.value.max(0) as u64;
    let time = between(0, samples.saturating_mul(period));
    writeln!(
        out,
        "  CPU time    {time:>10}  in {} samples, taken with {}",
        count(samples),
        printable(&engine)
    )?;
    // Only the whole recording has this figure.
    if let (Some(in_kernel), None) = (recording.number(key::CPU_KERNEL_UNSAMPLED)?, &scope.process)
    {
        let time = between(0, in_kernel);
        writeln!(
            out,
            "  in kernel   {time:>10}  more, which this user may not sample; `ptally doctor` has the fix"
        )?;
    }
    Ok(())
}

fn list(names: &[String]) -> String {
    let more = names
        .len()
        .checked_sub(NAMED + 1)
        .map_or(String::new(), |over| format!(" and {} more", over + 1));
    format!("{}{more}", names[..names.len().min(NAMED)].join(", "))
}

/// What limits the recording of `processes`, a sentence each.
pub fn limits(recording: &Recording, processes: &[Process]) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    let mut unseen = BTreeMap::<_, Vec<_>>::new();
    for process in processes {
        if let Some(why) = &process.heap_unseen {
            unseen.entry(why).or_default().push(named(process));
        }
    }
    notes.extend(
        unseen.iter().map(|(why, names)| {
            format!("the hooks could not see the heap of {}: {why}", list(names))
        }),
    );
    if recording.number(key::COMPLETE)? != Some(1) {
        notes.push("the recording is not complete: it is still being written, or ptally was killed or could not write. It is whole up to its last snapshot".to_owned());
    } else if recording.text(key::OUTCOME)?.is_some() {
        let running: Vec<_> = processes
            .iter()
            // One in another pid namespace cannot be watched.
            .filter(|process| process.end_ts.is_none() && process.pid != 0)
            .map(named)
            .collect();
        if !running.is_empty() {
            notes.push(format!("still running, and no longer recorded: {}; --wait follows descendants to their end", list(&running)));
        }
    }
    let mut told = BTreeMap::<_, Vec<_>>::new();
    for note in recording.notes()? {
        match note
            .upid
            .map(|upid| processes.iter().find(|process| process.upid == upid))
        {
            None => notes.push(note.text),
            Some(process) => process.into_iter().for_each(|process| {
                told.entry(note.text.clone())
                    .or_default()
                    .push(named(process))
            }),
        }
    }
    notes.extend(
        told.iter()
            .map(|(text, names)| format!("{}: {text}", list(names))),
    );
    Ok(notes)
}

fn write_limits(out: &mut dyn Write, recording: &Recording, processes: &[Process]) -> Result<()> {
    let notes = limits(recording, processes)?;
    if !notes.is_empty() {
        writeln!(out)?;
    }
    notes
        .iter()
        .try_for_each(|note| Ok(writeln!(out, "note: {}", printable(note))?))
}
