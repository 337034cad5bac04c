//! The function table (`pclntab`) that Go's runtime uses for its own tracebacks, and that
//! stripping leaves: names, lines, inlining and frame sizes. Reads the layouts of Go 1.16 and later.

mod origin;
mod profile;

pub use profile::GoProfileVariables;

use crate::cursor::Cursor;
use crate::file::{Contents, ObjectFile, Section};
use crate::symbols::Table;
use crate::{Function, Place, SourceFrame};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

const SECTIONS: [&str; 2] = [".gopclntab", ".data.rel.ro.gopclntab"];
/// Which of a function's tables say what is inlined where.
const PCDATA_INLINE_INDEX: u64 = 2;
const FUNCDATA_INLINE_TREE: u64 = 3;
/// A corrupt tree may be a loop.
const MAX_INLINE_DEPTH: usize = 256;
/// A function's flags, under the runtime's names.
const FLAG_TOP_FRAME: u64 = 1;
const FLAG_SP_WRITE: u64 = 2;

/// How to get from an instruction of Go code to its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GoUnwind {
    /// The function is the first of a goroutine or a thread, and has no caller.
    Root,
    /// The function switches stacks, so its frame size says nothing about its caller.
    SwitchesStacks,
    /// The stack pointer is this many bytes below where it was at the function's entry.
    FrameSize(u32),
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Layout {
    Go116,
    Go118,
    Go120,
}

impl Layout {
    const MAGIC: [(u32, Self); 3] = [
        (0xffff_fffa, Self::Go116),
        (0xffff_fff0, Self::Go118),
        (0xffff_fff1, Self::Go120),
    ];
}

pub(crate) struct GoTable {
    bytes: Contents,
    layout: Layout,
    /// The size of the smallest instruction, and of a pointer.
    quantum: u64,
    word: u8,
    function_count: u64,
    /// What addresses of code are relative to, and those of a function's data.
    text: u64,
    function_data: Option<u64>,
    /// Where the table's parts start.
    names: u64,
    units: u64,
    files: u64,
    programs: u64,
    functions: u64,
    /// The folder that the standard library was compiled in; empty if paths are trimmed.
    standard_root: OnceLock<Option<String>>,
}

/// The runtime's record of a function.
struct Record {
    code: Range<u64>,
    name: u64,
    flags: u64,
    frame_size_program: u64,
    file_program: u64,
    line_program: u64,
    unit: u64,
    line: u32,
    /// The program that gives each address's node in the tree of inlined calls, and that tree.
    inlining: Option<(u64, u64)>,
}

impl GoTable {
    pub fn new(file: &ObjectFile) -> Option<Self> {
        let named = SECTIONS.iter().find_map(|name| file.section(name)).cloned();
        let section = named.or_else(|| search(file))?;
        let bytes = file.contents(&section).ok()?;
        let magic = bytes.uint(0, 4)? as u32;
        let (_, layout) = Layout::MAGIC
            .into_iter()
            .find(|&(known, _)| known == magic)?;
        let (quantum, word) = (bytes.uint(6, 1)?, file.address_size());
        let field = |index: u64| bytes.uint(8 + index * u64::from(word), word);
        let first: u64 = if layout == Layout::Go116 { 2 } else { 3 };
        let part = |index: u64| field(first + index).filter(|&offset| offset <= bytes.len());
        let mut table = Self {
            layout,
            quantum,
            word,
            function_count: field(0).filter(|&count| count < bytes.len())?,
            text: if layout == Layout::Go116 {
                0
            } else {
                field(2)?
            },
            function_data: None,
            names: part(0)?,
            units: part(1)?,
            files: part(2)?,
            programs: part(3)?,
            functions: part(4)?,
            standard_root: OnceLock::new(),
            bytes,
        };
        if layout > Layout::Go116 {
            match table.read_module_data(file, section.address) {
                Some((text, function_data)) => {
                    (table.text, table.function_data) = (text, Some(function_data))
                }
                None if table.text == 0 => table.text = text_start(file)?,
                None => {}
            }
        }
        Some(table)
    }

    /// The `text` and `gofunc` fields of the runtime's module record, which is recognized by
    /// its first two words: pointers to this table and to its names.
    fn read_module_data(&self, file: &ObjectFile, address: u64) -> Option<(u64, u64)> {
        const TEXT: usize = 22;
        let gofunc = if self.layout == Layout::Go118 { 38 } else { 40 };
        let size = usize::from(self.word);
        let section = [".go.module", ".noptrdata"]
            .iter()
            .find_map(|name| file.section(name))?;
        let bytes = file.bytes_as_loaded(section)?;
        let word =
            |index: usize| Cursor::new(bytes.get(index * size..)?, file.big_endian).uint(self.word);
        let names = address.checked_add(self.names);
        let start = (0..bytes.len() / size)
            .find(|&at| word(at) == Some(address) && word(at + 1) == names)?;
        word(start + TEXT).zip(word(start + gofunc))
    }

    /// The name and the addresses of each function.
    pub fn functions(&self) -> impl Iterator<Item = (String, Range<u64>)> {
        (0..self.function_count).map_while(|index| {
            let record = self.record(index)?;
            Some((self.bytes.string(self.names + record.name)?, record.code))
        })
    }

    /// The frames at `address`, innermost first.
    pub fn frames(&self, file: &ObjectFile, address: u64) -> Option<Vec<SourceFrame>> {
        let record = self.record(self.find(address)?)?;
        let mut frames = Vec::new();
        let mut at = address.checked_sub(record.code.start)?;
        // Each inlined call names an instruction of its caller that stands for the call.
        while let Some((function, caller)) = self.inlined_at(file, &record, at) {
            if frames.len() == MAX_INLINE_DEPTH {
                break;
            }
            let place = self.place(&record, at).unwrap_or_default();
            frames.push(SourceFrame {
                function: Some(function),
                start_address: None,
                place,
                inlined: true,
            });
            at = caller;
        }
        // The padding between functions has no line, and belongs to neither.
        let place = self.place(&record, at)?;
        let function = self.function(record.name, record.line);
        frames.push(SourceFrame {
            function,
            start_address: Some(record.code.start),
            place,
            inlined: false,
        });
        Some(frames)
    }

    /// The addresses that stand for the inlined calls around `address`, innermost first.
    fn calls_around(&self, file: &ObjectFile, address: u64) -> Vec<u64> {
        let Some(record) = self.find(address).and_then(|index| self.record(index)) else {
            return Vec::new();
        };
        let start = record.code.start;
        let caller = |&at: &u64| {
            let (_, caller) = self.inlined_at(file, &record, at.checked_sub(start)?)?;
            start.checked_add(caller)
        };
        std::iter::successors(caller(&address), caller)
            .take(MAX_INLINE_DEPTH)
            .collect()
    }

    fn record_named(&self, name: &str) -> Option<Record> {
        let mut records = (0..self.function_count).map_while(|index| self.record(index));
        records.find(|record| self.bytes.string(self.names + record.name).as_deref() == Some(name))
    }

    /// `None` before Go 1.18, whose tables may lack the flags that say where a stack ends.
    pub fn unwind(&self, address: u64) -> Option<GoUnwind> {
        if self.layout < Layout::Go118 {
            return None;
        }
        let record = self.record(self.find(address)?)?;
        if record.flags & FLAG_TOP_FRAME != 0 {
            return Some(GoUnwind::Root);
        }
        if record.flags & FLAG_SP_WRITE != 0 {
            return Some(GoUnwind::SwitchesStacks);
        }
        let at = address.checked_sub(record.code.start)?;
        self.run(record.frame_size_program, at)
            .map(GoUnwind::FrameSize)
    }

    /// The size of an address or offset in the list of functions.
    fn index_field(&self) -> u8 {
        if self.layout == Layout::Go116 {
            self.word
        } else {
            4
        }
    }

    /// A function's address (`field` 0) or its record's offset (`field` 1).
    fn index_entry(&self, index: u64, field: u64) -> Option<u64> {
        let size = self.index_field();
        self.bytes
            .uint(self.functions + (2 * index + field) * u64::from(size), size)
    }

    fn find(&self, address: u64) -> Option<u64> {
        let wanted = address.checked_sub(self.text)?;
        // The list ends with one more address, where the last function ends.
        let (mut low, mut high) = (0, self.function_count + 1);
        while low < high {
            let middle = low.midpoint(high);
            match self.index_entry(middle, 0)? <= wanted {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        low.checked_sub(1)
            .filter(|&index| index < self.function_count)
    }

    fn record(&self, index: u64) -> Option<Record> {
        let start = |index| self.text.checked_add(self.index_entry(index, 0)?);
        let code = start(index)?..start(index + 1)?;
        let offset = self.functions.checked_add(self.index_entry(index, 1)?)?;
        self.bytes.parse(offset, |mut bytes| {
            let available = bytes.rest.len();
            let (_entry, name) = (bytes.uint(self.index_field())?, bytes.uint(4)?);
            let (_arguments_and_defer, frame_size_program) = (bytes.bytes(8)?, bytes.uint(4)?);
            let (file_program, line_program) = (bytes.uint(4)?, bytes.uint(4)?);
            let (program_count, unit) = (bytes.uint(4)?, bytes.uint(4)?);
            let line = if self.layout == Layout::Go120 {
                bytes.uint(4)? as u32
            } else {
                0
            };
            let (_id, flags) = (bytes.uint(1)?, bytes.uint(1)?);
            let (_padding, data_count) = (bytes.uint(1)?, bytes.uint(1)?);
            let mut inlining = None;
            if program_count > PCDATA_INLINE_INDEX && data_count > FUNCDATA_INLINE_TREE {
                let mut programs = bytes;
                programs.rest = bytes.bytes(4 * program_count)?;
                programs.bytes(4 * PCDATA_INLINE_INDEX)?;
                let size = u64::from(self.index_field());
                let read = offset + (available - bytes.rest.len()) as u64;
                bytes.bytes(read.next_multiple_of(size) - read + FUNCDATA_INLINE_TREE * size)?;
                inlining = Some((programs.uint(4)?, bytes.uint(self.index_field())?));
            }
            Some(Record {
                code: code.clone(),
                name,
                flags,
                frame_size_program,
                file_program,
                line_program,
                unit,
                line,
                inlining,
            })
        })
    }

    /// The function inlined at the offset `at`, and the offset that stands for its call.
    fn inlined_at(
        &self,
        file: &ObjectFile,
        record: &Record,
        at: u64,
    ) -> Option<(Arc<Function>, u64)> {
        let (program, tree) = record.inlining?;
        let node = u64::from(self.run(program, at)?);
        let tree = if self.layout == Layout::Go116 {
            tree
        } else {
            self.function_data?.checked_add(tree)?
        };
        let (size, name_at) = if self.layout == Layout::Go120 {
            (16, 4)
        } else {
            (20, 12)
        };
        let bytes = file.bytes_at(tree.checked_add(node * size)?, size)?;
        let mut fields = Cursor::new(bytes.get(name_at..)?, file.big_endian);
        let (name, caller) = (fields.uint(4)?, fields.uint(4)?);
        // These hold in any real tree, so a runtime that moves the tree loses only its inlining.
        let starts_a_name = name == 0 || self.bytes.uint(self.names + name - 1, 1)? == 0;
        if !starts_a_name
            || self.names + name >= self.units
            || caller == at
            || self.run(record.line_program, caller).is_none()
        {
            return None;
        }
        Some((
            self.function(name, fields.uint(4).unwrap_or(0) as u32)?,
            caller,
        ))
    }

    fn function(&self, name: u64, line: u32) -> Option<Arc<Function>> {
        let name = Some(self.bytes.string(self.names + name)?);
        Some(Arc::new(Function {
            name,
            line,
            ..Function::default()
        }))
    }

    fn place(&self, record: &Record, at: u64) -> Option<Place> {
        let number = record.unit + u64::from(self.run(record.file_program, at)?);
        let file = self
            .bytes
            .string(self.files + self.bytes.uint(self.units + 4 * number, 4)?);
        Some(Place {
            file: file.map(Arc::from),
            line: self.run(record.line_program, at)?,
            ..Place::default()
        })
    }

    /// The value that a program gives to the offset `at`, unless it gives none or a negative one.
    /// A program is pairs of steps: one for the value, which starts at -1, and one for the offset.
    fn run(&self, program: u64, at: u64) -> Option<u32> {
        if program == 0 {
            return None;
        }
        self.bytes.parse(self.programs + program, |mut steps| {
            let (mut value, mut end) = (-1i32, 0u64);
            loop {
                let step = steps.uleb()? as u32;
                if step == 0 && end > 0 {
                    return Some(None);
                }
                value = value.wrapping_add((step >> 1) as i32 ^ -((step & 1) as i32));
                end = end.saturating_add(steps.uleb()?.saturating_mul(self.quantum));
                if at < end {
                    return Some(u32::try_from(value).ok());
                }
            }
        })?
    }
}

/// Where Go's code starts. The system's linker puts other code before it in the section.
fn text_start(file: &ObjectFile) -> Option<u64> {
    let by_symbol = || Some(file.definition(Table::Full, "runtime.text")?.address);
    by_symbol().or_else(|| Some(file.section(".text")?.address))
}

/// Finds the table where the system's linker has merged it into another section.
fn search(file: &ObjectFile) -> Option<Section> {
    let section = file.section(".data.rel.ro")?;
    let bytes = file.bytes(section).ok()?;
    let at = bytes
        .as_chunks::<8>()
        .0
        .iter()
        .position(|&[a, b, c, d, e, f, quantum, word]| {
            let is_magic = Layout::MAGIC
                .iter()
                .any(|(magic, _)| magic.to_le_bytes() == [a, b, c, d]);
            is_magic
                && [e, f] == [0, 0]
                && matches!(quantum, 1 | 2 | 4)
                && word == file.address_size()
        })?;
    let skip = 8 * at as u64;
    let address = section.address.checked_add(skip)?;
    Some(Section {
        address,
        offset: section.offset + skip,
        size: section.size.checked_sub(skip)?,
        ..section.clone()
    })
}
