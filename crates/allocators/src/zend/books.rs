//! A heap's own record, and the chunks and huge blocks that belong to it.

use super::chunk::{BINS, CHUNK_SIZE, HEAP_IN_CHUNK, PAGE};
use crate::scan;
use ptally_process::{Address, Process, WORD};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Where the record has the bytes in use.
const USED: u64 = 2 * WORD;

/// The chunks in use of each heap, by the address of its record. A thread-safe build has a heap
/// for each thread.
///
/// A chunk names its heap and its two neighbours in a ring, which must name it in turn.
pub(super) fn find_chunks(process: &Process) -> BTreeMap<Address, BTreeSet<Address>> {
    let mut heaps = BTreeMap::<_, BTreeSet<_>>::new();
    for start in scan::resident_boundaries(process, CHUNK_SIZE) {
        let Some([heap, next, previous]) = process.record(start).map(|words| words.map(Address))
        else {
            continue;
        };
        let is_linked = |other: Address, link: u64| {
            is_chunk(process, other) && process.address(other + link).is_none_or(|at| at == start)
        };
        if heap % CHUNK_SIZE == HEAP_IN_CHUNK && is_chunk(process, heap - HEAP_IN_CHUNK) {
            let neighbours = [(next, 2 * WORD), (previous, WORD)].into_iter();
            for (other, _) in neighbours.filter(|&(other, link)| is_linked(other, link)) {
                let chunks = [heap - HEAP_IN_CHUNK, start, other];
                heaps.entry(heap).or_default().extend(chunks);
            }
        }
    }
    heaps
}

fn is_chunk(process: &Process, start: Address) -> bool {
    start.is_aligned(CHUNK_SIZE) && process.mmapped(start, CHUNK_SIZE).is_some()
}

/// What `zend_mm_heap` says.
pub(super) struct Books {
    record: Address,
    /// `memory_get_usage()`.
    pub used: u64,
    /// The first free block of each class.
    pub free_lists: [Address; BINS.len()],
    first_huge: Address,
    first_spare: Address,
    /// How many chunks a request takes on average. So many are kept when they fall empty.
    pub usual_chunks: f64,
}

impl Books {
    /// Releases have added fields in two places: a random key before the free lists, and limits
    /// after them. The address of the first chunk tells where the rest goes on.
    pub fn read(process: &Process, record: Address) -> Option<Self> {
        let words: [u64; 56] = process.record(record)?;
        let has_key = words[4] != 0 && !process.is_anonymous(Address(words[4]));
        let lists = 4 + usize::from(has_key);
        let first_chunk = record - HEAP_IN_CHUNK;
        let at = (lists + BINS.len()..words.len() - 4).find(|&at| words[at] == first_chunk.0)?;
        Some(Self {
            record,
            used: words[(USED / WORD) as usize],
            free_lists: std::array::from_fn(|bin| Address(words[lists + bin])),
            first_huge: Address(words[at - 1]),
            first_spare: Address(words[at + 1]),
            usual_chunks: f64::from_bits(words[at + 4]),
        })
    }

    /// Whether the program has allocated or freed since they were read.
    pub fn have_changed(&self, process: &Process) -> bool {
        process.refresh();
        Self::read(process, self.record)
            .is_none_or(|now| now.used != self.used || now.free_lists != self.free_lists)
    }

    /// The empty chunks that are kept for reuse.
    pub fn spare_chunks(&self, process: &Process) -> BTreeSet<Address> {
        let chunks = process.list(Some(self.first_spare), WORD);
        chunks.take_while(|&at| is_chunk(process, at)).collect()
    }

    /// The blocks that have mappings of their own, and whether their list was read to its end.
    pub fn huge_blocks(&self, process: &Process) -> (Vec<Range<Address>>, bool) {
        let first = Some(self.first_huge).filter(|first| !first.is_null());
        let mut blocks = Vec::new();
        for node in process.list(first, 2 * WORD) {
            match huge_block(process, node) {
                Some(block) => blocks.push(block),
                None => return (blocks, false),
            }
        }
        (blocks, true)
    }
}

/// The size of an entry in the list of huge blocks, which is itself a small block.
pub(super) const HUGE_ENTRY_SIZE: u64 = 3 * WORD;

/// The block that such an entry names.
pub(super) fn huge_block(process: &Process, entry: Address) -> Option<Range<Address>> {
    let [start, size, _next] = process.record(entry)?;
    let start = Address(start);
    (start.is_aligned(CHUNK_SIZE) && size >= CHUNK_SIZE && size.is_multiple_of(PAGE))
        .then(|| process.mmapped(start, size))?
}
