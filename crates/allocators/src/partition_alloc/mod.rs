//! PartitionAlloc, which is Chromium's malloc and holds its strings and array buffers.
//!
//! Its pools hand out super pages of 2 MiB. Each has a page of records, one for each of its
//! partition pages, and a run of those is a slot span of equal blocks. A large block has super
//! pages of its own. All partitions are reported together.

mod caches;
mod records;

use crate::scan::data_words;
use crate::slab::{Marks, Slab, Use};
use crate::{Heap, Sink};
use ptally_process::{Address, Counter, Process, Region, Runs, Term};
use records::{Contents, SlotSpan, SuperPage};
use std::collections::BTreeSet;

const NAME: &str = "PartitionAlloc";
const SUPER_PAGE: u64 = 2 << 20;
const RETRIES: usize = 2;

/// The unit of slot spans. The first and the last of a super page hold none.
fn partition_page(process: &Process) -> u64 {
    4 * process.page_size()
}

pub(super) fn walk(process: &Process, heap: &mut Heap<impl Sink>) {
    let Some(starts) = guarded_boundaries(process) else {
        return;
    };
    let offsets = record_offsets(process, &starts);
    let read = |&start: &Address| {
        let mut places = offsets.iter().map(|&n| Address(start.0.wrapping_add(n)));
        places.find_map(|records| SuperPage::read(process, start, records))
    };
    let pages: Vec<SuperPage> = starts.iter().filter_map(read).collect();
    if pages.is_empty() {
        if process.symbol("ChromeMain").is_some() {
            heap.note_no_tables(NAME, "Chromium 150 to 156");
        }
        return;
    }
    heap.identify(NAME);
    heap.eludes_hooks();
    let spans: Runs = pages.iter().map(|page| page.range.clone()).collect();
    spans.iter().for_each(|span| heap.span(span, NAME));
    let records = |page: &SuperPage| page.records..page.records + process.page_size();
    for page in (pages.iter()).filter(|page| !page.range.contains(&page.records)) {
        heap.span(records(page), "PartitionAlloc metadata");
        if process.wants_blocks() {
            heap.metadata(records(page));
        }
    }
    if !process.wants_blocks() {
        return;
    }
    let mut walk = Walk {
        process,
        marks: caches::cached_blocks(process, &spans),
        slab: Slab::default(),
        skipped: 0,
    };
    pages.iter().for_each(|page| walk.super_page(heap, page));
    let totals = heap.totals();
    heap.counter(Counter {
        name: "allocated_size".to_owned(),
        value: Some(totals.live + totals.cached),
        terms: vec![Term::plus("thread caches", totals.cached)],
    });
    heap.skipped(walk.skipped);
}

/// Where super pages may start, by the map alone: a guard there, and open memory soon after.
/// There are none unless the map has a pool, and a first slot span in its place.
fn guarded_boundaries(process: &Process) -> Option<BTreeSet<Address>> {
    const SMALLEST_POOL: u64 = 1 << 30;
    let is_closed = |region: &Region| region.is_anonymous() && !region.protection.is_accessible();
    let regions = || process.regions().iter();
    regions().find(|region| is_closed(region) && region.size() >= SMALLEST_POOL)?;
    let open = || {
        let open = regions().filter(|region| region.is_anonymous() && region.protection.write);
        (open.map(|region| region.start)).filter(|start| {
            (process.region_at(start.align_down(SUPER_PAGE))).is_some_and(is_closed)
        })
    };
    open().find(|&start| start % SUPER_PAGE == partition_page(process))?;
    Some(open().map(|start| start.align_down(SUPER_PAGE)).collect())
}

/// How far a super page's records may be from its start. They are its second page, or lie in a
/// region of their own at a distance that a variable holds for each pool.
fn record_offsets(process: &Process, starts: &BTreeSet<Address>) -> Vec<u64> {
    /// There are four pools at most, so this leaves room for words that fit by chance.
    const MOST_OFFSETS: usize = 32;
    let page = process.page_size();
    let leads_to_records = |&offset: &u64| {
        let mut places = starts.iter().map(|s| Address(s.0.wrapping_add(offset)));
        places.any(|at| records::is_lone_page(process, at))
    };
    let distances: BTreeSet<u64> = (process.modules().iter())
        .flat_map(|module| data_words(process, module))
        .map(|(_, word)| word)
        .filter(|word| word.is_multiple_of(page) && word.cast_signed().unsigned_abs() >= 1 << 30)
        .collect();
    let outside = distances.into_iter().filter(leads_to_records);
    std::iter::once(page)
        .chain(outside.take(MOST_OFFSETS))
        .collect()
}

struct Walk<'p> {
    process: &'p Process<'p>,
    marks: Marks,
    slab: Slab,
    skipped: u64,
}

impl Walk<'_> {
    fn super_page(&mut self, heap: &mut Heap<impl Sink>, page: &SuperPage) {
        let process = self.process;
        let mut at = page.range.start + partition_page(process);
        heap.metadata(page.range.start..at);
        match &page.contents {
            Contents::Large(block) => {
                heap.free(at..block.start);
                heap.live(block.clone());
                at = block.end;
            }
            Contents::Spans(spans) => {
                for span in spans {
                    heap.free(at..span.range.start);
                    self.slot_span(heap, span);
                    at = span.range.end;
                }
            }
            Contents::Unknown => {
                self.skipped += process.resident_bytes(at..page.range.end);
                return;
            }
        }
        heap.free(at..page.range.end);
    }

    fn slot_span(&mut self, heap: &mut Heap<impl Sink>, span: &SlotSpan) {
        let process = self.process;
        let is_read = (0..=RETRIES).any(|attempt| {
            if attempt > 0 {
                process.refresh();
            }
            self.mark_free_slots(span).is_some()
        });
        if is_read {
            self.slab.apply(&self.marks);
            self.slab.report(heap);
            heap.free(self.slab.end()..span.range.end);
        } else {
            self.skipped += process.resident_bytes(span.range.clone());
        }
    }

    /// Fails unless the free list has just the slots that the counts leave over.
    fn mark_free_slots(&mut self, span: &SlotSpan) -> Option<()> {
        let start = span.range.start;
        let state = span.state(self.process)?;
        self.slab.begin(start, span.slot_size, state.provisioned);
        let mut free = state.free_list;
        for _ in 0..state.provisioned.checked_sub(state.allocated)? {
            let offset = free.offset_from(start)?;
            let index = offset / span.slot_size;
            (index < state.provisioned && offset.is_multiple_of(span.slot_size)).then_some(())?;
            self.slab.set(index, Use::Free);
            free = next_free(self.process, free)?;
        }
        free.is_null().then_some(())
    }
}

/// The block after `block` on its list. A link is an offset in the pool, or in older versions an
/// address, with its bytes reversed.
fn next_free(process: &Process, block: Address) -> Option<Address> {
    const POOL: u64 = 16 << 30;
    Some(match process.u64(block)?.swap_bytes() {
        0 => Address::NULL,
        link => block.align_down(POOL) + link % POOL,
    })
}
