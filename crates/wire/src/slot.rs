//! An event in its encoded form, and the place in the ring that holds it.

use crate::pair;
use core::sync::atomic::{AtomicU64, Ordering};

numbered! {
    /// Which [`crate::Event`] a message encodes.
    Kind {
        /// None: three more words of the payload of the message before.
        More,
        Allocate,
        Free,
        Detach,
        Reallocate,
        Reattach,
        Stack,
        Copied,
        Image,
        Forking,
        Thread,
        Module,
        Own,
        Offer,
        Pause,
        Exit,
        Unrecorded,
        NotStarted,
        Map,
        Unmap,
        Remapping,
        Remapped,
        Tick,
        Name,
        Scope,
        Range,
        CustomBlock,
        CustomFree,
        Reporter,
        Report,
        Claim,
        ReporterDone,
        Limited,
        Source,
    }
}

/// The content of one slot. Only [`crate::Event`] gives its words a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    kind: Kind,
    /// 24 bits: a stack's handle, or the length of the payload.
    extra: u32,
    words: [u64; 3],
}

impl Message {
    /// Undoes [`Self::into_raw`].
    #[inline(always)]
    pub fn from_raw(kind: Kind, extra: u32, words: [u64; 3]) -> Self {
        Self { kind, extra, words }
    }

    /// Its parts, each of which fits a register.
    #[inline(always)]
    pub fn into_raw(self) -> (Kind, u32, [u64; 3]) {
        (self.kind, self.extra, self.words)
    }

    /// Which event it encodes.
    #[inline(always)]
    pub fn kind(self) -> Kind {
        self.kind
    }

    /// How many words follow in [`Kind::More`] slots, if its kind has a payload.
    #[inline(always)]
    pub fn payload_words(self) -> Option<usize> {
        use Kind::{Copied, Image, Module, Name, Range, Report, Source, Stack, Thread, Unrecorded};
        matches!(
            self.kind,
            Stack | Copied | Image | Thread | Module | Unrecorded | Name | Range | Report | Source
        )
        .then_some(self.extra as usize)
    }
}

/// One place in the ring.
#[derive(Default)]
#[repr(C, align(32))]
pub struct Slot([AtomicU64; 4]);

impl Slot {
    /// Fills the slot for `position` and seals it.
    #[inline]
    pub fn write(&self, position: u64, message: Message) {
        let label = message.kind as u32 | message.extra << 8;
        let [a, b, c] = message.words;
        self.0[1].store(a, Ordering::Relaxed);
        self.0[2].store(b, Ordering::Relaxed);
        self.0[3].store(c, Ordering::Relaxed);
        let seal = seal(position, label, message.words);
        self.0[0].store(pair(label, seal), Ordering::Release);
    }

    /// The first word of whatever message is there, complete or not.
    #[inline]
    pub fn peek(&self) -> u64 {
        self.0[1].load(Ordering::Relaxed)
    }

    /// The message written for `position`, unless it is incomplete or damaged.
    #[inline]
    pub fn read(&self, position: u64) -> Option<Message> {
        let first = self.0[0].load(Ordering::Acquire);
        let [a, b, c] = [1, 2, 3].map(|word| self.0[word].load(Ordering::Relaxed));
        let label = first as u32;
        if (first >> 32) as u32 != seal(position, label, [a, b, c]) {
            return None;
        }
        let kind = Kind::from_number(u64::from(label & 0xff))?;
        Some(Message::from_raw(kind, label >> 8, [a, b, c]))
    }
}

/// Never 0, so that untouched memory is never a message.
#[inline]
fn seal(position: u64, label: u32, [a, b, c]: [u64; 3]) -> u32 {
    let content = a ^ b.rotate_left(21) ^ c.rotate_left(42) ^ u64::from(label).rotate_left(13);
    let folded = (content ^ content >> 32) as u32;
    folded.wrapping_add(position as u32).rotate_left(1) | 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_reads_only_at_its_own_position_and_undamaged() {
        let slot = Slot::default();
        assert_eq!(slot.read(0), None);
        let message = Message::from_raw(Kind::Allocate, crate::NO_STACK, [0x7000, 24, 3]);
        slot.write(5, message);
        assert_eq!(slot.read(5), Some(message));
        for lap in 10..30 {
            assert_eq!(slot.read(5 + (1 << lap)), None);
        }
        slot.0[2].store(25, Ordering::Relaxed);
        assert_eq!(slot.read(5), None);
    }
}
