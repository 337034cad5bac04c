//! CPython: the arenas of its small-object allocator, its threads' frame stacks, and their frames.
//!
//! Objects above 512 bytes come from malloc, and stay in the `heap` rows.

mod arenas;
mod census;
pub(crate) mod classes;
pub(crate) mod collector;
mod frames;
mod interpreters;
pub(crate) mod locals;
mod names;
pub(crate) mod objects;
mod pool_blocks;
mod types;

pub(crate) use frames::origin;
pub use frames::{RUNTIME, Reader, Stack, UNKNOWN};

use crate::{Overhead, Sink};
use arenas::Arena;
use census::TypeCensus;
use ptally_frames::python::{POOL_HEADER, Version};
use ptally_process::{Address, AddressRange, How, Module, Process, Remedy, Runs};

/// A process, as the layouts that are shared with the agent read it.
struct Structures<'a>(&'a Process<'a>);

impl ptally_frames::Memory for Structures<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.0.read(Address(address), into)
    }
}

pub(crate) fn claim(process: &Process, sink: &mut dyn Sink) {
    let Some((module, type_of_types)) = crate::exporter(process, &["libpython"], "PyType_Type")
    else {
        return;
    };
    let (_, states) = interpreters_in(process, module);
    for stack in states.iter().flat_map(|state| &state.frame_stacks) {
        sink.counted(stack.clone(), "runtime/python/frames", "Python frames");
    }
    let arenas = arenas::find(process, module, &states);
    if arenas.is_empty() {
        return note_no_arenas(process, sink, module);
    }
    let unsplit = "runtime/python/arenas/unsplit";
    let owner = sink.owner(unsplit, "Python arena", How::Counted);
    for arena in &arenas {
        sink.claim(arena.range.clone(), owner);
    }
    if !process.wants_blocks() {
        return;
    }
    let in_arenas: Runs = arenas.iter().map(|arena| arena.range.clone()).collect();
    let mut census = TypeCensus::new(process, type_of_types, in_arenas);
    let mut usage = Usage::default();
    for arena in &arenas {
        let (used, free) = (usage.used, usage.free_blocks + usage.free_pools);
        usage.add(process, arena, &mut census);
        sink.arena(crate::Arena {
            range: arena.range.clone(),
            used: usage.used - used,
            free: usage.free_blocks + usage.free_pools - free,
        });
    }
    for (row, bytes) in [
        ("used", usage.used),
        ("headers", usage.headers),
        ("free/blocks", usage.free_blocks),
        ("free/pools", usage.free_pools),
    ] {
        let path = format!("runtime/python/arenas/{row}");
        sink.carve(owner, &path, bytes, How::Counted);
    }
    sink.census("runtime/python/arenas/used", census.finish());
    let free = usage.free_blocks + usage.free_pools;
    // Arenas that are mostly full are in ordinary use.
    if free > usage.used / 4 {
        let text = "is free but resident in CPython's arenas, which go back only when wholly empty";
        let remedy = "do the work that makes the short-lived objects in a child process, or make \
                      the long-lived ones before or after it";
        let (rows, remedy) = (
            ["runtime/python/arenas/free"],
            Remedy::new(remedy).saving(free),
        );
        sink.finding(Overhead::FreeHeap, free, &rows, text, remedy);
    }
}

fn interpreters_in(
    process: &Process,
    module: &Module,
) -> (Option<Version>, Vec<interpreters::Interpreter>) {
    let symbol = |name: &std::ffi::CStr| Some(process.symbol_in(module, name.to_str().ok()?)?.0);
    let version = Version::of(&Structures(process), symbol);
    let states = version.and_then(|version| interpreters::find(process, module, version));
    (version, states.unwrap_or_default())
}

fn note_no_arenas(process: &Process, sink: &mut dyn Sink, module: &Module) {
    if process.variable("PYTHONMALLOC").is_some_and(|name| {
        !matches!(&*name, "" | "default" | "debug") && !name.starts_with("pymalloc")
    }) {
        sink.note("PYTHONMALLOC turns CPython's arenas off, so its objects are in the heap rows");
    } else if interpreters::is_free_threaded(process, module) {
        sink.note(
            "this CPython is free-threaded and has no arenas, so its objects are in the heap rows",
        );
    } else {
        let cause = process.obstacle("no table is laid out as in 3.8 to 3.14");
        sink.note_if_unexplained(&format!("CPython's arenas were not found: {cause}"));
    }
}

/// The resident bytes of arenas, by what they hold.
#[derive(Default)]
struct Usage {
    used: u64,
    /// Pool headers, and the ends of pools that are too short for a block.
    headers: u64,
    free_blocks: u64,
    free_pools: u64,
}

impl Usage {
    fn add(&mut self, process: &Process, arena: &Arena, census: &mut TypeCensus) {
        let resident = |range| process.resident_bytes(range);
        self.free_pools += resident(arena.range.clone()) - resident(arena.pools.clone());
        for start in arena.pools.clone().every(arena.pool_size) {
            // A pool that is swapped out or torn stays unsplit.
            let Some(pool) = arena.pool_at(process, start) else {
                continue;
            };
            let mut left = resident(start..start + arena.pool_size);
            let mut take = |bytes: u64| {
                let taken = bytes.min(left);
                left -= taken;
                taken
            };
            if pool.in_use == 0 {
                self.free_pools += take(arena.pool_size);
                continue;
            }
            self.used += take(pool.in_use * pool.block_size);
            self.headers += take(POOL_HEADER + (arena.pool_size - POOL_HEADER) % pool.block_size);
            self.free_blocks += take(arena.pool_size);
            census.add(start, &pool);
        }
    }
}
