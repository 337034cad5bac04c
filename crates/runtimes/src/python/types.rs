//! Tells which object a block holds, by the type that it points to.

use super::names;
use ptally_process::{Address, Process, Runs, WORD};
use rustc_hash::FxHashMap;

/// Offsets in `PyTypeObject`.
pub(super) const TYPE_OF_OBJECT: u64 = 8;
pub(super) const TYPE_NAME: u64 = 24;
pub(super) const TYPE_FLAGS: u64 = 168;
/// Each of these puts two words before an object: the collector's links, and a managed
/// dictionary or list of weak references.
const PREFIX_FLAGS: [u64; 2] = [1 << 14, 1 << 4 | 1 << 3];
const PREFIX_SIZE: u64 = 16;
/// How far a metaclass may be from `type`.
const METACLASS_DEPTH: usize = 4;
pub(super) const LONGEST_NAME: u64 = 200;
/// Bounds the memory spent on remembering what is not a type.
const MOST_REMEMBERED: usize = 1 << 18;

pub(super) struct Types<'a> {
    process: &'a Process<'a>,
    type_of_types: Address,
    pub arenas: Runs,
    known: FxHashMap<Address, Option<u32>>,
    /// In the order in which they were met.
    pub all: Vec<Type>,
}

pub(super) struct Type {
    pub address: Address,
    pub name: String,
    pub flags: u64,
    /// Where in their blocks its objects start.
    pub prefix: u64,
}

impl<'a> Types<'a> {
    pub fn new(process: &'a Process<'a>, type_of_types: Address, arenas: Runs) -> Self {
        Self {
            process,
            type_of_types,
            arenas,
            known: FxHashMap::default(),
            all: Vec::new(),
        }
    }

    /// The index of the type of the object in `block`, if it holds one.
    #[inline]
    pub fn of_block(&mut self, block: &[u8]) -> Option<u32> {
        // Bits 32 to 47 are clear in any reference count, and seldom in a pointer.
        self.after_count(block, |count| count != 0 && (count >> 32) as u16 == 0)
    }

    /// Whether `block` holds an object that has died, and is kept to be used again.
    pub fn is_spare(&mut self, block: &[u8]) -> bool {
        self.after_count(block, |count| count == 0).is_some()
    }

    #[inline]
    fn after_count(&mut self, block: &[u8], is_count: impl Fn(u64) -> bool) -> Option<u32> {
        let object_at = |prefix: u64| {
            word_at(block, prefix).filter(|&count| is_count(count))?;
            let found = self.at(Address(word_at(block, prefix + WORD)?))?;
            (self.all[found as usize].prefix == prefix).then_some(found)
        };
        [0, PREFIX_SIZE, 2 * PREFIX_SIZE]
            .into_iter()
            .find_map(object_at)
    }

    /// The index of the type at `address`, if one is there.
    #[inline]
    pub fn at(&mut self, address: Address) -> Option<u32> {
        if let Some(&known) = self.known.get(&address) {
            return known;
        }
        // Types are too large for an arena. This spares a read for most stray pointers.
        if !address.is_plausible()
            || self.arenas.run_at(address).is_some()
            || self.process.region_at(address).is_none()
        {
            return None;
        }
        let found = self.read(address);
        if found.is_some() || self.known.len() < MOST_REMEMBERED {
            self.known.insert(address, found);
        }
        found
    }

    fn read(&mut self, address: Address) -> Option<u32> {
        const MAKES_TYPES: u64 = 1 << 31;
        let process = self.process;
        let type_of = |&object: &Address| process.pointer(object + TYPE_OF_OBJECT);
        let metaclass = type_of(&address)?;
        (process.u64(metaclass + TYPE_FLAGS)? & MAKES_TYPES != 0).then_some(())?;
        std::iter::successors(Some(metaclass), type_of)
            .take(METACLASS_DEPTH)
            .find(|&class| class == self.type_of_types)?;
        let flags = process.u64(address + TYPE_FLAGS)?;
        let prefixes = PREFIX_FLAGS.iter().filter(|&mask| flags & mask != 0);
        self.all.push(Type {
            address,
            name: names::of_type(process, address, flags)?,
            flags,
            prefix: prefixes.count() as u64 * PREFIX_SIZE,
        });
        Some(self.all.len() as u32 - 1)
    }
}

pub(super) fn word_at(bytes: &[u8], offset: u64) -> Option<u64> {
    let rest = bytes.get(usize::try_from(offset).ok()?..)?;
    Some(u64::from_le_bytes(*rest.first_chunk()?))
}
