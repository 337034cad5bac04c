//! Go: its heap, the goroutines' stacks and the runtime's own tables.
//!
//! A stripped Go program exports nothing. Its page allocator is found by its shape, and all else
//! by agreeing with that.

mod advice;
mod heap;
mod metadata;
pub(crate) mod objects;
pub mod profile;
mod spans;

use crate::Sink;
use heap::PageAllocator;
use ptally_process::{Address, AddressRange, How, Module, Process, Region};
use spans::Spans;

const BUILD_INFO: &[u8] = b"\xff Go buildinf:";
/// The name in the ELF note that holds Go's build id, after the note's type.
const BUILD_ID_NOTE: &[u8] = b"\x04\0\0\0Go\0\0";
/// The page allocator reserves 512 MiB for its finest summaries, and uses a little in the middle.
const LEAST_RESERVATION: u64 = 128 << 20;

pub(crate) fn claim(process: &Process, sink: &mut dyn Sink) {
    modules(process).for_each(|module| claim_runtime(process, sink, module));
}

/// The modules that have Go's runtime, if one has started.
fn modules<'p>(process: &'p Process) -> impl Iterator<Item = &'p Module> {
    let is_reservation =
        |region: &Region| region.size() >= LEAST_RESERVATION && !region.protection.is_accessible();
    let modules = (process.regions().iter().any(is_reservation)).then(|| process.modules());
    (modules.into_iter().flatten()).filter(|module| is_go(process, module))
}

fn is_go(process: &Process, module: &Module) -> bool {
    const HEADERS: u64 = 4096;
    const DATA_SEARCHED: u64 = 1 << 20;
    let holds = |start: Address, length: u64, wanted: &[u8], alignment: usize| {
        let bytes = process.bytes(start..start + length).unwrap_or_default();
        bytes
            .windows(wanted.len())
            .step_by(alignment)
            .any(|at| at == wanted)
    };
    // A build can leave its id out, but not its build information.
    let has_build_info = |data: &std::ops::Range<Address>| {
        let start = data.start.align_up(16);
        let end = module
            .bss
            .first()
            .map_or(data.end, |bss| bss.start.min(data.end));
        holds(
            start,
            (start..end).size().min(DATA_SEARCHED),
            BUILD_INFO,
            16,
        )
    };
    holds(module.range.start, HEADERS, BUILD_ID_NOTE, 4)
        || module.is_executable() && module.data.iter().any(has_build_info)
}

fn claim_runtime(process: &Process, sink: &mut dyn Sink, module: &Module) {
    let Some(pages) = PageAllocator::find(process, module) else {
        let cause = process.obstacle("nothing is laid out as in a known version");
        return sink.note_if_unexplained(&format!("Go's heap was not found: {cause}"));
    };
    let spans = Spans::find(process, &pages);
    metadata::claim(process, sink, module, &pages, spans.as_ref());
    let usage = spans.as_ref().filter(|_| process.wants_blocks());
    let usage = usage.and_then(|spans| spans.usage(process, &pages));
    // What no span holds is idle.
    let rest = match usage {
        Some(_) => "runtime/go/heap/free/idle",
        None => "runtime/go/heap/unsplit",
    };
    let owner = sink.owner(rest, "Go heap and stacks", How::Counted);
    for range in pages.heap.iter() {
        sink.claim(range, owner);
    }
    let Some(usage) = usage else {
        if process.wants_blocks() {
            sink.note("Go's spans could not be read, so its heap and stacks are not told apart");
        }
        return;
    };
    for (path, bytes) in [
        ("runtime/go/heap/used", usage.used),
        ("runtime/go/heap/free/fragmented", usage.free),
        ("runtime/go/stacks", usage.stacks),
        ("runtime/go/metadata/gc-work", usage.work_buffers),
    ] {
        sink.carve(owner, path, bytes, How::Counted);
    }
    let resident = pages.heap.iter().map(|range| process.resident_bytes(range));
    let in_spans = usage.used + usage.free + usage.stacks + usage.work_buffers;
    let idle = resident.sum::<u64>().saturating_sub(in_spans);
    advice::advise(process, sink, idle, in_spans);
    sink.census("runtime/go/heap/used", usage.census);
}
