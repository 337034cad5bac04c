//! Finds pymalloc's table of arenas, which no symbol names.
//!
//! Every pool stores the index of its arena in that table. A record is believed only if the first
//! pool it points to gives the record's own index back.

use super::interpreters::Interpreter;
use ptally_frames::python::{POOL_SIZES, PoolHeader};
use ptally_process::{Address, Module, Process, WORD};
use std::ops::Range;

/// The size of `struct arena_object`.
const RECORD: u64 = 48;
const POOLS_IN_ARENA: Range<u64> = 63..513;
/// The table's length is not known, so it ends after this many records that are not ones.
const MISSES_ALLOWED: usize = 4;
/// How many unused records may precede the first arena of a table.
const MOST_FREED_FIRST: u64 = 4096;
/// The main interpreter's allocator lies this near the start of `_PyRuntime`.
const LARGEST_RUNTIME: u64 = 128 << 10;
const MOST_ARENAS: u64 = 1 << 22;
/// Where the table's pointer is in `struct _obmalloc_state`: after 64 pointers to pools.
const TABLE_IN_STATE: u64 = 64 * WORD;

pub(super) struct Arena {
    index: u64,
    pub range: Range<Address>,
    /// The pools that have been put to use so far.
    pub pools: Range<Address>,
    pub pool_size: u64,
}

/// The arenas of all interpreters, in ascending order.
pub(super) fn find(process: &Process, module: &Module, states: &[Interpreter]) -> Vec<Arena> {
    let is_table = |&table: &Address| {
        // The first arenas may have been freed. One unused record ends their list, and has no link.
        let in_use = (0..MOST_FREED_FIRST).filter(|&index| !is_unused(process, table, index));
        let has_address = |&index: &u64| process.u64(table + index * RECORD) != Some(0);
        table.is_aligned(WORD)
            && process.is_anonymous(table)
            && (in_use.take(2).find(has_address))
                .is_some_and(|index| Arena::read(process, table, index).is_some())
    };
    // 3.12 keeps the allocator's state inside the interpreter's, and later versions point to it.
    let table_of = |state: &Interpreter| {
        let words = process.resident_words(state.allocator_area.clone());
        let mut words = words
            .map(|(_, word)| word)
            .filter(|&word| word.is_plausible());
        words.find_map(|word| {
            let behind = || process.pointer(word + TABLE_IN_STATE).filter(is_table);
            Some(word).filter(is_table).or_else(behind)
        })
    };
    let mut tables: Vec<Address> = states.iter().filter_map(table_of).collect();
    if tables.is_empty() {
        tables.extend(process.bss_words(module).map(|(_, w)| w).find(is_table));
    }
    // Once its interpreter has shut down, 3.12 still has the state, among its initialised data.
    if tables.is_empty()
        && let Some(runtime) = process.symbol_in(module, "_PyRuntime")
    {
        let words = process.resident_words(runtime..runtime.saturating_add(LARGEST_RUNTIME));
        tables.extend(words.map(|(_, word)| word).find(is_table));
    }
    tables.sort_unstable();
    tables.dedup();
    let mut arenas: Vec<Arena> = tables.iter().flat_map(|&t| walk(process, t)).collect();
    arenas.sort_unstable_by_key(|arena| arena.range.start);
    arenas.dedup_by(|next, kept| next.range.start < kept.range.end);
    arenas
}

/// A record without an arena has a null address and links to another such record.
fn is_unused(process: &Process, table: Address, index: u64) -> bool {
    matches!(process.record(table + index * RECORD), Some([0, _, _, _, next])
        if Address(next).offset_from(table).is_some_and(|at| at % RECORD == 0 && at / RECORD < MOST_ARENAS))
}

fn walk(process: &Process, table: Address) -> Vec<Arena> {
    let mut arenas = Vec::new();
    let mut misses = 0;
    for index in 0..MOST_ARENAS {
        match Arena::read(process, table, index) {
            Some(arena) => {
                arenas.push(arena);
                misses = 0;
            }
            None if is_unused(process, table, index) => {}
            None if misses == MISSES_ALLOWED => break,
            None => misses += 1,
        }
    }
    arenas
}

impl Arena {
    fn read(process: &Process, table: Address, index: u64) -> Option<Self> {
        let [start, next_pool, counts] = process.record(table + index * RECORD)?;
        let [start, next_pool] = [start, next_pool].map(Address);
        let (free_pools, all_pools) = (counts & u64::from(u32::MAX), counts >> 32);
        (POOLS_IN_ARENA.contains(&all_pools) && free_pools <= all_pools).then_some(())?;
        POOL_SIZES.into_iter().find_map(|pool_size| {
            // An arena that starts between pool boundaries loses one pool.
            let lost = u64::from(!start.is_aligned(pool_size));
            let range = process.mapped(start, (all_pools + lost) * pool_size)?;
            let pools = start.align_up(pool_size)..next_pool;
            let fits = (all_pools + lost).is_power_of_two()
                && (pools.start..=range.end).contains(&next_pool)
                && next_pool.is_aligned(pool_size);
            let arena = Self {
                index,
                range,
                pools,
                pool_size,
            };
            // Reading a swapped pool would bring it back, so there the record must do alone.
            let is_swapped = || process.u8(arena.pools.start).is_none() && index > 0;
            (fits && (arena.pool_at(process, arena.pools.start).is_some() || is_swapped()))
                .then_some(arena)
        })
    }

    /// The pool at `start`, if its header is sound and names this arena.
    pub fn pool_at(&self, process: &Process, start: Address) -> Option<PoolHeader> {
        PoolHeader::parse(process.record(start)?, self.pool_size)
            .filter(|pool| pool.arena == self.index)
    }
}
