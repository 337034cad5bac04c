//! Methods by address, with their names and lines. A class that is unloaded leaves its addresses
//! to another, so what is remembered is compared with the process before it is used again.

use super::bytes::{Fields, Stream};
use super::layout::{Layout, MethodLayout};
use super::{is_fresh, names};
use crate::frames::{Memory, Named, Thread};
use ptally_process::{Address, RuntimeFrame, WORD};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;

const MOST_METHODS: usize = 1 << 16;
const HAS_LINES: u64 = 1;

#[derive(Default)]
pub(super) struct Methods(FxHashMap<Address, Method>);

pub(super) struct Method {
    /// The addresses of its bytecodes. A native method has none.
    pub code: Range<u64>,
    plain: RuntimeFrame,
    /// The index of the bytecode at which each line starts, and the line.
    lines: Vec<(u32, u32)>,
    /// By bytecode index, and whether compiled.
    frames: FxHashMap<(Option<u32>, bool), Named>,
    /// Bytes that differ for any other method at this address; none if it is never unloaded.
    proof: Vec<(Address, Vec<u8>)>,
    checked: u64,
}

impl Methods {
    pub fn get(&mut self, at: Address, layout: &Layout, thread: &Thread) -> Option<&mut Method> {
        if !(self.0.get_mut(&at)).is_some_and(|known| known.holds(thread)) {
            self.0.remove(&at);
            if self.0.len() >= MOST_METHODS {
                self.0.clear();
            }
            self.0.insert(at, Method::read(at, layout, thread)?);
        }
        self.0.get_mut(&at)
    }
}

impl Method {
    fn holds(&mut self, thread: &Thread) -> bool {
        if is_fresh(self.checked, thread) {
            return true;
        }
        self.checked = thread.now;
        // Once the process has ended, nothing can have taken the place.
        let is_unchanged = |(at, then): &(Address, Vec<u8>)| {
            (thread.memory.bytes(*at, then.len() as u64)).is_none_or(|now| now == *then)
        };
        self.proof.iter().all(is_unchanged)
    }

    fn read(at: Address, layout: &Layout, thread: &Thread) -> Option<Self> {
        let (memory, fields) = (thread.memory, &layout.method);
        (at.is_plausible() && at.is_aligned(WORD)).then_some(())?;
        let constant_at = memory.pointer(at + fields.constant_part)?;
        let constant = Fields::read(memory, constant_at, fields.constant_part_size)?;
        let pool_at = constant.pointer(fields.pool)?;
        let pool = Fields::read(memory, pool_at, fields.pool_size)?;
        let class = pool.pointer(fields.pool_holder)?;
        // A class that was redefined has another pool, but that leads back to it too.
        let present_pool = memory.pointer(class + fields.class_pool)?;
        (memory.pointer(present_pool + fields.pool_holder)? == class).then_some(())?;

        let pooled = |index: u64| {
            (1..pool.u32(fields.pool_length)?)
                .contains(&index)
                .then_some(())?;
            let entry = memory.pointer(pool_at + fields.pool_size + index * WORD)?;
            symbol(entry, fields, memory)
        };
        let name = pooled(constant.u16(fields.name_index)?)?;
        let file = pooled(pool.u16(fields.source_file_index)?);
        let class_symbol = memory.pointer(class + fields.class_name)?;
        let class_name = symbol(class_symbol, fields, memory)?;
        let loader_data = memory.pointer(class + fields.class_loader_data)?;
        let is_boot = memory.u64(loader_data + fields.loader)? == 0;
        let text = String::from_utf8_lossy;
        let file = file.as_deref().map(text);
        let plain = names::frame(&text(&class_name), &text(&name), file.as_deref(), is_boot);

        let start = constant_at + fields.constant_part_size;
        let end = start + constant.u16(fields.code_size)?;
        let mut lines = Vec::new();
        if constant.u16(fields.flags)? & HAS_LINES != 0 {
            let size = (constant_at + constant.u32(fields.words)? * WORD).offset_from(end)?;
            lines = line_table(Stream {
                rest: &memory.bytes(end, size)?,
                excludes_zero: layout.excludes_zero,
            })?;
        }
        let mut proof = Vec::new();
        if !is_boot || text(&class_name).contains("+0x") {
            let word = |address: Address| address.0.to_le_bytes().to_vec();
            proof = vec![
                (at + fields.constant_part, word(constant_at)),
                (constant_at, constant.0),
                (class + fields.class_name, word(class_symbol)),
                (class_symbol + fields.symbol_body, class_name),
            ];
        }
        Some(Self {
            code: start.0..end.0,
            plain,
            lines,
            frames: FxHashMap::default(),
            proof,
            checked: thread.now,
        })
    }

    /// Its frame at the bytecode `index`, if that is known.
    pub fn frame(&mut self, index: Option<u32>, is_compiled: bool) -> Named {
        let make = || {
            let started = self.lines.iter().filter(|(start, _)| Some(*start) <= index);
            let line = (started.clone().find(|(start, _)| Some(*start) == index))
                .or_else(|| started.max_by_key(|(start, _)| *start));
            Named::Function(Arc::new(RuntimeFrame {
                line: line.map(|(_, line)| *line).filter(|&line| line > 0),
                is_compiled,
                ..self.plain.clone()
            }))
        };
        (self.frames.entry((index, is_compiled)))
            .or_insert_with(make)
            .clone()
    }
}

fn symbol(at: Address, fields: &MethodLayout, memory: &dyn Memory) -> Option<Vec<u8>> {
    let length = memory.u16(at + fields.symbol_length)?;
    let body = memory.bytes(at + fields.symbol_body, length.into())?;
    // The JVM writes the character 0 as two bytes.
    (length > 0 && !body.contains(&0)).then_some(body)
}

/// Each entry is the distance from the last: in one byte if it fits, and else after a mark.
fn line_table(mut stream: Stream) -> Option<Vec<(u32, u32)>> {
    let (mut table, mut index, mut line) = (Vec::new(), 0_u32, 0_u32);
    loop {
        let (bytecodes, lines) = match stream.byte()? {
            0 => return Some(table),
            0xff => (stream.signed()?, stream.signed()?),
            both => ((both >> 3).into(), (both & 7).into()),
        };
        index = index.wrapping_add_signed(bytecodes);
        line = line.wrapping_add_signed(lines);
        table.push((index, line));
    }
}
