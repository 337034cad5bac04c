//! Names the JavaScript in a CPU sample at once, before the sample is unwound.
//!
//! Unwinding needs the modules' tables and may wait for long, while closures move and the program
//! ends. V8's frames can be found without tables, by their frame pointers. A false find does no
//! harm, since only those count that the walk later meets.

use super::frames::Reader;
use crate::frames::{MachineFrame, Memory, Named, Unreadable};
use ptally_frames::v8::{Frame, Interrupted, Stub, is_marker};
use ptally_frames::{Memory as _, NativeFrame};
use ptally_process::{Address, Process};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Reads the samples of one process image.
pub struct SampleReader {
    reader: Reader,
    /// Where files are mapped as code.
    files: Vec<Range<u64>>,
}

/// The JavaScript of one sample.
#[derive(Debug, Default)]
pub struct SampledStack {
    /// Innermost first, by frame pointer and return address, which is 0 for the interrupted frame.
    names: FxHashMap<(u64, u64), Vec<Named>>,
}

impl SampleReader {
    /// Learns the layout.
    pub fn open(process: &Process) -> Result<Self, Unreadable> {
        let code = (process.regions().iter()).filter(|it| it.is_file() && it.protection.execute);
        Ok(Self {
            reader: Reader::open(process)?,
            files: code.map(|region| region.start.0..region.end.0).collect(),
        })
    }

    /// Follows a later mapping of code, such as the copy of the builtins that each isolate makes.
    pub fn note_mapping(&mut self, range: Range<u64>, is_file: bool) {
        (self.files).retain(|old| old.end <= range.start || range.end <= old.start);
        self.files.extend(is_file.then_some(range));
    }

    /// Reads the frames in `copy`, which is the stack from `sp` up as it was at `time`.
    /// `registers` are numbered as in unwind tables.
    pub fn read(
        &mut self,
        ([pc, sp, fp], registers): ([u64; 3], &[u64]),
        copy: &[u8],
        time: u64,
        memory: &dyn Memory,
    ) -> SampledStack {
        let pc = pc.wrapping_add(1);
        let leaf = NativeFrame { pc, sp, fp };
        let stack = &|address: u64, into: &mut [u8]| {
            let offset = usize::try_from(address.checked_sub(leaf.sp)?).ok()?;
            into.copy_from_slice(copy.get(offset..)?.get(..into.len())?);
            Some(())
        };
        self.reader.recent.advance(time);
        let mut sampled = SampledStack::default();
        // Returns whether the frame is new. Those that the leaf's own frame pointer leads to are
        // sure enough to be looked up even without V8's slots, as a regular expression's must be.
        let mut visit = |native: NativeFrame, interrupted: Option<Interrupted>, is_sure: bool| {
            let key = (native.fp, interrupted.map_or(native.pc, |_| 0));
            let frame = Frame {
                native,
                stack,
                is_generated: !self.files.iter().any(|file| file.contains(&native.pc)),
                is_last_with_fp: true,
                interrupted,
                is_current: false,
            };
            let is_new = !sampled.names.contains_key(&key);
            if is_new {
                let may_be_code =
                    Address(native.pc).is_plausible() && stack.u8(native.pc).is_none();
                let names = (may_be_code && (is_sure || frame.may_be_v8s()))
                    .then(|| self.reader.names_in(&frame, memory));
                sampled.names.insert(key, names.unwrap_or_default());
            }
            is_new
        };
        visit(leaf, Some(Interrupted::from_registers(registers)), true);
        let caller = |record: u64| {
            let fp = stack.u64(record).filter(|&fp| fp > record)?;
            let (pc, sp) = (stack.field(record, 8)?, record + 16);
            Some(NativeFrame { pc, sp, fp })
        };
        // Native code may keep no frame pointer, but V8 calls it from a frame with a marker.
        let words = (1..).zip(copy.as_chunks().0);
        let marked = words.filter(|(_, word)| is_marker(u64::from_le_bytes(**word)));
        let records = marked.map(|(index, _)| leaf.sp.wrapping_add(8 * index));
        for start in [leaf.fp].into_iter().chain(records) {
            let mut next = caller(start);
            while let Some(frame) = next.filter(|&frame| visit(frame, None, start == leaf.fp)) {
                next = caller(frame.fp);
            }
        }
        sampled
    }
}

impl SampledStack {
    /// Adds its functions to `found`, each with the index of the one of `frames` that runs it.
    pub fn insert(&self, frames: &[MachineFrame], found: &mut Vec<(usize, Named)>) {
        let interrupted_fp = frames.first().map(|leaf| leaf.fp);
        for (index, frame) in frames.iter().enumerate() {
            let is_last_with_fp = frames.get(index + 1).is_none_or(|it| it.fp != frame.fp);
            let pc = if Some(frame.fp) == interrupted_fp {
                0
            } else {
                frame.pc
            };
            let names = (self.names.get(&(frame.fp, pc)))
                .filter(|_| is_last_with_fp && (frame.is_generated || frame.has_no_table));
            // A module's code has a name of its own.
            let is_news = |name: &&Named| match name {
                Named::Stub(stub) => frame.is_generated || **stub != *Stub::Builtin.name(),
                Named::Function(_) => true,
            };
            let names = names.into_iter().flatten().filter(is_news);
            found.extend(names.map(|name| (index, name.clone())));
        }
    }
}
