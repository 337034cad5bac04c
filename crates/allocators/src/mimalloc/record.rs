//! The record of a page in mimalloc 3, whose fields have moved from release to release.

use super::page::{LIST_FLAGS, Page, SLICE_SIZE};
use crate::scan;
use ptally_process::{Address, Process};

/// In place of a thread's id: the page holds mimalloc's own structures.
const DETACHED: u64 = 8;

/// Each is named for the first release that was seen to have it.
#[derive(Clone, Copy, Default)]
pub(super) enum Layout {
    #[default]
    V3_0,
    V3_4,
    V3_6,
    V3_7,
}

impl Layout {
    pub const ALL: [Self; 4] = [Self::V3_0, Self::V3_4, Self::V3_6, Self::V3_7];

    /// Whether `record` is one that 3.0 left in its map: the page has no owner and no block in use.
    pub fn is_freed(self, process: &Process, page: &Page, record: Address) -> bool {
        matches!(self, Self::V3_0) && page.used == 0 && process.u64(record) == Some(0)
    }

    pub fn read_page(self, process: &Process, record: Address) -> Option<Page> {
        let w: [u64; 10] = process.record(record)?;
        let short = |word: u64, index: u32| (word >> (16 * index)) & 0xffff;
        let after_record = |word: u64, unit| record.checked_add(u64::from(word as u32) * unit);
        let (first_block, thread) = match self {
            Self::V3_0 => (Address(w[6]), None),
            Self::V3_4 => (after_record(w[6], 8)?, None),
            Self::V3_6 => (after_record(w[6], 1)?, Some(w[1])),
            Self::V3_7 => (Address(w[1]), Some(w[0])),
        };
        let (free_lists, remote, block_size, counts, heap) = match self {
            Self::V3_0 | Self::V3_4 => {
                // Before 3.2 a word of flags comes first.
                let is_heap = w[7] == 0 || scan::is_pointer(process, Address(w[7]));
                let counts = [0, 1, 2].map(|index| short(w[2], index));
                (
                    [w[1], w[3]],
                    w[4],
                    w[5],
                    counts,
                    w[8 - usize::from(is_heap)],
                )
            }
            Self::V3_6 | Self::V3_7 => {
                let counts = [short(w[5], 0), short(w[7], 0), short(w[7], 1)];
                ([w[2], w[3]], w[8], w[4], counts, w[9])
            }
        };
        let [used, capacity, reserved] = counts;
        let end = first_block.checked_add(block_size.checked_mul(reserved)?)?;
        let start = first_block.align_down(SLICE_SIZE);
        let slices = start..end.checked_align_up(SLICE_SIZE)?;
        let is_sound = first_block < end
            && used <= capacity
            && capacity <= reserved
            && process.is_mapped(slices.clone());
        is_sound.then(|| Page {
            slices,
            first_block,
            block_size,
            capacity,
            reserved,
            used,
            free_lists: free_lists.map(Address),
            remote_list: Address(remote & !LIST_FLAGS),
            heap: Address(heap),
            holds_tables: thread.is_some_and(|thread| thread & !LIST_FLAGS == DETACHED),
        })
    }
}
