//! Go's own table of frame sizes, which even a stripped program keeps for its garbage collector.

use super::rule::{Cfa, Row, Rule, Saved};
use ptally_binary::Module;
use ptally_os::Registers;

const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
/// The function is the first frame of a goroutine or a thread.
const TOP_FRAME: u8 = 1;
/// The function switches stacks, so its frame size says nothing about its caller.
const WRITES_SP: u8 = 2;

/// The section `.gopclntab` of Go 1.18 or later.
pub(super) struct GoFrames {
    bytes: Vec<u8>,
    text_start: u64,
    function_count: usize,
    /// Where the tables of values by address start.
    value_tables: usize,
    /// Where the sorted list of functions starts; their records are relative to it too.
    functions: usize,
    /// The offset of the flags in a function's record.
    flags_at: usize,
}

impl GoFrames {
    pub fn new(module: &Module) -> Option<Self> {
        let names = [".gopclntab", ".data.rel.ro.gopclntab", "__gopclntab"];
        let bytes = names.iter().find_map(|name| module.section(name))?.bytes;
        let flags_at = match u32::from_le_bytes(*bytes.first_chunk()?) {
            MAGIC_1_18 => 37,
            MAGIC_1_20 => 41,
            _ => return None,
        };
        let header = |index: usize| {
            Some(u64::from_le_bytes(
                *bytes.get(8 + 8 * index..)?.first_chunk()?,
            ))
        };
        // The start of the code is 0 where it awaits relocation, and in the newest versions.
        let text_start = (header(2).filter(|&start| start != 0))
            .or_else(|| Some(module.symbol("runtime.text")?.address))
            .or_else(|| Some(module.file().section(".text")?.address))?;
        let within = |value: u64| {
            usize::try_from(value)
                .ok()
                .filter(|&value| value < bytes.len())
        };
        Some(Self {
            text_start,
            function_count: within(header(0)?)?,
            value_tables: within(header(6)?)?,
            functions: within(header(7)?)?,
            flags_at,
            bytes,
        })
    }

    pub fn rule(&self, address: u64) -> Option<Rule> {
        const FRAME_SIZES_AT: usize = 16;
        let target = usize::try_from(address.checked_sub(self.text_start)?).ok()?;
        let index = self.function_at(target)?;
        let record = self.functions + self.number(self.functions + 8 * index + 4)?;
        let flags = *self.bytes.get(record + self.flags_at)?;
        if flags & TOP_FRAME != 0 {
            return Some(Rule::Root);
        }
        if flags & WRITES_SP != 0 {
            return Some(Rule::FramePointer);
        }
        let table = self
            .number(record + FRAME_SIZES_AT)
            .filter(|&table| table != 0)?;
        let size = self.value_at(self.value_tables + table, target - self.entry(index)?)?;
        Some(Rule::Row(row_for_frame(size)))
    }

    fn number(&self, at: usize) -> Option<usize> {
        Some(u32::from_le_bytes(*self.bytes.get(at..)?.first_chunk()?) as usize)
    }

    /// Where function `index` starts. One more entry than there are functions marks the end.
    fn entry(&self, index: usize) -> Option<usize> {
        self.number(self.functions + 8 * index)
    }

    fn function_at(&self, target: usize) -> Option<usize> {
        let (mut low, mut high) = (0, self.function_count);
        if !(self.entry(low)?..self.entry(high)?).contains(&target) {
            return None;
        }
        while high - low > 1 {
            let middle = low.midpoint(high);
            if self.entry(middle)? <= target {
                low = middle;
            } else {
                high = middle;
            }
        }
        Some(low)
    }

    /// Reads a table of pairs: a change of the value, and how much code the new value holds for.
    fn value_at(&self, table: usize, offset: usize) -> Option<i64> {
        let instruction_bytes = u64::from(*self.bytes.get(6)?);
        let mut rest = gimli::EndianSlice::new(self.bytes.get(table..)?, gimli::LittleEndian);
        let mut next = || u32::try_from(gimli::leb128::read::unsigned(&mut rest).ok()?).ok();
        let (mut value, mut end) = (-1, 0);
        while end <= offset as u64 {
            let zigzag = i64::from(next().filter(|&change| change != 0 || end == 0)?);
            value += (zigzag >> 1) ^ -(zigzag & 1);
            end += u64::from(next()?) * instruction_bytes;
        }
        Some(value)
    }
}

/// Where Go keeps the return address and the frame pointer in a frame of `size` bytes.
fn row_for_frame(size: i64) -> Row {
    let (to_cfa, return_address, frame_pointer) = match (cfg!(target_arch = "x86_64"), size) {
        (true, 0) => (8, Some(-8), None),
        (true, _) => (size + 8, Some(-8), Some(-16)),
        (false, 0) => (0, None, None),
        (false, _) => (size, Some(-size), Some(-size - 8)),
    };
    let slots = [
        (Registers::RETURN_ADDRESS, return_address),
        (Registers::FRAME_POINTER, frame_pointer),
    ];
    Row {
        cfa: Cfa::Register(Registers::STACK_POINTER, to_cfa),
        saved: (slots.into_iter())
            .filter_map(|(register, offset)| Some((register, Saved::AtOffset(offset?))))
            .collect(),
        is_signal_frame: false,
    }
}
