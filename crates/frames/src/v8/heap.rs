//! Reads objects of V8's heap, each only after its map has confirmed its type.

use super::layout::{KINDS, Kind, Layout, PAGE_ALIGNMENT};
use crate::Memory;
use core::cell::Cell;
use core::ops::Range;

/// Arrays have their length in their second word, and their items after it.
const ARRAY_HEADER: u64 = 16;

/// What earlier reads have found out. Each entry is checked before it is believed.
/// All zeroes is the empty state.
#[derive(Default)]
pub struct Caches {
    /// The last map seen of each kind. Those maps neither move nor die.
    maps: [Cell<u64>; KINDS],
    /// By an address in generated code, where that code starts.
    pub(super) code_starts: Table<512>,
    /// By its bytecode, a function.
    pub(super) functions: Table<512>,
    /// By script and block of its text, the lines before the block.
    pub(super) lines: Table<2048>,
}

/// Remembers a word for each of a few keys. All zeroes is the empty state.
pub struct Table<const N: usize>([Cell<(u64, u64)>; N]);

impl<const N: usize> Default for Table<N> {
    fn default() -> Self {
        Self([const { Cell::new((0, 0)) }; N])
    }
}

impl<const N: usize> Table<N> {
    /// What was set for `key`, unless a key with the same low bits has taken its place.
    pub fn get(&self, key: u64) -> Option<u64> {
        let (known, value) = self.0.get(key as usize % N)?.get();
        (known == key && key != 0).then_some(value)
    }

    /// Remembers `value`.
    pub fn set(&self, key: u64, value: u64) {
        if let Some(entry) = self.0.get(key as usize % N) {
            entry.set((key, value));
        }
    }
}

/// A number that stands for `words`.
pub fn hash(words: &[u64]) -> u64 {
    words.iter().copied().fold(0, crate::mix)
}

/// The small integer that `word` is, unless it is a pointer.
pub(super) fn small_integer(word: u64) -> Option<i32> {
    (word as u32 == 0).then_some((word >> 32) as i32)
}

/// Where the object lies that `word` points to, strongly or weakly.
pub(super) fn address_of(word: u64) -> Option<u64> {
    const POSSIBLE: Range<u64> = 1 << 16..1 << 48;
    (word & 5 == 1 && POSSIBLE.contains(&word)).then_some(word & !7)
}

/// The first `N` bytes of an object.
#[derive(Clone, Copy)]
pub(super) struct Object<const N: usize> {
    pub address: u64,
    bytes: [u8; N],
}

impl<const N: usize> Object<N> {
    pub fn word(&self, offset: usize) -> u64 {
        let bytes = self.bytes.get(offset..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }

    pub fn u32(&self, offset: usize) -> u32 {
        let bytes = self.bytes.get(offset..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |bytes| u32::from_le_bytes(*bytes))
    }

    /// The small integer at `offset`, if it is one and is not negative.
    pub fn count(&self, offset: usize) -> Option<u32> {
        u32::try_from(small_integer(self.word(offset))?).ok()
    }

    pub fn as_array(&self) -> Option<Array> {
        Some(Array {
            items: self.address + ARRAY_HEADER,
            length: self.count(8)?.into(),
        })
    }

    /// The word that points to it.
    pub fn pointer(&self) -> u64 {
        self.address | 1
    }
}

/// An array of words.
#[derive(Clone, Copy)]
pub(super) struct Array {
    items: u64,
    length: u64,
}

/// The heaps of one process's isolates.
pub struct Heap<'a, M> {
    /// The process.
    pub memory: &'a M,
    /// Its release of V8.
    pub layout: &'static Layout,
    /// What earlier reads of that process have left.
    pub caches: &'a Caches,
}

impl<M: Memory> Heap<'_, M> {
    pub(super) fn record<const N: usize>(&self, address: u64) -> Option<Object<N>> {
        let bytes = self.memory.array(address)?;
        Some(Object { address, bytes })
    }

    /// The object that `pointer` leads to, whatever it is.
    pub(super) fn any<const N: usize>(&self, pointer: u64) -> Option<Object<N>> {
        let object = self.record(address_of(pointer)?)?;
        // The collector leaves the new address in place of the map of an object that it has moved.
        match object.word(0) {
            moved if moved & 1 == 0 => self.record(address_of(moved | 1)?),
            _ => Some(object),
        }
    }

    /// The object that `pointer` leads to, if it is of this `kind`.
    pub(super) fn object<const N: usize>(&self, pointer: u64, kind: Kind) -> Option<Object<N>> {
        self.any(pointer).filter(|it| self.is(it.word(0), kind))
    }

    /// Whether objects with this `map` are of this `kind`.
    pub(super) fn is(&self, map: u64, kind: Kind) -> bool {
        let is_known = |known: &Cell<u64>| map != 0 && known.get() == map;
        if let Some(known) = self.caches.maps.iter().position(is_known) {
            return known == kind as usize;
        }
        let is = self.instance_type(map) == Some(self.layout.types[kind as usize]);
        if is {
            self.caches.maps[kind as usize].set(map);
        }
        is
    }

    /// The type of the objects that have this `map`, if it is a map.
    pub(super) fn instance_type(&self, map: u64) -> Option<u16> {
        let read = |map| {
            let map = self.record::<16>(address_of(map)?)?;
            Some((map.word(0), map.u32(12) as u16))
        };
        let (its_map, instance_type) = read(map)?;
        let map_of_maps = &self.caches.maps[Kind::Map as usize];
        if its_map == 0 || its_map != map_of_maps.get() {
            (read(its_map)? == (its_map, self.layout.types[Kind::Map as usize])).then_some(())?;
            map_of_maps.set(its_map);
        }
        Some(instance_type)
    }

    pub(super) fn array(&self, pointer: u64, kind: Kind) -> Option<Array> {
        self.object::<16>(pointer, kind)?.as_array()
    }

    pub(super) fn item(&self, array: Array, index: u64) -> Option<u64> {
        (index < array.length).then(|| self.memory.u64(array.items + index * 8))?
    }

    /// Where the bytes of one of the tables of code lie.
    pub(super) fn table(&self, pointer: u64) -> Option<Range<u64>> {
        let table = self.array(pointer, Kind::CodeTable)?;
        Some(table.items..table.items + table.length)
    }

    /// The same for a table of deoptimization data, which V8 12 keeps in a plain array of bytes.
    pub(super) fn deoptimization_table(&self, pointer: u64) -> Option<Range<u64>> {
        self.table(pointer).or_else(|| {
            let table = self.array(pointer, Kind::Bytes)?;
            Some(table.items..table.items + table.length)
        })
    }

    fn page_flags(&self, page: &Object<16>) -> u64 {
        page.word(self.layout.page.flags * 8)
    }

    /// Whether `pointer` leads into the young generation, whose addresses are soon used again.
    pub(super) fn may_be_young(&self, pointer: u64) -> bool {
        const FROM_OR_TO_PAGE: u64 = 0b11 << 3;
        let page = self.record(pointer & !(PAGE_ALIGNMENT - 1));
        page.is_none_or(|page| self.page_flags(&page) & FROM_OR_TO_PAGE != 0)
    }

    /// Where the objects start on the page of code that holds `address`.
    pub(super) fn code_area(&self, address: u64) -> Option<u64> {
        /// A large function has a page of its own, which may span several boundaries.
        const MOST_BOUNDARIES: u64 = 8;
        let layout = &self.layout.page;
        let mut start = address & !(PAGE_ALIGNMENT - 1);
        for _ in 0..MOST_BOUNDARIES {
            self.memory.probe(start)?;
            let page = self.record(start)?;
            let record = if layout.is_record_apart {
                page.word(8)
            } else {
                start
            };
            let field = |index: usize| {
                let address = record.wrapping_add(index as u64 * 8);
                self.memory
                    .probe(address)
                    .and_then(|()| self.memory.u64(address))
            };
            let is_own = |area: &u64| (start + 1..start + PAGE_ALIGNMENT).contains(area);
            if self.page_flags(&page) & layout.executable != 0
                && let Some(area) = field(layout.record.area_start).filter(is_own)
            {
                let objects = area..field(layout.record.area_end)?;
                return objects.contains(&address).then_some(area);
            }
            start = start.checked_sub(PAGE_ALIGNMENT)?;
        }
        None
    }
}
