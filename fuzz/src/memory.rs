//! Real processes, seen through reads that change their memory. They are left as they are.

use crate::Random;
use ptally_ledger::Explanation;
use ptally_process::{Address, Region, Snapshot, Target};

/// A process in which `distort(address, word)` is read in place of each word.
pub struct Distorted<'a, F> {
    /// The process as it is.
    pub real: &'a dyn Target,
    /// What to make of each word.
    pub distort: F,
}

impl<F: Fn(u64, u64) -> u64> Distorted<'_, F> {
    /// Its ledger, whose leaves must still sum to RSS.
    pub fn ledger(&self) -> Explanation {
        let ledger = ptally_ledger::explain(self, &Default::default());
        assert_eq!(ledger.resident_under(""), ledger.rss);
        ledger
    }
}

impl<F: Fn(u64, u64) -> u64> Target for Distorted<'_, F> {
    fn snapshot(&self) -> &Snapshot {
        self.real.snapshot()
    }

    fn read_memory(&self, address: Address, buffer: &mut [u8]) -> bool {
        let is_read = self.real.read_memory(address, buffer);
        for (at, word) in (address.0..).step_by(8).zip(buffer.as_chunks_mut().0) {
            *word = (self.distort)(at, u64::from_le_bytes(*word)).to_le_bytes();
        }
        is_read
    }

    fn read_file(&self, region: &Region, offset: u64, buffer: &mut [u8]) -> bool {
        self.real.read_file(region, offset, buffer)
    }
}

/// The ledger of `real` with some words replaced, the same ones on each read.
///
/// Damage everywhere mostly keeps a walker from finding its roots, so one mapping is often hit alone.
pub fn garble(real: &dyn Target, random: &mut Random) -> Explanation {
    garbled(real, random).ledger()
}

/// That view of `real` itself.
pub fn garbled<'a>(
    real: &'a dyn Target,
    random: &mut Random,
) -> Distorted<'a, impl Fn(u64, u64) -> u64 + use<>> {
    let regions = real.snapshot().regions.iter();
    let written: Vec<_> = regions.filter(|region| region.anonymous > 0).collect();
    let region = random.pick(&written);
    let (hit, one_in) = match random.below(3) {
        0 => (0..u64::MAX, *random.pick(&[23, 101, 307, 1009, 3001])),
        _ => (
            region.start.0..region.end.0,
            *random.pick(&[3, 11, 47, 211]),
        ),
    };
    let key = random.word();
    let distort = move |at: u64, word: u64| {
        // This runs for every word of a heap, so the choice comes before any costlier work.
        let noise = (at ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        if !noise.is_multiple_of(one_in) || !hit.contains(&at) {
            return word;
        }
        let mut random = Random::new(at ^ key);
        match random.below(7) {
            0 => at.wrapping_sub(8 * random.below(8)),
            1 => word ^ 1 << random.below(64),
            2 => word.wrapping_add(random.edge()),
            3 => word ^ u64::from(u32::MAX) << (32 * random.below(2)),
            _ => random.edge(),
        }
    };
    Distorted { real, distort }
}
