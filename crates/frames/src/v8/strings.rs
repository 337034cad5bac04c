//! V8's strings: names, and the lines of a script.

use super::bytes::Bytes;
use super::heap::{Heap, hash};
use crate::{Memory, Text};
use core::ops::Range;

/// Instance types below this are strings', and their bits tell how a string is stored.
const FIRST_OTHER_TYPE: u16 = 128;
const REPRESENTATION: u16 = 7;
const SEQUENTIAL: u16 = 0;
const CONCATENATED: u16 = 1;
const EXTERNAL: u16 = 2;
const SLICED: u16 = 3;
const THIN: u16 = 5;
const ONE_BYTE: u16 = 8;
/// An external string whose characters only a call can find.
const UNCACHED: u16 = 16;

/// How many parts of one string are looked at.
const MOST_PARTS: usize = 32;

/// Characters that lie in one piece.
#[derive(Clone, Copy)]
struct Flat {
    start: u64,
    length: u32,
    /// The bytes of one: Latin-1 or UTF-16.
    width: u32,
}

impl Flat {
    fn bytes(self, characters: Range<u32>) -> Range<u64> {
        let at = |index: u32| (self.start).wrapping_add(u64::from(index) * u64::from(self.width));
        at(characters.start)..at(characters.end.min(self.length))
    }
}

enum Part {
    Flat(Flat),
    Pair(u64, u64),
}

impl<M: Memory> Heap<'_, M> {
    /// How the string at `pointer` is stored.
    fn part(&self, mut pointer: u64) -> Option<Part> {
        let (mut skipped, mut length) = (0_u32, None);
        for _ in 0..MOST_PARTS {
            let string = self.any::<16>(pointer)?;
            let kind = (self.instance_type(string.word(0))).filter(|&it| it < FIRST_OTHER_TYPE)?;
            let field = |offset| self.memory.field(string.address, offset);
            let length = *length.get_or_insert(string.u32(12));
            (skipped.checked_add(length)? <= string.u32(12)).then_some(())?;
            let start = match kind & REPRESENTATION {
                SEQUENTIAL => string.address + 16,
                EXTERNAL if kind & UNCACHED == 0 => field(24)?,
                // A string that was flattened has all of itself in its first half.
                CONCATENATED if self.any::<16>(field(24)?)?.u32(12) != 0 => {
                    return (skipped == 0).then_some(Part::Pair(field(16)?, field(24)?));
                }
                CONCATENATED | THIN => {
                    pointer = field(16)?;
                    continue;
                }
                SLICED => {
                    skipped = skipped.checked_add((field(24)? >> 32) as u32)?;
                    pointer = field(16)?;
                    continue;
                }
                _ => return None,
            };
            let width = if kind & ONE_BYTE == 0 { 2 } else { 1 };
            return Some(Part::Flat(Flat {
                start: start.wrapping_add(u64::from(skipped) * u64::from(width)),
                length,
                width,
            }));
        }
        None
    }

    /// Adds the string at `pointer` to `text`, as far as there is room.
    pub(super) fn append<const N: usize>(&self, pointer: u64, text: &mut Text<N>) -> Option<()> {
        let mut waiting = [pointer; MOST_PARTS];
        let mut count = 1_usize;
        for _ in 0..2 * MOST_PARTS {
            let Some(last) = count.checked_sub(1) else {
                return Some(());
            };
            count = last;
            match self.part(*waiting.get(last)?)? {
                Part::Pair(first, second) => {
                    count += 2;
                    *waiting.get_mut(last..)?.first_chunk_mut()? = [second, first];
                }
                Part::Flat(flat) => {
                    let mut bytes = Bytes::new(self.memory, flat.bytes(0..N as u32));
                    let units = core::iter::from_fn(|| Some(bytes.fixed(flat.width)? as u16));
                    for character in char::decode_utf16(units) {
                        text.push(character.unwrap_or(char::REPLACEMENT_CHARACTER).into());
                    }
                    bytes.is_at_end().then_some(())?;
                }
            }
        }
        None
    }

    /// How many lines of the string `source` end before the character at `position`.
    /// `script` is a number that stands for that text.
    pub(super) fn lines_before(&self, source: u64, script: u64, position: u32) -> Option<u32> {
        const SHORTEST_BLOCK: u32 = 1024;
        const MOST_BLOCKS: u32 = 1024;
        // The parser has flattened it.
        let Part::Flat(text) = self.part(source)? else {
            return None;
        };
        (position <= text.length).then_some(())?;
        let block_length = (text.length / MOST_BLOCKS).max(SHORTEST_BLOCK);
        let (script, last) = (hash(&[script, text.length.into()]), position / block_length);
        let key = |block: u32| script.wrapping_add(block.into());
        let known = |block| Some((block, Lines(self.caches.lines.get(key(block))?)));
        let (first, mut lines) = (1..=last).rev().find_map(known).unwrap_or_default();
        let unread = text.bytes(first * block_length..position);
        let mut bytes = Bytes::<_, 4096>::in_pieces(self.memory, unread);
        let mut count = |characters, lines: &mut Lines| {
            (0..characters).try_for_each(|_| bytes.fixed(text.width).map(|unit| lines.add(unit)))
        };
        for block in first..last {
            count(block_length, &mut lines)?;
            self.caches.lines.set(key(block + 1), lines.0);
        }
        count(position % block_length, &mut lines)?;
        Some((lines.0 >> 1) as u32)
    }
}

/// Twice the number of line ends so far, plus one if the last character was a carriage return.
#[derive(Default)]
struct Lines(u64);

impl Lines {
    #[inline]
    fn add(&mut self, character: u64) {
        self.0 = match character {
            0x0a if self.0 & 1 == 1 => self.0 - 1,
            0x0a | 0x2028 | 0x2029 => (self.0 & !1).wrapping_add(2),
            0x0d => (self.0 | 1).wrapping_add(2),
            _ => self.0 & !1,
        };
    }
}
