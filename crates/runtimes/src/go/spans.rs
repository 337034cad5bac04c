//! `mheap.allspans`: a record for every run of pages that the heap has handed out.

use super::heap::PageAllocator;
use ptally_process::{Address, AddressRange, Census, CensusRow, Process, WORD};
use std::collections::BTreeMap;
use std::ops::Range;

/// The size of Go's own pages.
pub(super) const PAGE: u64 = 8192;
/// The slice never has less room than this.
const LEAST_CAPACITY: u64 = 8192;
const MOST_SPANS: u64 = 1 << 28;
/// Words of `mspan` that no version has moved.
const START: usize = 3;
const PAGES: usize = 4;
const BITMAP: usize = 9;
const SPAN_WORDS: usize = 15;
/// The word with the count of objects and the state, which the object size follows. It is the
/// second of these in Go 1.21.
const COUNT_WORDS: [usize; 2] = [12, 13];
/// How many records decide which layout fits, and anchor the search for other tables.
const SAMPLED: usize = 64;
/// Objects above this size have a span each.
const LARGEST_SMALL: u64 = 32 << 10;

pub(super) struct Spans {
    /// The mapping that holds the pointers.
    pub array: Range<Address>,
    pub length: u64,
    count_word: usize,
    /// Some spans that hold objects.
    pub sample: Vec<Span>,
}

pub(super) struct Span {
    /// The address of its record.
    pub record: Address,
    pub range: Range<Address>,
    /// Where one of its bitmaps is.
    pub bitmap: Address,
    pub state: State,
    pub object_size: u64,
    pub objects: u64,
    pub has_pointers: bool,
}

#[derive(PartialEq)]
pub(super) enum State {
    Dead,
    Objects,
    /// Managed by hand: stacks, and the collector's work buffers.
    Manual,
}

/// The resident bytes of spans, by what they hold.
#[derive(Default)]
pub(super) struct Usage {
    pub used: u64,
    pub free: u64,
    pub stacks: u64,
    pub work_buffers: u64,
    pub census: Census,
}

impl Spans {
    pub fn find(process: &Process, pages: &PageAllocator) -> Option<Self> {
        pages.tail.windows(3).find_map(|slice| {
            let (length, capacity) = (slice[1], slice[2]);
            (length <= capacity && (LEAST_CAPACITY..MOST_SPANS).contains(&capacity))
                .then_some(())?;
            let array = process.mmapped(Address(slice[0]), capacity * WORD)?;
            COUNT_WORDS.into_iter().find_map(|count_word| {
                let mut spans = Self {
                    array: array.clone(),
                    length,
                    count_word,
                    sample: Vec::new(),
                };
                let read: Vec<_> = spans.all(process, pages).take(SAMPLED).collect();
                let torn = read.iter().filter(|span| span.is_none()).count();
                let sound = read.into_iter().flatten();
                spans.sample = sound.filter(|span| span.state == State::Objects).collect();
                (spans.sample.len() > 4 * torn).then_some(spans)
            })
        })
    }

    /// Gives up if more than a few records make no sense, as they then have another layout.
    pub fn usage(&self, process: &Process, pages: &PageAllocator) -> Option<Usage> {
        const TORN_PERCENT_ALLOWED: u64 = 5;
        let mut usage = Usage::default();
        let mut by_size: BTreeMap<u64, CensusRow> = BTreeMap::new();
        let mut sound = 0;
        for span in self.all(process, pages).flatten() {
            sound += 1;
            let resident = process.resident_bytes(span.range);
            match span.state {
                State::Dead => {}
                State::Manual if span.object_size == 0 => usage.work_buffers += resident,
                State::Manual => usage.stacks += resident,
                State::Objects => {
                    let bytes = span.objects * span.object_size;
                    usage.used += bytes.min(resident);
                    usage.free += resident.saturating_sub(bytes);
                    let row = by_size
                        .entry(span.object_size.min(LARGEST_SMALL + 1))
                        .or_default();
                    row.count += span.objects;
                    row.bytes += bytes;
                }
            }
        }
        usage.census.title = "Go objects by size class".to_owned();
        usage
            .census
            .rows
            .extend(by_size.into_iter().map(|(size, row)| CensusRow {
                name: match size {
                    ..=LARGEST_SMALL => format!("{size} B"),
                    _ => "above 32 KiB".to_owned(),
                },
                ..row
            }));
        (sound * 100 >= self.length * (100 - TORN_PERCENT_ALLOWED)).then_some(usage)
    }

    /// Every record whose pointer is resident; `None` for one that makes no sense.
    pub fn all(
        &self,
        process: &Process,
        pages: &PageAllocator,
    ) -> impl Iterator<Item = Option<Span>> {
        let pointers =
            process.resident_words(self.array.start..self.array.start + self.length * WORD);
        pointers.map(|(_, record)| self.read(process, pages, record))
    }

    fn read(&self, process: &Process, pages: &PageAllocator, record: Address) -> Option<Span> {
        let words: [u64; SPAN_WORDS] = process.record(record)?;
        let [count_low, count_high, class, state, ..] = words[self.count_word].to_le_bytes();
        let size = words[PAGES].checked_mul(PAGE)?;
        let span = Span {
            record,
            range: Range::of(words[START]..words[START].checked_add(size)?),
            bitmap: Address(words[BITMAP]),
            state: [State::Dead, State::Objects, State::Manual]
                .into_iter()
                .nth(state.into())?,
            object_size: words[self.count_word + 1],
            objects: u16::from_le_bytes([count_low, count_high]).into(),
            has_pointers: class & 1 == 0,
        };
        let in_heap = || size > 0 && pages.heap.bytes_in(span.range.clone()) == size;
        let is_sound = match span.state {
            State::Dead => true,
            State::Manual => in_heap(),
            State::Objects => {
                in_heap()
                    && span.object_size > 0
                    && span.objects.checked_mul(span.object_size)? <= size
            }
        };
        is_sound.then_some(span)
    }
}
