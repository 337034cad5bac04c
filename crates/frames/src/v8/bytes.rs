//! Reads a table from start to end, a piece at a time.

use crate::Memory;
use core::ops::Range;

pub(super) struct Bytes<'a, M, const PIECE: usize = 512> {
    memory: &'a M,
    unread: Range<u64>,
    piece: [u8; PIECE],
    /// The part of `piece` that is still to come.
    ahead: Range<usize>,
}

impl<'a, M: Memory> Bytes<'a, M> {
    pub fn new(memory: &'a M, range: Range<u64>) -> Self {
        Self::in_pieces(memory, range)
    }
}

impl<'a, M: Memory, const PIECE: usize> Bytes<'a, M, PIECE> {
    pub fn in_pieces(memory: &'a M, range: Range<u64>) -> Self {
        Self {
            memory,
            unread: range,
            piece: [0; PIECE],
            ahead: 0..0,
        }
    }

    pub fn is_at_end(&self) -> bool {
        self.ahead.is_empty() && self.unread.is_empty()
    }

    #[inline]
    pub fn byte(&mut self) -> Option<u8> {
        if self.ahead.is_empty() {
            self.refill()?;
        }
        self.piece.get(self.ahead.next()?).copied()
    }

    fn refill(&mut self) -> Option<()> {
        let left = self.unread.end.checked_sub(self.unread.start)?;
        let length = left.min(PIECE as u64) as usize;
        let piece = self.piece.get_mut(..length).filter(|_| length != 0)?;
        self.memory.read(self.unread.start, piece)?;
        self.unread.start += length as u64;
        self.ahead = 0..length;
        Some(())
    }

    /// A number of `size` bytes, the lowest first.
    #[inline]
    pub fn fixed(&mut self, size: u32) -> Option<u64> {
        (0..size.min(8)).try_fold(0, |value, index| {
            Some(value | u64::from(self.byte()?) << (8 * index))
        })
    }

    /// A number in groups of seven bits, the lowest first.
    pub fn varying(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Some(value);
            }
        }
        None
    }
}
