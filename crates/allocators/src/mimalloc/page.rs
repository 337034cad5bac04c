//! What all releases of mimalloc have in common: pages of equal blocks, with three free lists.

use crate::slab::{Marks, Slab, Use};
use crate::{Heap, Sink};
use ptally_process::{Address, Process};
use std::ops::Range;

pub(super) const SLICE_SIZE: u64 = 64 << 10;
/// The low bits of the head of the list that other threads free into.
pub(super) const LIST_FLAGS: u64 = 3;
const RETRIES: usize = 2;

/// Slices that hold equal blocks, which mimalloc calls a page.
#[derive(Clone)]
pub(super) struct Page {
    pub slices: Range<Address>,
    pub first_block: Address,
    pub block_size: u64,
    /// How many blocks have been put to use, and how many fit.
    pub capacity: u64,
    pub reserved: u64,
    /// The blocks that are on neither of the owner's `free_lists`.
    pub used: u64,
    pub free_lists: [Address; 2],
    /// Blocks that other threads freed, which the owner has yet to collect.
    pub remote_list: Address,
    pub heap: Address,
    /// Whether its blocks are mimalloc's own, such as threads' data.
    pub holds_tables: bool,
}

impl Page {
    /// Whether the counts and the lists' heads fit the blocks, as they do under the right layout.
    pub fn looks_sound(&self) -> bool {
        let is_block = |&head: &Address| {
            head.is_null()
                || (self.slices.contains(&head)
                    && head
                        .0
                        .wrapping_sub(self.first_block.0)
                        .is_multiple_of(self.block_size))
        };
        self.reserved == (self.slices.end - self.first_block) / self.block_size
            && self.free_lists.iter().all(is_block)
            && (self.free_lists == [Address::NULL; 2]) == (self.used == self.capacity)
    }
}

/// Reports pages' blocks, and keeps their totals.
#[derive(Default)]
pub(super) struct Pages {
    pub marks: Marks,
    slab: Slab,
    /// The bytes of the blocks that the pages count as used.
    pub used: u64,
    /// The resident bytes of pages that could not be read.
    pub skipped: u64,
}

impl Pages {
    /// Reports `page`, unless its lists disagree with its count each time it is `reread`. Returns
    /// whether it is known to be without live blocks.
    pub fn report(
        &mut self,
        process: &Process,
        heap: &mut Heap<impl Sink>,
        page: &Page,
        reread: impl Fn() -> Option<Page>,
    ) -> bool {
        let retries = (0..RETRIES).filter_map(|_| {
            process.refresh();
            reread().filter(|now| now.slices == page.slices)
        });
        let mut readings = std::iter::once(page.clone()).chain(retries);
        let Some(page) = readings.find(|page| self.mark_free_blocks(process, page).is_some())
        else {
            self.skipped += process.resident_bytes(page.slices.clone());
            return false;
        };
        if page.holds_tables {
            heap.metadata(page.slices);
            return false;
        }
        self.used += page.used * page.block_size;
        self.slab.apply(&self.marks);
        heap.metadata(page.slices.start..page.first_block);
        self.slab.report(heap);
        heap.free(self.slab.end()..page.slices.end);
        !self.slab.has_live_blocks()
    }

    fn mark_free_blocks(&mut self, process: &Process, page: &Page) -> Option<()> {
        // 3.0 forgets that a page has aligned blocks when its owner changes, and then lists the
        // addresses that were freed.
        self.slab.has_inner_links = true;
        self.slab
            .begin(page.first_block, page.block_size, page.capacity);
        let [free, local] = page
            .free_lists
            .map(|head| self.slab.mark_list(process, head, Use::Free));
        let remote = self.slab.mark_list(process, page.remote_list, Use::Cached);
        let unused = page.capacity.checked_sub(page.used)?;
        match (free, local, remote) {
            (Some(free), Some(local), Some(_)) => (free + local == unused).then_some(()),
            _ => self.slab.mark_by_links(process, unused),
        }
    }
}
