//! Searches that find an allocator's roots without symbols. They read resident pages only.

use ptally_process::pthreads::{self, State};
use ptally_process::{Address, AddressRange, Module, Process, WORD};
use std::ops::Range;

/// The resident parts of `range`. Unlike [`Process::resident`], they include the pages that a
/// running process touched after its totals were read.
pub(super) fn present<'p>(
    process: &'p Process,
    range: Range<Address>,
) -> impl Iterator<Item = Range<Address>> + use<'p> {
    let pages = process.snapshot().pages.as_ref();
    pages
        .map_or(process.resident(), |pages| &pages.resident)
        .within(range)
}

/// The words of `range` that are resident and not zero, each with its address.
pub(super) fn set_words<'p>(
    process: &'p Process,
    range: Range<Address>,
) -> impl Iterator<Item = (Address, u64)> + use<'p> {
    present(process, range).flat_map(move |run| {
        let mut rest = run.start.align_up(WORD)..run.end;
        std::iter::from_fn(move || next_set_word(process, &mut rest))
    })
}

/// Takes words off the start of `rest`, up to the first that is set.
fn next_set_word(process: &Process, rest: &mut Range<Address>) -> Option<(Address, u64)> {
    while !rest.is_empty() {
        let at = rest.start;
        rest.start += WORD;
        match process.u64(at) {
            // Tables are mostly zeros, which are passed over straight from the cached bytes.
            Some(0) => process.look_at_cached(rest.start, |bytes| {
                let words = bytes.as_chunks().0.iter();
                let zeros = words.take_while(|word| **word == [0; WORD as usize]);
                rest.start += WORD * zeros.count() as u64;
            }),
            Some(word) => return Some((at, word)),
            None => {}
        }
    }
    None
}

/// The same words, taken for pointers.
pub(super) fn pointers<'p>(
    process: &'p Process,
    range: Range<Address>,
) -> impl Iterator<Item = (Address, Address)> + use<'p> {
    set_words(process, range).map(|(at, word)| (at, Address(word)))
}

/// The set words of the writable data of `module`.
pub(super) fn data_words<'p>(
    process: &'p Process,
    module: &'p Module,
) -> impl Iterator<Item = (Address, u64)> + use<'p> {
    (module.data.iter()).flat_map(|data| set_words(process, data.clone()))
}

/// The multiples of `alignment` in private, writable memory whose pages are resident.
pub(super) fn resident_boundaries<'p>(
    process: &'p Process,
    alignment: u64,
) -> impl Iterator<Item = Address> + use<'p> {
    let regions = process.regions().iter();
    regions
        .filter(|region| region.is_anonymous() && region.protection.write)
        .flat_map(|region| present(process, region.range()))
        .flat_map(move |run| {
            let first = run.start.checked_align_up(alignment);
            (first.unwrap_or(run.end)..run.end).every(alignment)
        })
}

/// The static thread-local storage of each live thread.
pub(super) fn thread_areas<'p>(
    process: &'p Process,
) -> impl Iterator<Item = Range<Address>> + use<'p> {
    let area = pthreads::thread_area(process);
    (process.thread_descriptors().iter())
        .filter(|thread| matches!(thread.state, State::Alive(_)))
        .map(move |thread| {
            thread.link.saturating_add_signed(area.start)
                ..thread.link.saturating_add_signed(area.end)
        })
}

/// Where the live threads may have the variables of `module`, if it was loaded late.
pub(super) fn late_thread_areas<'p>(
    process: &'p Process,
    module: &Module,
) -> impl Iterator<Item = Range<Address>> + use<'p> {
    const LARGEST: u64 = 64 << 10;
    let size = module.tls_size.min(LARGEST);
    (process.thread_descriptors().iter())
        .filter(|thread| matches!(thread.state, State::Alive(_)))
        .flat_map(|thread| pthreads::late_tls_blocks(process, thread))
        .map(move |block| block..block.saturating_add(size))
}

/// Whether `word` could point at a structure of words.
pub(super) fn is_pointer(process: &Process, word: Address) -> bool {
    word.is_aligned(8) && process.region_at(word).is_some()
}
