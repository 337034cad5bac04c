//! How much of what one process holds another holds too, wherever it lies in each.
//!
//! Two workers that load the same data seldom put it at the same addresses, and then every pointer
//! in it differs. So pages of objects are compared as a census, by the types that their
//! objects have. Pages of plain data are compared by their contents.

use crate::fold::share_of;
use ptally_process::{Address, AddressRange, Process, Runs};
use rustc_hash::FxHashMap;

const PAGES_SAMPLED: u64 = 512;
/// Each type errs by itself, so a census takes more.
const PAGES_IN_A_CENSUS: u64 = 2048;
/// Plain data is looked for in so many pages of the other process.
const PAGES_SEARCHED: u64 = 8192;
/// A page with fewer words that are not zero proves nothing.
const LEAST_WORDS: usize = 32;
/// A page with so many pointers holds objects.
const LEAST_POINTERS: usize = 4;

/// Evenly spread pages that stand for some more.
pub(crate) struct Sample {
    pub pages: Vec<Address>,
    /// How many each stands for.
    step: u64,
    bytes: u64,
}

impl Sample {
    pub fn of(process: &Process, pages: &Runs) -> Self {
        Self::of_at_most(process, pages, PAGES_SAMPLED)
    }

    fn of_at_most(process: &Process, pages: &Runs, most: u64) -> Self {
        let (size, bytes) = (process.page_size(), pages.bytes());
        // A prime, so that the sample does not keep step with an allocator's pools.
        let is_prime = |n: &u64| (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
        let least_step = (bytes / size).div_ceil(most).max(1);
        let step = (least_step..).find(is_prime).unwrap_or(least_step);
        let all = pages.iter().flat_map(|run| run.every(size));
        Self {
            pages: all.step_by(step as usize).collect(),
            step,
            bytes,
        }
    }

    /// The bytes that `count` of its pages stand for.
    pub fn bytes_of(&self, count: usize) -> u64 {
        share_of(self.bytes, count as u64, self.pages.len() as u64)
    }
}

fn words_of(process: &Process, page: Address) -> Option<Vec<u64>> {
    process.words(page..page + process.page_size())
}

/// Puts words in an order that has nothing to do with their values.
fn mixed(word: u64) -> u64 {
    word.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Whether at least half of the words that either process uses on `page` are equal.
pub(crate) fn is_nearly_same(one: &Process, other: &Process, page: Address) -> bool {
    let both = words_of(one, page).zip(words_of(other, page));
    both.is_some_and(|(one, other)| {
        let used = one.iter().zip(&other).filter(|&(a, b)| a | b != 0);
        let equal = used.clone().filter(|(a, b)| a == b).count();
        equal >= LEAST_WORDS && 2 * equal >= used.count()
    })
}

/// Some pages of a process.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub process: &'a Process<'a>,
    pub pages: &'a Runs,
}

/// A sample of a [`Part`], sorted by what its pages hold.
struct Contents {
    sample: Sample,
    /// The bytes of the pages of objects, divided among the addresses in files that they point to,
    /// such as built-in types. Null has the pages that point to none.
    objects: FxHashMap<Address, u64>,
    /// The other pages, each with the highest [`mixed`] word on it. That is found again
    /// however the data has moved.
    data: Vec<(Address, u64)>,
}

impl Contents {
    fn of(Part { process, pages }: Part) -> Self {
        let sample = Sample::of_at_most(process, pages, PAGES_IN_A_CENSUS);
        let (mut objects, mut data) = (FxHashMap::<_, u64>::default(), Vec::new());
        for &page in &sample.pages {
            let words = words_of(process, page).unwrap_or_default();
            let mut pointers: Vec<_> = words.iter().map(|&word| Address(word)).collect();
            pointers.retain(|&to| {
                to.is_plausible() && to.is_aligned(8) && process.region_at(to).is_some()
            });
            if pointers.len() >= LEAST_POINTERS {
                // Only what is built into a file is sure to have one address in all workers.
                pointers.retain(|&to| process.region_at(to).is_some_and(|its| its.is_file()));
                if pointers.len() < LEAST_POINTERS {
                    pointers = vec![Address::NULL];
                }
                let share = sample.bytes_of(1) / pointers.len() as u64;
                for to in pointers {
                    *objects.entry(to).or_default() += share;
                }
            } else if words.iter().filter(|&&word| word != 0).count() >= LEAST_WORDS {
                data.push((page, words.into_iter().map(mixed).max().unwrap_or(0)));
            }
        }
        Self {
            sample,
            objects,
            data,
        }
    }
}

/// About how many bytes of `one` are in `other` too. They are forks of one process.
pub(crate) fn common_bytes(one: Part, other: Part) -> u64 {
    let (mut own, others) = (Contents::of(one), Contents::of(other));
    let in_other = |kind: &Address| others.objects.get(kind).copied().unwrap_or(0);
    let in_both = (own.objects.iter()).map(|(kind, &bytes)| bytes.min(in_other(kind)));
    let (objects, data): (u64, _) = (in_both.sum(), own.data.len());
    (own.data).retain(|&(page, _)| !is_nearly_same(one.process, other.process, page));
    let moved = match own.data.len() > own.sample.pages.len() / 16 {
        true => found_elsewhere(&own.data, other),
        false => 0,
    };
    let data = own.sample.bytes_of(data - own.data.len() + moved);
    objects + data.min(others.sample.bytes_of(others.data.len()))
}

/// About how many of the `wanted` pages `other` has at any address.
fn found_elsewhere(wanted: &[(Address, u64)], other: Part) -> usize {
    let searched = Sample::of_at_most(other.process, other.pages, PAGES_SEARCHED);
    let mut counts: FxHashMap<u64, usize> = wanted.iter().map(|&(_, mark)| (mark, 0)).collect();
    let lowest = counts.keys().copied().min().unwrap_or(0);
    for &page in &searched.pages {
        let words = words_of(other.process, page).unwrap_or_default();
        for mark in words.into_iter().map(mixed).filter(|&mark| mark >= lowest) {
            if let Some(count) = counts.get_mut(&mark) {
                *count += 1;
            }
        }
    }
    // A word that is there only once is met in one search out of `step`.
    let weight = |(_, mark): &(Address, u64)| match counts[mark] {
        0 => 0,
        1 => searched.step as usize,
        _ => 1,
    };
    wanted.iter().map(weight).sum::<usize>().min(wanted.len())
}
