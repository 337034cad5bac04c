//! A real core, and changes to it that a few bytes describe.
//!
//! A core is far too large to be mutated as it is. So a fuzzer's input is a list of changes, each
//! to one word that is not zero, and each part of the core is as likely as any other to be hit.

use ptally_process::core_file::{Bytes, CoreFile};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The part, the kind of change, two spare bytes, which word of the part, and an operand.
const CHANGE: usize = 16;
const PT_NOTE: u32 = 4;

/// A core to make changes to.
pub struct CoreSample {
    bytes: Arc<Vec<u8>>,
    /// For the headers and for each segment, the offsets of its words that are not zero.
    parts: Vec<Vec<usize>>,
    /// Its binaries by path, as they are on this machine.
    binaries: Vec<(String, Arc<Vec<u8>>)>,
}

struct Changed(Arc<Vec<u8>>, BTreeMap<u64, u8>);

impl Bytes for Changed {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let is_read = Bytes::read(&*self.0, offset, buffer);
        for (at, &byte) in self
            .1
            .range(offset..offset.saturating_add(buffer.len() as u64))
        {
            buffer[(at - offset) as usize] = byte;
        }
        is_read
    }
}

fn word(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(*bytes[offset..].first_chunk().expect("a whole word"))
}

impl CoreSample {
    /// `bytes` must be a sound core.
    pub fn new(bytes: Vec<u8>) -> Self {
        let bytes = Arc::new(bytes);
        let (table, count) = (word(&bytes, 32) as usize, word(&bytes, 56) as u16 as usize);
        let mut extents = vec![(0, table + 56 * count); 4];
        for header in (table..).step_by(56).take(count) {
            let extent = (
                word(&bytes, header + 8) as usize,
                word(&bytes, header + 32) as usize,
            );
            // Code and constants have nothing to walk.
            let (kind, flags) = (word(&bytes, header) as u32, word(&bytes, header) >> 32);
            extents.extend((kind == PT_NOTE || flags & 2 != 0).then_some(extent));
        }
        let set_words = |(start, size): (usize, usize)| {
            let offsets = (start..).step_by(8).take(size / 8);
            offsets
                .filter(|&offset| word(&bytes, offset) != 0)
                .collect()
        };
        let mut parts: Vec<Vec<usize>> = extents.into_iter().map(set_words).collect();
        parts.retain(|part| !part.is_empty());
        let core = CoreFile::parse(Box::new(Changed(bytes.clone(), BTreeMap::new())))
            .expect("a sound core");
        let paths = core.binaries.into_iter().map(|binary| binary.path);
        let binaries = paths.filter_map(|path| Some((Arc::new(std::fs::read(&path).ok()?), path)));
        Self {
            binaries: binaries.map(|(bytes, path)| (path, bytes)).collect(),
            bytes,
            parts,
        }
    }

    /// The core with `changes`, unless it is then refused.
    pub fn changed(&self, changes: &[u8]) -> Option<CoreFile> {
        let mut changed = BTreeMap::new();
        for change in changes.as_chunks::<CHANGE>().0 {
            let part = &self.parts[usize::from(change[0]) % self.parts.len()];
            let at = part[(word(change, 0) >> 32) as usize % part.len()];
            let (old, operand) = (word(&self.bytes, at), word(change, 8));
            let new = match change[1] % 6 {
                0 => operand,
                1 => old ^ 1 << (operand % 64),
                2 => old.wrapping_add_signed(i64::from(operand as i8) * 8),
                3 => word(&self.bytes, part[operand as usize % part.len()]),
                4 => u64::MAX >> (operand % 64),
                _ => 0,
            };
            changed.extend((at as u64..).zip(new.to_le_bytes()));
        }
        let mut core = CoreFile::parse(Box::new(Changed(self.bytes.clone(), changed))).ok()?;
        for (path, bytes) in &self.binaries {
            core.supply(path, Box::new(Changed(bytes.clone(), BTreeMap::new())));
        }
        Some(core)
    }
}
