//! Reads a runtime's structures without a fault, however wild a pointer in them is.

use crate::sys;
use core::cell::Cell;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use ptally_frames::Memory;

const PAGE: usize = 4096;

static UNMAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// Makes every thread doubt the pages that it has found readable.
#[inline(always)]
pub fn note_unmapping() {
    UNMAPPINGS.fetch_add(1, Relaxed);
}

/// Changes whenever a page may have gone.
#[inline(always)]
pub fn unmappings() -> usize {
    UNMAPPINGS.load(Relaxed)
}

/// This process's memory, as far as the kernel has found it readable. All zeroes knows no page.
pub struct Guarded {
    /// The [`unmappings`] that `pages` hold for.
    unmappings: Cell<usize>,
    /// The last address of each.
    pages: [Cell<usize>; 128],
}

impl Guarded {
    /// Asks again about every page. The allocator unmaps unseen, so this must come before reading
    /// anything that may hold stale pointers.
    pub fn forget(&self) {
        self.unmappings.set(unmappings());
        self.pages.iter().for_each(|page| page.set(0));
    }

    /// The same, if the program has unmapped anything.
    #[inline(always)]
    pub fn refresh(&self) {
        if self.unmappings.get() != unmappings() {
            self.forget();
        }
    }

    #[inline(always)]
    fn entry(&self, address: usize) -> &Cell<usize> {
        &self.pages[address / PAGE % self.pages.len()]
    }

    #[cold]
    #[inline(never)]
    fn ask(&self, first: usize, bytes: usize) -> Option<()> {
        let last = first.checked_add(bytes.saturating_sub(1))?;
        (first / PAGE..=last / PAGE).try_for_each(|number| {
            let (start, end) = (number * PAGE, number * PAGE + (PAGE - 1));
            let entry = self.entry(start);
            (entry.get() == end || sys::is_readable(start)).then(|| entry.set(end))
        })
    }
}

impl Memory for Guarded {
    fn probe(&self, address: u64) -> Option<()> {
        self.entry(address as usize).set(0);
        self.ask(address as usize, 1)
    }

    #[inline(always)]
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let (first, bytes) = (address as usize, into.len());
        // The entry that the first byte picks can name the last byte's page only if that is one page.
        let end = first.wrapping_add(bytes.saturating_sub(1)) | (PAGE - 1);
        if bytes > PAGE || self.entry(first).get() != end {
            self.ask(first, bytes)?;
        }
        // SAFETY: the kernel found these pages readable, and the program has unmapped nothing since.
        unsafe { core::ptr::copy_nonoverlapping(first as *const u8, into.as_mut_ptr(), bytes) };
        Some(())
    }
}

impl Default for Guarded {
    fn default() -> Self {
        Self {
            unmappings: Cell::new(0),
            pages: [const { Cell::new(0) }; _],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_fails_where_any_of_its_bytes_is_unmapped() {
        let (memory, start) = (Guarded::default(), sys::map_private(2 << 16).unwrap());
        let end = start as u64 + (1 << 16);
        assert_eq!(memory.u64(end - 4), Some(0));
        // SAFETY: the mapping is this test's.
        unsafe { sys::unmap(end as usize, 1 << 16) };
        note_unmapping();
        memory.refresh();
        let read = [end - 8, end - 4, end, 0, 8, u64::MAX - 3].map(|at| memory.u64(at));
        assert_eq!(read, [Some(0), None, None, None, None, None]);
    }
}
