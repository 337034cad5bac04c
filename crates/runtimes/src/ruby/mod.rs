//! CRuby: the pages of its collected heap, its fibers' stacks and YJIT's code.
//!
//! What does not fit in an object's slot, such as a long string's text, comes from malloc and stays
//! in the `heap` rows.

mod mappings;
mod pages;

use crate::{Overhead, Sink};
use pages::{Contents, Page, Slots, TYPE_MASK};
use ptally_process::{AddressRange, Census, CensusRow, How, Process, Remedy};

/// The built-in types, by the numbers that extensions are compiled with.
const TYPES: [(usize, &str); 18] = [
    (0x01, "instances of Ruby classes"),
    (0x02, "Class"),
    (0x03, "Module"),
    (0x04, "Float"),
    (0x05, "String"),
    (0x06, "Regexp"),
    (0x07, "Array"),
    (0x08, "Hash"),
    (0x09, "Struct"),
    (0x0a, "Integer"),
    (0x0b, "IO"),
    (0x0c, "instances of C classes"),
    (0x0d, "MatchData"),
    (0x0e, "Complex"),
    (0x0f, "Rational"),
    (0x14, "Symbol"),
    (0x1a, "(the interpreter's code and caches)"),
    (0x1c, "(included modules)"),
];

pub(crate) fn claim(process: &Process, sink: &mut dyn Sink) {
    let Some((module, object_class)) = crate::exporter(process, &["libruby"], "rb_cObject") else {
        return;
    };
    let version = process.symbol_in(module, "ruby_api_version");
    let version = version.and_then(|at| process.u32(at).zip(process.u32(at.checked_add(4)?)));
    let version = version.unwrap_or_default();
    mappings::claim(process, sink, module, version);
    let pages = pages::find(process, process.pointer(object_class));
    let cause = || process.obstacle("they are not laid out as in 2.7 to 4.0");
    if pages.is_empty() {
        let note = format!("the pages of Ruby's heap were not found: {}", cause());
        return sink.note_if_unexplained(&note);
    }
    let owner = sink.owner("runtime/ruby/heap/unsplit", "Ruby heap", How::Counted);
    for page in &pages {
        sink.claim(page.range.clone(), owner);
    }
    if !process.wants_blocks() {
        return;
    }
    let mut usage = Usage::default();
    for page in &pages {
        usage.add(process, page);
    }
    for (row, bytes) in [
        ("used", usage.used),
        ("headers", usage.headers),
        ("free/slots", usage.free_slots),
        ("free/pages", usage.free_pages),
    ] {
        let path = format!("runtime/ruby/heap/{row}");
        sink.carve(owner, &path, bytes, How::Counted);
    }
    if usage.unread_pages > 0 {
        let count = usage.unread_pages;
        let fact = format!("{count} pages of Ruby's heap could not be split into objects");
        sink.note(&format!("{fact}: {}", cause()));
    }
    advise(sink, version, &usage);
    sink.census("runtime/ruby/heap/used", usage.census());
}

/// The resident bytes of pages, by what they hold.
#[derive(Default)]
struct Usage {
    used: u64,
    /// What lies before a page's first slot and after its last.
    headers: u64,
    free_slots: u64,
    free_pages: u64,
    unread_pages: u64,
    by_type: ByType,
}

/// The number and the bytes of the slots of each type.
type ByType = [[u64; 2]; TYPE_MASK as usize + 1];

impl Usage {
    fn add(&mut self, process: &Process, page: &Page) {
        let read = |page: &Page| match page.contents {
            Contents::Slots(slots) => Self::of_slots(process, page, slots),
            Contents::Empty => Some(Self {
                free_pages: process.resident_bytes(page.range.clone()),
                ..Self::default()
            }),
            Contents::Unknown => None,
        };
        // The program may have filled the page since its record was read.
        let again = || {
            (page.contents != Contents::Unknown).then(|| process.refresh())?;
            read(&Page::at(process, page.range.start).filter(|now| now.range == page.range)?)
        };
        let Some(found) = read(page).or_else(again) else {
            self.unread_pages += 1;
            return;
        };
        self.used += found.used;
        self.headers += found.headers;
        self.free_slots += found.free_slots;
        self.free_pages += found.free_pages;
        let sums = self.by_type.as_flattened_mut().iter_mut();
        (sums.zip(found.by_type.as_flattened())).for_each(|(sum, more)| *sum += more);
    }

    /// Gives nothing if fewer slots look free than the page's record counts.
    fn of_slots(process: &Process, page: &Page, slots: Slots) -> Option<Self> {
        let resident = |range| process.resident_bytes(range);
        let (whole, in_slots) = (resident(page.range.clone()), resident(slots.range()));
        let is_all_resident = in_slots == slots.range().size();
        let (mut usage, mut objects) = (Self::default(), 0);
        for slot in slots.range().every(slots.size) {
            let Some(flags) = process.u64(slot) else {
                continue;
            };
            let bytes = match is_all_resident {
                true => slots.size,
                false => resident(slot..slot + slots.size),
            };
            if flags == 0 {
                usage.free_slots += bytes;
                continue;
            }
            objects += 1;
            usage.used += bytes;
            let [count, total] = &mut usage.by_type[(flags & TYPE_MASK) as usize];
            (*count, *total) = (*count + 1, *total + slots.size);
        }
        match objects == 0 && usage.free_slots == slots.range().size() {
            true => (usage.free_pages, usage.free_slots) = (whole, 0),
            false => usage.headers = whole - in_slots,
        }
        (objects + slots.least_free <= slots.count).then_some(usage)
    }

    fn census(&self) -> Census {
        let row = |(number, name): (usize, &str)| CensusRow {
            name: name.to_owned(),
            count: self.by_type[number][0],
            bytes: self.by_type[number][1],
        };
        let rows = TYPES.into_iter().map(row).filter(|row| row.count > 0);
        Census {
            title: "Ruby objects by type, without what they have in malloc".to_owned(),
            rows: rows.collect(),
        }
    }
}

fn advise(sink: &mut dyn Sink, version: (u32, u32), usage: &Usage) {
    let free = usage.free_slots + usage.free_pages;
    // The collector means to keep up to 65% of its slots free.
    let wanted = usage.used / 35 * 65;
    let remedy = match version {
        _ if free <= wanted => return,
        version if version >= (3, 3) => {
            "call `Process.warmup` after a busy phase: it compacts the heap"
        }
        // Each collection gives back about a third of the empty pages.
        version if version >= (3, 1) => "call `12.times { GC.compact }` after a busy phase",
        // These give their pages back to malloc, which keeps them.
        _ => return,
    };
    let remedy = Remedy::new(remedy).saving(free);
    let text = "is free in Ruby's heap, whose pages go back only when they are wholly empty";
    let rows = ["runtime/ruby/heap/free"];
    sink.finding(Overhead::FreeHeap, free, &rows, text, remedy);
}
