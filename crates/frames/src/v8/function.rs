//! Functions: what tells one from another, and their names, files and lines.

use super::heap::{Heap, Object, address_of, hash, small_integer};
use super::layout::Kind;
use crate::{Memory, Text};

/// The fields of a script, which are the same in every known release.
mod script {
    pub const SOURCE: usize = 8;
    pub const NAME: usize = 16;
    pub const LINE_OFFSET: usize = 24;
    pub const ID: usize = 64;
    pub const EVALUATED_BY: usize = 72;
    pub const FUNCTIONS: usize = 88;
    pub const SOURCE_URL: usize = 112;
    pub const BYTES: usize = 120;
}

/// A `SharedFunctionInfo`.
pub(super) type Function = Object<64>;
type Script = Object<{ script::BYTES }>;

/// A place in a function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Call {
    /// Points to the function.
    pub(super) function: u64,
    /// How many characters of the script come before the place, if that is known.
    pub(super) position: Option<u32>,
}

impl Call {
    /// Whether its place in the function is known.
    pub fn is_placed(&self) -> bool {
        self.position.is_some()
    }
}

/// What [`Heap::describe`] finds beside names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Description {
    /// The line that runs, or else the one on which the function starts.
    pub line: Option<u32>,
    /// Whether the function is V8's own, and has no file.
    pub is_builtin: bool,
}

/// What a function's `ScopeInfo` tells of it.
#[derive(Default)]
struct Scope {
    /// Words that may point to its name, the better one first.
    names: [u64; 2],
    start: u32,
}

impl<M: Memory> Heap<'_, M> {
    pub(super) fn function(&self, pointer: u64) -> Option<Function> {
        self.object(pointer, Kind::SharedInfo)
    }

    /// The function of a closure. A closure that has moved leaves this field behind.
    pub(super) fn function_of_closure(&self, closure: u64) -> Option<Function> {
        let closure = address_of(closure)?;
        self.function(self.memory.field(closure, self.layout.closure_shared)?)
    }

    pub(super) fn function_of_feedback(&self, vector: u64) -> Option<Function> {
        self.function(self.object::<32>(vector, Kind::FeedbackVector)?.word(24))
    }

    pub(super) fn is_builtin(&self, function: &Function) -> bool {
        function.count(self.layout.shared.builtin).is_some()
    }

    /// The bytecode that `data` is, or that it holds as baseline code or as interpreter data.
    pub(super) fn bytecode_in(&self, mut data: u64) -> Option<Object<40>> {
        for _ in 0..3 {
            let object = self.any::<40>(data)?;
            data = match object.word(0) {
                map if self.is(map, Kind::Bytecode) => return Some(object),
                map if self.is(map, Kind::Code) => object.word(self.layout.code.data),
                map if self.is(map, Kind::InterpreterData) => object.word(8),
                _ => return None,
            };
        }
        None
    }

    /// The bytecode of a function, unless it has been flushed.
    pub(super) fn bytecode_of(&self, function: &Function) -> Option<Object<40>> {
        self.bytecode_in(function.word(8))
    }

    /// Whether `bytecode` points to the bytecode of `function`.
    pub(super) fn runs(&self, function: &Function, bytecode: u64) -> bool {
        function.word(8) == bytecode
            || (self.bytecode_of(function)).is_some_and(|own| own.pointer() == bytecode)
    }

    /// Searches for the function of `bytecode` by one that it defines. A script lists its functions
    /// in the order of its text, so the outer one is the script's first or comes a little earlier.
    pub(super) fn function_around(&self, bytecode: u64) -> Option<Function> {
        const MOST_TRIED: u64 = 128;
        let array = |pointer| self.any::<16>(pointer)?.as_array();
        let own = self.bytecode_in(bytecode)?.address;
        let constants = array(self.memory.field(own, self.layout.bytecode.constants)?)?;
        let mut constants = (0..MOST_TRIED).map_while(|index| self.item(constants, index));
        let inner = constants.find_map(|constant| {
            // The functions that a script declares are in an array of their own.
            (self.function(constant)).or_else(|| self.function(self.item(array(constant)?, 0)?))
        })?;
        let functions = array(self.script_of(&inner)?.word(script::FUNCTIONS))?;
        let next = u64::from(inner.u32(self.layout.shared.literal_id));
        ((0..2).chain((next.saturating_sub(MOST_TRIED)..next).rev()))
            .filter_map(|index| self.function(self.item(functions, index)?))
            .find(|function| self.runs(function, bytecode))
    }

    fn script_of(&self, function: &Function) -> Option<Script> {
        let pointer = function.word(self.layout.shared.script);
        self.object(pointer, Kind::Script).or_else(|| {
            // In V8 11 a debugger puts its own record in between.
            let debugged = self.object::<32>(pointer, Kind::DebugInfo)?;
            self.object(debugged.word(24), Kind::Script)
        })
    }

    /// A number that stands for `function`, and for none that may later have its address.
    pub(super) fn identity(&self, function: &Function) -> u64 {
        let shared = &self.layout.shared;
        let script = self.script_of(function);
        hash(&[
            function.address,
            function.u32(shared.literal_id).into(),
            script.map_or(function.word(shared.name_or_scope), |it| script_key(&it)),
        ])
    }

    fn scope_of(&self, function: &Function) -> Option<Scope> {
        /// From this many on, the names of a scope's variables are in a table of their own.
        const MOST_INLINE_NAMES: u64 = 75;
        const SAVED_CLASS: u32 = 1 << 10;
        const FUNCTION_VARIABLE: u32 = 0b11 << 12;
        const INFERRED_NAME: u32 = 1 << 14;
        let layout = &self.layout.scope;
        let pointer = function.word(self.layout.shared.name_or_scope);
        let scope = self.object::<32>(pointer, Kind::ScopeInfo)?;
        let (flags, variables) = (scope.u32(layout.flags), u64::from(scope.count(24)?));
        if flags & 0xf != layout.function_type {
            return Some(Scope::default());
        }
        let names = if variables < MOST_INLINE_NAMES {
            variables
        } else {
            1
        };
        let mut next = layout.start.map_or(32, |at| at as u64 + 16) + 8 * (names + variables);
        let mut optional = |flag: u32, words: u64| {
            if flags & flag == 0 {
                return Some(0);
            }
            next += 8 * words;
            self.memory.field(scope.address, next - 8 * words)
        };
        optional(SAVED_CLASS, 1)?;
        let names = [optional(FUNCTION_VARIABLE, 2)?, optional(INFERRED_NAME, 1)?];
        let start =
            (self.memory).field(scope.address, layout.start.map_or(next, |at| at as u64))?;
        let start = u32::try_from(small_integer(start)?).ok()?;
        Some(Scope { names, start })
    }

    /// Writes the name and the file of the function of `call`.
    pub fn describe<const NAME: usize, const FILE: usize>(
        &self,
        call: Call,
        name: &mut Text<NAME>,
        file: &mut Text<FILE>,
    ) -> Option<Description> {
        let function = self.function(call.function)?;
        let scope = self.scope_of(&function);
        let own = [function.word(self.layout.shared.name_or_scope), 0];
        let names = scope.as_ref().map_or(own, |scope| scope.names);
        let start = scope.map(|scope| scope.start);
        if !self.write_first_of(names, name) {
            let is_top = start == Some(0);
            push_all(name, if is_top { "(top level)" } else { "(anonymous)" });
        }
        file.clear();
        let Some(script) = self.script_of(&function) else {
            return self.is_builtin(&function).then_some(Description {
                line: None,
                is_builtin: true,
            });
        };
        self.write_file(script, file);
        let line = call.position.or(start).and_then(|position| {
            let source = script.word(script::SOURCE);
            let before = self.lines_before(source, script_key(&script), position)?;
            let offset = small_integer(script.word(script::LINE_OFFSET))?;
            before.checked_add(1)?.checked_add_signed(offset)
        });
        Some(Description {
            line: line.filter(|&line| line != 0),
            is_builtin: false,
        })
    }

    /// Makes `text` the first of `strings` that is one and is not empty, if there is such a one.
    fn write_first_of<const N: usize>(&self, strings: [u64; 2], text: &mut Text<N>) -> bool {
        let is_found = strings.into_iter().any(|string| {
            text.clear();
            self.append(string, text).is_some() && !text.as_bytes().is_empty()
        });
        if !is_found {
            text.clear();
        }
        is_found
    }

    /// Code that a program made has no name, and goes by the file that made it.
    fn write_file<const N: usize>(&self, mut script: Script, file: &mut Text<N>) {
        const MOST_EVALUATIONS: usize = 4;
        let mut name = Text::<N>::default();
        for evaluations in 0..MOST_EVALUATIONS {
            let names = [script::SOURCE_URL, script::NAME].map(|field| script.word(field));
            if self.write_first_of(names, &mut name) {
                push_path(file, name.as_bytes());
                return push_all(file, if evaluations == 0 { "" } else { " (eval)" });
            }
            let maker = self.function(script.word(script::EVALUATED_BY));
            match maker.and_then(|maker| self.script_of(&maker)) {
                Some(outer) => script = outer,
                None => break,
            }
        }
        push_all(file, "<anonymous>");
    }
}

/// A number that stands for a script. Each isolate numbers its own.
fn script_key(script: &Script) -> u64 {
    hash(&[script.address, script.word(script::ID)])
}

/// Adds `characters` to `text`.
pub fn push_all<const N: usize>(text: &mut Text<N>, characters: &str) {
    characters.chars().for_each(|it| text.push(it.into()));
}

/// Adds the path that a script's `name` stands for. An ES module's is a URL.
fn push_path<const N: usize>(text: &mut Text<N>, name: &[u8]) {
    let mut decoded = [0; N];
    let path = if name.starts_with(b"data:") {
        // The rest is the module's source.
        b"data:"
    } else if let Some(mut rest) = name.strip_prefix(b"file://") {
        let digit = |digit: &u8| char::from(*digit).to_digit(16);
        let bytes = core::iter::from_fn(|| {
            let (byte, after) = match rest {
                [] | [b'?' | b'#', ..] => return None,
                [b'%', high, low, after @ ..] if digit(high).and(digit(low)).is_some() => {
                    ((digit(high)? << 4 | digit(low)?) as u8, after)
                }
                [byte, after @ ..] => (*byte, after),
            };
            rest = after;
            Some(byte)
        });
        let written = decoded.iter_mut().zip(bytes).map(|(to, byte)| *to = byte);
        let length = written.count();
        decoded.get(..length).unwrap_or_default()
    } else {
        name
    };
    for chunk in path.utf8_chunks() {
        push_all(text, chunk.valid());
        if !chunk.invalid().is_empty() {
            text.push(char::REPLACEMENT_CHARACTER.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_modules_url_becomes_its_path() {
        for (name, expected) in [
            ("file:///srv/caf%C3%A9%20a.mjs?key=1", "/srv/café a.mjs"),
            ("file:///100%/%ff%4", "/100%/\u{fffd}%4"),
            ("/srv/a%20b?.js", "/srv/a%20b?.js"),
            ("data:text/javascript,secret()", "data:"),
            ("node:fs", "node:fs"),
        ] {
            let mut text = Text::<64>::default();
            push_path(&mut text, name.as_bytes());
            assert_eq!(text.as_bytes(), expected.as_bytes());
        }
    }
}
