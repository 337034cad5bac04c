//! Works out every byte that placing the agent will write, before any is written.

use super::detour::{AROUND, Code, Destination, Detour, REACH, Stub};
use super::functions::{self, ESSENTIAL};
use super::image::{self, GRAIN, Image};
use super::program::{Function, Program};
use super::remains;
use super::space::{self, Space};
use ptally_agent::placed::bootstrap;
use ptally_agent::placed::layout::{Effect, Entry, MAGIC, Orders, Patch, Remains};
use ptally_base::Diagnostic;
use ptally_os::linux::injection::Injectee;
use ptally_wire::{self as wire, Header};
use std::mem::offset_of;
use std::ops::Range;

/// Every ring has room for this many slots and their lanes, so that a thread which is late to leave
/// one recording stays within the next one's.
pub const MOST_SLOTS: usize = 1 << 16;

/// A plan for the function at `entry`, which keeps off what is `taken` and adds to that.
fn detour(
    injectee: &Injectee,
    program: &Program,
    (entry, segment, arguments): (u64, &Range<u64>, u8),
    taken: &mut Vec<Range<u64>>,
    is_at_rest: bool,
) -> Option<Detour> {
    let start = entry.saturating_sub(AROUND[0]).max(segment.start);
    let length = (entry + AROUND[1]).min(segment.end).checked_sub(start)?;
    let bytes = injectee.bytes(start, length as usize).ok()?;
    let mut code = Code { start, bytes };
    (program.leftovers.patches.iter()).for_each(|patch| code.undo(patch));
    // A breakpoint or a probe has hidden its first instruction.
    let is_trap =
        code.bytes.get((entry - start) as usize) == Some(&0xcc) && cfg!(target_arch = "x86_64");
    let detour = Detour::plan(code, entry, arguments, taken, is_at_rest).filter(|_| !is_trap)?;
    taken.extend(detour.ranges());
    Some(detour)
}

/// What leads the first thread that comes by to the bootstrap.
pub struct Triggers {
    /// Where the bootstrap goes, after a journal of the patches.
    pub address: u64,
    pub bytes: Vec<u8>,
    pub stubs: Vec<Stub>,
}

impl Triggers {
    /// Leads as many of `detours` to the bootstrap as there is room for, from the first.
    fn new(
        detours: &[(u64, &Detour)],
        space: &mut Space,
        words: u64,
        naps: u64,
    ) -> Result<Self, Diagnostic> {
        let body = [bootstrap::code(), &words.to_le_bytes(), &naps.to_le_bytes()].concat();
        let attempt = |count: usize| {
            let mut space = space.clone();
            // Stubs have the fewest places to choose from, so they choose first.
            let mut place = |&(entry, detour): &(u64, &Detour)| {
                space.stub(detour, entry, Destination::Bootstrap(0))
            };
            let drafts: Vec<_> = detours[..count]
                .iter()
                .map(&mut place)
                .collect::<Option<_>>()?;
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
        let (triggers, rest) = (1..=detours.len()).rev().find_map(attempt).ok_or_else(|| {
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
        let detour = detour(
            injectee,
            program,
            (*entry, segment, 6),
            &mut Vec::new(),
            true,
        );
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
    /// In the order in which they go in.
    pub stubs: Vec<Stub>,
    /// The allocator's functions that are left as they are.
    pub unhooked: Vec<&'static str>,
    /// For the functions that allocate, the likeliest first.
    allocating: Vec<(u64, Detour)>,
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
        let mut taken: Vec<_> = kept
            .map(|it| it.address..it.address + u64::from(it.length))
            .collect();
        let mut ranked = Vec::new();
        for function in &program.functions {
            let Function { known, address, .. } = *function;
            if known.hook.effect == Effect::New && function.twin.is_none() {
                plan.unhooked.push(known.name);
                continue;
            }
            let entry = known.hook.entry(function.is_leaf);
            let destination = Destination::Hook(
                entry,
                image.address(entry),
                (known.hook, function.twin.unwrap_or(0)),
            );
            let place = (address, &function.segment, known.hook.arguments);
            let found = detour(injectee, program, place, &mut taken, is_new).and_then(|detour| {
                let stub = (islands.stub(&detour, address, destination))
                    .or_else(|| caves.stub(&detour, address, destination))?;
                Some((detour, stub))
            });
            let (rank, effect) = (functions::rank(known.hook), known.hook.effect);
            match found {
                Some((detour, stub)) => {
                    ranked.push((rank, stub));
                    plan.allocating
                        .extend((rank > 0).then_some((address, detour)));
                }
                None if ESSENTIAL.contains(&known.name) => return Err(unpatchable(known.name)),
                None if effect == Effect::Exit => {}
                None => plan.unhooked.push(known.name),
            }
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        plan.stubs = ranked.into_iter().map(|(_, stub)| stub).collect();
        Ok(plan)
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
            stubs: Vec::new(),
            unhooked: Vec::new(),
            allocating: Vec::new(),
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
                && let Some(start) = space::island(&program.regions, code, bytes, &placed)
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
        let detours: Vec<_> = self.allocating.iter().map(|(at, it)| (*at, it)).collect();
        Triggers::new(&detours, space, program.words(), naps)
    }

    pub fn patches(&self) -> Vec<Patch> {
        patches_of(&self.stubs)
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
