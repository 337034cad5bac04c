//! mimalloc 2, shared or built into the program, recognised by its segments' headers.
//!
//! mimalloc 3 has no segments. Its arenas are claimed, but not split.

mod segment;

use super::scan;
use super::slab::{self, Marks, Slab, Use};
use crate::{Counter, Heap, Process, Term};
use rustc_hash::FxHashSet;
use segment::{Layout, Page, Run, SEGMENT_SIZE, Segment};

const RETRIES: usize = 2;
/// More than any release's `mi_heap_t`, and than the thread's data that follows it.
const HEAP_SIZE: u64 = 3200;
const THREAD_DATA_SIZE: u64 = 1536;

pub(super) fn walk(process: &Process, heap: &mut Heap) {
    let segments = find_segments(process);
    for segment in &segments {
        heap.span(segment.range.clone(), "mimalloc segment");
    }
    let Some(layout) = Layout::vote(process, &segments) else {
        return fall_back(process, heap, !segments.is_empty());
    };
    heap.identify(layout.name());
    let mut walk = Walk {
        process,
        layout,
        marks: Marks::default(),
        slab: Slab::default(),
        used: 0,
        collectable: 0,
        skipped: 0,
    };
    walk.read_heaps(heap, &segments);
    if process.wants_blocks() {
        segments
            .iter()
            .for_each(|segment| walk.segment(heap, segment));
        walk.conclude(heap);
    }
}

fn find_segments(process: &Process) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for start in scan::resident_boundaries(process, SEGMENT_SIZE) {
        let around = segments.last_mut().filter(|last| last.range.end > start);
        if around.as_ref().is_some_and(|huge| huge.thread != 0) {
            continue;
        }
        if let Some(segment) = Segment::read(process, start) {
            // A freed huge segment leaves its header behind, while its rest is used again.
            if let Some(freed) = around {
                freed.range.end = start;
            }
            segments.push(segment);
        }
    }
    segments
}

/// mimalloc 3 begins an arena with the address and size of the mapping that it lies in.
fn fall_back(process: &Process, heap: &mut Heap, has_segments: bool) {
    const ARENA_ALIGNMENT: u64 = 4 << 20;
    if !has_segments && process.symbol("mi_malloc").is_none() {
        return;
    }
    let mut has_pages = has_segments;
    let region_starts = process
        .regions()
        .iter()
        .filter(|r| r.is_anonymous() && r.resident > 0)
        .map(|r| r.start);
    for start in scan::resident_boundaries(process, ARENA_ALIGNMENT).chain(region_starts) {
        if let Some([base, size]) = scan::fields(process, start)
            && base == start
            && size >= SEGMENT_SIZE
            && process.is_mapped(start..start.saturating_add(size))
        {
            heap.span(start..start + size, "mimalloc arena");
            has_pages = true;
        }
    }
    // CPython and others carry a mimalloc that they may never use.
    if has_pages
        || process
            .symbol("malloc")
            .is_some_and(|(module, _)| process.symbol_in(module, "mi_malloc").is_some())
    {
        heap.identify("mimalloc (unknown version)");
        slab::note_unknown_version(heap, "mimalloc", "release builds of 2.0.9 to 2.2");
    }
}

struct Walk<'p> {
    process: &'p Process<'p>,
    layout: Layout,
    marks: Marks,
    slab: Slab,
    /// The bytes of the blocks that the pages count as used.
    used: u64,
    /// Resident bytes: what `mi_collect(true)` in the main thread returns, and torn pages.
    collectable: u64,
    skipped: u64,
}

impl Walk<'_> {
    /// Claims each thread's own mapping, and marks the blocks that other threads freed into its
    /// full pages. Their list precedes the thread's id.
    fn read_heaps(&mut self, heap: &mut Heap, segments: &[Segment]) {
        let process = self.process;
        let (mut seen, mut marks) = (FxHashSet::default(), Marks::default());
        for segment in segments.iter().filter(|segment| segment.thread != 0) {
            let runs = segment.runs(process, self.layout);
            for run in &runs {
                let &Run::Page(Page { heap: owner, .. }) = run else {
                    continue;
                };
                if !seen.insert(owner) || !scan::is_pointer(process, owner) {
                    continue;
                }
                let mut words = scan::set_words(process, owner..owner + HEAP_SIZE);
                let Some((id, _)) = words.find(|&(_, word)| word == segment.thread) else {
                    continue;
                };
                // Each full page puts at most one block there.
                let most = segments.len() as u64 * (SEGMENT_SIZE >> 16);
                marks.add_list(process, process.u64(id - 8).unwrap_or(0), most);
                let data = process
                    .u64(owner)
                    .filter(|data| (owner..owner + HEAP_SIZE).contains(data));
                if let Some(data) = data.filter(|_| owner.is_multiple_of(process.page_size())) {
                    let mapping =
                        owner..(data + THREAD_DATA_SIZE).next_multiple_of(process.page_size());
                    heap.span(mapping.clone(), "mimalloc thread data");
                    heap.metadata(mapping);
                }
            }
        }
        self.marks = marks.sorted();
    }

    fn segment(&mut self, heap: &mut Heap, segment: &Segment) {
        let process = self.process;
        let (mut in_free_slices, mut in_empty_pages) = (0, 0);
        let (mut is_used, mut is_main_threads) = (false, segment.thread == 0);
        heap.metadata(segment.range.start..segment.header_end);
        for run in segment.runs(process, self.layout) {
            match run {
                Run::Free(slices) => {
                    in_free_slices += process.resident_bytes(slices.clone());
                    heap.free(slices);
                }
                Run::Torn(slices) => {
                    self.skipped += process.resident_bytes(slices);
                    is_used = true;
                }
                Run::Page(page) => {
                    // The main thread's heap is a static variable.
                    is_main_threads |= process.module_at(page.heap).is_some();
                    match self.page(heap, segment, &page) && !self.slab.has_live_blocks() {
                        true => in_empty_pages += process.resident_bytes(page.slices),
                        false => is_used = true,
                    }
                }
            }
        }
        // The earlier releases put off returning slices, and look at the deadline only when
        // another page of the segment is freed or taken over.
        let is_disturbed = in_empty_pages > 0 || segment.thread == 0;
        self.collectable += match self.layout {
            _ if !is_main_threads => 0,
            _ if !is_used => process.resident_bytes(segment.range.clone()),
            Layout::V2_1Later => in_free_slices + in_empty_pages,
            _ if is_disturbed && segment.has_purge_pending(process) => in_free_slices,
            _ => 0,
        };
    }

    /// Reports the page's blocks, unless its lists keep disagreeing with its count.
    fn page(&mut self, heap: &mut Heap, segment: &Segment, page: &Page) -> bool {
        let (process, layout) = (self.process, self.layout);
        let reread = |_| {
            process.refresh();
            match segment.run_at(process, layout, page.slices.start)? {
                Run::Page(now) if now.slices == page.slices => Some(now),
                _ => None,
            }
        };
        let mut readings = std::iter::once(page.clone()).chain((0..RETRIES).filter_map(reread));
        let Some(page) = readings.find(|page| self.mark_free_blocks(page).is_some()) else {
            self.skipped += process.resident_bytes(page.slices.clone());
            return false;
        };
        self.used += page.used * page.block_size;
        self.slab.apply(&self.marks);
        heap.metadata(page.slices.start..page.first_block);
        self.slab.report(heap);
        heap.free(self.slab.end()..page.slices.end);
        true
    }

    fn mark_free_blocks(&mut self, page: &Page) -> Option<()> {
        self.slab
            .begin(page.first_block, page.block_size, page.capacity);
        let [free, local] = page
            .free_lists
            .map(|head| self.slab.mark_list(self.process, head, Use::Free));
        self.slab
            .mark_list(self.process, page.remote_list, Use::Cached)?;
        (free? + local? + page.used == page.capacity).then_some(())
    }

    fn conclude(&self, heap: &mut Heap) {
        let cached = heap.cached_bytes();
        // Release builds keep no total. This is what `mi_heap_visit_blocks` adds up to.
        heap.counter(Counter {
            name: "mimalloc's counts of used blocks".to_owned(),
            value: Some(self.used),
            terms: vec![Term::plus(
                "freed by other threads and not yet collected",
                cached,
            )],
        });
        heap.predict_release(self.collectable);
        heap.release_remedy(
            "call mi_collect(true) after a busy phase, in each thread that allocated, or set \
             MIMALLOC_PURGE_DELAY=0 (MIMALLOC_DECOMMIT_DELAY in 2.0)",
        );
        heap.claims().finding(
            cached,
            "was freed by other threads than its owner, and mimalloc reuses it only when the owner allocates",
            "call mi_collect(false) from time to time in threads that allocate and then idle",
        );
        slab::note_skipped(heap, "mimalloc", self.skipped);
    }
}
