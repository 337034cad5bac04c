//! Reads one [`Rule`] from a loaded module's `.eh_frame`.
//!
//! A general unwinder tracks every register and needs kilobytes of stack, which a small thread
//! does not have. This one follows only the stack pointer, frame pointer and return address.

use super::rule::{Base, Rule};
use crate::arch::{DWARF_FP, DWARF_SP, SIGNAL_RETURN};
use crate::elf::Loaded;

/// The rule for the frame that `return_address` returns into.
pub fn rule_at(module: &Loaded, return_address: usize) -> Rule {
    if module
        .bytes_from(return_address)
        .is_some_and(|code| code.starts_with(&SIGNAL_RETURN))
    {
        return Rule::plain(Base::SignalContext);
    }
    // The call is the instruction before, and may be the last of its function.
    search(module, return_address - 1).unwrap_or(Rule::plain(Base::Unknown))
}

/// Whether the table has an entry for the code at `pc`.
pub fn is_described(module: &Loaded, pc: usize) -> bool {
    function_at(module, pc).is_some()
}

/// The rest of the entry for the code at `pc`, its common part, and its function's start.
fn function_at(module: &Loaded, pc: usize) -> Option<(Reader<'_>, Common<'_>, usize)> {
    let mut entry = Reader(module.bytes_from(find_entry(module, pc)?)?).record()?;
    let common_at = entry
        .address()
        .checked_sub(u32::from_le_bytes(entry.take()?) as usize)?;
    let common = Common::read(Reader(module.bytes_from(common_at)?).record()?)?;
    let start = entry.pointer(common.encoding)?;
    let length = entry.pointer(common.encoding & 0x0f)?;
    (pc.checked_sub(start)? < length).then_some((entry, common, start))
}

fn search(module: &Loaded, pc: usize) -> Option<Rule> {
    let (mut entry, common, start) = function_at(module, pc)?;
    if common.has_augmentation {
        entry.block()?;
    }
    let mut row = Row {
        cfa: Cfa::Unknown,
        return_address: Saved::Unchanged,
        frame_pointer: Saved::Unchanged,
    };
    let before = row;
    common.run(common.instructions, &mut row, before, usize::MAX)?;
    let initial = row;
    common.run(entry, &mut row, initial, pc - start)?;
    row.rule()
}

/// Searches the sorted table in `.eh_frame_hdr`.
fn find_entry(module: &Loaded, pc: usize) -> Option<usize> {
    const OFFSETS_FROM_INDEX: u8 = 0x3b;
    let mut reader = Reader(module.unwind_index()?);
    let index = reader.0.as_ptr().addr();
    let [1, frames_encoding, count_encoding, OFFSETS_FROM_INDEX] = reader.take()? else {
        return None;
    };
    reader.pointer(frames_encoding)?;
    let count = reader.pointer(count_encoding)?;
    let table = reader
        .0
        .as_chunks::<4>()
        .0
        .as_chunks::<2>()
        .0
        .get(..count)?;
    let address = |offset: [u8; 4]| index.wrapping_add_signed(i32::from_le_bytes(offset) as isize);
    let after = table.partition_point(|&[start, _]| address(start) <= pc);
    Some(address(table.get(after.checked_sub(1)?)?[1]))
}

#[derive(Clone, Copy)]
enum Cfa {
    Register(u64, i64),
    SavedAtFramePointer(i64),
    Unknown,
}

#[derive(Clone, Copy)]
enum Saved {
    Unchanged,
    Undefined,
    AtCfa(i64),
    AtFramePointer(i64),
    Unknown,
}

#[derive(Clone, Copy)]
struct Row {
    cfa: Cfa,
    return_address: Saved,
    frame_pointer: Saved,
}

impl Row {
    fn rule(self) -> Option<Rule> {
        let slot = |bytes: i64| i16::try_from(bytes / 8).ok();
        let return_slot = match self.return_address {
            Saved::Undefined => return Some(Rule::plain(Base::Root)),
            Saved::AtCfa(offset) => slot(offset)?,
            _ => return None,
        };
        let (base, offset) = match self.cfa {
            Cfa::Register(DWARF_SP, offset) => (Base::StackPointer, offset),
            Cfa::Register(DWARF_FP, offset) => (Base::FramePointer, offset),
            Cfa::SavedAtFramePointer(offset) => (Base::SavedAtFramePointer, offset),
            _ => return None,
        };
        let frame_pointer_slot = match (self.frame_pointer, base == Base::SavedAtFramePointer) {
            (Saved::AtCfa(offset), false) | (Saved::AtFramePointer(offset), true) => slot(offset)?,
            (Saved::Unchanged | Saved::Undefined, _) => Rule::UNCHANGED,
            _ => return None,
        };
        (offset.unsigned_abs() < 1 << 23).then_some(Rule {
            base,
            offset: offset as i32,
            return_slot,
            frame_pointer_slot,
            ..Rule::GUESS
        })
    }
}

/// A common information entry: what the entries of many functions share.
struct Common<'a> {
    code_factor: u64,
    data_factor: i64,
    return_register: u64,
    encoding: u8,
    has_augmentation: bool,
    instructions: Reader<'a>,
}

impl<'a> Common<'a> {
    fn read(mut reader: Reader<'a>) -> Option<Self> {
        let [0, 0, 0, 0, version] = reader.take()? else {
            return None;
        };
        let letters = reader
            .split(reader.0.iter().position(|&byte| byte == 0)? + 1)?
            .0;
        let (code_factor, data_factor) = (reader.unsigned()?, reader.signed()?);
        let return_register = if version == 1 {
            reader.byte()?.into()
        } else {
            reader.unsigned()?
        };
        let has_augmentation = letters.starts_with(b"z");
        let mut encoding = 0;
        if has_augmentation {
            let mut data = reader.block()?;
            for letter in letters {
                match letter {
                    b'R' => encoding = data.byte()?,
                    b'L' => _ = data.byte()?,
                    b'P' => {
                        _ = data
                            .byte()
                            .and_then(|personality| data.pointer(personality & 0x0f))?
                    }
                    _ => {}
                }
            }
        }
        Some(Self {
            code_factor,
            data_factor,
            return_register,
            encoding,
            has_augmentation,
            instructions: reader,
        })
    }

    /// Applies call frame instructions to `row`, up to `distance` bytes into the function.
    fn run(&self, mut code: Reader, row: &mut Row, initial: Row, distance: usize) -> Option<()> {
        let mut remembered = [initial; 4];
        let (mut depth, mut location) = (0, 0_u64);
        while let Some(opcode) = code.byte() {
            let advance = match opcode {
                0x40..=0x7f => u64::from(opcode & 0x3f),
                0x02 => code.byte()?.into(),
                0x03 => u16::from_le_bytes(code.take()?).into(),
                0x04 => u32::from_le_bytes(code.take()?).into(),
                0x0a => {
                    *remembered.get_mut(depth)? = *row;
                    depth += 1;
                    0
                }
                0x0b => {
                    depth = depth.checked_sub(1)?;
                    *row = *remembered.get(depth)?;
                    0
                }
                // A no-op, and aarch64's note that the return address is signed.
                0x00 | 0x2d => 0,
                // The size of pushed arguments, which the CFA's offset already includes.
                0x2e => code.unsigned().map(|_| 0)?,
                0x0c..=0x0f | 0x12 | 0x13 => {
                    row.cfa = self.define_cfa(opcode, &mut code, row.cfa)?;
                    0
                }
                _ => {
                    self.define_register(opcode, &mut code, row, initial)?;
                    0
                }
            };
            location = location.checked_add(advance.checked_mul(self.code_factor)?)?;
            if location > distance as u64 {
                break;
            }
        }
        Some(())
    }

    fn define_cfa(&self, opcode: u8, code: &mut Reader, cfa: Cfa) -> Option<Cfa> {
        const DEREFERENCE: u8 = 0x06;
        let (register, offset) = match cfa {
            Cfa::Register(register, offset) => (register, offset),
            _ => (u64::MAX, 0),
        };
        Some(match opcode {
            0x0c => Cfa::Register(code.unsigned()?, code.unsigned()? as i64),
            0x0d => Cfa::Register(code.unsigned()?, offset),
            0x0e => Cfa::Register(register, code.unsigned()? as i64),
            0x12 => Cfa::Register(
                code.unsigned()?,
                code.signed()?.wrapping_mul(self.data_factor),
            ),
            0x13 => Cfa::Register(register, code.signed()?.wrapping_mul(self.data_factor)),
            _ => match code.block()?.frame_pointer_plus() {
                Some((offset, [DEREFERENCE])) => Cfa::SavedAtFramePointer(offset),
                _ => Cfa::Unknown,
            },
        })
    }

    fn define_register(
        &self,
        opcode: u8,
        code: &mut Reader,
        row: &mut Row,
        initial: Row,
    ) -> Option<()> {
        let register = if opcode >= 0x80 {
            u64::from(opcode & 0x3f)
        } else {
            code.unsigned()?
        };
        let is_return = register == self.return_register;
        let saved = match opcode {
            0x80..=0xbf | 0x05 => {
                Saved::AtCfa((code.unsigned()? as i64).wrapping_mul(self.data_factor))
            }
            0x11 => Saved::AtCfa(code.signed()?.wrapping_mul(self.data_factor)),
            0xc0.. | 0x06 if is_return => initial.return_address,
            0xc0.. | 0x06 => initial.frame_pointer,
            0x07 => Saved::Undefined,
            0x08 => Saved::Unchanged,
            0x09 | 0x14 | 0x15 | 0x2f => code.unsigned().map(|_| Saved::Unknown)?,
            0x10 => match code.block()?.frame_pointer_plus() {
                Some((offset, [])) => Saved::AtFramePointer(offset),
                _ => Saved::Unknown,
            },
            0x16 => code.block().map(|_| Saved::Unknown)?,
            _ => return None,
        };
        if is_return {
            row.return_address = saved;
        } else if register == DWARF_FP {
            row.frame_pointer = saved;
        }
        Some(())
    }
}

/// The unread bytes of a table, in place in memory.
#[derive(Clone, Copy)]
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    fn split(&mut self, length: usize) -> Option<Self> {
        let (front, rest) = self.0.split_at_checked(length)?;
        self.0 = rest;
        Some(Self(front))
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.split(N)?.0.first_chunk().copied()
    }

    fn byte(&mut self) -> Option<u8> {
        self.take().map(u8::from_le_bytes)
    }

    /// What follows a 32-bit length.
    fn record(mut self) -> Option<Self> {
        let length = u32::from_le_bytes(self.take()?);
        self.split(length as usize)
    }

    /// What follows a LEB128 length.
    fn block(&mut self) -> Option<Self> {
        let length = self.unsigned()?;
        self.split(length as usize)
    }

    /// A LEB128 number, and how many bits it had.
    fn variable(&mut self) -> Option<(u64, u32)> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some((value, shift + 7));
            }
        }
        None
    }

    fn unsigned(&mut self) -> Option<u64> {
        self.variable().map(|(value, _)| value)
    }

    fn signed(&mut self) -> Option<i64> {
        let (value, bits) = self.variable()?;
        let unused = 64_u32.saturating_sub(bits);
        Some((value << unused) as i64 >> unused)
    }

    /// A pointer in one of the `DW_EH_PE` encodings, absolute or relative to its own place.
    fn pointer(&mut self, encoding: u8) -> Option<usize> {
        let base = match encoding & 0xf0 {
            0x00 => 0,
            0x10 => self.address(),
            _ => return None,
        };
        let value = match encoding & 0x0f {
            0x00 | 0x04 | 0x0c => u64::from_le_bytes(self.take()?) as usize,
            0x01 => self.unsigned()? as usize,
            0x02 => u16::from_le_bytes(self.take()?).into(),
            0x03 => u32::from_le_bytes(self.take()?) as usize,
            0x09 => self.signed()? as usize,
            0x0a => i16::from_le_bytes(self.take()?) as usize,
            0x0b => i32::from_le_bytes(self.take()?) as usize,
            _ => return None,
        };
        Some(base.wrapping_add(value))
    }

    /// For an expression that starts with "frame pointer plus offset": the offset and the rest.
    fn frame_pointer_plus(mut self) -> Option<(i64, &'a [u8])> {
        const REGISTER_0_PLUS: u64 = 0x70;
        if u64::from(self.byte()?) != REGISTER_0_PLUS + DWARF_FP {
            return None;
        }
        Some((self.signed()?, self.0))
    }
}
