//! Finds an instruction's line in a code object's table.

use super::layout::{LineTable, SIZE_OF_OBJECT};
use crate::Memory;

/// Where the content of a `bytes` object starts.
const CONTENT: u64 = 32;
/// A longer table is taken for a damaged one.
const LONGEST: u64 = 16 << 20;

/// The content of a `bytes` object, as far as it can be read.
struct Bytes<'a, M> {
    memory: &'a M,
    /// What has yet to be put in the buffer.
    address: u64,
    left: u64,
    buffer: [u8; 256],
    unread: core::ops::Range<usize>,
}

impl<M: Memory> Iterator for Bytes<'_, M> {
    type Item = u8;

    #[inline]
    fn next(&mut self) -> Option<u8> {
        if self.unread.is_empty() && self.left > 0 {
            let length = self.left.min(self.buffer.len() as u64);
            (self.memory).read(self.address, self.buffer.get_mut(..length as usize)?)?;
            (self.address, self.left) = (self.address.wrapping_add(length), self.left - length);
            self.unread = 0..length as usize;
        }
        self.buffer.get(self.unread.next()?).copied()
    }
}

/// The line of the instruction at `offset`, by the `bytes` object at `table`.
pub(super) fn line_at(
    memory: &impl Memory,
    table: u64,
    format: LineTable,
    first_line: i32,
    offset: i32,
) -> Option<i64> {
    let bytes = Bytes {
        memory,
        address: table.wrapping_add(CONTENT),
        left: (memory.field(table, SIZE_OF_OBJECT)).filter(|&length| length <= LONGEST)?,
        buffer: [0; _],
        unread: 0..0,
    };
    let (line, offset) = (first_line.into(), offset.into());
    match format {
        _ if offset < 0 => Some(line),
        LineTable::Increments => by_increments(bytes, line, offset),
        LineTable::Ranges => by_ranges(bytes, line, offset),
        LineTable::Locations => by_locations(bytes, line, offset),
    }
}

/// Each pair says how far on the next line starts, and how many lines further it is.
fn by_increments(mut table: impl Iterator<Item = u8>, mut line: i64, offset: i64) -> Option<i64> {
    let mut start = 0;
    while let Some(distance) = table.next() {
        start += i64::from(distance);
        if start > offset {
            break;
        }
        line += i64::from(table.next()? as i8);
    }
    Some(line)
}

/// Each pair gives the length of a range, and its line relative to the one before.
fn by_ranges(mut table: impl Iterator<Item = u8>, mut line: i64, offset: i64) -> Option<i64> {
    let mut end = 0;
    loop {
        end += i64::from(table.next()?);
        let change = Some(table.next()? as i8).filter(|&change| change != i8::MIN);
        line += i64::from(change.unwrap_or(0));
        if end > offset {
            return change.map(|_| line);
        }
    }
}

/// Each entry starts with a byte that has its top bit set, its form, and its length in instructions.
fn by_locations(mut table: impl Iterator<Item = u8>, mut line: i64, offset: i64) -> Option<i64> {
    const NO_LOCATION: u8 = 15;
    let mut end = 0;
    loop {
        let first = table.find(|byte| byte & 0x80 != 0)?;
        let form = first >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form) - 10,
            13 | 14 => signed_varint(&mut table)?,
            _ => 0,
        };
        end += (i64::from(first & 7) + 1) * 2;
        if end > offset {
            return (form != NO_LOCATION).then_some(line);
        }
    }
}

/// Six bits a byte, the lowest first. The number's lowest bit is its sign.
fn signed_varint(table: &mut impl Iterator<Item = u8>) -> Option<i64> {
    let mut value = 0;
    for shift in (0..36).step_by(6) {
        let byte = table.next()?;
        value |= i64::from(byte & 63) << shift;
        if byte & 64 == 0 {
            return Some(if value & 1 == 0 {
                value >> 1
            } else {
                -(value >> 1)
            });
        }
    }
    None
}
