//! What the heap source keeps for one process image and its threads.

use super::blocks::{Block, LARGEST_BLOCK, LiveBlocks};
use super::copies::StackCopy;
use super::inheritance::Inheritance;
use super::mappings::{Mapped, Mappings};
use super::owners::{Declarations, NameId, Names};
use super::peak::Peak;
use super::tally::{Tally, Weighed};
use crate::model::{Model, Place};
use crate::resolver::StackResolver;
use crate::space::Mapping;
use crate::stacks::Frame;
use ptally_base::{Language, Origin, Provenance};
use ptally_process::RuntimeFrame;
use ptally_store::{CallsiteId, FrameId, Upid, Utid};
use ptally_wire::{self as wire, BlockEvent, ReturnAddresses};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

/// Perfetto's name for the C heap.
const HEAP_NAME: &str = "libc.malloc";

#[derive(Default)]
pub(super) struct Image {
    pub upid: Upid,
    pub forked: bool,
    /// Its ring, and its address space, if its agent was placed.
    pub placed: Option<super::rings::Placed>,
    pub memory: Option<ptally_os::linux::injection::Injectee>,
    /// The program's allocator is out of the hooks' sight, so the blocks here are not its heap.
    pub partial: bool,
    /// The ring's head when the image was seen to be over. Nothing of it comes after that.
    pub last_position: Option<u64>,
    pub tally: Tally,
    pub blocks: LiveBlocks,
    pub mappings: Mappings,
    pub inheritance: Inheritance,
    pub declared: Declarations,
    /// The agent's own memory.
    pub own_ranges: Vec<Range<u64>>,
    /// Blocks that were handed out again with no free seen in between.
    pub missed_frees: u64,
    /// When the last module was announced. Each is announced before a stack uses it, so that moment
    /// of the address space is right for the stacks that follow, whatever samplers report meanwhile.
    modules_ts: Option<u64>,
    /// By return address, or by the id of a source frame. `None` stands for the agent's own code.
    frames: FxHashMap<u64, Option<FrameId>>,
    /// The return addresses in `frames` that lie outside every module.
    generated: BTreeSet<u64>,
    agent: Range<u64>,
    /// By thread, stack, heap and owner: the index in the tally.
    sites: FxHashMap<(Utid, CallsiteId, NameId, NameId), u32>,
    heap_name: Option<Arc<str>>,
}

/// What applying an event needs besides its image and thread.
pub(super) struct Context<'a> {
    pub interval: u64,
    pub now: u64,
    pub names: &'a Names,
    pub tree: &'a mut Peak,
    pub model: &'a mut Model,
}

#[derive(Clone, Copy)]
struct Handle {
    callsite: CallsiteId,
    /// The owner of the handle's last allocation, and the index in the tally that it went to.
    site: Option<(NameId, u32)>,
}

#[derive(Default)]
pub(super) struct Thread {
    /// Its image's id on the wire.
    pub image: u32,
    pub utid: Utid,
    /// The owner of its innermost scope.
    pub owner: NameId,
    /// The same, unless that scope takes only blocks.
    pub mapping_owner: NameId,
    /// The last stack: the call site at each depth, after that of the root's caller.
    chain: Vec<Option<CallsiteId>>,
    /// A stack's blocks in CPython's arenas count under a handle of their own, beyond the others.
    handles: Vec<Option<Handle>>,
    /// The blocks whose reallocation is under way; a signal handler can make it more than one.
    pub detached: Vec<(u64, Option<Block>)>,
    /// The same for a remapping.
    pub remapping: Vec<Mapped>,
    pub copy: StackCopy,
}

impl Thread {
    /// Notes that the state on the wire now belongs to `utid`.
    pub fn assign(&mut self, image: u32, utid: Utid) {
        if (self.image, self.utid) != (image, utid) {
            *self = Self {
                image,
                utid,
                owner: self.owner,
                mapping_owner: self.mapping_owner,
                copy: std::mem::take(&mut self.copy),
                ..Self::default()
            };
        }
    }

    /// Holds the block at `address` aside until its reallocation is over.
    fn detach(&mut self, address: u64, image: &mut Image) {
        self.detached.push((address, image.blocks.remove(&address)));
    }

    /// Counts the block that was last held aside as freed.
    fn drop_detached(&mut self, image: &mut Image, interval: u64, tree: &mut Peak) {
        match self.detached.pop() {
            Some((address, Some(old))) => image.count_free(address, old, interval, tree),
            Some((address, None)) => image.free_inherited(address, interval, tree),
            None => {}
        }
    }

    /// Handles [`wire::Event::Stack`].
    pub fn define_stack(
        &mut self,
        handle: usize,
        kept: usize,
        new_frames: ReturnAddresses,
        truncated: bool,
        image: &mut Image,
        model: &mut Model,
    ) {
        if kept == 0 || kept >= self.chain.len() {
            // Frames that were to be kept and that we do not have went with a lost message.
            let root = (truncated || kept != 0).then(|| model.stacks.intern([]));
            self.chain.clear();
            self.chain.resize(1 + kept.min(wire::MAX_FRAMES), root);
        }
        self.chain.truncate(kept.saturating_add(1));
        let mut leaf = self.chain.last().copied().flatten();
        for pc in new_frames.iter() {
            if let Some(frame) = image.frame(pc, model) {
                leaf = Some(model.stacks.callsite(leaf, frame));
            }
            self.chain.push(leaf);
        }
        self.set_stack(handle, leaf);
    }

    /// Makes `handle` stand for the stack `leaf`.
    pub fn set_stack(&mut self, handle: usize, leaf: Option<CallsiteId>) {
        if handle < wire::STACK_HANDLES {
            self.handles
                .resize(self.handles.len().max(handle + 1), None);
            self.handles[handle] = leaf.map(|callsite| Handle {
                callsite,
                site: None,
            });
            if let Some(twin) = self.handles.get_mut(handle ^ wire::SMALL_OBJECT as usize) {
                *twin = None;
            }
        }
    }

    /// The thread and the stack that `handle` stands for.
    pub fn place(&self, handle: u32, image: &Image, model: &mut Model) -> Place {
        let known = self.handles.get(handle as usize).copied().flatten();
        let callsite = known.map_or_else(|| model.stacks.intern([]), |handle| handle.callsite);
        Place {
            upid: image.upid,
            utid: self.utid,
            callsite,
        }
    }

    /// The index in the image's tally for allocations under `handle`.
    #[inline(always)]
    pub fn site(
        &mut self,
        handle: u32,
        image: &mut Image,
        names: &Names,
        model: &mut Model,
    ) -> u32 {
        match self.handles.get(handle as usize) {
            Some(&Some(Handle {
                site: Some((owner, site)),
                ..
            })) if owner == self.owner => site,
            _ => self.find_site(handle, image, names, model),
        }
    }

    #[cold]
    fn find_site(
        &mut self,
        handle: u32,
        image: &mut Image,
        names: &Names,
        model: &mut Model,
    ) -> u32 {
        let plain = handle ^ wire::SMALL_OBJECT;
        let site = if plain < wire::SMALL_OBJECT || plain == wire::NO_STACK {
            if let Some(&known) = self.handles.get(plain as usize) {
                (self.handles).resize(self.handles.len().max(handle as usize + 1), None);
                self.handles[handle as usize] = known;
            }
            let site = self.site_in(NameId::SMALL_OBJECTS, plain, image, names, model);
            image.tally.set_in_arenas(site);
            site
        } else {
            self.site_in(NameId::default(), handle, image, names, model)
        };
        if let Some(Some(known)) = self.handles.get_mut(handle as usize) {
            known.site = Some((self.owner, site));
        }
        site
    }

    /// As [`Self::site`], for a block of `heap`. The C heap has no name.
    pub fn site_in(
        &self,
        heap: NameId,
        handle: u32,
        image: &mut Image,
        names: &Names,
        model: &mut Model,
    ) -> u32 {
        let place = self.place(handle, image, model);
        *image
            .sites
            .entry((place.utid, place.callsite, heap, self.owner))
            .or_insert_with(|| {
                let heap_name = names.text(heap).unwrap_or_else(|| {
                    Arc::clone(image.heap_name.get_or_insert_with(|| HEAP_NAME.into()))
                });
                let id = model.new_site(place, Some(heap_name), names.text(self.owner));
                if let Some(owner) = names.text(self.owner) {
                    Arc::make_mut(&mut image.declared.site_owners).insert(id, owner);
                }
                image.tally.add_site(id)
            })
    }
}

impl Image {
    pub fn new(upid: Upid, forked: bool) -> Self {
        Self {
            upid,
            forked,
            ..Self::default()
        }
    }

    pub fn add_module(&mut self, mapping: Mapping, ts: u64, model: &mut Model) {
        let (range, ts) = (mapping.range.clone(), ts.max(self.modules_ts.unwrap_or(0)));
        self.modules_ts = Some(ts);
        if model.processes.space_mut(self.upid).map_listed(mapping, ts) {
            self.frames.retain(|pc, _| !range.contains(pc));
        }
    }

    /// Takes the name and owner off `range`, and off the generated code that was seen in it.
    pub fn forget_range(&mut self, range: &Range<u64>) {
        self.declared.ranges.remove(range);
        for pc in self.generated.extract_if(range.start..=range.end, |_| true) {
            self.frames.remove(&pc);
        }
    }

    pub fn heap_name(&mut self) -> Arc<str> {
        Arc::clone(self.heap_name.get_or_insert_with(|| HEAP_NAME.into()))
    }

    /// The index in the tally, the stack, and whether it is in arenas, of each site whose heap the
    /// program has not declared.
    pub fn hooked_stacks(&self) -> impl Iterator<Item = (u32, (CallsiteId, bool))> {
        (self.sites.iter())
            .filter(|((_, _, heap, _), _)| {
                [NameId::default(), NameId::SMALL_OBJECTS].contains(heap)
            })
            .map(|(&(_, callsite, heap, _), &index)| {
                (index, (callsite, heap == NameId::SMALL_OBJECTS))
            })
    }

    /// Tells the recording of the mappings that no ledger has seen so far.
    pub fn write_mapped(&self, model: &mut Model) {
        let mapped = self.mappings.between_ledgers();
        if mapped != model.processes.get(self.upid).row.mapped_between_ledgers {
            model.processes.row_mut(self.upid).mapped_between_ledgers = mapped;
        }
    }

    /// The moment of the address space that holds for the stacks that come now.
    pub fn modules_time(&self) -> u64 {
        self.modules_ts.unwrap_or(0)
    }

    pub fn has_modules(&self) -> bool {
        self.modules_ts.is_some()
    }

    pub fn agent_start(&self) -> u64 {
        self.agent.start
    }

    pub fn set_agent(&mut self, range: Range<u64>) {
        self.agent = range;
    }

    /// Handles [`wire::Event::Source`].
    pub fn define_source(&mut self, sent: wire::SourceFrame, model: &mut Model) {
        let [function, file] = [sent.function, sent.file].map(String::from_utf8_lossy);
        let language = match sent.source.language {
            wire::Language::Python => Language::Python,
            wire::Language::JavaScript => Language::JavaScript,
        };
        let origin = match sent.source.is_built_in {
            true => Origin::BuiltIn,
            false => ptally_runtimes::origin(language, &function, &file),
        };
        let frame = Frame::Runtime(Arc::new(RuntimeFrame {
            function: function.into_owned(),
            file: (!file.is_empty()).then(|| file.into_owned()),
            line: Some(sent.source.line).filter(|&line| line > 0),
            provenance: Provenance { language, origin },
            is_compiled: sent.source.is_compiled,
        }));
        (self.frames).insert(sent.id | wire::IS_SOURCE, Some(model.stacks.frame(frame)));
    }

    /// The frame that the return address `pc` belongs to, unless it is the agent's.
    #[inline(always)]
    pub fn frame(&mut self, pc: u64, model: &mut Model) -> Option<FrameId> {
        if let Some(&known) = self.frames.get(&pc) {
            return known;
        }
        if pc & wire::IS_SOURCE != 0 {
            // Its definition went with a lost message.
            return Some(model.stacks.frame(Frame::Truncated));
        }
        let space = &model.processes.get(self.upid).space;
        let found = space.frame(pc.wrapping_sub(1), self.modules_time());
        if matches!(found, Frame::Jit { .. }) {
            self.generated.insert(pc);
        }
        let mut resolver = StackResolver {
            modules: &model.modules,
            name_generated: |address| self.declared.ranges.name_at(address),
        };
        let frame = resolver.frame(found).filter(|_| !self.agent.contains(&pc));
        let id = frame.map(|frame| model.stacks.frame(frame));
        self.frames.insert(pc, id);
        id
    }

    /// Applies an event about a block, from the ring or from a lane. Only a free needs no thread.
    /// `coming` is an address that a later event is likely to be about.
    #[inline(always)]
    pub fn apply(
        &mut self,
        event: BlockEvent,
        thread: Option<&mut Thread>,
        coming: u64,
        context: &mut Context,
    ) {
        self.blocks.prefetch(coming);
        let (interval, tree) = (context.interval, &mut *context.tree);
        let (new, thread) = match (event, thread) {
            (BlockEvent::Free(address), _) => return self.free(address, interval, tree),
            (BlockEvent::Allocate(new), Some(thread)) => (new, thread),
            (BlockEvent::Detach(address), Some(thread)) => return thread.detach(address, self),
            (BlockEvent::Reallocate(new), Some(thread)) => {
                thread.drop_detached(self, interval, tree);
                if new.address == 0 {
                    return;
                }
                (new, thread)
            }
            (_, None) => return,
        };
        let block = Block {
            size: new.size.min(LARGEST_BLOCK),
            site: thread.site(new.stack, self, context.names, context.model),
            added: new.added,
        };
        self.allocate(new.address, block, interval, tree, context.now);
    }

    #[inline(always)]
    pub fn allocate(
        &mut self,
        address: u64,
        block: Block,
        interval: u64,
        tree: &mut Peak,
        now: u64,
    ) {
        if let Some(stale) = self.blocks.insert(address, block) {
            self.missed_frees += 1;
            self.count_free(address, stale, interval, tree);
        }
        self.count_allocation(address, block, interval, tree, now);
    }

    #[inline(always)]
    pub fn free(&mut self, address: u64, interval: u64, tree: &mut Peak) {
        if let Some(block) = self.blocks.remove(&address) {
            self.count_free(address, block, interval, tree);
        } else {
            self.free_inherited(address, interval, tree);
        }
    }

    #[inline(always)]
    pub fn count_allocation(
        &mut self,
        address: u64,
        block: Block,
        interval: u64,
        tree: &mut Peak,
        now: u64,
    ) {
        let what = Weighed::block(address, block, interval);
        self.tally.allocate(block.site, what, tree, now);
    }

    #[inline(always)]
    pub fn count_free(&mut self, address: u64, block: Block, interval: u64, tree: &mut Peak) {
        self.inheritance.freed_own(address, block);
        let what = Weighed::block(address, block, interval);
        self.tally.free(block.site, what, tree);
    }
}
