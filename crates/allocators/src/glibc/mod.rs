//! glibc's malloc, from 2.17 on, stripped or static.
//!
//! Nothing here depends on a version number or a symbol: each structure is found by its shape and
//! checked against another.

mod advice;
mod arenas;
mod caches;
mod chain;
mod chunk_set;
mod chunks;
mod fastbins;
mod link_counts;
mod mmapped;
mod survey;
mod swapped;
mod tuning;
mod walk;

use crate::{Heap, Sink};
use arenas::Malloc;
use caches::Caches;
use ptally_process::{AddressRange, Counter, Process, Term};
use swapped::LooseLinks;
use tuning::Tunable;
use walk::{Sums, Walk};

pub(super) fn walk(process: &Process, heap: &mut Heap<impl Sink>) {
    let mut found = Malloc::find(process);
    if process.has_swap() && process.met_swap() {
        found = swapped::find_arenas(process).or(found);
    }
    let Some(mut malloc) = found else {
        return;
    };
    heap.identify("glibc malloc");
    let mapped = mmapped::find(process, heap, &mut malloc);
    for (index, arena) in malloc.arenas.iter().enumerate() {
        let label = match index {
            0 => "malloc main arena".to_owned(),
            _ => format!("malloc arena {index}"),
        };
        arena
            .segments
            .iter()
            .for_each(|segment| heap.span(segment.reserved.clone(), &label));
    }
    mapped
        .iter()
        .for_each(|chunk| heap.span(chunk.mapping.clone(), "malloc large block"));
    if !process.wants_blocks() {
        return;
    }

    let caches = Caches::read(process, &malloc);
    let loose_links = LooseLinks::if_needed(process, &malloc);
    let mut sums = Sums::default();
    let mut free_by_arena = Vec::new();
    for arena in &malloc.arenas {
        let before = heap.totals().resident_free - sums.tops;
        for segment in &arena.segments {
            Walk {
                process,
                heap,
                caches: &caches,
                loose_links: loose_links.as_ref(),
                huge_page: malloc.huge_page,
                segment,
                sums: &mut sums,
            }
            .run();
        }
        free_by_arena.push(heap.totals().resident_free - sums.tops - before);
    }
    let live_in_arenas = heap.totals().live;
    for chunk in &mapped {
        heap.metadata(chunk.mapping.start..chunk.block.start);
        heap.live(chunk.block.clone());
        heap.metadata(chunk.block.end..chunk.mapping.end);
    }
    let mapped_bytes: u64 = mapped.iter().map(|chunk| chunk.mapping.size()).sum();
    let mapped_headers = mapped_bytes - (heap.totals().live - live_in_arenas);

    // mallinfo2 takes what the arenas got from the system, less their free and fastbin chunks.
    let from_system = malloc
        .arenas
        .iter()
        .map(|arena| arena.system_bytes)
        .fold(0, u64::saturating_add);
    let in_arenas = from_system.saturating_sub(sums.free + sums.fast);
    let in_mappings = malloc.mapped.map_or(mapped_bytes, |totals| totals.bytes);
    let drift = (malloc.mapped)
        .filter(|all| malloc.drifts && all.count == mapped.len() as u64)
        .map_or(0, |all| all.bytes.saturating_sub(mapped_bytes));
    let counter = Counter {
        name: "mallinfo2 (uordblks + hblkhd)".to_owned(),
        value: Some(in_arenas.saturating_add(in_mappings)),
        terms: vec![
            Term::plus("chunk headers", sums.live_headers + mapped_headers),
            Term::plus(
                "freed blocks in thread caches, counted as in use",
                sums.tcache,
            ),
            Term::plus("arena headers and the caches' own tables", sums.bookkeeping),
            Term::plus("taken with sbrk by other code", sums.foreign),
            Term::plus("gained by the counter at each mremap", drift),
        ],
    };
    if loose_links.is_none() {
        heap.counter(counter);
    }
    advice::advise(process, heap, &malloc, &sums, free_by_arena);
    heap.without_huge_pages(
        (malloc.huge_page).map(|_| Tunable::set(process, &[Tunable::HUGETLB], 0)),
    );
    if sums.skipped > 0 {
        malloc.look_for_change(process);
        heap.skipped(sums.skipped);
    }
}
