//! The holders as the page shows them.

use super::trees::nested;
use crate::holders::{CAVEAT, sharing_sentence, shown_tree};
use ptally_ledger::Folding;
use ptally_ledger::holders::Holders;
use serde_json::{Value, json};

const MOST_CHILDREN: usize = 30;
const MOST_SHARERS: usize = 5;

pub fn describe(holders: &Holders) -> Value {
    let folding = Folding {
        most_children: MOST_CHILDREN,
        ..Folding::NONE
    };
    let tree = shown_tree(holders, |tree| tree.fold(folding));
    let sharers = holders
        .sharers
        .iter()
        .take(MOST_SHARERS)
        .map(sharing_sentence);
    let notes = sharers
        .chain([CAVEAT.to_owned()])
        .chain(holders.notes.iter().cloned());
    json!({
        "tree": nested(&tree, &mut |row| json!({"bytes": row.resident[1], "how": "counted", "description": null})),
        "notes": Value::from_iter(notes),
    })
}
