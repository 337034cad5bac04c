//! What runs in a frame of the machine's stack.
//!
//! Every frame of V8's has a frame pointer. Below it, JavaScript's frames have a context and a
//! closure, and the others a small number that marks their type.

use super::code::{Code, Compiler};
use super::function::Function;
use super::heap::{Heap, address_of, hash, small_integer};
use super::layout::Kind;
use super::positions::Calls;
use crate::{Memory, NativeFrame};

/// The slots of a frame, in words below its frame pointer.
const CONTEXT_OR_MARKER: u64 = 1;
const CLOSURE: u64 = 2;
const BYTECODE: u64 = 4;
const BYTECODE_OFFSET: u64 = 5;

/// Markers are twice the frame's type.
const WEBASSEMBLY_MARKER: u64 = 2 * 4;
const LAST_MARKER: u64 = 2 * 31;

/// A frame whose code has no unwind table, as V8's never has.
pub struct Frame<'a, S> {
    /// Its registers.
    pub native: NativeFrame,
    /// The stack as it was when they were taken.
    pub stack: &'a S,
    /// Whether its code lies outside every module.
    pub is_generated: bool,
    /// Whether its caller has another frame pointer. Code that builds no frame shares its caller's.
    pub is_last_with_fp: bool,
    /// Set if a sample interrupted it, or a callee that has the same frame pointer.
    pub interrupted: Option<Interrupted>,
    /// Whether the thread has not run since, so that no object has moved. Then no word is followed
    /// that may be left from an earlier frame, since inside the program it could lead to a fault.
    pub is_current: bool,
}

/// What the registers of an interrupted frame held, as far as that is known. Otherwise 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct Interrupted {
    /// The interpreter's register for the bytecode.
    pub bytecode: u64,
    /// Its register for the offset in it, which it saves in the frame only before calls.
    pub bytecode_offset: u64,
    /// On aarch64, the link register.
    pub link: u64,
}

impl Interrupted {
    /// From registers that are numbered as in unwind tables.
    pub fn from_registers(registers: &[u64]) -> Self {
        let numbers = if cfg!(target_arch = "aarch64") {
            [20, 19, 30]
        } else {
            [12, 9, usize::MAX]
        };
        let [bytecode, bytecode_offset, link] =
            numbers.map(|number| registers.get(number).copied().unwrap_or(0));
        Self {
            bytecode,
            bytecode_offset,
            link,
        }
    }
}

impl<S: Memory> Frame<'_, S> {
    /// A frame that is half built has old words where its slots will be.
    fn slot(&self, slot: u64) -> Option<u64> {
        let address = self.native.fp.checked_sub(8 * slot)?;
        (address >= self.native.sp).then(|| self.stack.u64(address))?
    }

    /// The word that points to its closure, if it is a frame of JavaScript's.
    pub fn closure(&self) -> Option<u64> {
        let is_pointer = |word: &u64| address_of(*word).is_some();
        self.slot(CONTEXT_OR_MARKER).filter(is_pointer)?;
        self.slot(CLOSURE).filter(is_pointer)
    }

    fn marker(&self) -> Option<u64> {
        self.slot(CONTEXT_OR_MARKER).filter(|&word| is_marker(word))
    }

    /// Whether its slots look like those of a frame of V8's.
    pub fn may_be_v8s(&self) -> bool {
        self.closure().or(self.marker()).is_some()
    }
}

/// Whether `word` may be what a frame that is not JavaScript's has just below its frame pointer.
pub fn is_marker(word: u64) -> bool {
    word.is_multiple_of(2) && (2..=LAST_MARKER).contains(&word)
}

/// What runs in a frame.
#[derive(Clone, Copy)]
pub enum Site {
    /// A function, and those that were inlined into it.
    Function(Running),
    /// Code that is no function's.
    Stub(Stub),
}

/// Code of V8's that has no name to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stub {
    /// One of V8's builtins, in the copy that it keeps near generated code, or a wrapper.
    Builtin,
    /// A compiled regular expression.
    RegExp,
    /// A function of a WebAssembly module.
    WebAssembly,
    /// A function whose objects had moved or died when they were read.
    Lost,
}

impl Stub {
    /// What stacks call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Builtin => "[V8 builtin]",
            Self::RegExp => "[RegExp]",
            Self::WebAssembly => "[WebAssembly]",
            Self::Lost => "[unknown JavaScript]",
        }
    }
}

/// A function, and how far it has got.
#[derive(Clone, Copy)]
pub struct Running {
    function: u64,
    place: Place,
    /// Stands for the function.
    pub identity: u64,
    /// Equal keys mean equal calls, wherever objects have moved and whatever has taken their place.
    pub key: u64,
}

#[derive(Clone, Copy)]
enum Place {
    Bytecode {
        bytecode: u64,
        offset: u32,
    },
    Code {
        code: Code,
        offset: u32,
    },
    /// Somewhere in its machine code.
    Unknown,
}

impl Running {
    /// Whether machine code runs, and not the interpreter.
    pub fn is_compiled(&self) -> bool {
        !matches!(self.place, Place::Bytecode { .. })
    }

    /// Whether the code or the bytecode that it runs was found.
    pub fn has_place(&self) -> bool {
        !matches!(self.place, Place::Unknown)
    }

    /// Whether it may stand for more than one call.
    pub fn may_inline(&self) -> bool {
        matches!(self.place, Place::Code { code, .. } if code.compiler != Compiler::Baseline)
    }
}

impl<M: Memory> Heap<'_, M> {
    /// What runs in `frame`, innermost first. There are two if code was interrupted that has no
    /// frame of its own, so that following its frame pointer passed over its caller.
    pub fn sites(&self, frame: &Frame<impl Memory>) -> [Option<Site>; 2] {
        if frame.interrupted.is_none() || frame.marker() == Some(WEBASSEMBLY_MARKER) {
            match frame.marker() {
                _ if !frame.is_generated && frame.closure().is_none() => return [None, None],
                Some(WEBASSEMBLY_MARKER) => return [Some(Site::Stub(Stub::WebAssembly)), None],
                _ => {}
            }
        }
        let code = frame.is_generated.then(|| self.code_of(frame)).flatten();
        let own = match code.map(|code| (code, code.compiler)) {
            Some((_, Compiler::RegExp)) => Some(Site::Stub(Stub::RegExp)),
            None | Some((_, Compiler::Other)) => None,
            Some((code, _)) => Some(
                (self.compiled(code, frame.native.pc, frame))
                    .map_or(Site::Stub(Stub::Lost), Site::Function),
            ),
        };
        let is_passed_over =
            frame.is_last_with_fp && (own.is_none() || frame.interrupted.is_some());
        let framed = is_passed_over.then(|| self.framed(frame, own)).flatten();
        let is_v8 = code.is_some() || framed.is_some() || frame.marker().is_some();
        match (own, framed) {
            (None, None) if frame.is_generated && is_v8 => [Some(Site::Stub(Stub::Builtin)), None],
            (None, framed) => [framed, None],
            (own, framed) => [own, framed],
        }
    }

    /// The code of a generated frame, unless that is the copy of the builtins.
    fn code_of(&self, frame: &Frame<impl Memory>) -> Option<Code> {
        let (address, known) = (frame.native.pc.wrapping_sub(1), &self.caches.code_starts);
        let no_code = hash(&[address, 0]);
        if known.get(no_code).is_some() {
            return None;
        }
        let code = self.code_at(address);
        // In the midst of a collection, code on a page of code may be missed for a moment.
        if code.is_none() && frame.is_current && self.code_area(address).is_none() {
            known.set(no_code, 0);
        }
        code
    }

    fn running(&self, function: &Function, place: Place) -> Running {
        let identity = self.identity(function);
        let key = match place {
            Place::Bytecode { bytecode, offset } => hash(&[identity, bytecode, offset.into()]),
            Place::Code { code, offset } => {
                let size = u64::from(code.size) << 32 | u64::from(offset);
                hash(&[identity, code.start, code.data, size])
            }
            Place::Unknown => identity,
        };
        Running {
            function: function.pointer(),
            place,
            identity,
            key,
        }
    }

    /// The function whose `code` runs up to `pc`.
    fn compiled(&self, code: Code, pc: u64, frame: &Frame<impl Memory>) -> Option<Running> {
        let function = match code.compiler {
            Compiler::Baseline => self.function_running(code.data, frame)?,
            Compiler::Maglev | Compiler::TurboFan => {
                self.optimised_function(self.deoptimization_data(&code)?)?
            }
            Compiler::RegExp | Compiler::Other => return None,
        };
        let offset = pc.wrapping_sub(code.start) as u32;
        Some(self.running(&function, Place::Code { code, offset }))
    }

    /// The function of `bytecode`, which does not point back to it. If the thread has run on, the
    /// closure in the frame may have been overwritten, so there are other ways, and each is checked.
    fn function_running(&self, bytecode: u64, frame: &Frame<impl Memory>) -> Option<Function> {
        let (known, key) = (&self.caches.functions, hash(&[bytecode]));
        let runs = |function: &Function| self.runs(function, bytecode);
        let by_closure = frame.closure().and_then(|it| self.function_of_closure(it));
        if frame.is_current {
            return by_closure.filter(runs);
        }
        let by_feedback = || self.function_of_feedback(frame.slot(self.layout.feedback_slot)?);
        let function = (by_closure.filter(runs))
            .or_else(|| self.function(known.get(key)?).filter(runs))
            .or_else(|| by_feedback().filter(runs))
            .or_else(|| self.function_around(bytecode))?;
        known.set(key, function.pointer());
        Some(function)
    }

    /// The function whose frame lies at the frame pointer, unless that is `own`, which runs at
    /// the program counter.
    fn framed(&self, frame: &Frame<impl Memory>, own: Option<Site>) -> Option<Site> {
        let closure = frame.closure()?;
        let by_closure = self.function_of_closure(closure);
        if let Some(Site::Function(own)) = own
            && by_closure.is_none_or(|function| function.pointer() == own.function)
        {
            return None;
        }
        // Optimised code leaves in this slot whatever an earlier frame had there.
        let bytecode = frame.slot(BYTECODE).unwrap_or(0);
        if let Some(function) = &by_closure {
            if let Some(caller) = self.caller_of_frameless(frame, function) {
                return Some(Site::Function(caller));
            }
            if self.runs(function, bytecode) {
                if !frame.is_current {
                    (self.caches.functions).set(hash(&[bytecode]), function.pointer());
                }
                let place = self.interpreted_place(frame, bytecode);
                return Some(Site::Function(
                    self.running(function, place.unwrap_or(Place::Unknown)),
                ));
            }
            if frame.is_current || !self.may_be_young(closure) {
                return Some(Site::Function(self.running(function, Place::Unknown)));
            }
        }
        (own.is_none() && !frame.is_current).then_some(())?;
        let is_interpreted = frame.interrupted.is_none() || self.interprets(frame);
        let place = is_interpreted.then(|| self.interpreted_place(frame, bytecode));
        // Each `await` resumes through a new closure of a builtin, which needs no name of ours.
        if place.flatten().is_none() && by_closure.is_some_and(|it| self.is_builtin(&it)) {
            return frame.is_generated.then_some(Site::Stub(Stub::Builtin));
        }
        let found = place
            .flatten()
            .and_then(|place| Some(self.running(&self.function_running(bytecode, frame)?, place)));
        Some(found.map_or(Site::Stub(Stub::Lost), Site::Function))
    }

    /// Whether the interpreter's register agrees with an interrupted frame.
    fn interprets(&self, frame: &Frame<impl Memory>) -> bool {
        (frame.interrupted).is_some_and(|it| Some(it.bytecode) == frame.slot(BYTECODE))
    }

    /// The place in `bytecode` of a frame that looks like the interpreter's.
    fn interpreted_place(&self, frame: &Frame<impl Memory>, bytecode: u64) -> Option<Place> {
        let saved = small_integer(frame.slot(BYTECODE_OFFSET)?)?;
        let length = self.object::<16>(bytecode, Kind::Bytecode)?.count(8)?;
        // Offsets count from the pointer, and one less than the first stands for the entry.
        let within = |offset: u64| {
            let from_entry = offset.checked_sub(self.layout.bytecode.header - 2)?;
            (from_entry <= length.into()).then(|| (from_entry as u32).saturating_sub(1))
        };
        let in_register = frame.interrupted.filter(|_| self.interprets(frame));
        let offset = (in_register.and_then(|it| within(it.bytecode_offset)))
            .or_else(|| within(u64::try_from(saved).ok()?))?;
        Some(Place::Bytecode { bytecode, offset })
    }

    /// Where the code of `function` called what was interrupted, if that has pushed next to nothing.
    fn caller_of_frameless(
        &self,
        frame: &Frame<impl Memory>,
        function: &Function,
    ) -> Option<Running> {
        (!frame.is_current).then_some(())?;
        let pushed = |index: u64| frame.stack.field(frame.native.sp, 8 * index).unwrap_or(0);
        let return_addresses = [frame.interrupted?.link, pushed(0), pushed(1)];
        let is_elsewhere = |word: &u64| word.abs_diff(frame.native.sp) > 1 << 20;
        let words = return_addresses.into_iter().filter(is_elsewhere);
        words
            .filter(|word| (1 << 16..1 << 48).contains(word))
            .find_map(|pc| {
                let caller = self.compiled(self.code_at(pc - 1)?, pc, frame)?;
                (caller.function == function.pointer()).then_some(caller)
            })
    }

    /// The calls that `running` stands for. Where its place cannot be told, that is the function alone.
    pub fn calls(&self, running: &Running) -> Calls {
        let alone = |position| Calls::of(running.function, position);
        match running.place {
            Place::Unknown => alone(None),
            Place::Bytecode { bytecode, offset } => {
                let bytecode = self.bytecode_in(bytecode);
                alone(bytecode.and_then(|it| self.bytecode_position(&it, offset)))
            }
            Place::Code { code, offset } => {
                let within = offset.saturating_sub(1);
                let calls = match code.compiler {
                    Compiler::Baseline => return alone(self.baseline_position(&code, within)),
                    Compiler::Maglev => self.maglev_calls(&code, offset),
                    _ => self.turbofan_calls(&code, running.function, offset),
                };
                calls.unwrap_or_else(|| alone(None))
            }
        }
    }
}
