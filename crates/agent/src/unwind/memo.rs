//! Recognises a thread's recent stacks without walking them.

use super::{Check, load};
use crate::arch::Registers;
use crate::wire::STACK_HANDLES;

/// With their tags, this many fill a cache line.
const WAYS: usize = 7;
/// Checks are made four at a time, with no loop between them.
const GROUP: usize = 4;
/// No proof takes fewer words, so its place divided by this is a handle that no other has.
const LEAST_WORDS: usize = 16;

/// How many sets and words of proofs a memo has. Both are powers of two.
#[derive(Clone, Copy)]
pub struct Size {
    sets: usize,
    words: usize,
}

impl Size {
    pub const LARGE: Self = Self {
        sets: 1024,
        words: STACK_HANDLES * LEAST_WORDS,
    };
    /// For when stacks are taken seldom, and memory matters more.
    pub const SMALL: Self = Self {
        sets: 32,
        words: 4096,
    };
}

/// The stacks that start at one return address and stack pointer share a set. The depth of the
/// stack tells most call paths apart, so the first proof tried is usually the right one.
#[repr(C)]
struct Set {
    /// A byte of each entry's hash, and last the way to replace next.
    tags: [u8; WAYS + 1],
    /// Where each entry's proof starts, counting every word ever written.
    starts: [usize; WAYS],
}

/// The start of a proof. Its [`Checks`] follow, leaf first.
#[repr(C)]
struct Heading {
    pc: usize,
    sp: usize,
    fp: usize,
    groups: u32,
    /// -1 if the stack depends on `fp`, or else 0.
    fp_mask: i32,
}

#[repr(C)]
struct Checks {
    /// In words from the stack pointer.
    distances: [u16; GROUP],
    values: [usize; GROUP],
}

/// A cache from stacks to their handles.
pub struct Memo {
    written: usize,
    size: Size,
    sets: *mut Set,
    /// A ring of proofs.
    words: *mut usize,
}

impl Memo {
    pub const fn bytes(size: Size) -> usize {
        size.sets * size_of::<Set>() + size.words * size_of::<usize>()
    }

    /// # Safety
    /// `address` must be aligned, and have [`Self::bytes`] zeroes that only this memo ever uses.
    pub unsafe fn at(address: usize, size: Size) -> Self {
        Self {
            written: 0,
            size,
            sets: address as *mut Set,
            words: (address + size.sets * size_of::<Set>()) as *mut usize,
        }
    }

    #[inline(always)]
    fn place(&self, start: Registers) -> (*mut Set, u8) {
        let hash = (start.pc ^ start.sp.rotate_left(20)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let set = self.sets.wrapping_add(hash >> 48 & (self.size.sets - 1));
        (set, (hash >> 40) as u8)
    }

    /// Drops every entry, by making its proof seem overwritten.
    pub fn forget(&mut self) {
        if self.written != 0 {
            self.written += self.size.words + 1;
        }
    }

    /// The handle of the stack that `start` would unwind to, if it is known.
    #[inline(always)]
    pub fn find(&self, start: Registers) -> Option<u32> {
        const ONES: u64 = u64::from_le_bytes([1, 1, 1, 1, 1, 1, 1, 0]);
        let (set, tag) = self.place(start);
        // SAFETY: the set is within the tables.
        let set = unsafe { &*set };
        let differences = u64::from_le_bytes(set.tags) ^ (u64::from(tag) * ONES);
        // The top bit of each zero byte, and seldom of another.
        let mut matches = differences.wrapping_sub(ONES) & !differences & ONES << 7;
        while matches != 0 {
            let first = *set.starts.get(matches.trailing_zeros() as usize / 8)?;
            let index = first & (self.size.words - 1);
            // SAFETY: a proof was written there, or zeroes, and the ring has not come round since.
            if self.written - first <= self.size.words && unsafe { self.holds(index, start) } {
                return Some((index / LEAST_WORDS) as u32);
            }
            matches &= matches - 1;
        }
        None
    }

    /// # Safety
    /// There must be a whole proof at `index`.
    #[inline(always)]
    unsafe fn holds(&self, index: usize, start: Registers) -> bool {
        // SAFETY: as the caller promises.
        let (heading, groups) = unsafe {
            let heading = self.words.add(index).cast::<Heading>();
            let groups = heading.add(1).cast::<Checks>();
            let count = (*heading).groups as usize;
            (&*heading, core::slice::from_raw_parts(groups, count))
        };
        let fp_differs = (heading.fp ^ start.fp) & heading.fp_mask as usize;
        (heading.pc ^ start.pc) | (heading.sp ^ start.sp) | fp_differs == 0
            && groups.iter().all(|checks| {
                let mut each = checks.distances.iter().zip(&checks.values);
                // SAFETY: each address is one that a walk would read next, and that one did read.
                each.all(
                    |(&words, &value)| unsafe { load(start.sp + usize::from(words) * 8) } == value,
                )
            })
    }

    /// Picks the handle for a stack just walked, and remembers it if it has a proof that fits.
    pub fn insert(&mut self, start: Registers, proof: Option<(&[Check], bool)>) -> u32 {
        let (checks, needs_fp) = proof.unwrap_or_default();
        let groups = checks.len().div_ceil(GROUP);
        let length = ((size_of::<Heading>() + groups * size_of::<Checks>()) / 8).max(LEAST_WORDS);
        let room = self.size.words;
        if (self.written & (room - 1)) + length > room {
            self.written = self.written.next_multiple_of(room);
        }
        let (first, index) = (self.written, self.written & (room - 1));
        self.written += length;
        let (set, tag) = self.place(start);
        // SAFETY: the set is within the tables, and so are `length` words from `index`: the
        // longest proof is shorter than the smallest ring.
        let (set, heading, places) = unsafe {
            let heading = self.words.add(index).cast::<Heading>();
            let places = core::slice::from_raw_parts_mut(heading.add(1).cast::<Checks>(), groups);
            (&mut *set, &mut *heading, places)
        };
        let mut offsets = 0;
        for (place, group) in places.iter_mut().zip(checks.rchunks(GROUP)) {
            for at in 0..GROUP {
                // The last group is filled up by repeating its last check.
                let check = group[(group.len() - 1).saturating_sub(at)];
                let offset = check.address.wrapping_sub(start.sp);
                offsets |= offset;
                (place.distances[at], place.values[at]) = ((offset / 8) as u16, check.value);
            }
        }
        let fits = proof.is_some() && offsets & !(usize::from(u16::MAX) * 8) == 0;
        *heading = Heading {
            pc: if fits { start.pc } else { 0 },
            sp: start.sp,
            fp: start.fp,
            groups: groups as u32,
            fp_mask: -i32::from(needs_fp),
        };
        if fits {
            let way = usize::from(set.tags[WAYS]) % WAYS;
            (set.tags[way], set.tags[WAYS]) = (tag, way as u8 + 1);
            set.starts[way] = first;
        }
        (index / LEAST_WORDS) as u32
    }
}

const _: () = {
    let longest = (3 * crate::wire::MAX_FRAMES).div_ceil(GROUP) * size_of::<Checks>();
    assert!(size_of::<Heading>() + longest <= Size::SMALL.words * 8);
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stack_is_recognised_only_while_its_proof_holds() {
        let tables = vec![0_usize; Memo::bytes(Size::SMALL) / 8].leak();
        // SAFETY: the tables are zeroed, large enough and never freed.
        let mut memo = unsafe { Memo::at(tables.as_mut_ptr() as usize, Size::SMALL) };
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
