//! The commands that lead on from an answer.

use super::large_row::BSS;
use super::{Answer, LargeRow};
use crate::Source;
use ptally_ledger::{Explanation, Finding, FindingKind, path};
use ptally_store::Metric;

/// A command to type.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// What follows `ptally`, a word each, not quoted.
    pub words: Vec<String>,
    /// What it gives.
    pub purpose: &'static str,
}

fn step(words: &[&str], purpose: &'static str) -> Step {
    Step {
        words: words.iter().map(|&word| word.to_owned()).collect(),
        purpose,
    }
}

/// Leads on from the first of `findings`, if its remedy is a setting.
fn trial<'a>(mut findings: impl Iterator<Item = &'a Finding>) -> Option<Step> {
    let is_setting = !findings.next()?.environment.is_empty();
    is_setting.then(|| {
        step(
            &["try", "--", "COMMAND"],
            "measures what each setting saves",
        )
    })
}

/// Leads on from a large `row` of global variables.
fn variables(ledger: &Explanation, row: Option<&LargeRow>) -> Option<Step> {
    row.filter(|row| row.path == BSS)?;
    let rows = ledger.entries.iter().filter(|row| path::is_bss(&row.path));
    let name = rows
        .max_by_key(|row| row.resident)?
        .path
        .split('/')
        .nth(1)?;
    let mut regions = ledger.regions.iter().map(|row| &row.region);
    let file = regions.find(|region| region.file_name() == name);
    let words = ["nm", "--size-sort", file.map_or(name, |file| &file.name)];
    Some(step(&words, "the largest variables"))
}

pub(super) fn after_ledger(
    ledger: &Explanation,
    row: Option<&LargeRow>,
    source: &str,
    is_running: bool,
) -> Vec<Step> {
    let pid = ledger.pid.to_string();
    let largest_heap = ledger.heaps.iter().max_by_key(|heap| heap.resident);
    let is_unhooked = largest_heap.is_some_and(|heap| heap.eludes_hooks);
    let metric = row.and_then(|row| row.metric).filter(|_| !is_unhooked);
    let is_live = (ledger.findings.first()).is_some_and(|first| first.kind == FindingKind::Live);
    // Who left memory free or pinned is known only from the start.
    let record = match cfg!(target_os = "linux") && (is_live || metric == Some(Metric::Resident)) {
        true => step(
            &["record", "-e", "heap", "-p", &pid],
            "the lines that allocate more",
        ),
        false => step(&["record", "--", "COMMAND"], "the lines that allocate it"),
    };
    let steps = match (is_running, metric) {
        (true, Some(_)) if is_live => {
            vec![
                step(&["holders", &pid], "the variables that hold it"),
                record,
            ]
        }
        (true, Some(_)) => vec![record],
        (true, None) => {
            vec![variables(ledger, row).unwrap_or_else(|| step(&["map", &pid], "each mapping"))]
        }
        (false, _) if ledger.regions.is_empty() || source == "-" => return Vec::new(),
        (false, _) => return vec![step(&["map", source], "each mapping")],
    };
    let mut steps = trial(ledger.findings.iter()).map_or(steps, |trial| vec![trial]);
    steps.push(step(&["watch", &pid], "whether it grows"));
    steps
}

pub(super) fn after_recording(
    answer: &Answer,
    source: &Source,
    is_of_one_process: bool,
) -> Vec<Step> {
    let mut report = vec!["report", &source.name];
    report.extend((source.process.iter()).flat_map(|process| ["--process", process]));
    let with = |more: &[&str], purpose| step(&[&report, more].concat(), purpose);
    if is_of_one_process {
        return vec![with(&[], "the whole run, with its stacks")];
    }
    let page = format!("{}.html", source.name.trim_end_matches(".ptally"));
    let mut steps = Vec::from_iter(trial(answer.findings.iter().map(|one| &one.finding)));
    let row = answer.large_row.as_ref();
    steps.extend((answer.ledger.as_ref()).and_then(|ledger| variables(ledger, row)));
    steps.push(with(&["--html", &page], "flame graphs and a timeline"));
    let runs = (answer.waiting.as_ref()).is_some_and(|it| it.verdict.is_mostly_running);
    if runs && answer.activity.is_empty() {
        let words = ["record", "-e", "wall,cpu", "--", "COMMAND"];
        steps.push(step(&words, "where it runs"));
    }
    if answer.memory.is_some() {
        let words = ["--metric", Metric::Allocated.name()];
        steps.push(with(&words, "or any other metric"));
    }
    steps
}
