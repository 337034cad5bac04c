//! Poisson sampling by bytes, and the set of sampled blocks that `free` consults.
//!
//! The set has two parts. A byte per page of address space answers "no" for all but about one
//! free in a hundred, in heaps of up to some gigabytes. The rest are looked up in exact tables.

use crate::{session, sys};
use core::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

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
const CELLS: usize = 1 << 21;
/// A cell's top three bits count the page's sampled blocks; the rest is the XOR of their tags.
const ONE: u8 = 1 << 5;
/// A cell that reaches this count stays there, and always sends its frees to the tables.
const SATURATED: u8 = 7 * ONE;

#[repr(align(4096))]
struct Filter([AtomicU8; CELLS]);
static FILTER: Filter = Filter([const { AtomicU8::new(0) }; CELLS]);

/// One cache line of addresses; 0 is an empty place.
type Bucket = [AtomicUsize; 8];
const FIRST_TABLE_BUCKETS: usize = 512;
/// Each table is twice the one before, and takes what found its bucket full in all before it.
static TABLES: [AtomicUsize; 24] = [const { AtomicUsize::new(0) }; 24];

pub fn prepare() {
    sys::avoid_huge_pages(FILTER.0.as_ptr() as usize, CELLS);
}

#[inline(always)]
fn cell(address: usize) -> &'static AtomicU8 {
    &FILTER.0[(address >> 12) % CELLS]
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

/// The tables mapped so far, as address and size.
pub fn tables() -> impl Iterator<Item = (usize, usize)> {
    let all = TABLES
        .iter()
        .enumerate()
        .map(|(level, table)| (table.load(Relaxed), table_bytes(level)));
    all.take_while(|&(table, _)| table != 0)
}

fn table_or_new(level: usize) -> Option<usize> {
    if let table @ 1.. = TABLES[level].load(Relaxed) {
        return Some(table);
    }
    let table = sys::map_private(table_bytes(level))?;
    if let Err(other) = TABLES[level].compare_exchange(0, table, Relaxed, Relaxed) {
        // SAFETY: another thread's table won, and nobody has seen this one.
        unsafe { sys::unmap(table, table_bytes(level)) };
        return Some(other);
    }
    session::announce_own(table, table_bytes(level));
    Some(table)
}

fn replace(bucket: &Bucket, old: usize, new: usize) -> bool {
    bucket.iter().any(|place| {
        place.load(Relaxed) == old && place.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    })
}

/// Remembers a sampled block.
pub fn insert(address: usize) {
    let mut levels =
        (0..TABLES.len()).map_while(|level| Some(bucket(level, table_or_new(level)?, address)));
    if levels.any(|bucket| replace(bucket, 0, address)) {
        update_filter(address, u8::wrapping_add);
    } else {
        // With no memory for a table, every free on this page is reported.
        cell(address).store(SATURATED, Relaxed);
    }
}

/// Forgets the block at `address`. Returns whether its free must be reported.
pub fn remove(address: usize) -> bool {
    let found = tables()
        .enumerate()
        .any(|(level, (table, _))| replace(bucket(level, table, address), address, 0));
    if found {
        update_filter(address, u8::wrapping_sub);
    }
    found || cell(address).load(Relaxed) >= SATURATED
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
        blocks().for_each(insert);
        assert!(blocks().filter(|block| may_contain(block + 1040)).count() < 5_000);
        assert!(blocks().all(|block| !remove(block + 16)));
        assert!(blocks().all(|block| may_contain(block) && remove(block)));
        assert!(blocks().all(|block| !may_contain(block)));
    }
}
