//! Recognises a thread's recent stacks without walking them.

use super::{Check, load};
use crate::arch::Registers;
use crate::wire::STACK_HANDLES;

const WAYS: usize = 8;
const SETS: usize = STACK_HANDLES / WAYS;
const PROOF_WORDS: usize = 1 << 16;
/// Addresses have 48 bits, which leaves 16 for a word's distance from the stack pointer.
const DISTANCE_BITS: u32 = 16;

#[derive(Clone, Copy)]
struct Entry {
    pc: usize,
    sp: usize,
    /// Where its proof starts, counting every word ever written.
    start: usize,
    length: u32,
    /// Whether the proof starts with the frame pointer that it needs.
    needs_fp: bool,
}

/// The stacks that start at one return address and stack pointer share a set. The depth of the
/// stack tells most call paths apart, so the first proof tried is usually the right one.
#[derive(Clone, Copy)]
struct Set {
    /// A byte of each entry's hash.
    tags: [u8; WAYS],
    next_victim: usize,
}

/// A cache from stacks to their handles. All zeroes is the empty state.
pub struct Memo {
    written: usize,
    /// How many times the sets and the proofs in use are halved.
    halvings: u32,
    sets: [Set; SETS],
    entries: [Entry; STACK_HANDLES],
    /// A ring of proofs, each leaf first.
    proofs: [usize; PROOF_WORDS],
}

impl Memo {
    /// Keeps to a few pages, for when stacks are taken seldom and memory matters more.
    pub fn keep_small(&mut self) {
        self.halvings = 5;
    }

    #[inline(always)]
    fn place(&self, start: Registers) -> (usize, u8) {
        let hash = (start.pc ^ start.sp.rotate_left(20)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (((hash >> 48) % SETS) >> self.halvings, (hash >> 40) as u8)
    }

    /// The size of the ring of proofs, a power of two.
    #[inline(always)]
    fn room(&self) -> usize {
        PROOF_WORDS >> self.halvings
    }

    /// Drops every entry, by making its proof seem overwritten.
    pub fn forget(&mut self) {
        if self.written != 0 {
            self.written += PROOF_WORDS + 1;
        }
    }

    /// The handle of the stack that `start` would unwind to, if it is known.
    #[inline(always)]
    pub fn find(&self, start: Registers) -> Option<u32> {
        const ONES: u64 = u64::from_le_bytes([1; 8]);
        let (set, tag) = self.place(start);
        let differences = u64::from_le_bytes(self.sets[set].tags) ^ (u64::from(tag) * ONES);
        // The top bit of each zero byte, and seldom of another.
        let mut matches = differences.wrapping_sub(ONES) & !differences & ONES << 7;
        while matches != 0 {
            let handle = set * WAYS + matches.trailing_zeros() as usize / 8;
            if self.holds(&self.entries[handle], start) {
                return Some(handle as u32);
            }
            matches &= matches - 1;
        }
        None
    }

    #[inline(always)]
    fn holds(&self, entry: &Entry, start: Registers) -> bool {
        if entry.pc != start.pc || entry.sp != start.sp || self.written - entry.start > self.room()
        {
            return false;
        }
        let mut proof = &self.proofs[entry.start & (self.room() - 1)..][..entry.length as usize];
        if entry.needs_fp && proof.split_off_first() != Some(&start.fp) {
            return false;
        }
        proof.iter().all(|&check| {
            // SAFETY: each address is one that a walk would read next, and that one did read.
            let word = unsafe { load(start.sp + usize::from(check as u16) * 8) };
            (word << DISTANCE_BITS ^ check) >> DISTANCE_BITS == 0
        })
    }

    /// Picks the handle for a stack just walked, and remembers it if it has a proof that fits.
    pub fn insert(&mut self, start: Registers, proof: Option<(&[Check], bool)>) -> u32 {
        let (index, tag) = self.place(start);
        let set = &mut self.sets[index];
        let way = set.next_victim % WAYS;
        set.next_victim += 1;
        set.tags[way] = tag;
        let handle = index * WAYS + way;
        self.entries[handle].pc = 0;
        if let Some((checks, needs_fp)) = proof {
            self.remember(handle, start, checks, needs_fp);
        }
        handle as u32
    }

    fn remember(&mut self, handle: usize, start: Registers, checks: &[Check], needs_fp: bool) {
        let length = checks.len() + usize::from(needs_fp);
        let room = self.room();
        if self.written % room + length > room {
            self.written = self.written.next_multiple_of(room);
        }
        let mut words = &mut self.proofs[self.written % room..][..length];
        if needs_fp && let Some(first) = words.split_off_first_mut() {
            *first = start.fp;
        }
        let mut all_distances = 0;
        for (word, check) in words.iter_mut().zip(checks.iter().rev()) {
            let distance = check.address.wrapping_sub(start.sp) / 8;
            all_distances |= distance;
            *word = check.value << DISTANCE_BITS | distance;
        }
        if all_distances >> DISTANCE_BITS == 0 && start.sp.is_multiple_of(8) {
            self.entries[handle] = Entry {
                pc: start.pc,
                sp: start.sp,
                start: self.written,
                length: length as u32,
                needs_fp,
            };
        }
        self.written += length.max(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stack_is_recognised_only_while_its_proof_holds() {
        // SAFETY: all zeroes is the empty state.
        let mut memo: Box<Memo> = unsafe { Box::new_zeroed().assume_init() };
        let stack = [10_usize, 20].map(core::cell::Cell::new);
        let start = Registers {
            pc: 1,
            sp: stack.as_ptr() as usize,
            fp: 7,
        };
        let checks = [1, 0].map(|i| Check {
            address: stack[i].as_ptr() as usize,
            value: stack[i].get(),
        });
        let handle = memo.insert(start, Some((&checks, true)));
        assert_eq!(memo.find(start), Some(handle));
        assert_eq!(memo.find(Registers { fp: 8, ..start }), None);
        stack[1].set(21);
        assert_eq!(memo.find(start), None);
        stack[1].set(20);
        memo.forget();
        assert_eq!(memo.find(start), None);
    }
}
