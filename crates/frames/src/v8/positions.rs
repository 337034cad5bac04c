//! From an offset in bytecode or in machine code to places in the source.

use super::bytes::Bytes;
use super::code::Code;
use super::function::{Call, Function};
use super::heap::{Array, Heap, Object, small_integer};
use super::layout::Kind;
use crate::Memory;

/// The calls of one machine frame, innermost first.
#[derive(Clone, Copy, Default)]
pub struct Calls {
    calls: [Call; 32],
    length: usize,
}

impl Calls {
    pub(super) fn of(function: u64, position: Option<u32>) -> Self {
        let mut calls = Self::default();
        calls.push(Call { function, position });
        calls
    }

    pub(super) fn push(&mut self, call: Call) -> Option<()> {
        *self.calls.get_mut(self.length)? = call;
        self.length += 1;
        Some(())
    }

    pub(super) fn reverse(&mut self) {
        (self.calls.get_mut(..self.length).unwrap_or_default()).reverse();
    }

    /// There is at least one.
    pub fn as_slice(&self) -> &[Call] {
        self.calls.get(..self.length).unwrap_or_default()
    }
}

/// A `SourcePosition`.
#[derive(Clone, Copy)]
struct Position(u64);

impl Position {
    fn offset(self) -> Option<u32> {
        let is_of_builtin = self.0 & 1 == 1;
        ((self.0 >> 1) as u32 & 0x3fff_ffff)
            .checked_sub(1)
            .filter(|_| !is_of_builtin)
    }

    /// Which inlined call it lies in.
    fn inlining(self) -> Option<u64> {
        (self.0 >> 31 & 0xffff).checked_sub(1)
    }
}

/// The number that has its sign in the lowest bit of `encoded`.
fn signed(encoded: u64) -> i64 {
    (encoded >> 1) as i64 ^ -((encoded & 1) as i64)
}

impl<M: Memory> Heap<'_, M> {
    /// The last position in `table` at or before `offset`. Both columns are stored as differences.
    fn position(&self, table: u64, offset: u32) -> Option<Position> {
        let mut bytes = Bytes::new(self.memory, self.table(table)?);
        // The function's entry comes before its first instruction.
        let (mut at, mut position) = (-1_i64, None);
        while !bytes.is_at_end() {
            // The sign tells a statement from an expression.
            let step = signed(bytes.varying()?);
            at = at.saturating_add(if step < 0 { !step } else { step });
            if at > offset.into() {
                break;
            }
            let step = signed(bytes.varying()?);
            position = Some(position.unwrap_or(0_u64).wrapping_add_signed(step));
        }
        position.map(Position)
    }

    /// The place of the instruction at `offset` in `bytecode`, if V8 has kept its positions.
    pub(super) fn bytecode_position(&self, bytecode: &Object<40>, offset: u32) -> Option<u32> {
        let table = bytecode.word(self.layout.bytecode.positions);
        self.position(table, offset)?.offset()
    }

    /// The place of the instruction at `offset` in baseline code. Its table has the size of the
    /// prologue, and then that of the code for each instruction of the bytecode.
    pub(super) fn baseline_position(&self, code: &Code, offset: u32) -> Option<u32> {
        let (layout, bytecode) = (&self.layout.bytecode, self.bytecode_in(code.data)?);
        let start = bytecode.address + layout.header;
        let mut opcodes = Bytes::new(self.memory, start..start + u64::from(bytecode.count(8)?));
        let mut sizes = Bytes::new(self.memory, self.table(code.positions)?);
        let (mut left, mut at) = (u64::from(offset).checked_sub(sizes.varying()?)?, 0_u32);
        while let Some(rest) = left.checked_sub(sizes.varying()?) {
            let (prefix, growth, opcode) = match opcodes.byte()? {
                0 => (1, 1, opcodes.byte()?),
                1 => (1, 3, opcodes.byte()?),
                opcode => (0, 0, opcode),
            };
            let digit = |digits: &[u8]| Some(u32::from(digits.get(usize::from(opcode))? & 0xf));
            let size = digit(layout.sizes)? + growth * digit(layout.scalable)?;
            (1..size).try_for_each(|_| opcodes.byte().map(drop))?;
            (left, at) = (rest, at.checked_add(prefix + size)?);
        }
        self.bytecode_position(&bytecode, at)
    }

    pub(super) fn deoptimization_data(&self, code: &Code) -> Option<Array> {
        self.array(code.data, Kind::DeoptimizationData)
    }

    /// The function that optimised code was made for.
    pub(super) fn optimised_function(&self, data: Array) -> Option<Function> {
        let pointer = self.item(data, self.layout.deoptimization.shared)?;
        let object: Function = self.any(pointer)?;
        if self.is(object.word(0), Kind::SharedInfo) {
            return Some(object);
        }
        (self.is(object.word(0), Kind::SharedInfoWrapper)).then(|| self.function(object.word(8)))?
    }

    /// The function that is the literal `index` of optimised code.
    pub(super) fn literal_function(&self, data: Array, index: u64) -> Option<Function> {
        let literals = self.item(data, self.layout.deoptimization.literals)?;
        self.function(self.item(self.array(literals, Kind::Literals)?, index)?)
    }

    /// The calls that the instruction before `offset` of TurboFan's code for `outer` lies in.
    pub(super) fn turbofan_calls(&self, code: &Code, outer: u64, offset: u32) -> Option<Calls> {
        const INLINING_BYTES: usize = 16;
        let data = self.deoptimization_data(code)?;
        let field = |after| self.item(data, self.layout.deoptimization.shared + after);
        // A frame of code that was given up returns to one of these exits, which have no positions.
        let exits = u32::try_from(small_integer(field(2)?)?).unwrap_or(u32::MAX);
        let call = (offset >= exits)
            .then(|| self.safepoint(code, offset))
            .flatten();
        let offset = call
            .map_or(offset, |call| call.returns_to)
            .saturating_sub(1);
        (offset < exits).then_some(())?;
        let (mut position, mut calls) = (self.position(code.positions, offset)?, Calls::default());
        while let Some(index) = position.inlining() {
            let inlinings = self.deoptimization_table(field(1)?)?;
            let at = inlinings.start + index * INLINING_BYTES as u64;
            let inlining =
                (inlinings.contains(&at)).then(|| self.record::<INLINING_BYTES>(at))??;
            let function = match inlining.u32(8) {
                u32::MAX => outer,
                literal => self.literal_function(data, literal.into())?.pointer(),
            };
            calls.push(Call {
                function,
                position: position.offset(),
            })?;
            position = Position(inlining.word(0));
        }
        calls.push(Call {
            function: outer,
            position: position.offset(),
        })?;
        Some(calls)
    }
}
