//! What an instruction does to the stack, and where it leads. Registers have DWARF's numbers.

pub(super) mod aarch64;
pub(super) mod x86_64;

/// A processor, and how HotSpot uses it.
pub(super) struct Machine {
    pub decode: fn(code: &[u8], address: u64) -> Option<Instruction>,
    pub sp: u8,
    pub fp: u8,
    /// Holds the return address, if a call does not push it.
    pub link: Option<u8>,
    /// The interpreter's pointer to the bytecode that it runs, and how many words below the frame
    /// pointer it saves that.
    pub bytecode: u8,
    pub bytecode_slot: u64,
}

pub(super) const HOST: &Machine = match cfg!(target_arch = "aarch64") {
    true => &aarch64::MACHINE,
    false => &x86_64::MACHINE,
};

#[derive(Debug, PartialEq)]
pub(super) struct Instruction {
    pub length: u64,
    pub flow: Flow,
    pub effects: Vec<Effect>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flow {
    Next,
    /// To the next instruction, or to this address.
    Branch(u64),
    Jump(u64),
    /// To an address in a register or in memory.
    IndirectJump,
    Call,
    Return,
    /// Nowhere, or on with a stack pointer that cannot be followed.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Effect {
    /// The first register becomes the second plus a number.
    Set(u8, u8, i64),
    /// A register is read from, or written to, this distance from the stack pointer.
    Load(u8, i64),
    Store(u8, i64),
    /// The stack pointer keeps only these bits.
    Align(u64),
}
