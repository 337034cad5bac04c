//! The placed agent's image, linked for an address. It needs nothing but its own base added.

use ptally_agent::placed::layout::Entry;
use std::hash::{DefaultHasher, Hasher};
use std::sync::OnceLock;

/// The largest page of any kernel.
pub const GRAIN: u64 = 64 << 10;

const PT_LOAD: u64 = 1;
const PT_DYNAMIC: u64 = 2;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const RELATIVE: u64 = if cfg!(target_arch = "x86_64") {
    8
} else {
    1027
};

fn field(bytes: &[u8], at: u64, width: usize) -> u64 {
    let bytes = bytes[at as usize..][..width].iter();
    bytes.rfold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// All offsets are from the image's start.
pub struct Image {
    /// As it lies in memory, up to the end of what is in the file.
    pub bytes: Vec<u8>,
    /// The parts of that which hold anything.
    pub segments: Vec<std::ops::Range<usize>>,
    /// Where the writable part starts.
    pub data: u64,
    /// Where it ends.
    pub end: u64,
    entries: u64,
}

/// What tells this image from another version's.
pub fn build() -> u64 {
    static HASH: OnceLock<u64> = OnceLock::new();
    *HASH.get_or_init(|| {
        let mut hasher = DefaultHasher::new();
        hasher.write(ptally_agent::placed::image());
        hasher.finish()
    })
}

impl Image {
    /// The file is our own, so that one which is not as expected is a bug.
    pub fn linked_at(base: u64) -> Self {
        let file = ptally_agent::placed::image();
        let mut image = Self {
            bytes: Vec::new(),
            segments: Vec::new(),
            data: u64::MAX,
            end: 0,
            entries: field(file, 24, 8),
        };
        let mut dynamic = 0;
        for header in (0..field(file, 56, 2)).map(|index| field(file, 32, 8) + 56 * index) {
            let [offset, address, stored, size] =
                [8, 16, 32, 40].map(|at| field(file, header + at, 8));
            match field(file, header, 4) {
                PT_DYNAMIC => dynamic = address,
                PT_LOAD => {
                    image.bytes.resize(address as usize, 0);
                    image
                        .bytes
                        .extend(&file[offset as usize..][..stored as usize]);
                    image.segments.push(address as usize..image.bytes.len());
                    image.end = (address + size).next_multiple_of(GRAIN);
                    if field(file, header + 4, 4) & 2 != 0 {
                        image.data = image.data.min(address / GRAIN * GRAIN);
                    }
                }
                _ => {}
            }
        }
        let word = |at| field(&image.bytes, at, 8);
        let value = |tag| {
            let mut entries = (dynamic..).step_by(16).take_while(|&at| word(at) != 0);
            entries
                .find(|&at| word(at) == tag)
                .map_or(0, |at| word(at + 8))
        };
        for at in (value(DT_RELA)..value(DT_RELA) + value(DT_RELASZ)).step_by(24) {
            let [place, kind, addend] =
                [0, 8, 16].map(|offset| field(&image.bytes, at + offset, 8));
            assert_eq!(kind, RELATIVE, "the placed agent needs a loader");
            image.bytes[place as usize..][..8].copy_from_slice(&(base + addend).to_le_bytes());
        }
        image
    }

    /// The address of `entry`.
    pub fn address(&self, entry: Entry) -> u64 {
        field(&self.bytes, self.entries + 8 * entry as u64, 8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_and_data_share_no_page() {
        let image = Image::linked_at(1 << 40);
        let offset = |entry| image.address(entry) - (1 << 40);
        assert!(offset(Entry::Start).max(offset(Entry::General)) < image.data);
        assert!((image.data..image.end).contains(&offset(Entry::Journal)));
    }
}
