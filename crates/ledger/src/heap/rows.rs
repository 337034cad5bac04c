//! Turns the pages' counts into the rows under `heap`, and the figures beside them.

use super::tally::{CELL, Cell, Column, reported};
use super::{Allocator, Heap, PagePicture, by_stack, census};
use crate::engine::Rows;
use crate::{
    Claims, Explanation, FRAGMENTATION_REMEDY, HeapSummary, How, LiveSet, ROUNDING_REMEDY,
    Reconciliation, SampledBlock, Term, path,
};

/// The name of the reconciliation's first term.
const ROUNDING: &str = "rounding";

/// Resident bytes by what they are.
#[derive(Clone, Default)]
struct Split {
    columns: [u64; Column::Owned as usize + 1],
    releasable: u64,
    /// Pages on which more was reported than they hold. They count as unsplit.
    contradicted: u64,
}

impl Split {
    fn of(&self, column: Column) -> u64 {
        self.columns[column as usize]
    }

    fn add_page(&mut self, page: &[Cell]) {
        let mut free = 0;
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
        }
        if free == page.len() as u64 * CELL {
            self.releasable += free;
        }
    }

    fn fragmented(&self) -> u64 {
        self.of(Column::Free) - self.releasable
    }

    fn unsplit(&self) -> u64 {
        self.of(Column::Owned) - self.columns[..Column::Owned as usize].iter().sum::<u64>()
    }
}

/// The weighted sums of a sample's bytes, by some measure of a range.
#[derive(Default)]
struct SampleSums {
    requested: f64,
    rounding: f64,
}

impl SampleSums {
    fn new(samples: &[SampledBlock], measure: impl Fn(std::ops::Range<u64>) -> u64) -> Self {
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

impl Heap<'_> {
    /// Adds the heap's rows and side figures, and hands back the claims.
    pub(crate) fn finish(mut self, rows: &mut Rows, explanation: &mut Explanation) -> Claims {
        let resized = self.resized_samples.take();
        let mut heap: Heap = self;
        if let (LiveSet::Sampled { blocks, .. }, Some(resized)) = (&mut heap.live_set, &resized) {
            *blocks = resized;
        }
        heap.conclude(rows, explanation)
    }

    /// Each allocator's resident bytes by use.
    fn splits(&self) -> Vec<Split> {
        let mut splits = vec![Split::default(); self.finished.len()];
        if !self.process.wants_blocks() {
            for (split, allocator) in splits.iter_mut().zip(&self.finished) {
                split.columns[Column::Owned as usize] = allocator.unwalked;
            }
            return splits;
        }
        for page in self
            .tally
            .cells
            .chunks((self.process.page_size() / CELL) as usize)
        {
            if let Some(cell) = page.iter().find(|cell| cell[Column::Owned as usize] > 0) {
                splits[usize::from(cell[Column::Heap as usize])].add_page(page);
            }
        }
        splits
    }

    fn conclude(mut self, rows: &mut Rows, explanation: &mut Explanation) -> Claims {
        let splits = self.splits();
        for (allocator, split) in self.finished.iter().zip(&splits) {
            self.add_rows(split, rows);
            explanation.heaps.push(allocator.summary(split));
        }
        if self.process.wants_blocks() && !self.finished.is_empty() {
            for (allocator, split) in self.finished.iter().zip(&splits) {
                allocator.advise(split, &mut self.claims);
            }
            let counts = self
                .finished
                .iter()
                .map(|allocator| &allocator.totals.counts);
            self.claims
                .censuses
                .extend(census::take(self.process, counts));
            self.relate_to_recording(explanation);
            self.advise_on_rounding(explanation);
            let (resident, page_size) = (self.process.resident(), self.process.page_size());
            explanation.picture = PagePicture::draw(&self.tally.cells, resident, page_size);
        }
        let fragmented = splits.iter().map(Split::fragmented).sum();
        explanation.stacks =
            by_stack::measure(self.process, &self.tally, self.live_set, fragmented);
        self.claims
    }

    fn add_rows(&self, split: &Split, rows: &mut Rows) {
        let live = split.of(Column::Live);
        let live_path = match self.live_set {
            LiveSet::Exact(_) if self.forked => path::INHERITED,
            LiveSet::Exact(_) => path::UNRECORDED,
            _ => path::LIVE,
        };
        match self.shares_of_sample(live) {
            Some([rounding, inherited]) => {
                let [rounding, inherited] = [rounding, inherited].map(|s| (live as f64 * s) as u64);
                let inherited = inherited.min(live);
                let rounding = rounding.min(live - inherited);
                rows.add(
                    path::REQUESTED,
                    live - rounding - inherited,
                    0,
                    How::Estimated,
                );
                rows.add(path::ROUNDING, rounding, 0, How::Estimated);
                rows.add(path::INHERITED, inherited, 0, How::Estimated);
            }
            None => rows.add(live_path, live, 0, How::Counted),
        }
        for (path, bytes) in [
            (path::REQUESTED, split.of(Column::Requested)),
            (path::ROUNDING, split.of(Column::Rounding)),
            (path::CACHED, split.of(Column::Cached)),
            (path::METADATA, split.of(Column::Metadata)),
            (path::RELEASABLE, split.releasable),
            (path::FRAGMENTED, split.fragmented()),
            (path::UNSPLIT, split.unsplit()),
        ] {
            rows.add(path, bytes, 0, How::Counted);
        }
    }

    /// The shares of resident live bytes that are rounding and inherited. A ratio within the sample
    /// is far steadier than the sample's total set against the walk's.
    fn shares_of_sample(&self, live: u64) -> Option<[f64; 2]> {
        let LiveSet::Sampled { blocks, .. } = self.live_set else {
            return None;
        };
        let sums = SampleSums::new(blocks, |range| self.process.resident_bytes(range));
        let total = match self.forked {
            true => sums.total().max(live as f64),
            false => sums.total(),
        };
        (total > 0.0).then(|| [sums.rounding, total - sums.total()].map(|sum| sum / total))
    }

    /// Some rounding is the price of any allocator, so only more than the usual is a finding.
    fn advise_on_rounding(&mut self, explanation: &mut Explanation) {
        const USUAL_PERCENT: u64 = 12;
        let Some(bridge) = &explanation.reconciliation else {
            return;
        };
        let rounding = bridge.to_live.iter().find(|term| term.name == ROUNDING);
        let bytes = rounding.map_or(0, |term| term.bytes.max(0).cast_unsigned());
        if bytes > bridge.requested.unwrap_or(0) / 100 * USUAL_PERCENT {
            explanation.most_rounded = by_stack::most_rounded(self.live_set);
            let text = "is rounding up to size classes, which the allocator counts as in use whether or not it is resident";
            self.claims.finding(bytes, text, ROUNDING_REMEDY);
        }
    }

    /// Begins the reconciliation: from requested bytes to the usable bytes of live blocks.
    fn relate_to_recording(&self, explanation: &mut Explanation) {
        let sum = |part: fn(&Allocator) -> u64| {
            self.finished.iter().map(part).fold(0, u64::saturating_add)
        };
        let live = sum(|allocator| allocator.totals.live);
        let mut bridge = Reconciliation {
            live,
            ..Reconciliation::default()
        };
        let seen = match self.live_set {
            LiveSet::Unknown => None,
            LiveSet::Exact(blocks) => {
                let requested = blocks
                    .iter()
                    .map(|block| block.requested)
                    .fold(0, u64::saturating_add);
                let recorded = sum(|a| a.totals.recorded);
                let inherited = if self.forked {
                    live.saturating_sub(recorded)
                } else {
                    0
                };
                bridge.requested = Some(requested);
                bridge.to_live = vec![
                    Term::between(ROUNDING, requested, recorded),
                    Term::plus("inherited through fork", inherited),
                    Term::between("blocks the hooks did not see", recorded + inherited, live),
                ];
                Some(recorded + inherited)
            }
            LiveSet::Sampled {
                blocks,
                requested,
                standard_error,
            } => {
                let sums = SampleSums::new(blocks, |range| range.end - range.start);
                // One sampled block that is tiny but highly aligned can stand for far too much
                // rounding. The walk bounds it.
                let least_requested = requested.saturating_sub(standard_error.saturating_mul(3));
                let rounding = (sums.rounding as u64).min(live.saturating_sub(least_requested));
                let inherited = if self.forked {
                    live.saturating_sub(requested.saturating_add(rounding))
                } else {
                    0
                };
                let seen = requested.saturating_add(rounding).saturating_add(inherited);
                bridge.requested = Some(requested);
                bridge.standard_error = Some(standard_error);
                bridge.to_live = vec![
                    Term::plus(ROUNDING, rounding),
                    Term::plus("inherited through fork", inherited),
                    Term::between(
                        "sampling error, and blocks the hooks did not see",
                        seen,
                        live,
                    ),
                ];
                Some(seen)
            }
        };
        let share = |seen: u64| (seen as f64 / live as f64).min(1.0);
        explanation.hooks_saw = seen.filter(|_| live > 0).map(share);
        explanation.reconciliation = Some(bridge);
    }
}

impl Allocator {
    fn summary(&self, split: &Split) -> HeapSummary {
        let totals = &self.totals;
        HeapSummary {
            allocator: self.name.clone(),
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
            predicted_release: self.predicted_release.unwrap_or(split.releasable),
            counter: self.counter.clone(),
        }
    }

    fn advise(&self, split: &Split, claims: &mut Claims) {
        let name = &self.name;
        if let Some(remedy) = &self.release_remedy {
            let bytes = self.predicted_release.unwrap_or(split.releasable);
            claims.finding(
                bytes,
                format!("is free in {name} and could go back to the kernel"),
                remedy,
            );
        }
        claims.finding(
            split.fragmented(),
            format!(
                "is free in {name} but shares its pages with blocks in use, so no purge returns it"
            ),
            FRAGMENTATION_REMEDY,
        );
        if split.contradicted > 0 {
            claims.note(format!(
                "{name}: blocks overlapped on {} bytes of pages, which are counted as heap/unsplit",
                split.contradicted
            ));
        }
    }
}
