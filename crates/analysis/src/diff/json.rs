//! A [`Difference`] as JSON.

use super::{
    CensusChange, Difference, GroupChange, GroupSize, MatchedStacks, ProfileChange, Side,
    StackChange,
};
use ptally_base::Mirror;
use ptally_base::units::change;
use ptally_formats::{json, json_line};
use ptally_ledger::Tree;
use ptally_store::Amount;
use serde_json::{Value, json};
use std::io::Write;

const JSON_VERSION: u32 = 1;

/// Writes what `diff --json` prints.
pub fn write_json(out: &mut dyn Write, difference: &Difference) -> anyhow::Result<()> {
    let side = |side: &Side| {
        let ledger = side.ledger.as_ref();
        json!({
            "title": side.title, "rss": ledger.map(|ledger| ledger.rss),
            "private": ledger.and_then(|ledger| ledger.private), "coverage": side.coverage,
        })
    };
    let row = |row: &Tree| {
        let [before, after] = row.resident;
        json!({
            "path": row.path, "before": before, "after": after, "change": change(before, after),
            "private_before": row.private[0], "private_after": row.private[1],
            "swapped_before": row.swapped[0], "swapped_after": row.swapped[1], "how": json::How::of(&row.how),
        })
    };
    let leaves = |tree: &Option<Tree>| {
        let mut leaves: Vec<_> = tree.iter().flat_map(Tree::leaves).collect();
        leaves.sort_by_key(|leaf| &leaf.path);
        Value::from_iter(leaves.into_iter().map(row))
    };
    let profiles = difference.stacks.iter().flat_map(|stacks| {
        let profiles = difference.profiles.iter();
        profiles.map(move |changed| profile(difference, stacks, changed))
    });
    let whole = json!({
        "version": JSON_VERSION,
        "before": side(&difference.sides[0]),
        "after": side(&difference.sides[1]),
        "rows": leaves(&difference.rows),
        "owners": leaves(&difference.owners),
        "holders": difference.holders,
        "censuses": Value::from_iter(difference.censuses.iter().map(census)),
        "metrics": Value::from_iter(profiles),
        "findings": Vec::<json::Finding>::of(&difference.findings),
        "notes": ([&difference.warnings[..], &difference.notes].concat()),
    });
    Ok(json_line::write(out, &whole)?)
}

fn census(census: &CensusChange) -> Value {
    let row = |row: &GroupChange| {
        let [before, after] = row.sizes.map(|size| match size {
            GroupSize::Counted { count, bytes } => json!({"count": count, "bytes": bytes}),
            GroupSize::AtMost(bytes) => json!({"at_most": bytes}),
        });
        json!({"name": row.name, "before": before, "after": after, "change": row.change()})
    };
    json!({"title": census.title, "rows": Value::from_iter(census.rows.iter().map(row))})
}

fn profile(difference: &Difference, stacks: &MatchedStacks, profile: &ProfileChange) -> Value {
    let figures = |amounts @ [before, after]: [Amount; 2]| {
        json!({
            "before": before.value,
            "after": after.value,
            "change": after.value.saturating_sub(before.value),
            "standard_error": difference.standard_error(profile.metric, amounts),
        })
    };
    let stack = |stack: &StackChange| {
        let mut object = figures(stack.amounts);
        object["stack"] = stacks.path(stack).into();
        object
    };
    let changed = profile.stacks.iter().filter(|stack| stack.change() != 0);
    let mut object = figures(profile.totals);
    object["metric"] = profile.metric.name().into();
    object["stacks"] = changed.map(stack).collect();
    object
}
