//! The headers of a core, and of the binaries whose first page it has.

use super::{Bytes, Fault, copy};
use crate::Protection;

pub(super) const PT_LOAD: u32 = 1;
pub(super) const PT_NOTE: u32 = 4;
const HEADER_SIZE: u64 = 64;
const SEGMENT_SIZE: u64 = 56;
const NATIVE_MACHINE: u64 = if cfg!(target_arch = "x86_64") {
    62
} else {
    183
};
/// In place of the count of segments, this says that the first section's `sh_info` has it.
const MANY_SEGMENTS: u64 = 0xffff;
const SECTION_INFO: u64 = 44;
const MOST_SEGMENTS: u64 = 1 << 22;

/// The little-endian number of `size` bytes at `offset`.
pub(super) fn number(bytes: &[u8], offset: usize, size: usize) -> Option<u64> {
    let digits = bytes.get(offset..)?.get(..size)?.iter();
    Some(digits.rfold(0, |number, &byte| number << 8 | u64::from(byte)))
}

pub(super) struct Header(Vec<u8>);

pub(super) struct Segment {
    pub kind: u32,
    flags: u32,
    pub offset: u64,
    pub address: u64,
    pub file_size: u64,
    pub size: u64,
}

impl Header {
    pub fn read(file: &dyn Bytes) -> Result<Self, Fault> {
        let bytes = copy(file, 0, HEADER_SIZE).ok_or(Fault::Truncated)?;
        match bytes[..6] {
            [0x7f, b'E', b'L', b'F', 2, 1] => Ok(Self(bytes)),
            [0x7f, b'E', b'L', b'F', ..] => Err(Fault::OtherProcessor),
            _ => Err(Fault::Damaged),
        }
    }

    pub fn is_native(&self) -> bool {
        number(&self.0, 18, 2) == Some(NATIVE_MACHINE)
    }

    pub fn segments(&self, file: &dyn Bytes) -> Option<Vec<Segment>> {
        let count = match number(&self.0, 56, 2)? {
            MANY_SEGMENTS => {
                let info = number(&self.0, 40, 8)?.checked_add(SECTION_INFO)?;
                number(&copy(file, info, 4)?, 0, 4).filter(|&count| count <= MOST_SEGMENTS)?
            }
            count => count,
        };
        let table = copy(file, number(&self.0, 32, 8)?, count * SEGMENT_SIZE)?;
        let read = |bytes: &[u8]| {
            Some(Segment {
                kind: number(bytes, 0, 4)? as u32,
                flags: number(bytes, 4, 4)? as u32,
                offset: number(bytes, 8, 8)?,
                address: number(bytes, 16, 8)?,
                file_size: number(bytes, 32, 8)?,
                size: number(bytes, 40, 8)?,
            })
        };
        table.chunks(SEGMENT_SIZE as usize).map(read).collect()
    }
}

impl Segment {
    pub fn protection(&self) -> Protection {
        Protection {
            read: self.flags & 4 != 0,
            write: self.flags & 2 != 0,
            execute: self.flags & 1 != 0,
        }
    }
}
