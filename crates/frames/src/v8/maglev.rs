//! Places in Maglev's code, which has no table of positions.
//!
//! Each call has a safepoint, which leads to a *translation*: the recipe for the interpreter's
//! frames that would replace the machine frame. Between calls nothing tells the place.

use super::bytes::Bytes;
use super::code::Code;
use super::function::Call;
use super::heap::{Heap, small_integer};
use super::positions::Calls;
use crate::Memory;
use core::ops::Range;

/// The opcodes below this one each begin an interpreted frame.
const FIRST_OTHER_OPCODE: usize = 2;
/// More values than any frame has.
const MOST_STEPS: usize = 1 << 16;

/// An opcode and its first operands.
#[derive(Clone, Copy)]
struct Step {
    opcode: usize,
    operands: [u64; 3],
}

/// The steps of one translation. A run of them may be left to an earlier one, its basis.
struct Translation<'a, M> {
    own: Bytes<'a, M>,
    basis: Bytes<'a, M>,
    operands: &'static [u8],
    /// How many steps the basis is behind, and how many of the next ones are its.
    behind: u64,
    borrowed: u64,
}

fn read_step(bytes: &mut Bytes<impl Memory>, counts: &[u8]) -> Option<Step> {
    let (opcode, mut operands) = (usize::from(bytes.byte()?), [0; 3]);
    for index in 0..counts.get(opcode).map_or(0, |digit| digit & 0xf) {
        let operand = bytes.varying()?;
        if let Some(kept) = operands.get_mut(usize::from(index)) {
            *kept = operand;
        }
    }
    Some(Step { opcode, operands })
}

impl<M: Memory> Translation<'_, M> {
    fn next(&mut self) -> Option<Step> {
        if self.borrowed == 0 {
            let step = read_step(&mut self.own, self.operands)?;
            // The last opcode borrows, and those beyond it are short for that.
            self.borrowed = match (step.opcode + 1).checked_sub(self.operands.len()) {
                None => {
                    self.behind += 1;
                    return Some(step);
                }
                Some(0) => step.operands[0],
                Some(beyond) => beyond as u64 - 1,
            };
            for _ in 0..core::mem::take(&mut self.behind) {
                read_step(&mut self.basis, self.operands)?;
            }
        }
        self.borrowed = self.borrowed.checked_sub(1)?;
        read_step(&mut self.basis, self.operands)
    }
}

/// An operand that has its sign in the lowest bit, unless it is negative.
fn natural(operand: u64) -> Option<u32> {
    (operand & 1 == 0).then(|| u32::try_from(operand >> 1).ok())?
}

impl<M: Memory> Heap<'_, M> {
    /// The calls that return to `offset` in Maglev's code.
    pub(super) fn maglev_calls(&self, code: &Code, offset: u32) -> Option<Calls> {
        const WORDS_PER_ENTRY: u64 = 3;
        let (layout, data) = (
            self.layout.maglev.as_ref()?,
            self.deoptimization_data(code)?,
        );
        let entry = self.safepoint(code, offset)?.entry?;
        let entry = self.layout.deoptimization.first_entry + entry * WORDS_PER_ENTRY;
        let index = u64::try_from(small_integer(self.item(data, entry + 1)?)?).ok()?;
        let Range { start, end } = self.deoptimization_table(self.item(data, 0)?)?;
        let mut own = Bytes::new(self.memory, start + index..end);
        let [distance, _, frames] = read_step(&mut own, layout.operands)?.operands;
        let mut translation = Translation {
            own,
            basis: Bytes::new(self.memory, start + index.checked_sub(distance)?..end),
            operands: layout.operands,
            behind: 1,
            borrowed: 0,
        };
        let (mut left, mut calls) = (natural(frames)?, Calls::default());
        for _ in 0..MOST_STEPS {
            /// The opcodes below this one each begin a frame that counts as JavaScript's.
            const FIRST_STUB_OPCODE: usize = 4;
            let Step { opcode, operands } = translation.next()?;
            if opcode < FIRST_OTHER_OPCODE {
                let function = self.literal_function(data, natural(operands[1])?.into())?;
                let place = natural(operands[0]).zip(self.bytecode_of(&function));
                calls.push(Call {
                    function: function.pointer(),
                    position: place.and_then(|(at, code)| self.bytecode_position(&code, at)),
                })?;
            }
            left = left.checked_sub(u32::from(opcode < FIRST_STUB_OPCODE))?;
            if left == 0 {
                calls.reverse();
                return (!calls.as_slice().is_empty()).then_some(calls);
            }
        }
        None
    }
}
