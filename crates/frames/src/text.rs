//! A name or a path, built without an allocator.

/// Up to `N` bytes of UTF-8. All zeroes is the empty text.
pub struct Text<const N: usize> {
    length: usize,
    bytes: [u8; N],
}

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        Self {
            length: 0,
            bytes: [0; N],
        }
    }
}

impl<const N: usize> Text<N> {
    /// Makes it empty.
    pub fn clear(&mut self) {
        self.length = 0;
    }

    /// Adds the character with this code, unless there is no room. A code that is no character's,
    /// such as half of a surrogate pair, becomes U+FFFD.
    pub fn push(&mut self, code: u32) {
        let character = char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER);
        let end = self.length + character.len_utf8();
        if let Some(room) = self.bytes.get_mut(self.length..end) {
            character.encode_utf8(room);
            self.length = end;
        }
    }

    /// What it holds.
    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.length).unwrap_or_default()
    }
}
