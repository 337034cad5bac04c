//! mimalloc, shared or built into the program. Release 2 is recognised by its segments' headers,
//! and release 3 by its arenas'.

mod advice;
mod arena;
mod page;
mod record;
mod segment;

use crate::slab::Marks;
use crate::{Heap, Overhead, Sink, scan};
use advice::Collect;
use arena::{Arena, PageMap};
use page::{Page, Pages, SLICE_SIZE};
use ptally_process::{Address, AddressRange, Counter, Module, Process, Runs, Term};
use rustc_hash::FxHashSet;
use segment::{Layout, Run, SEGMENT_SIZE, Segment};

/// More than any release's `mi_heap_t`, and than the thread's data that follows it.
const HEAP_SIZE: u64 = 3200;
const THREAD_DATA_SIZE: u64 = 1536;

pub(super) fn walk(process: &Process, heap: &mut Heap<impl Sink>) {
    let segments = find_segments(process);
    if !segments.is_empty() {
        heap.run(|_, heap| walk_segments(process, heap, &segments));
    }
    // Libraries may each bring a copy.
    let mut arenas = Arena::find_all(process);
    let module_of = |arena: &Arena| arena.variable.and_then(|at| process.module_at(at));
    let key = |arena: &Arena| module_of(arena).map(|module| module.range.start);
    arenas.sort_by_key(key);
    for arenas in arenas.chunk_by(|a, b| key(a) == key(b)) {
        heap.run(|_, heap| {
            let module = module_of(&arenas[0]);
            match module {
                Some(_) => heap.lives_in(module),
                None => heap.entry_point("mi_malloc"),
            }
            for arena in arenas {
                heap.span(arena.range.clone(), "mimalloc arena");
            }
            let find = |arena| PageMap::find(process, arena, module);
            // Only a page proves the map, and none is needed once all are freed.
            let is_empty = || arenas.iter().all(|arena| arena.is_empty(process));
            let Some(map) =
                (arenas.iter().find_map(find)).or_else(|| is_empty().then(PageMap::default))
            else {
                return note_unknown(heap);
            };
            heap.identify("mimalloc 3");
            walk_arenas(process, heap, arenas, &map, module);
        });
    }
    // CPython and others carry a mimalloc that they may never use.
    if segments.is_empty() && arenas.is_empty() && process.exports_beside_malloc("mi_malloc") {
        note_unknown(heap);
    }
}

fn note_unknown(heap: &mut Heap<impl Sink>) {
    heap.identify("mimalloc (unknown version)");
    heap.note_no_tables("mimalloc", "plain release builds of 2.0.9 to 3.7");
}

fn walk_segments(process: &Process, heap: &mut Heap<impl Sink>, segments: &[Segment]) {
    heap.entry_point("mi_malloc");
    for segment in segments {
        heap.span(segment.range.clone(), "mimalloc segment");
    }
    let Some(layout) = Layout::vote(process, segments) else {
        return note_unknown(heap);
    };
    heap.identify(layout.name());
    let mut walk = Walk {
        process,
        layout,
        pages: Pages::default(),
        collectable: 0,
        main_heap: None,
    };
    walk.read_heaps(heap, segments);
    if process.wants_blocks() {
        for segment in segments {
            walk.segment(heap, segment);
        }
        let module = walk.main_heap.and_then(|at| process.module_at(at));
        conclude(
            heap,
            &walk.pages,
            walk.collectable,
            Collect::of(process, module),
        );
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
    if process.has_swap() && (!segments.is_empty() || process.symbol("mi_malloc").is_some()) {
        let known: Runs = segments.iter().map(|it| it.range.clone()).collect();
        let swapped = process.swapped_in(Address::NULL..Address::MAX);
        let starts =
            swapped.flat_map(|run| (run.start.align_up(SEGMENT_SIZE)..run.end).every(SEGMENT_SIZE));
        let unknown = starts.filter(|&start| known.run_at(start).is_none());
        segments.extend(unknown.filter_map(|start| Segment::without_header(process, start)));
    }
    segments
}

/// What no page of an arena covers is free, but for the slices that hold threads' own data.
fn walk_arenas(
    process: &Process,
    heap: &mut Heap<impl Sink>,
    arenas: &[Arena],
    map: &PageMap,
    module: Option<&Module>,
) {
    let in_arenas: Runs = arenas.iter().map(|arena| arena.range.clone()).collect();
    for (page, _) in map
        .pages
        .iter()
        .filter(|(page, _)| in_arenas.run_at(page.first_block).is_none())
    {
        heap.span(page.slices.clone(), "mimalloc large block");
    }
    for table in map
        .tables
        .iter()
        .filter(|table| in_arenas.bytes_in(table.clone()) == 0)
    {
        heap.span(table.clone(), "mimalloc page map");
        heap.metadata(table);
    }
    if !process.wants_blocks() {
        return;
    }
    let in_pages: Runs = map
        .pages
        .iter()
        .map(|(page, _)| page.slices.clone())
        .collect();
    let mut pages = Pages::default();
    let mut collectable = arenas
        .iter()
        .map(|arena| arena.purgeable(process, &in_pages))
        .sum();
    for (page, record) in &map.pages {
        let is_empty = pages.report(process, heap, page, || {
            map.layout.read_page(process, *record)
        });
        if is_empty && process.module_at(page.heap).is_some() {
            collectable += process.resident_bytes(page.slices.clone());
        }
    }

    let thread_data: FxHashSet<u64> = map
        .pages
        .iter()
        .map(|(page, _)| page.heap / SLICE_SIZE)
        .collect();
    for arena in arenas {
        for start in arena.range.clone().every(SLICE_SIZE) {
            match in_pages.run_at(start) {
                Some(_) => {}
                None if arena.is_table(start) || thread_data.contains(&(start / SLICE_SIZE)) => {
                    heap.metadata(start..start + SLICE_SIZE)
                }
                None => heap.free(start..start + SLICE_SIZE),
            }
        }
    }
    heap.without_huge_pages(advice::without_huge_pages(process, module));
    conclude(heap, &pages, collectable, Collect::of(process, module));
}

/// A walk of release 2's segments.
struct Walk<'p> {
    process: &'p Process<'p>,
    layout: Layout,
    pages: Pages,
    /// The resident bytes that `mi_collect(true)` in the main thread returns.
    collectable: u64,
    /// The main thread's heap, which lies in the module that has mimalloc in it.
    main_heap: Option<Address>,
}

impl Walk<'_> {
    /// Claims each thread's own mapping, and marks the blocks that other threads freed into its
    /// full pages. Their list precedes the thread's id.
    fn read_heaps(&mut self, heap: &mut Heap<impl Sink>, segments: &[Segment]) {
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
                let most = segments.len() as u64 * (SEGMENT_SIZE / SLICE_SIZE);
                marks.add_list(process, process.address(id - 8).unwrap_or_default(), most);
                let data = process
                    .address(owner)
                    .filter(|data| (owner..owner + HEAP_SIZE).contains(data));
                if let Some(data) = data.filter(|_| owner.is_aligned(process.page_size())) {
                    let mapping = owner..(data + THREAD_DATA_SIZE).align_up(process.page_size());
                    heap.span(mapping.clone(), "mimalloc thread data");
                    heap.metadata(mapping);
                }
            }
        }
        self.pages.marks = marks.sorted();
    }

    fn segment(&mut self, heap: &mut Heap<impl Sink>, segment: &Segment) {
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
                    self.pages.skipped += process.resident_bytes(slices);
                    is_used = true;
                }
                Run::Page(page) => {
                    // The main thread's heap is a static variable.
                    if process.module_at(page.heap).is_some() {
                        is_main_threads = true;
                        self.main_heap = Some(page.heap);
                    }
                    let reread = || match segment.run_at(process, self.layout, page.slices.start)? {
                        Run::Page(now) => Some(now),
                        _ => None,
                    };
                    match self.pages.report(process, heap, &page, reread) {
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
}

fn conclude(heap: &mut Heap<impl Sink>, pages: &Pages, collectable: u64, collect: Collect) {
    let cached = heap.totals().cached;
    // Release builds keep no total. This is what `mi_heap_visit_blocks` adds up to.
    heap.counter(Counter {
        name: "mimalloc's counts of used blocks".to_owned(),
        value: Some(pages.used),
        terms: vec![Term::plus(
            "freed by other threads and not yet collected",
            cached,
        )],
    });
    // One call cures both, so the larger cause gets the finding.
    if cached <= collectable / 2 {
        let when = "after a busy phase, in each thread that allocated";
        heap.releasable(collectable, collect.remedy(when));
    } else {
        heap.predict_release(collectable);
        let text = "was freed by other threads than its owner, and mimalloc reuses it only when \
                    the owner allocates";
        let remedy = collect.remedy("in threads that allocate and then idle");
        let remedy = match collectable >= cached / 2 {
            true => remedy.saving(collectable),
            false => remedy.then("; the saving is known only for the main thread"),
        };
        heap.finding(Overhead::RemoteFrees, cached, text, remedy);
    }
    heap.skipped(pages.skipped);
}
