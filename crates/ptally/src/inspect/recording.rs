//! Ledgers into and out of recordings.

use crate::owners::{self, Rules};
use crate::units;
use anyhow::Context;
use ptally_ledger::{Explanation, FRAGMENTATION_REMEDY, ROUNDING_REMEDY};
use ptally_store::{At, Batch, Ledger, LedgerInfo, Process, Reason, Recording, Value, Writer, key};
use std::cmp::Reverse;
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

const STACKS_NAMED: usize = 3;
const FRAMES_NAMED: usize = 3;

/// Reads `peak`, `end` or a time since the start.
pub fn parse_at(text: &str) -> Result<At, String> {
    match text {
        "peak" => Ok(At::Peak),
        "end" => Ok(At::End),
        _ => (units::parse_duration(text).map(At::Time))
            .map_err(|_| format!("`{text}` is not a moment; write peak, end or a time like 1.5s")),
    }
}

/// The ledger of one process at one moment, with a note on which it is.
pub fn read(
    path: &Path,
    process: Option<&str>,
    at: Option<At>,
    rules: Option<&Path>,
) -> anyhow::Result<Explanation> {
    let recording = Recording::open(path)?;
    let at = at.unwrap_or_default();
    let (owner, info) = recording.find_ledger(process, at)?;
    let mut ledger = recording.explanation(info.id)?;
    name_stacks_to_change(&recording, &mut ledger)?;
    owners::complete(&recording, &info, &mut ledger, &Rules::load(rules)?)?;
    ledger
        .notes
        .insert(0, describe_moment(&recording, &owner, &info, at)?);
    if process.is_none()
        && recording
            .ledgers()?
            .iter()
            .any(|other| other.upid != info.upid)
    {
        ledger.notes.push(
            "this is the largest of the recording's processes; --process picks another".to_owned(),
        );
    }
    Ok(ledger)
}

fn describe_moment(
    recording: &Recording,
    owner: &Process,
    info: &LedgerInfo,
    at: At,
) -> anyhow::Result<String> {
    let between =
        |from: u64, to: u64| units::duration(Duration::from_nanos(to.saturating_sub(from)));
    let taken = format!(
        "taken {} after the start",
        between(recording.start()?, info.ts)
    );
    Ok(match (at, owner.end_ts) {
        (At::Peak, _) => {
            let highest = units::size(owner.peak_rss.max(info.rss));
            format!("this is the ledger with the highest RSS, {taken}; VmHWM reached {highest}")
        }
        (At::Time(_), _) => format!("this is the nearest ledger, {taken}"),
        (At::End, Some(end)) if info.reason != Reason::End => {
            format!(
                "this is the last ledger, {taken} and {} before the process ended",
                between(info.ts, end)
            )
        }
        (At::End, _) => format!("this is the last ledger, {taken}"),
    })
}

/// Puts the code to change into the findings about fragmentation and rounding. The engine knows
/// only stack ids.
pub fn name_stacks_to_change(
    recording: &Recording,
    ledger: &mut Explanation,
) -> anyhow::Result<()> {
    for finding in &mut ledger.findings {
        let (remedy, shares) = match finding.remedy.as_str() {
            FRAGMENTATION_REMEDY => (
                "give the blocks that hold these pages a pool of their own",
                ledger
                    .stacks
                    .iter()
                    .map(|stack| (stack.stack, stack.pinned))
                    .collect(),
            ),
            ROUNDING_REMEDY => (ROUNDING_REMEDY, ledger.most_rounded.clone()),
            _ => continue,
        };
        let culprits = name_largest(recording, shares, finding.bytes / 20)?;
        if !culprits.is_empty() {
            finding.remedy = format!("{remedy}: {}", culprits.join("; "));
        }
    }
    Ok(())
}

/// Names the stacks with the largest `shares` of some bytes, if they have `least` or more.
fn name_largest(
    recording: &Recording,
    shares: Vec<(u32, u64)>,
    least: u64,
) -> anyhow::Result<Vec<String>> {
    // Sites are per thread, and a reader thinks in stacks.
    let sites = recording.sites()?;
    let mut stacks = std::collections::BTreeMap::<u32, u64>::new();
    for (site, bytes) in shares {
        if let Some(site) = sites.get(site) {
            let sum = stacks.entry(site.callsite).or_default();
            *sum = sum.saturating_add(bytes);
        }
    }
    let mut stacks: Vec<_> = stacks.into_iter().collect();
    stacks.sort_by_key(|&(_, bytes)| Reverse(bytes));
    stacks.retain(|&(_, bytes)| bytes >= least);
    let mut culprits = Vec::new();
    for &(callsite, bytes) in stacks.iter().take(STACKS_NAMED) {
        let frames = recording.stack(callsite)?;
        let mut names: Vec<_> = frames
            .iter()
            .flat_map(|frame| frame.names().rev())
            .take(FRAMES_NAMED)
            .collect();
        if let Some(main) = names.iter().position(|&name| name == "main") {
            names.truncate(main + 1);
        }
        culprits.push(format!("{} ({})", names.join(" ← "), units::size(bytes)));
    }
    Ok(culprits)
}

/// Saves ledgers that were taken just now as a recording.
pub fn save(path: &Path, replace: bool, ledgers: Vec<Explanation>) -> anyhow::Result<()> {
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_nanos() as u64;
    let mut batch = Batch {
        metadata: vec![
            (
                key::COMMAND,
                Value::Text(
                    ledgers
                        .first()
                        .map(|first| first.name.clone())
                        .unwrap_or_default(),
                ),
            ),
            (key::EVENTS, Value::Text(String::new())),
            (key::START, Value::Number(0)),
            (key::END, Value::Number(0)),
            (key::START_UNIX, Value::Number(now)),
        ],
        ..Batch::default()
    };
    for (upid, explanation) in (1..).zip(ledgers) {
        batch.processes.push(Process {
            upid,
            pid: explanation.pid,
            name: explanation.name.clone(),
            cmdline: explanation.name.clone(),
            peak_rss: explanation.peak_rss.unwrap_or(explanation.rss),
            ..Process::default()
        });
        batch.ledgers.push(Ledger {
            upid,
            ts: 0,
            reason: Reason::End,
            explanation,
        });
    }
    write_whole(path, replace, &batch)
}

/// Writes beside `path` and then renames, so that a failure leaves what was there.
fn write_whole(path: &Path, replace: bool, batch: &Batch) -> anyhow::Result<()> {
    if !(replace && path.is_file()) {
        // This says what is wrong with the path, if anything.
        Writer::reserve(path, false)?;
        fs::remove_file(path)?;
    }
    let write = || {
        let folder = tempfile::tempdir_in(std::path::absolute(path)?.with_file_name(""))?;
        let partial = folder.path().join("partial");
        Writer::reserve(&partial, false)?;
        let mut writer = Writer::start(&partial)?;
        writer.write(batch)?;
        writer.finish()?;
        Writer::reserve(path, replace)?;
        anyhow::Ok(fs::rename(&partial, path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
