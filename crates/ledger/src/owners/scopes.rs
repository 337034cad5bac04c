//! The bytes of scopes, named ranges and pools. Each inner range is taken out of what it lies in.

use super::{Declared, Kind, OwnedRange, OwnerRow, PoolBlock, fault_of, quoted};
use crate::{LiveBlock, LiveSet, SiteId, path};
use ptally_process::{Address, AddressRange, How, Runs};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

/// What lies where in the process.
#[derive(Clone, Copy)]
pub(super) struct Space<'a> {
    /// Sorted by address, samples too.
    pub live: LiveSet<'a>,
    /// The allocators' spans.
    pub heap: &'a Runs,
    pub accessible: &'a Runs,
}

fn common(a: &Range<Address>, b: &Range<Address>) -> Range<Address> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Those of ascending, disjoint `ranges` that overlap `range`.
fn overlapping<'a>(ranges: &'a [OwnedRange], range: &Range<Address>) -> &'a [OwnedRange] {
    let rest = &ranges[ranges.partition_point(|owned| owned.range.end <= range.start)..];
    &rest[..rest.partition_point(|owned| owned.range.start < range.end)]
}

impl<'a> Space<'a> {
    /// The recorded blocks that end after `address`, each with its weight.
    fn blocks_from(self, address: Address) -> impl Iterator<Item = (LiveBlock, f64)> {
        let is_before = move |block: &LiveBlock| {
            block.address < address && block.requested_range().end <= address
        };
        let (exact, sampled) = match self.live {
            LiveSet::Unknown => (None, &[][..]),
            LiveSet::Exact(blocks) => (Some(blocks.around(address)), &[][..]),
            LiveSet::Sampled { blocks, .. } => (
                None,
                &blocks[blocks.partition_point(|sample| is_before(&sample.block))..],
            ),
        };
        let exact = exact.into_iter().flatten().skip_while(is_before);
        let sampled = sampled.iter().map(|sample| (sample.block, sample.weight));
        exact.map(|block| (block, 1.0)).chain(sampled)
    }

    /// The recorded block that holds `address`.
    pub fn block_at(self, address: Address) -> Option<LiveBlock> {
        let (block, _) = self.blocks_from(address).next()?;
        (block.address <= address).then_some(block)
    }

    fn kind_at(self, address: Address) -> Kind {
        match self.heap.run_at(address).is_some() || self.block_at(address).is_some() {
            true => Kind::Heap,
            false => Kind::NonHeap,
        }
    }

    /// The bytes of `range` that are of `kind`. A reservation has none until it is accessible.
    fn bytes(self, range: Range<Address>, kind: Kind) -> f64 {
        let outside_heap = |piece: Range<Address>| piece.size() - self.heap.bytes_in(piece);
        match kind {
            Kind::Heap => range.size() as f64,
            Kind::NonHeap => self.accessible.within(range).map(outside_heap).sum::<u64>() as f64,
        }
    }
}

/// What the program's declarations say, without the blocks that reporters claimed.
pub(super) struct Scoped {
    pub rows: Vec<OwnerRow>,
    /// By stack: the requested bytes that have no owner.
    pub unclassified: FxHashMap<SiteId, u64>,
    /// The usable bytes of all recorded blocks.
    pub usable: u64,
    /// The part of them that nobody asked for, and no reporter counts.
    pub rounding: u64,
    pub problems: Vec<String>,
}

struct Sums<'a> {
    space: Space<'a>,
    declared: &'a Declared,
    /// By address: what a reporter counts the block as.
    claimed: &'a FxHashMap<Address, u64>,
    by_stack: FxHashMap<SiteId, f64>,
    /// Bytes, and whether a sample went into them.
    by_owner: FxHashMap<(Arc<str>, Kind), (f64, bool)>,
}

impl Scoped {
    pub fn measure(space: Space, declared: &Declared, claimed: &FxHashMap<Address, u64>) -> Self {
        let mut sums = Sums {
            space,
            declared,
            claimed,
            by_stack: FxHashMap::default(),
            by_owner: FxHashMap::default(),
        };
        let (mut usable, mut rounding) = (0.0, 0.0);
        for (block, weight) in space.blocks_from(Address::NULL) {
            let size = block.usable_range().size();
            let counted = claimed.get(&block.address).copied().unwrap_or_else(|| {
                *sums.by_stack.entry(block.stack).or_default() += weight * block.requested as f64;
                block.requested
            });
            usable += weight * size as f64;
            rounding += weight * size.saturating_sub(counted) as f64;
        }
        for OwnedRange { range, owner } in &declared.mappings {
            sums.add(
                owner,
                Kind::NonHeap,
                space.bytes(range.clone(), Kind::NonHeap),
                false,
            );
        }
        for OwnedRange { range, owner } in &declared.ranges {
            let kind = space.kind_at(range.start);
            let bytes = sums.take_from_base(range, kind, 1.0);
            sums.add(owner, kind, bytes, false);
        }
        sums.add_pool_blocks();

        let mut unclassified = FxHashMap::default();
        for (stack, bytes) in std::mem::take(&mut sums.by_stack) {
            match declared.stack_owners.get(&stack) {
                Some(owner) => sums.add(owner, Kind::Heap, bytes, sums.is_sampled()),
                None => _ = unclassified.insert(stack, bytes.round() as u64),
            }
        }
        let mut problems = Vec::new();
        let rows = sums.into_rows(&mut problems);
        Self {
            rows,
            unclassified,
            usable: usable as u64,
            rounding: rounding as u64,
            problems,
        }
    }
}

impl Sums<'_> {
    fn is_sampled(&self) -> bool {
        matches!(self.space.live, LiveSet::Sampled { .. })
    }

    fn add(&mut self, owner: &Arc<str>, kind: Kind, bytes: f64, is_estimate: bool) {
        let sum = self.by_owner.entry((Arc::clone(owner), kind)).or_default();
        *sum = (sum.0 + bytes, sum.1 || is_estimate);
    }

    /// Takes `range` out of the blocks or mappings that it lies in, and returns what it gains.
    fn take_from_base(&mut self, range: &Range<Address>, kind: Kind, weight: f64) -> f64 {
        let mut bytes = self.space.bytes(range.clone(), kind);
        if kind == Kind::NonHeap {
            for mapping in overlapping(&self.declared.mappings, range) {
                let shared = self.space.bytes(common(&mapping.range, range), kind);
                self.add(&mapping.owner, kind, -weight * shared, weight != 1.0);
            }
            return weight * bytes;
        }
        let blocks = self.space.blocks_from(range.start);
        for (block, stands_for) in blocks.take_while(|(block, _)| block.address < range.end) {
            let shared = stands_for * common(&block.requested_range(), range).size() as f64;
            if self.claimed.contains_key(&block.address) {
                bytes -= shared;
            } else {
                *self.by_stack.entry(block.stack).or_default() -= weight * shared;
            }
        }
        weight * bytes
    }

    fn is_reporters(&self, address: Address) -> bool {
        self.space
            .block_at(address)
            .is_some_and(|block| self.claimed.contains_key(&block.address))
    }

    /// The owner of the block or mapping that holds `address`.
    fn base_owner(&self, address: Address) -> Option<&Arc<str>> {
        match self.space.block_at(address) {
            Some(block) => self.declared.stack_owners.get(&block.stack),
            None => Some(
                &overlapping(
                    &self.declared.mappings,
                    &(address..address.saturating_add(1)),
                )
                .first()?
                .owner,
            ),
        }
    }

    /// A pool's block that was taken outside every scope stays with whatever it lies in.
    fn add_pool_blocks(&mut self) {
        let declared = self.declared;
        let mut blocks: Vec<&PoolBlock> = declared.pool_blocks.iter().collect();
        blocks.retain(|block| !block.range.is_empty() && !self.is_reporters(block.range.start));
        blocks.sort_unstable_by_key(|block| (block.range.start, Reverse(block.range.end)));
        // The blocks of other pools around this one: their ends, owners and weights.
        let mut around: Vec<(Address, Arc<str>, f64)> = Vec::new();
        for PoolBlock {
            range,
            weight,
            stack,
            pool,
        } in blocks
        {
            while around.pop_if(|(end, ..)| *end <= range.start).is_some() {}
            let named = overlapping(&declared.ranges, range).first();
            let named = named.filter(|named| named.range.start <= range.start);
            let outer = around
                .last()
                .cloned()
                .or_else(|| named.map(|named| (named.range.end, Arc::clone(&named.owner), 1.0)));
            let owner = match declared.stack_owners.get(stack) {
                Some(owner) => Arc::clone(owner),
                None if outer.is_some() || self.base_owner(range.start).is_some() => continue,
                None => format!("pools/{}", path::escape(pool)).into(),
            };
            let (kind, is_sampled) = (self.space.kind_at(range.start), self.is_sampled());
            let mut end = range.end;
            let bytes = match outer {
                Some((outer_end, outer_owner, stands_for)) => {
                    end = end.min(outer_end);
                    let bytes = weight * self.space.bytes(range.start..end, kind);
                    self.add(&outer_owner, kind, -bytes * stands_for, is_sampled);
                    bytes
                }
                None => self.take_from_base(range, kind, *weight),
            };
            self.add(&owner, kind, bytes, is_sampled);
            around.push((end, owner, *weight));
        }
    }

    fn into_rows(self, problems: &mut Vec<String>) -> Vec<OwnerRow> {
        let row = |((owner, kind), (bytes, is_estimate)): ((Arc<str>, Kind), (f64, bool))| {
            let fault = fault_of(&owner);
            problems.extend(fault.map(|fault| {
                format!(
                    "the owner {} {fault}; its bytes are under `bad-owner`",
                    quoted(&owner)
                )
            }));
            OwnerRow {
                path: fault.map_or(&*owner, |_| "bad-owner").to_owned(),
                kind,
                bytes: bytes.round() as u64,
                how: if is_estimate {
                    How::Estimated
                } else {
                    How::Counted
                },
                description: String::new(),
            }
        };
        let mut rows: Vec<_> = self.by_owner.into_iter().map(row).collect();
        rows.sort_unstable_by(|a, b| (&a.path, a.kind).cmp(&(&b.path, b.kind)));
        problems.sort_unstable();
        problems.dedup();
        rows
    }
}
