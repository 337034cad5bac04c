//! The forms in which attribute values are stored.

use super::abbrev::Attribute;
use crate::cursor::Cursor;
use gimli::DwForm;

/// What the size of a value depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Encoding {
    pub version: u16,
    pub address_size: u8,
    pub offset_size: u8,
}

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Number(u64),
    Address(u64),
    AddressIndex(u64),
    RangeListIndex(u64),
    String(&'a [u8]),
    StringOffset(u64),
    StringIndex(u64),
    LineStringOffset(u64),
    /// A string in the file that dwz shares between binaries.
    SharedStringOffset(u64),
    /// An entry, by its offset in this unit, in this file, or in dwz's shared file.
    UnitReference(u64),
    FileReference(u64),
    SharedReference(u64),
    /// An expression, such as a variable's location.
    Block(&'a [u8]),
    /// Of no use to a symbolizer.
    Other,
}

impl Value<'_> {
    pub fn number(self) -> Option<u64> {
        match self {
            Self::Number(number) => Some(number),
            _ => None,
        }
    }
}

pub(super) fn fixed_size(form: DwForm, encoding: Encoding) -> Option<u8> {
    Some(match form {
        gimli::DW_FORM_flag_present | gimli::DW_FORM_implicit_const => 0,
        gimli::DW_FORM_data1 | gimli::DW_FORM_ref1 | gimli::DW_FORM_flag => 1,
        gimli::DW_FORM_strx1 | gimli::DW_FORM_addrx1 => 1,
        gimli::DW_FORM_data2
        | gimli::DW_FORM_ref2
        | gimli::DW_FORM_strx2
        | gimli::DW_FORM_addrx2 => 2,
        gimli::DW_FORM_strx3 | gimli::DW_FORM_addrx3 => 3,
        gimli::DW_FORM_data4 | gimli::DW_FORM_ref4 | gimli::DW_FORM_ref_sup4 => 4,
        gimli::DW_FORM_strx4 | gimli::DW_FORM_addrx4 => 4,
        gimli::DW_FORM_data8
        | gimli::DW_FORM_ref8
        | gimli::DW_FORM_ref_sig8
        | gimli::DW_FORM_ref_sup8 => 8,
        gimli::DW_FORM_data16 => 16,
        gimli::DW_FORM_addr => encoding.address_size,
        gimli::DW_FORM_ref_addr if encoding.version == 2 => encoding.address_size,
        gimli::DW_FORM_ref_addr | gimli::DW_FORM_sec_offset | gimli::DW_FORM_GNU_ref_alt => {
            encoding.offset_size
        }
        gimli::DW_FORM_strp | gimli::DW_FORM_line_strp => encoding.offset_size,
        gimli::DW_FORM_strp_sup | gimli::DW_FORM_GNU_strp_alt => encoding.offset_size,
        _ => return None,
    })
}

/// Reads one attribute's value. `None` means that the rest of the unit cannot be read.
#[inline]
pub(super) fn read<'a>(
    bytes: &mut Cursor<'a>,
    attribute: &Attribute,
    encoding: Encoding,
) -> Option<Value<'a>> {
    let (mut form, mut size) = (attribute.form, attribute.size);
    while form == gimli::DW_FORM_indirect {
        form = DwForm(bytes.uleb()? as u16);
        size = fixed_size(form, encoding);
    }
    let number = match (size, form) {
        (_, gimli::DW_FORM_implicit_const) => attribute.constant as u64,
        (Some(size), _) => bytes.uint(size)?,
        (_, gimli::DW_FORM_string) => return Some(Value::String(bytes.string()?)),
        (_, gimli::DW_FORM_sdata) => bytes.sleb()? as u64,
        (_, gimli::DW_FORM_block1) => bytes.uint(1)?,
        (_, gimli::DW_FORM_block2) => bytes.uint(2)?,
        (_, gimli::DW_FORM_block4) => bytes.uint(4)?,
        _ => bytes.uleb()?,
    };
    Some(match form {
        gimli::DW_FORM_data1
        | gimli::DW_FORM_data2
        | gimli::DW_FORM_data4
        | gimli::DW_FORM_data8
        | gimli::DW_FORM_udata
        | gimli::DW_FORM_sdata
        | gimli::DW_FORM_implicit_const
        | gimli::DW_FORM_sec_offset => Value::Number(number),
        gimli::DW_FORM_addr => Value::Address(number),
        gimli::DW_FORM_addrx
        | gimli::DW_FORM_addrx1
        | gimli::DW_FORM_addrx2
        | gimli::DW_FORM_addrx3
        | gimli::DW_FORM_addrx4
        | gimli::DW_FORM_GNU_addr_index => Value::AddressIndex(number),
        gimli::DW_FORM_rnglistx => Value::RangeListIndex(number),
        gimli::DW_FORM_strp => Value::StringOffset(number),
        gimli::DW_FORM_line_strp => Value::LineStringOffset(number),
        gimli::DW_FORM_strp_sup | gimli::DW_FORM_GNU_strp_alt => Value::SharedStringOffset(number),
        gimli::DW_FORM_strx
        | gimli::DW_FORM_strx1
        | gimli::DW_FORM_strx2
        | gimli::DW_FORM_strx3
        | gimli::DW_FORM_strx4
        | gimli::DW_FORM_GNU_str_index => Value::StringIndex(number),
        gimli::DW_FORM_ref1
        | gimli::DW_FORM_ref2
        | gimli::DW_FORM_ref4
        | gimli::DW_FORM_ref8
        | gimli::DW_FORM_ref_udata => Value::UnitReference(number),
        gimli::DW_FORM_ref_addr => Value::FileReference(number),
        gimli::DW_FORM_ref_sup4 | gimli::DW_FORM_ref_sup8 | gimli::DW_FORM_GNU_ref_alt => {
            Value::SharedReference(number)
        }
        gimli::DW_FORM_block
        | gimli::DW_FORM_block1
        | gimli::DW_FORM_block2
        | gimli::DW_FORM_block4
        | gimli::DW_FORM_exprloc => Value::Block(bytes.bytes(number)?),
        gimli::DW_FORM_loclistx => Value::Other,
        _ => size.map(|_| Value::Other)?,
    })
}
