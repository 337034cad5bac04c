//! The `resident`, `pinned` and rounded bytes of each allocating stack.

use super::tally::{CELL, Cell, Column, Tally};
use crate::{LiveBlock, LiveSet, SiteId, StackBytes};
use ptally_process::{Address, Process};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::ops::Range;

/// Shares each page's free bytes among its live blocks, in proportion to their bytes on it. A
/// sampled block needs no knowledge of its neighbours for that, so one rule serves both modes.
pub(super) fn measure(
    process: &Process,
    tally: &Tally,
    live_set: LiveSet,
    fragmented: u64,
) -> Vec<StackBytes> {
    let cells_per_page = (process.page_size() / CELL) as usize;
    let pinned_by = |(cell, piece): (usize, Range<Address>)| {
        let page = &tally.cells[cell - cell % cells_per_page..][..cells_per_page];
        let sum = |column: Column| -> f64 {
            page.iter()
                .map(|cell: &Cell| f64::from(cell[column as usize]))
                .sum()
        };
        let own = (piece.end - piece.start - tally.taken_from(cell, &piece)) as f64;
        // An exact recording knows every block's requested bytes; otherwise only sizes are known.
        let live = sum(Column::Live) + sum(Column::Requested);
        match live > 0.0 {
            true => sum(Column::Free) * (own / live).min(1.0),
            false => 0.0,
        }
    };
    let mut stacks: FxHashMap<SiteId, (f64, f64)> = FxHashMap::default();
    let mut add = |block: &LiveBlock, extent: Range<Address>, weight: f64| {
        let (resident, pinned) = stacks.entry(block.stack).or_default();
        *resident += weight * process.resident_bytes(block.requested_range()) as f64;
        *pinned += weight * tally.pieces(extent).map(pinned_by).sum::<f64>();
    };
    match live_set {
        LiveSet::Unknown => {}
        LiveSet::Exact(blocks) => blocks
            .iter()
            .for_each(|b| add(&b, b.requested_range(), 1.0)),
        LiveSet::Sampled { blocks, .. } => {
            blocks
                .iter()
                .for_each(|s| add(&s.block, s.block.usable_range(), s.weight));
        }
    }
    // An estimate from few samples can exceed what the walk found there is to pin.
    let estimated: f64 = stacks.values().map(|(_, pinned)| pinned).sum();
    let scale = if estimated > fragmented as f64 {
        fragmented as f64 / estimated
    } else {
        1.0
    };
    let rounded = |(stack, (resident, pinned)): (SiteId, (f64, f64))| StackBytes {
        stack,
        resident: resident.round() as u64,
        pinned: (pinned * scale).round() as u64,
        ..StackBytes::default()
    };
    let mut stacks: Vec<_> = stacks.into_iter().map(rounded).collect();
    stacks.sort_unstable_by_key(|bytes| bytes.stack);
    stacks
}

/// The stacks whose live blocks are rounded up by the most bytes.
pub(super) fn most_rounded(live_set: LiveSet) -> Vec<(SiteId, u64)> {
    const STACKS_KEPT: usize = 32;
    let mut stacks: FxHashMap<SiteId, f64> = FxHashMap::default();
    let mut add = |block: &LiveBlock, weight: f64| {
        *stacks.entry(block.stack).or_default() +=
            weight * block.usable.saturating_sub(block.requested) as f64;
    };
    match live_set {
        LiveSet::Unknown => {}
        LiveSet::Exact(blocks) => blocks.iter().for_each(|block| add(&block, 1.0)),
        LiveSet::Sampled { blocks, .. } => blocks.iter().for_each(|s| add(&s.block, s.weight)),
    }
    let mut stacks: Vec<_> = stacks
        .into_iter()
        .map(|(stack, bytes)| (stack, bytes as u64))
        .collect();
    stacks.sort_unstable_by_key(|&(stack, bytes)| (Reverse(bytes), stack));
    stacks.truncate(STACKS_KEPT);
    stacks
}
