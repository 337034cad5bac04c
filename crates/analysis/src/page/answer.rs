//! The [`Answer`] as the top of the page shows it, so that the page says what the terminal does.

use crate::Source;
use crate::answer::{Answer, Diagnosis, Profile, Question};
use crate::moment::When;
use crate::stacks::StackRow;
use crate::waiting::DEPTH;
use ptally_base::units::Unit;
use ptally_ledger::{Finding, FindingKind};
use ptally_store::{EventKind, Metric, Upid};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

/// Each takes a pass over the recording. Smaller processes get their ledgers' own findings.
const PROCESSES_ANSWERED: usize = 4;
const STACKS_NAMED: usize = 3;

/// The answer about the whole run, and those about the next largest processes.
pub fn of_largest(
    source: &Source,
    largest_first: impl Iterator<Item = Upid>,
) -> anyhow::Result<(Answer, FxHashMap<Upid, Answer>)> {
    let whole = Answer::of_recording(source, Question::default())?;
    let own = whole.moment.as_ref().map(|moment| moment.process.upid);
    let others = largest_first.filter(|&upid| Some(upid) != own);
    let answer = |upid: Upid| {
        let source = source.narrowed_to(&format!("upid:{upid}"))?;
        Ok((upid, Answer::of_recording(&source, Question::default())?))
    };
    let others = others.take(PROCESSES_ANSWERED - 1).map(answer);
    Ok((whole, others.collect::<anyhow::Result<_>>()?))
}

/// A finding's card. `metric` has its `stacks`.
pub fn card(finding: &Finding, stacks: &[StackRow], metric: Option<Metric>) -> Value {
    let describe =
        |row: &StackRow| json!({ "bytes": row.amount.value, "text": row.stack.to_string() });
    json!({
        "bytes": finding.bytes,
        "text": finding.text,
        "remedy": finding.remedy,
        "saving": crate::answer::saving(finding),
        "stacks": stacks.iter().take(STACKS_NAMED).map(describe).collect::<Value>(),
        "metric": metric.filter(|_| !stacks.is_empty()).map(Metric::name),
    })
}

/// The page's metric for the stacks that `profile` ranks.
fn metric_of(profile: &Profile, answer: &Answer) -> Metric {
    let is_peak = (answer.moment.as_ref()).is_none_or(|moment| moment.when == When::Peak);
    match profile.ranking.metric {
        metric if profile.is_from_faults => metric,
        // A ledger measures only the heaps that it walks.
        Metric::Resident if is_peak => Metric::Peak,
        Metric::Resident => Metric::Live,
        metric => metric,
    }
}

/// The function that has the most of `profile`, unless that is little, within its error, or in a finding.
fn leader(profile: &Profile, answer: &Answer) -> Option<Value> {
    const LEAST_PARTS: i64 = 20;
    let (ranking, metric) = (&profile.ranking, profile.ranking.metric);
    let first = ranking.functions().into_iter().next()?;
    let (whole, error) = match (metric.unit(), &answer.ledger) {
        (Unit::Bytes, Some(ledger)) => (ledger.rss.cast_signed(), first.own.standard_error()),
        (Unit::Count, _) => (ranking.total.value, first.own.value.unsigned_abs().isqrt()),
        _ => (ranking.total.value, first.own.standard_error()),
    };
    let is_clear =
        first.own.value >= whole / LEAST_PARTS && first.own.value.unsigned_abs() > 2 * error;
    let culprits = answer.findings.iter().flat_map(|found| &found.stacks);
    let mut blamed = culprits.filter_map(|row| row.stack.lines.first());
    let is_told =
        metric.unit() == Unit::Bytes && blamed.any(|line| line.function() == first.line.function());
    // What is mapped may be mere address space. A finding speaks of it if it is resident.
    (is_clear && !is_told && metric != Metric::Mapped).then(|| {
        json!({
            "title": profile.title,
            "line": first.line.to_string(),
            "value": first.own.value,
            "total": ranking.total.value,
            "metric": metric_of(profile, answer).name(),
        })
    })
}

/// `time` gives the page's time for one of the recording.
pub fn describe(answer: &Answer, time: impl Fn(u64) -> f64) -> Value {
    let memory = answer.memory.as_ref();
    let of_memory = memory.map(|profile| metric_of(profile, answer));
    let finding = |Diagnosis { finding, stacks }: &Diagnosis| {
        let metric = match finding.kind {
            FindingKind::Fragmentation => Some(Metric::Pinned),
            FindingKind::LiveStacks if memory.is_some_and(|its| its.is_from_faults) => of_memory,
            FindingKind::LiveStacks if finding.rows.iter().any(|row| row == "mmap") => {
                Some(Metric::Mapped)
            }
            FindingKind::LiveStacks if of_memory == Some(Metric::Peak) => of_memory,
            _ => Some(Metric::Live),
        };
        card(finding, stacks, metric)
    };
    let waiting = answer.waiting.as_ref().map(|waiting| {
        let describe =
            |row: &StackRow| json!({ "nanos": row.amount.value, "text": row.stack.to_string() });
        json!({
            "verdict": waiting.verdict.text,
            "remedy": waiting.verdict.remedy,
            "stacks": waiting.stacks(STACKS_NAMED, DEPTH).iter().map(describe).collect::<Value>(),
        })
    });
    let is_of_calls = |profile: &&Profile| profile.ranking.metric.event() == EventKind::Syscalls;
    let calls = answer.activity.iter().skip(1).filter(is_of_calls);
    let profiles = (memory.into_iter().chain(answer.activity.first())).chain(calls);
    json!({
        "verdict": answer.verdict,
        "waiting": waiting,
        "time": answer.moment.as_ref().map(|moment| time(moment.info.ts)),
        "metric": of_memory.map(Metric::name),
        "findings": answer.findings.iter().map(finding).collect::<Value>(),
        "leaders": profiles.filter_map(|profile| leader(profile, answer)).collect::<Value>(),
    })
}
