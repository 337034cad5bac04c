//! Each object of Go's heap, and the goroutines, for following pointers.

use super::heap::PageAllocator;
use super::spans::{Span, Spans, State};
use ptally_process::{Address, AddressRange, Process, Runs, WORD};
use rustc_hash::FxHashSet;
use std::ops::{Range, RangeInclusive};

/// Words of `mspan`. Until 1.22 the count of slots has one of its own, and the bitmap comes later.
const FIRST_FREE: u64 = 6;
const SLOTS: u64 = 7;
const ALLOCATED_BITS: [u64; 2] = [9, 8];
/// A span of the smallest objects has this many.
const MOST_SLOTS: u64 = 1024;
/// The size classes that a goroutine's record, `g`, has been in.
const GOROUTINE_SIZES: RangeInclusive<u64> = 352..=512;
/// Words of `g`. Its status follows a pointer, and is one later in some releases.
const SAVED_STACK_POINTER: usize = 7;
const OWN_ADDRESS: u64 = 9;
const STATUS: usize = 18;
const RUNNING: u32 = 2;
/// The second is that of a thread that C started and that is not in Go for now.
const DEAD: [u32; 2] = [6, 11];
const BEING_SCANNED: u32 = 0x1000;
/// The same for a processor's record, `p`, and the words of it that may point to its cache.
const PROCESSOR_SIZES: RangeInclusive<u64> = 8192..=32768;
const PROCESSOR_WORDS: usize = 10;
const CACHE_WORDS: Range<usize> = 6..PROCESSOR_WORDS;

/// What is known of Go's heap beside its objects.
pub struct GoHeap {
    /// Where the module starts that has the runtime.
    pub module: Address,
    /// The heap, and the runtime's books about it.
    pub areas: Runs,
    /// The spans whose objects hold no pointers.
    pub pointer_free: Runs,
    /// The records of goroutines and processors. They keep addresses that the collector ignores.
    pub scheduler_records: FxHashSet<Address>,
    /// The part of each goroutine's stack that is in use.
    pub stacks: Vec<Range<Address>>,
    /// Whether some spans could not be read.
    pub has_gaps: bool,
}

impl GoHeap {
    /// Gives `take` each allocated object, if `process` has Go's heap.
    pub fn read(process: &Process, mut take: impl FnMut(Range<Address>)) -> Option<Self> {
        let (module, pages) = super::modules(process)
            .find_map(|module| Some((module, PageAllocator::find(process, module)?)))?;
        let spans = Spans::find(process, &pages)?;
        let mut books = Vec::new();
        super::metadata::claim(process, &mut books, module, &pages, Some(&spans));
        let books: Runs = books.into_iter().collect();
        let mut heap = Self {
            module: module.range.start,
            areas: books.iter().chain(pages.heap.iter()).collect(),
            pointer_free: Runs::default(),
            scheduler_records: FxHashSet::default(),
            stacks: Vec::new(),
            has_gaps: false,
        };
        let (mut sound, mut in_use) = (0, Vec::new());
        for span in spans.all(process, &pages).flatten() {
            sound += 1;
            in_use.extend((span.state == State::Objects).then_some(span));
        }
        in_use.sort_unstable_by_key(|span| span.range.start);
        let listed = in_use.len();
        in_use.dedup_by(|next, kept| next.range.start < kept.range.end);
        heap.has_gaps = sound < spans.length || in_use.len() < listed;
        for span in in_use {
            if !span.has_pointers {
                heap.pointer_free.push(span.range.clone());
            }
            let read = each_object(process, &span, |object| {
                if span.has_pointers {
                    heap.look_at(process, &pages, &books, &object);
                }
                take(object);
            });
            heap.has_gaps |= read.is_none();
        }
        heap.stacks.sort_unstable_by_key(|stack| stack.start);
        heap.stacks.dedup_by(|next, kept| next.start < kept.end);
        Some(heap)
    }

    fn look_at(
        &mut self,
        process: &Process,
        pages: &PageAllocator,
        books: &Runs,
        object: &Range<Address>,
    ) {
        let at = object.start;
        if GOROUTINE_SIZES.contains(&object.size())
            && process.address(at + OWN_ADDRESS * WORD) == Some(at)
        {
            if let Some(stack) = stack_in_use(process, pages, at) {
                self.scheduler_records.insert(at);
                self.stacks.extend((!stack.is_empty()).then_some(stack));
            }
        } else if PROCESSOR_SIZES.contains(&object.size())
            && let Some(words) = process.record::<PROCESSOR_WORDS>(at)
            && (words[CACHE_WORDS].iter()).any(|&word| books.run_at(Address(word)).is_some())
        {
            self.scheduler_records.insert(at);
        }
    }
}

/// A slot is in use if it comes before the first that may be free, or if the last sweep found it so.
fn each_object(process: &Process, span: &Span, mut take: impl FnMut(Range<Address>)) -> Option<()> {
    let word = |index: u64| process.u64(span.record + index * WORD);
    let (first_free, most) = (word(FIRST_FREE)?, span.range.size() / span.object_size);
    let (slots, bits) = match u64::from((first_free >> 16) as u16) {
        0 => (word(SLOTS)?, word(ALLOCATED_BITS[0])?),
        slots => (slots, word(ALLOCATED_BITS[1])?),
    };
    (slots <= most.min(MOST_SLOTS)).then_some(())?;
    let mut bitmap = [0; MOST_SLOTS as usize / 8];
    process.read(Address(bits), &mut bitmap[..slots.div_ceil(8) as usize])?;
    let mut found = 0;
    for slot in 0..slots {
        if slot < u64::from(first_free as u16) || bitmap[slot as usize / 8] >> (slot % 8) & 1 == 1 {
            let start = span.range.start + slot * span.object_size;
            take(start..start + span.object_size);
            found += 1;
        }
    }
    (found == span.objects).then_some(())
}

/// It is empty for a goroutine that has ended, and `None` if the record is of none.
fn stack_in_use(
    process: &Process,
    pages: &PageAllocator,
    record: Address,
) -> Option<Range<Address>> {
    let words: [u64; STATUS + 2] = process.record(record)?;
    let status = [STATUS, STATUS + 1].map(|index| words[index] as u32 & !BEING_SCANNED);
    let status = status
        .into_iter()
        .find(|status| (1..=DEAD[1]).contains(status))?;
    if DEAD.contains(&status) {
        return Some(Range::default());
    }
    let stack = Range::of(words[0]..words[1]);
    (!stack.is_empty() && pages.heap.bytes_in(stack.clone()) == stack.size()).then_some(())?;
    let saved = Address(words[SAVED_STACK_POINTER]);
    Some(match status != RUNNING && stack.contains(&saved) {
        true => saved..stack.end,
        false => stack,
    })
}
