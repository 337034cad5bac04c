//! The addresses that an entry covers.

use super::unit::{Unit, slot};
use super::value::Value;
use crate::cursor::Cursor;
use gimli::{DwAt, DwRle};
use std::ops::Range;

/// An entry's attributes about addresses.
#[derive(Default)]
pub(super) struct Extent<'a> {
    low: Option<Value<'a>>,
    high: Option<Value<'a>>,
    list: Option<Value<'a>>,
}

impl<'a> Extent<'a> {
    #[inline]
    pub fn note(&mut self, name: DwAt, value: Value<'a>) {
        match name {
            gimli::DW_AT_low_pc => self.low = Some(value),
            gimli::DW_AT_high_pc => self.high = Some(value),
            gimli::DW_AT_ranges => self.list = Some(value),
            _ => {}
        }
    }

    pub fn low(&self, unit: &Unit) -> Option<u64> {
        unit.address(self.low?)
    }

    pub fn for_each(&self, unit: &Unit, visit: impl FnMut(Range<u64>)) {
        let kept =
            |range: &Range<u64>| !range.is_empty() && unit.linked().sections.is_linked(range.start);
        match self.list {
            Some(list) => read_list(unit, list)
                .into_iter()
                .flatten()
                .filter(kept)
                .for_each(visit),
            None => self.single(unit).into_iter().filter(kept).for_each(visit),
        }
    }

    fn single(&self, unit: &Unit) -> Option<Range<u64>> {
        let low = self.low(unit)?;
        Some(match self.high? {
            Value::Number(size) => low..low.checked_add(size)?,
            high => low..unit.address(high)?,
        })
    }
}

fn read_list(unit: &Unit, list: Value) -> Option<Vec<Range<u64>>> {
    let (sections, encoding) = (&unit.sections, unit.header.encoding);
    let base = unit.root.range_lists_base;
    match list {
        Value::Number(offset) if encoding.version < 5 => unit
            .linked()
            .sections
            .ranges
            .parse(offset.checked_add(unit.ranges_base())?, |bytes| {
                pairs(unit, bytes)
            }),
        Value::Number(offset) => sections
            .range_lists
            .parse(offset, |bytes| entries(unit, bytes)),
        Value::RangeListIndex(index) => {
            let size = encoding.offset_size;
            let offset = sections.range_lists.uint(slot(base, index, size)?, size)?;
            sections
                .range_lists
                .parse(base.checked_add(offset)?, |bytes| entries(unit, bytes))
        }
        _ => None,
    }
}

/// A list of DWARF 2 to 4.
fn pairs(unit: &Unit, mut bytes: Cursor) -> Option<Vec<Range<u64>>> {
    let size = unit.header.encoding.address_size;
    let sets_base = u64::MAX >> (64 - 8 * u32::from(size));
    let mut base = unit.root.base_address;
    let mut ranges = Vec::new();
    loop {
        match (bytes.uint(size)?, bytes.uint(size)?) {
            (0, 0) => return Some(ranges),
            (start, address) if start == sets_base => base = address,
            (start, end) => ranges.push(base.saturating_add(start)..base.saturating_add(end)),
        }
    }
}

/// A list of DWARF 5.
fn entries(unit: &Unit, mut bytes: Cursor) -> Option<Vec<Range<u64>>> {
    let size = unit.header.encoding.address_size;
    let indexed = |index| unit.address(Value::AddressIndex(index)).unwrap_or(u64::MAX);
    let sized = |start: u64, size| start..start.saturating_add(size);
    let mut base = unit.root.base_address;
    let mut ranges = Vec::new();
    loop {
        match DwRle(bytes.u8()?) {
            gimli::DW_RLE_base_addressx => base = indexed(bytes.uleb()?),
            gimli::DW_RLE_base_address => base = bytes.uint(size)?,
            gimli::DW_RLE_startx_endx => {
                ranges.push(indexed(bytes.uleb()?)..indexed(bytes.uleb()?))
            }
            gimli::DW_RLE_startx_length => {
                ranges.push(sized(indexed(bytes.uleb()?), bytes.uleb()?))
            }
            gimli::DW_RLE_offset_pair => {
                ranges.push(base.saturating_add(bytes.uleb()?)..base.saturating_add(bytes.uleb()?))
            }
            gimli::DW_RLE_start_end => ranges.push(bytes.uint(size)?..bytes.uint(size)?),
            gimli::DW_RLE_start_length => ranges.push(sized(bytes.uint(size)?, bytes.uleb()?)),
            _ => return Some(ranges),
        }
    }
}
