//! Makes and undoes patches, and finds what earlier recordings have left in a process.

use ptally_agent::placed::layout::{MAGIC, MOST_PATCHES, Orders, Patch};
use ptally_os::linux::injection::Injectee;
use ptally_process::{Region, Share};
use ptally_wire::{self as wire, Header, state};
use std::io;
use std::mem::offset_of;
use std::ops::Range;

/// Stores `bytes` in the place of `patch`, with one store if it allows that.
fn store(injectee: &Injectee, patch: &Patch, bytes: &[u8; 8]) -> io::Result<()> {
    match patch.word() {
        Some(word) => injectee.write(word, &patch.merge(injectee.word(word)?, bytes)),
        None => injectee.write(patch.address, &bytes[..patch.length as usize]),
    }
}

pub fn apply(injectee: &Injectee, patch: &Patch) -> io::Result<()> {
    store(injectee, patch, &patch.new)
}

fn is_applied(injectee: &Injectee, patch: &Patch) -> bool {
    let length = patch.length as usize;
    (1..=8).contains(&length)
        && (injectee.bytes(patch.address, length)).is_ok_and(|now| now == patch.new[..length])
}

/// Undoes those of `patches` that are in place and can be undone under running threads, last first.
/// A write fails only if the process is gone.
pub fn undo<'a>(injectee: &Injectee, patches: impl DoubleEndedIterator<Item = &'a Patch>) {
    for patch in patches.rev() {
        if patch.is_padding == 0 && patch.word().is_some() && is_applied(injectee, patch) {
            let _ = store(injectee, patch, &patch.old);
        }
    }
}

/// `patches` as the agent and the bootstrap keep them.
pub fn journal(patches: &[Patch]) -> Vec<u8> {
    let mut bytes = (patches.len() as u64).to_le_bytes().to_vec();
    bytes.extend(patches.iter().flat_map(Patch::bytes));
    bytes
}

fn read_journal(injectee: &Injectee, address: u64) -> Option<Vec<Patch>> {
    let count = u64::from_le_bytes(injectee.word(address).ok()?) as usize;
    let length = count.min(MOST_PATCHES) * size_of::<Patch>();
    let bytes = injectee.bytes(address + 8, length).ok()?;
    bytes.chunks(size_of::<Patch>()).map(Patch::read).collect()
}

#[derive(Default)]
pub struct Leftovers {
    /// The patches that are in place.
    pub patches: Vec<Patch>,
    /// The first orders of each agent that is whole.
    pub agents: Vec<Orders>,
    /// An agent, placed or preloaded, has a recorder.
    pub is_recorded: bool,
}

impl Leftovers {
    pub fn find(injectee: &Injectee, regions: &[Region], caves: &[Range<u64>]) -> Self {
        let mut found = Self::default();
        let number = |at| (injectee.word(at)).map_or(0, |word| u64::from_le_bytes(word) as u32);
        let is_open =
            |state, lock| number(state) == state::RECORDING && number(lock) & wire::OWNER_DIED == 0;
        let named = |name: &'static str| {
            let starts = regions.iter().filter(|region| region.offset == 0);
            starts.filter(move |region| region.name == format!("/memfd:{name} (deleted)"))
        };
        found.is_recorded = named(wire::RING_NAME).any(|ring| {
            let at = |offset: usize| ring.start.0 + offset as u64;
            is_open(
                at(offset_of!(Header, state)),
                at(offset_of!(Header, recorder_lock)),
            )
        });
        let mut journals = Vec::new();
        for region in named(wire::IMAGE_NAME) {
            let bytes = injectee.bytes(region.start.0, size_of::<Orders>()).ok();
            let orders = bytes.and_then(|bytes| Orders::read(&bytes));
            let has_ring = |orders: &Orders| {
                let holds =
                    |ring: &Region| (ring.start.0..ring.end.0).contains(&orders.remains.state);
                (regions.iter()).any(|ring| ring.share == Share::Shared && holds(ring))
            };
            if let Some(orders) = orders.filter(|it| it.remains.magic == MAGIC && has_ring(it)) {
                found.is_recorded |= is_open(orders.remains.state, orders.remains.recorder_lock);
                journals.push(orders.remains.journal);
                found.agents.push(orders);
            }
        }
        for cave in caves {
            let start = cave.start.next_multiple_of(8);
            let bytes = injectee.bytes(start, cave.end.saturating_sub(start) as usize);
            let bytes = bytes.unwrap_or_default();
            let words = (start + 8..).step_by(8).zip(bytes.as_chunks().0);
            journals.extend(
                words.filter_map(|(next, word)| (*word == MAGIC.to_le_bytes()).then_some(next)),
            );
        }
        let patches = journals
            .into_iter()
            .filter_map(|at| read_journal(injectee, at));
        found.patches = (patches
            .flatten()
            .filter(|patch| is_applied(injectee, patch)))
        .collect();
        found
    }
}
