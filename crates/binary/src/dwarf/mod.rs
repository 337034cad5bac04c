//! From an address to its functions and source lines, by DWARF 2 to 5.
//!
//! gimli runs the line programs. Entries are read here, because gimli's reader wants whole
//! sections in memory, and this one wants only the units that hold the addresses asked about.

mod abbrev;
mod functions;
mod lines;
mod names;
mod ranges;
mod sections;
mod split;
pub(crate) mod types;
mod unit;
mod value;

use crate::cursor::Cursor;
use crate::file::ObjectFile;
use crate::intervals::Intervals;
use crate::warnings::Warnings;
use crate::{Function, Place, SourceFrame};
use names::Entry;
use rustc_hash::{FxHashMap, FxHashSet};
use sections::{Sections, Units};
use split::SplitFiles;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use unit::Unit;

pub(crate) struct Dwarf {
    units: Units,
    /// Units by address, from `.debug_aranges`.
    listed: Intervals<u64>,
    listed_units: FxHashSet<u64>,
    /// The other units by address. Finding them means a visit to each unit, so it is put off.
    unlisted: OnceLock<Intervals<u64>>,
    /// The first search of those stops at its answer, in case no second follows.
    searched_unlisted: AtomicBool,
    /// Functions by their unit's identity and their offset in it.
    functions: Mutex<FxHashMap<(usize, u64), Arc<Function>>>,
    split_files: SplitFiles,
    /// Split units, by the offsets of their skeletons.
    split_units: Mutex<FxHashMap<u64, Option<Arc<Unit>>>>,
    warnings: Warnings,
}

impl Dwarf {
    /// `shared` is the file that dwz made. Split units are looked for beside `paths`.
    pub fn new(
        file: &ObjectFile,
        shared: Option<&ObjectFile>,
        paths: Vec<PathBuf>,
        warnings: &Warnings,
    ) -> Self {
        let sections = Sections::new(
            file,
            shared.map(|file| Units::new(Sections::new(file, None))),
        );
        let mut listed = Vec::new();
        if let Some(bytes) = sections.aranges.copy(0, sections.aranges.len()) {
            read_aranges(Cursor::new(&bytes, file.big_endian), &mut listed);
        }
        let listed_units = listed.iter().map(|&(_, unit)| unit).collect();
        listed.retain(|(range, _)| sections.is_linked(range.start));
        Self {
            units: Units::new(sections),
            listed: Intervals::new(listed),
            listed_units,
            unlisted: OnceLock::new(),
            searched_unlisted: AtomicBool::new(false),
            functions: Mutex::default(),
            split_files: SplitFiles::new(paths, file.source.author(), warnings.clone()),
            split_units: Mutex::default(),
            warnings: warnings.clone(),
        }
    }

    /// The frames at `address`, innermost first: all of them, or just the innermost `limit`.
    pub fn frames(&self, address: u64, limit: usize) -> Option<Vec<SourceFrame>> {
        let frames = |offset| self.frames_in(&self.unit(offset)?, address, limit);
        self.listed
            .holding(address)
            .copied()
            .find_map(frames)
            .or_else(|| {
                if !self.searched_unlisted.swap(true, Ordering::Relaxed) {
                    let mut holding = self
                        .unlisted_ranges()
                        .filter(|(range, _)| range.contains(&address));
                    return holding.find_map(|(_, offset)| frames(offset));
                }
                let unlisted = self
                    .unlisted
                    .get_or_init(|| Intervals::new(self.unlisted_ranges().collect()));
                unlisted.holding(address).copied().find_map(frames)
            })
    }

    /// The unit at `offset`, or the split unit that it stands for.
    fn unit(&self, offset: u64) -> Option<Arc<Unit>> {
        let Some(unit) = self.units.at(offset) else {
            self.warn_of_damage(offset);
            return None;
        };
        if unit.root.split_file.is_none() {
            return Some(unit);
        }
        let read = || self.split_files.unit(&unit).map(Arc::new);
        let split = self
            .split_units
            .lock()
            .ok()?
            .entry(offset)
            .or_insert_with(read)
            .clone();
        split.or(Some(unit))
    }

    fn warn_of_damage(&self, unit: u64) {
        self.warnings.add(format!(
            "the debug information is corrupt: cannot read the unit at {unit:#x}"
        ));
    }

    fn frames_in(&self, unit: &Arc<Unit>, address: u64, limit: usize) -> Option<Vec<SourceFrame>> {
        if unit.functions().damaged || unit.lines().is_none() && unit.root.line_table.is_some() {
            self.warn_of_damage(unit.linked().offset);
        }
        let place = unit
            .lines()
            .and_then(|lines| lines.place(unit.linked(), address));
        let Some(body) = unit.functions().at(address) else {
            return Some(vec![SourceFrame {
                place: place?,
                ..SourceFrame::default()
            }]);
        };
        let mut place = place.unwrap_or_default();
        let calls = body.calls_at(unit, address);
        let mut frames = Vec::with_capacity(limit.min(calls.len() + 1));
        for call in calls.into_iter().rev() {
            let function = call
                .function
                .get_or_init(|| self.cached_function(unit, call.offset))
                .clone();
            frames.push(SourceFrame {
                function,
                start_address: call.low_address,
                place,
                inlined: true,
            });
            if frames.len() == limit {
                return Some(frames);
            }
            place = Place {
                file: call.file.and_then(|file| unit.path(file)),
                line: call.line,
                column: call.column,
                discriminator: call.discriminator,
            };
        }
        let function = body
            .function
            .get_or_init(|| self.cached_function(unit, body.offset))
            .clone();
        frames.push(SourceFrame {
            function,
            start_address: body.low_address,
            place,
            inlined: false,
        });
        Some(frames)
    }

    fn cached_function(&self, unit: &Arc<Unit>, offset: u64) -> Option<Arc<Function>> {
        let read = || {
            Arc::new(self.function(Entry {
                unit: unit.clone(),
                offset,
            }))
        };
        let key = (Arc::as_ptr(unit).addr(), offset);
        Some(
            self.functions
                .lock()
                .ok()?
                .entry(key)
                .or_insert_with(read)
                .clone(),
        )
    }

    fn unlisted_ranges(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let sections = &self.units.sections;
        let starts = std::iter::successors(Some(0), |&offset| sections.unit_end(offset));
        let starts = starts.take_while(|&offset| offset < sections.info.len());
        starts
            .filter(|offset| !self.listed_units.contains(offset))
            .flat_map(|offset| {
                let ranges = Unit::read_ranges(sections, offset);
                if ranges.is_none() {
                    self.warn_of_damage(offset);
                }
                ranges
                    .into_iter()
                    .flatten()
                    .map(move |range| (range, offset))
            })
    }
}

/// Collects address ranges and their units, up to the first table that cannot be read.
fn read_aranges(mut section: Cursor, found: &mut Vec<(Range<u64>, u64)>) -> Option<()> {
    loop {
        let available = section.rest.len();
        let (length, offset_size) = section.dwarf_length()?;
        let mut table = section;
        table.rest = section.bytes(length)?;
        let (_version, unit) = (table.uint(2)?, table.uint(offset_size)?);
        let size = table.u8().filter(|size| matches!(size, 2 | 4 | 8))?;
        let _segment_size = table.u8()?;
        let header = available - section.rest.len() - table.rest.len();
        table.bytes((header.next_multiple_of(2 * usize::from(size)) - header) as u64)?;
        while let (Some(start), Some(length)) = (table.uint(size), table.uint(size)) {
            if length > 0 {
                found.push((start..start.saturating_add(length), unit));
            }
        }
    }
}
