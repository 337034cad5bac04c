//! Works out every byte that placing the agent will write, before any is written.

use super::detour::{Destination, Detour, REACH, Stub};
use super::functions;
use super::hooks::{Hooks, Planner};
use super::image::{self, GRAIN, Image};
use super::program::Program;
use super::remains;
use super::space::{self, Space};
use ptally_agent::placed::bootstrap;
use ptally_agent::placed::layout::{Entry, MAGIC, MOST_PATCHES, Orders, Patch, Remains};
use ptally_base::Diagnostic;
use ptally_os::linux::injection::Injectee;
use ptally_wire::{self as wire, Header};
use std::mem::offset_of;
use std::ops::Range;

/// Every ring has room for this many slots and their lanes, so that a thread which is late to leave
/// one recording stays within the next one's.
pub const MOST_SLOTS: usize = 1 << 16;

/// What leads the first thread that comes by to the bootstrap.
pub struct Triggers {
    /// Where the bootstrap goes, after a journal of the patches.
    pub address: u64,
    pub bytes: Vec<u8>,
    pub stubs: Vec<Stub>,
}

impl Triggers {
    /// Leads as many of `detours` to the bootstrap as there is room for, by their order.
    fn new(
        detours: &[(u64, &Detour)],
        space: &mut Space,
        words: u64,
        naps: u64,
    ) -> Result<Self, Diagnostic> {
        let body = [bootstrap::code(), &words.to_le_bytes(), &naps.to_le_bytes()].concat();
        let attempt = |detours: &[(u64, &Detour)]| {
            let mut space = space.clone();
            // Stubs have the fewest places to choose from, so they choose first.
            let mut place = |&(entry, detour): &(u64, &Detour)| {
                space.stub(detour, entry, Destination::Bootstrap(0))
            };
            let drafts: Vec<_> = detours.iter().map(&mut place).collect::<Option<_>>()?;
            let mut bytes = MAGIC.to_le_bytes().to_vec();
            bytes.extend(remains::journal(&patches_of(&drafts)));
            let address = space.take(bytes.len() + body.len(), None)?;
            let start = Destination::Bootstrap(address + bytes.len() as u64);
            bytes.extend(&body);
            let stubs =
                (drafts.iter().zip(detours)).map(|(draft, (_, it))| it.stub(draft.place, start));
            let stubs = stubs.collect::<Option<_>>()?;
            Some((
                Self {
                    address,
                    bytes,
                    stubs,
                },
                space,
            ))
        };
        let (mut chosen, mut best) = (Vec::new(), None);
        for &detour in detours {
            chosen.push(detour);
            match attempt(&chosen) {
                Some(found) => best = Some(found),
                None => _ = chosen.pop(),
            }
        }
        let (triggers, rest) = best.ok_or_else(|| {
            Diagnostic::new(
                "its code leaves no padding for the few hundred bytes that start the agent",
            )
        })?;
        *space = rest;
        Ok(triggers)
    }

    /// At the entry point of a program that has not begun.
    pub fn at_entry_point(
        injectee: &Injectee,
        program: &Program,
        space: &mut Space,
        naps: u64,
    ) -> Result<Self, Diagnostic> {
        let (entry, segment) = &program.entry_point;
        let mut planner = Planner {
            injectee,
            leftovers: &[],
            taken: Vec::new(),
            is_at_rest: true,
        };
        let detour = planner.detour(*entry, segment, 6);
        let detour = detour.ok_or_else(|| unpatchable("entry point"))?;
        Self::new(&[(*entry, &detour)], space, program.words(), naps)
    }

    pub fn patches(&self) -> Vec<Patch> {
        patches_of(&self.stubs)
    }
}

fn patches_of(stubs: &[Stub]) -> Vec<Patch> {
    stubs
        .iter()
        .flat_map(|stub| &stub.patches)
        .copied()
        .collect()
}

fn unpatchable(name: &str) -> Diagnostic {
    Diagnostic::new(format!(
        "the first instructions of its {name} cannot be replaced safely"
    ))
}

impl Program {
    /// The two words that the bootstrap shares with us. The kernel leaves the last eight bytes of
    /// the first stack unused.
    pub fn words(&self) -> u64 {
        self.orders.first_stack - 8
    }
}

/// The agent and its hooks.
pub struct Blueprint {
    pub orders: Orders,
    /// What the bootstrap's file holds besides them, by offset.
    pub contents: Vec<(u64, Vec<u8>)>,
    pub file_bytes: u64,
    pub hooks: Hooks,
    unloadable: Vec<(Range<u64>, Vec<u8>)>,
}

impl Blueprint {
    /// `caves` is the room that there is without a new mapping.
    pub fn new(
        injectee: &Injectee,
        program: &Program,
        caves: &mut Space,
        is_new: bool,
    ) -> Result<Self, Diagnostic> {
        let (mut plan, image) = Self::lay_out(program)?;
        plan.orders.is_new = is_new.into();
        let islands = (plan.orders.islands.iter()).filter(|island| island[1] != 0);
        let mut islands = Space(islands.map(|&[start, ..]| start..start + GRAIN).collect());
        // A new program still has the patch at its entry point, and its padding.
        let kept = (program.leftovers.patches.iter()).filter(|_| is_new);
        let mut planner = Planner {
            injectee,
            leftovers: &program.leftovers.patches,
            taken: kept
                .map(|it| it.address..it.address + u64::from(it.length))
                .collect(),
            is_at_rest: is_new,
        };
        let spaces = &mut [&mut islands, caves];
        plan.hooks = planner.hooks(&program.functions, spaces, |entry| image.address(entry));
        match plan.hooks.missing {
            Some(name) => Err(unpatchable(name)),
            None if plan.hooks.patches().len() > MOST_PATCHES => {
                Err(Diagnostic::new("it has too many allocators"))
            }
            None => Ok(plan),
        }
    }

    /// Where the agent goes: where an earlier recording has left it, or else in new mappings.
    fn lay_out(program: &Program) -> Result<(Self, Image), Diagnostic> {
        let build = image::build();
        let is_usable = |orders: &&Orders| {
            let mut addresses = orders.islands.iter().map(|island| island[0]);
            orders.remains.build == build && addresses.all(|address| address < 1 << 56)
        };
        let earlier = (program.leftovers.agents.iter()).find(is_usable);
        let ring_bytes = (wire::shared_bytes(MOST_SLOTS, 0) as u64).next_multiple_of(GRAIN);
        let length = GRAIN + Image::linked_at(0).end + ring_bytes;
        let address = (earlier.map(|orders| orders.address))
            // Processors predict near jumps better.
            .or_else(|| space::island(&program.regions, program.orders.allocator, length, &[]))
            .or_else(|| space::far_from_all(&program.regions, length))
            .filter(|address| address.checked_add(2 * length).is_some())
            .ok_or_else(|| Diagnostic::new("its address space has no room for the agent"))?;
        let base = address + GRAIN;
        let image = Image::linked_at(base);
        let ring = base + image.end;
        let mut plan = Self {
            orders: Orders {
                address,
                length: if earlier.is_some() { 0 } else { length },
                start: image.address(Entry::Start),
                remains: Remains {
                    magic: MAGIC,
                    build,
                    journal: image.address(Entry::Journal),
                    state: ring + offset_of!(Header, state) as u64,
                    recorder_lock: ring + offset_of!(Header, recorder_lock) as u64,
                },
                image: base,
                data: base + image.data,
                zeroes: base + (image.bytes.len() as u64).next_multiple_of(GRAIN),
                ring,
                ring_bytes,
                ..program.orders
            },
            contents: Vec::new(),
            file_bytes: length,
            hooks: Hooks::default(),
            unloadable: program.unloadable.clone(),
        };
        if let Some(earlier) = earlier {
            (plan.orders.islands, plan.orders.unwind_index) =
                (earlier.islands, earlier.unwind_index);
        } else {
            let part = |range: &Range<usize>| {
                (
                    GRAIN + range.start as u64,
                    image.bytes[range.clone()].to_vec(),
                )
            };
            plan.contents = image.segments.iter().map(part).collect();
            plan.add_islands(program);
        }
        Ok((plan, image))
    }

    /// Adds one near each module that has hooks. If the executable needs an unwind index, the first
    /// is near that, and holds it.
    fn add_islands(&mut self, program: &Program) {
        let mut placed: Vec<Range<u64>> = Vec::new();
        let agent = [Range {
            start: self.orders.address,
            end: self.orders.address + self.orders.length,
        }];
        let mut entries = &program.unwind_entries[..];
        let hooked = program.functions.iter().map(|function| function.address);
        for code in entries
            .first()
            .map(|entry| entry.0)
            .into_iter()
            .chain(hooked)
        {
            let entries = std::mem::take(&mut entries);
            let bytes = GRAIN + (unwind_index(0, entries).len() as u64).next_multiple_of(GRAIN);
            if placed
                .iter()
                .all(|island| island.start.abs_diff(code) > REACH / 4 * 3)
                && placed.len() < self.orders.islands.len()
                && let Some(start) = space::island(
                    &program.regions,
                    code,
                    bytes,
                    &[&placed[..], &agent].concat(),
                )
            {
                let index = unwind_index(start + GRAIN, entries);
                if !index.is_empty() {
                    self.orders.unwind_index = [start + GRAIN, index.len() as u64];
                    self.contents.push((self.file_bytes + GRAIN, index));
                }
                self.orders.islands[placed.len()] = [start, bytes, self.file_bytes];
                self.file_bytes += bytes;
                placed.push(start..start + bytes);
            }
        }
    }

    /// Triggers at the functions that allocate, in the very places where their hooks will be.
    pub fn triggers(
        &self,
        program: &Program,
        space: &mut Space,
        naps: u64,
    ) -> Result<Triggers, Diagnostic> {
        const MOST: usize = 12;
        let stays = |at: u64| {
            !self
                .unloadable
                .iter()
                .any(|(module, _)| module.contains(&at))
        };
        let mut allocating: Vec<_> = (self.hooks.planned.iter())
            .filter(|it| functions::rank(it.function.known.hook) > 0 && stays(it.function.address))
            .collect();
        allocating.sort_by_key(|it| !functions::BUSIEST.contains(&it.function.known.name));
        let detours = allocating
            .iter()
            .take(MOST)
            .map(|it| (it.function.address, &it.detour));
        Triggers::new(&detours.collect::<Vec<_>>(), space, program.words(), naps)
    }

    /// Drops the hooks of libraries that have been unloaded since they were planned.
    pub fn drop_unloaded(&mut self, injectee: &Injectee) {
        for (module, start) in &self.unloadable {
            if !injectee
                .bytes(module.start, start.len())
                .is_ok_and(|now| now == *start)
            {
                self.hooks
                    .planned
                    .retain(|it| !module.contains(&it.function.address));
            }
        }
    }
}

/// The `.eh_frame_hdr` of `entries` for `address`; nothing if there are none.
fn unwind_index(address: u64, entries: &[(u64, u64)]) -> Vec<u8> {
    if entries.is_empty() {
        return Vec::new();
    }
    // The version, then the encodings of a pointer that is not used, of the count and of the table.
    let mut index = vec![1, 0x03, 0x03, 0x3b, 0, 0, 0, 0];
    index.extend((entries.len() as u32).to_le_bytes());
    let offset = |at: u64| (at.wrapping_sub(address) as u32).to_le_bytes();
    index.extend(
        entries
            .iter()
            .flat_map(|&(code, entry)| [offset(code), offset(entry)])
            .flatten(),
    );
    index
}
