//! Ledgers into and out of recordings.

use crate::Source;
use crate::coverage::{Coverage, Gap, PeakRss, whose};
use crate::moment::{Moment, When};
use crate::owners::{self, Rules};
use crate::stacks::{Ranking, Reader, StackRow};
use anyhow::Context;
use ptally_base::Diagnostic;
use ptally_base::units::{self, elapsed};
use ptally_ledger::{Explanation, Finding, FindingKind, findings};
use ptally_store::{
    At, Batch, Ledger, LedgerInfo, Metric, Process, Reason, Recording, Upid, Value, key,
};
use std::time::SystemTime;

const STACKS_NAMED: usize = 3;
const FRAMES_NAMED: usize = 3;
const FEW_SITES: usize = 64;
const OWNERS_OF: &str = "the owners are those at";

/// Whether a ledger that was carried forward will do. It has no map.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    /// The one of the moment.
    AnyLedger,
    /// The nearest that was walked.
    Walk,
}

/// The ledger of one process at one moment, with notes on which it is and on what it leaves out.
/// Warnings are left to the caller.
pub fn at(source: &Source, at: At, rules: &Rules, wanted: Wanted) -> anyhow::Result<Explanation> {
    let (recording, mut moment) = (source.require_recording()?, moment_of(source, Some(at))?);
    if wanted == Wanted::Walk {
        let walk = recording.nearest_walk(&moment.info)?.context(
            Diagnostic::new("the process was never walked, so the recording has no map of it")
                .help("`ptally explain` shows its estimated ledger"),
        )?;
        if walk != moment.info || moment.is_rewound {
            moment = Moment {
                lead: moment.lead,
                ..Moment::of_ledger(moment.process, walk)
            };
        }
    }
    let mut ledger = read(recording, &source.coverage, &moment, Some(rules))?;
    name_stacks_to_change(&mut Reader::for_few(recording), &mut ledger)?;
    add_notes(source, &moment, &mut ledger)?;
    Ok(ledger)
}

/// As [`Moment::choose`], with the recording's warnings in the error.
pub(crate) fn moment_of(source: &Source, at: Option<At>) -> anyhow::Result<Moment> {
    let chosen = Moment::choose(source.require_recording()?, source.process.as_deref(), at);
    Ok(chosen.map_err(|error| {
        let first = source.coverage.warnings().map(|gap| format!("{gap}; "));
        let mut why = error.diagnostic();
        why.message.insert_str(0, &first.collect::<String>());
        why
    })?)
}

/// Notes which ledger that of `moment` is, and what it leaves out.
pub(crate) fn add_notes(
    source: &Source,
    moment: &Moment,
    ledger: &mut Explanation,
) -> anyhow::Result<()> {
    let (recording, coverage, info) = (source.require_recording()?, &source.coverage, &moment.info);
    let mut notes = vec![describe_moment(recording, moment)?];
    if moment.when == When::Peak {
        ledger.peak_rss = Some(moment.process.peak_rss.max(info.rss));
        notes.extend(moment.peak(coverage).and_then(|peak| short_of(&peak, info)));
    }
    ledger.notes.splice(..0, notes);
    let concerns = |gap: &&Gap| gap.shares().is_empty() || gap.share_of(info.upid).is_some();
    let gaps = coverage.gaps.iter().filter(|gap| !gap.is_warning());
    (ledger.notes).extend(gaps.filter(concerns).map(Gap::to_string));
    let is_another = |other: &LedgerInfo| other.upid != info.upid;
    if let Some(lead) = &moment.lead {
        ledger.notes.push(lead.to_string());
    } else if source.process.is_none() && recording.ledgers()?.iter().any(is_another) {
        ledger.notes.push(
            "this is the largest of the recording's processes; --process picks another".to_owned(),
        );
    }
    Ok(())
}

/// The last ledger of each selected process that has one, with its owners.
pub fn last_of_each(
    source: &Source,
) -> anyhow::Result<impl Iterator<Item = anyhow::Result<(Process, Explanation)>>> {
    let (recording, process) = (source.require_recording()?, source.process.as_deref());
    // Says why, if there is none.
    recording.find_ledger(process, At::End)?;
    let (ledgers, rules) = (recording.ledgers()?, Rules::load(None)?);
    let last = move |process: Process| {
        let info = At::End.choose(&ledgers, process.upid, 0)?;
        let read = || {
            let mut ledger = recording.explanation(info.id)?;
            owners::complete(recording, info, &mut ledger, &rules)?;
            Ok((process, ledger))
        };
        Some(read())
    };
    Ok(recording.select(process)?.into_iter().filter_map(last))
}

/// A ledger with all that the recording adds to it: the code to change, how it is known and, with
/// `rules`, its owners. One that was carried forward has the findings and owners of the nearest walk.
pub fn annotated(
    recording: &Recording,
    coverage: &Coverage,
    info: &LedgerInfo,
    rules: Option<&Rules>,
) -> anyhow::Result<Explanation> {
    let mut ledger = completed(recording, coverage, info, rules)?;
    name_stacks_to_change(&mut Reader::for_few(recording), &mut ledger)?;
    Ok(ledger)
}

/// The ledger of `moment`. Its findings have their sites, and do not name them yet.
pub(crate) fn read(
    recording: &Recording,
    coverage: &Coverage,
    moment: &Moment,
    rules: Option<&Rules>,
) -> anyhow::Result<Explanation> {
    let mut ledger = completed(recording, coverage, &moment.info, rules)?;
    if moment.is_rewound {
        return Ok(moment.rewind(recording, ledger)?);
    }
    // What a walk after the teardown finds was not so at the peak.
    if let Some(teardown) = moment.teardown.filter(|_| ledger.carried_from.is_some())
        && (recording.nearest_walk(&moment.info)?)
            .is_some_and(|walk| walk.reason == Reason::End && walk.ts >= teardown.ts)
    {
        ledger.findings.clear();
        ledger.owners = None;
        ledger.notes.retain(|note| !note.starts_with(OWNERS_OF));
    }
    Ok(ledger)
}

fn completed(
    recording: &Recording,
    coverage: &Coverage,
    info: &LedgerInfo,
    rules: Option<&Rules>,
) -> anyhow::Result<Explanation> {
    let mut ledger = recording.explanation(info.id)?;
    if let Some(how) = estimate_note(&ledger) {
        ledger.notes.insert(0, how);
        if let Some(walk) = recording.nearest_walk(info)? {
            let walked = completed(recording, coverage, &walk, rules)?;
            let when = elapsed(recording.start()?, walk.ts);
            (ledger.findings, ledger.owners) = (walked.findings, walked.owners);
            (ledger.findings).retain(|finding| finding.kind != FindingKind::Live);
            for finding in &mut ledger.findings {
                finding.text += &format!(" (in the walk at {when})");
            }
            // Each keeps only what its rows still hold.
            let carried = std::mem::take(&mut ledger.findings);
            findings::merge(&mut ledger, carried);
            let owners = ledger.owners.as_ref().filter(|_| rules.is_some());
            (ledger.notes).extend(owners.map(|_| format!("{OWNERS_OF} {when}")));
        }
        return Ok(ledger);
    }
    give_sites(&mut ledger);
    if let Some(rules) = rules {
        owners::complete(recording, info, &mut ledger, rules)?;
    }
    coverage.correct(info.upid, &mut ledger);
    Ok(ledger)
}

/// Says how a ledger is known, if not from a walk at its own moment.
pub(crate) fn estimate_note(ledger: &Explanation) -> Option<String> {
    let rows = match ledger.carried_from? {
        0 => "the recorded events alone".to_owned(),
        rss => format!(
            "the nearest walk, of {}, carried forward by the recorded events",
            units::size(rss)
        ),
    };
    Some(format!(
        "no walk was made at this moment. The total is the kernel's; the rows are estimated from {rows}"
    ))
}

/// Says that the peak is higher than the `largest` ledger, if it is.
pub fn shortfall(coverage: &Coverage, largest: &LedgerInfo) -> Option<String> {
    short_of(coverage.peak_rss.as_ref()?, largest)
}

fn short_of(peak: &PeakRss, largest: &LedgerInfo) -> Option<String> {
    peak.is_above(largest.rss).then(|| {
        format!(
            "RSS peaked at {} in {}, and no ledger is of that moment: the largest has {}",
            units::size(peak.bytes),
            whose(peak.process.as_ref()),
            units::size(largest.rss)
        )
    })
}

fn describe_moment(recording: &Recording, moment: &Moment) -> anyhow::Result<String> {
    let Moment { process, info, .. } = moment;
    let when = format!("{} after the start", elapsed(recording.start()?, info.ts));
    Ok(match (moment.when, process.end_ts) {
        _ if moment.is_rewound => format!("this is the ledger at the heap's peak, {when}"),
        _ if info.reason == Reason::Peak => {
            format!("this is the ledger at the kernel's peak of RSS (VmHWM), {when}")
        }
        (When::Peak, _) => {
            let highest = units::size(process.peak_rss.max(info.rss));
            format!("this is the ledger of the peak, taken {when}; VmHWM reached {highest}")
        }
        (When::Steady, _) => {
            format!("this is the last ledger near the peak, taken {when}; --at picks another")
        }
        (When::Nearest, _) => format!("this is the nearest ledger, taken {when}"),
        (When::End, Some(end)) if !moment.is_at_end() => {
            format!(
                "this is the last ledger, taken {when} and {} before the process ended",
                elapsed(info.ts, end)
            )
        }
        (When::End, _) => format!("this is the last ledger, taken {when}"),
    })
}

/// Gives the findings of an older recording the sites that its ledger knows, and keeps a remedy
/// from asking for a recording.
fn give_sites(ledger: &mut Explanation) {
    for finding in &mut ledger.findings {
        let pinning = ledger.stacks.iter().filter(|stack| stack.pinned > 0);
        finding.sites = match finding.kind {
            _ if !finding.rows.is_empty() => std::mem::take(&mut finding.sites),
            FindingKind::Fragmentation => pinning.map(|one| (one.stack, one.pinned)).collect(),
            FindingKind::Rounding => ledger.most_rounded.clone(),
            _ => continue,
        };
        if !finding.sites.is_empty() && finding.remedy.contains("`pinned`") {
            "give the blocks that hold these pages a pool of their own"
                .clone_into(&mut finding.remedy);
        }
    }
}

/// The stacks that have a fair part of `finding`, each short enough for one line.
pub(crate) fn culprits(reader: &mut Reader, finding: &Finding) -> anyhow::Result<Vec<StackRow>> {
    let mut sites = finding.sites.clone();
    if reader.is_for_few {
        sites.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        sites.truncate(FEW_SITES);
    }
    let mut stacks = Ranking::of_bytes(reader, Metric::Live, sites)?.stacks(FRAMES_NAMED);
    stacks.retain(|row| row.amount.value.unsigned_abs() >= finding.bytes / 20);
    Ok(stacks)
}

/// Ends each remedy with the code to change, for a view that shows findings as text alone.
pub(crate) fn name_stacks_to_change(
    reader: &mut Reader,
    ledger: &mut Explanation,
) -> anyhow::Result<()> {
    for finding in &mut ledger.findings {
        let name = |row: &StackRow| {
            let bytes = units::size(row.amount.value.unsigned_abs());
            format!("{} ({bytes})", row.stack)
        };
        let culprits = culprits(reader, finding)?;
        let names: Vec<_> = culprits.iter().take(STACKS_NAMED).map(name).collect();
        if !names.is_empty() {
            finding.remedy += &format!(": {}", names.join("; "));
        }
    }
    Ok(())
}

/// The rows of a recording of `ledgers`, which were taken just now.
pub fn as_recording(ledgers: Vec<Explanation>) -> Batch {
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
    for (upid, explanation) in (1..).map(Upid).zip(ledgers) {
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
    batch
}

/// What a purge of the allocator was predicted to return, and what it did.
pub struct Purge {
    /// When it was over.
    pub ts: u64,
    /// The bytes that the ledger before it predicted.
    pub predicted: u64,
    /// Of anonymous memory only: the purge itself faults a few pages of code in.
    pub returned: u64,
    /// RSS before and after.
    pub rss: [u64; 2],
}

/// The purges of the process `upid`, in order.
pub fn purges(recording: &Recording, upid: Upid) -> anyhow::Result<Vec<Purge>> {
    let mut ledgers = recording.ledgers()?;
    ledgers.retain(|ledger| {
        ledger.upid == upid
            && matches!(
                ledger.reason,
                Reason::End | Reason::BeforePurge | Reason::AfterPurge
            )
    });
    let purge = |pair: &[LedgerInfo]| {
        let before = recording.ledger_figures(pair[0].id)?;
        let after = recording.ledger_figures(pair[1].id)?;
        Ok(Purge {
            ts: pair[1].ts,
            predicted: before.heaps.iter().map(|heap| heap.predicted_release).sum(),
            returned: before.anonymous.saturating_sub(after.anonymous),
            rss: [before.rss, after.rss],
        })
    };
    let pairs = ledgers.windows(2);
    pairs
        .filter(|pair| pair[1].reason == Reason::AfterPurge)
        .map(purge)
        .collect()
}
