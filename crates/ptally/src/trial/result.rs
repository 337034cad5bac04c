//! A finished [`Trial`] as text and as JSON.

use super::name_of;
use crate::render::shell_word;
use ptally_analysis::trial::{Ending, Measure, Origin, Outcome, Run, Trial};
use ptally_base::{printable, units};
use ptally_formats::json_line;
use ptally_os::linux::job::interruption;
use ptally_os::secrets::Masker;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::time::Duration;

const JSON_VERSION: u32 = 1;

/// The variables of `outcome`, without secrets.
fn settings(outcome: &Outcome) -> BTreeMap<&String, String> {
    let all = outcome.variant.environment.iter();
    let masked = all.map(|(name, value)| {
        let whole = Masker::default().mask(&format!("{name}={value}"));
        (name, whole.split_once('=').unwrap_or_default().1.to_owned())
    });
    masked.collect()
}

/// The command under the settings of `outcome`, as it is typed into a shell.
fn line(outcome: &Outcome, command: &[OsString]) -> String {
    let settings = settings(outcome).into_iter();
    let settings = settings.map(|(name, value)| format!("{name}={}", shell_word(value.as_ref())));
    let masked = Masker::default().mask_words(command);
    let words = command
        .iter()
        .zip(&masked)
        .map(|(word, masked)| match word.to_str() {
            None if word.to_string_lossy() == **masked => {
                let bytes = word
                    .as_encoded_bytes()
                    .iter()
                    .map(|byte| format!("\\{byte:03o}"));
                format!("\"$(printf '{}')\"", bytes.collect::<String>())
            }
            _ => shell_word(masked.as_ref()),
        });
    settings.chain(words).collect::<Vec<_>>().join(" ")
}

fn ending(run: &Run) -> String {
    let said = run.complaint.iter().map(|words| format!(": {words}"));
    format!("{}{}", run.ending, said.collect::<String>())
}

/// What must be known before the figures of `outcome` are believed.
fn remark(outcome: &Outcome, bare: &Outcome) -> Option<String> {
    let last = outcome.runs.last()?;
    Some(match (outcome.deviation(bare), &outcome.no_effect) {
        (Some(run), _) if run.ending.is_success() => format!("ended otherwise: it {}", run.ending),
        (Some(run), _) => format!("failed: it {}", ending(run)),
        (_, Some(why)) => format!("no effect: {why}"),
        _ if outcome.variant.origin != Origin::Bare => (!outcome.was_observed)
            .then_some("it could not be looked at, so it may have had no effect")?
            .to_owned(),
        _ if !last.ending.is_success() => format!("it {}", ending(last)),
        _ if last.left_behind > 0 => {
            "it left processes running, which were ended; --duration follows them".to_owned()
        }
        _ => return None,
    })
}

pub fn write_text(out: &mut dyn Write, trial: &Trial, command: &[OsString]) -> io::Result<()> {
    let bare = &trial.outcomes[0];
    if interruption().is_some() {
        writeln!(out, "Interrupted, so only the runs that had ended count.")?;
    }
    if bare.runs.is_empty() {
        return writeln!(
            out,
            "No run was measured. A command that never ends needs --duration."
        );
    }
    let heading = ["PEAK", "MEAN", "CPU"].map(|name| format!("{name:>10}{:14}", ""));
    writeln!(out, "{}VARIANT", heading.concat())?;
    for outcome in trial.outcomes.iter().filter(|one| !one.runs.is_empty()) {
        for measure in Measure::ALL {
            let Some(spread) = outcome.spread(measure) else {
                continue;
            };
            let median = match measure {
                Measure::Cpu => units::duration(Duration::from_nanos(spread.median)),
                _ => units::size(spread.median),
            };
            let half_range = (spread.max - spread.min) as f64 * 50.0 / spread.median.max(1) as f64;
            let change = outcome
                .change(bare, measure)
                .map(|share| format!("{:+.0}%", share * 100.0));
            let range = (outcome.runs.len() > 1).then(|| format!("±{half_range:.0}%"));
            let [range, change] = [range, change].map(Option::unwrap_or_default);
            write!(out, "{median:>10} {range:<5} {change:>5}  ")?;
        }
        writeln!(out, "{}", printable(&name_of(&outcome.variant)))?;
        if let Some(remark) = remark(outcome, bare) {
            writeln!(out, "{:12}↳ {}", "", printable(&remark))?;
        }
    }
    writeln!(
        out,
        "Medians ± half the range, and the changes from bare that are beyond the noise.\n"
    )?;
    let Some(winner) = trial.winner() else {
        return writeln!(out, "Nothing beats the bare command beyond the noise.");
    };
    let names = ["peak memory", "mean memory", "CPU time"];
    let changes = Measure::ALL
        .into_iter()
        .zip(names)
        .filter_map(|(measure, name)| {
            Some(format!(
                "{name} {:+.0}%",
                winner.change(bare, measure)? * 100.0
            ))
        });
    let (name, changes) = (
        name_of(&winner.variant),
        changes.collect::<Vec<_>>().join(", "),
    );
    let line = line(winner, command);
    let masked = if line.contains("***") {
        ", with your secrets in place of ***"
    } else {
        ""
    };
    writeln!(
        out,
        "Best is {}: {changes}. Run it so{masked}:\n  {line}",
        printable(&name)
    )
}

pub fn write_json(out: &mut dyn Write, trial: &Trial, command: &[OsString]) -> anyhow::Result<()> {
    let bare = &trial.outcomes[0];
    let run = |run: &Run| {
        let (status, signal) = match run.ending {
            Ending::Exited(status) => (Some(status), None),
            Ending::Killed(signal) => (None, Some(signal)),
            Ending::Stopped => (None, None),
        };
        json!({
            "peak": run.peak, "mean": run.mean, "cpu": run.cpu.as_nanos() as u64,
            "elapsed": run.elapsed.as_nanos() as u64, "status": status, "signal": signal,
        })
    };
    let variant = |outcome: &Outcome| {
        let [peak, mean, cpu] = Measure::ALL.map(|measure| outcome.spread(measure));
        let (origin, finding) = match outcome.variant.origin {
            Origin::Bare => ("bare", None),
            Origin::Given => ("given", None),
            Origin::Allocator(_) => ("allocator", None),
            Origin::Remedy(kind) => ("remedy", Some(String::from(kind))),
        };
        json!({
            "name": name_of(&outcome.variant), "origin": origin, "finding": finding,
            "environment": settings(outcome), "line": line(outcome, command),
            "peak": peak, "mean": mean, "cpu": cpu, "runs": Value::from_iter(outcome.runs.iter().map(run)),
            "no_effect": outcome.no_effect.as_ref().map(|why| why.kind()),
            "ended_otherwise": outcome.deviation(bare).is_some(), "remark": remark(outcome, bare),
        })
    };
    let whole = json!({
        "version": JSON_VERSION,
        "interrupted": interruption().is_some(),
        "variants": Value::from_iter(trial.outcomes.iter().map(variant)),
        "winner": trial.winner().map(variant),
    });
    Ok(json_line::write(out, &whole)?)
}
