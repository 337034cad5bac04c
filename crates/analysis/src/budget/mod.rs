//! Budgets: what one can be set on, and whether a source keeps to it.

mod gauge;
mod reading;
mod waits;

pub use reading::Verdict;

use crate::Source;
use crate::rollup::FIXED_ROWS;
use anyhow::ensure;
use gauge::Gauge;
use ptally_base::Diagnostic;
use ptally_base::units::{Unit, parse_duration, parse_size};
use ptally_ledger::path;
use ptally_store::{At, Metric, WaitReason};
use reading::Reading;
use serde::Serialize;

/// The rows below which names come from the program or its runtime.
const OPEN_ROWS: [&str; 9] = [
    "stacks",
    "mmap",
    "files",
    "shared",
    "runtime/jvm",
    "runtime/python",
    "runtime/v8",
    "runtime/go",
    "runtime/art",
];

/// What can be limited.
#[derive(Clone, Debug, PartialEq)]
pub enum Quantity {
    /// The kernel's RSS.
    Rss,
    /// The total of a metric over all stacks.
    Total(Metric),
    /// A row of the ledger with all below it.
    Row(String),
    /// The waits of all threads, or those with one reason.
    Wait(Option<WaitReason>),
}

impl Quantity {
    fn named(name: &str) -> Result<Self, String> {
        Ok(match name {
            "" => return Err("name a row before the `=`, or `rss` for all of them".to_owned()),
            "rss" => Self::Rss,
            "peak" | "peak-heap" => Self::Total(Metric::Peak),
            "live" => Self::Total(Metric::Live),
            "allocated" => Self::Total(Metric::Allocated),
            "mapped" => Self::Total(Metric::Mapped),
            "wait" => Self::Wait(None),
            "wait/cpu" => Self::Wait(Some(WaitReason::Cpu)),
            _ => match name.strip_prefix("wait/") {
                None => Self::Row(name.to_owned()),
                Some(reason) => Self::Wait(Some(WaitReason::of_frame(&format!("[{reason}]")).ok_or(
                    "the reasons are lock, condition, socket, listening, pipe, disk, sleep, child, cpu, throttled, traced, other and unknown",
                )?)),
            },
        })
    }

    fn unit(&self) -> Unit {
        match self {
            Self::Wait(_) => Unit::Nanoseconds,
            _ => Unit::Bytes,
        }
    }
}

/// By how much a figure may exceed the baseline, or nothing.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    /// So many bytes, or nanoseconds.
    Absolute(u64),
    /// Of the baseline's figure.
    Percent(f64),
}

impl Limit {
    /// The most that is allowed, where the baseline has `base` bytes.
    pub fn over(self, base: u64) -> u64 {
        base.saturating_add(match self {
            Self::Absolute(amount) => amount,
            Self::Percent(percent) => (base as f64 * percent / 100.0) as u64,
        })
    }
}

/// A limit on a quantity.
#[derive(Clone, Debug)]
pub struct Budget {
    /// As the user wrote it.
    pub name: String,
    /// What is limited.
    pub quantity: Quantity,
    /// To how much.
    pub limit: Limit,
}

impl Budget {
    /// Reads `PATH=SIZE`, `wait=TIME` or `PATH=N%`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, limit) = text
            .rsplit_once('=')
            .ok_or("write a budget like heap/live=200M")?;
        let name = name.trim().trim_end_matches('/');
        let quantity = Quantity::named(name)?;
        let limit = match limit
            .trim()
            .strip_suffix('%')
            .map(|number| number.trim().parse())
        {
            None if quantity.unit() == Unit::Bytes => Limit::Absolute(parse_size(limit)?),
            None => Limit::Absolute(parse_duration(limit)?.as_nanos() as u64),
            Some(Ok(percent)) if (0.0..f64::INFINITY).contains(&percent) => Limit::Percent(percent),
            Some(_) => return Err(format!("`{limit}` is not a share; write it like 10%")),
        };
        Ok(Self {
            name: name.to_owned(),
            quantity,
            limit,
        })
    }
}

/// Whether some ledger could have the row, though this one does not.
fn can_exist(row: &str) -> bool {
    let leads_to = |known: &&str| path::is_under(known, row);
    FIXED_ROWS.iter().chain(&OPEN_ROWS).any(leads_to)
        || OPEN_ROWS.iter().any(|open| path::is_under(row, open))
}

/// How one budget fared. Its fields are keys of `check --json`.
#[derive(Serialize)]
pub struct Outcome<'a> {
    /// The budget's name.
    pub path: &'a str,
    /// Whether it was kept.
    pub verdict: Verdict,
    /// The source's figure.
    pub value: u64,
    /// Of `value`, if it is estimated from samples.
    pub standard_error: u64,
    /// The most that `value` may be: the baseline's figure, if any, and the budget.
    pub limit: u64,
    /// The baseline's figure.
    pub baseline: Option<u64>,
    /// Why the verdict is unknown, or else how the figure is known.
    pub remark: String,
    /// What its figures count.
    #[serde(skip)]
    pub unit: Unit,
}

impl<'a> Outcome<'a> {
    fn of(budget: &'a Budget, reading: Reading, baseline: Option<Reading>) -> Self {
        let (verdict, remark) = reading.judge(budget.limit, baseline.as_ref());
        let baseline = baseline.map(|baseline| baseline.bytes);
        Self {
            path: &budget.name,
            verdict,
            value: reading.bytes,
            standard_error: reading.standard_error,
            limit: budget.limit.over(baseline.unwrap_or(0)),
            baseline,
            remark,
            unit: budget.quantity.unit(),
        }
    }
}

/// Tests `source` against `max`, and its growth over `baseline` against `max_growth`: at one
/// moment, or without `at` at the highest of all.
pub fn check<'a>(
    source: &Source,
    baseline: Option<&Source>,
    at: Option<At>,
    max: &'a [Budget],
    max_growth: &'a [Budget],
) -> anyhow::Result<Vec<Outcome<'a>>> {
    let gauge_of = |source| Gauge::new(source, at);
    let (gauge, baseline) = (gauge_of(source)?, baseline.map(gauge_of).transpose()?);
    let absolute = max.iter().map(|budget| (budget, None));
    let relative = max_growth.iter().map(|budget| (budget, baseline.as_ref()));
    let mut outcomes = Vec::new();
    for (budget, baseline) in absolute.chain(relative) {
        if let Quantity::Row(row) = &budget.quantity {
            ensure!(
                gauge.knows(row) || baseline.is_some_and(|baseline| baseline.knows(row)),
                Diagnostic::new(format!("no ledger can have a row `{row}`")).help("`ptally explain --all` shows the rows; there are also rss, peak-heap, live, allocated, mapped and wait"));
        }
        let before = baseline.map(|baseline| baseline.read(&budget.quantity));
        outcomes.push(Outcome::of(
            budget,
            gauge.read(&budget.quantity)?,
            before.transpose()?,
        ));
    }
    Ok(outcomes)
}
