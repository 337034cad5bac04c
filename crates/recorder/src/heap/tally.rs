//! Adds blocks up by site, and knows what each site held at the heap's exact peak.
//!
//! Copying every site at each new peak would cost too much, since a growing heap peaks with every
//! allocation. Peaks are counted instead, and a site that is about to change first checks whether
//! there has been one since it last did. If so, its present state is its state at that peak.

use ptally_store::{Batch, Blocks, HeapChange};

/// The highest that a sum of live bytes has been.
#[derive(Default)]
pub(super) struct Peak {
    live: i64,
    pub size: i64,
    pub ts: u64,
    /// How many times it has been raised.
    pub count: u64,
}

impl Peak {
    #[inline(always)]
    fn add(&mut self, size: i64, now: u64) {
        self.live = self.live.wrapping_add(size);
        if self.live > self.size {
            (self.size, self.ts) = (self.live, now);
            self.count += 1;
        }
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
        size: bytes.round() as i64,
        count: (stands_for + dither) as i64,
        variance: bytes * bytes * (1.0 - 1.0 / stands_for),
    }
}

/// One over the chance that a block of `size` bytes is sampled.
pub(super) fn weight(size: u64, interval: u64) -> f64 {
    -1.0 / (-(size.max(1) as f64) / interval as f64).exp_m1()
}

#[inline(always)]
fn add(sum: &mut Blocks, sign: i64, blocks: Blocks) {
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
    id: u32,
    /// Whether it is in [`Tally::changed`].
    changed: bool,
    /// [`Peak::count`] of the whole tree and of the image when the site last changed.
    peaks_seen: (u64, u64),
    /// What was live before the recent change.
    settled: Blocks,
    /// From the last snapshot to the tree's last peak.
    before_peak: Change,
    at_own_peak: Blocks,
    /// What has been written as gone with the image.
    taken_out: Blocks,
}

/// The sites of one process image.
#[derive(Default)]
pub(super) struct Tally {
    sites: Vec<Site>,
    recent: Vec<Recent>,
    flushes: u64,
    changed: Vec<u32>,
    pub peak: Peak,
    /// Once the image has ended: the tree's [`Peak::count`] then.
    ending: Option<u64>,
}

impl Tally {
    /// Adds the recording's site `id`, and returns its index here.
    pub fn add_site(&mut self, id: u32) -> u32 {
        self.sites.push(Site {
            id,
            ..Site::default()
        });
        self.recent.push(Recent::default());
        self.sites.len() as u32 - 1
    }

    pub fn site_id(&self, index: u32) -> u32 {
        self.sites[index as usize].id
    }

    pub fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    /// The sum of the live blocks.
    pub fn live(&self) -> Blocks {
        let mut sum = Blocks::default();
        (0..self.sites.len()).for_each(|index| add(&mut sum, 1, self.live_at(index)));
        sum
    }

    fn live_at(&self, index: usize) -> Blocks {
        self.recent[index]
            .change
            .added_to(self.sites[index].settled)
    }

    #[inline(always)]
    fn touch(&mut self, index: u32, tree: &Peak) -> &mut Change {
        let epoch = tree.count + self.peak.count + self.flushes + 1;
        if std::mem::replace(&mut self.recent[index as usize].epoch, epoch) != epoch {
            self.wake(index, tree);
        }
        &mut self.recent[index as usize].change
    }

    /// Prepares a site for its first change since a peak or a snapshot.
    #[inline(never)]
    fn wake(&mut self, index: u32, tree: &Peak) {
        let site = &mut self.sites[index as usize];
        if !std::mem::replace(&mut site.changed, true) {
            self.changed.push(index);
        }
        let peaks = (self.ending.unwrap_or(tree.count), self.peak.count);
        site.catch_up(&mut self.recent[index as usize].change, peaks);
    }

    #[inline(always)]
    pub fn allocate(&mut self, index: u32, blocks: Blocks, tree: &mut Peak, now: u64) {
        let change = self.touch(index, tree);
        add(&mut change.allocated, 1, blocks);
        change.samples += 1;
        self.peak.add(blocks.size, now);
        if !self.has_ended() {
            tree.add(blocks.size, now);
        }
    }

    #[inline(always)]
    pub fn free(&mut self, index: u32, blocks: Blocks, tree: &mut Peak) {
        add(&mut self.touch(index, tree).freed, 1, blocks);
        self.peak.live = self.peak.live.wrapping_sub(blocks.size);
        if !self.has_ended() {
            tree.live = tree.live.wrapping_sub(blocks.size);
        }
    }

    /// Takes the image's heap out of the tree's. Its threads' last events still count for it.
    pub fn end(&mut self, tree: &mut Peak) {
        if !self.has_ended() {
            for index in 0..self.sites.len() {
                if self.live_at(index).count != 0 {
                    self.touch(index as u32, tree);
                }
            }
            self.ending = Some(tree.count);
            tree.live = tree.live.wrapping_sub(self.peak.live);
        }
    }

    /// Writes the changes since the last snapshot: those before the tree's peak at `peak_ts`, if
    /// it peaked since, and the others at `ts`.
    pub fn flush(&mut self, tree: &Peak, peak_ts: u64, ts: u64, batch: &mut Batch) {
        // An image that ended before the peak is wholly before it.
        let ended_ts = self
            .ending
            .map(|count| if count == tree.count { ts } else { peak_ts });
        let peaks = (self.ending.unwrap_or(tree.count), self.peak.count);
        self.flushes += 1;
        for index in self.changed.drain(..) {
            let site = &mut self.sites[index as usize];
            let recent = &mut self.recent[index as usize].change;
            site.catch_up(recent, peaks);
            let recent = site.settle(recent);
            site.changed = false;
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
            batch
                .heap_changes
                .extend([before, after].into_iter().filter(|row| !is_empty(row)));
        }
    }

    /// What each site had live at the image's own peak.
    pub fn at_own_peak(&self) -> impl Iterator<Item = (u32, Blocks)> {
        let held = |(index, site): (usize, &Site)| match site.peaks_seen.1 == self.peak.count {
            true => (site.id, site.at_own_peak),
            false => (site.id, self.live_at(index)),
        };
        (self.sites.iter().enumerate().map(held)).filter(|(_, live)| live.size != 0)
    }
}

impl Site {
    /// Takes the `recent` change, and counts it in what is live.
    fn settle(&mut self, recent: &mut Change) -> Change {
        self.settled = recent.added_to(self.settled);
        std::mem::take(recent)
    }

    fn catch_up(&mut self, recent: &mut Change, peaks: (u64, u64)) {
        if self.peaks_seen.0 != peaks.0 {
            let recent = self.settle(recent);
            add(&mut self.before_peak.allocated, 1, recent.allocated);
            add(&mut self.before_peak.freed, 1, recent.freed);
            self.before_peak.samples += recent.samples;
        }
        if self.peaks_seen.1 != peaks.1 {
            self.at_own_peak = recent.added_to(self.settled);
        }
        self.peaks_seen = peaks;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
            (0..6).for_each(|id| _ = images[id / 2].add_site(id as u32));
            let (mut blocks, mut held, mut at_peak) = (Vec::new(), [0; 6], [0; 6]);
            let (mut peaks_flushed, mut peak_ts) = (0, 0);
            for ts in (2..=400).step_by(2) {
                match random(40) {
                    0 => images[random(3)].end(&mut tree),
                    1..16 if !blocks.is_empty() => {
                        let (site, size): (usize, u64) = blocks.swap_remove(random(blocks.len()));
                        images[site / 2].free(site as u32 % 2, weigh(0, size, 0), &mut tree);
                        held[site] -= size as i64;
                    }
                    _ => {
                        let (site, size) = (random(6), 1 + random(100) as u64);
                        images[site / 2].allocate(
                            site as u32 % 2,
                            weigh(0, size, 0),
                            &mut tree,
                            ts,
                        );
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
                live[row.site as usize] += row.allocated.size - row.freed.size;
                until_peak[row.site as usize] +=
                    (row.allocated.size - row.freed.size - row.ended.size)
                        * i64::from(row.ts <= peak_ts);
            }
            assert_eq!((until_peak, live), (at_peak, held), "seed {seed}");
        }
    }
}
