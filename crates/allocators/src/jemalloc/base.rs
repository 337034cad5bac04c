//! The blocks in which jemalloc keeps its own tables, and the radix tree that lies in them.

use super::extent::{Extent, Layout, PAGE_SHIFTS};
use crate::page_map::{ADDRESS_BITS, PageMap};
use crate::scan;
use ptally_process::{Address, AddressRange, Process, Runs};
use std::collections::BTreeMap;
use std::ops::Range;

/// Base blocks are aligned to a huge page, and are a whole number of them.
pub(super) const HUGE_PAGE: u64 = 2 << 20;
/// How many records of a supposed leaf are tried, since in a busy heap many are changing.
/// The first ones are the newest memory, all of which may be.
const ENTRIES_TRIED: usize = 4096;

pub(super) struct BaseBlock {
    pub range: Range<Address>,
    /// An arena's first block, which holds the arena itself.
    pub is_first: bool,
    pub layout: Option<Layout>,
}

/// The radix tree of one copy of jemalloc.
pub(super) struct Tree {
    pub root: Address,
    pub layout: Layout,
    pub map: PageMap,
}

/// Finds base blocks by their header: a size, a link, and a record of the unused rest.
pub(super) fn find_blocks(process: &Process) -> Vec<BaseBlock> {
    const NO_ARENA: u64 = 0xfff;
    let read = |start: Address| {
        let [size, next, bits, rest, rest_size] = process.record(start)?;
        let range = start..start.checked_add(size)?;
        let is_block = size.is_multiple_of(HUGE_PAGE)
            && next.is_multiple_of(HUGE_PAGE)
            && bits & NO_ARENA == NO_ARENA
            && Address(rest) > start
            && Address(rest).checked_add(rest_size) == Some(range.end)
            && process.is_mapped(range.clone());
        is_block.then(|| BaseBlock {
            range,
            is_first: next == 0,
            layout: Layout::of_base_record(bits),
        })
    };
    scan::resident_boundaries(process, HUGE_PAGE)
        .filter_map(read)
        .collect()
}

/// The pages of the huge page allocator. Its records lie in the base blocks, on cache lines, and
/// are the only ones to begin with an address outside them that is aligned to a huge page.
pub(super) fn find_huge_pages(process: &Process, blocks: &[BaseBlock]) -> Runs {
    const CACHE_LINE: u64 = 64;
    let tables: Runs = blocks.iter().map(|block| block.range.clone()).collect();
    let words = blocks
        .iter()
        .flat_map(|block| scan::pointers(process, block.range.clone()));
    words
        .filter(|&(at, word)| at.is_aligned(CACHE_LINE) && word.is_aligned(HUGE_PAGE))
        .filter(|&(_, word)| {
            tables.run_at(word).is_none()
                && process.region_at(word).is_some_and(|r| r.is_anonymous())
        })
        .map(|(_, start)| start..start + HUGE_PAGE)
        .collect()
}

/// Finds the tree of each copy of jemalloc in the process. Its root is an array in a bss, so its
/// entries are the words there that point at a leaf. One proven leaf gives the root, and the root
/// gives the others.
pub(super) fn find_trees(process: &Process, blocks: &[BaseBlock]) -> Vec<Tree> {
    let tables: Runs = blocks.iter().map(|block| block.range.clone()).collect();
    let block_at = |at: Address| {
        let block = blocks.get(blocks.partition_point(|block| block.range.end <= at))?;
        block.range.contains(&at).then_some(block)
    };
    let mut trees = BTreeMap::new();
    for page_shift in PAGE_SHIFTS {
        let new_tree = |layout: Layout| PageMap::new(page_shift, layout.pointer_mask());
        let root_size = 8 << ((ADDRESS_BITS - page_shift) / 2);
        let all_bss = process.modules().iter().flat_map(|module| &module.bss);
        let words = all_bss
            .filter(|bss| bss.size() >= root_size)
            .flat_map(|bss| scan::pointers(process, bss.clone()).map(move |word| (bss, word)));
        for (bss, (slot, leaf)) in words {
            let Some(layout) = block_at(leaf).and_then(|block| block.layout) else {
                continue;
            };
            let layout = Layout {
                page_shift,
                ..layout
            };
            let tree = new_tree(layout);
            // The proof of a leaf: an entry leads to a record of that entry's own page.
            // An entry that was cleared keeps a size class, and so is not zero.
            let described = scan::set_words(process, leaf..leaf + tree.leaf_size())
                .map(|(entry, word)| (entry, Address(word & tree.pointer_mask)))
                .filter(|&(_, record)| !record.is_null())
                .take(ENTRIES_TRIED)
                .find_map(|(entry, record)| {
                    tables.run_at(record)?;
                    let pages = Extent::read(process, layout, record)?.pages;
                    [pages.start, pages.end - 1]
                        .into_iter()
                        .find(|&at| leaf + tree.entry_offset(at) == entry)
                });
            let Some(index) = described.map(|address| address / tree.reach()) else {
                continue;
            };
            let root = slot.saturating_sub(8 * index);
            if root >= bss.start && root + root_size <= bss.end {
                trees.entry(root).or_insert_with(|| {
                    let leaves = scan::pointers(process, root..root + root_size)
                        .filter(|&(_, leaf)| block_at(leaf).is_some())
                        .map(|(slot, leaf)| (Address((slot - root) / 8 * tree.reach()), leaf))
                        .collect();
                    Tree {
                        root,
                        layout,
                        map: PageMap { leaves, ..tree },
                    }
                });
            }
        }
        if !trees.is_empty() {
            break;
        }
    }
    trees.into_values().collect()
}
