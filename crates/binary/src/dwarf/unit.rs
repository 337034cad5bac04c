//! A compilation unit: its header, its root entry, and a way through its other entries.

use super::abbrev::{Abbreviation, Abbreviations};
use super::functions::Functions;
use super::lines::Lines;
use super::ranges::Extent;
use super::sections::{Sections, table_size};
use super::value::{self, Encoding, Value};
use crate::cursor::Cursor;
use crate::file::text_of;
use gimli::{DwAt, DwLang, DwUt};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub(super) struct Unit {
    pub sections: Arc<Sections>,
    /// Where the unit starts in `.debug_info`.
    pub offset: u64,
    pub header: Header,
    pub root: Root,
    bytes: Vec<u8>,
    abbreviations: Arc<Abbreviations>,
    lines: OnceLock<Option<Lines>>,
    functions: OnceLock<Functions>,
    /// For a split unit, its part in the binary, which has the addresses and the lines.
    skeleton: Option<Arc<Unit>>,
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub encoding: Encoding,
    pub abbreviations: u64,
    pub size: usize,
    split_id: Option<u64>,
}

/// What the root entry says about the whole unit.
#[derive(Clone, Default)]
pub(super) struct Root {
    pub directory: Option<String>,
    pub language: Option<DwLang>,
    pub line_table: Option<u64>,
    pub base_address: u64,
    pub string_offsets_base: u64,
    pub addresses_base: u64,
    pub range_lists_base: u64,
    /// The `.dwo` file of a skeleton, and the number that the two share.
    pub split_file: Option<String>,
    pub split_id: Option<u64>,
    /// Where the ranges of a skeleton's split unit start, before DWARF 5.
    split_ranges_base: u64,
}

/// Where a split unit's share of each section starts in a package.
#[derive(Clone, Copy, Default)]
pub(super) struct Bases {
    pub abbreviations: u64,
    pub string_offsets: u64,
    pub range_lists: u64,
}

impl Header {
    fn parse(mut bytes: Cursor) -> Option<Self> {
        let available = bytes.rest.len();
        let (_, offset_size) = bytes.dwarf_length()?;
        let version = bytes.uint(2)? as u16;
        let mut split_id = None;
        let (address_size, abbreviations);
        if version < 5 {
            abbreviations = bytes.uint(offset_size)?;
            address_size = bytes.u8()?;
        } else {
            let kind = DwUt(bytes.u8()?);
            address_size = bytes.u8()?;
            abbreviations = bytes.uint(offset_size)?;
            match kind {
                gimli::DW_UT_skeleton | gimli::DW_UT_split_compile => {
                    split_id = Some(bytes.uint(8)?)
                }
                gimli::DW_UT_type | gimli::DW_UT_split_type => {
                    _ = bytes.bytes(8 + u64::from(offset_size))?
                }
                _ => {}
            }
        }
        let encoding = Encoding {
            version,
            address_size,
            offset_size,
        };
        Some(Self {
            encoding,
            abbreviations,
            size: available - bytes.rest.len(),
            split_id,
        })
    }

    fn read(sections: &Sections, offset: u64) -> Option<Self> {
        let header = sections.info.parse(offset, Self::parse)?;
        let Encoding {
            version,
            address_size,
            ..
        } = header.encoding;
        (matches!(version, 2..=5) && matches!(address_size, 2 | 4 | 8)).then_some(header)
    }
}

impl Unit {
    pub fn read(sections: &Arc<Sections>, offset: u64) -> Option<Self> {
        Self::load(sections, offset, 0)?.with_root()
    }

    /// The unit at `offset`, if it is the one that `skeleton` stands for.
    pub fn read_split(
        sections: &Arc<Sections>,
        offset: u64,
        bases: Bases,
        skeleton: &Arc<Unit>,
    ) -> Option<Self> {
        let mut unit = Self::load(sections, offset, bases.abbreviations)?;
        let Encoding {
            version,
            offset_size,
            ..
        } = unit.header.encoding;
        // In DWARF 5 these bases go unstated, and lie just after each table's header.
        let length_size = if offset_size == 4 { 4 } else { 12 };
        let (strings_header, ranges_header) = if version < 5 {
            (0, 0)
        } else {
            (length_size + 4, length_size + 8)
        };
        unit.root = Root {
            string_offsets_base: bases.string_offsets + strings_header,
            range_lists_base: bases.range_lists + ranges_header,
            split_id: None,
            ..skeleton.root.clone()
        };
        unit.skeleton = Some(skeleton.clone());
        unit.with_root()
            .filter(|unit| unit.root.split_id == skeleton.root.split_id)
    }

    fn load(sections: &Arc<Sections>, offset: u64, abbreviations_base: u64) -> Option<Self> {
        let header = Header::read(sections, offset)?;
        let bytes = sections
            .info
            .copy(offset, table_size(&sections.info, offset)?)?;
        let abbreviations = header.abbreviations.checked_add(abbreviations_base)?;
        let abbreviations = sections.abbreviations(abbreviations, header.encoding)?;
        Some(Self::new(sections, offset, header, bytes, abbreviations))
    }

    /// The addresses of the unit at `offset`, from its root alone, at a fraction of the cost.
    pub fn read_ranges(sections: &Arc<Sections>, offset: u64) -> Option<Vec<Range<u64>>> {
        let header = Header::read(sections, offset)?;
        let code = sections
            .info
            .parse(offset + header.size as u64, |mut bytes| bytes.uleb())?;
        let up_to_root = |bytes: Cursor| Abbreviations::parse(bytes, header.encoding, Some(code));
        let abbreviations = Arc::new(sections.abbrev.parse(header.abbreviations, up_to_root)?);
        let unit = sections.info.parse(offset, |bytes| {
            Self::new(
                sections,
                offset,
                header,
                bytes.rest.to_vec(),
                abbreviations.clone(),
            )
            .with_bases()
        })?;
        let mut extent = Extent::default();
        unit.attributes(header.size as u64, |name, value| extent.note(name, value))?;
        let mut ranges = Vec::new();
        extent.for_each(&unit, |range| ranges.push(range));
        Some(ranges)
    }

    fn new(
        sections: &Arc<Sections>,
        offset: u64,
        header: Header,
        bytes: Vec<u8>,
        abbreviations: Arc<Abbreviations>,
    ) -> Self {
        Self {
            sections: sections.clone(),
            offset,
            header,
            root: Root::default(),
            bytes,
            abbreviations,
            lines: OnceLock::new(),
            functions: OnceLock::new(),
            skeleton: None,
        }
    }

    /// Reads the root's bases, which may follow the attributes that are relative to them.
    fn with_bases(mut self) -> Option<Self> {
        let (mut root, mut low) = (self.root.clone(), None);
        self.attributes(self.header.size as u64, |name, value| match (name, value) {
            (gimli::DW_AT_str_offsets_base, Value::Number(base)) => root.string_offsets_base = base,
            (gimli::DW_AT_addr_base | gimli::DW_AT_GNU_addr_base, Value::Number(base)) => {
                root.addresses_base = base
            }
            (gimli::DW_AT_rnglists_base, Value::Number(base)) => root.range_lists_base = base,
            (gimli::DW_AT_GNU_ranges_base, Value::Number(base)) => root.split_ranges_base = base,
            (gimli::DW_AT_low_pc, Value::Address(address)) => root.base_address = address,
            (gimli::DW_AT_low_pc, Value::AddressIndex(index)) => {
                low = Some(Value::AddressIndex(index))
            }
            _ => {}
        })?;
        self.root = root;
        if let Some(low) = low.and_then(|low| self.address(low)) {
            self.root.base_address = low;
        }
        Some(self)
    }

    fn with_root(self) -> Option<Self> {
        let unit = self.with_bases()?;
        let mut root = Root {
            split_id: unit.header.split_id,
            ..unit.root.clone()
        };
        unit.attributes(unit.header.size as u64, |name, value| match name {
            gimli::DW_AT_comp_dir => root.directory = unit.string(value),
            gimli::DW_AT_language => root.language = value.number().map(|code| DwLang(code as u16)),
            gimli::DW_AT_stmt_list => root.line_table = value.number(),
            gimli::DW_AT_dwo_name | gimli::DW_AT_GNU_dwo_name => {
                root.split_file = unit.string(value)
            }
            gimli::DW_AT_GNU_dwo_id => root.split_id = value.number(),
            _ => {}
        })?;
        Some(Self { root, ..unit })
    }

    /// The part of this unit that the linker saw.
    pub fn linked(&self) -> &Unit {
        self.skeleton.as_deref().unwrap_or(self)
    }

    /// What this unit's offsets into `.debug_ranges` are relative to.
    pub fn ranges_base(&self) -> u64 {
        self.skeleton
            .as_ref()
            .map_or(0, |skeleton| skeleton.root.split_ranges_base)
    }

    pub fn lines(&self) -> Option<&Lines> {
        let unit = self.linked();
        unit.lines.get_or_init(|| Lines::read(unit)).as_ref()
    }

    /// The path of the source file with this number.
    pub fn path(&self, file: u32) -> Option<Arc<str>> {
        self.lines()?.path(self.linked(), file)
    }

    pub fn functions(&self) -> &Functions {
        self.functions.get_or_init(|| Functions::read(self))
    }

    /// The entries from the one at `offset` in this unit.
    pub fn entries(&self, offset: u64) -> Entries<'_> {
        let bytes = self.bytes.get(offset as usize..).unwrap_or_default();
        Entries {
            unit: self,
            bytes: Cursor::new(bytes, self.sections.big_endian),
        }
    }

    /// Visits the attributes of the entry at `offset` in this unit.
    pub fn attributes<'a>(&'a self, offset: u64, visit: impl FnMut(DwAt, Value<'a>)) -> Option<()> {
        let mut entries = self.entries(offset);
        let abbreviation = entries.next_entry()??;
        entries.read(abbreviation, visit)
    }

    pub fn string(&self, value: Value) -> Option<String> {
        let sections = &self.sections;
        match value {
            Value::String(bytes) => Some(text_of(bytes)),
            Value::StringOffset(offset) => sections.strings.string(offset),
            Value::LineStringOffset(offset) => sections.line_strings.string(offset),
            Value::SharedStringOffset(offset) => {
                sections.shared.as_ref()?.sections.strings.string(offset)
            }
            Value::StringIndex(index) => {
                let size = self.header.encoding.offset_size;
                let slot = slot(self.root.string_offsets_base, index, size)?;
                sections
                    .strings
                    .string(sections.string_offsets.uint(slot, size)?)
            }
            _ => None,
        }
    }

    pub fn address(&self, value: Value) -> Option<u64> {
        let size = self.header.encoding.address_size;
        match value {
            Value::Address(address) => Some(address),
            Value::AddressIndex(index) => self
                .linked()
                .sections
                .addresses
                .uint(slot(self.root.addresses_base, index, size)?, size),
            _ => None,
        }
    }
}

/// Where element `index` lies in an array at `base`.
pub(super) fn slot(base: u64, index: u64, size: u8) -> Option<u64> {
    base.checked_add(index.checked_mul(size.into())?)
}

/// A walk through a unit's entries. Each entry must be read or skipped before the next.
pub(super) struct Entries<'a> {
    unit: &'a Unit,
    bytes: Cursor<'a>,
}

impl<'a> Entries<'a> {
    #[inline]
    pub fn offset(&self) -> u64 {
        (self.unit.bytes.len() - self.bytes.rest.len()) as u64
    }

    /// The next entry's layout, or `Some(None)` where a list of children ends.
    #[inline]
    pub fn next_entry(&mut self) -> Option<Option<&'a Abbreviation>> {
        match self.bytes.uleb()? {
            0 => Some(None),
            code => self.unit.abbreviations.get(code).map(Some),
        }
    }

    #[inline]
    pub fn read(
        &mut self,
        entry: &Abbreviation,
        mut visit: impl FnMut(DwAt, Value<'a>),
    ) -> Option<()> {
        for attribute in self.unit.abbreviations.attributes(entry) {
            visit(
                attribute.name,
                value::read(&mut self.bytes, attribute, self.unit.header.encoding)?,
            );
        }
        Some(())
    }

    #[inline]
    pub fn skip(&mut self, entry: &Abbreviation) -> Option<()> {
        if let Some(size) = entry.size {
            return self.bytes.bytes(size.into()).map(drop);
        }
        for attribute in self.unit.abbreviations.attributes(entry) {
            match attribute.size {
                Some(size) => _ = self.bytes.bytes(size.into())?,
                None => _ = value::read(&mut self.bytes, attribute, self.unit.header.encoding)?,
            }
        }
        Some(())
    }
}
