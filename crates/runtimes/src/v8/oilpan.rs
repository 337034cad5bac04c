//! Oilpan (cppgc), the collected heap of C++ objects that holds Blink's DOM.
//!
//! A page names its heap and its space. The space is an object of V8's, and the heap lists it.

use super::page::PageReader;
use crate::Sink;
use crate::reservations::resident_boundaries;
use ptally_process::{Address, AddressRange, How, Process, Runs, WORD};
use rustc_hash::FxHashMap;
use std::ops::Range;

const PAGE: u64 = 128 << 10;
/// A normal page's header has a bit for each word of the page, and less than this beside them.
const BITMAP: u64 = PAGE / WORD / 8;
const MOST_FIELDS: u64 = 24 * WORD;
const LABEL: &str = "Oilpan heap";
const USED: &str = "runtime/oilpan/heap/used";
const FREE: &str = "runtime/oilpan/heap/free";
const UNSPLIT: &str = "runtime/oilpan/heap/unsplit";

pub(super) struct Page {
    pub range: Range<Address>,
    contents: Contents,
}

enum Contents {
    /// Objects of this space, and free entries, each behind a header with its size.
    Normal(Address),
    /// One object, which ends here.
    Large(Address),
    Unknown,
}

/// The pages in `areas`, which are in ascending order.
pub(super) fn find_pages(reader: &PageReader, areas: &[Range<Address>]) -> Vec<Page> {
    let process = reader.process;
    let mut is_space_of = FxHashMap::default();
    let mut pages: Vec<Page> = Vec::new();
    let starts = areas.iter();
    for start in starts.flat_map(|area| resident_boundaries(process, area.clone(), PAGE)) {
        if pages.last().is_none_or(|last| last.range.end <= start)
            && let Some([heap, space, kind, .., size]) = process.record::<8>(start)
            && process.is_anonymous(Address(space))
            && *(is_space_of.entry((heap, space)))
                .or_insert_with(|| belongs(reader, Address(space), heap).is_some())
        {
            let large = (process.mapped(start, size.saturating_add(MOST_FIELDS)))
                .filter(|_| size >= PAGE / 2);
            let (contents, end) = match (kind as u8, large) {
                (0, _) => (Contents::Normal(Address(space)), start + PAGE),
                (1, Some(_)) => (Contents::Large(start + size), start + size + 9 * WORD),
                _ => (Contents::Unknown, start + PAGE),
            };
            let range = start..end.align_up(PAGE);
            pages.push(Page { range, contents });
        }
    }
    pages
}

/// Whether `space` is an object of V8's, and one of those that `heap` lists.
fn belongs(reader: &PageReader, space: Address, heap: u64) -> Option<()> {
    const MOST_SPACES: u64 = 64;
    let process = reader.process;
    let [_, list] = process.record(space).filter(|_| reader.is_object(space))?;
    // A page points behind the heap's virtual table, and the list at it.
    let [its_heap, first, end] = process.record(Address(list))?;
    let spaces = Range::of(first..end);
    (heap.checked_sub(its_heap)? <= WORD && spaces.size() <= MOST_SPACES * WORD).then_some(())?;
    process.addresses(spaces)?.contains(&space).then_some(())
}

/// Claims `pages`, and the rest of the `cages` that hold them.
pub(super) fn claim(
    process: &Process,
    sink: &mut dyn Sink,
    pages: &[Page],
    cages: &[Range<Address>],
) {
    let (mut unsplit, mut header) = (0, None);
    for Page { range, contents } in pages {
        let parts = match *contents {
            _ if !process.wants_blocks() => None,
            Contents::Normal(space) => split(process, range, space, &mut header),
            Contents::Large(end) => Some((0, process.resident_bytes(end..range.end))),
            Contents::Unknown => None,
        };
        let Some((header, free)) = parts else {
            unsplit += process.resident_bytes(range.clone());
            sink.counted(range.clone(), UNSPLIT, LABEL);
            continue;
        };
        let owner = sink.owner(USED, LABEL, How::Counted);
        sink.claim(range.clone(), owner);
        sink.carve(owner, FREE, free, How::Counted);
        sink.carve(owner, "runtime/oilpan/heap/headers", header, How::Counted);
    }
    // A freed page is kept with a header of zeros. So may a part of a page of unknown size start.
    let is_whole = !(pages.iter()).any(|page| matches!(page.contents, Contents::Unknown));
    let in_use: Runs = pages.iter().map(|page| page.range.clone()).collect();
    for cage in cages {
        sink.counted(cage.clone(), UNSPLIT, LABEL);
        let unused = in_use.gaps(cage.clone()).filter(|_| is_whole);
        let runs = unused.flat_map(|gap| process.resident().within(gap));
        let touched: Runs = (runs.map(|run| run.start.align_down(PAGE)..run.end)).collect();
        for start in touched.iter().flat_map(|run| run.every(PAGE)) {
            if process.record(start) == Some([0; 8]) {
                sink.counted(start..start + PAGE, FREE, LABEL);
            }
        }
    }
    if unsplit > 0 && process.wants_blocks() {
        let cause = process.obstacle("their objects do not add up to their pages");
        sink.note(&format!(
            "Oilpan: {unsplit} bytes could not be split into used and free: {cause}"
        ));
    }
}

/// The size of a normal page's header, and its resident free bytes. The header's size differs
/// between versions: it is the least one from which the objects fill a page.
fn split(
    process: &Process,
    page: &Range<Address>,
    space: Address,
    header: &mut Option<u64>,
) -> Option<(u64, u64)> {
    // The space allocates from a buffer that has no header. Its end was once kept as a size.
    let [.., start, end] = process.record::<10>(space)?;
    let end = if end <= PAGE {
        start.checked_add(end)?
    } else {
        end
    };
    let buffer = Range::of(start..end);
    let words = process.words(page.clone())?;
    let sizes = header.map_or(BITMAP..BITMAP + MOST_FIELDS, |known| known..known + 1);
    let (size, free) = (sizes.step_by(WORD as usize))
        .find_map(|size| Some((size, free_bytes(process, page, &words, size, &buffer)?)))?;
    *header = Some(size);
    Some((size, free))
}

/// Follows the objects' sizes from the end of the header. They must end with the page.
fn free_bytes(
    process: &Process,
    page: &Range<Address>,
    words: &[u64],
    header: u64,
    buffer: &Range<Address>,
) -> Option<u64> {
    /// The index of an object's class. A free entry has none.
    const CLASS: u64 = 0x3fff << 32;
    const SIZE_SHIFT: u32 = 49;
    let (mut at, mut free) = (page.start + header, 0);
    while at < page.end {
        let word = words[((at - page.start) / WORD) as usize];
        let (size, is_free) = match at == buffer.start && !buffer.is_empty() {
            true => (buffer.size(), true),
            false => ((word >> SIZE_SHIFT) * WORD, word & CLASS == 0),
        };
        let end = at.checked_add(size).filter(|_| size > 0)?;
        if is_free {
            free += process.resident_bytes(at..end);
        }
        at = end;
    }
    (at == page.end).then_some(free)
}
