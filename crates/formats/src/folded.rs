//! Folded stacks, `root;...;leaf VALUE`, as flame graph tools read them.

use ptally_base::printable;
use ptally_store::{Filter, Metric, Recording};
use std::collections::BTreeMap;
use std::io::Write;

/// Writes a line for each stack that has some of `metric`.
pub fn write(
    out: &mut dyn Write,
    recording: &Recording,
    metric: Metric,
    filter: &Filter,
) -> anyhow::Result<()> {
    let (stacks, table) = (
        recording.by_stack(metric, filter)?,
        recording.stack_table()?,
    );
    // Stacks that differ only in their lines fold into one.
    let mut lines = BTreeMap::<String, i64>::new();
    for (callsite, amount) in stacks.into_iter().filter(|(_, amount)| amount.value > 0) {
        let total = lines.entry(joined(table.names(callsite))).or_default();
        *total = total.saturating_add(amount.value);
    }
    lines
        .iter()
        .try_for_each(|(stack, value)| Ok(writeln!(out, "{stack} {value}")?))
}

/// A stack's part of a line.
pub(crate) fn joined(names: Vec<&str>) -> String {
    // A semicolon in a name, as in Rust's `[u8; 4]`, would split its frame.
    let frames = names
        .into_iter()
        .map(|name| printable(name).replace(';', ","));
    frames.collect::<Vec<_>>().join(";")
}
