//! The data of the report page, in parts that its scripts unpack as they need them.
//!
//! `page/web/types.d.ts` in the command line's crate describes each part.

mod answer;
mod bands;
mod diff;
mod holders;
mod lanes;
mod ledgers;
mod part;
mod report;
mod series;
mod sources;
mod stacks;
mod trees;

pub use diff::diff;
pub use part::Part;
pub use report::report;

use serde_json::{Value, json};

/// Adds the part that the page reads first.
fn with_head(mut head: Value, mut parts: Vec<Part>) -> Vec<Part> {
    head["version"] = json!(env!("CARGO_PKG_VERSION"));
    head["bands"] = bands::describe_bands();
    head["glossary"] = ledgers::describe_rows();
    parts.push(Part::new("head", head, &[]));
    parts
}
