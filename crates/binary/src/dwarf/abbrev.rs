//! Abbreviations: the layouts that a unit's entries refer to by number.

use super::value::{Encoding, fixed_size};
use crate::cursor::Cursor;
use gimli::{DwAt, DwForm, DwTag};

pub(super) struct Abbreviation {
    code: u64,
    pub tag: DwTag,
    pub has_children: bool,
    /// Whether its entries have addresses.
    pub has_code: bool,
    /// The size of its attributes if that is fixed, as most are: such entries are skipped at once.
    pub size: Option<u32>,
    attributes: std::ops::Range<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct Attribute {
    pub name: DwAt,
    pub form: DwForm,
    /// The form's size, if that is fixed.
    pub size: Option<u8>,
    /// The value of `DW_FORM_implicit_const`.
    pub constant: i64,
}

#[derive(Default)]
pub(super) struct Abbreviations {
    by_code: Vec<Abbreviation>,
    attributes: Vec<Attribute>,
}

impl Abbreviations {
    /// Parses a table to its end, or only as far as the code `last`.
    pub fn parse(mut bytes: Cursor, encoding: Encoding, last: Option<u64>) -> Option<Self> {
        let mut table = Self::default();
        loop {
            let code = bytes.uleb()?;
            if code != 0 {
                table.parse_one(code, &mut bytes, encoding)?;
            }
            if code == 0 || Some(code) == last {
                table
                    .by_code
                    .sort_unstable_by_key(|abbreviation| abbreviation.code);
                return Some(table);
            }
        }
    }

    fn parse_one(&mut self, code: u64, bytes: &mut Cursor, encoding: Encoding) -> Option<()> {
        let tag = DwTag(bytes.uleb()? as u16);
        let has_children = bytes.u8()? != 0;
        let first = self.attributes.len() as u32;
        let (mut has_code, mut total) = (false, Some(0u32));
        loop {
            let (name, form) = (DwAt(bytes.uleb()? as u16), DwForm(bytes.uleb()? as u16));
            if name == gimli::DW_AT_null {
                break;
            }
            let constant = if form == gimli::DW_FORM_implicit_const {
                bytes.sleb()?
            } else {
                0
            };
            let size = fixed_size(form, encoding);
            total = total
                .zip(size)
                .and_then(|(total, size)| total.checked_add(size.into()));
            has_code |= matches!(name, gimli::DW_AT_low_pc | gimli::DW_AT_ranges);
            self.attributes.push(Attribute {
                name,
                form,
                size,
                constant,
            });
        }
        let attributes = first..self.attributes.len() as u32;
        self.by_code.push(Abbreviation {
            code,
            tag,
            has_children,
            has_code,
            size: total,
            attributes,
        });
        Some(())
    }

    #[inline]
    pub fn get(&self, code: u64) -> Option<&Abbreviation> {
        // Compilers count from 1 without gaps.
        match self.by_code.get(code.wrapping_sub(1) as usize) {
            Some(found) if found.code == code => Some(found),
            _ => self
                .by_code
                .get(self.by_code.binary_search_by_key(&code, |a| a.code).ok()?),
        }
    }

    #[inline]
    pub fn attributes(&self, abbreviation: &Abbreviation) -> &[Attribute] {
        &self.attributes
            [abbreviation.attributes.start as usize..abbreviation.attributes.end as usize]
    }
}
