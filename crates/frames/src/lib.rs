//! The layouts of managed runtimes, and walkers that find their source frames, a module for each.
//!
//! The agent runs this code inside the program and the recorder from outside, so it allocates
//! nothing, and reads only through [`Memory`]. What it reads is untrusted. It must never panic,
//! since that would end the program: index with `get`, add with `wrapping_add`, bound every loop.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod memory;
pub mod python;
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

/// The native frames of a thread.
#[derive(Clone, Copy)]
pub struct NativeStack<F> {
    /// Gives the frame with an index, counted from the leaf.
    pub frame: F,
    /// How many there are.
    pub count: usize,
    /// Whether the last one has callers that were not found.
    pub is_truncated: bool,
}

/// The names of a source frame. All zeroes is empty.
#[derive(Default)]
pub struct Names {
    /// With its class, if it has one.
    pub function: Text<256>,
    /// Empty if it has none.
    pub file: Text<1024>,
}

/// Goes on from `hash` with one more word.
#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
