//! The freed blocks that each thread keeps, which their slot spans count as allocated.

use super::next_free;
use crate::scan::{pointers, thread_areas};
use crate::slab::{Marks, Use};
use ptally_process::{Address, AddressRange, Process, Runs, WORD};
use std::collections::BTreeSet;

/// A cache's bucket is a list, and a word with its length, its limit and its slots' size.
const BUCKET: u64 = 2 * WORD;
const MOST_BUCKETS: u64 = 256;
/// Its counters come before its buckets.
const MOST_COUNTERS: u64 = 256;

/// A thread's variable points to its cache, which is a block in `heap`.
pub(super) fn cached_blocks(process: &Process, heap: &Runs) -> Marks {
    let tables: BTreeSet<Address> = thread_areas(process)
        .flat_map(|area| pointers(process, area))
        .filter(|&(_, block)| block.is_aligned(WORD) && heap.run_at(block).is_some())
        .filter_map(|(_, block)| first_bucket(process, block))
        .collect();
    let mut marks = Marks::default();
    for table in tables {
        let mut last_size = 0;
        for bucket in (table..table + MOST_BUCKETS * BUCKET).every(BUCKET) {
            let Some((head, count, size)) = read(process, bucket).filter(|b| b.2 > last_size)
            else {
                break;
            };
            last_size = size;
            let blocks = std::iter::successors(Some(head), |&block| next_free(process, block));
            // A free block's second word is the inverse of its link.
            let is_free = |&block: &Address| {
                heap.run_at(block).is_some()
                    && (process.record(block)).is_some_and(|[link, shadow]| link == !shadow)
            };
            (blocks.take(count.into()).take_while(is_free))
                .for_each(|block| marks.add(block, Use::Cached));
        }
    }
    marks.sorted()
}

/// The first sizes are the multiples of 16.
fn first_bucket(process: &Process, cache: Address) -> Option<Address> {
    let mut places = (cache..cache + MOST_COUNTERS * WORD).every(WORD);
    places.find(|&at| {
        (0..6).all(|index| {
            read(process, at + index * BUCKET).is_some_and(|b| u64::from(b.2) == 16 * (index + 1))
        })
    })
}

fn read(process: &Process, bucket: Address) -> Option<(Address, u8, u16)> {
    let [head, counts] = process.record(bucket)?;
    Some((Address(head), counts as u8, (counts >> 16) as u16))
}
