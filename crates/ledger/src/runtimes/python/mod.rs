//! CPython: the arenas of its small-object allocator, and its threads' frame stacks.
//!
//! Objects above 512 bytes come from malloc, and stay in the `heap` rows.

mod arenas;
mod census;
mod interpreters;

use crate::{Claims, How, Process, Runs};
use arenas::{Arena, POOL_HEADER};
use census::TypeCensus;

/// `PY_VERSION_HEX` of the release that first exported it.
const FIRST_EXPORTED_VERSION: u32 = 0x030b_0000;

pub(super) fn claim(process: &Process, claims: &mut Claims) {
    let Some((module, type_of_types)) = process.runtime(&["libpython"], "PyType_Type") else {
        return;
    };
    let version = process.symbol_in(module, "Py_Version");
    let version = version.and_then(|at| process.u32(at));
    let states = version
        .filter(|&version| version >= FIRST_EXPORTED_VERSION)
        .and_then(|version| interpreters::find(process, module, version))
        .unwrap_or_default();
    for stack in states.iter().flat_map(|state| &state.frame_stacks) {
        claims.counted(stack.clone(), "runtime/python/frames", "Python frames");
    }
    let arenas = arenas::find(process, module, &states);
    if arenas.is_empty() {
        return claims.note(
            "CPython's arenas were not found (PYTHONMALLOC, a free-threaded build or an unknown \
             version), so its objects are not told apart from other memory",
        );
    }
    let unsplit = "runtime/python/arenas/unsplit";
    let owner = claims.owner(unsplit, "Python arena", How::Counted);
    for arena in &arenas {
        claims.claim(arena.range.clone(), owner);
    }
    if !process.wants_blocks() {
        return;
    }
    let in_arenas: Runs = arenas.iter().map(|arena| arena.range.clone()).collect();
    let mut census = TypeCensus::new(process, type_of_types, in_arenas);
    let mut usage = Usage::default();
    for arena in &arenas {
        usage.add(process, arena, &mut census);
    }
    for (row, bytes) in [
        ("used", usage.used),
        ("headers", usage.headers),
        ("free/blocks", usage.free_blocks),
        ("free/pools", usage.free_pools),
    ] {
        let path = format!("runtime/python/arenas/{row}");
        claims.carve(owner, &path, bytes, How::Counted);
    }
    claims.census(census.finish());
    claims.finding(
        usage.free_blocks + usage.free_pools,
        "is free but resident in CPython's arenas, which go back only when wholly empty",
        "Python reuses it for small objects; to get it back, keep long-lived objects from being \
         made among short-lived ones, or do the work in a child process",
    );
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
        for start in arena.pools.clone().step_by(arena.pool_size as usize) {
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
            census.add(&pool);
        }
    }
}
