//! The `resident` and `pinned` bytes of the stacks that made a runtime's small objects.
//!
//! An arena goes back only when it is wholly empty, so its objects share all of its free bytes.

use crate::{SampledBlock, SiteId, StackBytes};
use ptally_process::Process;
use ptally_runtimes::Arena;
use rustc_hash::FxHashMap;

/// Adds to `stacks`, which stay sorted, those of `objects`. `arenas` ascend.
pub(crate) fn add_stacks(
    process: &Process,
    objects: &[SampledBlock],
    arenas: &[Arena],
    stacks: &mut Vec<StackBytes>,
) {
    let mut sums: FxHashMap<SiteId, (f64, f64)> = FxHashMap::default();
    for SampledBlock { block, weight } in objects {
        let (resident, pinned) = sums.entry(block.stack).or_default();
        *resident += weight * process.resident_bytes(block.requested_range()) as f64;
        let next = arenas.partition_point(|arena| arena.range.end <= block.address);
        if let Some(arena) = (arenas.get(next)).filter(|arena| arena.range.start <= block.address)
            && arena.used > 0
        {
            *pinned +=
                weight * arena.free as f64 * (block.usable as f64 / arena.used as f64).min(1.0);
        }
    }
    // An estimate from few samples can exceed what there is to pin.
    let held = arenas.iter().filter(|arena| arena.used > 0);
    let (free, estimated): (u64, f64) = (
        held.map(|arena| arena.free).sum(),
        sums.values().map(|(_, pinned)| pinned).sum(),
    );
    let scale = (free as f64 / estimated).min(1.0);
    stacks.extend(
        sums.into_iter()
            .map(|(stack, (resident, pinned))| StackBytes {
                stack,
                resident: resident.round() as u64,
                pinned: (pinned * scale).round() as u64,
                ..StackBytes::default()
            }),
    );
    stacks.sort_unstable_by_key(|bytes| bytes.stack);
}
