//! Finds the generated code that an address lies in.
//!
//! The closure in a frame is no guide: it may have moved, and it often has other code by now.

use super::heap::{Heap, Object, address_of, hash};
use super::layout::{Kind, PAGE_ALIGNMENT};
use crate::Memory;

/// Instructions start on such a boundary, on every processor.
const ALIGNMENT: u64 = 32;
const INSTRUCTION_START: usize = 40;
const REGEXP: u32 = 3;

/// What made some code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Compiler {
    Baseline,
    Maglev,
    TurboFan,
    RegExp,
    /// A wrapper, or a copy of the interpreter's entry.
    Other,
}

#[derive(Clone, Copy)]
pub(super) struct Code {
    pub start: u64,
    pub size: u32,
    pub compiler: Compiler,
    /// Points to its deoptimization data, or for baseline code to its bytecode.
    pub data: u64,
    /// Points to the table that tells what each instruction was made from.
    pub positions: u64,
}

impl Code {
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.size.into()
    }
}

impl<M: Memory> Heap<'_, M> {
    /// The code that has an instruction at `address`.
    pub(super) fn code_at(&self, address: u64) -> Option<Code> {
        let key = hash(&[address / (2 * ALIGNMENT)]);
        // Another page may have been given back since.
        let is_on_page = |start: &u64| start / PAGE_ALIGNMENT == address / PAGE_ALIGNMENT;
        let known = self.caches.code_starts.get(key).filter(is_on_page);
        let known = known.and_then(|start| self.code_from(start));
        known.filter(|code| code.holds(address)).or_else(|| {
            let code = self.code_before(address)?;
            self.caches.code_starts.set(key, code.start);
            code.holds(address).then_some(code)
        })
    }

    /// The code whose instructions begin at `start`. Its two objects must point to each other.
    fn code_from(&self, start: u64) -> Option<Code> {
        let layout = &self.layout.code;
        let stream = self.record::<16>(start.checked_sub(layout.stream_header)?)?;
        self.is(stream.word(0), Kind::Instructions).then_some(())?;
        let code = self.object::<64>(stream.word(8), Kind::Code)?;
        let kind = code.u32(layout.flags) & 0xf;
        (code.word(INSTRUCTION_START) == start).then(|| Code {
            start,
            size: code.u32(layout.size),
            compiler: match kind.checked_sub(layout.baseline) {
                Some(0) => Compiler::Baseline,
                Some(1) => Compiler::Maglev,
                Some(2) => Compiler::TurboFan,
                _ if kind == REGEXP => Compiler::RegExp,
                _ => Compiler::Other,
            },
            data: code.word(layout.data),
            positions: code.word(layout.positions),
        })
    }

    /// The last code that starts at or before `address`, on the same page.
    fn code_before(&self, address: u64) -> Option<Code> {
        const PIECE: usize = 2048;
        let (area, header) = (self.code_area(address)?, self.layout.code.stream_header);
        let mut piece: Option<Object<PIECE>> = None;
        let mut stream = (address & !(ALIGNMENT - 1)).checked_sub(header)?;
        while stream >= area {
            if piece.as_ref().is_none_or(|piece| stream < piece.address) {
                piece = self.record(stream & !(PIECE as u64 - 1));
            }
            let word = |at| Some(piece.as_ref()?.word(stream as usize % PIECE + at));
            if address_of(word(0)?).is_some()
                && address_of(word(8)?).is_some()
                && let Some(code) = self.code_from(stream + header)
            {
                return Some(code);
            }
            stream = stream.checked_sub(ALIGNMENT)?;
        }
        None
    }
}
