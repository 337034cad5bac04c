//! The public JSON of a ledger: what `explain --json` prints, and the parts of it that other
//! commands print.
//!
//! Scripts rely on these keys. One may be added; none is renamed, dropped or given another meaning
//! within a [`VERSION`]. [`Mirror::of`] makes each type from the model.

use ptally_base::{Mirror, mirror};
use ptally_ledger as ledger;
use ptally_process as process;
use std::collections::BTreeMap;

/// The `version` of a document that holds a [`Ledger`].
pub const VERSION: u32 = 1;

/// The ledger in a document of `explain` or `watch`. It is not yet checked.
pub fn read_ledger(json: &str) -> serde_json::Result<ledger::Explanation> {
    serde_json::from_str(json).map(Ledger::into_model)
}

mirror! {
    /// A ledger. Its regions are for `map` to print.
    #[serde(default)]
    pub struct Ledger for ledger::Explanation {
        pid: u32,
        name: String,
        rss: u64,
        pss: u64,
        private: Option<u64>,
        pss_by_kind: BTreeMap<String, u64>,
        swapped: u64,
        anonymous: u64,
        huge: u64,
        huge_in_heap: u64,
        hugetlb: u64,
        lazy_free: u64,
        peak_rss: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        carried_from: Option<u64>,
        page_tables: Option<u64>,
        outside: Vec<OutsideRss>,
        entries: Vec<Entry>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        is_totals_only: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        incomplete: Option<Incomplete>,
        heaps: Vec<HeapSummary>,
        reconciliation: Option<Reconciliation>,
        cgroup: Option<Bridge>,
        hooks_saw: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        hooks: Option<HookCoverage>,
        stacks: Vec<StackBytes>,
        most_rounded: Vec<(u32, u64)>,
        #[serde(skip_serializing_if = "Option::is_none")]
        picture: Option<PagePicture>,
        #[serde(skip_serializing_if = "Option::is_none")]
        owners: Option<OwnerTree>,
        #[serde(skip_serializing_if = "Option::is_none")]
        holders: Option<Holders>,
        censuses: Vec<Census>,
        unexplained_ranges: Vec<UnexplainedRange>,
        overlaps: Vec<Overlap>,
        findings: Vec<Finding>,
        notes: Vec<String>,
        ..(regions, mapped)
    }

    /// A leaf of a ledger.
    pub struct Entry for ledger::Entry {
        path: String,
        resident: u64,
        private: Option<u64>,
        swapped: u64,
        how: How,
    }

    struct StackBytes for ledger::StackBytes {
        stack: u32,
        resident: u64,
        pinned: u64,
        unclassified: u64,
        claimed_twice: u64,
    }

    /// Some bytes that are worth acting on.
    pub struct Finding for ledger::Finding {
        #[serde(default)]
        kind: String,
        bytes: u64,
        text: String,
        remedy: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        saves: Option<u64>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        environment: BTreeMap<String, String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        rows: Vec<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        sites: Vec<(u32, u64)>,
    }

    /// Sums over rows of a map.
    pub struct MapTotals for ledger::fold::Totals {
        reserved: u64,
        committed: u64,
        resident: u64,
        dirty: u64,
        swapped: u64,
        huge: u64,
        pieces: u64,
    }

    #[serde(default)]
    struct OutsideRss for ledger::OutsideRss {
        kind: String,
        name: String,
        count: u64,
        bytes: u64,
    }

    #[serde(default)]
    struct HeapSummary for ledger::HeapSummary {
        allocator: String,
        resident: u64,
        live_blocks: u64,
        live: u64,
        not_resident: u64,
        moved: u64,
        cached: u64,
        free: u64,
        releasable: u64,
        predicted_release: u64,
        counter: Option<Counter>,
        unseen: u64,
        ..(eludes_hooks)
    }

    #[serde(default)]
    struct HookCoverage for ledger::HookCoverage {
        seen: u64,
        unseen: u64,
        stale: u64,
        unsettled: u64,
    }

    struct Counter for process::Counter {
        name: String,
        value: Option<u64>,
        terms: Vec<Term>,
    }

    struct Term for process::Term {
        name: String,
        bytes: i64,
    }

    #[serde(default)]
    struct Reconciliation for ledger::Reconciliation {
        requested: Option<u64>,
        standard_error: Option<u64>,
        to_live: Vec<Term>,
        live: u64,
        counter: Option<Counter>,
        to_rss: Vec<Term>,
    }

    #[serde(default)]
    struct Bridge for ledger::cgroup::Bridge {
        path: String,
        charge: u64,
        limit: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        ancestor: Option<Limit>,
        terms: Vec<Term>,
    }

    #[serde(default)]
    struct Limit for process::cgroup::Limit {
        path: String,
        bytes: u64,
        usage: u64,
        inactive_file: u64,
        is_out_of_view: bool,
    }

    #[serde(default)]
    struct PagePicture for ledger::PagePicture {
        page_size: u64,
        pages_per_tile: u64,
        row_starts: Vec<u64>,
        live: String,
        pinned: String,
        releasable: String,
    }

    /// Whose the allocated bytes are.
    #[serde(default)]
    pub struct OwnerTree for ledger::owners::OwnerTree {
        heap: u64,
        rows: Vec<OwnerRow>,
        problems: Vec<String>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        unclaimed: Vec<Culprit>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        claimed_twice: Vec<Culprit>,
    }

    #[serde(default)]
    struct OwnerRow for ledger::owners::OwnerRow {
        path: String,
        kind: OwnerKind,
        bytes: u64,
        how: How,
        #[serde(skip_serializing_if = "String::is_empty")]
        description: String,
    }

    struct Culprit for ledger::owners::Culprit {
        bytes: u64,
        stack: Vec<String>,
    }

    struct Census for process::Census {
        title: String,
        rows: Vec<CensusRow>,
    }

    struct CensusRow for process::CensusRow {
        name: String,
        count: u64,
        bytes: u64,
    }

    /// What keeps the live blocks alive.
    #[serde(default)]
    pub struct Holders for ledger::holders::Holders {
        entries: Vec<Holding>,
        sharers: Vec<Sharers>,
        notes: Vec<String>,
    }

    #[serde(default)]
    struct Holding for ledger::holders::Holding {
        path: String,
        retained: u64,
        blocks: u64,
        objects: u64,
    }

    #[serde(default)]
    struct Sharers for ledger::holders::Sharers {
        roots: Vec<String>,
        retained: u64,
    }

    struct UnexplainedRange for ledger::UnexplainedRange {
        start: u64,
        end: u64,
        resident: u64,
    }

    struct Overlap for ledger::Overlap {
        start: u64,
        end: u64,
        labels: [String; 2],
    }
}

mirror! {
    /// How a number is known.
    #[derive(Default)]
    #[serde(rename_all = "lowercase")]
    pub enum How for process::How {
        #[default]
        Counted,
        Estimated,
        Guessed,
    }

    /// Why the sizes of a saved map are less than the process's.
    #[serde(rename_all = "snake_case")]
    pub enum Incomplete for ledger::Incomplete {
        NoResidentSizes,
        MissingRows,
        ProportionalSizes,
    }

    /// How a region's pages are shared.
    #[derive(Default)]
    #[serde(rename_all = "kebab-case")]
    pub enum Share for process::Share {
        #[default]
        Private,
        Shared,
        CopyOnWrite,
        Aliased,
        Empty,
    }

    #[derive(Default)]
    #[serde(rename_all = "kebab-case")]
    enum OwnerKind for ledger::owners::Kind {
        #[default]
        Heap,
        NonHeap,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ledger::FindingKind;

    /// The file has every key, and no value is a default. So a key that changed would be lost.
    #[test]
    fn every_key_is_read_and_written_as_before() {
        let ledger = read_ledger(include_str!("golden/ledger.json")).unwrap();
        let written = serde_json::to_string_pretty(&Ledger::of(&ledger)).unwrap();
        expect_test::expect_file!["golden/ledger.json"].assert_eq(&(written + "\n"));
    }

    #[test]
    fn a_finding_without_a_known_kind_is_still_read() {
        for (kind, expected) in [
            (r#""kind": "swap","#, FindingKind::Swap),
            (r#""kind": "of a later release","#, FindingKind::Other),
            ("", FindingKind::Other),
        ] {
            let json =
                format!(r#"{{"findings": [{{{kind} "bytes": 1, "text": "", "remedy": ""}}]}}"#);
            assert_eq!(read_ledger(&json).unwrap().findings[0].kind, expected);
        }
    }
}
