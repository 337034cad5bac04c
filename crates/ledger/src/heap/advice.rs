//! The findings about heaps: the allocators' own, and those that the pages' counts give.

use super::rows::Split;
use super::tally::{CELL, Column};
use super::{Allocator, PageTally, by_stack};
use crate::{Explanation, Finding, FindingKind, findings, huge_pages, path};
use ptally_allocators::{Host, Overhead};
use ptally_process::{Process, Remedy};
use std::collections::BTreeSet;

/// Some rounding and some holes are the price of any allocator. These shares of live bytes are more.
const USUAL_ROUNDING_PERCENT: u64 = 12;
const USUAL_HOLES_PERCENT: u64 = 10;
/// A busy thread or two keep this much at hand.
const USUAL_CACHES: u64 = 8 << 20;

/// The rows that an overhead lies in, the likeliest first.
fn rows_of(kind: Overhead) -> &'static [&'static str] {
    use path::{CACHED, FRAGMENTED, METADATA, RELEASABLE};
    match kind {
        // glibc's trim merges the fastbins first.
        Overhead::Releasable | Overhead::Arenas => &[RELEASABLE, CACHED, METADATA, FRAGMENTED],
        Overhead::MmapThreshold | Overhead::ArenaTops | Overhead::Muzzy => {
            &[RELEASABLE, FRAGMENTED]
        }
        Overhead::SmallClassPages => &[RELEASABLE, FRAGMENTED, METADATA],
        Overhead::Fastbins | Overhead::Quarantine => &[CACHED, METADATA],
        Overhead::ThreadCaches | Overhead::RemoteFrees => &[CACHED],
        Overhead::Alignment => &[FRAGMENTED, METADATA],
        Overhead::Padding => &[METADATA],
    }
}

impl PageTally<'_> {
    /// Needs the reconciliation and the stacks' bytes of `explanation`.
    pub(super) fn advise(&mut self, splits: &[Split], explanation: &mut Explanation) {
        let mut pinning = findings::pinning(&explanation.stacks);
        let most_fragmented = splits.iter().map(Split::fragmented).max();
        for (allocator, split) in self.finished.iter().zip(splits) {
            let mut found = allocator.own_findings(split);
            let mut holes = allocator.on_holes(self.process, split, &found);
            if let Some(holes) = holes
                .as_mut()
                .filter(|_| Some(split.fragmented()) == most_fragmented)
            {
                holes.sites = std::mem::take(&mut pinning);
            }
            // A stack to change says more than the number of arenas does.
            let arenas = FindingKind::Allocator(Overhead::Arenas);
            let is_vague = |found: &Finding| found.kind == arenas && found.saves.is_none();
            let has_sites = holes.as_ref().is_some_and(|holes| !holes.sites.is_empty());
            found.retain(|found| !(has_sites && is_vague(found)));
            self.claims.findings.extend(found.into_iter().chain(holes));
        }
        self.on_rounding(explanation);
        if explanation.huge >= findings::least(explanation.rss) {
            self.on_huge_pages(splits);
        }
    }

    fn on_rounding(&mut self, explanation: &mut Explanation) {
        let Some(bridge) = &explanation.reconciliation else {
            return;
        };
        let rounding = (bridge.to_live.iter()).find(|term| term.name == super::coverage::ROUNDING);
        let bytes = rounding.map_or(0, |term| term.bytes.max(0).cast_unsigned());
        if bytes > bridge.requested.unwrap_or(0) / 100 * USUAL_ROUNDING_PERCENT {
            explanation.most_rounded = by_stack::most_rounded(self.live_set);
            let text = "is rounding up to size classes, or to an alignment";
            let remedy = "ask for sizes at or just under a size class, such as a power of two";
            let remedy = Remedy::new(remedy).saving(bytes);
            self.claims.findings.push(Finding {
                sites: explanation.most_rounded.clone(),
                ..Finding::new(
                    FindingKind::Rounding,
                    bytes,
                    &[path::ROUNDING],
                    text,
                    remedy,
                )
            });
        }
    }

    /// Stacks have a finding of their own, and free pages that a purge returns have the purge's.
    fn on_huge_pages(&mut self, splits: &[Split]) {
        let (process, segments) = (self.process, self.claims.settle());
        let (mut rows, mut elsewhere) = (BTreeSet::new(), 0);
        // By allocator: in blocks, and in free pages.
        let mut in_heaps = vec![[0, 0]; splits.len()];
        for (page, bytes) in huge_pages::sample_unused(process) {
            let next = segments.get(segments.partition_point(|s| s.range.end <= page));
            let owner = next
                .filter(|s| s.range.contains(&page))
                .map(|s| self.claims.info(s.owner));
            let row = match owner {
                Some(owner) if path::is_under(&owner.path, "stacks") => continue,
                Some(owner) => match owner
                    .heap
                    .and_then(|heap| in_heaps.get_mut(usize::from(heap)))
                {
                    Some(sums) => {
                        let free_in = |cell: usize| self.tally.cells[cell][Column::Free as usize];
                        let is_free = |(cell, _)| u64::from(free_in(cell)) == CELL;
                        sums[usize::from(self.tally.pieces(page..page + CELL).any(is_free))] +=
                            bytes;
                        continue;
                    }
                    None => Some(owner.path.clone()),
                },
                None => process.region_at(page).map(crate::regions::row_of),
            };
            rows.extend(row);
            elsewhere += bytes;
        }
        let text = "was never written, and is resident only because it shares transparent huge \
                    pages with bytes that were";
        let found = |bytes, rows: &[&str], remedy: Remedy| {
            Finding::new(
                FindingKind::HugePages,
                bytes,
                rows,
                text,
                remedy.saving(bytes),
            )
        };
        for ((allocator, split), [in_blocks, free]) in
            self.finished.iter().zip(splits).zip(in_heaps)
        {
            let purged = allocator.report.predicted_release.unwrap_or(0);
            let bytes = in_blocks + free.min(split.releasable.saturating_sub(purged));
            let setting = allocator.report.without_huge_pages.clone();
            let remedy = setting.unwrap_or_else(|| huge_pages::remedy(process));
            let rows = [path::RELEASABLE, path::LIVE, path::METADATA, path::UNSPLIT];
            self.claims.findings.push(found(bytes, &rows, remedy));
        }
        let rows: Vec<_> = rows.iter().map(String::as_str).collect();
        (self.claims.findings).push(found(elsewhere, &rows, huge_pages::remedy(process)));
    }
}

impl Allocator {
    fn own_findings(&self, split: &Split) -> Vec<Finding> {
        let typed = self.report.findings.iter().filter_map(|found| {
            let (mut bytes, mut remedy) = (found.bytes, found.remedy.clone());
            if matches!(found.kind, Overhead::ThreadCaches | Overhead::RemoteFrees) {
                bytes = Some(bytes.min(split.of(Column::Cached))).filter(|&n| n > USUAL_CACHES)?;
                remedy.saves = remedy.saves.map(|saves| saves.min(split.cached_alone));
            }
            let kind = FindingKind::Allocator(found.kind);
            Some(Finding::new(
                kind,
                bytes,
                rows_of(found.kind),
                &found.text,
                remedy,
            ))
        });
        typed.collect()
    }

    fn on_holes(&self, process: &Process, split: &Split, own: &[Finding]) -> Option<Finding> {
        let alignment = FindingKind::Allocator(Overhead::Alignment);
        // Where only whole chunks go back, a block in use pins the free pages of its chunk too.
        let (bytes, unit, rows): (_, _, &[_]) = match self.report.in_empty_chunks {
            Some(empty) => (
                split.fragmented() + split.releasable.saturating_sub(empty),
                "chunks",
                &[path::FRAGMENTED, path::RELEASABLE],
            ),
            None => (split.fragmented(), "pages", &[path::FRAGMENTED]),
        };
        if bytes < self.totals.live_resident / 100 * USUAL_HOLES_PERCENT
            || bytes < findings::least(0)
            || own.iter().any(|found| found.kind == alignment)
        {
            return None;
        }
        let remedy = match Host::of(process) {
            // Only the jemalloc that comes with it tells which blocks to move.
            Host::Redis
                if self.report.name.starts_with("jemalloc")
                    && process.module("libjemalloc").is_none() =>
            {
                "run `redis-cli CONFIG SET activedefrag yes active-defrag-ignore-bytes 1mb`"
            }
            Host::Redis => {
                "save and restart it, which packs the keys again; this build has no `activedefrag`"
            }
            Host::Python | Host::Ruby | Host::Node => {
                "do the work that makes the short-lived data in a child process; `ptally record` \
                 names what stays on these pages"
            }
            Host::Php => {
                "make the values that stay before or after the short-lived ones, or do that work \
                 in a child process"
            }
            Host::Chromium | Host::Firefox => {
                "new blocks reuse it, and it goes back when the process ends with its last tab"
            }
            Host::Jvm(_) | Host::Nginx | Host::Postgres | Host::Native => {
                "the `pinned` metric of `ptally record` names the stacks that hold these pages; \
                 give their blocks a pool of their own"
            }
        };
        let text = format!(
            "is free in {} but shares its {unit} with blocks in use, so no purge returns it",
            self.report.name
        );
        let remedy = Remedy::new(remedy).saving(bytes);
        Some(Finding::new(
            FindingKind::Fragmentation,
            bytes,
            rows,
            text,
            remedy,
        ))
    }
}
