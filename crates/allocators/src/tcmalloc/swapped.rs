//! Finds tcmalloc's spans and size classes by their shape, for when swap hides its tables.

use super::span::{Contents, Span};
use crate::page_map::Leaf;
use crate::scan;
use ptally_process::{Address, AddressRange, Process, Runs};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// The records of spans that `known` lacks. They lie between the spans, and each span has a neighbour.
pub(super) fn spans(process: &Process, page_shift: u32, known: &Leaf<Span>) -> Vec<Span> {
    let pages_of = |spans: &[Span]| -> Runs { spans.iter().map(|s| s.pages.clone()).collect() };
    let described = pages_of(&known.records);
    let regions = (process.regions().iter())
        .filter(|region| region.name == "[heap]" || described.bytes_in(region.range()) > 0);
    let space: Runs = regions.map(|region| region.range()).collect();
    let read = |(record, first): (Address, u64)| {
        space.run_at(Address(first.checked_mul(1 << page_shift)?))?;
        let [_, length, next, previous, _, bits] = process.record(record)?;
        let is_link = |word| word == 0 || scan::is_pointer(process, Address(word));
        (length > 0 && bits >> 32 == 0 && is_link(next) && is_link(previous)).then_some(())?;
        let span = Span::read(process, page_shift, record)?;
        (space.bytes_in(span.pages.clone()) == span.pages.size()).then_some(span)
    };
    let between = space.iter().flat_map(|run| described.gaps(run));
    let words = between.flat_map(|gap| scan::set_words(process, gap));
    let mut found: Vec<_> = words.filter_map(read).collect();

    let all = || found.iter().chain(&known.records);
    let starts: FxHashSet<_> = all().map(|span| span.pages.start).collect();
    let ends: FxHashSet<_> = all().map(|span| span.pages.end).collect();
    found.retain(|span| starts.contains(&span.pages.end) || ends.contains(&span.pages.start));
    let covered = pages_of(&found);
    found.retain(|span| covered.run_at(span.record).is_none());
    found
}

/// The size of each class, or 0. It is the largest of which a span holds as many blocks as it does.
pub(super) fn class_sizes(process: &Process, spans: &[Span]) -> Vec<u64> {
    const LARGEST_ALIGNMENT: u64 = 8 << 10;
    let size_in = |pages: &Range<Address>, taken: u64, free_list: Address| {
        let links = std::iter::successors(Some(free_list), |&block| process.address(block));
        let mut links = links.take(super::MOST_BLOCKS as usize).zip(0..);
        let (end, free) = links.find(|(block, _)| !pages.contains(block))?;
        let most = pages.size().checked_div(taken + free)?;
        let alignment = match most {
            ..16 => 8,
            _ => (1 << (most.ilog2() - 3)).clamp(16, LARGEST_ALIGNMENT),
        };
        end.is_null().then_some(most - most % alignment)
    };
    let mut sizes = vec![0; 1 << u8::BITS];
    for span in spans {
        if let Contents::Slab {
            class,
            taken,
            free_list,
        } = span.contents
            && sizes[class] == 0
        {
            sizes[class] = size_in(&span.pages, taken, free_list).unwrap_or(0);
        }
    }
    sizes
}

/// Which class each slab has.
pub(super) struct Classes(Vec<(Range<Address>, usize)>);

impl Classes {
    /// `spans` are in ascending order.
    pub fn of(spans: &[Span]) -> Self {
        let slabs = spans.iter().filter_map(|span| match span.contents {
            Contents::Slab { class, .. } => Some((span.pages.clone(), class)),
            _ => None,
        });
        Self(slabs.collect())
    }

    /// Whether a block of `class`, which has `size` bytes, begins at `address`.
    pub fn has_block(&self, class: usize, size: u64, address: Address) -> bool {
        let slab = (self.0).get(self.0.partition_point(|(pages, _)| pages.end <= address));
        slab.is_some_and(|(pages, own)| {
            *own == class
                && pages.contains(&address)
                && (address - pages.start).is_multiple_of(size)
        })
    }
}
