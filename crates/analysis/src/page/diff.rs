//! Gathers a comparison for the page, which shows it as a range from time 0 to time 1.

use super::stacks::Stacks;
use super::trees::RangeTree;
use super::{Part, answer, ledgers, series, with_head};
use crate::diff::{Difference, ProfileChange, StackChange};
use ptally_store::{Amount, LedgerId};
use serde_json::{Value, json};

const MOST_ROOTS: usize = 10;

/// The page of `difference`.
pub fn diff(difference: &Difference) -> Vec<Part> {
    let (mut parts, mut points) = (Vec::new(), Vec::new());
    let range = difference.rows.as_ref().map(RangeTree::of_change);
    parts.extend(range.as_ref().map(|range| range.part(0)));
    for (side, ledger) in (0..)
        .map(LedgerId)
        .zip(difference.ledgers().into_iter().flatten())
    {
        parts.push(ledgers::ledger_part(side, ledger, range.as_ref()));
        parts.extend(ledgers::map_part(side, ledger));
        points.push(ledgers::point(
            side,
            side.0.into(),
            "periodic",
            &ledger.entries,
        ));
    }
    let mut stacks = Stacks::default();
    if let Some(matched) = &difference.stacks {
        for ProfileChange {
            metric,
            stacks: all,
            ..
        } in &difference.profiles
        {
            let change = |stack: &StackChange| {
                let [before, after] = stack.amounts;
                let amount = Amount {
                    value: stack.change(),
                    count: after.count.saturating_sub(before.count),
                    variance: (difference.standard_error(*metric, stack.amounts) as f64).powi(2),
                };
                (stacks.site_of_names(&matched.path(stack)), amount)
            };
            let changed = all.iter().filter(|stack| stack.change() != 0);
            parts.push(series::part_of_moment(metric.name(), changed.map(change)));
        }
    }
    parts.push(stacks.part());

    let describe = |profile: &ProfileChange| {
        let mut metric = series::describe(profile.metric);
        metric["kind"] = json!("compared");
        metric["totals"] = json!(profile.totals.map(|total| total.value));
        metric
    };
    let card = |finding| answer::card(finding, &[], None);
    let findings: Value = difference.findings.iter().map(card).collect();
    let head = json!({
        "sides": difference.sides.each_ref().map(|side| &side.title),
        "command": "diff",
        "outcome": null,
        "warnings": difference.warnings,
        "answer": { "verdict": "", "time": null, "metric": null, "findings": findings, "leaders": [] },
        "subject": 0,
        "started": null,
        "duration": 1,
        "interval": null,
        "heapPeakTime": null,
        "steps": [],
        "cpuSteps": [],
        "metrics": difference.profiles.iter().map(describe).collect::<Value>(),
        "processes": [{
            "pid": 0,
            "name": "",
            "command": "",
            "isStub": false,
            "start": 0,
            "end": null,
            "peakRss": 0,
            "answer": null,
            "heapPeak": 0,
            "heapPeakTime": null,
            "ledgers": points,
        }],
        "threads": [{ "name": "", "tid": 0, "process": 0 }],
        "holderChanges": (difference.holders.as_ref()).map(|all| &all[..all.len().min(MOST_ROOTS)]),
        "notes": difference.notes,
    });
    with_head(head, parts)
}
