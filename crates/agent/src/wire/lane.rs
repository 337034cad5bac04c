//! Lanes: where a thread writes its blocks for as long as no other thread sends anything.
//!
//! Taking a place in the ring needs a locked instruction. A thread whose own message is still the
//! ring's last needs no new place, since all that it does belongs right after that message. It
//! checks that with one plain load, and appends to a lane that only it writes. A lane's
//! [`Event::Turn`] says where in the ring the events after it belong, so the order stays true.

use super::{Kind, Line, Message, pair};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

/// How many threads can have a lane at once. Others use the ring alone.
pub const LANES: usize = 8;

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
pub enum Event {
    /// The events that follow are `thread`'s, and come just before the ring's `position`.
    Turn {
        /// The lane's owner.
        thread: u32,
        /// A position in the ring.
        position: u64,
    },
    /// As [`Kind::Allocate`] or [`Kind::Reallocate`].
    Allocate {
        /// Whether it is the latter.
        replaces: bool,
        /// It has at most 48 bits.
        address: u64,
        /// The requested bytes.
        size: u32,
        /// The stack.
        handle: u16,
        /// The bytes that the allocator added, plus one.
        added: u16,
    },
    /// As [`Kind::Free`] or [`Kind::Detach`].
    Free {
        /// Whether it is the latter.
        detaches: bool,
        /// It has at most 48 bits.
        address: u64,
    },
}

/// The kinds of cell. The odd numbers are the forms that a reallocation takes.
const TURN: u64 = 2;
const FREE: u64 = 4;
const ALLOCATE: u64 = 6;
const ADDRESS_SHIFT: u32 = 16;
const SEAL_BITS: u32 = 13;
const SEAL_MASK: u64 = (1 << SEAL_BITS) - 1;

impl Event {
    /// The event that says the same as `message`, if there is one.
    #[inline(always)]
    pub fn of(message: Message) -> Option<Self> {
        let address = Some(message.a).filter(|address| address >> (64 - ADDRESS_SHIFT) == 0)?;
        match message.kind {
            Kind::Free | Kind::Detach => Some(Self::Free {
                detaches: message.kind == Kind::Detach,
                address,
            }),
            Kind::Allocate | Kind::Reallocate => Some(Self::Allocate {
                replaces: message.kind == Kind::Reallocate,
                address,
                size: message.b.try_into().ok()?,
                handle: message.extra.try_into().ok()?,
                added: (message.c >> 32).try_into().ok()?,
            }),
            _ => None,
        }
    }
}

/// One place in a lane: an address, a kind and a seal, then a word of detail.
#[derive(Default)]
#[repr(C, align(16))]
pub struct Cell([AtomicU64; 2]);

impl Cell {
    /// Fills the cell for `position`. Moving the lane's head then publishes it.
    #[inline(always)]
    pub fn write(&self, position: u64, event: Event) {
        let (kind, address, detail) = match event {
            Event::Turn { thread, position } => (TURN, thread.into(), position),
            Event::Free { detaches, address } => (FREE + u64::from(detaches), address, 0),
            Event::Allocate {
                replaces,
                address,
                size,
                handle,
                added,
            } => {
                let high = u32::from(handle) | u32::from(added) << 16;
                (ALLOCATE + u64::from(replaces), address, pair(size, high))
            }
        };
        let label = address << ADDRESS_SHIFT | kind << SEAL_BITS;
        self.0[0].store(label | seal(position, label, detail), Relaxed);
        self.0[1].store(detail, Relaxed);
    }

    /// The address that the cell is likely to be about.
    #[inline(always)]
    pub fn peek(&self) -> u64 {
        self.0[0].load(Relaxed) >> ADDRESS_SHIFT
    }

    /// The event written for `position`, unless it is damaged.
    #[inline(always)]
    pub fn read(&self, position: u64) -> Option<Event> {
        let (first, detail) = (self.0[0].load(Relaxed), self.0[1].load(Relaxed));
        if first & SEAL_MASK != seal(position, first & !SEAL_MASK, detail) {
            return None;
        }
        let address = first >> ADDRESS_SHIFT;
        let kind = u64::from(first as u16 >> SEAL_BITS);
        match kind & !1 {
            ALLOCATE => Some(Event::Allocate {
                replaces: kind != ALLOCATE,
                address,
                size: detail as u32,
                handle: (detail >> 32) as u16,
                added: (detail >> 48) as u16,
            }),
            FREE => Some(Event::Free {
                detaches: kind != FREE,
                address,
            }),
            TURN => Some(Event::Turn {
                thread: address as u32,
                position: detail,
            }),
            _ => None,
        }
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

    #[test]
    fn a_cell_reads_only_at_its_own_position_and_undamaged() {
        let cell = Cell::default();
        assert_eq!(cell.read(0), None);
        let message = Message {
            extra: 9,
            ..Message::new(Kind::Allocate, 0x7fff_ffff_fff0, 24, pair(3, 17))
        };
        let event = Event::of(message).unwrap();
        cell.write(5, event);
        assert_eq!(cell.read(5), Some(event));
        assert!((9..30).all(|lap| cell.read(5 + (1 << lap)).is_none()));
        for (word, bit) in (0..2).flat_map(|word| (0..64).map(move |bit| (word, bit))) {
            cell.write(5, event);
            cell.0[word].fetch_xor(1 << bit, Relaxed);
            assert_eq!(cell.read(5), None, "bit {bit} of word {word}");
        }
    }

    #[test]
    fn what_does_not_fit_a_cell_is_left_to_the_ring() {
        for (a, b, c) in [(1 << 48, 8, 0), (16, 1 << 32, 0), (16, 8, 1 << 48)] {
            assert_eq!(Event::of(Message::new(Kind::Allocate, a, b, c)), None);
        }
    }
}
