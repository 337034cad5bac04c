//! A unit's line table.

use super::sections::table_size;
use super::unit::Unit;
use super::value::Value;
use crate::Place;
use crate::intervals::Intervals;
use gimli::{AttributeValue, DebugLine, DebugLineOffset, EndianSlice, RunTimeEndian};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

type Slice<'a> = EndianSlice<'a, RunTimeEndian>;

pub(super) struct Lines {
    rows: Vec<Row>,
    /// By row, apart from `rows` so that a search reads little memory.
    addresses: Vec<u64>,
    /// Runs of rows with rising addresses.
    sequences: Intervals<Range<usize>>,
    directories: Vec<Name>,
    files: Vec<File>,
}

struct Row {
    file: u32,
    line: u32,
    column: u32,
    discriminator: u32,
}

/// A unit lists hundreds of headers, and few of their paths are ever asked for.
struct File {
    name: Name,
    directory: u64,
    path: OnceLock<Option<Arc<str>>>,
}

enum Name {
    Missing,
    Inline(Box<[u8]>),
    Elsewhere(Value<'static>),
}

impl Name {
    fn new(value: AttributeValue<Slice>) -> Self {
        Self::Elsewhere(match value {
            AttributeValue::String(text) => return Self::Inline(text.slice().into()),
            AttributeValue::DebugStrRef(offset) => Value::StringOffset(offset.0 as u64),
            AttributeValue::DebugLineStrRef(offset) => Value::LineStringOffset(offset.0 as u64),
            AttributeValue::DebugStrRefSup(offset) => Value::SharedStringOffset(offset.0 as u64),
            AttributeValue::DebugStrOffsetsIndex(index) => Value::StringIndex(index.0 as u64),
            _ => return Self::Missing,
        })
    }

    fn text(&self, unit: &Unit) -> Option<String> {
        match self {
            Self::Missing => None,
            Self::Inline(bytes) => unit.string(Value::String(bytes)),
            Self::Elsewhere(value) => unit.string(*value),
        }
    }
}

impl Lines {
    pub fn read(unit: &Unit) -> Option<Self> {
        let (sections, offset) = (&unit.sections, unit.root.line_table?);
        let bytes = sections
            .line
            .copy(offset, table_size(&sections.line, offset)?)?;
        let address_size = unit.header.encoding.address_size;
        let program = DebugLine::new(&bytes, sections.endian()).program(
            DebugLineOffset(0),
            address_size,
            None,
            None,
        );
        let mut program = program.ok()?.rows();

        let (mut rows, mut sequences) = (Vec::<Row>::new(), Vec::new());
        let (mut addresses, mut first) = (Vec::<u64>::new(), 0);
        while let Ok(Some((_, row))) = program.next_row() {
            if row.end_sequence() {
                match addresses
                    .get(first)
                    .filter(|&&start| sections.is_linked(start))
                {
                    Some(&start) => sequences.push((start..row.address(), first..rows.len())),
                    None => {
                        rows.truncate(first);
                        addresses.truncate(first);
                    }
                }
                first = rows.len();
                continue;
            }
            // Of several rows for one address, the last describes the instruction.
            if addresses[first..].last() == Some(&row.address()) {
                rows.pop();
            } else {
                addresses.push(row.address());
            }
            rows.push(Row {
                file: row.file_index() as u32,
                line: row.line().map_or(0, |line| line.get() as u32),
                column: match row.column() {
                    gimli::ColumnType::LeftEdge => 0,
                    gimli::ColumnType::Column(column) => column.get() as u32,
                },
                discriminator: row.discriminator() as u32,
            });
        }
        rows.shrink_to_fit();
        addresses.shrink_to_fit();

        // Before DWARF 5, both lists count from 1.
        let header = program.header();
        let gap = || (header.version() < 5).then_some(Name::Missing).into_iter();
        let file = |name, directory| File {
            name,
            directory,
            path: OnceLock::new(),
        };
        let directories = header
            .include_directories()
            .iter()
            .map(|&name| Name::new(name));
        let files = header.file_names().iter();
        let files = files.map(|entry| file(Name::new(entry.path_name()), entry.directory_index()));
        Some(Self {
            rows,
            addresses,
            sequences: Intervals::new(sequences),
            directories: gap().chain(directories).collect(),
            files: gap().map(|name| file(name, 0)).chain(files).collect(),
        })
    }

    pub fn place(&self, unit: &Unit, address: u64) -> Option<Place> {
        let sequence = self.sequences.holding(address).next()?;
        let reached = self.addresses[sequence.clone()].partition_point(|&start| start <= address);
        let row = self.rows[sequence.start..][..reached].last()?;
        let Row {
            line,
            column,
            discriminator,
            ..
        } = *row;
        Some(Place {
            file: self.path(unit, row.file),
            line,
            column,
            discriminator,
        })
    }

    pub fn path(&self, unit: &Unit, file: u32) -> Option<Arc<str>> {
        let file = self.files.get(file as usize)?;
        let build = || {
            let directory = self.directories.get(file.directory as usize);
            let path = joined(
                directory.and_then(|name| name.text(unit)).as_deref(),
                file.name.text(unit)?,
            );
            Some(joined(unit.root.directory.as_deref(), path).into())
        };
        file.path.get_or_init(build).clone()
    }
}

fn joined(directory: Option<&str>, path: String) -> String {
    match directory {
        Some(directory) if !directory.is_empty() && !path.starts_with('/') => {
            [directory.strip_suffix('/').unwrap_or(directory), "/", &path].concat()
        }
        _ => path,
    }
}
