//! Where each release keeps what, and how to tell which release a process has.

use crate::Memory;
use core::ffi::CStr;
use core::ops::Range;

/// Offsets that are the same in all releases.
pub(super) const TYPE_OF_OBJECT: u64 = 8;
pub(super) const SIZE_OF_OBJECT: u64 = 16;
const TYPE_BASIC_SIZE: u64 = 32;
const TYPE_DEALLOCATOR: u64 = 48;
/// From 3.13, `_PyRuntime` starts with this word and a table of offsets for debuggers.
const DEBUG_COOKIE: u64 = u64::from_le_bytes(*b"xdebugpy");
/// Larger than any interpreter's state.
const LARGEST_STATE: u64 = 1 << 20;

/// A release's `PY_VERSION_HEX`. Before 3.11 only its first two numbers are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    /// The version of the CPython that exports what `symbol` finds, from 3.9 on.
    pub fn of(memory: &impl Memory, symbol: impl Fn(&CStr) -> Option<u64>) -> Option<Self> {
        match symbol(c"Py_Version") {
            Some(address) => memory.u32(address).map(Self),
            None if symbol(c"PyIter_Send").is_some() => Some(Self(0x030a_00f0)),
            None => symbol(c"PyCMethod_New").map(|_| Self(0x0309_00f0)),
        }
    }

    /// The 11 of 3.11.
    fn minor(self) -> Option<u32> {
        (self.0 >> 24 == 3).then_some(self.0 >> 16 & 0xff)
    }

    /// Layouts still change in alpha and beta releases.
    fn is_settled(self) -> bool {
        self.0 & 0xf0 >= 0xc0
    }
}

/// How to get from `_PyRuntime` to the interpreters and their threads.
#[derive(Clone, Copy, Debug)]
pub struct Interpreters {
    /// In `_PyRuntime`: the thread that shuts Python down, or null.
    pub finalizing: u64,
    /// In `_PyRuntime`.
    pub first: u64,
    /// In an interpreter's state.
    pub next: u64,
    /// In an interpreter's state.
    pub first_thread: u64,
    /// The start of that state which holds or points to its allocator's. 0 before 3.12.
    pub allocator_within: u64,
}

impl Interpreters {
    /// In a thread's state.
    pub const NEXT_THREAD: u64 = 8;
    /// In a thread's state.
    pub const INTERPRETER_OF_THREAD: u64 = 16;

    /// `runtime` is the address of `_PyRuntime`.
    pub fn of(memory: &impl Memory, runtime: u64, version: Version) -> Option<Self> {
        let fixed = |finalizing, first_thread, allocator_within| Self {
            finalizing,
            first: finalizing + 16,
            next: 0,
            first_thread,
            allocator_within,
        };
        let published = |index: u64| {
            (memory.field(runtime, index * 8)).filter(|&offset| offset < LARGEST_STATE)
        };
        Some(match version.minor()? {
            9 | 10 => fixed(16, 8, 0),
            11 => fixed(24, 16, 0),
            12 => fixed(24, 72, 16 << 10),
            _ if memory.u64(runtime)? != DEBUG_COOKIE => return None,
            _ => Self {
                finalizing: published(4)?,
                first: published(5)?,
                allocator_within: published(6)?,
                next: published(8)?,
                first_thread: published(9)?,
            },
        })
    }

    /// Whether this is a build without the GIL, as the table for debuggers says.
    pub fn are_free_threaded(memory: &impl Memory, runtime: u64) -> bool {
        memory.u64(runtime) == Some(DEBUG_COOKIE) && memory.field(runtime, 16) == Some(1)
    }
}

/// How a release links its frames, and marks those with which the evaluator was entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frames {
    /// Each is an object, with a native frame of its own. Its position is a 32-bit index.
    Objects {
        position: usize,
        /// Bytes per unit of the position.
        unit: u32,
        /// In the thread's state: the newest `CFrame`, which lies on the native stack.
        c_frame: Option<u64>,
    },
    /// 3.11: one native frame runs several, of which the first has a flag.
    Flagged,
    /// An entry frame on the native stack comes before those that one native frame runs.
    Entries {
        /// In the thread's state: the newest frame, or in 3.12 what points to it.
        newest: u64,
        is_indirect: bool,
        owner: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LineTable {
    /// `co_lnotab`.
    Increments,
    /// 3.10's `co_linetable`.
    Ranges,
    /// With columns, from 3.11.
    Locations,
}

/// Offsets in a code object.
#[derive(Clone, Copy, Debug)]
pub(super) struct Code {
    pub first_line: usize,
    pub file: usize,
    /// With its class, from 3.11.
    pub name: usize,
    /// The tuple of the names of its variables.
    pub variables: usize,
    pub lines: usize,
    pub format: LineTable,
    /// The index of the first instruction after the prologue, from 3.11.
    pub first_traceable: Option<usize>,
    /// The size of the structure. From 3.11 the instructions follow it.
    pub size: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// In a thread's state: its `pthread_t`.
    pub thread_id: u64,
    pub frames: Frames,
    /// In a frame: its first variable.
    pub variables: u64,
    pub code: Code,
    /// Where the characters start in a compact string that is ASCII, and in any other.
    pub characters: [u64; 2],
}

impl Layout {
    fn of(minor: u32) -> Option<Self> {
        let objects = |position, unit, c_frame, format| Self {
            thread_id: 176,
            variables: if minor == 9 { 360 } else { 352 },
            frames: Frames::Objects {
                position,
                unit,
                c_frame,
            },
            code: Code {
                first_line: 40,
                file: 104,
                name: 112,
                variables: 72,
                lines: 120,
                format,
                first_traceable: None,
                size: 176,
            },
            characters: [48, 72],
        };
        let code = |first_line, size: usize| Code {
            first_line,
            file: 112,
            name: 128,
            variables: 96,
            lines: 136,
            format: LineTable::Locations,
            first_traceable: Some(size - 16),
            size: size as u64,
        };
        let entries = |thread_id, newest, owner, size| Self {
            thread_id,
            variables: if minor == 14 { 80 } else { 72 },
            frames: Frames::Entries {
                newest,
                is_indirect: minor == 12,
                owner,
            },
            code: code(68, size),
            characters: [40, 56],
        };
        Some(match minor {
            9 => objects(104, 1, None, LineTable::Increments),
            10 => objects(96, 2, Some(48), LineTable::Ranges),
            11 => Self {
                thread_id: 152,
                variables: 72,
                frames: Frames::Flagged,
                code: code(72, 184),
                characters: [48, 72],
            },
            12 => entries(136, 56, 70, 192),
            13 => entries(152, 72, 70, 200),
            14 => entries(152, 72, 74, 208),
            _ => return None,
        })
    }
}

/// Why a CPython's frames cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsupported {
    /// The loader has yet to relocate it.
    NotLoaded,
    /// It is another release, or a build that lays its objects out differently.
    Layout,
}

/// The CPython of one process.
#[derive(Clone, Copy, Debug)]
pub struct Python {
    pub(super) layout: Layout,
    runtime: u64,
    interpreters: Interpreters,
    pub(super) code_type: u64,
    /// The start and end of `_PyEval_EvalFrameDefault`.
    pub(super) evaluator: (u64, u64),
}

impl Python {
    /// A module that exports this holds a CPython.
    pub const MARK: &CStr = c"_PyEval_EvalFrameDefault";

    /// `symbol` gives the addresses that an exported object or function takes.
    pub fn of(
        memory: &impl Memory,
        symbol: impl Fn(&CStr) -> Option<Range<u64>>,
    ) -> Result<Self, Unsupported> {
        let address = |name: &CStr| symbol(name).map(|range| range.start);
        let read = || {
            let version = Version::of(memory, address).filter(|version| version.is_settled())?;
            let (runtime, evaluator) = (address(c"_PyRuntime")?, symbol(Self::MARK)?);
            let python = Self {
                layout: Layout::of(version.minor()?)?,
                runtime,
                interpreters: Interpreters::of(memory, runtime, version)?,
                code_type: address(c"PyCode_Type")?,
                evaluator: (evaluator.start, evaluator.end),
            };
            // Free-threaded builds, and those that trace references, have a longer header.
            let size = memory.field(python.code_type, TYPE_BASIC_SIZE)?;
            (size == python.layout.code.size).then_some(python)
        };
        let python = read().ok_or(Unsupported::Layout)?;
        let is_relocated =
            memory.field(python.code_type, TYPE_OF_OBJECT) == address(c"PyType_Type");
        is_relocated.then_some(python).ok_or(Unsupported::NotLoaded)
    }

    /// Where the function that destroys code objects is stored.
    pub fn code_deallocator(&self) -> u64 {
        self.code_type.wrapping_add(TYPE_DEALLOCATOR)
    }

    /// Whether the thread whose state is at `thread` may still use it. The one that shuts Python
    /// down frees the others' states, while they may be running native code.
    #[inline(always)]
    pub fn keeps_state(&self, memory: &impl Memory, thread: u64) -> bool {
        let finalizing = memory.field(self.runtime, self.interpreters.finalizing);
        finalizing == Some(0) || finalizing == Some(thread)
    }

    /// The `pthread_t` of the thread whose state is at `thread`.
    pub fn thread_id(&self, memory: &impl Memory, thread: u64) -> Option<u64> {
        memory.field(thread, self.layout.thread_id)
    }

    /// The states of all threads of all interpreters, the newest first.
    pub fn threads(&self, memory: &impl Memory) -> impl Iterator<Item = u64> {
        const MOST: usize = 1 << 14;
        let link = move |at: u64, offset| memory.field(at, offset).filter(|&next| next != 0);
        let list = move |first, next| core::iter::successors(first, move |&at| link(at, next));
        let offsets = self.interpreters;
        let threads = move |state| {
            list(link(state, offsets.first_thread), Interpreters::NEXT_THREAD).take_while(
                move |&thread| link(thread, Interpreters::INTERPRETER_OF_THREAD) == Some(state),
            )
        };
        let interpreters = list(link(self.runtime, offsets.first), offsets.next);
        interpreters.take(MOST).flat_map(threads).take(MOST)
    }
}

/// The number of `N` bytes at `offset` of a structure that has been read; 0 if that is beyond it.
#[inline(always)]
pub(super) fn number<const N: usize>(structure: &[u8], offset: usize) -> u64 {
    let mut word = [0; 8];
    if let Some(bytes) = structure.get(offset..).and_then(<[u8]>::first_chunk::<N>) {
        word[..N].copy_from_slice(bytes);
    }
    u64::from_le_bytes(word)
}
