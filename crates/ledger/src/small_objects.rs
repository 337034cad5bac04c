//! The `resident` and `pinned` bytes of the stacks that made a runtime's small objects.
//!
//! An arena goes back only when it is wholly empty, so its objects share all of its free bytes.

use crate::{Claims, SampledBlock, SiteId, StackBytes, findings, path};
use ptally_process::Process;
use rustc_hash::FxHashMap;

/// Adds to `stacks`, which stay sorted, those of `objects`, and blames them in the finding about
/// the arenas.
pub(crate) fn add_stacks(
    process: &Process,
    objects: impl Iterator<Item = SampledBlock>,
    claims: &mut Claims,
    stacks: &mut Vec<StackBytes>,
) {
    let arenas = &claims.arenas;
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
    let of_heap = stacks.len();
    stacks.extend(
        sums.into_iter()
            .map(|(stack, (resident, pinned))| StackBytes {
                stack,
                resident: resident.round() as u64,
                pinned: (pinned * scale).round() as u64,
                ..StackBytes::default()
            }),
    );
    let is_in_arenas = |row: &String| path::is_under(row, "runtime/python");
    if let Some(found) = (claims.findings.iter_mut()).find(|f| f.rows.iter().any(is_in_arenas)) {
        found.sites = findings::pinning(&stacks[of_heap..]);
    }
    stacks.sort_unstable_by_key(|bytes| bytes.stack);
}
