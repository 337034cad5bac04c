//! Where CPython's objects keep their references, for following pointers.

use super::arenas;
use super::classes::{Class, Family, unflagged_families};
use super::pool_blocks::PoolBlocks;
use super::types::{LONGEST_NAME, TYPE_OF_OBJECT, Types};
use ptally_process::{Address, AddressRange, Process, Runs, WORD};
use std::ops::Range;

pub(super) const LENGTH: u64 = 16;
const LIST_ITEMS: u64 = 24;
const MODULE_DICTIONARY: u64 = 16;
const DICTIONARY_KEYS: u64 = 32;
const DICTIONARY_VALUES: u64 = 40;
pub(super) const TEXT_STATE: u64 = 32;
pub(super) const INTERNED: u32 = 3;
const COMPACT: u32 = 1 << 5;
const ASCII: u32 = 1 << 6;
/// How far before an object its managed dictionary is, and in 3.11 its values.
const MANAGED_DICTIONARY: u64 = 24;
const MANAGED_VALUES: u64 = 32;
/// An allocator rounds an object up by less than this. Beyond it, the type put data of its own.
const MOST_ROUNDING: u64 = 48;
/// Bounds what a damaged heap can make us read for each object.
const MOST_NAMES: u64 = 1 << 16;
const MOST_BUFFER_WORDS: u64 = 32;

/// What an object keeps outside its fixed part.
#[derive(Clone, Debug)]
pub enum Part {
    /// References: a list's items or a dictionary's entries. The rest of their block is stale.
    References(Range<Address>),
    /// The entries of an instance's dictionary, where each value follows its attribute's name.
    Attributes(Range<Address>),
    /// An instance's values, in the order of the names in these keys.
    Values(Range<Address>, Address),
    /// An instance's dictionary.
    Dictionary(Address),
    /// What may be the data of an object that exports a buffer.
    Buffer(Address),
}

/// The entries of a dictionary's keys.
struct Entries {
    range: Range<Address>,
    /// Each ends with its key and its value.
    stride: u64,
}

/// A CPython's heap.
pub struct PythonHeap<'p> {
    pub(super) process: &'p Process<'p>,
    /// The 11 of 3.11. 3.8 is laid out as 3.10 is.
    minor: u32,
    types: Types<'p>,
    unflagged: Vec<(Address, Family)>,
    classes: Vec<Class>,
    pub(super) frame_stacks: Vec<Range<Address>>,
    /// Whether some pools could not be read.
    pub has_gaps: bool,
}

impl<'p> PythonHeap<'p> {
    /// Gives `take` each live block of the arenas, if `process` has a CPython.
    pub fn read(process: &'p Process<'p>, mut take: impl FnMut(Range<Address>)) -> Option<Self> {
        let (module, type_of_types) = crate::exporter(process, &["libpython"], "PyType_Type")?;
        let (version, states) = super::interpreters_in(process, module);
        let arenas = arenas::find(process, module, &states);
        let (mut blocks, mut has_gaps) = (PoolBlocks::default(), false);
        for arena in &arenas {
            for start in arena.pools.clone().every(arena.pool_size) {
                has_gaps |= !arena.pool_at(process, start).is_some_and(|pool| {
                    let each = |start, _: &[u8]| take(start..start + pool.block_size);
                    pool.in_use == 0 || blocks.each_live(process, start, &pool, each)
                });
            }
        }
        let areas = arenas.iter().map(|arena| arena.range.clone()).collect();
        Some(Self {
            process,
            minor: version.map_or(10, |version| version.0 >> 16 & 0xff),
            types: Types::new(process, type_of_types, areas),
            unflagged: unflagged_families(process),
            classes: Vec::new(),
            frame_stacks: states
                .into_iter()
                .flat_map(|state| state.frame_stacks)
                .collect(),
            has_gaps,
        })
    }

    /// The arenas.
    pub fn areas(&self) -> &Runs {
        &self.types.arenas
    }

    /// The index of the class of the object in the block that begins with `bytes`.
    pub fn class_in(&mut self, bytes: &[u8]) -> Option<u32> {
        let index = self.types.of_block(bytes)?;
        self.describe_new_types();
        Some(index)
    }

    /// Whether the block that begins with `bytes` is an object that has died, and is kept for reuse.
    pub fn is_spare(&mut self, bytes: &[u8]) -> bool {
        self.types.is_spare(bytes)
    }

    fn class_of(&mut self, object: Address) -> Option<&Class> {
        let own = self.process.pointer(object.checked_add(TYPE_OF_OBJECT)?)?;
        let index = self.types.at(own).filter(|_| object.is_plausible())?;
        self.describe_new_types();
        Some(self.class(index))
    }

    fn describe_new_types(&mut self) {
        for own in &self.types.all[self.classes.len()..] {
            self.classes
                .push(Class::read(self.process, own, &self.unflagged));
        }
    }

    /// The class of that index.
    pub fn class(&self, index: u32) -> &Class {
        &self.classes[index as usize]
    }

    /// The part of an object's `block` that has its references. The rest is its data, or is stale.
    pub fn references(&self, block: &Range<Address>, class: &Class) -> Range<Address> {
        let object = block.start + class.prefix;
        let size = || match class.family {
            Family::Text if class.is_built_in => {
                let state = self.process.u32(object + TEXT_STATE)?;
                Some(match state & COMPACT {
                    0 => class.size,
                    _ => self.text_headers()[usize::from(state & ASCII == 0)],
                })
            }
            Family::Plain if class.is_built_in => Some(0),
            Family::Tuple if class.is_built_in => {
                let items = self.process.u64(object + LENGTH)?.checked_mul(WORD)?;
                items.checked_add(class.size)
            }
            Family::Code => Some(class.size),
            _ if self.has_inline_values(class) => Some(
                self.inline_values(object, class)
                    .map_or(class.size, |values| values.end - object),
            ),
            _ => Some(class.size).filter(|size| {
                !class.has_items && class.prefix + size + MOST_ROUNDING > block.size()
            }),
        };
        let is_text = class.family == Family::Text && class.is_built_in;
        let start = if is_text {
            object + TEXT_STATE + WORD
        } else {
            block.start
        };
        start..size().map_or(block.end, |size| object.saturating_add(size).min(block.end))
    }

    /// Gives `take` what the object in `block` keeps outside its fixed part.
    pub fn parts(&self, block: &Range<Address>, class: &Class, mut take: impl FnMut(Part)) {
        let (process, object) = (self.process, block.start + class.prefix);
        match class.family {
            Family::List => {
                let items = process
                    .pointer(object + LIST_ITEMS)
                    .zip(process.u64(object + LENGTH));
                let items = items.map(|(items, length)| {
                    items..items.saturating_add(length.saturating_mul(WORD))
                });
                items.map(Part::References).into_iter().for_each(&mut take);
            }
            Family::Dictionary => {
                let entries = process
                    .pointer(object + DICTIONARY_KEYS)
                    .and_then(|keys| self.entries(keys));
                entries
                    .into_iter()
                    .for_each(|entries| take(Part::References(entries.range)));
            }
            Family::Other if class.has_buffer => {
                let fields = object + 2 * WORD..object + class.size.min(MOST_BUFFER_WORDS * WORD);
                let words = fields.every(WORD).filter_map(|at| process.pointer(at));
                words.map(Part::Buffer).for_each(&mut take);
            }
            _ => {}
        }
        let before = |bytes| process.pointer(object.checked_sub(bytes)?);
        let (dictionary, values) = match (class.has_managed_dictionary, self.minor) {
            (false, _) => (
                class.dictionary.and_then(|at| process.pointer(object + at)),
                None,
            ),
            (true, ..=11) => (before(MANAGED_DICTIONARY), before(MANAGED_VALUES)),
            // One word has either, and an odd one is just below the values.
            (true, 12) => match before(MANAGED_DICTIONARY) {
                Some(word) if word % 2 == 1 => (None, Some(word + 1)),
                dictionary => (dictionary, None),
            },
            (true, _) => (before(MANAGED_DICTIONARY), None),
        };
        if let Some(keys) = class.shared_keys {
            let apart = values.and_then(|values| self.values(values, keys));
            let values = self.inline_values(object, class).or(apart);
            values
                .into_iter()
                .for_each(|values| take(Part::Values(values, keys)));
        }
        if let Some(dictionary) = dictionary {
            take(Part::Dictionary(dictionary));
            let attributes = process
                .pointer(dictionary + DICTIONARY_KEYS)
                .and_then(|keys| {
                    Some(match process.pointer(dictionary + DICTIONARY_VALUES) {
                        Some(values) => Part::Values(self.values(values, keys)?, keys),
                        None => Part::Attributes(self.entries(keys)?.range),
                    })
                });
            attributes.into_iter().for_each(take);
        }
    }

    fn has_inline_values(&self, class: &Class) -> bool {
        self.minor >= 13 && class.has_inline_values
    }

    /// They follow four bytes, of which the first is their number and the last whether they are valid.
    fn inline_values(&self, object: Address, class: &Class) -> Option<Range<Address>> {
        self.has_inline_values(class).then_some(())?;
        let [capacity, _, _, is_valid] = self.process.u32(object + class.size)?.to_le_bytes();
        let first = object + class.size + WORD;
        (is_valid != 0).then(|| first..first + u64::from(capacity) * WORD)
    }

    /// There is one for each of the shared `keys`, after a word of counts from 3.13 on.
    fn values(&self, values: Address, keys: Address) -> Option<Range<Address>> {
        let Entries { range, stride } = self.entries(keys)?;
        let first = values + if self.minor >= 13 { WORD } else { 0 };
        Some(first..first.checked_add(range.size() / stride * WORD)?)
    }

    /// They follow a header and a table of indices.
    fn entries(&self, keys: Address) -> Option<Entries> {
        let (start, stride, count) = if self.minor >= 11 {
            let [_, sizes, _, count] = self.process.record(keys)?;
            let [_, index_bits, kind, ..] = sizes.to_le_bytes();
            let indices = 1_u64.checked_shl(index_bits.into())?;
            // Keys that are all strings know their own hashes.
            (
                indices.checked_add(4 * WORD)?,
                if kind == 0 { 3 * WORD } else { 2 * WORD },
                count,
            )
        } else {
            let [_, slots, _, _, count] = self.process.record(keys)?;
            let width = [1, 2, 4]
                .into_iter()
                .find(|width| slots >> (8 * width) == 0)
                .unwrap_or(WORD);
            (
                slots.checked_mul(width)?.checked_add(5 * WORD)?,
                3 * WORD,
                count,
            )
        };
        let start = keys.checked_add(start)?;
        let range = start
            ..start
                .checked_add(count.checked_mul(stride)?)
                .filter(|end| end.is_plausible())?;
        Some(Entries { range, stride })
    }

    /// The keys and values in a dictionary's `keys`, in the order of insertion.
    pub fn pairs(&self, keys: Address) -> Vec<[Address; 2]> {
        let read = || {
            let Entries { range, stride } = self.entries(keys)?;
            let end = range.end.min(range.start + MOST_NAMES * stride);
            let words = self.process.addresses(range.start..end)?;
            let entries = words.chunks_exact((stride / WORD) as usize);
            Some(
                entries
                    .filter_map(|entry| entry.last_chunk().copied())
                    .collect(),
            )
        };
        read().unwrap_or_default()
    }

    /// The keys and values of `dictionary`, if it is one and holds its own values.
    pub fn items(&mut self, dictionary: Address) -> Vec<[Address; 2]> {
        let is_one = self
            .class_of(dictionary)
            .is_some_and(|class| class.family == Family::Dictionary);
        let keys = is_one
            .then(|| self.process.pointer(dictionary + DICTIONARY_KEYS))
            .flatten();
        let mut pairs = keys.map(|keys| self.pairs(keys)).unwrap_or_default();
        pairs.retain(|pair| pair.iter().all(|object| object.is_plausible()));
        pairs
    }

    /// The dictionary of the module at `module`.
    pub fn globals(&self, module: Address) -> Option<Address> {
        self.process.pointer(module + MODULE_DICTIONARY)
    }

    /// The strings that the code object in `block` uses as names of attributes and globals.
    pub fn names_in_code(
        &self,
        block: &Range<Address>,
        class: &Class,
        mut take: impl FnMut(Address),
    ) {
        let tuple = class
            .member("co_names")
            .and_then(|at| self.process.pointer(block.start + at));
        tuple
            .and_then(|tuple| self.tuple(tuple))
            .into_iter()
            .flatten()
            .for_each(&mut take);
    }

    /// The items of a tuple of names.
    pub(super) fn tuple(&self, tuple: Address) -> Option<Vec<Address>> {
        tuple.is_plausible().then_some(())?;
        // 3.14 keeps a tuple's hash before its items.
        let first = tuple + if self.minor >= 14 { 4 * WORD } else { 3 * WORD };
        let length = self
            .process
            .u64(tuple + LENGTH)
            .filter(|&length| length < MOST_NAMES)?;
        self.process.addresses(first..first + length * WORD)
    }

    /// Where the characters of a compact string start: if it is ASCII, and if not.
    fn text_headers(&self) -> [u64; 2] {
        if self.minor >= 12 { [40, 56] } else { [48, 72] }
    }

    /// The string at `object` if it could be a name, and whether it is interned, as the names in
    /// code are. A name may have dots.
    pub fn name(&mut self, object: Address) -> Option<(String, bool)> {
        self.text(object).filter(|(name, _)| {
            name.starts_with(|first: char| !first.is_numeric())
                && name
                    .chars()
                    .all(|c| c.is_alphanumeric() || c == '_' || c == '.')
        })
    }

    /// The same for any short string.
    pub(super) fn text(&mut self, object: Address) -> Option<(String, bool)> {
        (self.class_of(object)?.family == Family::Text).then_some(())?;
        let state = self
            .process
            .u32(object + TEXT_STATE)
            .filter(|state| state & COMPACT != 0)?;
        let length = self
            .process
            .u64(object + LENGTH)
            .filter(|&length| length < LONGEST_NAME)?;
        let start = object + self.text_headers()[usize::from(state & ASCII == 0)];
        let width = Some(u64::from(state >> 2 & 7)).filter(|width| [1, 2, 4].contains(width))?;
        let bytes = self.process.bytes(start..start + length * width)?;
        let code_points = (bytes.chunks(width as usize)).map(|unit| {
            unit.iter()
                .rev()
                .fold(0, |code, &byte| code << 8 | u32::from(byte))
        });
        let name: String = code_points.map(char::from_u32).collect::<Option<_>>()?;
        Some((name, state & INTERNED != 0))
    }
}
