//! Reads much memory in ascending order, and only pages that are present.

use ptally_process::{Address, AddressRange, Runs, Target, WORD};
use std::ops::Range;

/// Small enough to stay in the CPU's cache.
const WINDOW: u64 = 256 << 10;

/// A word as the target stores it.
pub(crate) type Word = [u8; WORD as usize];

pub(crate) struct Reader<'a> {
    target: &'a dyn Target,
    present: Runs,
    window: Range<Address>,
    words: Vec<Word>,
    /// Whether something that was asked for is in swap.
    pub met_swap: bool,
    /// Whether a present page could not be read.
    pub met_failure: bool,
}

impl<'a> Reader<'a> {
    pub fn new(target: &'a dyn Target) -> Self {
        let pages = target.snapshot().pages.iter();
        Self {
            target,
            present: pages
                .flat_map(|pages| pages.resident.iter().chain(pages.uncharged.iter()))
                .collect(),
            window: Address::NULL..Address::NULL,
            words: vec![Word::default(); (WINDOW / WORD) as usize],
            met_swap: false,
            met_failure: false,
        }
    }

    /// Shows `look` the aligned words of `range` in pieces, each after its address. A page that was
    /// never touched holds no pointer, and is left out.
    #[inline]
    pub fn pieces(&mut self, range: Range<Address>, mut look: impl FnMut(Address, &[Word])) {
        let end = range.end.align_down(WORD);
        let mut at = range.start.min(end).align_up(WORD);
        while at < end {
            if !self.window.contains(&at) {
                let Some(next) = self.load(at..end) else {
                    return;
                };
                at = next;
            }
            let piece = at..end.min(self.window.end);
            let index = |at: Address| ((at - self.window.start) / WORD) as usize;
            look(at, &self.words[index(at)..index(piece.end)]);
            at = piece.end;
        }
    }

    /// Moves the window to the first address of `range` that can be read, and returns that.
    fn load(&mut self, mut range: Range<Address>) -> Option<Address> {
        let snapshot = self.target.snapshot();
        self.met_swap |= snapshot.pages.as_ref()?.swapped.bytes_in(range.clone()) > 0;
        self.window = Address::NULL..Address::NULL;
        loop {
            let start = self.present.within(range.clone()).next()?.start;
            // The next mapping may be a device's, which a read could disturb.
            let regions = &snapshot.regions;
            let region = regions.get(regions.partition_point(|region| region.end <= start))?;
            let most =
                (start.saturating_add(WINDOW).min(region.end)).min(self.present.run_at(start)?.end);
            let page_end = start
                .align_down(snapshot.page_size)
                .saturating_add(snapshot.page_size);
            for end in [most, page_end.min(most)] {
                let window = start..end.align_down(WORD);
                let words = &mut self.words[..(window.size() / WORD) as usize];
                if start.is_aligned(WORD)
                    && !words.is_empty()
                    && self.target.read_memory(start, words.as_flattened_mut())
                {
                    self.window = window;
                    return Some(start);
                }
            }
            self.met_failure = true;
            range.start = page_end;
        }
    }
}
