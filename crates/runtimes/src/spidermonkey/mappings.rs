//! What SpiderMonkey maps outside its collector's chunks.

use crate::Sink;
use crate::reservations::{WASM_PAGE, growing, is_open_to};
use ptally_process::{Address, AddressRange, Module, Process, WORD};
use std::ops::Range;

/// All compiled code, WebAssembly's too, lies in one reservation of this size.
const CODE_SPACE: u64 = 2044 << 20;
const CODE_PAGE: u64 = 64 << 10;

pub(super) fn claim_code(process: &Process, module: &Module, sink: &mut dyn Sink) {
    let mut words = process.bss_words(module);
    let pages = words.find_map(|(at, start)| code_pages(process, at, start));
    for page in pages.unwrap_or_default() {
        let range = page..page + CODE_PAGE;
        sink.counted(range, "runtime/spidermonkey/code", "SpiderMonkey code");
    }
}

/// The pages in use, if the variable at `at` is the `ProcessExecutableMemory` of the reservation
/// at `start`. After a lock it has their count, and soon after a bitmap that must agree.
fn code_pages(process: &Process, at: Address, start: Address) -> Option<Vec<Address>> {
    /// glibc's, on x86-64 and on aarch64.
    const LOCKS: [u64; 2] = [5 * WORD, 6 * WORD];
    const COUNT_TO_BITMAP: u64 = 5 * WORD;
    let space = process.mmapped(start, CODE_SPACE)?;
    LOCKS.into_iter().find_map(|lock| {
        let count = at + WORD + lock;
        let bitmap = count + COUNT_TO_BITMAP;
        let bits = process.words(bitmap..bitmap + CODE_SPACE / CODE_PAGE / 8)?;
        let pages: Vec<Address> = (space.every(CODE_PAGE).enumerate())
            .filter(|(index, _)| bits[index / 64] >> (index % 64) & 1 == 1)
            .map(|(_, page)| page)
            .collect();
        let is_code = |&page: &Address| {
            (process.region_at(page)).is_some_and(|r| r.is_anonymous() && r.protection.execute)
        };
        (pages.len() as u64 == process.u64(count)? && pages.iter().any(is_code)).then_some(pages)
    })
}

pub(super) fn claim_wasm_memories(process: &Process, sink: &mut dyn Sink) {
    for memory in (growing(process).into_iter()).filter_map(|area| wasm_memory(process, area)) {
        let path = "runtime/spidermonkey/wasm-memory";
        sink.counted(memory, path, "WebAssembly memory");
    }
}

/// The memory that ends `area`. The page before it ends with a record of its length and of the
/// size of its reservation, both of which the map must show.
fn wasm_memory(process: &Process, area: Range<Address>) -> Option<Range<Address>> {
    const RECORD_WORDS: usize = 32;
    let mut lengths = (WASM_PAGE..area.size()).step_by(WASM_PAGE as usize);
    // The kernel may have joined the mapping with the one before it, but seldom has.
    let first = area.size().saturating_sub(process.page_size());
    let start_for = |length: u64| {
        let start = area.end - length;
        let record = start.wrapping_sub(RECORD_WORDS as u64 * WORD);
        let words: [u64; RECORD_WORDS] = process.record(record)?;
        let mut sizes = words[RECORD_WORDS - 2..].iter();
        let is_reservation = |&size: &u64| {
            size > length
                && size.is_multiple_of(WASM_PAGE)
                && is_open_to(process, start, length, size)
        };
        (words.contains(&length) && sizes.any(is_reservation)).then_some(start)
    };
    let start = start_for(first).or_else(|| lengths.find_map(start_for))?;
    Some(start.saturating_sub(process.page_size())..area.end)
}
