//! jemalloc 5, shared or built into the program. No symbol is needed.
//!
//! Its base blocks are recognised by their headers, its radix tree by pointing into them, and the
//! tree leads to a record for every run of pages.

mod advice;
mod base;
mod build;
mod caches;
mod extent;
mod swapped;

use crate::page_map::{Leaf, PageMap, joined};
use crate::slab::{Marks, Slab, Use};
use crate::{Heap, Sink};
use advice::{Conf, Kept};
use base::{BaseBlock, HUGE_PAGE, Tree};
use build::Build;
use extent::{Contents, Extent};
use ptally_process::{Address, AddressRange, Counter, Process, Runs, Term};
use std::collections::BTreeSet;
use std::ops::Range;

/// A search fails if the records that it tries are reused while we wait for a core.
const SEARCHES: usize = 4;

pub(super) fn walk(process: &Process, heap: &mut Heap<impl Sink>) {
    let mut blocks = base::find_blocks(process);
    let mut trees = Vec::new();
    for _ in 0..SEARCHES {
        if !trees.is_empty() || blocks.iter().all(|block| block.layout.is_none()) {
            break;
        }
        process.refresh();
        trees = base::find_trees(process, &blocks);
    }
    if process.has_swap() && (!blocks.is_empty() || process.symbol("mallctl").is_some()) {
        make_up_for_swap(process, heap, &mut blocks, &mut trees);
    }
    if trees.is_empty() {
        if !blocks.is_empty() || process.symbol("mallctl").is_some() {
            heap.identify("jemalloc (unknown version)");
            heap.entry_point("mallctl");
            claim_tables(heap, &blocks);
            heap.note_no_tables("jemalloc", "releases 5.2 to 5.4");
        }
        return;
    }
    // Libraries may each bring a copy. Each takes the base blocks that hold its leaves and records,
    // and the last one those that are left.
    let mut unowned: Vec<_> = blocks.iter().collect();
    for (index, tree) in trees.iter().enumerate() {
        let is_last = index + 1 == trees.len();
        heap.run(|_, heap| {
            let records = walk_copy(process, heap, tree, &blocks, trees.len() == 1);
            let holds_any = |block: &BaseBlock| records.range(block.range.clone()).next().is_some();
            claim_tables(heap, unowned.extract_if(.., |b| is_last || holds_any(b)));
        });
    }
}

/// Adds the base blocks whose headers are in swap, and an empty tree if none was found.
fn make_up_for_swap(
    process: &Process,
    heap: &Heap<impl Sink>,
    blocks: &mut Vec<BaseBlock>,
    trees: &mut Vec<Tree>,
) {
    let by_vote = || blocks.iter().find_map(|b| swapped::vote(process, &b.range));
    let layout = trees.first().map(|tree| tree.layout).or_else(by_vote);
    let is_taken = |address| heap.taken_until(address).is_some();
    let more = swapped::find_blocks(process, blocks, layout, is_taken);
    let layout = layout.or_else(|| more.first()?.layout);
    blocks.extend(more);
    blocks.sort_unstable_by_key(|block| block.range.start);
    if let Some(layout) = layout.filter(|_| trees.is_empty()) {
        trees.push(Tree {
            root: process
                .symbol("mallctl")
                .map_or(Address::NULL, |(_, at)| at),
            layout,
            map: PageMap::new(layout.page_shift, layout.pointer_mask()),
        });
    }
}

fn claim_tables<'b>(heap: &mut Heap<impl Sink>, blocks: impl IntoIterator<Item = &'b BaseBlock>) {
    for block in blocks {
        heap.span(block.range.clone(), "jemalloc metadata");
        heap.metadata(block.range.clone());
    }
}

/// Describes one copy's heap, and returns the huge pages that its tree and records lie on.
fn walk_copy(
    process: &Process,
    heap: &mut Heap<impl Sink>,
    tree: &Tree,
    blocks: &[BaseBlock],
    is_only_copy: bool,
) -> BTreeSet<Address> {
    let Tree { root, layout, map } = tree;
    let module = process.module_at(*root);
    let build = module
        .filter(|_| process.wants_blocks())
        .map_or_else(Build::default, |module| Build::of(process, module));
    match &build.release {
        Some(release) => heap.identify(&format!("jemalloc {release}")),
        None => heap.identify(layout.name()),
    }
    heap.lives_in(module);
    let mut walk = Walk {
        page_size: 1 << layout.page_shift,
        tables: map
            .leaves
            .values()
            .map(|at| at.align_down(HUGE_PAGE))
            .collect(),
        ..Walk::default()
    };
    if process.wants_blocks() {
        walk.marks = caches::read(process, module, layout.release, blocks);
    }
    let read = |record| Extent::read(process, *layout, record);
    if process.has_swap() && is_only_copy {
        let (mut all, tables) = (map.whole(process, read), blocks.iter().map(|b| &b.range));
        heap.report_gaps_if(
            tables
                .clone()
                .any(|range| process.meets_swap(range.clone())),
        );
        let loose = tables.flat_map(|range| swapped::records(process, *layout, range.clone()));
        all.add(loose.collect());
        walk.leaf(process, heap, &all);
    } else {
        map.walk(process, read, |leaf| walk.leaf(process, heap, &leaf));
    }
    walk.claim_unrecorded_pages(process, heap, blocks);
    if process.wants_blocks() {
        walk.conclude(heap);
        let conf = Conf::read(process, module, &build);
        advice::advise(process, heap, &conf, &walk.kept);
    }
    walk.tables
}

#[derive(Default)]
struct Walk {
    page_size: u64,
    /// Whether large blocks have an extra page, as the first one to show it does.
    has_extra_page: Option<bool>,
    /// The huge pages that the leaves and records lie on.
    tables: BTreeSet<Address>,
    marks: Marks,
    slab: Slab,
    used_in_huge_pages: Vec<Range<Address>>,
    torn: Vec<Range<Address>>,
    /// `stats.allocated`, by the records' counts.
    allocated: u64,
    /// The bytes of profiled small blocks, and their part of `allocated`.
    promoted: u64,
    promoted_counted: u64,
    kept: Kept,
    /// Resident bytes of torn records.
    skipped: u64,
}

impl Walk {
    fn leaf(&mut self, process: &Process, heap: &mut Heap<impl Sink>, leaf: &Leaf<Extent>) {
        for (range, arena) in joined(leaf.records.iter().map(|e| (e.pages.clone(), e.arena))) {
            heap.span(range, &format!("jemalloc arena {arena}"));
        }
        let in_huge_pages = leaf.records.iter().filter(|extent| extent.in_huge_page);
        in_huge_pages.for_each(|extent| self.used_in_huge_pages.push(extent.pages.clone()));
        self.torn.extend(leaf.torn.iter().cloned());
        let tables = leaf.records.iter().map(|e| e.record.align_down(HUGE_PAGE));
        self.tables.extend(tables);
        self.has_extra_page = self.has_extra_page.or_else(|| {
            leaf.records
                .iter()
                .find_map(|extent| match extent.contents {
                    Contents::Large { has_extra_page, .. } => has_extra_page,
                    _ => None,
                })
        });
        if process.wants_blocks() {
            leaf.records
                .iter()
                .for_each(|extent| self.extent(process, heap, extent));
        }
    }

    /// Claims the pages that have no record: the huge page allocator's free ones, and torn ones.
    fn claim_unrecorded_pages(
        &mut self,
        process: &Process,
        heap: &mut Heap<impl Sink>,
        blocks: &[BaseBlock],
    ) {
        let used: Runs = self.used_in_huge_pages.drain(..).collect();
        let huge_pages = match used.bytes() {
            0 => Runs::default(),
            _ => base::find_huge_pages(process, blocks),
        };
        for range in huge_pages.iter() {
            for unused in used.gaps(range) {
                heap.span(unused.clone(), "jemalloc huge pages");
                heap.free(unused);
            }
        }
        // jemalloc may have neighbours, so only a torn range within one mapping is surely its own.
        let tables: Runs = blocks.iter().map(|block| block.range.clone()).collect();
        for range in self.torn.iter().flat_map(|torn| tables.gaps(torn.clone())) {
            if process.regions_in(range.clone()).len() == 1
                && huge_pages.bytes_in(range.clone()) == 0
            {
                self.skipped += process.resident_bytes(range.clone());
                heap.span(range.clone(), "jemalloc");
            }
        }
    }

    fn extent(&mut self, process: &Process, heap: &mut Heap<impl Sink>, extent: &Extent) {
        let pages = extent.pages.clone();
        match &extent.contents {
            Contents::Slab {
                block_size,
                free_count,
                bitmap,
            } => {
                let count = pages.size() / block_size;
                self.slab.begin(pages.start, *block_size, count);
                for index in (0..count).filter(|i| bitmap[*i as usize / 64] >> (i % 64) & 1 == 1) {
                    self.slab.set(index, Use::Free);
                }
                self.allocated += count.saturating_sub(*free_count) * block_size;
            }
            &Contents::Large {
                start,
                has_extra_page,
            } => {
                let size = pages.end - pages.start - self.extra_bytes(has_extra_page);
                let block = start..pages.end.min(start + size);
                for padding in [pages.start..block.start, block.end..pages.end] {
                    self.kept.padding += process.resident_bytes(padding.clone());
                    heap.metadata(padding);
                }
                self.slab.begin(block.start, block.size(), 1);
                self.allocated += block.size();
            }
            Contents::Promoted(block) => {
                // From 5.3.1 it gets only the pages that it needs, and is counted only if those
                // are as many as a large block's.
                let size = pages.end - pages.start - self.extra_bytes(None);
                let counted_as = if size < 4 * self.page_size { 0 } else { size };
                heap.metadata(pages.start..block.start);
                heap.metadata(block.end..pages.end);
                self.slab.begin(block.start, block.size(), 1);
                self.allocated += counted_as;
                self.promoted += block.size();
                self.promoted_counted += counted_as;
            }
            Contents::Dirty => {
                self.kept.dirty += process.resident_bytes(pages.clone());
                return heap.free(pages);
            }
            Contents::Muzzy => {
                self.kept.muzzy += process.resident_bytes(pages.clone());
                return heap.free(pages);
            }
            Contents::Retained => return heap.free(pages),
        }
        self.slab.apply(&self.marks);
        self.slab.report(heap);
    }

    /// What an extent for one block has beyond that block's pages.
    fn extra_bytes(&self, has_extra_page: Option<bool>) -> u64 {
        u64::from(has_extra_page.or(self.has_extra_page) == Some(true)) * self.page_size
    }

    fn conclude(&self, heap: &mut Heap<impl Sink>) {
        let cached = heap.totals().cached;
        heap.counter(Counter {
            name: "stats.allocated".to_owned(),
            value: Some(self.allocated),
            terms: vec![
                Term::plus("freed blocks in thread caches, counted as in use", cached),
                Term::plus("the thread caches' own tables", self.slab.table_bytes),
                Term::between(
                    "small blocks that prof:true sampled, counted as large or not at all",
                    self.promoted,
                    self.promoted_counted,
                ),
            ],
        });
        heap.predict_release(self.kept.dirty + self.kept.muzzy);
        heap.skipped(self.skipped);
    }
}
