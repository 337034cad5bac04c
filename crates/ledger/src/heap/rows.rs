//! Turns the pages' counts into the rows under `heap`, and the figures beside them.

use super::coverage::{Comparison, Unmatched};
use super::tally::{CELL, Cell, Column, reported};
use super::{Allocator, PagePicture, PageTally, by_stack, census};
use crate::engine::Rows;
use crate::{Claims, Explanation, HeapSummary, LiveSet, SampledBlock, path};
use ptally_process::{Address, How};

/// Resident bytes by what they are.
#[derive(Clone, Default)]
pub(super) struct Split {
    columns: [u64; Column::Owned as usize + 1],
    pub releasable: u64,
    /// Cached bytes on pages that no live block pins.
    pub cached_alone: u64,
    /// Pages on which more was reported than they hold. They count as unsplit.
    contradicted: u64,
}

impl Split {
    pub fn of(&self, column: Column) -> u64 {
        self.columns[column as usize]
    }

    fn add_page(&mut self, page: &[Cell]) {
        let (mut free, mut cached, mut live) = (0, 0, 0);
        for cell in page {
            let owned = u64::from(cell[Column::Owned as usize]);
            if reported(cell) > owned {
                self.columns[Column::Owned as usize] += owned;
                self.contradicted += owned;
                continue;
            }
            for (sum, &bytes) in self.columns.iter_mut().zip(cell) {
                *sum += u64::from(bytes);
            }
            free += u64::from(cell[Column::Free as usize]);
            cached += u64::from(cell[Column::Cached as usize]);
            live |= cell[Column::Live as usize] | cell[Column::Requested as usize];
        }
        if live == 0 {
            self.cached_alone += cached;
        }
        if free == page.len() as u64 * CELL {
            self.releasable += free;
        }
    }

    pub fn fragmented(&self) -> u64 {
        self.of(Column::Free) - self.releasable
    }

    fn unsplit(&self) -> u64 {
        self.of(Column::Owned) - self.columns[..Column::Owned as usize].iter().sum::<u64>()
    }

    /// The rows beside `heap/live`.
    fn other_rows(&self) -> [(&'static str, u64); 5] {
        [
            (path::CACHED, self.of(Column::Cached)),
            (path::METADATA, self.of(Column::Metadata)),
            (path::RELEASABLE, self.releasable),
            (path::FRAGMENTED, self.fragmented()),
            (path::UNSPLIT, self.unsplit()),
        ]
    }

    /// Takes these for the bytes on shared pages. Of the live blocks that are not told apart,
    /// the inherited ones are the likeliest to be shared.
    fn mark_shared(&self, rows: &mut Rows) {
        use path::{INHERITED, LIVE, REQUESTED, ROUNDING, UNRECORDED};
        rows.mark_shared(&[REQUESTED], self.of(Column::Requested));
        rows.mark_shared(&[ROUNDING], self.of(Column::Rounding));
        let any = [INHERITED, LIVE, UNRECORDED, REQUESTED, ROUNDING];
        rows.mark_shared(&any, self.of(Column::Live));
        for (path, bytes) in self.other_rows() {
            rows.mark_shared(&[path], bytes);
        }
    }
}

/// The weighted sums of a sample's bytes, by some measure of a range.
#[derive(Default)]
struct SampleSums {
    requested: f64,
    rounding: f64,
}

impl SampleSums {
    fn new(samples: &[SampledBlock], measure: impl Fn(std::ops::Range<Address>) -> u64) -> Self {
        let mut sums = Self::default();
        for SampledBlock { block, weight } in samples {
            let usable = weight * measure(block.usable_range()) as f64;
            let requested = weight * measure(block.requested_range()) as f64;
            sums.requested += requested;
            sums.rounding += usable - requested;
        }
        sums
    }

    fn total(&self) -> f64 {
        self.requested + self.rounding
    }
}

impl PageTally<'_> {
    /// Adds the heap's rows and side figures, and hands back the claims.
    pub(crate) fn add_rows(mut self, rows: &mut Rows, explanation: &mut Explanation) -> Claims {
        let resized = self.resized_samples.take();
        let mut heap: PageTally = self;
        if let (LiveSet::Sampled { blocks, .. }, Some(resized)) = (&mut heap.live_set, &resized) {
            *blocks = resized;
        }
        heap.conclude(rows, explanation)
    }

    /// Each allocator's resident bytes by use.
    fn splits(&self) -> Vec<Split> {
        let all = std::iter::once(&self.tally.cells[..]);
        self.splits_of(all, |allocator| allocator.unwalked)
    }

    /// The same, of the pages that other processes map too.
    fn shared_splits(&self) -> Vec<Split> {
        let cell_at = |address| (self.process.resident().bytes_below(address) / CELL) as usize;
        let runs = self.process.shared().iter();
        let cells = runs.map(|run| &self.tally.cells[cell_at(run.start)..cell_at(run.end)]);
        self.splits_of(cells, |allocator| allocator.unwalked_shared)
    }

    fn splits_of<'c>(
        &self,
        runs: impl Iterator<Item = &'c [Cell]>,
        unwalked: fn(&Allocator) -> u64,
    ) -> Vec<Split> {
        let mut splits = vec![Split::default(); self.finished.len()];
        if !self.process.wants_blocks() {
            for (split, allocator) in splits.iter_mut().zip(&self.finished) {
                split.columns[Column::Owned as usize] = unwalked(allocator);
            }
            return splits;
        }
        for page in runs.flat_map(|run| run.chunks((self.process.page_size() / CELL) as usize)) {
            if let Some(cell) = page.iter().find(|cell| cell[Column::Owned as usize] > 0) {
                splits[usize::from(cell[Column::Heap as usize])].add_page(page);
            }
        }
        splits
    }

    fn conclude(mut self, rows: &mut Rows, explanation: &mut Explanation) -> Claims {
        let splits = self.splits();
        self.place_samples();
        let comparison = self.compare();
        let is_recorded = !matches!(self.live_set, LiveSet::Unknown);
        for (index, (allocator, split)) in self.finished.iter().zip(&splits).enumerate() {
            self.add_live_rows(index, split, &comparison, rows);
            for (path, bytes) in split.other_rows() {
                rows.add(path, bytes, 0, How::Counted);
            }
            let mut summary = allocator.summary(split);
            summary.unseen = match allocator.is_hooked() {
                _ if !is_recorded => 0,
                true => comparison.heaps[index].unseen,
                false => summary.live.saturating_add(split.unsplit()),
            };
            explanation.heaps.push(summary);
        }
        let shared = self.shared_splits();
        shared.iter().for_each(|split| split.mark_shared(rows));
        if self.process.wants_blocks() && !self.finished.is_empty() {
            for (allocator, split) in self.finished.iter().zip(&splits) {
                allocator.note_overlaps(split, &mut self.claims);
            }
            let counts = self
                .finished
                .iter()
                .map(|allocator| &allocator.totals.counts);
            let censuses = census::take(self.process, counts).into_iter();
            (self.claims.censuses).extend(censuses.map(|census| (crate::path::LIVE, census)));
            explanation.reconciliation = Some(self.reconcile(&comparison));
            if is_recorded {
                let unseen = explanation.heaps.iter().map(|heap| heap.unseen);
                let coverage = self.coverage(&comparison, unseen.fold(0, u64::saturating_add));
                (explanation.hooks, explanation.hooks_saw) = (Some(coverage), coverage.share());
            }
            let (resident, page_size) = (self.process.resident(), self.process.page_size());
            explanation.picture = PagePicture::draw(&self.tally.cells, resident, page_size);
        }
        let fragmented = splits.iter().map(Split::fragmented).sum();
        explanation.stacks =
            by_stack::measure(self.process, &self.tally, self.live_set, fragmented);
        if self.process.wants_blocks() {
            self.advise(&splits, explanation);
        }
        self.claims
    }

    /// Adds the rows of one allocator under `heap/live`.
    fn add_live_rows(&self, index: usize, split: &Split, comparison: &Comparison, rows: &mut Rows) {
        let (allocator, unmatched) = (&self.finished[index], &comparison.heaps[index]);
        let mut add = |path, bytes, how| rows.add(path, bytes, 0, how);
        let live = split.of(Column::Live);
        let part_of = |bytes: u64, share: f64| ((bytes as f64 * share) as u64).min(bytes);
        match self.live_set {
            LiveSet::Unknown => add(path::LIVE, live, How::Counted),
            _ if !allocator.is_hooked() => add(path::UNRECORDED, live, How::Counted),
            LiveSet::Exact(_) => {
                // The blocks that took the place of recorded ones are taken to be like them.
                let all = unmatched.unseen + unmatched.inherited + unmatched.unsettled();
                let replaced = part_of(live, unmatched.replaced as f64 / all.max(1) as f64);
                let rounding = part_of(replaced, comparison.gone.share_of_rounding());
                let how = match unmatched.unsettled() {
                    0 => How::Counted,
                    _ => How::Estimated,
                };
                let rest = self.older.unwrap_or(path::UNRECORDED);
                let requested = split.of(Column::Requested) + replaced - rounding;
                add(path::REQUESTED, requested, how);
                add(path::ROUNDING, split.of(Column::Rounding) + rounding, how);
                add(rest, live - replaced, how);
            }
            LiveSet::Sampled { .. } => {
                let unseen = unmatched.unseen as f64 / allocator.totals.live.max(1) as f64;
                let unrecorded = part_of(live, unseen);
                let live = live - unrecorded;
                let has_unseen = |heap: &Unmatched| heap.unseen > 0;
                let shares = (self.shares_of_sample(live)).or(comparison
                    .heaps
                    .iter()
                    .any(has_unseen)
                    .then_some([0.0; 2]));
                let Some([rounding, inherited]) = shares else {
                    return add(path::LIVE, live, How::Counted);
                };
                let inherited = part_of(live, inherited);
                let rounding = part_of(live, rounding).min(live - inherited);
                add(path::REQUESTED, live - rounding - inherited, How::Estimated);
                add(path::ROUNDING, rounding, How::Estimated);
                add(
                    self.older.unwrap_or(path::INHERITED),
                    inherited,
                    How::Estimated,
                );
                add(path::UNRECORDED, unrecorded, How::Estimated);
            }
        }
    }

    /// The shares of resident live bytes that are rounding and inherited. A ratio within the sample
    /// is far steadier than the sample's total set against the walk's.
    fn shares_of_sample(&self, live: u64) -> Option<[f64; 2]> {
        let LiveSet::Sampled { blocks, .. } = self.live_set else {
            return None;
        };
        let sums = SampleSums::new(blocks, |range| self.process.resident_bytes(range));
        let total = match self.older.is_some() {
            true => {
                sums.total() + (live as f64 - sums.total()).clamp(0.0, self.most_inherited as f64)
            }
            false => sums.total(),
        };
        (total > 0.0).then(|| [sums.rounding, total - sums.total()].map(|sum| sum / total))
    }
}

impl Allocator {
    fn summary(&self, split: &Split) -> HeapSummary {
        let totals = &self.totals;
        HeapSummary {
            allocator: self.report.name.clone(),
            resident: split.of(Column::Owned),
            live_blocks: totals.live_blocks,
            live: totals.live,
            not_resident: totals
                .live
                .saturating_sub(totals.live_resident + totals.moved),
            moved: totals.moved,
            cached: totals.cached,
            free: totals.free,
            releasable: split.releasable,
            predicted_release: self.report.predicted_release.unwrap_or(split.releasable),
            counter: self.report.counter.clone(),
            unseen: 0,
            eludes_hooks: self.report.eludes_hooks,
        }
    }

    fn note_overlaps(&self, split: &Split, claims: &mut Claims) {
        let name = &self.report.name;
        if split.contradicted > 0 {
            claims.note(format!(
                "{name}: blocks overlapped on {} bytes of pages, which are counted as heap/unsplit",
                split.contradicted
            ));
        }
    }
}
