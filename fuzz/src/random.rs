//! The source of every choice.

/// SplitMix64. A seed gives the same numbers on every machine.
pub struct Random(u64);

impl Random {
    /// Starts the sequence of `seed`.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Any word.
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A number under `limit`, or 0 if there is none.
    pub fn below(&mut self, limit: u64) -> u64 {
        self.word().checked_rem(limit).unwrap_or(0)
    }

    /// A place in something of `length`.
    pub fn index(&mut self, length: usize) -> usize {
        self.below(length as u64) as usize
    }

    /// True once in `times`.
    pub fn one_in(&mut self, times: u64) -> bool {
        self.below(times) == 0
    }

    /// One of `choices`.
    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.index(choices.len())]
    }

    /// A number where arithmetic goes wrong: small, or near a power of two or the end of a type.
    pub fn edge(&mut self) -> u64 {
        let base = match self.below(6) {
            0 | 1 => 0,
            2 => 1 << self.pick(&[16, 31, 32, 63]),
            3 => 1 << self.below(64),
            4 => 0_u64.wrapping_sub(1 << self.below(13)),
            _ => self.word() >> self.below(64),
        };
        base.wrapping_add_signed(*self.pick(&[0, 0, 0, 1, 2, -1, -1, -8]))
    }
}
