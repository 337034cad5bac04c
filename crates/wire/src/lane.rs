//! Lanes: where a thread writes its blocks without taking a place in the ring.
//!
//! Taking a place needs a locked instruction on a counter that all threads share. A thread whose
//! own message is still the ring's last needs no new place, since all that it does belongs right
//! after that message. It checks that with one plain load, and appends to a lane that only it
//! writes. A lane's [`Entry::Turn`] says where in the ring the events after it belong.
//!
//! Threads that keep ending each other's turns share one instead, which
//! [`crate::Header::shared_turn`] names. In it, each event follows an [`Entry::Stamp`] of the
//! processor's clock: a free's is read before the real call, and an allocation's after it. The
//! recorder ends such a turn before it merges it by the stamps. An event that it has not seen by
//! then belongs to a call that was still under way, so no other in the turn can depend on it.

use crate::{Allocation, BlockEvent, Line, pair};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// How many threads can have a lane at once. Others use the ring alone.
pub const LANES: usize = 32;

/// The cells in each lane beside a ring of `slots`. Samples are too few to need lanes.
pub const fn cells(slots: usize, interval: u64) -> usize {
    if interval == 0 { slots / 2 } else { 0 }
}

/// A lane's positions.
#[repr(C)]
pub struct Ends {
    /// The next position to write. All before it are complete.
    pub head: Line<AtomicU64>,
    /// The next position to read.
    pub tail: AtomicU64,
    /// The thread that may write, or 0. The recorder clears it when that thread's image is over.
    pub owner: AtomicU32,
}

/// What a lane holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// The events that follow are `thread`'s, and come just before the ring's `position`.
    Turn {
        /// The lane's owner.
        thread: u32,
        /// A position in the ring.
        position: u64,
    },
    /// The turn is shared, and the next event came at this reading of the clock.
    Stamp(u64),
    /// An event of the thread whose turn it is.
    Block(BlockEvent),
}

/// The kinds of cell.
const TURN: u64 = 2;
const STAMP: u64 = 3;
const FREE: u64 = 4;
const DETACH: u64 = 5;
const ALLOCATE: u64 = 6;
const REALLOCATE: u64 = 7;
const ADDRESS_SHIFT: u32 = 16;
const SEAL_BITS: u32 = 13;
const SEAL_MASK: u64 = (1 << SEAL_BITS) - 1;

/// An [`Entry`] in its encoded form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packed {
    label: u64,
    detail: u64,
}

impl Entry {
    /// `None` if it does not fit a cell, and so is left to the ring.
    #[inline(always)]
    pub fn encode(self) -> Option<Packed> {
        let detail = |new: Allocation| {
            let (stack, added) = (
                u16::try_from(new.stack).ok()?,
                u16::try_from(new.added).ok()?,
            );
            Some(pair(
                new.size.try_into().ok()?,
                u32::from(stack) | u32::from(added) << 16,
            ))
        };
        let (kind, address, detail) = match self {
            Self::Turn { thread, position } => (TURN, thread.into(), position),
            Self::Stamp(time) => (STAMP, 0, time),
            Self::Block(BlockEvent::Free(address)) => (FREE, address, 0),
            Self::Block(BlockEvent::Detach(address)) => (DETACH, address, 0),
            Self::Block(BlockEvent::Allocate(new)) => (ALLOCATE, new.address, detail(new)?),
            Self::Block(BlockEvent::Reallocate(new)) => (REALLOCATE, new.address, detail(new)?),
        };
        let label = address << ADDRESS_SHIFT | kind << SEAL_BITS;
        (address >> (64 - ADDRESS_SHIFT) == 0).then_some(Packed { label, detail })
    }

    #[inline(always)]
    fn decode(Packed { label, detail }: Packed) -> Option<Self> {
        let address = label >> ADDRESS_SHIFT;
        let new = Allocation {
            address,
            size: (detail as u32).into(),
            stack: ((detail >> 32) as u16).into(),
            added: (detail >> 48) as u32,
        };
        Some(match u64::from(label as u16 >> SEAL_BITS) {
            TURN => Self::Turn {
                thread: address as u32,
                position: detail,
            },
            STAMP => Self::Stamp(detail),
            FREE => Self::Block(BlockEvent::Free(address)),
            DETACH => Self::Block(BlockEvent::Detach(address)),
            ALLOCATE => Self::Block(BlockEvent::Allocate(new)),
            REALLOCATE => Self::Block(BlockEvent::Reallocate(new)),
            _ => return None,
        })
    }
}

/// One place in a lane: an address, a kind and a seal, then a word of detail.
#[derive(Default)]
#[repr(C, align(16))]
pub struct Cell([AtomicU64; 2]);

impl Cell {
    /// Fills the cell for `position`. Moving the lane's head then publishes it.
    #[inline(always)]
    pub fn write(&self, position: u64, Packed { label, detail }: Packed) {
        self.0[0].store(label | seal(position, label, detail), Relaxed);
        self.0[1].store(detail, Relaxed);
    }

    /// The address that the cell is likely to be about.
    #[inline(always)]
    pub fn peek(&self) -> u64 {
        self.0[0].load(Relaxed) >> ADDRESS_SHIFT
    }

    /// The entry written for `position`, unless it is damaged.
    #[inline(always)]
    pub fn read(&self, position: u64) -> Option<Entry> {
        let (first, detail) = (self.0[0].load(Relaxed), self.0[1].load(Relaxed));
        let label = first & !SEAL_MASK;
        if first & SEAL_MASK != seal(position, label, detail) {
            return None;
        }
        Entry::decode(Packed { label, detail })
    }
}

#[inline(always)]
fn seal(position: u64, label: u64, detail: u64) -> u64 {
    let content = label.wrapping_add(position) ^ detail.rotate_left(7);
    content.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SEAL_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW: Allocation = Allocation {
        address: 0x7fff_ffff_fff0,
        size: 24,
        stack: 9,
        added: 17,
    };

    #[test]
    fn every_kind_of_entry_survives_a_cell() {
        use BlockEvent::{Allocate, Detach, Free, Reallocate};
        let blocks = [
            Allocate(NEW),
            Reallocate(NEW),
            Free(NEW.address),
            Detach(NEW.address),
        ];
        let turn = Entry::Turn {
            thread: u32::MAX,
            position: u64::MAX - 1,
        };
        let others = [turn, Entry::Stamp(u64::MAX - 2)];
        for entry in blocks.map(Entry::Block).into_iter().chain(others) {
            let cell = Cell::default();
            cell.write(5, entry.encode().unwrap());
            assert_eq!(cell.read(5), Some(entry));
        }
    }

    #[test]
    fn a_cell_reads_only_at_its_own_position_and_undamaged() {
        let cell = Cell::default();
        assert_eq!(cell.read(0), None);
        let event = Entry::Block(BlockEvent::Allocate(NEW)).encode().unwrap();
        cell.write(5, event);
        assert!(cell.read(5).is_some());
        assert!((9..30).all(|lap| cell.read(5 + (1 << lap)).is_none()));
        for (word, bit) in (0..2).flat_map(|word| (0..64).map(move |bit| (word, bit))) {
            cell.write(5, event);
            cell.0[word].fetch_xor(1 << bit, Relaxed);
            assert_eq!(cell.read(5), None, "bit {bit} of word {word}");
        }
    }

    #[test]
    fn what_does_not_fit_a_cell_is_left_to_the_ring() {
        for new in [
            Allocation {
                address: 1 << 48,
                ..NEW
            },
            Allocation {
                size: 1 << 32,
                ..NEW
            },
            Allocation {
                stack: 1 << 16,
                ..NEW
            },
            Allocation {
                added: 1 << 16,
                ..NEW
            },
        ] {
            assert_eq!(Entry::Block(BlockEvent::Allocate(new)).encode(), None);
        }
    }
}
