//! The heap profile that Go's runtime keeps: a list of buckets, one for each stack and size.
//!
//! A bucket is never freed or moved, and only its counters change.

use ptally_frames::Memory;

const WORD: u64 = 8;
const MEMORY_PROFILE: u64 = 1;
/// Before the stack: two links, the kind, the hash, the objects' size and the stack's depth.
const HEADER_WORDS: usize = 6;
/// The runtime keeps at most 1,024 frames, and a few more that it will skip.
const DEEPEST: u64 = 1100;
const LARGEST_OBJECT: u64 = 1 << 48;

/// The sampled objects of one size that one stack has allocated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bucket {
    /// The bucket that was made before it, or 0.
    pub older: u64,
    /// The size of each object, rounded up to its class.
    pub size: u64,
    /// Return addresses, leaf first.
    pub stack: Vec<u64>,
    /// Where its [`Counts`] are.
    pub counters: u64,
}

/// Numbers of sampled objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// All so far.
    pub allocated: u64,
    /// Those that the collector has freed.
    pub freed: u64,
    /// Those of the rest that are likely in use. Objects that no collection has judged yet count
    /// in the share in which the bucket's earlier ones survived.
    pub in_use: u64,
}

fn words<const N: usize>(memory: &impl Memory, address: u64) -> Option<[u64; N]> {
    let mut words = [0; N];
    for (index, word) in (0..).zip(&mut words) {
        *word = memory.field(address, index * WORD)?;
    }
    Some(words)
}

impl Bucket {
    /// The bucket at `address`, if it agrees with its own hash.
    pub fn read(memory: &impl Memory, address: u64) -> Option<Self> {
        let [_, older, kind, hash, size, depth] = words::<HEADER_WORDS>(memory, address)?;
        if kind != MEMORY_PROFILE || depth > DEEPEST || size > LARGEST_OBJECT {
            return None;
        }
        let start = address.checked_add(HEADER_WORDS as u64 * WORD)?;
        let stack = (0..depth).map(|index| memory.field(start, index * WORD));
        let stack: Vec<u64> = stack.collect::<Option<_>>()?;
        let counters = start.checked_add(depth * WORD)?;
        (one_at_a_time(stack.iter().copied().chain([size])) == hash).then_some(Self {
            older,
            size,
            stack,
            counters,
        })
    }
}

/// Jenkins's hash, by words and without its last step.
fn one_at_a_time(words: impl Iterator<Item = u64>) -> u64 {
    let mixed = words.fold(0, |hash: u64, word| {
        let hash = hash.wrapping_add(word).wrapping_mul(1025);
        hash ^ hash >> 6
    });
    let hash = mixed.wrapping_mul(9);
    hash ^ hash >> 11
}

impl Counts {
    /// The counts of a bucket, unless they are changing or laid out in another way.
    pub fn read(memory: &impl Memory, counters: u64, size: u64) -> Option<Self> {
        // The published cycle, then three that are still open.
        let record = words::<16>(memory, counters)?;
        let (mut allocated, mut freed) = (0_u64, 0_u64);
        for &[allocs, frees, alloc_bytes, free_bytes] in record.as_chunks().0 {
            if allocs.checked_mul(size)? != alloc_bytes || frees.checked_mul(size)? != free_bytes {
                return None;
            }
            (allocated, freed) = (allocated.checked_add(allocs)?, freed.checked_add(frees)?);
        }
        let (judged, survivors) = (record[0], record[0].checked_sub(record[1])?);
        let likely = (u128::from(allocated) * u128::from(survivors) + u128::from(judged / 2))
            .checked_div(judged.into())
            .map_or(allocated, |likely| likely as u64);
        let counts = Self {
            allocated,
            freed,
            in_use: likely.min(allocated.checked_sub(freed)?),
        };
        (allocated.checked_mul(size)? < 1 << 60).then_some(counts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Words(Vec<u64>);

    impl Memory for Words {
        fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
            into.copy_from_slice(&self.0.get((address / WORD) as usize)?.to_le_bytes());
            Some(())
        }
    }

    fn in_use(cycles: [(u64, u64); 4]) -> Option<u64> {
        let record = cycles.map(|(allocs, frees)| [allocs, frees, allocs * 64, frees * 64]);
        Some(Counts::read(&Words(record.concat()), 0, 64)?.in_use)
    }

    #[test]
    fn new_objects_count_as_their_bucket_has_fared() {
        assert_eq!(in_use([(100, 0), (0, 0), (50, 0), (30, 0)]), Some(180));
        assert_eq!(in_use([(100, 100), (0, 0), (50, 10), (30, 0)]), Some(0));
        assert_eq!(in_use([(100, 50), (0, 0), (0, 0), (30, 0)]), Some(65));
        assert_eq!(in_use([(100, 0), (0, 0), (0, 90), (0, 0)]), Some(10));
        assert_eq!(in_use([(0, 0), (7, 0), (0, 0), (0, 0)]), Some(7));
        assert_eq!(in_use([(1, 2), (0, 0), (0, 0), (0, 0)]), None);
    }

    #[test]
    fn a_bucket_that_disagrees_with_its_hash_is_not_believed() {
        let hash = one_at_a_time([0x401000, 64].into_iter());
        let read = |pc| Bucket::read(&Words(vec![0, 0, 1, hash, 64, 1, pc]), 0);
        assert_eq!(read(0x401000).unwrap().stack, [0x401000]);
        assert_eq!(read(0x401001), None);
    }
}
