//! The events. `image` and `thread` are ids that agents draw from [`crate::Header::last_id`], and
//! `stack` is a handle that an [`Event::Stack`] of the same thread has defined.
#![allow(
    missing_docs,
    reason = "a field is described where its name does not say it all"
)]

use crate::ReturnAddresses;

/// A block that an allocator has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub address: u64,
    /// The requested bytes.
    pub size: u64,
    pub stack: u32,
    /// The bytes that the allocator added, plus one; 0 if it does not tell.
    pub added: u32,
}

/// What the words of an [`Event::Copied`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copied {
    /// What the thread's stack now holds from this address on.
    Words(u64),
    /// The general registers as the kernel saved them, when a sample interrupted generated code.
    Registers,
    /// The stack of this handle: the pc, sp and fp of a frame, the end of the words that hold its
    /// callers, and then the return addresses of the frames that it has called, outermost first.
    Stack(u32),
}

/// What happens to a block of the C heap. These alone can also go through a [`crate::lane`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockEvent {
    Allocate(Allocation),
    /// The block at this address is about to be freed.
    Free(u64),
    /// The block at this address is about to be reallocated.
    Detach(u64),
    /// The detached block is freed. The new one's address is 0 if it is not recorded.
    Reallocate(Allocation),
}

/// Whom a [`BlockEvent`] is from. A free names only its image, so its thread need not be known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Image(u32),
    Thread(u32),
}

/// The bytes that a call was given or has returned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub address: u64,
    pub bytes: u64,
}

impl Span {
    #[inline(always)]
    pub fn new(address: usize, bytes: usize) -> Self {
        Self {
            address: address as u64,
            bytes: bytes as u64,
        }
    }

    /// Its addresses, as far as there are any.
    pub fn range(self) -> core::ops::Range<u64> {
        self.address..self.address.saturating_add(self.bytes)
    }
}

/// A process image that starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NewImage<'a> {
    pub image: u32,
    /// Both are 0 in another pid namespace.
    pub pid: u32,
    pub parent_pid: u32,
    /// The image that it is a copy of, or 0 after an exec.
    pub forked_from: u32,
    /// That image's [`Event::Forking`], or 0 if the fork ran no handlers.
    pub fork: u32,
    /// The executable defines `malloc` itself, so its calls never reach the agent.
    pub has_built_in_allocator: bool,
    /// When it began, in nanoseconds since boot; 0 if unknown.
    pub time: u64,
    /// Each is ended by a NUL. Empty after a fork.
    pub arguments: &'a [u8],
}

/// An executable or library that the loader has mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadedModule<'a> {
    pub image: u32,
    pub code: Span,
    pub bias: u64,
    /// A time since boot at which it was loaded; 0 if unknown.
    pub time: u64,
    /// Empty if it has none.
    pub build_id: &'a [u8],
    /// Its path is these two end to end.
    pub path: [&'a [u8]; 2],
}

/// Where a source frame stands, beside its names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub language: Language,
    /// 0 if it has none.
    pub line: u32,
    /// The runtime says that the function is its own. Otherwise the file's name must tell.
    pub is_built_in: bool,
    /// It runs as generated machine code.
    pub is_compiled: bool,
}

impl Source {
    /// All of it in one word.
    pub fn to_word(self) -> u64 {
        let flags = u32::from(self.is_built_in) | u32::from(self.is_compiled) << 1;
        crate::pair(self.line, flags | (self.language as u32) << 2)
    }

    pub(crate) fn from_word(word: u64) -> Option<Self> {
        Some(Self {
            language: Language::from_number(word >> 34)?,
            line: word as u32,
            is_built_in: word >> 32 & 1 != 0,
            is_compiled: word >> 33 & 1 != 0,
        })
    }
}

/// A function that a runtime runs, at one of its lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceFrame<'a> {
    pub image: u32,
    /// What stands for it among a stack's return addresses. It has [`crate::IS_SOURCE`].
    pub id: u64,
    pub function: &'a [u8],
    /// Empty if it has none.
    pub file: &'a [u8],
    pub source: Source,
}

/// What a program declares about its own memory. `owner`, `heap` and `name` are ids of a
/// [`Self::Name`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Declaration<'a> {
    /// `id` stands for `text`, in every image.
    Name { id: u64, text: &'a [u8] },
    /// What the thread records from now on belongs to `owner`, or to none if 0.
    Scope { thread: u32, owner: u64 },
    /// `span` has a new owner and label, or none.
    Range {
        image: u32,
        span: Span,
        owner: u64,
        label: &'a [u8],
    },
    /// A custom heap has handed out a block.
    Allocate {
        thread: u32,
        heap: u32,
        block: Span,
        stack: u32,
    },
    /// A custom heap's blocks that start in `span` are freed.
    Free { image: u32, heap: u32, span: Span },
}

/// A step in one run of a reporter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReporterEvent<'a> {
    /// `handle` is the reporter's place in the agent's list.
    Start { name: u64, handle: u64 },
    Report {
        path: &'a [u8],
        description: &'a [u8],
        kind: u64,
        amount: u64,
        /// The bytes that it has claimed since its last report.
        claimed: u64,
    },
    /// It counts a block as so many bytes.
    Claim(Span),
    /// It has returned, or else has hung and was given up.
    End { has_hung: bool },
}

/// All that an agent can say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event<'a> {
    Block(Sender, BlockEvent),
    /// The thread's reallocation failed, and the detached block stays.
    Reattach {
        thread: u32,
    },
    /// Gives `handle` a stack: `kept` frames from the root of the thread's last one, then `frames`.
    Stack {
        thread: u32,
        handle: u32,
        kept: u32,
        frames: ReturnAddresses<'a>,
        is_truncated: bool,
    },
    /// Part of a stack that the recorder is to unwind.
    Copied {
        thread: u32,
        part: Copied,
        words: ReturnAddresses<'a>,
    },
    Image(NewImage<'a>),
    /// The image is about to fork. The child will name `fork`, and has the heap as it is now.
    Forking {
        image: u32,
        fork: u32,
    },
    /// A thread is new or renamed. Its name may be padded with NULs.
    Thread {
        image: u32,
        thread: u32,
        tid: u32,
        name: &'a [u8],
    },
    Module(LoadedModule<'a>),
    /// The agent uses `span` for itself.
    Own {
        image: u32,
        span: Span,
    },
    /// The module with `code` may have an allocator built in, and `island` has room for stubs. The
    /// hooks' addresses are listed at `entries` from the start of the agent's code.
    Offer {
        image: u32,
        code: u64,
        island: u64,
        entries: u32,
    },
    /// The process waits for a ledger, until `ticket` is answered.
    Pause {
        image: u32,
        ticket: u32,
        reason: PauseReason,
    },
    /// The process is exiting. Its peak is 0 if unknown.
    Exit {
        image: u32,
        peak_rss: u64,
    },
    /// The image starts a program without the agent. Its pid is 0 if unknown.
    Unrecorded {
        image: u32,
        pid: u32,
        obstacle: Obstacle,
        path: &'a [u8],
    },
    /// The exec that `pid` announced as [`Self::Unrecorded`] failed.
    NotStarted {
        pid: u32,
    },
    Map {
        thread: u32,
        stack: u32,
        span: Span,
        is_anonymous: bool,
    },
    /// `span` is about to be unmapped.
    Unmap {
        image: u32,
        span: Span,
    },
    /// `span` is about to be remapped.
    Remapping {
        thread: u32,
        span: Span,
    },
    /// The thread's remapping gave `span`, which is empty if it failed.
    Remapped {
        thread: u32,
        stack: u32,
        span: Span,
        old_stays: bool,
    },
    /// A thread's CPU timer fired.
    Tick {
        thread: u32,
        stack: u32,
        /// An instruction that is called from that stack, or 0.
        leaf: u64,
        /// 0 if unknown.
        time: u64,
        periods: u32,
    },
    Declared(Declaration<'a>),
    Reporter {
        image: u32,
        run: u32,
        event: ReporterEvent<'a>,
    },
    /// The agent cannot do all its work.
    Limited {
        image: u32,
        limitation: Limitation,
    },
    /// Comes before the first stack that has it.
    Source(SourceFrame<'a>),
}

numbered! {
    /// Why a process pauses for a ledger.
    PauseReason {
        /// It is about to exit or exec.
        End,
        /// Its allocator is about to be asked to release free pages.
        BeforePurge,
        /// Its allocator has released them.
        AfterPurge,
        /// Its reporters have just run.
        Report,
    }
}

numbered! {
    /// Why a program cannot be given the agent.
    Obstacle {
        /// It is statically linked.
        Static,
        /// It is setuid or setgid, or has file capabilities.
        Privileged,
        /// It is for another word size or processor.
        Architecture,
        /// It uses a C library other than glibc.
        OtherLibc,
        /// Its user, root directory or namespace cannot reach the recorder's files.
        Unreachable,
        /// Its file cannot be read, so nothing is known about it.
        Unreadable,
        /// Another ptally records it.
        OtherRecorder,
        /// A seccomp filter may forbid the calls with which the agent is passed on, or starts.
        Sandboxed,
    }
}

numbered! {
    /// What keeps an agent from part of its work.
    Limitation {
        /// It may not wake the recorder, which must therefore poll often.
        CannotWake,
        /// The program can install a filter that the hooks do not see, so it makes no call at all.
        UnseenFilter,
        /// A filter forbids a call that a thread's CPU timer needs.
        TimersForbidden,
        /// There is no memory or address space for a thread's CPU timer.
        NoRoomForTimer,
        /// The program has a CPython whose frames cannot be read.
        UnknownPython,
        /// Something stands before CPython's allocator of small objects.
        SmallObjectsUnseen,
        /// The program has a V8 whose frames cannot be read.
        UnknownV8,
    }
}

numbered! {
    /// A language whose frames the agent reads.
    Language {
        Python,
        JavaScript,
    }
}
