//! A running process's memory for one pass over its structures, which tend to lie side by side.

use crate::frames::Memory;
use ptally_process::Address;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::collections::hash_map::Entry;

/// Past this many bytes, all that was read is dropped.
const MOST_KEPT: usize = 512 << 10;

/// The index of each block by its address, and their bytes.
type Kept<const SIZE: usize> = (FxHashMap<u64, usize>, Vec<[u8; SIZE]>);

/// Reads whole blocks of `SIZE` bytes, since each read is a system call. No page may be smaller.
pub struct Blocks<'a, const SIZE: usize> {
    memory: &'a dyn Memory,
    kept: RefCell<Kept<SIZE>>,
}

impl<'a, const SIZE: usize> Blocks<'a, SIZE> {
    /// One that has read nothing yet.
    pub fn of(memory: &'a dyn Memory) -> Self {
        const USUAL: usize = 48;
        let places = FxHashMap::with_capacity_and_hasher(USUAL, Default::default());
        let kept = RefCell::new((places, Vec::with_capacity(USUAL)));
        Self { memory, kept }
    }
}

impl<const SIZE: usize> ptally_frames::Memory for Blocks<'_, SIZE> {
    fn read(&self, mut address: u64, mut into: &mut [u8]) -> Option<()> {
        let (places, blocks) = &mut *self.kept.borrow_mut();
        while !into.is_empty() {
            if blocks.len() * SIZE >= MOST_KEPT {
                places.clear();
                blocks.clear();
            }
            let offset = address % SIZE as u64;
            let index = match places.entry(address - offset) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    blocks.push(self.memory.array(Address(address - offset))?);
                    *new.insert(blocks.len() - 1)
                }
            };
            let rest = &blocks[index][offset as usize..];
            let part = into.split_off_mut(..rest.len().min(into.len()))?;
            part.copy_from_slice(&rest[..part.len()]);
            address = address.wrapping_add(part.len() as u64);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_frames::Memory as _;
    use std::cell::Cell;

    #[test]
    fn a_block_is_read_once_and_a_read_may_span_two() {
        let reads = Cell::new(0);
        let memory = |at: Address, buffer: &mut [u8]| {
            reads.set(reads.get() + 1);
            buffer.fill((at.0 / 512) as u8);
            (at.0 < 1024).then_some(())
        };
        let blocks = Blocks::<512>::of(&memory);
        let found = [0, 508, 512, 1020].map(|at| blocks.u64(at));
        let ones = u64::from_le_bytes([1; 8]);
        assert_eq!(found, [Some(0), Some(ones << 32), Some(ones), None]);
        assert_eq!(reads.get(), 3);
    }
}
