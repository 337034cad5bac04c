//! scudo's caches, and the statistics that follow each.

use super::config::Config;
use super::primary::{ClassRegion, Contents};
use crate::scan;
use crate::slab::{Marks, Use};
use ptally_process::{Address, Process};
use std::ops::Range;

const LONGEST_LIST: u64 = 28;
const MOST_THREADS: usize = 1 << 16;

pub(super) struct Caches {
    pub blocks: Marks,
    /// The address of one cache's statistics, which are linked to all others.
    statistics: Option<Address>,
}

/// `mallinfo`'s bytes in use, and the part of them that is for large blocks.
pub(super) struct Allocated {
    pub total: u64,
    pub large: u64,
}

impl Caches {
    pub fn read(process: &Process, config: Config, regions: &[ClassRegion]) -> Self {
        let areas: Vec<_> = match config {
            Config::Default => scan::thread_areas(process).collect(),
            Config::Android => (process.modules().iter())
                .flat_map(|module| module.data.iter().cloned())
                .collect(),
        };
        let (mut blocks, mut statistics) = (Marks::default(), None);
        for (cache, list_size) in areas
            .into_iter()
            .flat_map(|area| find(process, config, area))
        {
            for region in regions {
                let Contents::Class(class) = region.contents else {
                    continue;
                };
                let list = cache + class * list_size;
                let count = process.u16(list).map_or(0, u64::from).min(LONGEST_LIST);
                for index in 0..count {
                    if let Some(block) = entry(process, config, list + 16, index, region) {
                        blocks.add(block, Use::Cached);
                    }
                }
            }
            statistics = Some(cache + config.classes() * list_size);
        }
        Self {
            blocks: blocks.sorted(),
            statistics,
        }
    }

    /// Adds up the statistics as `mallinfo` does. The first in the list are those of the large
    /// blocks. The list's head lies near them, after the totals of the threads that have ended.
    pub fn allocated(&self, process: &Process) -> Option<Allocated> {
        const ENDED_BEFORE_HEAD: u64 = 32;
        let follow = |from: Address, link: u64| {
            let next = move |&node: &Address| {
                process
                    .address(node.checked_add(link)?)
                    .filter(|next| !next.is_null())
            };
            std::iter::successors(Some(from), next).take(MOST_THREADS)
        };
        let first = follow(self.statistics?, 8).last()?;
        let nodes: Vec<Address> = follow(first, 0).collect();
        let expected = [nodes.len() as u64, first.0, nodes.last()?.0];
        let (head, _) = scan::data_words(process, process.module_at(first)?)
            .find(|&(at, word)| word == expected[0] && process.record(at) == Some(expected))?;
        let allocated = |node: Address| process.u64(node.checked_add(16)?);
        let ended = process.u64(head.checked_sub(ENDED_BEFORE_HEAD)?)?;
        let total = nodes
            .iter()
            .try_fold(ended, |sum, &node| Some(sum.wrapping_add(allocated(node)?)))?;
        Some(Allocated {
            total,
            large: allocated(first)?,
        })
    }
}

/// The caches in `area`, each with the size of its lists. Every list has the size of its class.
fn find<'p>(
    process: &'p Process,
    config: Config,
    area: Range<Address>,
) -> impl Iterator<Item = (Address, u64)> + use<'p> {
    let words = scan::set_words(process, area);
    let first_sizes = words.filter(move |&(_, word)| word == config.class_size(1));
    first_sizes.filter_map(move |(at, _)| {
        let has_all_sizes = |&list_size: &u64| {
            (1..config.classes()).all(|class| {
                process.u64(at + (class - 1) * list_size) == Some(config.class_size(class))
            })
        };
        let list_size = config.list_sizes().into_iter().find(has_all_sizes)?;
        Some((at.checked_sub(8 + list_size)?, list_size))
    })
}

/// The block that one of a list's `entries` names.
fn entry(
    process: &Process,
    config: Config,
    entries: Address,
    index: u64,
    region: &ClassRegion,
) -> Option<Address> {
    const UNIT: u64 = 16;
    let start = region.blocks.start;
    Some(match config {
        Config::Android => start + u64::from(process.u32(entries + 4 * index)?) * UNIT,
        // Later releases keep offsets in the region, and earlier ones addresses.
        Config::Default => match process.u64(entries + 8 * index)? {
            offset if offset < config.region_size() => start + offset,
            address => Address(address),
        },
    })
}
