//! The JSON in a ledger's `detail` and `regions` columns.
//!
//! These types are the stored format, and nothing else uses them. A key may be added if its default
//! is true of older files. Any other change needs a new [`crate::FORMAT_VERSION`], and a step in
//! [`crate::migrations`].

use crate::{Error, migrations};
use ptally_base::{Mirror, mirror};
use ptally_ledger as ledger;
use ptally_process as process;
use std::collections::BTreeMap;

/// What is stored of `ledger` beside its rows of entries and stacks. Its regions are apart.
pub(crate) fn write(ledger: &ledger::Explanation) -> Result<(String, Vec<u8>), Error> {
    let mut detail = Detail::of(ledger);
    let regions = serde_json::to_vec(&std::mem::take(&mut detail.regions))?;
    Ok((serde_json::to_string(&detail)?, regions))
}

/// The ledger of any format so far, without its entries and stacks. Before format 3, `json` had
/// the `regions` too.
pub(crate) fn read(json: &str, regions: Option<&[u8]>) -> Result<ledger::Explanation, Error> {
    let mut detail: Detail = serde_json::from_str(json)?;
    if let Some(regions) = regions {
        detail.regions = serde_json::from_slice(regions)?;
    }
    for finding in detail.findings.iter_mut().filter(|f| f.kind.is_empty()) {
        finding.kind = migrations::kind_of_finding(&finding.text).to_owned();
    }
    Ok(detail.into_model())
}

mirror! {
    #[serde(default)]
    struct Detail for ledger::Explanation {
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
        #[serde(skip_serializing_if = "Vec::is_empty")]
        regions: Vec<MapRegion>,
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
        most_rounded: Vec<(u32, u64)>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        mapped: Vec<(u32, u64)>,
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
        ..(entries, stacks)
    }

    #[serde(default)]
    struct MapRegion for ledger::MapRegion {
        region: Region,
        label: String,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        parts: Vec<MapPart>,
    }

    #[serde(default)]
    struct Region for process::Region {
        start: u64,
        end: u64,
        protection: String,
        max_protection: Option<String>,
        share: Share,
        offset: u64,
        device: u64,
        inode: u64,
        name: String,
        resident: u64,
        proportional: u64,
        dirty: u64,
        anonymous: u64,
        swapped: u64,
        huge: u64,
        hugetlb: u64,
        lazy_free: u64,
        ..(private, tag, owner)
    }

    struct MapPart for ledger::MapPart {
        start: u64,
        end: u64,
        label: String,
        resident: u64,
        swapped: u64,
    }

    struct Finding for ledger::Finding {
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

    #[serde(default)]
    struct OwnerTree for ledger::owners::OwnerTree {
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

    #[serde(default)]
    struct Holders for ledger::holders::Holders {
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
    #[derive(Default)]
    #[serde(rename_all = "lowercase")]
    enum How for process::How {
        #[default]
        Counted,
        Estimated,
        Guessed,
    }

    #[serde(rename_all = "snake_case")]
    enum Incomplete for ledger::Incomplete {
        NoResidentSizes,
        MissingRows,
        ProportionalSizes,
    }

    #[derive(Default)]
    #[serde(rename_all = "kebab-case")]
    enum Share for process::Share {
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
        let ledger = read(include_str!("golden/detail.json"), None).unwrap();
        let written = serde_json::to_string_pretty(&Detail::of(&ledger)).unwrap();
        expect_test::expect_file!["golden/detail.json"].assert_eq(&(written + "\n"));
    }

    #[test]
    fn the_findings_of_format_1_get_their_kinds() {
        let kind_of = |text: &str| {
            let json = format!(
                r#"{{"entries": [], "findings": [{{"bytes": 1, "text": "{text}", "remedy": ""}}]}}"#
            );
            read(&json, None).unwrap().findings[0].kind
        };
        let pinned = "is free in glibc malloc but shares its pages with blocks in use, so no purge returns it";
        assert_eq!(kind_of(pinned), FindingKind::Fragmentation);
        assert_eq!(kind_of("is something new"), FindingKind::Other);
        for (phrase, kind) in migrations::FINDING_PHRASES {
            assert_eq!(String::from(kind_of(phrase)), kind);
        }
    }
}
