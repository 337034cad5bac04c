//! Ledgers as the page shows them: bands for the timeline, rows that explain themselves, the map.

use super::bands::{BandSizes, band_of};
use super::part::Part;
use super::trees::{self, RangeTree};
use ptally_base::Mirror;
use ptally_formats::json;
use ptally_ledger::{Entry, Explanation, fold, glossary};
use ptally_store::{At, LedgerId, LedgerInfo};

use serde_json::{Value, json};
use std::cmp::Reverse;

pub fn describe_rows() -> Value {
    let describe = |row: &glossary::RowHelp| json!({ "pattern": row.pattern, "meaning": row.meaning, "remedy": row.remedy });
    glossary::rows().map(describe).collect()
}

/// A ledger as the timeline needs it.
pub fn point(id: LedgerId, time: f64, reason: &str, entries: &[Entry]) -> Value {
    let mut sizes = BandSizes::default();
    for entry in entries {
        let size = &mut sizes[band_of(&entry.path, entry.how)];
        *size = size.saturating_add(entry.resident);
    }
    let rss = sizes.into_iter().fold(0, u64::saturating_add);
    json!({ "id": id, "time": time, "reason": reason, "rss": rss, "bands": sizes })
}

/// All of a ledger but its map and its stacks, with its figures for the process's `range`.
pub fn ledger_part(id: LedgerId, ledger: &Explanation, range: Option<&RangeTree>) -> Part {
    let mut rest = Explanation {
        entries: Vec::new(),
        regions: Vec::new(),
        stacks: Vec::new(),
        findings: Vec::new(),
        holders: None,
        ..ledger.clone()
    };
    // Its leaves are in the trees.
    rest.owners
        .iter_mut()
        .for_each(|owners| owners.rows.clear());
    let document = json!({
        "ledger": json::Ledger::of(&rest),
        "findings": ledger.findings.iter().map(|one| super::answer::card(one, &[], None)).collect::<Value>(),
        "tree": trees::of_moment(&ledger.entries),
        "inRange": range.map(|range| range.figures(&ledger.entries)),
        "holders": ledger.holders.as_ref().map(super::holders::describe),
        "ownerTree": ledger.owners.as_ref().map(trees::of_owners),
    });
    Part::new(&format!("ledger-{id}"), document, &[])
}

/// The folded map by owner, if the ledger kept its regions.
pub fn map_part(id: LedgerId, ledger: &Explanation) -> Option<Part> {
    let rows = fold::folded(&ledger.regions);
    let describe = |row: &fold::Row| {
        let region = &row.region;
        json!({
            // JavaScript's numbers cannot hold every address.
            "range": format!("{:x}-{:x}", region.start, region.end),
            "protection": region.protection.to_string(),
            "label": row.label,
            "totals": json::MapTotals::of(&row.totals()),
        })
    };
    let document = rows.iter().map(describe).collect();
    (!rows.is_empty()).then(|| Part::new(&format!("map-{id}"), document, &[]))
}

/// Each process's peak and end, larger processes first, then ever more of the ledgers between.
pub fn by_importance(ledgers: &[LedgerInfo]) -> Vec<LedgerInfo> {
    let mut sorted = ledgers.to_vec();
    sorted.sort_by_key(|ledger| ledger.upid);
    let mut ranked = Vec::new();
    for own in sorted.chunk_by(|a, b| a.upid == b.upid) {
        let [peak, end] = [At::Peak, At::End].map(|at| at.choose(own, own[0].upid, 0));
        for (index, ledger) in own.iter().enumerate() {
            let is_landmark = [peak, end].contains(&Some(ledger));
            // Every second ledger ranks above the rest, every fourth above those, and so on.
            let rank = (
                is_landmark,
                if is_landmark {
                    0
                } else {
                    index.trailing_zeros()
                },
            );
            ranked.push((
                Reverse((rank, peak.map(|peak| peak.rss), ledger.rss)),
                *ledger,
            ));
        }
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, ledger)| ledger).collect()
}
