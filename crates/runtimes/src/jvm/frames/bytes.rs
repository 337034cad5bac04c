//! Copies of the JVM's structures, and its compressed streams of numbers.

use crate::frames::Memory;
use ptally_process::Address;

/// A structure that was copied in one read.
pub(super) struct Fields(pub Vec<u8>);

impl Fields {
    pub fn read(memory: &dyn Memory, at: Address, size: u64) -> Option<Self> {
        memory.bytes(at, size).map(Self)
    }

    fn array<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        self.0.get(offset as usize..)?.first_chunk().copied()
    }

    pub fn u8(&self, offset: u64) -> Option<u8> {
        self.array(offset).map(u8::from_le_bytes)
    }

    pub fn u16(&self, offset: u64) -> Option<u64> {
        self.array(offset).map(u16::from_le_bytes).map(u64::from)
    }

    pub fn u32(&self, offset: u64) -> Option<u64> {
        self.array(offset).map(u32::from_le_bytes).map(u64::from)
    }

    pub fn u64(&self, offset: u64) -> Option<u64> {
        self.array(offset).map(u64::from_le_bytes)
    }

    pub fn pointer(&self, offset: u64) -> Option<Address> {
        self.u64(offset).map(Address).filter(|it| it.is_plausible())
    }
}

/// Numbers in UNSIGNED5: up to five digits of base 64, of which all but the last are 192 or more.
pub(super) struct Stream<'a> {
    pub rest: &'a [u8],
    /// Whether each digit is stored plus one.
    pub excludes_zero: bool,
}

impl Stream<'_> {
    pub fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0_u32;
        for place in 0..5 {
            let byte = self.byte()?;
            let digit = byte.checked_sub(self.excludes_zero.into())?;
            sum = sum.wrapping_add(u32::from(digit) << (6 * place));
            if byte < 192 {
                break;
            }
        }
        Some(sum)
    }

    pub fn signed(&mut self) -> Option<i32> {
        let folded = self.unsigned()?;
        Some((folded >> 1) as i32 ^ -((folded & 1) as i32))
    }
}

#[cfg(test)]
mod tests {
    use super::Stream;

    #[test]
    fn numbers_are_read_in_both_encodings() {
        let read = |rest, excludes_zero| {
            let mut stream = Stream {
                rest,
                excludes_zero,
            };
            std::iter::from_fn(|| stream.unsigned()).collect::<Vec<_>>()
        };
        assert_eq!(
            read(&[0, 191, 192, 0, 255, 191], false),
            [0, 191, 192, 0x30bf]
        );
        // The largest numbers of one and of two bytes, and then a byte that cannot occur.
        assert_eq!(read(&[1, 191, 255, 191, 0, 1], true), [0, 0xbe, 0x307e]);
        assert_eq!(read(&[200], true), []);
    }
}
