//! An object file's headers, in one form for every format.

mod contents;
mod elf;
mod source;

pub(crate) use contents::{Contents, text_of};
pub(crate) use source::Source;

use crate::Error;
use crate::symbols::{SymbolTable, Table};
use contents::Compression;
use std::fs::File;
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
    pub(crate) compressed: bool,
    /// ELF's `sh_type`, `sh_link` and `sh_info`.
    pub(crate) kind: u32,
    pub(crate) link: u32,
    /// For relocations, the number of the section that they apply to.
    pub info: u32,
}

impl Section {
    /// Whether `address` lies in this section once the file is loaded.
    pub fn holds(&self, address: u64) -> bool {
        self.allocated && address.wrapping_sub(self.address) < self.size
    }
}

/// An open file and its headers.
pub struct ObjectFile {
    pub(crate) source: Source,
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
    /// ELF's build id.
    pub build_id: Option<Vec<u8>>,
    /// The parts that the loader maps.
    pub segments: Vec<Segment>,
    /// The sections, at the numbers that symbols know them by. Number 0 is a placeholder.
    pub sections: Vec<Section>,
}

impl ObjectFile {
    /// Reads the headers of the file at `path`.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::parse(open_source(path)?)
    }

    pub(crate) fn parse(source: Source) -> Result<Self, Error> {
        match source.read(0, 4).as_deref() {
            Ok(b"\x7fELF") => elf::parse(source),
            _ => Err(Error::UnknownFormat),
        }
    }

    /// The first section of this name whose bytes are in the file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections
            .iter()
            .find(|section| section.stored && section.name == name)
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

    /// One of the file's symbol tables, which is empty if the file lacks it.
    pub fn symbols(&self, table: Table) -> Result<SymbolTable, Error> {
        elf::symbols(self, table)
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
        self.sections.iter().find(|section| {
            let mut prefixes = [".debug_", ".zdebug_"].into_iter();
            section.stored && prefixes.any(|prefix| section.name.strip_prefix(prefix) == Some(name))
        })
    }
}

/// Opens `path` unless it is a pipe or a device, whose opening could block.
fn open_source(path: &Path) -> Result<Source, Error> {
    if !path.metadata()?.is_file() {
        return Err(std::io::Error::other("not an ordinary file").into());
    }
    Source::from_file(File::open(path)?)
}
