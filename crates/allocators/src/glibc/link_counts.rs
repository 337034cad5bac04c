//! Counts the links that lead to each chunk of an arena.
//!
//! Links lead all over a heap, so each would miss the processor's cache. They gather by zone
//! instead, and are counted many at a time.

use super::chunks::ALIGNMENT;
use ptally_process::Address;
use rustc_hash::FxHashMap;
use std::ops::Range;

const ZONE_BYTES: u64 = 16 << 20;
const ZONE_WORDS: usize = (ZONE_BYTES / ALIGNMENT / 64) as usize;
const GATHERED: usize = 8192;

struct Zone {
    start: Address,
    /// Places in units of the alignment, which `bits` does not have yet.
    gathered: Vec<u32>,
    /// Empty until it has any.
    bits: Vec<u64>,
}

pub(super) struct LinkCounts {
    first_zone: u64,
    /// From that zone on: one more than its index in `zones`, or 0 if it has no chunks.
    numbers: Vec<u32>,
    zones: Vec<Zone>,
    /// How many links there are beyond the first.
    again: FxHashMap<Address, u64>,
}

impl Zone {
    #[inline(never)]
    fn settle(&mut self, again: &mut FxHashMap<Address, u64>) {
        if !self.gathered.is_empty() {
            self.bits.resize(ZONE_WORDS, 0);
            // Fetched in order, the bits reach the cache in half the time.
            std::hint::black_box(self.bits.iter().step_by(8).fold(0, |all, word| all | word));
        }
        for place in self.gathered.drain(..) {
            let (word, bit) = (&mut self.bits[place as usize / 64], 1 << (place % 64));
            if *word & bit != 0 {
                *again
                    .entry(self.start + u64::from(place) * ALIGNMENT)
                    .or_default() += 1;
            }
            *word |= bit;
        }
    }
}

impl LinkCounts {
    /// For the chunks in `segments`, which lie within `bounds`.
    pub fn new(bounds: &Range<Address>, segments: impl Iterator<Item = Range<Address>>) -> Self {
        let first_zone = bounds.start / ZONE_BYTES;
        let mut numbers = vec![0; (bounds.end / ZONE_BYTES - first_zone) as usize + 1];
        let mut zones = Vec::new();
        for zone in segments.flat_map(|it| it.start / ZONE_BYTES..=it.end / ZONE_BYTES) {
            if let number @ 0 = &mut numbers[(zone - first_zone) as usize] {
                zones.push(Zone {
                    start: Address(zone * ZONE_BYTES),
                    gathered: Vec::new(),
                    bits: Vec::new(),
                });
                *number = zones.len() as u32;
            }
        }
        Self {
            first_zone,
            numbers,
            zones,
            again: FxHashMap::default(),
        }
    }

    /// The index of its zone, and its place there.
    #[inline]
    fn locate(&self, chunk: Address) -> Option<(usize, u32)> {
        let number = self
            .numbers
            .get((chunk / ZONE_BYTES).wrapping_sub(self.first_zone) as usize)?;
        Some((
            number.checked_sub(1)? as usize,
            (chunk % ZONE_BYTES / ALIGNMENT) as u32,
        ))
    }

    /// Counts a link to `chunk`, unless that is far from every chunk.
    #[inline]
    pub fn add(&mut self, chunk: Address) -> bool {
        let Some((zone, place)) = self.locate(chunk) else {
            return false;
        };
        let zone = &mut self.zones[zone];
        zone.gathered.push(place);
        if zone.gathered.len() == GATHERED {
            zone.settle(&mut self.again);
        }
        true
    }

    /// Must come between the last `add` and any question.
    pub fn settle(&mut self) {
        for zone in &mut self.zones {
            zone.settle(&mut self.again);
            zone.gathered = Vec::new();
        }
    }

    /// A bit for each chunk with links to it, in the kilobyte that holds `address`.
    #[inline]
    pub fn word(&self, address: Address) -> u64 {
        let word = |(zone, place): (usize, u32)| self.zones[zone].bits.get(place as usize / 64);
        self.locate(address).and_then(word).copied().unwrap_or(0)
    }

    /// Takes back one link to `chunk`, and returns whether it was the last.
    pub fn take_back(&mut self, chunk: Address) -> bool {
        if let Some(others @ 1..) = self.again.get_mut(&chunk) {
            *others -= 1;
            return false;
        }
        if let Some((zone, place)) = self.locate(chunk)
            && let Some(word) = self.zones[zone].bits.get_mut(place as usize / 64)
        {
            *word &= !(1 << (place % 64));
        }
        true
    }
}
