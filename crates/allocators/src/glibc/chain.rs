//! Finds where a chain of chunks goes on, after damage or after pages in swap.

use super::arenas::Kind;
use super::chunks::{ALIGNMENT, FLAGS, PREVIOUS_IN_USE, SIZE_FIELD, Step, size_of_chunk, step};
use ptally_process::{Address, AddressRange, Process};
use std::ops::Range;

/// So many sound chunks in a row show that a walk is back on the chain.
const CHUNKS_TO_TRUST: usize = 24;
/// So many do if they lead on into the next pages in swap, where nothing more can be asked.
const CHUNKS_BEFORE_SWAP: usize = 2;

/// The chunks of one segment, which ends at `end`.
#[derive(Clone, Copy)]
pub(super) struct Chain<'a> {
    pub process: &'a Process<'a>,
    pub end: Address,
    pub kind: Kind,
}

impl Chain<'_> {
    /// The resident addresses from `from` on whose size fields could begin a chain.
    pub fn starts(self, from: Address) -> impl Iterator<Item = Address> {
        let (process, page) = (self.process, self.process.page_size());
        let runs = (process.resident()).within(from..self.end.align_down(ALIGNMENT));
        let pages = runs.flat_map(move |run| {
            let starts = (run.start.align_down(page)..run.end).every(page);
            starts.map(move |start| start.max(run.start)..run.end.min(start + page))
        });
        // Once the process has ended, nothing can be read.
        let readable = pages.filter(move |page| process.u8(page.start).is_some());
        let starts = readable.flat_map(|page: Range<Address>| page.every(ALIGNMENT));
        starts.filter(move |&start| {
            process.u64(start + SIZE_FIELD).is_some_and(|field| {
                field <= self.end - start + FLAGS
                    && (field & PREVIOUS_IN_USE != 0 || self.follows_swapped_header(start))
            })
        })
    }

    fn follows_swapped_header(self, chunk: Address) -> bool {
        let before = || chunk.checked_sub(self.process.u64(chunk)?);
        self.process.has_swap()
            && before().is_some_and(|at| at.is_aligned(ALIGNMENT) && self.process.is_swapped(at))
    }

    /// `Ok` if a sound chain begins at `start`, or else where it breaks and after how many chunks.
    pub fn follow(self, start: Address) -> Result<(), (Address, usize)> {
        let mut at = start;
        for count in 0..CHUNKS_TO_TRUST {
            match step(self.process, at, self.end, self.kind) {
                Step::InUse(size) | Step::Free(size) => at += size,
                Step::Top(_) => break,
                Step::Fence if count > 0 => break,
                Step::Fence | Step::Broken => return Err((at, count)),
            }
        }
        Ok(())
    }

    /// Whether a chain from `start` is sound as far as swap lets it be followed.
    pub fn is_sound_until_swap(self, start: Address) -> bool {
        let Err((last, count)) = self.follow(start) else {
            return true;
        };
        let next = || last.checked_add(size_of_chunk(self.process, last)?);
        let swapped = || self.process.swapped_in(start..self.end).next();
        count >= CHUNKS_BEFORE_SWAP
            && (swapped().zip(next())).is_some_and(|(run, next)| run.contains(&next))
    }
}
