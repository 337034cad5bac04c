//! mozjemalloc, which is Firefox's malloc. It shares no structure with today's jemalloc.
//!
//! An arena's chunks of 1 MiB each start with a map of their pages. A huge block has chunks of its
//! own, and a node in a tree. The arenas and those nodes lie in chunks of a third kind.

mod chunk;

use crate::scan::{data_words, resident_boundaries};
use crate::slab::Slab;
use crate::{Heap, Sink};
use chunk::Chunk;
use ptally_process::{Address, Counter, Module, Process, Runs};
use std::collections::BTreeMap;
use std::ops::Range;

const NAME: &str = "mozjemalloc";
const CHUNK: u64 = 1 << 20;

pub(super) fn walk(process: &Process, heap: &mut Heap<impl Sink>) {
    let holds_it = |module: &&Module| {
        (module.is_executable() || module.name.starts_with("libmozglue"))
            && process.symbol_in(module, "moz_arena_malloc").is_some()
    };
    let Some(module) = process.modules().iter().find(holds_it) else {
        return;
    };
    heap.identify(NAME);
    heap.eludes_hooks();
    let chunks: Vec<Chunk> = resident_boundaries(process, CHUNK)
        .filter_map(|start| Chunk::read(process, start))
        .collect();
    if chunks.is_empty() {
        return heap.note_no_tables(NAME, "Firefox 140 to 153");
    }
    let huge = huge_blocks(process, module);
    let spans: Runs = (chunks.iter().map(Chunk::range))
        .chain(huge.values().map(|huge| huge.block.clone()))
        .collect();
    let tables: Runs = (chunks.iter().map(|chunk| chunk.arena))
        .chain(huge.values().map(|huge| huge.node))
        .filter_map(|record| process.mmapped(record.align_down(CHUNK), CHUNK))
        .filter(|chunk| spans.bytes_in(chunk.clone()) == 0)
        .collect();
    spans.iter().for_each(|span| heap.span(span, NAME));
    (tables.iter()).for_each(|span| heap.span(span, "mozjemalloc metadata"));
    if !process.wants_blocks() {
        return;
    }
    tables.iter().for_each(|range| heap.metadata(range));
    huge.into_values().for_each(|huge| heap.live(huge.block));
    let mut slab = Slab::default();
    let skipped = (chunks
        .iter()
        .map(|chunk| chunk.report(process, heap, &mut slab)))
    .sum();
    heap.counter(Counter {
        name: "heap-allocated".to_owned(),
        value: Some(heap.totals().live),
        terms: Vec::new(),
    });
    heap.skipped(skipped);
}

struct Huge {
    node: Address,
    block: Range<Address>,
    children: [Address; 2],
}

impl Huge {
    /// A node names an arena, and a block that starts a chunk and is followed by a guard. Those of
    /// free chunks have a small number in the arena's place.
    fn read(process: &Process, node: Address) -> Option<Self> {
        /// The lowest bit of the right link is the node's colour.
        const COLOUR: u64 = 1;
        process.is_anonymous(node).then_some(())?;
        let [_, _, left, right, start, size, arena] = process.record(node)?;
        let (start, arena) = (Address(start), Address(arena));
        let is_sound = start.is_aligned(CHUNK)
            && size > CHUNK / 2
            && size.is_multiple_of(process.page_size())
            && arena.is_aligned(8)
            && process.is_anonymous(arena);
        let block = process.mmapped(start, size).filter(|_| is_sound)?;
        chunk::is_guard(process, block.end).then_some(Self {
            node,
            block,
            children: [left, right & !COLOUR].map(Address),
        })
    }
}

/// The blocks of the tree whose root is a variable of `module`, by their addresses.
fn huge_blocks(process: &Process, module: &Module) -> BTreeMap<Address, Huge> {
    let mut blocks = BTreeMap::new();
    let mut waiting: Vec<Address> = data_words(process, module)
        .map(|(_, word)| Address(word))
        .collect();
    while let Some(node) = waiting.pop() {
        if let Some(huge) = Huge::read(process, node)
            && !blocks.contains_key(&huge.block.start)
        {
            waiting.extend(huge.children);
            blocks.insert(huge.block.start, huge);
        }
    }
    // Older versions take the guarded pages of their heap checker as a block, and do not count it.
    blocks.retain(|&start, _| !chunk::is_guard(process, start));
    blocks
}
