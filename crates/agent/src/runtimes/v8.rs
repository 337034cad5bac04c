//! V8's frames. Its collector moves nothing of a thread's while that thread is in the agent.

use super::found::Found;
use super::memory::Guarded;
use super::merger::Natives;
use crate::elf;
use crate::session::Session;
use crate::unwind::rule::{Base, Rule};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicUsize};
use ptally_frames::v8::{
    Caches, Call, Frame, Heap, Interrupted, Layout, MAJOR_VERSION, Running, Site, Stub, Table,
    hash, push_all,
};
use ptally_frames::{Memory, Names};
use ptally_wire::{Language, Limitation, Source};

static LAYOUT: AtomicPtr<Layout> = AtomicPtr::new(core::ptr::null_mut());
/// The address of the version that was last looked at, known or not.
static VERSION: AtomicUsize = AtomicUsize::new(0);

/// What a thread remembers. All zeroes is nothing.
pub struct State {
    caches: Caches,
    /// By a place in optimised code, how many calls it lies in.
    depths: Table<512>,
}

fn layout() -> Option<&'static Layout> {
    // SAFETY: it is null, or a reference to a constant.
    unsafe { LAYOUT.load(Relaxed).as_ref() }
}

pub fn is_present() -> bool {
    layout().is_some()
}

/// Follows the loader's list.
pub fn look(session: Session) {
    let found = elf::links().find_map(|link| Some((link, link.symbol(MAJOR_VERSION)?)));
    let version = found.map_or(0, |(_, version)| version);
    if VERSION.swap(version, Relaxed) == version {
        return;
    }
    let layout = found.and_then(|(link, _)| {
        let memory = Guarded::default();
        Layout::find(|name| memory.u32(link.symbol(name)? as u64))
    });
    if found.is_some() && layout.is_none() {
        session.send_limitation(Limitation::UnknownV8);
    }
    let layout = layout.map_or(core::ptr::null(), core::ptr::from_ref);
    LAYOUT.store(layout.cast_mut(), Relaxed);
}

/// Adds this thread's frames to `found`. Returns whether its stack has any code of V8's, where
/// equal return addresses do not mean equal functions.
pub fn frames(
    natives: Natives,
    rule_for: impl Fn(usize) -> Rule,
    (memory, state): (&Guarded, &State),
    found: &mut Found,
) -> bool {
    let Some(layout) = layout() else {
        return false;
    };
    let heap = Heap {
        memory,
        layout,
        caches: &state.caches,
    };
    let mut has_any = false;
    for index in (0..natives.count()).rev() {
        let native = natives.get(index);
        let rule = rule_for(native.pc as usize);
        if rule.base != Base::Guess {
            continue;
        }
        has_any = true;
        let frame = Frame {
            native,
            stack: memory,
            is_generated: rule == Rule::GUESS,
            is_last_with_fp: true,
            // Only a timer's signal takes a stack that ends in V8's own code.
            interrupted: (index + 1 == natives.count()).then(Interrupted::default),
            is_current: true,
        };
        for site in heap.sites(&frame).into_iter().flatten() {
            match site {
                Site::Function(running) => add_calls(&heap, state, &running, index, found),
                // These keep their addresses, by which a perf map can still name them.
                Site::Stub(Stub::RegExp | Stub::WebAssembly) => {}
                Site::Stub(stub) => found.add(Some(index), stub as u64, |names| {
                    names.function.clear();
                    names.file.clear();
                    push_all(&mut names.function, stub.name());
                    Some(source(None, true, true))
                }),
            }
        }
    }
    has_any
}

fn source(line: Option<u32>, is_built_in: bool, is_compiled: bool) -> Source {
    Source {
        language: Language::JavaScript,
        line: line.unwrap_or(0),
        is_built_in,
        is_compiled,
    }
}

fn add_calls(
    heap: &Heap<Guarded>,
    state: &State,
    running: &Running,
    index: usize,
    found: &mut Found,
) {
    let (mut calls, mut place) = (None, running.key);
    let known = match running.may_inline() {
        true => state.depths.get(running.key),
        false => Some(1),
    };
    let depth = known.unwrap_or_else(|| {
        let found = calls.insert(heap.calls(running)).as_slice();
        // A place that cannot be told now may be told the next time, or in code that takes its room.
        match found.iter().all(Call::is_placed) {
            true => state.depths.set(running.key, found.len() as u64),
            false => place = !place,
        }
        found.len() as u64
    });
    for level in 0..depth {
        let key = hash(&[place, level]);
        found.add(Some(index), key, |Names { function, file }| {
            let calls = calls.get_or_insert_with(|| heap.calls(running));
            let told = heap.describe(*calls.as_slice().get(level as usize)?, function, file)?;
            Some(source(told.line, told.is_builtin, running.is_compiled()))
        });
    }
}
