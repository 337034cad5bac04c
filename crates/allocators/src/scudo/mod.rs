//! LLVM's scudo for 64 bits, in its default configuration or Android's, shared or built into the program.
//!
//! It is recognised by the shape of its reservation in the map, and read through the header that
//! every block has.

mod caches;
mod chunk;
mod config;
mod primary;

use crate::{Heap, Overhead, Sink, scan};
use caches::Caches;
use chunk::Chunk;
use config::Config;
use primary::{ClassRegion, Contents, Sums};
use ptally_process::{Address, AddressRange, Counter, Process, Remedy, Term};
use std::ops::Range;

/// A large block's own header: two links, then the address and size of its pages and its mapping.
const LARGE_HEADER_SIZE: u64 = 48;
/// A cached mapping is reused for a block that leaves no more than these pages unused before it.
const MOST_UNUSED_PAGES: u64 = 5;

pub(super) fn walk(process: &Process, heap: &mut Heap<impl Sink>) {
    let runs = primary::guarded_runs(process);
    let in_config = |config| (config, primary::find(process, config, &runs));
    let mut found = Config::ALL.into_iter().map(in_config);
    let Some((config, regions)) = found.find(|(_, regions)| !regions.is_empty()) else {
        if process.symbol("__scudo_print_stats").is_some() {
            heap.note_no_tables("scudo", "LLVM's or Android's configuration for 64 bits");
        }
        return;
    };
    heap.identify(config.name());
    heap.hides_rounding();
    for region in &regions {
        let label = match region.contents {
            Contents::Class(class) => format!("scudo {} B blocks", config.class_size(class)),
            Contents::Batches => "scudo free lists".to_owned(),
            Contents::Unknown => "scudo size class".to_owned(),
        };
        heap.span(region.blocks.clone(), &label);
    }
    let large: Vec<_> = runs
        .iter()
        .filter_map(|(pages, _)| Large::read(process, pages))
        .collect();
    large
        .iter()
        .for_each(|block| heap.span(block.pages.clone(), "scudo large block"));
    if !process.wants_blocks() {
        return;
    }

    heap.block_ends(|address| block_end(config, &regions, &large, address));
    let caches = Caches::read(process, config, &regions);
    let mut sums = Sums::default();
    for region in regions {
        match region.contents {
            Contents::Class(class) => primary::walk(
                process,
                heap,
                config,
                region.blocks,
                class,
                &caches.blocks,
                &mut sums,
            ),
            Contents::Batches => heap.metadata(region.blocks),
            Contents::Unknown => {}
        }
    }
    let mut in_large_blocks = 0;
    for Large { pages, data } in large {
        match data {
            Some(data) => {
                in_large_blocks += pages.size();
                sums.headers += data - pages.start;
                heap.metadata(pages.start..data);
                heap.live(data..pages.end);
            }
            None => {
                sums.purgeable += process.resident_bytes(pages.clone());
                heap.free(pages);
            }
        }
    }
    let allocated = caches.allocated(process);
    let counted_large = allocated
        .as_ref()
        .map_or(in_large_blocks, |allocated| allocated.large);
    let by_blocks = heap.totals().live + sums.headers + sums.quarantined;
    if let Some(allocated) = &allocated {
        let unseen = allocated
            .total
            .wrapping_sub(counted_large)
            .wrapping_sub(by_blocks - in_large_blocks);
        claim_guarded_samples(process, heap, &runs, unseen);
    }
    heap.counter(Counter {
        name: "mallinfo (uordblks)".to_owned(),
        value: Some(allocated.map_or(by_blocks, |allocated| {
            allocated.total.cast_signed().max(0).cast_unsigned()
        })),
        terms: vec![
            Term::plus("block headers and alignment", sums.headers),
            Term::plus("the quarantine, counted as in use", sums.quarantined),
            Term::between(
                "lost by the counter whenever a cached mapping is reused",
                in_large_blocks,
                counted_large,
            ),
        ],
    });
    advise(process, heap, &sums);
}

/// The end of the block that holds `address`.
fn block_end(
    config: Config,
    regions: &[ClassRegion],
    large: &[Large],
    address: Address,
) -> Option<Address> {
    let Some(region) = regions
        .iter()
        .find(|region| region.blocks.contains(&address))
    else {
        let Large { pages, .. } =
            large.get(large.partition_point(|block| block.pages.end <= address))?;
        return pages.contains(&address).then_some(pages.end);
    };
    let Contents::Class(class) = region.contents else {
        return None;
    };
    let start = region.blocks.start;
    Some(start + (address + 1 - start).next_multiple_of(config.class_size(class)))
}

/// GWP-ASan, which scudo includes, puts a few blocks on pages of their own between guards. They have
/// no header, but scudo counts a page for each: `unseen` is what it counts beyond the other blocks.
fn claim_guarded_samples(
    process: &Process,
    heap: &mut Heap<impl Sink>,
    runs: &[(Range<Address>, u64)],
    unseen: u64,
) {
    let page = process.page_size();
    let slots = || {
        runs.iter()
            .map(|(pages, _)| pages)
            .filter(|pages| pages.size() == page)
    };
    if slots().count() as u64 * page == unseen {
        for slot in slots() {
            heap.span(slot.clone(), "scudo GWP-ASan block");
            heap.live(slot.clone());
        }
    }
}

fn advise(process: &Process, heap: &mut Heap<impl Sink>, sums: &Sums) {
    let purge = "call `mallopt(M_PURGE, 0)` after a busy phase: scudo releases pages only from \
                 within free";
    heap.releasable(sums.purgeable, Remedy::new(purge));
    let text = "is whole free pages of blocks under 256 bytes, which scudo keeps until nearly all \
                of their class is free";
    let pool = Remedy::new("allocate these objects in arrays or from a pool of their own");
    heap.finding(
        Overhead::SmallClassPages,
        sums.passed_over,
        text,
        pool.saving(sums.passed_over),
    );
    if sums.quarantined > 0 {
        let options = process.options("SCUDO_OPTIONS", ":, ", '=');
        let off = [
            ("quarantine_size_kb", "0"),
            ("thread_local_quarantine_size_kb", "0"),
        ];
        let remedy = Remedy::setting([options.with(&off)])
            .then(", which catches fewer uses after free")
            .saving(sums.quarantined);
        heap.finding(
            Overhead::Quarantine,
            sums.quarantined,
            "is in scudo's quarantine",
            remedy,
        );
    }
    heap.skipped(sums.skipped);
}

/// A mapping for one block, between two guard pages.
struct Large {
    pages: Range<Address>,
    /// Where the block starts. A freed mapping that is kept for reuse has none.
    data: Option<Address>,
}

impl Large {
    /// Looks for a header that names `pages`. A reused mapping may hold earlier ones too.
    fn read(process: &Process, pages: &Range<Address>) -> Option<Self> {
        const PAGES_FIELD: u64 = 16;
        let searched = pages.start
            ..pages
                .end
                .min(pages.start + MOST_UNUSED_PAGES * process.page_size());
        let own = [pages.start.0, pages.size()];
        let mut found = None;
        for (at, word) in scan::set_words(process, searched) {
            if word == own[0] && process.record(at) == Some(own) {
                let block = at + LARGE_HEADER_SIZE - PAGES_FIELD..pages.end;
                if let Chunk::Live { data } = Chunk::read(process, &block, 0) {
                    return Some(Self {
                        pages: pages.clone(),
                        data: Some(data),
                    });
                }
                found = Some(Self {
                    pages: pages.clone(),
                    data: None,
                });
            }
        }
        found
    }
}
