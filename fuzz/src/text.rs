//! Damage to text formats.

use crate::Random;
use std::ops::Range;

const ODD_PIECES: [&str; 24] = [
    "", " ", "\n", "\r", "\t", "\0", "-", ".", ":", "/", "\\", "\"", "(", ")", "[", "]", "{", "}",
    "*", "é", "🦀", "\u{feff}", "\x1b[", "0x",
];

impl Random {
    /// `text` with a few of its numbers, lines or characters changed, repeated or gone.
    pub fn garble_text(&mut self, text: &str) -> String {
        let mut text = text.to_owned();
        for _ in 0..=self.below(4) {
            let at = text.floor_char_boundary(self.index(text.len() + 1));
            let line = line_around(&text, at);
            let piece = at..text.ceil_char_boundary(text.len().min(at + self.index(8)));
            let (range, new) = match self.below(12) {
                0..5 => (number_after(&text, at), self.odd_number()),
                5 => (line, String::new()),
                6 => {
                    let other =
                        line_around(&text, text.floor_char_boundary(self.index(text.len())));
                    (line.start..line.start, text[other].to_owned())
                }
                7 => (piece.clone(), text[piece].repeat(1 << self.below(12))),
                8 if self.one_in(3) => (at..text.len(), String::new()),
                _ => (piece, (*self.pick(&ODD_PIECES)).to_owned()),
            };
            text.replace_range(range, &new);
        }
        text
    }

    /// A short text of awkward characters, or a long or deeply nested one.
    pub fn odd_text(&mut self) -> String {
        match self.below(8) {
            0 => self
                .pick(&["a/", "<", "é", "a;"])
                .repeat(1 << self.below(17)),
            1 => self.odd_number(),
            _ => (0..self.below(6))
                .map(|_| *self.pick(&ODD_PIECES))
                .collect(),
        }
    }

    fn odd_number(&mut self) -> String {
        match self.below(8) {
            0 | 1 => format!("{:x}", self.edge()),
            2 => self.edge().cast_signed().to_string(),
            3 => (*self.pick(&["1e400", "NaN", "inf", ".", "99999999999999999999999"])).to_owned(),
            _ => self.edge().to_string(),
        }
    }
}

fn line_around(text: &str, at: usize) -> Range<usize> {
    let start = text[..at].rfind('\n').map_or(0, |end| end + 1);
    start..text[at..].find('\n').map_or(text.len(), |end| at + end + 1)
}

/// The decimal or hexadecimal number that has the first digit from `at` on.
fn number_after(text: &str, at: usize) -> Range<usize> {
    let to_digit = text[at..].find(|letter: char| letter.is_ascii_digit());
    let (before, after) = text.split_at(at + to_digit.unwrap_or(0));
    let is_digit = |letter: char| letter.is_ascii_hexdigit();
    before.trim_end_matches(is_digit).len()..text.len() - after.trim_start_matches(is_digit).len()
}
