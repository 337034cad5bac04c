//! Finds room in a program: for the agent, and for stubs near the functions that they serve.

use super::detour::{Destination, Detour, Place, REACH, Stub, VENEER_BYTES};
use super::image::GRAIN;
use ptally_process::Region;
use std::ops::Range;

/// The executable bytes that are still free, best first.
#[derive(Clone, Default)]
pub struct Space(pub Vec<Range<u64>>);

impl Space {
    /// Takes `bytes`, within a jump of `near` if that is given.
    pub fn take(&mut self, bytes: usize, near: Option<u64>) -> Option<u64> {
        self.0.iter_mut().find_map(|free| {
            let start = free.start.next_multiple_of(8);
            let is_near = near.is_none_or(|near| near.abs_diff(start) < REACH);
            (is_near && start + bytes as u64 <= free.end).then(|| {
                free.start = start + bytes as u64;
                start
            })
        })
    }

    /// Takes room for the stub of the function at `entry`.
    pub fn stub(&mut self, detour: &Detour, entry: u64, destination: Destination) -> Option<Stub> {
        let size = |veneer| {
            let address = entry & !7;
            Some(
                detour.stub(Place { address, veneer }, destination)?.code[0]
                    .1
                    .len(),
            )
        };
        if let Some(address) = self.take(size(None)?, Some(entry)) {
            return detour.stub(address.into(), destination);
        }
        let mut rest = self.clone();
        let veneer = Some(rest.take(VENEER_BYTES, Some(entry))?);
        let address = rest.take(size(veneer)?, None)?;
        let stub = detour.stub(Place { address, veneer }, destination)?;
        *self = rest;
        Some(stub)
    }
}

/// The unmapped ranges, each with the region below it.
fn gaps(regions: &[Region]) -> impl Iterator<Item = (Range<u64>, Option<&Region>)> {
    const LOWEST: u64 = 1 << 20;
    let below = [None].into_iter().chain(regions.iter().map(Some));
    let gaps = below.zip(regions).map(|(below, above)| {
        let start = below.map_or(0, |below| below.end.0).max(LOWEST);
        (
            start.next_multiple_of(GRAIN)..above.start.0 / GRAIN * GRAIN,
            below,
        )
    });
    gaps.filter(|(gap, _)| !gap.is_empty() && gap.end < 1 << 48)
}

/// The middle of the largest gap, which neither the heap nor other mappings will soon grow to.
pub fn far_from_all(regions: &[Region], bytes: u64) -> Option<u64> {
    let (gap, _) = gaps(regions).max_by_key(|(gap, _)| gap.end - gap.start)?;
    let middle = gap.start.midpoint(gap.end) / GRAIN * GRAIN;
    (middle + bytes <= gap.end).then_some(middle)
}

/// A place for `bytes` within a jump of `code` and apart from the `others`. It is never where
/// `brk` would soon grow to, nor right where the kernel would put the next mapping.
pub fn island(regions: &[Region], code: u64, bytes: u64, others: &[Range<u64>]) -> Option<u64> {
    const CLEARANCE: u64 = REACH / 8;
    let heap = regions.iter().find(|region| region.name == "[heap]");
    let places = gaps(regions).flat_map(|(gap, below)| {
        let is_above = gap.start > code;
        let is_heaps = below
            .zip(heap)
            .is_some_and(|(below, heap)| below.start == heap.start)
            || is_above && heap.is_none_or(|heap| gap.end <= heap.start.0);
        let room = (gap.end - gap.start).checked_sub(bytes);
        let first = match room {
            Some(room) if is_heaps && (is_above || room < 4 * REACH) => None,
            Some(_) if is_above => Some(gap.start),
            Some(room) if room > 2 * CLEARANCE => Some(gap.end - bytes - CLEARANCE),
            Some(room) => Some(gap.start + room),
            None => None,
        };
        let nearby = move |first: u64| {
            let all = [0, 1, -1, 2, -2].map(|step| first.wrapping_add_signed(step * bytes as i64));
            all.into_iter()
        };
        let within = move |at: &u64| *at >= gap.start && at.saturating_add(bytes) <= gap.end;
        first.into_iter().flat_map(nearby).filter(within)
    });
    let is_apart =
        |at: &u64| (others.iter()).all(|other| other.end <= *at || at + bytes <= other.start);
    (places
        .filter(|at| at.abs_diff(code) < REACH / 2)
        .filter(is_apart))
    .min_by_key(|at| at.abs_diff(code))
}
