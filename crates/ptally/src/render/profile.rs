//! One metric by function and by stack, as text.

use ptally_analysis::answer::Profile;
use ptally_base::units::{count, size};
use ptally_store::Amount;
use std::io::{self, Write};

/// Such as `  40.0 MiB  66.7%`.
fn figure(profile: &Profile, amount: Amount) -> String {
    let (ranking, value) = (&profile.ranking, amount.value.max(0));
    let share = value as f64 * 100.0 / ranking.total.value as f64;
    let value = ranking.metric.unit().format(value.unsigned_abs());
    format!("{value:>10} {share:5.1}%")
}

/// The error and the number of blocks, where they are known, and `more`.
fn remarks(amount: Amount, more: Option<String>) -> String {
    let error = Some(amount.standard_error()).filter(|&error| error > 0);
    let blocks = match amount.count {
        ..1 => None,
        1 => Some("1 block".to_owned()),
        blocks => Some(format!("{} blocks", count(blocks.unsigned_abs()))),
    };
    let all = [
        error.map(|error| format!("± {}", size(error))),
        blocks,
        more,
    ];
    match all.into_iter().flatten().collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => none,
        some => format!("  [{some}]"),
    }
}

fn write_title(out: &mut dyn Write, profile: &Profile, by: &str) -> io::Result<()> {
    writeln!(out, "\n{}, by {by}{}", profile.title, profile.how())
}

fn write_rest(
    out: &mut dyn Write,
    profile: &Profile,
    rest: impl ExactSizeIterator<Item = Amount>,
) -> io::Result<()> {
    let others = count(rest.len() as u64);
    match rest.sum() {
        Amount { value: ..1, .. } => Ok(()),
        amount => writeln!(out, "{}  ({others} more)", figure(profile, amount)),
    }
}

/// How many of `amounts` get a line: at most `top`, and with `is_short` none under 1%.
fn shown(amounts: impl Iterator<Item = Amount>, of: &Profile, top: usize, is_short: bool) -> usize {
    let least = i64::from(is_short) * (of.ranking.total.value / 100);
    amounts
        .take(top)
        .take_while(|one| one.value >= least)
        .count()
        .max(1)
}

/// Writes the first `top` functions.
pub fn write_functions(
    out: &mut dyn Write,
    profile: &Profile,
    top: usize,
    is_short: bool,
) -> io::Result<()> {
    write_title(out, profile, "function")?;
    let rows = profile.ranking.functions();
    let shown = shown(rows.iter().map(|row| row.own), profile, top, is_short);
    for row in rows.iter().take(shown) {
        let total = profile
            .ranking
            .metric
            .unit()
            .format(row.total.value.unsigned_abs());
        let has_callees = row.total.value - row.own.value > row.own.value / 20;
        let remarks = remarks(
            row.own,
            has_callees.then(|| format!("the whole function has {total} with callees")),
        );
        writeln!(out, "{}  {}{remarks}", figure(profile, row.own), row.line)?;
    }
    write_rest(out, profile, rows.iter().skip(shown).map(|row| row.own))
}

/// Writes the first `top` stacks, with `frames` lines each.
pub fn write_stacks(
    out: &mut dyn Write,
    profile: &Profile,
    [top, frames]: [usize; 2],
    is_short: bool,
) -> io::Result<()> {
    write_title(out, profile, "stack")?;
    let rows = profile.ranking.stacks(frames.max(1));
    let shown = shown(rows.iter().map(|row| row.amount), profile, top, is_short);
    for row in rows.iter().take(shown) {
        let (figure, remarks) = (figure(profile, row.amount), remarks(row.amount, None));
        writeln!(out, "{figure}  {}{remarks}", row.stack.head())?;
        let mut callers = row.stack.lines.iter().skip(1).peekable();
        while let Some(caller) = callers.next() {
            let is_cut = row.stack.has_more && callers.peek().is_none();
            writeln!(
                out,
                "{:19}← {caller}{}",
                "",
                if is_cut { " ← …" } else { "" }
            )?;
        }
    }
    write_rest(out, profile, rows.iter().skip(shown).map(|row| row.amount))
}
