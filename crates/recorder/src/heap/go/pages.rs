//! A process's memory for one pass over a profile. Buckets lie side by side, so it is read by pages.

use ptally_frames::Memory;
use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;

const PAGE: usize = 4096;

pub(super) struct Pages<'a> {
    memory: &'a File,
    /// The last two that were read, by the lowest bit of their number: a record may span both.
    kept: RefCell<[(u64, [u8; PAGE]); 2]>,
}

impl<'a> Pages<'a> {
    pub fn of(memory: &'a File) -> Self {
        let kept = RefCell::new([(u64::MAX, [0; PAGE]); 2]);
        Self { memory, kept }
    }
}

impl Memory for Pages<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let (page, offset) = (address / PAGE as u64, address as usize % PAGE);
        let (number, bytes) = &mut self.kept.borrow_mut()[page as usize % 2];
        if *number != page {
            *number = u64::MAX;
            self.memory.read_exact_at(bytes, page * PAGE as u64).ok()?;
            *number = page;
        }
        into.copy_from_slice(bytes.get(offset..offset + into.len())?);
        Some(())
    }
}
