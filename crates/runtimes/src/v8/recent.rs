//! Remembers the small reads that tell what runs in a frame, since each is a system call.
//!
//! Code that lives briefly soon leaves all its addresses to other code. So reads are repeated from
//! memory only for a closure that has long meant the same function, and only for a short time.

use crate::frames::Memory;
use ptally_process::Address;
use rustc_hash::FxHashMap;
use std::cell::RefCell;

const LONGEST_READ: usize = 128;
/// In nanoseconds.
const LIFETIME: u64 = 250_000_000;
/// How long a closure must have meant one function.
const PROBATION: u64 = 4 * LIFETIME;
const MOST_READS: usize = 1 << 13;

/// The closure, the address and the length.
type Key = (u64, u64, usize);

/// What was found at the address of a closure.
struct Closure {
    function: u64,
    since: u64,
    last_read: u64,
}

#[derive(Default)]
pub(super) struct RecentReads {
    now: u64,
    closures: FxHashMap<u64, Closure>,
    /// Each with the time of the stack that it was made for.
    reads: RefCell<FxHashMap<Key, (u64, [u8; LONGEST_READ])>>,
}

impl RecentReads {
    /// Goes on to a stack that was taken at `time`.
    pub fn advance(&mut self, time: u64) {
        self.now = time;
        let reads = self.reads.get_mut();
        if reads.len() > MOST_READS {
            reads.clear();
            self.closures.clear();
        }
    }

    /// Whether earlier reads may stand for a frame with this `closure`.
    pub fn is_trusted(&self, closure: u64) -> bool {
        self.closures.get(&closure).is_some_and(|known| {
            known.last_read.abs_diff(known.since) >= PROBATION
                && known.last_read.abs_diff(self.now) < LIFETIME
        })
    }

    /// Notes the function that fresh reads have found for a frame with this `closure`.
    pub fn confirm(&mut self, closure: u64, function: u64) {
        let known = self.closures.get(&closure);
        let known = known.filter(|known| known.function == function);
        let found = Closure {
            function,
            since: known.map_or(self.now, |known| known.since),
            last_read: self.now,
        };
        self.closures.insert(closure, found);
    }

    /// `memory` as a frame with this `closure` sees it. If it `is_fresh`, it repeats nothing that
    /// can still be read.
    pub fn view<'a>(
        &'a self,
        memory: &'a dyn Memory,
        closure: Option<u64>,
        is_fresh: bool,
    ) -> impl ptally_frames::Memory + 'a {
        move |address, into: &mut [u8]| {
            let length = into.len();
            let Some(closure) = closure.filter(|_| length <= LONGEST_READ) else {
                return memory.read(Address(address), into);
            };
            let (mut reads, key) = (self.reads.borrow_mut(), (closure, address, length));
            let is_recent = |time: u64| !is_fresh && time.abs_diff(self.now) < LIFETIME;
            let is_known = reads.get(&key).is_some_and(|&(time, _)| is_recent(time));
            // An older read still serves once the heap has gone, as it does at exit.
            if !is_known && memory.read(Address(address), into).is_some() {
                let mut bytes = [0; LONGEST_READ];
                bytes[..length].copy_from_slice(into);
                reads.insert(key, (self.now, bytes));
            } else {
                into.copy_from_slice(&reads.get(&key)?.1[..length]);
            }
            Some(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closure_is_trusted_only_while_it_has_long_meant_one_function() {
        let mut recent = RecentReads::default();
        let mut trusts = |time, function: Option<u64>| {
            recent.advance(time);
            function.inspect(|&function| recent.confirm(1, function));
            recent.is_trusted(1)
        };
        assert!(!trusts(0, Some(7)));
        assert!(trusts(PROBATION, Some(7)));
        assert!(!trusts(PROBATION + LIFETIME, None));
        assert!(!trusts(PROBATION + LIFETIME, Some(8)));
    }
}
