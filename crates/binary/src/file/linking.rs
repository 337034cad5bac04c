//! What ELF keeps for the linker and the loader: relocations, symbol versions and PLT stubs.

use super::{Architecture, Format, ObjectFile, Section, macho, text_of};
use crate::cursor::Cursor;
use crate::symbols::Table;
use object::elf;
use rustc_hash::FxHashMap;
use std::mem::offset_of;

/// A place that the linker or the loader fills in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Relocation {
    /// An address, or in a file that is not yet linked, an offset in the section.
    pub place: u64,
    pub kind: u32,
    pub symbol: u32,
    /// `None` where the place itself holds it.
    pub addend: Option<u64>,
}

/// A few instructions that jump to a function in another file.
#[derive(Clone, Debug)]
pub struct Stub {
    /// Where it starts.
    pub address: u64,
    /// Its size in bytes.
    pub size: u64,
    /// The function's name, with `@plt` appended.
    pub name: String,
}

/// The version of a dynamic symbol.
#[derive(Clone, Debug)]
pub struct Version {
    /// Such as `GLIBC_2.34`, or `Base` for a symbol without one.
    pub name: String,
    /// Whether this file defines it as the one that new programs link to.
    pub default: bool,
}

impl Version {
    /// What binutils append to the symbol's name.
    pub fn suffix(&self) -> String {
        format!("{}{}", if self.default { "@@" } else { "@" }, self.name)
    }
}

impl ObjectFile {
    /// The entries of every relocation section that `wanted` accepts.
    pub(crate) fn relocations(&self, wanted: impl Fn(&Section) -> bool) -> Vec<Relocation> {
        let mut found = Vec::new();
        let (word, kind_bits) = if self.is_64 { (8, 32) } else { (4, 8) };
        for section in self.sections.iter().filter(|_| self.format == Format::Elf) {
            let has_addends = section.kind == elf::SHT_RELA.0;
            if !(has_addends || section.kind == elf::SHT_REL.0) || !wanted(section) {
                continue;
            }
            let bytes = self
                .source
                .read(section.offset, section.size)
                .unwrap_or_default();
            let mut entries = Cursor::new(&bytes, self.big_endian);
            found.extend(std::iter::from_fn(|| {
                let (place, info) = (entries.uint(word)?, entries.uint(word)?);
                let addend = if has_addends {
                    Some(entries.uint(word)?)
                } else {
                    None
                };
                let (symbol, kind) = (info >> kind_bits, info & ((1 << kind_bits) - 1));
                Some(Relocation {
                    place,
                    kind: kind as u32,
                    symbol: symbol as u32,
                    addend,
                })
            }));
        }
        found
    }

    /// Whether `section` only serves the linker, in which case binutils do not list it.
    pub fn is_linker_table(&self, section: &Section) -> bool {
        let tables = [
            elf::SHT_NULL,
            elf::SHT_SYMTAB,
            elf::SHT_STRTAB,
            elf::SHT_RELA,
            elf::SHT_REL,
            elf::SHT_SYMTAB_SHNDX,
        ];
        self.format == Format::Elf
            && !section.allocated
            && tables.iter().any(|kind| kind.0 == section.kind)
    }

    /// Whether the linker has yet to fill in places in `section`.
    pub fn has_relocations(&self, section: &Section) -> bool {
        let applies = |table: &Section| {
            [elf::SHT_RELA.0, elf::SHT_REL.0].contains(&table.kind)
                && self
                    .sections
                    .get(table.info as usize)
                    .is_some_and(|target| std::ptr::eq(target, section))
        };
        self.relocatable && self.format == Format::Elf && self.sections.iter().any(applies)
    }

    /// A debug section of a file that is not yet linked, with its addresses and offsets filled in.
    pub(crate) fn relocated(&self, section: &Section) -> Option<Vec<u8>> {
        let number = self
            .sections
            .iter()
            .position(|other| std::ptr::eq(other, section))?;
        let mut bytes = self.bytes(section).ok()?;
        let symbols = self.symbols(Table::Full).ok()?.symbols;
        for relocation in self.relocations(|table| table.info as usize == number) {
            let Some(size) = absolute_size(self.architecture, relocation.kind) else {
                continue;
            };
            let place = bytes
                .get_mut(relocation.place as usize..)?
                .get_mut(..size.into())?;
            let addend = relocation
                .addend
                .or_else(|| Cursor::new(place, false).uint(size))?;
            let value = symbols
                .get(relocation.symbol as usize)?
                .address
                .wrapping_add(addend);
            place.copy_from_slice(&value.to_le_bytes()[..size.into()]);
        }
        Some(bytes)
    }

    /// A section's bytes with its pointers filled in, which lld leaves to the loader.
    pub(crate) fn bytes_as_loaded(&self, section: &Section) -> Option<Vec<u8>> {
        let mut bytes = self.bytes(section).ok()?;
        for Relocation {
            place,
            symbol,
            addend,
            ..
        } in self.relocations(|table| table.allocated)
        {
            let rest = bytes.get_mut(place.wrapping_sub(section.address) as usize..);
            if let (Some(word), 0, Some(address)) =
                (rest.and_then(|rest| rest.first_chunk_mut()), symbol, addend)
            {
                *word = if self.big_endian {
                    address.to_be_bytes()
                } else {
                    address.to_le_bytes()
                };
            }
        }
        Some(bytes)
    }

    /// The version of each dynamic symbol, in the table's order. Empty if the file has none.
    pub fn versions(&self) -> Vec<Option<Version>> {
        const HIDDEN: u64 = 0x8000;
        let mut known = FxHashMap::default();
        self.read_versions(elf::SHT_GNU_VERDEF.0, &mut known);
        self.read_versions(elf::SHT_GNU_VERNEED.0, &mut known);
        known.insert(
            1,
            Version {
                name: "Base".into(),
                default: true,
            },
        );
        let numbers = self
            .section(".gnu.version")
            .and_then(|section| self.bytes(section).ok());
        let mut numbers = Cursor::new(numbers.as_deref().unwrap_or_default(), self.big_endian);
        let version = |number: u64| {
            let version = known.get(&(number & !HIDDEN))?;
            Some(Version {
                name: version.name.clone(),
                default: version.default && number & HIDDEN == 0,
            })
        };
        std::iter::from_fn(|| numbers.uint(2))
            .map(version)
            .collect()
    }

    /// Adds the versions that the file defines, or those that it needs, by their numbers.
    fn read_versions(&self, kind: u32, known: &mut FxHashMap<u64, Version>) -> Option<()> {
        let section = self.sections.iter().find(|section| section.kind == kind)?;
        let bytes = self.bytes(section).ok()?;
        let names = self.bytes(self.sections.get(section.link as usize)?).ok()?;
        let field =
            |at: u64, size| Cursor::new(bytes.get(at as usize..)?, self.big_endian).uint(size);
        // Entries form lists, in which the field at `link` is the distance to the next.
        let list = |first: u64, link: u64| {
            std::iter::successors(Some(first), move |at| {
                Some(at + field(at + link, 4).filter(|&step| step > 0)?)
            })
        };
        let mut add = |number, name: u64, default| {
            let name = text_of(Cursor::new(names.get(name as usize..)?, false).string()?);
            known
                .insert(number, Version { name, default })
                .is_none()
                .then_some(())
        };
        if kind == elf::SHT_GNU_VERDEF.0 {
            type Entry = elf::Verdef<object::Endianness>;
            for at in list(0, offset_of!(Entry, vd_next) as u64) {
                let name = field(at + field(at + offset_of!(Entry, vd_aux) as u64, 4)?, 4)?;
                add(field(at + offset_of!(Entry, vd_ndx) as u64, 2)?, name, true)?;
            }
        } else {
            type Library = elf::Verneed<object::Endianness>;
            type Entry = elf::Vernaux<object::Endianness>;
            for library in list(0, offset_of!(Library, vn_next) as u64) {
                let first = library + field(library + offset_of!(Library, vn_aux) as u64, 4)?;
                for at in list(first, offset_of!(Entry, vna_next) as u64) {
                    let name = field(at + offset_of!(Entry, vna_name) as u64, 4)?;
                    add(
                        field(at + offset_of!(Entry, vna_other) as u64, 2)?,
                        name,
                        false,
                    )?;
                }
            }
        }
        Some(())
    }

    /// The stubs in `section`, which for most sections is none.
    pub fn stubs(&self, section: &Section) -> Vec<Stub> {
        let stubs = match self.format {
            Format::Elf if section.name.starts_with(".plt") => self.plt_stubs(section),
            Format::Elf => None,
            Format::MachO => macho::stubs(self, section),
        };
        stubs.unwrap_or_default()
    }

    /// Each stub jumps through a slot, and the slot's relocation names the function.
    fn plt_stubs(&self, section: &Section) -> Option<Vec<Stub>> {
        let code = self.bytes(section).ok()?;
        let jumps = match self.architecture {
            Architecture::X86_64 => x86_jumps(&code, section),
            Architecture::Aarch64 => aarch64_jumps(&code, section.address),
            _ => return None,
        };
        // The other relocations can run to megabytes, and only `.plt.got` uses them.
        let wanted = |table: &Section| table.name.ends_with(".plt") || section.name == ".plt.got";
        let mut slots = self.relocations(|table| table.allocated && wanted(table));
        slots.sort_unstable_by_key(|slot| slot.place);
        let table = self.symbols(Table::Dynamic).ok()?;
        let stubs = jumps.into_iter().filter_map(|Jump { offset, size, slot }| {
            let slot = slots[slots.binary_search_by_key(&slot, |slot| slot.place).ok()?];
            let name = match slot.symbol {
                0 => format!("*ABS*+{:#x}", slot.addend?),
                symbol => table.name(table.symbols.get(symbol as usize)?),
            };
            Some(Stub {
                address: section.address.wrapping_add(offset),
                size,
                name: name + "@plt",
            })
        });
        Some(stubs.collect())
    }
}

/// The size of a relocation that stores a symbol's plain address.
fn absolute_size(architecture: Architecture, kind: u32) -> Option<u8> {
    let sizes: &[_] = match architecture {
        Architecture::X86_64 => &[(elf::R_X86_64_64, 8), (elf::R_X86_64_32, 4)],
        Architecture::Aarch64 => &[(elf::R_AARCH64_ABS64, 8), (elf::R_AARCH64_ABS32, 4)],
        Architecture::I386 => &[(elf::R_386_32, 4)],
        Architecture::Other => &[],
    };
    sizes
        .iter()
        .find(|(known, _)| known.0 == kind)
        .map(|&(_, size)| size)
}

/// A stub's place in its section, and the address of the slot that it jumps through.
struct Jump {
    offset: u64,
    size: u64,
    slot: u64,
}

fn x86_jumps(code: &[u8], section: &Section) -> Vec<Jump> {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const BND: &[u8] = &[0xf2];
    const JUMP_THROUGH_RIP: &[u8] = &[0xff, 0x25];
    let size = if section.name == ".plt.got" && !code.starts_with(ENDBR64) {
        8
    } else {
        16
    };
    let jumps = code
        .chunks_exact(size as usize)
        .zip((0..).step_by(size as usize))
        .filter_map(|(stub, offset)| {
            let stub = stub.strip_prefix(ENDBR64).unwrap_or(stub);
            let stub = stub.strip_prefix(BND).unwrap_or(stub);
            let (distance, rest) = stub.strip_prefix(JUMP_THROUGH_RIP)?.split_first_chunk()?;
            let next = section
                .address
                .wrapping_add(offset + size - rest.len() as u64);
            Some(Jump {
                offset,
                size,
                slot: next.wrapping_add_signed(i32::from_le_bytes(*distance).into()),
            })
        });
    jumps.collect()
}

fn aarch64_jumps(code: &[u8], address: u64) -> Vec<Jump> {
    const BTI_C: u32 = 0xd503_245f;
    let words: Vec<u32> = code
        .as_chunks()
        .0
        .iter()
        .map(|&word| u32::from_le_bytes(word))
        .collect();
    let jumps = words.windows(2).enumerate().filter_map(|(index, pair)| {
        let is_adrp_x16 = pair[0] & 0x9f00_001f == 0x9000_0010;
        let is_ldr_x17 = pair[1] & 0xffc0_03ff == 0xf940_0211;
        let offset = 4 * index as u64;
        let pages = ((pair[0] >> 5 << 2 | pair[0] >> 29 & 3) << 11) as i32 >> 11;
        let page =
            (address.wrapping_add(offset) & !0xfff).wrapping_add_signed(i64::from(pages) << 12);
        let slot = page.wrapping_add(u64::from(pair[1] >> 10 & 0xfff) * 8);
        let landing = if words[..index].last() == Some(&BTI_C) {
            4
        } else {
            0
        };

        (is_adrp_x16 && is_ldr_x17).then_some(Jump {
            offset: offset - landing,
            size: 16 + landing,
            slot,
        })
    });
    jumps.collect()
}
