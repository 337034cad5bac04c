//! ELF's headers and symbol tables.

use super::{
    Architecture, Compression, Contents, Format, ObjectFile, Section, Segment, Source, text_of,
};
use crate::Error;
use crate::cursor::Cursor;
use crate::symbols::{Binding, Home, Symbol, SymbolKind, SymbolTable, Table};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, ReadCache, elf};
use rustc_hash::FxHashSet;

const CLASS_OFFSET: u64 = 4;
const CLASS_64: u8 = 2;
/// Notes are a few dozen bytes, but for those of core files and probes.
const MAX_NOTES: u64 = 64 << 10;

pub(super) fn parse(source: Source) -> Result<ObjectFile, Error> {
    match source.read(CLASS_OFFSET, 1)?[0] {
        CLASS_64 => parse_as::<elf::FileHeader64<Endianness>>(source),
        _ => parse_as::<elf::FileHeader32<Endianness>>(source),
    }
}

fn parse_as<Elf: FileHeader<Endian = Endianness>>(source: Source) -> Result<ObjectFile, Error> {
    source.check(0, size_of::<Elf>() as u64)?;
    let data = &ReadCache::new(source.stream());
    let header = Elf::parse(data)?;
    let endian = header.endian()?;
    let table_size = u64::from(header.e_shnum(endian)) * u64::from(header.e_shentsize(endian));
    source.check(header.e_shoff(endian).into(), table_size)?;

    let mut file = ObjectFile {
        source,
        format: Format::Elf,
        tables: Default::default(),
        architecture: match header.e_machine(endian) {
            elf::EM_X86_64 => Architecture::X86_64,
            elf::EM_386 => Architecture::I386,
            elf::EM_AARCH64 => Architecture::Aarch64,
            _ => Architecture::Other,
        },
        is_64: header.is_type_64(),
        big_endian: header.is_big_endian(),
        relocatable: header.e_type(endian) == elf::ET_REL,
        entry: header.e_entry(endian).into(),
        has_interpreter: false,
        build_id: None,
        segments: Vec::new(),
        sections: Vec::new(),
    };

    let sections = header.sections(endian, data)?;
    let mut notes = Vec::new();
    for raw in sections.iter() {
        let section = section(raw, text_of(sections.section_name(endian, raw)?), endian);
        if section.stored {
            file.source.check(section.offset, section.size)?;
        }
        if section.name == ".note.gnu.build-id" {
            notes.push((section.offset, section.size));
        }
        file.sections.push(section);
    }
    for raw in header.program_headers(endian, data)? {
        let segment = segment(raw, endian);
        match raw.p_type(endian) {
            elf::PT_LOAD => file.segments.push(segment),
            elf::PT_INTERP => file.has_interpreter = true,
            elf::PT_NOTE => notes.push((segment.offset, segment.file_size)),
            _ => {}
        }
    }
    if file.relocatable {
        move_apart(&mut file.sections);
    }
    file.build_id = notes.into_iter().find_map(|(offset, size)| {
        let notes = file.source.read(offset, size.min(MAX_NOTES)).ok()?;
        build_id(Cursor::new(&notes, file.big_endian))
    });
    Ok(file)
}

fn move_apart(sections: &mut [Section]) {
    const GAP: u64 = 0x1000;
    let mut next = GAP;
    for section in sections
        .iter_mut()
        .filter(|section| section.allocated && section.address == 0)
    {
        (section.address, section.shift) = (next, next);
        next = (next.saturating_add(section.size) | (GAP - 1)).saturating_add(1);
    }
}

fn section<H: SectionHeader>(raw: &H, name: String, endian: H::Endian) -> Section {
    let (flags, kind) = (raw.sh_flags(endian), raw.sh_type(endian));
    Section {
        address: raw.sh_addr(endian).into(),
        size: raw.sh_size(endian).into(),
        offset: raw.sh_offset(endian).into(),
        alignment: raw.sh_addralign(endian).into(),
        allocated: flags.contains(elf::SHF_ALLOC),
        stored: kind != elf::SHT_NOBITS && kind != elf::SHT_NULL,
        writable: flags.contains(elf::SHF_WRITE),
        code: flags.contains(elf::SHF_EXECINSTR),
        thread_local: flags.contains(elf::SHF_TLS),
        compressed: flags.contains(elf::SHF_COMPRESSED) || name.starts_with(".zdebug_"),
        shift: 0,
        grouped: flags.contains(elf::SHF_GROUP),
        kind: kind.0,
        link: raw.sh_link(endian),
        info: raw.sh_info(endian),
        name,
    }
}

fn segment<H: ProgramHeader>(raw: &H, endian: H::Endian) -> Segment {
    let flags = raw.p_flags(endian);
    Segment {
        address: raw.p_vaddr(endian).into(),
        offset: raw.p_offset(endian).into(),
        file_size: raw.p_filesz(endian).into(),
        memory_size: raw.p_memsz(endian).into(),
        readable: flags.contains(elf::PF_R),
        writable: flags.contains(elf::PF_W),
        executable: flags.contains(elf::PF_X),
    }
}

fn build_id(mut notes: Cursor) -> Option<Vec<u8>> {
    loop {
        let (name_size, size, kind) = (notes.uint(4)?, notes.uint(4)?, notes.uint(4)?);
        let name = notes.bytes(name_size.next_multiple_of(4))?;
        if name == b"GNU\0" && kind == u64::from(elf::NT_GNU_BUILD_ID.0) && size > 0 {
            return Some(notes.bytes(size)?.to_vec());
        }
        notes.bytes(size.next_multiple_of(4))?;
    }
}

/// The size of a compressed section's header, its method, and its size once decompressed.
pub(super) fn compression(
    file: &ObjectFile,
    section: &Section,
    stored: &Source,
) -> Result<(u64, Compression, u64), Error> {
    let word = if file.is_64 { 8 } else { 4 };
    let head = stored.read(0, stored.len().min(24))?;
    let parse = || {
        if let Some(size) = head.strip_prefix(b"ZLIB") {
            return Some((12, Compression::Zlib, Cursor::new(size, true).uint(8)?));
        }
        let how = match Cursor::new(&head, file.big_endian).uint(4)? as u32 {
            kind if kind == elf::ELFCOMPRESS_ZLIB.0 => Compression::Zlib,
            kind if kind == elf::ELFCOMPRESS_ZSTD.0 => Compression::Zstd,
            _ => return None,
        };
        let size = Cursor::new(head.get(word..)?, file.big_endian).uint(word as u8)?;
        Some((3 * word as u64, how, size))
    };
    parse().ok_or_else(|| Error::corrupt(format!("{} has an unknown compression", section.name)))
}

pub(super) fn symbol_section(file: &ObjectFile, table: Table) -> Option<&Section> {
    let kind = match table {
        Table::Full => elf::SHT_SYMTAB,
        Table::Dynamic => elf::SHT_DYNSYM,
    };
    file.sections.iter().find(|section| section.kind == kind.0)
}

pub(super) fn symbols(file: &ObjectFile, table: Table) -> Result<SymbolTable, Error> {
    let Some(section) = symbol_section(file, table) else {
        return Ok(SymbolTable::new(Vec::new(), Contents::empty()));
    };
    let names = file.sections.get(section.link as usize);
    let names = names.ok_or_else(|| Error::corrupt("the symbol table has no names"))?;
    let mut symbols = read_symbols(file, section, None)?;
    read_long_section_numbers(file, section, &mut symbols)?;
    for symbol in symbols.iter_mut().filter(|_| file.relocatable) {
        let shift = file
            .home_section(symbol.home)
            .map_or(0, |section| section.shift);
        symbol.address = symbol.address.wrapping_add(shift);
    }
    Ok(SymbolTable::new(symbols, file.contents(names)?))
}

/// The symbols of this name in a linked file, found without holding its table, which may have
/// millions. `None` if the table must be read whole.
pub(super) fn search(file: &ObjectFile, table: Table, name: &str) -> Option<Vec<Symbol>> {
    let section = symbol_section(file, table).filter(|_| !file.relocatable)?;
    let names = (file.sections.get(section.link as usize)).filter(|it| !it.compressed)?;
    // A linker lets a name share the end of a longer one.
    let (finder, mut starts) = (memchr::memmem::Finder::new(name), FxHashSet::default());
    file.any_piece(names, u32::MAX.into(), name.len(), |offset, piece| {
        let is_whole = |at: &usize| matches!(piece.get(at + name.len()), Some(0 | b'@'));
        let mut from = 0;
        while let Some(at) = piece.get(from..).and_then(|rest| finder.find(rest)) {
            starts.extend(
                Some(from + at)
                    .filter(is_whole)
                    .map(|at| offset + at as u64),
            );
            from += at + 1;
        }
        false
    });
    match starts.is_empty() {
        true => Some(Vec::new()),
        false => read_symbols(file, section, Some(&starts)).ok(),
    }
}

/// A file with 65,280 sections or more has a second table for the numbers that do not fit.
fn read_long_section_numbers(
    file: &ObjectFile,
    table: &Section,
    symbols: &mut [Symbol],
) -> Result<(), Error> {
    let extension = file
        .sections
        .iter()
        .find(|section| section.kind == elf::SHT_SYMTAB_SHNDX.0);
    let Some(extension) = extension.filter(|_| table.kind == elf::SHT_SYMTAB.0) else {
        return Ok(());
    };
    let bytes = file.bytes(extension)?;
    let mut numbers = Cursor::new(&bytes, file.big_endian);
    for (symbol, number) in symbols
        .iter_mut()
        .zip(std::iter::from_fn(|| numbers.uint(4)))
    {
        if number != 0 {
            symbol.home = Home::Section(number as u32);
        }
    }
    Ok(())
}

/// All symbols of `section`, or those whose names begin at one of `starts`.
fn read_symbols(
    file: &ObjectFile,
    section: &Section,
    starts: Option<&FxHashSet<u64>>,
) -> Result<Vec<Symbol>, Error> {
    match file.is_64 {
        true => read_entries::<elf::Sym64<Endianness>>(file, section, starts),
        false => read_entries::<elf::Sym32<Endianness>>(file, section, starts),
    }
}

fn read_entries<S: Sym<Endian = Endianness>>(
    file: &ObjectFile,
    section: &Section,
    starts: Option<&FxHashSet<u64>>,
) -> Result<Vec<Symbol>, Error> {
    /// Reading in batches through one buffer spares the page faults of a second whole copy.
    const BATCH: u64 = 2048;
    let endian = if file.big_endian {
        Endianness::Big
    } else {
        Endianness::Little
    };
    let size = size_of::<S>() as u64;
    let count = section.size / size;
    let mut symbols = Vec::with_capacity(starts.map_or(count as usize, |_| 0));
    for first in (0..count).step_by(BATCH as usize) {
        let bytes = file.source.read(
            section.offset + first * size,
            BATCH.min(count - first) * size,
        )?;
        let batch = object::pod::slice_from_all_bytes::<S>(&bytes);
        let batch = batch.map_err(|()| Error::corrupt("the symbol table is misaligned"))?;
        let is_wanted = |raw: &&S| starts.is_none_or(|it| it.contains(&raw.st_name(endian).into()));
        let wanted = batch.iter().filter(is_wanted);
        symbols.extend(wanted.map(|raw| symbol(raw, endian)));
    }
    Ok(symbols)
}

fn symbol<S: Sym>(raw: &S, endian: S::Endian) -> Symbol {
    Symbol {
        address: raw.st_value(endian).into(),
        size: raw.st_size(endian).into(),
        name: raw.st_name(endian),
        home: match raw.st_shndx(endian) {
            elf::SHN_UNDEF => Home::Undefined,
            elf::SHN_ABS => Home::Absolute,
            elf::SHN_COMMON => Home::Common,
            section => Home::Section(section.0.into()),
        },
        kind: match raw.st_type() {
            elf::STT_FUNC => SymbolKind::Function,
            elf::STT_GNU_IFUNC => SymbolKind::Indirect,
            elf::STT_OBJECT | elf::STT_COMMON => SymbolKind::Data,
            elf::STT_TLS => SymbolKind::ThreadLocal,
            elf::STT_SECTION => SymbolKind::Section,
            elf::STT_FILE => SymbolKind::File,
            _ => SymbolKind::Label,
        },
        binding: match raw.st_bind() {
            elf::STB_LOCAL => Binding::Local,
            elf::STB_WEAK => Binding::Weak,
            elf::STB_GNU_UNIQUE => Binding::Unique,
            _ => Binding::Global,
        },
        visibility: raw.st_other().0,
    }
}
