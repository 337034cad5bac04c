//! The interpreters and threads of CPython, from `_PyRuntime`.

use super::Structures;
use ptally_frames::python::{Interpreters, Version};
use ptally_process::{Address, Module, Process, WORD};
use std::ops::Range;

/// The part of a thread's state that holds its frame stack.
const THREAD_WORDS: usize = 44;

pub(super) struct Interpreter {
    /// The part of its state that holds or points to its allocator's. Empty before 3.12.
    pub allocator_area: Range<Address>,
    /// The mappings that its threads keep Python frames in.
    pub frame_stacks: Vec<Range<Address>>,
}

/// Whether this is a build without the GIL, as the table for debuggers says.
pub(super) fn is_free_threaded(process: &Process, module: &Module) -> bool {
    let runtime = process.symbol_in(module, "_PyRuntime");
    runtime.is_some_and(|at| Interpreters::are_free_threaded(&Structures(process), at.0))
}

pub(super) fn find(
    process: &Process,
    module: &Module,
    version: Version,
) -> Option<Vec<Interpreter>> {
    const MOST_INTERPRETERS: usize = 4096;
    let runtime = process.symbol_in(module, "_PyRuntime")?;
    let offsets = Interpreters::of(&Structures(process), runtime.0, version)?;
    let first = process.pointer(runtime.checked_add(offsets.first)?);
    let read = |state: Address| {
        let threads = process.list(
            process.pointer(state + offsets.first_thread),
            Interpreters::NEXT_THREAD,
        );
        let threads = threads.take_while(|&t| {
            process.address(t + Interpreters::INTERPRETER_OF_THREAD) == Some(state)
        });
        Interpreter {
            allocator_area: state..state + offsets.allocator_within,
            frame_stacks: threads.flat_map(|t| frame_stack(process, t)).collect(),
        }
    };
    let states = process.list(first, offsets.next);
    Some(states.take(MOST_INTERPRETERS).map(read).collect())
}

/// A thread holds its newest chunk, the top and the limit side by side. Each chunk starts with
/// the chunk before it and its own size, which must lead to that limit.
fn frame_stack(process: &Process, thread: Address) -> Vec<Range<Address>> {
    let chunk_at = |start: Address| process.mmapped(start, process.u64(start.checked_add(WORD)?)?);
    let words = process.record(thread).unwrap_or([0; THREAD_WORDS]);
    let newest = words.windows(3).find_map(|fields| {
        let [start, top, limit] = [0, 1, 2].map(|index| Address(fields[index]));
        let is_ordered = start < top && top <= limit && start.is_aligned(process.page_size());
        (is_ordered && chunk_at(start)?.end == limit).then_some(start)
    });
    process.list(newest, 0).map_while(chunk_at).collect()
}
