//! SpiderMonkey, as Firefox embeds it: the chunks of its collector, its compiled code and its
//! WebAssembly memories.
//!
//! Each chunk starts with the runtime that it is of, which is believed if two kinds of evidence
//! agree on it. What SpiderMonkey takes from malloc stays in the `heap` rows.

mod mappings;
mod tenured;

use crate::Sink;
use crate::reservations::resident_boundaries;
use ptally_process::{Address, Process, WORD};
use rustc_hash::FxHashSet;
use std::ops::Range;

const CHUNK: u64 = 1 << 20;
const BUFFERS: (&str, &str) = ("runtime/spidermonkey/buffers", "SpiderMonkey buffers");

struct Chunk {
    start: Address,
    runtime: Address,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Tenured,
    Buffers,
    Nursery,
    /// Kept for reuse, with a pattern over its header.
    Empty,
}

impl Chunk {
    fn read(process: &Process, start: Address) -> Option<Self> {
        const FREED: u64 = u64::from_le_bytes([0x8b; 8]);
        /// The store buffer is a field of the runtime.
        const LARGEST_RUNTIME: u64 = 128 << 10;
        let [store_buffer, runtime, kind] = process.record(start)?;
        // Only a chunk of the nursery has an index, in the byte after its kind.
        let kind = match (store_buffer, kind.to_le_bytes()) {
            (FREED, _) if runtime == FREED => Kind::Empty,
            _ if !process.is_anonymous(Address(runtime)) => return None,
            (0, [1, 0xff, ..]) => Kind::Tenured,
            (0, [2, 0xff, ..]) => Kind::Buffers,
            (_, [2..=5, ..]) if store_buffer.checked_sub(runtime)? < LARGEST_RUNTIME => {
                Kind::Nursery
            }
            _ => return None,
        };
        process.mmapped(start, CHUNK).map(|_| Self {
            start,
            runtime: Address(runtime),
            kind,
        })
    }

    fn range(&self) -> Range<Address> {
        self.start..self.start + CHUNK
    }
}

pub(crate) fn claim(process: &Process, sink: &mut dyn Sink) {
    let Some(module) = process.module("libxul.so") else {
        return;
    };
    mappings::claim_code(process, module, sink);
    mappings::claim_wasm_memories(process, sink);
    let chunks = find_chunks(process);
    if chunks.is_empty() {
        return sink.note_if_unexplained("no chunk of SpiderMonkey's heap was found");
    }
    for chunk in &chunks {
        let (path, label) = match chunk.kind {
            Kind::Tenured => continue,
            Kind::Buffers => BUFFERS,
            Kind::Nursery => ("runtime/spidermonkey/nursery", "SpiderMonkey nursery"),
            Kind::Empty => (tenured::FREE, tenured::LABEL),
        };
        sink.counted(chunk.range(), path, label);
    }
    let of_kind = |kind| chunks.iter().filter(move |chunk| chunk.kind == kind);
    for buffer in of_kind(Kind::Buffers).flat_map(|chunk| large_buffers(process, chunk)) {
        sink.counted(buffer, BUFFERS.0, BUFFERS.1);
    }
    let tenured: Vec<_> = of_kind(Kind::Tenured).map(|chunk| chunk.start).collect();
    tenured::claim(process, sink, &tenured);
}

/// The chunks of each runtime that has a tenured one, and either a nursery or bitmaps that add up.
fn find_chunks(process: &Process) -> Vec<Chunk> {
    let mut chunks: Vec<Chunk> = (process.regions().iter())
        .filter(|region| region.is_anonymous() && region.protection.write)
        .flat_map(|region| resident_boundaries(process, region.range(), CHUNK))
        .filter_map(|start| Chunk::read(process, start))
        .collect();
    let of_kind = |kind| chunks.iter().filter(move |chunk| chunk.kind == kind);
    let with_nursery: FxHashSet<_> = of_kind(Kind::Nursery).map(|chunk| chunk.runtime).collect();
    let runtimes: FxHashSet<_> = of_kind(Kind::Tenured)
        .filter(|c| with_nursery.contains(&c.runtime) || tenured::adds_up(process, c.start))
        .map(|chunk| chunk.runtime)
        .collect();
    chunks.retain(|chunk| match chunk.kind {
        Kind::Empty => !runtimes.is_empty(),
        _ => runtimes.contains(&chunk.runtime),
    });
    chunks
}

/// A buffer of whole chunks has no header. Its record is a small buffer, on a list of two-way links.
fn large_buffers<'p>(
    process: &'p Process,
    chunk: &Chunk,
) -> impl Iterator<Item = Range<Address>> + use<'p> {
    /// A link's lowest bit marks the end of its list.
    const END: u64 = 1;
    let buffer = move |record: Address| {
        let [next, _, start, size] = process.record(record)?;
        let [_, back] = process.record(Address(next & !END))?;
        (Address(back & !END) == record && size.is_multiple_of(CHUNK)).then_some(())?;
        process.mmapped(Address(start), size)
    };
    (process.resident_words(chunk.range()))
        .filter(|&(_, word)| word.is_aligned(CHUNK) && word.is_plausible())
        .filter_map(move |(at, _)| buffer(at.wrapping_sub(2 * WORD)))
}
