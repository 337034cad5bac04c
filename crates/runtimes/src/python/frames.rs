//! Reads a thread's Python frames from outside.
//!
//! They are not on the native stack, so a copy of that does not hold them. They must be read while
//! the thread still stands there, and can be placed in the native stack afterwards.

use super::Structures;
use crate::frames::{FrameReader, MachineFrame, Memory, Named, Runtime, Thread, Unreadable};
use ptally_base::{Language, Origin, Provenance};
use ptally_frames::python::{Call, Python, Step, Unsupported};
use ptally_frames::{Names, NativeFrame, NativeStack};
use ptally_process::{Process, RuntimeFrame, Tid};
use rustc_hash::FxHashMap;
use std::ffi::CStr;
use std::sync::Arc;

/// How to tell that a process has CPython.
pub const RUNTIME: Runtime = Runtime {
    libraries: &["libpython"],
    symbol: "_PyEval_EvalFrameDefault",
    open: |process| Ok(Box::new(Reader::open(process)?)),
};

/// The note for a CPython whose layout is not known.
pub const UNKNOWN: &str = "its stacks have no Python frames: those are read only from CPython 3.9 to \
    3.14, in builds with the GIL";

/// A deeper stack keeps its leaf end.
const MOST_CALLS: usize = 2048;
/// Bounds the names that are kept, for a program that compiles code without end.
const MOST_KNOWN: usize = 1 << 16;
/// The evaluator of a thread's newest frame is within this distance of its stack pointer.
const NEAR: u64 = 1 << 20;

/// Who wrote the function, by the name of its file.
pub(crate) fn origin(function: &str, file: &str) -> Origin {
    let folders = || file.split('/').rev().skip(1);
    let is_version = |folder: &str| {
        let minor = folder.strip_prefix("python3.");
        minor.is_some_and(|minor| minor.trim_end_matches('t').parse::<u8>().is_ok())
    };
    let is_standard = folders()
        .zip(folders().skip(1))
        .any(|(folder, parent)| is_version(folder) && parent.starts_with("lib"));
    // `dataclasses` and `namedtuple` compile their methods under the name that `-c` has.
    let is_generated = function.starts_with("__") || function == "<lambda>";
    let typed_in = ["<string>", "<stdin", "<python-input", "<ipython-input"];
    // An installer writes a script for each command of a package, which only calls that package.
    let is_command = ["<module>", "importlib_load_entry_point"].contains(&function)
        && folders().next() == Some("bin")
        && !file.ends_with(".py");
    match file {
        _ if is_command => Origin::Package,
        _ if folders().any(|folder| ["site-packages", "dist-packages"].contains(&folder)) => {
            Origin::Package
        }
        _ if is_standard || file.starts_with("<frozen ") => Origin::BuiltIn,
        "<string>" if is_generated => Origin::BuiltIn,
        _ if file.starts_with('<') && !typed_in.iter().any(|name| file.starts_with(name)) => {
            Origin::Package
        }
        _ => Origin::Client,
    }
}

/// A process's memory for one stack. Frames lie side by side, and share their files' names.
type Blocks<'a> = crate::blocks::Blocks<'a, 512>;

/// Reads the frames of one process image.
pub struct Reader {
    python: Python,
    /// The state that each thread had last.
    states: FxHashMap<Tid, u64>,
    /// Each with the fingerprint that its code had.
    known: FxHashMap<Call, (u64, Arc<RuntimeFrame>)>,
}

/// The Python frames that a thread had at one moment.
#[derive(Debug)]
pub struct Stack {
    python: Python,
    steps: Vec<Step>,
    /// For each call among the steps, its frame if it has one.
    frames: Vec<Option<Arc<RuntimeFrame>>>,
}

impl Reader {
    /// For the CPython in `process`.
    pub fn open(process: &Process) -> Result<Self, Unreadable> {
        Ok(Self {
            python: python_in(process)?,
            states: FxHashMap::default(),
            known: FxHashMap::default(),
        })
    }

    /// The frames of the thread `id`, whose stack pointer is `sp`, if it runs Python code.
    pub fn read(&mut self, memory: &dyn Memory, id: Tid, sp: u64) -> Option<Stack> {
        let memory = &Blocks::of(memory);
        let last = self.states.get(&id);
        let steps = match last.and_then(|&state| self.steps_near(memory, state, sp)) {
            Some(steps) => steps,
            None => {
                let states = self.states_for(memory, sp);
                let with_steps = |state| Some((state, self.steps_near(memory, state, sp)?));
                let (state, steps) = states.into_iter().find_map(with_steps)?;
                if self.states.len() >= MOST_KNOWN {
                    self.states.clear();
                }
                self.states.insert(id, state);
                steps
            }
        };
        let mut fingerprints = FxHashMap::default();
        let name = |step: &Step| match *step {
            Step::Call(call) => {
                let fingerprint = *(fingerprints.entry(call.code))
                    .or_insert_with(|| self.python.fingerprint(memory, call.code));
                Some(fingerprint.and_then(|fingerprint| self.name(memory, call, fingerprint)))
            }
            _ => None,
        };
        let frames = steps.iter().filter_map(name).collect();
        Some(Stack {
            python: self.python,
            steps,
            frames,
        })
    }

    /// The states of the thread whose stack holds `sp`. Ids would not do: a process in a container
    /// knows others than we do. A `pthread_t` lies at the top of its thread's stack, except for the
    /// first thread's, whose state is the oldest.
    fn states_for(&self, memory: &Blocks, sp: u64) -> Vec<u64> {
        let with_id = |state| Some((state, self.python.thread_id(memory, state)?));
        let all: Vec<_> = self.python.threads(memory).filter_map(with_id).collect();
        let above = all.iter().map(|&(_, id)| id).filter(|&id| id > sp).min();
        let own = above.or(all.last().map(|&(_, id)| id));
        let states = all.into_iter().filter(|&(_, id)| Some(id) == own);
        states.map(|(state, _)| state).collect()
    }

    /// The steps of `state`, if it has any and can belong to the stack that holds `sp`.
    fn steps_near(&self, memory: &Blocks, state: u64, sp: u64) -> Option<Vec<Step>> {
        /// Where the first thread's stack lies, no other's is.
        const FAR: u64 = 1 << 28;
        let steps = self.python.steps(memory, state)?.take(2 * MOST_CALLS + 1);
        let within = steps.clone().find_map(|step| match step {
            Step::Entry(within) => Some(within),
            _ => None,
        });
        let is_near = match within? {
            Some(address) => address.abs_diff(sp) < NEAR,
            None => {
                let top = self.python.thread_id(memory, state)?;
                top.wrapping_sub(sp) < 4 * NEAR || sp.saturating_sub(top) > FAR
            }
        };
        (is_near && self.python.keeps_state(memory, state)).then(|| steps.collect())
    }

    fn name(&mut self, memory: &Blocks, call: Call, fingerprint: u64) -> Option<Arc<RuntimeFrame>> {
        if let Some((_, frame)) = self.known.get(&call).filter(|known| known.0 == fingerprint) {
            return Some(Arc::clone(frame));
        }
        let mut names = Names::default();
        let line = self.python.describe(memory, call, &mut names)?;
        let [function, file] = [names.function.as_bytes(), names.file.as_bytes()]
            .map(|text| String::from_utf8_lossy(text).into_owned());
        let frame = Arc::new(RuntimeFrame {
            provenance: Provenance {
                language: Language::Python,
                origin: origin(&function, &file),
            },
            function,
            file: Some(file).filter(|file| !file.is_empty()),
            line: Some(line).filter(|&line| line > 0),
            is_compiled: false,
        });
        if self.known.len() >= MOST_KNOWN {
            self.known.clear();
        }
        self.known.insert(call, (fingerprint, Arc::clone(&frame)));
        Some(frame)
    }
}

/// The layout of the CPython in `process`.
pub(super) fn python_in(process: &Process) -> Result<Python, Unreadable> {
    let (module, _) =
        crate::exporter(process, RUNTIME.libraries, RUNTIME.symbol).ok_or(Unreadable::NotYet)?;
    // An executable that embeds Python may hold the copies of its variables that count.
    let executable = process.modules().iter().find(|one| one.is_executable());
    let symbol = |name: &CStr| {
        let mut modules = executable.into_iter().chain([module]);
        let extent = modules.find_map(|one| process.symbol_extent(one, name.to_str().ok()?))?;
        Some(extent.start.0..extent.end.0)
    };
    Python::of(&Structures(process), symbol).map_err(|cause| match cause {
        Unsupported::NotLoaded => Unreadable::NotYet,
        Unsupported::Layout => Unreadable::Unknown(UNKNOWN.to_owned()),
    })
}

impl Stack {
    /// Adds its frames to `found` as [`FrameReader::insert`] does, and returns whether they reach
    /// the thread's first. With `is_partial`, `frames` lack some at either end.
    pub fn insert(
        &self,
        frames: &[MachineFrame],
        is_partial: bool,
        is_truncated: bool,
        found: &mut Vec<(usize, Named)>,
    ) -> bool {
        let stack = NativeStack {
            frame: |index: usize| NativeFrame {
                pc: frames[index]
                    .pc
                    .wrapping_add(frames[index].is_interrupted.into()),
                sp: frames[index].sp,
                fp: frames[index].fp,
            },
            count: frames.len(),
            is_truncated,
        };
        let (before, mut named) = (found.len(), self.frames.iter());
        let steps = self.steps.iter().copied();
        let placed = self.python.place(steps, MOST_CALLS, stack, |_, native| {
            let frame = named.next().cloned().flatten();
            found.extend(frame.map(|frame| (native, Named::Function(frame))));
        });
        // A whole native stack in which no frame runs them is another thread's.
        if !placed.fits && !is_partial {
            found.truncate(before);
        }
        placed.is_whole
    }
}

impl FrameReader for Reader {
    fn insert(
        &mut self,
        frames: &[MachineFrame],
        thread: &mut Thread,
        found: &mut Vec<(usize, Named)>,
    ) {
        if thread.is_stopped
            && let Some(leaf) = frames.first()
            && let Some(stack) = self.read(thread.memory, thread.id, leaf.sp)
        {
            // Whether they reach the root is not known here, so allow for more.
            stack.insert(frames, false, true, found);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_name_tells_who_wrote_it() {
        use Origin::{BuiltIn, Client, Package};
        for (function, file, expected) in [
            ("load", "/srv/app/job.py", Client),
            ("load", "/home/me/python3.12/job.py", Client),
            ("main", "<string>", Client),
            ("<module>", "/v/bin/gunicorn", Package),
            ("<module>", "/srv/bin/job.py", Client),
            ("load", "/srv/bin/job", Client),
            ("loads", "/usr/lib/python3.11/json/__init__.py", BuiltIn),
            ("run", "/opt/conda/lib64/python3.9/threading.py", BuiltIn),
            ("_find_spec", "<frozen importlib._bootstrap>", BuiltIn),
            ("__create_fn__.<locals>.__init__", "<string>", BuiltIn),
            ("take", "/v/lib/python3.12/site-packages/a/b.py", Package),
            ("take", "/usr/lib/python3/dist-packages/six.py", Package),
            ("__init__", "<attrs generated init a.B>", Package),
        ] {
            assert_eq!(origin(function, file), expected, "{file}");
        }
    }
}
