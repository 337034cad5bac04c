//! The [`Agent`] source: reads the agents' ring and adds blocks and mappings up by call stack.

mod blocks;
mod copies;
mod drain;
mod events;
mod go;
mod holdings;
mod image;
mod inheritance;
mod lanes;
mod lifecycle;
mod limitations;
mod link;
mod live_heap;
mod mappings;
mod owners;
mod peak;
mod placing;
mod reader;
mod reporters;
mod rings;
mod source;
mod tally;
mod ticket;
mod view;

pub use go::GoHeap;
pub(crate) use holdings::{Holdings, When};
use link::why_unseen;
pub use link::{Link, why_blocked};
pub(crate) use live_heap::LiveHeap;
pub use placing::Placer;
use ptally_store::{Reason, Upid, Value, key};
pub use ptally_wire::Obstacle;
pub use source::Agent;
pub(crate) use ticket::Ticket;
pub use view::HeapView;

use crate::model::Model;
use crate::processes::Origin;
use image::{Image, Thread};
use lanes::Lanes;
use lifecycle::Unrecorded;
use limitations::Limitations;
use owners::Names;
use peak::Peak;

use ptally_wire::{Header, state};
use reader::Reader;
use rustc_hash::FxHashMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// How to record the heap.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Mean bytes between samples; 0 records every block.
    pub interval: u64,
    /// The ring's size, if not the usual.
    pub ring_bytes: Option<u64>,
    /// The longest that a thread of the program waits for ptally, if not the usual.
    pub max_wait: Option<Duration>,
    /// Whether allocators are asked to release their free pages as a process ends.
    pub purge: bool,
    /// Patterns, with `*`, for the names of the programs to record. With none, all are.
    pub programs: Vec<String>,
}

impl Options {
    /// Whether the program called `name` is to be recorded. As in heapprofd, what follows an `@`
    /// does not count.
    fn names(&self, name: &str) -> bool {
        let name = name.split_once('@').map_or(name, |(start, _)| start);
        let mut patterns = self.programs.iter();
        self.programs.is_empty() || patterns.any(|pattern| lifecycle::fits(pattern, name))
    }

    /// For an agent that is there for its CPU timers alone: no allocation is ever sampled.
    pub fn nothing() -> Self {
        Self {
            interval: u64::MAX,
            ..Self::default()
        }
    }
}

/// A process that waits for its ledger.
pub(crate) struct Pause {
    pub upid: Upid,
    pub reason: Reason,
    /// `None` if it is a reporter that holds the process.
    pub ticket: Option<Ticket>,
}

struct Heap {
    link: Link,
    options: Option<Options>,
    interval: u64,
    reader: Reader,
    lanes: Lanes,
    /// Whose these three are, unless they are the preloaded agents'.
    placed: Option<rings::Placed>,
    rings: Vec<rings::Ring>,
    copies: copies::Copies,
    /// By their ids on the wire.
    images: FxHashMap<u32, Box<Image>>,
    threads: FxHashMap<u32, Box<Thread>>,
    /// Images that are over, until the next snapshot has written them.
    retired: Vec<Image>,
    unrecorded: Vec<Unrecorded>,
    pauses: Vec<Pause>,
    names: Names,
    /// When programs are next asked for reports.
    next_report: u64,
    /// The heaps of all images together.
    tree: Peak,
    peaks_written: u64,
    /// When the messages at hand were read. They carry no time of their own.
    now: u64,
    last_tick: u64,
    limitations: Limitations,
    /// The image that last allocated, and most likely the next one too.
    busy_image: u32,
    go: go::Profiles,
}

/// Opens a snapshot of the peak of `tree`, unless that peak has been `written`. Returns its time.
fn open_peak_snapshot(tree: &Peak, written: &mut u64, model: &mut Model) -> Option<u64> {
    let peaked = std::mem::replace(written, tree.count) != tree.count;
    let ts = peaked.then(|| model.open_snapshot(tree.ts))?;
    (model.batch.metadata).push((key::HEAP_PEAK, Value::Number(ts)));
    Some(ts)
}

impl Heap {
    fn new(link: Link, options: Option<Options>) -> Self {
        Self {
            reader: Reader::new(link.header(), link.slots()),
            lanes: Lanes::new(link.header(), link.cells()),
            copies: Default::default(),
            interval: options.as_ref().map_or(0, |options| options.interval),
            link,
            options,
            placed: None,
            rings: Vec::new(),
            images: FxHashMap::default(),
            threads: FxHashMap::default(),
            retired: Vec::new(),
            unrecorded: Vec::new(),
            pauses: Vec::new(),
            names: Names::default(),
            next_report: 0,
            tree: Peak::default(),
            peaks_written: 0,
            now: 0,
            last_tick: ptally_os::now(),
            limitations: Limitations::default(),
            busy_image: 0,
            go: go::Profiles::default(),
        }
    }

    fn header(&self) -> &'static Header {
        self.link.header()
    }

    /// Opens a snapshot of the heap's peak, if it has peaked since the last one. Returns its time.
    fn open_peak_snapshot(&mut self, model: &mut Model) -> Option<u64> {
        open_peak_snapshot(&self.tree, &mut self.peaks_written, model)
    }

    /// Reads the profiles of Go programs: the images that have no agent, or whose heap it misses.
    fn tick_go(&mut self, model: &mut Model, now: u64) {
        let Some(options) = &self.options else { return };
        let wanted = |upid, model: &Model| {
            let image = model.processes.get(upid);
            let is_hooked = || self.images.values().any(|image| image.upid == upid);
            image.origin == Origin::Exec
                && options.names(&image.row.name)
                && (image.row.heap_unseen.is_some() || !is_hooked())
        };
        self.go.tick(wanted, &mut self.tree, model, now);
    }

    /// Writes the heap's changes to the snapshots that were just opened.
    fn write_snapshot(&mut self, model: &mut Model, peak_ts: Option<u64>, ts: u64) {
        (self.images.values()).for_each(|image| image.write_mapped(model));
        let times = [peak_ts.unwrap_or(ts), ts];
        self.go.flush(&self.tree, times, self.interval, model);
        for image in self
            .images
            .values_mut()
            .map(Box::as_mut)
            .chain(&mut self.retired)
        {
            image.blocks.shrink();
            image
                .tally
                .flush(&self.tree, peak_ts.unwrap_or(ts), ts, &mut model.batch);
            let (peak, in_go) = (&image.tally.peak, self.go.peak_of(image.upid));
            if peak.size as u64 + in_go != model.processes.get(image.upid).row.heap_peak {
                let row = model.processes.row_mut(image.upid);
                row.heap_peak = peak.size as u64 + in_go;
                if peak.size as u64 >= in_go {
                    row.heap_peak_ts = Some(peak.ts);
                }
            }
        }
        for image in self.retired.drain(..) {
            model.batch.process_peaks.extend(image.tally.at_own_peak());
        }
        if self.options.is_some() {
            let counts = [
                (key::HEAP_EVENTS, self.received()),
                (key::HEAP_DROPPED, self.dropped()),
            ];
            model
                .batch
                .metadata
                .extend(counts.map(|(key, count)| (key, Value::Number(count))));
        }
    }

    fn received(&self) -> u64 {
        (self.readers())
            .map(|(_, reader, lanes)| reader.received + lanes.received())
            .sum()
    }

    fn dropped(&self) -> u64 {
        let each = |(link, reader, lanes): (&Link, &Reader, &Lanes)| {
            (reader.lost + lanes.lost()).saturating_add(link.header().dropped.load(Relaxed))
        };
        self.readers().map(each).fold(0, u64::saturating_add)
    }

    fn close_ring(&mut self, model: &mut Model) {
        /// Time for a thread that still runs to fill the place it has taken.
        const GRACE: Duration = Duration::from_millis(20);
        let head = self.reader.head();
        self.header().state.store(state::CLOSED, SeqCst);
        if !self.drain_to(head, false, model) {
            std::thread::sleep(GRACE);
            self.drain_to(head, true, model);
        }
        self.lanes.give_up(self.reader.head());
        if self.placed.is_some() {
            self.link.release();
        }
    }

    /// Switches the agents off and reads what they had sent.
    fn close(&mut self, model: &mut Model) {
        self.each_ring(|heap| heap.close_ring(model));
        self.go.close(&mut self.tree, model);
        self.retire_all(model);
        if self.dropped() > 0 {
            let text = format!(
                "{} heap events were lost, so blocks may be missing, or shown as live though they were freed: ptally was stopped or too slow, or a process was killed while it wrote one, ran out of memory, or overwrote ptally's buffer",
                self.dropped()
            );
            model.note(self.now, None, text);
        }
        if self.header().cpu_period.load(Relaxed) != 0 {
            crate::cpu::declare_lost(model, self.header().lost_ticks.load(Relaxed).into());
        }
    }
}
