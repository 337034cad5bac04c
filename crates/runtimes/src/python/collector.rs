//! The state of CPython's cycle collector, which writes to every object that it examines.

use ptally_process::{Address, Process, WORD};

/// `struct gc_generation`: the head of a list, a threshold and a count.
const GENERATION: u64 = 3 * WORD;
const GENERATIONS: u64 = 3;
/// `struct gc_generation_stats`, which starts with the number of collections.
const STATISTICS: u64 = 3 * WORD;
/// The low bits of a link are flags.
const LINK_ALIGNMENT: u64 = 4;
/// The first interpreter is named within so many bytes of `_PyRuntime`.
const INTERPRETER_WITHIN: u64 = 128 * WORD;
/// The generations lie within so many bytes of an interpreter or, in 3.8, of `_PyRuntime`.
const GENERATIONS_WITHIN: u64 = 16 << 10;
/// From 3.12 a few immortal objects are in the permanent generation without being frozen.
const LEAST_FROZEN: usize = 1000;

/// Where a CPython keeps the state of its collector. A fork leaves that where it is.
pub struct Collector {
    permanent: Address,
}

impl Collector {
    /// Finds the generations by their shape: four circular lists in a row, the permanent one last.
    /// Until 3.13, a pointer to the first stands before that.
    pub fn find(process: &Process) -> Option<Self> {
        let (_, runtime) = crate::exporter(process, &["libpython"], "_PyRuntime")?;
        let pointers = process.resident_words(runtime..runtime + INTERPRETER_WITHIN);
        let pointers = pointers.map(|(_, word)| word);
        let bases = std::iter::once(runtime).chain(pointers.filter(|word| word.is_plausible()));
        let words = bases.flat_map(|base| process.resident_words(base..base + GENERATIONS_WITHIN));
        let mut candidates = words.filter(|(_, next)| next.is_plausible());
        candidates.find_map(|(first, _)| {
            let threshold = process.u32(first + 2 * WORD)?;
            let mut lists = (0..GENERATIONS).map(|index| first + index * GENERATION);
            (threshold < 1 << 30 && lists.all(|head| is_linked(process, head))).then_some(())?;
            let after = first + GENERATIONS * GENERATION;
            let has_pointer = process.address(after)? == first;
            let permanent = after + u64::from(has_pointer) * WORD;
            is_linked(process, permanent).then_some(Self { permanent })
        })
    }

    /// Whether `gc.freeze()` has been called.
    pub fn is_frozen(&self, process: &Process) -> bool {
        let mut objects = process.list(Some(self.permanent), 0);
        objects.nth(LEAST_FROZEN).is_some()
    }

    /// How often the oldest generation has been collected.
    pub fn full_collections(&self, process: &Process) -> Option<u64> {
        process.u64(self.permanent + GENERATION + (GENERATIONS - 1) * STATISTICS)
    }

    /// Whether the page at `start` holds an object that the collector examines.
    pub fn writes_to(process: &Process, start: Address) -> bool {
        let mut words = process.resident_words(start..start + process.page_size());
        words.any(|(at, next)| next != at && next.is_plausible() && is_linked(process, at))
    }
}

/// Whether `head` is a `PyGC_Head` whose successor points back to it.
fn is_linked(process: &Process, head: Address) -> bool {
    let back = || process.address(process.pointer(head)? + WORD);
    back().is_some_and(|back| back.align_down(LINK_ALIGNMENT) == head)
}
