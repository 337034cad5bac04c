//! The [`Event`]s that agents send to the recorder, and the shared memory that they pass through:
//! a [`Header`], a ring of [`Slot`]s, and when every block is recorded, some [`lane`]s.
//!
//! Every thread of every recorded process writes to the one ring, and takes its place there with
//! one atomic addition. A free takes its place before the real call and an allocation after it,
//! so the ring's order is a true order of all heap events, with no clock and no merging.
//!
//! A message is one slot, or a slot followed by [`Kind::More`] slots. Each slot is sealed with a
//! checksum over its position and content. The seal tells the recorder that the slot is complete,
//! and exposes one that a stray write has damaged.
#![cfg_attr(not(test), no_std)]

macro_rules! numbered {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        #[allow(missing_docs, reason = "a kind is described by its event")]
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl $name {
            /// The variant that was sent as `number`.
            #[inline]
            pub fn from_number(number: u64) -> Option<Self> {
                [$(Self::$variant),*].get(number as usize).copied()
            }
        }
    };
}

mod codec;
mod event;
mod header;
pub mod lane;
mod payload;
mod rehearsal;
mod slot;

pub use event::*;
pub use header::{Header, Line, shared_bytes, state};
pub use payload::{Payload, ReturnAddresses, Word};
pub use rehearsal::Rehearse;
pub use slot::{Kind, Message, Slot};

/// The environment variable that names the shared memory.
pub const SESSION_VARIABLE: &str = "PTALLY_SESSION";
/// The start of the agent's name in a process's map.
pub const IMAGE_NAME: &str = "ptally-agent";
/// The shared memory's name in a process's map.
pub const RING_NAME: &str = "ptally-ring";
/// Identifies the shared memory. Agent and recorder always come from one build.
pub const MAGIC: u64 = u64::from_le_bytes(*b"ptallyR1");
/// Where the slots start.
pub const HEADER_BYTES: usize = 20480;
/// A deeper stack keeps its leaf end and is marked.
pub const MAX_FRAMES: usize = 512;
/// The most words that follow a message's first slot: a path and a build id, or a stack.
pub const MAX_PAYLOAD_WORDS: usize = 528;
/// The most of a thread's stack that [`Event::Copied`] gives.
pub const COPIED_BYTES: usize = 128 << 10;
/// How many stacks a thread can refer to by handle.
pub const STACK_HANDLES: usize = 1 << 15;
/// The handle of an event whose stack could not be taken.
pub const NO_STACK: u32 = (1 << 24) - 1;
/// Flipped in the handle of a block that CPython took from its arenas, and not from `malloc`.
pub const SMALL_OBJECT: u32 = STACK_HANDLES as u32;
/// Stands for the stack of an [`Event::Map`] that is one of those arenas.
pub const ARENA: u32 = NO_STACK ^ SMALL_OBJECT;
/// Set in the id of a [`SourceFrame`], and in no return address.
pub const IS_SOURCE: u64 = 1 << 63;
/// Set in [`Header::recorder_lock`] by the kernel when the recorder dies.
pub const OWNER_DIED: u32 = 1 << 30;
/// The owner of a thread that is inside an allocator of the program's own. What it takes from
/// `malloc` there is not recorded, since the allocator tells of its own blocks.
pub const IN_ALLOCATOR: u64 = 1;
/// Set beside an owner's id for a scope that takes blocks and leaves mappings alone.
pub const HEAP_ONLY: u64 = 1 << 62;
/// Set in a custom heap's id if its blocks lie inside other recorded memory.
pub const POOL: u32 = 1;
/// Names, paths and descriptions are cut to this length.
pub const MAX_TEXT_BYTES: usize = 2048;
/// How long a program waits for a reporter that runs on a thread of its own.
pub const REPORTER_TIMEOUT_MILLIS: u64 = 2000;
/// The kind of a [`ReporterEvent::Report`] that says that its reporter has failed.
pub const REPORTER_FAILED: u64 = u64::MAX;

/// Joins two halves into one word.
#[inline]
pub fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}
