//! Ledgers into and out of recordings.

use crate::Source;
use crate::coverage::{Coverage, Gap, whose};
use crate::owners::{self, Rules};
use anyhow::Context;
use ptally_base::Diagnostic;
use ptally_base::units::{self, elapsed};
use ptally_ledger::{Explanation, FindingKind, SiteId};
use ptally_store::{
    At, Batch, CallsiteId, Ledger, LedgerInfo, Process, Reason, Recording, Upid, Value, key,
};
use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

const STACKS_NAMED: usize = 3;
const FRAMES_NAMED: usize = 3;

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
    let (recording, coverage) = (source.require_recording()?, &source.coverage);
    let process = source.process.as_deref();
    let (owner, mut info) = recording.find_ledger(process, at).map_err(|error| {
        let first = coverage.warnings().map(|gap| format!("{gap}; "));
        let mut why = error.diagnostic();
        why.message.insert_str(0, &first.collect::<String>());
        why
    })?;
    let mut moment = at;
    if wanted == Wanted::Walk {
        let walk = recording.nearest_walk(&info)?.context(
            Diagnostic::new("the process was never walked, so the recording has no map of it")
                .help("`ptally explain` shows its estimated ledger"),
        )?;
        if walk != info {
            (info, moment) = (walk, At::Time(Duration::ZERO));
        }
    }
    let mut ledger = annotated(recording, coverage, &info, Some(rules))?;
    if process.is_none() {
        crate::workers::add_forks(recording, &mut ledger)?;
    }
    let mut notes = vec![describe_moment(recording, &owner, &info, moment)?];
    if at == At::Peak {
        ledger.peak_rss = Some(owner.peak_rss.max(info.rss));
        notes.extend(shortfall(coverage, &info).filter(|_| moment == at));
    }
    ledger.notes.splice(..0, notes);
    let concerns = |gap: &&Gap| gap.shares().is_empty() || gap.share_of(info.upid).is_some();
    let gaps = coverage.gaps.iter().filter(|gap| !gap.is_warning());
    (ledger.notes).extend(gaps.filter(concerns).map(Gap::to_string));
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
    let mut ledger = recording.explanation(info.id)?;
    if let Some(how) = estimate_note(&ledger) {
        ledger.notes.insert(0, how);
        if let Some(walk) = recording.nearest_walk(info)? {
            let walked = annotated(recording, coverage, &walk, rules)?;
            let when = elapsed(recording.start()?, walk.ts);
            (ledger.findings, ledger.owners) = (walked.findings, walked.owners);
            for finding in &mut ledger.findings {
                finding.text += &format!(" (in the walk at {when})");
            }
            let owners = ledger.owners.as_ref().filter(|_| rules.is_some());
            (ledger.notes).extend(owners.map(|_| format!("the owners are those at {when}")));
        }
        return Ok(ledger);
    }
    name_stacks_to_change(recording, &mut ledger)?;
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
        "no walk was made at this moment. The total is the kernel's, and the rows are {rows}: they are estimated, and what the events do not account for is unexplained"
    ))
}

/// Says that the peak is higher than the `largest` ledger, if it is.
pub fn shortfall(coverage: &Coverage, largest: &LedgerInfo) -> Option<String> {
    let peak = (coverage.peak_rss.as_ref()).filter(|peak| peak.is_above(largest.rss))?;
    Some(format!(
        "RSS peaked at {} in {}, and no ledger is of that moment: the largest has {}",
        units::size(peak.bytes),
        whose(peak.process.as_ref()),
        units::size(largest.rss)
    ))
}

fn describe_moment(
    recording: &Recording,
    owner: &Process,
    info: &LedgerInfo,
    at: At,
) -> anyhow::Result<String> {
    let when = format!("{} after the start", elapsed(recording.start()?, info.ts));
    Ok(match (at, owner.end_ts) {
        _ if info.reason == Reason::Peak => {
            format!("this is the ledger at the kernel's peak of RSS (VmHWM), {when}")
        }
        (At::Peak, _) => {
            let highest = units::size(owner.peak_rss.max(info.rss));
            format!(
                "this is the ledger with the highest RSS, taken {when}; VmHWM reached {highest}"
            )
        }
        (At::Time(_), _) => format!("this is the nearest ledger, taken {when}"),
        (At::End, Some(end)) if info.reason != Reason::End => {
            format!(
                "this is the last ledger, taken {when} and {} before the process ended",
                elapsed(info.ts, end)
            )
        }
        (At::End, _) => format!("this is the last ledger, taken {when}"),
    })
}

/// Puts the code to change into the findings about fragmentation and rounding. The engine knows
/// only stack ids.
fn name_stacks_to_change(recording: &Recording, ledger: &mut Explanation) -> anyhow::Result<()> {
    for finding in &mut ledger.findings {
        let (remedy, shares) = match finding.kind {
            FindingKind::Fragmentation => (
                "give the blocks that hold these pages a pool of their own",
                ledger
                    .stacks
                    .iter()
                    .map(|stack| (stack.stack, stack.pinned))
                    .collect(),
            ),
            FindingKind::Rounding => (&*finding.remedy, ledger.most_rounded.clone()),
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
    shares: Vec<(SiteId, u64)>,
    least: u64,
) -> anyhow::Result<Vec<String>> {
    // Sites are per thread, and a reader thinks in stacks.
    let sites = recording.sites()?;
    let mut stacks = std::collections::BTreeMap::<CallsiteId, u64>::new();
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
