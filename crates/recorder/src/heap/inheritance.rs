//! Keeps a heap in the total for as long as any process has it.
//!
//! The blocks that a child inherits by `fork` count for the parent. If the parent ends first, as
//! when a program becomes a daemon, they pass to the child, less those that it has freed.

use super::Heap;
use super::blocks::{Block, LiveBlocks};
use super::image::Image;
use super::peak::{Draw, Peak};
use super::tally::{Weighed, weigh};
use crate::model::{Model, Place};
use ptally_store::{Blocks, CallsiteId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::rc::Rc;

/// Of a longer line of forks with no exec, only the largest heaps are followed.
const MOST_ANCESTORS: usize = 8;
/// A fork whose child is not heard of within this many nanoseconds has failed.
const FORK_TIMEOUT: u64 = 5_000_000_000;

/// What an image with forked children leaves for them.
#[derive(Default)]
struct ParentHeap {
    /// Its blocks that it has freed since, which they still have.
    freed: FxHashMap<u64, Block>,
    /// Once it has ended: its other blocks, and each site's stack and whether it is in arenas.
    blocks: LiveBlocks,
    stacks: FxHashMap<u32, (CallsiteId, bool)>,
}

impl ParentHeap {
    fn block(&self, address: u64) -> Option<Block> {
        (self.freed.get(&address).copied()).or_else(|| self.blocks.get(address))
    }
}

/// What a child has of one ancestor's blocks.
struct Share {
    parent_heap: Rc<RefCell<ParentHeap>>,
    /// The live blocks at the fork, by the ancestor's site.
    sites: Rc<Vec<(u32, Blocks)>>,
    /// The image that they count for, by its id on the wire.
    holder: u32,
    /// If that is this image: its own site and the bytes left, by the ancestor's site.
    adopted: FxHashMap<u32, (u32, i64)>,
}

/// A fork whose child has yet to announce itself.
struct PendingFork {
    ts: u64,
    inheritance: Inheritance,
}

/// An image's side of inheritance, as a parent and as a child.
#[derive(Default)]
pub(super) struct Inheritance {
    parent_heap: Option<Rc<RefCell<ParentHeap>>>,
    shares: Vec<Share>,
    /// The inherited blocks that the image has freed.
    freed: Rc<FxHashSet<u64>>,
    /// By their ids on the wire.
    forks: FxHashMap<u32, PendingFork>,
}

impl Inheritance {
    /// A generous bound on the usable bytes that the image was forked with, by its ancestors' samples.
    pub fn most_usable(&self, interval: u64) -> u64 {
        const ROUNDING_PER_BLOCK: i64 = 24;
        let mut sum = Blocks::default();
        let sites = self.shares.iter().flat_map(|share| share.sites.iter());
        sites.for_each(|&(_, live)| super::tally::add(&mut sum, 1, live));
        let usable = sum.size as f64 * 1.25 + (sum.count * ROUNDING_PER_BLOCK) as f64;
        (usable + 3.0 * (sum.variance.max(0.0).sqrt() + interval as f64)) as u64
    }

    /// Whether a child that the image has forked may still announce itself.
    pub fn expects_child(&self) -> bool {
        !self.forks.is_empty()
    }

    /// Lets go of the forks that gave no child.
    pub fn expire_forks(&mut self, now: u64) {
        self.forks
            .retain(|_, fork| now.saturating_sub(fork.ts) < FORK_TIMEOUT);
    }

    /// Notes that the image has freed a block of its own.
    #[inline(always)]
    pub fn freed_own(&mut self, address: u64, block: Block) {
        if self.parent_heap.is_some() {
            self.keep_for_children(address, block);
        }
    }

    #[cold]
    fn keep_for_children(&mut self, address: u64, block: Block) {
        self.parent_heap
            .take_if(|parent_heap| Rc::strong_count(parent_heap) == 1);
        if let Some(parent_heap) = &self.parent_heap {
            parent_heap
                .borrow_mut()
                .freed
                .entry(address)
                .or_insert(block);
        }
    }
}

impl Image {
    /// Sets aside what the child of `fork` will inherit from the image `id`, which is this one.
    pub fn expect_child(&mut self, id: u32, fork: u32, ts: u64) {
        let inheritance = self.fork_now(id);
        self.inheritance
            .forks
            .insert(fork, PendingFork { ts, inheritance });
    }

    /// What the child of `fork` inherits. If that was not announced, it gets the heap as it is now.
    pub fn inheritance_for(&mut self, id: u32, fork: u32) -> Inheritance {
        let Some(PendingFork {
            mut inheritance, ..
        }) = self.inheritance.forks.remove(&fork)
        else {
            return self.fork_now(id);
        };
        // An ancestor may have ended since the fork.
        for share in &mut inheritance.shares {
            let is_same = |own: &&Share| Rc::ptr_eq(&own.parent_heap, &share.parent_heap);
            if let Some(own) = self.inheritance.shares.iter().find(is_same) {
                share.holder = own.holder;
            }
        }
        inheritance
    }

    fn fork_now(&mut self, id: u32) -> Inheritance {
        let own = &mut self.inheritance;
        let mut shares: Vec<_> = (own.shares.iter())
            .map(|share| Share {
                parent_heap: Rc::clone(&share.parent_heap),
                sites: Rc::clone(&share.sites),
                holder: share.holder,
                adopted: FxHashMap::default(),
            })
            .collect();
        let sites: Vec<_> = self.tally.own_live().collect();
        if !sites.is_empty() {
            shares.push(Share {
                parent_heap: Rc::clone(own.parent_heap.get_or_insert_default()),
                sites: Rc::new(sites),
                holder: id,
                adopted: FxHashMap::default(),
            });
        }
        if shares.len() > MOST_ANCESTORS {
            let bytes = |share: &Share| share.sites.iter().map(|(_, live)| live.size).sum::<i64>();
            shares.sort_by_cached_key(|share| std::cmp::Reverse(bytes(share)));
            shares.truncate(MOST_ANCESTORS);
        }
        Inheritance {
            shares,
            freed: Rc::clone(&own.freed),
            ..Inheritance::default()
        }
    }

    /// Handles the free of a block that the image did not allocate.
    #[cold]
    pub fn free_inherited(&mut self, address: u64, interval: u64, tree: &mut Peak) {
        let own = &mut self.inheritance;
        if !own.shares.is_empty() && Rc::make_mut(&mut own.freed).insert(address) {
            (0..own.shares.len()).for_each(|share| self.take_out(share, address, interval, tree));
        }
    }

    /// Takes the block at `address` out of a share, if that counts for this image and has it.
    fn take_out(&mut self, share: usize, address: u64, interval: u64, tree: &mut Peak) {
        let share = &mut self.inheritance.shares[share];
        if let Some(block) = share.parent_heap.borrow().block(address)
            && let Some((site, left)) = share.adopted.get_mut(&block.site)
            && let blocks = weigh(address, block.size, interval)
            && blocks.size <= *left
        {
            *left -= blocks.size;
            self.tally.free(*site, summed(blocks, interval), tree);
        }
    }

    /// Makes a share count for this image.
    fn adopt(&mut self, index: usize, interval: u64, tree: &mut Peak, model: &mut Model, now: u64) {
        let share = &self.inheritance.shares[index];
        let (parent_heap, sites) = (Rc::clone(&share.parent_heap), Rc::clone(&share.sites));
        let pid = model.processes.get(self.upid).row.pid;
        let (upid, utid) = (
            self.upid,
            model
                .processes
                .thread(self.upid, pid.main_thread(), "", now),
        );
        let parent_heap = parent_heap.borrow();
        let mut sites: FxHashMap<_, _> = sites.iter().copied().collect();
        for &address in self.inheritance.freed.iter() {
            if let Some(block) = parent_heap.block(address)
                && let Some(live) = sites.get_mut(&block.site)
                && let freed = weigh(address, block.size, interval)
                && freed.size <= live.size
            {
                super::tally::add(live, -1, freed);
            }
        }
        for (old, live) in sites {
            if let Some(&(callsite, is_in_arenas)) =
                parent_heap.stacks.get(&old).filter(|_| live.size > 0)
            {
                let place = Place {
                    upid,
                    utid,
                    callsite,
                };
                let heap = match is_in_arenas {
                    true => ptally_store::PYTHON_HEAP.into(),
                    false => self.heap_name(),
                };
                let id = model.new_site(place, Some(heap), None);
                let site = self.tally.add_inherited_site(id);
                self.tally.allocate(site, summed(live, interval), tree, now);
                let share = &mut self.inheritance.shares[index];
                share.adopted.insert(old, (site, live.size));
            }
        }
    }
}

fn summed(blocks: Blocks, interval: u64) -> Weighed {
    Weighed {
        blocks,
        draw: if interval == 0 {
            Draw::Exact
        } else {
            Draw::Sum
        },
        added: 0,
    }
}

impl Heap {
    /// Passes what counted for the image `id`, which has ended, to the youngest that has it too.
    pub(super) fn pass_on(&mut self, id: u32, model: &mut Model) {
        let inherits = |image: &Image| {
            !image.tally.has_ended()
                && (image.inheritance.shares.iter()).any(|share| share.holder == id)
        };
        let mut children: Vec<_> = (self.images.iter())
            .filter_map(|(&child, image)| inherits(image).then_some(child))
            .collect();
        let Some(image) = self.images.get_mut(&id).filter(|_| !children.is_empty()) else {
            return;
        };
        if let Some(parent_heap) = image.inheritance.parent_heap.clone() {
            let mut parent_heap = parent_heap.borrow_mut();
            if parent_heap.stacks.is_empty() {
                parent_heap.stacks = image.hooked_stacks().collect();
                parent_heap.blocks = std::mem::take(&mut image.blocks);
            }
        }
        children.sort_unstable();
        // A child that is heard of late may find that an elder one has inherited already.
        let mut holders = FxHashMap::default();
        for (&child, image) in (self.images.iter()).filter(|(_, image)| !image.tally.has_ended()) {
            let held = (image.inheritance.shares.iter()).filter(|share| share.holder == child);
            holders.extend(held.map(|share| (Rc::as_ptr(&share.parent_heap), child)));
        }
        for child in children.into_iter().rev() {
            let Some(image) = self.images.get_mut(&child) else {
                continue;
            };
            for index in 0..image.inheritance.shares.len() {
                let share = &mut image.inheritance.shares[index];
                if share.holder == id {
                    share.holder = *holders
                        .entry(Rc::as_ptr(&share.parent_heap))
                        .or_insert(child);
                    if share.holder == child {
                        image.adopt(index, self.interval, &mut self.tree, model, self.now);
                    }
                }
            }
        }
    }
}
