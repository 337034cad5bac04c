//! Damage to binary formats.

use crate::Random;

impl Random {
    /// Changes a few bits, bytes or little-endian fields of `bytes`.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        if bytes.is_empty() {
            return;
        }
        for _ in 0..=self.below(6) {
            let (width, at) = (1 << self.below(4), self.index(bytes.len()));
            let start = if self.one_in(2) { at } else { at - at % width };
            let end = bytes.len().min(start + width);
            let field = &mut bytes[start..end];
            match self.below(5) {
                0 => field.fill(*self.pick(&[0, 0x7f, 0x80, 0xff])),
                1 => field.copy_from_slice(&self.edge().to_le_bytes()[..end - start]),
                2 => field[0] ^= 1 << self.below(8),
                _ => field[0] = self.word() as u8,
            }
        }
    }
}
