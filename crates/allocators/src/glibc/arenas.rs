//! Finds `main_arena`, the ring of arenas, their heaps, and `mp_`.

use super::chunks::{ALIGNMENT, HEADER, size_of_chunk};
use super::tuning::Tuning;
use ptally_process::{Address, AddressRange, Process, pthreads};
use std::ops::Range;

/// Every release keeps `top` two words before the bins, and the ring's link after the bin map.
const BIN_COUNT: u64 = 127;
const TOP_BEFORE_BINS: u64 = 16;
const NEXT_AFTER_BINS: u64 = 2048;
/// Where the bins lie in an arena: from 2.27, before that, and since fastbins were removed.
const BINS_OFFSETS: [u64; 3] = [112, 104, 24];
const FASTBIN_COUNT: u64 = 10;
const FLAGS: u64 = 4;
const NONCONTIGUOUS: u32 = 2;
const MOST_ARENAS: usize = 1 << 14;
/// A thread arena's heaps are aligned to their size: the default, then with 2 MiB and 1 GiB pages.
const HEAP_SIZES: [u64; 3] = [USUAL_HEAP, SMALLEST_HEAP, 4 << 30];
pub(super) const USUAL_HEAP: u64 = 64 << 20;
const SMALLEST_HEAP: u64 = 8 << 20;
/// What a heap has before its arena.
pub(super) const LARGEST_HEADER: u64 = 64;
const DEFAULT_MMAP_MAX: u32 = 65536;

/// All of malloc's state.
pub(super) struct Malloc {
    /// The main arena comes first.
    pub arenas: Vec<Arena>,
    /// What `mp_` says of the chunks that have a mapping of their own.
    pub mapped: Option<MappedTotals>,
    /// Where `mp_` has their count.
    count_at: Option<Address>,
    /// Whether their bytes may be overstated: 2.43 counts one header too many at each `mremap`.
    pub drifts: bool,
    /// Bytes that the main arena took with `mmap` after `brk` failed. No list leads to them.
    pub strayed: u64,
    /// With `glibc.malloc.hugetlb=1`, the huge page size. The heap then shrinks in such steps.
    pub huge_page: Option<u64>,
    pub tuning: Option<Tuning>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct MappedTotals {
    pub count: u64,
    pub bytes: u64,
}

pub(super) struct Arena {
    pub segments: Vec<Segment>,
    /// The first chunk of each fastbin that has any.
    pub fastbins: Vec<Address>,
    pub top: Address,
    /// Where the arena keeps `top`.
    top_at: Address,
    pub system_bytes: u64,
}

impl Arena {
    /// An arena whose own record could not be read.
    pub fn of_segments(segments: Vec<Segment>) -> Self {
        Self {
            system_bytes: segments.iter().map(|s| s.chunks.size()).sum(),
            segments,
            fastbins: Vec::new(),
            top: Address::NULL,
            top_at: Address::NULL,
        }
    }
}

/// A stretch of back-to-back chunks.
pub(super) struct Segment {
    /// Its header, its chunks and the room kept for growth.
    pub reserved: Range<Address>,
    pub chunks: Range<Address>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// The main arena's, grown with `brk`.
    Brk,
    /// The main arena's, from `mmap`.
    Stray,
    /// A thread arena's.
    Thread,
}

/// The offsets within an arena that differ between releases.
#[derive(Clone, Copy)]
struct Layout {
    bins: u64,
    system_bytes: u64,
}

impl Malloc {
    pub fn find(process: &Process) -> Option<Self> {
        let libc = pthreads::libc(process)?;
        // Both structures have initialisers, so they are not in the bss.
        let data = pthreads::libc_data(libc).next()?;
        let data = data.start.align_up(8)..data.end;
        let words = process.addresses(data.clone())?;
        let (layout, ring) = data.every(8).zip(words.windows(2)).find_map(|(at, pair)| {
            // The last bin is never used, and an empty bin points two words before itself.
            (pair == [at.wrapping_sub(16); 2]).then_some(())?;
            ring_from(process, at.checked_sub((BIN_COUNT - 1) * 16)?)
        })?;

        let mut arenas: Vec<_> = ring
            .iter()
            .map(|&at| layout.arena(process, at))
            .collect::<Option<_>>()?;
        for (arena, &address) in arenas.iter_mut().zip(&ring).skip(1) {
            arena.segments = layout.heaps(process, address, arena.top);
        }
        let main = &mut arenas[0];
        let top_end = size_of_chunk(process, main.top).and_then(|size| main.top.checked_add(size));
        let start_by_top = top_end.and_then(|end| end.checked_sub(main.system_bytes));
        let drifts = !layout.has_fastbins();
        let parameters = parameters(process, data, start_by_top, drifts);
        let start = parameters.and_then(|(_, start, _)| start).or(start_by_top);
        let is_contiguous = process.u32(ring[0] + FLAGS)? & NONCONTIGUOUS == 0;
        main.segments.extend(
            start.and_then(|start| brk_segment(process, start, main.system_bytes, is_contiguous)),
        );
        let by_brk = main.segments.first().map_or(0, |s| s.reserved.size());
        let strayed = if is_contiguous {
            0
        } else {
            main.system_bytes.saturating_sub(by_brk)
        };
        Some(Self {
            strayed,
            ..Self::new(process, arenas, parameters, drifts)
        })
    }

    /// With `arenas` that were found without their ring, and so without a clue to the release.
    pub fn of_arenas(process: &Process, arenas: Vec<Arena>) -> Self {
        let data = pthreads::libc(process).and_then(|libc| pthreads::libc_data(libc).next());
        let parameters =
            data.and_then(|data| parameters(process, data.start.align_up(8)..data.end, None, true));
        Self::new(process, arenas, parameters, true)
    }

    fn new(process: &Process, arenas: Vec<Arena>, found: Option<Parameters>, drifts: bool) -> Self {
        Self {
            arenas,
            mapped: found.map(|(totals, ..)| totals),
            count_at: found.map(|(.., at)| at),
            drifts,
            huge_page: found.and_then(|(.., at)| huge_page_size(process, at)),
            tuning: found.and_then(|(.., at)| Tuning::read(process, at)),
            strayed: 0,
        }
    }

    /// Reads the tops and the count of mapped chunks again, so that any change in them is seen.
    pub fn look_for_change(&self, process: &Process) {
        process.refresh();
        let now = self.count_at.and_then(|at| process.u32(at));
        let has_moved = |arena: &Arena| {
            !arena.top_at.is_null() && process.address(arena.top_at) != Some(arena.top)
        };
        if now.map(u64::from) != self.mapped.map(|totals| totals.count)
            || self.arenas.iter().any(has_moved)
        {
            process.saw_change();
        }
    }

    /// Every arena's segments.
    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.arenas.iter().flat_map(|arena| &arena.segments)
    }
}

/// The arenas in order of creation, if `bins` are those of an arena whose ring closes.
fn ring_from(process: &Process, bins: Address) -> Option<(Layout, Vec<Address>)> {
    BINS_OFFSETS.into_iter().find_map(|offset| {
        let main = bins.checked_sub(offset)?;
        let mut ring = vec![main];
        loop {
            let last_bin = ring.last()?.checked_add(offset + (BIN_COUNT - 1) * 16)?;
            (process.address(last_bin)? == last_bin - 16 && ring.len() < MOST_ARENAS)
                .then_some(())?;
            let next = process.address(*ring.last()? + offset + NEXT_AFTER_BINS)?;
            match past_new_arenas(process, next, offset) {
                next if next == main => break,
                next => ring.push(next),
            }
        }
        ring[1..].reverse();
        // 2.23 put a count of attached threads where the much larger `system_mem` was.
        const LEAST_SYSTEM_BYTES: u64 = 1 << 15;
        let third = offset + NEXT_AFTER_BINS + 16;
        let counts_threads = process.u64(main + third)? < LEAST_SYSTEM_BYTES;
        Some((
            Layout {
                bins: offset,
                system_bytes: third + 8 * u64::from(counts_threads),
            },
            ring,
        ))
    })
}

/// The first arena from `next` on that is in the snapshot. A thread that has started since may
/// have linked a new one into the ring, which has no resident bytes to explain.
fn past_new_arenas(process: &Process, mut next: Address, bins_offset: u64) -> Address {
    let after = |arena: Address| {
        let header = arena % SMALLEST_HEAP;
        let is_arena =
            header <= LARGEST_HEADER && process.address_since_snapshot(arena - header)? == arena;
        is_arena.then(|| process.address_since_snapshot(arena + bins_offset + NEXT_AFTER_BINS))?
    };
    for _ in 0..MOST_ARENAS {
        let Some(older) = after(next) else { break };
        next = older;
    }
    next
}

impl Layout {
    /// They were removed in 2.43.
    fn has_fastbins(self) -> bool {
        self.bins > FASTBIN_COUNT * 8
    }

    fn arena(self, process: &Process, address: Address) -> Option<Arena> {
        let top = address + self.bins - TOP_BEFORE_BINS;
        let mut fastbins = match self.has_fastbins() {
            true => process.addresses(top - FASTBIN_COUNT * 8..top)?,
            false => Vec::new(),
        };
        fastbins.retain(|chunk| !chunk.is_null());
        let system_bytes = process.u64(address + self.system_bytes)?;
        Some(Arena {
            segments: Vec::new(),
            fastbins,
            top: process.address(top)?,
            top_at: top,
            system_bytes,
        })
    }

    /// A thread arena's heaps. Each begins with its arena, the heap before it, and its size.
    fn heaps(self, process: &Process, arena: Address, top: Address) -> Vec<Segment> {
        let header = arena % process.page_size();
        let first = arena - header;
        let is_ours =
            |heap: Address| header <= LARGEST_HEADER && process.address(heap) == Some(arena);
        let fits = |size: &u64| first.is_aligned(*size) && process.is_mapped(first..first + *size);
        let Some(heap_size) = HEAP_SIZES.into_iter().find(fits) else {
            return Vec::new();
        };
        let mut segments: Vec<Segment> = Vec::new();
        let mut next = Some(top.align_down(heap_size))
            .filter(|&heap| is_ours(heap))
            .or(Some(first));
        while let Some(heap) = next.filter(|&heap| heap.is_aligned(heap_size) && is_ours(heap)) {
            if segments
                .iter()
                .any(|segment| segment.reserved.start == heap)
            {
                break;
            }
            let arena_size = if heap == first {
                self.system_bytes + 16
            } else {
                0
            };
            let start = (heap + header + arena_size).align_up(ALIGNMENT);
            let end = heap + process.u64(heap + 16).unwrap_or(0).min(heap_size);
            let (reserved, chunks) = (heap..heap + heap_size, start..end.max(start));
            segments.push(Segment {
                reserved,
                chunks,
                kind: Kind::Thread,
            });
            next = process.address(heap + 8);
        }
        segments
    }
}

/// The part of the main arena that `brk` gave, cut to what was mapped when the map was read.
fn brk_segment(
    process: &Process,
    start: Address,
    bytes: u64,
    is_contiguous: bool,
) -> Option<Segment> {
    let mut mapped_end = start;
    for region in process.regions_in(start..start.checked_add(bytes)?) {
        let is_heap = region.name == "[heap]" || (is_contiguous && region.is_anonymous());
        if region.start > mapped_end || !is_heap {
            break;
        }
        mapped_end = region.end;
    }
    let end = mapped_end.min(start + bytes);
    let chunks = start.checked_align_up(ALIGNMENT)?..end;
    (!chunks.is_empty()).then_some(Segment {
        reserved: start..end,
        chunks,
        kind: Kind::Brk,
    })
}

/// The totals in `mp_`, the start of the `brk` heap, and the address of its ints.
type Parameters = (MappedTotals, Option<Address>, Address);

/// Finds `mp_` by the part that all releases share: four ints (mapped chunks, their limit, their
/// most, a flag), mapped bytes and their most, and then the start of the `brk` heap.
fn parameters(
    process: &Process,
    data: Range<Address>,
    start: Option<Address>,
    drifts: bool,
) -> Option<Parameters> {
    let page = process.page_size();
    let unit = if drifts { HEADER } else { page };
    let read = |at: Address| {
        let [count, most, flag] = [0, 8, 12].map(|field| process.u32(at + field).map(u64::from));
        let sizes = (at + 16).align_up(8);
        let &[bytes, most_bytes, third, fourth] = &process.words(sizes..sizes + 32)?[..] else {
            return None;
        };
        let is_sound = count? <= most? && flag? <= 1 && bytes <= most_bytes;
        let is_paged = (bytes | most_bytes).is_multiple_of(unit) && most? <= most_bytes / page;
        // Before 2.24 an unused total comes first.
        let heap = Address(if third == 0 { fourth } else { third });
        let heap = process
            .region_at(heap)
            .filter(|region| region.is_anonymous())
            .map(|_| heap);
        (is_sound && is_paged).then_some((
            MappedTotals {
                count: count?,
                bytes,
            },
            heap,
            at,
        ))
    };
    let ints = || data.every(4);
    let with_default_limit = || ints().filter(|&at| process.u32(at + 4) == Some(DEFAULT_MMAP_MAX));
    let before_start = ints().filter(|&at| {
        let third = (at + 32).align_up(8);
        start.is_some()
            && [third, third + 8]
                .iter()
                .any(|&field| process.address(field) == start)
    });
    (with_default_limit()
        .filter_map(read)
        .find(|(_, heap, _)| heap.is_some()))
    .or_else(|| {
        before_start
            .filter_map(read)
            .max_by_key(|(totals, ..)| (totals.bytes, totals.count))
    })
    .or_else(|| {
        with_default_limit()
            .filter_map(read)
            .max_by_key(|(totals, ..)| totals.count)
    })
}

/// From 2.35 `mp_` holds the size of a transparent huge page before its `ints`, if they are in use.
fn huge_page_size(process: &Process, ints: Address) -> Option<u64> {
    const BYTES_BEFORE_INTS: u64 = 20;
    let field = ints
        .checked_sub(BYTES_BEFORE_INTS)
        .filter(|at| at.is_aligned(8))?;
    process
        .u64(field)
        .filter(|&size| size.is_power_of_two() && size > process.page_size())
}
