//! The chunks of the tenured heap. Each has a header, and then arenas of cells of one size.

use super::CHUNK;
use crate::Sink;
use ptally_process::{Address, AddressRange, How, Process, WORD};

pub(super) const LABEL: &str = "SpiderMonkey heap";
pub(super) const FREE: &str = "runtime/spidermonkey/heap/free";

const ARENA: u64 = 4096;
const ARENAS: u64 = 252;
const HEADER: u64 = CHUNK - ARENAS * ARENA;
/// The counts of free arenas: all, and those that are committed.
const COUNTS: u64 = 5 * WORD;
/// Where the mark bits start, which depends on the version. The bitmaps of free arenas follow them.
const MARK_BITS: [u64; 3] = [8 * WORD, 7 * WORD, 6 * WORD];
const MARK_BYTES: u64 = ARENAS * ARENA / WORD / 8;
const SMALLEST_CELL: u64 = 16;

/// A bit for each free arena of `chunk`, if its bitmaps agree with its counts.
fn free_arenas(process: &Process, chunk: Address, mark_bits: u64) -> Option<[u64; 4]> {
    let bitmaps: [u64; 8] = process.record(chunk + mark_bits + MARK_BYTES)?;
    let free = std::array::from_fn(|index| bitmaps[index] | bitmaps[index + 4]);
    let ones = |words: &[u64]| words.iter().map(|word| word.count_ones()).sum::<u32>();
    let is_sound = free[3] >> (ARENAS % 64) == 0
        && ones(&free) == process.u32(chunk + COUNTS)?
        && ones(&free) == ones(&bitmaps)
        && ones(&bitmaps[..4]) == process.u32(chunk + COUNTS + 4)?;
    is_sound.then_some(free)
}

/// Whether `chunk` has free arenas, and as many as it counts.
pub(super) fn adds_up(process: &Process, chunk: Address) -> bool {
    let mut readings = MARK_BITS.into_iter();
    readings.any(|at| free_arenas(process, chunk, at).is_some_and(|free| free != [0; 4]))
}

pub(super) fn claim(process: &Process, sink: &mut dyn Sink, chunks: &[Address]) {
    let agreeing = |&at: &u64| {
        let readings = chunks.iter().map(|&chunk| free_arenas(process, chunk, at));
        readings.flatten().count()
    };
    // A full chunk agrees with every layout, so the layout must suit nearly all.
    let mark_bits = (MARK_BITS.into_iter().rev().max_by_key(agreeing))
        .filter(|at| process.wants_blocks() && agreeing(at) * 4 >= chunks.len() * 3);
    let owner = sink.owner("runtime/spidermonkey/heap/used", LABEL, How::Estimated);
    let mut cells = FreeCells::default();
    let (mut headers, mut free, mut unsplit) = (0, 0, 0);
    for &chunk in chunks {
        let range = chunk..chunk + CHUNK;
        let Some(bits) = mark_bits.and_then(|at| free_arenas(process, chunk, at)) else {
            unsplit += process.resident_bytes(range.clone());
            sink.counted(range, "runtime/spidermonkey/heap/unsplit", LABEL);
            continue;
        };
        headers += process.resident_bytes(chunk..chunk + HEADER);
        for (index, arena) in (chunk + HEADER..range.end).every(ARENA).enumerate() {
            let resident = process.resident_bytes(arena..arena + ARENA);
            if bits[index / 64] >> (index % 64) & 1 == 1 {
                free += resident;
            } else if resident > 0 {
                cells.add(process, arena);
            }
        }
        sink.claim(range, owner);
    }
    sink.carve(owner, FREE, free + cells.bytes(), How::Estimated);
    let path = "runtime/spidermonkey/heap/headers";
    sink.carve(owner, path, headers, How::Counted);
    if unsplit > 0 && process.wants_blocks() {
        let cause = process.obstacle("its chunks' bitmaps do not agree with their counts");
        sink.note(&format!(
            "SpiderMonkey: {unsplit} bytes could not be split into used and free: {cause}"
        ));
    }
}

/// The spans of free cells, for each kind of arena.
///
/// A span gives its first and its last cell, but no arena gives its cells' size. Cells end with
/// their arena, so that size divides each one's distance from the end.
struct FreeCells([Spans; 256]);

#[derive(Clone, Copy, Default)]
struct Spans {
    count: u64,
    /// Their bytes, without the last cell of each.
    bytes: u64,
    cell: u64,
}

impl Default for FreeCells {
    fn default() -> Self {
        Self([Spans::default(); 256])
    }
}

impl FreeCells {
    /// The first span starts the arena, and the last cell of each holds the next.
    fn add(&mut self, process: &Process, arena: Address) -> Option<()> {
        let spans = &mut self.0[usize::from(process.u8(arena + 4)?)];
        let mut link = 0;
        loop {
            let span = u64::from(process.u32(arena + link)?);
            let (first, last) = (span & 0xffff, span >> 16);
            (link < first && first <= last && last <= ARENA - SMALLEST_CELL).then_some(())?;
            spans.count += 1;
            spans.bytes += last - first;
            spans.cell = common_divisor(common_divisor(spans.cell, ARENA - first), ARENA - last);
            link = last;
        }
    }

    fn bytes(&self) -> u64 {
        let of_kinds = self.0.iter().map(|s| s.bytes + s.count * s.cell);
        of_kinds.sum()
    }
}

fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}
