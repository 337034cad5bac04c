//! The layouts of managed runtimes, and walkers that find their source frames, a module for each.
//!
//! The agent runs this code inside the program and the recorder from outside, so it allocates
//! nothing, and reads only through [`Memory`]. What it reads is untrusted. It must never panic,
//! since that would end the program: index with `get`, add with `wrapping_add`, bound every loop.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod memory;
mod text;
pub mod v8;

pub use memory::Memory;
pub use text::Text;

/// A frame of the machine's stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NativeFrame {
    /// A return address, or one past the start of the instruction that a sample interrupted.
    pub pc: u64,
    /// The lowest address of the frame.
    pub sp: u64,
    /// The frame pointer, if the frame's code keeps one.
    pub fp: u64,
}
