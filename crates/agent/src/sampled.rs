//! Poisson sampling by bytes, and the set of sampled blocks that `free` consults.
//!
//! The set has two parts. A byte per page of address space answers "no" for all but about one
//! free in a hundred, in heaps of up to some gigabytes. The rest are looked up in exact tables.

use crate::session::{self, Session};
use crate::{address_limit, own_stack, ring, sys};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize, Ordering::Relaxed};
use ptally_wire::{BlockEvent, Event, Sender};

/// Draws the bytes until the next sample from an exponential distribution.
pub fn draw_gap(random: &mut u64, interval: u64) -> usize {
    // SplitMix64.
    *random = random.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mut bits = *random;
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    let uniform = (((bits ^ bits >> 31) >> 11) + 1) as f64 / (1_u64 << 53) as f64;
    // Rounding up makes the chance that n bytes hold a sample exactly 1 - exp(-n / interval).
    ((-natural_log(uniform) * interval as f64) as usize).saturating_add(1)
}

/// `core` has no logarithm. This is the series of 2 atanh((m - 1) / (m + 1)) on the mantissa.
fn natural_log(value: f64) -> f64 {
    let exponent = (value.to_bits() >> 52) as i32 - 1023;
    let mantissa = f64::from_bits(value.to_bits() & ((1 << 52) - 1) | 1023 << 52);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let odd_reciprocals = [
        1.0 / 15.0,
        1.0 / 13.0,
        1.0 / 11.0,
        1.0 / 9.0,
        1.0 / 7.0,
        0.2,
        1.0 / 3.0,
        1.0,
    ];
    let series = odd_reciprocals
        .iter()
        .fold(0.0, |sum, term| sum * ratio * ratio + term);
    f64::from(exponent) * core::f64::consts::LN_2 + 2.0 * ratio * series
}

/// Covers 8 GiB of address space before pages share a cell. Only cells in use are resident, but
/// all count toward the limit of a program that locks its memory.
const MOST_CELLS: usize = 1 << 21;
/// A cell's top three bits count the page's sampled blocks; the rest is the XOR of their tags.
const ONE: u8 = 1 << 5;
/// A cell that reaches this count stays there, and always sends its frees to the tables.
const SATURATED: u8 = 7 * ONE;

/// The address of the cells, and the bits of an address that choose one.
/// There is a single one until [`prepare`].
static FILTER: AtomicPtr<AtomicU8> = AtomicPtr::new((&raw const FIRST_CELL).cast_mut());
static CELL_MASK: AtomicUsize = AtomicUsize::new(0);
static FIRST_CELL: AtomicU8 = AtomicU8::new(0);

/// One cache line of addresses; 0 is an empty place.
type Bucket = [AtomicUsize; 8];
const FIRST_TABLE_BUCKETS: usize = 512;

/// A set of addresses. Each table is twice the one before, and takes what found its bucket full
/// in all before it.
struct Tables([AtomicUsize; 24]);

static SAMPLED: Tables = Tables([const { AtomicUsize::new(0) }; 24]);
/// Sampled blocks whose frees found no room in the ring.
static UNREPORTED: Tables = Tables([const { AtomicUsize::new(0) }; 24]);
static HAS_UNREPORTED: AtomicBool = AtomicBool::new(false);

/// Maps the filter, once. It runs while no other thread can be in a hook.
pub fn prepare() {
    if CELL_MASK.load(Relaxed) != 0 {
        return;
    }
    // Under a limit, four pages of it share a cell.
    let pages = address_limit::binding(MOST_CELLS).map_or(MOST_CELLS, |limit| limit >> 14);
    let cells = pages.clamp(4096, MOST_CELLS).next_power_of_two();
    if let Some(address) = sys::map_private(cells) {
        FILTER.store(address as *mut AtomicU8, Relaxed);
        CELL_MASK.store((cells - 1) << 12, core::sync::atomic::Ordering::Release);
    }
}

/// Forgets all samples, and gives their memory back.
pub fn clear() {
    // SAFETY: all are atomics, for which zero is empty.
    mappings().for_each(|(address, bytes)| unsafe { sys::discard(address, bytes) });
}

/// Maps tables for a heap of a gigabyte or so, while that is still allowed.
pub fn reserve() {
    if session::interval() != 0 {
        for level in 0..4 {
            SAMPLED.table_or_new(level);
        }
        UNREPORTED.table_or_new(0);
    }
}

/// The address and size of all that is mapped so far.
pub fn mappings() -> impl Iterator<Item = (usize, usize)> {
    let filter = (
        FILTER.load(Relaxed) as usize,
        (CELL_MASK.load(Relaxed) >> 12) + 1,
    );
    let filter = Some(filter).filter(|&(_, cells)| cells > 1);
    SAMPLED.mapped().chain(UNREPORTED.mapped()).chain(filter)
}

#[inline(always)]
fn cell(address: usize) -> &'static AtomicU8 {
    let index = (address & CELL_MASK.load(Relaxed)) >> 12;
    // SAFETY: there are that many cells, for good.
    unsafe { &*FILTER.load(Relaxed).add(index) }
}

#[inline(always)]
fn tag(address: usize) -> u8 {
    (address >> 4) as u8 % ONE
}

/// False if the block at `address` is certainly not sampled.
#[inline(always)]
pub fn may_contain(address: usize) -> bool {
    // An empty cell and one with a single other block take the same branch, since a branch
    // that told them apart would be mispredicted often.
    let cell = cell(address).load(Relaxed);
    (cell >= 2 * ONE) | (cell == ONE | tag(address))
}

fn update_filter(address: usize, change: fn(u8, u8) -> u8) {
    let _ = cell(address).fetch_update(Relaxed, Relaxed, |cell| {
        (cell < SATURATED).then(|| change(cell, ONE) ^ tag(address))
    });
}

fn bucket(level: usize, table: usize, address: usize) -> &'static Bucket {
    let index =
        (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 30) % (FIRST_TABLE_BUCKETS << level);
    // SAFETY: the table was mapped with that many buckets, and is never unmapped.
    unsafe { &*(table as *const Bucket).add(index) }
}

fn table_bytes(level: usize) -> usize {
    (FIRST_TABLE_BUCKETS << level) * size_of::<Bucket>()
}

impl Tables {
    /// The address and size of each table.
    fn mapped(&self) -> impl Iterator<Item = (usize, usize)> {
        let all = (0..)
            .zip(&self.0)
            .map(|(level, table)| (table.load(Relaxed), table_bytes(level)));
        all.take_while(|&(table, _)| table != 0)
    }

    /// The places that are in use.
    fn places(&self) -> impl Iterator<Item = &'static AtomicUsize> {
        let places = self.mapped().flat_map(|(table, bytes)| {
            // SAFETY: a table is that many words, and is never unmapped.
            unsafe { core::slice::from_raw_parts(table as *const AtomicUsize, bytes / 8) }
        });
        places.filter(|place| place.load(Relaxed) != 0)
    }

    #[inline(always)]
    fn table_or_new(&self, level: usize) -> Option<usize> {
        match self.0.get(level)?.load(Relaxed) {
            0 => self.add_table(level),
            table => Some(table),
        }
    }

    #[cold]
    #[inline(never)]
    fn add_table(&self, level: usize) -> Option<usize> {
        own_stack::run(|| {
            let table = sys::map_private(table_bytes(level))?;
            if let Err(other) = self.0[level].compare_exchange(0, table, Relaxed, Relaxed) {
                // SAFETY: another thread's table won, and nobody has seen this one.
                unsafe { sys::unmap(table, table_bytes(level)) };
                return Some(other);
            }
            session::announce_own(table, table_bytes(level));
            Some(table)
        })
    }

    /// Returns false if there is no memory for it.
    fn insert(&self, address: usize) -> bool {
        let mut buckets =
            (0..).map_while(|level| Some(bucket(level, self.table_or_new(level)?, address)));
        buckets.any(|bucket| replace(bucket, 0, address))
    }

    /// Puts `new` in the place of `address`. Returns whether that was there.
    #[inline(always)]
    fn replace(&self, address: usize, new: usize) -> bool {
        let mut tables = self.mapped().enumerate();
        tables.any(|(level, (table, _))| replace(bucket(level, table, address), address, new))
    }
}

fn replace(bucket: &Bucket, old: usize, new: usize) -> bool {
    bucket.iter().any(|place| {
        place.load(Relaxed) == old && place.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    })
}

/// Remembers a sampled block.
pub fn insert(address: usize) {
    if SAMPLED.insert(address) {
        update_filter(address, u8::wrapping_add);
    } else {
        // With no memory for a table, every free on this page is reported.
        cell(address).store(SATURATED, Relaxed);
    }
}

/// Forgets the block at `address`. Returns whether its free must be reported.
pub fn remove(address: usize) -> bool {
    let found = SAMPLED.replace(address, 0);
    if found {
        update_filter(address, u8::wrapping_sub);
    }
    found || cell(address).load(Relaxed) >= SATURATED
}

/// Keeps the free of a sampled block, which was counted as dropped, until the ring has room.
#[cold]
pub fn postpone_free(address: usize) {
    UNREPORTED.insert(address);
    HAS_UNREPORTED.store(true, Relaxed);
}

/// Sends the frees that were postponed, if the recorder is back.
#[inline(always)]
pub fn catch_up() {
    if HAS_UNREPORTED.load(Relaxed) {
        own_stack::run(send_postponed);
    }
}

#[cold]
fn send_postponed() {
    let is_due =
        |session: &Session| !session.ring.is_stalled() && HAS_UNREPORTED.swap(false, Relaxed);
    let Some(session) = session::running().filter(is_due) else {
        return;
    };
    let taken = UNREPORTED.places().map(|place| place.swap(0, Relaxed));
    for address in taken.filter(|&address| address != 0) {
        let dropped = &session.ring.header.dropped;
        let _ = dropped.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        let free = Event::Block(
            Sender::Image(session.image),
            BlockEvent::Free(address as u64),
        );
        // A new sample at that address has told the recorder that the old one is gone.
        if !SAMPLED.replace(address, address) && session.send(free) == ring::DROPPED {
            return postpone_free(address);
        }
    }
}

/// The frees that a parent postponed are not its child's to send.
pub fn restart_in_child() {
    if HAS_UNREPORTED.swap(false, Relaxed) {
        UNREPORTED
            .places()
            .for_each(|place| place.store(0, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logarithm_matches_the_standard_one() {
        for value in [1.0, 0.999, 0.75, 0.5, 0.3, 1e-5, 1e-15_f64] {
            assert!((natural_log(value) - value.ln()).abs() < 1e-8, "{value}");
        }
    }

    #[test]
    fn a_block_is_sampled_as_often_as_its_weight_assumes() {
        let mut random = 1;
        for size in [1, 16, 64, 200] {
            let hits = (0..400_000)
                .filter(|_| draw_gap(&mut random, 64) <= size)
                .count();
            let expected = 1.0 - (-(size as f64) / 64.0).exp();
            assert!((hits as f64 / 400_000.0 - expected).abs() < 0.003, "{size}");
        }
    }

    #[test]
    fn the_set_finds_each_block_once_and_rejects_most_others() {
        let blocks = || (0..50_000).map(|i| 0x5555_0000_0000 + i * 32_784);
        prepare();
        blocks().for_each(insert);
        assert!(blocks().filter(|block| may_contain(block + 1040)).count() < 5_000);
        assert!(blocks().all(|block| !remove(block + 16)));
        assert!(blocks().all(|block| may_contain(block) && remove(block)));
        assert!(blocks().all(|block| !may_contain(block)));
    }
}
