//! What Ruby maps beside its heap: the stacks of fibers, YJIT's code, and the transient heap of
//! 3.1. No symbol names them, but each is within one step of a variable.

use crate::Sink;
use ptally_process::{Address, AddressRange, How, Module, Process, Region};
use std::collections::BTreeSet;
use std::ops::Range;

const WORDS_ASKED: usize = 12;

pub(super) fn claim(process: &Process, sink: &mut dyn Sink, module: &Module, version: (u32, u32)) {
    let is_code = |region: &Region| region.is_anonymous() && region.protection.execute;
    let code = process.regions().iter().filter(|region| is_code(region));
    let mut code: BTreeSet<_> = code.map(|region| region.start).collect();
    let variables = (module.data.iter()).flat_map(|data| process.resident_words(data.clone()));
    for (variable, word) in variables.filter(|&(_, word)| process.is_anonymous(word)) {
        let record: [u64; WORDS_ASKED] = process.record(word).unwrap_or_default();
        for start in record.map(Address).into_iter().chain([word]) {
            if code.remove(&start) {
                claim_code(process, sink, start);
            }
        }
        // Other releases have none, or take it from malloc.
        if version == (3, 1) {
            claim_transient_heap(process, sink, variable);
        }
        // The pool's first field leads to its batches of stacks, and each of those back to it.
        if let Some(field) = record.iter().position(|&pool| pool == variable.0)
            && stacks_in(process, word).is_some()
        {
            // If batches can be freed, they have a count before that field and two links after.
            let link = 8 * (field as u64 + if field == 4 { 1 } else { 2 });
            let batches = process.list(Some(word), link);
            for stacks in batches.map_while(|batch| stacks_in(process, batch)) {
                sink.counted(stacks, "runtime/ruby/fibers", "Ruby fiber stacks");
            }
        }
    }
}

/// Young arrays keep their items there, in blocks that are filled from the front. `variable` must
/// have its address, before the number of its blocks and after three lists of them.
fn claim_transient_heap(process: &Process, sink: &mut dyn Sink, variable: Address) -> Option<()> {
    const SIZE: u64 = 32 << 20;
    const BLOCK: u64 = 32 << 10;
    const HEADER: u64 = 16;
    let [a, b, c, .., start, blocks]: [u64; 9] = process.record(variable.checked_sub(56)?)?;
    let whole = process.mmapped(Address(start), SIZE)?;
    let blocks = whole.start
        ..whole
            .end
            .min(whole.start + u64::from(blocks as u32) * BLOCK);
    let is_block = |&at: &u64| blocks.contains(&Address(at)) && (at - start).is_multiple_of(BLOCK);
    let mut lists = [a, b, c].into_iter().filter(|&head| head != 0).peekable();
    (lists.peek().is_some() && lists.all(|head| is_block(&head))).then_some(())?;
    let free = "runtime/ruby/transient/free";
    let owner = sink.owner(free, "Ruby transient heap", How::Counted);
    sink.claim(whole, owner);
    let filled = blocks.every(BLOCK).map(|block| {
        let bytes = process.u16(block).map_or(BLOCK, |n| HEADER + u64::from(n));
        process.resident_bytes(block..block + bytes.min(BLOCK))
    });
    sink.carve(
        owner,
        "runtime/ruby/transient/used",
        filled.sum(),
        How::Counted,
    );
    Some(())
}

/// A batch is one mapping, in which each stack has a guard page.
fn stacks_in(process: &Process, batch: Address) -> Option<Range<Address>> {
    let [start, size, stride, count] = process.record(batch)?;
    (stride.checked_sub(size)? == process.page_size()).then_some(())?;
    process.mmapped(Address(start), stride.checked_mul(count)?)
}

/// YJIT makes the pages of its reservation executable as it needs them.
fn claim_code(process: &Process, sink: &mut dyn Sink, start: Address) {
    let mut end = start;
    for region in process.regions_in(start..Address::MAX) {
        let protection = region.protection;
        if region.start != end
            || !region.is_anonymous()
            || protection.is_accessible() && !protection.execute
        {
            break;
        }
        if protection.execute {
            sink.counted(region.range(), "runtime/ruby/jit", "Ruby JIT code");
        }
        end = region.end;
    }
}
