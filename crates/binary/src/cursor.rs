//! Reads numbers and strings off the front of a byte slice. `None` means that it ran out.

#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a> {
    pub rest: &'a [u8],
    big_endian: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8], big_endian: bool) -> Self {
        Self {
            rest: bytes,
            big_endian,
        }
    }

    #[inline]
    pub fn bytes(&mut self, count: u64) -> Option<&'a [u8]> {
        let (taken, rest) = self.rest.split_at_checked(usize::try_from(count).ok()?)?;
        self.rest = rest;
        Some(taken)
    }

    #[inline]
    pub fn u8(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    /// An unsigned number of `size` bytes, at most eight.
    #[inline]
    pub fn uint(&mut self, size: u8) -> Option<u64> {
        let bytes = self.bytes(size.into())?;
        let push = |value: u64, byte: &u8| value << 8 | u64::from(*byte);
        Some(match (bytes, self.big_endian) {
            (&[a, b, c, d], false) => u32::from_le_bytes([a, b, c, d]).into(),
            (_, false) => bytes.iter().rev().fold(0, push),
            (_, true) => bytes.iter().fold(0, push),
        })
    }

    #[inline]
    pub fn uleb(&mut self) -> Option<u64> {
        Some(self.leb()?.0)
    }

    pub fn sleb(&mut self) -> Option<i64> {
        let (value, bits) = self.leb()?;
        let unused = u64::BITS.saturating_sub(bits);
        Some((value as i64) << unused >> unused)
    }

    /// A LEB128 number's low 64 bits, and how many bits it had.
    #[inline]
    fn leb(&mut self) -> Option<(u64, u32)> {
        let (mut value, mut bits) = (0, 0u32);
        loop {
            let byte = self.u8()?;
            value |= u64::from(byte & 0x7f).checked_shl(bits).unwrap_or(0);
            bits = bits.saturating_add(7);
            if byte < 0x80 {
                return Some((value, bits));
            }
        }
    }

    /// A string, without the zero that ends it.
    #[inline]
    pub fn string(&mut self) -> Option<&'a [u8]> {
        let (text, rest) = self.rest.split_at(memchr::memchr(0, self.rest)?);
        self.rest = &rest[1..];
        Some(text)
    }

    /// The length that starts a DWARF table, and the size of the offsets in that table.
    pub fn dwarf_length(&mut self) -> Option<(u64, u8)> {
        match self.uint(4)? {
            0xffff_ffff => Some((self.uint(8)?, 8)),
            length => Some((length, 4)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_match_the_examples_in_the_dwarf_standard() {
        assert_eq!(Cursor::new(&[0xb9, 0x64], false).uleb(), Some(12857));
        assert_eq!(Cursor::new(&[0xff, 0x7e], false).sleb(), Some(-129));
        assert_eq!(Cursor::new(&[0xff, 0x00], false).sleb(), Some(127));
        assert_eq!(Cursor::new(&[0x80], false).uleb(), None);
        assert_eq!(Cursor::new(&[1, 2, 3], true).uint(3), Some(0x01_02_03));
    }
}
