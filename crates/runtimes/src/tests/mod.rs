//! Each runtime in a made-up process, whose every area is known.

mod go;
mod jvm;
mod python;
mod v8;

use crate::{Overhead, Owner, Sink};
use ptally_process::fake::FakeTarget;
use ptally_process::{Address, Census, How, Process};
use std::collections::BTreeMap;
use std::ops::Range;

const PAGE: u64 = 4096;
const MIB: u64 = 1 << 20;
/// The data of the runtime's module.
const DATA: u64 = 0x10_0000;

/// What the runtimes told, with resident bytes by path. No areas here nest.
#[derive(Default)]
struct Told {
    rows: BTreeMap<String, u64>,
    /// Each row of every census: its name, count and bytes.
    objects: Vec<(String, u64, u64)>,
    findings: Vec<(Overhead, u64)>,
    notes: Vec<String>,
}

impl Told {
    #[track_caller]
    fn check_rows(&self, runtime: &str, expected: &[(&str, u64)]) {
        let rows = self.rows.iter().filter(|(_, bytes)| **bytes > 0);
        let rows = rows.map(|(path, &bytes)| (path.strip_prefix(runtime).unwrap(), bytes));
        assert_eq!(rows.collect::<Vec<_>>(), expected);
    }
}

struct Listener<'a> {
    process: &'a Process<'a>,
    paths: Vec<String>,
    told: Told,
}

impl Listener<'_> {
    fn row(&mut self, owner: Owner) -> &mut u64 {
        let path = self.paths[owner.0 as usize].clone();
        self.told.rows.entry(path).or_default()
    }
}

impl Sink for Listener<'_> {
    fn owner(&mut self, path: &str, _: &str, _: How) -> Owner {
        self.paths.push(path.to_owned());
        Owner(self.paths.len() as u32 - 1)
    }

    fn loader(&mut self) -> Owner {
        self.owner("loader", "", How::Counted)
    }

    fn claim(&mut self, range: Range<Address>, owner: Owner) {
        *self.row(owner) += self.process.resident_bytes(range);
    }

    fn carve(&mut self, from: Owner, path: &str, bytes: u64, _: How) {
        *self.row(from) -= bytes;
        *self.told.rows.entry(path.to_owned()).or_default() += bytes;
    }

    fn census(&mut self, _row: &'static str, census: Census) {
        let rows = census.rows.into_iter();
        (self.told.objects).extend(rows.map(|row| (row.name, row.count, row.bytes)));
    }

    fn finding(
        &mut self,
        kind: Overhead,
        bytes: u64,
        _: &[&str],
        _: &str,
        _: ptally_process::Remedy,
    ) {
        self.told
            .findings
            .extend((bytes > 0).then_some((kind, bytes)));
    }

    fn note(&mut self, text: &str) {
        self.told.notes.push(text.to_owned());
    }

    fn note_if_unexplained(&mut self, text: &str) {
        self.note(text);
    }
}

/// Runs every runtime's reader.
fn read(target: &FakeTarget) -> Told {
    let process = &Process::new(target, true);
    let mut listener = Listener {
        process,
        paths: Vec::new(),
        told: Told::default(),
    };
    crate::claim_areas(process, &mut listener);
    listener.told
}

/// A target with room for structures whose addresses do not matter.
struct Builder {
    target: FakeTarget,
    next: u64,
}

impl Builder {
    fn new() -> Self {
        const START: u64 = 0x800_0000;
        let mut target = FakeTarget::default();
        target.map(START..START + MIB, "");
        Self {
            target,
            next: START + 16,
        }
    }

    /// Stores `bytes`, with zeros after them, and returns where.
    fn bytes(&mut self, bytes: &[u8]) -> u64 {
        let start = self.next;
        self.target.write(start, bytes);
        self.next += (bytes.len() as u64 + 1).next_multiple_of(128);
        start
    }

    fn words(&mut self, words: &[u64]) -> u64 {
        let bytes = words.iter().flat_map(|word| word.to_le_bytes());
        self.bytes(&bytes.collect::<Vec<_>>())
    }

    fn text(&mut self, text: &str) -> u64 {
        self.bytes(text.as_bytes())
    }

    /// Maps `size` bytes at `start`, of which the first `resident` are so.
    fn area(&mut self, start: u64, size: u64, resident: u64) {
        self.target
            .map(start..start + size, "")
            .touch(start..start + resident);
    }
}
