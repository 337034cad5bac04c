//! musl's thread descriptors: a ring of the live threads, each beginning with its own address.

use super::{Descriptor, MOST_THREADS, State};
use crate::{Address, AddressRange, Process, Tid};
use std::ops::Range;

/// The offsets of the link to the next thread, and of the thread's id.
const NEXT: u64 = if cfg!(target_arch = "x86_64") { 24 } else { 16 };
const ID: u64 = if cfg!(target_arch = "x86_64") { 48 } else { 32 };
/// The base and size of the thread's mapping.
const MAPPING: u64 = ID + 24;
const SIZE: u64 = 200;
/// A descriptor lies this near the top of its stack's mapping, unless TLS is large.
const NEAR_TOP: u64 = 8192;

/// Finds the ring from the main thread's descriptor in `data`, or else from a stack's top.
pub(super) fn find(
    process: &Process,
    data: impl Iterator<Item = Range<Address>>,
) -> Vec<Descriptor> {
    let pointers = process
        .threads()
        .iter()
        .filter_map(|thread| thread.stack_pointer);
    let stacks = pointers.filter_map(|pointer| process.region_at(pointer));
    let tops = stacks.map(|region| region.end.saturating_sub(NEAR_TOP)..region.end);
    let runs = data
        .chain(tops)
        .flat_map(|range| process.resident().within(range));
    let is_own = |at: Address| process.address(at) == Some(at);
    let next_of = |at: Address| {
        let next = process.address(at + NEXT).filter(|&next| is_own(next))?;
        (process.address(next + NEXT - 8)? == at).then_some(next)
    };
    let is_thread = |&at: &Address| {
        let has_id = |id| process.threads().iter().any(|thread| thread.id == Tid(id));
        is_own(at) && next_of(at).is_some() && process.u32(at + ID).is_some_and(has_id)
    };
    let first = runs
        .flat_map(|run| (run.start.align_up(8)..run.end).every(8))
        .find(is_thread);
    let ring = std::iter::successors(first, |&at| next_of(at).filter(|&next| Some(next) != first));
    let read = |at: Address| {
        let base = process.address(at + MAPPING)?;
        let mapping = base..base.checked_add(process.u64(at + MAPPING + 8)?)?;
        let stack = Some(mapping)
            .filter(|mapping| mapping.contains(&at) && process.is_mapped(mapping.clone()));
        Some(Descriptor {
            link: at,
            state: State::Alive(Tid(process.u32(at + ID)?)),
            stack,
            before_link: 0,
            after_link: SIZE,
        })
    };
    ring.take(MOST_THREADS).filter_map(read).collect()
}
