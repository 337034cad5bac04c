//! A map as JSON.

use crate::json;
use ptally_base::Mirror;
use ptally_ledger::Explanation;
use ptally_ledger::fold::{self, Row};
use ptally_process::{Pid, Share};
use serde::Serialize;

const JSON_VERSION: u32 = 1;

/// What `map --json` prints.
#[derive(Serialize)]
pub struct MapJson<'a> {
    version: u32,
    pid: Pid,
    name: &'a str,
    rss: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    incomplete: Option<json::Incomplete>,
    regions: Vec<JsonRegion<'a>>,
    totals: Vec<JsonTotal<'a>>,
    notes: &'a [String],
}

#[derive(Serialize)]
struct JsonRegion<'a> {
    start: u64,
    end: u64,
    /// As the kernel writes them: `rw-p`.
    perms: String,
    max_perms: Option<String>,
    share: json::Share,
    offset: u64,
    /// The backing file, or the kernel's name.
    name: &'a str,
    label: &'a str,
    /// The same number marks the rows of one reservation with mixed protections.
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<usize>,
    #[serde(flatten)]
    sizes: json::MapTotals,
}

#[derive(Serialize)]
struct JsonTotal<'a> {
    label: &'a str,
    #[serde(flatten)]
    sizes: json::MapTotals,
}

impl<'a> MapJson<'a> {
    /// `rows` are the regions of `map`, folded or not.
    pub fn new(map: &'a Explanation, rows: &'a [Row]) -> Self {
        let mut regions = Vec::with_capacity(rows.len());
        for (number, group) in rows.chunk_by(Row::is_continued_by).enumerate() {
            regions.extend(group.iter().map(|row| {
                let region = &row.region;
                let sharing = if region.share == Share::Shared {
                    's'
                } else {
                    'p'
                };
                JsonRegion {
                    start: region.start.0,
                    end: region.end.0,
                    perms: format!("{}{sharing}", region.protection),
                    max_perms: Mirror::of(&region.max_protection),
                    share: Mirror::of(&region.share),
                    offset: region.offset,
                    name: &region.name,
                    label: &row.label,
                    group: (group.len() > 1).then_some(number),
                    sizes: Mirror::of(&row.totals()),
                }
            }));
        }
        if map.is_totals_only {
            regions.clear();
        }
        let totals = fold::totals_by_label(rows)
            .into_iter()
            .map(|(label, sizes)| JsonTotal {
                label,
                sizes: Mirror::of(&sizes),
            });
        let (pid, rss) = (map.pid, map.rss);
        Self {
            version: JSON_VERSION,
            pid,
            name: &map.name,
            rss,
            incomplete: Mirror::of(&map.incomplete),
            regions,
            totals: totals.collect(),
            notes: &map.notes,
        }
    }
}
