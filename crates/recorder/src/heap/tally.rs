//! Adds blocks up by site, and knows what each site held at the heap's peak.
//!
//! Copying every site at each new peak would cost too much, since a growing heap peaks with every
//! allocation. Peaks are counted instead, and a site that is about to change first checks whether
//! there has been one since it last did. If so, its present state is its state at that peak.

use super::blocks::Block;
use super::holdings::When;
use super::peak::{Draw, Peak};
use ptally_ledger::SiteId;
use ptally_ledger::carry::Held;
use ptally_store::{Batch, Blocks, HeapChange};

/// Some blocks, as they are counted.
#[derive(Clone, Copy)]
pub(super) struct Weighed {
    pub blocks: Blocks,
    pub draw: Draw,
    /// The bytes that the allocator added to one, plus one; 0 if unknown.
    pub added: u32,
}

impl Weighed {
    #[inline(always)]
    pub fn block(address: u64, block: Block, interval: u64) -> Self {
        Self {
            blocks: weigh(address, block.size, interval),
            draw: draw(address, interval),
            added: block.added,
        }
    }
}

/// Deals a sample to halves at random, yet alike when it is allocated and freed.
#[inline(always)]
pub(super) fn draw(address: u64, interval: u64) -> Draw {
    let mix = |bits: u64| (bits ^ bits >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    match interval {
        0 => Draw::Exact,
        _ => Draw::Sample((mix(mix(address)) >> 48) as u16),
    }
}

/// What a block of `size` bytes at `address` stands for. An `interval` of 0 means itself.
#[inline(always)]
pub(super) fn weigh(address: u64, size: u64, interval: u64) -> Blocks {
    if interval == 0 {
        return Blocks {
            size: size as i64,
            count: 1,
            // Adding this zero changes no number, not even 0.0, so the compiler leaves it out.
            variance: -0.0,
        };
    }
    let stands_for = weight(size, interval);
    let bytes = size as f64 * stands_for;
    // Rounding to the nearest would bias every block of a size the same way. This rounds up or
    // down at random, yet alike when the block is allocated and freed.
    let dither = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as f64 / f64::from(1 << 24);
    Blocks {
        size: (bytes + 0.5) as i64,
        count: (stands_for + dither) as i64,
        variance: bytes * bytes * (1.0 - 1.0 / stands_for),
    }
}

/// One over the chance that a block of `size` bytes is sampled.
pub(super) fn weight(size: u64, interval: u64) -> f64 {
    let (size, interval) = (size.max(1) as f64, interval as f64);
    match size / interval {
        // The start of its series, which for most blocks is as exact and far quicker.
        part @ ..0.0625 => interval / size + 0.5 + part * (1.0 / 12.0 - part * part / 720.0),
        part => -1.0 / (-part).exp_m1(),
    }
}

#[inline(always)]
pub(super) fn add(sum: &mut Blocks, sign: i64, blocks: Blocks) {
    sum.size = sum.size.wrapping_add(sign.wrapping_mul(blocks.size));
    sum.count = sum.count.wrapping_add(sign.wrapping_mul(blocks.count));
    sum.variance += sign as f64 * blocks.variance;
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Change {
    allocated: Blocks,
    freed: Blocks,
    samples: u64,
}

impl Change {
    fn added_to(&self, mut live: Blocks) -> Blocks {
        add(&mut live, 1, self.allocated);
        add(&mut live, -1, self.freed);
        live
    }
}

/// The part of a site that every block changes, in one cache line.
#[derive(Default)]
#[repr(C, align(64))]
struct Recent {
    /// Since the last snapshot or the tree's last peak, whichever is later.
    change: Change,
    /// How many peaks and snapshots there had been when the site last changed, plus one.
    epoch: u64,
}

#[derive(Default)]
struct Site {
    id: SiteId,
    /// Whether it is in [`Tally::changed`].
    changed: bool,
    /// Its blocks were allocated by an ancestor, which has ended.
    inherited: bool,
    /// They are CPython's small objects.
    is_in_arenas: bool,
    /// The counts when the site last changed.
    peaks_seen: Counts,
    /// What was live before the recent change.
    settled: Blocks,
    /// From the last snapshot to the tree's last peak.
    before_peak: Change,
    at_own_peak: Blocks,
    /// The size and count of what was live at the window's high.
    at_window_high: (i64, i64),
    /// The mean of what the allocator added to some recent blocks.
    rounding: Option<f32>,
    /// What has been written as gone with the image.
    taken_out: Blocks,
}

/// How many times each kind of peak has been set.
#[derive(Clone, Copy, Default)]
struct Counts {
    tree: u64,
    own: u64,
    window: u64,
}

/// The heap's high in a short span of time, in which RSS may have peaked.
#[derive(Default)]
struct Window {
    high: i64,
    /// Only a heap larger than this is a new high, so that most blocks set none.
    next_high: i64,
    ts: Option<u64>,
    count: u64,
}

/// The sites of one process image.
#[derive(Default)]
pub(super) struct Tally {
    sites: Vec<Site>,
    recent: Vec<Recent>,
    /// By site: it is known to hold nothing, now or at the window's high. Most are so.
    is_empty: Vec<bool>,
    /// How many snapshots and highs of the window there have been.
    moments: u64,
    window: Window,
    changed: Vec<u32>,
    pub peak: Peak,
    /// Once the image has ended: the tree's [`Peak::count`] then.
    ending: Option<u64>,
}

impl Tally {
    /// Adds the recording's site `id`, and returns its index here.
    pub fn add_site(&mut self, id: SiteId) -> u32 {
        self.sites.push(Site {
            id,
            ..Site::default()
        });
        self.recent.push(Recent::default());
        self.is_empty.push(true);
        self.sites.len() as u32 - 1
    }

    /// As [`Self::add_site`], for blocks that count toward peaks but were not allocated here.
    pub fn add_inherited_site(&mut self, id: SiteId) -> u32 {
        let index = self.add_site(id);
        self.sites[index as usize].inherited = true;
        index
    }

    /// Notes that a site's blocks are CPython's small objects.
    pub fn set_in_arenas(&mut self, index: u32) {
        self.sites[index as usize].is_in_arenas = true;
    }

    pub fn is_in_arenas(&self, index: u32) -> bool {
        self.sites[index as usize].is_in_arenas
    }

    pub fn site_id(&self, index: u32) -> SiteId {
        self.sites[index as usize].id
    }

    pub fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    /// The sum of the live blocks that the image allocated, but for small objects.
    pub fn live(&self) -> Blocks {
        let mut sum = Blocks::default();
        let in_heap = self
            .own_live()
            .filter(|&(index, _)| !self.is_in_arenas(index));
        in_heap.for_each(|(_, live)| add(&mut sum, 1, live));
        sum
    }

    /// The same by each site's index.
    pub fn own_live(&self) -> impl Iterator<Item = (u32, Blocks)> {
        self.in_use()
            .map(|index| (index, self.live_at(index)))
            .filter(|&(index, live)| live.count != 0 && !self.sites[index].inherited)
            .map(|(index, live)| (index as u32, live))
    }

    /// The indexes of the sites that may hold something.
    fn in_use(&self) -> impl Iterator<Item = usize> {
        (0..self.sites.len()).filter(|&index| !self.is_empty[index])
    }

    /// What each site held at a moment.
    pub fn held(&self, when: When) -> impl Iterator<Item = Held> {
        let held = move |index: usize| {
            let site = &self.sites[index];
            let (size, count) = match when {
                When::WindowHigh if site.peaks_seen.window == self.window.count => {
                    site.at_window_high
                }
                _ => (self.live_at(index).size, self.live_at(index).count),
            };
            (size > 0 && !site.inherited).then(|| Held {
                stack: site.id,
                requested: size as u64,
                blocks: count.max(0) as u64,
                rounding: site.rounding.unwrap_or(0.0).round() as u64,
                are_small_objects: site.is_in_arenas,
            })
        };
        self.in_use().filter_map(held)
    }

    /// Makes the present the window's high.
    #[inline(never)]
    pub fn mark_window(&mut self, now: u64) {
        const LEAST_STEP: i64 = 64 << 10;
        let live = self.peak.live;
        self.window = Window {
            high: live,
            next_high: live.saturating_add((live / 256).max(LEAST_STEP)),
            ts: Some(now),
            count: self.window.count + 1,
        };
        self.moments += 1;
    }

    /// How far the heap is below the window's high.
    pub fn fall(&self) -> u64 {
        self.window.high.saturating_sub(self.peak.live).max(0) as u64
    }

    pub fn window_ts(&self) -> Option<u64> {
        self.window.ts
    }

    fn counts(&self, tree: &Peak) -> Counts {
        Counts {
            tree: self.ending.unwrap_or(tree.count),
            own: self.peak.count,
            window: self.window.count,
        }
    }

    fn live_at(&self, index: usize) -> Blocks {
        self.recent[index]
            .change
            .added_to(self.sites[index].settled)
    }

    #[inline(always)]
    fn touch(&mut self, index: u32, added: u32, tree: &Peak) -> &mut Change {
        let epoch = tree.count + self.peak.count + self.moments + 1;
        if std::mem::replace(&mut self.recent[index as usize].epoch, epoch) != epoch {
            self.wake(index, added, tree);
        }
        &mut self.recent[index as usize].change
    }

    /// Prepares a site for its first change since a peak or a snapshot.
    #[inline(never)]
    fn wake(&mut self, index: u32, added: u32, tree: &Peak) {
        let counts = self.counts(tree);
        let site = &mut self.sites[index as usize];
        if !std::mem::replace(&mut site.changed, true) {
            self.changed.push(index);
            self.is_empty[index as usize] = false;
        }
        if let Some(added) = added.checked_sub(1) {
            let mean = site.rounding.get_or_insert(added as f32);
            *mean += (added as f32 - *mean) / 32.0;
        }
        site.catch_up(&mut self.recent[index as usize].change, counts);
    }

    #[inline(always)]
    pub fn allocate(&mut self, index: u32, what: Weighed, tree: &mut Peak, now: u64) {
        let change = self.touch(index, what.added, tree);
        add(&mut change.allocated, 1, what.blocks);
        change.samples += 1;
        self.peak.allocate(what.blocks, what.draw, now);
        if self.peak.live > self.window.next_high {
            self.mark_window(now);
        }
        if !self.has_ended() {
            tree.allocate(what.blocks, what.draw, now);
        }
    }

    #[inline(always)]
    pub fn free(&mut self, index: u32, what: Weighed, tree: &mut Peak) {
        add(&mut self.touch(index, 0, tree).freed, 1, what.blocks);
        self.peak.free(what.blocks, what.draw);
        if !self.has_ended() {
            tree.free(what.blocks, what.draw);
        }
    }

    /// Takes the image's heap out of the tree's. Its threads' last events still count for it.
    pub fn end(&mut self, tree: &mut Peak, now: u64) {
        if !self.has_ended() {
            self.peak.prefer_end(now);
            tree.prefer_end(now);
            for index in 0..self.sites.len() {
                let live = self.live_at(index);
                if (live.size, live.count) != (0, 0) {
                    self.touch(index as u32, 0, tree);
                }
            }
            self.ending = Some(tree.count);
            tree.remove(&self.peak);
        }
    }

    /// Writes the changes since the last snapshot: those before the tree's peak at `peak_ts`, if
    /// it peaked since, and the others at `ts`.
    pub fn flush(&mut self, tree: &Peak, peak_ts: u64, ts: u64, batch: &mut Batch) {
        // An image that ended before the peak is wholly before it.
        let ended_ts = self
            .ending
            .map(|count| if count == tree.count { ts } else { peak_ts });
        let counts = self.counts(tree);
        self.moments += 1;
        for index in self.changed.drain(..) {
            let site = &mut self.sites[index as usize];
            let recent = &mut self.recent[index as usize].change;
            site.catch_up(recent, counts);
            let recent = site.settle(recent);
            site.changed = false;
            self.is_empty[index as usize] =
                (site.settled.size, site.settled.count, site.at_window_high.0) == (0, 0, 0);
            let row = |ts,
                       Change {
                           allocated,
                           freed,
                           samples,
                       }| HeapChange {
                ts,
                site: site.id,
                allocated,
                freed,
                samples,
                ended: Blocks::default(),
            };
            let rows = [
                row(peak_ts, site.before_peak),
                row(ended_ts.unwrap_or(ts), recent),
            ];
            site.before_peak = Change::default();
            let [before, mut after] = rows;
            if ended_ts.is_some() {
                // Whatever is live now and has not been taken out yet.
                after.ended = site.settled;
                add(&mut after.ended, -1, site.taken_out);
                site.taken_out = site.settled;
            }
            let is_empty = |row: &HeapChange| {
                row.samples == 0 && row.freed.count == 0 && row.ended == Blocks::default()
            };
            let rows = [before, after].map(|row| match site.inherited {
                true => as_inherited(row),
                false => row,
            });
            batch
                .heap_changes
                .extend(rows.into_iter().filter(|row| !is_empty(row)));
        }
    }

    /// What each site had live at the image's own peak.
    pub fn at_own_peak(&self) -> impl Iterator<Item = (SiteId, Blocks)> {
        let held = |(index, site): (usize, &Site)| match site.peaks_seen.own == self.peak.count {
            true => (site.id, site.at_own_peak),
            false => (site.id, self.live_at(index)),
        };
        (self.sites.iter().enumerate().map(held)).filter(|(_, live)| live.size != 0)
    }
}

/// The row for blocks that ended with their image and come back in a child: neither `allocated`
/// nor `live` counts them again.
fn as_inherited(mut row: HeapChange) -> HeapChange {
    add(&mut row.ended, -1, std::mem::take(&mut row.allocated));
    add(&mut row.ended, 1, std::mem::take(&mut row.freed));
    HeapChange { samples: 0, ..row }
}

impl Site {
    /// Takes the `recent` change, and counts it in what is live.
    fn settle(&mut self, recent: &mut Change) -> Change {
        self.settled = recent.added_to(self.settled);
        std::mem::take(recent)
    }

    fn catch_up(&mut self, recent: &mut Change, peaks: Counts) {
        if self.peaks_seen.tree != peaks.tree {
            let recent = self.settle(recent);
            add(&mut self.before_peak.allocated, 1, recent.allocated);
            add(&mut self.before_peak.freed, 1, recent.freed);
            self.before_peak.samples += recent.samples;
        }
        let live = recent.added_to(self.settled);
        if self.peaks_seen.own != peaks.own {
            self.at_own_peak = live;
        }
        if self.peaks_seen.window != peaks.window {
            self.at_window_high = (live.size, live.count);
        }
        self.peaks_seen = peaks;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exact(size: u64) -> Weighed {
        let (site, added) = (0, 9);
        Weighed::block(0, Block { size, site, added }, 0)
    }

    #[test]
    fn a_weight_is_one_over_the_chance_of_a_sample() {
        for size in [1, 24, 2047, 2048, 40_000, 1 << 30] {
            let chance = -(-(size as f64) / 32768.0).exp_m1();
            assert!((weight(size, 32768) * chance - 1.0).abs() < 1e-11, "{size}");
        }
    }

    #[test]
    fn a_window_remembers_its_own_high_below_the_peak() {
        let (mut tree, mut tally) = (Peak::default(), Tally::default());
        (0..2).for_each(|id| _ = tally.add_site(SiteId(id)));
        let mut burst = |tally: &mut Tally, site, size| {
            tally.allocate(site, exact(size), &mut tree, 0);
            tally.free(site, exact(size), &mut tree);
        };
        burst(&mut tally, 0, 9 << 20);
        tally.mark_window(0);
        burst(&mut tally, 1, 5 << 20);
        burst(&mut tally, 0, 1 << 20);
        let held = Held {
            stack: SiteId(1),
            requested: 5 << 20,
            blocks: 1,
            rounding: 8,
            are_small_objects: false,
        };
        assert_eq!(tally.held(When::WindowHigh).collect::<Vec<_>>(), [held]);
        assert_eq!(tally.held(When::Now).count(), 0);
    }

    /// Seeded runs of three images are checked against sums kept the slow, plain way.
    #[test]
    fn the_rows_give_each_sites_share_of_the_trees_peak() {
        for seed in 1..200_u64 {
            let mut state = seed;
            let mut random = |below: usize| {
                state = state
                    .wrapping_mul(6_364_136_223_846_793_005)
                    .wrapping_add(1);
                (state >> 33) as usize % below
            };
            let (mut tree, mut batch, mut images) = (
                Peak::default(),
                Batch::default(),
                [(); 3].map(|()| Tally::default()),
            );
            (0..6).for_each(|id| _ = images[id / 2].add_site(SiteId(id as u32)));
            let (mut blocks, mut held, mut at_peak) = (Vec::new(), [0; 6], [0; 6]);
            let (mut peaks_flushed, mut peak_ts) = (0, 0);
            for ts in (2..=400).step_by(2) {
                match random(40) {
                    0 => images[random(3)].end(&mut tree, ts),
                    1..16 if !blocks.is_empty() => {
                        let (site, size): (usize, u64) = blocks.swap_remove(random(blocks.len()));
                        images[site / 2].free(site as u32 % 2, exact(size), &mut tree);
                        held[site] -= size as i64;
                    }
                    _ => {
                        let (site, size) = (random(6), 1 + random(100) as u64);
                        images[site / 2].allocate(site as u32 % 2, exact(size), &mut tree, ts);
                        held[site] += size as i64;
                        blocks.push((site, size));
                    }
                }
                let counting: [i64; 6] = std::array::from_fn(|site| {
                    if images[site / 2].has_ended() {
                        0
                    } else {
                        held[site]
                    }
                });
                if counting.iter().sum::<i64>() > at_peak.iter().sum() {
                    at_peak = counting;
                }
                if ts % 50 == 0 {
                    let peaked = std::mem::replace(&mut peaks_flushed, tree.count) != tree.count;
                    peak_ts = if peaked { ts - 1 } else { peak_ts };
                    images.iter_mut().for_each(|image| {
                        image.flush(&tree, if peaked { peak_ts } else { ts }, ts, &mut batch)
                    });
                }
            }
            let (mut until_peak, mut live) = ([0; 6], [0; 6]);
            for row in &batch.heap_changes {
                live[row.site.index()] += row.allocated.size - row.freed.size;
                until_peak[row.site.index()] +=
                    (row.allocated.size - row.freed.size - row.ended.size)
                        * i64::from(row.ts <= peak_ts);
            }
            assert_eq!((until_peak, live), (at_peak, held), "seed {seed}");
        }
    }
}
