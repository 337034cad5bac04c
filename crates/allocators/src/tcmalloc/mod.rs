//! gperftools' tcmalloc, shared or built into the program.
//!
//! The central free lists are recognised by shape. One of their spans leads to the page map, and
//! that to every span. Google's newer TCMalloc is another allocator, and is not read.

mod roots;
mod span;
mod swapped;

use crate::page_map::{Leaf, PageMap, joined};
use crate::slab::{Marks, Slab, Use};
use crate::{Heap, Overhead, Sink};
use ptally_process::{Address, AddressRange, Counter, Module, Process, Remedy, Runs};
use roots::Roots;
use span::{Contents, Span};
use std::collections::BTreeSet;
use std::ops::Range;
use swapped::Classes;

const LABEL: &str = "tcmalloc page heap";
/// tcmalloc takes memory for its tables in pieces of this size.
const METADATA_CHUNK: u64 = 8 << 20;
/// The page map's root and cache alone make the bss this large.
const SMALLEST_BSS: u64 = 512 << 10;
/// A run of small blocks has no more of them than its 16-bit count can hold.
const MOST_BLOCKS: u64 = 1 << 16;
const RETRIES: usize = 2;
const USUAL_PAGE_SHIFT: u32 = 13;

pub(super) fn walk(process: &Process, heap: &mut Heap<impl Sink>) {
    let may_hold_it = |module: &&Module| {
        module.bss.iter().any(|bss| bss.size() >= SMALLEST_BSS)
            && (process.modules().len() == 1 || process.symbol_in(module, "malloc").is_some())
    };
    let found = process
        .modules()
        .iter()
        .filter(may_hold_it)
        .find_map(|module| {
            let roots = Roots::find(process, module)?;
            Some((roots.page_map(process)?, roots))
        });
    // A search of these passes over the pages in swap unawares.
    let mut variables = process
        .modules()
        .iter()
        .filter(may_hold_it)
        .flat_map(|m| &m.bss);
    let misses_roots = process.has_swap() && variables.any(|bss| process.meets_swap(bss.clone()));
    let (map, roots) = match found {
        Some((map, roots)) => (map, Some(roots)),
        None if misses_roots && process.symbol("tc_malloc").is_some() => {
            (PageMap::new(USUAL_PAGE_SHIFT, u64::MAX), None)
        }
        None => return fall_back(process, heap),
    };
    heap.identify("gperftools tcmalloc");
    let caches = (roots.as_ref()).map_or_else(Vec::new, |roots| roots.thread_caches(process));
    let marks = match &roots {
        Some(roots) if process.wants_blocks() => roots.cached_blocks(process, &caches),
        _ => Marks::default(),
    };
    let misses_caches = process.met_swap();
    let read = |record| Span::read(process, map.page_shift, record);
    let whole = process.has_swap().then(|| {
        let mut all = map.whole(process, read);
        all.add(swapped::spans(process, map.page_shift, &all));
        all
    });
    let spans = whole.as_ref().map_or(&[][..], |all| &all.records);
    if roots.is_none() && spans.is_empty() {
        return fall_back(process, heap);
    }
    heap.report_gaps_if(misses_roots);
    let class_sizes = roots.map_or_else(|| swapped::class_sizes(process, spans), |r| r.class_sizes);
    let mut walk = Walk {
        process,
        class_sizes: &class_sizes,
        page_shift: map.page_shift,
        marks,
        doubted: misses_caches.then(|| Classes::of(spans)),
        slab: Slab::default(),
        spans: Vec::new(),
        table_pages: caches
            .iter()
            .map(|&cache| cache / process.page_size())
            .collect(),
        unreturned: 0,
        skipped: 0,
    };
    match &whole {
        Some(all) => walk.leaf(heap, all),
        None => map.walk(process, read, |leaf| walk.leaf(heap, &leaf)),
    }
    walk.claim_tables(heap, &map);
    if process.wants_blocks() {
        walk.conclude(process, heap);
    }
}

/// Without its tables, the memory that tcmalloc took with `sbrk` is still known to be its own, if
/// that is what its exported total says.
fn fall_back(process: &Process, heap: &mut Heap<impl Sink>) {
    if process.symbol("tc_malloc").is_none() {
        return;
    }
    heap.identify("tcmalloc (unknown version)");
    let taken = process
        .symbol("TCMalloc_SystemTaken")
        .and_then(|(_, at)| process.u64(at));
    let grown = || {
        process
            .regions()
            .iter()
            .filter(|region| region.name == "[heap]")
    };
    if taken.is_some_and(|taken| {
        grown().map(|r| r.size()).sum::<u64>().abs_diff(taken) < METADATA_CHUNK / 8
    }) {
        grown().for_each(|region| heap.span(region.range(), LABEL));
    }
    heap.note_no_tables("tcmalloc", "release builds of gperftools 2.10 to 2.18");
}

struct Walk<'p> {
    process: &'p Process<'p>,
    class_sizes: &'p [u64],
    page_shift: u32,
    marks: Marks,
    /// Set if swap hides a part of the caches. A block that links to one of its class may be in them.
    doubted: Option<Classes>,
    slab: Slab,
    spans: Vec<Range<Address>>,
    /// The numbers of the pages that span records and thread caches lie on.
    table_pages: BTreeSet<u64>,
    /// Resident bytes: of free spans that a release returns, and of torn ones.
    unreturned: u64,
    skipped: u64,
}

impl Walk<'_> {
    fn leaf(&mut self, heap: &mut Heap<impl Sink>, leaf: &Leaf<Span>) {
        let runs = joined(leaf.records.iter().map(|span| (span.pages.clone(), ())));
        for range in runs
            .into_iter()
            .map(|(range, ())| range)
            .chain(leaf.torn.iter().cloned())
        {
            heap.span(range.clone(), LABEL);
            self.spans.push(range);
        }
        self.skipped += leaf
            .torn
            .iter()
            .map(|r| self.process.resident_bytes(r.clone()))
            .sum::<u64>();
        for span in &leaf.records {
            self.table_pages
                .insert(span.record / self.process.page_size());
            if self.process.wants_blocks() {
                self.span(heap, span);
            }
        }
    }

    fn span(&mut self, heap: &mut Heap<impl Sink>, span: &Span) {
        let process = self.process;
        let page_shift = self.page_shift;
        let reread = |_| {
            process.refresh();
            Span::read(process, page_shift, span.record).filter(|now| now.pages == span.pages)
        };
        let mut readings = std::iter::once(span.clone()).chain((0..RETRIES).filter_map(reread));
        if !readings.any(|span| self.report(heap, span).is_some()) {
            self.skipped += process.resident_bytes(span.pages.clone());
        }
    }

    /// Reports nothing if the span's free list disagrees with its count.
    fn report(
        &mut self,
        heap: &mut Heap<impl Sink>,
        Span {
            pages, contents, ..
        }: Span,
    ) -> Option<()> {
        match contents {
            Contents::Slab {
                class,
                taken,
                free_list,
            } => {
                let size = *self.class_sizes.get(class)?;
                let count = pages
                    .size()
                    .checked_div(size)
                    .filter(|&n| n <= MOST_BLOCKS)?;
                self.slab.begin(pages.start, size, count);
                let (process, free) = (self.process, count.checked_sub(taken)?);
                if self.slab.mark_list(process, free_list, Use::Free) != Some(free) {
                    self.slab.mark_by_links(process, free)?;
                }
                self.slab.apply(&self.marks);
                if let Some(classes) = &self.doubted {
                    let is_link = |word| classes.has_block(class, size, word);
                    (self.slab).doubt(|block| process.address(block).is_none_or(is_link));
                }
                self.slab.report(heap);
                heap.free(self.slab.end()..pages.end);
            }
            Contents::Large => heap.live(pages),
            Contents::Free => {
                self.unreturned += self.process.resident_bytes(pages.clone());
                heap.free(pages);
            }
            Contents::Returned => heap.free(pages),
        }
        Some(())
    }

    /// Nothing lists the chunks that hold tcmalloc's tables. A gap between spans that holds tables
    /// and is a whole number of chunks is all theirs; elsewhere only the known pages are claimed.
    fn claim_tables(&self, heap: &mut Heap<impl Sink>, map: &PageMap) {
        let page = self.process.page_size();
        let leaves = map
            .leaves
            .values()
            .map(|&leaf| leaf.align_down(page)..(leaf + map.leaf_size()).align_up(page));
        let known: Runs = (self
            .table_pages
            .iter()
            .map(|number| Range::of(number * page..(number + 1) * page)))
        .chain(leaves)
        .collect();
        let spans: Runs = self.spans.iter().cloned().collect();
        let alignment_slack = 2 << map.page_shift;
        let mut tables = Vec::new();
        for region in self
            .process
            .regions()
            .iter()
            .filter(|region| known.bytes_in(region.range()) > 0)
        {
            for gap in spans.gaps(region.range()) {
                let size = gap.size();
                let is_chunks = size >= METADATA_CHUNK && size % METADATA_CHUNK <= alignment_slack;
                match is_chunks && known.bytes_in(gap.clone()) > 0 {
                    true => tables.push(gap),
                    false => tables.extend(known.within(gap)),
                }
            }
        }
        for range in tables {
            heap.span(range.clone(), "tcmalloc metadata");
            heap.metadata(range);
        }
    }

    fn conclude(&self, process: &Process, heap: &mut Heap<impl Sink>) {
        // tcmalloc takes every cache, free list and span's tail off its total.
        heap.counter(Counter {
            name: "generic.current_allocated_bytes".to_owned(),
            value: Some(heap.totals().live),
            terms: Vec::new(),
        });
        const DECOMMIT: &str = "TCMALLOC_AGGRESSIVE_DECOMMIT";
        let call = "call `MallocExtension::instance()->ReleaseFreeMemory()` after a busy phase";
        let is_on = |value: String| value.starts_with(['t', 'T', 'y', 'Y', '1']);
        let remedy = match process.variable(DECOMMIT).is_some_and(is_on) {
            true => Remedy::new(call),
            false => Remedy::setting([(DECOMMIT.to_owned(), "true".to_owned())])
                .then(&format!(", at the cost of page faults; or {call}")),
        };
        heap.releasable(self.unreturned, remedy);
        let text = "is in tcmalloc's thread and transfer caches, which no release empties";
        let remedy = "call `MallocExtension::instance()->MarkThreadIdle()` in a thread before it \
                      idles; the saving is not known, since the transfer caches keep a part";
        let cached = heap.totals().cached;
        heap.finding(Overhead::ThreadCaches, cached, text, Remedy::new(remedy));
        heap.skipped(self.skipped);
    }
}
