//! A thread's general registers, numbered as unwind tables number them.

#[cfg(target_arch = "x86_64")]
mod layout {
    pub const COUNT: usize = 17;
    pub const FRAME_POINTER: u16 = 6;
    pub const STACK_POINTER: u16 = 7;
    pub const RETURN_ADDRESS: u16 = 16;
    pub const PROGRAM_COUNTER: u16 = 16;
}

#[cfg(target_arch = "aarch64")]
mod layout {
    pub const COUNT: usize = 33;
    pub const FRAME_POINTER: u16 = 29;
    pub const STACK_POINTER: u16 = 31;
    pub const RETURN_ADDRESS: u16 = 30;
    pub const PROGRAM_COUNTER: u16 = 32;
}

/// The registers of one frame, indexed by DWARF register number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers(pub [u64; Registers::COUNT]);

impl Registers {
    /// How many registers are kept.
    pub const COUNT: usize = layout::COUNT;
    /// The number of `rbp` or `x29`.
    pub const FRAME_POINTER: u16 = layout::FRAME_POINTER;
    /// The number of the stack pointer.
    pub const STACK_POINTER: u16 = layout::STACK_POINTER;
    /// The column in which unwind tables give the return address.
    pub const RETURN_ADDRESS: u16 = layout::RETURN_ADDRESS;
    /// The number of the program counter.
    pub const PROGRAM_COUNTER: u16 = layout::PROGRAM_COUNTER;

    /// The value of a register, unless it is not one of the general ones.
    pub fn get(&self, number: u16) -> Option<u64> {
        self.0.get(usize::from(number)).copied()
    }

    /// Sets a register. Those that are not general play no part in unwinding, and are ignored.
    pub fn set(&mut self, number: u16, value: u64) {
        if let Some(register) = self.0.get_mut(usize::from(number)) {
            *register = value;
        }
    }

    /// The program counter.
    pub fn pc(&self) -> u64 {
        self.0[usize::from(Self::PROGRAM_COUNTER)]
    }

    /// The stack pointer.
    pub fn sp(&self) -> u64 {
        self.0[usize::from(Self::STACK_POINTER)]
    }

    /// The frame pointer, if the code keeps one.
    pub fn fp(&self) -> u64 {
        self.0[usize::from(Self::FRAME_POINTER)]
    }
}

impl Default for Registers {
    fn default() -> Self {
        Self([0; Self::COUNT])
    }
}
