//! How a runtime's functions enter a stack that is read from outside the process.
//!
//! The unwinder shows every frame to the image's [`FrameReader`]s. A runtime that generates code
//! leads it through that code, and one that keeps its frames apart inserts them afterwards.

use ptally_process::{Address, Process, RuntimeFrame, Tid};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// Every runtime whose frames can be read.
pub const RUNTIMES: &[Runtime] = &[
    crate::jvm::frames::RUNTIME,
    crate::python::RUNTIME,
    crate::v8::RUNTIME,
];

/// How to tell that a process has a runtime, and to begin reading its frames.
pub struct Runtime {
    /// How the names of its libraries start. It may also be part of the executable.
    pub libraries: &'static [&'static str],
    /// A symbol that such a file exports. Until one does, the process is left alone.
    pub symbol: &'static str,
    /// Learns the layout. The process has its map and its memory, but no sizes and no threads.
    pub open: fn(&Process) -> Result<Box<dyn FrameReader>, Unreadable>,
}

/// Why a runtime's frames cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// It is still starting, so ask again.
    NotYet,
    /// Its layout is not known. The text is a note for the user.
    Unknown(String),
}

/// The memory of a process as it is now, which may be some time after a stack was taken.
/// Each read is a system call, and all fail once the image has ended.
pub trait Memory {
    /// Fills `buffer` from `address`.
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()>;
}

impl<Read: Fn(Address, &mut [u8]) -> Option<()>> Memory for Read {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        self(address, buffer)
    }
}

impl dyn Memory + '_ {
    /// Reads `N` bytes.
    pub fn array<const N: usize>(&self, at: Address) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(at, &mut bytes).map(|()| bytes)
    }

    /// Reads `length` bytes, unless that is so many that the length must be corrupt.
    pub fn bytes(&self, at: Address, length: u64) -> Option<Vec<u8>> {
        const LONGEST: u64 = 4 << 20;
        let mut bytes = vec![0; (length <= LONGEST).then_some(length)? as usize];
        self.read(at, &mut bytes).map(|()| bytes)
    }

    /// Reads a 16-bit number.
    pub fn u16(&self, at: Address) -> Option<u16> {
        self.array(at).map(u16::from_le_bytes)
    }

    /// Reads a 32-bit number.
    pub fn u32(&self, at: Address) -> Option<u32> {
        self.array(at).map(u32::from_le_bytes)
    }

    /// Reads a 64-bit number.
    pub fn u64(&self, at: Address) -> Option<u64> {
        self.array(at).map(u64::from_le_bytes)
    }

    /// Reads a pointer that is not null, and that offsets can be added to.
    pub fn pointer(&self, at: Address) -> Option<Address> {
        self.u64(at).map(Address).filter(|word| word.is_plausible())
    }
}

/// The thread whose stack is being read.
pub struct Thread<'a> {
    /// Its id, as ptally's own pid namespace numbers it.
    pub id: Tid,
    /// When the stack was taken, in nanoseconds since boot.
    pub time: u64,
    /// When it is read, on the same clock.
    pub now: u64,
    /// Whether it still stands where the stack was taken.
    pub is_stopped: bool,
    /// The word that its stack then had at an address, if that part was copied.
    pub stack: &'a mut dyn FnMut(u64) -> Option<u64>,
    /// Its process.
    pub memory: &'a dyn Memory,
}

/// A frame as the processor sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MachineFrame {
    /// The return address, or the instruction that was interrupted.
    pub pc: u64,
    /// The stack pointer.
    pub sp: u64,
    /// `rbp` or `x29`, whatever the code uses it for.
    pub fp: u64,
    /// Whether a sample or a signal stopped it, so that it may be half built.
    pub is_interrupted: bool,
    /// Whether its code lies outside every module.
    pub is_generated: bool,
    /// Whether it lies in a module that has no unwind table for it. Only a finished walk knows.
    pub has_no_table: bool,
}

/// What a runtime knows a frame to be. Two are equal if they share their text, so that a stack
/// is recognised without reading any.
#[derive(Clone, Debug, Eq)]
pub enum Named {
    /// A function of the program.
    Function(Arc<RuntimeFrame>),
    /// Code that the runtime generated for its own ends.
    Stub(Arc<str>),
}

impl Named {
    fn address(&self) -> usize {
        match self {
            Self::Function(frame) => Arc::as_ptr(frame).addr(),
            Self::Stub(name) => Arc::as_ptr(name).addr(),
        }
    }
}

impl PartialEq for Named {
    fn eq(&self, other: &Self) -> bool {
        self.address() == other.address()
    }
}

impl Hash for Named {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.address().hash(state);
    }
}

/// How a walk goes on from a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// By the unwinder's own rules.
    Native,
    /// With this caller, which the runtime vouches for.
    Caller {
        /// The return address.
        pc: u64,
        /// The stack pointer after the return. It must not be below the frame's own.
        sp: u64,
        /// The frame pointer after the return.
        fp: u64,
    },
    /// Not at all: the caller lies beyond the part of the stack that was copied.
    BeyondCopy,
    /// Not at all: what was read does not hold together.
    Lost,
}

/// Reads the frames of one runtime in one process image.
pub trait FrameReader: Send {
    /// Is shown each frame, leaf first, and adds to `names` what runs there, innermost first.
    /// Those take the place of a generated frame, and are called by one in a module.
    ///
    /// `registers` are numbered as in unwind tables. Beyond those of `frame`, all hold if it is
    /// interrupted, and otherwise those that native callees preserve.
    fn step(
        &mut self,
        _frame: &MachineFrame,
        _registers: &[u64],
        _thread: &mut Thread,
        _names: &mut Vec<Named>,
    ) -> Step {
        Step::Native
    }

    /// Is shown the finished walk, leaf first, and adds functions to `found`, innermost first.
    /// Each comes with the index of the frame that runs it; `frames.len()` is beyond the last.
    fn insert(
        &mut self,
        _frames: &[MachineFrame],
        _thread: &mut Thread,
        _found: &mut Vec<(usize, Named)>,
    ) {
    }
}
