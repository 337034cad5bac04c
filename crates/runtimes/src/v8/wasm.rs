//! WebAssembly's linear memories and compiled code, which lie outside V8's heap.

use super::page::PageReader;
use crate::Sink;
use crate::reservations::is_open_to;
use ptally_process::{Address, AddressRange, How, Process, WORD};
use std::ops::Range;

/// A buffer that grows in place, from its `BackingStore`.
pub(super) struct Buffer {
    /// As many bytes as its `byteLength`.
    pub range: Range<Address>,
    /// If not, it is a resizable `ArrayBuffer`.
    is_wasm: bool,
}

impl Buffer {
    /// The buffer whose record is at `at`, if the map has a reservation of just its sizes.
    pub fn read(reader: &PageReader, at: Address) -> Option<Self> {
        const RESIZABLE: u8 = 0b10;
        /// The flag moved up by one, and no other buffer that has a reservation sets either bit.
        const WASM: u8 = 0b1100;
        let process = reader.process;
        let [start, length, most, capacity] = process.record(at)?;
        let start = Address(start);
        let is_sound = most >= length && capacity.is_multiple_of(process.page_size());
        (is_sound && is_open_to(process, start, length, capacity)).then_some(())?;
        // Some builds keep a plain or a weak pointer to a page allocator before the flags.
        let is_object = |field| process.address(field).is_some_and(|o| reader.is_object(o));
        let fields = (at + 5 * WORD..at + 7 * WORD).every(WORD);
        let extra = fields.take_while(|&field| is_object(field)).count() as u64;
        let flags = process.u8(at + (7 + extra) * WORD)?;
        (flags & (RESIZABLE | WASM) != 0).then_some(Self {
            range: start..start + length,
            is_wasm: flags & WASM != 0,
        })
    }

    pub fn claim(&self, process: &Process, sink: &mut dyn Sink) {
        let (path, label) = match self.is_wasm {
            true => ("runtime/v8/wasm-memory", "WebAssembly memory"),
            false => ("runtime/v8/resizable-buffers", "resizable ArrayBuffer"),
        };
        let pages = self.range.start..self.range.end.align_up(process.page_size());
        sink.counted(pages, path, label);
    }
}

/// The machine code of one module, from its `WasmCodeAllocator`.
pub(super) struct Code {
    pub spaces: Vec<Range<Address>>,
    /// What was generated and not yet replaced, with the jump tables.
    used: u64,
}

impl Code {
    /// The place in the record of the bytes that are committed, which are whole pages.
    pub const COMMITTED: u64 = 3 * WORD;

    /// The record is a vector of reservations, each of which names an allocator of V8's and
    /// starts with code, and three counters that fit in them.
    pub fn read(reader: &PageReader, at: Address) -> Option<Self> {
        const RESERVATION: u64 = 3 * WORD;
        const MOST_SPACES: u64 = 1024;
        let process = reader.process;
        let [first, end, limit, committed, generated, freed] = process.record(at)?;
        let list = Range::of(first..end);
        let is_sound = (1..=MOST_SPACES * RESERVATION).contains(&list.size())
            && list.size().is_multiple_of(RESERVATION)
            && limit.checked_sub(end)?.is_multiple_of(RESERVATION);
        let used = generated.checked_sub(freed).filter(|_| is_sound)?;
        let space = |entry| {
            let range = reader.reservation(process.record(entry)?)?;
            let region = process.region_at(range.start)?;
            (region.is_anonymous() && region.protection.execute).then_some(range)
        };
        let spaces: Vec<_> = list.every(RESERVATION).map(space).collect::<Option<_>>()?;
        let reserved: u64 = spaces.iter().map(AddressRange::size).sum();
        (used <= committed && committed <= reserved).then_some(Self { spaces, used })
    }

    pub fn claim(&self, process: &Process, sink: &mut dyn Sink) {
        const LABEL: &str = "WebAssembly code";
        let owner = sink.owner("runtime/v8/wasm-code/used", LABEL, How::Estimated);
        let mut resident = 0;
        for space in &self.spaces {
            sink.claim(space.clone(), owner);
            resident += process.resident_bytes(space.clone());
        }
        let free = resident.saturating_sub(self.used);
        sink.carve(owner, "runtime/v8/wasm-code/free", free, How::Estimated);
    }
}
