//! A target made of arrays, for testing sources.

use crate::{Address, AddressRange, Module, Pages, Protection, Region, Runs, Snapshot, Target};
use std::collections::BTreeMap;
use std::ops::Range;

const PAGE: u64 = 4096;

/// A process whose pages become resident when they are written. Reading another mapped page panics,
/// since on a real process that would fault it in.
///
/// Its methods take addresses as plain numbers, since most are also written into its memory.
#[derive(Default)]
pub struct FakeTarget {
    /// The kernel's view, kept up to date by the methods.
    pub snapshot: Snapshot,
    pages: BTreeMap<u64, Vec<u8>>,
    modules: Vec<Module>,
}

impl FakeTarget {
    /// Adds a private, writable mapping. An empty `name` makes it anonymous.
    pub fn map(&mut self, range: Range<u64>, name: &str) -> &mut Self {
        self.snapshot.regions.push(Region {
            start: Address(range.start),
            end: Address(range.end),
            protection: Protection::from_letters("rw"),
            name: name.to_owned(),
            ..Region::default()
        });
        self.snapshot.regions.sort_by_key(|region| region.start);
        self.touch(0..0)
    }

    /// Maps a module whose writable data is `data`, all of it resident.
    pub fn module(&mut self, path: &str, data: Range<u64>, symbols: &[(&str, u64)]) -> &mut Self {
        let mut module = Module::default();
        module.name = path.rsplit('/').next().unwrap_or(path).to_owned();
        module.path = path.to_owned();
        module.range = Range::of(data.clone());
        module.data.push(module.range.clone());
        module.known_symbols = symbols
            .iter()
            .map(|&(name, at)| (name.to_owned(), Address(at)))
            .collect();
        self.modules.push(module);
        self.map(data.clone(), path).touch(data)
    }

    /// Adds a mapping that may not be accessed.
    pub fn reserve(&mut self, range: Range<u64>) -> &mut Self {
        self.map(range.clone(), "");
        let regions = &mut self.snapshot.regions;
        let added = regions.partition_point(|region| region.start.0 < range.start);
        regions[added].protection = Protection::default();
        self
    }

    /// Gives the last module a bss of `size` bytes after its data, none of it resident.
    pub fn bss(&mut self, size: u64) -> &mut Self {
        let module = self.modules.last_mut().expect("a bss needs a module");
        let bss = module.range.end..module.range.end + size;
        (module.range.end, module.data[0].end) = (bss.end, bss.end);
        module.bss.push(bss.clone());
        self.map(bss.start.0..bss.end.0, "")
    }

    /// Makes the pages of `range` resident.
    pub fn touch(&mut self, range: Range<u64>) -> &mut Self {
        let before = self.pages.len();
        for page in range.start / PAGE..range.end.div_ceil(PAGE) {
            self.pages
                .entry(page)
                .or_insert_with(|| vec![0; PAGE as usize]);
        }
        if range.is_empty() || self.pages.len() != before {
            let resident: Runs = self
                .pages
                .keys()
                .map(|page| Range::of(page * PAGE..(page + 1) * PAGE))
                .collect();
            for region in &mut self.snapshot.regions {
                region.resident = resident.bytes_in(region.range());
            }
            self.snapshot
                .pages
                .get_or_insert_with(Pages::default)
                .resident = resident;
        }
        self
    }

    /// Moves the pages of `range` to swap. Nothing may be written afterwards.
    pub fn swap_out(&mut self, range: Range<u64>) -> &mut Self {
        self.pages.retain(|page, _| !range.contains(&(page * PAGE)));
        swap_out(&mut self.snapshot, &Runs::from_iter([Range::of(range)]));
        self
    }

    /// Stores `bytes` at `address`.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> &mut Self {
        self.touch(address..address + bytes.len() as u64);
        for (at, &byte) in (address..).zip(bytes) {
            self.pages.entry(at / PAGE).or_default()[(at % PAGE) as usize] = byte;
        }
        self
    }

    /// Stores consecutive 64-bit words at `address`.
    pub fn write_words(&mut self, address: u64, words: &[u64]) -> &mut Self {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.write(address, &bytes)
    }
}

impl Target for FakeTarget {
    fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    fn read_memory(&self, address: Address, buffer: &mut [u8]) -> bool {
        if crate::process::region_at(&self.snapshot.regions, address).is_none() {
            return false;
        }
        let (mut at, mut rest) = (address, buffer);
        while !rest.is_empty() {
            let page = (self.pages.get(&(at / PAGE))).expect("a source read an absent page");
            let bytes = &page[(at % PAGE) as usize..];
            let (piece, later) = rest.split_at_mut(bytes.len().min(rest.len()));
            piece.copy_from_slice(&bytes[..piece.len()]);
            (at, rest) = (at + piece.len() as u64, later);
        }
        true
    }

    fn modules(&self) -> Option<Vec<Module>> {
        Some(self.modules.clone())
    }
}

/// Another target, as if some of its pages were in swap. Reading one of those panics.
pub struct Swapped<'a> {
    target: &'a dyn Target,
    snapshot: Snapshot,
    pages: &'a Runs,
}

impl<'a> Swapped<'a> {
    /// Takes the resident ones of `pages` for swapped.
    pub fn new(target: &'a dyn Target, pages: &'a Runs) -> Self {
        let mut snapshot = target.snapshot().clone();
        swap_out(&mut snapshot, pages);
        Self {
            target,
            snapshot,
            pages,
        }
    }
}

impl Target for Swapped<'_> {
    fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    fn read_memory(&self, address: Address, buffer: &mut [u8]) -> bool {
        let swapped = self.pages.bytes_in(address..address + buffer.len() as u64);
        assert_eq!(swapped, 0, "a source read a page in swap");
        self.target.read_memory(address, buffer)
    }

    fn read_file(&self, region: &Region, offset: u64, buffer: &mut [u8]) -> bool {
        self.target.read_file(region, offset, buffer)
    }
}

fn swap_out(snapshot: &mut Snapshot, pages: &Runs) {
    let all = snapshot.pages.get_or_insert_default();
    let gone: Runs = (pages.iter().flat_map(|run| all.resident.within(run))).collect();
    all.resident = (all.resident.iter().flat_map(|run| gone.gaps(run))).collect();
    all.swapped = all.swapped.iter().chain(gone.iter()).collect();
    for region in &mut snapshot.regions {
        let bytes = gone.bytes_in(region.range()).min(region.resident);
        region.swapped += bytes;
        region.resident -= bytes;
        region.private = region.private.map(|own| own.saturating_sub(bytes));
        for part in [
            &mut region.anonymous,
            &mut region.dirty,
            &mut region.proportional,
        ] {
            *part = part.saturating_sub(bytes);
        }
    }
}
