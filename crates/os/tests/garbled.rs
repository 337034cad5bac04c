//! Every source against a real process whose memory reads back damaged.
#![cfg(target_os = "linux")]

use ptally_ledger::{Recorded, Region, Snapshot, Target};
use ptally_os::LiveProcess;

/// Replaces about one word in `one_in`, the same ones on each read.
struct Garbled<'a> {
    process: &'a LiveProcess,
    seed: u64,
    one_in: u64,
}

impl Target for Garbled<'_> {
    fn snapshot(&self) -> &Snapshot {
        self.process.snapshot()
    }

    fn read_memory(&self, address: u64, buffer: &mut [u8]) -> bool {
        let is_read = self.process.read_memory(address, buffer);
        for (at, bytes) in (address..).step_by(8).zip(buffer.as_chunks_mut().0) {
            let mixed = (at ^ self.seed << 48).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let random = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 20;
            if random.is_multiple_of(self.one_in) {
                let word = u64::from_le_bytes(*bytes);
                let bit = 1 << (random >> 20 & 63);
                let choices = [
                    0,
                    u64::MAX,
                    u64::MAX - 15,
                    at,
                    at - 16,
                    word ^ bit,
                    bit,
                    random,
                ];
                *bytes = choices[(random >> 30) as usize % choices.len()].to_le_bytes();
            }
        }
        is_read
    }

    fn read_file(&self, region: &Region, offset: u64, buffer: &mut [u8]) -> bool {
        self.process.read_file(region, offset, buffer)
    }
}

#[test]
fn damage_never_panics_and_the_leaves_still_sum() {
    let mut blocks: Vec<_> = (0..3000).map(|index| vec![1_u8; 8 + index % 200]).collect();
    blocks.retain(|block| block.len() % 3 == 0);
    blocks.push(vec![1; 1 << 18]);
    let process = &ptally_os::open(std::process::id()).unwrap();
    let rounds = std::env::var("GARBLED_ROUNDS").map_or(120, |rounds| rounds.parse().unwrap());
    let mut heaps_found = 0;
    for seed in 0..rounds {
        let target = Garbled {
            process,
            seed,
            one_in: [7, 23, 101, 1009][seed as usize % 4],
        };
        let explanation = ptally_ledger::explain(&target, &Recorded::default());
        assert_eq!(
            explanation.resident_under(""),
            explanation.rss,
            "seed {seed}"
        );
        heaps_found += explanation.heaps.len() as u64;
    }
    assert!(
        heaps_found > rounds / 4,
        "too little of the damage reached an allocator's walk"
    );
    std::hint::black_box(blocks);
}
