//! Who is given the blocks.

use crate::Report;
use ptally_process::Address;
use std::ops::Range;

/// Takes the heaps of a process, one allocator after another.
///
/// Each [`span`](Self::span) comes before its bytes. Those come only if the process
/// [wants blocks](ptally_process::Process::wants_blocks): in any order, each at most once, and
/// whether resident or not. Bytes that could not be read are left out.
pub trait Sink {
    /// `range` is the allocator's. A map calls it `label`.
    fn span(&mut self, range: Range<Address>, label: &str);

    /// One block in use: its usable bytes, without any header.
    fn live(&mut self, block: Range<Address>);

    /// Freed blocks that a thread cache or a fast list holds.
    fn cached(&mut self, range: Range<Address>);

    /// Free bytes: one block, a run of them, or pages not yet handed out.
    fn free(&mut self, range: Range<Address>);

    /// The allocator's own bytes: headers, bitmaps, tables.
    fn metadata(&mut self, range: Range<Address>);

    /// The sums of what this allocator has given so far.
    fn totals(&self) -> Totals;

    /// The fewest bytes that are worth a finding.
    fn least_finding(&self) -> u64 {
        0
    }

    /// Ends an allocator. One that gave no span is not there.
    fn finish(&mut self, report: Report);

    /// Like [`Sink::live`], for a block whose [`PackedBlock::first_word`] is known.
    fn live_beginning(&mut self, block: Range<Address>, _first_word: u64) {
        self.live(block);
    }

    /// Small blocks that fill `range`, each behind `header` bytes of metadata. A sink that needs
    /// only their sums is several times faster if it takes them together.
    fn packed(&mut self, range: Range<Address>, header: u64, blocks: &[PackedBlock]) {
        PackedBlock::give_each(blocks, range.start, header, self);
    }

    /// Whether only the sizes and states of the blocks in `range` matter, and not where each lies.
    /// Those of one state may then be given side by side.
    fn needs_only_sums(&self, _range: Range<Address>) -> bool {
        false
    }

    /// `range` lies in a span, but other code took it. A map calls it `label`.
    fn foreign(&mut self, _range: Range<Address>, _label: &str) {}

    /// `range` looks like a large block, but nothing proves it.
    fn guessed(&mut self, _range: Range<Address>, _label: &str) {}

    /// The allocator's `malloc_usable_size` leaves out its rounding. This comes before any block.
    fn hides_rounding(&mut self) {}

    /// Offers a way to the true sizes of such an allocator's blocks: `end_of` gives the end of the
    /// block that holds an address.
    fn block_ends(&mut self, _end_of: impl Fn(Address) -> Option<Address>) {}

    /// Where the memory at `address` ends, if it is known not to be a mapping of libc's malloc.
    /// A search for those skips it.
    fn taken_until(&self, _address: Address) -> Option<Address> {
        None
    }
}

/// Sums over one allocator's bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Of live blocks, resident or not.
    pub live: u64,
    /// Of cached blocks, resident or not.
    pub cached: u64,
    /// Those that are free and resident.
    pub resident_free: u64,
}

/// What a block is for.
#[derive(Clone, Copy, Debug)]
pub enum BlockState {
    /// It is in use.
    Live,
    /// A cache holds it.
    Cached,
    /// It is free.
    Free,
}

/// One of a row of small blocks.
#[derive(Debug)]
pub struct PackedBlock {
    /// Its usable bytes.
    pub size: u32,
    /// What it is for.
    pub state: BlockState,
    /// What it begins with, which for a C++ object tells its class; or 0, if that points into no file.
    pub first_word: u64,
}

impl PackedBlock {
    /// Gives `sink` the `blocks` that follow one another from `at` on, one by one.
    pub fn give_each(
        blocks: &[Self],
        mut at: Address,
        header: u64,
        sink: &mut (impl Sink + ?Sized),
    ) {
        for block in blocks {
            let range = at + header..at + header + u64::from(block.size);
            sink.metadata(at..range.start);
            at = range.end;
            match block.state {
                BlockState::Live => sink.live_beginning(range, block.first_word),
                BlockState::Cached => sink.cached(range),
                BlockState::Free => sink.free(range),
            }
        }
    }
}
