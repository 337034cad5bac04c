//! PHP: its fibers' stacks, and the opcache, which shares compiled scripts between processes. What
//! scripts make is in the blocks of an allocator, Zend MM, and so in the `heap` rows.

use crate::Sink;
use ptally_process::{Address, Module, Process, Region, Share, WORD};

pub(crate) fn claim(process: &Process, sink: &mut dyn Sink) {
    if let Some((module, _)) = crate::exporter(process, &["libphp"], "zend_mm_gc") {
        claim_fibers(process, sink, module);
        claim_opcache(process, sink, module);
    }
}

/// Each stack is a mapping after a guard page. It ends with where the fiber starts and returns to.
fn claim_fibers(process: &Process, sink: &mut dyn Sink, module: &Module) {
    let is_code = |word: &u64| (module.code.iter()).any(|code| code.contains(&Address(*word)));
    for pair in process.regions().windows(2) {
        let (guard, stack) = (&pair[0], &pair[1]);
        if guard.end == stack.start
            && guard.size() == process.page_size()
            && !guard.protection.is_accessible()
            && stack.is_anonymous()
            && let Some(top) = process.record::<4>(stack.end - 4 * WORD)
            && top.into_iter().filter(is_code).count() >= 2
        {
            sink.counted(stack.range(), "runtime/php/fibers", "PHP fiber stack");
        }
    }
}

fn claim_opcache(process: &Process, sink: &mut dyn Sink, module: &Module) {
    let shared_at = |at: Address| (process.region_at(at)).filter(|region| is_shared_memory(region));
    // From 8.5 it is part of PHP. Before, it is a library whose variables lead to its memory.
    let built_in = process.symbol_in(module, "smm_shared_globals");
    let found = built_in.and_then(|variable| shared_at(process.pointer(variable)?));
    let in_library = || {
        let mut words = process.bss_words(process.module("opcache.so")?);
        words.find_map(|(_, word)| shared_at(word))
    };
    let Some(found) = found.or_else(in_library) else {
        return;
    };
    // The end of the mapping is the JIT compiler's, if that is on.
    let is_part = |region: &&Region| (region.inode, &region.name) == (found.inode, &found.name);
    for region in process.regions().iter().filter(is_part) {
        match region.protection.execute {
            true => sink.counted(region.range(), "shared/opcache/jit", "PHP JIT code"),
            false => sink.counted(region.range(), "shared/opcache/scripts", "PHP opcache"),
        }
    }
}

fn is_shared_memory(region: &Region) -> bool {
    region.share == Share::Shared && region.may_hold_pointers()
}
