//! Counts the live blocks of pools by the type of the object in them.

use ptally_frames::python::{POOL_HEADER, PoolHeader};
use ptally_process::{Address, Census, CensusRow, Process, Runs, WORD};
use rustc_hash::FxHashMap;

/// Offsets in `PyTypeObject`.
const TYPE_OF_OBJECT: u64 = 8;
const TYPE_NAME: u64 = 24;
const TYPE_FLAGS: u64 = 168;
/// Each of these puts two words before an object: the collector's links, and a managed
/// dictionary or list of weak references.
const PREFIX_FLAGS: [u64; 2] = [1 << 14, 1 << 4 | 1 << 3];
const PREFIX_SIZE: usize = 16;
/// How far a metaclass may be from `type`.
const METACLASS_DEPTH: usize = 4;
const LONGEST_NAME: u64 = 200;
/// Bounds the memory spent on remembering what is not a type.
const MOST_REMEMBERED: usize = 1 << 18;

pub(super) struct TypeCensus<'a> {
    process: &'a Process<'a>,
    type_of_types: Address,
    arenas: Runs,
    types: FxHashMap<Address, Option<Type>>,
    /// The first row takes the blocks that hold no object.
    rows: Vec<CensusRow>,
    pool: Vec<u8>,
    is_free: Vec<bool>,
}

#[derive(Clone, Copy)]
struct Type {
    row: usize,
    /// Where in their blocks its objects start.
    prefix: usize,
}

impl<'a> TypeCensus<'a> {
    pub fn new(process: &'a Process<'a>, type_of_types: Address, arenas: Runs) -> Self {
        let others = CensusRow {
            name: "(no object found: dict keys, list items, buffers)".to_owned(),
            ..CensusRow::default()
        };
        Self {
            process,
            type_of_types,
            arenas,
            types: FxHashMap::default(),
            rows: vec![others],
            pool: Vec::new(),
            is_free: Vec::new(),
        }
    }

    pub fn add(&mut self, start: Address, pool: &PoolHeader) {
        let mut bytes = std::mem::take(&mut self.pool);
        bytes.resize(pool.virgin.saturating_sub(POOL_HEADER) as usize, 0);
        let first = start + POOL_HEADER;
        if self.process.read(first, &mut bytes).is_some() {
            let size = pool.block_size as usize;
            self.mark_free(&bytes, first, pool);
            for (index, block) in bytes.chunks_exact(size).enumerate() {
                if !self.is_free[index] {
                    let row = self.row_of(block);
                    self.rows[row].count += 1;
                    self.rows[row].bytes += pool.block_size;
                }
            }
        }
        self.pool = bytes;
    }

    pub fn finish(mut self) -> Census {
        // Classes of one name, such as those that a function makes, share a row.
        self.rows.retain(|row| row.count > 0);
        self.rows.sort_by(|a, b| a.name.cmp(&b.name));
        self.rows.dedup_by(|next, kept| {
            let is_same = next.name == kept.name;
            if is_same {
                kept.count += next.count;
                kept.bytes += next.bytes;
            }
            is_same
        });
        Census {
            title: "CPython objects of up to 512 bytes, by type".to_owned(),
            rows: self.rows,
        }
    }

    fn mark_free(&mut self, blocks: &[u8], first: Address, pool: &PoolHeader) {
        self.is_free.clear();
        self.is_free
            .resize(blocks.len() / pool.block_size as usize, false);
        let mut next = Address(pool.first_free);
        while let Some(offset) = next.offset_from(first)
            && let Some(is_free @ false) = self.is_free.get_mut((offset / pool.block_size) as usize)
        {
            *is_free = true;
            next = Address(word_at(blocks, offset as usize).unwrap_or(0));
        }
    }

    fn row_of(&mut self, block: &[u8]) -> usize {
        let object_at = |prefix: usize| {
            // Bits 32 to 47 are clear in any reference count, and seldom in a pointer.
            word_at(block, prefix).filter(|&count| count != 0 && (count >> 32) as u16 == 0)?;
            let found = self.type_at(Address(word_at(block, prefix + WORD as usize)?))?;
            (found.prefix == prefix).then_some(found.row)
        };
        let prefixes = [0, PREFIX_SIZE, 2 * PREFIX_SIZE];
        prefixes.into_iter().find_map(object_at).unwrap_or(0)
    }

    fn type_at(&mut self, address: Address) -> Option<Type> {
        if let Some(&known) = self.types.get(&address) {
            return known;
        }
        // Types are too large for an arena. This spares a read for most stray pointers.
        if !address.is_plausible()
            || self.arenas.run_at(address).is_some()
            || self.process.region_at(address).is_none()
        {
            return None;
        }
        let found = self.read_type(address);
        if found.is_some() || self.types.len() < MOST_REMEMBERED {
            self.types.insert(address, found);
        }
        found
    }

    fn read_type(&mut self, address: Address) -> Option<Type> {
        const MAKES_TYPES: u64 = 1 << 31;
        let process = self.process;
        let type_of = |&object: &Address| process.pointer(object + TYPE_OF_OBJECT);
        let metaclass = type_of(&address)?;
        (process.u64(metaclass + TYPE_FLAGS)? & MAKES_TYPES != 0).then_some(())?;
        std::iter::successors(Some(metaclass), type_of)
            .take(METACLASS_DEPTH)
            .find(|&class| class == self.type_of_types)?;
        let flags = process.u64(address + TYPE_FLAGS)?;
        let name = process.c_string(process.pointer(address + TYPE_NAME)?, LONGEST_NAME)?;
        self.rows.push(CensusRow {
            name,
            ..CensusRow::default()
        });
        Some(Type {
            row: self.rows.len() - 1,
            prefix: PREFIX_FLAGS
                .iter()
                .filter(|&mask| flags & mask != 0)
                .count()
                * PREFIX_SIZE,
        })
    }
}

fn word_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}
