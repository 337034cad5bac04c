//! How to get from a frame to its caller, and a cache of that by return address.

use crate::arch::Registers;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Where a frame's canonical frame address (CFA), the caller's stack pointer, comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Base {
    /// The stack pointer plus the offset.
    StackPointer,
    /// The frame pointer plus the offset.
    FramePointer,
    /// The word at the frame pointer plus the offset, as in functions that realign the stack.
    /// The saved frame pointer is then relative to the frame pointer too.
    SavedAtFramePointer,
    /// The kernel saved all registers on the stack for a signal handler.
    SignalContext,
    /// Code without a table, as from a JIT: its frame pointer is followed, as a guess.
    Guess,
    /// The thread's first frame.
    Root,
    /// The tables do not say.
    Unknown,
    /// Generated code that the recorder is to unwind, from a copy of the stack.
    Copied,
}

/// What it says of a guess that it led to a return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Landing {
    /// Nothing yet. The address is in no module, and generated code returns to all kinds of places.
    Open,
    /// It was right: the address follows a call that can have led to code without a table.
    Proves,
    /// It was wrong.
    Refutes,
}

/// One row of a module's unwind table, reduced to what a walk needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub base: Base,
    pub landing: Landing,
    /// Fits in 24 bits.
    pub offset: i32,
    /// Where the return address is saved, in words from the CFA.
    pub return_slot: i16,
    /// Where the frame pointer is saved, in words from the CFA; [`Rule::UNCHANGED`] if it is not.
    pub frame_pointer_slot: i16,
}

impl Rule {
    pub const UNCHANGED: i16 = i16::MAX;

    pub const fn plain(base: Base) -> Self {
        Self {
            base,
            landing: Landing::Proves,
            offset: 0,
            return_slot: 0,
            frame_pointer_slot: Self::UNCHANGED,
        }
    }

    /// The usual frame record, which the frame pointer points at.
    pub const GUESS: Self = Self {
        base: Base::Guess,
        landing: Landing::Open,
        offset: 16,
        return_slot: -1,
        frame_pointer_slot: -2,
    };

    /// Whether following this rule could be a wild guess for `frame`.
    #[inline(always)]
    pub fn is_implausible(&self, frame: Registers) -> bool {
        const LARGEST_GUESSED_FRAME: usize = 1 << 20;
        self.base == Base::Guess && frame.fp.wrapping_sub(frame.sp) > LARGEST_GUESSED_FRAME
    }

    /// The rule for a frame that a guess led to. On aarch64 a frame record does not tell the
    /// caller's stack pointer, but the frame pointer points at where its old value was saved.
    pub fn after_guess(self) -> Self {
        match (self.base, self.frame_pointer_slot) {
            _ if cfg!(target_arch = "x86_64") => self,
            (Base::StackPointer, Self::UNCHANGED) => Self::plain(Base::Unknown),
            (Base::StackPointer, slot) => Self {
                base: Base::FramePointer,
                offset: -8 * i32::from(slot),
                ..self
            },
            _ => self,
        }
    }

    fn pack(self) -> u64 {
        let low = self.base as u32 | (self.landing as u32) << 4 | (self.offset as u32) << 8;
        u64::from(low)
            | u64::from(self.return_slot as u16) << 32
            | u64::from(self.frame_pointer_slot as u16) << 48
    }

    #[inline(always)]
    fn unpack(bits: u64) -> Self {
        let base = match bits & 15 {
            0 => Base::StackPointer,
            1 => Base::FramePointer,
            2 => Base::SavedAtFramePointer,
            3 => Base::SignalContext,
            4 => Base::Guess,
            5 => Base::Root,
            6 => Base::Unknown,
            _ => Base::Copied,
        };
        Self {
            base,
            landing: match bits >> 4 & 15 {
                0 => Landing::Open,
                1 => Landing::Proves,
                _ => Landing::Refutes,
            },
            offset: bits as i32 >> 8,
            return_slot: (bits >> 32) as i16,
            frame_pointer_slot: (bits >> 48) as i16,
        }
    }
}

const ENTRIES: usize = 1 << 14;

/// Each entry is a rule and that rule XOR its key, so that one torn by two writers matches no key.
#[unsafe(link_section = ".bss.large")]
static CACHE: [[AtomicU64; 2]; ENTRIES] = [const { [const { AtomicU64::new(0) }; 2] }; ENTRIES];

/// The rule for `pc`, from the cache or else from `find`. A new `generation` empties the cache.
#[inline(always)]
pub fn cached(pc: usize, generation: u32, find: impl FnOnce() -> Rule) -> Rule {
    let key = pc as u64 ^ u64::from(generation).reverse_bits();
    let [check, rule] = &CACHE[(pc ^ pc >> 14) % ENTRIES];
    let bits = rule.load(Relaxed);
    if check.load(Relaxed) ^ bits == key {
        return Rule::unpack(bits);
    }
    let found = find();
    rule.store(found.pack(), Relaxed);
    check.store(found.pack() ^ key, Relaxed);
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_is_kept_for_one_generation() {
        let rule = Rule {
            base: Base::SavedAtFramePointer,
            landing: Landing::Refutes,
            offset: -40,
            return_slot: -1,
            frame_pointer_slot: 0,
        };
        assert_eq!(cached(0x1234, 7, || rule), rule);
        assert_eq!(cached(0x1234, 7, || Rule::GUESS), rule);
        assert_eq!(cached(0x1234, 8, || Rule::GUESS), Rule::GUESS);
    }
}
