//! Recognises a thread's recent stacks without walking them.
//!
//! A stack is first looked for by its return address and stack pointer, which tell most call paths
//! apart. If the proof found there fails, the word that made it fail is hashed in, and the search
//! goes on. So the many stacks of a recursion form a trie over the words in which they differ,
//! and no word is read that a walk would not have read.

use super::{Check, load};
use crate::arch::Registers;
use ptally_wire::STACK_HANDLES;

/// Checks are made four at a time, with no loop between them.
const GROUP: usize = 4;
/// No proof takes fewer words, so its place divided by this is a handle that no other has.
const LEAST_WORDS: usize = 16;
/// After this many proofs have failed, a walk is cheaper.
const MOST_TRIES: usize = 20;

/// How many entries and words of proofs a memo has. Both are powers of two.
#[derive(Clone, Copy)]
pub struct Size {
    entries: usize,
    words: usize,
}

impl Size {
    pub const LARGE: Self = Self {
        entries: STACK_HANDLES,
        words: STACK_HANDLES * LEAST_WORDS,
    };
    /// For samples of a runtime, in which each line has a stack of its own.
    pub const MEDIUM: Self = Self {
        entries: 2048,
        words: 16384,
    };
    /// For when stacks are taken seldom, and memory matters more.
    pub const SMALL: Self = Self {
        entries: 512,
        words: 4096,
    };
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

/// The entry at which a search ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vacancy(usize);

/// A cache from stacks to their handles.
pub struct Memo {
    /// Counts the words of all proofs so far. It starts a lap ahead, so that 0 is out of date.
    written: usize,
    size: Size,
    /// For each hash, [`Self::written`] when its proof was.
    entries: *mut u32,
    /// A ring of proofs.
    words: *mut usize,
}

impl Memo {
    /// Before the count outgrows an entry, the memo starts afresh.
    const LAST_WRITTEN: usize = 1 << 31;

    pub const fn bytes(size: Size) -> usize {
        size.entries * size_of::<u32>() + size.words * size_of::<usize>()
    }

    /// # Safety
    /// `address` must be aligned, and have [`Self::bytes`] zeroes that only this memo ever uses.
    pub unsafe fn at(address: usize, size: Size) -> Self {
        Self {
            written: 2 * size.words,
            size,
            entries: address as *mut u32,
            words: (address + size.entries * size_of::<u32>()) as *mut usize,
        }
    }

    /// Drops every entry, by making its proof seem overwritten.
    pub fn forget(&mut self) {
        self.written += self.size.words;
    }

    /// The handle of the stack that `start` would unwind to, or else where to insert it.
    #[inline(always)]
    pub fn find(&self, start: Registers) -> Result<u32, Vacancy> {
        let (mut key, mut entry) = (start.pc ^ start.sp.rotate_left(20), 0);
        for _ in 0..MOST_TRIES {
            key = key.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(16);
            entry = key & (self.size.entries - 1);
            // SAFETY: the entry is within the tables.
            let first = unsafe { *self.entries.add(entry) } as usize;
            if self.written - first > self.size.words {
                break;
            }
            let index = first & (self.size.words - 1);
            // SAFETY: a proof was written there, and the ring has not come round since.
            match unsafe { self.difference(index, start) } {
                None => return Ok((index / LEAST_WORDS) as u32),
                Some(word) => key ^= word,
            }
        }
        Err(Vacancy(entry))
    }

    /// What sets the stack at `start` apart from the proof at `index`, unless that proof holds.
    ///
    /// # Safety
    /// There must be a whole proof at `index`.
    #[inline(always)]
    unsafe fn difference(&self, index: usize, start: Registers) -> Option<usize> {
        // SAFETY: as the caller promises.
        let (heading, groups) = unsafe {
            let heading = self.words.add(index).cast::<Heading>();
            let groups = heading.add(1).cast::<Checks>();
            let count = (*heading).groups as usize;
            (&*heading, core::slice::from_raw_parts(groups, count))
        };
        if heading.pc != start.pc || heading.sp != start.sp {
            return Some(1);
        }
        if (heading.fp ^ start.fp) & heading.fp_mask as usize != 0 {
            return Some(start.fp);
        }
        for checks in groups {
            for (&distance, &value) in checks.distances.iter().zip(&checks.values) {
                // SAFETY: the address is one that a walk would read next, and that one did read.
                let word = unsafe { load(start.sp + usize::from(distance) * 8) };
                if word != value {
                    return Some(word ^ usize::from(distance) << 48);
                }
            }
        }
        None
    }

    /// Picks the handle for a stack just walked, and remembers it if it has a proof that fits.
    pub fn insert(
        &mut self,
        at: Vacancy,
        start: Registers,
        proof: Option<(&[Check], bool)>,
    ) -> u32 {
        let (checks, needs_fp) = proof.unwrap_or_default();
        let groups = checks.len().div_ceil(GROUP);
        let length = ((size_of::<Heading>() + groups * size_of::<Checks>()) / 8).max(LEAST_WORDS);
        let room = self.size.words;
        // SAFETY: the entries are within the tables.
        let entries = unsafe { core::slice::from_raw_parts_mut(self.entries, self.size.entries) };
        if self.written > Self::LAST_WRITTEN {
            entries.fill(0);
            self.written = 2 * room;
        }
        if (self.written & (room - 1)) + length > room {
            self.written = self.written.next_multiple_of(room);
        }
        let (first, index) = (self.written, self.written & (room - 1));
        self.written += length;
        // SAFETY: `length` words from `index` are within the ring, since the longest proof is
        // shorter than the smallest ring.
        let (heading, places) = unsafe {
            let heading = self.words.add(index).cast::<Heading>();
            let places = core::slice::from_raw_parts_mut(heading.add(1).cast::<Checks>(), groups);
            (&mut *heading, places)
        };
        *heading = Heading {
            pc: start.pc,
            sp: start.sp,
            fp: start.fp,
            groups: groups as u32,
            fp_mask: -i32::from(needs_fp),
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
        if proof.is_some() && offsets & !(usize::from(u16::MAX) * 8) == 0 {
            entries[at.0] = first as u32;
        }
        (index / LEAST_WORDS) as u32
    }
}

const _: () = {
    let longest = (3 * ptally_wire::MAX_FRAMES).div_ceil(GROUP) * size_of::<Checks>();
    assert!(size_of::<Heading>() + longest <= Size::SMALL.words * 8);
};

#[cfg(test)]
mod tests {
    use super::*;

    fn empty(size: Size) -> Memo {
        let tables = vec![0_usize; Memo::bytes(size) / 8].leak();
        // SAFETY: the tables are zeroed, large enough and never freed.
        unsafe { Memo::at(tables.as_mut_ptr() as usize, size) }
    }

    /// As in a tree's recursion: a thousand stacks of one depth, with two choices at each level.
    #[test]
    fn stacks_that_start_alike_are_told_apart_and_never_mistaken() {
        let stack = [0_usize; 10].map(core::cell::Cell::new);
        let start = Registers {
            pc: 1,
            sp: stack.as_ptr() as usize,
            fp: 0,
        };
        for (size, all_fit) in [(Size::LARGE, true), (Size::SMALL, false)] {
            let (mut memo, mut meanings) = (empty(size), std::collections::HashMap::new());
            memo.written = Memo::LAST_WRITTEN - if all_fit { size.words } else { 5000 };
            let mut walks = 0;
            for path in (0..1000).chain(0..1000) {
                let checks: [_; 10] = core::array::from_fn(|level| {
                    let word = &stack[9 - level];
                    word.set(100 + (path >> level) % 2);
                    Check {
                        address: word.as_ptr() as usize,
                        value: word.get(),
                    }
                });
                let handle = memo.find(start).unwrap_or_else(|vacancy| {
                    let handle = memo.insert(vacancy, start, Some((&checks, false)));
                    meanings.insert(handle, path);
                    walks += 1;
                    handle
                });
                assert_eq!(meanings[&handle], path);
            }
            assert_eq!(walks == 1000, all_fit, "{walks}");
        }
    }

    #[test]
    fn a_stack_is_recognised_only_while_its_proof_holds() {
        let mut memo = empty(Size::SMALL);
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
        let vacancy = memo.find(start).unwrap_err();
        let handle = memo.insert(vacancy, start, Some((&checks, true)));
        assert_eq!(memo.find(start), Ok(handle));
        assert!(memo.find(Registers { fp: 8, ..start }).is_err());
        stack[1].set(21);
        assert!(memo.find(start).is_err());
        stack[1].set(20);
        memo.forget();
        assert!(memo.find(start).is_err());
    }
}
