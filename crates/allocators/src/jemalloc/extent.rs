//! jemalloc's record of a run of pages (`edata_t`, before 5.3 `extent_t`), and its size classes.

use crate::page_map::{ADDRESS_BITS, Record};
use ptally_process::{Address, Process};
use std::ops::Range;

const ARENA_MASK: u64 = 0xfff;
const IS_SLAB: u64 = 1 << 12;
/// From 5.3: the pages come from the huge page allocator (`hpa:true`).
const IS_FROM_HPA: u64 = 1 << 14;
const BITMAP_OFFSET: u64 = 64;
/// The words of a bitmap with 4 KiB pages. They are read together with their record.
const NEAR_WORDS: usize = 8;
const CLASS_BITS: u32 = 8;
/// jemalloc's page size is chosen when it is built, and may be larger than the kernel's.
pub(super) const PAGE_SHIFTS: [u32; 3] = [12, 14, 16];

const ACTIVE: u64 = 0;
const MUZZY: u64 = 2;
const RETAINED: u64 = 3;
/// From 5.4. Before, it marks an extent that is changing its state.
const PINNED: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Release {
    Before5_3,
    From5_3,
}

impl Release {
    /// The bits of a record's first word that hold its state. The size class follows them.
    fn state_bits(self) -> Range<u32> {
        match self {
            Self::Before5_3 => 16..18,
            Self::From5_3 => 17..20,
        }
    }
}

/// How one build of jemalloc lays out its records.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Layout {
    pub release: Release,
    /// The step between the smallest size classes: 16, or 8 as redis builds it.
    pub quantum: u64,
    pub page_shift: u32,
}

impl Layout {
    /// A base block's own record has "no size class", which is stored as the number of classes.
    /// Where that number lies tells the release, and what it is tells the quantum.
    pub fn of_base_record(bits: u64) -> Option<Self> {
        [Release::From5_3, Release::Before5_3]
            .into_iter()
            .find_map(|release| {
                let state = release.state_bits();
                let quantum = match field(bits, state.end..state.end + CLASS_BITS) {
                    232 => 16,
                    235 => 8,
                    _ => return None,
                };
                (field(bits, state) == 0).then_some(Self {
                    release,
                    quantum,
                    page_shift: 12,
                })
            })
    }

    /// Each that a build may have.
    pub fn all() -> impl Iterator<Item = Self> {
        let builds = [Release::From5_3, Release::Before5_3].map(|it| [(it, 16), (it, 8)]);
        builds.into_iter().flatten().flat_map(|(release, quantum)| {
            PAGE_SHIFTS.map(|page_shift| Self {
                release,
                quantum,
                page_shift,
            })
        })
    }

    /// Whether a record that begins with `bits` is of an arena, and is not being split or merged.
    pub fn is_at_rest(self, bits: u64) -> bool {
        bits & ARENA_MASK != ARENA_MASK && field(bits, self.release.state_bits()) <= RETAINED
    }

    pub fn name(self) -> &'static str {
        match self.release {
            Release::Before5_3 => "jemalloc 5.2 or earlier",
            Release::From5_3 => "jemalloc 5.3 or later",
        }
    }

    /// The tree keeps flags in the bits that a record's alignment leaves free.
    pub fn pointer_mask(self) -> u64 {
        let alignment = match self.release {
            Release::Before5_3 => 8,
            Release::From5_3 => 128,
        };
        (1 << ADDRESS_BITS) - alignment
    }

    /// After 8 bytes and four multiples of the quantum, each doubling has four classes.
    fn class_size(self, class: u64) -> Option<u64> {
        let Some(index) = class.checked_sub(u64::from(self.quantum > 8)) else {
            return Some(8);
        };
        match (index / 4, index % 4 + 1) {
            (0, step) => Some(self.quantum * step),
            (group, step) => {
                (self.quantum * (4 + step)).checked_mul(1_u64.checked_shl(group as u32 - 1)?)
            }
        }
    }
}

fn field(word: u64, bits: Range<u32>) -> u64 {
    (word >> bits.start) & ((1 << (bits.end - bits.start)) - 1)
}

pub(super) struct Extent {
    /// The address of its record.
    pub record: Address,
    pub pages: Range<Address>,
    pub arena: u64,
    /// Whether it lies in a huge page that jemalloc owns whole, and whose free parts have no records.
    pub in_huge_page: bool,
    pub contents: Contents,
}

pub(super) enum Contents {
    /// Equal blocks. A set bit is a free one.
    Slab {
        block_size: u64,
        free_count: u64,
        bitmap: Vec<u64>,
    },
    /// One block. If the extent has an extra page, it starts at a random cache line of the first.
    /// From 5.3.1 its size is whole pages, and so may be less than its class.
    Large {
        start: Address,
        /// Whether there is an extra page, if this extent alone shows it.
        has_extra_page: Option<bool>,
    },
    /// A small block that jemalloc's profiler sampled, and so gave pages of its own.
    Promoted(Range<Address>),
    /// Free pages that wait to be purged.
    Dirty,
    /// Free pages that were given up with `MADV_FREE`.
    Muzzy,
    /// Free pages that no purge changes: given back, never used, or pinned by an extent hook.
    Retained,
}

impl Record for Extent {
    fn pages(&self) -> Range<Address> {
        self.pages.clone()
    }
}

impl Extent {
    pub fn read(process: &Process, layout: Layout, record: Address) -> Option<Self> {
        const HEAD_WORDS: usize = BITMAP_OFFSET as usize / 8;
        let words: [u64; HEAD_WORDS + NEAR_WORDS] = process.record(record)?;
        let [bits, address, size, ..] = words;
        let page_mask = !((1 << layout.page_shift) - 1);
        let (start, size) = (Address(address & page_mask), size & page_mask);
        let address = Address(address);
        let end = start
            .checked_add(size)
            .filter(|&end| size > 0 && end.0 < 1 << ADDRESS_BITS)?;
        let state = layout.release.state_bits();
        let class = state.end..state.end + CLASS_BITS;
        let class_index = field(bits, class.clone());
        let class_size = layout.class_size(class_index);
        let contents = match field(bits, state) {
            ACTIVE if bits & IS_SLAB != 0 => {
                let most_blocks_log = layout.page_shift - 3;
                let block_size =
                    class_size.filter(|n| (1..=1 << most_blocks_log).contains(&(size / n)))?;
                let length = (size / block_size).div_ceil(64);
                let bitmap = match words[HEAD_WORDS..].get(..length as usize) {
                    Some(near) => near.to_vec(),
                    None => process
                        .words(record + BITMAP_OFFSET..record + BITMAP_OFFSET + 8 * length)?,
                };
                let free_count = field(bits, class.end..class.end + most_blocks_log + 1);
                Contents::Slab {
                    block_size,
                    free_count,
                    bitmap,
                }
            }
            ACTIVE => {
                let (class_size, page) = (class_size?, 1 << layout.page_shift);
                if class_size < 4 * page {
                    Contents::Promoted(address..Some(address + class_size).filter(|&at| at <= end)?)
                } else {
                    let class_below = layout.class_size(class_index - 1)?;
                    (class_below < size && size - page <= class_size).then_some(())?;
                    Contents::Large {
                        start: address,
                        has_extra_page: match size - page <= class_below {
                            true => Some(false),
                            false => (address > start || size > class_size).then_some(true),
                        },
                    }
                }
            }
            RETAINED | PINNED => Contents::Retained,
            MUZZY => Contents::Muzzy,
            _ => Contents::Dirty,
        };
        Some(Self {
            record,
            pages: start..end,
            arena: bits & ARENA_MASK,
            in_huge_page: layout.release == Release::From5_3 && bits & IS_FROM_HPA != 0,
            contents,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_classes_are_those_of_the_manual() {
        let sizes = |quantum, classes: Range<u64>| -> Vec<u64> {
            let layout = Layout {
                release: Release::From5_3,
                quantum,
                page_shift: 12,
            };
            classes
                .filter_map(|class| layout.class_size(class))
                .collect()
        };
        assert_eq!(
            sizes(16, 0..11),
            [8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192]
        );
        assert_eq!(sizes(16, 35..37), [14 << 10, 16 << 10]);
        assert_eq!(sizes(8, 0..10), [8, 16, 24, 32, 40, 48, 56, 64, 80, 96]);
        assert!(sizes(16, 255..256).is_empty());
    }
}
