//! The variables of the Python functions that each thread is in.

use super::Structures;
use super::objects::PythonHeap;
use ptally_frames::Memory;
use ptally_frames::python::{Interpreters, Step};
use ptally_process::pthreads::State;
use ptally_process::{Address, Tid, WORD};
use std::ops::Range;

/// Bounds what a damaged list of frames can make us read, for all threads together.
const MOST_STEPS: usize = 1 << 18;
const MOST_VARIABLES: usize = 1 << 20;
/// From 3.14 a reference may have flags in its low bits.
const ALIGNMENT: u64 = 4;

/// What one thread's Python code holds.
#[derive(Default)]
pub struct Locals {
    /// The thread, if it was found.
    pub thread: Option<Tid>,
    /// Its state and its interpreter's. They lead to all that Python has, and hold little of it.
    pub states: Vec<Address>,
    /// Each variable that is set, as `function.name`, with its object. The outermost come first.
    pub variables: Vec<(String, Address)>,
    /// The mappings with its frames, which also hold values that have no name.
    pub frame_stacks: Vec<Range<Address>>,
}

impl PythonHeap<'_> {
    /// Those of each thread.
    pub fn locals(&mut self) -> Vec<Locals> {
        let process = self.process;
        let Ok(python) = super::frames::python_in(process) else {
            return Vec::new();
        };
        let memory = &Structures(process);
        let (mut all, mut steps_left, mut variables_left) =
            (Vec::new(), MOST_STEPS, MOST_VARIABLES);
        for state in python.threads(memory) {
            let Some(mut steps) = python.steps(memory, state) else {
                continue;
            };
            let interpreter = memory.field(state, Interpreters::INTERPRETER_OF_THREAD);
            let own = python.thread_id(memory, state).map(Address);
            let mut descriptors = process.thread_descriptors().iter();
            let thread = descriptors.find_map(|descriptor| match descriptor.state {
                State::Alive(id) => descriptor.extent().contains(&own?).then_some(id),
                _ => None,
            });
            let mut locals = Locals {
                thread,
                states: [state]
                    .into_iter()
                    .chain(interpreter)
                    .map(Address)
                    .collect(),
                ..Locals::default()
            };
            while let (frame, Some(step), 1..) = (steps.next_frame(), steps.next(), steps_left) {
                steps_left -= 1;
                let Step::Call(call) = step else { continue };
                let Some([function, names, values]) = python
                    .variables(memory, frame, call)
                    .map(|all| all.map(Address))
                else {
                    continue;
                };
                let stack = self
                    .frame_stacks
                    .extract_if(.., |stack| stack.contains(&Address(frame)));
                locals.frame_stacks.extend(stack);
                let function = self.text(function).map_or_else(String::new, |text| text.0);
                for (index, name) in (0..)
                    .zip(self.tuple(names).unwrap_or_default())
                    .take(variables_left)
                {
                    variables_left -= 1;
                    let value = process.pointer(values.saturating_add(index * WORD));
                    if let Some((value, (name, _))) = value.zip(self.name(name)) {
                        (locals.variables)
                            .push((format!("{function}.{name}"), value.align_down(ALIGNMENT)));
                    }
                }
            }
            locals.variables.reverse();
            all.push(locals);
        }
        all
    }
}
