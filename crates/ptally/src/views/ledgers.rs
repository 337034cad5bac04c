//! The ledgers in a recording's summary.

use super::summary::{Scope, between};
use crate::inspect::{Detail, name_stacks_to_change, write_ledger};
use crate::owners::{self, Rules};
use crate::units::size;
use anyhow::Result;
use ptally_ledger::Explanation;
use ptally_store::{At, LedgerInfo, Process, Reason, Recording};
use std::io::Write;

/// Writes the `last` ledger of `process`. A program that cleans up before it exits is better
/// explained by its largest one, which then comes first.
pub fn write(
    out: &mut dyn Write,
    recording: &Recording,
    scope: &Scope,
    process: &Process,
    last: &LedgerInfo,
) -> Result<()> {
    let far_above = |rss: u64, other: u64| rss > other.saturating_add((other / 4).max(4 << 20));
    let all = recording.ledgers()?;
    let largest = At::Peak.choose(&all, process.upid, 0).unwrap_or(last);
    if far_above(largest.rss, last.rss) {
        writeln!(
            out,
            "\nLargest ledger, at {}",
            between(recording.start()?, largest.ts)
        )?;
        write_one(out, recording, scope, largest)?;
    }
    writeln!(out, "\nLedger {}", moment(recording, process, last)?)?;
    write_one(out, recording, scope, last)?;
    if far_above(process.peak_rss, largest.rss) {
        writeln!(
            out,
            "note: RSS reached {} between ledgers; --every 20ms takes more of them",
            size(process.peak_rss)
        )?;
    }
    write_purges(out, recording, process)
}

fn write_one(
    out: &mut dyn Write,
    recording: &Recording,
    scope: &Scope,
    ledger: &LedgerInfo,
) -> Result<()> {
    let mut explanation = recording.explanation(ledger.id)?;
    name_stacks_to_change(recording, &mut explanation)?;
    let detail = if scope.frames.is_some() {
        Detail::Full
    } else {
        Detail::Brief
    };
    if detail == Detail::Full {
        owners::complete(
            recording,
            ledger,
            &mut explanation,
            &Rules::load(scope.rules.as_deref())?,
        )?;
    }
    write_ledger(out, &explanation, detail)?;
    if recording.has_event("heap")? {
        write_blind_spots(out, &explanation)?;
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
