//! What a program declares about its own memory: scopes, named ranges and custom allocators.

use super::blocks::Block;
use super::image::Image;
use super::reporters::Runs;
use super::tally::weight;
use super::{Heap, Pause};
use crate::model::Model;
use ptally_ledger::SiteId;
use ptally_ledger::owners::{Declared, OwnedRange, PoolBlock};
use ptally_process::AddressRange;
use ptally_store::Reason;
use ptally_wire::{self as wire, Declaration};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Programs are asked for their reports this often, in nanoseconds.
const REPORT_PERIOD: u64 = 1_000_000_000;

/// A declared name's place in [`Names`], plus one. The default is no name.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct NameId(u32);

impl NameId {
    /// The heap of CPython's small objects, which no program declares.
    pub const SMALL_OBJECTS: Self = Self(u32::MAX);
}

/// The names of owners, heaps and reporters, in all images.
#[derive(Default)]
pub(super) struct Names {
    ids: FxHashMap<u64, NameId>,
    texts: Vec<Arc<str>>,
}

impl Names {
    fn define(&mut self, on_wire: u64, text: impl FnOnce() -> Arc<str>) -> NameId {
        *self.ids.entry(on_wire).or_insert_with(|| {
            self.texts.push(text());
            NameId(self.texts.len() as u32)
        })
    }

    /// The name that agents know as `on_wire`.
    pub fn find(&mut self, on_wire: u64) -> NameId {
        let on_wire = on_wire & !wire::HEAP_ONLY;
        match on_wire {
            0 | wire::IN_ALLOCATOR => NameId::default(),
            _ => self.define(on_wire, || "(name not received)".into()),
        }
    }

    pub fn text(&self, id: NameId) -> Option<Arc<str>> {
        match id {
            NameId::SMALL_OBJECTS => Some(ptally_store::PYTHON_HEAP.into()),
            _ => self.texts.get((id.0 as usize).checked_sub(1)?).cloned(),
        }
    }
}

#[derive(Clone)]
struct NamedRange {
    end: u64,
    owner: NameId,
    name: Option<Arc<str>>,
}

/// An image's named ranges, by start. They are disjoint: a later one cuts into earlier ones.
#[derive(Clone, Default)]
pub(super) struct NamedRanges(BTreeMap<u64, NamedRange>);

impl NamedRanges {
    pub fn remove(&mut self, range: &Range<u64>) {
        while let Some((&start, last)) = self.0.range(..range.end).next_back()
            && last.end > range.start
            && !range.is_empty()
            && let Some(hit) = self.0.remove(&start)
        {
            for rest in [start..range.start, range.end..hit.end] {
                if !rest.is_empty() {
                    self.0.insert(
                        rest.start,
                        NamedRange {
                            end: rest.end,
                            ..hit.clone()
                        },
                    );
                }
            }
        }
    }

    /// The name of the code at `address`.
    pub fn name_at(&self, address: u64) -> Option<Arc<str>> {
        let (_, range) = self.0.range(..=address).next_back()?;
        range.name.clone().filter(|_| address < range.end)
    }
}

/// What one image has declared.
#[derive(Default)]
pub(super) struct Declarations {
    /// By the recording's site id. Ledgers share it, since it seldom changes.
    pub site_owners: Arc<FxHashMap<SiteId, Arc<str>>>,
    pub ranges: NamedRanges,
    /// By heap and address. They lie inside other memory, so they are no part of the live set.
    pool_blocks: BTreeMap<(NameId, u64), Block>,
    pub runs: Runs,
}

impl Heap {
    pub(super) fn declare(&mut self, declaration: Declaration, model: &mut Model) -> Option<()> {
        let is_pool = |heap| heap & wire::POOL != 0;
        match declaration {
            Declaration::Name { id, text } => {
                self.names
                    .define(id, || String::from_utf8_lossy(text).into());
            }
            Declaration::Scope { thread, owner } => {
                let thread = self.threads.get_mut(&thread)?;
                thread.owner = self.names.find(owner);
                thread.mapping_owner = self.names.find(if owner & wire::HEAP_ONLY == 0 {
                    owner
                } else {
                    0
                });
            }
            Declaration::Range {
                image,
                span,
                owner,
                label,
            } => {
                let owner = self.names.find(owner);
                let name = String::from_utf8_lossy(label.split(|&byte| byte == 0).next()?);
                let name = (!name.is_empty()).then(|| name.into());
                let image = self.images.get_mut(&image)?;
                let end = span.address.checked_add(span.bytes);
                let range = span.address..end.filter(|_| span.bytes > 0)?;
                image.forget_range(&range);
                if owner != NameId::default() || name.is_some() {
                    let named = NamedRange {
                        end: range.end,
                        owner,
                        name,
                    };
                    image.declared.ranges.0.insert(range.start, named);
                }
            }
            Declaration::Allocate {
                thread,
                heap,
                block,
                stack,
            } => {
                let (address, is_pool, heap) =
                    (block.address, is_pool(heap), self.names.find(heap.into()));
                let thread = self.threads.get_mut(&thread)?;
                let image = self.images.get_mut(&thread.image)?;
                let site = thread.site_in(heap, stack, image, &self.names, model);
                let block = Block {
                    size: block.bytes.min(super::blocks::LARGEST_BLOCK),
                    site,
                    added: 0,
                };
                if is_pool {
                    if let Some(stale) = image.declared.pool_blocks.insert((heap, address), block) {
                        image.count_free(address, stale, self.interval, &mut self.tree);
                    }
                    image.count_allocation(address, block, self.interval, &mut self.tree, self.now);
                } else {
                    if std::mem::take(&mut image.partial) {
                        model.processes.row_mut(image.upid).heap_unseen = None;
                    }
                    image.allocate(address, block, self.interval, &mut self.tree, self.now);
                }
            }
            Declaration::Free { image, heap, span } if is_pool(heap) => {
                let heap = self.names.find(heap.into());
                let image = self.images.get_mut(&image)?;
                let keys = (heap, span.address)..(heap, span.range().end);
                while let Some((&key, &block)) =
                    image.declared.pool_blocks.range(keys.clone()).next()
                {
                    image.declared.pool_blocks.remove(&key);
                    image.count_free(key.1, block, self.interval, &mut self.tree);
                }
            }
            Declaration::Free { image, span, .. } => {
                let image = self.images.get_mut(&image)?;
                image.free(span.address, self.interval, &mut self.tree);
            }
        }
        Some(())
    }

    /// Asks for reports, and takes a ledger for a program that a reporter keeps from asking for one.
    pub(super) fn tick_reporters(&mut self, now: u64) {
        if now >= self.next_report {
            self.next_report = now + REPORT_PERIOD;
            self.header().report_requests.fetch_add(1, Relaxed);
        }
        for image in self.images.values_mut() {
            if image.declared.runs.notice_hang(now) {
                self.pauses.push(Pause {
                    upid: image.upid,
                    reason: Reason::Report,
                    ticket: None,
                });
            }
        }
    }
}

/// A copy of what `image` has declared. Reports belong to the one ledger that follows them.
pub(super) fn declared(
    image: &mut Image,
    names: &Names,
    interval: u64,
    reason: Reason,
) -> Declared {
    let owned = |range, owner| {
        Some(OwnedRange {
            range,
            owner: names.text(owner)?,
        })
    };
    let pool_block = |(&(pool, address), block): (&(NameId, u64), &Block)| PoolBlock {
        range: Range::of(address..address.saturating_add(block.size)),
        weight: if interval == 0 {
            1.0
        } else {
            weight(block.size, interval)
        },
        stack: image.tally.site_id(block.site),
        pool: names.text(pool).unwrap_or_default(),
    };
    let (mappings, ranges) = (image.mappings.iter(), image.declared.ranges.0.iter());
    Declared {
        stack_owners: Arc::clone(&image.declared.site_owners),
        mappings: mappings
            .filter(|mapped| mapped.content != super::mappings::Content::Arena)
            .filter_map(|mapped| owned(Range::of(mapped.range.clone()), mapped.owner))
            .collect(),
        ranges: ranges
            .filter_map(|(&start, named)| owned(Range::of(start..named.end), named.owner))
            .collect(),
        pool_blocks: image.declared.pool_blocks.iter().map(pool_block).collect(),
        runs: image.declared.runs.take(reason),
    }
}
