//! How to get from a frame to its caller's.

use super::{Cursor, End, Memory};
use gimli::{EndianSlice, EvaluationResult, LittleEndian, Location, Value};
use ptally_os::Registers;
use std::ops::Range;

/// What is known about leaving the code at one address.
#[derive(Debug)]
pub(super) enum Rule {
    /// A table says where the caller's registers are.
    Row(Row),
    /// The code returns from a signal handler; the kernel saved the registers on the stack.
    SignalReturn,
    /// The code is known to keep a frame pointer.
    FramePointer,
    /// There is no caller.
    Root,
    /// No table describes this code, but its instructions say where the caller's registers are.
    #[cfg(target_arch = "x86_64")]
    Inferred(Row),
    /// The code seems to keep a frame pointer. Its function lies within these addresses.
    Guess(Range<u64>),
    /// Nothing tells how to leave this code.
    Unknown,
}

/// One row of an unwind table.
#[derive(Debug)]
pub(super) struct Row {
    /// The canonical frame address: the caller's stack pointer.
    pub cfa: Cfa,
    /// The registers that differ in the caller.
    pub saved: Vec<(u16, Saved)>,
    /// Whether the "caller" was interrupted by a signal.
    pub is_signal_frame: bool,
}

#[derive(Debug)]
pub(super) enum Cfa {
    Register(u16, i64),
    Computed(Expression),
}

/// Where a register's value in the caller is.
#[derive(Debug)]
pub(super) enum Saved {
    AtOffset(i64),
    IsOffset(i64),
    InRegister(u16),
    AtComputed(Expression),
    IsComputed(Expression),
}

impl Row {
    /// Turns `frame` into its caller, in place, since a frame is large and this step is the usual one.
    pub fn apply(&self, frame: &mut Cursor, memory: &mut impl Memory) -> Result<(), End> {
        let cfa = self.cfa(frame, memory)?;
        let (pc, sp, was_innermost) = (frame.registers.pc(), frame.registers.sp(), frame.innermost);
        let is_plain = self
            .saved
            .iter()
            .all(|(_, saved)| matches!(saved, Saved::AtOffset(_)));
        let before = (!is_plain).then(|| Box::new(frame.registers));
        frame.registers.set(Registers::STACK_POINTER, cfa);
        for (register, saved) in &self.saved {
            match saved.value(cfa, before.as_deref().unwrap_or(&frame.registers), memory) {
                Some(value) => frame.registers.set(*register, value),
                None if *register == Registers::RETURN_ADDRESS => return Err(End::NoMemory),
                // An epilogue has popped it: the slot is below the copy, the value is in place.
                None => {}
            }
        }
        let return_address = frame.registers.get(Registers::RETURN_ADDRESS).unwrap_or(0);
        frame.return_to(return_address, frame.registers.sp());
        (frame.interrupted, frame.innermost) = (self.is_signal_frame, self.is_signal_frame);
        // A handler may run on a stack of its own. Otherwise every walk must climb.
        let climbed = frame.registers.sp() > sp || (was_innermost && frame.registers.pc() != pc);
        if climbed || self.is_signal_frame {
            Ok(())
        } else {
            Err(End::NoRule)
        }
    }

    fn cfa(&self, frame: &Cursor, memory: &mut impl Memory) -> Result<u64, End> {
        let frame_record = |(register, saved): &(u16, Saved)| match (*register, saved) {
            (Registers::FRAME_POINTER, Saved::AtOffset(offset)) => Some(*offset),
            _ => None,
        };
        match &self.cfa {
            // The frame pointer points at the place where its own old value was saved.
            Cfa::Register(Registers::STACK_POINTER, _) if !frame.knows_sp => {
                let offset = self
                    .saved
                    .iter()
                    .find_map(frame_record)
                    .ok_or(End::NoRule)?;
                Ok(frame.registers.fp().wrapping_sub(offset as u64))
            }
            Cfa::Register(register, offset) => {
                let base = frame.registers.get(*register).ok_or(End::NoRule)?;
                Ok(base.wrapping_add_signed(*offset))
            }
            Cfa::Computed(expression) => expression
                .evaluate(None, &frame.registers, memory)
                .ok_or(End::NoMemory),
        }
    }
}

impl Saved {
    fn value(&self, cfa: u64, registers: &Registers, memory: &mut impl Memory) -> Option<u64> {
        match self {
            Self::AtOffset(offset) => memory.word(cfa.wrapping_add_signed(*offset)),
            Self::IsOffset(offset) => Some(cfa.wrapping_add_signed(*offset)),
            Self::InRegister(register) => registers.get(*register),
            Self::IsComputed(expression) => expression.evaluate(Some(cfa), registers, memory),
            Self::AtComputed(expression) => {
                let address = expression.evaluate(Some(cfa), registers, memory)?;
                memory.word(address)
            }
        }
    }
}

/// A DWARF expression's bytecode.
#[derive(Debug)]
pub(super) struct Expression(pub Box<[u8]>);

impl Expression {
    fn evaluate(
        &self,
        cfa: Option<u64>,
        registers: &Registers,
        memory: &mut impl Memory,
    ) -> Option<u64> {
        /// Real expressions take a dozen steps; a damaged one could loop.
        const MOST_STEPS: u32 = 256;
        let encoding = gimli::Encoding {
            address_size: 8,
            format: gimli::Format::Dwarf32,
            version: 4,
        };
        let mut evaluation =
            gimli::Evaluation::new(EndianSlice::new(&self.0, LittleEndian), encoding);
        evaluation.set_max_iterations(MOST_STEPS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(registers.get(register.0)?))
                }
                EvaluationResult::RequiresMemory {
                    address, size: 8, ..
                } => evaluation.resume_with_memory(Value::Generic(memory.word(address)?)),
                _ => return None,
            };
        }
        match evaluation.as_result().first()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }
}

/// The instructions that end a signal handler on Linux: the system call `rt_sigreturn`.
pub(super) const SIGNAL_RETURN_CODE: &[u8] = if cfg!(target_arch = "x86_64") {
    &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05]
} else {
    &[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4]
};

/// Restores the registers from the `ucontext_t` that the kernel put on the stack.
pub(super) fn leave_signal_frame(frame: &Cursor, memory: &mut impl Memory) -> Result<Cursor, End> {
    const FIRST_REGISTER: u64 = if cfg!(target_arch = "x86_64") {
        40
    } else {
        312
    };
    let first = frame.registers.sp().wrapping_add(FIRST_REGISTER);
    let registers = saved_registers(|index| memory.word(first.wrapping_add(8 * index)));
    Ok(Cursor {
        registers: registers.ok_or(End::NoMemory)?,
        interrupted: true,
        innermost: true,
        knows_sp: true,
    })
}

/// The registers that the kernel saves for a signal handler, given each by its index there.
pub fn saved_registers(mut saved: impl FnMut(u64) -> Option<u64>) -> Option<Registers> {
    /// By DWARF number.
    const X86_64_SLOTS: [u64; 17] = [13, 12, 14, 11, 9, 8, 10, 15, 0, 1, 2, 3, 4, 5, 6, 7, 16];
    let mut registers = Registers::default();
    for (number, register) in registers.0.iter_mut().enumerate() {
        *register = saved(if cfg!(target_arch = "x86_64") {
            X86_64_SLOTS[number]
        } else {
            number as u64
        })?;
    }
    Some(registers)
}
