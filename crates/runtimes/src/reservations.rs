//! Memory that grows into address space which was reserved for it, as the map shows it.

use ptally_process::{Address, AddressRange, Process, Region, Runs};
use std::ops::Range;

/// A page of WebAssembly's. The guards of stacks and of allocators' pages are smaller.
pub(crate) const WASM_PAGE: u64 = 64 << 10;

/// Whether `region` is address space with nothing in it.
pub(crate) fn is_reserved(region: &Region) -> bool {
    region.is_anonymous() && !region.protection.is_accessible()
}

/// The runs of writable memory that end where a reservation starts. Nothing is read, so this only
/// tells where a closer look may pay.
pub(crate) fn growing(process: &Process) -> Vec<Range<Address>> {
    let writable: Runs = (process.regions().iter())
        .filter(|region| region.is_anonymous() && region.protection.write)
        .map(Region::range)
        .collect();
    let has_room = |run: &Range<Address>| {
        (process.region_at(run.end)).is_some_and(|r| is_reserved(r) && r.size() >= WASM_PAGE)
    };
    writable.iter().filter(has_room).collect()
}

/// Whether the `capacity` bytes from `start` are one reservation, of which just the pages of the
/// first `length` are open.
pub(crate) fn is_open_to(process: &Process, start: Address, length: u64, capacity: u64) -> bool {
    let Some((open, all)) = (process.mmapped(start, length)).zip(process.mmapped(start, capacity))
    else {
        return false;
    };
    let is_open = |region: &Region| region.is_anonymous() && region.protection.write;
    let is_end = |next: &Region| next.start == open.end && is_reserved(next) && next.end >= all.end;
    length <= capacity
        && process.region_at(open.end).is_some_and(is_end)
        && process.regions_in(open.clone()).iter().all(is_open)
}

/// The multiples of `alignment` in `range` whose pages are resident.
pub(crate) fn resident_boundaries<'p>(
    process: &'p Process,
    range: Range<Address>,
    alignment: u64,
) -> impl Iterator<Item = Address> + use<'p> {
    let runs = process.resident().within(range);
    runs.flat_map(move |run| (run.start.align_up(alignment)..run.end).every(alignment))
}
