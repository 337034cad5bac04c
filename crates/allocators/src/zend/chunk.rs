//! A chunk: 2 MiB of pages, the first of which says what the others hold.

use ptally_process::{Address, Process, WORD};
use std::ops::Range;

pub(super) const CHUNK_SIZE: u64 = 2 << 20;
/// The allocator's own page, whatever the kernel's is.
pub(super) const PAGE: u64 = 4096;
const PAGES: usize = (CHUNK_SIZE / PAGE) as usize;
/// Where a heap's first chunk has the heap's own record.
pub(super) const HEAP_IN_CHUNK: u64 = 64;

/// The classes of small blocks: their size, and the pages in a run of them.
#[rustfmt::skip]
pub(super) const BINS: [(u64, u64); 30] = [
    (8, 1), (16, 1), (24, 1), (32, 1), (40, 1), (48, 1), (56, 1), (64, 1), (80, 1), (96, 1),
    (112, 1), (128, 1), (160, 1), (192, 1), (224, 1), (256, 1), (320, 5), (384, 3), (448, 1),
    (512, 1), (640, 5), (768, 3), (896, 2), (1024, 2), (1280, 5), (1536, 3), (1792, 7), (2048, 4),
    (2560, 5), (3072, 3),
];

/// The marks in a page's entry. The later pages of a run of small blocks have both.
const SMALL: u32 = 1 << 31;
const LARGE: u32 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Contents {
    Free,
    /// One block.
    Large,
    /// Blocks of this one of [`BINS`].
    Small(usize),
}

/// Pages that follow one another and have one use.
pub(super) struct Run {
    pub range: Range<Address>,
    pub contents: Contents,
}

impl Run {
    /// Its class, and the address of each of its blocks, if they are small.
    pub fn slots(&self) -> Option<(usize, impl Iterator<Item = Address> + use<>)> {
        let Contents::Small(bin) = self.contents else {
            return None;
        };
        let ((size, pages), start) = (BINS[bin], self.range.start);
        Some((bin, (0..pages * PAGE / size).map(move |n| start + n * size)))
    }
}

pub(super) struct Chunk {
    pub start: Address,
    /// All its pages but the first, in order, if its map could be read.
    pub runs: Option<Vec<Run>>,
}

impl Chunk {
    pub fn read(process: &Process, start: Address) -> Self {
        let runs = read_runs(process, start).or_else(|| {
            process.refresh();
            read_runs(process, start)
        });
        Self { start, runs }
    }

    pub fn range(&self) -> Range<Address> {
        self.start..self.start + CHUNK_SIZE
    }

    /// Whether a block of class `bin` starts at `address`, or may for all that is known.
    pub fn has_slot(&self, address: Address, bin: usize) -> bool {
        let Some(runs) = &self.runs else {
            return address.is_aligned(WORD);
        };
        let run = runs.get(runs.partition_point(|run| run.range.end <= address));
        run.filter(|run| run.contents == Contents::Small(bin))
            .and_then(|run| address.offset_from(run.range.start))
            .is_some_and(|offset| offset.is_multiple_of(BINS[bin].0))
    }
}

/// A bit for each page in use is followed by an entry for each. They lie after the heap's record,
/// whose size varies, and are known by their agreement with each other and with a count.
fn read_runs(process: &Process, start: Address) -> Option<Vec<Run>> {
    const FREE_PAGES: usize = 6;
    const BITMAP: usize = PAGES / 32;
    let header = process.bytes(start..start + PAGE)?;
    let halves = header.as_chunks().0.iter();
    let halves: Vec<u32> = halves.map(|&half| u32::from_le_bytes(half)).collect();
    halves
        .windows(BITMAP + PAGES)
        .step_by(2)
        .find_map(|tables| {
            let (bitmap, map) = tables.split_at(BITMAP);
            (map[0] == LARGE | 1).then_some(())?;
            let free: u32 = bitmap.iter().map(|bits| bits.count_zeros()).sum();
            (free == halves[FREE_PAGES]).then(|| parse(start, bitmap, map))?
        })
}

fn parse(start: Address, bitmap: &[u32], map: &[u32]) -> Option<Vec<Run>> {
    let is_used = |page: usize| bitmap[page / 32] >> (page % 32) & 1 == 1;
    let (mut runs, mut page) = (Vec::new(), 1);
    while page < PAGES {
        let entry = map[page];
        let (contents, length) = match entry & (SMALL | LARGE) {
            _ if !is_used(page) => {
                let free = (page..PAGES).take_while(|&page| !is_used(page));
                (Contents::Free, free.count())
            }
            LARGE => (Contents::Large, entry as usize & 0x3ff),
            SMALL => {
                let bin = entry as usize & 0x1f;
                (Contents::Small(bin), BINS.get(bin)?.1 as usize)
            }
            _ => return None,
        };
        let end = Some(page + length).filter(|&end| end > page && end <= PAGES)?;
        (contents == Contents::Free || (page..end).all(is_used)).then_some(())?;
        let range = start + page as u64 * PAGE..start + end as u64 * PAGE;
        runs.push(Run { range, contents });
        page = end;
    }
    Some(runs)
}
