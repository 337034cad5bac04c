//! Loaded ELF files, read as the loader sees them: program headers and the dynamic symbol table.
//!
//! Reading the image rather than the file by its path works for deleted files and in other mount
//! namespaces, and touches only the few pages that a hash lookup needs.

use crate::{Address, AddressRange, Process, Region};
use std::cell::OnceCell;
use std::ops::Range;

const SYMBOL_SIZE: u64 = 24;
const PT_LOAD: u64 = 1;
const PT_DYNAMIC: u64 = 2;
const PT_TLS: u64 = 7;
const PF_X: u64 = 1;
const PF_W: u64 = 2;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
/// No real hash chain is this long, so a corrupt one ends here.
const LONGEST_CHAIN: u64 = 4096;

/// An executable or shared library in the target.
#[derive(Clone, Debug, Default)]
pub struct Module {
    /// The last component of its path.
    pub name: String,
    /// Its path, as the map gives it.
    pub path: String,
    /// What was added to the file's addresses when it was loaded.
    pub bias: u64,
    /// From its first segment to the end of its last.
    pub range: Range<Address>,
    /// Its executable segments.
    pub code: Vec<Range<Address>>,
    /// Its writable segments, bss included.
    pub data: Vec<Range<Address>>,
    /// The zero-filled ends of its writable segments.
    pub bss: Vec<Range<Address>>,
    /// The size of its thread-local variables, with room to align them.
    pub tls_size: u64,
    /// Whether its pointers have 32 bits. Its symbols are then not looked up.
    pub is_32_bit: bool,
    /// Symbols known without reading the image.
    pub known_symbols: Vec<(String, Address)>,
    dynamic: Range<Address>,
    tables: OnceCell<Tables>,
}

#[derive(Clone, Debug, Default)]
struct Tables {
    strings: Address,
    symbols: Address,
    hash: Option<Address>,
    gnu_hash: Option<Address>,
}

/// Finds every mapping that begins a loaded ELF image.
pub(crate) fn find(process: &Process) -> Vec<Module> {
    let regions = process.regions();
    // A data file has no executable mapping, and is not worth a read.
    let is_loaded = |index: usize| {
        const SEGMENTS_BEFORE_CODE: usize = 4;
        let same_file = |other: &&Region| other.name == regions[index].name;
        let mut nearby = regions[index..]
            .iter()
            .take(SEGMENTS_BEFORE_CODE)
            .filter(same_file);
        nearby.any(|region| region.protection.execute)
    };
    let mut modules: Vec<Module> = Vec::new();
    for (index, region) in regions.iter().enumerate() {
        let inside_last = modules
            .last()
            .is_some_and(|last| last.range.contains(&region.start));
        if region.is_file() && region.offset == 0 && !inside_last && is_loaded(index) {
            modules.extend(Module::read(process, region));
        }
    }
    modules
}

/// A program header of either word size.
struct Segment {
    kind: u64,
    flags: u64,
    offset: u64,
    address: u64,
    file_size: u64,
    size: u64,
    alignment: u64,
}

/// The program headers of the image at `image`.
fn segments(process: &Process, image: Address, is_32_bit: bool) -> Option<Vec<Segment>> {
    let int = |at: Address| process.u32(at).map(u64::from);
    let word = |at: Address| if is_32_bit { int(at) } else { process.u64(at) };
    // The offsets of e_phoff and e_phnum, a header's size, and the offsets of its fields.
    let (table, count, stride, fields) = match is_32_bit {
        true => (28, 44, 32, [24, 4, 8, 16, 20, 28]),
        false => (32, 56, 56, [4, 8, 16, 32, 40, 48]),
    };
    let table = Some(image.checked_add(word(image + table)?)?)
        .filter(|&at| process.region_at(at).is_some())?;
    let read = |index: u16| {
        let at = table + u64::from(index) * stride;
        let [flags, offset, address, file_size, size, alignment] = fields.map(|field| at + field);
        Some(Segment {
            kind: int(at)?,
            flags: int(flags)?,
            offset: word(offset)?,
            address: word(address)?,
            file_size: word(file_size)?,
            size: word(size)?,
            alignment: word(alignment)?,
        })
    };
    (0..process.u16(image + count)?).map(read).collect()
}

impl Module {
    /// Whether it is the program itself rather than a library.
    pub fn is_executable(&self) -> bool {
        !self.name.contains(".so")
    }

    fn read(process: &Process, first: &Region) -> Option<Self> {
        let is_32_bit = match &process.bytes(first.start..first.start + 6)?[..] {
            b"\x7fELF\x01\x01" => true,
            b"\x7fELF\x02\x01" => false,
            _ => return None,
        };
        let segments = segments(process, first.start, is_32_bit)?;
        let lowest = segments.iter().find(|segment| segment.kind == PT_LOAD)?;
        let mut module = Self {
            name: first.file_name().to_owned(),
            path: first.name.clone(),
            bias: first
                .start
                .0
                .wrapping_add(lowest.offset)
                .wrapping_sub(lowest.address),
            range: first.start..first.start,
            is_32_bit,
            ..Self::default()
        };
        for segment in &segments {
            let start = Address(module.bias.wrapping_add(segment.address));
            let end = start.checked_add(segment.size)?;
            match segment.kind {
                PT_TLS => module.tls_size = segment.size.saturating_add(segment.alignment),
                PT_DYNAMIC if !is_32_bit => module.dynamic = start..end,
                PT_LOAD if start < end => {
                    // If its segments are not where its headers put them, it was mapped as data.
                    let is_ours = |at: &&Region| at.inode == first.inode || !at.is_file();
                    process
                        .region_at(start)
                        .filter(is_ours)
                        .and(process.region_at(end - 1))?;
                    module.range.end = module.range.end.max(end);
                    module
                        .code
                        .extend((segment.flags & PF_X != 0).then_some(start..end));
                    if segment.flags & PF_W != 0 {
                        module.data.push(start..end);
                        module.bss.extend(
                            (segment.file_size < segment.size)
                                .then(|| start + segment.file_size..end),
                        );
                    }
                }
                _ => {}
            }
        }
        Some(module)
    }

    pub(crate) fn export(&self, process: &Process, name: &str) -> Option<Address> {
        Some(self.export_extent(process, name)?.start)
    }

    pub(crate) fn export_extent(&self, process: &Process, name: &str) -> Option<Range<Address>> {
        if let Some((_, address)) = self.known_symbols.iter().find(|(known, _)| known == name) {
            return Some(*address..*address);
        }
        let tables = self.tables.get_or_init(|| self.read_tables(process));
        let value = match tables.gnu_hash {
            Some(table) => tables.find_by_gnu_hash(process, table, name),
            None => tables.find_by_hash(process, tables.hash?, name),
        };
        let [value, size] = value?;
        let start = Address(self.bias.wrapping_add(value));
        Some(start..start.saturating_add(size))
    }

    /// The loader has written to the dynamic section, so its page may be in swap.
    fn dynamic_in_file(&self, process: &Process) -> Option<Vec<u64>> {
        const LONGEST: u64 = 64 << 10;
        let region = process
            .region_at(self.dynamic.start)
            .filter(|r| r.is_file())?;
        let offset = region
            .offset
            .checked_add(self.dynamic.start - region.start)?;
        let mut words = vec![[0; 8]; (self.dynamic.size().min(LONGEST) / 8) as usize];
        (process
            .target()
            .read_file(region, offset, words.as_flattened_mut()))
        .then(|| words.into_iter().map(u64::from_le_bytes).collect())
    }

    fn read_tables(&self, process: &Process) -> Tables {
        let words = (process.words(self.dynamic.clone()))
            .or_else(|| self.dynamic_in_file(process))
            .unwrap_or_default();
        let entries = words.as_chunks::<2>().0;
        // glibc relocates these entries in place; musl does not.
        let address_of = |wanted| {
            let [_, value] = entries
                .iter()
                .take_while(|e| e[0] != 0)
                .find(|e| e[0] == wanted)?;
            let candidates = [*value, value.wrapping_add(self.bias)].map(Address);
            candidates
                .into_iter()
                .find(|at| self.range.contains(at) && process.region_at(*at).is_some())
        };
        Tables {
            strings: address_of(DT_STRTAB).unwrap_or_default(),
            symbols: address_of(DT_SYMTAB).unwrap_or_default(),
            hash: address_of(DT_HASH),
            gnu_hash: address_of(DT_GNU_HASH),
        }
    }
}

impl Tables {
    fn find_by_gnu_hash(&self, process: &Process, table: Address, name: &str) -> Option<[u64; 2]> {
        let hash = name
            .bytes()
            .fold(5381_u32, |h, c| h.wrapping_mul(33).wrapping_add(c.into()));
        let item = |array: Address, index: u64| process.u32(array + 4 * index).map(u64::from);
        let (bucket_count, first_hashed) = (item(table, 0)?, item(table, 1)?);
        let buckets = table + 16 + 8 * item(table, 2)?;
        let chains = buckets + 4 * bucket_count;
        let first = item(buckets, u64::from(hash).checked_rem(bucket_count)?)?;
        for index in first..first + LONGEST_CHAIN {
            let stored = item(chains, index.checked_sub(first_hashed)?)?;
            if stored | 1 == u64::from(hash | 1)
                && let Some(value) = self.value_if_named(process, index, name)
            {
                return Some(value);
            }
            if stored & 1 == 1 {
                break;
            }
        }
        None
    }

    fn find_by_hash(&self, process: &Process, table: Address, name: &str) -> Option<[u64; 2]> {
        let hash = name.bytes().fold(0_u32, |h, c| {
            let h = (h << 4).wrapping_add(c.into());
            (h ^ ((h & 0xf000_0000) >> 24)) & 0x0fff_ffff
        });
        let item = |index: u64| process.u32(table + 4 * index).map(u64::from);
        let bucket_count = item(0)?;
        let first = item(2 + u64::from(hash).checked_rem(bucket_count)?);
        std::iter::successors(first, |index| item(2 + bucket_count + index))
            .take_while(|&index| index != 0)
            .take(LONGEST_CHAIN as usize)
            .find_map(|index| self.value_if_named(process, index, name))
    }

    /// The symbol's value and size.
    fn value_if_named(&self, process: &Process, index: u64, name: &str) -> Option<[u64; 2]> {
        let symbol = self.symbols + index * SYMBOL_SIZE;
        let is_defined = process.u16(symbol + 6)? != 0;
        let stored = self.strings + u64::from(process.u32(symbol)?);
        let matches = process.c_string(stored, name.len() as u64 + 1)? == name;
        process.record(symbol + 8).filter(|_| is_defined && matches)
    }
}
