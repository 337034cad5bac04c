//! Names a call from its code object.

use super::layout::{Python, SIZE_OF_OBJECT, TYPE_OF_OBJECT, number};
use super::{Call, lines};
use crate::{Memory, Names, Text, mix};

/// As much of a code object as holds every field that is used.
type Header = [u8; 208];

/// Where a string's characters are.
struct Characters {
    start: u64,
    count: u64,
    /// Of each, in bytes.
    width: usize,
}

impl Python {
    fn header(&self, memory: &impl Memory, code: u64) -> Option<Header> {
        let mut header: Header = [0; _];
        memory.read(code, header.get_mut(..self.layout.code.size as usize)?)?;
        (number::<8>(&header, TYPE_OF_OBJECT as usize) == self.code_type).then_some(header)
    }

    /// For the `call` whose frame is at `frame`: the string with its function's name, the tuple with
    /// the names of its variables, and where their values start.
    pub fn variables(&self, memory: &impl Memory, frame: u64, call: Call) -> Option<[u64; 3]> {
        let (header, code) = (self.header(memory, call.code)?, &self.layout.code);
        let [name, names] = [code.name, code.variables].map(|at| number::<8>(&header, at));
        Some([name, names, frame.checked_add(self.layout.variables)?])
    }

    /// Fills `names` for `call` and gives its line, or 0 if the instruction has none.
    ///
    /// Gives `None` if there is no such code, or if the frame is still being set up. Python's own
    /// tracebacks leave such a frame out too.
    pub fn describe(&self, memory: &impl Memory, call: Call, names: &mut Names) -> Option<u32> {
        let (header, code) = (self.header(memory, call.code)?, &self.layout.code);
        if let Some(first_traceable) = code.first_traceable {
            let units = number::<8>(&header, SIZE_OF_OBJECT as usize);
            let unit = u64::try_from(call.offset).ok()? / 2;
            (number::<4>(&header, first_traceable)..units)
                .contains(&unit)
                .then_some(())?;
        }
        self.read_text(memory, number::<8>(&header, code.name), &mut names.function)?;
        self.read_text(memory, number::<8>(&header, code.file), &mut names.file)?;
        let first_line = number::<4>(&header, code.first_line) as i32;
        let table = number::<8>(&header, code.lines);
        let line = lines::line_at(memory, table, code.format, first_line, call.offset);
        Some(line.and_then(|line| line.try_into().ok()).unwrap_or(0))
    }

    /// A hash of what the code object at `code` says, to tell it from an earlier one there. A freed
    /// object's successor often has the very same pointers, so the names' ends are hashed too.
    pub fn fingerprint(&self, memory: &impl Memory, code: u64) -> Option<u64> {
        let (header, code) = (self.header(memory, code)?, &self.layout.code);
        let [name, file, table] =
            [code.name, code.file, code.lines].map(|at| number::<8>(&header, at));
        let mut hash = mix(number::<4>(&header, code.first_line), table);
        for text in [name, file] {
            let text = self.characters(memory, text)?;
            let bytes = text.count.saturating_mul(text.width as u64);
            let mut end = [0; 64];
            let length = bytes.min(end.len() as u64);
            let start = text.start.wrapping_add(bytes - length);
            memory.read(start, end.get_mut(..length as usize)?)?;
            hash = (0..8).fold(mix(hash, bytes), |hash, word| {
                mix(hash, number::<8>(&end, word * 8))
            });
        }
        Some(hash)
    }

    fn characters(&self, memory: &impl Memory, string: u64) -> Option<Characters> {
        const STATE: usize = 32;
        const IS_COMPACT: u64 = 1 << 5;
        const IS_ASCII: u64 = 1 << 6;
        let header = memory.array::<40>(string)?;
        let (state, [ascii, other]) = (number::<1>(&header, STATE), self.layout.characters);
        let start = match (state & IS_COMPACT != 0, state & IS_ASCII != 0) {
            (true, true) => string.wrapping_add(ascii),
            (true, false) => string.wrapping_add(other),
            (false, _) => memory.field(string, other)?,
        };
        let width = (state >> 2 & 7) as usize;
        width.is_power_of_two().then(|| Characters {
            start,
            count: number::<8>(&header, SIZE_OF_OBJECT as usize),
            width,
        })
    }

    fn read_text<const N: usize>(
        &self,
        memory: &impl Memory,
        string: u64,
        text: &mut Text<N>,
    ) -> Option<()> {
        let Characters {
            mut start,
            count,
            width,
        } = self.characters(memory, string)?;
        let (mut left, mut buffer) = (count.min(N as u64) as usize * width, [0; 128]);
        text.clear();
        while left > 0 {
            let part = buffer.get_mut(..left.min(128))?;
            memory.read(start, part)?;
            for character in part.chunks(width) {
                text.push((character.iter()).rfold(0, |code, &byte| code << 8 | u32::from(byte)));
            }
            (start, left) = (start.wrapping_add(part.len() as u64), left - part.len());
        }
        Some(())
    }
}
