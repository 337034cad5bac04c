//! What the live blocks are, where no stacks tell: their sizes and their C++ classes.

use ptally_base::units::size;
use ptally_binary::demangle;
use ptally_process::{Address, Census, CensusRow, Process, Runs};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

/// Sizes below this that are whole words are counted in an array.
const SMALL: u64 = 1024;
/// Bounds each map, so that a heap of all-different blocks costs no memory per block.
const MOST_KEYS: usize = 1 << 14;
const SMALLEST_BUCKET: u64 = 32;
/// One exact size is listed from this share of the live bytes: it often tells what the blocks are.
const COMMON_PERCENT: u64 = 5;
const LONGEST_CLASS_NAME: u64 = 2048;

#[derive(Clone, Copy, Default)]
struct Group {
    count: u64,
    bytes: u64,
}

impl Group {
    fn add(&mut self, count: u64, bytes: u64) {
        self.count += count;
        self.bytes = self.bytes.saturating_add(bytes);
    }
}

/// Live blocks by size and by first word.
#[derive(Clone)]
pub(super) struct Counts {
    small: [u64; SMALL as usize / 8],
    other_sizes: FxHashMap<u64, u64>,
    /// By their bucket's largest size.
    past_limit: FxHashMap<u64, Group>,
    objects: FxHashMap<Address, Group>,
}

impl Default for Counts {
    fn default() -> Self {
        Self {
            small: [0; _],
            other_sizes: FxHashMap::default(),
            past_limit: FxHashMap::default(),
            objects: FxHashMap::default(),
        }
    }
}

impl Counts {
    #[inline]
    pub fn add_size(&mut self, size: u64) {
        if size < SMALL && size.is_multiple_of(8) {
            self.small[size as usize / 8] += 1;
        } else if self.other_sizes.len() < MOST_KEYS || self.other_sizes.contains_key(&size) {
            *self.other_sizes.entry(size).or_default() += 1;
        } else {
            let most = size.checked_next_power_of_two().unwrap_or(u64::MAX);
            self.past_limit.entry(most).or_default().add(1, size);
        }
    }

    #[inline]
    pub fn add_size_if(&mut self, size: u64, is_counted: bool) {
        if size < SMALL && size.is_multiple_of(8) {
            self.small[size as usize / 8] += u64::from(is_counted);
        } else if is_counted {
            self.add_size(size);
        }
    }

    pub fn add_object(&mut self, vtable: Address, size: u64) {
        if self.objects.len() < MOST_KEYS || self.objects.contains_key(&vtable) {
            self.objects.entry(vtable).or_default().add(1, size);
        }
    }
}

/// The addresses where a vtable can be: the loaded files' own data.
pub struct Vtables {
    bounds: Range<Address>,
    images: Runs,
}

impl Vtables {
    /// Those of `process`, unless it has no modules.
    pub fn locate(process: &Process) -> Option<Self> {
        let modules = process.modules();
        let regions = modules
            .iter()
            .flat_map(|module| process.regions_in(module.range.clone()));
        let images: Runs = regions.filter(|r| r.is_file()).map(|r| r.range()).collect();
        Some(Self {
            bounds: modules.first()?.range.start..modules.last()?.range.end,
            images,
        })
    }

    /// Whether `word` could point to a vtable.
    #[inline]
    pub fn may_hold(&self, word: Address) -> bool {
        self.bounds.contains(&word) && word.is_aligned(8) && self.images.run_at(word).is_some()
    }
}

/// The mangled type name behind a vtable pointer, by the Itanium C++ ABI: the `type_info` pointer
/// precedes the functions, and the name is that object's second word.
fn mangled_name(process: &Process, vtable: Address) -> Option<(Address, String)> {
    let type_info = process.address(vtable.checked_sub(8)?)?;
    let name = process.c_string(
        process.address(type_info.checked_add(8)?)?,
        LONGEST_CLASS_NAME,
    )?;
    Some((type_info, name))
}

/// The C++ class of an object whose first word is `vtable`, if that is one.
pub fn class_name(process: &Process, vtable: Address) -> Option<String> {
    let offset_to_top = process.u64(vtable.checked_sub(16)?)?;
    let (type_info, mangled) = mangled_name(process, vtable).filter(|_| offset_to_top == 0)?;
    // The proof: a `type_info` is itself an object of one of the ABI's own classes.
    let (_, kind) = mangled_name(process, process.address(type_info)?)?;
    kind.starts_with("N10__cxxabiv1").then_some(())?;
    // GCC marks a type that is local to its file with `*`.
    Some(demangle::cpp_type(mangled.trim_start_matches('*')))
}

/// The bucket of a block: up to each power of two.
fn bucket(bytes: u64) -> String {
    let most = bytes.checked_next_power_of_two().unwrap_or(u64::MAX);
    let round = |bytes: u64| size(bytes).replace(".0 ", " ");
    match most {
        ..=SMALLEST_BUCKET => format!("up to {}", round(SMALLEST_BUCKET)),
        _ => format!("over {}, up to {}", round(most / 2), round(most)),
    }
}

/// The censuses over all allocators.
pub(super) fn take<'c>(process: &Process, all: impl Iterator<Item = &'c Counts>) -> [Census; 3] {
    let mut sizes = BTreeMap::<u64, Group>::new();
    let [mut buckets, mut classes] = [(); 2].map(|()| BTreeMap::<String, Group>::new());
    for counts in all {
        let small = (0..SMALL).step_by(8).zip(counts.small);
        let others = counts.other_sizes.iter().map(|(&size, &n)| (size, n));
        for (size, count) in small.filter(|&(_, count)| count > 0).chain(others) {
            (sizes.entry(size).or_default()).add(count, size.saturating_mul(count));
        }
        for (&power, group) in &counts.past_limit {
            (buckets.entry(bucket(power)).or_default()).add(group.count, group.bytes);
        }
        for (&vtable, group) in &counts.objects {
            if let Some(name) = class_name(process, vtable) {
                (classes.entry(name).or_default()).add(group.count, group.bytes);
            }
        }
    }
    for (&size, group) in &sizes {
        (buckets.entry(bucket(size)).or_default()).add(group.count, group.bytes);
    }
    let all = (buckets.values().map(|group| group.bytes)).fold(0, u64::saturating_add);
    sizes.retain(|_, group| group.bytes >= all / 100 * COMMON_PERCENT);
    let common = (sizes.into_iter()).map(|(size, group)| (format!("{size} B"), group));
    [
        ("Live blocks by size", buckets),
        ("Usable sizes that hold the most", common.collect()),
        ("C++ objects by class", classes),
    ]
    .map(|(title, groups)| {
        let row = |(name, Group { count, bytes })| CensusRow { name, count, bytes };
        Census {
            title: title.to_owned(),
            rows: groups.into_iter().map(row).collect(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::bucket;

    #[test]
    fn a_bucket_ends_at_a_power_of_two() {
        for (bytes, name) in [
            (0, "up to 32 B"),
            (64, "over 32 B, up to 64 B"),
            (1025, "over 1 KiB, up to 2 KiB"),
            (600 << 10, "over 512 KiB, up to 1 MiB"),
        ] {
            assert_eq!(bucket(bytes), name);
        }
    }
}
