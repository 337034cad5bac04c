//! An object file's headers, in one form for every format.

mod container;
mod contents;
mod elf;
mod linking;
mod macho;
mod source;

pub(crate) use container::dsym_files;
pub use container::{Container, Member};
pub(crate) use contents::{Contents, text_of};
pub use linking::{Stub, Version};
pub(crate) use source::Source;

use crate::Error;
use crate::symbols::{Home, Symbol, SymbolTable, Table};
use contents::Compression;

use std::path::Path;

/// The instruction set of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// 64-bit x86.
    X86_64,
    /// 32-bit x86.
    I386,
    /// 64-bit Arm.
    Aarch64,
    /// One that we can symbolize but not disassemble.
    Other,
}

impl Architecture {
    /// Recognizes the names that Linux and Apple use.
    pub fn from_name(name: &str) -> Option<Self> {
        match name {
            "x86_64" | "x86_64h" | "x86-64" => Some(Self::X86_64),
            "i386" | "x86" => Some(Self::I386),
            "aarch64" | "arm64" | "arm64e" => Some(Self::Aarch64),
            _ => None,
        }
    }

    /// The name that Apple's tools use.
    pub fn apple_name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::I386 => "i386",
            Self::Aarch64 => "arm64",
            Self::Other => "unknown",
        }
    }
}

/// The format of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Linux's.
    Elf,
    /// macOS's.
    MachO,
}

/// A part of the file that the loader maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Its virtual address, before any load bias.
    pub address: u64,
    /// Where it starts in the file.
    pub offset: u64,
    /// How many of its bytes come from the file.
    pub file_size: u64,
    /// Its size once loaded.
    pub memory_size: u64,
    /// Whether it is mapped readable.
    pub readable: bool,
    /// Whether it is mapped writable.
    pub writable: bool,
    /// Whether it is mapped executable.
    pub executable: bool,
}

/// A section's header.
#[derive(Clone, Debug, Default)]
pub struct Section {
    /// Its name, such as `.text`.
    pub name: String,
    /// Its virtual address.
    pub address: u64,
    /// Its size as stored, which may be compressed.
    pub size: u64,
    /// Where it starts in the file.
    pub offset: u64,
    /// Its alignment in bytes.
    pub alignment: u64,
    /// Whether it takes up memory when the file is loaded.
    pub allocated: bool,
    /// Whether its bytes are in the file, unlike those of `.bss`.
    pub stored: bool,
    /// Whether the program may write to it.
    pub writable: bool,
    /// Whether it holds instructions.
    pub code: bool,
    /// Whether each thread has a copy of it.
    pub thread_local: bool,
    /// What we added to its stated address. In an ELF file that is not yet linked all sections
    /// are at 0, so we move them apart, and their symbols with them.
    pub shift: u64,
    pub(crate) compressed: bool,
    /// Whether the linker keeps only one of its copies.
    pub(crate) grouped: bool,
    /// ELF's `sh_type`, `sh_link` and `sh_info`, or Mach-O's type and two reserved fields.
    pub(crate) kind: u32,
    pub(crate) link: u32,
    pub(crate) info: u32,
}

impl Section {
    /// Whether this is the section that ELF calls `name`.
    pub fn is_named(&self, name: &str) -> bool {
        /// Mach-O cuts a name to 16 bytes, two of which are underscores.
        const MACHO_LIMIT: usize = 14;
        let stem = name
            .strip_prefix('.')
            .map(|stem| stem.get(..MACHO_LIMIT).unwrap_or(stem));
        self.name == name || stem.is_some() && self.name.strip_prefix("__") == stem
    }

    /// Whether `address` lies in this section once the file is loaded.
    pub fn holds(&self, address: u64) -> bool {
        self.allocated && address.wrapping_sub(self.address) < self.size
    }
}

/// An open file and its headers.
pub struct ObjectFile {
    pub(crate) source: Source,
    tables: macho::Tables,
    /// The format.
    pub format: Format,
    /// The instruction set.
    pub architecture: Architecture,
    /// Whether addresses have 64 bits.
    pub is_64: bool,
    /// Whether numbers are stored with their highest byte first.
    pub big_endian: bool,
    /// Whether this is a compiler's output that is yet to be linked.
    pub relocatable: bool,
    /// Where execution starts.
    pub entry: u64,
    /// Whether the file asks for a dynamic loader.
    pub has_interpreter: bool,
    /// ELF's build id, or Mach-O's UUID.
    pub build_id: Option<Vec<u8>>,
    /// The parts that the loader maps.
    pub segments: Vec<Segment>,
    /// The sections, at the numbers that symbols know them by. Number 0 is a placeholder.
    pub sections: Vec<Section>,
}

impl ObjectFile {
    /// Reads the headers of the file at `path`.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Container::open(path)?.choose(None)
    }

    pub(crate) fn parse(source: Source) -> Result<Self, Error> {
        match source.read(0, 4).as_deref() {
            Ok(b"\x7fELF") => elf::parse(source),
            Ok([0xcf, 0xfa, 0xed, 0xfe] | [0xfe, 0xed, 0xfa, 0xcf]) => macho::parse(source, true),
            Ok([0xce, 0xfa, 0xed, 0xfe] | [0xfe, 0xed, 0xfa, 0xce]) => macho::parse(source, false),
            _ => Err(Error::UnknownFormat),
        }
    }

    /// The size of an address in bytes.
    pub fn address_size(&self) -> u8 {
        if self.is_64 { 8 } else { 4 }
    }

    /// The first section of this name whose bytes are in the file. `.name` also finds Mach-O's `__name`.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections
            .iter()
            .find(|section| section.stored && section.is_named(name))
    }

    /// The section that a symbol is defined in.
    pub fn home_section(&self, home: Home) -> Option<&Section> {
        let Home::Section(number) = home else {
            return None;
        };
        self.sections.get(number as usize)
    }

    /// Our address for one that a user states, which differs only where sections are [shifted](Section::shift).
    pub fn locate(&self, stated: u64) -> u64 {
        if !self.relocatable {
            return stated;
        }
        let moved = self.sections.iter().filter(|section| section.shift > 0);
        let mut candidates = moved.map(|section| (section, stated.wrapping_add(section.shift)));
        candidates
            .find(|(section, address)| section.holds(*address))
            .map_or(stated, |(_, address)| address)
    }

    /// A section's bytes, decompressed.
    pub fn bytes(&self, section: &Section) -> Result<Vec<u8>, Error> {
        if section.stored && !section.compressed {
            return self.source.read(section.offset, section.size);
        }
        let contents = self.contents(section)?;
        let bytes = contents.copy(0, contents.len());
        bytes.ok_or_else(|| Error::corrupt(format!("cannot decompress {}", section.name)))
    }

    /// Part of a section's bytes, as they are stored.
    pub fn part_of(&self, section: &Section, offset: u64, len: u64) -> Result<Vec<u8>, Error> {
        self.source
            .part(section.offset, section.size)?
            .read(offset, len)
    }

    /// Up to `len` bytes that are loaded at `address`: fewer where the segment ends.
    pub fn bytes_at(&self, address: u64, len: u64) -> Option<Vec<u8>> {
        self.segments.iter().find_map(|segment| {
            let skip = address.checked_sub(segment.address)?;
            let left = segment
                .file_size
                .checked_sub(skip)
                .filter(|&left| left > 0)?;
            self.source
                .read(segment.offset.checked_add(skip)?, len.min(left))
                .ok()
        })
    }

    /// Whether one of `texts` is in the first `most` bytes of `section`.
    pub fn has_text(&self, section: &Section, most: u64, texts: &[&str]) -> bool {
        let overlap = texts.iter().map(|text| text.len()).max().unwrap_or(0);
        let finders: Vec<_> = texts.iter().map(memchr::memmem::Finder::new).collect();
        self.any_piece(section, most, overlap, |_, piece| {
            finders.iter().any(|finder| finder.find(piece).is_some())
        })
    }

    /// Shows `is_it` the first `most` bytes of `section`, a little at a time and with their offset,
    /// until it returns true. Each piece begins `overlap` bytes before the last one's end.
    fn any_piece(
        &self,
        section: &Section,
        most: u64,
        overlap: usize,
        mut is_it: impl FnMut(u64, &[u8]) -> bool,
    ) -> bool {
        const PIECE: usize = 64 << 10;
        let Ok(source) = self.source.part(section.offset, section.size) else {
            return false;
        };
        let mut buffer = vec![0; section.size.min((PIECE + overlap) as u64) as usize];
        let mut look = |at: u64| {
            let length = (section.size - at).min(buffer.len() as u64);
            let piece = &mut buffer[..length as usize];
            source.read_into(at, piece).ok()?;
            Some(is_it(at, piece))
        };
        let starts = (0..section.size.min(most)).step_by(PIECE);
        starts.map_while(&mut look).any(|is_found| is_found)
    }

    /// The symbols in `table` of this name, in any version.
    pub(crate) fn symbols_named(&self, table: Table, name: &str) -> Vec<Symbol> {
        let searched = (self.format == Format::Elf).then(|| elf::search(self, table, name));
        let in_whole = || Some(self.symbols(table).ok()?.named(name));
        searched.flatten().or_else(in_whole).unwrap_or_default()
    }

    /// The first of them that the file defines.
    pub(crate) fn definition(&self, table: Table, name: &str) -> Option<Symbol> {
        (self.symbols_named(table, name).into_iter()).find(|symbol| symbol.home != Home::Undefined)
    }

    /// False if no name in `table` has any of `parts`, which is far quicker to tell than to read it.
    pub(crate) fn may_name(&self, table: Table, parts: &[&str]) -> bool {
        self.format != Format::Elf
            || elf::symbol_section(self, table)
                .and_then(|symbols| self.sections.get(symbols.link as usize))
                .is_some_and(|names| {
                    names.compressed || self.has_text(names, source::LARGEST_PART, parts)
                })
    }

    /// Whether the file has this symbol table.
    pub fn has_symbols(&self, table: Table) -> bool {
        self.format == Format::MachO || elf::symbol_section(self, table).is_some()
    }

    /// One of the file's symbol tables, which is empty if the file lacks it.
    pub fn symbols(&self, table: Table) -> Result<SymbolTable, Error> {
        match self.format {
            Format::Elf => elf::symbols(self, table),
            Format::MachO => macho::symbols(self, table),
        }
    }

    pub(crate) fn contents(&self, section: &Section) -> Result<Contents, Error> {
        if !section.stored {
            return Ok(Contents::empty());
        }
        let stored = self.source.part(section.offset, section.size)?;
        if !section.compressed {
            return Ok(Contents::plain(stored, self.big_endian));
        }
        let (header, how, len) = elf::compression(self, section, &stored)?;
        let packed = stored.part(header, section.size.saturating_sub(header))?;
        Ok(Contents::compressed(&packed, how, len, self.big_endian))
    }

    /// The DWARF section `.debug_NAME`, however this file spells it.
    pub(crate) fn debug_section(&self, name: &str) -> Option<&Section> {
        let names = [format!(".debug_{name}"), format!(".zdebug_{name}")];
        let named =
            |section: &&Section| section.stored && names.iter().any(|name| section.is_named(name));
        // Before linking, each type unit may have a section of this name to itself.
        self.sections
            .iter()
            .filter(named)
            .min_by_key(|section| section.grouped)
    }
}
