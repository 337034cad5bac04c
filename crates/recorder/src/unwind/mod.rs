//! Unwinds another process's stack from its registers and a view of its memory.
//!
//! Each frame is left by the best rule there is: the module's unwind tables, Go's table of frame
//! sizes, the layout of a signal frame, and only then a guess, which must prove itself. Rules are cached by module
//! and file address, never by address in the process, so no mapping change can make one stale.
//!
//! Before any of these, a runtime may name the frame and lead out of it.

mod blocked;
mod cfi;
mod early;
#[cfg(target_arch = "x86_64")]
mod flow;
mod go;
mod guess;
mod mapped;
mod memory;
mod rule;
mod runtimes;
mod tables;

#[cfg(target_os = "linux")]
pub(crate) use cfi::function_entries;

pub use mapped::note_mapping;
pub use memory::{CopiedStack, LiveStack, Memory};
pub use rule::saved_registers;
pub use runtimes::Runtimes;
#[cfg(target_os = "linux")]
pub(crate) use runtimes::has_runtime;

use crate::modules::{ModuleId, Modules};
use crate::space::AddressSpace;
use crate::stacks;
use guess::{Basis, Landing};
use ptally_agent::machine_code::CONVINCING_CHAIN;
use ptally_binary::Module;
use ptally_os::Registers;
use ptally_process::{Pid, Tid};
use ptally_runtimes::frames::{FrameReader, MachineFrame, Named, Step, Thread};
use rule::Rule;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use tables::Tables;

/// A deeper stack keeps its leaf end, and counts as not having reached its root.
const MAX_FRAMES: usize = 2048;

/// The code of a process at one moment.
#[derive(Clone, Copy)]
pub struct Code<'a> {
    /// Where its modules lie.
    pub space: &'a AddressSpace,
    /// Their contents.
    pub modules: &'a Modules,
    /// The moment.
    pub time: u64,
}

impl<'a> Code<'a> {
    /// The module at `address`, and the file's own address for it.
    fn locate(self, address: u64) -> Option<(ModuleId, u64)> {
        let mapping = self.space.find(address, self.time)?;
        Some((mapping.module, address.wrapping_sub(mapping.bias)))
    }

    fn module(self, id: ModuleId) -> Option<&'a Module> {
        self.modules.get(id).object.as_deref()
    }
}

/// Whose stack is walked, so that the frames of its runtimes can be read.
pub struct Subject<'a> {
    /// Those of its image.
    pub runtimes: &'a mut Runtimes,
    /// The process.
    pub pid: Pid,
    /// The thread.
    pub tid: Tid,
    /// When its stack was taken, or a time after that.
    pub time: u64,
    /// Whether it still stands where its stack was taken.
    pub is_stopped: bool,
}

/// What the first program counter points at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The instruction that was about to run.
    Interrupted,
    /// The instruction after a system call.
    InCall,
    /// Either of those, in a thread of which the other registers are not known and read 0.
    Blocked {
        /// Whether it is the latter.
        in_call: bool,
    },
}

/// Why a walk ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum End {
    /// It reached the thread's first frame.
    #[default]
    Root,
    /// No rule led to a caller.
    NoRule,
    /// A rule led to memory that we do not have.
    NoMemory,
    /// The stack has more frames than are kept.
    TooDeep,
}

impl End {
    /// The value of Perfetto's `unwind_error` column.
    pub fn error(self) -> Option<&'static str> {
        match self {
            Self::Root => None,
            Self::NoRule => Some("unwind_info"),
            Self::NoMemory => Some("memory_invalid"),
            Self::TooDeep => Some("max_frames_exceeded"),
        }
    }
}

/// A stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Walk {
    /// For each frame, leaf first, its module and an address inside the instruction that it was
    /// running: the file's own address if there is a module.
    places: Vec<(Option<ModuleId>, u64)>,
    /// What runtimes say runs in those frames, leaf first, each with its index in `places`.
    names: Vec<(usize, Named)>,
    /// Why there are no more.
    pub end: End,
}

impl Walk {
    /// The frames, root first, beginning with a mark if the root was not reached.
    pub fn frames(&self) -> impl Iterator<Item = stacks::Frame> {
        self.frames_named_by(|_| None)
    }

    /// The same, where `better_name` may know more of generated code that is no function's.
    pub fn frames_named_by(
        &self,
        mut better_name: impl FnMut(u64) -> Option<Arc<str>>,
    ) -> impl Iterator<Item = stacks::Frame> {
        let mark = (self.end != End::Root).then_some(stacks::Frame::Truncated);
        let mut rest = &self.names[..];
        let frames = (0..=self.places.len()).rev().flat_map(move |index| {
            let here = rest.iter().rev().take_while(|(at, _)| *at == index).count();
            let names;
            (rest, names) = rest.split_at(rest.len() - here);
            let own = self.places.get(index).and_then(|&place| match place {
                (Some(module), address) => Some(stacks::Frame::Native { module, address }),
                (None, address) => names.is_empty().then_some(stacks::Frame::Jit { address }),
            });
            let mut better = match (self.places.get(index), names) {
                (Some(&(None, address)), [(_, Named::Stub(_)), ..]) => better_name(address),
                _ => None,
            };
            let named = names.iter().rev().map(move |(_, name)| match name {
                Named::Function(function) => stacks::Frame::Runtime(function.clone()),
                Named::Stub(name) => stacks::Frame::NamedJit(better.take().unwrap_or(name.clone())),
            });
            own.into_iter().chain(named)
        });
        mark.into_iter().chain(frames)
    }
}

/// Where a walk stands: one frame's registers.
#[derive(Clone, Copy)]
struct Cursor {
    registers: Registers,
    /// Whether the program counter is at an interrupted instruction, and not after a call.
    interrupted: bool,
    /// Whether the frame has called no function, so that it may not have saved anything yet.
    innermost: bool,
    /// On aarch64, following the frame pointer tells nothing about the caller's stack pointer.
    knows_sp: bool,
}

impl Cursor {
    fn address(&self) -> u64 {
        self.registers
            .pc()
            .wrapping_sub(u64::from(!self.interrupted))
    }

    /// The frame that called this one, with the registers that were not restored as they are.
    fn caller(&self, return_address: u64, sp: u64) -> Self {
        let mut caller = *self;
        caller.return_to(return_address, sp);
        caller
    }

    fn return_to(&mut self, return_address: u64, sp: u64) {
        /// Pointer authentication keeps a signature in the bits above these.
        const ADDRESS_BITS: u32 = match (cfg!(target_arch = "aarch64"), cfg!(target_os = "macos")) {
            (true, true) => 47,
            (true, false) => 48,
            (false, _) => 64,
        };
        let pc = return_address & (u64::MAX >> (64 - ADDRESS_BITS));
        self.registers.set(Registers::PROGRAM_COUNTER, pc);
        self.registers.set(Registers::STACK_POINTER, sp);
        (self.interrupted, self.innermost, self.knows_sp) = (false, false, true);
    }
}

/// Unwinds stacks, and remembers every rule that it has needed.
#[derive(Default)]
pub struct Unwinder {
    tables: FxHashMap<ModuleId, Tables>,
    rules: FxHashMap<(ModuleId, u64), Rule>,
    landings: FxHashMap<(ModuleId, u64), Landing>,
    /// How far above the stack pointer the frame pointer points, where a rule needs it.
    frame_records: FxHashMap<(ModuleId, u64), Option<u64>>,
    marks: runtimes::Marks,
    /// The frames of the walk as runtimes see them, and the names of the last one.
    machine_frames: Vec<MachineFrame>,
    names: Vec<Named>,
    walk: Walk,
}

impl Unwinder {
    /// Walks the stack of a thread with these `registers`.
    pub fn unwind(
        &mut self,
        registers: &Registers,
        start: Start,
        memory: &mut impl Memory,
        code: Code,
        subject: Option<Subject>,
    ) -> &Walk {
        let frame = Cursor {
            registers: *registers,
            interrupted: matches!(
                start,
                Start::Interrupted | Start::Blocked { in_call: false }
            ),
            innermost: true,
            knows_sp: true,
        };
        self.walk.places.clear();
        self.walk.names.clear();
        let is_blocked = matches!(start, Start::Blocked { .. });
        let found = subject.and_then(|subject| {
            let readers = subject
                .runtimes
                .readers(subject.pid, code, &mut self.marks)?;
            Some((readers, subject.tid, subject.time, subject.is_stopped))
        });
        let Some(((readers, process), id, time, is_stopped)) = found else {
            self.climb(frame, memory, code, |unwinder, frame, memory| {
                if is_blocked {
                    unwinder.recover_frame_pointer(frame, memory, code);
                }
                None
            });
            return &self.walk;
        };
        let now = ptally_os::now();
        let mut thread = Thread {
            id,
            time: time.min(now),
            now,
            is_stopped,
            stack: &mut |address| memory.word(address),
            memory: process,
        };
        self.machine_frames.clear();
        self.climb(frame, &mut thread, code, |unwinder, frame, thread| {
            if is_blocked {
                unwinder.recover_frame_pointer(frame, thread, code);
            }
            unwinder.step_by_runtime(frame, readers, thread, code)
        });
        let Walk { places, names, .. } = &mut self.walk;
        self.machine_frames.truncate(places.len());
        for reader in readers {
            reader.insert(&self.machine_frames, &mut thread, names);
        }
        names.retain(|(index, _)| *index <= places.len());
        names.sort_by_key(|(index, _)| *index);
        &self.walk
    }

    /// Walks from `frame`. `by_runtime` has the first say on each step.
    fn climb<M: Memory>(
        &mut self,
        mut frame: Cursor,
        memory: &mut M,
        code: Code,
        mut by_runtime: impl FnMut(&mut Self, &mut Cursor, &mut M) -> Option<Result<Basis, End>>,
    ) {
        // How many guesses in a row led to `frame`, with no sign yet that they were right.
        let mut guesses = 0;
        self.walk.end = loop {
            if self.walk.places.len() == MAX_FRAMES {
                guesses = 0;
                break End::TooDeep;
            }
            let named_before = self.walk.names.len();
            let step = by_runtime(self, &mut frame, memory);
            if step == Some(Ok(Basis::Table)) || self.walk.names.len() > named_before {
                guesses = 0;
            }
            match step.unwrap_or_else(|| self.step(&mut frame, memory, code)) {
                Err(end) => break end,
                Ok(Basis::Table) if frame.registers.pc() == 0 && !frame.interrupted => {
                    break End::Root;
                }
                Ok(Basis::Table) => {}
                Ok(basis) => match self.landing(&frame, code) {
                    // Generated code returns to all kinds of places.
                    None => guesses += 1,
                    Some(landing) if landing.bears_out(basis) => guesses = 0,
                    Some(_) => break End::NoRule,
                },
            }
        };
        if guesses < CONVINCING_CHAIN {
            self.walk.places.truncate(self.walk.places.len() - guesses);
        }
    }

    /// Notes what runtimes call `frame`. If one of them knows how to leave it, does all of
    /// [`Self::step`].
    fn step_by_runtime(
        &mut self,
        frame: &mut Cursor,
        readers: &mut [Box<dyn FrameReader>],
        thread: &mut Thread,
        code: Code,
    ) -> Option<Result<Basis, End>> {
        let (place, registers) = (code.locate(frame.address()), &frame.registers);
        let machine = MachineFrame {
            pc: registers.pc(),
            sp: registers.sp(),
            fp: registers.fp(),
            is_interrupted: frame.interrupted,
            is_generated: place.is_none(),
            has_no_table: false,
        };
        self.machine_frames.push(machine);
        let step = (readers.iter_mut())
            .map(|reader| reader.step(&machine, &registers.0, thread, &mut self.names))
            .find(|step| *step != Step::Native);
        let index = self.walk.places.len();
        (self.walk.names).extend(self.names.drain(..).map(|name| (index, name)));
        let step = step?;
        (self.walk.places).push(place.map_or((None, frame.address()), |(id, at)| (Some(id), at)));
        Some(match step {
            Step::Caller { pc, sp, fp } if sp >= machine.sp && pc != 0 => {
                frame.return_to(pc, sp);
                frame.registers.set(Registers::FRAME_POINTER, fp);
                Ok(Basis::Table)
            }
            Step::BeyondCopy => Err(End::NoMemory),
            _ => Err(End::NoRule),
        })
    }

    /// Notes `frame`, and turns it into its caller.
    fn step(
        &mut self,
        frame: &mut Cursor,
        memory: &mut impl Memory,
        code: Code,
    ) -> Result<Basis, End> {
        let Some((id, address)) = code.locate(frame.address()) else {
            self.walk.places.push((None, frame.address()));
            *frame = guess::by_frame_pointer(frame, memory)?;
            return Ok(Basis::FramePointer);
        };
        self.walk.places.push((Some(id), address));
        let rule = self.rules.entry((id, address)).or_insert_with(|| {
            code.module(id).map_or(Rule::Guess(0..0), |module| {
                (self.tables.entry(id).or_default()).rule(module, address, !frame.interrupted)
            })
        });
        if let Some(machine) = self.machine_frames.last_mut() {
            machine.has_no_table = !matches!(rule, Rule::Row(_) | Rule::SignalReturn | Rule::Root);
        }
        let basis;
        (*frame, basis) = match rule {
            Rule::Row(row) => return row.apply(frame, memory).map(|()| Basis::Table),
            #[cfg(target_arch = "x86_64")]
            Rule::Inferred(row) => return row.apply(frame, memory).map(|()| Basis::Instructions),
            Rule::SignalReturn => (rule::leave_signal_frame(frame, memory)?, Basis::Table),
            Rule::FramePointer => (guess::by_frame_pointer(frame, memory)?, Basis::Table),
            Rule::Guess(function) => {
                let framed = guess::by_frame_pointer(frame, memory);
                // The link register still holds the return address after the frame is built.
                let differs =
                    |caller: &Cursor| !framed.is_ok_and(|it| it.address() == caller.address());
                match guess::by_link_register(frame, function, code).filter(differs) {
                    Some(caller) => (caller, Basis::Instructions),
                    None => (framed?, Basis::FramePointer),
                }
            }
            Rule::Unknown => return Err(End::NoRule),
            Rule::Root => return Err(End::Root),
        };
        Ok(basis)
    }

    /// What comes before the return address of `frame`, if that is in a module.
    fn landing(&mut self, frame: &Cursor, code: Code) -> Option<Landing> {
        let (id, address) = code.locate(frame.address())?;
        Some(*self.landings.entry((id, address)).or_insert_with(|| {
            // The system's libraries on macOS are in no file.
            code.module(id).map_or(Landing::Call, |module| {
                (self.tables.entry(id).or_default()).landing(module, address.wrapping_add(1))
            })
        }))
    }
}
