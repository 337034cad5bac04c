//! Every live block of a process, in a few bytes each. There may be many millions.

use crate::{LiveBlock, SiteId};
use ptally_process::Address;

/// A search reads at most this many blocks.
const GROUP: usize = 32;

/// Blocks in order of address.
#[derive(Clone, Debug, Default)]
pub struct BlockList {
    /// For each block, in LEB128: how far it is from the one before, its requested size, what its
    /// usable size adds to that, and its stack. The first of a group has its whole address.
    bytes: Vec<u8>,
    /// The first address of each group, and where its bytes start.
    groups: Vec<(Address, usize)>,
    len: usize,
    last: Address,
}

impl BlockList {
    /// How many there are.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds a block that lies at or above all others.
    #[inline]
    pub fn push(&mut self, block: LiveBlock) {
        if self.len.is_multiple_of(GROUP) {
            self.groups.push((block.address, self.bytes.len()));
            self.last = Address::NULL;
        }
        let distance = block.address.0.wrapping_sub(self.last.0);
        let added = match block.usable {
            0 => 0,
            usable => usable.saturating_sub(block.requested).saturating_add(1),
        };
        for mut number in [distance, block.requested, added, block.stack.0.into()] {
            while number >= 0x80 {
                self.bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.bytes.push(number as u8);
        }
        (self.last, self.len) = (block.address, self.len + 1);
    }

    /// All of them.
    pub fn iter(&self) -> Blocks<'_> {
        self.around(Address::NULL)
    }

    /// Those from `address` on, after a few that include the last one below it.
    pub(crate) fn around(&self, address: Address) -> Blocks<'_> {
        let group = (self.groups.partition_point(|group| group.0 < address)).saturating_sub(1);
        let mut blocks = Blocks {
            rest: &self.bytes[self.groups.get(group).map_or(0, |group| group.1)..],
            index: group * GROUP,
            upcoming: None,
        };
        blocks.upcoming = blocks.read(Address::NULL);
        blocks
    }

    /// Those from `address` on.
    pub(crate) fn starting_at(&self, address: Address) -> Blocks<'_> {
        let mut blocks = self.around(address);
        while blocks.upcoming.is_some_and(|block| block.address < address) {
            blocks.next();
        }
        blocks
    }
}

impl FromIterator<LiveBlock> for BlockList {
    fn from_iter<I: IntoIterator<Item = LiveBlock>>(ascending: I) -> Self {
        let mut list = Self::default();
        ascending.into_iter().for_each(|block| list.push(block));
        list
    }
}

/// Reads a [`BlockList`].
#[derive(Clone)]
pub struct Blocks<'a> {
    rest: &'a [u8],
    /// The next block, and its place in the list.
    pub(crate) upcoming: Option<LiveBlock>,
    pub(crate) index: usize,
}

impl Blocks<'_> {
    #[inline(always)]
    fn number(&mut self) -> Option<u64> {
        let (mut number, mut shift) = (0, 0);
        loop {
            let byte = *self.rest.split_off_first()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
            shift += 7;
        }
    }

    #[inline(always)]
    fn read(&mut self, last: Address) -> Option<LiveBlock> {
        let address = Address(last.0.wrapping_add(self.number()?));
        let (requested, added) = (self.number()?, self.number()?.checked_sub(1));
        Some(LiveBlock {
            address,
            requested,
            usable: added.map_or(0, |added| requested + added),
            stack: SiteId(self.number()? as u32),
        })
    }
}

impl Iterator for Blocks<'_> {
    type Item = LiveBlock;

    #[inline(always)]
    fn next(&mut self) -> Option<LiveBlock> {
        let block = self.upcoming?;
        self.index += 1;
        self.upcoming = self.read(match self.index % GROUP {
            0 => Address::NULL,
            _ => block.address,
        });
        Some(block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_come_back_from_any_address() {
        let block = |nth: u64| LiveBlock {
            address: Address(nth.pow(8) + 16),
            requested: nth.pow(3),
            usable: (nth % 3).min(1) * (nth.pow(3) + nth % 2 * 200),
            stack: SiteId((nth * nth * 999) as u32),
        };
        let all: Vec<_> = (0..200).map(block).collect();
        let list: BlockList = all.iter().copied().collect();
        assert_eq!(list.iter().collect::<Vec<_>>(), all);
        for (index, one) in all.iter().enumerate() {
            let (at, after) = (one.address, one.address.saturating_add(1));
            let found = list.starting_at(at);
            assert_eq!((found.index, found.upcoming), (index, Some(*one)));
            assert!(list.starting_at(after).eq(all[index + 1..].iter().copied()));
            assert!(list.around(after).any(|near| near == *one));
        }
        assert_eq!(BlockList::default().iter().next(), None);
    }
}
