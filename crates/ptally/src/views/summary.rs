//! A recording in words: its totals, its ledger, its largest stacks and its limits.

use super::top_stacks;
use crate::inspect::{Detail, name_stacks_to_change, write_ledger};
use crate::owners::{self, Rules};
use crate::text::{printable, shell_word};
use crate::units::{count, duration, size};
use anyhow::Result;
use ptally_ledger::Explanation;
use ptally_store::{
    Amount, At, Error, Filter, LedgerInfo, Metric, Process, Reason, Recording, key,
};
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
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
pub fn write_short(out: &mut dyn Write, recording: &Recording, path: &Path) -> Result<()> {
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
        printable(&shell_word(path.as_os_str()))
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
        writeln!(out, "\nLedger {}", moment(recording, &process, &ledger)?)?;
        let mut explanation = recording.explanation(ledger.id)?;
        name_stacks_to_change(recording, &mut explanation)?;
        if scope.frames.is_some() {
            let rules = Rules::load(scope.rules.as_deref())?;
            owners::complete(recording, &ledger, &mut explanation, &rules)?;
        }
        write_ledger(
            out,
            &explanation,
            if scope.frames.is_some() {
                Detail::Full
            } else {
                Detail::Brief
            },
        )?;
        if recording.has_event("heap")? {
            write_blind_spots(out, &explanation)?;
        }
        write_purges(out, recording, &process)?;
    }
    for (metric, title, stacks) in &lists {
        top_stacks::write(out, recording, *metric, title, stacks, scope)?;
    }
    write_limits(out, recording, &processes)
}

fn named(process: &Process) -> String {
    format!("{} (pid {})", printable(&process.name), process.pid)
}

fn between(from: u64, to: u64) -> String {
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

/// When a ledger was taken, and how old it was when its process ended.
fn moment(recording: &Recording, process: &Process, ledger: &LedgerInfo) -> Result<String> {
    let at = between(recording.start()?, ledger.ts);
    Ok(match (ledger.reason, process.end_ts) {
        (Reason::End, _) => format!("at the end ({at})"),
        (_, Some(end)) => format!(
            "at {at}, the last one, {} before the process ended",
            between(ledger.ts, end)
        ),
        (_, None) => format!("at {at}"),
    })
}

/// Warns when the heap figures, though right, leave out most of what the program allocates.
fn write_blind_spots(out: &mut dyn Write, ledger: &Explanation) -> Result<()> {
    /// Below this, a sample says little and a gap matters little.
    const WORTH_A_WARNING: u64 = 4 << 20;
    let (heap, mapped) = (
        ledger.resident_under("heap/live"),
        ledger.resident_under("mmap"),
    );
    if let Some(share) = ledger
        .hooks_saw
        .filter(|&share| share < 0.5 && heap > WORTH_A_WARNING)
    {
        writeln!(
            out,
            "note: the hooks saw only {:.0}% of the live heap: the program calls an allocator directly, or has one built in",
            share * 100.0
        )?;
    }
    if mapped > WORTH_A_WARNING.max(heap) {
        writeln!(
            out,
            "note: {} did not come through malloc, and so is not in the heap figures: the program maps it for an allocator of its own. The metric `mapped` has its stacks",
            size(mapped)
        )?;
    }
    Ok(())
}

/// Sets what each purge was predicted to return beside what it did.
fn write_purges(out: &mut dyn Write, recording: &Recording, process: &Process) -> Result<()> {
    let mut ledgers = recording.ledgers()?;
    ledgers.retain(|ledger| {
        ledger.upid == process.upid
            && !matches!(
                ledger.reason,
                Reason::Growth | Reason::Periodic | Reason::Report
            )
    });
    for pair in ledgers
        .windows(2)
        .filter(|pair| pair[1].reason == Reason::AfterPurge)
    {
        let (before, after) = (
            recording.explanation(pair[0].id)?,
            recording.explanation(pair[1].id)?,
        );
        let predicted: u64 = before.heaps.iter().map(|heap| heap.predicted_release).sum();
        // Anonymous memory only: the purge itself faults a few pages of code in.
        let returned = before.anonymous.saturating_sub(after.anonymous);
        let at = between(recording.start()?, pair[1].ts);
        writeln!(
            out,
            "\nPurge at {at}: predicted {}, returned {}; RSS went from {} to {}",
            size(predicted),
            size(returned),
            size(before.rss),
            size(after.rss)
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
        notes.push("the recording is not complete: it is still being written, or ptally was killed. It is whole up to its last snapshot".to_owned());
    } else if recording.text(key::OUTCOME)?.is_some() {
        let running: Vec<_> = processes
            .iter()
            .filter(|process| process.end_ts.is_none())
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
