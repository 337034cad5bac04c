//! PHP's opcache, which shares compiled scripts between processes. What scripts make is in the
//! blocks of an allocator, Zend MM, and so in the `heap` rows.

use crate::Sink;
use ptally_process::{Address, Process, Region, Share};

pub(crate) fn claim(process: &Process, sink: &mut dyn Sink) {
    let shared_at = |at: Address| (process.region_at(at)).filter(|region| is_shared_memory(region));
    if !process.regions().iter().any(is_shared_memory) {
        return;
    }
    // From 8.5 it is part of PHP. Before, it is a library whose variables lead to its memory.
    let built_in = crate::exporter(process, &["libphp"], "smm_shared_globals");
    let found = built_in.and_then(|(_, variable)| shared_at(process.pointer(variable)?));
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
