//! A copy of what is known of one image's memory, for a ledger that another thread takes.

use super::holdings::MappingCaller;
use super::image::Image;
use super::mappings::Content;
use super::tally::weight;
use crate::model::Model;
use ptally_ledger::owners::Declared;
use ptally_ledger::{BlockList, LiveBlock, LiveSet, OwnedMapping, Recorded, SampledBlock};
use ptally_process::{Address, AddressRange};
use ptally_store::Blocks;
use ptally_wire as wire;
use std::ops::Range;

pub(crate) struct LiveHeap {
    /// `None` if the hooks do not see the program's heap.
    live: Option<Blocks>,
    interval: u64,
    forked: bool,
    attached: bool,
    most_inherited: Option<u64>,
    declared: Declared,
    /// The heap's and the arenas', if every block is recorded.
    blocks: [BlockList; 2],
    /// The same if they are sampled.
    samples: [Vec<SampledBlock>; 2],
    own_ranges: Vec<Range<u64>>,
    /// Each anonymous mapping, and who made it.
    mappings: Vec<(Range<u64>, MappingCaller)>,
}

impl LiveHeap {
    /// Only copies, since events wait meanwhile. Naming is left to [`Self::recorded`].
    pub(super) fn of(image: &Image, declared: Declared, interval: u64, model: &Model) -> Self {
        let mut blocks = <[BlockList; 2]>::default();
        let mut samples = <[Vec<SampledBlock>; 2]>::default();
        for (address, known) in image.blocks.iter() {
            let block = LiveBlock {
                address: Address(address),
                requested: known.size,
                usable: (known.added.checked_sub(1))
                    .map_or(0, |added| known.size.saturating_add(added.into())),
                stack: image.tally.site_id(known.site),
            };
            let heap = usize::from(image.tally.is_in_arenas(known.site));
            match interval {
                0 => blocks[heap].push(block),
                _ => samples[heap].push(SampledBlock {
                    block,
                    weight: weight(known.size, interval),
                }),
            }
        }
        let mappings = image
            .mappings
            .iter()
            .filter(|mapped| mapped.content != Content::File)
            .map(|mapped| {
                let caller = MappingCaller::of(mapped.place.callsite, mapped.content, model);
                (mapped.range.clone(), caller)
            });
        let attached = image.placed.is_some_and(|placed| placed.is_attached);
        Self {
            live: (!image.partial).then(|| image.tally.live()),
            interval,
            forked: image.forked,
            attached,
            most_inherited: (interval > 0 && !attached)
                .then(|| image.inheritance.most_usable(interval)),
            declared,
            blocks,
            samples,
            own_ranges: image.own_ranges.clone(),
            mappings: mappings.collect(),
        }
    }

    pub fn recorded(&self) -> Recorded<'_> {
        let live = match self.live {
            None => LiveSet::Unknown,
            Some(_) if self.interval == 0 => LiveSet::Exact(&self.blocks[0]),
            Some(live) => {
                let standard_error = live.variance.max(0.0).sqrt() as u64;
                LiveSet::Sampled {
                    blocks: &self.samples[0],
                    requested: live.size.max(0) as u64,
                    standard_error,
                }
            }
        };
        let owned = |(range, caller): &(Range<u64>, MappingCaller)| OwnedMapping {
            range: Range::of(range.clone()),
            owner: caller.name(),
        };
        Recorded {
            live,
            small_objects: &self.samples[1],
            all_small_objects: Some(&self.blocks[1]),
            interval: self.interval,
            is_waiting: false,
            forked: self.forked,
            attached: self.attached,
            most_inherited: self.most_inherited,
            touches: None,
            declared: Some(&self.declared),
            profiler_ranges: self.own_ranges.iter().cloned().map(Range::of).collect(),
            profiler_library: Some(format!("/memfd:{}", wire::IMAGE_NAME)),
            mappings: self.mappings.iter().map(owned).collect(),
        }
    }
}
