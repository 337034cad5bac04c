//! The DWARF sections of one file, and the units read from them so far.

use super::abbrev::Abbreviations;
use super::unit::Unit;
use super::value::Encoding;
use crate::file::{Contents, Format, ObjectFile};
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex};

pub(super) struct Sections {
    pub big_endian: bool,
    /// The lowest address of any code.
    code_start: u64,
    pub info: Contents,
    pub abbrev: Contents,
    pub aranges: Contents,
    pub line: Contents,
    pub strings: Contents,
    pub line_strings: Contents,
    pub string_offsets: Contents,
    pub addresses: Contents,
    pub ranges: Contents,
    pub range_lists: Contents,
    /// The file into which dwz moved what several binaries have in common.
    pub shared: Option<Box<Units>>,
    /// Many units may use one table, as those of Go and dwz do.
    tables: Mutex<FxHashMap<(u64, Encoding), Arc<Abbreviations>>>,
}

impl Sections {
    pub fn new(file: &ObjectFile, shared: Option<Units>) -> Self {
        Self {
            shared: shared.map(Box::new),
            ..Self::with_suffix(file, "")
        }
    }

    /// The sections of a `.dwo` or `.dwp` file.
    pub fn split(file: &ObjectFile) -> Self {
        Self::with_suffix(file, ".dwo")
    }

    fn with_suffix(file: &ObjectFile, suffix: &str) -> Self {
        let needs_linking = file.relocatable && file.format == Format::Elf && suffix.is_empty();
        let read = |section| match needs_linking {
            true => Some(Contents::from_bytes(
                file.relocated(section)?,
                file.big_endian,
            )),
            false => file.contents(section).ok(),
        };
        let load = |name: &str| {
            let section = file.debug_section(&format!("{name}{suffix}"));
            section.and_then(read).unwrap_or_else(Contents::empty)
        };
        let code = file.sections.iter().filter(|section| section.code);
        Self {
            shared: None,
            big_endian: file.big_endian,
            code_start: code.map(|section| section.address).min().unwrap_or(0),
            info: load("info"),
            abbrev: load("abbrev"),
            aranges: load("aranges"),
            line: load("line"),
            strings: load("str"),
            line_strings: load("line_str"),
            string_offsets: load("str_offsets"),
            addresses: load("addr"),
            ranges: load("ranges"),
            range_lists: load("rnglists"),
            tables: Mutex::default(),
        }
    }

    pub fn endian(&self) -> gimli::RunTimeEndian {
        if self.big_endian {
            gimli::RunTimeEndian::Big
        } else {
            gimli::RunTimeEndian::Little
        }
    }

    /// Linkers keep the description of code that they drop, and move it to address 0.
    pub fn is_linked(&self, address: u64) -> bool {
        address >= self.code_start
    }

    pub fn abbreviations(&self, offset: u64, encoding: Encoding) -> Option<Arc<Abbreviations>> {
        let mut tables = self.tables.lock().ok()?;
        if let Some(table) = tables.get(&(offset, encoding)) {
            return Some(table.clone());
        }
        let table = Arc::new(
            self.abbrev
                .parse(offset, |bytes| Abbreviations::parse(bytes, encoding, None))?,
        );
        tables.insert((offset, encoding), table.clone());
        Some(table)
    }

    /// Where the unit after the one at `offset` starts.
    pub fn unit_end(&self, offset: u64) -> Option<u64> {
        offset.checked_add(table_size(&self.info, offset)?)
    }
}

/// The size of the table at `offset`, with the length field that starts it.
pub(super) fn table_size(section: &Contents, offset: u64) -> Option<u64> {
    let (length, offset_size) = section.parse(offset, |mut bytes| bytes.dwarf_length())?;
    length.checked_add(if offset_size == 4 { 4 } else { 12 })
}

/// A file's units, each read when first asked for.
pub(super) struct Units {
    pub sections: Arc<Sections>,
    read: Mutex<FxHashMap<u64, Option<Arc<Unit>>>>,
    /// Where units start, as far into the section as references have led.
    starts: Mutex<Vec<u64>>,
}

impl Units {
    pub fn new(sections: Sections) -> Self {
        Self {
            sections: Arc::new(sections),
            read: Mutex::default(),
            starts: Mutex::new(vec![0]),
        }
    }

    pub fn at(&self, offset: u64) -> Option<Arc<Unit>> {
        let read = || Unit::read(&self.sections, offset).map(Arc::new);
        self.read
            .lock()
            .ok()?
            .entry(offset)
            .or_insert_with(read)
            .clone()
    }

    /// The unit that holds the entry at `offset`.
    pub fn holding(&self, offset: u64) -> Option<Arc<Unit>> {
        let mut starts = self.starts.lock().ok()?;
        while let Some(&last) = starts.last().filter(|&&last| last <= offset) {
            starts.push(self.sections.unit_end(last)?);
        }
        self.at(starts[starts.partition_point(|&start| start <= offset) - 1])
    }
}
