//! What differs between scudo's configurations for 64 bits.

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Config {
    /// LLVM's own: each thread has a cache among its variables.
    Default,
    /// Threads share a few caches, whose lists hold offsets of 32 bits.
    Android,
}

/// Android chose its classes from what its programs ask for.
const ANDROID_CLASSES: [u64; 33] = [
    0, 32, 48, 64, 80, 96, 112, 144, 176, 192, 224, 288, 352, 448, 592, 800, 1104, 1648, 2096,
    2576, 3120, 4112, 4624, 7120, 8720, 11664, 14224, 16400, 18448, 23056, 29456, 33296, 65552,
];

impl Config {
    pub const ALL: [Self; 2] = [Self::Default, Self::Android];

    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "scudo",
            Self::Android => "scudo (Android's configuration)",
        }
    }

    /// The part of the reservation that each class has.
    pub fn region_size(self) -> u64 {
        match self {
            Self::Default => 4 << 30,
            Self::Android => 256 << 20,
        }
    }

    /// The number of classes, with the first, which is for free lists.
    pub fn classes(self) -> u64 {
        match self {
            Self::Default => 45,
            Self::Android => ANDROID_CLASSES.len() as u64,
        }
    }

    /// The size of a class's blocks. By default they go in steps of 32 bytes up to 256, and then
    /// four to each doubling.
    pub fn class_size(self, class: u64) -> u64 {
        match (self, class.checked_sub(8)) {
            (Self::Default, None) => class * 32,
            (Self::Default, Some(above)) => (64 << (above / 4)) * (4 + above % 4),
            (Self::Android, _) => ANDROID_CLASSES[class as usize],
        }
    }

    /// The size of one class's list in a cache: two counts, the class's size and the blocks. Later
    /// releases pad it to a cache line.
    pub fn list_sizes(self) -> [u64; 2] {
        match self {
            Self::Default => [240, 256],
            Self::Android => [120, 128],
        }
    }
}
